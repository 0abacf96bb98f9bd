"""The embedded likelihood, solved by the user's own library."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import REPORT_CORRELATION, draw, entry_error, load_case, objective
from scipy.linalg import toeplitz
from scipy.optimize import minimize

import conegauss as cg

ROWS = draw(REPORT_CORRELATION[:4, :4], 100)
S = np.cov(ROWS.T, bias=True)
COMPLEX = np.array([[2, 1j, 0.3], [-1j, 2, 0.5 + 0.5j], [0.3, 0.5 - 0.5j, 3]])
UNITS = np.diag([1e-4, 1, 1e3, 1e5])
BAND = np.abs(np.subtract.outer(range(4), range(4))) < 2


def test_loewner_bounded_fit(model):
    matrix, sample = model.matrix(2), np.array([[2, 1.5], [1.5, 2]])
    term = cg.embed(matrix, cov=sample)
    value = model.minimise(term, model.between(matrix, np.eye(2), 3 * np.eye(2)))
    expected = np.array([[2, 1], [1, 2]])
    assert_allclose([model.value(matrix), term.covariance], [expected, expected], atol=1e-5)
    assert_allclose([value, term.true_objective], objective(expected, sample), atol=1e-5)
    assert_allclose(term.whitened_range, [3 / 3.5, 2], atol=1e-5)
    assert term.exact
    assert "exact at the solution" in repr(term)


@pytest.mark.parametrize("kind", ["linear", "cubic", "alternate", "hybrid"])
def test_segments_hold_their_error_bound(model, kind):
    segments = cg.Segments(kind, delta=5e-3, epsilon=0.2, mu=0.5)
    term = cg.embed(cg.variable(cg.Toeplitz(), 3, model.library), ROWS[:, :3], approximation=segments)
    value, best = model.minimise(term), cg.fit(ROWS[:, :3], cg.Toeplitz()).objective
    assert value == pytest.approx(best, abs=3 * segments.delta)
    assert 0 <= objective(term.covariance, S[:3, :3]) - best <= 6 * segments.delta


def test_long_stack_of_lmis_keeps_its_value(model):
    segments = cg.Segments(delta=1e-3, epsilon=0.1, mu=0.3)
    matrix, fixed = model.matrix(3), 0.8 * np.eye(3) + 0.1
    term = cg.embed(matrix, cov=S[:3, :3], approximation=segments)
    value = model.minimise(term, model.between(matrix, np.zeros((3, 3)), fixed / 2))
    whitened = np.linalg.eigvals(np.linalg.solve(S[:3, :3], fixed / 2)).real
    assert value == pytest.approx(np.linalg.slogdet(S[:3, :3])[1] + segments(whitened).sum(), abs=1e-5)


@pytest.mark.parametrize(
    ("structure", "sample"),
    [
        (cg.Toeplitz(), S),
        (cg.Toeplitz(), S * 1e10),
        (cg.Toeplitz(), COMPLEX),
        (cg.Correlation(), S),
        (cg.Correlation() & cg.Toeplitz(), S),
        (cg.Toeplitz() & cg.CompoundSymmetry(), S),
        (cg.Pattern(BAND), UNITS @ S @ UNITS),
        (cg.Tree("((a,c),(b,d));"), pd.DataFrame(S + 0.6, index=list("abcd"), columns=list("abcd"))),
        (cg.Unstructured(), S[:1, :1]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_structured_variable_gives_fit(model, structure, sample):
    variable, fit = cg.variable(structure, sample, model.library), cg.fit(cov=sample, structure=structure)
    term = cg.embed(variable, cov=sample)
    assert model.minimise(term) == pytest.approx(fit.objective, abs=2e-5)
    assert entry_error(term.covariance, fit.covariance) < 1e-4
    assert variable.parameter_names == tuple(fit.parameter_names)
    assert_allclose(variable.parameter_values, fit.parameters, atol=1e-4 * np.abs(fit.parameters).max())


def test_variables_expressions_hold_its_values(model):
    variable = cg.variable(cg.Toeplitz(), 9 * S, model.library)
    model.minimise(cg.embed(variable, cov=9 * S))
    lags = variable.parameter_values
    assert_allclose(np.ravel(model.value(variable.parameters)), lags, atol=1e-3)
    assert_allclose(model.value(variable.matrix), toeplitz(lags), atol=1e-3)


def test_large_intersection_keeps_parameters_of_its_first_part(cp):
    variable = cg.variable(cg.Correlation() & cg.Toeplitz(), 22)
    target = toeplitz(0.5 ** np.arange(22))
    cp.Problem(cp.Minimize(cp.sum_squares(variable.matrix - target)), variable.constraints).solve("CLARABEL")
    fit = cg.fit(cov=target, structure=cg.Correlation())
    assert variable.parameter_names == tuple(fit.parameter_names)
    assert_allclose([variable.parameters.value, variable.parameter_values], [fit.parameters] * 2, atol=1e-6)


def test_hermitian_matrix_has_complex_likelihood(model):
    sample = np.array([[2, 1j], [-1j, 2]])
    term = cg.embed(model.matrix(2, is_complex=True), cov=sample)
    assert model.minimise(term) == pytest.approx(np.log(3) + 2, abs=1e-5)
    assert_allclose(term.covariance, sample, atol=1e-4)


def test_real_matrix_with_complex_data_uses_complex_likelihood(model):
    term = cg.embed(model.matrix(3), cov=COMPLEX.real + 0.4j * COMPLEX.imag)
    assert model.minimise(term) == pytest.approx(np.linalg.slogdet(COMPLEX.real)[1] + 3, abs=1e-5)
    assert_allclose(term.covariance, COMPLEX.real, atol=2e-4)


def test_data_are_matched_to_variable_by_name(model):
    frame = pd.DataFrame(ROWS, columns=list("abcd"))
    term = cg.embed(cg.variable(cg.Toeplitz(), 4, model.library, labels="abcd"), frame[list("cadb")])
    model.minimise(term)
    assert entry_error(term.covariance, cg.fit(frame, cg.Toeplitz()).covariance) < 1e-4


def test_solving_again_reaches_optimum_outside_convex_region(new_model):
    _, arguments = load_case("compound_symmetry_orthodont")
    sample, exact = arguments["cov"], cg.fit(**arguments)
    around, errors, values = None, [], []
    for _ in range(20):
        model = new_model()
        term = cg.embed(cg.variable(cg.CompoundSymmetry(), sample, model.library), cov=sample, around=around)
        values.append(model.minimise(term))
        errors.append(entry_error(around := term.covariance, exact.covariance))
        assert values[-1] > objective(around, sample) - 2e-5
        if term.exact:
            break
        assert "around=term.covariance" in term.caveat
    assert term.whitened_range[1] > 2
    assert errors[-1] < 1e-5 < 1e-4 < errors[0]
    assert values[-1] == pytest.approx(exact.objective, abs=1e-5)


def test_lower_end_that_binds_is_reported(model):
    variable = cg.variable(cg.Toeplitz(), S, model.library)
    term = cg.embed(variable, cov=S, approximation=cg.Rational(lower=0.95))
    model.minimise(term)
    assert not term.exact
    assert "Rational(lower=0.95) holds the estimate back" in term.caveat


def test_l1_penalty_meets_its_optimality_conditions(cp):
    matrix, off, weight = cp.Variable((4, 4), symmetric=True), 1 - np.eye(4), 0.15
    term = cg.embed(matrix, ROWS)
    penalty = weight * cp.sum(cp.abs(cp.multiply(off, matrix)))
    cp.Problem(cp.Minimize(term.objective + penalty), term.constraints).solve("CLARABEL")
    precision, zero = np.linalg.inv(matrix.value), np.abs(matrix.value) < 1e-6
    gradient = precision - precision @ S @ precision
    assert 0 < zero.sum() < 12
    assert np.abs(gradient[zero]).max() <= weight
    assert_allclose(gradient[~zero], (-weight * off * np.sign(matrix.value))[~zero], atol=1e-4)


def test_two_groups_share_parameters(cp):
    signal = toeplitz([1, 0.6, 0.3])
    groups = [draw(signal, 150, 1), draw(signal + 0.5 * np.eye(3), 50, 2)]
    shared, noise = cg.variable(cg.Toeplitz(), 3), cp.Variable()
    first, second = cg.embed(shared, groups[0]), cg.embed(shared.matrix + noise * np.eye(3), groups[1])
    total = 0.75 * first.objective + 0.25 * second.objective
    value = cp.Problem(cp.Minimize(total), first.constraints + second.constraints).solve("CLARABEL")

    def pooled(p):
        quiet, noisy = (np.cov(rows.T, bias=True) for rows in groups)
        signal = toeplitz(p[:3])
        return 0.75 * objective(signal, quiet) + 0.25 * objective(signal + p[3] * np.eye(3), noisy)

    direct = minimize(pooled, [1, 0.6, 0.3, 0.5], method="Nelder-Mead", tol=1e-9, options={"maxiter": 5000})
    assert value == pytest.approx(direct.fun, abs=1e-5)
    assert_allclose([*shared.parameters.value, noise.value], direct.x, atol=1e-4)


@pytest.mark.parametrize("updatable", [False, True])
def test_problem_stays_dpp_and_values_are_unchanged(cp, updatable):
    scale, floor = cp.Variable(value=7.0), cp.Parameter()
    term = cg.embed(scale * np.eye(4) + floor * np.eye(4), cov=S, updatable=updatable)
    assert (scale.value, floor.value) == (7, None)
    problem = cp.Problem(cp.Minimize(term.objective), term.constraints)
    assert problem.is_dpp()
    for floor.value in (0.0, 0.5):
        problem.solve("CLARABEL")
        assert scale.value + floor.value == pytest.approx(np.trace(S) / 4, abs=1e-4)


def test_sparse_fusion_expression(monkeypatch):
    fusion = pytest.importorskip("mosek.fusion")
    import mosek_stand_in

    mosek_stand_in.install(monkeypatch)
    with fusion.Model() as model:
        scale = model.variable()
        term = cg.embed(fusion.Expr.mul(scale, fusion.Matrix.eye(4)), cov=S)
        model.objective(fusion.ObjectiveSense.Minimize, term.objective)
        model.solve()
        assert scale.level()[0] == pytest.approx(np.trace(S) / 4, abs=1e-4)


def test_two_terms_fit_in_one_picos_problem():
    picos = pytest.importorskip("picos")
    matrix = picos.SymmetricVariable("C", 4)
    halves = [cg.embed(matrix, rows, assume_centered=True) for rows in np.split(ROWS, 2)]
    problem = picos.Problem(solver="cvxopt")
    problem.minimize = halves[0].objective + halves[1].objective
    problem.require(halves[0].constraints + halves[1].constraints)
    problem.solve()
    assert_allclose(matrix.np, ROWS.T @ ROWS / 100, atol=1e-4)


@pytest.mark.parametrize("is_complex", [False, True])
def test_update_solves_new_data_without_compiling_again(cp, is_complex):
    truth = COMPLEX if is_complex else REPORT_CORRELATION[:3, :3]
    variable, weight = cg.variable(cg.Toeplitz(), truth), cp.Parameter(nonneg=True, value=2.0)
    term = cg.embed(variable, draw(truth, 300), updatable=True)
    problem = cp.Problem(cp.Minimize(weight * term.objective), term.constraints)
    problem.solve("SCS", enforce_dpp=True)
    compiled, rows = problem._cache.param_prog, 1.5 * draw(truth, 300, seed=1)
    term.update(rows)
    assert "not solved" in repr(term)
    value, fit = problem.solve("SCS", eps=1e-7), cg.fit(rows, cg.Toeplitz())
    assert problem._cache.param_prog is compiled
    assert [value / 2, term.true_objective] == pytest.approx([fit.objective] * 2, abs=1e-4)
    assert_allclose([term.covariance, variable.matrix.value], [fit.covariance] * 2, atol=1e-3)
    with pytest.raises(cg.InputError, match="data of 3 variables"):
        term.update(cov=np.eye(2))
    with pytest.raises(cg.InputError, match="updatable=True"):
        cg.embed(variable, rows).update(rows)


def test_link_has_cubic_coefficient_count(cp):
    term = cg.embed(cp.Variable((40, 40), symmetric=True), np.random.default_rng(0).standard_normal((99, 40)))
    A = cp.Problem(cp.Minimize(term.objective), term.constraints).get_problem_data("SCS")[0]["A"]
    assert A.nnz < 1.1 * 40**3


@pytest.mark.filterwarnings("ignore:the model's unknowns must be about")
@pytest.mark.parametrize("unit", [1e-4, 1e-2, 30])
def test_scs_solves_l1_model_in_data_units(cp, unit):
    def estimate(unit):
        matrix = cp.Variable((4, 4), symmetric=True)
        term = cg.embed(matrix, unit * ROWS)
        penalty = 0.15 / unit**2 * cp.sum(cp.abs(cp.multiply(1 - np.eye(4), matrix)))
        cp.Problem(cp.Minimize(term.objective + penalty), term.constraints).solve("SCS", max_iters=2000)
        return matrix.value / unit**2

    assert_allclose(estimate(unit), estimate(1.0), atol=1e-3)
