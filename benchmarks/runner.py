"""Run a benchmark: each implementation in its own process, in interleaved rounds, under time and memory limits."""

import multiprocessing
import os
import resource
import sys
from contextlib import ExitStack, closing, suppress
from math import nan
from multiprocessing.connection import Connection
from statistics import median
from time import perf_counter, process_time
from typing import Any

import cloudpickle
import numpy as np
import psutil

from benchmarks.records import Benchmark, Implementation, Job, Measurement, Output, Problem, RunOptions, Status
from tests.reference import entry_error, objective

MIN_ROUND_SECONDS = 0.05
_POLL_SECONDS = 0.2
_IMPORT_SECONDS = 10.0  # added to the timeout of the warm-up
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024

# Forking from a small server starts quickly, and inherits none of the harness's own memory.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.runner", "benchmarks.implementations"])


def run_benchmark(benchmark: Benchmark, options: RunOptions) -> list[Measurement]:
    """An implementation's time is the minimum, over the rounds, of its median call in a round."""
    with ExitStack() as stack:
        workers = []
        for name, implementation in {**benchmark.implementations, **benchmark.peers}.items():
            workers.append(stack.enter_context(closing(_Worker(benchmark, name, options))))
            workers[-1].warm_up(implementation)
        for _ in range(options.round_count):
            for worker in workers:
                if worker.measurement.status == "ok" and worker.total_seconds <= benchmark.time_budget:
                    worker.run_round()
    reference = workers[0].output
    for worker in workers:
        output, measurement = worker.output, worker.measurement
        if output.covariance is not None and reference.covariance is not None:
            errors = map(entry_error, _as_stack(output.covariance), _as_stack(reference.covariance), strict=False)
            measurement.error = float(max(errors))
        values = [_compute_objective(each, benchmark.problem) for each in (output, reference)]
        measurement.excess = values[0] - values[1]
    return [worker.measurement for worker in workers]


def _as_stack(matrices: np.ndarray) -> np.ndarray:
    return np.reshape(matrices, (-1, *np.shape(matrices)[-2:]))


def _compute_objective(output: Output, problem: Problem) -> float:
    """L of complete samples, averaged over a stack of data sets; otherwise the objective that was reported."""
    is_complete = isinstance(problem.data, np.ndarray) and not np.isnan(problem.data).any()
    if output.covariance is None or not is_complete or {"design", "penalty"} & set(problem.options):
        return output.objective
    rows = _as_stack(problem.data)
    if not problem.options.get("assume_centered"):
        rows = rows - rows.mean(axis=1, keepdims=True)
    sample_covariances = rows.mT @ rows.conj() / rows.shape[1]
    return float(np.mean(list(map(objective, _as_stack(output.covariance), sample_covariances, strict=False))))


class _Worker:
    """The harness's handle on one implementation's process."""

    def __init__(self, benchmark: Benchmark, name: str, options: RunOptions) -> None:
        self.measurement = Measurement(benchmark.name, name, is_peer=name in benchmark.peers)
        self.output, self.total_seconds = Output(), 0.0
        self._benchmark, self._options = benchmark, options
        self._pipe, child_pipe = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve_requests, args=(child_pipe, options.use_cpu_time), daemon=True)
        self._process.start()
        child_pipe.close()

    def warm_up(self, implementation: Implementation) -> None:
        message = cloudpickle.dumps((implementation, self._benchmark.problem, self._benchmark.warm_up))
        self._send_request(message, is_warm_up=True)

    def run_round(self) -> None:
        if reply := self._send_request(b""):
            times, self.output = reply
            record = self.measurement
            self.total_seconds += sum(times)
            record.call_count += len(times)
            if not record.seconds < median(times):
                record.seconds, record.note = median(times), self.output.note
                record.setup_seconds, record.solve_seconds = self.output.setup_seconds, self.output.solve_seconds

    def _send_request(self, message: bytes, is_warm_up: bool = False) -> Any:
        """Return the reply; or None, after recording the failure in the measurement."""
        timeout, gigabytes = min(self._benchmark.timeout, self._options.timeout), self._options.max_gigabytes
        self._pipe.send_bytes(message)
        start = self._read_clock()
        while True:
            status, content, peak = self._receive_reply() if self._pipe.poll(_POLL_SECONDS) else (None, None, 0)
            if self._record_memory(peak) > gigabytes * 1e9:
                status, content = "out of memory", f"terminated above {gigabytes:g} GB"
            elif not status and self._read_clock() - start > timeout + is_warm_up * _IMPORT_SECONDS:
                status, content = "timed out", f"terminated after {timeout:g} s" + " of warm-up" * is_warm_up
            if status == "ok":
                return content
            if status:
                break
        self.close(timeout=0)
        record, self.output = self.measurement, Output()
        is_lower_bound = status == "timed out" and not (is_warm_up or record.call_count)
        record.status, record.note = status, str(content)
        record.seconds, record.setup_seconds, record.solve_seconds = timeout if is_lower_bound else nan, nan, nan
        return None

    def _read_clock(self) -> float:
        if not self._options.use_cpu_time:
            return perf_counter()
        seconds = 0.0
        for process in self._list_processes():
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    def _receive_reply(self) -> tuple[Status, Any, int]:
        try:
            return self._pipe.recv()
        except EOFError:
            self._process.join()
            return "failed", f"crashed with exit status {self._process.exitcode}", 0

    def _list_processes(self) -> list[psutil.Process]:
        """The worker's process and its descendants."""
        with suppress(psutil.NoSuchProcess):
            if self._process.is_alive():
                process = psutil.Process(self._process.pid)
                return [*process.children(recursive=True), process]
        return []

    def _record_memory(self, peak: int) -> int:
        """The resident bytes of the largest process, which is R where R does the work."""
        for process in self._list_processes():
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
        self.measurement.megabytes = float(np.fmax(self.measurement.megabytes, peak / 1e6))
        return peak

    def close(self, timeout: float = 1.0) -> None:
        """An idle process exits when its pipe closes. A busy one is killed, with its descendants."""
        processes = self._list_processes()
        self._pipe.close()
        self._process.join(timeout)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join()


def _serve_requests(pipe: Connection, use_cpu_time: bool) -> None:
    """Warm up, then run one round for each request."""
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    def send_reply(status: Status, content: object) -> None:
        usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        pipe.send((status, content, max(each.ru_maxrss for each in usage) * _RSS_UNIT))

    try:
        job = _prepare_job(*cloudpickle.loads(pipe.recv_bytes()))
        send_reply("ok", None)
        while True:
            pipe.recv_bytes()
            send_reply("ok", _time_round(job, use_cpu_time))
    except Exception as error:
        status: Status = "missing" if isinstance(error, ModuleNotFoundError | FileNotFoundError) else "failed"
        with suppress(BrokenPipeError):  # the harness has closed the pipe
            send_reply(status, f"{type(error).__name__}: {' '.join(str(error).split())}")


def _prepare_job(implementation: Implementation, problem: Problem, warm_up: Problem | None) -> Job:
    job = implementation(warm_up or problem)
    job.run()
    return implementation(problem) if warm_up else job


def _read_cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return process_time() + children.ru_utime + children.ru_stime


def _time_round(job: Job, use_cpu_time: bool) -> tuple[list[float], Output]:
    """The times of the calls that fill a round, and the output of the median one."""
    calls: list[tuple[float, Output]] = []
    clock, deadline = _read_cpu_seconds if use_cpu_time else perf_counter, perf_counter() + MIN_ROUND_SECONDS
    while not calls or perf_counter() < deadline:
        start = clock()
        result = job.run()
        seconds = clock() - start
        output = job.read_output(result)
        del result
        if output.timing:
            seconds = output.timing.cpu if use_cpu_time else output.timing.wall
        calls.append((seconds, output))
    calls.sort(key=lambda call: call[0])
    return [seconds for seconds, _ in calls], calls[len(calls) // 2][1]
