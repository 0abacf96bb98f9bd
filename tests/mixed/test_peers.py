"""Fits of real data against the stored answers of lme4, mmrm, lavaan, metafor, phylolm and OpenMx."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import conegauss as cg

CASES = Path(__file__).parents[1] / "cases" / "mixed"
# The peers stop near the maximum, so their parameters are less exact than their log-likelihoods.
LOG_LIKELIHOOD_TOLERANCE, PARAMETER_TOLERANCE = 1e-4, 2e-3


def load_answers(peer):
    answers = json.loads((CASES / f"{peer}.json").read_text())
    keys = ("data", "mean", "structure", "model", "diagonal", "noise", "reml")
    return [pytest.param(a, id="-".join(str(a[key]) for key in keys if key in a)) for a in answers]


def read_table(name):
    return pd.read_csv(CASES / f"{name}.csv")


def compute_log_likelihood(fit, data, design):
    """Evaluate the fitted Gaussian row by row with SciPy, and add the REML term."""
    covariances, total, information = fit.covariances, 0.0, 0.0
    for row, matrix, covariance in zip(data.to_numpy(), np.asarray(design), covariances, strict=True):
        mask = ~np.isnan(row)
        covariance, matrix = covariance[np.ix_(mask, mask)], matrix[mask]
        total += stats.multivariate_normal(matrix @ fit.coefficients, covariance).logpdf(row[mask])
        information = information + matrix.T @ np.linalg.solve(covariance, matrix)
    return total - fit.reml * np.linalg.slogdet(information / (2 * np.pi))[1] / 2


@pytest.mark.parametrize("answer", load_answers("lme4"))
def test_random_effects_match_lme4(answer):
    data, design = cg.repeated_measures(read_table(answer["data"]), "subject", None, "y", answer["mean"])
    effects = cg.RandomEffects(answer["random"], cg.Diagonal() if answer["diagonal"] else None)
    fit = cg.fit(data, effects + cg.Identity(), design=design, reml=answer["reml"])
    assert fit.log_likelihood == pytest.approx(compute_log_likelihood(fit, data, design), abs=1e-8)
    assert fit.log_likelihood > answer["log_likelihood"] - LOG_LIKELIHOOD_TOLERANCE
    covariance = fit.components["RandomEffects.G"]
    eigenvalues = np.linalg.eigvalsh(covariance)
    assert eigenvalues[0] >= -1e-12 * eigenvalues[-1]
    assert (eigenvalues[0] <= 1e-9 * eigenvalues[-1]) == answer["singular"] == bool(fit.certificate.active)
    if (answer["data"], answer["reml"]) == ("oranges", False):
        # lme4 stops where the intercept's variance is 0, a stationary point of its Cholesky parameters only.
        assert fit.log_likelihood > answer["log_likelihood"] + 0.01
        return
    assert fit.log_likelihood == pytest.approx(answer["log_likelihood"], abs=LOG_LIKELIHOOD_TOLERANCE)
    np.testing.assert_allclose(covariance, answer["effect_covariance"], PARAMETER_TOLERANCE, 1e-9)
    np.testing.assert_allclose(fit.parameters[-1], answer["residual_variance"], PARAMETER_TOLERANCE)
    np.testing.assert_allclose(fit.coefficients, answer["coefficients"], PARAMETER_TOLERANCE)
    np.testing.assert_allclose(fit.coefficient_standard_errors, answer["standard_errors"], PARAMETER_TOLERANCE)
    predicted = fit.random_effects.rename(index=str).loc[answer["subjects"]]
    np.testing.assert_allclose(predicted, answer["random_effects"], PARAMETER_TOLERANCE, 1e-9)


@pytest.mark.parametrize("answer", load_answers("mmrm"))
def test_groups_match_mmrm(answer):
    table = pd.read_csv(CASES.parent / "gaps" / f"{answer['data']}.csv")
    data, design = cg.repeated_measures(table, *(answer[key] for key in ("subject", "visit", "response", "mean")))
    structure = {"us": cg.Unstructured(), "cs": cg.CompoundSymmetry(), "toep": cg.Toeplitz()}[answer["structure"]]
    fit = cg.fit(data, structure, design=design, reml=answer["reml"], groups=answer["groups"])
    assert fit.log_likelihood == pytest.approx(answer["log_likelihood"], abs=LOG_LIKELIHOOD_TOLERANCE)
    for group, variances in answer["variances"].items():
        np.testing.assert_allclose(fit.covariances[group].diagonal(), variances, PARAMETER_TOLERANCE)


@pytest.mark.parametrize("answer", load_answers("lavaan"))
def test_groups_match_lavaan(answer):
    table = read_table(answer["data"])
    groups, options = table.pop(answer["groups"]), {}
    first, second = answer["covariances"]
    if answer["model"] == "equal_variances":
        options["constraints"] = lambda C: [C[first].diagonal() == C[second].diagonal()]
    elif answer["model"] == "compound_symmetry":
        options["structure"] = cg.CompoundSymmetry()
    elif answer["model"] == "two_factors":
        options["structure"] = cg.Factor(2, mask=np.repeat(np.eye(2, dtype=bool), 3, axis=0))
    fit = cg.fit(table, groups=groups, **options)
    assert fit.log_likelihood == pytest.approx(answer["log_likelihood"], abs=LOG_LIKELIHOOD_TOLERANCE)
    assert fit.parameter_count == answer["parameter_count"]
    for group, covariance in answer["covariances"].items():
        np.testing.assert_allclose(fit.covariances[group], covariance, PARAMETER_TOLERANCE, 1e-4)


@pytest.mark.parametrize("answer", load_answers("metafor"))
def test_meta_analysis_matches_metafor(answer):
    table = read_table(answer["data"])
    data, design = cg.repeated_measures(table, table.columns[0], None, "y", answer["mean"])
    if answer["data"] == "gums":
        structure = cg.RandomEffects("0 + outcome") + cg.Fixed(table[["v_pd", "v_al"]].to_numpy().reshape(-1, 2, 2))
    elif answer["data"] == "schools":
        structure = cg.RandomEffects("1") + cg.Identity() + cg.Fixed("v")
    else:
        structure = cg.Identity() + cg.Fixed("v")
    fit = cg.fit(data, structure, design=design, reml=answer["reml"])
    assert fit.log_likelihood == pytest.approx(answer["log_likelihood"], abs=LOG_LIKELIHOOD_TOLERANCE)
    variances = [value for name, value in zip(fit.parameter_names, fit.parameters, strict=True) if "var" in name]
    np.testing.assert_allclose(variances, answer["variances"], PARAMETER_TOLERANCE, 1e-9)
    np.testing.assert_allclose(fit.coefficients, answer["coefficients"], PARAMETER_TOLERANCE)
    np.testing.assert_allclose(fit.coefficient_standard_errors, answer["standard_errors"], PARAMETER_TOLERANCE)


@pytest.mark.parametrize("answer", load_answers("phylolm"))
def test_phylogenetic_regression_matches_phylolm(answer):
    table = read_table(answer["data"]).set_index("species")
    tree = cg.Tree((CASES / f"{answer['data']}.nwk").read_text(), lengths="given")
    design = table.assign(intercept=1)[["intercept", *table.columns.drop("y")]]
    fit = cg.fit(table[["y"]].T, tree + cg.Identity() if answer["noise"] else tree, design=design[::-1])
    assert fit.log_likelihood == pytest.approx(answer["log_likelihood"], abs=LOG_LIKELIHOOD_TOLERANCE)
    expected = [answer["rate"], answer["noise_variance"]][: len(fit.parameters)]
    np.testing.assert_allclose(fit.parameters, expected, PARAMETER_TOLERANCE, 1e-7)
    np.testing.assert_allclose(fit.coefficients, answer["coefficients"], PARAMETER_TOLERANCE)


@pytest.mark.parametrize("answer", load_answers("openmx"))
def test_twin_model_matches_openmx(answer):
    table = read_table("twins")
    relatedness = np.where(table.pop("zygosity") == "MZ", 1, 0.5)[:, None, None]
    basis = {"A": np.eye(2) + relatedness * (1 - np.eye(2)), "C": np.ones((2, 2)), "E": np.eye(2)}
    fit = cg.fit(table, cg.Linear(basis, nonnegative=True), design=np.ones((2, 1)))
    assert fit.log_likelihood == pytest.approx(answer["log_likelihood"], abs=LOG_LIKELIHOOD_TOLERANCE)
    np.testing.assert_allclose([*fit.coefficients, *fit.parameters], list(answer["parameters"].values()), 1e-4)
