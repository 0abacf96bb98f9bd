"""Sandwich errors, the scaled test, residuals and the kurtosis check, against direct computations."""

import numpy as np
import pytest
from reference import draw
from scipy import linalg, stats

import conegauss as cg

TOEPLITZ = linalg.toeplitz([2.0, 0.9, 0.3])
COMPLEX_TOEPLITZ = linalg.toeplitz([2, -0.9j, 0.3])


def draw_student_rows(covariance, row_count, seed=0):
    return draw(covariance, row_count, seed) * np.sqrt(6 / np.random.default_rng(seed + 1).chisquare(8, (row_count, 1)))


def compute_influence_covariance(estimate, row_count):
    """Return the sum of the outer products of the derivatives of `estimate(weights)`: the infinitesimal jackknife."""
    changes = np.array([estimate(1 + step) - estimate(1 - step) for step in 1e-4 * np.eye(row_count)]) / 2e-4
    changes -= changes.mean(axis=0)
    return changes.T @ changes.conj()


@pytest.mark.parametrize("covariance", [TOEPLITZ, COMPLEX_TOEPLITZ])
def test_unstructured_errors_are_those_of_sample_moments(covariance):
    data = draw_student_rows(covariance, 40)
    fit, centered = cg.fit(data, robust=True), data - data.mean(axis=0)
    products = centered[:, :, None] * centered[:, None, :].conj()
    assert fit.robust and fit.standard_errors == pytest.approx(products.std(axis=0) / np.sqrt(40))
    assert fit.coefficient_covariance == pytest.approx(products.mean(axis=0) / 40)
    assert fit.coefficient_table()["df"].to_numpy() == pytest.approx(39 * (1 + np.iscomplexobj(data)))


@pytest.mark.parametrize("kind", ["shared", "complex", "nonlinear", "groups", "per row", "reml"])
def test_sandwich_with_missing_values_equals_infinitesimal_jackknife(kind):
    rng, data = np.random.default_rng(0), draw_student_rows(COMPLEX_TOEPLITZ if kind == "complex" else TOEPLITZ, 16)
    data[:5, 2] = np.nan
    structures = {
        "nonlinear": cg.Autoregressive(),
        "per row": cg.RandomEffects(1 + rng.random((16, 3, 1))) + cg.Identity(),
    }
    options = {"structure": structures.get(kind, cg.Toeplitz()), "reml": kind == "reml", "starts": 1}
    options |= {"groups": np.arange(16) % 2} if kind == "groups" else {"design": rng.standard_normal((16, 3, 2))}
    expected = compute_influence_covariance(lambda weights: cg.fit(data, weights=weights, **options).parameters, 16)
    actual = cg.fit(data, robust=True, **options).parameter_covariance
    # A row's weight also changes the other rows' shares of the REML term, which the sandwich leaves out.
    assert actual == pytest.approx(expected, abs=(0.1 if kind == "reml" else 1e-4) * np.abs(expected).max())


def test_weights_equal_repeated_rows():
    data, counts = draw_student_rows(TOEPLITZ, 30), np.arange(30) % 3
    for observed in (data, np.where(np.arange(90).reshape(30, 3) % 7, data, np.nan)):
        weighted = cg.fit(observed, cg.Toeplitz(), weights=counts, robust=True)
        repeated = cg.fit(observed.repeat(counts, axis=0), cg.Toeplitz(), robust=True)
        assert weighted.parameter_covariance == pytest.approx(repeated.parameter_covariance, rel=1e-5)
        assert weighted.coefficient_table().to_numpy() == pytest.approx(
            repeated.coefficient_table().to_numpy(), rel=1e-5
        )
        assert weighted.likelihood_ratio == pytest.approx(repeated.likelihood_ratio, rel=1e-5)
        assert weighted.fit_indices == pytest.approx(repeated.fit_indices, rel=1e-5)


@pytest.mark.parametrize("covariance", [TOEPLITZ, COMPLEX_TOEPLITZ])
@pytest.mark.parametrize("has_missing_values", [False, True])
def test_scaling_factor_estimates_elliptical_kurtosis(covariance, has_missing_values):
    # Variances of 0.5 and 1.5, equally often, multiply every fourth moment by 1.25.
    data = draw(covariance, 20_000) * np.sqrt(0.5 + np.arange(20_000) % 2)[:, None]
    data[::5, 0] *= np.nan if has_missing_values else 1
    plain, robust = (cg.fit(data, cg.Toeplitz(), robust=flag).likelihood_ratio for flag in (False, True))
    assert plain.chi_square / robust.chi_square == pytest.approx(1.25, abs=0.06)


@pytest.mark.parametrize("covariance", [TOEPLITZ, COMPLEX_TOEPLITZ])
def test_summary_reports_kurtosis_only_for_heavy_tails(covariance):
    heavy = draw_student_rows(covariance, 1000)
    assert "robust=True" in cg.fit(heavy, cg.Toeplitz()).summary()
    assert "robust=True" in cg.fit(np.where(np.eye(1000, 3), np.nan, heavy), cg.Toeplitz()).summary()
    assert "kurtosis" not in cg.fit(heavy, cg.Toeplitz(), robust=True).summary()
    for seed in range(10):  # a wrong structure is not kurtosis
        assert "kurtosis" not in cg.fit(draw(covariance, 200, seed), cg.Identity()).summary()


def test_residuals_match_direct_computation():
    data, design = draw(TOEPLITZ, 12), np.random.default_rng(0).standard_normal((12, 3, 2))
    data[0], data[1, 1] = np.nan, np.nan
    fit = cg.fit(data, cg.Toeplitz(), design=design)
    raw, C = data - design @ fit.coefficients, fit.covariance
    assert (fit.fitted_values + fit.residuals()).to_numpy() == pytest.approx(data, nan_ok=True)
    assert fit.residuals("pearson").to_numpy() == pytest.approx(raw / np.sqrt(C[0, 0]), nan_ok=True)
    normalized = fit.residuals("normalized").to_numpy()
    assert normalized[2:] == pytest.approx(np.linalg.solve(np.linalg.cholesky(C), raw[2:].T).T)
    assert normalized[1, ::2] == pytest.approx(np.linalg.solve(np.linalg.cholesky(C[::2, ::2]), raw[1, ::2]))
    assert cg.fit(data[2:]).residuals("pearson").to_numpy() == pytest.approx(stats.zscore(data[2:]))


def test_robust_fit_refuses_what_it_cannot_give():
    fit = cg.fit(draw(TOEPLITZ, 20), reml=True, robust=True)
    for call, cause in [
        (lambda: fit.coefficient_table("kenward_roger"), "assumes Gaussian"),
        (lambda: fit.confidence_intervals(method="profile"), "assume Gaussian"),
        (lambda: cg.fit(cov=TOEPLITZ, n=20, robust=True), "samples themselves"),
        (lambda: cg.fit([[1, 2, 4]], cg.Identity(), assume_centered=True, robust=True).standard_errors, "only one"),
    ]:
        with pytest.raises(cg.InputError, match=cause):
            call()
