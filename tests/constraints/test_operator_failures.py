"""What follows a run of the operator solver that does not converge."""

import numpy as np
import pytest

import conegauss as cg
from conegauss.constraints import specification

ROWS = np.random.default_rng(0).standard_normal((200, 30))


def test_dense_rows_take_over_up_to_their_limit(monkeypatch):
    def fit_large_variances():
        return cg.fit(ROWS, constraints=lambda C: [C[0, 0] >= 1e4, C[1, 1] >= 1e4])

    fit = fit_large_variances()
    precision = np.linalg.inv(fit.covariance)
    residual = precision - precision @ np.cov(ROWS.T, bias=True) @ precision - np.diag([*fit.duals, *[0] * 28])
    assert np.abs(residual).max() < 1e-7 and min(fit.duals) > 0
    assert fit.covariance.diagonal()[:2] == pytest.approx([1e4, 1e4])
    monkeypatch.setattr(specification, "MAX_FALLBACK_PARAMETERS", 464)
    with pytest.raises(cg.SolverError, match="did not converge"):
        fit_large_variances()


def test_constraints_with_only_a_zero_solution_are_named():
    with pytest.raises(cg.SolverError, match="towards a singular matrix") as caught:
        cg.fit(ROWS[:, :4], constraints=lambda C: [cg.condition_number(C) <= 2, C[0, 0] >= 3 * C[1, 1]], starts=1)
    assert len(caught.value.constraints) == 2


def test_iteration_limit_mentions_affine_penalty():
    t = cg.Scalar("t")
    with pytest.raises(cg.SolverError, match="bound the affine terms of penalty="):
        cg.fit(ROWS[:, :4], constraints=lambda C: [C[0, 0] <= t], penalty=lambda C: -1e-3 * t, max_iterations=20)
