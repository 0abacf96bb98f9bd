"""Fits of the composed and nonlinear structures: closed forms, equivalent models, bounds and interfaces."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize
from scipy.stats import multivariate_normal

import conegauss as cg
from conegauss.objectives.factor_profile import FactorProfile
from conegauss.structures.algebra import principal_factors
from conegauss.utils.arrays import draw_standard_normal
from tests.structures.test_algebra_peers import read_table, read_trial

D = 6
LAGS = abs(np.subtract.outer(range(D), range(D)))
TIMES = np.array([0, 0.5, 2, 2.4, 4, 7])
BLOCKS = np.kron(np.eye(2), np.ones((3, 1)))


def draw_rows(covariance, n, seed=0, is_complex=False):
    noise = draw_standard_normal(np.random.default_rng(seed), (n, len(covariance)), is_complex)
    return noise @ np.linalg.cholesky(covariance).T


def compute_ar1(theta):
    return theta[0] * theta[1] ** LAGS


def draw_factor_rows(d, rank, n, seed=0, is_complex=False):
    rng = np.random.default_rng(seed)
    loadings = draw_standard_normal(rng, (d, rank), is_complex)
    return draw_rows(loadings @ loadings.conj().T + np.diag(rng.uniform(0.5, 1.5, d)), n, seed, is_complex)


STRUCTURES = [
    cg.Diagonal(),
    cg.Linear([LAGS > 0]) + cg.Diagonal(),
    cg.Autoregressive(2),
    cg.Antedependence(),
    cg.Matern(TIMES, 1.5) + cg.Identity(),
    cg.Heterogeneous(cg.CompoundSymmetry()),
    cg.Factor(1),
    cg.Factor(2, BLOCKS),
    cg.Kronecker(cg.Unstructured(), cg.Autoregressive(), (2, 3)),
    cg.Parametric(compute_ar1, [1, 0], [(0, None), (-1, 1)]),
]
TRUTH = 0.6**LAGS + 0.3 + 0.2 * np.eye(D)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_restricted_likelihood_with_missing_values_is_stationary(structure, is_complex):
    rng, rows = np.random.default_rng(9), draw_rows(TRUTH, 60, 1, is_complex)
    design = np.concatenate([np.ones((60, D, 1)), rng.standard_normal((60, D, 1))], axis=2)
    rows[:20, -1] = rows[15:25, 1] = np.nan
    fit = cg.fit(rows, structure, design=design, reml=True, starts=1)
    observed, model = ~np.isnan(rows).ravel(), fit._estimate.constrained.model
    y, X = rows.ravel()[observed], design.reshape(-1, 2)[observed]

    def compute_objective(theta):
        covariance = np.kron(np.eye(60), model.compute_matrix(theta))[np.ix_(observed, observed)]
        root = np.linalg.cholesky(covariance)
        upper = np.linalg.qr(linalg.solve_triangular(root, np.column_stack([X, y]), lower=True), "r")
        log_diagonal = np.log(abs(np.concatenate([root.diagonal(), upper.diagonal()[:2]])))
        return (2 * log_diagonal.sum() + abs(upper[2, 2]) ** 2) / 60

    assert compute_objective(fit.parameters) == pytest.approx(fit.objective, abs=1e-10)
    step = 1e-4 * rng.standard_normal(len(fit.parameters))
    assert min(compute_objective(fit.parameters + step), compute_objective(fit.parameters - step)) > fit.objective


@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_interfaces_agree_with_fit(structure):
    from conegauss.sklearn import StructuredCovariance

    rows = draw_rows(TRUTH, 200)
    fit = cg.fit(rows, structure, starts=1)
    many = cg.fit_many([rows[:150], rows], structure, starts=1, n_jobs=1)
    np.testing.assert_allclose(many[1].covariance, fit.covariance, atol=1e-7)
    np.testing.assert_allclose(
        StructuredCovariance(structure, starts=1).fit(rows).covariance_, fit.covariance, atol=1e-7
    )
    np.testing.assert_allclose(cg.fit(rows, structure, initial=fit).covariance, fit.covariance, atol=1e-7)
    assert pickle.loads(pickle.dumps(fit)).summary().count("\n") == fit.summary().count("\n")
    assert fit.parameter_count == len(fit.parameters) + D
    resampled = cg.bootstrap(rows, structure, resamples=4, starts=1, n_jobs=1).parameters
    assert (abs(resampled - fit.parameters) < 6 * fit.parameter_standard_errors).all()


@pytest.mark.parametrize("factor", [1e-8, 1e8])
@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_fit_is_equivariant_in_scale(structure, factor):
    rows = draw_rows(TRUTH, 200)
    expected = cg.fit(rows, structure, starts=1).covariance
    np.testing.assert_allclose(cg.fit(factor * rows, structure, starts=1).covariance / factor**2, expected, atol=1e-7)


@pytest.mark.parametrize(
    ("structure", "equivalent"),
    [
        (cg.Autoregressive(D - 1), cg.Toeplitz()),
        (cg.Heterogeneous(cg.Correlation()), cg.Unstructured()),
        (cg.Heterogeneous(cg.Identity()), cg.Diagonal()),
        (cg.Heterogeneous(cg.Pattern(LAGS < 2)), cg.Pattern(LAGS < 2)),
        (cg.Heterogeneous(cg.Toeplitz() & cg.Pattern(LAGS < 3)), cg.Heterogeneous(cg.Toeplitz(2))),
        (cg.Autoregressive(D - 1) & cg.Correlation(), cg.Toeplitz() & cg.Correlation()),
        (cg.Linear([np.ones((D, D))]) + cg.Identity(), cg.CompoundSymmetry()),
        ((cg.Toeplitz() & cg.Pattern(LAGS < 2)) + cg.Identity(), cg.Toeplitz(1)),
        (cg.Factor(1) + cg.Identity(), cg.Factor(1)),
        (cg.Factor(2, np.ones((D, 2))), cg.Factor(2)),
        (cg.Kronecker(cg.Toeplitz(), cg.Unstructured(), (D, 1)), cg.Toeplitz()),
        (cg.Heterogeneous(cg.CompoundSymmetry()) + cg.Diagonal(), cg.Factor(1)),
    ],
    ids=repr,
)
@pytest.mark.parametrize("is_complex", [False, True])
def test_equivalent_structures_agree(structure, equivalent, is_complex):
    if is_complex and "CompoundSymmetry()) +" in repr(structure):
        equivalent = cg.Parametric(lambda x: np.outer(x[:D], x[:D]) + np.diag(x[D:]), np.ones(2 * D))
    rows = draw_rows(TRUTH, 300, 2, is_complex)
    fit, expected = cg.fit(rows, structure, starts=1), cg.fit(rows, equivalent, starts=1)
    np.testing.assert_allclose(fit.covariance, expected.covariance, atol=1e-6)
    assert fit.parameter_count == expected.parameter_count


def test_redundant_parameters_of_sum_are_named():
    fit = cg.fit(draw_rows(1e6 * TRUTH, 300), cg.Factor(1) + cg.Identity(), starts=1)
    assert fit.certificate.not_identified == (*(f"unique({k})" for k in range(D)), "variance")


@pytest.mark.parametrize("is_complex", [False, True])
def test_antedependence_matches_closed_form(is_complex):
    fit = cg.fit(draw_rows(TRUTH, 40, 3, is_complex), cg.Heterogeneous(cg.Antedependence()))
    np.testing.assert_allclose(fit.covariance[LAGS < 2], fit.sample_covariance[LAGS < 2], atol=1e-8)
    np.testing.assert_allclose(fit.precision[LAGS > 1], 0, atol=1e-10)


def test_complex_autoregression_recovers_magnitude_and_phase():
    coefficient = 0.8 * np.exp(-2.5j)
    fit = cg.fit(cov=3 * linalg.toeplitz(coefficient ** np.arange(D)), structure=cg.Autoregressive())
    np.testing.assert_allclose(fit.parameters, [3, 0.8, -2.5], atol=1e-7)
    np.testing.assert_allclose(fit.components["coefficients"], [coefficient], atol=1e-7)


@pytest.mark.parametrize(("shape", "n"), [((3, 2), 20), ((6, 8), 5)])
@pytest.mark.parametrize("is_complex", [False, True])
def test_kronecker_matches_flip_flop(shape, n, is_complex):
    (d1, d2), samples = shape, draw_standard_normal(np.random.default_rng(4), (n, *shape), is_complex).cumsum(axis=1)
    a, b = np.eye(d1), np.eye(d2)
    for _ in range(200):
        a = (samples @ np.linalg.inv(b).T @ samples.conj().mT).mean(axis=0) / d2
        b = (samples.mT @ np.linalg.inv(a).T @ samples.conj()).mean(axis=0) / d1
    structure = cg.Kronecker(cg.Unstructured(), cg.Unstructured(), shape)
    fit = cg.fit(samples.reshape(n, -1), structure, assume_centered=True)
    np.testing.assert_allclose(fit.covariance, np.kron(a, b), atol=1e-7)
    np.testing.assert_allclose(fit.components["b"], b / b[0, 0], atol=1e-7)
    assert fit.parameter_count == sum(d * d if is_complex else d * (d + 1) // 2 for d in shape) - 1


def test_kronecker_factors_take_names_from_labels():
    labels = [f"{part}_{size}" for part in ("sepal", "petal") for size in ("length", "width")]
    fit = cg.fit(draw_rows(np.eye(4), 30), cg.Kronecker(cg.Diagonal(), cg.Diagonal(), (2, 2)), labels=labels)
    assert fit.parameter_names == ("a.var(sepal)", "a.var(petal)", "b.var(width)")


@pytest.mark.parametrize(
    "structure",
    [cg.Identity(), cg.Toeplitz(1) + cg.Diagonal(), cg.Kronecker(cg.Identity(), cg.Toeplitz(), (2, 3))],
    ids=repr,
)
def test_affine_structures_compile_and_embed(structure):
    cp = pytest.importorskip("cvxpy")
    rows = draw_rows(0.3**LAGS, 400)
    expected = cg.fit(rows, structure).covariance
    np.testing.assert_allclose(cg.fit(rows, structure, approximation=cg.Rational()).covariance, expected, atol=1e-3)
    variable = cg.variable(structure, D)
    term = cg.embed(variable, rows)
    cp.Problem(cp.Minimize(term.objective), term.constraints).solve("CLARABEL")
    np.testing.assert_allclose(variable.matrix.value, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("structure", "covariance", "bound"),
    [
        (cg.Factor(1), [[1, 0.8, 0.7], [0.8, 1, 0.4], [0.7, 0.4, 1]], "unique(0) >= 0"),
        (cg.Factor(2, BLOCKS), np.where(LAGS, 0.4 - 0.1 * BLOCKS @ BLOCKS.T, 1), "corr(f1,f2) <= 1"),
        (cg.Autoregressive() + cg.Identity(), 0.5**LAGS - 0.1 * np.eye(D), "Identity.variance >= 0"),
        (cg.Autoregressive() + cg.Identity(), np.where(LAGS, 0.3 + LAGS / 50, 1), "Autoregressive.correlation <= 1"),
        (cg.Matern(TIMES), (-0.3) ** LAGS, "range >="),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_boundary_optimum_names_its_bound(structure, covariance, bound):
    fit = cg.fit(cov=covariance, n=100, structure=structure)
    assert any(name.startswith(bound) for name in fit.certificate.active)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("d", [30, principal_factors.MAX_NEWTON_ORDER + 10])
def test_principal_iteration_matches_profile_and_optimality_conditions(d, is_complex):
    rows = draw_factor_rows(d, 3, 3 * d, is_complex=is_complex)
    fit, by_profile = cg.fit(rows, cg.Factor(3)), cg.fit(rows, cg.Factor(3), starts=1)
    assert "well separated" in fit._estimate.reason
    assert fit.objective == pytest.approx(by_profile.objective, abs=1e-10)
    np.testing.assert_allclose(fit.parameters, by_profile.parameters, atol=1e-7)
    gradient = fit.precision - fit.precision @ fit.sample_covariance @ fit.precision
    np.testing.assert_allclose(gradient @ fit.components["loadings"], 0, atol=1e-7)
    np.testing.assert_allclose(gradient.diagonal(), 0, atol=1e-7)
    trace = np.trace(fit.precision @ fit.sample_covariance).real
    assert fit.objective == pytest.approx(np.linalg.slogdet(fit.covariance)[1] + trace, abs=1e-9)


@pytest.mark.parametrize("is_complex", [False, True])
def test_profile_derivatives_match_finite_differences(is_complex):
    profile = FactorProfile(np.corrcoef(draw_factor_rows(7, 2, 30, is_complex=is_complex).T), 2)
    point = np.linspace(0.2, 0.8, 7)
    gradient, hessian, _ = profile.compute_derivatives(point)
    np.testing.assert_allclose(gradient, optimize.approx_fprime(point, profile.compute_value), atol=1e-5)
    differences = optimize.approx_fprime(point, lambda x: profile.compute_gradient(x)[0])
    np.testing.assert_allclose(hessian, differences, atol=1e-4)


def test_factor_pivots_avoid_singular_echelon_form():
    loadings = np.vstack([np.zeros(2), np.kron(np.eye(2), [[0.9], [0.8], [0.7]])])
    fit = cg.fit(cov=loadings @ loadings.T + 0.5 * np.eye(7), n=200, structure=cg.Factor(2))
    np.testing.assert_allclose(fit.components["loadings"], loadings, atol=1e-6)
    assert fit.parameter_standard_errors.max() < 0.3


def test_bootstrap_keeps_factor_pivots():
    table = read_table("abilities")
    result = cg.bootstrap(table, cg.Factor(3), resamples=12, starts=1, n_jobs=1)
    uniquenesses, loadings = result.parameters[:, -9:], result.parameters[:, :-9]
    assert (uniquenesses >= 0).all()
    assert abs(loadings - result.fit.parameters[:-9]).max() < 0.6


def test_factor_with_fewer_rows_than_variables():
    fit = cg.fit(draw_factor_rows(40, 2, 25), cg.Factor(2))
    np.testing.assert_allclose(fit.covariance.diagonal(), fit.sample_covariance.diagonal(), rtol=1e-7)


def test_factor_of_duplicate_variable_is_unbounded():
    rows = draw_factor_rows(6, 1, 50)
    with pytest.raises(cg.UnboundedError) as caught:
        cg.fit(np.column_stack([rows, rows[:, 0]]), cg.Factor(1))
    assert caught.value.variables == ("0", "6")


def test_factor_mask_frame_is_matched_by_label():
    table = read_table("abilities").iloc[:, :D]
    mask = pd.DataFrame(BLOCKS, index=table.columns, columns=["spatial", "verbal"]).iloc[[3, 0, 4, 1, 5, 2]]
    fit = cg.fit(table, cg.Factor(2, mask))
    np.testing.assert_allclose(fit.covariance, cg.fit(table, cg.Factor(2, BLOCKS)).covariance, atol=1e-8)
    assert "corr(spatial,verbal)" in fit.parameter_names


def test_matern_coordinates_are_matched_by_label():
    table = pd.DataFrame(draw_rows(TRUTH, 50), columns=list("abcdef"))
    fit = cg.fit(table, cg.Matern(pd.Series(TIMES, table.columns).iloc[[2, 0, 1, 5, 3, 4]]))
    np.testing.assert_allclose(fit.parameters, cg.fit(table, cg.Matern(TIMES)).parameters)


def test_matern_column_of_planned_visits_is_shared():
    data, design = read_trial("blues")
    fit = cg.fit(data, cg.Matern("month"), design=design)
    np.testing.assert_allclose(fit.covariance, cg.fit(data, cg.Matern([2, 3, 5, 8]), design=design).covariance)


def test_matern_at_irregular_times_matches_direct_likelihood():
    rng = np.random.default_rng(5)
    table = pd.DataFrame({"id": rng.integers(40, size=200), "time": rng.uniform(0, 5, 200)})
    distances = np.where(
        np.equal.outer(*[table["id"].to_numpy()] * 2), abs(np.subtract.outer(*[table["time"].to_numpy()] * 2)), np.inf
    )
    table["y"] = draw_rows(np.exp(-distances / 2) + 0.3 * np.eye(200), 1)[0]
    data, design = cg.repeated_measures(table, "id", None, "y", "1")
    fit = cg.fit(data, cg.Matern("time") + cg.Identity(), design=design)

    def compute_log_likelihood(x):
        covariance = x[0] * np.exp(-distances / x[1]) + x[2] * np.eye(200)
        return multivariate_normal.logpdf(table["y"] - fit.coefficients[0], cov=covariance)

    assert compute_log_likelihood(fit.parameters) == pytest.approx(fit.log_likelihood, abs=1e-8)
    np.testing.assert_allclose(optimize.approx_fprime(fit.parameters, compute_log_likelihood, 1e-7), 0, atol=1e-3)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_matern_closed_forms_match_bessel_function(nu):
    rows = draw_rows(TRUTH, 50)
    closed, general = (cg.fit(rows, cg.Matern(TIMES, value), starts=1) for value in (nu, nu + 1e-9))
    np.testing.assert_allclose(closed.parameters, general.parameters, rtol=1e-6)


@pytest.mark.parametrize("bounds", [None, [(0, None), (-1, 1)], ([0, -1], [np.inf, 1]), ((0, None), (-1, 1))], ids=str)
def test_parametric_matches_analytic_model(bounds):
    rows = draw_rows(TRUTH, 50)
    fit, expected = cg.fit(rows, cg.Parametric(compute_ar1, [1, 0], bounds)), cg.fit(rows, cg.Autoregressive())
    np.testing.assert_allclose(fit.parameters, expected.parameters, rtol=1e-7)
    np.testing.assert_allclose(fit.parameter_standard_errors, expected.parameter_standard_errors, rtol=1e-6)


def test_parametric_is_called_only_within_bounds():
    points = []

    def record_point(theta):
        points.append(theta["rho"])
        return compute_ar1([theta["variance"], theta["rho"]])

    structure = cg.Parametric(record_point, {"variance": 1, "rho": 0.1}, {"rho": (0, 0.3)})
    assert cg.fit(draw_rows(TRUTH, 50), structure).certificate.active == ("rho <= 0.3",)
    assert 0 <= min(points) <= max(points) <= 0.3


@pytest.mark.parametrize(
    ("make_structure", "message"),
    [
        (lambda: cg.Autoregressive(D), "needs more than 6 variables"),
        (lambda: cg.Autoregressive(0), "order must be"),
        (lambda: cg.Autoregressive() & cg.Toeplitz(), "constraints="),
        (lambda: cg.Factor(1) & cg.Correlation(), r"C.diagonal\(\) == 1"),
        (lambda: cg.Factor(4), "use fewer factors"),
        (lambda: cg.Factor(2, BLOCKS[:4]), "4 rows"),
        (lambda: cg.Factor(2, 2 * BLOCKS), "neither 0 nor 1"),
        (lambda: cg.Factor(1, {"f": ["0", "x"]}), "mask names 'x'"),
        (lambda: cg.Heterogeneous(cg.Toeplitz), "structure object"),
        (lambda: cg.Identity() + np.eye(D), r"Fixed\(matrix\)"),
        (lambda: cg.Kronecker(cg.Identity(), cg.Identity(), (2, 2)), "needs 4 variables"),
        (lambda: cg.Kronecker(cg.Autoregressive(2), cg.Identity(), (2, 3)), "factor a of Kronecker"),
        (lambda: cg.Matern(TIMES[:4]), "there are 6 variables"),
        (lambda: cg.Matern(np.zeros(D)), "different coordinates"),
        (lambda: cg.Matern([0, 1, 1, 2, 3, 4]), r"Identity\(\)"),
        (lambda: cg.Matern([0, 1, np.nan, 2, 3, 4]), "missing for variable '2'"),
        (lambda: cg.Matern(np.ones((3, D, 1))), "given for 3 rows"),
        (lambda: cg.Matern("time"), "needs a long table"),
        (lambda: cg.Matern(TIMES, nu=0), "nu must be"),
        (lambda: cg.Parametric(lambda x: x[0] * np.tri(D), [1]), "not symmetric"),
        (lambda: cg.Parametric(lambda x: x[1] * np.eye(D), [1]), "IndexError"),
        (lambda: cg.Parametric(lambda x: x[0] * np.eye(3), [1]), r"shape \(6, 6\)"),
        (lambda: cg.Parametric(lambda x: -(x[0] ** 2) * np.eye(D), [1]), "start"),
        (lambda: cg.Parametric(compute_ar1, [1, 2], [(0, None), (-1, 1)]), r"theta\[1\] has the start 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_structure_is_refused(make_structure, message):
    with pytest.raises(cg.InputError, match=message):
        cg.fit(draw_rows(TRUTH, 20), make_structure())


def test_kronecker_of_too_few_rows_is_unbounded():
    structure = cg.Kronecker(cg.Unstructured(), cg.Unstructured(), (2, 3))
    with pytest.raises(cg.UnboundedError):
        cg.fit(draw_rows(TRUTH, 1), structure, assume_centered=True)


def test_correlation_warns_on_variances_far_from_one():
    with pytest.warns(UserWarning, match=r"far from 1.*C\.correlation\(\)") as caught:
        cg.fit(3 * draw_rows(0.5**LAGS, 50), cg.Toeplitz() & cg.Correlation())
    assert caught[0].filename == __file__


def test_correlation_does_not_warn_on_sampling_error():
    rows = draw_rows(np.eye(3), 8)
    rows *= [0.6, 1, 1.5] / rows.std(axis=0)
    with warnings.catch_warnings(action="error"):
        cg.fit(rows, cg.Correlation())


@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_constraint_and_penalty_apply_to_structure(structure):
    rows = draw_rows(TRUTH, 200)
    free = cg.fit(rows, structure, starts=1)
    limit = 0.9 * free.covariance[1, 1]
    bounded = cg.fit(rows, structure, constraints=lambda C: [C[1, 1] <= limit], starts=1)
    assert bounded.covariance[1, 1] == pytest.approx(limit, rel=1e-6)
    penalized = cg.fit(rows, structure, penalty=lambda C: bounded.duals[0] * C[1, 1], starts=1)
    np.testing.assert_allclose(penalized.covariance, bounded.covariance, atol=1e-4)


def test_heterogeneous_reports_correlation_within_its_range():
    fit = cg.fit(draw_rows(1 + 0.02 * np.eye(D), 4), cg.Heterogeneous(cg.CompoundSymmetry()))
    assert fit.parameter_names[-2:] == ("sd(5)", "correlation")
    assert fit.parameters[-1] + 2 * fit.parameter_standard_errors[-1] > 1 > fit.confidence_intervals()[-1, 1]
