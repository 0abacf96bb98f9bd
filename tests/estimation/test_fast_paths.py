"""Objectives and closed forms for large models, against the general likelihood."""

import numpy as np
import pytest
from reference import draw, entry_error, objective

import conegauss as cg
from conegauss.geodesics import nested
from conegauss.objectives import GaussianLikelihood, banded
from conegauss.objectives.gaussian import NonlinearGaussianLikelihood
from conegauss.optimize import conjugate_gradient
from conegauss.structures import DataLayout
from conegauss.structures.entries import EntryModel


def get_lags(d):
    return np.abs(np.subtract.outer(range(d), range(d)))


def draw_wishart(d, seed, dtype=float):
    rows = draw(np.eye(d, dtype=dtype), 3 * d, seed)
    return rows.T @ rows.conj() / len(rows)


@pytest.mark.parametrize(("d", "bandwidth"), [(30, 0), (49, 3), (48, 1), (70, banded.BLOCK_SIZE + 5)])
def test_banded_derivatives_match_general_likelihood(d, bandwidth):
    rng, lags = np.random.default_rng(d), get_lags(d)
    is_kept = rng.random((d, d)) < 0.9
    model = EntryModel((lags == 0) | ((lags <= bandwidth) & is_kept & is_kept.T), tuple(map(str, range(d))), False)
    point = model.estimate_parameters(np.eye(d) + 0.3 * draw_wishart(d, 1))
    step, outputs = rng.standard_normal(len(point)), []
    S = draw_wishart(d, 2)[None]
    for likelihood in (banded.BandedLikelihood(model, S, bandwidth), GaussianLikelihood(model, S)):
        product = likelihood.make_hessian_operator(likelihood.compute_gradient(point)[1], 0.2)(step)
        outputs.append([likelihood.compute_value(point), *likelihood.compute_derivatives(point), product])
        assert likelihood.compute_value(-point) == np.inf
    for actual, expected in zip(*outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-11)


@pytest.mark.parametrize(("bandwidth", "max_products"), [(2, 200), (2, 2), (5, 200)])
def test_banded_fit_matches_general_fit(monkeypatch, bandwidth, max_products):
    lags = get_lags(d := banded.MIN_BANDED_DIMENSION)
    rows, structure = draw(0.5**lags, 4 * d), cg.Pattern(lags <= bandwidth)
    monkeypatch.setattr(conjugate_gradient, "MAX_PRODUCTS_PER_HESSIAN", max_products)
    actual = cg.fit(rows, structure)
    monkeypatch.setattr(banded, "MIN_BANDED_DIMENSION", d + 1)
    expected = cg.fit(rows, structure)
    types = [type(fit._estimate.minimum.problem.program.objective) for fit in (actual, expected)]
    assert types == [banded.BandedLikelihood, GaussianLikelihood]
    assert entry_error(actual.covariance, expected.covariance) < 1e-7
    assert actual.certificate.stationarity < 1e-6
    assert actual.certificate.least_curvature == pytest.approx(expected.certificate.least_curvature, rel=1e-2)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("d", "n"), [(2, 9), (6, 3), (6, 40), (100, 30)])
def test_compound_symmetry_closed_form_matches_linear_fit(d, n, dtype):
    rows = draw((np.eye(d) + 0.3).astype(dtype), n)
    actual, expected = (cg.fit(rows, each) for each in (cg.CompoundSymmetry(), cg.Linear([np.eye(d), 1 - np.eye(d)])))
    assert (actual.certificate.iterations, actual.optimality) == (0, "global")
    assert entry_error(actual.covariance, expected.covariance) < 1e-8
    assert actual.objective == pytest.approx(objective(actual.covariance, actual.sample_covariance), abs=1e-10)


@pytest.mark.parametrize(("dtype", "scale"), [(float, False), (complex, True)])
@pytest.mark.parametrize("d", [nested.MIN_SQUARED_ORDER - 1, nested.MIN_SQUARED_ORDER])
def test_nested_geodesic_derivatives_match_differences_of_the_matrix(d, dtype, scale):
    A, B, C, D, S = (draw_wishart(d, seed, dtype) for seed in range(5))
    family = cg.GeodesicFamily([A, B, cg.Geodesic(C, D)], scale=scale)
    model, point = family.bind(DataLayout(tuple(map(str, range(d))), dtype is complex)), np.array([0.3, 1.4, 0.6, 0.2])
    point = point[: 3 + scale]
    expected_matrix = cg.Geodesic(cg.Geodesic(A, B)(0.3), cg.Geodesic(C, D)(1.4))(0.6) * np.exp(0.2 * scale)
    assert entry_error(family(point), expected_matrix) < 1e-11
    differences = [(family(point + step) - family(point - step)) / 2e-6 for step in 1e-6 * np.eye(len(point))]
    np.testing.assert_allclose(model.compute_jacobian(point), differences, atol=1e-7)
    fast, general = model.make_objective(S), NonlinearGaussianLikelihood(model, S[None])
    assert fast.compute_value(point) == pytest.approx(objective(expected_matrix, S), abs=1e-10)
    for actual, expected in zip(fast.compute_derivatives(point), general.compute_derivatives(point), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)
