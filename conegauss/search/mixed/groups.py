"""The search for a model with groups, which begins with a fit of each group alone."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conegauss.constraints.constrained_model import ConstrainedModel
from conegauss.data.sample import reduce_observations
from conegauss.errors import ConegaussError, Message, SolverError
from conegauss.optimize import Start
from conegauss.search.minimum import Minimum
from conegauss.search.mixed.components import search_components
from conegauss.search.multistart import Search, initialize_search, search_minima
from conegauss.search.optimality import Proof
from conegauss.search.problem import Problem, build_problem
from conegauss.search.proving import ProofAttempt
from conegauss.structures import CovarianceModel
from conegauss.structures.algebra.starts import generate_starts
from conegauss.structures.mixed.groups import GroupedModel, NonlinearGroupedModel
from conegauss.utils.arrays import Array


def search_groups(problem: Problem, seed: int, starts: int | None, prove: Callable[[Search], None]) -> Search:
    """Return the search of a grouped model without constraints on Σ.

    Without a design the groups are independent problems. With one they share the coefficients, and the fits of the
    least-squares residuals are the first start. `prove` is applied to each independent problem.
    """
    is_separable = problem.sample.design is None
    try:
        parts = [
            _search_group(problem, group, seed, starts if is_separable else None)
            for group in range(len(problem.sample.group_labels))
        ]
    except ConegaussError:
        if is_separable:
            raise
        return search_minima(problem, initialize_search(problem), seed, starts)
    for part in parts if is_separable else []:
        prove(part)
    inner = _get_inner_model(problem)
    is_converted = any(part.problem.constrained.model.parameter_names != inner.parameter_names for part in parts)
    point = np.concatenate([_convert_parameters(part.best, inner) for part in parts])[problem.reduction.free]
    first: Start | Minimum = Start(point, point, is_feasible=True)
    if not len(point) or (is_separable and not problem.program.feasible_set and not is_converted):
        first = Minimum(problem, point, problem.program.objective.compute_value(point), is_strict=True)
    has_other_minima = any(len(part.minima) > 1 for part in parts)
    search = search_minima(problem, first, seed, 1 if is_separable else starts or (None if has_other_minima else 1))
    if is_separable:
        search.start_count = max(part.start_count for part in parts)
        search.hit_counts[search.best] = min(part.hit_counts[part.best] for part in parts)
        search.note = next((part.note for part in parts if part.proof is None), "")
        if all(part.find_proof() for part in parts):
            search.proof = _combine_proofs([part.proof for part in parts if part.proof])
            search.attempt = ProofAttempt(node_count=sum(part.attempt.node_count for part in parts))
    return search


def _combine_proofs(proofs: list[Proof]) -> Proof:
    """The objective is a weighted mean of those of the groups, so the largest of their gaps bounds its own."""
    names, reasons, gaps, _ = (dict.fromkeys(field) for field in zip(*proofs, strict=True))
    gap = max((gap for gap in gaps if gap is not None), default=None)
    return Proof(", ".join(names), "in each group, " + "; or ".join(reasons), gap)


def _get_inner_model(problem: Problem) -> CovarianceModel:
    model = problem.constrained.model
    assert isinstance(model, GroupedModel | NonlinearGroupedModel)
    return model.stack.inner


def _convert_parameters(minimum: Minimum, model: CovarianceModel) -> Array:
    """Return the parameters of `minimum`, or a start near them if its model has adapted its parametrisation."""
    if minimum.problem.constrained.model.parameter_names == model.parameter_names:
        return minimum.parameters
    return generate_starts(model, minimum.covariance, 1, np.random.default_rng(0))[0]


def _search_group(problem: Problem, group: int, seed: int, starts: int | None) -> Search:
    sample, inner = problem.sample, _get_inner_model(problem)
    assert sample.observations is not None and problem.blocks is not None
    observations, is_centered = sample.observations, not sample.estimates_mean
    if sample.design is not None:
        rows, is_centered = observations.rows.copy(), True
        rows[sample.row_indices] -= sample.design @ problem.blocks.coefficient_origin
        observations = replace(observations, rows=rows, design=None)
    observed = observations.observed & np.equal(observations.groups, group)[:, None]  # type: ignore[arg-type]
    observations = replace(observations, observed=observed, groups=None, group_labels=())
    try:
        part = reduce_observations(
            observations, is_centered, sample.reml and not is_centered, inner.row_index is not None
        )
        constrained = ConstrainedModel(problem.constrained.structure, inner, inner)
        if search := search_components(part, constrained, problem.options, problem.solver, seed, starts):
            return search
        subproblem = build_problem(part, constrained, problem.options, problem.solver)
        return search_minima(subproblem, initialize_search(subproblem), seed, starts)
    except ConegaussError as error:
        message = Message(t"in group {sample.group_labels[group]!r}, {error.message}")
        if isinstance(error, SolverError):
            raise SolverError(message, error.status, constraints=error.constraints) from error
        names = {"variables": error.variables, "constraints": error.constraints, "parameters": error.parameters}
        raise type(error)(message, **names) from error
