"""Residuals and certificates, recomputed from the program's own data."""

import numpy as np

from conegauss.ir.blocks import entry_rows
from conegauss.ir.cones import Cone, DualProjection, compute_violation
from conegauss.ir.solution import Residuals
from conegauss.ir.standard import StandardForm
from conegauss.utils.arrays import Array

_CERTIFICATE_TOLERANCE = 1e-5


def _max_norm(values: Array) -> float:
    return float(np.abs(values).max(initial=0.0))


def compute_max_violation(form: StandardForm, values: Array, sizes: Array, *, dual: bool = False) -> float:
    """Return the largest violation by `values` of any cone (or dual cone), relative to that cone's `sizes`."""
    violations = [
        compute_violation(cone, values[rows].reshape(count, -1)) / sizes[rows].reshape(count, -1).max(axis=1)
        for cone, _, count, rows in form.stacks
        if not (dual and cone is Cone.ZERO)
    ]
    return float(max([0.0, *(violation.max() for violation in violations)]))


def project_duals(form: StandardForm, values: Array) -> Array:
    """Return the projection of `values` onto the dual cones."""
    point = values.copy()
    for cone, _, count, rows in form.stacks:
        point[rows] = DualProjection(cone, values[rows].reshape(count, -1)).point.ravel()
    return point


def _sum_terms(groups: Array, terms: Array, start: Array) -> tuple[Array, Array]:
    """Return `start` plus the terms of each group, and its scale: 1 plus all their magnitudes."""
    total = start + np.bincount(groups, terms, len(start))
    return total, 1 + np.abs(start) + np.bincount(groups, np.abs(terms), len(start))


def compute_residuals(form: StandardForm, x: Array, y: Array) -> Residuals:
    """Each cone and each unknown is scaled by its own terms, so one huge row cannot hide another's error."""
    A, rows = form.A, entry_rows(form.A)
    Px = np.zeros(len(x)) if form.P is None else form.P @ x
    slack, slack_sizes = _sum_terms(rows, -A.data * x[A.indices], form.b)
    gradient, gradient_sizes = _sum_terms(A.indices, A.data * y[rows], form.c)
    stationarity = _max_norm((gradient + Px) / (gradient_sizes + np.abs(Px)))
    terms = (float(x @ Px), float(form.c @ x), float(form.b @ y))
    return Residuals(
        compute_max_violation(form, slack, slack_sizes),
        max(stationarity, compute_max_violation(form, y, 1 + np.abs(y), dual=True)),
        abs(sum(terms)) / (1 + max(map(abs, terms))),
    )


def proves_infeasible(form: StandardForm, y: Array) -> bool:
    """Whether y is in the dual cones with `A.T @ y = 0` and `b @ y < 0`."""
    improvement, length = -float(form.b @ y), _max_norm(y)
    return bool(
        improvement > 0
        and _max_norm(form.A.T @ y) <= _CERTIFICATE_TOLERANCE * min(improvement, _max_norm(form.A.data) * length)
        and compute_max_violation(form, y, np.full(len(y), length), dual=True) <= 1e-9
    )


def proves_unbounded(form: StandardForm, x: Array) -> bool:
    """Whether `−A @ x` is in the cones with `P @ x = 0` and `c @ x < 0`."""
    improvement, length = -float(form.c @ x), _max_norm(x)
    errors = [(compute_max_violation(form, -(form.A @ x), np.ones(len(form.b))), form.A)]
    if form.P is not None:
        errors.append((_max_norm(form.P @ x), form.P))
    return bool(improvement > 0) and all(
        error <= _CERTIFICATE_TOLERANCE * min(improvement, _max_norm(matrix.data) * length) for error, matrix in errors
    )
