"""The model protocol and the affine covariance structures."""

from conegauss.structures.affine import AffineModel
from conegauss.structures.base import CovarianceModel, DataLayout, Structure
from conegauss.structures.dense import DenseModel
from conegauss.structures.entries import Correlation, Pattern, Unstructured
from conegauss.structures.linear import CompoundSymmetry, Fixed, Linear
from conegauss.structures.mixed import RandomEffects
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.structures.toeplitz import Toeplitz
from conegauss.structures.tree import Tree

__all__ = [
    "AffineModel",
    "CompoundSymmetry",
    "Correlation",
    "CovarianceModel",
    "DataLayout",
    "DenseModel",
    "Fixed",
    "Linear",
    "NonlinearModel",
    "Pattern",
    "RandomEffects",
    "Structure",
    "Toeplitz",
    "Tree",
    "Unstructured",
]
