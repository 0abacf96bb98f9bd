"""The data that passes into, through and out of the optimiser."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from conegauss.errors import SolverError
from conegauss.optimize.feasible_set import Duals
from conegauss.utils.arrays import Array


class Termination(StrEnum):
    CONVERGED = "converged"
    ITERATION_LIMIT = "iteration limit"
    LINE_SEARCH_FAILED = "line search failed"
    SUBPROBLEM_FAILED = "subproblem failed"


class Fallback(StrEnum):
    HESSIAN_SHIFT = "hessian shift"
    EIGENVALUE_MODIFICATION = "eigenvalue modification"
    AUGMENTED_LAGRANGIAN = "augmented lagrangian"
    CONIC_SOLVER = "conic solver"
    CONTINUATION = "continuation"
    RESTART = "restart"
    SADDLE_ESCAPE = "saddle escape"


class Start(NamedTuple):
    """A starting `point`, which is moved towards `interior_point` until it is in the objective's domain.

    It need not satisfy the constraints: each step aims at a point that does, and the first full step reaches it.
    `problem_index` selects one of a stack of objectives. A run that is about to converge to `known_minimum`, a
    point and its value or a stack of each, stops there; all runs of one call use that of the first.
    `previous` is the solution of a similar problem, whose duals may be reused.
    """

    point: Array
    interior_point: Array
    is_feasible: bool = False
    problem_index: int = 0
    known_minimum: tuple[Array, Array | float] | None = None
    previous: object = None


class Step(NamedTuple):
    """`is_newton` says that the model had the true Hessian. `solver_error` bounds the error of the model's value."""

    direction: Array
    decrement: float
    slope: float
    is_newton: bool
    duals: Duals = ()
    solver_error: float = 0.0
    factor: Array | None = None

    @property
    def has_active_cone(self) -> bool:
        return any(dual.any() for dual in self.duals[1:])


class StepRequest(NamedTuple):
    """`factor`, if given, is the Cholesky factor of a nearby Hessian, to be reused."""

    point: Array
    value: float
    metric_weight: float
    previous: Step | None
    factor: Array | None
    fallbacks: Counter[Fallback]


@dataclass(eq=False, slots=True)
class OptimizationResult:
    """The end of one run. `step` is its last step, and `error` the backend failure that stopped it, if any."""

    status: Termination
    point: Array
    value: float
    is_feasible: bool
    iterations: int
    fallbacks: Counter[Fallback]
    step: Step | None = None
    error: SolverError | None = None

    @property
    def is_converged(self) -> bool:
        return self.status is Termination.CONVERGED

    @property
    def duals(self) -> Duals:
        return () if self.step is None else self.step.duals
