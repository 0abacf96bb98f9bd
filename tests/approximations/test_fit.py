"""`fit` with an approximation, from the data to the estimate."""

import numpy as np
import pytest
from reference import REPORT_CORRELATION, draw, entry_error, load_case, objective
from scipy import linalg, optimize

import conegauss as cg
from conegauss.ir import solve

BACKENDS = ["clarabel", "scs"]
FORMS = [
    cg.Rational(),
    *(
        cg.Segments(kind, epsilon=0.1 if kind == "linear" else 1e-5, error=error)
        for kind in ("linear", "cubic", "alternate", "hybrid")
        for error in ("absolute", "relative")
    ),
]
EXAMPLE = {"data": draw(REPORT_CORRELATION, 5000), "structure": cg.Correlation(), "assume_centered": True}
# The one matrix that these allow has the smallest eigenvalue 0.0067.
NEARLY_SINGULAR = {
    "cov": np.eye(3),
    "structure": cg.Correlation(),
    "constraints": lambda C: [C[0, 1] == 0.5, C[0, 2] == 0.5, C[1, 2] == -0.49],
}
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_form = pytest.mark.parametrize("form", FORMS, ids=repr)
both_forms = pytest.mark.parametrize("form", [cg.Rational(), cg.Segments()], ids=["rational", "segments"])


@pytest.fixture(scope="module")
def exact_example():
    """By a root finder on the score equations, which shares nothing with the library."""
    S, upper = EXAMPLE["data"].T @ EXAMPLE["data"] / 5000, np.triu_indices(6, 1)

    def matrix(theta):
        half = np.eye(6) / 2
        half[upper] = theta
        return half + half.T

    def score(theta):
        K = np.linalg.inv(matrix(theta))
        return (K - K @ S @ K)[upper]

    covariance = matrix(optimize.root(score, S[upper], tol=1e-12).x)
    return covariance, objective(covariance, S)


@every_backend
@every_form
def test_identity_gives_identity(form, backend):
    fit = cg.fit(cov=np.eye(6), approximation=form, backend=backend)
    np.testing.assert_allclose(fit.covariance, np.eye(6), atol=1e-4)


@every_backend
@every_form
def test_correlation_example_of_report(form, backend, exact_example):
    covariance, least = exact_example
    fit = cg.fit(**EXAMPLE, approximation=form, backend=backend)
    assert fit.optimality == "approximate"
    assert fit.certificate.within_range
    assert fit.certificate.backends == (backend,)
    assert (fit.covariance == fit.covariance.T).all()
    assert (fit.covariance.diagonal() == 1).all()
    assert -1e-12 <= fit.objective - least <= 2 * 6 * form.error_bound
    if form == cg.Rational():
        assert entry_error(fit.covariance, covariance) < 1e-5


@every_backend
def test_fixed_entry(backend):
    fit = cg.fit(
        cov=[[1, 0.3, 0.5], [0.3, 1, 0.4], [0.5, 0.4, 1]],
        structure=cg.Correlation(),
        constraints=lambda C: [C[0, 1] == 0.8],
        approximation=cg.Rational(),
        backend=backend,
    )
    np.testing.assert_allclose(fit.parameters, [0.8, 0.582286, 0.554272], atol=2e-5)


@every_backend
def test_duals_of_lmis_are_gradient(backend):
    S = np.array([[2, 1.5], [1.5, 2]])
    fit = cg.fit(
        cov=S,
        constraints=lambda C: [C >> 0.9 * np.eye(2), C << 3 * np.eye(2)],
        approximation=cg.Rational(),
        backend=backend,
    )
    # Along (1, −1) the variance 0.5 is raised to 0.9, and along (1, 1) 3.5 is cut to 3.
    apart, together = np.array([[1, -1], [-1, 1]]) / 2, np.ones((2, 2)) / 2
    expected = 0.9 * apart + 3 * together
    np.testing.assert_allclose(fit.covariance, expected, atol=1e-6)
    np.testing.assert_allclose(fit.duals[0], (1 / 0.9 - 0.5 / 0.81) * apart, atol=1e-4)
    np.testing.assert_allclose(fit.duals[1], (3.5 / 9 - 1 / 3) * together, atol=1e-4)


@every_backend
def test_every_kind_of_constraint_agrees_with_exact_fit_in_any_units(backend):
    units = np.array([1e-3, 1, 1, 1e3])
    S = np.cov(draw(REPORT_CORRELATION[:4, :4], 200).T) * np.outer(units, units)

    def constraints(C):
        return [
            C[0, 1] == 2e-4,
            C[2, 3] >= 100,
            C[3, 3] <= 1e7,
            cg.norm(C[1:3, 1:3]) <= 1.2,
            C << 1.9 * S,
        ]

    exact = cg.fit(cov=S, constraints=constraints)
    fit = cg.fit(cov=S, constraints=constraints, approximation=cg.Rational(), backend=backend)
    assert entry_error(fit.covariance, exact.covariance) < 1e-4
    for place in (0, 1, 3):
        assert fit.duals[place] == pytest.approx(exact.duals[place], rel=1e-3)
    assert abs(fit.duals[2]) < 1e-12
    assert fit.certificate.stationarity < 1e-3


@both_forms
def test_repeated_equalities_do_not_break_solver(form):
    data = draw(linalg.toeplitz(0.6 ** np.arange(10)), 200)
    structure = cg.Toeplitz() & cg.Correlation()
    fit = cg.fit(data, structure, assume_centered=True, approximation=form, backend="clarabel")
    np.testing.assert_allclose(fit.covariance.diagonal(), 1, atol=1e-6)
    assert fit.objective == pytest.approx(cg.fit(data, structure, assume_centered=True).objective, abs=0.01)


@every_backend
def test_parameter_on_its_bound(backend):
    tree = {"cov": [[1, 1.1], [1.1, 4]], "labels": ["a", "b"], "structure": cg.Tree("(a,b);")}
    fit = cg.fit(**tree, approximation=cg.Rational(), backend=backend)
    np.testing.assert_allclose(fit.parameters, [1, 0, 2.8], atol=1e-4)
    assert fit.parameters.min() >= 0


def test_dependent_components():
    basis = [np.eye(3), np.ones((3, 3)), np.eye(3) + 1]
    fit = cg.fit(cov=basis[2], structure=cg.Linear(basis), approximation=cg.Rational())
    np.testing.assert_allclose(fit.covariance, basis[2], atol=1e-5)


@both_forms
def test_ill_conditioned_sample(form):
    S = np.array([[1, 0.999e6], [0.999e6, 1e12]])
    np.testing.assert_allclose(cg.fit(cov=S, approximation=form).covariance, S, rtol=1e-5)


@every_backend
@both_forms
def test_complex_data(form, backend):
    S = np.array([[2, 1j], [-1j, 2]])
    fit = cg.fit(cov=S, approximation=form, backend=backend)
    np.testing.assert_allclose(fit.covariance, S, atol=1e-5)
    assert fit.objective == pytest.approx(np.log(3) + 2)

    rows = [[1, 1j], [-1, -1j], [1, 0], [-1, 0]]
    fit = cg.fit(rows, cg.Toeplitz(), assume_centered=True, approximation=form, backend=backend)
    expected = [[0.75, -0.5j], [0.5j, 0.75]]
    np.testing.assert_allclose(fit.covariance, expected, atol=1e-4 if form == cg.Rational() else 0.03)


def test_complex_constraints_and_duals_agree_with_exact_fit():
    data = draw(linalg.toeplitz([2, 0.6 + 0.5j, 0.2j]), 100)
    problem = {"structure": cg.Toeplitz(), "constraints": lambda C: [C[0, 2] == 0.1j, C >> 1.2 * np.eye(3)]}
    exact, fit = cg.fit(data, **problem), cg.fit(data, **problem, approximation=cg.Rational())
    np.testing.assert_allclose(fit.covariance, exact.covariance, atol=1e-4)
    for dual, expected in zip(fit.duals, exact.duals, strict=True):
        assert np.abs(expected).max() > 0.01
        np.testing.assert_allclose(dual, expected, atol=1e-4)


@every_backend
@both_forms
def test_affine_continuation_above_two_is_minimised_and_reported(form, backend):
    variances = np.array([0.2, 1.0, 1.5])
    identity = cg.Linear([np.eye(3)])
    fit = cg.fit(cov=np.diag(variances), structure=identity, approximation=form, backend=backend)
    best = optimize.minimize_scalar(lambda t: form(t / variances).sum(), bounds=(0.1, 3), tol=None)
    assert form(fit.parameters[0] / variances).sum() <= best.fun + 1e-5
    assert not fit.certificate.within_range
    assert "past 2 S" in fit.certificate.reason


def test_restricted_problem_of_report():
    S = np.diag([0.2, 1.0, 1.5])
    fit = cg.fit(
        cov=S,
        structure=cg.Linear([np.eye(3)]),
        constraints=lambda C: [C << 2 * S],
        approximation=cg.Rational(),
    )
    assert fit.parameters[0] == pytest.approx(0.4, abs=1e-6)
    assert fit.certificate.within_range


def test_real_case_within_range():
    _, arguments = load_case("correlation_holzinger")
    fit = cg.fit(**arguments, approximation=cg.Rational())
    assert entry_error(fit.covariance, cg.fit(**arguments).covariance) < 1e-4


@both_forms
def test_lower_end_adapts_to_upper_bound_constraint(form):
    fit = cg.fit(**NEARLY_SINGULAR, approximation=form)
    np.testing.assert_allclose(fit.parameters, [0.5, 0.5, -0.49], atol=1e-6)
    assert fit.certificate.within_range


def test_variances_far_from_fixed_ones_keep_estimate_and_its_duals():
    problem = {
        "cov": 1e3 * REPORT_CORRELATION[:3, :3],
        "structure": cg.Correlation(),
        "constraints": lambda C: [C[0, 1] >= 0.3],
    }
    exact, fit = cg.fit(**problem), cg.fit(**problem, approximation=cg.Rational())
    assert entry_error(fit.covariance, exact.covariance) < 1e-4
    assert fit.duals[0] == pytest.approx(exact.duals[0], rel=1e-3)


@both_forms
def test_lower_end_is_lowered_when_it_binds(form):
    # The variance could rise to clear the first guess, but the likelihood keeps it down.
    S = np.diag([1.0, 1.0, 400.0])
    fit = cg.fit(cov=S, structure=cg.Linear([np.eye(3)]), approximation=form)
    wide = form.resolve_lower(1e-3)
    best = optimize.minimize_scalar(lambda t: wide(t / S.diagonal()).sum(), bounds=(1, 100))
    assert best.x / 400 < 0.08
    assert wide(fit.parameters[0] / S.diagonal()).sum() <= best.fun + 1e-3


@pytest.mark.parametrize(
    ("form", "cause"),
    [(cg.Rational(lower=0.1), r"Rational\(lower=0.1\)"), (cg.Segments(epsilon=0.1), r"epsilon=0.1")],
)
def test_chosen_lower_end_is_named_as_cause(form, cause):
    with pytest.raises(cg.InfeasibleError, match=cause):
        cg.fit(**NEARLY_SINGULAR, approximation=form)


def test_chosen_lower_end_that_binds_is_reported():
    fit = cg.fit(cov=np.diag([1.0, 2.0]), structure=cg.Linear([np.eye(2)]), approximation=cg.Rational(lower=0.9))
    assert fit.parameters[0] == pytest.approx(1.8, abs=1e-6)
    assert not fit.certificate.within_range
    assert "Rational(lower=0.9) holds the estimate back" in fit.certificate.reason


@every_backend
@both_forms
def test_infeasible_constraints_are_named(form, backend):
    with pytest.raises(cg.InfeasibleError, match=r"C\[1, 2\] == -0.9"):
        cg.fit(
            cov=np.eye(3),
            structure=cg.Correlation(),
            constraints=lambda C: [C[0, 1] == 0.9, C[0, 2] == 0.9, C[1, 2] == -0.9],
            approximation=form,
            backend=backend,
        )


@pytest.mark.parametrize(
    ("backend", "option", "status"),
    [("clarabel", "max_iter", "MaxIterations"), ("scs", "max_iters", "reached max_iters")],
)
def test_iteration_limit_keeps_status_of_solver(backend, option, status):
    with pytest.raises(cg.SolverError, match=status) as caught:
        cg.fit(**EXAMPLE, approximation=cg.Rational(), backend=backend, backend_options={option: 1})
    assert status in caught.value.status


@both_forms
@pytest.mark.parametrize(
    "data", [[[1, 2, 0], [0, 1, 3]], [[1, 2], [2, 1], [3, np.nan], [0, 4]]], ids=["singular", "gaps"]
)
def test_singular_or_incomplete_data_error_names_default_fit(form, data):
    with pytest.raises(cg.InputError, match="default fit"):
        cg.fit(data, cg.Toeplitz(), assume_centered=True, approximation=form)


@pytest.mark.parametrize(
    ("d", "form"), [(6, cg.Segments("linear", delta=1e-8)), (1500, cg.Rational()), (1500, cg.Segments())]
)
def test_huge_program_is_refused(d, form):
    with pytest.raises(cg.InputError, match=r"Rational\(\)|default fit"):
        cg.fit(cov=np.eye(d), structure=cg.Toeplitz(), approximation=form)


@every_backend
@pytest.mark.parametrize("seed", range(6))
def test_hybrid_segments_solve_small_samples(seed, backend):
    d, structure = 2 + seed, [cg.Correlation(), cg.Toeplitz(), cg.CompoundSymmetry()][seed % 3]
    data = draw(linalg.toeplitz(0.8 ** np.arange(d)), 4 * d, seed)
    fit = cg.fit(data, structure, approximation=cg.Segments(), backend=backend)
    smooth = cg.fit(data, structure, approximation=cg.Rational())
    S = np.cov(data.T, bias=True)
    values = [cg.Rational()(linalg.eigvalsh(each.covariance, S)).sum() for each in (fit, smooth)]
    assert -1e-5 <= values[0] - values[1] <= 2 * d * 5e-4


def test_misspecified_low_dimensional_model_takes_one_solve(monkeypatch):
    """Over the multiples t·I, only the eigenvalue t/1e5 stays under 2, so the cost is f(t/1e5) + t/2."""
    programs = []

    def counted(program, *arguments, **options):
        programs.append(program)
        return solve(program, *arguments, **options)

    monkeypatch.setattr("conegauss.approximations.compiler.solve", counted)
    model = {"cov": np.diag([1, 1, 1e5]), "structure": cg.Linear([np.eye(3)])}
    fit = cg.fit(**model, approximation=cg.Rational(), backend="clarabel")
    assert len(programs) == 1
    assert fit.covariance[0, 0] == pytest.approx(np.sqrt(1 + 2e5) - 1, rel=1e-3)
