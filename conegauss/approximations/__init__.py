"""Conic forms of f(x) = log x + 1/x, and their lifting to tr f(X)."""

from conegauss.approximations.base import Approximation
from conegauss.approximations.lifting import Lifted
from conegauss.approximations.rational import Rational
from conegauss.approximations.segments import Segments
from conegauss.approximations.whitening import Whitening

__all__ = ["Approximation", "Lifted", "Rational", "Segments", "Whitening"]
