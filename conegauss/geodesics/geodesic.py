"""The affine-invariant geodesic through two positive definite matrices, as a one-parameter family."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from conegauss.errors import InputError
from conegauss.geodesics import line_search
from conegauss.geodesics.criteria import (
    NATURAL,
    REVERSE_KL,
    SINGULAR_REMEDY,
    Spectral,
    SpectralFunction,
    UserFunction,
    count_real_components,
    read_criterion,
)
from conegauss.geodesics.inputs import (
    EPSILON,
    Bounds,
    MatrixFactor,
    factor_anchor,
    factor_definite,
    factor_semidefinite,
    read_bounds,
    read_matrix,
    read_parameters,
    select_labels,
    sum_row_squares,
    try_factor,
)
from conegauss.geodesics.model import GeodesicStructure
from conegauss.geodesics.projection import Projection
from conegauss.geodesics.spectra import MIN_LOG_EIGENVALUE, compute_relative_spectrum, exponentiate
from conegauss.utils.arrays import Array, as_confidence_level, as_count, conjugate_transpose, symmetrize
from conegauss.utils.labels import Labels, get_column_labels, match_labels
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import get_diagonal


class Geodesic(GeodesicStructure):
    """Σ(t) = A^½ (A^-½ B A^-½)^t A^½, positive definite for every real t, with Σ(0) = A and Σ(1) = B.

    One generalised eigendecomposition gives Σ(t) = F diag(exp(t ℓ)) Fᴴ; the ℓ are called rates.

    Parameters
    ----------
    A, B : (d, d) array_like
        The anchors: positive definite, real symmetric or complex Hermitian. Data frames are matched by label.
    bounds : (lower, upper), optional
        Of estimates of t; either may be None.

    Examples
    --------
    >>> curve = cg.Geodesic(np.eye(2), np.diag([4, 9]))
    >>> curve(0.5).round(6) + 0
    array([[2., 0.],
           [0., 3.]])
    >>> cg.fit(cov=np.diag([2, 3]), structure=curve).parameters.round(6)
    array([0.5])
    """

    _anchor_count = 2

    def __init__(self, A: Any, B: Any, bounds: Bounds = None) -> None:
        self.labels = select_labels(map(get_column_labels, (A, B)))
        A = read_matrix(A, "A", self.labels)
        B = read_matrix(B, "B", self.labels, len(A))
        self.anchors, self.bounds = (A, B), read_bounds(bounds)
        self._bounds = np.array(self.bounds[:1]), np.array(self.bounds[1:])
        start = factor_anchor(A, "A")
        self._rates, vectors = compute_relative_spectrum(start, factor_anchor(B, "B"))
        self._basis = MatrixFactor(start.factor @ vectors, conjugate_transpose(vectors) @ start.inverse, start.log_det)
        # Ill-conditioned anchors that differ only by rounding have sizeable rates, all of them noise.
        deviations = np.sqrt(get_diagonal(A))
        if (np.abs(A - B) <= 8 * EPSILON * deviations * deviations[:, None]).all():
            self._rates = np.zeros(len(A))

    def __repr__(self) -> str:
        bounds = f", bounds={self.bounds}" if np.isfinite(self.bounds).any() else ""
        return f"Geodesic(dimension={self.dimension}, length={self.length:.6g}{bounds})"

    @property
    def dimension(self) -> int:
        return len(self._rates)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return ("t",)

    @property
    def length(self) -> float:
        """The distance from A to B, and so the distance covered per unit of t."""
        return float(np.linalg.norm(self._rates))

    @property
    def is_complex(self) -> bool:
        return np.iscomplexobj(self._basis.factor)

    def _align_variables(self, labels: Labels) -> Self:
        if self.labels in (None, labels):
            return self
        other, order = copy(self), match_labels(self.labels, labels, "each anchor")
        A, B = (anchor[np.ix_(order, order)] for anchor in self.anchors)
        other.labels, other.anchors, other._basis = labels, (A, B), self._basis.permute_variables(order)
        return other

    def __call__(self, t: Any) -> Array:
        """Σ(t), of shape t.shape + (d, d), for any real t whatever the bounds."""
        t = read_parameters(t)
        check_memory(4 * t.size * self._basis.factor.nbytes, "these matrices", "ask for fewer t at a time")
        factor = self._basis.factor * exponentiate(t[..., None, None] * self._rates / 2)
        return symmetrize(factor @ conjugate_transpose(factor))

    def cost(self, S: Any, t: Any, criterion: str | SpectralFunction = "natural") -> Any:
        """Return the criterion of `project` between S and Σ(t), of shape S.shape[:-2] + t.shape.

        Parameters
        ----------
        S, criterion
            As in `project`.
        t : array_like
        """
        S, t, spectral = self._read_stack(S), read_parameters(t), read_criterion(criterion)
        if spectral is None:
            variances = self._compute_variances(S).reshape(*S.shape[:-2], *t.ndim * (1,), self.dimension)
            return self._compute_objective(variances, t)
        factors = self._whiten(factor_definite(S, "S", SINGULAR_REMEDY))
        values = np.empty(S.shape[:-2] + t.shape)
        for position in np.ndindex(t.shape):
            values[..., *position] = spectral.value(line_search.compute_spectrum(self._rates, factors, t[position])[0])
        return spectral.report(values, count_real_components(factors))[()]

    def project(self, S: Any, criterion: str | SpectralFunction = "natural") -> GeodesicProjection:
        """Return the t at which Σ(t) is nearest to S.

        Parameters
        ----------
        S : (..., d, d) array_like
            A matrix or a stack.
        criterion : str or callable, default "natural"
            "natural" (the affine-invariant distance), "likelihood" (log det Σ + tr Σ⁻¹S, the only one that takes a
            singular S), "reverse_kl" (KL(N(0, Σ) ‖ N(0, S))), "hellinger", or a function from the eigenvalues of
            S⁻¹Σ to a number. The named ones have a single minimum.

        Returns
        -------
        GeodesicProjection
        """
        S, spectral = self._read_stack(S), read_criterion(criterion)
        if np.abs(self._rates).max() <= MIN_LOG_EIGENVALUE:
            raise InputError("A and B are equal, so every t gives the same matrix; choose distinct anchors")
        component_count = count_real_components(S, self._basis.factor)
        if spectral is None:
            variances = self._compute_variances(S).reshape(-1, self.dimension)
            t = line_search.fit_variances(self._rates, variances, self.bounds)
            cost = self._compute_objective(variances, t)
        else:
            t, value = self._minimise(factor_definite(S, "S", SINGULAR_REMEDY), spectral)
            cost = spectral.report(value, component_count)
        t, cost = t.reshape(S.shape[:-2])[()], cost.reshape(S.shape[:-2])[()]
        optimality = "local" if isinstance(spectral, UserFunction) else "global"
        at_bound = (t == self.bounds[0]) | (t == self.bounds[1])
        return GeodesicProjection(t, cost, optimality, at_bound, self, criterion, component_count)

    def _evaluate(self, t: Array) -> tuple[MatrixFactor, Array]:
        basis, scales = self._basis, exponentiate(t * self._rates / 2)
        root = MatrixFactor(
            basis.factor * scales, basis.inverse / scales[:, None], basis.log_det + t[0] * self._rates.sum()
        )
        return root, np.diag(self._rates)[None]

    def _solve_closed_form(self, S: Array) -> tuple[Array, float] | None:
        projection = self.project(S, "likelihood")
        return None if projection.at_bound else (np.array([projection.t]), float(projection.cost))

    def _generate_starts(self, S: Array, count: int, rng: np.random.Generator) -> Array:
        offsets = np.append(0, rng.standard_normal(count - 1))[:, None]
        return np.clip(self.project(S, "likelihood").t + offsets, *self.bounds)

    def _read_stack(self, S: Any) -> Array:
        S = read_matrix(S, "S", self.labels, self.dimension, stack=True)
        check_memory(12 * S.nbytes, "this stack", "pass fewer matrices at a time")
        return S

    def _compute_variances(self, S: Array) -> Array:
        """The diagonal of F⁻¹ S F⁻ᴴ, exactly 0 where a singular S leaves only rounding error."""
        inverse = self._basis.inverse
        if isinstance(root := try_factor(S), MatrixFactor):
            return sum_row_squares(inverse @ root.factor)
        variances = np.empty(S.shape[:-1])
        for position in np.ndindex(S.shape[:-2]):
            factor = factor_semidefinite(S[position], "S" + (str(list(position)) if position else ""))
            squares = sum_row_squares(inverse @ factor)
            noise = EPSILON * (np.abs(inverse) @ np.sqrt(sum_row_squares(factor))) ** 2
            variances[position] = np.where(squares > noise, squares, 0)
        return variances

    def _compute_objective(self, variances: Array, t: Array) -> Array:
        shrinkage = exponentiate(-t[..., None] * self._rates / 2) ** 2
        return self._basis.log_det + t * self._rates.sum() + (variances * shrinkage).sum(axis=-1)

    def _whiten(self, root: MatrixFactor) -> Array:
        """W with W Wᴴ = Fᴴ S⁻¹ F."""
        return conjugate_transpose(root.inverse @ self._basis.factor)

    def _minimise(self, root: MatrixFactor, spectral: Spectral) -> tuple[Array, Array]:
        rates, d = self._rates, self.dimension
        factors = self._whiten(root).reshape(-1, d, d)
        precisions = sum_row_squares(factors)
        log_det = np.ravel(root.log_det - self._basis.log_det)
        if spectral is REVERSE_KL:
            t = line_search.fit_variances(-rates, precisions, self.bounds)
            terms = precisions * exponentiate(t[:, None] * rates / 2) ** 2
            return t, np.maximum((terms - 1 - t[:, None] * rates).sum(axis=1) + log_det, 0)

        # Regress an estimate of diag log(F⁻¹ S F⁻ᴴ), with the exact trace, on the rates. If S is on the curve
        # or A = αB this is the answer, log(det S / det A) / log(det B / det A), without its division by zero.
        variances = sum_row_squares(self._basis.inverse @ root.factor).reshape(-1, d)
        logs = (np.log(variances) - np.log(precisions)) / 2
        logs += (log_det - logs.sum(axis=1))[:, None] / d
        start = logs @ rates / (rates @ rates)
        if not isinstance(spectral, UserFunction):
            return line_search.minimise_divergence(spectral, rates, factors, start, self.bounds)
        centres, _ = line_search.minimise_divergence(NATURAL, rates, factors, start, self.bounds)
        found = [
            line_search.scan_grid(spectral, rates, *pair, self.bounds) for pair in zip(factors, centres, strict=True)
        ]
        t, value = np.reshape(found, (-1, 2)).T
        return t, value


@dataclass(frozen=True, eq=False)
class GeodesicProjection(Projection):
    """A projection onto a `Geodesic`, with error bounds for a sample covariance of Gaussian rows.

    If the true covariance is on the curve, the error of t has the same distribution wherever on the curve
    that is. Simulating it `draws` times gives bounds that hold at any n, and that allow for the bias of
    the criterion, which for all but the likelihood grows with d/n.

    Examples
    --------
    >>> projection = cg.Geodesic(np.eye(2), np.diag([4, 9])).project(np.diag([2, 3]), "likelihood")
    >>> projection.confidence_interval(n=100).round(1)
    array([0.4, 0.6])
    """

    family: Geodesic = field(repr=False)
    criterion: str | SpectralFunction
    _component_count: int = field(repr=False)

    def standard_error(self, n: int, *, assume_centered: bool = False, draws: int = 2000, seed: int = 0) -> float:
        """Return the standard deviation of t, without the bounds.

        Parameters
        ----------
        n : int
            The number of rows behind S, whose divisor is n.
        assume_centered : bool, default False
            Whether S was computed about a known mean.
        draws, seed : int
            Of the simulation.
        """
        return float(self._simulate_errors(n, assume_centered, draws, seed).std(ddof=1))

    def confidence_interval(
        self, n: int, level: float = 0.95, *, assume_centered: bool = False, draws: int = 2000, seed: int = 0
    ) -> Array:
        """Return (lower, upper) for the true t, on the last axis.

        Parameters
        ----------
        level : float, default 0.95
        n, assume_centered, draws, seed
            As in `standard_error`.
        """
        level = as_confidence_level(level)
        if as_count(draws, "draws", 2) + 1 < 2 / (1 - level):
            raise InputError(f"{draws} draws cannot resolve the tails at level {level}; raise draws")
        errors = self._simulate_errors(n, assume_centered, draws, seed)
        tails = np.quantile(errors, [(1 + level) / 2, (1 - level) / 2], method="weibull")
        t, bounds = np.asarray(self.t)[..., None], self.family.bounds
        # An estimate on a bound may stand for any value beyond it.
        return np.where(t == bounds, bounds, np.clip(t - tails, *bounds))

    def _simulate_errors(self, n: int, assume_centered: bool, draws: int, seed: int) -> Array:
        """Estimates of t = 0, from Wishart matrices in the basis where the curve is diagonal."""
        rates, component_count = self.family._rates, self._component_count
        d, mean_count = len(rates), 0 if assume_centered else 1
        rows = as_count(n, "n", mean_count + (1 if self.criterion == "likelihood" else d)) - mean_count
        draws = as_count(draws, "draws", 2)
        check_memory(64.0 * draws * d, f"{draws} draws", "take fewer")
        curve = Geodesic(np.eye(d), np.diag(np.exp(rates)))
        rng = np.random.default_rng(as_count(seed, "seed", 0))
        if self.criterion == "likelihood":  # it sees only the diagonal
            variances = rng.chisquare(component_count * rows, (draws, d)) / (component_count * n)
            return line_search.fit_variances(rates, variances, curve.bounds)
        errors = []
        for chunk in np.array_split(np.arange(draws), min(draws, 1 + draws * d * d // 10**6)):
            # Bartlett's triangular factor costs the same for any n.
            noise = rng.standard_normal((len(chunk), d, d * component_count))
            factor = np.tril(noise.view(complex) if component_count == 2 else noise)
            pivots = rng.chisquare(component_count * (rows - np.arange(d)), (len(chunk), d))
            factor[:, range(d), range(d)] = np.sqrt(pivots)
            errors.append(curve.project(factor @ conjugate_transpose(factor) / (component_count * n), self.criterion).t)
        return np.concatenate(errors)
