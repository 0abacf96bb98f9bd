"""Any linear standard form reaches CVXPY whole, one LMI at a time or in batches."""

import pytest
from conegauss_backends import cvxpy as lowering
from numpy.testing import assert_allclose

from conegauss.conformance import build_planted_program


@pytest.mark.parametrize("min_batch_size", [1, 100])
def test_cvxpy_lowering_preserves_every_cone(cp, min_batch_size, monkeypatch):
    monkeypatch.setattr(lowering, "_MIN_BATCH_SIZE", min_batch_size)
    program, expected, _ = build_planted_program()
    x, objective, constraints = lowering.lower_form(program.standard_form())
    value = cp.Problem(cp.Minimize(objective), constraints).solve("CLARABEL", canon_backend="SCIPY")
    assert value == pytest.approx(program.value(expected), abs=1e-6)
    assert_allclose(x.value, expected, atol=1e-3)
