"""Unconstrained Newton steps for many small runs at once."""

import numpy as np

from conegauss.optimize.program import State, select_state
from conegauss.optimize.records import Step
from conegauss.optimize.subproblems import SubproblemSolver
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import check_definite_stack, solve_definite_stack


class StackedSubproblemSolver(SubproblemSolver):
    def solve_stack(self, gradients: Array, state: State, metric_weights: Array) -> tuple[Step, list[int]]:
        """Return the steps of `solve` as one, whose fields have a leading axis, and the indices of the shifted models.

        The decrement is NaN where a model is not positive definite after any shift.
        """
        hessians = self._compute_hessians(state, metric_weights)
        directions, factors, indefinite = solve_definite_stack(hessians, -gradients)
        is_newton = metric_weights == 0
        if indefinite:
            is_newton[indefinite] = False
            metrics = self._compute_hessians(select_state(state, indefinite), np.ones(len(indefinite)))
            hessians, metrics = hessians[indefinite], np.ascontiguousarray(metrics)
            hessians += self._choose_shifts(hessians, metrics)[:, None, None] * metrics
            directions[indefinite], factors[indefinite], _ = solve_definite_stack(hessians, -gradients[indefinite])
        slopes = np.vecdot(gradients, directions)
        return Step(directions, -slopes, slopes, is_newton, factor=factors), indefinite

    def _choose_shifts(self, hessians: Array, metrics: Array) -> Array:
        """Return the first result of `_find_shifts` for each pair, by a bisection of all of them together."""
        shifts = np.array(self.options.hessian_shifts)
        # The first shift that succeeds is one of `count` from `lowest` on. The last two give the same result.
        lowest, count = np.zeros(len(hessians), int), len(shifts) - 1
        while count > 1:
            shifted = shifts[lowest + (count // 2 - 1), None, None] * metrics
            shifted += hessians
            lowest += ~check_definite_stack(shifted) * (count // 2)
            count -= count // 2
        return shifts[lowest + 1]
