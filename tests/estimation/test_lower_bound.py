"""The lower bound at minima that are known not to be the best, and against the envelope computed separately."""

import numpy as np
import pytest
from reference import SEVERAL_MINIMA, load_case
from scipy import linalg, optimize

import conegauss as cg

STURMFELS = np.array([[4 / 5, -9 / 5, -1 / 25], [-9 / 5, 79 / 16, 25 / 24], [-1 / 25, 25 / 24, 17 / 16]])
PROBLEMS = {
    "toeplitz": {"cov": STURMFELS, "structure": cg.Toeplitz()},
    "correlation": {"cov": np.array([[0.25, 0.05], [0.05, 0.25]]), "structure": cg.Correlation()},
    "bounded": {
        "cov": np.array([[0.25, 0.05], [0.05, 0.25]]),
        "structure": cg.Correlation(),
        "constraints": lambda C: [C[0, 1] <= 0.7],
    },
    **{name: load_case(name)[1] for name in SEVERAL_MINIMA},
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_bound_at_a_worse_minimum_lies_between_the_saturated_bound_and_the_optimum(name):
    best, *others = cg.fit(**PROBLEMS[name], starts=40).minima
    S = PROBLEMS[name]["cov"]
    for minimum in (others[0], others[-1]):
        fit = cg.fit(**PROBLEMS[name], initial=minimum.covariance)
        assert fit.objective > best.objective + 1e-3 and fit.optimality == "local"
        assert np.linalg.slogdet(S)[1] + len(S) + 1e-3 < fit.lower_bound <= best.objective


def test_bound_is_at_least_the_minimum_of_the_envelope():
    fit = cg.fit(**PROBLEMS["toeplitz"], initial=cg.fit(**PROBLEMS["toeplitz"], starts=40).minima[1].covariance)
    log_det = np.linalg.slogdet(STURMFELS)[1]

    def f(x):
        return np.log(x) + 1 / x

    upper = optimize.brentq(lambda u: f(u) - 1 - (fit.objective - log_det - 3), 1, 1e6)
    tau = optimize.brentq(lambda t: f(t) + (t - 1) / t**2 * (upper - t) - f(upper), 1, 2)

    def evaluate_envelope(row):
        x = linalg.eigvalsh(linalg.toeplitz(row), STURMFELS)
        return np.inf if x[0] <= 0 else np.sum(f(np.minimum(x, tau)) + (tau - 1) / tau**2 * np.maximum(x - tau, 0))

    expected = optimize.minimize(evaluate_envelope, [3, 0, 0], method="Nelder-Mead", tol=1e-10).fun + log_det
    assert expected - 1e-6 <= fit.lower_bound < 5.3466015490
