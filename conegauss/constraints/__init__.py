"""The symbolic covariance that users write constraints and penalties on."""

from conegauss.constraints.expression import Constraint, Expression
from conegauss.constraints.norms import condition_number, norm
from conegauss.constraints.penalties import Penalty
from conegauss.constraints.variables import Covariance, Scalar

__all__ = ["Constraint", "Covariance", "Expression", "Penalty", "Scalar", "condition_number", "norm"]
