"""The O(d log d) likelihood of long autoregressive series, against the general one."""

import tracemalloc

import numpy as np
import pytest
from scipy.signal import lfilter

import conegauss as cg
from conegauss.objectives import BlockLikelihood
from conegauss.objectives.components import series


def draw_series(coefficients, shape, seed=0):
    return lfilter([1], [1, *np.negative(coefficients)], np.random.default_rng(seed).standard_normal(shape))


def build_trend(d):
    return np.column_stack([np.ones(d), np.linspace(-1, 1, d)])


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"assume_centered": True},
        {"design": build_trend(40)},
        {"design": build_trend(40), "reml": True},
        {"design": build_trend(40), "reml": True, "weights": [2, 0.5, 1]},
    ],
    ids=lambda options: "-".join(options),
)
def test_series_likelihood_matches_general_one(order, options, monkeypatch):
    rows = draw_series([0.6, -0.2], (3, 40))
    fit = cg.fit(rows, cg.Autoregressive(order), **options)
    problem, point = fit._estimate.minimum.problem, 0.8 * fit.parameters
    assert isinstance(problem.program.objective, series.SeriesLikelihood)
    general = BlockLikelihood(problem.model, problem.blocks.built, fit.reml).compute_derivatives(point)
    for derivative, expected in zip(problem.program.objective.compute_derivatives(point), general, strict=True):
        np.testing.assert_allclose(derivative, expected, atol=1e-9)

    monkeypatch.setattr(series, "MIN_VARIABLES_PER_ROW", 100)
    expected = cg.fit(rows, cg.Autoregressive(order), **options)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-9)
    np.testing.assert_allclose(fit.covariance, expected.covariance, atol=1e-8)
    np.testing.assert_allclose(fit.parameter_standard_errors, expected.parameter_standard_errors, rtol=1e-6)
    if "design" in options:
        np.testing.assert_allclose(fit.coefficient_table(), expected.coefficient_table(), rtol=1e-5)


def test_long_series_forms_no_covariance_matrix():
    d = 20_000
    rows = draw_series([1.2, -0.4], (1, d))
    tracemalloc.start()
    fit = cg.fit(rows, cg.Autoregressive(2), design=build_trend(d))
    fit.summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * d
    np.testing.assert_allclose(fit.components["coefficients"], [1.2, -0.4], atol=0.03)


def test_unit_root_under_reml_ends_on_correlation_bound():
    rows = draw_series([1], (1, 300)) + np.arange(300)
    fit = cg.fit(rows, cg.Autoregressive(), design=np.ones((300, 1)), reml=True)
    assert fit.certificate.active[0].startswith("correlation <= ")
    # The supremum is the likelihood of independent differences; the bound costs its first-order term.
    mean_square = np.mean(np.diff(rows) ** 2)
    supremum = -299 / 2 * (np.log(2 * np.pi * mean_square) + 1)
    slope = 299 / 4 * ((rows[0, -1] - rows[0, 0]) ** 2 / (299 * mean_square) - 1)
    assert fit.log_likelihood == pytest.approx(supremum - slope * (1 - fit.parameters[1]), abs=2e-4)


@pytest.mark.parametrize("structure", [cg.Autoregressive(), cg.Heterogeneous(cg.Autoregressive())], ids=repr)
def test_nearly_singular_rows_converge_to_rounding_error(structure):
    rng = np.random.default_rng(1)
    rows = rng.standard_normal((20, 1)) + 1e-5 * rng.standard_normal((20, 5))
    assert 1e-11 < 1 - cg.fit(rows, structure).parameters[-1] < 1e-9


@pytest.mark.parametrize("coefficients", [[1], [1.5, -0.5], [-0.999]], ids=str)
def test_series_near_unit_root_matches_least_squares(coefficients):
    (values,), order = draw_series(coefficients, (1, 5000), 2), len(coefficients)
    fit = cg.fit([values], cg.Autoregressive(order), assume_centered=True)
    lagged = np.column_stack([values[order - lag : -lag] for lag in range(1, order + 1)])
    np.testing.assert_allclose(fit.components["coefficients"], np.linalg.lstsq(lagged, values[order:])[0], atol=1e-3)
