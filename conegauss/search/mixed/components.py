"""The search on a fast likelihood of variance components or of series. It avoids d x d matrices.

It returns regular minima only. In any other case the general search takes over, which can diagnose the cause.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from conegauss.constraints.constrained_model import ConstrainedModel
from conegauss.data.blocks import DeferredBlocks
from conegauss.data.sample import Sample
from conegauss.errors import Argument, SolverError, UnboundedError
from conegauss.objectives.components import (
    ComponentLikelihood,
    WoodburyLikelihood,
    build_component_likelihood,
    build_series_likelihood,
    build_woodbury_likelihood,
    split_components,
)
from conegauss.objectives.components.factored import FactoredLikelihood
from conegauss.objectives.components.operators import ShiftedMatrix
from conegauss.optimize import (
    ConicSolver,
    FeasibleSet,
    NonlinearProgram,
    OptimizationResult,
    OptimizerOptions,
    Start,
    Termination,
    minimize,
)
from conegauss.search.minimum import Minimum
from conegauss.search.mixed.starts import ComponentStarts, WoodburyStarts
from conegauss.search.multistart import UNBOUNDED_NOTE, Search, get_objective_tolerance
from conegauss.search.optimality import prove_global_optimality
from conegauss.search.presolve.reduction import Reduction
from conegauss.search.problem import Problem
from conegauss.search.refinement import MAX_OBJECTIVE_NOISE
from conegauss.structures.algebra.serial import AutoregressiveModel
from conegauss.structures.algebra.stacking import get_bounds
from conegauss.utils.arrays import Array

# The least share of a parameter's information that the others must leave, at a regular minimum.
MIN_PIVOT_RATIO = 1e-13
# Two minima are the same if they are this close in the metric of the Hessian.
DUPLICATE_DISTANCE = 2e-3
# The general search takes over a series up to this length. It would take hours on a long one.
MAX_DENSE_SERIES_LENGTH = 200
# The general search is not tried as a second opinion above this many variables, where each step takes seconds.
MAX_GENERAL_DIMENSION = 500
# The least independent variance beside a singular known matrix, relative to the variance of the residuals.
NOISE_FLOOR = 1e-6


class Candidate(NamedTuple):
    """A start that `hit_count` earlier runs have reached, the best of them in `iterations`."""

    point: Array
    hit_count: int = 1
    iterations: int = 0


def search_components(
    sample: Sample,
    constrained: ConstrainedModel,
    options: OptimizerOptions,
    solver: ConicSolver,
    seed: int,
    start_count: int | None,
    initial: Array | None = None,
) -> Search | None:
    """Return the search, or None if no fast likelihood applies or it finds no regular minimum."""
    model, blocks = constrained.model, None
    if not constrained.is_unconstrained or any(c.cone == "zero" for c in model.constraints):
        return None
    objective: ComponentLikelihood | WoodburyLikelihood | None
    generate: Callable[[int | None, np.random.Generator], Array]
    if sample.rows is None:
        if (objective := build_woodbury_likelihood(sample, model)) is None:
            return None
        generate = WoodburyStarts(objective, sample)
    elif (series := build_series_likelihood(sample, model)) is not None:
        objective, blocks, generate = series, DeferredBlocks(sample, None), series.generate_starts
        constrained = replace(constrained, model=series.model, reported_model=series.model)
    else:
        components = split_components(model)
        if components is None or (reduced := build_component_likelihood(sample, model, components)) is None:
            return None
        objective, blocks = reduced[0], DeferredBlocks(sample, model.row_index)
        generate = ComponentStarts(*reduced, components, sample)
        constrained = _add_noise_floor(constrained, generate)
    reduction = Reduction(constrained, sample.variances)
    program = NonlinearProgram(objective, reduction.feasible_set)
    search = Search(Problem(sample, blocks, reduction, program, options, solver))  # type: ignore[arg-type]
    points = np.empty((0, model.parameter_count)) if initial is None else initial[None]
    if start_count != len(points):
        remaining = None if start_count is None else start_count - len(points)
        points = np.concatenate([points, generate(remaining, np.random.default_rng(seed))])
    search.start_count = len(points)
    is_default = len(points) == 1 and initial is None and options == OptimizerOptions()
    if is_default and isinstance(generate, ComponentStarts) and generate.solution is not None:
        search.minima.append(Minimum(search.problem, *generate.solution, program.feasible_set.make_zero_duals(), True))
        search.hit_counts[search.best] = 1
    elif not len(points):
        return None
    else:
        candidates = list(map(Candidate, points))
        if isinstance(generate, ComponentStarts) and generate.factor_blocks and (initial is None or len(points) > 1):
            candidates = _minimize_factors(search.problem, generate, points)
        # The general search finds nothing that a scan with one known matrix does not.
        is_scanned = isinstance(generate, ComponentStarts) and generate.is_scanned and generate.components.matrices
        if not _collect_minima(search, candidates, bool(is_scanned) or model.dimension > MAX_GENERAL_DIMENSION):
            return None
    search.proof = prove_global_optimality(search.best)
    if search.proof is None and isinstance(generate, ComponentStarts) and generate.is_scanned and start_count is None:
        search.note = search.note or "the starts are the minima of a scan over the ratio of the two variances"
    return search


def _add_noise_floor(constrained: ConstrainedModel, starts: ComponentStarts) -> ConstrainedModel:
    """Bound the independent variance away from 0 if the restricted likelihood may be largest where Σ is singular.

    A kinship matrix of centred markers is singular only along the intercept, which REML does not see.
    """
    sample, (indices,) = starts.sample, starts.independent.nonzero()
    if not (sample.reml and starts.is_homogeneous and len(indices) == 1):
        return constrained
    blocks = [
        (block.operator, block.values) for block in starts.objective.blocks if isinstance(block.operator, ShiftedMatrix)
    ]
    if (
        not 0 < sum(operator.nullity for operator, _ in blocks) <= sample.coefficient_count
        or not starts.favors_no_noise()
    ):
        return constrained
    for operator, values in blocks:
        values[:] = operator.diagonalize(values)
    model = copy(constrained.model)
    lower, upper = (limits.copy() for limits in get_bounds(model))
    lower[indices] = float(f"{NOISE_FLOOR * starts.variance * starts.independent[indices[0]]:.1g}")
    model.bounds = lower, upper
    return replace(constrained, model=model, reported_model=model)


def _minimize_factors(problem: Problem, starts: ComponentStarts, points: Array) -> list[Candidate]:
    """Return the distinct ends of unconstrained runs from `points`, best first."""
    ends = []
    for point in points:
        objective = FactoredLikelihood(starts.objective, point, starts.factor_blocks)
        start = Start(objective.start, objective.start)
        result = minimize(NonlinearProgram(objective, FeasibleSet()), [start], problem.options, problem.solver)[0]
        ends.append((result.value, Candidate(objective.compute_parameters(result.point), 1, result.iterations)))
    candidates: list[Candidate] = []
    previous = -np.inf
    for value, candidate in sorted(ends, key=lambda end: end[0]):
        if value - previous <= get_objective_tolerance(value) < np.inf:
            candidates[-1] = candidates[-1]._replace(hit_count=candidates[-1].hit_count + 1)
        else:
            candidates.append(candidate)
        previous = value
    return candidates


def _collect_minima(search: Search, candidates: list[Candidate], is_final: bool) -> bool:
    """Run Newton's method, and return whether the results are regular enough to report; if `is_final`, or raise."""
    problem, points = search.problem, [candidate.point for candidate in candidates]
    results = search.run(problem, [Start(points[0], points[0])])
    # Near a unit root, the derivatives of a series' likelihood have too few correct digits to converge.
    noise = MAX_OBJECTIVE_NOISE if isinstance(problem.model, AutoregressiveModel) else 0.0
    known = (results[0].point, results[0].value) if _is_regular(results[0], noise) else None
    for point in points[1:]:
        results += search.run(problem, [Start(point, points[0], known_minimum=known)])
    regular = {result: start for result, start in zip(results, candidates, strict=True) if _is_regular(result, noise)}
    for result in sorted(regular, key=lambda result: result.value):
        assert result.step is not None
        factor = result.step.factor
        duplicates = (
            m for m in search.minima if np.linalg.norm((m.point - result.point) @ factor) < DUPLICATE_DISTANCE
        )
        if (minimum := next(duplicates, None)) is None:
            # A run that stopped at the known minimum has only the duals of its last step.
            source = results[0] if known and result.point is known[0] else result
            iterations = regular[source].iterations + source.iterations
            search.minima.append(
                minimum := Minimum(problem, source.point, source.value, source.duals, True, iterations)
            )
        search.hit_counts[minimum] = search.hit_counts.get(minimum, 0) + regular[result].hit_count
    best = search.best.value - get_objective_tolerance(search.best.value) if regular else np.inf
    failures = [result for result in results if result.is_feasible and result.value < best]
    if not regular and noise and problem.model.dimension > MAX_DENSE_SERIES_LENGTH:
        raise SolverError(
            t"the fit of {problem.constrained.structure!r} did not converge in {results[0].iterations} iterations, as "
            t"happens for a series with a trend or two unit roots; put the trend in {Argument('design')}, or "
            t"difference the series",
            "not converged",
        )
    if failures and is_final and problem.blocks is not None:
        _diagnose_failure(search, min(failures, key=lambda result: result.value))
    elif failures:
        return False
    return bool(regular)


def _diagnose_failure(search: Search, result: OptimizationResult) -> None:
    """Note, or raise if there is no regular minimum, why the run with the best `result` is not one."""
    if result.iterations >= search.problem.options.max_iterations:
        message = t"the fit did not converge in {result.iterations} iterations; raise {Argument('max_iterations')}"
        raise SolverError(message, Termination.ITERATION_LIMIT)
    if search.minima:
        search.note = UNBOUNDED_NOTE
        return
    values = ", ".join(map("{} = {:.3g}".format, search.problem.model.parameter_names, result.point, strict=True))
    raise UnboundedError(
        f"the likelihood has no regular maximum: the search ended at {values}, where the covariance is singular or "
        "the terms cannot be told apart. Drop a term that repeats another, or keep the covariance definite with a "
        "small known term, such as cg.Fixed(1e-4 * np.eye(d)). A centred kinship matrix needs REML"
    )


def _is_regular(result: OptimizationResult, noise: float) -> bool:
    if result.step is None or (factor := result.step.factor) is None:
        return False
    if not (result.is_converged or result.step.decrement < noise):
        return False
    return bool((factor.diagonal() ** 2 > MIN_PIVOT_RATIO * np.vecdot(factor, factor)).all())
