"""The runner, on implementations whose behaviour is known."""

import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from benchmarks import runner
from benchmarks.records import OURS, PREVIOUS, Benchmark, Executables, Job, Output, Problem, RunOptions, Timing
from benchmarks.versions import compare_versions

# With a known mean of zero, S is the identity.
WHITE_NOISE = Problem(np.sqrt(2) * np.eye(2), options={"assume_centered": True})


def use_constant(covariance):
    return lambda _: Job(lambda: covariance, Output)


def use_function(function):
    return lambda _: Job(function)


def run_benchmark(implementations, warm_up=None, time_budget=5.0, **options):
    benchmark = Benchmark("test", WHITE_NOISE, implementations, warm_up=warm_up, time_budget=time_budget)
    measurements = runner.run_benchmark(benchmark, RunOptions(**{"round_count": 1} | options))
    return {record.implementation: record for record in measurements}


def test_error_and_excess_are_relative_to_first_implementation():
    records = run_benchmark({"exact": use_constant(np.eye(2)), "biased": use_constant(np.diag([1.0, 2.0]))})
    assert (records["exact"].error, records["exact"].excess) == (0, 0)
    assert records["biased"].error == 1
    assert records["biased"].excess == pytest.approx(np.log(2) - 1 / 2)


def test_failures_are_isolated_and_classified():
    records = run_benchmark(
        {
            "valid": use_constant(np.eye(2)),
            "raises": use_function(lambda: 1 / 0),
            "crashes": use_function(lambda: os._exit(3)),
            "no package": use_function(lambda: __import__("no_such_peer")),
            "no program": use_function(lambda: subprocess.run(["no-such-rscript"])),
            "allocates": use_function(lambda: np.ones(40_000_000)),
        },
        max_gigabytes=0.25,
    )
    statuses = [record.status for record in records.values()]
    assert statuses == ["ok", "failed", "failed", "missing", "missing", "out of memory"]
    assert "ZeroDivisionError" in records["raises"].note
    assert "exit status 3" in records["crashes"].note
    assert [np.isnan(record.seconds) for record in records.values()] == [False] + [True] * 5


def test_timeout_kills_child_processes(tmp_path):
    def wait_for_child():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
        (tmp_path / "pid").write_text(str(child.pid))
        child.wait()

    def prepare_job(problem):
        return Job(wait_for_child if problem.options else lambda: None)

    record = run_benchmark({"hangs": prepare_job}, warm_up=Problem(None), timeout=1.0)["hangs"]
    assert (record.status, record.seconds) == ("timed out", 1.0)
    try:
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        assert not psutil.wait_procs([child], timeout=2)[1] or child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass


def use_scripted_times(log, name, times):
    """Each call fills a round, appends `name` to `log`, and reports the next of `times`."""

    def prepare_job(_):
        remaining = iter(times)

        def run():
            with log.open("a") as file:
                file.write(name)
            time.sleep(runner.MIN_ROUND_SECONDS)
            return next(remaining)

        return Job(run, lambda seconds: Output(timing=Timing(seconds, seconds / 2)))

    return prepare_job


@pytest.mark.parametrize(("use_cpu_time", "expected"), [(False, 2), (True, 1)])
def test_rounds_interleave_and_exclude_warm_up(tmp_path, use_cpu_time, expected):
    log = tmp_path / "log"
    scripts = {"a": use_scripted_times(log, "a", [0.1, 3, 2, 4]), "b": use_scripted_times(log, "b", [0.1, 500])}
    records = run_benchmark(scripts, time_budget=100, round_count=3, use_cpu_time=use_cpu_time)
    assert log.read_text() == "ab" + "ab" + "a" + "a"
    assert (records["a"].seconds, records["a"].call_count, records["b"].call_count) == (expected, 3, 1)


def test_worker_is_single_threaded():
    def count_threads(_):
        from threadpoolctl import threadpool_info

        return Output(note=str({pool["num_threads"] for pool in threadpool_info()}))

    assert run_benchmark({"threads": lambda _: Job(lambda: None, count_threads)})["threads"].note == "{1}"


def test_previous_version_runs_in_its_own_interpreter():
    # The matrix records whether the process has imported the harness.
    source = "import sys; (1 + ('benchmarks.runner' in sys.modules)) * data @ data / 2"
    records = run_benchmark(compare_versions(source, Executables(previous_python=sys.executable)))
    assert records[PREVIOUS].status == "ok", records[PREVIOUS].note
    assert records[PREVIOUS].error == pytest.approx(0.5)
    assert list(compare_versions(source, Executables())) == [OURS]
