"""The conic IR, and the checked way to solve it. It knows no statistics and imports no solver."""

from conegauss.ir.backend import Backend, Options, backend_names, check_backend
from conegauss.ir.blocks import Block
from conegauss.ir.cones import Cone
from conegauss.ir.program import Program
from conegauss.ir.solution import Claim, Residuals, Solution, Status
from conegauss.ir.solving import solve
from conegauss.ir.standard import Stack, StandardForm

__all__ = [
    "Backend",
    "Block",
    "Claim",
    "Cone",
    "Options",
    "Program",
    "Residuals",
    "Solution",
    "Stack",
    "StandardForm",
    "Status",
    "backend_names",
    "check_backend",
    "solve",
]
