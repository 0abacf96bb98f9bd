"""Large CSV files.

The whole shell command, with a Toeplitz fit, on 40 MB of CSV in 10 columns, against `pandas.read_csv` alone. Both times
include starting Python.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.records import OURS, Benchmark, Executables, Job, Problem
from benchmarks.suites import SuiteItems
from benchmarks.targets import Target, measure_memory, measure_time_ratio

COLUMN_COUNT = 10
# The rows and decimals that make about 40 MB.
FILES = {"single digits": (2_000_000, 0), "two decimals": (800_000, 2), "15 decimals": (222_000, 15)}
COMMANDS = {
    OURS: ["-m", "conegauss.cli", "fit", "--structure", "toeplitz", "--json"],
    "pandas.read_csv": ["-c", "import sys, pandas; pandas.read_csv(sys.argv[1])"],
}


def _write_file(path: Path, row_count: int, decimals: int) -> None:
    """Write in chunks, so that this process stays smaller than the commands whose memory is measured."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        file.write(",".join(f"v{k}" for k in range(COLUMN_COUNT)) + "\n")
        for _ in range(row_count // 2000):
            np.savetxt(file, rng.uniform(0, 9, (2000, COLUMN_COUNT)), f"%.{decimals}f", ",")


def _make_job(command: list[str], problem: Problem) -> Job:
    if not (path := Path(problem.data)).exists():
        _write_file(path, **problem.options)
    return Job(lambda: subprocess.run([sys.executable, *command, path], check=True, capture_output=True))


def generate_benchmarks(_: Executables) -> SuiteItems:
    with TemporaryDirectory() as directory:
        for contents, (row_count, decimals) in FILES.items():
            name, path = f"40 MB, {contents}", str(Path(directory, f"{decimals}.csv"))
            problem = Problem(path, options={"row_count": row_count, "decimals": decimals})
            ours, peer = ({label: partial(_make_job, command)} for label, command in COMMANDS.items())
            yield Benchmark(name, problem, ours, peer, is_slow=True, is_extended=decimals == 0)
            keys = [(name, label) for label in COMMANDS]
            yield Target(f"{name}: time", keys[1][1], 2, measure_time_ratio(*keys), is_upper_bound=True)
            yield Target(f"{name}: memory", keys[1][1], 2, measure_memory(*keys), is_upper_bound=True)
