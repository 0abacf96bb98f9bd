"""The diagnosis of a likelihood that has no maximum, which only singular or incomplete data allow."""

import numpy as np
from scipy import linalg, sparse

from conegauss.data.sample import SINGULAR, Sample
from conegauss.errors import UnboundedError
from conegauss.ir import Cone
from conegauss.optimize import OptimizationResult
from conegauss.search.problem import Problem
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array
from conegauss.utils.labels import format_labels
from conegauss.utils.linalg import get_diagonal, standardize, try_cholesky

# The least eigenvalue of the correlation matrix at which a run is taken to diverge: if it converged, if it stalled, and
# if its last restart stalled. Below `SINGULAR_IF_PROVED`, a proof is attempted.
SINGULAR_IF_CONVERGED, SINGULAR_IF_STALLED, SINGULAR_IF_EXHAUSTED, SINGULAR_IF_PROVED = 1e-13, 1e-10, 1e-6, 1e-4
# Eigenvalues within this factor of the least one vanish with it.
CLUSTER_RATIO = 1e3
MAX_PROOF_ITERATIONS, MAX_PROOF_ENTRIES = 10, 5e6
FLOOR_REMEDY = "from Python add the constraint C >> eps * np.eye(d)"


def make_unbounded_error(sample: Sample, indices: Array) -> UnboundedError:
    names = [sample.labels[k] for k in indices]
    subject, remedy = f"the variable {format_labels(names)}", "Drop it"
    if len(names) > 1:
        subject, remedy = f"a combination of the variables {format_labels(names)}", "Drop one of them"
        if sample.n is not None and sample.n - sample.estimates_mean < len(names):
            remedy = f"There are only {sample.n} samples: use a structure with fewer parameters"
    center = "" if sample.design is None else " about the fitted mean"
    return UnboundedError(
        f"the likelihood has no maximum: {subject} does not vary{center}, and the model lets its variance "
        f"fall to zero, so that the covariance becomes singular. {remedy}, or {FLOOR_REMEDY}",
        variables=names,
    )


def check_bounded(problem: Problem, result: OptimizationResult, is_exhausted: bool) -> None:
    """Raise UnboundedError if the run has reached a singular matrix, or provably diverges towards one."""
    duals = zip(problem.program.feasible_set, result.duals, strict=False)
    is_exhausted = is_exhausted and not any(constraint.cone is Cone.PSD and dual.any() for constraint, dual in duals)
    margin = (
        SINGULAR_IF_CONVERGED if result.is_converged else SINGULAR_IF_EXHAUSTED if is_exhausted else SINGULAR_IF_STALLED
    )
    model, d = problem.model, problem.model.dimension
    if not result.is_converged and problem.blocks is None and isinstance(model, AffineModel):
        null_space = _find_singular_limit(problem, model, problem.get_free_parameters(result.point))
        if null_space is not None:
            raise make_unbounded_error(
                problem.sample, _get_support(linalg.orth(null_space * problem.sample.variances[:, None] ** 0.5))
            )
    for covariance in problem.pad_unobserved(problem.compute_covariance(result.point)).reshape(-1, d, d):
        variances = np.abs(get_diagonal(covariance)) + 1e-300
        variances = variances if result.is_converged else np.maximum(variances, problem.sample.variances)
        if try_cholesky(covariance - np.diag(margin * variances)) is not None:
            continue
        values, vectors = np.linalg.eigh(standardize(covariance, variances))
        null_space = vectors[:, values <= max(margin, CLUSTER_RATIO * values[0])]
        if values[0] < -1e-9:
            names = [problem.sample.labels[k] for k in _get_support(null_space)]
            raise UnboundedError(
                f"the likelihood has no maximum among positive definite matrices: the observed parts of "
                f"{format_labels(names)} imply an indefinite one. Use a structure with fewer parameters, "
                f"or {FLOOR_REMEDY}",
                variables=names,
            )
        # Complete data that vary along every null direction bound the likelihood, however small the variance is.
        data_variances = np.vecdot(null_space.T, (standardize(problem.initial_covariance, variances) @ null_space).T)
        # A nonlinear model approaches its singular limit along a curve, so its null space has not settled.
        is_diverging = is_exhausted and not model.is_affine and values[0] < SINGULAR_IF_STALLED
        if problem.blocks is not None or is_diverging or not data_variances.real.min() > 1e-13 * d:
            raise make_unbounded_error(problem.sample, _get_support(null_space))


def _get_support(null_space: Array) -> Array:
    return np.flatnonzero(np.linalg.norm(null_space, axis=1) > 1e-3)


def _find_singular_limit(problem: Problem, model: AffineModel, theta: Array) -> Array | None:
    """Return the null space V of a feasible, semidefinite Σ(θ) near `theta` with SV = 0, or None if none is found.

    L falls without bound along the segment to such a matrix. Gauss–Newton steps solve Σ(θ)V = 0 over θ and over V
    within the null space of S, in the units of the variances.
    """
    variances, d = np.maximum(get_diagonal(model.compute_matrix(theta)), problem.sample.variances), model.dimension
    values, vectors = np.linalg.eigh(standardize(model.compute_matrix(theta), variances))
    count = int(np.count_nonzero(values <= min(CLUSTER_RATIO * abs(values[0]), SINGULAR_IF_PROVED)))
    if not 0 < count * d * (model.parameter_count + count * d) < MAX_PROOF_ENTRIES:
        return None
    data_values, data_vectors = np.linalg.eigh(standardize(problem.initial_covariance, variances))
    kernel, scales = data_vectors[:, data_values < SINGULAR * d], model.compute_scales(variances)
    if kernel.shape[1] < count:
        return None
    # V = kernel (rotation[:, :count] + rotation[:, count:] X), which keeps V away from zero.
    rotated = kernel @ np.linalg.qr(kernel.conj().T @ vectors[:, :count], mode="complete")[0]
    null_space, complement = rotated[:, :count], rotated[:, count:]
    basis = model.basis * np.outer(variances, variances).reshape(-1, 1) ** -0.5 * scales
    for _ in range(MAX_PROOF_ITERATIONS):
        matrix = standardize(model.compute_matrix(theta), variances)
        if np.abs(residual := (matrix @ null_space).ravel()).max() < 1e-14:
            is_semidefinite = count == d or np.linalg.eigvalsh(matrix)[count] > 1e-9
            is_feasible = problem.reduction.feasible_set.contains(theta, 1e-13)
            return null_space / np.sqrt(variances)[:, None] if is_semidefinite and is_feasible else None
        by_parameters = (sparse.kron(sparse.eye_array(d), sparse.csr_array(null_space.T)) @ basis).toarray()
        by_vectors = np.kron(matrix @ complement, np.eye(count))
        jacobian = np.hstack([by_parameters, by_vectors, *[1j * by_vectors] * model.is_complex])
        if model.is_complex:
            jacobian, residual = np.vstack([jacobian.real, jacobian.imag]), np.append(residual.real, residual.imag)
        step, changes = np.split(linalg.lstsq(jacobian, -residual, 1e-12, lapack_driver="gelsy")[0], [len(theta)])
        changes = changes[: len(changes) // 2] + 1j * changes[len(changes) // 2 :] if model.is_complex else changes
        theta, null_space = theta + scales * step, null_space + complement @ changes.reshape(-1, count)
    return None
