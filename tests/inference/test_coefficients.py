"""Tests of coefficients against the classical tests that they must reproduce exactly."""

import numpy as np
import pandas as pd
import pytest
from reference import draw
from scipy import linalg, stats

import conegauss as cg

TOEPLITZ = linalg.toeplitz([2.0, 0.9, 0.3])
METHODS = ["satterthwaite", "kenward_roger"]


@pytest.fixture(scope="module")
def trial():
    subject, week = np.indices((24, 3)).reshape(2, -1)
    table = pd.DataFrame({"id": subject, "week": week, "arm": np.array(["a", "b", "c"])[subject % 3]})
    table["y"] = draw(TOEPLITZ, 24).ravel() + 0.5 * week
    data, design = cg.repeated_measures(table.drop(index=[2, 5, 13, 40]), "id", "week", "y", "arm * C(week)")
    return cg.fit(data, design=design, reml=True)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("has_design", [False, True])
def test_unstructured_means_give_one_sample_and_paired_t_tests(method, has_design):
    data = draw(TOEPLITZ, 9) + 0.5
    fit = cg.fit(data, design=np.tile(np.eye(3), (9, 1, 1)) if has_design else None, reml=True)
    table, expected = fit.coefficient_table(method, level=0.9), stats.ttest_1samp(data, 0)
    assert table["df"].to_numpy() == pytest.approx(8)
    assert table["p_value"].to_numpy() == pytest.approx(expected.pvalue)
    assert pytest.approx(np.array(expected.confidence_interval(0.9))) == table[["lower", "upper"]].to_numpy().T
    paired, expected = fit.test_contrast([1, 0, -1], method), stats.ttest_rel(data[:, 0], data[:, 2])
    assert (paired.statistic, paired.p_value) == pytest.approx(tuple(expected))
    assert paired.confidence_interval() == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize("dtype", [float, complex])
def test_kenward_roger_reproduces_hotelling_test(dtype):
    data, (n, d), multiplicity = draw(TOEPLITZ.astype(dtype), 11) + 0.4, (11, 3), 1 + (dtype is complex)
    mean = data.mean(axis=0)
    statistic = n * np.vdot(mean, np.linalg.solve(np.cov(data.T), mean)).real * (n - d) / (d * (n - 1))
    test = cg.fit(data, reml=True).test_contrast(np.eye(d), "kenward_roger")
    assert (test.statistic, test.numerator_df, test.df) == pytest.approx(
        (statistic, multiplicity * d, multiplicity * (n - d))
    )
    assert test.p_value == pytest.approx(stats.f.sf(statistic, multiplicity * d, multiplicity * (n - d)))


@pytest.mark.parametrize("method", METHODS)
def test_compound_symmetry_reproduces_repeated_measures_anova(method):
    data = draw(np.eye(4) + 1, 7) + 0.3 * np.arange(4)
    centered = data - data.mean(axis=1, keepdims=True)
    statistic = (7 * np.sum(centered.mean(axis=0) ** 2) / 3) / (np.sum((centered - centered.mean(axis=0)) ** 2) / 18)
    # Four contrasts of rank 3.
    test = cg.fit(data, cg.CompoundSymmetry(), reml=True).test_contrast(np.eye(4) - 0.25, method)
    assert (test.statistic, test.numerator_df, test.df) == pytest.approx((statistic, 3, 18))


def test_complex_coefficient_has_exact_f_distribution():
    data = draw(np.eye(1, dtype=complex), 6) + 0.5j
    row = cg.fit(data, reml=True).coefficient_table().iloc[0]
    expected = stats.f.sf(6 * abs(data.mean()) ** 2 / data.var(ddof=1), 2, 10)
    assert (row["df"], row["p_value"]) == pytest.approx((10, expected))


def test_known_covariance_gives_z_tests():
    data = draw(TOEPLITZ, 5)
    fit = cg.fit(data, constraints=lambda C: [C == TOEPLITZ], reml=True)
    expected = 2 * stats.norm.sf(np.abs(data.mean(axis=0)) / np.sqrt(2 / 5))
    for method in (*METHODS, "asymptotic"):
        assert fit.coefficient_table(method)["p_value"].to_numpy() == pytest.approx(expected)
        assert fit.test_contrast(np.eye(3), method).df == np.inf


def test_kenward_roger_does_not_depend_on_the_parameterization():
    data, design = draw(TOEPLITZ, 12), np.random.default_rng(1).standard_normal((12, 3, 2))
    data[:4, 2] = np.nan
    nonlinear = cg.Parametric(lambda θ: np.exp(θ[0]) * (np.eye(3) + np.sinh(θ[1])), [0.0, 0.3])
    first, second = (cg.fit(data, s, design=design, reml=True) for s in (cg.CompoundSymmetry(), nonlinear))
    expected = first.coefficient_table("kenward_roger")
    assert second.coefficient_table("kenward_roger").to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-4)
    assert (expected["standard_error"] > first.coefficient_standard_errors).all()


def test_text_and_mappings_equal_arrays(trial):
    names, identity = trial.coefficient_names, np.eye(9)
    b, c, late = (identity[names.index(name)] for name in ("arm[T.b]", "arm[T.c]", "arm[T.b]:C(week)[T.2]"))
    for contrast, expected in [
        ("arm[T.b]", b),
        ("arm[T.b] + arm[T.b]:C(week)[T.2] = 0", b + late),
        ("(arm[T.b] + `arm[T.c]`) / 2 == -2 * arm[T.b]:C(week)[T.2]", (b + c) / 2 + 2 * late),
        ("arm[T.b] = arm[T.c] = 0", [b - c, c]),
        ("arm[T.b], arm[T.c]", [b, c]),
        (["arm[T.b]", "arm[T.c]"], [b, c]),
        ("arm:C(week)", identity[5:]),
        ({"arm[T.c]": -1, "arm[T.b]": 1}, b - c),
        (pd.Series({"arm[T.c]": -1, "arm[T.b]": 1}), b - c),
        (pd.DataFrame({"arm[T.c]": [0, 1], "arm[T.b]": [1, 0]}), [b, c]),
    ]:
        actual, reference = trial.test_contrast(contrast), trial.test_contrast(expected)
        assert (actual.statistic, actual.df) == pytest.approx((reference.statistic, reference.df))
    assert trial.test_contrast("arm[T.b] = 1.5").estimate == pytest.approx(b @ trial.coefficients - 1.5)


@pytest.mark.parametrize(
    ("contrast", "cause"),
    [
        ("arm[T.d]", "not a list of linear equations"),
        ("arm[T.b] * arm[T.c]", "not a list of linear equations"),
        ("arm[T.b] / 0", "not a list of linear equations"),
        ("abs(arm[T.b])", "not a list of linear equations"),
        ("arm[T.b] = 0, arm[T.b] = 1", "contradict"),
        ("1 = 0", "zero for every coefficient"),
        ([1, 0], r"shape \(9,\)"),
        ({"dose": 1}, "names 'dose'"),
        (1j * np.ones(9), "complex"),
    ],
)
def test_invalid_contrasts_are_rejected(trial, contrast, cause):
    with pytest.raises(cg.InputError, match=cause):
        trial.test_contrast(contrast)


def test_unavailable_methods_name_the_remedy():
    data = draw(TOEPLITZ, 9)
    for fit, method, cause in [
        (cg.fit(data), "kenward_roger", "reml=True"),
        (cg.fit(data), "KR", "must be one of"),
        (cg.fit(data, assume_centered=True), "asymptotic", "no mean"),
    ]:
        with pytest.raises(cg.InputError, match=cause):
            fit.coefficient_table(method)
