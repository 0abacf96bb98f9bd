"""The optimiser's two layouts of its state, and the objectives that exploit a structure."""

import numpy as np
import pytest
from reference import draw, load_case
from scipy.linalg import toeplitz

import conegauss as cg
from conegauss.objectives import GaussianLikelihood
from conegauss.objectives.toeplitz import MAX_COSINE_DIMENSION, ToeplitzLikelihood
from conegauss.optimize import Start, newton
from conegauss.search.initialization import draw_random_starts
from conegauss.structures.entries import EntryModel
from conegauss.structures.toeplitz import ToeplitzModel


@pytest.mark.parametrize("name", ["correlation_setosa", "toeplitz_banded_nile", "geodesic"])
def test_vectorized_runs_match_separate_runs(monkeypatch, name):
    if name == "geodesic":
        anchors = [toeplitz(rho ** np.arange(4)) for rho in (0.1, 0.8, -0.5)]
        fit = cg.fit(draw(np.diag([1.0, 2, 3, 4]), 9), cg.GeodesicFamily(anchors), starts=1)
    else:
        fit = cg.fit(**load_case(name)[1], starts=1)
    best = fit._estimate.minimum
    points = draw_random_starts(best.problem, best.point, 3 * newton.MIN_VECTORIZED_RUNS, np.random.default_rng(0))
    starts = [Start(point, best.point, known_minimum=(best.point, best.value)) for point in points]
    vectorized = best.problem.minimize(starts)
    monkeypatch.setattr(newton, "MIN_VECTORIZED_RUNS", np.inf)
    for actual, expected in zip(vectorized, best.problem.minimize(starts), strict=True):
        assert (actual.status, actual.iterations, actual.fallbacks) == (
            expected.status,
            expected.iterations,
            expected.fallbacks,
        )
        assert actual.value == pytest.approx(expected.value, abs=1e-9)
        if expected.is_converged:
            assert actual.step.is_newton == expected.step.is_newton
            np.testing.assert_allclose(actual.step.factor, expected.step.factor, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("d", "lag_count"), [(1, 1), (2, 2), (7, 7), (8, 3), (34, 34), (35, 35), (MAX_COSINE_DIMENSION, 60)]
)
def test_toeplitz_likelihood_matches_general_likelihood(d, lag_count):
    model, rows = ToeplitzModel(d, lag_count, False), draw(np.eye(d), 4 * d).reshape(2, -1, d)
    points = np.array([0.3 ** np.arange(lag_count), 2 * (-0.2) ** np.arange(lag_count)])
    outputs = []
    for likelihood in (ToeplitzLikelihood, GaussianLikelihood):
        objective = likelihood(model, rows.mT @ rows / (2 * d))
        values, state = objective.evaluate(points, [1, 0])
        gradients, state = objective.compute_gradients(state)
        product = objective.make_hessian_operator(tuple(part[:1] for part in state), 0.3)(points[1])
        outputs.append((values, gradients, objective.compute_hessians(state, np.array([0.0, 1.0])), product))
    for actual, expected in zip(*outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-11 * d)


@pytest.mark.parametrize("dtype", [float, complex])
def test_correlation_retraction_is_tangent_and_definite(dtype):
    rows = draw(np.eye(5, dtype=dtype), 6)
    problem = cg.fit(rows, cg.Correlation(), starts=1)._estimate.minimum.problem
    model, objective = problem.model, problem.program.objective
    point = model.estimate_parameters(rows.T @ rows.conj())
    step = np.random.default_rng(0).standard_normal(len(point))
    near, far = objective.retract(np.array([point, point]), np.array([1e-8 * step, 3 * step]))
    np.testing.assert_allclose((near - point) / 1e-8, step, atol=1e-4)
    assert objective.compute_value(far) < objective.compute_value(point + 3 * step) == np.inf


@pytest.mark.parametrize("d", [1, 4, 11, 12, 32, 33])
@pytest.mark.parametrize("has_unit_diagonal", [False, True])
def test_entry_model_tables_match_basis(d, has_unit_diagonal):
    free = np.ones((d, d), bool) if d <= 12 else toeplitz(np.arange(d)) < 2
    model = EntryModel(free & ~(np.eye(d, dtype=bool) & has_unit_diagonal & (d > 1)), tuple(map(str, range(d))), False)
    basis, rng = model.basis.toarray().T.reshape(-1, d, d), np.random.default_rng(d)
    theta, roots = rng.standard_normal((2, len(basis))), rng.standard_normal((2, 2, d, d))
    np.testing.assert_allclose(model.compute_matrix(theta), np.tensordot(theta, basis, 1) + model.offset)
    left, right = roots @ roots.mT
    for other in (left, right):
        expected = np.einsum("skij,slji->skl", left[:, None] @ basis, other[:, None] @ basis)
        np.testing.assert_allclose(model.compute_gram(left, other), expected, atol=1e-9)
