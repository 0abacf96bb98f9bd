"""The starting points of the search."""

from dataclasses import replace

import numpy as np

from conegauss.approximations.target import INFLECTION
from conegauss.errors import InputError
from conegauss.objectives.envelope import ConvexEnvelope
from conegauss.optimize import OptimizationResult, Start, minimize
from conegauss.search.mixed.stacks import draw_stack_starts
from conegauss.search.phase_one import find_interior_point, project_onto_model
from conegauss.search.problem import Problem
from conegauss.structures import AffineModel, NonlinearModel
from conegauss.structures.algebra.starts import generate_starts
from conegauss.utils.arrays import Array, conjugate_transpose, draw_standard_normal, group_rows
from conegauss.utils.linalg import get_diagonal, standardize

CONVEX_START_ITERATIONS = 60
# The number of a nonlinear model's starts that are tried for a finite likelihood.
MAX_DOMAIN_TRIALS = 16


def _get_semidefinite_covariance(problem: Problem) -> Array:
    """Return the initial covariance, with a ridge that makes a pairwise one positive definite."""
    covariance, variances = problem.initial_covariance, problem.sample.variances
    if problem.blocks is None:
        return covariance
    return covariance + max(0.01 - np.linalg.eigvalsh(standardize(covariance, variances))[0], 0) * np.diag(variances)


def choose_first_start(problem: Problem) -> Start:
    model, covariance = problem.model, problem.initial_covariance
    if isinstance(model, NonlinearModel):
        covariance = _get_semidefinite_covariance(problem)
        if model.singularity_reason:
            raise InputError(f"{problem.constrained.structure!r} is singular: {model.singularity_reason}")
        for count in (1, MAX_DOMAIN_TRIALS):
            for point in model.clip_to_bounds(model.generate_starts(covariance, count, np.random.default_rng(0))):
                if problem.program.objective.compute_value(point) < np.inf:
                    return Start(point, point)
        raise InputError(
            f"{problem.constrained.structure!r} is not positive definite to double precision at any start; put its "
            "matrices in the units of the data, give it a free scale, bound its parameters, or add Identity()"
        )
    assert isinstance(model, AffineModel)
    interior_point = find_interior_point(problem, model)
    is_unstructured = problem.constrained.affine_model.is_unstructured
    if problem.sample.log_det is None or (problem.program.feasible_set and not is_unstructured):
        # Rounding can let a singular matrix pass as definite, and no step could be taken from there.
        covariance = 0.99 * covariance + 0.01 * np.diag(problem.sample.variances)
    estimate = model.estimate_parameters(covariance)
    return Start(interior_point if estimate is None else estimate, interior_point)


def convert_initial_covariance(problem: Problem, covariance: Array) -> Array | None:
    """Return free parameters whose Σ is near to a positive definite `covariance`, or equal if the model contains it."""
    model = problem.model
    if not model.parameter_count:
        return None
    if isinstance(model, NonlinearModel):
        return model.clip_to_bounds(model.generate_starts(covariance, 1, np.random.default_rng(0))[0])
    assert isinstance(model, AffineModel)
    if model.row_index is not None:
        return generate_starts(model, covariance, 1, np.random.default_rng(0))[0]
    if model.has_fisher_inverse:
        return model.estimate_parameters(covariance)
    points = project_onto_model(problem, model, covariance[None], covariance)
    return None if points is None else points[0]


def minimize_envelope(
    problem: Problem, tangent_point: float, start: Array, max_iterations: int
) -> tuple[ConvexEnvelope, OptimizationResult]:
    """Minimise the envelope with this `tangent_point`, from feasible free parameters of an affine model."""
    envelope = ConvexEnvelope(problem.model.linearize(start), problem.initial_covariance, tangent_point)
    program = problem.program._replace(objective=envelope, is_matrix_free=False)
    options = replace(problem.options, max_iterations=max_iterations, max_run_iterations=max_iterations, verbose=False)
    return envelope, minimize(program, [Start(start, start, is_feasible=True)], options, problem.solver)[0]


def find_convex_start(problem: Problem, start: Array) -> Array:
    """Return the minimiser of the likelihood continued linearly where it turns concave."""
    return minimize_envelope(problem, INFLECTION, start, CONVEX_START_ITERATIONS)[1].point


def draw_random_starts(problem: Problem, interior_point: Array, count: int, rng: np.random.Generator) -> Array:
    """Return (count, p) points, not always definite.

    For an affine model they are of three kinds in turn: near a random matrix, near the data with random changes of
    sign, and with random parameters.
    """
    model, covariance = problem.model, problem.initial_covariance
    if isinstance(model, NonlinearModel):
        return model.clip_to_bounds(model.generate_starts(_get_semidefinite_covariance(problem), count + 1, rng)[1:])
    if model.row_index is not None:
        return draw_stack_starts(model.linearize(interior_point), _get_semidefinite_covariance(problem), count, rng)
    d, variances = model.dimension, get_diagonal(model.compute_matrix(interior_point))
    noise = draw_standard_normal(rng, (count, d, d + 1), model.is_complex)
    # Few columns give a nearly singular matrix, and most minima but the first lie near such ones.
    ranks = rng.integers(1, d + 2, count)
    noise *= (np.arange(d + 1) < ranks[:, None])[:, None] / np.sqrt(ranks)[:, None, None]
    wishart = noise @ conjugate_transpose(noise) + 10 ** rng.uniform(-2, -0.5, (count, 1, 1)) * np.eye(d)
    targets = wishart * np.sqrt(np.outer(variances, variances))
    signs = rng.choice([-1.0, 1.0], (count, d))
    targets[1::3] = flip_signs(0.95 * covariance + 0.05 * np.diag(get_diagonal(covariance)), signs[1::3])
    starts = estimate_initial_parameters(problem, interior_point, targets)
    noise, scales = rng.standard_normal(starts[2::3].shape), model.compute_scales(variances)
    is_nonnegative = False if model.bounds is None else model.bounds[0] == 0
    starts[2::3] = np.where(is_nonnegative, scales * np.exp(2.5 * noise - 1.5), interior_point + scales * noise)
    return starts


def generate_sign_changes(problem: Problem, rng: np.random.Generator) -> Array:
    """Return (k, d) signs that flip each variable alone, then with the one, two and three most correlated with it.

    Where an affine model holds the variances above the data's, its minima differ by such changes of sign.
    """
    covariance, d = problem.initial_covariance, problem.model.dimension
    if not problem.model.is_affine or problem.model.row_index is not None:
        return np.empty((0, d))
    similarity = np.abs(standardize(covariance, np.maximum(get_diagonal(covariance), 1e-300))) + 9 * np.eye(d)
    ranks = (-similarity[rng.permutation(d)]).argsort(axis=1).argsort(axis=1)
    signs = np.where(np.concatenate([ranks < size for size in range(1, min(max(d, 2), 5))]), -1.0, 1.0)
    signs *= signs[:, :1]
    return signs[np.sort(group_rows(signs)[0])]


def flip_signs(matrices: Array, signs: Array) -> Array:
    return matrices * signs[:, :, None] * signs[:, None, :]


def estimate_initial_parameters(problem: Problem, interior_point: Array, targets: Array) -> Array:
    """Return parameters of an affine model whose matrices are near to a stack of `targets`."""
    model = problem.model.linearize(interior_point)
    starts = model.estimate_parameters(targets)
    if starts is None:
        starts = project_onto_model(problem, model, targets, model.compute_matrix(interior_point))
    return np.tile(interior_point, (len(targets), 1)) if starts is None else starts
