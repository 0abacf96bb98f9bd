"""One projected Newton step: truncated conjugate gradients in a trust region, then a projected line search."""

from typing import NamedTuple

import numpy as np

from conegauss.composite.program import Evaluation, Iterate
from conegauss.composite.systems import NewtonSystem
from conegauss.optimize.options import OptimizerOptions, get_objective_scale
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import Operator

MAX_CG_ITERATIONS = 200
# The factor by which conjugate gradients reduce the residual far from the solution.
MAX_FORCING_TERM = 0.1
# An unknown is sent to its bound if this fraction of its diagonally scaled gradient step would reach it.
BOUND_CAPTURE_FRACTION = 0.5
# A change of the objective below this is lost in rounding.
ROUNDING = 1e-10
MIN_BACKTRACKING = 0.25
# A step is projected onto the box in at most so many rounds, until clipping would cost this fraction of its decrease.
MAX_PROJECTION_ROUNDS, NEGLIGIBLE_CLIPPING = 4, 0.05
# With singular data the objective falls without bound outside an eigenvalue floor, faster than the augmented term
# rises. So one step may raise the scaled violation of an LMI by at most this.
MAX_VIOLATION_GROWTH = 0.4


class TruncatedStep(NamedTuple):
    direction: Array
    length: float  # in the norm of the preconditioner
    product_count: int
    has_negative_curvature: bool = False


def solve_trust_region(
    apply_hessian: Operator,
    precondition: Operator,
    residual: Array,
    first_direction: Array,
    radius: float,
    tolerance: float,
) -> TruncatedStep:
    """Steihaug's method: stop on the boundary, or when the preconditioned residual is below `tolerance`."""
    step, direction = np.zeros(len(residual)), first_direction
    squared_residual = squared_direction = float(residual @ direction)
    squared_step = cross_product = 0.0
    count = 0
    while count < MAX_CG_ITERATIONS and squared_residual > (tolerance**2 if count else 0):
        image, count = apply_hessian(direction), count + 1
        curvature = float(direction @ image)
        root = np.sqrt(cross_product**2 + squared_direction * max(radius**2 - squared_step, 0.0))
        boundary = (root - cross_product) / squared_direction
        if not curvature * boundary > squared_residual:
            return TruncatedStep(step + boundary * direction, radius, count, curvature <= 0)
        length = squared_residual / curvature
        step += length * direction
        squared_step += length * (2 * cross_product + length * squared_direction)
        residual = residual - length * image
        correction = precondition(residual)
        ratio = float(residual @ correction) / squared_residual
        squared_residual *= ratio
        cross_product = ratio * (cross_product + length * squared_direction)
        squared_direction = squared_residual + ratio**2 * squared_direction
        direction = correction + ratio * direction
    return TruncatedStep(step, squared_step**0.5, count)


class ProjectedModel:
    """The quadratic model of `system` on the box where the L1 term is linear. `error` is its gradient's norm."""

    def __init__(self, system: NewtonSystem) -> None:
        self.system, self.iterate = system, system.iterate
        point, separable = self.iterate.point, system.program.separable
        self.gradient, self.lower, self.upper = separable.select_orthant(point, self.iterate.gradient)
        self.is_free, self.bound_step, self._bound_error = np.ones(len(point), bool), np.zeros(len(point)), 0.0
        if not separable.is_trivial:
            trial = point - BOUND_CAPTURE_FRACTION * self.gradient / system.diagonal
            self.is_free = (trial > self.lower) & (trial < self.upper)
            self.bound_step = np.where(self.is_free, 0, np.clip(trial, self.lower, self.upper) - point)
        self.residual = -self.gradient * self.is_free
        if self.bound_step.any():
            # The free unknowns follow those that move to a bound, which move no further than the model's minimum.
            image = system.apply_hessian(self.bound_step)
            slope, curvature = self.gradient @ self.bound_step, image @ self.bound_step
            fraction = -slope / curvature if curvature > -2 * slope else 1.0
            self._bound_error = float(self.bound_step**2 @ system.diagonal)
            self.bound_step *= fraction
            self.residual -= fraction * image * self.is_free
        self._factorize()
        self.error = float(np.sqrt(abs(self.residual @ self.first_direction) + self._bound_error))

    def _factorize(self) -> None:
        exact = self.system.make_exact_inverse(self.is_free)
        self.is_exact, self.precondition = exact is not None, exact or self.system.make_preconditioner(self.is_free)
        self.first_direction = self.precondition(self.residual)

    @property
    def relative_error(self) -> float:
        """The larger of the error, relative to the objective's rounding error, and the terms' residual."""
        return max(self.error / get_objective_scale(abs(self.iterate.evaluation.value)) ** 0.5, self.iterate.residual)

    def snap_to_bounds(self) -> Iterate:
        """Return the iterate with the unknowns that are within the tolerance of an active bound exactly on it."""
        if not self.bound_step.any():
            return self.iterate
        point = np.select([self.bound_step < 0, self.bound_step > 0], [self.lower, self.upper], self.iterate.point)
        snapped = Iterate(Evaluation(self.system.program, point), self.iterate.multipliers)
        return snapped if snapped.value < np.inf else self.iterate

    def fix_blocked_unknowns(self, direction: Array) -> bool:
        """Fix the free unknowns that are on a bound which `direction` crosses, and return whether there were any."""
        point = self.iterate.point
        is_blocked = self.is_free & np.where(direction < 0, point <= self.lower, point >= self.upper)
        if not is_blocked.any() or not self.residual[~is_blocked].any():
            return False
        self.is_free, self.residual = self.is_free & ~is_blocked, self.residual * ~is_blocked
        self._factorize()
        return True

    def project_direction(self, direction: Array) -> tuple[Array, int]:
        """Return `direction` moved into the box by the least change in the metric, and the number of rounds.

        Clipping one entry of an ill-conditioned Σ is a far longer step than moving it along with its neighbours.
        """
        point, is_free, projected = self.iterate.point, self.is_free, direction
        for count in range(MAX_PROJECTION_ROUNDS + 1):
            trial = point + projected
            excess = (np.clip(trial, self.lower, self.upper) - trial) * is_free
            is_free = is_free & (excess == 0)
            is_negligible = excess**2 @ self.system.diagonal <= NEGLIGIBLE_CLIPPING * -(self.gradient @ projected)
            if is_negligible or count == MAX_PROJECTION_ROUNDS or not self.system.has_exact_preconditioner(is_free):
                break
            projected = (
                projected
                + excess
                - self.system.make_preconditioner(is_free)(self.system.apply_metric(excess) * is_free)
            )
        return projected if self.gradient @ projected < 0 else direction, count

    def solve(self, radius: float, tolerance: float) -> TruncatedStep:
        if self.is_exact and (length := abs(self.residual @ self.first_direction) ** 0.5) <= radius:
            return TruncatedStep(self.first_direction + self.bound_step, float(length), 0)
        precondition = self.system.make_preconditioner(self.is_free) if self.is_exact else self.precondition
        step = solve_trust_region(
            lambda direction: self.system.apply_hessian(direction) * self.is_free,
            precondition,
            self.residual,
            precondition(self.residual) if self.is_exact else self.first_direction,
            radius,
            max(min(MAX_FORCING_TERM, self.error**0.5) * self.error, tolerance),
        )
        return step._replace(direction=step.direction + self.bound_step)

    def search_line(self, direction: Array, options: OptimizerOptions) -> tuple[Iterate | None, float, int]:
        """Return the first acceptable point of the projected ray or None, its step length, and the trial count."""
        iterate, length, count = self.iterate, 1.0, 0
        scale = get_objective_scale(abs(iterate.value))
        while length > options.min_step_length and (direction.any() or not self.error):
            point, count = np.clip(iterate.point + length * direction, self.lower, self.upper), count + 1
            trial = Iterate(Evaluation(self.system.program, point), iterate.multipliers)
            slope, increase = float(self.gradient @ (point - iterate.point)), trial.value - iterate.value
            is_negligible = abs(slope) < ROUNDING * scale and increase < 10 * ROUNDING * scale
            if increase < np.inf and (trial.lmi_violations > iterate.lmi_violations + MAX_VIOLATION_GROWTH).any():
                increase, is_negligible = np.inf, False
            if increase <= options.sufficient_decrease * min(slope, 0.0) or is_negligible:
                return trial, length, count
            factor = -slope / (2 * (increase - slope)) if slope < 0 and increase < np.inf else 0.5
            length *= float(np.clip(factor, MIN_BACKTRACKING, 0.5))
        return None, length, count
