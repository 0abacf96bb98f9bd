"""Structures that compose: sums, products and scalings, and the nonlinear structures that they combine."""

from conegauss.structures.algebra.diagonal import Diagonal, Identity
from conegauss.structures.algebra.factor import Factor
from conegauss.structures.algebra.heterogeneous import Heterogeneous
from conegauss.structures.algebra.kronecker import Kronecker
from conegauss.structures.algebra.matern import Matern
from conegauss.structures.algebra.parametric import Parametric
from conegauss.structures.algebra.serial import Antedependence, Autoregressive
from conegauss.structures.algebra.sums import Sum

__all__ = [
    "Antedependence",
    "Autoregressive",
    "Diagonal",
    "Factor",
    "Heterogeneous",
    "Identity",
    "Kronecker",
    "Matern",
    "Parametric",
    "Sum",
]
