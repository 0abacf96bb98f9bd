"""Targets, and whether the measurements of a run meet them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import isnan, nan
from statistics import geometric_mean
from typing import Literal, NamedTuple

from benchmarks.records import Measurement

OBJECTIVE_TOLERANCE = 1e-8
NOT_RUN = "not run"

type Key = tuple[str, str]  # the names of the benchmark and the implementation
type Measurements = Mapping[Key, Measurement]


class TargetResult(NamedTuple):
    name: str
    reference: str
    threshold: str
    measured: str
    outcome: Literal["met", "missed", "not measured"]
    margin: float = nan  # the factor by which the measured value exceeds the threshold


class MetricValue(NamedTuple):
    """`violation` is the reason why the value cannot meet a target, if there is one."""

    value: float
    is_lower_bound: bool = False
    violation: str = ""


type Metric = Callable[[Measurements], MetricValue]


class _NotMeasuredError(Exception):
    """A benchmark was not run, or a peer has no time."""


class _FailedError(Exception):
    """conegauss returned no result."""


@dataclass(frozen=True)
class Target:
    """`metric` should be at least `threshold`, or at most that if `is_upper_bound`."""

    name: str
    reference: str
    threshold: float
    metric: Metric
    is_upper_bound: bool = False
    unit: str = "×"

    def evaluate(self, measurements: Measurements) -> TargetResult:
        relation = "≤" if self.is_upper_bound else "≥"
        row = (self.name, self.reference, f"{relation} {format_number(self.threshold)}{self.unit}")
        try:
            value, is_lower_bound, violation = self.metric(measurements)
        except _NotMeasuredError as reason:
            return TargetResult(*row, str(reason), "not measured")
        except _FailedError as reason:
            return TargetResult(*row, str(reason), "missed")
        measured = f"{'> ' * is_lower_bound}{format_number(value)}{self.unit}{violation and ', but '}{violation}"
        is_met = value <= self.threshold if self.is_upper_bound else value >= self.threshold
        if is_lower_bound and not is_met:
            return TargetResult(*row, measured, "not measured")
        margin = (value / self.threshold) ** (-1 if self.is_upper_bound else 1) if value and self.threshold else nan
        return TargetResult(*row, measured, "met" if is_met and not violation else "missed", margin)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _get_measurement(measurements: Measurements, key: Key) -> Measurement:
    if key not in measurements:
        raise _NotMeasuredError(NOT_RUN)
    return measurements[key]


def get_successful(measurements: Measurements, key: Key) -> Measurement:
    """For use in a metric: a failure of `key` ends the metric, and its target is missed."""
    record = _get_measurement(measurements, key)
    if record.status != "ok":
        error = _NotMeasuredError if record.status == "missing" else _FailedError
        raise error(f"{record.benchmark}: {record.status}")
    return record


def _find_fastest(measurements: Measurements, keys: Sequence[Key]) -> Measurement:
    peers = [_get_measurement(measurements, key) for key in keys]
    if not (timed := [peer for peer in peers if not isnan(peer.seconds)]):
        raise _NotMeasuredError(f"{peers[0].implementation}: {peers[0].status}")
    return min(timed, key=lambda peer: peer.seconds)


def measure_speedup(ours: Key, *peers: Key) -> Metric:
    """The time of the fastest of `peers` over that of `ours`. Within one benchmark, the objective must be as low."""

    def metric(measurements: Measurements) -> MetricValue:
        own, peer = get_successful(measurements, ours), _find_fastest(measurements, peers)
        excess = own.excess - peer.excess if own.benchmark == peer.benchmark else 0.0
        violation = f"the objective is {excess:.1g} higher on {own.benchmark}" if excess > OBJECTIVE_TOLERANCE else ""
        return MetricValue(peer.seconds / own.seconds, peer.status == "timed out", violation)

    return metric


def measure_mean_speedup(pairs: Sequence[tuple[Key, Key]]) -> Metric:
    """The geometric mean of the speed-ups of (ours, peer) pairs."""

    def metric(measurements: Measurements) -> MetricValue:
        values, bounds, violations = zip(*(measure_speedup(*pair)(measurements) for pair in pairs), strict=True)
        return MetricValue(geometric_mean(values), any(bounds), "; ".join(filter(None, violations)))

    return metric


def measure_time_ratio(ours: Key, unit: Key) -> Metric:
    """The time of `ours` over that of `unit`."""
    return lambda records: MetricValue(get_successful(records, ours).seconds / get_successful(records, unit).seconds)


def measure_error_ratio(ours: Key, *peers: Key) -> Metric:
    """The error of the fastest of `peers` over that of `ours`."""

    def metric(measurements: Measurements) -> MetricValue:
        own, peer = get_successful(measurements, ours), _find_fastest(measurements, peers)
        if isnan(own.error + peer.error):
            raise _NotMeasuredError("no estimate to compare with")
        return MetricValue(peer.error / max(own.error, 1e-16))

    return metric


def measure_memory(ours: Key, unit: Key | None = None) -> Metric:
    """The peak memory of `ours`, in megabytes or as a multiple of that of `unit`."""

    def metric(measurements: Measurements) -> MetricValue:
        divisor = get_successful(measurements, unit).megabytes if unit else 1.0
        return MetricValue(get_successful(measurements, ours).megabytes / divisor)

    return metric


def require_speedup(benchmark: str, threshold: float, *peers: str, ours: str = "conegauss") -> Target:
    """The usual target: in `benchmark`, `ours` is `threshold` times as fast as the fastest of `peers`."""
    metric = measure_speedup((benchmark, ours), *((benchmark, peer) for peer in peers))
    return Target(benchmark, ", ".join(peers), threshold, metric)


def require_success(name: str, *ours: Key) -> Target:
    def metric(measurements: Measurements) -> MetricValue:
        for key in ours:
            get_successful(measurements, key)
        return MetricValue(0)

    return Target(name, "", 0, metric, is_upper_bound=True, unit=" failures")
