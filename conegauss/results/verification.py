"""The optimality conditions at a returned matrix, recomputed from the user's expressions.

Nothing here reads the rows over θ that those expressions were compiled to, so an error in the rows shows as a residual.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from conegauss.constraints.canonicalization import CanonicalConstraint
from conegauss.constraints.constrained_model import ConstrainedModel
from conegauss.ir import Cone
from conegauss.optimize.options import get_objective_scale
from conegauss.search.minimum import Minimum
from conegauss.utils.arrays import Array, symmetrize
from conegauss.utils.linalg import get_diagonal, solve_cholesky, standardize, try_cholesky

# A violation is relative to the variances of the estimate, up to this multiple of the largest number in the problem.
MAX_VARIANCE_GROWTH = 100.0


class Residuals(NamedTuple):
    stationarity: float
    complementarity: float


class ConstraintCheck:
    """The user's expressions at Σ(θ), with all their elements end to end."""

    def __init__(self, constrained: ConstrainedModel, theta: Array, covariance: Array, data_variances: Array) -> None:
        self.constrained, self.theta, self.covariance = constrained, theta, covariance
        self.data_variances = data_variances
        self.expressions = expressions = [c.source.expression for c in constrained.stated if c.source is not None]
        sizes = [expression.constant.size for expression in expressions]
        self.ends = np.cumsum(sizes, dtype=int)
        self.entries = np.concatenate([np.empty(0, int), *(e.entries.ravel() for e in expressions)])
        self.weights = np.concatenate([np.empty(0), *(e.weights.ravel() for e in expressions)])
        self.constant = np.concatenate([np.empty(0), *(e.constant.ravel() for e in expressions)])
        term_counts = np.repeat(np.array([e.entries.shape[-1] for e in expressions], int), sizes)
        self.elements = np.arange(len(self.constant)).repeat(term_counts)
        self.values = self.constant + _sum_by_index(
            self.elements, self.weights * covariance.ravel()[self.entries], sum(sizes)
        )

    def _compute_scales(self) -> Array:
        """Return the magnitude of each element's terms, which a diverged estimate cannot inflate."""
        count, magnitudes = len(self.constant), np.abs(self.weights)
        weight_sums = _sum_by_index(self.elements, magnitudes, count)
        bounds = np.abs(self.constant[weight_sums > 0]) / weight_sums[weight_sums > 0]
        offset = self.constrained.model.linearize(self.theta).offset
        largest = max(self.data_variances.max(), bounds.max(initial=0), np.abs(offset).max())
        deviations = np.sqrt(np.minimum(np.abs(get_diagonal(self.covariance)), MAX_VARIANCE_GROWTH * largest))
        rows, columns = np.divmod(self.entries, len(deviations))
        terms = _sum_by_index(self.elements, magnitudes * deviations[rows] * deviations[columns], count)
        return np.abs(self.constant) + terms + 1e-300

    @cached_property
    def violations(self) -> dict[str, float]:
        """The relative violation of each constraint that has one, and of each other part of an intersection."""
        constrained, violations = self.constrained, dict[str, float]()
        if constrained.stated:
            scales = self._compute_scales()
            is_satisfied = self.values.real >= 0
            for constraint, expression, end in zip(
                constrained.stated, self.expressions, self.ends.tolist(), strict=True
            ):
                part = slice(end - expression.constant.size, end)
                if constraint.cone is not Cone.NONNEGATIVE or not is_satisfied[part].all():
                    violation = compute_violation(constraint.cone, self.values[part], scales[part])
                    violations[constraint.name] = max(violation, violations.get(constraint.name, 0.0))
        deviations = np.sqrt(np.abs(get_diagonal(self.covariance)))
        for other, name in constrained.other_models.items():
            parameters = other.extract_parameters(self.covariance)
            scales = np.outer(deviations, deviations).ravel() + abs(other.basis) @ np.abs(parameters)
            errors = np.abs(other.compute_matrix(parameters) - self.covariance).ravel() / scales
            excess = 0 * parameters if other.bounds is None else parameters - np.clip(parameters, *other.bounds)
            violations[name] = max(errors.max(), np.abs(excess / other.compute_scales(deviations**2)).max(initial=0))
        for own in constrained.own:
            norms = abs(own.matrix) @ constrained.model.compute_scales(self.data_variances)
            if (margin := own.compute_margin(self.theta)) < 0:
                violations[own.name] = -margin / (abs(own.matrix) @ np.abs(self.theta) + norms).max()
        return violations

    def apply_duals(self, duals: dict[CanonicalConstraint, Array]) -> tuple[Array, float]:
        """Return the gradient over θ of the duals times the slacks, and the sum of the magnitudes of those products."""
        constrained, gradient, complementarity = self.constrained, np.zeros(len(self.theta)), 0.0
        for constraint in (*constrained.own, *constrained.implied):
            if len(dual := duals[constraint]):
                gradient += dual @ constraint.matrix
                if constraint.cone is not Cone.ZERO:
                    complementarity += abs(float(dual @ constraint.compute_slack(self.theta)))
        if len(self.constant):
            flat = np.concatenate([c.unpack_dual(duals[c]).ravel() for c in constrained.stated]).conj()
            sizes = np.diff(self.ends, prepend=0)
            products = np.bincount(np.arange(len(sizes)).repeat(sizes), (flat * self.values).real, len(sizes))
            complementarity += float(np.abs(products) @ [c.cone is not Cone.ZERO for c in constrained.stated])
            weights = _sum_by_index(self.entries, flat[self.elements] * self.weights, self.covariance.size)
            weights = symmetrize(weights.reshape(self.covariance.shape).mT)
            jacobian = constrained.model.linearize(self.theta)
            gradient += jacobian.apply_adjoint(weights if jacobian.is_complex else weights.real)
        return gradient, float(complementarity)


def _sum_by_index(index: Array, values: Array, count: int) -> Array:
    sums = np.bincount(index, values.real, count)
    return sums + 1j * np.bincount(index, values.imag, count) if values.dtype.kind == "c" else sums


def compute_violation(cone: Cone, values: Array, scales: Array) -> float:
    if cone is Cone.PSD:
        shape = (round(len(values) ** 0.5),) * 2
        diagonal = scales.reshape(shape).diagonal()
        diagonal = np.where(diagonal > 1e-300, diagonal, scales.max())
        return -float(np.linalg.eigvalsh(standardize(symmetrize(values.reshape(shape)), diagonal))[0])
    if cone is Cone.SECOND_ORDER:
        return float((np.linalg.norm(values[1:]) - values[0].real) / np.linalg.norm(scales).clip(1e-300))
    return float(((np.abs(values) if cone is Cone.ZERO else -values.real) / scales).max(initial=0))


def compute_residuals(minimum: Minimum, check: ConstraintCheck, duals: dict[CanonicalConstraint, Array]) -> Residuals:
    """Return the norm of the Lagrangian's gradient in the Fisher metric, and the sum of duals times slacks."""
    problem, program, point = minimum.problem, minimum.problem.program, minimum.point
    if not len(point):
        return Residuals(0.0, 0.0)
    constraint_gradient, complementarity = check.apply_duals(duals)
    for mapping in (problem.reduction.mapping, problem.preconditioner):
        constraint_gradient = constraint_gradient if mapping is None else mapping.apply_transpose(constraint_gradient)
    with np.errstate(all="ignore"):
        gradient, state = program.objective.compute_gradient(point)
        residual = gradient - constraint_gradient
        if program.is_matrix_free:
            step = program.objective.make_preconditioner(point)(residual)
        else:
            problem.check_hessian_memory("measuring stationarity", "use the default fit")
            step = _solve_semidefinite(
                program.regularize(program.objective.compute_hessians(state, np.ones(1))[0]), residual
            )
    return Residuals(float(np.sqrt(abs(residual @ step))) / get_objective_scale(minimum.value), complementarity)


def _solve_semidefinite(matrix: Array, right: Array) -> Array:
    if (factor := try_cholesky(matrix)) is not None:
        return solve_cholesky(factor, right)
    scales = np.where(matrix.diagonal() > 0, matrix.diagonal(), 1)
    return (
        standardize(np.linalg.pinv(np.nan_to_num(standardize(matrix, scales)), 1e-14, hermitian=True), scales) @ right
    )
