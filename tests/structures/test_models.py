"""Every fast form of a model against its explicit basis."""

import numpy as np
import pytest

import conegauss as cg
from conegauss.constraints.constrained_model import build_constrained_model
from conegauss.structures import DataLayout
from conegauss.utils.labels import get_default_labels


def caterpillar(d):
    return "(" * (d - 1) + "0" + "".join(f",{k})" for k in range(1, d)) + ";"


def hermitian(rng, shape, is_complex):
    values = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if is_complex else 0)
    return values + values.conj().swapaxes(-1, -2)


def structures(d, is_complex):
    rng = np.random.default_rng(d)
    loadings = rng.standard_normal((d, 2)) + (1j * rng.standard_normal((d, 2)) if is_complex else 0)
    factor = [np.outer(v, v.conj()) for v in loadings.T] + [np.diag(e) for e in np.eye(d)]
    return {
        "unstructured": cg.Unstructured(),
        "correlation": cg.Correlation(),
        "pattern": cg.Pattern(np.abs(np.subtract.outer(range(d), range(d))) % 3 != 1),
        "toeplitz": cg.Toeplitz(),
        "banded": cg.Toeplitz(bandwidth=2),
        "compound": cg.CompoundSymmetry(),
        "tree": cg.Tree(caterpillar(d)),
        "dense": cg.Linear(hermitian(rng, (3, d, d), is_complex), offset=np.eye(d)),
        "factor": cg.Linear(factor),
    }


CASES = [(name, 5) for name in structures(5, False)] + [
    ("factor", 26),
    ("tree", 100),
    ("toeplitz", 80),
    ("toeplitz", 81),
    ("banded", 81),
    ("tree", 96),
    ("tree", 97),
    ("factor", 23),
    ("factor", 24),
]


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(("name", "d"), CASES)
def test_forms_match_basis(name, d, is_complex):
    rng = np.random.default_rng(1)
    model = structures(d, is_complex)[name].bind(DataLayout(get_default_labels(d), is_complex))
    basis = model.basis.toarray().T.reshape(-1, d, d)
    theta = rng.standard_normal((2, model.parameter_count))
    left, right = hermitian(rng, (2, 2, d, d), is_complex)
    assert len(set(model.parameter_names)) == model.parameter_count
    np.testing.assert_allclose(model.apply(theta), np.tensordot(theta, basis, 1), atol=1e-10)
    np.testing.assert_allclose(model.apply_adjoint(left), np.einsum("sij,kji->sk", left, basis).real, atol=1e-9)
    first, second = (left[0] @ basis).reshape(-1, d * d), (right[0] @ basis).mT.reshape(-1, d * d)
    np.testing.assert_allclose(model.compute_gram(left, right)[0], (first @ second.T).real, atol=1e-7)
    np.testing.assert_allclose((model.basis_left_inverse @ model.apply(theta[0]).ravel()).real, theta[0], atol=1e-8)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("second", ["correlation", "pattern", "banded", "compound", "tree", "dense", "factor"])
def test_intersection_with_unstructured_is_identity(second, is_complex):
    d = 5
    structure = structures(d, is_complex)[second]
    other = structure.bind(DataLayout(get_default_labels(d), is_complex))
    constrained = build_constrained_model(
        cg.Unstructured() & structure, None, DataLayout(get_default_labels(d), is_complex)
    )
    member = other.compute_matrix(np.random.default_rng(2).random(other.parameter_count))
    equalities = constrained.blocks[0]
    np.testing.assert_allclose(equalities.compute_slack(constrained.model.estimate_parameters(member)), 0, atol=1e-9)
    assert (
        np.linalg.matrix_rank(equalities.matrix.toarray(), 1e-9)
        == constrained.model.parameter_count - other.parameter_count
    )
