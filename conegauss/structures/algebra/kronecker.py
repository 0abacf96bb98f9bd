"""Separable covariances, Σ = A ⊗ B."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from conegauss.errors import InputError
from conegauss.structures.affine import AffineModel
from conegauss.structures.algebra.jacobians import DenseJacobian, DerivedModel
from conegauss.structures.algebra.restriction import (
    bind_term,
    get_scale_weights,
    has_reliable_estimate,
    restrict_model,
    validate_structure,
)
from conegauss.structures.algebra.stacking import get_slices, inherit_constraints, join_intervals, normalize_parts
from conegauss.structures.algebra.starts import (
    compute_term_scales,
    find_center,
    generate_starts,
    get_scale_exponents,
    get_variances,
    is_definite,
)
from conegauss.structures.base import CovarianceModel, DataLayout, Structure
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.utils.arrays import Array, as_count, symmetrize
from conegauss.utils.labels import Labels, get_default_labels
from conegauss.utils.linalg import standardize

FLIP_FLOP_ITERATIONS = 8
# The share of the diagonal that is added to a factor before it is inverted for a start.
START_RIDGE = 1e-6
LABEL_SEPARATORS = ":_."


class Kronecker(Structure):
    """Σ = A ⊗ B: the covariance of a (d1, d2) matrix, flattened row by row, with A among its rows and B its columns.

    If both factors have a free scale, that of B is fixed: its first variance is 1. If A has no other parameter, as
    with `Identity()`, that of A is fixed instead. The parameters have the prefixes "a." and "b.", and `Fit.components`
    holds the factors as "a" and "b". Variables named like "row:column" give their names to the factors' variables.

    Parameters
    ----------
    a, b : Structure
        The structures of A and B.
    shape : (int, int)
        Their orders d1 and d2. The data have d1 · d2 variables.

    Examples
    --------
    >>> S = np.kron([[2, 1], [1, 3]], [[1, 0.5], [0.5, 1]])
    >>> fit = cg.fit(cov=S, structure=cg.Kronecker(cg.Unstructured(), cg.Autoregressive(), shape=(2, 2)))
    >>> fit.parameters.round(6)
    array([2. , 1. , 3. , 0.5])
    """

    def __init__(self, a: Structure, b: Structure, shape: tuple[int, int]) -> None:
        self.a, self.b = validate_structure(a, "a"), validate_structure(b, "b")
        if np.shape(shape) != (2,):
            raise InputError(f"shape must be the orders of the two factors, such as (3, 4), not {shape!r:.60}")
        self.shape = as_count(shape[0], "shape[0]", 1), as_count(shape[1], "shape[1]", 1)

    def bind(self, layout: DataLayout) -> CovarianceModel:
        if self.shape[0] * self.shape[1] != len(layout.labels):
            raise InputError(
                f"shape={self.shape} needs {self.shape[0] * self.shape[1]} variables, but the data have "
                f"{len(layout.labels)}; flatten each sample with data.reshape(len(data), -1)"
            )
        factors = []
        for name, structure, labels in zip(
            "ab", (self.a, self.b), _split_labels(layout.labels, self.shape), strict=True
        ):
            try:
                factors.append(bind_term(structure, DataLayout(labels, layout.is_complex)))
            except InputError as error:
                raise InputError(
                    t"factor {name} of Kronecker must be one {len(labels)} x {len(labels)} matrix that all rows share, "
                    t"and {structure!r} is not: {error.message}"
                ) from None
        if all(get_scale_exponents(factor) is not None for factor in factors):
            index = 0 if factors[0].parameter_count == 1 < factors[1].parameter_count else 1
            weights = get_scale_weights(factors[index])[None]
            factors[index] = restrict_model(factors[index], weights, np.ones(1), f"{self!r} with a fixed scale")
        model = KroneckerModel(*factors)
        a, b = factors
        if isinstance(a, AffineModel) and isinstance(b, AffineModel) and not (a.parameter_count and b.parameter_count):
            return AffineKroneckerModel(model, a, b)
        return model

    def __repr__(self) -> str:
        return f"Kronecker({self.a!r}, {self.b!r}, shape={self.shape})"


def _split_labels(labels: Labels, shape: tuple[int, int]) -> tuple[Labels, Labels]:
    """Return the labels of the two factors: the parts of `labels` if those are all pairs in order, else numbers."""
    for separator, split in product(LABEL_SEPARATORS, (str.partition, str.rpartition)):
        rows = tuple(split(label, separator)[0] for label in labels[:: shape[1]])
        columns = tuple(split(label, separator)[2] for label in labels[: shape[1]])
        if labels == tuple(map(separator.join, product(rows, columns))):
            return rows, columns
    return get_default_labels(shape[0]), get_default_labels(shape[1])


def multiply_kronecker(a: Array, b: Array) -> Array:
    """Return the Kronecker products of two stacks of square matrices that broadcast."""
    products = a[..., :, None, :, None] * b[..., None, :, None, :]
    return products.reshape(*products.shape[:-4], *[a.shape[-1] * b.shape[-1]] * 2)


def rearrange_blocks(matrices: Array, shape: Sequence[int]) -> Array:
    """Return (..., d1², d2²): the rearrangement that maps A ⊗ B to the outer product of the flattened A and B."""
    (d1, d2), leading_shape = shape, matrices.shape[:-2]
    return matrices.reshape(*leading_shape, d1, d2, d1, d2).swapaxes(-3, -2).reshape(*leading_shape, d1 * d1, d2 * d2)


def contract_factor(matrices: Array, shape: Sequence[int], index: int, other: Array) -> Array:
    """Return the partial trace N with tr(NX) = tr(M (X ⊗ `other`)), or with tr(M (`other` ⊗ X)) if `index` is 1."""
    table = rearrange_blocks(matrices, shape)
    flat = (table.mT if index else table) @ other.conj().ravel()
    return flat.reshape(*matrices.shape[:-2], shape[index], shape[index])


class KroneckerJacobian(DerivedModel):
    """The basis Eₖ ⊗ B and then A ⊗ Fₗ, for the `matrices` A and B, and the bases E and F of the two `jacobians`."""

    def __init__(
        self,
        like: CovarianceModel,
        jacobians: Sequence[AffineModel],
        matrices: Sequence[Array],
        offset: Array | None = None,
    ) -> None:
        super().__init__(like, like.parameter_names, offset)
        self.jacobians, self.matrices, self.slices = jacobians, matrices, get_slices(jacobians)
        self.shape = [jacobian.dimension for jacobian in jacobians]

    def apply(self, theta: Array) -> Array:
        a, b = (jacobian.apply(theta[..., part]) for jacobian, part in zip(self.jacobians, self.slices, strict=True))
        return multiply_kronecker(a, self.matrices[1]) + multiply_kronecker(self.matrices[0], b)

    def apply_adjoint(self, matrices: Array) -> Array:
        parts = [
            jacobian.apply_adjoint(contract_factor(matrices, self.shape, index, self.matrices[1 - index]))
            for index, jacobian in enumerate(self.jacobians)
        ]
        return np.concatenate(parts, axis=-1)

    def compute_gram(self, left: Array, right: Array) -> Array:
        shape = (-1, 1, self.dimension, self.dimension)
        grams = np.array(
            [self.sum_grams(*pair) for pair in zip(left.reshape(shape), right.reshape(shape), strict=True)]
        )
        return grams.reshape(*left.shape[:-2], self.parameter_count, self.parameter_count)

    def sum_grams(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        """The constant factors are multiplied into P and Q, whose other axes are then summed by one matrix product.

        That leaves a table over the entries of the two basis matrices, of size d1⁴, d1² d2² or d2⁴.
        """
        (d1, d2), (a, b), gram = self.shape, self.matrices, np.zeros((self.parameter_count,) * 2)
        active = [index for index, jacobian in enumerate(self.jacobians) if jacobian.parameter_count]
        if max(self.shape[index] for index in active) ** 4 > 4 * self.parameter_count * self.dimension**2:
            basis = self.compute_dense_basis()
            return DenseJacobian(basis, self.parameter_names, self.is_complex).sum_grams(left, right)
        # P (I ⊗ B) and P (A ⊗ I), each with the axes (term, row of A, row of B, column of A, column of B).
        first, second = (
            [
                (stack.reshape(-1, d2) @ b).reshape(-1, d1, d2, d1, d2),
                (a.T @ stack.reshape(-1, d1, d2)).reshape(-1, d1, d2, d1, d2),
            ]
            for stack in (left, right)
        )
        subscripts = {(0, 0): "gaxby,gcyex->bcea", (0, 1): "gaxby,gcyaz->bczx", (1, 1): "gaxby,gbzaw->yzwx"}
        for (i, j), subscript in subscripts.items():
            if i in active and j in active:
                table = np.einsum(subscript, first[i], second[j], optimize=True).reshape(self.shape[i] ** 2, -1)
                block = (self.jacobians[i].basis.T @ table @ self.jacobians[j].basis).real
                gram[self.slices[i], self.slices[j]], gram[self.slices[j], self.slices[i]] = block, block.T
        return symmetrize(gram)


class KroneckerModel(NonlinearModel):
    """The product of two models, `factors`, of which at most one has a free scale."""

    def __init__(self, a: CovarianceModel, b: CovarianceModel) -> None:
        names = (*(f"a.{name}" for name in a.parameter_names), *(f"b.{name}" for name in b.parameter_names))
        super().__init__(a.dimension * b.dimension, names, a.is_complex)
        self.factors, self.slices, self.shape = (a, b), get_slices([a, b]), (a.dimension, b.dimension)
        inherit_constraints(self, self.factors)
        self.copy_search_hints(a, b)
        self.has_reliable_start &= has_reliable_estimate(a) and has_reliable_estimate(b)
        # The index of the factor that carries the scale.
        self.scaled = int(get_scale_exponents(b) is not None)
        if (exponents := get_scale_exponents(self.factors[self.scaled])) is not None:
            self.scale_exponents = self._pad_scaled(exponents)

    def _pad_scaled(self, values: Array) -> Array:
        padded = np.zeros(self.parameter_count)
        padded[self.slices[self.scaled]] = values
        return padded

    def compute_scale_weights(self) -> Array:
        return self._pad_scaled(get_scale_weights(self.factors[self.scaled]))

    def normalize_parameters(self, theta: Array) -> Array:
        return normalize_parts(self.factors, theta)

    def _compute_factors(self, theta: Array) -> list[Array]:
        return [factor.compute_matrix(theta[part]) for factor, part in zip(self.factors, self.slices, strict=True)]

    def _linearize_factors(self, theta: Array) -> list[AffineModel]:
        return [factor.linearize(theta[part]) for factor, part in zip(self.factors, self.slices, strict=True)]

    def evaluate(self, theta: Array) -> Array:
        return multiply_kronecker(*self._compute_factors(theta))

    def linearize(self, theta: Array) -> AffineModel:
        return KroneckerJacobian(self, self._linearize_factors(theta), self._compute_factors(theta)).simplify()

    def contract_hessian(self, theta: Array, weights: Array) -> Array:
        matrices, hessian = self._compute_factors(theta), np.empty((len(theta),) * 2)
        for index, (factor, part) in enumerate(zip(self.factors, self.slices, strict=True)):
            partial_trace = contract_factor(weights, self.shape, index, matrices[1 - index])
            hessian[part, part] = factor.contract_hessian(theta[part], partial_trace)
        (a, b), (first, second) = self._linearize_factors(theta), self.slices
        rows = rearrange_blocks(weights, self.shape).T @ a.compute_dense_basis().reshape(-1, a.dimension**2).conj().T
        hessian[first, second] = b.apply_adjoint(rows.T.reshape(-1, b.dimension, b.dimension))
        hessian[second, first] = hessian[first, second].T
        return hessian

    def _update_factor(self, covariance: Array, index: int, other: Array) -> Array:
        """Return the unstructured maximum-likelihood factor at `index`, given the `other` made definite."""
        variances = get_variances(other)
        values, vectors = np.linalg.eigh(standardize(other, variances))
        inverse = standardize(vectors / (np.abs(values) + START_RIDGE) @ vectors.conj().T, variances)
        return symmetrize(contract_factor(covariance, self.shape, index, inverse)) / len(other)

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        """Each factor starts near its part of the unstructured fit by the flip-flop iteration."""
        scaled, fixed = self.scaled, 1 - self.scaled
        target = np.diag(self.split_variances(get_variances(covariance))[fixed])
        for _ in range(FLIP_FLOP_ITERATIONS):
            target = self._update_factor(covariance, fixed, self._update_factor(covariance, scaled, target))
            target /= get_variances(target)[0]
        starts = np.empty((count, self.parameter_count))
        starts[:, self.slices[fixed]] = points = generate_starts(self.factors[fixed], target, count, rng)
        target = self._update_factor(covariance, scaled, self.factors[fixed].compute_matrix(points[0]))
        starts[:, self.slices[scaled]] = generate_starts(self.factors[scaled], target, count, rng)
        return starts

    def split_variances(self, variances: Array) -> list[Array]:
        """Return the variances of the two factors whose products are about `variances`."""
        logarithms = np.log(variances).reshape(self.shape)
        parts = [np.exp(logarithms.mean(axis=1 - index)) for index in (0, 1)]
        fixed = self.factors[1 - self.scaled]
        if fixed.parameter_count:
            parts[1 - self.scaled] /= parts[1 - self.scaled][0]
        else:
            parts[1 - self.scaled] = get_variances(fixed.compute_matrix(np.empty(0)))
        parts[self.scaled] /= np.exp(np.log(parts[1 - self.scaled]).mean())
        return parts

    def compute_scales(self, variances: Array) -> Array:
        pairs = zip(self.factors, self.split_variances(variances), strict=True)
        return np.concatenate([compute_term_scales(factor, part) for factor, part in pairs])

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        return join_intervals([factor.get_parameter_ranges() for factor in self.factors])

    def compute_components(self, theta: Array) -> dict[str, Array]:
        components = dict(zip("ab", self._compute_factors(theta), strict=True))
        for prefix, factor, part in zip("ab", self.factors, self.slices, strict=True):
            components |= {f"{prefix}.{name}": value for name, value in factor.compute_components(theta[part]).items()}
        return components


class AffineKroneckerModel(KroneckerJacobian):
    """The `model` of two affine factors, one of them constant. It is affine itself."""

    def __init__(self, model: KroneckerModel, a: AffineModel, b: AffineModel) -> None:
        offset = multiply_kronecker(a.offset, b.offset) if a.has_offset and b.has_offset else None
        super().__init__(model, (a, b), (a.offset, b.offset), offset)
        self.model, self.bounds, self.constraints = model, model.bounds, model.constraints
        self.has_independent_basis = model.has_independent_basis

    def compute_scales(self, variances: Array) -> Array:
        return self.model.compute_scales(variances)

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        return self.model.get_parameter_ranges()

    def find_interior_point(self, variances: Array) -> Array | None:
        pairs = zip(self.jacobians, self.model.split_variances(variances), strict=True)
        theta = np.concatenate([find_center(factor, part) for factor, part in pairs])
        return theta if is_definite(self.compute_matrix(theta)) else None

    def compute_components(self, theta: Array) -> dict[str, Array]:
        return self.model.compute_components(theta)
