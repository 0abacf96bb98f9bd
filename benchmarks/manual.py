"""The generated parts of docs/benchmarks.md: one section and one table for each suite."""

import re
from collections.abc import Mapping, Sequence
from math import inf, isnan

from benchmarks.records import PREVIOUS, Measurement
from benchmarks.report import SuiteRun, format_row, format_table, format_time
from benchmarks.targets import format_number

_MIN_DISPLAYED_ERROR = 1e-6
_MIN_DISPLAYED_EXCESS = 1e-4


def update_page(page: str, run: SuiteRun, environment: str, descriptions: Mapping[str, str]) -> str:
    """Replace the section of `run`, keep those of the other suites in `descriptions`, and drop any others."""
    sections = dict(re.findall(r"(?s)<!-- suite (\w+) -->\n\n(.*?)\n\n(?=<!-- )", page))
    title, _, text = descriptions[run.name].partition("\n")
    clock = "Times are CPU time." if run.uses_cpu_time else ""
    paragraphs = [f"## {title.removesuffix('.')}", text.strip(), format_summary_table(run.measurements), clock]
    sections[run.name] = "\n\n".join(filter(None, paragraphs))
    results = "\n\n".join(f"<!-- suite {name} -->\n\n{sections[name]}" for name in descriptions if name in sections)
    return _replace_block(_replace_block(page, "results", results), "environment", environment)


def _replace_block(page: str, name: str, text: str) -> str:
    if not (block := re.search(rf"(?s)<!-- begin {name} -->(.*?)<!-- end {name} -->", page)):
        raise ValueError(f"the page has no '<!-- begin {name} -->' and '<!-- end {name} -->'; add them")
    return f"{page[: block.start(1)]}\n\n{text}\n\n{page[block.end(1) :]}"


def format_summary_table(measurements: Sequence[Measurement]) -> str:
    """One row for each benchmark: the times of conegauss, then the fastest peer and the ratio to it.

    An implementation that is not installed is omitted, and so is a column that has no time in any row.
    """
    available = [record for record in measurements if record.status != "missing" and record.implementation != PREVIOUS]
    columns = list(dict.fromkeys(r.implementation for r in available if not r.is_peer and not isnan(r.seconds)))
    peer_columns = ["Fastest peer", "Its time", "conegauss is"] * any(record.is_peer for record in available)
    rows = []
    for name in dict.fromkeys(record.benchmark for record in available):
        own = {r.implementation: r for r in available if r.benchmark == name and not r.is_peer}
        cells = [_format_cell(own[column]) if column in own else "" for column in columns]
        if own and (peers := [r for r in available if r.benchmark == name and r.is_peer]):
            peer = min(peers, key=lambda record: inf if isnan(record.seconds) else record.seconds)
            cells += [peer.implementation, _format_cell(peer), _format_ratio(next(iter(own.values())), peer)]
        rows.append(format_row([name, *cells, *[""] * (len(columns) + len(peer_columns) - len(cells))]))
    return format_table(["Problem", *columns, *peer_columns], rows)


def _format_cell(record: Measurement) -> str:
    return (format_time(record) or record.status) + f" ({record.error:.0e})" * (record.error >= _MIN_DISPLAYED_ERROR)


def _format_ratio(own: Measurement, peer: Measurement) -> str:
    if peer.status != "ok" and own.status != "ok":
        return ""
    if isnan(own.seconds):
        return "**no result**"
    if isnan(ratio := peer.seconds / own.seconds):
        return ""
    bound = "> " * ("timed out" in (own.status, peer.status))
    if (ratio < 1 and peer.status != "ok") or (ratio >= 1 and own.status != "ok"):
        return ""
    text = f"{bound}{_round_ratio(ratio)}× faster" if ratio >= 1 else f"**{bound}{_round_ratio(1 / ratio)}× slower**"
    if abs(peer.excess) >= _MIN_DISPLAYED_EXCESS:
        text += ", at a lower objective" if peer.excess > 0 else ", **at a higher objective**"
    return text


def _round_ratio(ratio: float) -> str:
    """Two significant digits: a ratio varies by more than that between runs."""
    return format_number(float(f"{ratio:.2g}"))
