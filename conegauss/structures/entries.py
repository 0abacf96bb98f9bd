"""Structures whose parameters are single entries of Σ: unstructured, correlation and zero patterns."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from conegauss.errors import InputError
from conegauss.structures.affine import AffineModel, build_selection_basis
from conegauss.structures.base import DataLayout, Structure
from conegauss.utils.arrays import Array, as_numeric_array, conjugate_transpose
from conegauss.utils.labels import Labels, align_square_frame
from conegauss.utils.linalg import Operator, get_diagonal, solve_cholesky, solve_lower, standardize, try_cholesky

# The Fisher inverse is exact for up to this many fixed entries, or four for each variable if that is more.
MAX_EXACT_FIXED_ENTRIES = 500
# Up to these sizes, Σ and the Gram form are each read through one table of indices, which takes the fewest calls.
MAX_GATHERED_DIMENSION, MAX_GATHERED_PARAMETERS = 32, 66


class Unstructured(Structure):
    """Any positive definite matrix. The parameters are the upper triangle, row by row.

    Examples
    --------
    >>> cg.fit(cov=[[2, 1], [1, 3]], structure=cg.Unstructured()).parameters
    array([2., 1., 3.])
    """

    def bind(self, layout: DataLayout) -> AffineModel:
        return EntryModel(np.ones((len(layout.labels),) * 2, bool), layout.labels, layout.is_complex)


class Correlation(Structure):
    """Unit variances in the data's own units. The data are not standardised.

    Examples
    --------
    >>> cg.fit(cov=[[2, 1], [1, 2]], structure=cg.Correlation()).parameters.round(4)
    array([0.3611])
    """

    def bind(self, layout: DataLayout) -> AffineModel:
        return EntryModel(~np.eye(len(layout.labels), dtype=bool), layout.labels, layout.is_complex)


class Pattern(Structure):
    """A covariance with zeros in given entries.

    Parameters
    ----------
    mask : (d, d) array_like
        Symmetric, with 1 for a free entry and 0 for a zero. A data frame is matched by label.

    Examples
    --------
    >>> cg.fit(cov=[[2, 1], [1, 3]], structure=cg.Pattern(np.eye(2))).covariance.round(6)
    array([[2., 0.],
           [0., 3.]])
    """

    def __init__(self, mask: Any) -> None:
        self.mask = mask.copy() if hasattr(mask, "copy") else mask
        values = as_numeric_array(mask, "mask")
        self._validate_mask(tuple(map(str, getattr(mask, "columns", range(len(values) if values.ndim else 0)))))

    def _validate_mask(self, labels: Labels) -> Array:
        mask = as_numeric_array(align_square_frame(self.mask, labels, "mask"), "mask")
        if mask.shape != (len(labels),) * 2:
            raise InputError(f"mask has shape {mask.shape}; it must be {len(labels)} x {len(labels)}")
        for invalid, reason in (
            ((mask != 0) & (mask != 1), "is neither 0 nor 1; use 1 for a free entry and 0 for a zero"),
            (mask != mask.T, "differs from the transposed entry; make the mask symmetric"),
            (np.diag(mask.diagonal() == 0), "is 0, but a variance cannot be; set the diagonal to 1"),
        ):
            if invalid.any():
                raise InputError(f"mask entry {np.argwhere(invalid)[0].tolist()} {reason}")
        return mask == 1

    def bind(self, layout: DataLayout) -> AffineModel:
        return EntryModel(self._validate_mask(layout.labels), layout.labels, layout.is_complex)

    def __repr__(self) -> str:
        return f"Pattern({np.count_nonzero(as_numeric_array(self.mask, 'mask') == 0) // 2} zeros)"


class EntryModel(AffineModel):
    """The entries in `free` are parameters. The rest are those of the identity.

    Bₖ = cₖ Eᵢⱼ + conj(cₖ) Eⱼᵢ, with c = 1 for a real part, i for an imaginary part and ½ on the diagonal.
    """

    has_fisher_inverse = True

    def __init__(self, free: Array, labels: Labels, is_complex: bool) -> None:
        d, self.has_unit_diagonal = len(free), not free[0, 0]
        free_count = int(np.count_nonzero(free))
        self.real_count = (free_count + int(np.count_nonzero(free.diagonal()))) // 2
        offset = np.eye(d) if self.has_unit_diagonal else None
        super().__init__(d, free_count if is_complex else self.real_count, is_complex, offset)
        self.free, self.labels = free, labels
        self.is_unstructured = free_count == d * d

    @cached_property
    def indices(self) -> tuple[Array, Array]:
        """The row and column of each parameter."""
        rows, columns = np.nonzero(np.triu(self.free))
        if not self.is_complex:
            return rows, columns
        off_diagonal = rows != columns
        return np.concatenate([rows, rows[off_diagonal]]), np.concatenate([columns, columns[off_diagonal]])

    @cached_property
    def flat_indices(self) -> Array:
        return self.indices[0] * self.dimension + self.indices[1]

    @cached_property
    def weights(self) -> Array:
        weights = np.where(np.equal(*self.indices), 0.5, 1.0).astype(self.dtype)
        if self.is_complex:
            weights[self.real_count :] = 1j
        return weights

    @cached_property
    def parameter_names(self) -> Labels:
        prefix = "corr" if self.has_unit_diagonal else "cov"
        names = []
        for k, (i, j) in enumerate(np.transpose(self.indices).tolist()):
            part = ("re " if k < self.real_count else "im ") if self.is_complex else ""
            a, b = self.labels[i], self.labels[j]
            names.append(f"var({a})" if i == j else f"{part}{prefix}({a},{b})")
        return tuple(names)

    @cached_property
    def basis(self) -> sparse.csr_array:
        if self._source_indices is not None:
            return build_selection_basis(self._source_indices, self.parameter_count)
        flat_indices = np.concatenate([self.flat_indices, self.indices[1] * self.dimension + self.indices[0]])
        values = np.concatenate([self.weights, self.weights.conj()])
        parameters = np.tile(np.arange(self.parameter_count), 2)
        return sparse.csr_array((values, (flat_indices, parameters)), shape=(self.dimension**2, self.parameter_count))

    @cached_property
    def is_closed_under_inversion(self) -> bool:  # type: ignore[override]
        if self.has_unit_diagonal:
            return False
        first = self.free.argmax(axis=1)
        return bool((self.free == (first[:, None] == first)).all())

    def apply(self, theta: Array) -> Array:
        if self._source_indices is not None:
            return self._gather_entries(theta, 0)
        d, count = self.dimension, self.real_count
        upper = np.zeros((*theta.shape[:-1], d * d), self.dtype)
        upper[..., self.flat_indices[:count]] = theta[..., :count] * self.weights[:count]
        if self.is_complex:
            upper[..., self.flat_indices[count:]] += 1j * theta[..., count:]
        upper = upper.reshape(*theta.shape[:-1], d, d)
        return upper + conjugate_transpose(upper)

    def compute_matrix(self, theta: Array) -> Array:
        return super().compute_matrix(theta) if self._source_indices is None else self._gather_entries(theta, 1)

    @cached_property
    def _source_indices(self) -> Array | None:
        """(d, d): for a small real model, the index of each entry in (θ, 0, the fixed diagonal)."""
        if self.is_complex or self.dimension > MAX_GATHERED_DIMENSION:
            return None
        sources, (rows, columns) = self.parameter_count + np.eye(self.dimension, dtype=int), self.indices
        sources[rows, columns] = sources[columns, rows] = np.arange(self.parameter_count)
        return sources

    def _gather_entries(self, theta: Array, diagonal: float) -> Array:
        values = np.empty((*theta.shape[:-1], self.parameter_count + 2))
        values[..., :-2], values[..., -2:] = theta, (0, diagonal)
        return values.take(self._source_indices, axis=-1)  # type: ignore[arg-type]

    def _extract_entries(self, matrices: Array) -> Array:
        """Return the entries of `matrices` that are parameters."""
        entries = matrices.reshape(*matrices.shape[:-2], -1).take(self.flat_indices, axis=-1)
        if self.is_complex:
            return np.concatenate([entries[..., : self.real_count].real, entries[..., self.real_count :].imag], -1)
        return entries

    @cached_property
    def _multiplicity(self) -> Array:
        return 2 * np.abs(self.weights)

    def apply_adjoint(self, matrices: Array) -> Array:
        return self._extract_entries(matrices) * self._multiplicity

    def compute_gram(self, left: Array, right: Array) -> Array:
        if self.is_complex or self.parameter_count > MAX_GATHERED_PARAMETERS:
            return compute_entry_gram(self.indices, self.weights, left, right)
        # The stack's axis goes last, so that each selected entry is a copy of a whole row.
        first, second, positions, weights = self._gram_tables
        shape, size = left.shape[:-2], self.dimension**2
        columns = left.reshape(-1, size).T.copy()
        if left is right:
            products = columns.take(first[:2], axis=0)
            products *= columns.take(second[:2], axis=0)
            upper = (products[0] + products[1]) * (2 * weights)
        else:
            products = columns.take(first, axis=0)
            products *= right.reshape(-1, size).T.copy().take(second, axis=0)
            upper = products.sum(axis=0) * weights
        return upper.take(positions, axis=0).T.reshape(*shape, self.parameter_count, self.parameter_count)

    @cached_property
    def _gram_tables(self) -> tuple[Array, Array, Array, Array]:
        return _build_gram_tables(self.flat_indices.tobytes(), self.dimension)

    def compute_scales(self, variances: Array) -> Array:
        root = np.ones(self.dimension) if self.has_unit_diagonal else np.sqrt(variances)
        return root[self.indices[0]] * root[self.indices[1]]

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        upper = np.full(self.parameter_count, 1.0 if self.has_unit_diagonal else np.inf)
        return np.where(np.equal(*self.indices), 0, -upper), upper

    def find_interior_point(self, variances: Array) -> Array:
        return np.where(np.equal(*self.indices), variances[self.indices[0]], 0.0)

    def estimate_parameters(self, matrices: Array) -> Array:
        if self.has_unit_diagonal:
            root = np.sqrt(np.maximum(get_diagonal(matrices), 1e-300))
            matrices = matrices / root[..., :, None] / root[..., None, :]
        return self._extract_entries(matrices)

    @cached_property
    def _fixed_model(self) -> EntryModel | None:
        """The model of the fixed entries, if its Gram form costs little more than a matrix product."""
        count = np.count_nonzero(~self.free) * (1 if self.is_complex else 0.5)
        if not 0 < count <= max(4 * self.dimension, MAX_EXACT_FIXED_ENTRIES):
            return None
        return EntryModel(~self.free, self.labels, self.is_complex)

    def make_fisher_inverse(self, covariance: Array) -> Operator:
        """D = Σ(G − Λ)Σ, with Λ on the fixed entries such that D is zero there: exact if those are few."""
        fixed, factor = self._fixed_model, None
        if self.has_unit_diagonal:
            factor = try_cholesky(np.abs(covariance) ** 2)
        elif fixed is not None:
            factor = try_cholesky(fixed.compute_gram(covariance, covariance))

        def solve(gradient: Array) -> Array:
            half = covariance @ self.apply(gradient / self._multiplicity)
            if factor is not None and self.has_unit_diagonal:
                half -= covariance * solve_cholesky(factor, np.einsum("ij,ji->i", half, covariance).real)
            elif factor is not None and fixed is not None:
                half -= covariance @ fixed.apply(solve_cholesky(factor, fixed.apply_adjoint(half @ covariance)))
            return self._extract_entries(half @ covariance)

        return solve

    def compute_entry_variances(self, covariance: Array) -> Array | None:
        """Start from those of a sample covariance, and for a correlation matrix condition on the known diagonal."""
        variances = get_diagonal(covariance)
        entry_variances = np.outer(variances, variances) + (0 if self.is_complex else covariance**2)
        if not self.has_unit_diagonal:
            return entry_variances * self.free if self.is_closed_under_inversion else None
        if self.is_complex or (factor := try_cholesky(covariance**2)) is None:
            return None
        for row, entries in zip(entry_variances, covariance, strict=True):
            row -= 2 * (solve_lower(factor, entries[:, None] * covariance) ** 2).sum(axis=0)
        return np.maximum(entry_variances, 0) * self.free

    def find_degenerate_variables(self, covariance: Array, max_rank: int) -> Array | None:
        """Return the support of a v with Sv = 0 that spans the null space of a semidefinite matrix of the model.

        Such a matrix exists for a pattern if v's support is connected, and for a correlation matrix if no
        |vᵢ| exceeds the sum of the others.
        """
        components = _label_components(self.free)
        subsets = [np.flatnonzero(components == component) for component in np.unique(components)]
        # Any max_rank + 1 variables are dependent, so a small subset usually spares the large eigenproblem.
        small_subsets = [subset[: max_rank + 1] for subset in subsets if len(subset) > 2 * max_rank + 8]
        for subset in small_subsets + subsets:
            block = covariance[np.ix_(subset, subset)]
            variances = np.where(get_diagonal(block) > 0, get_diagonal(block), 1)
            values, vectors = np.linalg.eigh(standardize(block, variances))
            null_space = vectors[:, values < 1e-13 * len(subset)]
            vector = null_space @ np.cos(np.arange(null_space.shape[1]))
            support = np.abs(vector) > 1e-6
            if self.has_unit_diagonal:
                magnitudes = np.abs(vector) / np.sqrt(variances) * support
                if 0 < 2 * magnitudes.max() <= magnitudes.sum() * (1 + 1e-9):
                    return subset[support]
            elif support.any() and not _label_components(self.free[np.ix_(subset[support], subset[support])]).any():
                return subset[support]
        return None


@lru_cache(maxsize=16)
def _build_gram_tables(flat_indices: bytes, d: int) -> tuple[Array, Array, Array, Array]:
    """Entry (ij, kl) of a real Gram form is cᵢⱼcₖₗ (PᵢₖQⱼₗ + PᵢₗQⱼₖ + PⱼₖQᵢₗ + PⱼₗQᵢₖ).

    For its upper triangle, return the (4, entries) flat indices in P and in Q, each entry's index, and the weights.
    """
    rows, columns = np.divmod(np.frombuffer(flat_indices, np.intp), d)
    first, second = np.triu_indices(len(rows))
    flat = np.array([a[first] * d + b[second] for a in (rows, columns) for b in (rows, columns)])
    positions, weights = np.empty((len(rows),) * 2, int), np.where(rows == columns, 0.5, 1.0)
    positions[first, second] = positions[second, first] = np.arange(len(first))
    return flat, flat[::-1].copy(), positions.ravel(), (weights[first] * weights[second])[:, None]


def _label_components(adjacency: Array) -> Array:
    if adjacency[0, 1:].all():  # the usual case, which needs no sparse copy of a large mask
        return np.zeros(len(adjacency), int)
    from scipy.sparse.csgraph import connected_components

    return connected_components(sparse.csr_array(adjacency), directed=False)[1]


def compute_entry_gram(indices: tuple[Array, Array], weights: Array, left: Array, right: Array) -> Array:
    """Return the Gram form of Bₖ = cₖ Eᵢⱼ + conj(cₖ) Eⱼᵢ, for the `indices` i and j and the `weights` c."""
    (i, j), c = indices, weights
    # Columns are selected first, so that each (p, p) table is a copy of whole rows.
    left_i, right_i = left.take(i, axis=-1) * c, right.take(i, axis=-1) * c
    left_j, right_j = left.take(j, axis=-1), right.take(j, axis=-1)
    if np.iscomplexobj(left):
        left_j, right_j = left_j.conj(), right_j.conj()
    straight = left_i.take(i, axis=-2) * right_j.take(j, axis=-2)
    straight += right_i.take(i, axis=-2) * left_j.take(j, axis=-2)
    crossed = left_i.take(j, axis=-2) * right_j.take(i, axis=-2)
    crossed *= c[:, None]
    straight *= c.conj()[:, None]
    straight += crossed
    straight += crossed.swapaxes(-1, -2)
    return straight.real
