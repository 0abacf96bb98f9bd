"""An affine model as an affine subspace of whitened matrices, in orthonormal coordinates.

Whitened basis matrices are as ill-conditioned as S and carry its units. Solvers never see them: the
subspace is stated by an orthonormal basis of its directions or of its normals, whichever is shorter.
"""

from abc import ABC, abstractmethod

import numpy as np
from scipy import sparse

from conegauss.approximations.whitening import Whitening
from conegauss.ir.triangles import smat, triangle, triangle_size
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array
from conegauss.utils.limits import check_memory

BYTES_PER_ENTRY = 100
# The relative singular value below which basis matrices count as dependent.
DEPENDENT = 1e-13


class Coordinates(ABC):
    """The unknowns are y = (svec X, `auxiliary_count` more), held on the model by `equations @ y + offset = 0`.

    `center` is the y of the model's matrix nearest to X = I, and θ is an affine function of y.
    """

    auxiliary_count: int
    equations: sparse.csr_array
    offset: Array
    center: Array

    def __init__(self, model: AffineModel, whitening: Whitening) -> None:
        self.model, self.whitening = model, whitening
        self.packed = len(whitening.packed_identity)

    @abstractmethod
    def compute_parameters(self, y: Array) -> Array:
        """Return θ at y."""

    @abstractmethod
    def pull_back(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """Return the linear part of `matrix @ θ`, as a map of y."""

    def _check_memory(self, entries: int) -> None:
        check_memory(
            BYTES_PER_ENTRY * float(entries),
            f"whitening this model of {self.model.dimension} variables",
            "use the default fit (no approximation)",
        )


class Directions(Coordinates):
    """svec X = nearest matrix + Q v, with one auxiliary unknown v for each parameter."""

    def __init__(self, model: AffineModel, whitening: Whitening) -> None:
        super().__init__(model, whitening)
        self.auxiliary_count = model.parameter_count
        self._check_memory(self.packed * model.parameter_count)
        columns = whitening.pack(model.apply(np.eye(model.parameter_count))).T
        lengths = np.linalg.norm(columns, axis=0)
        lengths[lengths == 0] = 1
        # Rows of zeros give a square factor even to more basis matrices than there are entries.
        padded = np.pad(columns / lengths, ((0, max(model.parameter_count - self.packed, 0)), (0, 0)))
        left, values, right = np.linalg.svd(padded, full_matrices=False)
        # A combination that leaves Σ unchanged stays an unknown, since constraints on θ may need it.
        is_independent = values > DEPENDENT * values.max(initial=0)
        directions = left[: self.packed] * is_independent
        self._to_parameters = right.T / np.where(is_independent, values, 1) / lengths[:, None]

        fixed = whitening.pack(model.offset)
        step = (whitening.packed_identity - fixed) @ directions
        self._origin = self._to_parameters @ step
        self.offset = fixed + directions @ step
        self.center = np.pad(self.offset, (0, self.auxiliary_count))
        self.equations = sparse.hstack([-sparse.eye_array(self.packed, format="csr"), sparse.csr_array(directions)])

    def compute_parameters(self, y: Array) -> Array:
        return self._origin + self._to_parameters @ y[self.packed :]

    def pull_back(self, matrix: sparse.csr_array) -> sparse.csr_array:
        self._check_memory(matrix.shape[0] * self.auxiliary_count)
        rows = sparse.csr_array(matrix @ self._to_parameters)
        return sparse.csr_array((rows.data, rows.indices + self.packed, rows.indptr), (rows.shape[0], len(self.center)))


class Normals(Coordinates):
    """Nᵀ svec X = constant, for a real model that fixes a few entries of Σ and leaves the rest free."""

    auxiliary_count = 0

    def __init__(self, model: AffineModel, whitening: Whitening, fixed: Array) -> None:
        super().__init__(model, whitening)
        self._check_memory(self.packed * len(fixed))
        self._normals, factor = np.linalg.qr(self._get_entry_rows(fixed).T)
        self.equations = sparse.csr_array(self._normals.T)
        self.offset = -np.linalg.solve(factor.T, model.offset.ravel()[fixed])
        self.center = self._project(whitening.packed_identity)

    def _get_entry_rows(self, flat_indices: Array) -> Array:
        """Return the map from svec X to `Σ.ravel()[flat_indices]`."""
        row, column, weight = triangle(self.whitening.order)
        left, right = (self.whitening.root[index] for index in np.divmod(flat_indices, self.whitening.order))
        return (left[:, row] * right[:, column] + left[:, column] * right[:, row]) * (weight / 2)

    def _project(self, y: Array) -> Array:
        return y - self._normals @ (y @ self._normals + self.offset)

    def compute_parameters(self, y: Array) -> Array:
        # Projected first: overwriting the fixed entries afterwards would magnify a solver's residual.
        root = self.whitening.root
        return self.model.basis_left_inverse @ (root @ smat(self._project(y)) @ root.T - self.model.offset).ravel()

    def pull_back(self, matrix: sparse.csr_array) -> sparse.csr_array:
        by_entry = matrix @ self.model.basis_left_inverse
        flat_indices = np.unique(by_entry.indices)
        self._check_memory(self.packed * max(len(flat_indices), matrix.shape[0]))
        return sparse.csr_array(by_entry[:, flat_indices] @ self._get_entry_rows(flat_indices))


def choose_coordinates(model: AffineModel, whitening: Whitening) -> Coordinates:
    """Return the coordinates with the fewer coefficients."""
    if (
        model.has_independent_basis
        and not model.is_complex
        and len(whitening.orders) == 1
        and 2 * model.parameter_count > triangle_size(model.dimension)
    ):
        row, column, _ = triangle(model.dimension)
        flat_indices = row * model.dimension + column
        fixed = flat_indices[np.diff(model.basis.indptr)[flat_indices] == 0]
        if len(fixed) + model.parameter_count == len(flat_indices):
            return Normals(model, whitening, fixed)
    return Directions(model, whitening)
