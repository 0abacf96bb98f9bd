"""Seeded problems with constraints and penalties, each written for conegauss and for CVXPY, and a first-order check."""

from typing import NamedTuple

import numpy as np

import conegauss as cg
from tests.reference import draw


def draw_factor_rows(d, n=None, seed=0, is_complex=False):
    """Return n rows, by default 4d, of unit mean square, with one common factor and four sparse ones."""
    rng = np.random.default_rng(seed)
    loadings = 0.5 * rng.standard_normal((d, 5)) * (rng.random((d, 5)) < 0.4)
    loadings[:, 0] = rng.uniform(0.2, 0.7, d)
    if is_complex:
        loadings = loadings * np.exp(1j * rng.uniform(-1, 1, (d, 5)))
    rows = draw(loadings @ loadings.conj().T + np.diag(rng.uniform(0.4, 1.4, d)), n or 4 * d, seed + 1)
    return rows / np.sqrt((np.abs(rows) ** 2).mean(axis=0))


def make_factor_correlation(d, n=None, seed=0, is_complex=False):
    rows = draw_factor_rows(d, n, seed, is_complex)
    return rows.T @ rows.conj() / len(rows)


def draw_radar_snapshots(n, seed=0):
    """Return n snapshots of a uniform array of 32 sensors, with unit noise and three jammers 40 dB above it."""
    angles = np.random.default_rng(seed).uniform(-1.2, 1.2, 3)
    steering = np.exp(1j * np.pi * np.outer(np.arange(32), np.sin(angles)))
    return draw(1e4 * steering @ steering.conj().T + np.eye(32), n, seed)


def list_constraints(C):
    """Return ten constraints that a multiple of the identity satisfies, or nearly so."""
    d, rng = len(C), np.random.default_rng(0)
    A, weights, identity = rng.standard_normal((2, d)), rng.random(d), np.eye(d)
    return [
        C.real >= 0,
        C >> 0.7 * identity,
        C << 1.8 * identity,
        cg.norm(C - identity) <= 0.9,
        cg.norm(C - identity, 2) <= 0.6,
        cg.norm(C[:2, 2:], 2) <= 0.3,
        (weights @ C @ weights).real <= 1.1 * weights @ weights,
        C[0, 1] == 0.1,
        A @ C @ A.T << 1.05 * A @ A.T,
        abs((C - identity).real) <= 0.25,
    ]


def compute_gradient(covariance, S):
    precision = np.linalg.inv(covariance)
    return precision - precision @ S @ precision


class Library(NamedTuple):
    """The functions whose names differ between conegauss and CVXPY."""

    multiply: object
    l1: object
    norm: object
    real: object


OURS = Library(lambda W, X: W * X, lambda X: abs(X).sum(), cg.norm, lambda X: X.real)
PENALTIES = {
    "l1": lambda f, C, identity: 0.1 * f.l1(f.multiply(1 - identity, C)),
    "two centres": lambda f, C, identity: 0.05 * f.l1(C - identity) + 0.05 * f.l1(C - 0.3),
    "fused": lambda f, C, identity: 0.2 * f.l1(C[0, 1:-1] - C[0, 2:]),
    "frobenius": lambda f, C, identity: 0.3 * f.norm(C - identity, "fro"),
    "frobenius at its kink": lambda f, C, identity: 30 * f.norm(C - identity, "fro"),
    "ridge": lambda f, C, identity: 0.2 * f.norm(C - identity, "fro") ** 2,
    "spectral": lambda f, C, identity: 0.3 * f.norm(C - identity, 2),
    "nuclear": lambda f, C, identity: 0.2 * f.norm(C - identity, "nuc"),
    "rectangular": lambda f, C, identity: 0.3 * f.norm(C[:2, 2:], "nuc") + 0.1 * f.norm(C[:3, 1:], 2),
    "affine": lambda f, C, identity: 0.3 * f.real(C[0, 0] + C[0, 1] / 2) + 2,
    "elastic net": lambda f, C, identity: 0.1 * (f.l1(f.multiply(1 - identity, C)) + f.norm(C - identity, "fro") ** 2),
}


def measure_proximal_step(fit, S, penalty, constrain=lambda C: []):
    """Return the largest entry of the proximal gradient step from the estimate, by CVXPY, and the penalty there.

    The step is zero exactly at a stationary point.
    """
    import cvxpy as cp

    d, is_complex = len(S), np.iscomplexobj(S)
    C = cp.Variable((d, d), hermitian=True) if is_complex else cp.Variable((d, d), symmetric=True)
    library = Library(cp.multiply, lambda X: cp.sum(cp.abs(X)), cp.norm, cp.real if is_complex else lambda X: X)
    term, target = penalty(library, C, np.eye(d)), fit.covariance - compute_gradient(fit.covariance, S)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(C - target) / 2 + term), constrain(C))
    problem.solve("CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    step, C.value = np.abs(C.value - fit.covariance).max(), fit.covariance
    return step, float(term.value)
