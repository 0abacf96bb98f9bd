"""Real data, against the answers of lavaan, nlme, lme4, OpenMx, ggm and nml-toeplitz."""

import numpy as np
import pytest
from reference import CASES, NAMES, SEVERAL_MINIMA, entry_error, load_case, objective

import conegauss as cg


def check(fit, case):
    expected = case["expected"]
    assert fit.objective == pytest.approx(expected["objective"], abs=1e-8)
    assert entry_error(fit.covariance, expected["covariance"]) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_default_fit_and_its_inference(name):
    case, arguments = load_case(name)
    fit, expected = cg.fit(**arguments), case["expected"]
    check(fit, case)
    assert (fit.covariance == fit.covariance.T).all()
    assert fit.objective == pytest.approx(objective(fit.covariance, arguments["cov"]), abs=1e-9)
    assert fit.log_likelihood == pytest.approx(expected["log_likelihood"], abs=1e-5)
    if "covariance_standard_errors" in expected:
        np.testing.assert_allclose(fit.standard_errors, expected["covariance_standard_errors"], rtol=1e-4)
    if "chi_square" in expected:
        assert fit.likelihood_ratio.chi_square == pytest.approx(expected["chi_square"], abs=1e-5)
        assert fit.likelihood_ratio.df == expected["df"]
    certificate = fit.certificate
    assert certificate.stationarity < 1e-6 and certificate.violation < 1e-12 and certificate.second_order
    if case["max_whitened_eigenvalue"]:
        assert certificate.whitened_range[1] == pytest.approx(case["max_whitened_eigenvalue"], rel=1e-2)
        assert fit.lower_bound <= fit.objective
    assert fit.optimality in fit.summary()


@pytest.mark.parametrize("name", NAMES)
def test_every_seed_finds_best_minimum(name):
    case, arguments = load_case(name)
    for seed in range(1, 21):
        check(cg.fit(**arguments, seed=seed), case)


@pytest.mark.parametrize("backend", ["clarabel", "scs"])
@pytest.mark.parametrize("name", sorted(set(NAMES) - set(SEVERAL_MINIMA)))
def test_named_backend_solves_steps(name, backend):
    case, arguments = load_case(name)
    fit = cg.fit(**arguments, backend=backend)
    check(fit, case)
    assert fit.certificate.backends == (backend,)


@pytest.mark.parametrize("name", sorted(path.stem for path in CASES.glob("*.csv")))
def test_raw_data_match_case(name):
    case, arguments = load_case(name)
    check(cg.fit(np.loadtxt(CASES / f"{name}.csv", delimiter=",", skiprows=1), arguments["structure"]), case)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("correlation_bounds_democracy", 5),
        ("toeplitz_bounds_dax", 9),
        ("tree_currencies", 1),
        ("tree_small_sample_growth", 3),
    ],
)
def test_active_constraints_are_counted_and_withhold_standard_errors(name, count):
    fit = cg.fit(**load_case(name)[1])
    assert len(fit.certificate.active) == count
    assert np.isnan(fit.parameter_standard_errors).sum() == count
