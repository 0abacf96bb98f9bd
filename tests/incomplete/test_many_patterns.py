"""The likelihood from missing blocks of the precision matrix, against the general one."""

import numpy as np
import pytest
from reference import draw, entry_error
from scipy.linalg import toeplitz

import conegauss as cg
from conegauss.objectives import patterns
from conegauss.objectives.patterns import PatternLikelihood
from conegauss.optimize import ConicSolver, FeasibleSet, NonlinearProgram, Objective, OptimizerOptions, Start, minimize

D, N = patterns.MIN_DIMENSION, 160


def simulate_rows(rho=0.6):
    rows = draw(toeplitz(rho ** np.arange(D)), N) + 0.3
    rows[np.random.default_rng(1).random(rows.shape) < 0.2] = np.nan
    return rows


def get_objective(fit):
    return fit._estimate.minimum.problem.program.objective


@pytest.mark.parametrize("options", [{}, {"assume_centered": True}, {"weights": 0.5 + np.arange(N) % 3}])
@pytest.mark.parametrize(
    ("structure", "rho"), [(cg.Toeplitz(3), 0.3), (cg.Toeplitz(2), 0.3j), (cg.Autoregressive(), 0.6)], ids=repr
)
def test_derivatives_match_block_likelihood(structure, rho, options):
    fit = cg.fit(simulate_rows(rho), structure, starts=1, **options)
    objective, point = get_objective(fit), fit._estimate.minimum.point * np.linspace(1.2, 0.8, len(fit.parameters))
    assert isinstance(objective, PatternLikelihood)
    assert objective.compute_value(point) == pytest.approx(objective.general.compute_value(point), abs=1e-12)
    for actual, expected in zip(
        *(each.compute_derivatives(point) for each in (objective, objective.general)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize(
    ("structure", "rho", "constraints"),
    [
        (cg.Toeplitz(), 0.6, None),
        (cg.Toeplitz(), 0.6j, None),
        (cg.Toeplitz(), 1 - 3e-5, None),
        (cg.Unstructured(), 0.6, None),
        (cg.Correlation(), 0.6, None),
        (cg.Toeplitz(4), 0.4, lambda C: [C[0, 1] <= 0.3]),
    ],
)
def test_fit_matches_block_likelihood(monkeypatch, structure, rho, constraints):
    actual = cg.fit(simulate_rows(rho), structure, constraints=constraints, starts=1)
    monkeypatch.setattr(patterns, "MIN_PATTERNS", np.inf)
    expected = cg.fit(simulate_rows(rho), structure, constraints=constraints, starts=1)
    assert isinstance(get_objective(actual), PatternLikelihood)
    assert not isinstance(get_objective(expected), PatternLikelihood)
    assert entry_error(actual.covariance, expected.covariance) < 1e-7
    assert actual.objective == pytest.approx(expected.objective, abs=1e-8)
    assert actual.certificate.least_curvature == pytest.approx(expected.certificate.least_curvature, rel=1e-4)
    np.testing.assert_allclose(actual.mean, expected.mean, atol=1e-7)
    np.testing.assert_allclose(actual.standard_errors, expected.standard_errors, rtol=1e-4)


def test_indefinite_covariance_with_definite_blocks_is_in_domain():
    rows = simulate_rows()
    rows[np.arange(N), np.arange(N) % D] = np.nan
    objective = get_objective(cg.fit(rows, cg.CompoundSymmetry()))
    point = np.array([1, -1 / (D - 1.5)])
    assert isinstance(objective, PatternLikelihood)
    assert objective.compute_value(point) == objective.general.compute_value(point) < np.inf


class Saddle(Objective):
    """x² + x⁴ − y². A run that starts at y = 0 never has a gradient along y."""

    has_fast_hessian_operator = True

    def evaluate(self, points, problem_indices):
        return points[:, 0] ** 2 + points[:, 0] ** 4 - points[:, 1] ** 2, (points,)

    def compute_gradients(self, state):
        return state[0] * [2, -2] + state[0] ** 3 * [4, 0], state

    def compute_hessians(self, state, metric_weights):
        hessian = np.diag([2 + 12 * state[0][0, 0] ** 2, -2])
        return (hessian + metric_weights[0] * (np.abs(hessian) - hessian))[None]

    def make_hessian_operator(self, state, metric_weight):
        return self.compute_hessians(state, [metric_weight])[0].__matmul__

    def make_preconditioner(self, point):
        return lambda gradient: gradient / 2

    def compute_scales(self, point):
        return np.ones(2)


def test_operator_steps_do_not_report_saddle_as_strict():
    start = Start(np.array([1.0, 0]), np.zeros(2))
    (result,) = minimize(NonlinearProgram(Saddle(), FeasibleSet()), [start], OptimizerOptions(), ConicSolver())
    assert result.is_converged and not result.step.is_newton
