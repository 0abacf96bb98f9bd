"""One fit as a nonlinear program, with the way back from the program's unknowns to the parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from string.templatelib import Template

import numpy as np

from conegauss.constraints.constrained_model import ConstrainedModel
from conegauss.data.blocks import SampleBlocks, build_blocks
from conegauss.data.sample import Sample
from conegauss.errors import InputError
from conegauss.objectives import BlockLikelihood, make_likelihood
from conegauss.objectives.components import exclude_unit_roots
from conegauss.objectives.patterns import PatternLikelihood, has_few_parameters, has_many_patterns
from conegauss.optimize import (
    ConicSolver,
    NonlinearProgram,
    Objective,
    OptimizationResult,
    OptimizerOptions,
    Start,
    minimize,
)
from conegauss.optimize.presolve import AffineMap
from conegauss.search.presolve.identification import (
    draw_generic_points,
    find_unobserved_directions,
    make_null_space_regularizer,
    select_fewest,
)
from conegauss.search.presolve.reduction import Reduction
from conegauss.structures import AffineModel, CovarianceModel, NonlinearModel
from conegauss.utils.arrays import Array
from conegauss.utils.labels import format_list
from conegauss.utils.limits import check_memory

# Conjugate gradients are used above this many parameters, if there are also over four for each variable.
MAX_DENSE_PARAMETERS = 300
# Problems that differ only in S are solved as one stack up to this many parameters plus variables.
MAX_STACKED_SIZE = 150
HESSIAN_BYTES_PER_ENTRY = 48.0
HESSIAN_REMEDY = (
    "use a structure with fewer parameters (Unstructured, Correlation and Pattern need no Hessian with "
    "the automatic backend, if the data are complete or there is a constraint or a penalty)"
)


@dataclass(frozen=True, eq=False)
class Problem:
    """The unknowns of `program` are the free parameters, or their preimage under `preconditioner` if there is one."""

    sample: Sample
    blocks: SampleBlocks | None
    reduction: Reduction
    program: NonlinearProgram
    options: OptimizerOptions
    solver: ConicSolver
    preconditioner: AffineMap | None = None

    @property
    def constrained(self) -> ConstrainedModel:
        return self.reduction.constrained

    @property
    def model(self) -> CovarianceModel:
        """Σ as a function of the free parameters."""
        return self.reduction.model

    @property
    def initial_covariance(self) -> Array:
        """S, or for sample blocks the pairwise covariance that replaces it in the choice of starts."""
        return self.sample.covariance if self.blocks is None else self.blocks.pairwise_covariance  # type: ignore[return-value]

    @property
    def is_stackable(self) -> bool:
        """Whether the problem differs from another of its model in S alone."""
        model = self.model
        is_plain = (
            model.is_affine
            and self.constrained.operators is None
            and not self.reduction.blocks
            and self.blocks is self.program.null_space is None
        )
        return (
            is_plain and self.solver.backend == "auto" and model.parameter_count + model.dimension <= MAX_STACKED_SIZE
        )

    def check_hessian_memory(self, job: str = "the Hessian", remedy: str | Template = HESSIAN_REMEDY) -> None:
        size = self.model.parameter_count
        check_memory(HESSIAN_BYTES_PER_ENTRY * size**2, f"{job} for {size} parameters", remedy)

    def minimize(self, starts: Sequence[Start], options: OptimizerOptions | None = None) -> list[OptimizationResult]:
        if not self.program.is_matrix_free:
            self.check_hessian_memory()
        return minimize(self.program, starts, options or self.options, self.solver)

    def get_free_parameters(self, point: Array) -> Array:
        return point if self.preconditioner is None else self.preconditioner.apply(point)

    def compute_covariance(self, point: Array) -> Array:
        return self.model.compute_matrix(self.get_free_parameters(point))

    @cached_property
    def observed_entries(self) -> Array:
        """(m, d, d) mask of a stack: the entries between variables that the rows with that matrix observe."""
        assert self.blocks is not None
        variables = np.zeros(self.model.matrix_shape[:2], bool)
        np.logical_or.at(variables, self.blocks.matrix_index, self.blocks.observed_mask)  # type: ignore[arg-type]
        return variables[:, :, None] & variables[:, None, :]

    def pad_unobserved(self, covariance: Array) -> Array:
        """Return a stack with independent variables in place of those that no row observes; one matrix as it is."""
        if covariance.ndim == 2:
            return covariance
        return np.where(self.observed_entries, covariance, np.diag(self.sample.variances))

    def expand_steps(self, steps: Array) -> Array:
        """Return (k, unknowns) changes of the point as changes of θ."""
        for mapping in (self.preconditioner, self.reduction.mapping):
            steps = steps if mapping is None else mapping.apply_linear(steps)
        return steps

    def find_changed_parameters(self, steps: Array) -> list[str]:
        """Return the names of the reported parameters that change along these (k, p) changes of θ."""
        reported = self.constrained.reported_model
        changes = np.abs(self.constrained.get_reported_steps(steps))
        changes /= reported.compute_scales(self.sample.variances)
        is_changed = (changes > 1e-6 * changes.max(axis=1, keepdims=True)).any(axis=0)
        return [name for name, changed in zip(reported.parameter_names, is_changed, strict=True) if changed]


def build_problem(
    sample: Sample, constrained: ConstrainedModel, options: OptimizerOptions, solver: ConicSolver
) -> Problem:
    blocks = None if sample.rows is None else build_blocks(sample, constrained.model.row_index)
    if isinstance(constrained.model, NonlinearModel) and not constrained.stated:
        covariance = sample.covariance if blocks is None else blocks.pairwise_covariance
        assert covariance is not None
        adapted = exclude_unit_roots(constrained.model.adapt_to_data(covariance), sample)
        if adapted is not constrained.model:
            constrained = replace(constrained, model=adapted, reported_model=adapted)
    reduction = Reduction(constrained, sample.variances)
    model, feasible_set = reduction.model, reduction.feasible_set
    is_matrix_free = (
        isinstance(model, AffineModel)
        and model.has_fisher_inverse
        and model.parameter_count > max(MAX_DENSE_PARAMETERS, 4 * model.dimension)
        and not feasible_set
        and blocks is None
        and solver.backend == "auto"
    )
    null_space = make_null_space_regularizer(model, sample.variances)
    # With many parameters, `PatternLikelihood` gains only where the steps need no Hessian matrix.
    suits_patterns = has_few_parameters(model) or (model.is_affine and not feasible_set)
    objective: Objective
    if blocks is not None and suits_patterns and has_many_patterns(sample, blocks):
        objective = PatternLikelihood(model, sample, blocks)
    else:
        objective = make_likelihood(sample, blocks, model)
    program = NonlinearProgram(objective, feasible_set, null_space, is_matrix_free)
    problem = Problem(sample, blocks, reduction, program, options, solver)
    # A penalty or an equality may determine what the data do not, so the operator solver decides on this test.
    # Independent groups are tested one by one.
    is_separable = sample.groups is not None and sample.design is None and constrained.is_unconstrained
    if constrained.operators is None and not is_separable:
        check_identified(problem)
    return problem


def check_identified(problem: Problem) -> None:
    """Raise InputError if the likelihood of incomplete data does not depend on some of the parameters."""
    sample, blocks, model = problem.sample, problem.blocks, problem.model
    if (
        blocks is not None
        and model.parameter_count
        and (sample.reml or model.row_index is not None or not blocks.pair_counts.all())
    ):
        _check_identified(problem)


def _check_identified(problem: Problem) -> None:
    model, likelihood, point = problem.model, problem.program.objective, np.zeros(problem.model.parameter_count)
    assert isinstance(likelihood, BlockLikelihood)
    problem.check_hessian_memory()
    variances, null_space = problem.sample.variances, problem.program.null_space
    points = draw_generic_points(model, variances) if isinstance(model, NonlinearModel) else [point]
    directions = select_fewest(
        find_unobserved_directions(likelihood, model.linearize(x), variances, null_space) for x in points
    )
    if len(directions):
        names = problem.find_changed_parameters(problem.expand_steps(directions))
        raise InputError(
            f"the data do not identify {format_list(names)}: the likelihood is the same for all values, as when a "
            "column is empty or no row holds both variables of a pair. Use a structure that ties it to other "
            "entries, fix it with a constraint, or drop the column",
            parameters=names,
        )
