"""A Newton step as a conic program with a quadratic objective, for a backend to solve."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from conegauss import ir
from conegauss.errors import Argument, SolverError
from conegauss.ir import Block, Program, Status
from conegauss.ir.cones import ConeConstraint, equilibrate
from conegauss.optimize.feasible_set import Duals, FeasibleSet
from conegauss.optimize.polyhedral import solve_active_system
from conegauss.utils.arrays import Array
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import solve_lower

STEP_TOLERANCE = 1e-10
BYTES_PER_COEFFICIENT = 100.0


@dataclass
class ConicSolver:
    """The user's choice of backend. `used_backends` records those that were called."""

    backend: Any = "auto"
    options: dict[str, Any] | None = None
    used_backends: dict[str, None] = field(default_factory=dict)

    def solve(self, program: Program, purpose: str, tolerance: float) -> ir.Solution:
        """Return an optimal or nearly optimal solution, or a certificate of infeasibility; else raise SolverError."""
        solution = ir.solve(program, self.backend, self.options, tolerance=tolerance)
        self.used_backends[solution.backend] = None
        if solution.status in (Status.OPTIMAL, Status.INACCURATE, Status.INFEASIBLE):
            return solution
        is_stopped = solution.status is Status.STOPPED
        remedy = t"raise its limits with {Argument('backend_options')}" if is_stopped else t"try another backend"
        raise SolverError(
            t"{solution.backend} did not solve {purpose}: its status is {solution.native_status!r}; {remedy}",
            solution.native_status,
        )

    def solve_step(
        self, factor: Array, gradient: Array, point: Array, feasible_set: FeasibleSet
    ) -> tuple[Array, Duals, float] | None:
        """Return the result of `solve_conic_step`. A subclass may add constraints that a `FeasibleSet` cannot hold."""
        return solve_conic_step(factor, gradient, point, feasible_set, self)


def solve_conic_step(
    factor: Array, gradient: Array, point: Array, feasible_set: FeasibleSet, solver: ConicSolver
) -> tuple[Array, Duals, float] | None:
    """Return the step, its duals and the solver's error in the model's value; None if the constraints are infeasible.

    The unknown is `factor.T @ step` divided by its expected length, so the quadratic term is the identity and the
    solver's tolerance is relative to the step.
    """
    check_memory(
        BYTES_PER_COEFFICIENT * len(point) * sum(len(constraint.offset) for constraint in feasible_set),
        "a conic step under these constraints",
        "use a structure with fewer parameters, or constrain a smaller block",
    )
    cost = solve_lower(factor, gradient)
    whitened = [c.replace_rows(solve_lower(factor, c.matrix.T).T, c.compute_slack(point)) for c in feasible_set]
    distances = [-c.compute_margin(0 * point) / (np.abs(c.matrix).max(initial=0) or 1) for c in whitened]
    length = max(float(np.linalg.norm(cost)), *distances, 1e-12)
    scalings = [equilibrate(c.cone, np.column_stack([length * c.matrix, c.offset])) for c in whitened]
    scaled = [s.apply(c.replace_rows(length * c.matrix, c.offset)) for c, s in zip(whitened, scalings, strict=True)]
    blocks = tuple(Block(c.name, c.cone, c.matrix, c.offset, c.order) for c in scaled if len(c.offset))
    program = Program(cost / length, blocks, sparse.eye_array(len(point), format="csr"))
    solution = solver.solve(program, "a Newton step", STEP_TOLERANCE)
    if solution.status is Status.INFEASIBLE:
        return None
    y, error = solution.x, max(solution.residuals)
    duals = [np.empty(0)] * (len(scaled) - len(blocks)) + list(solution.duals)
    if feasible_set:
        active = duals[0] > scaled[0].compute_slack(y)
        duals[0] = np.where(active, duals[0], 0)
        if not feasible_set.cones and (exact := _solve_on_active_set(program.cost, scaled[0], active)) is not None:
            y, duals[0], error = *exact, 0.0
    unscaled = tuple(length**2 * scaling.unscale_dual(dual) for dual, scaling in zip(duals, scalings, strict=True))
    return solve_lower(factor, length * y, transposed=True), unscaled, length**2 * error


def _solve_on_active_set(cost: Array, linear: ConeConstraint, active: Array) -> tuple[Array, Array] | None:
    """Return the exact solution and duals with the `active` rows as equalities, if that is optimal."""
    duals, y = np.zeros(len(active)), -cost
    if active.any():
        normals = linear.matrix[active].T
        if (active_duals := solve_active_system(normals, -linear.compute_slack(y)[active])) is None:
            return None
        duals[active], y = active_duals, y + normals @ active_duals
    return (y, duals) if linear.compute_margin(y) > -1e-13 else None
