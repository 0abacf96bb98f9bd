"""What the optimiser minimises: an objective over a feasible set."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from conegauss.optimize.feasible_set import FeasibleSet
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import Operator

# What an objective keeps between calls: arrays with one leading entry for each point.
type State = tuple[Array, ...]


def select_state(state: State, indices: Sequence[int]) -> State:
    return state if len(indices) == len(state[0]) else tuple([part.take(indices, axis=0) for part in state])


class Objective(ABC):
    """A smooth function of p unknowns, evaluated at a stack of k points at once.

    Its metric is a positive definite substitute for the Hessian, such as the Fisher matrix. `term_count` is the
    number of terms of order 1 that it sums. A line search starts at most `max_step_norm` away in the metric.
    """

    term_count = 1
    max_step_norm = inf
    # Whether some steps are cheaper by conjugate gradients than from the Hessian: those of `prefers_hessian_operator`.
    has_fast_hessian_operator = False
    # Whether `retract` follows the objective's valleys better than a straight line does.
    has_retraction = False

    @abstractmethod
    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        """Return (k,) values, +inf or NaN outside the domain, and the state for `compute_gradients`. Never raise."""

    @abstractmethod
    def compute_gradients(self, state: State) -> tuple[Array, State]:
        """Return (k, p) gradients, and the state for `compute_hessians`."""

    @abstractmethod
    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        """Return (k, p, p): `1 − metric_weights` times the Hessian plus `metric_weights` times the metric."""

    def make_hessian_operator(self, state: State, metric_weight: float) -> Operator:
        """Return the product with `compute_hessians` at the one point of `state`, for a matrix-free program."""
        raise NotImplementedError

    def retract(self, points: Array, steps: Array) -> Array:
        """Return the (k, p) ends of curves that leave `points` along `steps`, if `has_retraction`."""
        raise NotImplementedError

    def prefers_hessian_operator(self, state: State) -> bool:
        return self.has_fast_hessian_operator

    def make_preconditioner(self, point: Array) -> Operator:
        """Return an approximate inverse of the metric, for a matrix-free program."""
        raise NotImplementedError

    def compute_scales(self, point: Array) -> Array:
        """Return the change of each unknown that has a length of about 1 in the metric, for a matrix-free program."""
        raise NotImplementedError

    def compute_value(self, point: Array) -> float:
        return float(self.evaluate(point[None], [0])[0][0])

    def compute_gradient(self, point: Array) -> tuple[Array, State]:
        """Return the gradient at one point, and the state for `compute_hessians`."""
        gradients, state = self.compute_gradients(self.evaluate(point[None], [0])[1])
        return gradients[0], state

    def compute_derivatives(self, point: Array) -> tuple[Array, Array, Array]:
        """Return the gradient, the Hessian and the metric at one point."""
        gradient, state = self.compute_gradient(point)
        return gradient, self.compute_hessians(state, np.zeros(1))[0], self.compute_hessians(state, np.ones(1))[0]


class NonlinearProgram(NamedTuple):
    """Minimise `objective` over `feasible_set`; if `is_matrix_free`, by conjugate gradients with no Hessian matrix.

    The objective is constant along the rows of `null_space`, whose Gram matrix regularises each Hessian.
    """

    objective: Objective
    feasible_set: FeasibleSet
    null_space: Array | None = None
    is_matrix_free: bool = False

    def regularize(self, hessian: Array) -> Array:
        return hessian if self.null_space is None else hessian + self.null_space.T @ self.null_space
