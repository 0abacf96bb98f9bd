"""Factor analysis, exploratory and confirmatory."""

from collections.abc import Mapping
from copy import copy
from functools import cached_property
from math import comb
from typing import Any

import numpy as np
from scipy import linalg

from conegauss.errors import InputError
from conegauss.ir.cones import Cone, ConeConstraint
from conegauss.ir.triangles import packing
from conegauss.structures.affine import AffineModel
from conegauss.structures.algebra.jacobians import RankTwoModel
from conegauss.structures.algebra.principal_factors import PrincipalFactors, compute_loadings, iterate_principal_factors
from conegauss.structures.algebra.starts import get_variances
from conegauss.structures.base import CovarianceModel, DataLayout, Structure
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.utils.arrays import Array, as_count, as_numeric_array, draw_standard_normal
from conegauss.utils.labels import Labels, format_labels, get_column_labels, get_default_labels, match_labels
from conegauss.utils.linalg import standardize

# A factor's pivot is the first variable whose standardised loading is at least this share of the largest.
PIVOT_THRESHOLD = 0.5
# Starts give each factor at least this eigenvalue above the noise, and each variable this unique share of its variance.
MIN_START_EIGENVALUE, MIN_START_UNIQUENESS = 0.05, 0.02
START_ITERATIONS = 4
# The lower bound, upper bound and scale exponent of a loading, of a correlation and of a unique variance.
PARAMETER_KINDS = np.array([[-np.inf, -1, 0], [np.inf, 1, np.inf], [0.5, 0, 1]])


class Factor(Structure):
    """Σ = ΛΛᴴ + Ψ with a diagonal Ψ >= 0; with a `mask`, Σ = ΛΦΛᴴ + Ψ with a correlation matrix Φ.

    Where factors can be rotated without changing Σ, they are uncorrelated and in echelon form: each has a pivot
    variable, on which the later ones do not load. `Fit.components` holds "loadings", "factor_correlation" and
    "unique_variances".

    Parameters
    ----------
    rank : int
        The number of factors.
    mask : (d, rank) array_like or mapping, optional
        1 for a free loading and 0 for a zero. A frame's columns name the factors, and its index is matched to the
        variables. A mapping gives the names of the variables that load on each factor.

    Examples
    --------
    >>> S = np.outer([1, 2, 3], [1, 2, 3]) + np.eye(3)
    >>> cg.fit(cov=S, structure=cg.Factor(1)).components["loadings"].round(6).ravel()
    array([1., 2., 3.])
    """

    def __init__(self, rank: int, mask: Any = None) -> None:
        self.rank = as_count(rank, "rank", 1)
        self.factor_names: Labels | None = None
        self.mask: Array | None = None
        self.pivots: Array | None = None
        self._labels: Labels | None = None
        self._is_partial = isinstance(mask, Mapping)
        if mask is None:
            return
        if self._is_partial:
            members = [list(map(str, np.ravel(np.array(names, object)))) for names in mask.values()]
            self.factor_names = tuple(map(str, mask))
            self._labels = tuple(dict.fromkeys(name for names in members for name in names))
            mask = [[label in names for names in members] for label in self._labels]
        elif names := get_column_labels(mask):
            self.factor_names = None if names == get_default_labels(len(names)) else names
            self._labels = tuple(map(str, mask.index)) if hasattr(mask, "index") else None
        values = as_numeric_array(mask, "mask")
        if values.ndim != 2 or values.shape[1] != self.rank:
            raise InputError(f"mask has shape {values.shape}; it needs a row for each variable and rank={rank} columns")
        if (invalid := (values != 0) & (values != 1)).any():
            raise InputError(
                f"mask entry {np.argwhere(invalid)[0].tolist()} is neither 0 nor 1; use 1 for a free loading"
            )
        self.mask = values == 1
        if not (is_used := self.mask.any(axis=0)).all():
            raise InputError(f"no variable loads on factor {is_used.argmin()} of mask; remove it and lower rank")

    def _align_mask(self, labels: Labels) -> Array:
        if self.mask is None:
            return np.ones((len(labels), self.rank), bool)
        if self._is_partial and self._labels is not None:
            if unknown := [name for name in self._labels if name not in labels]:
                raise InputError(f"mask names {format_labels(unknown)}, but the variables are {format_labels(labels)}")
            mask = np.zeros((len(labels), self.rank), bool)
            mask[[labels.index(name) for name in self._labels]] = self.mask
            return mask
        if len(self.mask) != len(labels):
            raise InputError(f"mask has {len(self.mask)} rows but there are {len(labels)} variables; give one for each")
        return self.mask[match_labels(self._labels, labels, "mask")]

    def bind(self, layout: DataLayout) -> CovarianceModel:
        d = len(layout.labels)
        if self.rank >= d:
            raise InputError(f"{self!r} needs more than {self.rank} variables, but the data have {d}; lower rank")
        names = self.factor_names or tuple(f"f{k + 1}" for k in range(self.rank))
        model = FactorModel(layout.labels, names, self._align_mask(layout.labels), layout.is_complex)
        if model.parameter_count > (entry_count := d * d if layout.is_complex else d * (d + 1) // 2):
            raise InputError(
                f"{self!r} has {model.parameter_count} parameters, but the covariance of {d} variables has only "
                f"{entry_count}; use fewer factors, or Unstructured()"
            )
        if self.pivots is not None:
            model.pivots, model.has_fixed_pivots = self.pivots, True
        return model

    def keep_parametrization(self, model: CovarianceModel) -> Structure:
        structure = copy(self)
        structure.pivots = model.pivots if isinstance(model, FactorModel) else None
        return structure

    def __repr__(self) -> str:
        return f"Factor({self.rank})" if self.mask is None else f"Factor({self.rank}, {self.mask.sum()} loadings)"


def find_rotation_groups(mask: Array) -> list[Array]:
    """Return the indices of each set of factors that have the same column of `mask`."""
    groups: dict[bytes, list[int]] = {}
    for factor, column in enumerate(mask.T):
        groups.setdefault(column.tobytes(), []).append(factor)
    return [np.array(group) for group in groups.values()]


def draw_uniquenesses(d: int, rng: np.random.Generator) -> Array:
    """Return random unique shares of the variances. A few are small, as they are at most minima but the first."""
    return np.where(rng.random(d) < rng.uniform(0, min(0.5, 6 / d)), MIN_START_UNIQUENESS, rng.uniform(0.2, 1, d))


class FactorModel(NonlinearModel):
    """θ holds the free loadings factor by factor, the correlations of the factors, then the unique variances.

    If the variables of one factor are among those of another, a multiple of the first can be added to the second, so
    their correlation is fixed at 0. Factors with the same variables can also be rotated, so their loadings on the
    `pivots` form a lower triangle. Complex loadings on a factor's own pivot are real.
    """

    min_start_count = 8
    has_analytic_derivatives = True
    has_fixed_pivots = False
    # Of an exploratory model that is adapted to data: the factors of their correlation matrix.
    principal: PrincipalFactors | None = None

    def __init__(self, labels: Labels, factor_names: Labels, mask: Array, is_complex: bool) -> None:
        self.labels, self.factor_names, self.mask, self.groups = labels, factor_names, mask, find_rotation_groups(mask)
        self.is_subset = ~(mask.T @ ~mask)  # [k, l]: the variables of factor k are among those of factor l
        self.is_exploratory = self.has_independent_basis = bool(mask.all())
        (d, rank), (rows, columns) = mask.shape, np.nonzero(~(self.is_subset | self.is_subset.T))
        rows, columns = rows[rows < columns], columns[rows < columns]
        self.correlations = _list_entries(rows, columns, np.ones(len(rows), bool) if is_complex else None)
        self.pivots, loading_count = np.empty(rank, int), int(np.count_nonzero(mask))
        for group in self.groups:
            if len(variables := np.flatnonzero(mask[:, group[0]])) < len(group):
                raise InputError(
                    f"{len(group)} factors of mask load on the same {len(variables)} variables; remove one"
                )
            self.pivots[group] = variables[: len(group)]
            loading_count -= comb(len(group), 2)
        self.counts = 2 * loading_count - rank if is_complex else loading_count, len(self.correlations[0]), d
        CovarianceModel.__init__(self, d, sum(self.counts), is_complex)
        lower, upper, self.scale_exponents = PARAMETER_KINDS.repeat(self.counts, axis=1)
        self.bounds = lower, upper
        if self.counts[1] > 1:
            self.constraints = (self._build_correlation_constraint(),)

    @cached_property
    def loadings(self) -> tuple[Array, Array, Array]:
        """The variable, factor and unit of each parameter of Λ."""
        free = self.mask.copy()
        for group in self.groups:
            for index, factor in enumerate(group):
                free[self.pivots[group[:index]], factor] = False
        factors, variables = np.nonzero(free.T)
        return _list_entries(variables, factors, variables != self.pivots[factors] if self.is_complex else None)

    @cached_property
    def parameter_names(self) -> Labels:
        return (
            *_name_entries("loading", self.loadings, self.labels, self.factor_names, self.is_complex),
            *_name_entries("corr", self.correlations, self.factor_names, self.factor_names, self.is_complex),
            *(f"unique({label})" for label in self.labels),
        )

    @cached_property
    def _correlation_basis(self) -> Array:
        rank, (rows, columns, units) = len(self.pivots), self.correlations
        basis = np.zeros((len(rows), rank, rank), self.dtype)
        basis[np.arange(len(rows)), rows, columns] = units
        return basis + basis.conj().mT

    def _build_correlation_constraint(self) -> ConeConstraint:
        rank = len(self.pivots)
        pack = packing(rank, self.is_complex)
        matrix = np.pad((pack @ self._correlation_basis.reshape(-1, rank**2).T).real, [(0, 0), self.counts[::2]])
        order = rank * (2 if self.is_complex else 1)
        return ConeConstraint("factor_correlation >> 0", Cone.PSD, matrix, (pack @ np.eye(rank).ravel()).real, order)

    def compute_scale_weights(self) -> Array:
        return np.repeat([0, 0, 1 / self.dimension], self.counts)

    def unpack_parameters(self, theta: Array) -> tuple[Array, Array, Array]:
        """Return Λ, Φ and the diagonal of Ψ."""
        theta, (variables, factors, units) = self.clip_to_bounds(theta), self.loadings
        loadings = np.zeros(self.mask.shape, self.dtype)
        np.add.at(loadings, (variables, factors), theta[: len(units)] * units)
        correlation = self._correlation_basis.T @ theta[len(units) : -self.dimension]
        return loadings, np.eye(len(self.pivots)) + correlation.T, theta[-self.dimension :]

    def pack_parameters(self, loadings: Array, correlation: Array, uniquenesses: Array) -> Array:
        """Return θ for Λ, Φ and Ψ, with Λ rotated to echelon form with positive pivots. Fixed entries are ignored."""
        rotation = np.zeros((len(self.pivots),) * 2, self.dtype)
        for group in self.groups:
            orthogonal, upper = np.linalg.qr(loadings[np.ix_(self.pivots[group], group)].conj().T)
            rotation[np.ix_(group, group)] = orthogonal * np.where(upper.diagonal().real < 0, -1, 1)
        parts = [(loadings @ rotation, self.loadings), (rotation.conj().T @ correlation @ rotation, self.correlations)]
        return np.concatenate([*((matrix[i, j] * units.conj()).real for matrix, (i, j, units) in parts), uniquenesses])

    def normalize_parameters(self, theta: Array) -> Array:
        return self.pack_parameters(*self.unpack_parameters(theta))

    def replace_pivots(self, pivots: Array) -> FactorModel:
        model = copy(self)
        model.pivots = pivots
        for name in ("loadings", "parameter_names", "_jacobian_entries"):
            vars(model).pop(name, None)
        return model

    def select_pivots(self, standardized_loadings: Array) -> Array:
        """Return pivots whose echelon form is well conditioned at these loadings."""
        if self.has_fixed_pivots:
            return self.pivots
        pivots = np.empty_like(self.pivots)
        for group in self.groups:
            residuals, penalties = standardized_loadings[:, group], np.where(self.mask[:, group[0]], 0, -np.inf)
            for factor in group:
                squares = np.vecdot(residuals, residuals).real + penalties
                pivots[factor] = index = (squares >= PIVOT_THRESHOLD**2 * squares.max()).argmax()
                residuals -= np.outer(residuals @ residuals[index].conj() / (squares[index] or 1), residuals[index])
                penalties[index] = -np.inf
        return pivots

    def evaluate(self, theta: Array) -> Array:
        loadings, correlation, uniquenesses = self.unpack_parameters(theta)
        matrix = loadings @ correlation @ loadings.conj().T
        matrix.flat[:: self.dimension + 1] += uniquenesses
        return matrix

    @cached_property
    def _jacobian_entries(self) -> tuple[tuple[Array, Array], Array]:
        """The indices into the columns of [I, ΛΦ, Λ], and the weights, of the Jacobian."""
        (d, rank), index = self.mask.shape, np.arange(self.dimension)
        rows = np.concatenate([self.loadings[0], d + rank + self.correlations[0], index])
        columns = np.concatenate([d + self.loadings[1], d + rank + self.correlations[1], index])
        return (rows, columns), np.concatenate([self.loadings[2], self.correlations[2], np.full(d, 0.5)])

    def linearize(self, theta: Array) -> AffineModel:
        loadings, correlation, _ = self.unpack_parameters(theta)
        vectors = np.hstack([np.eye(self.dimension), loadings @ correlation, loadings])
        return RankTwoModel(self, self.parameter_names, vectors, *self._jacobian_entries).simplify()

    def contract_hessian(self, theta: Array, weights: Array) -> Array:
        (loadings, correlation, _), (variables, factors, units) = self.unpack_parameters(theta), self.loadings
        first, second = slice(len(units)), slice(len(units), -self.dimension)
        hessian = np.zeros((len(theta),) * 2)
        left, right = correlation[:, factors] * (2 * units.conj()), weights.T[:, variables]
        hessian[first, first] = (units[:, None] * left[factors] * right[variables]).real
        cross = self._correlation_basis @ (loadings.conj().T @ weights)
        hessian[second, first] = 2 * (units * cross[:, factors, variables]).real
        hessian[first, second] = hessian[second, first].T
        return hessian

    def _estimate_factors(self, correlation: Array, uniquenesses: Array) -> tuple[Array, Array]:
        """Return Λ and Φ for a sample `correlation` matrix and Ψ, by the leading eigenvectors of each group.

        Groups with more variables come first, and their part is removed before that of a subset is estimated.
        """
        loadings, scores = np.zeros((2, *self.mask.shape), self.dtype)
        for group in sorted(self.groups, key=lambda group: -np.count_nonzero(self.mask[:, group[0]])):
            variables = np.flatnonzero(self.mask[:, group[0]])
            explained = loadings[np.ix_(variables, self.is_subset[group[0]])]
            block = correlation[np.ix_(variables, variables)] - explained @ explained.conj().T
            noise = uniquenesses[variables]
            leading = len(noise) - len(group), len(noise) - 1
            values, vectors = linalg.eigh(standardize(block, noise), subset_by_index=leading, check_finite=False)
            loadings[np.ix_(variables, group)] = compute_loadings(values, vectors, noise, MIN_START_EIGENVALUE)
            scores[np.ix_(variables, group)] = vectors / np.sqrt(noise)[:, None]
        moments = scores.conj().T @ correlation @ scores
        factor_correlation = standardize(moments, get_variances(moments)) * ~(self.is_subset | self.is_subset.T)
        factor_correlation *= 0.9 / max(1, -np.linalg.eigvalsh(factor_correlation)[0])
        # A variable that loads on several groups would otherwise be explained by each of them.
        communalities = (np.abs(loadings) ** 2).sum(axis=1, keepdims=True)
        return loadings / np.sqrt(np.maximum(communalities, 1)), np.eye(len(self.pivots)) + factor_correlation

    def _estimate_start(self, correlation: Array, uniquenesses: Array, iterations: int) -> tuple[Array, Array, Array]:
        for _ in range(iterations):
            loadings, factor_correlation = self._estimate_factors(correlation, uniquenesses)
            communalities = np.vecdot(loadings, loadings @ factor_correlation).real
            uniquenesses = np.maximum(1 - communalities, MIN_START_UNIQUENESS)
        return loadings, factor_correlation, uniquenesses

    def adapt_to_data(self, covariance: Array) -> NonlinearModel:
        correlation = standardize(covariance, get_variances(covariance))
        if self.is_exploratory:
            principal = iterate_principal_factors(correlation, len(self.pivots), MIN_START_EIGENVALUE)
            model = self.replace_pivots(self.select_pivots(principal.loadings))
            model.principal = principal
            return model
        loadings = self._estimate_factors(correlation, np.full(self.dimension, 0.5))[0]
        return self.replace_pivots(self.select_pivots(loadings))

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        """Later starts have random unique variances. With a mask, every second one has random loadings too."""
        d, variances, starts = self.dimension, get_variances(covariance), []
        correlation = standardize(covariance, variances)
        for index in range(count):
            if index:
                guess, iterations = draw_uniquenesses(d, rng), 1
            else:
                guess, iterations = (
                    np.full(d, 0.5) if self.principal is None else self.principal.uniquenesses,
                    START_ITERATIONS,
                )
            loadings, factor_correlation, uniquenesses = self._estimate_start(correlation, guess, iterations)
            if index % 2 and not self.is_exploratory:
                noise = draw_standard_normal(rng, self.mask.shape, self.is_complex) * self.mask
                loadings = noise * np.sqrt((1 - guess) / np.maximum(self.mask.sum(axis=1), 1))[:, None]
                factor_correlation, uniquenesses = np.eye(len(self.pivots)), guess
            starts.append(
                self.pack_parameters(
                    np.sqrt(variances)[:, None] * loadings, factor_correlation, variances * uniquenesses
                )
            )
        return np.array(starts)

    def compute_scales(self, variances: Array) -> Array:
        return np.concatenate([np.sqrt(variances)[self.loadings[0]], np.ones(self.counts[1]), variances])

    def compute_components(self, theta: Array) -> dict[str, Array]:
        return dict(
            zip(("loadings", "factor_correlation", "unique_variances"), self.unpack_parameters(theta), strict=True)
        )


def _list_entries(rows: Array, columns: Array, has_imaginary_part: Array | None) -> tuple[Array, Array, Array]:
    """Return the row, column and unit (1 or i) of each parameter of a matrix: real parts, then imaginary parts."""
    if has_imaginary_part is None:
        return rows, columns, np.ones(len(rows))
    index = np.concatenate([np.arange(len(rows)), np.flatnonzero(has_imaginary_part)])
    return rows[index], columns[index], np.where(np.arange(len(index)) < len(rows), 1, 1j)


def _name_entries(
    word: str, entries: tuple[Array, Array, Array], row_names: Labels, column_names: Labels, is_complex: bool
) -> list[str]:
    prefixes = {1: f"re {word}", 1j: f"im {word}"} if is_complex else {1: word}
    triples = zip(*(part.tolist() for part in entries), strict=True)
    return [f"{prefixes[unit]}({row_names[i]},{column_names[j]})" for i, j, unit in triples]
