"""What a solver claims, and what is left of the claim once it has been checked."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from conegauss.utils.arrays import Array


class Status(StrEnum):
    OPTIMAL = "optimal"
    INACCURATE = "inaccurate"  # a point near the optimum that misses the tolerance
    INFEASIBLE = "infeasible"
    UNBOUNDED = "unbounded"
    STOPPED = "stopped"  # by a limit on time or iterations
    FAILED = "failed"


class Residuals(NamedTuple):
    """Relative errors in feasibility, dual feasibility and the duality gap; infinite without a point."""

    primal: float
    dual: float
    gap: float


@dataclass(frozen=True, eq=False)
class Claim:
    """A backend's unchecked answer for a `StandardForm`.

    `x` is the point (the ray if unbounded) and `y` the dual (the certificate if infeasible); either is
    None where the solver gave none. `solve_time` is the seconds spent inside the solver. `tolerance` is
    the one that the solver worked to, if the user's options may have changed it.
    """

    status: Status
    native_status: str
    x: Array | None = None
    y: Array | None = None
    iterations: int = 0
    solve_time: float = 0.0
    tolerance: float = 0.0


@dataclass(frozen=True, eq=False)
class Solution:
    """A checked answer for a `Program`.

    `duals` has one packed array per block; they are a Farkas certificate if the status is INFEASIBLE, and
    `x` is an improving ray if it is UNBOUNDED. What the solver did not give is filled with NaN.
    """

    status: Status
    native_status: str
    backend: str
    x: Array = field(repr=False)
    duals: tuple[Array, ...] = field(repr=False)
    objective: float
    residuals: Residuals
    iterations: int
    setup_time: float
    solve_time: float
