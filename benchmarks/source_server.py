"""The script that another interpreter runs for `benchmarks.versions`. It imports nothing from the harness.

Requests and replies are pickles on the standard streams. A request is (source, variables) to define the job,
or None to run it once. A reply is (error message, result).
"""

import ast
import pickle
import sys
from collections.abc import Callable
from math import nan
from time import perf_counter, process_time
from typing import Any

import numpy as np

import conegauss as cg


def compile_source(source: str, variables: dict[str, Any]) -> Callable[[], Any]:
    """A function that executes `source` and returns the value of its last expression."""
    *statements, last = ast.parse(source).body
    assert isinstance(last, ast.Expr), "the source must end in an expression"
    body = compile(ast.Module(statements, []), "<benchmark>", "exec")
    expression = compile(ast.Expression(last.value), "<benchmark>", "eval")

    def run() -> Any:
        namespace = {"cg": cg, "np": np, **variables}
        exec(body, namespace)
        return eval(expression, namespace)

    return run


def summarize_result(result: Any) -> tuple[Any, float]:
    """The covariance and the objective, each if `result` has one."""
    if isinstance(result, cg.Fit):
        return np.asarray(result.covariance), result.objective
    if isinstance(result, list):
        covariances, objectives = zip(*map(summarize_result, result), strict=True)
        return None if covariances[0] is None else np.array(covariances), float(np.mean(objectives))
    if isinstance(result, np.ndarray) and result.ndim >= 2:
        return result, nan
    return None, result if isinstance(result, float) else nan


def _time_call(run: Callable[[], Any]) -> tuple[tuple[Any, float], tuple[float, float]]:
    wall, cpu = perf_counter(), process_time()
    result = run()
    timing = perf_counter() - wall, process_time() - cpu
    return summarize_result(result), timing


def _serve_requests() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        request, message, reply = pickle.load(sys.stdin.buffer), "", None
        try:
            if request:
                run = compile_source(*request)
            else:
                reply = _time_call(run)
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
        pickle.dump((message, reply), replies, protocol=5)
        replies.flush()


if __name__ == "__main__":
    _serve_requests()
