"""Best-first branch and bound over boxes, in batches. It is deterministic, and its memory is bounded."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from conegauss.proofs.boxes import BoxBounder
from conegauss.proofs.spectral import PROOF_TOLERANCE
from conegauss.utils.arrays import Array

# Past this many open boxes the smallest are split first, so that their number grows only with the depth of the tree.
MAX_OPEN_BOX_COUNT = 200_000
# A box this small, relative to its distance from the estimate, is left open: rounding limits its bound.
MIN_RELATIVE_WIDTH = 1e-10
MAX_BATCH_SIZE, MAX_BATCH_ENTRIES = 1024, 1_000_000
# A batch below this fraction of the full size costs about as much as one box, so its boxes are split further.
SMALL_BATCH_DIVISOR = 16
# The default work, in units of about a microsecond, by the largest dimension of the boxes that it applies to. Few
# dimensions are nearly sure to close, and many are not likely to.
WORK_BUDGETS = {3: 6e7, 9: 1e7, np.inf: 1e6}
# However cheap a node is, the default limit is this to the power of one more than the dimension.
MAX_NODES_PER_DIMENSION = 22


class BranchAndBoundState(NamedTuple):
    """`value` is the best objective known, and no feasible objective is below `lower_bound`."""

    value: float
    lower_bound: float
    node_count: int

    @property
    def is_proved(self) -> bool:
        return self.lower_bound >= self.value - PROOF_TOLERANCE


def plan_nodes(bounder: BoxBounder) -> tuple[int, int]:
    """Return the default node limit and the batch size. They depend on sizes, not on the clock."""
    likelihood, constraints = bounder.likelihood, bounder.constraints
    size, lmi_orders = likelihood.parameter_count, np.array([len(lmi[0]) for lmi in constraints.semidefinite])
    entry_count = size**2 + constraints.linear.size + 10 * (lmi_orders**2).sum()
    work = 5 + 0.05 * size**2 + constraints.linear.size / 100 + 0.15 * (lmi_orders**2).sum()
    for stack in likelihood.stacks:
        d, cell_entries = stack.order, stack.cells.size * (size + stack.cells.shape[2])
        block_work = 0.1 * size if d == 1 else 3 + d * d * (0.2 + 0.03 * size) + d * (size + d) ** 2 * size / 3000
        work += len(stack.weights) * min(block_work, d**3 * (size + 4) / 1500 + 30 * d * size) + cell_entries / 100
        entry_count += (
            (stack.basis[0].size + len(stack.cells) * d * d) * size + cell_entries + len(stack.weights) * d * size**2
        )
    budget = next(budget for dimension, budget in WORK_BUDGETS.items() if size <= dimension)
    node_limit = min(budget / work, MAX_NODES_PER_DIMENSION ** min(max(size, 2) + 1, 5))
    return max(int(float(f"{node_limit:.1g}")), 1), int(np.clip(MAX_BATCH_ENTRIES // entry_count, 2, MAX_BATCH_SIZE))


def _bisect_boxes(centers: Array, half_widths: Array, axes: Array) -> tuple[Array, Array]:
    shifts = np.eye(centers.shape[1])[axes] * half_widths / 2
    return np.vstack([centers - shifts, centers + shifts]), np.tile(half_widths - shifts, (2, 1))


def run_branch_and_bound(
    bounder: BoxBounder,
    value: float,
    max_nodes: int,
    batch_size: int,
    minimize_from: Callable[[Array], float],
    report_progress: Callable[[BranchAndBoundState], None],
) -> BranchAndBoundState:
    """Bound at most `max_nodes` boxes, given a feasible objective `value`.

    `minimize_from` gets feasible parameters with a lower objective, and returns the best objective known afterwards.
    """
    chart = bounder.chart
    centers, half_widths = (chart.upper + chart.lower)[None] / 2, (chart.upper - chart.lower)[None] / 2
    inherited, parameter_count = np.full(1, -np.inf), centers.shape[1]
    # Each row holds the centre, the half-widths, the axis to split and the bound of an open box.
    boxes = np.empty((0, 2 * parameter_count + 2))
    node_count, closed_bound, least_start_value = 0, np.inf, np.inf
    while True:
        found = bounder.bound_boxes(centers, half_widths, value - PROOF_TOLERANCE)
        node_count, best = node_count + len(centers), int(found.values.argmin())
        if found.values[best] < min(value, least_start_value) - PROOF_TOLERANCE:
            least_start_value = found.values[best]
            value = min(value, minimize_from(chart.compute_parameters(centers[best], found.scales[best])))
        bounds = np.fmax(found.bounds, inherited)
        is_resolved = (half_widths <= MIN_RELATIVE_WIDTH * (1 + np.abs(centers))).all(axis=1)
        is_closed = is_resolved | (bounds >= value - PROOF_TOLERANCE)
        closed_bound = bounds.min(initial=closed_bound, where=is_closed)
        boxes = np.vstack([boxes, np.column_stack([centers, half_widths, found.split_axes, bounds])[~is_closed]])
        state = BranchAndBoundState(value, float(boxes[:, -1].min(initial=min(closed_bound, value))), node_count)
        report_progress(state)
        is_open = boxes[:, -1] < value - PROOF_TOLERANCE
        count = min(int(is_open.sum()), max(batch_size // 2, 1), (max_nodes - node_count) // 2)
        if not count or (closed_bound < value - PROOF_TOLERANCE and state.lower_bound == closed_bound):
            return state
        priorities = boxes[:, -1]
        if len(boxes) > MAX_OPEN_BOX_COUNT:
            priorities = np.log(boxes[:, parameter_count:-2]).sum(axis=1)
        selected = np.argpartition(np.where(is_open, priorities, np.inf), count - 1)[:count]
        closed_bound = boxes[:, -1].min(initial=closed_bound, where=~is_open)
        is_open[selected] = False
        parents, boxes = boxes[selected], boxes[is_open]
        centers, half_widths = parents[:, :parameter_count], parents[:, parameter_count:-2]
        centers, half_widths = _bisect_boxes(centers, half_widths, parents[:, -2].astype(int))
        while 2 * len(centers) <= min(batch_size // SMALL_BATCH_DIVISOR, max_nodes - node_count):
            centers, half_widths = _bisect_boxes(centers, half_widths, half_widths.argmax(axis=1))
        inherited = np.tile(parents[:, -1], len(centers) // count)
