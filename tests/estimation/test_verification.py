"""Constraints on the returned matrix, checked with NumPy; and the library's own check of them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import CASES, draw, objective
from scipy import linalg

import conegauss as cg
from conegauss.constraints import canonicalization
from conegauss.constraints.constrained_model import build_constrained_model
from conegauss.optimize import ConicSolver
from conegauss.search.phase_one import solve_phase_one
from conegauss.structures import DataLayout

MARKS = pd.read_csv(CASES / "pattern_marks.csv")


def draw_complex(d):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((100, d)) + 1j * rng.standard_normal((100, d))
    return rows, rows.T @ rows.conj() / 100


# The rows of a constraint on the whole complex matrix are dense up to d = 11 and sparse from d = 12.
@pytest.mark.parametrize("d", [11, 12, 14])
def test_complex_eigenvalue_floor_matches_clipping(d):
    rows, S = draw_complex(d)
    values, vectors = np.linalg.eigh(S)
    fit = cg.fit(rows, assume_centered=True, constraints=lambda C: [C >> 2 * np.eye(d)])
    assert_allclose(fit.covariance, vectors * values.clip(min=2) @ vectors.conj().T, atol=1e-6)
    assert fit.optimality == "global" and fit.certificate.stationarity < 1e-6


@pytest.mark.parametrize("d", [11, 12, 14])
def test_complex_equalities_and_norms_hold(d):
    rows, S = draw_complex(d)
    target = np.eye(d) + 0.3j * (np.eye(d, k=1) - np.eye(d, k=-1))
    assert_allclose(cg.fit(rows, constraints=lambda C: [target == C]).covariance, target, atol=1e-12)
    fit = cg.fit(rows, assume_centered=True, constraints=lambda C: [cg.norm(C - target) <= 1], starts=1)
    K, difference = np.linalg.inv(fit.covariance), fit.covariance - target
    assert np.linalg.norm(difference) == pytest.approx(1)
    assert_allclose(K - K @ S @ K, -fit.duals[0] * difference, atol=1e-6)


@pytest.mark.parametrize("d", [11, 12, 14])
def test_complex_intersection_matches_the_smaller_structure(d):
    rows = draw_complex(d)[0]
    expected = cg.fit(rows, cg.Toeplitz()).covariance
    assert_allclose(cg.fit(rows, cg.Unstructured() & cg.Toeplitz()).covariance, expected, atol=1e-7)


@pytest.mark.parametrize("cap", [1e2, 1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 1e-10])
def test_variance_cap_matches_closed_form_or_raises(cap):
    w, S = np.ones(5), MARKS.cov(ddof=0).to_numpy()
    try:
        fit = cg.fit(MARKS, constraints=lambda C: [w @ C @ w <= cap])
    except cg.SolverError:
        assert cap < 1e-3
        return
    variance = w @ S @ w
    assert w @ fit.covariance @ w == pytest.approx(cap, rel=1e-4)
    assert fit.objective == pytest.approx(
        np.linalg.slogdet(S)[1] + 4 + np.log(cap / variance) + variance / cap, rel=1e-6
    )


@pytest.mark.parametrize("approximation", [None, cg.Rational()])
@pytest.mark.parametrize(
    "constraints",
    [
        lambda C: [C[0, 1] >= 0.9],
        lambda C: [C[0, 1] == 0.9],
        lambda C: [C >> 0.9 * np.eye(3)],
        lambda C: [cg.norm(C - np.eye(3)) <= 0.2],
    ],
)
def test_corrupted_offsets_are_detected(constraints, approximation, monkeypatch):
    make_constraint = canonicalization._make_real_constraint

    def corrupt(constraint, matrix, offset):
        return make_constraint(constraint, matrix, 0.8 * offset)

    monkeypatch.setattr(canonicalization, "_make_real_constraint", corrupt)
    with pytest.raises(cg.SolverError) as caught:
        cg.fit(cov=linalg.toeplitz([1, 0.5, 0.2]), constraints=constraints, approximation=approximation)
    assert caught.value.status == "not feasible" and len(caught.value.constraints) == 1


def test_corrupted_rows_that_stay_feasible_are_detected(monkeypatch):
    make_constraint = canonicalization._make_real_constraint

    def tighten(constraint, matrix, offset):
        return make_constraint(constraint, matrix, 1.2 * offset)

    monkeypatch.setattr(canonicalization, "_make_real_constraint", tighten)
    with pytest.raises(cg.SolverError) as caught:
        cg.fit(cov=linalg.toeplitz([1, 0.5, 0.2]), constraints=lambda C: [C[0, 1] >= 0.7])
    assert caught.value.status == "not stationary"


@pytest.mark.parametrize("total", [499.5, 499.99, 400])
def test_nearly_feasible_constraints_are_named(total):
    with pytest.raises(cg.InfeasibleError) as caught:
        cg.fit(MARKS, constraints=lambda C: [C >> 100 * np.eye(5), C.trace() <= total])
    assert caught.value.constraints == ("C >> array(5x5)", f"C.trace() <= {total}")


@pytest.mark.parametrize("floor", [1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8])
def test_variance_floors_far_above_the_data(floor):
    data = MARKS / MARKS.std(ddof=0)
    S = data.cov(ddof=0).to_numpy()
    fit = cg.fit(data, constraints=lambda C: [C[0, 0] >= floor, C[1, 1] >= floor])
    # The other variables are free given these two, whose correlation r minimises a function of one variable.
    r = 1 - np.geomspace(1e-2 / floor, 1, 200_001)
    best = np.min(np.log(floor**2 * (1 - r) * (1 + r)) + (2 - 2 * r * S[0, 1]) / (floor * (1 - r) * (1 + r)))
    conditional = np.linalg.slogdet(S)[1] - np.linalg.slogdet(S[:2, :2])[1] + 3
    assert fit.objective == pytest.approx(best + conditional, abs=1e-5)
    assert fit.covariance.diagonal()[:2].min() >= floor


@pytest.mark.parametrize(
    "inequalities",
    [
        lambda C: [C[0, 1] >= 100, C[0, 1] <= 100, C[0, 2] >= 90, 2 * C[0, 2] <= 180],
        lambda C: [abs(C[0, 1:3] - np.array([100, 90])) <= 0],
        lambda C: [C[0, 1] >= 100, C[0, 2] >= 90, C[0, 1] + C[0, 2] <= 190],
    ],
)
def test_implicit_equalities_count_as_equalities(inequalities):
    expected = cg.fit(MARKS, constraints=lambda C: [C[0, 1] == 100, C[0, 2] == 90])
    fit = cg.fit(MARKS, constraints=inequalities)
    assert fit.parameter_count == expected.parameter_count == 18
    assert fit.aic == pytest.approx(expected.aic) and fit.likelihood_ratio.df == 2
    assert_allclose(fit.standard_errors, expected.standard_errors, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("size", [1e3, 1e9, 1e13, 1e15, 1e20])
def test_closure_under_inversion_is_not_claimed_for_a_dominant_entry(size):
    structure = cg.Linear([np.eye(8), np.diag([size, 1, 1, 1, 1, 1, 0, 0])], nonnegative=True)
    variances = np.array([1e3, 30, 30, 30, 30, 30, 1, 1.0])
    fit = cg.fit(cov=np.diag(variances), structure=structure, starts=1)
    assert "closed under inversion" not in fit.certificate.reason
    if fit.optimality == "global":
        grid = np.geomspace(1e-22, 1e3, 200)
        values = [
            objective(a * np.eye(8) + b * structure._matrices[1], np.diag(variances)) for a in grid[160:] for b in grid
        ]
        assert fit.objective <= min(values) + 1e-9


def test_closure_under_inversion_is_found_for_rotated_projectors():
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((5, 5)))[0]
    projectors = [rotation[:, part] @ rotation[:, part].T for part in (slice(2), slice(2, 5))]
    fit = cg.fit(draw(np.diag([1, 9, 2, 30, 4.0]), 6), cg.Linear(projectors))
    assert "closed under inversion" in fit.certificate.reason


@pytest.mark.parametrize("seed", range(12))
def test_variance_floors_on_random_data_match_the_reduced_problem(seed):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((30, 7)) @ rng.standard_normal((7, 7))
    S = np.cov(rows.T, bias=True)
    floor = S.trace() * 10 ** rng.uniform(4, 6.5)
    fit = cg.fit(rows, constraints=lambda C: [C.diagonal()[:2] >= floor], starts=1)
    # Given the first two variables, the regression of the others is unconstrained.
    assert_allclose(
        np.linalg.solve(fit.covariance[:2, :2], fit.covariance[:2]), np.linalg.solve(S[:2, :2], S[:2]), atol=1e-4
    )
    assert fit.covariance.diagonal()[:2].min() == pytest.approx(floor) and fit.certificate.stationarity < 1e-3


@pytest.mark.parametrize("factor", [1e-12, 1e-8, 1e8, 1e12])
def test_phase_one_does_not_depend_on_the_units_of_the_bounds(factor):
    def constraints(C):
        return [C.diagonal() >= factor, C.diagonal() <= 2 * factor, C[0, 1] >= factor / 2]

    constrained = build_constrained_model(None, constraints, DataLayout(("a", "b", "c")))
    covariance = constrained.model.compute_matrix(solve_phase_one(constrained, np.ones(3), ConicSolver())) / factor
    assert np.linalg.eigvalsh(covariance)[0] > 0 and covariance[0, 1] > 0.499
    assert_allclose(covariance.diagonal(), 1.5, atol=0.501)


def test_operator_solver_takes_over_where_dense_steps_stall():
    rng = np.random.default_rng(7)
    mixing = rng.standard_normal((rng.integers(3, 9),) * 2)
    rows = rng.standard_normal((32, 8)) @ mixing
    S, radius = np.cov(rows.T, bias=True), rows.var(axis=0).mean()
    fit = cg.fit(rows, constraints=lambda C: [cg.norm(C - radius * np.eye(8)) <= radius, C[0, 1] >= 0], starts=1)
    K, difference = np.linalg.inv(fit.covariance), fit.covariance - radius * np.eye(8)
    residual = K - K @ S @ K + fit.duals[0] * difference / radius
    residual[[0, 1], [1, 0]] -= fit.duals[1] / 2
    factor = np.linalg.cholesky(fit.covariance)
    assert np.linalg.norm(difference) == pytest.approx(radius) and np.abs(factor.T @ residual @ factor).max() < 1e-5
