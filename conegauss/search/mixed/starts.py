"""Starting points for the fast likelihoods of variance components."""

import numpy as np

from conegauss.data.sample import Sample
from conegauss.objectives.components import ComponentLikelihood, WoodburyLikelihood
from conegauss.objectives.components.selection import Components
from conegauss.structures.algebra.starts import generate_starts
from conegauss.structures.mixed.random_effects import RandomEffectsModel
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.linalg import get_diagonal, standardize

# The logarithms of the ratio of the structured variance to the independent one that are scanned for starts.
FINE_RATIOS, COARSE_RATIOS = np.r_[-np.inf, np.linspace(-5.5, 12.5, 13), np.inf], np.array([-1.0, 1.5, 4.0])
NEGLIGIBLE_NOISE_RATIOS = np.array([7.0, 8.0])
# The fine scan is made up to this many values, and for any number if it costs little beside the rest of the fit.
MAX_FINE_SCAN_VALUES = 500
# The profile is analytic within π of the real log ratios, so these nodes interpolate it to rounding error.
CHEBYSHEV_OFFSETS = 0.3 * np.cos(np.pi * (np.arange(11) + 0.5) / 11)
# They are centred by the interpolant through this many ratios of the scan, and moved if they miss the minimum.
WINDOW_SIZE, MAX_INTERPOLATIONS = 5, 3
# The interpolant is exact if its last coefficient is this small beside its curvature.
INTERPOLATION_STEPS, INTERPOLATION_TOLERANCE = 6, 1e-8
# With more than two parameters, random starts are added unless there are this many rows for each parameter.
MIN_ROWS_PER_PARAMETER, RANDOM_START_COUNT = 4, 4
RANDOM_LOG_SPREAD = 2.5


class ComponentStarts:
    """Starts that divide `variance` among the terms: the local minima of a scan, then random shares.

    `solution` is a point and its objective, if the scan has located its only minimum to rounding error.
    """

    def __init__(self, objective: ComponentLikelihood, variance: float, components: Components, sample: Sample) -> None:
        self.objective, self.variance, self.components, self.sample = objective, variance, components, sample
        self.solution: tuple[Array, float] | None = None
        model = objective.model.linearize(np.empty(0))
        self.parameter_count, self.is_homogeneous = model.parameter_count, not model.has_offset
        self.is_scanned = self.parameter_count == 1 + self.is_homogeneous
        # Each term at a mean variance of 1. The last entry belongs to the known terms.
        independent, structured = np.zeros((2, self.parameter_count + 1))
        for index, diagonal in components.diagonals:
            independent[index] = 1 / diagonal.mean()
        for index, matrix in components.matrices:
            structured[index] = 1 / get_diagonal(matrix).mean()
        for index, tree in components.trees:
            structured[index] = 1 / tree.leaf_depths.mean()
        self.effect_centers = [(part, term, _find_effect_center(term)) for part, term in components.effects]
        for part, term, center in self.effect_centers:
            unit = term.effects.estimate_parameters(center) if term.effects.is_unstructured else None
            structured[part] = (
                generate_starts(term.effects, center, 1, np.random.default_rng(0)) if unit is None else unit
            )
        self.independent, self.structured = independent[:-1], structured[:-1]
        self.factor_blocks = [
            (part, term.effects, np.linalg.cholesky(center))
            for part, term, center in self.effect_centers
            if term.constraints and term.effects.is_unstructured
        ]
        is_nonnegative = np.zeros(self.parameter_count, bool) if model.bounds is None else model.bounds[0] == 0
        for part, _, _ in self.factor_blocks:
            is_nonnegative[part] = True
        if len(self.factor_blocks) != len(model.constraints) or not is_nonnegative.all():
            self.factor_blocks = []

    def _take_em_step(self, theta: Array) -> Array:
        """Return θ with each unstructured G at G − G ∇G G, which finds effects of very different scales."""
        gradient, theta = self.objective.compute_gradient(theta)[0], theta.copy()
        for part, effects, _ in self.factor_blocks:
            basis, covariance = effects.compute_dense_basis(), effects.compute_matrix(theta[part])
            slope = effects.apply(gradient[part] / (np.abs(basis) ** 2).sum(axis=(1, 2)))
            theta[part] = effects.estimate_parameters(covariance - covariance @ slope @ covariance)
        return theta

    def _rescale(self, points: Array) -> tuple[Array, Array]:
        """Return n times the objective at the best multiple of each point, and that factor; 1 if a term is known."""
        log_dets, quadratics = self.objective.split_values(points)
        if not self.is_homogeneous:
            return log_dets + quadratics, np.ones(len(points))
        count = (self.sample.value_count or 0) - self.sample.reml * self.sample.coefficient_count
        return log_dets + count * (1 + np.log(quadratics / count)), quadratics / count

    def _mix(self, log_ratios: Array) -> Array:
        shares = 1 / (1 + np.exp(np.multiply.outer(log_ratios, [-1, 1])))
        return self.variance * shares @ np.array([self.structured, self.independent])

    def favors_no_noise(self) -> bool:
        """Return whether the objective still falls where the independent terms hold a negligible share."""
        values = self._rescale(self._mix(NEGLIGIBLE_NOISE_RATIOS))[0]
        return bool(values[1] < values[0])

    def _scan(self) -> list[Array]:
        """Return the local minima over the ratios, best first."""
        is_vectorized = all(block.operator.is_vectorized for block in self.objective.blocks)
        is_fine = is_vectorized or self.components.matrices or (self.sample.value_count or 0) <= MAX_FINE_SCAN_VALUES
        log_ratios = FINE_RATIOS if is_fine else COARSE_RATIOS
        if self.is_homogeneous and not (self.independent.any() and self.structured.any()):
            log_ratios = np.zeros(1)
        values, factors = self._rescale(points := self._mix(log_ratios))
        padded = np.concatenate([[np.inf], values, [np.inf]])
        minima, starts = np.flatnonzero((values < padded[:-2]) & (values <= padded[2:])), []
        for index in minima[values[minima].argsort()]:
            starts.append(points[index] * factors[index])
            first = min(max(index - WINDOW_SIZE // 2, 1), len(values) - WINDOW_SIZE - 1)
            window = slice(first, first + WINDOW_SIZE)
            is_inner = 1 < index < len(values) - 2 and np.isfinite(values[window]).all()
            if not (is_vectorized and self.is_homogeneous and self.parameter_count == 2 and is_inner):
                continue
            # Towards either end the profile is linear in the smaller share, and so in this variable.
            position = _minimize_interpolant(np.tanh((log_ratios[window] - log_ratios[index]) / 2), values[window])[0]
            center = log_ratios[index] + 2 * np.arctanh(position)
            for _ in range(MAX_INTERPOLATIONS):
                local_values, local_factors = self._rescale(self._mix(center + CHEBYSHEV_OFFSETS))
                if not np.isfinite(local_values).all():
                    break
                offset, weights, is_exact = _minimize_interpolant(CHEBYSHEV_OFFSETS, local_values)
                starts[-1] = self._mix(np.array([center + offset]))[0] * (weights @ local_factors)
                if is_exact:
                    value = local_values[0] + weights @ (local_values - local_values[0])
                    self.solution = (starts[-1], value / self.objective.total_weight) if len(minima) == 1 else None
                if is_exact or abs(offset) < CHEBYSHEV_OFFSETS[1]:
                    break
                center += 1.8 * offset  # the next nodes still contain this point
        return starts

    def __call__(self, count: int | None, rng: np.random.Generator) -> Array:
        points, p = self._scan()[:count], self.parameter_count
        points = points if self.is_scanned or not self.factor_blocks else list(map(self._take_em_step, points))
        if count is None:
            assert self.sample.rows is not None
            count = len(points) + RANDOM_START_COUNT * (
                p > 1 and not self.is_scanned and len(self.sample.rows) < MIN_ROWS_PER_PARAMETER * p
            )
        if points and (extra := count - len(points)):
            factors = self.variance * np.exp(RANDOM_LOG_SPREAD * rng.standard_normal((extra, p)) - 1)
            random = (self.independent + self.structured) * factors
            for part, term, center in self.effect_centers:
                if term.parameter_count and not term.has_offset:
                    random[:, part] = _draw_effects(term, center, extra, rng) * factors[:, part.start, None]
                elif term.parameter_count:
                    random[:, part] = generate_starts(term.effects, center, extra + 1, rng)[1:]
            points += list(random * self._rescale(random)[1][:, None])
        return np.reshape(points, (-1, p))


def _minimize_interpolant(nodes: Array, values: Array) -> tuple[float, Array, bool]:
    """Return the minimiser of the polynomial through `values`, their weights there, and whether it has converged."""
    middle, radius, powers = (nodes[0] + nodes[-1]) / 2, abs(nodes[0] - nodes[-1]) / 2, np.arange(len(nodes))
    scaled = (nodes - middle) / radius
    transform, position = np.linalg.inv(scaled[:, None] ** powers), scaled[values.argmin()]
    coefficients = transform @ (values - values.min())
    slope = (coefficients * powers)[1:]
    curvature, step = (slope * powers[:-1])[1:], np.inf
    for _ in range(INTERPOLATION_STEPS):
        monomials = position**powers
        if (second := curvature @ monomials[:-2]) > 0:
            step = slope @ monomials[:-1] / second
            position = min(max(position - step, -1.0), 1.0)
    is_exact = abs(step) < INTERPOLATION_TOLERANCE and abs(coefficients[-1]) < INTERPOLATION_TOLERANCE * second
    return middle + radius * position, position**powers @ transform, is_exact


def _find_effect_center(term: RandomEffectsModel) -> Array:
    """Return the G that gives a mean variance of 1. If G is unstructured, it does not depend on the coding of Z."""
    q = term.effects.dimension
    loadings = term.loadings.reshape(-1, q)
    gram = conjugate_transpose(loadings) @ loadings * (q / max(int(loadings.any(axis=1).sum()), 1))
    squares = np.where(get_diagonal(gram) > 0, get_diagonal(gram), 1)
    if not term.effects.is_unstructured:
        return np.diag(1 / squares).astype(gram.dtype)
    # A general inverse of a nearly singular matrix is too far from symmetric to have a Cholesky factor.
    values, vectors = np.linalg.eigh(standardize(gram, squares))
    return standardize(vectors / (np.maximum(values, 0) + 1e-12) @ conjugate_transpose(vectors), squares)


def _draw_effects(term: RandomEffectsModel, center: Array, count: int, rng: np.random.Generator) -> Array:
    """Return (count, p) random parameters of G, around `center`."""
    effects, q = term.effects, term.effects.dimension
    if not effects.is_unstructured:
        return generate_starts(effects, center, count + 1, rng)[1:]
    roots = np.linalg.cholesky(center) @ (
        rng.standard_normal((count, q, q)) * np.exp(rng.standard_normal((count, 1, q)))
    )
    return np.asarray(effects.estimate_parameters(roots @ conjugate_transpose(roots)))


class WoodburyStarts:
    """The estimate of a few EM steps, then random changes of it."""

    def __init__(self, objective: WoodburyLikelihood, sample: Sample) -> None:
        self.objective, self.sample = objective, sample

    def __call__(self, count: int | None, rng: np.random.Generator) -> Array:
        objective = self.objective
        effect_covariance, unique = objective.estimate_components(self.sample.variances)
        points = np.empty((count or 1, objective.model.parameter_count))
        points[:, objective.effect_slice] = generate_starts(
            objective.effects.effects, effect_covariance, len(points), rng
        )
        points[:, objective.variance_slice] = objective.variances.compute_scales(unique)
        points[1:, objective.variance_slice] *= np.exp(rng.standard_normal(points[1:, objective.variance_slice].shape))
        return points
