"""The checks that every backend must pass. Run them with `python -m conegauss.conformance NAME`.

Each check takes a function that solves a `Program`, and raises AssertionError on a wrong answer. The
answers are closed forms, or are planted by choosing a point and duals that meet the optimality conditions.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.testing import assert_allclose, assert_equal
from numpy.typing import ArrayLike

from conegauss.errors import ConegaussError, InputError
from conegauss.ir import Backend, Block, Cone, Options, Program, Solution, Status, solve
from conegauss.ir.triangles import svec
from conegauss.utils.arrays import Array

Solver = Callable[[Program], Solution]
Check = Callable[[Solver], None]

# Order 4 with distinct entries: the two ways to pack a triangle agree up to order 2.
_MATRIX = np.array([[2.0, -1, 0.5, 3], [-1, -1.5, 0.25, 0.75], [0.5, 0.25, 4, -2], [3, 0.75, -2, 1]])


def _make_block(cone: Cone, matrix: object, offset: object, order: int = 1) -> Block:
    return Block(cone.value, cone, np.array(matrix), np.array(offset), order)


def _assert_status(solution: Solution, status: Status) -> None:
    assert_equal(solution.status, status, f"{solution.native_status}; {solution.residuals}")


def _assert_optimum(solution: Solution, objective: float, x: object, *duals: object) -> None:
    if solution.status is not Status.INACCURATE:  # which is allowed, if the numbers are right
        _assert_status(solution, Status.OPTIMAL)
    assert_allclose(solution.objective, objective, rtol=1e-6, atol=1e-6, err_msg="objective")
    assert_allclose(solution.x, np.array(x), atol=1e-3, err_msg="x")
    for actual, expected in zip(solution.duals, duals, strict=False):
        assert_allclose(actual, np.array(expected), atol=1e-3, err_msg="dual")


def check_linear_rows(run: Solver) -> None:
    blocks = _make_block(Cone.NONNEGATIVE, np.eye(2), [0, -0.25]), _make_block(Cone.ZERO, [[1, 1]], [-1])
    _assert_optimum(run(Program(np.array([2, 3]), blocks, constant=5)), 7.25, [0.75, 0.25], [0, 1], [2])


def check_second_order_cone(run: Solver) -> None:
    ball = _make_block(Cone.SECOND_ORDER, np.eye(3, 2, -1), [2, 0, 0], 3)
    _assert_optimum(run(Program(np.array([3, -4]), (ball,))), -10, [-1.2, 1.6], [5, 3, -4])


def check_largest_eigenvalue(run: Solver) -> None:
    values, vectors = np.linalg.eigh(_MATRIX)
    upper_bound = _make_block(Cone.PSD, svec(np.eye(4))[:, None], -svec(_MATRIX), 4)
    dual = svec(np.outer(vectors[:, -1], vectors[:, -1]))
    _assert_optimum(run(Program(np.ones(1), (upper_bound,))), values[-1], values[-1:], dual)


def check_nearest_psd_matrix(run: Solver) -> None:
    values, vectors = np.linalg.eigh(_MATRIX)
    nearest, target = svec(vectors * np.maximum(values, 0) @ vectors.T), svec(_MATRIX)
    program = Program(-target, (_make_block(Cone.PSD, np.eye(10), np.zeros(10), 4),), np.eye(10))
    _assert_optimum(run(program), -nearest @ nearest / 2, nearest, nearest - target)


def check_matrix_unknown(run: Solver) -> None:
    """The least tr(MX) over X ⪰ 0 of trace 1, with the unknowns in reverse order and in units of ½."""
    values, vectors = np.linalg.eigh(_MATRIX)
    to_matrix, identity = np.eye(10)[::-1] / 2, svec(np.eye(4))
    blocks = _make_block(Cone.PSD, to_matrix, np.zeros(10), 4), _make_block(Cone.ZERO, [identity @ to_matrix], [-1])
    x = 2 * svec(np.outer(vectors[:, 0], vectors[:, 0]))[::-1]
    solution = run(Program(svec(_MATRIX) @ to_matrix, blocks))
    _assert_optimum(solution, values[0], x, svec(_MATRIX) - values[0] * identity, values[:1])


def check_no_constraints(run: Solver) -> None:
    _assert_optimum(run(Program(np.array([-4, -5]), (), np.array([[2, 1], [1, 2]]))), -7, [1, 2])


def check_redundant_rows(run: Solver) -> None:
    blocks = (
        _make_block(Cone.ZERO, [[1, 1], [2, 2], [0, 0]], [-1, -2, 0]),
        _make_block(Cone.PSD, np.empty((0, 2)), [], 3),
        _make_block(Cone.NONNEGATIVE, [[0, 0], [1, 0]], [1, 0]),
    )
    _assert_optimum(run(Program(np.zeros(2), blocks, np.eye(2))), 0.25, [0.5, 0.5])


def check_cones_of_order_one(run: Solver) -> None:
    blocks = _make_block(Cone.PSD, [[1, 0]], [-1]), _make_block(Cone.SECOND_ORDER, [[0, 1]], [-2])
    _assert_optimum(run(Program(np.array([3, 4]), blocks)), 11, [1, 2], [3], [4])


def build_planted_program(seed: int = 0, rank: int = 0) -> tuple[Program, Array, list[Array]]:
    """Return a program with stacks of every cone, out of order, and its one solution and duals.

    `rank` is that of the quadratic term.
    """
    rng = np.random.default_rng(seed)

    def draw_lmi_pairs(order: int, count: int) -> tuple[Array, Array]:
        vectors = np.linalg.qr(rng.standard_normal((count, order, order)))[0]
        return svec(vectors[..., 1:] @ vectors[..., 1:].mT), svec(vectors[..., :1] @ vectors[..., :1].mT)

    pairs: list[tuple[Cone, int, ArrayLike, ArrayLike]] = [
        (Cone.PSD, 4, *draw_lmi_pairs(4, 2)),
        (Cone.NONNEGATIVE, 1, [0, 1, 2], [1.5, 0, 0]),
        (Cone.SECOND_ORDER, 3, [1, 0.6, 0.8, 2, 0, 1], [2, -1.2, -1.6, 0, 0, 0]),
        (Cone.PSD, 3, *draw_lmi_pairs(3, 3)),
        (Cone.ZERO, 1, [0, 0], [1, -2]),
        (Cone.PSD, 4, *draw_lmi_pairs(4, 1)),
    ]
    x, root = rng.standard_normal(12), rng.standard_normal((rank, 12))
    blocks, duals = [], [np.ravel(dual) for *_, dual in pairs]
    for cone, order, slack, _ in pairs:
        matrix = rng.standard_normal((np.size(slack), len(x)))
        blocks.append(_make_block(cone, matrix, np.ravel(slack) - matrix @ x, order))
    cost = sum(block.matrix.T @ dual for block, dual in zip(blocks, duals, strict=True)) - root.T @ root @ x
    return Program(cost, tuple(blocks), root.T @ root, 1.5), x, duals


def _check_planted(run: Solver, rank: int) -> None:
    program, x, duals = build_planted_program(rank=rank)
    _assert_optimum(run(program), program.value(x), x, *duals)


def check_infeasible_rows(run: Solver) -> None:
    blocks = _make_block(Cone.NONNEGATIVE, np.eye(2), [-1, -1]), _make_block(Cone.ZERO, [[1, 1]], [-1])
    _assert_status(run(Program(np.zeros(2), blocks, np.eye(2))), Status.INFEASIBLE)


def check_contradictory_equalities(run: Solver) -> None:
    blocks = _make_block(Cone.ZERO, [[1, 1], [2, 2]], [-1, -3]), _make_block(Cone.NONNEGATIVE, np.eye(2), [0, 0])
    _assert_status(run(Program(np.ones(2), blocks)), Status.INFEASIBLE)


def check_infeasible_lmi(run: Solver) -> None:
    indefinite = _make_block(Cone.PSD, svec(np.diag([0, 0, 1, 1]))[:, None], svec(_MATRIX), 4)
    _assert_status(run(Program(np.ones(1), (indefinite,))), Status.INFEASIBLE)


def check_unbounded_lmi(run: Solver) -> None:
    upper_bound = _make_block(Cone.PSD, svec(np.eye(4))[:, None], -svec(_MATRIX), 4)
    _assert_status(run(Program(-np.ones(1), (upper_bound,))), Status.UNBOUNDED)


CHECKS: dict[str, Check] = {
    **{name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")},
    "every_cone": partial(_check_planted, rank=0),
    "every_cone_singular_quadratic": partial(_check_planted, rank=3),
    "every_cone_dense_quadratic": partial(_check_planted, rank=20),
}


def check_stopped(run: Solver) -> None:
    """`run` must carry options that stop the solver after its first iteration."""
    _assert_status(run(build_planted_program()[0]), Status.STOPPED)


def check_unknown_option(run: Solver) -> None:
    """`run` must carry an option that the solver does not know."""
    np.testing.assert_raises(InputError, run, build_planted_program()[0])


def failures(backend: str | Backend, stop: Options, options: Options | None = None) -> dict[str, str]:
    """Return the message of each check that `backend` fails; `stop` limits its solver to one iteration."""
    runs: dict[str, tuple[Check, Options]] = {
        **{name: (check, {}) for name, check in CHECKS.items()},
        "stopped": (check_stopped, stop),
        "unknown_option": (check_unknown_option, {"no_such_option": 1}),
    }
    messages = {}
    for name, (check, extra) in runs.items():
        try:
            check(partial(solve, backend=backend, options={**(options or {}), **extra}))
        except (AssertionError, ConegaussError) as error:
            messages[name] = str(error).strip()
    return messages


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m conegauss.conformance", description="Check a backend.")
    parser.add_argument("backend")
    parser.add_argument("--stop", type=json.loads, required=True, help="JSON options for one iteration")
    parser.add_argument("--options", type=json.loads, help="JSON options for every check")
    messages = failures(**vars(parser.parse_args()))
    for name, message in messages.items():
        print(f"FAILED {name}: {message}\n")
    print(f"{len(CHECKS) + 2 - len(messages)} passed, {len(messages)} failed")
    raise SystemExit(bool(messages))


if __name__ == "__main__":
    main()
