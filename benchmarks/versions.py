"""Time the same source code on this version of conegauss and on another installed one."""

import pickle
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks.records import OURS, PREVIOUS, Executables, Implementation, Job, Output, Problem, Timing
from benchmarks.source_server import compile_source, summarize_result


def compare_versions(source: str, executables: Executables) -> dict[str, Implementation]:
    """The implementations `OURS` and, if its interpreter is given, `PREVIOUS`.

    `source` is Python statements that end in an expression. It can use `cg`, `np`, `data` and the problem's options
    by name, which must be plain data such as arrays and frames; the problem's structure is not passed. The value is a
    fit, a list of fits, a covariance matrix, a stack of them or a float, which is taken as the objective.
    """
    implementations: dict[str, Implementation] = {OURS: partial(_prepare_local_job, source)}
    if executables.previous_python:
        implementations[PREVIOUS] = partial(_prepare_remote_job, source, executables.previous_python)
    return implementations


def _get_variables(problem: Problem) -> dict[str, Any]:
    return {"data": problem.data, **problem.options}


def _prepare_local_job(source: str, problem: Problem) -> Job:
    return Job(compile_source(source, _get_variables(problem)), lambda result: Output(*summarize_result(result)))


@cache
def _start_server(python: str) -> Any:
    # With -P the checkout is not on the path, so the interpreter imports its own conegauss.
    command = [python, "-P", str(Path(__file__).with_name("source_server.py"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=sys.prefix)


def _send_request(python: str, request: object) -> Any:
    server = _start_server(python)
    pickle.dump(request, server.stdin, protocol=5)
    server.stdin.flush()
    error, reply = pickle.load(server.stdout)
    if error:
        raise RuntimeError(error)
    return reply


def _prepare_remote_job(source: str, python: str, problem: Problem) -> Job:
    _send_request(python, (source, _get_variables(problem)))
    return Job(lambda: _send_request(python, None), lambda reply: Output(*reply[0])._replace(timing=Timing(*reply[1])))
