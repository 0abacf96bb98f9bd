"""The fits whose constraints and penalty are operators: starts, closed forms, diagnoses and the local minimum."""

from conegauss.search.operators.minimum import OperatorMinimum
from conegauss.search.operators.runs import OperatorRunner

__all__ = ["OperatorMinimum", "OperatorRunner"]
