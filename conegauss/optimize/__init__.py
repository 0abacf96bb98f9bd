"""Newton's method for smooth objectives under cone constraints. It imports nothing statistical."""

from conegauss.optimize.conic import ConicSolver
from conegauss.optimize.feasible_set import Duals, FeasibleSet
from conegauss.optimize.newton import minimize
from conegauss.optimize.options import OptimizerOptions
from conegauss.optimize.program import NonlinearProgram, Objective, State
from conegauss.optimize.records import Fallback, OptimizationResult, Start, Termination

__all__ = [
    "ConicSolver",
    "Duals",
    "Fallback",
    "FeasibleSet",
    "NonlinearProgram",
    "Objective",
    "OptimizationResult",
    "OptimizerOptions",
    "Start",
    "State",
    "Termination",
    "minimize",
]
