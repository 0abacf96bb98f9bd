"""`likelihood_loss` and `solve`: the exact likelihood in a CVXPY problem."""

import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import NAMES, REPORT_CORRELATION, draw, entry_error, load_case, objective
from scipy.linalg import toeplitz
from scipy.optimize import minimize

import conegauss as cg
from conegauss.embedding.exact import solving

cp = pytest.importorskip("cvxpy")

ROWS = draw(REPORT_CORRELATION[:4, :4], 30)
S, IDENTITY = np.cov(ROWS.T, bias=True), np.eye(4)
COMPLEX_ROWS = draw(toeplitz((0.6 * np.exp(1j)) ** np.arange(4)), 30)
INCOMPLETE_ROWS = np.where(np.random.default_rng(0).random(ROWS.shape) < 0.15, np.nan, ROWS)


def create_symmetric(order=4):
    return cp.Variable((order, order), symmetric=True)


def solve_minimum(expression, constraints=(), **options):
    return cg.solve(cp.Problem(cp.Minimize(expression), list(constraints)), **options)


def sum_off_diagonal(matrix):
    return cp.sum(cp.abs(cp.multiply(1 - np.eye(matrix.shape[0]), matrix)))


def compute_gradient(covariance, sample_covariance):
    precision = np.linalg.inv(covariance)
    return precision - precision @ sample_covariance @ precision


@pytest.fixture(params=["dense", "multipliers"])
def route(request, monkeypatch):
    """Forces a small problem onto each side of the size thresholds, with no fallback from one to the other."""
    if request.param == "multipliers":
        for name in ("MAX_DENSE_UNKNOWNS", "MAX_FALLBACK_COEFFICIENTS", "MIN_PRESOLVE_UNKNOWNS"):
            monkeypatch.setattr(solving, name, -1)
    else:
        monkeypatch.setattr(solving, "MAX_DENSE_CONES", np.inf)


@pytest.mark.parametrize("name", NAMES)
def test_real_case_matches_fit(name):
    case, arguments = load_case(name)
    frame = pd.DataFrame(arguments["cov"], index=case["labels"], columns=case["labels"])
    variable = cg.variable(arguments["structure"], frame)
    constraints = arguments.get("constraints", lambda _: [])(variable.matrix)
    result = solve_minimum(cg.likelihood_loss(variable, cov=frame, n=case["n"]), constraints)
    # This case has dozens of minima, so the fit starts from the one that was reached.
    fit = cg.fit(**arguments, initial=variable.matrix.value if name == "correlation_cars" else None)
    assert result.objective == pytest.approx(fit.objective, abs=1e-8)
    assert entry_error(variable.matrix.value, fit.covariance) < 1e-5
    assert result.optimality == "local" or result.objective < case["expected"]["objective"] + 1e-8
    proved = ("compound_symmetry_orthodont", "correlation_holzinger", "pattern_marks", "toeplitz_banded_nile")
    assert result.optimality == "global" or name not in proved


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("rows", [ROWS, COMPLEX_ROWS], ids=["real", "complex"])
@pytest.mark.parametrize("unit", [1e-6, 1e5])
def test_l1_solution_satisfies_subgradient_conditions_in_any_units(rows, unit):
    matrix, weight = cp.Variable((4, 4), **{"hermitian" if np.iscomplexobj(rows) else "symmetric": True}), 0.45
    result = solve_minimum(cg.likelihood_loss(matrix, unit * rows) + weight / unit**2 * sum_off_diagonal(matrix))
    estimate, sample_covariance = matrix.value / unit**2, np.cov(rows.T, bias=True)
    gradient, is_zero = compute_gradient(estimate, sample_covariance), np.abs(estimate) < 1e-7
    assert 0 < is_zero.sum() < 12
    assert np.abs(gradient[is_zero]).max() <= weight
    assert_allclose(gradient[~is_zero], -weight * (np.sign(estimate) - IDENTITY)[~is_zero], atol=1e-5)
    expected = objective(estimate, sample_covariance) + weight * np.abs(estimate * (1 - IDENTITY)).sum()
    assert result.objective == pytest.approx(expected + 8 * np.log(unit), abs=1e-7)


def test_large_l1_problem_satisfies_subgradient_conditions():
    rows, matrix = draw(toeplitz(0.6 ** np.arange(40)), 160), create_symmetric(40)
    result = solve_minimum(cg.likelihood_loss(matrix, rows) + 0.2 * cp.norm1(cp.upper_tri(matrix)))
    gradient, is_zero = compute_gradient(matrix.value, np.cov(rows.T, bias=True)), np.abs(matrix.value) < 1e-7
    assert result.backends == () and is_zero.mean() > 0.3
    assert np.abs(gradient[is_zero]).max() <= 0.1 + 1e-5
    assert_allclose(gradient[~is_zero], -0.1 * (np.sign(matrix.value) - np.eye(40))[~is_zero], atol=1e-5)


@pytest.mark.usefixtures("route")
def test_duals_balance_gradient_and_problem_is_updated():
    matrix = create_symmetric()
    constraints = [
        matrix >> 0.7 * IDENTITY,
        cp.diag(matrix) == 1.1,
        matrix[0, 1] >= 0.3,
        matrix[0, 3] == 2 * matrix[1, 2],
    ]
    problem = cp.Problem(cp.Maximize(-3 * cg.likelihood_loss(matrix, ROWS)), constraints)
    result = cg.solve(problem)
    floor, diagonal, bound, ratio = (constraint.dual_value for constraint in constraints)
    balance = 3 * compute_gradient(matrix.value, S) - floor + np.diag(diagonal)
    balance[0, 1], balance[0, 3], balance[1, 2] = balance[[0, 0, 1], [1, 3, 2]] + [-bound, ratio, -2 * ratio]
    assert_allclose(balance + balance.T, 0, atol=1e-5)
    assert bound > 0.1 and np.linalg.eigvalsh(floor)[-1] > 0.1
    assert problem.status == "optimal"
    assert result.objective == problem.value == pytest.approx(-3 * objective(matrix.value, S))


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    ("rows", "options"),
    [(ROWS[:3], {}), (INCOMPLETE_ROWS, {}), (INCOMPLETE_ROWS, {"reml": True}), (COMPLEX_ROWS[:3], {})],
    ids=["singular", "missing", "reml", "complex singular"],
)
def test_singular_and_incomplete_data_match_fit(rows, options):
    matrix = cp.Variable((4, 4), **{"hermitian" if np.iscomplexobj(rows) else "symmetric": True})
    constraints = [matrix >> 0.6 * IDENTITY, matrix[1:, 1:] == matrix[:-1, :-1]]
    result = solve_minimum(cg.likelihood_loss(matrix, rows, **options), constraints)
    fit = cg.fit(rows, cg.Toeplitz(), constraints=lambda C: [C >> 0.6 * IDENTITY], **options)
    assert result.objective == pytest.approx(fit.objective, abs=1e-6)


@pytest.mark.parametrize("rows", [ROWS, INCOMPLETE_ROWS], ids=["complete", "incomplete"])
def test_penalized_reml_matches_fit(rows):
    matrix = create_symmetric()
    loss = cg.likelihood_loss(matrix, rows, reml=True)
    result = solve_minimum(loss + 0.1 * sum_off_diagonal(matrix))
    fit = cg.fit(rows, reml=True, penalty=lambda C: 0.1 * abs((1 - IDENTITY) * C).sum())
    assert entry_error(matrix.value, fit.covariance) < 1e-6
    assert_allclose([loss.value, result.objective], [fit.objective, fit.objective + fit.penalty], atol=1e-6)


def test_weighted_terms_with_shared_parameters_match_direct_search():
    groups = [draw(toeplitz([1, 0.6, 0.3]) + noise * np.eye(3), n, n) for noise, n in [(0, 15), (2, 6)]]
    shared, noise = cg.variable(cg.Toeplitz(), 3), cp.Variable(nonneg=True)
    losses = [cg.likelihood_loss(shared, groups[0]), cg.likelihood_loss(shared.matrix + noise * np.eye(3), groups[1])]
    result = solve_minimum(np.array([15, 6]) @ cp.hstack(losses))

    def compute_total(p):
        parts = zip(groups, (0, p[3]), strict=True)
        return sum(len(X) * objective(toeplitz(p[:3]) + s * np.eye(3), np.cov(X.T, bias=True)) for X, s in parts)

    expected = minimize(compute_total, [1, 0.6, 0.3, 2], method="Nelder-Mead", tol=1e-9, options={"maxiter": 5000})
    assert result.objective == pytest.approx(expected.fun, abs=1e-7)
    assert_allclose([*shared.parameter_values, noise.value], expected.x, atol=1e-4)


NONLINEAR_BOUNDS = {
    "exponential": lambda C, v: cp.log_det(C) >= 4 * np.log(1.5 * v),
    "power": lambda C, v: cp.PowCone3D(C[0, 0], C[1, 1], 1.5 * v, 0.3),
    "geometric mean": lambda C, v: cp.geo_mean(cp.diag(C)) >= 1.5 * v,
    "Schur complement": lambda C, v: cp.tr_inv(C) <= 4 / (1.5 * v),
    "square": lambda C, v: cp.sum_squares(C - 2 * v * IDENTITY) <= v**2,
}


@pytest.mark.parametrize("name", NONLINEAR_BOUNDS)
@pytest.mark.parametrize("variance", [1e-8, 1, 1e8])
def test_each_cone_gives_closed_form_in_any_units(name, variance):
    """On multiples of I, each constraint says that the multiple is at least 1.5 times the variance."""
    scale = cp.Variable()
    bound = NONLINEAR_BOUNDS[name](scale * IDENTITY, variance)
    result = solve_minimum(cg.likelihood_loss(scale * IDENTITY, cov=variance * IDENTITY), [bound])
    assert scale.value == pytest.approx(1.5 * variance, rel=1e-6)
    assert result.objective == pytest.approx(4 * np.log(1.5 * variance) + 4 / 1.5, abs=1e-6)
    if name == "exponential":
        assert bound.dual_value == pytest.approx(1 - 1 / 1.5, abs=1e-5)


def test_violated_user_constraint_is_never_returned(monkeypatch):
    matrix = create_symmetric()
    problem = cp.Problem(cp.Minimize(cg.likelihood_loss(matrix, ROWS)), [cp.norm(matrix, "fro") <= 1])
    solve_lowered = solving._presolve_and_solve

    def solve_inaccurately(*arguments):
        point = solve_lowered(*arguments)
        return point._replace(x=1.01 * point.x)

    monkeypatch.setattr(solving, "_presolve_and_solve", solve_inaccurately)
    with pytest.raises(cg.SolverError, match="lost its accuracy"):
        cg.solve(problem)
    assert matrix.value is problem.status is None


@pytest.mark.parametrize("backend", ["clarabel", "scs", "picos"])
def test_named_backend_solves_steps_and_second_solve_agrees(backend):
    pytest.importorskip(backend)
    matrix, weight = create_symmetric(), cp.Parameter(nonneg=True, value=0.4)
    penalty = weight * cp.sum(cp.abs(cp.upper_tri(matrix)))
    problem = cp.Problem(cp.Minimize(cg.likelihood_loss(matrix, ROWS) + penalty), [matrix >> 0.6 * IDENTITY])
    expected, result = cg.solve(problem), cg.solve(problem, backend)
    assert result.backends == (backend,)
    assert result.objective == pytest.approx(expected.objective, abs=1e-7)
    with pytest.raises(cg.SolverError):
        cg.solve(problem, "clarabel", backend_options={"max_iter": 1})


def test_saddle_point_is_left_and_not_called_global():
    matrix, sample_covariance = create_symmetric(2), 0.2 * np.eye(2)
    result = solve_minimum(cg.likelihood_loss(matrix, cov=sample_covariance), [cp.diag(matrix) == 1])
    assert abs(matrix.value[0, 1]) == pytest.approx(0.6**0.5, abs=1e-7)
    assert result.optimality == "local"


def test_worse_local_minimum_of_penalised_problem_is_not_called_global():
    """log x + 1/x + max(0, 6 − 0.06 x) has a local minimum near 1, and a lower one at x = 100."""
    x = cp.Variable((1, 1))
    for penalty in (cp.pos(6 - 0.06 * x[0, 0]), -0.06 * cp.minimum(x[0, 0], 100)):
        result = solve_minimum(cg.likelihood_loss(x, cov=[[1.0]]) + penalty)
        assert x.value[0, 0] < 2 and result.optimality == "local"


def test_labelled_data_are_matched_to_variable():
    frame, variable = pd.DataFrame(INCOMPLETE_ROWS, columns=list("abcd")), cg.variable(cg.Toeplitz(), 4, labels="abcd")
    solve_minimum(cg.likelihood_loss(variable, frame[list("cadb")]))
    assert entry_error(variable.matrix.value, cg.fit(frame, cg.Toeplitz()).covariance) < 1e-6


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda loss, C: cp.Problem(cp.Maximize(loss)), "is maximised.*valid form is Minimize"),
        (lambda loss, C: cp.Problem(cp.Minimize(cp.trace(C) - loss)), "is maximised"),
        (lambda loss, C: cp.Problem(cp.Minimize(cp.square(loss))), "inside the function.*valid form"),
        (lambda loss, C: cp.Problem(cp.Minimize(cp.maximum(loss, 0))), "inside the function maximum"),
        (lambda loss, C: cp.Problem(cp.Minimize(loss * C[0, 0])), "DCP"),
        (lambda loss, C: cp.Problem(cp.Minimize(cp.trace(C)), [loss <= 9]), "inside the constraint"),
        (lambda loss, C: cp.Problem(cp.Minimize(loss), [cp.norm(C) >= 1]), "the constraint .* DCP"),
        (lambda loss, C: cp.Problem(cp.Minimize(loss), [C[0, 0] == cp.Variable(integer=True)]), "integer"),
        (lambda loss, C: cp.Problem(cp.Minimize(loss + cp.Parameter(name="p"))), "parameter p has no value"),
        (lambda loss, C: cp.Problem(cp.Minimize(cp.trace(C))), "no cg.likelihood_loss"),
        (lambda loss, C: loss, "takes a cvxpy.Problem"),
    ],
)
def test_invalid_problem_is_refused(build, cause):
    matrix = create_symmetric()
    with pytest.raises(cg.InputError, match=cause):
        cg.solve(build(cg.likelihood_loss(matrix, ROWS), matrix))


def test_invalid_loss_is_refused(monkeypatch):
    with pytest.raises(cg.InputError, match="not symmetric"):
        cg.likelihood_loss(cp.Variable((4, 4), bounds=[0, 1]), ROWS)
    with pytest.raises(cp.DCPError, match=r"conegauss\.solve"):
        cp.Problem(cp.Minimize(cg.likelihood_loss(create_symmetric(), ROWS))).solve()
    monkeypatch.setitem(sys.modules, "conegauss.embedding.exact.lowering", None)
    with pytest.raises(cg.InputError, match=r'pip install "\.\[cvxpy\]"'):
        cg.solve(None)


@pytest.mark.usefixtures("route")
def test_infeasible_constraints_are_named():
    matrix = create_symmetric()
    constraints = [matrix[0, 1] <= 500, matrix >> 100 * IDENTITY, cp.trace(matrix) <= 399]
    problem = cp.Problem(cp.Minimize(cg.likelihood_loss(matrix, ROWS)), constraints)
    with pytest.raises(cg.InfeasibleError) as caught:
        cg.solve(problem)
    assert len(caught.value.constraints) == 2 and "399" in caught.value.constraints[1]
    assert (problem.status, matrix.value) == ("infeasible", None)


@pytest.mark.usefixtures("route")
def test_unbounded_problems_raise():
    matrix = create_symmetric()
    with pytest.raises(cg.UnboundedError, match="singular"):
        solve_minimum(cg.likelihood_loss(matrix, ROWS[:3]) + 0.01 * sum_off_diagonal(matrix))
    with pytest.raises(cg.UnboundedError, match="keeps decreasing"):
        solve_minimum(cg.likelihood_loss(matrix, ROWS) - cp.trace(matrix))
