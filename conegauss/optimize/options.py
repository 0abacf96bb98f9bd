"""The settings of the optimiser."""

from dataclasses import dataclass

from conegauss.utils.arrays import Array
from conegauss.utils.elementwise import maximum


@dataclass(frozen=True, slots=True)
class OptimizerOptions:
    """A decrement is the squared length of a step in the quadratic model's metric: twice the predicted decrease."""

    # Termination. `tolerance` is the error that may remain for each unknown, in the objective's metric.
    tolerance: float = 1e-9
    max_iterations: int = 1000  # for one start, over all its runs
    max_run_iterations: int = 80  # for one run, after which the caller may precondition and restart
    max_infeasible_iterations: int = 20
    verbose: bool = False
    # Convergence is extrapolated, or a stall accepted, only below this decrement.
    asymptotic_decrement: float = 1e-6
    # A decrement below `noise_decrement` that falls by less than `stall_ratio` is rounding error.
    noise_decrement: float = 1e-10
    stall_ratio: float = 0.9
    max_stalls: int = 2

    # Line search. A decrease below `negligible_decrement` is lost in rounding, so such a step is not tested.
    sufficient_decrease: float = 0.01
    violation_penalty: float = 100.0
    negligible_decrement: float = 1e-8
    negligible_increase: float = 1e-6
    backtracking_range: tuple[float, float] = (0.1, 0.5)
    min_step_length: float = 1e-12
    # A run that backtracks after this many iterations is in a curved valley. Earlier curves would skip over minima.
    min_retraction_iterations: int = 5

    # The weight of the metric in the quadratic model decays by one of these factors in each iteration.
    # A weight of exactly one half can make the model singular.
    full_step_decay: float = 0.55
    short_step_decay: float = 0.25
    min_metric_weight: float = 0.05

    # A factorisation of at least this order is reused while the steps are small and shrink fast.
    min_reuse_order: int = 48
    max_reuse_decrement: float = 2e-3
    max_reuse_ratio: float = 0.04

    # A run stops early if a step this small lands within this fraction of its decrement from a known minimum.
    max_capture_decrement: float = 1e-2
    capture_ratio: float = 0.1

    # The multiples of the metric that are tried in turn as shifts of an indefinite Hessian.
    hessian_shifts: tuple[float, ...] = (0.003, 0.01, 0.03, 0.1, 0.25, 0.5, 1.0, 1.5, 2.0)
    # The curvature that is added across active constraints, relative to the metric.
    active_constraint_weight: float = 1e3

    def get_converged_decrement(self, size: int) -> float:
        """Return the decrement that leaves an error of `tolerance` for each of `size` unknowns."""
        return self.tolerance**2 * max(size, 10)


def get_objective_scale[Value: (float, Array)](value: Value) -> Value:
    """Return the factor for tolerances on an objective of this `value`, whose rounding error grows with it."""
    return maximum(value / 300, 1.0)
