"""What can be proved about a minimum, and whether the data make another one plausible."""

from typing import NamedTuple

import numpy as np

from conegauss.objectives.envelope import compute_eigenvalue_bound, compute_tangent_point, is_below_tangent_point
from conegauss.search.initialization import minimize_envelope
from conegauss.search.minimum import Minimum
from conegauss.search.problem import Problem
from conegauss.structures import AffineModel, NonlinearModel
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.limits import get_memory_limit
from conegauss.utils.linalg import get_diagonal, invert_lower, invert_stack, solve_lower, try_cholesky

# A misfit shows less entry by entry than in the likelihood, by about this factor.
PAIRWISE_INFLATION = 1.5
# The limits on the entries of a basis for the test of closure, and on (parameters × variables)² for the lower bound.
MAX_CLOSURE_ENTRIES, MAX_ENVELOPE_COST = 2e6, 2e10
# From this dimension on, the factorisation for the envelope's test is avoided where another proof is free.
MIN_COSTLY_DIMENSION = 100
MAX_ENVELOPE_DISCREPANCY, ENVELOPE_ITERATIONS = 50, 200


class Proof(NamedTuple):
    """No feasible objective is lower than the estimate's by more than `gap`.

    `gap` is None for a proof by convexity, which is as exact as the estimate. `margin` is a spectral bound's.
    """

    name: str
    reason: str
    gap: float | None = None
    margin: float | None = None


SINGLE_MATRIX_PROOF = Proof("single matrix", "the constraints leave one matrix")
SCALE_PROOF = Proof("scale", "the only parameter is a scale, and the likelihood is convex in its reciprocal")
ENVELOPE_PROOF = Proof("envelope", "the estimate lies where the likelihood equals its convex envelope")
INVERSION_PROOF = Proof(
    "inversion", "the model is closed under inversion, so the likelihood is convex in the precision matrix"
)


def compute_discrepancy(minimum: Minimum) -> float | None:
    """Return how far L lies above its unstructured minimum, or None unless S is nonsingular."""
    sample = minimum.problem.sample
    return None if sample.log_det is None else max(minimum.value - sample.log_det - sample.dimension, 0.0)


def prove_global_optimality(minimum: Minimum) -> Proof | None:
    """Return a proof by convexity that no feasible matrix has a lower objective, or None. It costs next to nothing."""
    problem, model = minimum.problem, minimum.problem.model
    if not model.parameter_count:
        return SINGLE_MATRIX_PROOF
    if isinstance(model, AffineModel) and model.parameter_count == 1 and not model.has_offset:
        return SCALE_PROOF
    if problem.blocks is not None:
        return None
    if not isinstance(model, AffineModel):
        reason = model.convexity_proof if isinstance(model, NonlinearModel) else None
        return None if reason is None else Proof("convexity", reason)
    if model.is_closed_under_inversion and model.dimension >= MIN_COSTLY_DIMENSION and not problem.reduction.blocks:
        return INVERSION_PROOF
    discrepancy = compute_discrepancy(minimum)
    if discrepancy is not None and is_below_tangent_point(minimum.covariance, problem.initial_covariance, discrepancy):
        return ENVELOPE_PROOF
    if all(
        problem.constrained.groups[k][0].is_convex_in_precision or not dual.any()
        for k, dual in problem.reduction.map_to_blocks(minimum.duals).items()
    ) and is_closed_under_inversion(model, minimum.covariance):
        return INVERSION_PROOF
    return None


def is_closed_under_inversion(model: AffineModel, covariance: Array) -> bool:
    """The inverses of a linear space form one too exactly if it contains X Σ⁻¹ X for each of its matrices X.

    One generic X stands for all. The test is made in the norm of Σ, and then entry by entry, also for each
    basis matrix with entries of very different sizes: those that are negligible at Σ may dominate at another minimum.
    """
    if model.is_closed_under_inversion is not None:
        return model.is_closed_under_inversion
    size = model.parameter_count
    if model.has_offset or size * covariance.size > MAX_CLOSURE_ENTRIES or (factor := try_cholesky(covariance)) is None:
        return False
    whitener, basis = invert_lower(factor), model.compute_dense_basis()
    whitened = (whitener @ basis @ conjugate_transpose(whitener)).reshape(size, -1)
    norms = np.linalg.norm(whitened, axis=1).clip(1e-300)
    weights, whitened = np.cos(np.arange(1, size + 1) ** 1.5), whitened / norms[:, None]
    generic = (weights @ whitened).reshape(factor.shape)
    square = (generic @ generic).ravel()
    if not np.linalg.norm(square - np.linalg.lstsq(whitened.T, square, 1e-10)[0] @ whitened) < 1e-12 * np.linalg.norm(
        square
    ):
        return False
    magnitudes = np.abs(basis).reshape(size, -1)
    is_graded = ((magnitudes > 0) & (magnitudes < 1e-6 * magnitudes.max(axis=1, keepdims=True))).any(axis=1)
    matrices = [np.tensordot(weights / norms, basis, 1), *basis[is_graded]]
    return all(_contains_square(basis, whitener @ matrix) for matrix in matrices)


def _contains_square(basis: Array, half: Array) -> bool:
    """Return whether `half`ᴴ `half` is in the span of `basis`, to a relative accuracy in every entry."""
    product, terms = (conjugate_transpose(half) @ half).ravel(), (np.abs(half).T @ np.abs(half)).ravel()
    terms = np.where(terms > 0, terms, terms[terms > 0].min(initial=1))
    columns = basis.reshape(len(basis), -1) / terms
    columns /= np.abs(columns).max(axis=1, keepdims=True).clip(1e-300)
    residual = product / terms - np.linalg.lstsq(columns.T, product / terms, 1e-10)[0] @ columns
    return bool(np.abs(residual).max() < 1e-9)


def count_unstructured_parameters(dimension: int, is_complex: bool) -> int:
    return dimension**2 if is_complex else dimension * (dimension + 1) // 2


def compute_reduced_chi_square(minimum: Minimum, min_df: int = 1) -> float | None:
    """Return the distance between the data and the fit over its expectation under the model; None if it is unknown."""
    problem, sample, covariance = minimum.problem, minimum.problem.sample, minimum.covariance
    if sample.n is None or covariance.ndim > 2:
        return None
    null_space = problem.program.null_space
    parameter_count = problem.model.parameter_count - (0 if null_space is None else len(null_space))
    df = max(count_unstructured_parameters(sample.dimension, sample.is_complex) - parameter_count, min_df, 1)
    expected = df / sample.n / (1 + sample.is_complex)
    if (discrepancy := compute_discrepancy(minimum)) is not None and sample.n >= 2 * sample.dimension:
        return discrepancy / expected
    if problem.blocks is None:
        ratio = invert_stack(covariance[None])[0][0] @ problem.initial_covariance - np.eye(sample.dimension)
        return float((ratio * ratio.T).sum().real) / 2 / expected
    entry_variances = np.outer(get_diagonal(covariance), get_diagonal(covariance)) + np.abs(covariance) ** 2
    squares = problem.blocks.pair_counts * np.abs(problem.initial_covariance - covariance) ** 2 / entry_variances
    # Pairwise covariances differ by chance even from the unstructured estimate.
    return float(np.triu(squares).sum()) / (df + parameter_count / 3) * PAIRWISE_INFLATION


def compute_lower_bound(problem: Problem, start: Array, value: float) -> float:
    """Return a lower bound on L over the feasible set, given feasible free parameters `start` with L = `value`.

    For an affine model it is the minimum of the envelope. The Lagrangian is convex, so the error of that minimum is
    at most its gradient times the diameter of 0 ⪯ X ⪯ U·I, which is subtracted. Otherwise, and for a very large
    model, it is the unstructured minimum.
    """
    sample, size, program = problem.sample, problem.model.parameter_count, problem.program
    assert sample.log_det is not None
    d, floor = sample.dimension, sample.log_det + sample.dimension
    is_too_large = 64.0 * size * d * d > get_memory_limit() or (size * d) ** 2 > MAX_ENVELOPE_COST
    if not problem.model.is_affine or is_too_large or value - floor > MAX_ENVELOPE_DISCREPANCY:
        return floor
    envelope, result = minimize_envelope(problem, compute_tangent_point(value - floor, 60), start, ENVELOPE_ITERATIONS)
    flat = envelope.basis.reshape(size, -1)
    factor = try_cholesky(program.regularize((flat @ conjugate_transpose(flat)).real))
    if result.step is None or factor is None:
        return floor
    residual, state = envelope.compute_gradient(result.point)
    bound = sample.log_det + result.value
    for constraint, dual in zip(program.feasible_set, result.duals, strict=True):
        residual, bound = residual - dual @ constraint.matrix, bound - dual @ constraint.compute_slack(result.point)
    diameter = np.sqrt(d) * max(compute_eigenvalue_bound(value - floor), state[0].max())
    return float(max(floor, bound - np.linalg.norm(solve_lower(factor, residual)) * diameter))
