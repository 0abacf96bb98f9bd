"""A structure and constraints, bound to the variables: a model, and cone constraints on its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse

from conegauss.constraints.canonicalization import (
    CanonicalConstraint,
    canonicalize,
    make_bound_constraints,
    make_membership_constraints,
)
from conegauss.constraints.specification import Constraints, PenaltyFunction, Specification, build_specification
from conegauss.constraints.terms import TermSet
from conegauss.constraints.variables import Covariance
from conegauss.data.sample import Sample
from conegauss.errors import InfeasibleError, InputError
from conegauss.ir import Block, Cone
from conegauss.ir.cones import scale_rows
from conegauss.structures import AffineModel, CovarianceModel, DataLayout, Structure, Unstructured
from conegauss.structures.algebra.restriction import bind_term
from conegauss.structures.mixed.groups import bind_groups
from conegauss.utils.arrays import Array
from conegauss.utils.labels import format_list

# An intersection is solved in its smallest part if the first part has more parameters than this.
MAX_FIRST_PART_PARAMETERS = 200


@dataclass(frozen=True, eq=False)
class ConstrainedModel:
    """`stated` are the user's constraints, and `implied` make Σ belong to the `other_models` of an intersection.

    The parameters of `reported_model` are reported. It is `model`, unless a later part has far fewer parameters.

    If `operators` is not None, it holds the user's constraints, the penalty and the implied constraints in place of
    `stated` and `implied`, and the rows of this object are those of `own` alone.
    """

    structure: Structure
    model: CovarianceModel
    reported_model: CovarianceModel
    other_models: dict[AffineModel, str] = field(default_factory=dict)
    implied: tuple[CanonicalConstraint, ...] = ()
    stated: tuple[CanonicalConstraint, ...] = ()
    operators: Specification | None = None

    @property
    def is_penalized(self) -> bool:
        return self.operators is not None and self.operators.penalty is not None

    def build_term_set(self, theta: Array, sample: Sample) -> TermSet:
        """Return the terms of `operators` and `own`, which are tested at `theta`."""
        constraints, penalty, implied = self.operators or Specification()
        if penalty is not None and sample.reml and sample.rows is None and sample.n:
            # Complete data under REML minimise the objective divided by this weight.
            penalty = penalty / (1 - 1 / sample.n)
        used = DataLayout(sample.labels, sample.is_complex, sample.observations).find_used_variables(self.model)
        return TermSet(self.model, [*self.own, *implied], constraints, penalty, theta, used)

    @property
    def is_unconstrained(self) -> bool:
        """Whether the likelihood alone is minimised, under only the model's own constraints."""
        return not (self.stated or self.implied) and self.operators is None

    @property
    def affine_model(self) -> AffineModel:
        """`model`, for a conic program."""
        if not isinstance(self.model, AffineModel):
            raise InputError(
                f"{self.structure!r} is not a linear structure, so it has no conic program; "
                "use the default fit (no approximation)"
            )
        return self.model

    @cached_property
    def own(self) -> list[CanonicalConstraint]:
        """The constraints of `model` on its own parameters."""
        return make_bound_constraints(self.model)

    @cached_property
    def constraints(self) -> tuple[CanonicalConstraint, ...]:
        return (*self.own, *self.implied, *self.stated)

    @cached_property
    def groups(self) -> list[list[CanonicalConstraint]]:
        """The constraints of each block: all equalities, all linear inequalities, then one curved cone at a time."""
        if not self.constraints:
            return []
        linear = [[c for c in self.constraints if c.cone is cone] for cone in (Cone.ZERO, Cone.NONNEGATIVE)]
        curved = [[c] for c in self.constraints if not c.cone.is_polyhedral]
        return [group for group in linear + curved if sum(len(constraint.offset) for constraint in group)]

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        blocks = []
        for group in self.groups:
            first, offset = group[0], np.concatenate([constraint.offset for constraint in group])
            name = first.name + (f" and {len(group) - 1} more" if group[1:] else "")
            matrix = sparse.vstack([sparse.csr_array(c.matrix) for c in group]) if group[1:] else first.matrix
            blocks.append(Block(name, first.cone, matrix, offset, first.order))
        return tuple(blocks)

    def scale_blocks(self, scales: Array) -> list[tuple[Block, Array]]:
        """Return each block over θ / `scales` with rows of about unit norm, and the weights w of those rows.

        If z is the dual of a scaled block, w * z is that of the original.
        """
        scaled = []
        for block in self.blocks:
            matrix = block.matrix * scales
            norms = np.maximum(np.sqrt(matrix.power(2).sum(axis=1)), np.abs(block.offset))
            weights = scale_rows(block.cone, block.order, norms).factor
            rows = matrix * weights[:, None]
            scaled.append((Block(block.name, block.cone, rows, block.offset * weights, block.order), weights))
        return scaled

    def get_reported_parameters(self, theta: Array) -> Array:
        if self.reported_model is self.model:
            return theta
        return self.reported_model.linearize(theta).extract_parameters(self.model.compute_matrix(theta))

    def get_reported_steps(self, steps: Array) -> Array:
        """Return (k, p) changes of θ as changes of the reported parameters."""
        if self.reported_model is self.model:
            return steps
        return steps @ (self.reported_model.linearize(steps).basis_left_inverse @ self.affine_model.basis).real.T

    def split_rows(self, block_values: Sequence[Array]) -> dict[CanonicalConstraint, Array]:
        """Return one value for each row of each block, split among the constraints."""
        parts = dict.fromkeys(self.constraints, np.empty(0))
        for group, values in zip(self.groups, block_values, strict=True):
            end = 0
            for constraint in group:
                start, end = end, end + len(constraint.offset)
                parts[constraint] = values[start:end]
        return parts

    def get_constraint_names(self, row_masks: Sequence[Array]) -> list[str]:
        """Return the constraints whose rows are selected in each block, as the user wrote them."""
        masks = self.split_rows(row_masks)
        return list(dict.fromkeys(name for c, mask in masks.items() for name in c.get_row_names(mask)))

    def make_infeasible_error(self, names: list[str]) -> InfeasibleError:
        if not names:
            return InfeasibleError(f"{self.structure!r} contains no positive definite matrix; check its matrices")
        return InfeasibleError(
            f"no positive definite matrix with the structure {self.structure.parts[0]!r} meets "
            f"{format_list(names, 12)}{' together' if len(names) > 1 else ''}; loosen or remove "
            f"{'one of these' if len(names) > 1 else 'this'}",
            constraints=names,
        )


def build_constrained_model(
    structure: Structure | None,
    constraints: Constraints,
    layout: DataLayout,
    penalty: PenaltyFunction = None,
    needs_rows: bool = False,
) -> ConstrainedModel:
    """Bind the arguments of a fit. `needs_rows`, for a conic program, selects rows over θ whatever their size."""
    structure = Unstructured() if structure is None else structure
    if not isinstance(structure, Structure):
        if hasattr(structure, "project"):
            raise InputError(f"{type(structure).__name__} is singular and has no likelihood; use its .project")
        raise InputError(f"structure must be an object such as cg.Toeplitz(), not {structure!r:.60}")
    if (observations := layout.observations) is not None and observations.groups is not None:
        group_labels = tuple(map(str, observations.group_labels))
        parts = {bind_groups(structure, layout, observations.groups, group_labels): structure}
    else:
        parts = {part.bind(layout): part for part in structure.parts}
    if len(parts) > 1 and not all(model.is_affine and model.row_index is None for model in parts):
        parts = {bind_term(structure, layout): structure}
    model = reported = next(iter(parts))
    if len(parts) == 1 and constraints is None and penalty is None:
        return ConstrainedModel(structure, model, reported)
    others: dict[AffineModel, str] = {}
    implied: tuple[CanonicalConstraint, ...] = ()
    if len(parts) > 1:
        models = [part for part in parts if isinstance(part, AffineModel)]
        if models[0].has_independent_basis and model.parameter_count > MAX_FIRST_PART_PARAMETERS:
            models.sort(key=lambda part: part.parameter_count)
        model, others = models[0], {other: repr(parts[other]) for other in parts if other in models[1:]}  # type: ignore[misc]
        implied = tuple(
            c for other, name in others.items() for c in make_membership_constraints(models[0], other, name)
        )
    keys = observations.group_labels if observations is not None else ()
    covariance = Covariance(layout.labels, layout.is_complex, keys, needs_rows)
    specification = build_specification(constraints, penalty, covariance)._replace(implied=implied)
    if not specification.has_rows(model) or (not needs_rows and specification.is_large(model)):
        return ConstrainedModel(structure, model, reported, others, operators=specification)
    stated = canonicalize(specification.constraints, model) if isinstance(model, AffineModel) else []
    return ConstrainedModel(structure, model, reported, others, implied, tuple(stated))
