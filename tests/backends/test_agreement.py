"""Every backend gives the same fit. The answers are closed forms or come from routes that use no solver."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import objective
from scipy.optimize import minimize_scalar

import conegauss as cg
from conegauss.ir import Status, solve

EYE = np.eye(2)
S = np.array([[1.3, 0.3, 0.5], [0.3, 0.8, 0.4], [0.5, 0.4, 1.1]])
COMPLEX = np.array([[2, 1j, 0.3], [-1j, 2, 0.5 + 0.5j], [0.3, 0.5 - 0.5j, 3]])
APPROXIMATIONS = {
    "linear": cg.Segments("linear", delta=1e-2, epsilon=0.3),
    "cubic": cg.Segments("cubic", epsilon=0.1),
    "alternate": cg.Segments("alternate", delta=1e-2, epsilon=0.1),
    "hybrid": cg.Segments(delta=1e-2, epsilon=0.1, mu=0.5),
    "relative": cg.Segments(delta=1e-2, epsilon=1e-2, mu=0.5, error="relative"),
    "rational": cg.Rational(),
}


@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_each_approximation_has_one_optimal_value(backend, name):
    """Over the multiples of one matrix, the value is that of a search in one variable."""
    program = cg.compile(cov=S, structure=cg.Linear([np.eye(3) + 0.3]), approximation=APPROXIMATIONS[name])
    whitened = np.linalg.eigvals(np.linalg.solve(S, np.eye(3) + 0.3)).real
    search = minimize_scalar(
        lambda scale: program.approximation(scale * whitened).sum(), bounds=(0.5, 2), options={"xatol": 1e-9}
    )
    solution = solve(program, backend.name, backend.options)
    assert solution.status is Status.OPTIMAL
    assert solution.objective == pytest.approx(np.linalg.slogdet(S)[1] + search.fun, abs=5e-6)


def thin(C):
    return [C[0, 1] == 0.5, C[0, 2] == 0.5, C[1, 2] == -0.49]


# The arguments of the fit, and the maximum-likelihood estimate.
KNOWN = {
    "loewner": (
        {"cov": [[2, 1.5], [1.5, 2]], "constraints": lambda C: [C >> EYE, C << 3 * EYE]},
        [[2, 1], [1, 2]],
    ),
    "fixed entry": (
        {
            "cov": [[1, 0.3, 0.5], [0.3, 1, 0.4], [0.5, 0.4, 1]],
            "structure": cg.Correlation(),
            "constraints": lambda C: [C[0, 1] == 0.8],
        },
        [[1, 0.8, 0.582286], [0.8, 1, 0.554272], [0.582286, 0.554272, 1]],
    ),
    # On the eigenvectors (1, ±1), L is f(a + 2) + f(a − 2), which is least at the root of a³ − a² − 4a − 4.
    "no feasible diagonal": (
        {"cov": EYE, "constraints": lambda C: [C[0, 1] == 2]},
        [[2.875130, 2], [2, 2.875130]],
    ),
    "unit diagonal": (
        {"cov": [[2, 1], [1, 2]], "structure": cg.Correlation()},
        [[1, 0.361103], [0.361103, 1]],
    ),
    "two minima": (
        {
            "cov": [[0.25, 0.05], [0.05, 0.25]],
            "structure": cg.CompoundSymmetry(),
            "constraints": lambda C: [C[0, 0] == 1],
        },
        [[1, 0.776667], [0.776667, 1]],
    ),
    "nearly singular": (
        {"cov": np.eye(3), "structure": cg.Correlation(), "constraints": thin},
        [[1, 0.5, 0.5], [0.5, 1, -0.49], [0.5, -0.49, 1]],
    ),
    "nonnegative": (
        {
            "cov": 1.4 * np.eye(3) - 0.4,
            "structure": cg.Linear([np.eye(3), np.ones((3, 3))], nonnegative=True),
        },
        np.eye(3),
    ),
    "tree": ({"cov": [[1, 1.5], [1.5, 4]], "labels": "ab", "structure": cg.Tree("(a,b);")}, [[1, 1], [1, 3]]),
    # A bound by multiples of I clips the eigenvalues 1 and 3.
    "complex": (
        {"cov": [[2, 1j], [-1j, 2]], "constraints": lambda C: [C >> 1.5 * EYE, C << 2.5 * EYE]},
        [[2, 0.5j], [-0.5j, 2]],
    ),
}


@cache
def by_default(name, approximation):
    return cg.fit(**KNOWN[name][0], approximation=approximation)


def assert_same_duals(fit, expected):
    for dual, other in zip(fit.duals, expected.duals, strict=True):
        assert_allclose(dual, other, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", KNOWN)
def test_exact_fit_finds_known_answer(backend, name):
    arguments, expected = KNOWN[name]
    fit = cg.fit(**arguments, backend=backend.name, backend_options=backend.options, starts=2)
    assert_allclose(fit.covariance, expected, atol=1e-6)
    assert_same_duals(fit, by_default(name, None))


@pytest.mark.parametrize("name", KNOWN)
def test_rational_fit_agrees_across_backends(backend, name):
    arguments, expected = KNOWN[name]
    fit = cg.fit(**arguments, approximation=cg.Rational(), backend=backend.name, backend_options=backend.options)
    default_fit = by_default(name, cg.Rational())
    assert_allclose(fit.covariance, default_fit.covariance, atol=1e-5)
    assert_same_duals(fit, default_fit)
    if np.linalg.eigvals(np.linalg.solve(arguments["cov"], expected)).real.max() <= 2:
        assert_allclose(fit.covariance, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["loewner", "complex"])
def test_lmi_duals_are_psd_complementary_and_balance_gradient(backend, name):
    arguments, expected = KNOWN[name]
    below, above = cg.fit(**arguments, backend=backend.name, backend_options=backend.options, starts=1).duals
    precision, (least, greatest) = np.linalg.inv(expected), np.linalg.eigvalsh(expected)
    assert_allclose(below - above, precision - precision @ arguments["cov"] @ precision, atol=1e-6)
    for dual, slack in [(below, expected - least * EYE), (above, greatest * EYE - expected)]:
        assert_allclose(dual, dual.conj().T, atol=1e-12)
        assert np.linalg.eigvalsh(dual)[0] > -1e-8
        assert_allclose(dual @ slack, 0, atol=1e-6)


def test_hermitian_toeplitz_program_stands_for_complex_likelihood(backend):
    exact = cg.fit(cov=COMPLEX, structure=cg.Toeplitz()).covariance
    program = cg.compile(cov=COMPLEX, structure=cg.Toeplitz(), approximation=cg.Rational(lower=0.4))
    solution = solve(program, backend.name, backend.options)
    assert solution.objective == pytest.approx(objective(exact, COMPLEX), abs=1e-5)
    assert_allclose(program.covariance(solution.x), exact, atol=1e-4)


def test_iteration_limit_is_error_that_keeps_solvers_status(backend):
    options = backend.options | backend.stop
    with pytest.raises(cg.SolverError) as caught:
        cg.fit(
            cov=S,
            structure=cg.Toeplitz(),
            approximation=cg.Rational(),
            backend=backend.name,
            backend_options=options,
        )
    assert caught.value.status
    assert caught.value.status in str(caught.value)
