"""SCS, a first-order solver: little memory, and the only open choice for large LMIs."""

import signal
import sys
import threading
from contextlib import nullcontext, redirect_stdout
from time import perf_counter
from typing import Any

import numpy as np
from scipy import sparse

from conegauss.errors import Argument, InputError, SolverError
from conegauss.ir import Backend, Claim, Cone, Options, StandardForm, Status

_INTERRUPTED = -5
# 2, −6 and −7 are best guesses at a limit, and come even after one iteration.
_STATUSES = {
    1: Status.OPTIMAL,
    -2: Status.INFEASIBLE,
    -1: Status.UNBOUNDED,
    **dict.fromkeys((2, -6, -7, _INTERRUPTED), Status.STOPPED),
}


class _WorkerOutput:
    """Standard output without what the main thread writes to it."""

    def __init__(self) -> None:
        self._stream = sys.stdout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return len(text) if _is_main_thread() else self._stream.write(text)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class ScsBackend(Backend):
    name = "scs"

    def memory(self, form: StandardForm, options: Options) -> float:
        return 100.0 * form.A.nnz + 500.0 * sum(form.A.shape)

    def solve(self, form: StandardForm, options: Options, tolerance: float) -> Claim:
        import scs

        settings = {
            "verbose": False,
            "linear_solver": "qdldl",
            # Anderson acceleration of the second type, applied often, saves a third of the iterations on LMIs.
            "acceleration_type_1": 0,
            "acceleration_interval": 2,
            # A minute or two of work, so that a stalled run ends in an error and does not hang.
            "max_iters": min(max(10**8 // (1 + len(form.b)), 2000), 100_000),
            "eps_abs": tolerance,
            "eps_rel": tolerance,
            **options,
        }
        A, b = form.A.tocsc(), form.b
        cones = {
            "z": len(form.orders(Cone.ZERO)),
            "l": len(form.orders(Cone.NONNEGATIVE)),
            "q": form.orders(Cone.SECOND_ORDER),
            "s": form.orders(Cone.PSD),
        }
        if not len(b):  # SCS needs a row, so give it 0 = 0
            A, b, cones = sparse.csc_array((1, len(form.c))), np.zeros(1), {"z": 1}
        data = {"P": None if form.P is None else form.P.T, "A": A, "b": b, "c": form.c}
        warm_start = {}
        if form.initial is not None and len(form.b):
            slack = b - A @ form.initial[0]
            slack[: len(form.orders(Cone.ZERO))] = 0
            warm_start = {"x": form.initial[0], "y": form.initial[1], "s": slack}

        start = perf_counter()
        try:
            solver = scs.SCS(data, cones, **settings)
        except (TypeError, ValueError, OverflowError, ImportError) as error:
            if options:
                raise InputError(f"SCS does not take the options {dict(options)}: {error}") from None
            raise SolverError(t"SCS could not set up ({error}); try {Argument('backend', "'clarabel'")}") from error
        # SCS prints a failure or an interrupt even when it is not verbose. The status says the same.
        with redirect_stdout(_WorkerOutput()) if _is_main_thread() and not settings["verbose"] else nullcontext():
            result = solver.solve(**warm_start)
        elapsed = perf_counter() - start

        info = result["info"]
        if info["status_val"] == _INTERRUPTED:
            signal.raise_signal(signal.SIGINT)  # SCS caught the signal
        status = _STATUSES.get(info["status_val"], Status.FAILED)
        y, solver_tolerance = result["y"][: len(form.b)], max(settings["eps_abs"], settings["eps_rel"])
        return Claim(status, info["status"].strip(), result["x"], y, info["iter"], elapsed, solver_tolerance)
