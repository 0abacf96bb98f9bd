"""The scaling of each term by the objective's metric, which makes one weight σ suit all terms in any units."""

from functools import cached_property

import numpy as np

from conegauss.composite.preconditioners import factor_with_ridge
from conegauss.composite.program import Evaluation, Scalings
from conegauss.composite.projections import Congruence
from conegauss.constraints.terms import ELEMENTWISE_KINDS, MATRIX_KINDS, Term, as_square
from conegauss.ir import Cone
from conegauss.utils.arrays import Array, conjugate_transpose, draw_standard_normal, symmetrize
from conegauss.utils.linalg import get_diagonal, invert_lower, solve_lower, try_cholesky

PROBE_COUNT = 6
# A row whose standard deviation is below this fraction of its terms is constant.
CONSTANT_ROW_RATIO = 1e-12
# The Jacobian of a nonlinear model can vanish at a point, so a row's standard deviation is at least this fraction.
MIN_NONLINEAR_RATIO = 1e-2
# The least squared Cholesky pivot of a whitening matrix, relative to its diagonal entry.
MIN_PIVOT_RATIO = 1e-13


class TermScaler:
    """The variance of a row is its mean square change under steps whose covariance is the inverse of the metric."""

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation, self.program = evaluation, evaluation.program

    @cached_property
    def _probe_changes(self) -> Array:
        """(k, columns): changes of the values, whose squares add up to their variances."""
        model, rng = self.program.model, np.random.default_rng(0)
        if (coordinates := self.program.coordinates) is not None:
            # With missing values only the observed blocks of Σ need be definite, hence the ridge.
            factor = factor_with_ridge(self.evaluation.covariance)
            noises = (draw_standard_normal(rng, factor.shape, model.is_complex) for _ in range(PROBE_COUNT))
            matrices = (symmetrize(factor @ noise @ conjugate_transpose(factor)) for noise in noises)
            steps = (
                np.array([coordinates.read_entries(matrix)[coordinates.positions] for matrix in matrices])
                / PROBE_COUNT**0.5
            )
        else:
            size = model.parameter_count
            noise = (
                np.eye(size) if self.program.is_direct else rng.standard_normal((size, PROBE_COUNT)) / PROBE_COUNT**0.5
            )
            steps = solve_lower(factor_with_ridge(self.evaluation.fisher_matrix), noise, transposed=True).T
        padding = np.zeros((len(steps), self.program.size - model.parameter_count))
        return self.evaluation.graph_point.apply(np.hstack([steps, padding]))

    @cached_property
    def _radial_change(self) -> Array:
        """The change of the values as Σ grows in proportion."""
        return self.evaluation.graph_point.apply(np.zeros(self.program.size), self.evaluation.covariance)

    def compute_variances(self, term: Term) -> Array:
        """Return the variance of each row, or 0 if θ does not change it."""
        variances = (np.abs(term.apply(self._probe_changes)) ** 2).sum(axis=0)
        magnitudes = term.compute_magnitudes(self.evaluation.graph_point)
        variances *= variances > (CONSTANT_ROW_RATIO * magnitudes) ** 2
        is_affine = self.program.model.is_affine
        return (
            variances
            if is_affine or not variances.any()
            else np.maximum(variances, (MIN_NONLINEAR_RATIO * magnitudes) ** 2)
        )

    def find_whitening(self, term: Term) -> Congruence | None:
        """Return the congruence that takes the linear part of an LMI at Σ to ±I, if that part is definite."""
        if term.kind is not Cone.PSD or not self.program.graph.is_linear:
            return None
        linear_part = symmetrize(as_square(term.apply(self._radial_change)))
        magnitudes = get_diagonal(as_square(abs(term.rows.matrix) @ np.abs(self._radial_change)))
        factor = try_cholesky(linear_part * np.sign(linear_part[0, 0].real))
        if factor is None or (get_diagonal(factor) ** 2 < MIN_PIVOT_RATIO * magnitudes).any():
            return None
        return Congruence(invert_lower(factor), factor)


def _scale_by_variances(term: Term, variances: Array, fallback: Array | float) -> Array | Congruence:
    """Return a scaling that preserves the term's set. Constant rows have the variance `fallback`."""
    if term.kind in ELEMENTWISE_KINDS:
        return 1 / np.where(variances > 0, variances, fallback)
    typical = variances[variances > 0].mean() if (variances > 0).any() else np.max(fallback)
    if term.kind not in MATRIX_KINDS:
        return np.full(len(variances), 1 / typical)
    if term.kind is not Cone.PSD or not variances.any():
        return Congruence(typical**-0.25, typical**0.25)
    # Symmetric equilibration gives each row of the matrix a mean variance of 1.
    table, weights = as_square(variances), np.full(len(as_square(variances)), typical**-0.5)
    for _ in range(8):
        means = weights * (table @ weights) / len(table)
        weights /= np.sqrt(np.where(means > 0, means, 1))
    return Congruence(np.diag(weights**0.5), np.diag(weights**-0.5))


def _compute_squared_norm(scaling: Array | Congruence, change: Array) -> float:
    if isinstance(scaling, Congruence):
        return float(np.linalg.norm(scaling.scale(as_square(change))) ** 2)
    return float(scaling @ np.abs(change) ** 2)


def compute_scalings(evaluation: Evaluation) -> Scalings:
    """Scale the terms at this point. A scalar gets the curvature that the terms would give it if all were active."""
    program, scaler = evaluation.program, TermScaler(evaluation)
    scalar_count = len(program.graph.scalars)
    if not program.terms:
        return Scalings([], np.ones(scalar_count))
    unit_steps = np.eye(scalar_count, program.size, program.model.parameter_count)
    scalar_changes = evaluation.graph_point.apply(unit_steps) if scalar_count else ()
    whitenings = [scaler.find_whitening(term) for term in program.terms]
    variances = [
        None if w else scaler.compute_variances(term) for term, w in zip(program.terms, whitenings, strict=True)
    ]
    curvatures = np.zeros(scalar_count)
    for term, whitening, variance in zip(program.terms, whitenings, variances, strict=True) if scalar_count else ():
        if whitening or variance.any():  # type: ignore[union-attr]
            scaling = whitening or _scale_by_variances(term, variance, np.inf)  # type: ignore[arg-type]
            curvatures += [_compute_squared_norm(scaling, term.apply(change)) for change in scalar_changes]
    scalars = evaluation.point[program.model.parameter_count :]
    curvatures = np.where(curvatures > 0, curvatures, 1 / np.where(scalars != 0, scalars, 1) ** 2)
    scalings: list[Array | Congruence] = []
    for term, whitening, variance in zip(program.terms, whitenings, variances, strict=True):
        if variance is None:
            scalings.append(whitening)  # type: ignore[arg-type]
            continue
        if scalar_count:
            variance = variance + 1 / curvatures @ np.abs(term.apply(np.asarray(scalar_changes))) ** 2
        magnitudes = term.compute_magnitudes(evaluation.graph_point)
        scalings.append(_scale_by_variances(term, variance, np.where(magnitudes > 0, magnitudes, 1) ** 2))
    return Scalings(scalings, curvatures)
