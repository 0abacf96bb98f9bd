"""Geodesics between geodesics: a binary tree whose leaves are anchors and whose inner nodes each hold one t."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from conegauss.geodesics.inputs import MatrixFactor, sum_row_squares
from conegauss.geodesics.spectra import check_resolvable, exponentiate
from conegauss.utils.arrays import Array, conjugate_transpose

# A singular value decomposition is read from the square from this order on, up to this condition number of the square.
MIN_SQUARED_ORDER, MAX_SQUARED_CONDITION = 24, 1e6
# A difference of exponentials loses digits where its exponents are closer than this.
MIN_EXPONENT_DIFFERENCE = 1e-2


@dataclass(frozen=True, eq=False)
class GeodesicNode:
    """The geodesic from `start` to `end`. Its t comes after the parameters of both."""

    start: Node
    end: Node
    bounds: tuple[float, float]

    @cached_property
    def constant_frame(self) -> Frame | None:
        """Between two anchors, the frame is the same for every t."""
        if isinstance(self.start, MatrixFactor) and isinstance(self.end, MatrixFactor):
            return Frame(self.start, self.end, [], [])
        return None


Node = MatrixFactor | GeodesicNode


def walk_tree(node: Node) -> Iterator[Node]:
    """Every node, each inner node after its branches."""
    if isinstance(node, GeodesicNode):
        yield from walk_tree(node.start)
        yield from walk_tree(node.end)
    yield node


def permute_tree(node: Node, order: list[int]) -> Node:
    """The same tree with the variables in another order."""
    if isinstance(node, GeodesicNode):
        return GeodesicNode(permute_tree(node.start, order), permute_tree(node.end, order), node.bounds)
    return node.permute_variables(order)


class Frame:
    """The geodesic between two matrices, in the singular vectors of G₀⁻¹G₁ = U diag(exp `logs`) Vᴴ.

    At t it has the root G₀ U diag(exp(t `logs`)). A whitened change of one end reaches that point with its (i, j)
    entry multiplied by sinh(sΔ) / sinh(Δ), where Δ = logsᵢ − logsⱼ and s is that end's weight, 1 − t or t.
    A whitened derivative is a matrix, or the vector of its diagonal. Products are formed on first use.
    """

    def __init__(
        self, start: MatrixFactor, end: MatrixFactor, start_jacobian: list[Array], end_jacobian: list[Array]
    ) -> None:
        self.start, self.end, self._jacobians = start, end, (start_jacobian, end_jacobian)
        self.left, self.logs, self._right = _decompose(start.inverse @ end.factor, bool(end_jacobian))

    @cached_property
    def factor(self) -> Array:
        return self.start.factor @ self.left

    @cached_property
    def inverse(self) -> Array:
        return conjugate_transpose(self.left) @ self.start.inverse

    @cached_property
    def _rotated_jacobians(self) -> tuple[list[Array], ...]:
        """The derivatives of each end in its singular vectors, divided by sinh(Δ)."""
        divisors = self._compute_sinh(1.0) if any(self._jacobians) else 1
        return tuple(
            [
                (conjugate_transpose(basis) * J if J.ndim == 1 else conjugate_transpose(basis) @ J) @ basis / divisors
                for J in jacobian
            ]
            for basis, jacobian in zip((self.left, self._right), self._jacobians, strict=True)
        )

    @cached_property
    def _differences(self) -> Array:
        return self.logs[:, None] - self.logs + 1e-30

    @cached_property
    def _small_indices(self) -> Array:
        return np.flatnonzero(np.abs(self._differences) < MIN_EXPONENT_DIFFERENCE)

    def _compute_sinh(self, weight: float) -> Array:
        """Return sinh(`weight` Δ). For a large matrix only d exponentials are taken, except where Δ is small."""
        if len(self.logs) < MIN_SQUARED_ORDER or abs(weight) < MIN_EXPONENT_DIFFERENCE:
            return np.sinh(weight * self._differences)
        powers = np.exp(np.outer([weight, -weight], self.logs - self.logs.mean()))
        result = powers.T @ (powers[::-1] * [[0.5], [-0.5]])
        result.flat[self._small_indices] = np.sinh(weight * self._differences.take(self._small_indices))
        return result

    def compute_scales(self, t: float) -> Array:
        scales = exponentiate(t * self.logs)
        check_resolvable(scales if t >= 0 else scales[::-1])
        return scales

    def compute_log_det(self, t: float) -> Array:
        return (1 - t) * self.start.log_det + t * self.end.log_det

    def compute_root(self, t: float) -> MatrixFactor:
        scales = self.compute_scales(t)
        return MatrixFactor(self.factor * scales, self.inverse / scales[:, None], self.compute_log_det(t))

    def compute_jacobian(self, t: float, differentiate: bool = False) -> list[Array]:
        """Return the whitened derivatives at t in the parameters of the ends; or else their derivatives in t."""
        jacobian = []
        for weight, sign, rotated in zip((1 - t, t), (-1, 1), self._rotated_jacobians, strict=True):
            if rotated:
                multipliers = self._compute_sinh(weight)
                if differentiate:
                    multipliers = sign * self._differences * np.sqrt(1 + multipliers**2)
                jacobian += [multipliers * derivative for derivative in rotated]
        return jacobian


def build_frame(node: GeodesicNode, times: Iterator[float]) -> Frame:
    """Return the frame between the two branches, whose parameters are the next of `times`."""
    if node.constant_frame is not None:
        return node.constant_frame
    (start, start_jacobian), (end, end_jacobian) = evaluate_tree(node.start, times), evaluate_tree(node.end, times)
    return Frame(start, end, start_jacobian, end_jacobian)


def evaluate_tree(node: Node, times: Iterator[float]) -> tuple[MatrixFactor, list[Array]]:
    """Return a root G of the matrix Σ at `times`, and G⁻¹ (∂Σ/∂t) G⁻ᴴ for each t; the last as its diagonal."""
    if isinstance(node, MatrixFactor):
        return node, []
    frame, t = build_frame(node, times), next(times)
    return frame.compute_root(t), [*frame.compute_jacobian(t), 2 * frame.logs]


def _decompose(matrix: Array, needs_right: bool) -> tuple[Array, Array, Any]:
    """Return U, log σ (descending) and, at least if `needs_right`, V of `matrix` = U diag(σ) Vᴴ."""
    # An eigendecomposition of the square is three times as fast, but squares the condition number.
    if len(matrix) >= MIN_SQUARED_ORDER and np.ptp(np.log(sum_row_squares(matrix))) < np.log(MAX_SQUARED_CONDITION):
        values, left = np.linalg.eigh(matrix @ conjugate_transpose(matrix))
        if values[0] * MAX_SQUARED_CONDITION > values[-1]:
            singular, left = np.sqrt(values[::-1]), left[:, ::-1].copy()
            return left, np.log(singular), conjugate_transpose(matrix) @ left / singular if needs_right else None
    left, singular, right = np.linalg.svd(matrix)
    check_resolvable(singular)
    return left, np.log(singular), conjugate_transpose(right)


def convert_weights(node: Node, weights: Iterator[float]) -> tuple[float, list[float]]:
    """The total weight, and the t that give each leaf its weight in log Σ when the anchors commute."""
    if isinstance(node, MatrixFactor):
        return next(weights), []
    (start, start_times), (end, end_times) = convert_weights(node.start, weights), convert_weights(node.end, weights)
    total = start + end
    return total, [*start_times, *end_times, end / total if abs(total) > 1e-8 else 0.5]


def compute_log_det(node: Node, times: Iterator[float]) -> Array:
    """log det Σ, which is linear along each geodesic and so needs no factorisation."""
    if isinstance(node, MatrixFactor):
        return node.log_det
    start, end = compute_log_det(node.start, times), compute_log_det(node.end, times)
    return start + next(times) * (end - start)
