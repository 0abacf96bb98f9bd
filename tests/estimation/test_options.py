"""The optimiser's options through `fit`, and the optimiser on its own."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import CASES, NAMES, draw, entry_error, load_case
from scipy.optimize import rosen, rosen_der, rosen_hess

import conegauss as cg
from conegauss.optimize import (
    ConicSolver,
    FeasibleSet,
    NonlinearProgram,
    Objective,
    OptimizerOptions,
    Start,
    Termination,
    minimize,
)
from conegauss.optimize.feasible_set import make_bound_constraint

SETOSA = pd.read_csv(CASES / "correlation_setosa.csv")


class Rosenbrock(Objective):
    """Problem 1 fails in its derivatives. The metric is the Gauss–Newton matrix."""

    max_step_norm = 10.0

    def evaluate(self, points, problem_indices):
        return rosen(points.T), (points, np.array(problem_indices))

    def compute_gradients(self, state):
        if state[1].any():
            raise np.linalg.LinAlgError
        return np.array([rosen_der(point) for point in state[0]]), state

    def compute_hessians(self, state, metric_weights):
        metrics = [np.array([[2 + 800 * x**2, -400 * x], [-400 * x, 200]]) for x in state[0][:, 0]]
        return np.array(
            [w * m + (1 - w) * rosen_hess(x) for x, m, w in zip(state[0], metrics, metric_weights, strict=True)]
        )


def test_failing_member_does_not_stop_the_stack():
    point = np.array([-1.2, 1.0])
    starts = [Start(point, point, problem_index=index) for index in (0, 1, 0)]
    results = minimize(NonlinearProgram(Rosenbrock(), FeasibleSet()), starts, OptimizerOptions(), ConicSolver())
    assert [r.status for r in results] == [Termination.CONVERGED, Termination.SUBPROBLEM_FAILED, Termination.CONVERGED]
    assert_allclose([results[0].point, results[2].point], 1, atol=1e-9)


@pytest.mark.parametrize("backend", ["auto", "clarabel"])
def test_bound_and_its_dual(backend):
    bounds, point = make_bound_constraint(np.full(2, -np.inf), np.array([0.5, np.inf])), np.array([-1.2, 1.0])
    program = NonlinearProgram(Rosenbrock(), FeasibleSet(bounds))
    (result,) = minimize(program, [Start(point, point)], OptimizerOptions(), ConicSolver(backend))
    assert_allclose([*result.point, *result.duals[0]], [0.5, 0.25, 1], atol=1e-7)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("as_matrix", [False, True])
def test_warm_start_at_the_optimum_stays_there(name, as_matrix):
    arguments = load_case(name)[1]
    cold = cg.fit(**arguments)
    warm = cg.fit(**arguments, initial=cold.to_frame().iloc[::-1, ::-1] if as_matrix else cold)
    assert warm.certificate.starts == 1 and warm.certificate.iterations <= 3
    assert entry_error(warm.covariance, cold.covariance) < 1e-6


def test_warm_start_selects_its_own_minimum_unless_starts_asks_for_more():
    minima = cg.fit(SETOSA, cg.Correlation()).minima
    assert cg.fit(SETOSA, cg.Correlation(), initial=minima[3].covariance).objective == pytest.approx(
        minima[3].objective
    )
    assert cg.fit(SETOSA, cg.Correlation(), initial=minima[3].covariance, starts=60).objective == pytest.approx(
        minima[0].objective
    )


@pytest.mark.parametrize("dtype", [float, complex])
def test_warm_start_from_another_structure_or_an_infeasible_matrix(dtype):
    data = draw((np.eye(4) + 0.5).astype(dtype), 80)
    curve = cg.GeodesicFamily([np.eye(4), np.eye(4) + 1], scale=True)
    for arguments in (
        {"structure": cg.Toeplitz(), "constraints": lambda C: [C << 2.5 * np.eye(4)]},
        {"structure": curve},
    ):
        expected = cg.fit(data, **arguments)
        for initial in (cg.fit(data), expected, 9 * np.eye(4)):
            assert entry_error(cg.fit(data, **arguments, initial=initial).covariance, expected.covariance) < 1e-6


def test_tolerance_trades_iterations_for_accuracy():
    arguments = {**load_case("toeplitz_sunspots")[1], "starts": 1}
    tight, loose = cg.fit(**arguments), cg.fit(**arguments, tolerance=1e-2)
    assert loose.certificate.iterations < tight.certificate.iterations
    assert entry_error(loose.covariance, tight.covariance) < 1e-2


def test_iteration_limit_raises():
    arguments = {**load_case("toeplitz_sunspots")[1], "starts": 1}
    iterations = cg.fit(**arguments).certificate.iterations
    assert cg.fit(**arguments, max_iterations=iterations).certificate.iterations == iterations
    with pytest.raises(cg.SolverError, match=f"in {iterations - 1} iterations") as caught:
        cg.fit(**arguments, max_iterations=iterations - 1)
    assert (caught.value.status, caught.value.arguments) == ("iteration limit", ("max_iterations",))


def test_verbose_prints_each_iteration(capsys):
    fit = cg.fit(SETOSA, cg.Toeplitz(), starts=1)
    assert capsys.readouterr().out == ""
    cg.fit(SETOSA, cg.Toeplitz(), starts=1, verbose=True)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == fit.certificate.iterations + 2 and lines[-1].startswith("converged")


def test_fallbacks_are_counted():
    assert cg.fit(cov=0.25 * np.eye(2), structure=cg.Correlation()).certificate.fallbacks["saddle escape"] >= 1
    assert cg.fit(cov=np.eye(2), structure=cg.Toeplitz()).certificate.fallbacks == {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tolerance": 0}, "tolerance must"),
        ({"tolerance": "fine"}, "tolerance must"),
        ({"max_iterations": 0}, "max_iterations must"),
        ({"initial": np.eye(3)}, "3 variables"),
        ({"initial": cg.fit(cov=np.eye(3))}, "3 variables"),
        ({"initial": np.ones((4, 4))}, "positive definite"),
        ({"initial": np.eye(4), "approximation": cg.Rational()}, "backend_options="),
    ],
)
def test_invalid_options_are_named(options, cause):
    with pytest.raises(cg.InputError, match=cause):
        cg.fit(SETOSA, cg.Toeplitz(), **options)
