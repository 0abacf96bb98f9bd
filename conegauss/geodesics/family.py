"""Families with several parameters: geodesics between geodesics, and a free overall scale."""

from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from functools import reduce
from typing import Any, Self

import numpy as np

from conegauss.errors import InputError, SolverError, UnboundedError
from conegauss.geodesics.criteria import (
    Spectral,
    SpectralFunction,
    UserFunction,
    count_real_components,
    read_criterion,
)
from conegauss.geodesics.geodesic import Geodesic
from conegauss.geodesics.inputs import (
    Bounds,
    MatrixFactor,
    factor_anchor,
    read_bounds,
    read_matrix,
    read_parameters,
    select_labels,
    try_factor,
)
from conegauss.geodesics.line_search import fit_variances
from conegauss.geodesics.model import DEFAULT_STARTS, GeodesicStructure
from conegauss.geodesics.nested import (
    GeodesicNode,
    Node,
    build_frame,
    compute_log_det,
    convert_weights,
    evaluate_tree,
    permute_tree,
    walk_tree,
)
from conegauss.geodesics.objective import NestedLikelihood
from conegauss.geodesics.projection import Projection
from conegauss.geodesics.spectra import MIN_LOG_EIGENVALUE, compute_relative_spectrum, exponentiate
from conegauss.optimize import ConicSolver, FeasibleSet, NonlinearProgram, Objective, OptimizerOptions, Start, minimize
from conegauss.optimize.feasible_set import make_bound_constraint
from conegauss.utils.arrays import Array, as_count, conjugate_transpose, symmetrize
from conegauss.utils.labels import Labels, get_column_labels, match_labels
from conegauss.utils.limits import check_memory

# How far past its anchors an inner t may go when it has no bound of its own.
INNER_MARGIN = 2.0


def _limit_inner_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    lower, upper = bounds
    return (
        lower if lower > -np.inf else min(0, upper) - INNER_MARGIN,
        upper if upper < np.inf else max(1, lower) + INNER_MARGIN,
    )


class GeodesicFamily(GeodesicStructure):
    """Go `t1` of the way from the first anchor to the second, then `t2` of the way to the third, and so on.

    Parameters
    ----------
    anchors : sequence of (d, d) array_like or Geodesic
        A `Geodesic` brings its own t and bounds: two of them give the geodesics between two geodesics.
    scale : bool, default False
        Whether to multiply the matrix by exp(log_scale), a last and unbounded parameter.
    bounds : (lower, upper), optional
        Of every other t; either may be None. Without finite bounds, every t but the last stays within [−2, 3]. Near
        the last anchor those lose their effect, and the cost could keep falling as one of them diverges.

    Examples
    --------
    >>> family = cg.GeodesicFamily([np.eye(2), np.diag([1, 4])], scale=True)
    >>> family.parameter_names, family.project(np.diag([1, 2])).t.round(6) + 0
    (('t1', 'log_scale'), array([0.5, 0. ]))
    """

    _is_identified = False

    def __init__(self, anchors: Iterable[Any], *, scale: bool = False, bounds: Bounds = None) -> None:
        if not isinstance(anchors, Iterable) or hasattr(anchors, "columns"):
            raise InputError("anchors must be a list of matrices or geodesics")
        anchors, limits = list(anchors), read_bounds(bounds)
        self.labels = select_labels(
            anchor.labels if isinstance(anchor, Geodesic) else get_column_labels(anchor) for anchor in anchors
        )
        if not anchors or (len(anchors) == 1 and not scale and not isinstance(anchors[0], Geodesic)):
            raise InputError("a GeodesicFamily needs two anchors or more, or one with scale=True")
        branches = [self._make_branch(anchor, f"anchor {index}") for index, anchor in enumerate(anchors)]
        self._tree = reduce(lambda start, end: GeodesicNode(start, end, limits), branches)
        self.scale = bool(scale)
        if len(sizes := {len(leaf.factor) for leaf in self._leaves}) > 1:
            raise InputError(f"the anchors must have one size, but have {sorted(sizes)} variables")
        node_bounds = [node.bounds for node in walk_tree(self._tree) if isinstance(node, GeodesicNode)]
        node_bounds[:-1] = map(_limit_inner_bounds, node_bounds[:-1])
        self._lower, self._upper = np.array(node_bounds + self.scale * [(-np.inf, np.inf)]).T
        self._bounds, self._anchor_count = (self._lower, self._upper), len(self._leaves)

    def _make_branch(self, anchor: Any, what: str) -> Node:
        if not isinstance(anchor, Geodesic):
            return factor_anchor(read_matrix(anchor, what, self.labels), what)
        A, B = (anchor._align_variables(self.labels) if self.labels else anchor).anchors
        return GeodesicNode(factor_anchor(A, what), factor_anchor(B, what), anchor.bounds)

    def __repr__(self) -> str:
        return f"GeodesicFamily(dimension={self.dimension}, parameters={self.parameter_names})"

    @property
    def _leaves(self) -> list[MatrixFactor]:
        return [node for node in walk_tree(self._tree) if isinstance(node, MatrixFactor)]

    @property
    def dimension(self) -> int:
        return len(self._leaves[0].factor)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(f"t{index}" for index in range(1, len(self._leaves))) + self.scale * ("log_scale",)

    @property
    def is_complex(self) -> bool:
        return any(np.iscomplexobj(leaf.factor) for leaf in self._leaves)

    def _align_variables(self, labels: Labels) -> Self:
        if self.labels in (None, labels):
            return self
        other, order = copy(self), match_labels(self.labels, labels, "each anchor")
        other.labels, other._tree = labels, permute_tree(self._tree, order)
        return other

    def __call__(self, t: Any) -> Array:
        """Return the matrices at parameters of shape (..., p), in the order of `parameter_names`."""
        t, p, d = read_parameters(t), len(self._lower), self.dimension
        if t.shape[-1:] != (p,):
            raise InputError(f"t must end in an axis for {self.parameter_names}, but has shape {t.shape}")
        check_memory(64 * t.size / p * d * d, "these matrices", "ask for fewer t at a time")
        factors = np.reshape([self._compute_root(row).factor for row in t.reshape(-1, p)], (*t.shape[:-1], d, d))
        return symmetrize(factors @ conjugate_transpose(factors))

    def project(
        self,
        S: Any,
        criterion: str | SpectralFunction = "natural",
        *,
        seed: int = 0,
        starts: int | None = None,
    ) -> Projection:
        """Return the best of the minima reached from several starts.

        Parameters
        ----------
        S, criterion
            As in `Geodesic.project`. A function given as the criterion must be differentiable.
        seed : int, default 0
        starts : int, default 8

        Returns
        -------
        Projection
        """
        count = DEFAULT_STARTS if starts is None else as_count(starts, "starts", 1)
        S = read_matrix(S, "S", self.labels, self.dimension, stack=True)
        spectral = read_criterion(criterion)
        is_convex = self._anchor_count <= 2 and not isinstance(spectral, UserFunction)
        t, cost = np.empty((*S.shape[:-2], len(self._lower))), np.empty(S.shape[:-2])
        for position in np.ndindex(cost.shape):
            rng = np.random.default_rng(as_count(seed, "seed", 0))
            t[position], cost[position] = self._minimize(S[position], spectral, 1 if is_convex else count, rng)
        if spectral is not None:
            cost = spectral.report(cost, count_real_components(S, *(leaf.factor for leaf in self._leaves)))
        optimality = "global" if is_convex else "local"
        return Projection(t, cost[()], optimality, (t == self._lower) | (t == self._upper), self)

    def _evaluate(self, t: Array) -> tuple[MatrixFactor, Array]:
        root, whitened_jacobian = evaluate_tree(self._tree, iter(t))
        if self.scale:
            d, scales = len(root.factor), exponentiate(t[-1] / 2)
            root = MatrixFactor(root.factor * scales, root.inverse / scales, root.log_det + d * t[-1])
            whitened_jacobian.append(np.ones(d))
        return root, np.array([np.diag(part) if part.ndim == 1 else part for part in whitened_jacobian])

    def _compute_root(self, t: Array) -> MatrixFactor:
        if self.scale or not isinstance(self._tree, GeodesicNode):
            return super()._compute_root(t)
        return build_frame(self._tree, iter(t)).compute_root(t[-1])

    def _make_objective(self, S: Array, spectral: Spectral | None) -> Objective:
        if spectral is None and isinstance(self._tree, GeodesicNode):
            return NestedLikelihood(self._tree, self.scale, S)
        return super()._make_objective(S, spectral)

    def _minimize(
        self, S: Array, spectral: Spectral | None, count: int, rng: np.random.Generator
    ) -> tuple[Array, float]:
        bounds = make_bound_constraint(self._lower, self._upper)
        program = NonlinearProgram(self._make_objective(S, spectral), FeasibleSet(bounds))
        starts = [Start(point, point, is_feasible=True) for point in self._generate_starts(S, count, rng)]
        results = sorted(minimize(program, starts, OptimizerOptions(), ConicSolver()), key=lambda result: result.value)
        # A minimum is no answer if a run that did not converge got lower.
        for result in results:
            if result.is_converged and result.value <= results[0].value + 1e-7 * max(1, abs(results[0].value)):
                active = result.duals[0] > 0
                t = np.clip(result.point, self._lower, self._upper)
                t[np.abs(bounds.matrix[active]).argmax(axis=1)] = -bounds.offset[active] * bounds.matrix[active].sum(
                    axis=1
                )
                return t + 0.0, result.value if spectral is None or isinstance(spectral, UserFunction) else max(
                    result.value, 0
                )
        where = ", ".join(f"{name} = {x:.4g}" for name, x in zip(self.parameter_names, results[0].point, strict=True))
        if not isinstance(try_factor(S), MatrixFactor):
            raise UnboundedError(
                f"the sample covariance is singular and the likelihood is still rising at {where}; "
                "set bounds on t, or use more samples"
            )
        raise SolverError(
            f"the search found no minimum: its best run did not converge, at {where}; "
            "set bounds on t, such as (0, 1), or put the anchors in another order",
            status="not converged",
        )

    def _check_identified(self) -> None:
        """Derivatives that are dependent at a generic point are dependent everywhere."""
        if self._is_identified:
            return
        _, whitened_jacobian = self._evaluate(np.random.default_rng(0).uniform(0.3, 0.7, len(self._lower)))
        columns = whitened_jacobian.reshape(len(whitened_jacobian), -1).T
        for count, name in enumerate(self.parameter_names, start=1):
            if np.linalg.matrix_rank(np.vstack([columns.real, columns.imag])[:, :count], tol=1e-9) < count:
                raise InputError(
                    f"{name} is not identified: it moves the matrix only as earlier parameters do, if at "
                    "all; drop an anchor that repeats, is a multiple of another or lies between two others"
                )
        self._is_identified = True

    def _generate_starts(self, S: Array, count: int, rng: np.random.Generator) -> Array:
        """First the answer for anchors that commute with S, then the even mixture, then random points."""
        self._check_identified()
        leaves, d = self._leaves, self.dimension
        even = convert_weights(self._tree, iter(np.ones(len(leaves))))[1]
        base = try_factor(S)
        if not isinstance(base, MatrixFactor):
            middle = evaluate_tree(self._tree, iter(even))[0]
            size = np.vdot(middle.inverse, middle.inverse @ S).real / d or 1.0
            base = factor_anchor(symmetrize(S + size * middle.factor @ conjugate_transpose(middle.factor)) / 2, "S")
        # Seen from S the anchors lie at these logarithms; the mixture nearest to 0 is nearest to S.
        spectra = [compute_relative_spectrum(base, leaf) for leaf in leaves]
        first, *rest = (vectors * logs @ conjugate_transpose(vectors) for logs, vectors in spectra)
        columns = np.array([log - first for log in rest] + self.scale * [np.eye(d)]).reshape(-1, d * d)
        gram, target = (columns.conj() @ columns.T).real, -(columns.conj() @ first.ravel()).real
        weights = np.linalg.lstsq(gram, target)[0][: len(rest)]
        fitted = convert_weights(self._tree, iter([1 - weights.sum(), *weights]))[1]
        random = rng.normal(0.5, 1, (count, len(rest)))
        points = [np.clip(t, self._lower[: len(t)], self._upper[: len(t)]) for t in (fitted, even, *random)]
        if not self.scale:
            return np.array(points[:count])
        return np.array(
            [np.append(t, (base.log_det - compute_log_det(self._tree, iter(t))) / d) for t in points[:count]]
        )

    def _refine_starts(self, starts: Array, S: Array) -> Array:
        """The likelihood is convex in the outermost t, so every minimum is at the best one for its inner t."""
        if self.scale or not isinstance(self._tree, GeodesicNode):
            return starts
        for t in starts:
            with suppress(InputError, UnboundedError, np.linalg.LinAlgError):
                frame = build_frame(self._tree, iter(t))
                variances = np.vecdot(frame.inverse, frame.inverse @ S).real
                if variances.min() > 0 and np.abs(frame.logs).max() > MIN_LOG_EIGENVALUE:
                    t[-1] = fit_variances(2 * frame.logs, variances[None], (self._lower[-1], self._upper[-1]))[0]
        return starts
