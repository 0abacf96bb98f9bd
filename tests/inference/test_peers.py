"""Inference against the stored answers of mmrm, emmeans, lmerTest, lme4 and lavaan."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import conegauss as cg

CASES = Path(__file__).parents[1] / "cases"
TOLERANCE = 1e-3
STRUCTURES = {
    "us": lambda: cg.Unstructured(),
    "cs": lambda: cg.CompoundSymmetry(),
    "toep": lambda: cg.Toeplitz(),
    "ar1": lambda: cg.Autoregressive(),
    "csh": lambda: cg.Heterogeneous(cg.CompoundSymmetry()),
    "adh": lambda: cg.Heterogeneous(cg.Antedependence()),
    "compound_symmetry": lambda: cg.CompoundSymmetry(),
    "toeplitz": lambda: cg.Toeplitz(),
    "one_factor": lambda: cg.Factor(1),
    "two_factors": lambda: cg.Factor(2, mask=np.repeat(np.eye(2, dtype=bool), 4, axis=0)),
    "three_factors": lambda: cg.Factor(3, mask=np.repeat(np.eye(3, dtype=bool), 3, axis=0)),
}


def parametrize_cases(package, *keys):
    cases = json.loads((CASES / "inference" / f"{package}.json").read_text())
    return pytest.mark.parametrize("case", cases, ids=lambda case: "-".join(str(case[key]) for key in keys))


@cache
def read_table(file):
    return pd.read_csv(CASES / file)


def assert_columns_match(table, expected, sign=1):
    if "p_value" in expected:
        # A relative error in t is multiplied by t² in a small p-value, so below 0.001 the logarithms are compared.
        actual, reference = table["p_value"].to_numpy(), np.array(expected["p_value"])
        limit = TOLERANCE * np.maximum(1, np.log(reference) / np.log(0.001))
        assert (np.abs(np.log(actual / reference)) < limit).all()
    errors = np.array(expected["standard_error"])
    assert np.abs((sign * table["estimate"] - expected["estimate"]) / errors).max() < TOLERANCE
    assert table["standard_error"].to_numpy() == pytest.approx(errors, rel=TOLERANCE)
    assert table["df"].to_numpy() == pytest.approx(expected["df"], rel=TOLERANCE)


def assert_joint_test_matches(fit, expected, **options):
    test = fit.test_contrast(np.eye(len(fit.coefficients))[expected["indices"]], **options)
    assert (test.df, test.statistic) == pytest.approx((expected["df"], expected["statistic"]), rel=TOLERANCE)
    assert np.log(test.p_value) == pytest.approx(np.log(expected["p_value"]), rel=TOLERANCE, abs=TOLERANCE)


@parametrize_cases("mmrm", "name", "structure", "method", "reml", "grouped")
def test_trial_matches_mmrm_and_emmeans(case):
    table, arm, visit = read_table(case["file"]), case["arm"], case["visit"]
    table = table[table[case["subject"]].isin(table[case["subject"]].unique()[: case["subject_count"]])]
    data, design = cg.repeated_measures(table, case["subject"], visit, case["response"], case["formula"])
    options = {"groups": arm} if case["grouped"] else {"robust": case["method"] == "robust"}
    fit = cg.fit(data, STRUCTURES[case["structure"]](), design=design, reml=case["reml"], **options)
    method = {"method": "kenward_roger"} if case["method"] == "kenward_roger" else {}
    assert fit.log_likelihood == pytest.approx(case["log_likelihood"], rel=1e-7)
    assert_columns_match(fit.coefficient_table(**method), case["coefficients"])
    assert_joint_test_matches(fit, case["joint"], **method)
    assert_columns_match(fit.marginal_means(arm, by=visit, **method), case["means"])
    assert_columns_match(fit.marginal_means(arm, **method), case["overall_means"])
    assert_columns_match(fit.marginal_means(arm, weights="proportional", **method), case["proportional_means"])
    if case["name"] != "milk":  # with three levels, emmeans orders reversed pairs differently
        assert_columns_match(fit.marginal_means(arm, by=visit, pairwise=True, **method), case["differences"], -1)
    adjusted = fit.marginal_means(arm, pairwise=True, adjust="tukey", **method)
    assert np.log(adjusted["p_value"].to_numpy()) == pytest.approx(np.log(case["tukey"]), rel=TOLERANCE, abs=TOLERANCE)


@parametrize_cases("lmer", "file", "reml")
def test_mixed_model_matches_lmertest_and_lme4_profile(case):
    data, design = cg.repeated_measures(
        read_table(case["file"]), case["subject"], None, case["response"], case["formula"]
    )
    fit = cg.fit(data, cg.RandomEffects(case["effects"]) + cg.Identity(), design=design, reml=case["reml"])
    assert (fit.log_likelihood, fit.aic) == pytest.approx((case["log_likelihood"], case["aic"]), rel=1e-7)
    assert_columns_match(fit.coefficient_table(), case["coefficients"])
    assert_joint_test_matches(fit, case["joint"])
    if "profile" in case:
        intervals = fit.confidence_intervals(method="profile")
        if len(intervals) == 4:
            correlation = fit.derive(lambda θ: θ[1] / np.sqrt(θ[0] * θ[2])).confidence_interval(method="profile")
            limits = np.insert(np.sqrt(intervals[[0, 2, 3]]), 2, correlation, axis=0)
        else:
            limits = np.sqrt(intervals)
        assert limits == pytest.approx(np.array(case["profile"]), rel=TOLERANCE)


@parametrize_cases("lavaan", "file", "structure", "group_sizes")
def test_robust_fit_matches_lavaan_mlm(case):
    data, structure, expected = read_table(case["file"]), STRUCTURES[case["structure"]](), case["measures"]
    groups = np.repeat(range(len(sizes)), sizes) if (sizes := case["group_sizes"]) else None
    plain, robust = (
        cg.fit((data - data.mean()) / data.std(), structure, groups=groups, robust=flag) for flag in (False, True)
    )
    order, reference_order = np.argsort(np.abs(robust.parameters)), np.argsort(np.abs(case["parameters"]["estimate"]))
    errors = np.array(case["parameters"]["standard_error"])[reference_order]
    assert robust.parameter_standard_errors[order] == pytest.approx(errors, rel=TOLERANCE)
    assert plain.likelihood_ratio[:2] == pytest.approx((expected["chisq"], expected["df"]), rel=1e-6)
    scaled = expected["chisq.scaled"], expected["df"], expected["pvalue.scaled"]
    assert robust.likelihood_ratio == pytest.approx(scaled, rel=TOLERANCE)
    names = "rmsea", "rmsea.ci.lower", "rmsea.ci.upper", "cfi", "tli", "srmr_bentler_nomean"
    assert plain.fit_indices == pytest.approx([expected[name] for name in names], rel=TOLERANCE)
    if case["estimator"] == "MLR":  # lavaan then has another estimator of the robust indices
        return
    indices = robust.fit_indices
    assert (indices.rmsea, indices.cfi) == pytest.approx(
        (expected["rmsea.robust"], expected["cfi.robust"]), rel=TOLERANCE
    )
