"""An affine model restricted by equality constraints."""

from functools import cached_property

from scipy import sparse

from conegauss.optimize.presolve import AffineMap
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels
from conegauss.utils.linalg import try_cholesky


class ReducedModel(AffineModel):
    """The matrices of `full` at θ = `mapping(φ)`, parametrised by φ, the `free` entries of θ."""

    def __init__(self, full: AffineModel, mapping: AffineMap, free: Array) -> None:
        super().__init__(
            full.dimension, len(free), full.is_complex, full.compute_matrix(mapping.origin), full.row_index
        )
        self.full, self.mapping, self.free = full, mapping, free
        self.has_independent_basis, self.is_centrosymmetric = full.has_independent_basis, full.is_centrosymmetric

    @cached_property
    def parameter_names(self) -> Labels:
        return tuple(self.full.parameter_names[k] for k in self.free)

    @cached_property
    def basis(self) -> sparse.csr_array:
        return self.full.basis @ sparse.csr_array(self.mapping.basis)

    def apply(self, theta: Array) -> Array:
        return self.full.apply(self.mapping.apply_linear(theta))

    def apply_adjoint(self, matrices: Array) -> Array:
        return self.mapping.apply_transpose(self.full.apply_adjoint(matrices))

    def _reduce_gram(self, gram: Array) -> Array:
        return self.mapping.apply_transpose(self.mapping.apply_transpose(gram).mT)

    def compute_gram(self, left: Array, right: Array) -> Array:
        return self._reduce_gram(self.full.compute_gram(left, right))

    def sum_grams(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        return self._reduce_gram(self.full.sum_grams(left, right, matrix_index))

    def sum_bilinear_forms(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        return self.mapping.apply_transpose(self.full.sum_bilinear_forms(left, right, matrix_index))

    def compute_scales(self, variances: Array) -> Array:
        return self.full.compute_scales(variances)[self.free]

    def find_interior_point(self, variances: Array) -> Array | None:
        theta = self.full.find_interior_point(variances)
        return (
            None if theta is None or try_cholesky(self.compute_matrix(theta[self.free])) is None else theta[self.free]
        )

    def estimate_parameters(self, matrices: Array) -> Array | None:
        theta = self.full.estimate_parameters(matrices)
        return None if theta is None else theta[..., self.free]
