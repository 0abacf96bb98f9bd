"""Marginal means against cell means and explicit contrasts."""

import numpy as np
import pandas as pd
import pytest
from reference import draw
from scipy import stats

import conegauss as cg


@pytest.fixture(scope="module")
def table():
    subject, week = np.indices((30, 3)).reshape(2, -1)
    arm = pd.Categorical.from_codes(subject % 3, ["placebo", "low", "high"])
    columns = {"id": subject, "week": 2 * week, "arm": arm, "age": 30.0 + subject**1.1, "male": subject % 4 == 0}
    return pd.DataFrame(columns | {"y": draw(np.eye(3) + 1, 30).ravel() + 0.3 * week * (subject % 3)})


def fit_table(table, formula, **options):
    data, design = cg.repeated_measures(table, "id", "week", "y", formula)
    return cg.fit(data, design=design, reml=True, **options)


def test_saturated_means_are_cell_means_in_level_order(table):
    means = fit_table(table, "arm * C(week)").marginal_means("arm", by="week")
    expected = table.groupby(["week", "arm"], as_index=False)["y"].mean()
    assert means[["week", "arm"]].to_numpy().tolist() == expected[["week", "arm"]].to_numpy().tolist()
    assert means["estimate"].to_numpy() == pytest.approx(expected["y"].to_numpy())


def test_adjusted_differences_equal_tukey_test_at_one_visit(table):
    fit, last = fit_table(table, "arm * C(week)"), table[table["week"] == 4]
    expected = stats.tukey_hsd(*(group["y"] for _, group in last.groupby("arm")))
    tukey, bonferroni, plain = (
        fit.marginal_means("arm", at={"week": 4}, pairwise=True, adjust=adjust)
        for adjust in ("tukey", "bonferroni", None)
    )
    assert tukey["contrast"].tolist() == ["placebo - low", "placebo - high", "low - high"]
    pairs = np.triu_indices(3, 1)
    assert tukey["p_value"].to_numpy() == pytest.approx(expected.pvalue[pairs], rel=1e-5)
    assert tukey["lower"].to_numpy() == pytest.approx(expected.confidence_interval().low[pairs], rel=1e-5)
    assert bonferroni["p_value"].to_numpy() == pytest.approx(np.minimum(3 * plain["p_value"], 1))


def test_covariates_are_held_at_their_mean_or_at_given_values(table):
    fit = fit_table(table, "np.log(age) + male + center(week) * arm")
    base = {"Intercept": 1, "np.log(age)": np.log(table["age"].mean()), "male": 0.5}
    assert fit.marginal_means("arm")["estimate"][0] == pytest.approx(fit.test_contrast(base).estimate)
    row = fit.marginal_means("arm", by="week", at={"age": 50, "week": [3.5, 9]}, weights="proportional").iloc[3]
    expected = fit.test_contrast(base | {"np.log(age)": np.log(50), "male": 8 / 30, "center(week)": 7})
    assert row[["estimate", "standard_error", "df"]].tolist() == pytest.approx(
        [expected.estimate, expected.standard_error, expected.df]
    )


def test_weights_and_subsets_define_the_covariate_mean(table):
    counts, formula = np.arange(30) % 4, "age + arm"
    data, design = cg.repeated_measures(table, "id", "week", "y", formula)
    repeated = pd.concat([table[counts[table["id"]] > k].assign(id=lambda t, k=k: t["id"] + 100 * k) for k in range(3)])
    weighted = cg.fit(data, design=design, reml=True, weights=counts).marginal_means("arm", method="kenward_roger")
    pd.testing.assert_frame_equal(weighted, fit_table(repeated, formula).marginal_means("arm", method="kenward_roger"))
    subset = cg.fit(data.iloc[:15], design=design, reml=True).marginal_means("arm")
    pd.testing.assert_frame_equal(subset, fit_table(table[table["id"] < 15], formula).marginal_means("arm"))


def test_mean_of_an_empty_cell_is_not_estimable(table):
    fit = fit_table(table[(table["arm"] != "low") | (table["week"] != 4)], "arm * C(week)")
    assert np.flatnonzero(fit.marginal_means("arm", by="week")["estimate"].isna()).tolist() == [7]
    assert fit.marginal_means("arm", pairwise=True, adjust="tukey")["p_value"].isna().tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("formula", "arguments", "cause"),
    [
        (None, {}, "need a formula"),
        ("week", {}, "no variable 'arm'"),
        ("arm", {"by": "arm"}, "each variable once"),
        ("arm", {"at": {"arm": "medium"}}, "some of 'placebo'"),
        ("arm + age", {"at": {"age": "old"}}, "numbers"),
        ("arm + np.log(age)", {"at": {"age": 0}}, "finite"),
        ("arm + I(age - age.mean())", {"at": {"age": 50}}, "depends on other rows"),
        ("arm", {"weights": "cells"}, "'equal' or 'proportional'"),
        ("arm", {"adjust": "tukey"}, "pairwise=True"),
        ("arm", {"pairwise": True, "at": {"arm": "low"}}, "two levels"),
    ],
)
def test_invalid_requests_are_rejected(table, formula, arguments, cause):
    with pytest.raises(cg.InputError, match=cause):
        fit_table(table, formula).marginal_means("arm", **arguments)
