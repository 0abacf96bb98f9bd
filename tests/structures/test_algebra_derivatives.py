"""The derivatives of every composed or nonlinear model, against finite differences and the explicit basis."""

from math import inf

import numpy as np
import pytest

import conegauss as cg
from conegauss.data.sample import read_sample
from conegauss.structures import DataLayout
from conegauss.structures.algebra import jacobians
from conegauss.structures.algebra.restriction import bind_term
from conegauss.structures.algebra.starts import generate_starts, get_scale_exponents
from conegauss.utils.arrays import draw_standard_normal, symmetrize
from conegauss.utils.labels import get_default_labels

D = 6
SITES = np.random.default_rng(0).random((D, 2))
TIMES = np.random.default_rng(1).random((4, D, 1))[[0, 1, 0, 2, 3]]
BLOCKS = np.kron(np.eye(3), np.ones((2, 1)))


def compute_power_kernel(theta):
    return theta[0] * np.exp(-(abs(np.subtract.outer(range(D), range(D))) ** theta[1]))


STRUCTURES = [
    cg.Identity(),
    cg.Diagonal(),
    cg.CompoundSymmetry() + cg.Diagonal(),
    cg.Correlation() + cg.Identity(),
    cg.Autoregressive(),
    cg.Autoregressive(3),
    cg.Autoregressive(5),
    cg.Autoregressive() & cg.Correlation(),
    cg.Antedependence(),
    *(cg.Matern(SITES, nu) for nu in (0.3, 0.5, 1.0, 1.5, 2.5, 4.0, inf)),
    cg.Matern(TIMES) + cg.Diagonal(),
    cg.Matern(TIMES) + cg.Matern(TIMES[::-1], 1.5) + cg.Identity(),
    cg.Heterogeneous(cg.Toeplitz()),
    cg.Heterogeneous(cg.Identity()),
    cg.Heterogeneous(cg.Unstructured()),
    cg.Heterogeneous(cg.Tree("((0,1),((2,3),4),5);")),
    cg.Heterogeneous(cg.Antedependence()),
    cg.Heterogeneous(cg.Matern(TIMES) + cg.Identity()),
    cg.Heterogeneous(cg.Toeplitz() & cg.Pattern(abs(np.subtract.outer(range(D), range(D))) != 2)),
    cg.Factor(2),
    cg.Factor(3, BLOCKS),
    cg.Factor(2, np.column_stack([np.ones(D), np.arange(D) < 3])),
    cg.Factor(1) + cg.Autoregressive(),
    cg.Kronecker(cg.Unstructured(), cg.Unstructured(), (2, 3)),
    cg.Kronecker(cg.Factor(1), cg.Autoregressive(), (3, 2)),
    cg.Kronecker(cg.Diagonal(), cg.Factor(1), (2, 3)),
    cg.Kronecker(cg.Correlation(), cg.Heterogeneous(cg.Autoregressive()), (2, 3)),
    cg.Kronecker(cg.Identity(), cg.Toeplitz(), (2, 3)),
    cg.Kronecker(cg.Unstructured(), cg.Identity(), (2, 3)) + cg.Identity(),
    cg.Parametric(compute_power_kernel, [1, 1], [(0, None), (0.1, 2)]) + cg.Identity(),
]


def draw_hermitian(rng, shape, is_complex):
    return symmetrize(draw_standard_normal(rng, shape, is_complex))


@pytest.fixture(params=[0, 10**9], ids=["structured", "dense"])
def dense_limit(request, monkeypatch):
    monkeypatch.setattr(jacobians, "MAX_DENSE_ENTRIES", request.param)


def bind_at_start(structure, is_complex, rng):
    rows = draw_standard_normal(rng, (len(TIMES), D), is_complex)
    model = bind_term(structure, DataLayout(get_default_labels(D), is_complex, read_sample(rows).observations))
    noise = draw_standard_normal(rng, (D, 3 * D), is_complex)
    starts = generate_starts(model, noise @ noise.conj().T / (3 * D), 3, rng)
    return model, starts.mean(axis=0) + 1e-3  # off the lower bounds, where a central difference is defined


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_derivatives_match_finite_differences(structure, is_complex, dense_limit):
    rng = np.random.default_rng(2)
    model, theta = bind_at_start(structure, is_complex, rng)
    steps, weights = 1e-6 * np.eye(len(theta)), draw_hermitian(rng, model.matrix_shape, is_complex)
    jacobian = model.linearize(theta)
    basis = (model.compute_matrix(theta + steps) - model.compute_matrix(theta - steps)) / 2e-6
    np.testing.assert_allclose(jacobian.compute_dense_basis(), basis, atol=1e-7)
    np.testing.assert_allclose(jacobian.apply(np.eye(len(theta))), basis, atol=1e-7)
    np.testing.assert_allclose(jacobian.basis.toarray().T.reshape(basis.shape), basis, atol=1e-7)

    direction = rng.standard_normal(len(theta))
    ahead, behind = (model.linearize(theta + step * direction).apply_adjoint(weights) for step in (1e-5, -1e-5))
    hessian = model.contract_hessian(theta, weights)
    np.testing.assert_allclose(hessian @ direction, (ahead - behind) / 2e-5, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(hessian, hessian.T, atol=1e-10)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_jacobian_products_match_explicit_basis(structure, is_complex, dense_limit):
    rng = np.random.default_rng(3)
    model, theta = bind_at_start(structure, is_complex, rng)
    jacobian = model.linearize(theta)
    basis = jacobian.compute_dense_basis().reshape(len(theta), -1, D, D)
    left, right = draw_hermitian(rng, (2, 2, *model.matrix_shape), is_complex)
    first, second = left.reshape(2, -1, D, D), right.reshape(2, -1, D, D)
    np.testing.assert_allclose(jacobian.apply_adjoint(left), np.einsum("smij,kmji->sk", first, basis).real, atol=1e-9)
    expected = np.einsum("skmij,slmji->skl", first[:, None] @ basis, second[:, None] @ basis).real
    np.testing.assert_allclose(jacobian.compute_gram(left, right), expected, atol=1e-9)

    index = None if model.row_index is None else np.array([2, 0, 2])
    selected = basis[:, [0, 0, 0] if index is None else index]
    left, right = draw_hermitian(rng, (2, 3, D, D), is_complex)
    expected = np.einsum("kgij,lgji->kl", left @ selected, right @ selected).real
    np.testing.assert_allclose(jacobian.sum_grams(left, right, index), expected, atol=1e-9)
    expected = np.einsum("gia,kgib->abk", left[..., :2].conj(), selected @ right[..., :3])
    np.testing.assert_allclose(jacobian.sum_bilinear_forms(left[..., :2], right[..., :3], index), expected, atol=1e-9)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_parameters_are_named_and_not_redundant(structure, is_complex):
    model, theta = bind_at_start(structure, is_complex, np.random.default_rng(4))
    assert len(set(model.parameter_names)) == len(theta) == len(model.compute_scales(np.ones(D)))
    flat = model.linearize(theta).compute_dense_basis().reshape(len(theta), -1)
    # A sum can repeat a direction, which the fit then reports as not identified.
    if not isinstance(structure, cg.Sum):
        assert np.linalg.matrix_rank(np.hstack([flat.real, flat.imag]), 1e-7) == len(theta)
    if (exponents := get_scale_exponents(model)) is not None:
        np.testing.assert_allclose(model.compute_matrix(theta * 3**exponents), 3 * model.compute_matrix(theta))
