"""A smooth objective plus constraints and penalties that are operators, with no dense rows."""

from conegauss.composite.multipliers import CompositeResult, CompositeStatus, solve_composite
from conegauss.composite.program import CompositeProgram, Evaluation

__all__ = ["CompositeProgram", "CompositeResult", "CompositeStatus", "Evaluation", "solve_composite"]
