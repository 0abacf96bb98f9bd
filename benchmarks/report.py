"""The harness's own output: every measurement and target, as Markdown and JSON."""

import json
import os
import platform
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from math import isnan
from pathlib import Path

import psutil

from benchmarks import r_peers
from benchmarks.records import Measurement
from benchmarks.targets import TargetResult

PACKAGES = "conegauss numpy scipy clarabel scs cvxpy picos mosek nml-toeplitz pyriemann scikit-learn pandas".split()  # noqa: SIM905
R_PACKAGES = "lavaan OpenMx ggm lme4 lmerTest nlme mmrm metafor emmeans phylolm gaston covglasso".split()  # noqa: SIM905


@dataclass(frozen=True)
class SuiteRun:
    """`load_average` is read when the suite ends, and is 1 if nothing else ran."""

    name: str
    measurements: list[Measurement]
    targets: list[TargetResult]
    uses_cpu_time: bool = False
    date: str = ""
    seconds: float = 0.0
    load_average: float = 1.0


def describe_environment(rscript: str) -> str:
    """The hardware, and the versions of the installed packages."""
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    with suppress(OSError, RuntimeError):
        versions += r_peers.evaluate_code(rscript, f"versions(c({', '.join(map(json.dumps, R_PACKAGES))}))")
    memory = psutil.virtual_memory().total / 2**30
    return f"{processor}, {os.cpu_count()} cores, {memory:.0f} GB, {platform.system()}. {', '.join(versions)}."


def format_duration(seconds: float) -> str:
    if isnan(seconds):
        return ""
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def format_time(record: Measurement) -> str:
    """The time, its lower bound after a timeout, or an empty string."""
    return "> " * (record.status == "timed out" and not isnan(record.seconds)) + format_duration(record.seconds)


def format_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def format_table(columns: Sequence[str], rows: Iterable[str]) -> str:
    return "\n".join([format_row(columns), "|" + "---|" * len(columns), *rows])


def format_measurement_table(measurements: Iterable[Measurement]) -> str:
    columns = ("Problem", "Implementation", "Status", "Time", "Set-up", "Solve", "Peak MB", "Error", "Excess", "Note")
    return format_table(columns, map(format_measurement_row, measurements))


def format_measurement_row(record: Measurement) -> str:
    times = [format_time(record), format_duration(record.setup_seconds), format_duration(record.solve_seconds)]
    values = [(record.megabytes, ".0f"), (record.error, ".1g"), (record.excess, ".1g")]
    numbers = ["" if isnan(value) else format(value, style) for value, style in values]
    return format_row([record.benchmark, record.implementation, record.status, *times, *numbers, record.note])


def format_target_table(runs: Iterable[SuiteRun]) -> str:
    rows = (format_row([run.name, *target[:5]]) for run in runs for target in run.targets)
    return format_table(("Suite", "Work", "Against", "Target", "Measured", "Outcome"), rows)


def write_results(output_directory: Path, runs: Sequence[SuiteRun], environment: str) -> None:
    """Write results.md and results.json, in which a value that was not measured is null."""
    sections = [f"# Benchmarks\n\n{environment}", f"## Targets\n\n{format_target_table(runs)}"]
    sections += [f"## {run.name} ({run.seconds:.0f} s)\n\n{format_measurement_table(run.measurements)}" for run in runs]
    (output_directory / "results.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    suites = [asdict(run) | {"targets": [target._asdict() for target in run.targets]} for run in runs]
    document = json.loads(json.dumps({"environment": environment, "suites": suites}), parse_constant=lambda _: None)
    (output_directory / "results.json").write_text(json.dumps(document, indent=1) + "\n")
