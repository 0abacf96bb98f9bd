"""What a summary reports, and what it leaves uncomputed."""

import numpy as np
import pytest
from reference import draw
from scipy import linalg

import conegauss as cg
from conegauss.inference.analysis import Analysis


def read_field(fit, name):
    (line,) = (line for line in fit.summary().splitlines() if line.startswith(name))
    return line.removeprefix(name).strip()


def test_summary_prints_the_coefficient_table():
    fit = cg.fit(draw(np.eye(3) + 1, 12), design=np.random.default_rng(1).standard_normal((12, 3, 2)), reml=True)
    printed = [float(cell) for cell in read_field(fit, "beta1").split()]
    assert printed == pytest.approx(fit.coefficient_table().iloc[1, :5].tolist(), rel=0.01)


@pytest.mark.parametrize("deviation", [3.0, 1e12])
def test_summary_reports_condition_numbers(deviation):
    covariance = np.array([[1, 0.5 * deviation], [0.5 * deviation, deviation**2]])
    largest = np.linalg.eigvalsh(covariance)[-1]
    expected = largest**2 / (0.75 * deviation**2)
    assert read_field(cg.fit(cov=covariance), "condition number") == f"{expected:.3g}; 3 for the correlation matrix"


def test_summary_reports_the_bias_of_the_test_for_few_rows():
    covariance = linalg.toeplitz(0.5 ** np.arange(30))
    fits = [cg.fit(draw(covariance, 100, seed), cg.Toeplitz()) for seed in range(20)]
    assert "10% too large" in read_field(fits[0], "against unstructured")
    assert np.mean([fit.likelihood_ratio.chi_square for fit in fits]) / 435 == pytest.approx(1.1, abs=0.05)
    assert "too large" not in cg.fit(draw(covariance, 2000), cg.Toeplitz()).summary()


def test_summary_skips_a_costly_information_matrix():
    loadings = np.random.default_rng(0).standard_normal((120, 3))
    fit = cg.fit(cov=loadings @ loadings.T + np.eye(120), n=1000, structure=cg.Factor(3))
    assert read_field(fit, "standard errors").startswith("not computed")


def test_fit_and_its_repr_run_no_inference(monkeypatch):
    monkeypatch.setattr(Analysis, "__init__", lambda *_: pytest.fail("inference was started"))
    data = np.where(np.eye(20, 3), np.nan, draw(np.eye(3), 20))
    assert "Toeplitz" in repr(cg.fit(data, cg.Toeplitz(), design=np.ones((3, 1)), reml=True, robust=True))
