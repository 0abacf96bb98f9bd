"""What a backend claims counts only as far as the program's own data bear it out."""

import numpy as np
import pytest
from conegauss_backends.scs import ScsBackend
from numpy.testing import assert_allclose

from conegauss import conformance
from conegauss.errors import InputError
from conegauss.ir import Backend, Block, Claim, Cone, Program, Status, polishing, solve
from conegauss.ir.triangles import svec


class FixedClaimBackend(Backend):
    name = "claiming"

    def __init__(self, *claim):
        self.claim = Claim(claim[0], "its own word", *claim[1:])

    def solve(self, form, options, tolerance):
        return self.claim


def build_planted_solution(rank=0):
    program, x, duals = conformance.build_planted_program(rank=rank)
    y = np.empty(sum(map(len, duals)))
    for rows, dual in zip(program.standard_form().block_rows, duals, strict=True):
        y[rows] = dual
    return program, x, y


@pytest.mark.parametrize(("error", "status"), [(0, "optimal"), (1e-4, "inaccurate"), (0.1, "failed")])
def test_status_follows_recomputed_residuals(error, status, monkeypatch):
    monkeypatch.setattr(polishing, "MAX_ENTRIES", 0)
    program, x, y = build_planted_solution()
    solution = solve(program, FixedClaimBackend(Status.OPTIMAL, x + error, y))
    assert (solution.status, solution.native_status) == (status, "its own word")


def test_false_claims_fail():
    program, x, y = build_planted_solution()
    for claim in [
        (Status.OPTIMAL, x, -y),
        (Status.OPTIMAL, x * np.nan, y),
        (Status.OPTIMAL, x[1:], y),
        (Status.OPTIMAL, x, None),
        (Status.INFEASIBLE, None, y),
        (Status.UNBOUNDED, x, None),
    ]:
        assert solve(program, FixedClaimBackend(*claim)).status is Status.FAILED


def test_stopped_run_is_optimal_only_within_tolerance(monkeypatch):
    monkeypatch.setattr(polishing, "MAX_ENTRIES", 0)
    program, x, y = build_planted_solution(rank=20)
    assert solve(program, FixedClaimBackend(Status.STOPPED, x + 1e-4, y)).status is Status.STOPPED
    assert solve(program, FixedClaimBackend(Status.STOPPED, x, y)).status is Status.OPTIMAL


@pytest.mark.parametrize("rank", [0, 3, 20])
def test_polishing_converges_from_nearby_point(rank):
    program, x, y = build_planted_solution(rank)
    solution = solve(program, FixedClaimBackend(Status.OPTIMAL, x + 1e-4, y - 1e-4), tolerance=1e-10)
    assert solution.status is Status.OPTIMAL
    assert_allclose(solution.x, x, atol=1e-9)


def test_conformance_suite_catches_flipped_duals():
    from conegauss_backends.clarabel import ClarabelBackend

    class Flipped(ClarabelBackend):
        def solve(self, *arguments):
            claim = super().solve(*arguments)
            return Claim(claim.status, claim.native_status, claim.x, -claim.y)

    assert {"linear_rows", "every_cone", "infeasible_lmi"} <= set(conformance.failures(Flipped(), {"max_iter": 1}))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"backend": "gurobi"}, "unknown backend 'gurobi'.*'clarabel'"),
        ({"options": "fast"}, "must map"),
        ({"options": {"no_such_option": 1}}, "no_such_option"),
        ({"tolerance": 0}, "between 0 and 1"),
    ],
)
def test_invalid_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        solve(build_planted_solution()[0], **arguments)


def test_auto_selects_solver_by_option_names():
    program = build_planted_solution()[0]
    assert solve(program).backend == solve(program, options={"max_iter": 50}).backend == "clarabel"
    assert solve(program, options={"max_iters": 5000}).backend == "scs"


def test_auto_uses_scs_for_large_lmi_and_falls_back_to_clarabel(monkeypatch):
    matrix = np.random.default_rng(0).standard_normal((12, 12))
    above = Block("above", Cone.PSD, svec(np.eye(12))[:, None], -svec(matrix + matrix.T), 12)
    program, budgets = Program([1], [above]), []
    assert solve(program).backend == "scs"

    def stall(self, form, options, tolerance):
        budgets.append(options["max_iters"])
        return Claim(Status.STOPPED, "stalled")

    monkeypatch.setattr(ScsBackend, "solve", stall)
    solution = solve(program)
    assert (solution.backend, len(budgets)) == ("clarabel", 1)
    assert solution.objective == pytest.approx(np.linalg.eigvalsh(matrix + matrix.T)[-1])


def test_lmi_too_large_for_backend_is_refused_with_one_that_fits():
    rows = 200 * 201 // 2
    program = Program([1], [Block("large", Cone.PSD, np.ones((rows, 1)), np.zeros(rows), 200)])
    with pytest.raises(InputError, match=r"GB.*backend='scs'"):
        solve(program, "clarabel")
