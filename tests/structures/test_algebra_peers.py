"""The nonlinear structures against R's answers on real data."""

import json
from functools import cache
from math import inf, sqrt
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import linalg
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import conegauss as cg

CASES = Path(__file__).parents[1] / "cases"
TRIALS = {
    "blues": ("patient", "month", "bdi", "baseline + treatment * C(month)"),
    "milk": ("cow", "week", "protein", "diet + C(week)"),
}


def parametrize_answers(peer, *keys):
    answers = json.loads((CASES / "nonlinear" / f"{peer}.json").read_text())
    return pytest.mark.parametrize("answer", answers, ids=lambda answer: "-".join(str(answer[key]) for key in keys))


def read_table(name):
    return pd.read_csv(CASES / "nonlinear" / f"{name}.csv")


@cache
def read_trial(name):
    return cg.repeated_measures(pd.read_csv(CASES / "gaps" / f"{name}.csv"), *TRIALS[name])


def assert_not_below(fit, answer, max_gain=1e-4):
    assert -1e-6 < fit.log_likelihood - answer["log_likelihood"] < max_gain


@parametrize_answers("mmrm", "data", "structure", "reml")
def test_trial_matches_mmrm(answer):
    data, design = read_trial(answer["data"])
    structure = {
        "ar1": cg.Autoregressive(),
        "ar1h": cg.Heterogeneous(cg.Autoregressive()),
        "csh": cg.Heterogeneous(cg.CompoundSymmetry()),
        "toeph": cg.Heterogeneous(cg.Toeplitz()),
        "ad": cg.Antedependence(),
        "adh": cg.Heterogeneous(cg.Antedependence()),
        "sp_exp": cg.Matern(np.array(data.columns, float)),
    }[answer["structure"]]
    fit = cg.fit(data, structure, design=design, reml=answer["reml"])
    assert_not_below(fit, answer)
    assert len(fit.parameters) == answer["parameter_count"]
    if "first_row" in answer:
        np.testing.assert_allclose(fit.covariance[0], answer["first_row"], rtol=3e-3)


@parametrize_answers("nlme", "data", "kernel", "reml")
def test_field_matches_nlme(answer):
    table = read_table(answer["data"])
    values, columns = table.iloc[:, 2].to_numpy(), [np.ones(len(table))]
    if answer["data"] == "meuse":
        values, columns = np.log(values), [*columns, np.sqrt(table["distance"])]
    is_gaussian = answer["kernel"] == "corGaus"
    structure = cg.Matern(table[["x", "y"]], inf if is_gaussian else 0.5) + cg.Identity()
    fit = cg.fit(values[None], structure, design=np.column_stack(columns)[None], reml=answer["reml"], starts=2)
    variance, length, nugget = fit.parameters
    if answer["range"] > 10 * np.ptp(table["x"]):
        # The restricted likelihood rises along a ridge on which nlme stops early.
        assert_not_below(fit, answer, 0.01)
        contrasts = linalg.null_space(np.ones((1, len(values))))
        covariance = variance * np.exp(-cdist(*[table[["x", "y"]]] * 2) / length) + nugget * np.eye(len(values))
        density = multivariate_normal.logpdf(values @ contrasts, cov=contrasts.T @ covariance @ contrasts)
        assert fit.log_likelihood == pytest.approx(density - np.log(len(values)) / 2, abs=1e-5)
        return
    assert_not_below(fit, answer)
    expected = answer["variance"], answer["range"] / (sqrt(2) if is_gaussian else 1), answer["nugget"]
    np.testing.assert_allclose([variance + nugget, length, nugget / (variance + nugget)], expected, rtol=5e-3)


@parametrize_answers("arima", "data", "order")
def test_series_matches_arima(answer):
    series = read_table(answer["data"])["value"].to_numpy()[None]
    fit = cg.fit(series, cg.Autoregressive(answer["order"]), design=np.ones((*series.shape, 1)))
    assert_not_below(fit, answer)
    np.testing.assert_allclose(fit.components["coefficients"], answer["coefficients"], atol=1e-4)
    assert fit.components["innovation_variance"] == pytest.approx(answer["innovation_variance"], rel=1e-4)


@parametrize_answers("factanal", "data", "rank")
def test_exploratory_factors_match_factanal(answer):
    table = read_table(answer["data"])
    fit, d = cg.fit(table, cg.Factor(answer["rank"])), table.shape[1]
    heywood_cases = [name for name, share in zip(table, answer["uniquenesses"], strict=True) if share == 1e-4]
    assert_not_below(fit, answer, 0.01 if heywood_cases else 1e-4)
    density = multivariate_normal(table.mean(), fit.covariance)
    assert fit.log_likelihood == pytest.approx(density.logpdf(table).sum(), abs=1e-8)
    assert len(fit.parameters) == d * (d + 1) // 2 - answer["df"]
    shares = fit.components["unique_variances"] / table.var(ddof=0)
    np.testing.assert_allclose(shares, answer["uniquenesses"], atol=5e-4)
    assert list(fit.certificate.active) == [f"unique({name}) >= 0" for name in heywood_cases]


@parametrize_answers("lavaan", "data", "df")
def test_confirmatory_factors_match_lavaan(answer):
    table = read_table(answer["data"])
    fit, d = cg.fit(table, cg.Factor(3, answer["factors"])), table.shape[1]
    assert_not_below(fit, answer)
    assert len(fit.parameters) == d * (d + 1) // 2 - answer["df"]
    order = [fit.parameter_names.index(name) for name in answer["names"]]
    np.testing.assert_allclose(fit.parameters[order], answer["estimates"], rtol=1e-4)
    np.testing.assert_allclose(fit.parameter_standard_errors[order], answer["standard_errors"], rtol=1e-3)
