"""Random effects: Σ = Z G Zᴴ, for a known Z and a semidefinite G with a structure of its own."""

from functools import cached_property
from typing import Any

import numpy as np

from conegauss.errors import InputError
from conegauss.ir.cones import Cone, ConeConstraint
from conegauss.ir.triangles import packing
from conegauss.structures.affine import AffineModel
from conegauss.structures.algebra.diagonal import VarianceModel
from conegauss.structures.algebra.jacobians import DerivedModel
from conegauss.structures.algebra.restriction import bind_term, validate_structure
from conegauss.structures.algebra.starts import find_center
from conegauss.structures.algebra.sums import NonlinearSumModel, SumModel
from conegauss.structures.base import CovarianceModel, DataLayout, Structure
from conegauss.structures.dense import are_semidefinite
from conegauss.structures.entries import Unstructured
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.structures.tree import ScaledTreeModel, TreeModel
from conegauss.utils.arrays import Array, as_numeric_array, check_magnitude, conjugate_transpose, group_rows, symmetrize
from conegauss.utils.labels import Labels, format_labels, get_column_labels, match_labels, validate_labels
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import get_diagonal

# A start keeps this share of the diagonal center, so that G is definite.
CENTER_SHARE = 0.02


class RandomEffects(Structure):
    """Σ = Z G Zᵀ, the covariance that q random effects with the covariance G ⪰ 0 give to a row.

    Add a residual term, as in ``RandomEffects("1 + time") + Identity()``. The estimate of G may be singular.
    `Fit.random_effects` holds the predicted effects.

    Parameters
    ----------
    Z : str, or array_like of shape (d, q) or (n, d, q)
        The design of the effects: one for all rows, one for each row, or a formula on the table of
        `repeated_measures`. NaN is allowed where the value of the data is missing. The columns of a frame name the
        effects, and its index is matched to the variables.
    structure : Structure, default Unstructured()
        Of G. `Diagonal()` makes the effects independent, and `Identity()` gives them one variance too.

    Examples
    --------
    >>> intercepts = cg.RandomEffects(np.ones((2, 1)))
    >>> fit = cg.fit(cov=[[3, 1], [1, 3]], structure=intercepts + cg.Identity())
    >>> fit.parameter_names, fit.parameters.round(6)
    (('var(z0)', 'variance'), array([1., 2.]))
    """

    def __init__(self, Z: Any, structure: Structure | None = None) -> None:
        self.structure = Unstructured() if structure is None else validate_structure(structure, "the structure of G")
        self.formula = Z if isinstance(Z, str) else None
        if self.formula is not None:
            return
        self._values = as_numeric_array(Z, "Z", allow_nan=True).copy()
        if self._values.ndim not in (2, 3) or not self._values.size:
            raise InputError(
                f"Z must be a formula, or have shape (d, q) or (n, d, q), but has shape {self._values.shape}; "
                "for one effect use Z[:, None]"
            )
        check_magnitude(self._values, "Z")
        count = self._values.shape[-1]
        self._names = validate_labels(get_column_labels(Z) or (f"z{k}" for k in range(count)), count)
        self._variables = tuple(map(str, Z.index)) if hasattr(Z, "iloc") else None

    def _read_loadings(self, layout: DataLayout) -> tuple[Array, Labels]:
        """Return Z as (d, q) or (n, d, q), NaN where it is unknown, and the names of the effects."""
        if self.formula is not None:
            return layout.get_table(f"the formula {self.formula!r}").evaluate_formula(self.formula, np.nan)
        values, d = self._values, len(layout.labels)
        if values.shape[-2] != d:
            raise InputError(f"Z has shape {values.shape}, but there are {d} variables; give it one row for each")
        if values.ndim == 3:
            layout.check_row_count(len(values), "Z")
        elif self._variables is not None:
            values = values[match_labels(self._variables, layout.labels, "Z")]
        return values, self._names

    def bind(self, layout: DataLayout) -> CovarianceModel:
        values, names = self._read_loadings(layout)
        is_known = ~np.isnan(values).any(axis=-1)
        layout.check_known(is_known, "Z")
        loadings, row_index = _merge_rows(
            layout.convert_values(np.where(is_known[..., None], values, 0), "Z"), is_known
        )
        effects = bind_term(self.structure, DataLayout(names, layout.is_complex))
        if effects.parameter_count and not loadings.any():
            raise InputError(f"Z is zero throughout, so the effects {format_labels(names)} do not enter; check it")
        model: CovarianceModel
        if isinstance(effects, AffineModel):
            model = RandomEffectsModel(loadings, effects, names, row_index)
        else:
            assert isinstance(effects, NonlinearModel)
            model = NonlinearRandomEffectsModel(loadings, effects, names, row_index)
        model.bounds, model.constraints = effects.bounds, effects.constraints
        if isinstance(effects, AffineModel) and effects.parameter_count:
            _require_semidefinite(model, effects, names)
        return model

    def __repr__(self) -> str:
        design = repr(self.formula) if self.formula is not None else f"Z of shape {self._values.shape}"
        return f"RandomEffects({design}{'' if isinstance(self.structure, Unstructured) else f', {self.structure!r}'})"


def _merge_rows(loadings: Array, is_known: Array) -> tuple[Array, Array | None]:
    """Return the distinct (m, d, q) loadings and the index of each row's, or one (d, q) that agrees with all rows."""
    if loadings.ndim == 2:
        return loadings, None
    shared = loadings[is_known.argmax(axis=0), np.arange(loadings.shape[1])]
    if is_known.any(axis=0).all() and np.array_equal(loadings, shared * is_known[..., None]):
        return shared, None
    first, row_index = group_rows(loadings.reshape(len(loadings), -1))
    return loadings[first], row_index


def _require_semidefinite(model: CovarianceModel, effects: AffineModel, names: Labels) -> None:
    """Add G ⪰ 0 to the constraints of `model`, unless the bounds of `effects` imply it."""
    q = effects.dimension
    if isinstance(effects, VarianceModel | TreeModel | ScaledTreeModel):
        return
    is_one_matrix = effects.parameter_count == 1 and not (effects.has_offset or effects.constraints)
    if is_one_matrix and _is_scaled_semidefinite(effects):
        model.bounds = np.zeros(1), np.full(1, np.inf)
        return
    pack, name = packing(q, effects.is_complex), f"G >> 0 of {format_labels(names)}"
    matrix = (pack @ effects.compute_dense_basis().reshape(-1, q * q).T).real
    offset = (pack @ effects.offset.ravel()).real
    model.constraints += (ConeConstraint(name, Cone.PSD, matrix, offset, q * (1 + effects.is_complex)),)


def _is_scaled_semidefinite(effects: AffineModel) -> bool:
    """Return whether G = θB is semidefinite exactly if θ >= 0, and the bounds of `effects` ask no more."""
    if effects.bounds is not None and (effects.bounds[0][0] > 0 or effects.bounds[1][0] < np.inf):
        return False
    return bool((basis := effects.compute_dense_basis()).any()) and are_semidefinite(basis)


def _convert_variances(loadings: Array, variances: Array) -> Array:
    """Return the variance that each effect needs to give about `variances` to the values that it enters."""
    squares = (np.abs(loadings) ** 2 / variances[:, None]).reshape(-1, loadings.shape[-1])
    totals = squares.sum(axis=0)
    return np.where(totals > 0, np.count_nonzero(squares, axis=0), 1) / np.where(totals > 0, totals, 1)


def _convert_covariance(loadings: Array, covariances: Array) -> Array:
    """Return the semidefinite G for which Z G Zᴴ resembles each of (..., d, d) `covariances`, at the mean Z."""
    d, q = loadings.shape[-2:]
    stack = loadings.reshape(-1, d, q)
    mean = stack.sum(axis=0) / np.maximum(stack.any(axis=2).sum(axis=0), 1)[:, None]
    variances = np.abs(get_diagonal(covariances)).reshape(-1, d).mean(axis=0)
    variances = np.where(variances > 0, variances, variances.mean() or 1.0)
    center = _convert_variances(loadings, variances)
    scales = np.sqrt(center[:, None] / variances)
    # The ridge keeps an effect that the mean Z does not determine from growing without limit.
    whitened = mean * scales.T
    gram = conjugate_transpose(whitened) @ whitened
    inverse = np.linalg.solve(gram + 1e-4 * np.eye(q), conjugate_transpose(whitened)) * scales
    return (1 - CENTER_SHARE) * symmetrize(inverse @ covariances @ conjugate_transpose(inverse)) + np.diag(
        CENTER_SHARE * center / q
    )


class RandomEffectsModel(DerivedModel):
    """Z G(θ) Zᴴ, for the affine model `effects` of G and `loadings` Z: (d, q), or (m, d, q) with `row_index`."""

    def __init__(self, loadings: Array, effects: AffineModel, effect_names: Labels, row_index: Array | None) -> None:
        AffineModel.__init__(self, loadings.shape[-2], effects.parameter_count, effects.is_complex, None, row_index)
        self.loadings, self.effects, self.effect_names = loadings, effects, effect_names
        self._names, self.has_offset = effects.parameter_names, effects.has_offset

    @cached_property
    def offset(self) -> Array:
        return self._expand(self.effects.offset)

    def _expand(self, matrices: Array) -> Array:
        """Return Z G Zᴴ for each G of (..., q, q) `matrices`."""
        size = 2.0 * matrices.itemsize * matrices[..., 0, 0].size * np.prod(self.matrix_shape, dtype=float)
        check_memory(size, f"covariances of shape {self.matrix_shape}", "split the rows with the most values")
        matrices = matrices if self.row_index is None else matrices[..., None, :, :]
        return symmetrize(self.loadings @ matrices @ conjugate_transpose(self.loadings))

    def _select(self, matrix_index: Array | None) -> Array:
        return self.loadings if matrix_index is None else self.loadings[matrix_index]

    def project(self, matrices: Array, matrix_index: Array | None = None) -> Array:
        """Return ZᴴMZ for each matrix M."""
        loadings = self._select(matrix_index)
        return conjugate_transpose(loadings) @ matrices @ loadings

    def reduce(self, matrices: Array) -> Array:
        """Return the sum of ZᴴMZ over the stack: (..., *matrix_shape) -> (..., q, q)."""
        return self.project(matrices) if self.row_index is None else self.project(matrices).sum(axis=-3)

    def apply(self, theta: Array) -> Array:
        return self._expand(self.effects.apply(theta))

    def apply_adjoint(self, matrices: Array) -> Array:
        return self.effects.apply_adjoint(self.reduce(matrices))

    def compute_gram(self, left: Array, right: Array) -> Array:
        grams = self.effects.compute_gram(self.project(left), self.project(right))
        return grams if self.row_index is None else grams.sum(axis=-3)

    def sum_grams(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        return self.effects.sum_grams(self.project(left, matrix_index), self.project(right, matrix_index))

    def sum_bilinear_forms(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        transposed = conjugate_transpose(self._select(matrix_index))
        return self.effects.sum_bilinear_forms(transposed @ left, transposed @ right)

    def compute_scales(self, variances: Array) -> Array:
        return self.effects.compute_scales(_convert_variances(self.loadings, variances))

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        return self.effects.get_parameter_ranges()

    def find_interior_point(self, variances: Array) -> Array:
        """Return θ with a definite G. Σ is then only semidefinite, which suffices for a term of a sum."""
        return find_center(self.effects, _convert_variances(self.loadings, variances) / self.effects.dimension)

    def estimate_parameters(self, matrices: Array) -> Array | None:
        return self.effects.estimate_parameters(_convert_covariance(self.loadings, matrices))

    def compute_components(self, theta: Array) -> dict[str, Array]:
        return {"G": self.effects.compute_matrix(theta)}


class NonlinearRandomEffectsModel(NonlinearModel):
    """As `RandomEffectsModel`, for a nonlinear model of G."""

    def __init__(self, loadings: Array, effects: NonlinearModel, effect_names: Labels, row_index: Array | None) -> None:
        super().__init__(loadings.shape[-2], effects.parameter_names, effects.is_complex, row_index)
        self.loadings, self.effects, self.effect_names = loadings, effects, effect_names
        self.min_start_count, self.scale_exponents = effects.min_start_count, effects.scale_exponents

    def evaluate(self, theta: Array) -> Array:
        return self.loadings @ self.effects.compute_matrix(theta) @ conjugate_transpose(self.loadings)

    def linearize(self, theta: Array) -> RandomEffectsModel:
        return RandomEffectsModel(self.loadings, self.effects.linearize(theta), self.effect_names, self.row_index)

    def contract_hessian(self, theta: Array, weights: Array) -> Array:
        projected = conjugate_transpose(self.loadings) @ weights @ self.loadings
        return self.effects.contract_hessian(theta, projected.reshape(-1, *self.effects.matrix_shape).sum(axis=0))

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        return self.effects.generate_starts(_convert_covariance(self.loadings, covariance), count, rng)

    def compute_scale_weights(self) -> Array:
        return self.effects.compute_scale_weights()

    def compute_scales(self, variances: Array) -> Array:
        return self.effects.compute_scales(_convert_variances(self.loadings, variances))

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        return self.effects.get_parameter_ranges()

    def compute_components(self, theta: Array) -> dict[str, Array]:
        return {"G": self.effects.compute_matrix(theta)} | self.effects.compute_components(theta)


def find_random_effects(model: CovarianceModel) -> list[tuple[slice, RandomEffectsModel | NonlinearRandomEffectsModel]]:
    """Return the terms of `model` that are random effects, each with the position of its parameters."""
    terms = (
        zip(model.slices, model.terms, strict=True)
        if isinstance(model, SumModel | NonlinearSumModel)
        else [(slice(None), model)]
    )
    return [(part, term) for part, term in terms if isinstance(term, RandomEffectsModel | NonlinearRandomEffectsModel)]
