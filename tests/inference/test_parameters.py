"""Errors and intervals of the covariance parameters, against closed forms and constrained refits."""

import math

import numpy as np
import pytest
from reference import draw
from scipy import linalg, optimize, stats

import conegauss as cg

TOEPLITZ = linalg.toeplitz([2.0, 0.9, 0.3, 0.1])
THRESHOLD = stats.chi2.ppf(0.95, 1)
TWINS = {
    "A": linalg.block_diag(np.ones((2, 2)), [[1, 0.5], [0.5, 1]]),
    "C": linalg.block_diag(np.ones((2, 2)), np.ones((2, 2))),
    "E": np.eye(4),
}
# The correlation of the second pair is below half that of the first, so that C is estimated as 0.
TWIN_COVARIANCE = linalg.block_diag([[1, 0.7], [0.7, 1]], [[1, 0.25], [0.25, 1]])


def fit_twins(names):
    return cg.fit(cov=TWIN_COVARIANCE, n=200, structure=cg.Linear({k: TWINS[k] for k in names}, nonnegative=True))


def compute_deviance(fit, data, structure=None, **options):
    return 2 * (fit.log_likelihood - cg.fit(data, structure, **options).log_likelihood)


def test_unstructured_parameter_covariance_matches_wishart_moments():
    fit = cg.fit(draw(TOEPLITZ, 50))
    C, pairs = fit.covariance, [np.argwhere(fit.covariance == value)[0] for value in fit.parameters]
    expected = [[C[i, k] * C[j, m] + C[i, m] * C[j, k] for k, m in pairs] for i, j in pairs]
    assert fit.parameter_covariance == pytest.approx(np.array(expected) / 50)
    table = fit.parameter_table(0.9)
    assert tuple(table.index) == fit.parameter_names
    assert table["standard_error"].to_numpy() == pytest.approx(np.sqrt(np.diag(expected) / 50))
    assert np.array_equal(table[["lower", "upper"]], fit.confidence_intervals(0.9))


@pytest.mark.parametrize(("row_count", "dtype"), [(2, float), (5, complex), (1000, float)])
def test_profile_interval_of_one_variance_matches_closed_form(row_count, dtype):
    fit = cg.fit(1e4 * draw(np.eye(1, dtype=dtype), row_count), assume_centered=True)

    def compute_excess(ratio):
        return row_count * (1 + (dtype is complex)) * (np.log(ratio) + 1 / ratio - 1) - THRESHOLD

    expected = [optimize.brentq(compute_excess, *bracket) for bracket in ((1e-3, 1), (1, 1e3))]
    assert fit.confidence_intervals(method="profile")[0] / fit.parameters == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("reml", [False, True])
def test_profile_limits_have_threshold_deviance_in_constrained_refits(reml):
    data = draw(TOEPLITZ, 25)
    data[::3, 2] = np.nan
    fit = cg.fit(data, cg.Toeplitz(), reml=reml)
    for lag, limits in enumerate(fit.confidence_intervals(method="profile")):
        for limit in limits:
            constraints = lambda C, lag=lag, limit=limit: [C[0, lag] == limit]  # noqa: E731
            deviance = compute_deviance(fit, data, cg.Toeplitz(), reml=reml, constraints=constraints)
            assert deviance == pytest.approx(THRESHOLD, abs=1e-4)


def test_profile_of_derived_ratio_equals_profile_of_reparameterized_model():
    data = draw(linalg.toeplitz(0.6 ** np.arange(2)), 15)
    ratio = cg.fit(data, cg.Toeplitz()).derive(lambda θ: θ["lag 1"] / θ["lag 0"])
    autoregression = cg.fit(data, cg.Autoregressive())
    assert ratio.standard_error == pytest.approx(autoregression.parameter_standard_errors[1], rel=1e-6)
    expected = autoregression.confidence_intervals(method="profile")[1]
    assert ratio.confidence_interval(method="profile") == pytest.approx(expected, abs=1e-5)


def test_active_bound_withholds_only_its_parameter():
    bounded, reduced = fit_twins("ACE"), fit_twins("AE")
    assert bounded.certificate.active == ("C >= 0",) and np.isnan(bounded.parameter_standard_errors[1])
    assert bounded.parameter_standard_errors[[0, 2]] == pytest.approx(reduced.parameter_standard_errors)
    assert bounded.parameter_covariance[::2, ::2] == pytest.approx(reduced.parameter_covariance)
    assert np.isnan(bounded.parameter_covariance[1]).all() and np.isnan(bounded.confidence_intervals()[1]).all()
    assert bounded.standard_errors == pytest.approx(reduced.standard_errors)
    heritability = bounded.derive(lambda θ: θ["A"] / (θ["A"] + θ["C"] + θ["E"]))
    (a, e), covariance = reduced.parameters, reduced.parameter_covariance
    gradient = np.array([e, -a]) / (a + e) ** 2
    assert heritability.standard_error == pytest.approx(np.sqrt(gradient @ covariance @ gradient), rel=1e-6)
    shared = bounded.derive(lambda θ: θ["C"] / sum(θ.values()))
    with pytest.raises(cg.UnavailableError, match="C >= 0"):
        _ = shared.standard_error
    assert shared.confidence_interval(method="profile")[0] == pytest.approx(0, abs=1e-9)


def test_profile_interval_starts_at_active_bound():
    fit = fit_twins("ACE")
    lower, upper = fit.confidence_intervals(method="profile")[1]
    structure = cg.Linear([TWINS["A"], TWINS["E"]], offset=upper * TWINS["C"])
    assert lower == 0
    assert compute_deviance(fit, None, structure, cov=TWIN_COVARIANCE, n=200) == pytest.approx(THRESHOLD, abs=1e-4)


def test_active_constraint_withholds_the_entries_that_it_names():
    options = {"cov": TOEPLITZ, "n": 100}
    bounded = cg.fit(**options, constraints=lambda C: [C[0, 1] + C[0, 2] <= 1, C[3, 3] <= 1.5, C[1, 2] <= 5])
    fixed = cg.fit(**options, constraints=lambda C: [C[0, 1] + C[0, 2] == 1, C[3, 3] == 1.5])
    is_named = np.zeros((4, 4), bool)
    is_named[[0, 1, 0, 2, 3], [1, 0, 2, 0, 3]] = True
    assert np.array_equal(np.isnan(bounded.standard_errors), is_named)
    assert bounded.standard_errors[~is_named] == pytest.approx(fixed.standard_errors[~is_named], rel=1e-6)
    assert fixed.standard_errors[3, 3] == 0


def test_matrix_inequality_withholds_its_block():
    fit = cg.fit(cov=TOEPLITZ, n=100, constraints=lambda C: [C[:2, :2] >> 1.5 * np.eye(2)])
    assert np.isnan(fit.standard_errors[:2, :2]).all() and (fit.standard_errors[2:] > 0).all()
    with pytest.raises(cg.UnavailableError, match="boundary"):
        _ = cg.fit(cov=TOEPLITZ, n=100, constraints=lambda C: [C >> 1.5 * np.eye(4)]).standard_errors


def test_correlation_of_a_zero_variance_is_withheld():
    fit = cg.fit(cov=linalg.toeplitz([1, -0.1, -0.1, -0.05]), n=50, structure=cg.Matern(np.arange(4.0)) + cg.Identity())
    assert np.isnan(fit.parameter_standard_errors).tolist() == [True, True, False]
    assert fit.standard_errors.diagonal() == pytest.approx(np.sqrt(2 / 200), rel=1e-3)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda θ: θ["B"], "the parameters are 'A', 'E'"),
        (lambda θ: θ[:], "one real number"),
        (lambda θ: math.sqrt(-θ["A"]), "not finite"),
        ("A / E", "takes a function"),
    ],
)
def test_derive_rejects_invalid_functions(function, cause):
    with pytest.raises(cg.InputError, match=cause):
        fit_twins("AE").derive(function)


@pytest.mark.parametrize(("dtype", "unit"), [(float, 1e-6), (complex, 1e6)])
@pytest.mark.parametrize("kind", ["bound", "norm", "matrix", "scalar"])
def test_operator_constraints_give_the_inference_of_dense_ones(kind, dtype, unit):
    data, floor = draw(unit * TOEPLITZ.astype(dtype), 30), cg.Scalar("floor")
    data[::4, 3] = np.nan
    dense = {
        "norm": lambda C: [cg.norm(C[0, 1:3]) <= 0.2 * unit],
        "matrix": lambda C: [C[:2, :2] >> 2 * unit * np.eye(2)],
    }.get(kind, lambda C: [C[0, 0] >= 4 * unit])

    def make_operator_constraints(C):
        if kind == "scalar":
            return [C[0, 0] >= floor, floor >= 4 * unit]
        return [*dense(C), C.correlation()[2, 3].real <= 0.99]

    expected, actual = (cg.fit(data, constraints=c, reml=True) for c in (dense, make_operator_constraints))
    assert np.isnan(expected.parameter_standard_errors).any()
    assert actual.parameter_covariance / unit**2 == pytest.approx(
        expected.parameter_covariance / unit**2, abs=1e-5, nan_ok=True
    )
    assert actual.coefficient_table()["df"].to_numpy() == pytest.approx(
        expected.coefficient_table()["df"].to_numpy(), rel=1e-4
    )


def test_nonlinear_equality_gives_the_inference_of_its_parameterization():
    data = draw(TOEPLITZ[:3, :3], 20)
    data[::4, 2] = np.nan
    constrained = cg.fit(data, cg.Toeplitz(), constraints=lambda C: [C.correlation()[0, 2] == 0.4])
    expected = cg.fit(data, cg.Toeplitz(), constraints=lambda C: [C[0, 2] == 0.4 * C[0, 0]])
    assert constrained.parameter_covariance == pytest.approx(expected.parameter_covariance, rel=1e-5)
    profile = constrained.derive(lambda θ: θ[2]).confidence_interval(method="profile")
    assert profile == pytest.approx(expected.confidence_intervals(method="profile")[2], rel=1e-4)


def test_tied_groups_give_the_inference_of_one_group():
    data, options = draw(TOEPLITZ, 30), {"structure": cg.Autoregressive(), "assume_centered": True}
    tied = cg.fit(data, groups=["a", "b"] * 15, constraints=lambda C: [C["a"][0, :2] == C["b"][0, :2]], **options)
    pooled = cg.fit(data, **options)
    assert tied.parameter_covariance == pytest.approx(np.tile(pooled.parameter_covariance, (2, 2)), rel=1e-4)
    profile = tied.derive(lambda θ: θ[-1]).confidence_interval(method="profile")
    assert profile == pytest.approx(pooled.confidence_intervals(method="profile")[-1], rel=1e-4)


def test_penalized_fit_withholds_inference_with_the_reason():
    data = draw(TOEPLITZ, 30)
    fit = cg.fit(data, penalty=lambda C: 0.1 * abs(C[0, 3]), robust=True)
    for call in (
        fit.coefficient_table,
        fit.parameter_table,
        lambda: fit.fit_indices,
        lambda: fit.derive(lambda θ: θ[0]).standard_error,
        lambda: cg.anova(cg.fit(data, cg.Toeplitz(), robust=True), fit),
    ):
        with pytest.raises(cg.InputError, match="penalty"):
            call()
    assert "withheld" in fit.summary() and fit.residuals().to_numpy() == pytest.approx(data - data.mean(axis=0))
