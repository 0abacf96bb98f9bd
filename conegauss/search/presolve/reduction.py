"""A constrained model in the optimiser's form: equalities eliminated, and the other constraints as dense rows."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from conegauss.constraints.canonicalization import CanonicalConstraint
from conegauss.constraints.constrained_model import ConstrainedModel
from conegauss.errors import InfeasibleError
from conegauss.ir.cones import Cone, ConeConstraint, scale_rows
from conegauss.optimize import Duals, FeasibleSet
from conegauss.optimize.presolve import AffineMap, InconsistentEqualitiesError, eliminate_equalities
from conegauss.search.presolve.reduced_model import ReducedModel
from conegauss.utils.arrays import Array
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import find_distinct_rows

# The bytes for each coefficient of a dense constraint, with its working copies.
LMI_BYTES, ROW_BYTES = 80.0, 32.0


class ScaledBlock:
    """One block of constraints on θ, dense and scaled. Of equal linear rows, only the first is kept.

    If the block holds only the model's bounds, `bounded` is the parameter of each row.
    """

    bounded: Array | None = None

    def __init__(self, group: list[CanonicalConstraint], scales: Array) -> None:
        first, parts = group[0], [constraint.matrix for constraint in group]
        offset = np.concatenate([constraint.offset for constraint in group])
        if first.name == "bounds" and first.row_names and len(group) == 1:
            self._scale_bounds(first, scales)
            return
        is_sparse = any(map(sparse.issparse, parts))
        matrix: Any = sparse.vstack(list(map(sparse.csr_array, parts)), format="csr") if is_sparse else np.vstack(parts)
        self.row_index = np.arange(len(offset))
        if first.cone.is_polyhedral and not (len(group) == 1 and first.row_names):
            distinct, self.row_index = find_distinct_rows(matrix, offset)
            matrix, offset = matrix[distinct], offset[distinct]
        check_memory(
            (LMI_BYTES if first.cone is Cone.PSD else ROW_BYTES) * len(offset) * len(scales),
            f"{len(offset)} constraint rows on {len(scales)} parameters",
            "constrain fewer entries or a smaller block, or use a structure with fewer parameters",
        )
        matrix = matrix.toarray() if is_sparse else matrix
        norms = np.sqrt(matrix**2 @ scales**2)
        norms = np.maximum(norms, np.abs(offset) * (first.cone is Cone.PSD or norms == 0))
        self.scaling = scale_rows(first.cone, first.order, norms)
        self.constraint = self.scaling.apply(first.replace_rows(matrix, offset))

    def _scale_bounds(self, bounds: CanonicalConstraint, scales: Array) -> None:
        """Each row has one entry, so the dense matrix is written but never scanned."""
        shape, self.row_index, self.bounded = bounds.matrix.shape, np.arange(len(bounds.offset)), bounds.matrix.indices
        check_memory(8.0 * shape[0] * shape[1], f"the bounds of {shape[1]} parameters", "use fewer parameters")
        self.scaling, matrix = scale_rows(bounds.cone, 1, scales[self.bounded]), np.zeros(shape)
        matrix[self.row_index, self.bounded] = bounds.matrix.data * self.scaling.factor
        self.constraint = bounds.replace_rows(matrix, bounds.offset * self.scaling.factor)

    def expand_dual(self, dual: Array) -> Array:
        """Return the dual of the original rows. Equal rows share theirs evenly."""
        return (self.scaling.unscale_dual(dual) / np.bincount(self.row_index))[self.row_index]


class Reduction:
    """`model` and `feasible_set` are over φ, the `free` parameters; `mapping` takes φ to θ if there are equalities."""

    def __init__(self, constrained: ConstrainedModel, variances: Array) -> None:
        self.constrained, self.model = constrained, constrained.model
        self.mapping: AffineMap | None = None
        self.free: Array | slice = slice(None)
        self.feasible_set = FeasibleSet()
        self.blocks: list[ScaledBlock] = []
        self.linear_block: ScaledBlock | None = None
        if not constrained.groups:
            return
        scales = self.model.compute_scales(variances)
        self.blocks = blocks = [ScaledBlock(group, scales) for group in constrained.groups]
        if (equalities := blocks[0].constraint).cone is Cone.ZERO:
            try:
                self.mapping, self.free = eliminate_equalities(equalities.matrix, equalities.offset, scales)
            except InconsistentEqualitiesError as error:
                raise self._make_infeasible_error({0: error.row_mask}) from None
            self.model, blocks = ReducedModel(constrained.affine_model, self.mapping, self.free), blocks[1:]
        reduced = [b.constraint if self.mapping is None else self.mapping.substitute(b.constraint) for b in blocks]
        if blocks and reduced[0].cone is Cone.NONNEGATIVE:
            self.linear_block = blocks[0]
            self.feasible_set = FeasibleSet(self._drop_constant_rows(blocks[0], reduced[0]), tuple(reduced[1:]))
        elif blocks:
            no_rows = ConeConstraint("", Cone.NONNEGATIVE, np.empty((0, self.model.parameter_count)), np.empty(0))
            self.feasible_set = FeasibleSet(no_rows, tuple(reduced))

    def _drop_constant_rows(self, block: ScaledBlock, reduced: ConeConstraint) -> ConeConstraint:
        """Check and remove the inequalities that involve no free parameter."""
        terms = np.abs(block.constraint.offset)
        if self.mapping is None and block.bounded is not None:
            self.is_variable_row: Array = np.ones(len(terms), bool)
        elif self.mapping is None:
            self.is_variable_row = np.count_nonzero(reduced.matrix, axis=1) > 0
        else:
            magnitudes = np.abs(block.constraint.matrix)
            self.is_variable_row = (np.abs(reduced.matrix) > 1e-13 * (magnitudes @ abs(self.mapping.basis))).any(axis=1)
            terms = terms + magnitudes @ np.abs(self.mapping.origin)
        if self.is_variable_row.all():
            return reduced
        if (violated := ~self.is_variable_row & (reduced.offset < -1e-10 * terms)).any():
            row_masks = {self.blocks.index(block): violated}
            if self.mapping is not None:
                dual = np.abs(self._solve_equality_duals(block.constraint.matrix[violated.argmax()]))
                row_masks[0] = dual > 1e-9 * dual.max()
            raise self._make_infeasible_error(row_masks)
        return reduced.replace_rows(reduced.matrix[self.is_variable_row], reduced.offset[self.is_variable_row])

    def _make_infeasible_error(self, row_masks: dict[int, Array]) -> InfeasibleError:
        return self.constrained.make_infeasible_error(self.get_constraint_names(row_masks))

    def get_constraint_names(self, row_masks: dict[int, Array]) -> list[str]:
        """Return the constraints of the selected rows of some of the blocks."""
        return self.constrained.get_constraint_names(
            [row_masks[k][b.row_index] if k in row_masks else 0 * b.row_index for k, b in enumerate(self.blocks)]
        )

    def map_to_blocks(self, row_values: Duals) -> dict[int, Array]:
        """Return values for the rows of the feasible set as values for the rows of its blocks, by block index."""
        values = list(row_values)
        if self.linear_block is not None and values:
            values[0] = np.zeros(len(self.is_variable_row), values[0].dtype)
            values[0][self.is_variable_row] = row_values[0]
        return dict(enumerate(values[self.linear_block is None :], int(self.mapping is not None)))

    def _solve_equality_duals(self, residual: Array) -> Array:
        basic = np.delete(np.arange(len(residual)), self.free)
        columns = self.blocks[0].constraint.matrix[:, basic]
        norms = np.abs(columns).max(axis=0, initial=0)
        return np.linalg.lstsq((columns / norms).T, residual[basic] / norms, rcond=1e-15)[0]

    def expand_duals(self, duals: Duals, gradient: Array) -> list[Array]:
        """Return one dual for each block of the constrained model. The equalities absorb the rest of `gradient`."""
        by_block = self.map_to_blocks(duals)
        if self.mapping is not None:
            residual = gradient - sum(dual @ self.blocks[k].constraint.matrix for k, dual in by_block.items())
            by_block[0] = self._solve_equality_duals(residual)
        return [b.expand_dual(by_block.get(k, 0 * b.constraint.offset)) for k, b in enumerate(self.blocks)]

    def reduce_duals(self, block_duals: list[Array]) -> Duals:
        """The inverse of `expand_duals`, without the equalities."""
        duals = [
            b.scaling.scale_dual(np.bincount(b.row_index, z)) for b, z in zip(self.blocks, block_duals, strict=True)
        ]
        duals = duals[self.mapping is not None :]
        if self.linear_block is not None:
            return (duals[0][self.is_variable_row], *duals[1:])
        return (np.empty(0), *duals) if duals else ()

    @cached_property
    def simple_bounds(self) -> tuple[Array, Array, Array]:
        """The linear inequalities on a single parameter: their rows, that parameter, and its limit."""
        assert self.linear_block is not None
        matrix, offset = self.linear_block.constraint.matrix, self.linear_block.constraint.offset
        rows, columns = np.arange(len(offset)), self.linear_block.bounded
        if columns is None:
            rows = np.flatnonzero(np.count_nonzero(matrix, axis=1) == 1)
            columns = np.nonzero(matrix[rows])[1]
        return rows, columns, -offset[rows] / matrix[rows, columns] + 0.0

    def expand_point(self, point: Array, duals: Duals) -> Array:
        """Return θ at φ. A parameter within rounding error of an active bound is set to that bound."""
        theta = point.copy() if self.mapping is None else self.mapping.apply(point)
        if self.linear_block is not None:
            rows, columns, limits = self.simple_bounds
            slack = self.linear_block.constraint.compute_slack(theta)[rows]
            active = self.map_to_blocks(duals[:1])[self.mapping is not None][rows] > 0 if duals else False
            is_on_bound = (slack < 0) | (active & (slack < 1e-9))
            theta[columns[is_on_bound]] = limits[is_on_bound]
        return theta
