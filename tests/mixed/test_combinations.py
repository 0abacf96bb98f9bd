"""Combinations of structures, groups, prediction and inference."""

import numpy as np
import pandas as pd
import pytest

import conegauss as cg

ROW_COUNT, DIMENSION = 30, 4
RNG = np.random.default_rng(0)
TIMES = np.sort(RNG.uniform(0, 4, (ROW_COUNT, DIMENSION)))
DISTANCES = abs(TIMES[:, :, None] - TIMES[:, None])
ROWS = np.matvec(np.linalg.cholesky(np.exp(-DISTANCES / 2)), RNG.standard_normal(TIMES.shape))
INCOMPLETE_ROWS = np.where((np.arange(ROW_COUNT) % 3 == 0)[:, None] & (np.arange(DIMENSION) == 1), np.nan, ROWS)
GROUPS = np.arange(ROW_COUNT) % 2


def build_table(rows=INCOMPLETE_ROWS):
    return pd.DataFrame({"id": np.repeat(range(ROW_COUNT), DIMENSION), "time": TIMES.ravel(), "y": rows.ravel()})


@pytest.mark.parametrize("method", ["satterthwaite", "kenward_roger", "asymptotic"])
def test_known_covariance_gives_generalized_least_squares(method):
    effects, variances = ROWS[:, :1], 1 + TIMES[:, 0]
    fit = cg.fit(effects, cg.Fixed(variances[:, None, None]), design=np.ones((1, 1)), reml=True)
    row = fit.coefficient_table(method=method).iloc[0]
    assert row["estimate"] == pytest.approx(np.average(effects[:, 0], weights=1 / variances))
    assert row["standard_error"] == pytest.approx((1 / variances).sum() ** -0.5)
    assert row["df"] == np.inf
    assert "beta0" in fit.summary()


def test_known_covariance_has_sandwich_errors():
    effects, variances = ROWS[:, 0], 1 + TIMES[:, 0]
    fit = cg.fit(effects[:, None], cg.Fixed(variances[:, None, None]), design=np.ones((1, 1)), robust=True)
    expected = np.linalg.norm((effects - fit.coefficients) / variances) / (1 / variances).sum()
    assert fit.coefficient_standard_errors == pytest.approx([expected])
    assert fit.parameter_covariance.shape == (0, 0)
    assert "beta0" in fit.summary()


@pytest.mark.parametrize("uses_table", [False, True])
def test_matern_predicts_missing_values_from_their_coordinates(uses_table):
    if uses_table:
        (data, design), structure = cg.repeated_measures(build_table(), "id", None, "y", "1"), cg.Matern("time")
    else:
        data, design, structure = INCOMPLETE_ROWS, np.ones((DIMENSION, 1)), cg.Matern(TIMES[..., None])
    fit = cg.fit(data, structure, design=design)
    (variance, length), (mean,) = fit.parameters, fit.coefficients
    matrix, observed = variance * np.exp(-DISTANCES[0] / length), [0, 2, 3]
    expected = mean + matrix[1, observed] @ np.linalg.solve(
        matrix[np.ix_(observed, observed)], ROWS[0, observed] - mean
    )
    row = np.asarray(data)[0]
    assert np.asarray(fit.impute(data, design))[0, np.isnan(row)] == pytest.approx([expected])
    draws = fit.sample(ROW_COUNT, seed=0, design=design)
    assert np.isfinite(draws[~np.isnan(np.asarray(data))]).all()
    assert uses_table or np.allclose(fit.covariances[0], matrix)


def test_matern_scores_subject_with_one_value():
    data, design = cg.repeated_measures(build_table(), "id", None, "y", "1")
    fit = cg.fit(data, cg.Matern("time"), design=design)
    score = fit.score(*cg.repeated_measures(build_table().head(1), "id", None, "y", "1"))
    variance, residual = fit.parameters[0], ROWS[0, 0] - fit.coefficients[0]
    assert score == pytest.approx(-(np.log(2 * np.pi * variance) + residual**2 / variance) / 2)


@pytest.mark.parametrize("kind", [cg.RandomEffects, cg.Matern, lambda Z: cg.Linear([Z * Z.mT], nonnegative=True)])
def test_prediction_is_nan_where_structure_array_is_nan(kind):
    is_missing = np.isnan(INCOMPLETE_ROWS)
    fit = cg.fit(INCOMPLETE_ROWS, kind(np.where(is_missing, np.nan, TIMES)[..., None]) + cg.Identity())
    for values in fit.impute(INCOMPLETE_ROWS), fit.sample(ROW_COUNT), fit.covariances.diagonal(0, 1, 2):
        assert np.array_equal(np.isnan(values), is_missing)


@pytest.mark.parametrize("labels", [GROUPS, GROUPS == 1, GROUPS.astype(float)])
def test_numeric_group_label_selects_group_in_constraints(labels):
    fit = cg.fit(ROWS, groups=labels, assume_centered=True, constraints=lambda C: [C[0] == C[1]])
    assert np.allclose(list(fit.covariances.values()), ROWS.T @ ROWS / ROW_COUNT, atol=1e-6)
    with pytest.raises(cg.InputError, match=r"C\[2\] names no group"):
        cg.fit(ROWS, groups=labels, constraints=lambda C: [C[2] >= 0])


def test_builtin_sum_adds_structures():
    assert repr(sum([cg.Autoregressive(), cg.Identity()])) == "Autoregressive() + Identity()"


def test_estimator_screens_frames():
    estimator = pytest.importorskip("conegauss.sklearn").StructuredCovariance()
    with pytest.raises(cg.InputError, match="identifiers"):
        estimator.fit(pd.DataFrame(ROWS, columns=list("abcd")).assign(id=range(ROW_COUNT)))
    with pytest.raises(cg.InputError, match="square and symmetric"):
        estimator.fit(pd.DataFrame(ROWS).cov())


def test_constraints_on_groups_with_covariance_for_each_row():
    structure = cg.RandomEffects(TIMES[..., None]) + cg.Identity()
    fit = cg.fit(ROWS, structure, groups=GROUPS, starts=1, constraints=lambda C: [C[0, 1] <= 0.01])
    assert max(stack[:, 0, 1].max() for stack in fit.covariances.values()) == pytest.approx(0.01)
    assert fit.certificate.active == ("C[0, 1] <= 0.01",)
    with pytest.raises(cg.InputError, match="one covariance for each group"):
        cg.fit(ROWS, structure, groups=GROUPS, constraints=lambda C: [C[1][0, 1] <= 0.01])


@pytest.mark.parametrize("groups", [None, GROUPS])
def test_known_covariance_accepts_constraints_that_it_meets(groups):
    fit = cg.fit(ROWS, cg.Fixed(np.eye(DIMENSION)), groups=groups, constraints=lambda C: [C[0, 1] <= 1])
    assert fit.log_likelihood == pytest.approx(cg.fit(ROWS, cg.Fixed(np.eye(DIMENSION)), groups=groups).log_likelihood)
    with pytest.raises(cg.InfeasibleError):
        cg.fit(ROWS, cg.Fixed(np.eye(DIMENSION)), groups=groups, constraints=lambda C: [C[0, 1] >= 0.5])


def test_known_covariance_ignores_initial_matrix():
    assert cg.fit(ROWS, cg.Fixed(np.eye(DIMENSION)), initial=2 * np.eye(DIMENSION)).covariance[0, 0] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"constraints": lambda C: [C.diagonal() >= 2.5]},
        {"constraints": lambda C: [C >> 2.5 * np.eye(DIMENSION)]},
        {"constraints": lambda C: [C.diagonal() >= 2.5, C.correlation().diagonal() >= 0.5]},
    ],
)
def test_constraints_skip_values_that_rows_lack(options):
    table = build_table().dropna().assign(known=lambda table: 1 + table["time"] / 10)
    data, design = cg.repeated_measures(table, "id", None, "y", "1")
    fit = cg.fit(data, cg.Fixed("known") + cg.Identity(), design=design, starts=1, **options)
    assert fit.parameters == pytest.approx([2.5 - table["known"].min()])


def test_constraints_skip_rows_of_weight_zero():
    variances = np.where(GROUPS, 1.0, 9.0)[:, None, None] * np.eye(DIMENSION)
    structure, options = cg.Fixed(variances) + cg.Identity(), {"constraints": lambda C: [C[0, 0] == 2]}
    assert cg.fit(ROWS, structure, weights=GROUPS, **options).parameters == pytest.approx([1])


def test_heterogeneous_ignores_variances_that_rows_lack():
    loadings = np.where(np.isnan(INCOMPLETE_ROWS), np.nan, np.where(GROUPS, 1.0, -1.0)[:, None])[..., None]
    fit = cg.fit(INCOMPLETE_ROWS, cg.Heterogeneous(cg.RandomEffects(loadings) + cg.Identity()))
    expected = cg.fit(INCOMPLETE_ROWS, cg.Heterogeneous(cg.CompoundSymmetry()))
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood)


@pytest.mark.parametrize("times", [TIMES, TIMES[0]], ids=["per row", "shared"])
def test_heterogeneous_refuses_a_term_that_the_unit_diagonal_removes(times):
    structure = cg.Heterogeneous(cg.RandomEffects(times[..., None]) + cg.Identity())
    with pytest.raises(cg.InputError, match=r"unit diagonal only with .* at 0; add Diagonal\(\)"):
        cg.fit(ROWS, structure)


@pytest.mark.parametrize("dimension", [3, 4, 5])
@pytest.mark.parametrize("inner", [cg.Toeplitz(), cg.CompoundSymmetry()], ids=repr)
def test_heterogeneous_is_unchanged_by_a_redundant_diagonal(inner, dimension):
    rows = np.random.default_rng(dimension).standard_normal((ROW_COUNT, dimension))
    fit, expected = (cg.fit(rows, cg.Heterogeneous(structure)) for structure in (inner + cg.Diagonal(), inner))
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood)
    assert fit.aic == pytest.approx(expected.aic)


def test_collinear_random_effects_are_named():
    table = build_table().assign(year=lambda table: table["time"] + 2000)
    data, design = cg.repeated_measures(table, "id", None, "y", "1")

    def fit_polynomial(time):
        return cg.fit(data, cg.RandomEffects(f"{time} + I({time}**2)") + cg.Identity(), design=design)

    with pytest.raises(cg.SolverError, match=r"'Intercept', 'year', .* are nearly collinear"):
        fit_polynomial("year")
    assert fit_polynomial("center(year)").log_likelihood == pytest.approx(fit_polynomial("time").log_likelihood)


def test_reml_fits_with_reordered_designs_are_comparable():
    table = build_table().assign(arm=lambda table: table["id"] % 2)

    def fit_table(table, formula, structure):
        data, design = cg.repeated_measures(table, "id", None, "y", formula)
        return cg.fit(data, structure, design=design, reml=True)

    small, structure = fit_table(table, "time + arm", cg.Identity()), cg.Matern("time")
    expected = cg.anova(small, fit_table(table, "time + arm", structure))["chi_square"].item()
    for rows in table, table[::-1]:
        assert cg.anova(small, fit_table(rows, "arm + time", structure))["chi_square"].item() == pytest.approx(expected)
    for formula in "arm + I(2 * time)", "arm + I(time**2)":
        with pytest.raises(cg.InputError, match="different designs"):
            cg.anova(small, fit_table(table, formula, structure))
