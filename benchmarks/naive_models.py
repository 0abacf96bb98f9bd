"""The report's hybrid model of a correlation matrix, well scaled, in CVXPY, PICOS and Fusion.

Each function states it as a careful user would by hand: one matrix variable and one constraint at a time.
With `embed=True` the likelihood comes from `cg.embed` instead, and the rest of the model is the same.
Each returns the model, not yet solved, and its covariance variable. The optimal value stands for L.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

import conegauss as cg
from conegauss.approximations import Segments
from conegauss.utils.arrays import Array

DEFAULT = Segments()


@dataclass(frozen=True)
class Words:
    """What differs between the libraries. Sums and products by a number are written alike in all three."""

    psd_variable: Callable[[], Any]
    require_psd: Callable[[Any], object]
    require_equal: Callable[[Any, Any], object]
    block: Callable[[list[list[Any]]], Any]
    trace: Callable[[Any], Any]
    total: Callable[[list[Any]], Any]


def _f(x: float) -> float:
    return float(np.log(x) + 1 / x)


def _hybrid(words: Words, X: Any, identity: Any, segments: Segments) -> Any:
    """State the hull of the pieces for the whitened matrix X, and return what stands for tr f(X)."""
    points = segments.waypoints.tolist()
    ray = words.psd_variable()
    weights, shares, costs = [], [ray], [words.trace(ray) * 0.25]

    # Below mu: 1/x plus a chord of log x, with the weights of its two ends in units of the upper one.
    for low, high in pairwise(x for x in points if x <= segments.mu):
        left, right, inverse = words.psd_variable(), words.psd_variable(), words.psd_variable()
        weight, share = left + right, left * (low / high) + right
        words.require_psd(words.block([[share, weight], [weight, inverse]]))
        weights.append(weight * high)
        shares.append(share * high**2)
        costs.append(words.trace(inverse + left * (high * np.log(low)) + right * (high * np.log(high))))

    # Above mu: chords of f, each divided by its slope where that is steep.
    weight, share, value = words.psd_variable(), words.psd_variable(), words.psd_variable()
    for low, high in pairwise(x for x in points if x >= segments.mu):
        slope = (_f(high) - _f(low)) / (high - low)
        scale = 1 / max(1.0, abs(slope))
        words.require_psd(value * scale - share * (scale * slope) - weight * (scale * (_f(low) - slope * low)))
    words.require_psd(share - weight * segments.mu)
    words.require_psd(weight * points[-1] - share)

    words.require_equal(words.total([*weights, weight]), identity)
    words.require_equal(words.total([*shares, share]), X)
    return words.total([*costs, words.trace(value)])


def _whitening(S: Array) -> tuple[Array, float]:
    """W with W S Wᵀ = I, and log det S."""
    return np.linalg.inv(np.linalg.cholesky(S)), float(np.linalg.slogdet(S)[1])


def cvxpy_model(S: Array, segments: Segments = DEFAULT, *, embed: bool = False) -> tuple[Any, Any]:
    import cvxpy as cp

    covariance = cp.Variable(S.shape, symmetric=True)
    constraints = [cp.diag(covariance) == 1]
    if embed:
        term = cg.embed(covariance, cov=S, approximation=segments)
        return cp.Problem(cp.Minimize(term.objective), constraints + term.constraints), covariance
    words = Words(
        lambda: cp.Variable(S.shape, PSD=True),
        lambda matrix: constraints.append(matrix >> 0),
        lambda left, right: constraints.append((left - right)[np.tril_indices(len(S))] == 0),
        cp.bmat,
        cp.trace,
        cp.sum,
    )
    W, log_det = _whitening(S)
    objective = _hybrid(words, W @ covariance @ W.T, np.eye(len(S)), segments) + log_det
    return cp.Problem(cp.Minimize(objective), constraints), covariance


def picos_model(S: Array, segments: Segments = DEFAULT, *, embed: bool = False) -> tuple[Any, Any]:
    import picos

    problem, covariance = picos.Problem(solver="cvxopt"), picos.SymmetricVariable("covariance", len(S))
    problem.require(picos.maindiag(covariance) == 1)
    if embed:
        term = cg.embed(covariance, cov=S, approximation=segments)
        problem.require(term.constraints)
        problem.minimize = term.objective
        return problem, covariance

    def psd_variable() -> Any:
        matrix = picos.SymmetricVariable(f"M{len(problem.constraints)}", len(S))
        problem.require(matrix >> 0)
        return matrix

    words = Words(
        psd_variable,
        lambda matrix: problem.require(matrix >> 0),
        lambda left, right: problem.require((left - right).trilvec == 0),
        picos.block,
        picos.trace,
        picos.sum,
    )
    W, log_det = _whitening(S)
    X = picos.Constant(W) * covariance * picos.Constant(W.T)
    problem.minimize = _hybrid(words, X, picos.I(len(S)), segments) + log_det
    return problem, covariance


def fusion_model(S: Array, segments: Segments = DEFAULT, *, embed: bool = False) -> tuple[Any, Any]:
    """The caller disposes of the model."""
    import mosek.fusion.pythonic  # noqa: F401 (adds the operators)
    from mosek.fusion import Domain, Expr, Matrix, Model, ObjectiveSense

    model, d = Model(), len(S)
    covariance = model.variable(Domain.inPSDCone(d))
    model.constraint(covariance.diag(), Domain.equalsTo(1.0))
    if embed:
        model.objective(ObjectiveSense.Minimize, cg.embed(covariance, cov=S, approximation=segments).objective)
        return model, covariance
    triangle = np.column_stack(np.tril_indices(d)).astype(np.int32)
    words = Words(
        lambda: model.variable(Domain.inPSDCone(d)),
        lambda matrix: model.constraint(matrix, Domain.inPSDCone()),
        lambda left, right: model.constraint(Expr.sub(left, right).pick(triangle), Domain.equalsTo(0.0)),
        Expr.stack,
        lambda matrix: Expr.dot(Matrix.eye(d), matrix),
        Expr.add,
    )
    W, log_det = _whitening(S)
    X = Expr.mul(Expr.mul(W, covariance), W.T.copy())
    model.objective(ObjectiveSense.Minimize, _hybrid(words, X, Matrix.eye(d), segments) + log_det)
    return model, covariance
