"""The lifted programs against the scalar forms, on matrices that are not diagonal."""

from dataclasses import replace

import numpy as np
import pytest
from reference import draw, objective
from scipy import sparse

from conegauss.approximations import Rational, Segments, Whitening
from conegauss.errors import InputError
from conegauss.ir import Block, Cone, Status, solve
from conegauss.ir.triangles import svec

FORMS = [
    Rational(),
    Rational(tolerance=1e-2, lower=0.1),
    Segments(),
    Segments(delta=0.6, epsilon=0.2, mu=1),
    Segments("linear", epsilon=0.1),
    Segments("linear", epsilon=0.1, count=7),
    Segments("cubic"),
    Segments("cubic", epsilon=0.05, count=3),
    Segments("alternate"),
    Segments("alternate", delta=0.05, error="relative"),
]


def rotated(eigenvalues, seed=0):
    rotation = np.linalg.qr(np.random.default_rng(seed).standard_normal((len(eigenvalues),) * 2))[0]
    return (rotation * eigenvalues) @ rotation.T


def solve_at(lifted, X):
    packed = svec(X)
    fixed = Block("fixed", Cone.ZERO, sparse.eye_array(len(packed), lifted.size, format="csr"), -packed)
    return solve(replace(lifted, blocks=(*lifted.blocks, fixed)), "clarabel")


@pytest.mark.parametrize("form", FORMS, ids=repr)
@pytest.mark.parametrize("eigenvalues", [[0.25, 0.93, 1.7], [0.3, 1.0, 1.97, 6.0]])
def test_lifted_minimum_is_scalar_form_summed_over_eigenvalues(form, eigenvalues):
    solution = solve_at(form.lift(len(eigenvalues)), rotated(eigenvalues))
    assert solution.objective == pytest.approx(form(eigenvalues).sum(), abs=2e-6)


@pytest.mark.parametrize("form", [Segments(), Segments("cubic", epsilon=1e-3), Rational(lower=1e-3)], ids=repr)
def test_lifted_value_is_accurate_near_lower_end(form):
    eigenvalues = np.array([0.002, 0.0101, 0.5])
    solution = solve_at(form.lift(3), rotated(eigenvalues))
    assert solution.objective == pytest.approx(np.sum(np.log(eigenvalues) + 1 / eigenvalues), rel=1e-4)


@pytest.mark.parametrize("form", [Rational(lower=0.2), Segments("alternate", 0.01, 0.2), FORMS[3]], ids=repr)
def test_eigenvalue_below_domain_is_infeasible(form):
    assert solve_at(form.lift(3), rotated([0.19, 1, 1.5])).status is Status.INFEASIBLE


def test_majoriser_is_tangent_upper_bound():
    around = rotated([0.5, 3.0, 40.0])
    lifted = Rational().lift(3, around)
    assert solve_at(lifted, around).objective == pytest.approx(objective(around, np.eye(3)), abs=1e-5)
    for seed, eigenvalues in enumerate([[0.5, 3.0, 40.0], [0.3, 1.0, 1.5], [5.0, 9.0, 100.0]], start=1):
        X = rotated(eigenvalues, seed)
        assert solve_at(lifted, X).objective > objective(X, np.eye(3))


def test_point_of_wrong_shape_is_refused():
    with pytest.raises(InputError, match="3 x 3"):
        Rational().lift(3, np.eye(2))


def test_program_past_memory_limit_is_refused_before_it_is_built():
    with pytest.raises(InputError, match=r"GB.*default fit"):
        Segments("linear").lift(500)


@pytest.mark.parametrize("dtype", [float, complex])
def test_whitening_turns_objective_into_sum_over_eigenvalues(dtype):
    units = np.array([1e-6, 1.0, 1e6])
    samples = [draw(np.eye(3, dtype=dtype), 9, seed) * units for seed in (0, 1)]
    S, covariance = (rows.T @ rows.conj() / 9 for rows in samples)
    whitening = Whitening(S)
    X = whitening.whiten(covariance)
    values = np.linalg.eigvalsh(X)
    total = whitening.log_det + whitening.weight * np.sum(np.log(values) + 1 / values)
    assert total == pytest.approx(objective(covariance, S), rel=1e-9)
    np.testing.assert_allclose(whitening.whiten(S), np.eye(whitening.order), atol=1e-12)
