"""Problems with a known minimum, on which a proof whose assumptions are not checked gives a false claim."""

import numpy as np
import pytest

import conegauss as cg


@pytest.mark.parametrize("constant", [-100.0, 0.0, 100.0])
def test_penalty_constant_does_not_change_optimality(constant):
    def fit_penalized(weight, initial):
        return cg.fit(cov=np.eye(2), penalty=lambda C: weight * abs(C[0, 0] - 1e3) + constant, initial=initial)

    worse, best = fit_penalized(0.05, np.eye(2)), fit_penalized(0.05, 900 * np.eye(2))
    assert worse.objective + worse.penalty > best.objective + best.penalty + 40
    assert worse.optimality == "local"
    assert fit_penalized(1e-4, np.eye(2)).optimality == "global"


@pytest.mark.parametrize("largest", [1e13, 1e15])
@pytest.mark.parametrize("has_one_row", [False, True])
def test_lower_bound_holds_for_graded_component(largest, has_one_row):
    component, variances = np.array([largest, 1, 1, 1, 1, 1, 0, 0]), np.repeat([1e9, 1.0], [6, 2])
    shapes = 1 + np.logspace(-25, 16, 2000)[:, None] * component
    minimum = (np.log(shapes).sum(axis=1) + 8 * np.log((variances / shapes).mean(axis=1)) + 8).min()
    sample = {"data": np.sqrt(variances)[None], "assume_centered": True} if has_one_row else {"cov": np.diag(variances)}
    structure = cg.Linear([np.eye(8), np.diag(component)], nonnegative=True)
    fit = cg.fit(structure=structure, initial=1e9 * np.eye(8), prove=3000, **sample)
    assert fit.objective > minimum + 1
    assert fit.optimality == "local"
    assert getattr(fit, "lower_bound", -np.inf) <= minimum


def generate_data(dimension):
    rng = np.random.default_rng(1)
    return rng.standard_normal((200, dimension)) @ (np.eye(dimension) + 0.1 * rng.standard_normal((dimension,) * 2))


@pytest.mark.parametrize("tolerance", [1e-2, 1e-4, 1e-6])
@pytest.mark.parametrize("dimension", [4, 20])
def test_loose_tolerance_keeps_constraints_and_claims_valid(dimension, tolerance):
    data, cap = generate_data(dimension), 1.1 * np.eye(dimension)
    exact, loose = (
        cg.fit(data, constraints=lambda C: [C << cap, C[0, 1] >= 0.1], tolerance=value) for value in (1e-9, tolerance)
    )
    assert np.linalg.eigvalsh(loose.covariance - cap)[-1] < 1e-5
    assert loose.optimality == "local" or loose.objective < exact.objective + 1e-8


def test_early_stop_is_not_global():
    data = generate_data(8) * np.linspace(1, 1.1, 8)
    exact = cg.fit(data, cg.Diagonal(), constraints=lambda C: [C[0, 0] == 1])
    loose = cg.fit(
        data, cg.Diagonal(), constraints=lambda C: [C[0, 0] == 1], initial=1.005 * exact.covariance, tolerance=1e-2
    )
    assert exact.optimality == "global"
    assert loose.optimality == "local" or loose.objective < exact.objective + 1e-8
    assert loose.lower_bound <= exact.objective + 1e-12


def test_solve_does_not_prove_infeasible_point():
    cp = pytest.importorskip("cvxpy")
    C = cp.Variable((20, 20), symmetric=True)
    problem = cp.Problem(cp.Minimize(cg.likelihood_loss(C, generate_data(20))), [C << 1.2 * np.eye(20)])
    assert cg.solve(problem).optimality == "global"
    assert cg.solve(problem, tolerance=1e-2).optimality == "local"
    assert np.linalg.eigvalsh(C.value)[-1] > 1.2 + 1e-4


@pytest.mark.parametrize(("bound", "expected"), [(1.0, "global"), (1e12, "local")])
def test_solve_detects_active_bound_with_small_dual(bound, expected):
    # Under the large bound, each variance that takes it up alone is a minimum.
    cp = pytest.importorskip("cvxpy")
    variances = cp.Variable(3)
    loss = cg.likelihood_loss(cp.diag(variances), cov=np.diag([1, 3, 2]))
    assert cg.solve(cp.Problem(cp.Minimize(loss), [cp.sum(variances) >= bound])).optimality == expected
