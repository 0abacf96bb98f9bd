"""Standard errors, tests and comparisons, and the use of a fit on new data."""

import numpy as np
import pytest
from reference import draw
from scipy import linalg, stats

import conegauss as cg

LAGS = np.array([2.0, 0.9, 0.3])
TRUTH = linalg.toeplitz(LAGS)


def dropout(data):
    """Missing at random: the last value is lost where the first is high."""
    return np.where((data[:, :1] > 0.5) & (np.arange(3) == 2), np.nan, data)


@pytest.mark.parametrize(
    ("truth", "parameters", "options", "observe"),
    [
        (TRUTH, LAGS, {"structure": cg.Toeplitz()}, np.asarray),
        (TRUTH, LAGS, {"structure": cg.Toeplitz(), "reml": True}, dropout),
        (TRUTH / 2, LAGS[[1, 2, 1]] / 2, {"structure": cg.Correlation()}, np.asarray),
        (
            TRUTH,
            LAGS,
            {"structure": cg.Toeplitz(), "constraints": lambda C: [C[0, 1] == 3 * C[0, 2]]},
            np.asarray,
        ),
        (linalg.toeplitz([2, -0.9j, 0.3]), [2, 0, 0.3, 0.9, 0], {"structure": cg.Toeplitz()}, np.asarray),
    ],
)
def test_interval_coverage_and_test_size(truth, parameters, options, observe):
    fits = [cg.fit(observe(draw(truth, 300, seed)), **options, starts=1) for seed in range(600)]
    intervals = np.array([fit.confidence_intervals() for fit in fits])
    assert 0.93 <= np.mean((intervals[..., 0] <= parameters) & (parameters <= intervals[..., 1])) <= 0.97
    if observe is np.asarray:
        assert 0.03 <= np.mean([fit.likelihood_ratio.p_value < 0.05 for fit in fits]) <= 0.07


def test_errors_of_large_correlation_matrix_match_fisher_matrix():
    data = draw(linalg.toeplitz(0.5 ** np.arange(47)), 400)
    plain = cg.fit(data, cg.Correlation())
    stated = cg.fit(data, constraints=lambda C: [C.diagonal() == 1])
    assert np.allclose(plain.standard_errors, stated.standard_errors, atol=1e-9)


def test_inference_requires_n():
    fit = cg.fit(cov=TRUTH, structure=cg.CompoundSymmetry())
    for name in ("log_likelihood", "standard_errors", "aic", "bic", "likelihood_ratio"):
        with pytest.raises(cg.InputError, match="pass n="):
            getattr(fit, name)
    assert "pass n=" in fit.summary()


def test_comparison_has_one_row_per_fit():
    data = draw(TRUTH, 200)
    fits = {
        "free": cg.fit(data),
        "lags": cg.fit(data, cg.Toeplitz()),
        "even": cg.fit(data, cg.CompoundSymmetry()),
    }
    table = cg.compare(fits)
    density = stats.multivariate_normal(data.mean(axis=0), fits["lags"].covariance).logpdf(data).sum()
    assert table.loc["lags", "log_likelihood"] == pytest.approx(density)
    assert table.loc["lags", "aic"] == pytest.approx(-2 * density + 2 * 6)
    assert table.loc["lags", "bic"] == pytest.approx(-2 * density + np.log(200) * 6)
    assert table.loc["lags", "chi_square"] == pytest.approx(2 * (fits["free"].log_likelihood - density))
    assert list(table["df"]) == [0, 3, 4] and table["bic"].idxmin() == "lags"
    for other, cause in ((cg.fit(data + data**2), "different data"), (cg.fit(data, reml=True), "REML")):
        with pytest.raises(cg.InputError, match=cause):
            cg.compare([fits["free"], other])


def test_score_and_impute_new_rows():
    fit = cg.fit(draw(TRUTH, 50) + 3, cg.Toeplitz())
    C, mean = fit.covariance, fit.mean
    new = np.array([[3.5, 2.0, 4.0], [2.5, np.nan, 1.0], [np.nan] * 3])
    seen = [0, 2]
    expected = [
        stats.multivariate_normal(mean, C).logpdf(new[0]),
        stats.multivariate_normal(mean[seen], C[np.ix_(seen, seen)]).logpdf(new[1, seen]),
        0,
    ]
    assert fit.score_samples(new) == pytest.approx(expected)
    K = fit.precision
    assert np.allclose(K @ C, np.eye(3))
    filled = fit.impute(new)
    assert filled[1, 1] == pytest.approx(mean[1] - K[1, seen] @ (new[1, seen] - mean[seen]) / K[1, 1])
    assert np.array_equal(filled[0], new[0]) and np.allclose(filled[2], mean)


@pytest.mark.parametrize("truth", [TRUTH, linalg.toeplitz([2, -0.9j, 0.3])])
def test_draws_have_fitted_covariance(truth):
    fit = cg.fit(cov=truth, structure=cg.Toeplitz())
    rows = fit.sample(100_000, seed=0)
    assert np.abs(rows.T @ rows.conj() / len(rows) - truth).max() < 0.03
    assert np.array_equal(fit.sample(3, seed=1), fit.sample(3, seed=1))
