"""The likelihood and the structures inside a user's own CVXPY, PICOS or Fusion model."""

from conegauss.embedding.exact import SolveResult, likelihood_loss, solve
from conegauss.embedding.structured import Variable, variable
from conegauss.embedding.term import Term, embed

__all__ = ["SolveResult", "Term", "Variable", "embed", "likelihood_loss", "solve", "variable"]
