"""The likelihood and the criteria of a projection onto a geodesic family, as objectives for the optimiser."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from conegauss.geodesics.criteria import SINGULAR_REMEDY, Spectral
from conegauss.geodesics.inputs import MatrixFactor, factor_definite, factor_semidefinite, sum_row_squares, try_factor
from conegauss.geodesics.nested import Frame, GeodesicNode, build_frame, walk_tree
from conegauss.geodesics.spectra import RangeError, compute_log_spectrum, exponentiate
from conegauss.objectives.gaussian import MAX_NONLINEAR_STEP
from conegauss.optimize import Objective, State
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize

DIFFERENCE_STEP = 1e-6


def _factor_sample(S: Array) -> Array:
    return root.factor if isinstance(root := try_factor(S), MatrixFactor) else factor_semidefinite(S, "S")


class ProjectionObjective(Objective):
    """A `spectral` function of S⁻¹Σ(t), or the likelihood if that is None. The metric is the affine-invariant one.

    It works on factors, which keeps it accurate for ill-conditioned anchors.
    """

    def __init__(
        self, evaluate: Callable[[Array], tuple[MatrixFactor, Array]], S: Array, spectral: Spectral | None
    ) -> None:
        self._evaluate, self.spectral = evaluate, spectral
        self.term_count, self.max_step_norm = len(S), MAX_NONLINEAR_STEP * len(S) ** 0.5
        self.sample = _factor_sample(S) if spectral is None else factor_definite(S, "S", SINGULAR_REMEDY).inverse

    def _differentiate(self, t: Array) -> tuple[float, Array, Array]:
        """Return the value, gradient and metric at t."""
        try:
            root, jacobian = self._evaluate(t)
            if self.spectral is None:
                whitened = root.inverse @ self.sample
                value = root.log_det + np.vdot(whitened, whitened).real
                slope = np.eye(len(whitened)) - whitened @ conjugate_transpose(whitened)
            else:
                logs, vectors = compute_log_spectrum(conjugate_transpose(self.sample @ root.factor))
                value, slope = (
                    self.spectral.value(logs),
                    vectors * self.spectral.slope(logs) @ conjugate_transpose(vectors),
                )
        except RangeError, np.linalg.LinAlgError:
            return np.inf, 0 * t, np.eye(len(t))
        flat = jacobian.reshape(len(t), -1)
        return float(value), np.vecdot(flat, slope.ravel()).real, (flat @ conjugate_transpose(flat)).real

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        values, gradients, metrics = map(np.array, zip(*map(self._differentiate, points), strict=True))
        return np.where(np.isfinite(gradients).all(axis=1), values, np.inf), (gradients, metrics, points)

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        return state[0], state

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        hessians = state[1].copy()
        for gradient, metric, t, hessian, weight in zip(*state, hessians, metric_weights, strict=True):
            if weight < 1:
                steps = DIFFERENCE_STEP / np.sqrt(np.maximum(metric.diagonal(), 1))
                differences = np.array([self._differentiate(t + step)[1] - gradient for step in np.diag(steps)])
                hessian += (1 - weight) * (symmetrize(differences / steps[:, None]) - metric)
        return hessians


class _Point(NamedTuple):
    theta: Array
    frame: Frame
    whitened: Array  # Y with Y Yᴴ = G⁻¹ S G⁻ᴴ
    variances: Array  # the diagonal of Y Yᴴ


class _Derivatives(NamedTuple):
    point: _Point
    gradient: Array
    inner_jacobian: Array  # (inner parameters, d²)
    ratio: Array  # G⁻¹ S G⁻ᴴ


class NestedLikelihood(Objective):
    """The likelihood on a tree of geodesics, with a last parameter for the scale if `has_scale`.

    The outermost t and the scale move Σ along the diagonal of one frame, so their columns of the Hessian have a closed
    form. Only those of the inner parameters take a difference of gradients, and so another decomposition.
    """

    def __init__(self, tree: GeodesicNode, has_scale: bool, S: Array) -> None:
        self.tree, self.has_scale, self.sample = tree, has_scale, _factor_sample(S)
        self.inner_count = sum(isinstance(node, GeodesicNode) for node in walk_tree(tree)) - 1
        self.term_count, self.max_step_norm = len(S), MAX_NONLINEAR_STEP * len(S) ** 0.5

    def _evaluate_point(self, theta: Array) -> tuple[float, _Point | None]:
        times = iter(theta.tolist())
        try:
            frame, t, log_scale = build_frame(self.tree, times), next(times), next(times, 0.0)
            scales = frame.compute_scales(t)
            scales = scales * exponentiate(np.array(log_scale / 2)) if self.has_scale else scales
        except RangeError, np.linalg.LinAlgError:
            return np.inf, None
        variances = sum_row_squares(whitened := frame.inverse @ self.sample / scales[:, None])
        return frame.compute_log_det(t) + len(scales) * log_scale + variances.sum(), _Point(
            theta, frame, whitened, variances
        )

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        values, states = np.empty(len(points)), np.empty(len(points), object)
        for k, theta in enumerate(points):
            values[k], states[k] = self._evaluate_point(theta)
        return values, (states,)

    def _get_outer_jacobian(self, frame: Frame) -> Array:
        """Return the diagonals of the whitened derivatives in the outermost t and the scale."""
        return np.array([2 * frame.logs, np.ones(self.term_count)]) if self.has_scale else 2 * frame.logs[None]

    def _differentiate(self, point: _Point) -> _Derivatives:
        d, count = self.term_count, self.inner_count
        jacobian = np.reshape(point.frame.compute_jacobian(point.theta[count]), (count, d * d))
        ratio = point.whitened @ conjugate_transpose(point.whitened)
        inner = (jacobian[:, :: d + 1].sum(axis=1) - np.vecdot(jacobian, ratio.ravel())).real
        gradient = np.concatenate([inner, self._get_outer_jacobian(point.frame) @ (1 - point.variances)])
        return _Derivatives(point, gradient, jacobian, ratio)

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        derivatives = np.fromiter(map(self._differentiate, state[0]), object)
        return np.array([part.gradient for part in derivatives]), (derivatives,)

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        hessians = []
        for derivatives, weight in zip(state[0], metric_weights.tolist(), strict=True):
            hessians.append(metric := self._compute_metric(derivatives))
            if weight < 1:
                metric += (1 - weight) * (self._compute_hessian(derivatives, metric) - metric)
        return np.array(hessians)

    def _compute_metric(self, derivatives: _Derivatives) -> Array:
        inner, outer = derivatives.inner_jacobian, self._get_outer_jacobian(derivatives.point.frame)
        diagonals = np.concatenate([inner[:, :: self.term_count + 1].real, outer])
        metric = diagonals @ diagonals.T
        metric[: len(inner), : len(inner)] = (inner @ conjugate_transpose(inner)).real
        return metric

    def _compute_hessian(self, derivatives: _Derivatives, metric: Array) -> Array:
        (theta, frame, _, variances), gradient, jacobian, ratio = derivatives
        d, count, outer, hessian = self.term_count, self.inner_count, self._get_outer_jacobian(frame), metric.copy()
        hessian[count:, count:] = outer * variances @ outer.T
        if not count:
            return hessian
        # A unit of an outer parameter with the diagonal x scales entry (i, j) of `ratio` by exp(−(xᵢ + xⱼ)/2).
        hessian[count:, :count] = outer @ np.vecdot(jacobian.reshape(count, d, d), ratio).real.T
        changes = np.reshape(frame.compute_jacobian(theta[count], differentiate=True), jacobian.shape)
        hessian[count, :count] += (changes[:, :: d + 1].sum(axis=1) - np.vecdot(changes, ratio.ravel())).real
        hessian[:count, count:] = hessian[count:, :count].T
        for k in range(count):
            shifted = theta.copy()
            shifted[k] += (step := DIFFERENCE_STEP / max(metric[k, k], 1) ** 0.5)
            if (point := self._evaluate_point(shifted)[1]) is not None:
                hessian[k, :count] = (self._differentiate(point).gradient - gradient)[:count] / step
        return symmetrize(hessian)
