import io
import signal
import sys
import threading
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from conegauss_backends.clarabel import ClarabelBackend
from conegauss_backends.mosek import map_status
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import toeplitz

import conegauss as cg
from conegauss import conformance
from conegauss.ir import Backend, Block, Cone, Program, Status, solve


def test_every_backend_conforms_silently(backend, capfd):
    assert conformance.failures(backend.name, backend.stop, backend.options) == {}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("seed", range(3))
def test_quadratic_program_reaches_tight_tolerance(backend, seed):
    program, x, duals = conformance.build_planted_program(seed, rank=20)
    solution = solve(program, backend.name, backend.options, tolerance=1e-10)
    assert solution.status is Status.OPTIMAL
    assert_allclose(solution.x, x, atol=1e-7)
    assert_allclose(np.concatenate(solution.duals), np.concatenate(duals), atol=1e-6)


@pytest.mark.parametrize("backend", ["clarabel", "scs", "qics", "mosek-primal", "mosek-dual"], indirect=True)
def test_more_unknowns_than_one_picos_variable_holds(backend):
    bounds = np.linspace(1, 2, 4200)
    program = Program(np.ones(4200), [Block("bounds", Cone.NONNEGATIVE, sparse.eye_array(4200), -bounds)])
    assert_allclose(solve(program, backend.name, backend.options).x, bounds, atol=1e-5)


@pytest.mark.parametrize(
    ("backend", "options", "heading"),
    [
        ("clarabel", {"verbose": True}, "Clarabel"),
        ("scs", {"verbose": True}, "SCS"),
        ("cvxopt", {"verbosity": 1}, "pcost"),
        ("qics", {"verbosity": 1}, "QICS"),
        ("mosek", {"log": 1}, "solution summary"),
    ],
    indirect=["backend"],
)
def test_log_is_printed_on_request(backend, options, heading, capfd):
    solve(conformance.build_planted_program()[0], backend.name, backend.options | options)
    assert heading in capfd.readouterr().out


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("clarabel", {"time_limit": 1e-9}),
        ("scs", {"time_limit_secs": 1e-9}),
        ("qics", {"timelimit": 1e-9}),
        ("mosek", {"optimizerMaxTime": 1e-9}),
    ],
    indirect=["backend"],
)
def test_time_limit_stops_run(backend, options):
    assert (
        solve(conformance.build_planted_program()[0], backend.name, backend.options | options).status is Status.STOPPED
    )


@pytest.mark.parametrize("backend", ["cvxopt"], indirect=True)
@pytest.mark.parametrize("options", [{"timelimit": 1}, {"solver": "no_such_solver"}, {"solver": "osqp"}])
def test_picos_rejects_unsupported_solver_options(backend, options):
    with pytest.raises(cg.InputError, match="PICOS"):
        solve(conformance.build_planted_program()[0], "picos", options)


@pytest.fixture
def ctrl_c_raises():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


class InterruptingLog(io.StringIO):
    """A log that raises SIGINT once, on seeing the heading of the table of iterations."""

    def __init__(self, heading):
        super().__init__()
        self.heading, self.has_interrupted = heading, False

    def write(self, text):
        length = super().write(text)
        if not self.has_interrupted and self.heading in self.getvalue():
            self.has_interrupted = True
            signal.raise_signal(signal.SIGINT)
        return length


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize(
    ("backend", "options", "heading", "success"),
    [
        ("clarabel", {"verbose": True}, "pcost", "= Solved"),
        ("scs", {"verbose": True}, "pri res", "status:  solved"),
        ("cvxopt", {"verbosity": 1}, "pcost", "Optimal solution found"),
        ("qics", {"verbosity": 2}, "p_obj", "solved"),
    ],
    indirect=["backend"],
)
def test_sigint_interrupts_solver(backend, options, heading, success):
    run = partial(solve, conformance.build_planted_program()[0], backend.name, backend.options | options)
    with redirect_stdout(io.StringIO()) as whole:
        run()
    with redirect_stdout(InterruptingLog(heading)) as cut, pytest.raises(KeyboardInterrupt):
        run()
    assert success in whole.getvalue()
    assert success not in cut.getvalue()


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize("backend", ["mosek"], indirect=True)
def test_sigint_sets_mosek_callback_result(backend, monkeypatch):
    import mosek

    answers, callbacks, optimize = [], [], mosek.Task.optimize

    def interrupted(task):
        poll = partial(callbacks[-1], mosek.callbackcode.intpnt, [], [], [])
        answers.append(poll())
        signal.raise_signal(signal.SIGINT)
        answers.append(poll())
        return optimize(task)

    monkeypatch.setattr(mosek.Task, "set_InfoCallback", lambda task, call: callbacks.append(call))
    monkeypatch.setattr(mosek.Task, "optimize", interrupted)
    with pytest.raises(KeyboardInterrupt):
        solve(conformance.build_planted_program()[0], "mosek")
    assert answers == [0, 1]


@pytest.mark.parametrize(
    ("names", "status"),
    [
        (("prim_infeas_cer", "ok", "primal"), Status.INFEASIBLE),
        (("prim_infeas_cer", "ok", "dual"), Status.UNBOUNDED),
        (("dual_infeas_cer", "ok", "dual"), Status.INFEASIBLE),
        (("unknown", "trm_max_time", "dual"), Status.STOPPED),
        (("unknown", "trm_stall", "dual"), Status.FAILED),
        (("optimal", "trm_stall", "dual"), Status.OPTIMAL),
    ],
)
def test_mosek_statuses(names, status):
    assert map_status(*names) is status


@pytest.mark.parametrize("form", ["primal", "dual"])
def test_mosek_itself_conforms_where_it_is_licensed(form):
    pytest.importorskip("mosek")
    try:
        conformance.check_linear_rows(partial(solve, backend="mosek"))
    except cg.SolverError as error:
        if "no valid licence" not in str(error):
            raise
        pytest.skip(f"MOSEK has no licence here ({error.status})")
    assert conformance.failures("mosek", {"intpntMaxIterations": 1}, {"form": form}) == {}


def test_scs_gets_fewer_iterations_for_larger_program(capfd):
    for rows, limit in [(10, 100_000), (19_999, 5000), (60_000, 2000)]:
        block = Block("signs", Cone.NONNEGATIVE, sparse.eye_array(rows), np.zeros(rows))
        solve(Program(np.ones(rows), [block]), "scs", {"verbose": True})
        assert f"max_iters: {limit}," in capfd.readouterr().out


def test_missing_licence_is_named_and_auto_is_not_affected(monkeypatch):
    mosek = pytest.importorskip("mosek")

    def unlicensed(task):
        raise mosek.Error(mosek.rescode.err_missing_license_file, "License cannot be located.")

    monkeypatch.setattr(mosek.Task, "optimize", unlicensed)
    program = conformance.build_planted_program()[0]
    with pytest.raises(cg.SolverError, match=r"no valid licence.*'clarabel', 'scs' and 'picos'") as caught:
        solve(program, "mosek")
    assert caught.value.status == "err_missing_license_file"
    assert solve(program).status is Status.OPTIMAL
    pytest.importorskip("picos")
    assert solve(program, "picos").status is Status.OPTIMAL


@pytest.mark.parametrize("name", ["mosek", "picos"])
def test_missing_package_gives_install_command(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(cg.InputError, match=rf'pip install "\.\[{name}\]"'):
        solve(conformance.build_planted_program()[0], name)


def test_picos_gives_mosek_tolerances_that_it_accepts(monkeypatch):
    pytest.importorskip("picos")
    mosek = pytest.importorskip("mosek")

    def reached(task):
        raise mosek.Error(mosek.rescode.err_missing_license_file, "the optimiser was reached")

    monkeypatch.setattr(mosek.Task, "optimize", reached)
    with pytest.raises(cg.SolverError, match="the optimiser was reached"):
        solve(conformance.build_planted_program()[0], "picos", {"solver": "mosek"}, tolerance=1e-10)


@pytest.mark.parametrize("backend", ["mosek"], indirect=True)
@pytest.mark.parametrize("solver", ["mosek", "mskfsn"])
@pytest.mark.filterwarnings("ignore:Problem.is_continuous is deprecated")
def test_mosek_through_picos_conforms(backend, solver):
    pytest.importorskip("picos")
    assert conformance.failures("picos", {"max_iterations": 1}, {"solver": solver}) == {}
    with pytest.raises(cg.InputError, match="PICOS"):
        solve(conformance.build_planted_program()[0], "picos", {"solver": solver, "max_iterations": -4})


@pytest.mark.parametrize("value", [-5, 10**30, 1e300, None, "many"])
def test_out_of_range_option_raises_input_error(backend, value):
    (name,) = backend.stop
    if backend.name == "picos":
        name = "no_such_option"  # PICOS passes any iteration limit on
    with pytest.raises(cg.InputError, match=name):
        solve(conformance.build_planted_program()[0], backend.name, backend.options | {name: value})


@pytest.mark.usefixtures("ctrl_c_raises")
def test_interrupted_scs_prints_nothing_and_keeps_other_threads_output(capfd):
    def interrupt():
        print("from a thread")
        signal.raise_signal(signal.SIGINT)

    program = cg.compile(cov=np.diag(np.geomspace(1, 1e4, 8)), structure=cg.Toeplitz(), approximation=cg.Segments())
    solve(program, "scs", {"max_iters": 1})
    timer = threading.Timer(0.5, interrupt)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        solve(program, "scs", {"eps_abs": 0, "eps_rel": 0, "max_iters": 10**6})
    timer.join()
    assert capfd.readouterr() == ("from a thread\n", "")


class Panic(BaseException):
    """Like PyO3's PanicException, this is not an Exception."""


@pytest.mark.parametrize("outcome", [ZeroDivisionError("a bug"), Panic("a panic"), None])
def test_backend_failure_raises_solver_error(outcome):
    class Faulty(Backend):
        name = "faulty"

        def solve(self, form, options, tolerance):
            if outcome is not None:
                raise outcome

    with pytest.raises(cg.SolverError, match="'faulty' failed with") as caught:
        solve(conformance.build_planted_program()[0], Faulty())
    assert outcome is None or caught.value.__cause__ is outcome


def test_clarabel_panic_is_typed_and_auto_falls_back_to_scs(monkeypatch):
    import clarabel

    create_solver = clarabel.DefaultSolver
    # Clarabel panics on a matrix that is stored by rows.
    monkeypatch.setattr(clarabel, "DefaultSolver", lambda P, c, A, *rest: create_solver(P, c, A.tocsr(), *rest))
    program = conformance.build_planted_program()[0]
    with pytest.raises(cg.SolverError, match="PanicException"):
        solve(program, "clarabel")
    assert (solve(program).backend, solve(program).status) == ("scs", Status.OPTIMAL)


def test_clarabel_memory_estimate_covers_fill_in(monkeypatch):
    """The peaks were measured: 235 MB for the rational program, and 444 MB for the segments."""
    S = toeplitz(0.7 ** np.arange(16))
    rational = cg.compile(cov=S, structure=cg.Toeplitz(), approximation=cg.Rational(lower=0.01))
    segments = cg.compile(cov=S[:12, :12], structure=cg.Toeplitz(), approximation=cg.Segments(delta=1e-2))
    for program, gigabytes in [(rational, "0.2"), (segments, "0.42")]:
        monkeypatch.setenv("CONEGAUSS_MEMORY_GB", gigabytes)
        with pytest.raises(cg.InputError, match=r"with clarabel would need.*backend='scs'"):
            solve(program, "clarabel", {"max_iter": 1})


@pytest.mark.parametrize("rank", [3, 20])
@pytest.mark.parametrize("ordered", [True, False])
def test_linearised_form_keeps_cone_order_and_solution_prefix(rank, ordered):
    class Linearising(ClarabelBackend):
        def solve(self, form, options, tolerance):
            linear = form.linearised() if ordered else form.linearised(ordered=False)
            ranks = [list(Cone).index(stack.cone) for stack in linear.stacks]
            assert linear.P is None and (ranks == sorted(ranks)) == ordered
            claim = super().solve(linear, options, tolerance)
            return replace(claim, x=claim.x[: len(form.c)], y=claim.y[: len(form.b)])

    program, x, duals = conformance.build_planted_program(rank=rank)
    solution = solve(program, Linearising())
    assert_allclose(np.r_[solution.x, *solution.duals], np.r_[x, *duals], atol=1e-5)
