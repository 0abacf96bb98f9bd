"""Inference.

A trial with two arms and 20% of the responses missing, from its long table to a REML fit and the Kenward–Roger table of
its coefficients. With 30 subjects it has 4 visits, and with 1,000 it has 10. The peer is mmrm, with
`vcov = "Kenward-Roger-Linear"`. The other columns are the fit alone, and the fit with `summary()`.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import conegauss as cg
from benchmarks import problems, r_peers
from benchmarks.implementations import make_trial_output, prepare_trial
from benchmarks.records import OURS, Benchmark, Executables, Job, Problem
from benchmarks.suites import SuiteItems
from benchmarks.targets import Target, measure_time_ratio, require_speedup

FIT_ALONE, WITH_SUMMARY = "fit alone", "with summary"


def prepare_analysis(analyze: Callable[[cg.Fit], Any], problem: Problem) -> Job:
    job = prepare_trial(problem)

    def run() -> cg.Fit:
        analyze(fit := job.run())
        return fit

    return Job(run, job.read_output)


def prepare_mmrm(rscript: str, structure: str, problem: Problem) -> Job:
    source = r_peers.format_literal(str(Path(__file__).with_suffix(".R")))
    r_peers.evaluate_code(rscript, f"{{source({source}); NULL}}")
    table = problem.data[["subject", "visit", "arm", "y"]].to_numpy()
    return r_peers.prepare_job(rscript, "mmrm_table", [table, structure], partial(make_trial_output, problem=problem))


def generate_benchmarks(executables: Executables) -> SuiteItems:
    ours = {
        OURS: partial(prepare_analysis, lambda fit: fit.coefficient_table(method="kenward_roger")),
        FIT_ALONE: prepare_trial,
        WITH_SUMMARY: partial(prepare_analysis, cg.Fit.summary),
    }
    for r_name, structure in {"us": cg.Unstructured(), "toep": cg.Toeplitz()}.items():
        kind, peers = type(structure).__name__, {"mmrm": partial(prepare_mmrm, executables.rscript, r_name)}
        small, large = (f"Kenward–Roger table, {kind}, {size} subjects" for size in ("30", "1,000"))
        warm_up = problems.simulate_trial(structure, 30, 4)
        yield Benchmark(small, warm_up, ours, peers)
        yield Benchmark(large, problems.simulate_trial(structure, 1000), ours, peers, warm_up, is_slow=True)
        yield require_speedup(large, 10, "mmrm")
        summary_cost = measure_time_ratio((large, WITH_SUMMARY), (large, FIT_ALONE))
        yield Target(f"Fit and summary, {kind}, 1,000 subjects", "the fit alone", 4, summary_cost, True)
