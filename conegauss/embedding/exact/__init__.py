"""The exact likelihood in a CVXPY problem."""

from conegauss.embedding.exact.loss import likelihood_loss
from conegauss.embedding.exact.solving import SolveResult, solve

__all__ = ["SolveResult", "likelihood_loss", "solve"]
