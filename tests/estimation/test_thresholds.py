"""Both sides of each size at which the exact fit changes its code path, against optimality conditions in NumPy.

docs/architecture.md lists the thresholds. Those of the Gram forms are in tests/structures/test_models.py.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import draw, objective
from scipy import linalg, optimize, sparse

import conegauss as cg
from conegauss.constraints.constrained_model import MAX_FIRST_PART_PARAMETERS
from conegauss.inference import analysis
from conegauss.objectives.centrosymmetric import MIN_CENTROSYMMETRIC_DIMENSION
from conegauss.optimize import OptimizerOptions
from conegauss.search.problem import MAX_DENSE_PARAMETERS, MAX_STACKED_SIZE
from conegauss.structures import DataLayout, affine
from conegauss.utils.linalg import MIN_TRIANGULAR_PRODUCT_ORDER

pytestmark = pytest.mark.parametrize("dtype", [float, complex])


def draw_series(d, dtype, n=None):
    return draw(linalg.toeplitz((0.5 * (0.8 + 0.6j) if dtype is complex else 0.5) ** np.arange(d)), n or 8 * d, d)


def make_mask(d, parameter_count, dtype):
    """Return a banded mask with at most this many parameters, and within one of it."""
    rows, columns = np.triu_indices(d, 1)
    free = np.argsort(columns - rows, kind="stable")[: (parameter_count - d) // (1 + (dtype is complex))]
    mask = np.eye(d)
    mask[rows[free], columns[free]] = mask[columns[free], rows[free]] = 1
    return mask


def compute_gradient(covariance, rows):
    """Return the derivative of the objective in Σ, one pattern of missing values at a time."""
    gradient, patterns = np.zeros_like(covariance), ~np.isnan(rows)
    for observed in np.unique(patterns, axis=0):
        values, block = rows[(patterns == observed).all(axis=1)][:, observed], np.ix_(observed, observed)
        K = np.linalg.inv(covariance[block])
        gradient[block] += len(values) * K - K @ values.T @ values.conj() @ K
    return gradient / len(rows)


def assert_stationary(fit, rows, structure, normals=()):
    """The gradient along the structure must be a nonnegative combination of the active `normals`, pairs (i, j)."""
    basis = structure.bind(DataLayout(fit.labels, np.iscomplexobj(rows))).basis
    gradient = (basis.T @ compute_gradient(fit.covariance, rows).T.ravel()).real
    if len(normals):
        indices = np.ravel_multi_index(np.transpose(normals), fit.covariance.shape)
        assert optimize.nnls(sparse.csr_array(basis)[indices].toarray().real.T, gradient)[1] < 1e-6
    else:
        assert np.abs(gradient).max() < 1e-6


@pytest.mark.parametrize(
    "d",
    [
        first + k
        for first in (
            OptimizerOptions().min_reuse_order,
            MIN_CENTROSYMMETRIC_DIMENSION,
            MIN_TRIANGULAR_PRODUCT_ORDER,
            2 * MIN_TRIANGULAR_PRODUCT_ORDER - 1,
        )
        for k in (-1, 0)
    ]
    + [24, 25, 81],
)
def test_toeplitz_dimensions(d, dtype):
    rows = draw_series(d, dtype)
    fit = cg.fit(rows, cg.Toeplitz(), assume_centered=True)
    assert fit.objective == pytest.approx(objective(fit.covariance, rows.T @ rows.conj() / len(rows)), abs=1e-9)
    assert_stationary(fit, rows, cg.Toeplitz())


@pytest.mark.parametrize("parameter_count", [MAX_DENSE_PARAMETERS, MAX_DENSE_PARAMETERS + 2])
@pytest.mark.parametrize("bound_count", [0, 15, 16])
def test_matrix_free_steps(parameter_count, bound_count, dtype):
    """Conjugate gradients take over above the parameter count, with at most one constraint for 20 parameters."""
    rows, structure = draw_series(30, dtype), cg.Pattern(make_mask(30, parameter_count, dtype))
    bounds = [(k, k + 2) for k in range(bound_count)]
    fit = cg.fit(
        rows, structure, assume_centered=True, constraints=lambda C: [C[k].real >= 0.3 for k in bounds], starts=1
    )
    assert all(fit.covariance[k].real >= 0.3 - 1e-9 for k in bounds)
    assert_stationary(fit, rows, structure, [k for k in bounds if fit.covariance[k].real < 0.3 + 1e-7])


@pytest.mark.parametrize("parameter_count", [MAX_DENSE_PARAMETERS, MAX_DENSE_PARAMETERS + 2])
@pytest.mark.parametrize("equality_count", [15, 16])
def test_equalities_match_the_smaller_pattern(parameter_count, equality_count, dtype):
    """The same count also separates dense from sparse elimination."""
    rows, mask, zeros = draw_series(30, dtype), make_mask(30, parameter_count, dtype), np.arange(equality_count)
    zeros = zeros[: (equality_count + (equality_count == 16)) // 2] if dtype is complex else zeros
    fit = cg.fit(
        rows, cg.Pattern(mask), assume_centered=True, constraints=lambda C: [C[zeros, zeros + 3] == 0], starts=1
    )
    mask[zeros, zeros + 3] = mask[zeros + 3, zeros] = 0
    assert np.abs(fit.covariance[mask == 0]).max() < 1e-9
    assert_stationary(fit, rows, cg.Pattern(mask))


@pytest.mark.parametrize("zero_count", [500, 502])
def test_exact_and_approximate_fisher_inverse(zero_count, dtype):
    total = 50**2 if dtype is complex else 50 * 51 // 2
    rows, structure = draw_series(50, dtype), cg.Pattern(make_mask(50, total - zero_count, dtype))
    assert_stationary(cg.fit(rows, structure, assume_centered=True), rows, structure)


@pytest.mark.parametrize("d", [9, 10, 11, 12, 13, 14, 15])
def test_many_active_bounds(d, dtype):
    """The rows turn sparse at d = 12 or 15, and over 40 violated bounds, from d = 10, use block pivoting."""
    rows = draw_series(d, dtype)
    fit = cg.fit(rows, assume_centered=True, constraints=lambda C: [C.real >= 0.6], starts=1)
    assert fit.covariance.real.min() >= 0.6 - 1e-9
    assert_stationary(fit, rows, cg.Unstructured(), np.argwhere(fit.covariance.real < 0.6 + 1e-7))


@pytest.mark.parametrize("parameter_count", [MAX_FIRST_PART_PARAMETERS, MAX_FIRST_PART_PARAMETERS + 2])
def test_intersection_in_the_first_or_the_smallest_part(parameter_count, dtype):
    rows, mask = draw_series(24, dtype), make_mask(24, parameter_count, dtype)
    bandwidth = sum(mask.diagonal(lag).all() for lag in range(1, 24))
    fit = cg.fit(rows, cg.Pattern(mask) & cg.Toeplitz(), assume_centered=True)
    assert_allclose(fit.covariance, linalg.toeplitz(fit.covariance[:, 0]) * mask, atol=1e-10)
    assert len(fit.parameters) == parameter_count
    assert_stationary(fit, rows, cg.Toeplitz(bandwidth))


@pytest.mark.parametrize("excess", [0, 1])
def test_stacked_and_separate_fits(excess, dtype):
    d = MAX_STACKED_SIZE // (3 if dtype is complex else 2) + excess
    datasets = draw_series(d, dtype, 34 * 4 * d).reshape(34, 4 * d, d)
    for fit, rows in zip(cg.fit_many(datasets, cg.Toeplitz(), assume_centered=True)[::11], datasets[::11], strict=True):
        assert_stationary(fit, rows, cg.Toeplitz())


@pytest.mark.parametrize("d", [6, 30, 56, 57])
@pytest.mark.parametrize("pattern_count", [2, 25])
def test_missing_values(d, pattern_count, dtype):
    """The Gram forms of the patterns are summed by one matrix product for small d, and else in chunks."""
    rows = draw_series(d, dtype)
    for k in range(1, pattern_count):
        rows[k::pattern_count, [k % d, k // 6]] = np.nan
    assert_stationary(cg.fit(rows, cg.Toeplitz(), assume_centered=True, starts=1), rows, cg.Toeplitz())


@pytest.mark.parametrize(("kronecker_entries", "stack_entries"), [(10**7, 500_000), (0, 500_000), (0, 1)])
def test_sums_of_gram_forms(kronecker_entries, stack_entries, dtype, monkeypatch):
    monkeypatch.setattr(affine, "MAX_KRONECKER_ENTRIES", kronecker_entries)
    monkeypatch.setattr(affine, "MAX_GRAM_STACK_ENTRIES", stack_entries)
    model = cg.Toeplitz().bind(DataLayout(tuple("abcde"), dtype is complex))
    factors, basis = draw_series(5, dtype, 70).reshape(2, 7, 5, 5), model.basis.toarray().T.reshape(-1, 5, 5)
    left, right = factors @ factors.conj().mT
    assert_allclose(
        model.sum_grams(left, right), np.einsum("gab,kbc,gcd,lda->kl", left, basis, right, basis).real, atol=1e-9
    )


@pytest.mark.parametrize("excess", [0, 1])
def test_standard_errors_in_closed_form_and_from_the_information(excess, dtype):
    count = analysis.MAX_INFORMATION_PARAMETERS
    d = int(count**0.5 if dtype is complex else (2 * count + 0.25) ** 0.5 - 0.5) + excess
    fit = cg.fit(draw_series(d, dtype))
    variances = np.outer(*2 * [fit.covariance.diagonal().real]) + (0 if dtype is complex else fit.covariance**2)
    assert_allclose(fit.standard_errors, np.sqrt(variances / fit.n))
