"""The CVXPY atom of the likelihood. This module imports CVXPY."""

from functools import cached_property
from typing import Any

import numpy as np
from cvxpy.atoms.atom import Atom
from scipy import sparse

from conegauss.data.blocks import SampleBlocks, build_blocks
from conegauss.data.sample import Sample
from conegauss.objectives import make_likelihood
from conegauss.results.base import convert_restricted_objective
from conegauss.structures import DenseModel
from conegauss.utils.arrays import Array, symmetrize
from conegauss.utils.linalg import try_cholesky


class LikelihoodLoss(Atom):
    """L of its one argument. `solve` adds the `structure_constraints` to the problem."""

    _allow_complex = True

    def __init__(self, matrix: Any, sample: Sample, structure_constraints: list[Any]) -> None:
        self.sample, self.structure_constraints = sample, structure_constraints
        super().__init__(matrix)

    @cached_property
    def blocks(self) -> SampleBlocks | None:
        return None if self.sample.rows is None else build_blocks(self.sample)

    @cached_property
    def conversion(self) -> tuple[float, float]:
        """The factor and the constant that take L of `sample` to `Fit.objective`. Only complete REML needs them."""
        sample = self.sample
        if not (sample.reml and sample.n and sample.rows is None):
            return 1.0, 0.0
        constant = convert_restricted_objective(0.0, sample.n, sample.dimension)
        return convert_restricted_objective(1.0, sample.n, 0), constant

    def get_data(self) -> Any:
        return [self.sample, self.structure_constraints]

    def name(self) -> str:
        return f"likelihood_loss({self.args[0].name()}; minimise it with conegauss.solve)"

    def numeric(self, values: list[Any]) -> Array:
        matrix = symmetrize(values[0].toarray() if sparse.issparse(values[0]) else np.asarray(values[0]))
        if try_cholesky(matrix) is None:
            return np.array(np.inf)
        model = DenseModel(matrix[None], (), self.sample.is_complex or np.iscomplexobj(matrix))
        factor, constant = self.conversion
        return np.array(factor * make_likelihood(self.sample, self.blocks, model).compute_value(np.ones(1)) + constant)

    def shape_from_args(self) -> tuple[int, ...]:
        return ()

    def sign_from_args(self) -> tuple[bool, bool]:
        return False, False

    def _has_property(self, idx: Any = None) -> bool:
        """L is not convex, concave, monotone or complex."""
        return False

    is_atom_convex = is_atom_concave = is_incr = is_decr = is_complex = is_imag = _has_property

    def _grad(self, values: list[Any]) -> list[None]:
        return [None]
