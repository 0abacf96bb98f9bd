"""Proofs of global optimality.

The real cases again, with `optimality` read inside the timed call, so that a deferred proof is paid for. The second
column has `prove=True`; it is timed on the cases that have at most four parameters.
"""

from statistics import geometric_mean
from typing import Any

import conegauss as cg
from benchmarks import problems, r_peers
from benchmarks.implementations import NML, read_fit_output
from benchmarks.records import OURS, Benchmark, Executables, Implementation, Job, Problem
from benchmarks.suites import SuiteItems
from benchmarks.targets import Measurements, MetricValue, Target, measure_mean_speedup, measure_time_ratio
from tests.reference import NAMES

PROVED = "`prove=True`"
SMALL_CASES = ("compound_symmetry_orthodont", "linear_offset_bodyweight", "linear_sleepstudy", "toeplitz_banded_nile")


def use_fit_with_optimality(**options: Any) -> Implementation:
    def run(problem: Problem) -> cg.Fit:
        fit = cg.fit(problem.data, problem.structure, **problem.options, **options)
        if fit.optimality != "global" and options:
            raise RuntimeError(fit.certificate.reason)
        return fit

    return lambda problem: Job(lambda: run(problem), read_fit_output)


def measure_proof_cost(measurements: Measurements) -> MetricValue:
    ratios = [measure_time_ratio((name, PROVED), (name, OURS))(measurements).value for name in SMALL_CASES]
    return MetricValue(geometric_mean(ratios))


def generate_benchmarks(executables: Executables) -> SuiteItems:
    pairs = []
    for name in NAMES:
        case, problem = problems.load_reference_case(name)
        if (package := case["peer"].split()[0]) == NML:
            continue
        ours = {OURS: use_fit_with_optimality()}
        ours |= {PROVED: use_fit_with_optimality(prove=True)} if name in SMALL_CASES else {}
        peers = {package: r_peers.use_case_peer(executables.rscript, case)}
        yield Benchmark(name, problem, ours, peers, time_budget=0.4, is_slow=name != SMALL_CASES[0])
        pairs.append(((name, OURS), (name, package)))
    name = f"{len(pairs)} real cases with `optimality` read, geometric mean"
    yield Target(name, "each case's R peer", 10, measure_mean_speedup(pairs))
    name = f"{PROVED} on {len(SMALL_CASES)} cases, geometric mean"
    yield Target(name, "the default fit", 30, measure_proof_cost, is_upper_bound=True)
