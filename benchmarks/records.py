"""The definition of a benchmark, and the records that a run produces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import inf, nan
from typing import Any, Literal, NamedTuple

from conegauss.utils.arrays import Array

OURS = "conegauss"
PREVIOUS = "previous version"


@dataclass(frozen=True)
class Problem:
    """Raw data, (n, d) or a stack of such, with the structure and the other arguments of `cg.fit`."""

    data: Any
    structure: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)


class Timing(NamedTuple):
    wall: float
    cpu: float


class Output(NamedTuple):
    """The result of one call.

    `objective` is read only where it is not L of complete samples. `timing` replaces the harness's own
    measurement, for work that is timed in another process.
    """

    covariance: Array | None = None
    objective: float = nan
    setup_seconds: float = nan
    solve_seconds: float = nan
    timing: Timing | None = None
    note: str = ""


class Job(NamedTuple):
    """Only `run` is timed. `read_output` converts its return value."""

    run: Callable[[], Any]
    read_output: Callable[[Any], Output] = lambda _: Output()


# Imports its libraries and converts the raw data to the form that its users would hold. Not timed.
type Implementation = Callable[[Problem], Job]


@dataclass(frozen=True)
class Benchmark:
    """Implementations timed on one problem: one row of a table.

    implementations: the ways to run conegauss, a column each. Errors are measured from the output of the first.
        One named `PREVIOUS` appears in the harness's output only.
    peers: other packages. The manual shows the fastest, and its ratio to the first implementation.
    warm_up: a smaller problem for the untimed first call.
    time_budget: the seconds of timed calls after which an implementation skips the remaining rounds.
    timeout: the seconds after which a call is terminated.
    is_slow: whether `--quick` skips it.
    is_extended: whether it runs only with `--extended`, and is omitted from the manual.
    """

    name: str
    problem: Problem
    implementations: Mapping[str, Implementation]
    peers: Mapping[str, Implementation] = field(default_factory=dict)
    warm_up: Problem | None = None
    time_budget: float = 1.0
    timeout: float = 30.0
    is_slow: bool = False
    is_extended: bool = False


@dataclass(frozen=True)
class Executables:
    """External programs: R, and the Python interpreter of another installed version of conegauss."""

    rscript: str = "Rscript"
    previous_python: str | None = None


@dataclass(frozen=True)
class RunOptions:
    """`timeout` can only shorten a benchmark's own."""

    round_count: int = 5
    timeout: float = inf
    max_gigabytes: float = 4.0
    use_cpu_time: bool = False


type Status = Literal["ok", "failed", "missing", "timed out", "out of memory"]


@dataclass
class Measurement:
    """One implementation in one benchmark. After a timeout `seconds` is a lower bound, or NaN in the warm-up.

    `error` is the largest difference from the first implementation's estimate, relative to √(Σii Σjj), and
    `excess` is the objective minus that implementation's.
    """

    benchmark: str
    implementation: str
    status: Status = "ok"
    seconds: float = nan
    setup_seconds: float = nan
    solve_seconds: float = nan
    megabytes: float = nan
    error: float = nan
    excess: float = nan
    call_count: int = 0
    note: str = ""
    is_peer: bool = False
