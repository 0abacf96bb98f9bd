"""Single rows, few rows, very large inputs and trees as other programs write them."""

import inspect

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import CASES, draw
from scipy import linalg, optimize, stats

import conegauss as cg
from conegauss.search import phase_one, unboundedness

MARKS = pd.read_csv(CASES / "pattern_marks.csv")
GROWTH = pd.read_csv(CASES / "compound_symmetry_orthodont.csv")
# datasets::lh (Diggle 1990) and nlme::Rail (Devore 2000).
HORMONE = np.fromstring(
    "2.4 2.4 2.4 2.2 2.1 1.5 2.3 2.3 2.5 2 1.9 1.7 2.2 1.8 3.2 3.2 2.7 2.2 2.2 1.9 1.9 1.8 2.7 3 2.3 2 2 2.9 2.9 2.7 "
    "2.7 2.3 2.6 2.4 1.8 1.7 1.5 1.4 2.1 3.3 3.5 3.5 3.1 2.6 2.1 3.4 3 2.9",
    sep=" ",
)[None]
RAIL = np.reshape([55, 53, 54, 26, 37, 32, 78, 91, 85, 92, 100, 96, 49, 51, 50, 80, 85, 83], (6, 3))


def fit_moving_average(order):
    return cg.fit(HORMONE, cg.Toeplitz(order), design=np.ones((1, 48, 1)))


def test_bic_of_one_row_matches_arima(monkeypatch):
    fits = [fit_moving_average(order) for order in range(5)]
    monkeypatch.setattr("conegauss.inference.likelihood_ratio.build_problem", None)  # no unstructured fit
    # sapply(0:4, function(q) BIC(arima(lh, c(0, 0, q), method = "ML")))
    assert_allclose(cg.compare(fits)["bic"], [85.835310, 73.717489, 70.545366, 74.399799, 78.253164], atol=1e-4)
    assert "BIC counts the 48 values" in fits[1].summary()
    with pytest.raises(cg.InputError, match="so few rows"):
        _ = fits[1].likelihood_ratio


def test_summary_skips_a_costly_unstructured_fit(monkeypatch):
    data = draw(np.eye(20) + 0.3, 300)
    data[::3, -1] = np.nan
    fit = cg.fit(data, cg.CompoundSymmetry())
    with monkeypatch.context() as patch:
        patch.setattr("conegauss.inference.likelihood_ratio.build_problem", None)
        assert "not computed" in fit.summary() and cg.compare([fit])["p_value"].isna().all()
    assert fit.likelihood_ratio.chi_square == pytest.approx(2 * (cg.fit(data).log_likelihood - fit.log_likelihood))


def test_bootstrap_refuses_one_row_and_many_failures():
    for arguments in (
        {"data": HORMONE, "structure": cg.Toeplitz(1), "design": np.ones((1, 48, 1))},
        {"data": MARKS[:7]},
    ):
        with pytest.raises(cg.InputError, match="parametric=True"):
            cg.bootstrap(**arguments, resamples=30)
        assert cg.bootstrap(**arguments, resamples=5, parametric=True).parameter_standard_errors.min() > 0


def test_variance_interval_matches_lme():
    structure = cg.Linear({"rail": np.ones((3, 3)), "noise": np.eye(3)}, nonnegative=True)
    fit = cg.fit(RAIL, structure, design=np.ones((6, 3, 1)), reml=True)
    # intervals(lme(travel ~ 1, Rail, ~ 1 | Rail))$reStruct$Rail^2, whose Hessian is a finite difference
    assert_allclose(fit.confidence_intervals()[0], [176.20802, 2148.6409], rtol=1e-3)


def test_intervals_stay_within_ranges_and_bounds():
    S = linalg.toeplitz([1, 0.97])
    fit = cg.fit(cov=S, n=3, structure=cg.Correlation())
    half_width = stats.norm.ppf(0.9995) * fit.parameter_standard_errors / (1 - 0.97**2)
    assert_allclose(fit.confidence_intervals(0.999)[0], np.tanh(np.arctanh(0.97) + half_width * [-1, 1]))
    for structure in (cg.Unstructured(), cg.Toeplitz(), cg.CompoundSymmetry()):
        assert cg.fit(cov=S, n=3, structure=structure).confidence_intervals()[0, 0] > 0
    assert cg.fit(cov=S, n=3, constraints=lambda C: [C[0, 1] >= 0.5]).confidence_intervals()[1, 0] == 0.5


def test_nonnegative_takes_one_flag_for_each_parameter():
    basis, S = [np.eye(3), np.ones((3, 3)), np.diag([0, 0, 1])], 1.3 * np.eye(3) - 0.3 - np.diag([0, 0, 0.2])
    fit = cg.fit(cov=S, structure=cg.Linear(basis, nonnegative=[True, False, True]))
    assert fit.parameters[1] < 0 and fit.parameters[2] == 0 and fit.certificate.active == ("basis[2] >= 0",)
    assert_allclose(fit.covariance, cg.fit(cov=S, structure=cg.CompoundSymmetry()).covariance)
    for flags in ([True, False], "yes", [0, 2, 1]):
        with pytest.raises(cg.InputError, match="one for each basis matrix"):
            cg.Linear(basis, nonnegative=flags)


def test_comparison_has_tests_only_for_one_mean_model():
    constant, free = cg.fit(GROWTH, cg.Toeplitz(), design=np.ones((27, 4, 1))), cg.fit(GROWTH, cg.Toeplitz())
    assert not {"chi_square", "df", "p_value"} & set(cg.compare([constant, free]))
    table = cg.compare([free, cg.fit(GROWTH, cg.CompoundSymmetry())])
    assert table["p_value"].notna().all() and set(table["tested_against"]) == {"Unstructured()"}


def test_score_ignores_empty_rows():
    fit = cg.fit(MARKS)
    assert fit.score(MARKS.reindex(range(100))) == pytest.approx(fit.log_likelihood / 88)
    with pytest.raises(cg.InputError, match="every value"):
        fit.score(np.full((2, 5), np.nan))


@pytest.mark.parametrize("arguments", [{"cov": np.eye(2)}, {"data": MARKS, "constraints": lambda C: [C[0, 1] <= 0]}])
def test_undefined_attributes_support_introspection(arguments):
    fit = cg.fit(**arguments)
    assert not hasattr(fit, "newick") and not hasattr(fit, "likelihood_ratio")
    assert "covariance" in dict(inspect.getmembers(fit))


def test_unrooted_newick_is_refused():
    assert cg.Tree("[&R] (a,b);").leaves == ("a", "b")
    for marker in ("[&U]", "[&u]"):
        with pytest.raises(cg.InputError, match="root it first"):
            cg.Tree(f"{marker} (a,b,(c,d));")


def test_newick_underscores_and_missing_lengths():
    S, text = np.eye(3) + 1, "((Homo_sapiens:NA,a_b:NaN):NA,'c_d':1);"
    fit = cg.fit(cov=S, labels=["Homo sapiens", "a_b", "c_d"], structure=cg.Tree(text))
    assert {"Homo sapiens", "a_b", "c_d"} <= set(fit.edge_lengths)
    assert "'a_b':" in fit.newick and "'Homo sapiens':" in fit.newick
    assert cg.fit(cov=S[:2, :2], labels=["a b", "a_b"], structure=cg.Tree("(a_b,'a b');")).parameter_names[1] == "a_b"
    with pytest.raises(cg.InputError, match="no leaf 'c d'"):
        cg.fit(cov=S, labels=["Homo sapiens", "a_b", "c d"], structure=cg.Tree(text))


def draw_tree_matrix(tip_count, rng):
    matrix, pending = np.zeros((tip_count, tip_count)), [(0, tip_count)]
    while pending:
        first, last = pending.pop()
        matrix[first:last, first:last] += rng.uniform() * (last - first < tip_count)
        if last - first > 1:
            pending += [(first, split := rng.integers(first + 1, last)), (split, last)]
    return matrix


@pytest.mark.parametrize("seed", range(8))
def test_variance_components_of_one_row_need_no_phase_one(seed, monkeypatch):
    monkeypatch.setattr(phase_one, "solve_phase_one", None)
    T = draw_tree_matrix(120, np.random.default_rng(seed))
    row = draw(T + 0.5 * np.eye(120), 1, seed)
    fit = cg.fit(row, cg.Linear({"rate": T, "noise": np.eye(120)}, nonnegative=True), assume_centered=True, starts=2)
    values, vectors = np.linalg.eigh(T)

    def evaluate(theta):
        return np.sum(np.log(variances := theta[0] * values + theta[1]) + (row[0] @ vectors) ** 2 / variances)

    assert fit.objective == pytest.approx(
        optimize.minimize(evaluate, [1, 0.5], bounds=[(1e-9, None)] * 2).fun, abs=1e-5
    )


@pytest.mark.parametrize("d", [300, 400])
def test_unbounded_toeplitz_likelihood_is_proved_without_whitening(d, monkeypatch):
    find_limit, limits = unboundedness._find_singular_limit, []
    monkeypatch.setattr(
        unboundedness, "_find_singular_limit", lambda *args: limits.append(find_limit(*args)) or limits[-1]
    )
    monkeypatch.setattr("conegauss.search.refinement._factor_fisher_matrix", None)
    rows = np.random.default_rng(0).standard_normal((30, d))
    with pytest.raises(cg.UnboundedError, match="only 30 samples"):
        cg.fit(rows, cg.Toeplitz())
    # A filter annihilates the rows, and is the null vector of a semidefinite Toeplitz matrix: its roots have modulus 1.
    assert_allclose((rows - rows.mean(axis=0)) @ limits[-1], 0, atol=1e-10)
    assert_allclose(np.abs(np.roots(limits[-1][:, 0])), 1, atol=1e-6)


def test_small_trial_has_the_nonsingular_maximum_of_mmrm():
    data, design = cg.repeated_measures(
        pd.read_csv(CASES / "gaps" / "small_trial.csv"), "USUBJID", "AVISIT", "FEV1", "ARMCD * AVISIT"
    )
    fit = cg.fit(data, design=design, reml=True)
    # logLik(mmrm(FEV1 ~ ARMCD * AVISIT + us(AVISIT | USUBJID), data))
    assert fit.log_likelihood == pytest.approx(-150.809265, abs=1e-5)
    assert "unbounded" in fit.certificate.reason


def test_aliased_coefficient_is_dropped_and_named():
    design = np.stack([np.ones((27, 4)), 2 * np.ones((27, 4)), np.tile([8, 10, 12, 14], (27, 1))], axis=-1)
    fit, expected = (cg.fit(GROWTH, cg.Toeplitz(), design=columns) for columns in (design, design[..., ::2]))
    assert (fit.coefficient_names, fit.aliased_coefficients) == (("beta0", "beta2"), ("beta1",))
    assert "aliased, dropped     beta1" in fit.summary() and fit.aic == pytest.approx(expected.aic)
    assert fit.score(GROWTH, design) == pytest.approx(expected.log_likelihood / 27)


def test_empty_column_is_fitted_if_the_structure_identifies_it():
    data = draw(linalg.toeplitz([2, 1, 0.5, 0.2]), 200)
    data[:, 2] = np.nan
    fit, lags = cg.fit(data, cg.Toeplitz()), linalg.toeplitz(range(4))[np.ix_([0, 1, 3], [0, 1, 3])]
    expected = cg.fit(data[:, [0, 1, 3]], cg.Linear([lags == lag for lag in range(4)]))
    assert_allclose(fit.parameters, expected.parameters, atol=1e-7)
    assert fit.aic == pytest.approx(expected.aic) and np.isnan(fit.mean).tolist() == [False, False, True, False]
    with pytest.raises(cg.InputError, match="do not identify") as caught:
        cg.fit(data)
    assert "var(2)" in caught.value.parameters


@pytest.mark.parametrize("n", [5, 6, 40, 20_000])
@pytest.mark.parametrize("dtype", [float, complex])
def test_design_of_many_rows_is_compressed(n, dtype, monkeypatch):
    monkeypatch.setenv("CONEGAUSS_MEMORY_GB", "0.01")
    rng = np.random.default_rng(n)
    covariate = draw(np.eye(1, dtype=dtype), n, 1)
    design = np.stack(np.broadcast_arrays(1, covariate, rng.standard_normal((n, 3))), axis=-1)
    data = draw((np.eye(3) + 0.5).astype(dtype), n) + design @ [1e4, 2, 3]
    fit = cg.fit(data, cg.CompoundSymmetry(), design=design)
    whitener = np.linalg.inv(np.linalg.cholesky(fit.covariance))
    coefficients = np.linalg.lstsq((whitener @ design).reshape(-1, 3), (data @ whitener.T).ravel())[0]
    expected = cg.fit(data - design @ coefficients, cg.CompoundSymmetry(), assume_centered=True)
    assert_allclose(fit.coefficients, coefficients, atol=1e-8)
    assert_allclose(fit.covariance, expected.covariance, atol=1e-7)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-5)


@pytest.mark.parametrize("structure", [cg.Unstructured(), cg.Correlation()])
def test_wide_data_are_refused_without_a_large_eigenproblem(structure, monkeypatch):
    eigh, orders = np.linalg.eigh, []
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: orders.append(len(matrix)) or eigh(matrix))
    with pytest.raises(cg.UnboundedError, match="only 30 samples"):
        cg.fit(np.random.default_rng(0).standard_normal((30, 1000)), structure)
    assert orders == [31]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("row_count", [2, 12])
@pytest.mark.parametrize("structure", [None, cg.Toeplitz(), cg.CompoundSymmetry()], ids=repr)
@pytest.mark.parametrize("penalty", [None, lambda C: abs(C).sum()], ids=["unpenalized", "L1"])
def test_constraints_that_admit_only_singular_matrices_are_infeasible(penalty, structure, row_count, seed):
    rows = np.random.default_rng(seed).multivariate_normal(np.zeros(3), np.eye(3) + 0.5, row_count)
    with pytest.raises(cg.InfeasibleError, match=r"C\.sum\(0\) == 0"):
        cg.fit(rows, structure, constraints=lambda C: [C.sum(axis=0) == 0], penalty=penalty, starts=3)
