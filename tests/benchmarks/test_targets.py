"""Target results and tables, from synthetic measurements."""

import json

import pytest

from benchmarks import manual, report
from benchmarks.records import PREVIOUS, Measurement
from benchmarks.targets import (
    Target,
    measure_error_ratio,
    measure_mean_speedup,
    measure_speedup,
    measure_time_ratio,
    require_success,
)

OURS, PEER, OTHER = (("problem", name) for name in ("ours", "peer", "other"))


def evaluate_target(target, *records):
    result = target.evaluate({(record.benchmark, record.implementation): record for record in records})
    return result.measured, result.outcome


@pytest.mark.parametrize(
    ("ours", "peer", "measured", "outcome"),
    [
        ({}, {"seconds": 6}, "3×", "met"),
        ({}, {"seconds": 3}, "1.5×", "missed"),
        ({}, {"seconds": 6, "excess": 1.0}, "3×", "met"),
        ({}, {"seconds": 6, "excess": -1e-6}, "3×, but the objective is 1e-06 higher on problem", "missed"),
        ({}, {"status": "missing"}, "peer: missing", "not measured"),
        ({}, {"status": "timed out", "seconds": 10}, "> 5×", "met"),
        ({}, {"status": "timed out", "seconds": 3}, "> 1.5×", "not measured"),
        ({"status": "failed"}, {"seconds": 6}, "problem: failed", "missed"),
    ],
)
def test_speedup_target(ours, peer, measured, outcome):
    records = Measurement(*OURS, seconds=2, excess=0, **ours), Measurement(*PEER, **peer)
    assert evaluate_target(Target("", "", 2, measure_speedup(OURS, PEER)), *records) == (measured, outcome)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (Target("", "", 5, measure_speedup(OURS, PEER, OTHER)), ("4×", "missed")),
        (Target("", "", 100, measure_error_ratio(OURS, PEER, OTHER)), ("10×", "missed")),
        (Target("", "", 5, measure_mean_speedup([(OURS, PEER), (OURS, OTHER)])), ("8×", "met")),
        (Target("", "", 5, measure_time_ratio(OTHER, OURS), True), ("4×", "met")),
        (Target("", "", 5, measure_time_ratio(PEER, OURS), True), ("16×", "missed")),
        (require_success("", OURS), ("0 failures", "met")),
        (require_success("", ("problem", "absent")), ("not run", "not measured")),
        (require_success("", ("problem", "slow")), ("problem: timed out", "missed")),
    ],
)
def test_metrics(target, expected):
    records = [
        Measurement(*OURS, seconds=1, error=1e-6),
        Measurement(*PEER, seconds=16, error=1e-2),
        Measurement(*OTHER, seconds=4, error=1e-5),
        Measurement("problem", "slow", "timed out"),
    ]
    assert evaluate_target(target, *records) == expected


@pytest.mark.parametrize(
    ("ours", "peer", "expected"),
    [
        ({"seconds": 2}, {"seconds": 6, "error": 0.02}, "| 2 s | peer | 6 s (2e-02) | 3× faster |"),
        ({"seconds": 2}, {"seconds": 1}, "| 2 s | peer | 1 s | **2× slower** |"),
        ({"seconds": 2}, {"seconds": 4, "excess": -1}, "| 2× faster, **at a higher objective** |"),
        ({"seconds": 2}, {"seconds": 10, "status": "timed out"}, "| > 10 s | > 5× faster |"),
        ({"seconds": 9, "status": "timed out"}, {"seconds": 3}, "| > 9 s | peer | 3 s | **> 3× slower** |"),
        ({"status": "failed"}, {"seconds": 3}, "| 3 s | **no result** |"),
        ({"seconds": 2}, {"status": "missing"}, "| problem | 2 s |"),
    ],
)
def test_summary_table_marks_losses(ours, peer, expected):
    records = [Measurement(*OURS, **ours), Measurement(*PEER, **peer, is_peer=True)]
    assert manual.format_summary_table(records).endswith(expected)


def test_summary_table_omits_unusable_columns_and_previous_version():
    records = [
        Measurement(*OURS, seconds=1),
        Measurement(*OTHER, "failed"),
        Measurement("problem", PREVIOUS, seconds=2),
    ]
    assert manual.format_summary_table(records) == "| Problem | ours |\n|---|---|\n| problem | 1 s |"


def test_page_update_replaces_one_section():
    descriptions = {"first": "First.\n\nText one.", "second": "Second.\n\nText two."}
    page = "".join(f"On {name}.\n<!-- begin {name} -->\n<!-- end {name} -->\n" for name in ["environment", "results"])
    for name, seconds in [("second", 2), ("first", 1), ("second", 3)]:
        run = report.SuiteRun(name, [Measurement(*OURS, seconds=seconds)], [])
        page = manual.update_page(page, run, "Hardware.", descriptions)
    order = ["Hardware.", "## First\n\nText one.", "| problem | 1 s |", "## Second", "| problem | 3 s |"]
    assert sorted(order, key=page.index) == order
    assert "2 s" not in page and page.count("On ") == 2 and page.count("Hardware.") == 1
    with pytest.raises(ValueError, match="begin results"):
        manual.update_page("", run, "", descriptions)


def test_results_include_missing_peer(tmp_path):
    report.write_results(tmp_path, [report.SuiteRun("first", [Measurement(*PEER, "missing", note="a | b")], [])], "")
    assert "| problem | peer | missing |  |  |  |  |  |  | a \\| b |" in (tmp_path / "results.md").read_text("utf-8")
    (peer,) = json.loads((tmp_path / "results.json").read_text())["suites"][0]["measurements"]
    assert (peer["status"], peer["seconds"]) == ("missing", None)
