"""Missing values.

A trial has two arms, 10 visits and a mean for each arm and visit, and 20% of the responses are missing at random. It is
fitted by REML, from a long table. The smallest has 100 subjects and 4 visits. The peers are mmrm and `nlme::gls`, with
`corARMA(p = d − 1)` for Toeplitz; `gls` is timed on the smallest only. The last rows are a wide table with a free mean,
in which each row misses its own 20% of the values.
"""

import conegauss as cg
from benchmarks import implementations, problems, r_peers
from benchmarks.records import OURS, PREVIOUS, Benchmark, Executables
from benchmarks.suites import SuiteItems
from benchmarks.targets import (
    Target,
    measure_time_ratio,
    require_speedup,
)
from benchmarks.versions import compare_versions


def generate_benchmarks(executables: Executables) -> SuiteItems:
    ours = {OURS: implementations.prepare_trial}
    for kind, structure in {"unstructured": cg.Unstructured(), "toeplitz": cg.Toeplitz()}.items():
        small, usual, large = (f"Trial, {kind}, {size}" for size in ("4 visits", "1,000 subjects", "10,000 subjects"))
        mmrm, gls = ({peer: r_peers.use_trial_peer(executables.rscript, peer, kind)} for peer in ("mmrm", "gls"))
        warm_up, problem = problems.simulate_trial(structure, 100, 4), problems.simulate_trial(structure, 1000)
        yield Benchmark(small, warm_up, ours, mmrm | gls)
        yield Benchmark(usual, problem, ours, mmrm, warm_up, is_slow=True)
        yield Benchmark(f"{usual}, gls", problem, ours, gls, warm_up, timeout=60, is_extended=True)
        yield Benchmark(large, problems.simulate_trial(structure, 10_000), ours, warm_up=warm_up, is_slow=True)
        yield require_speedup(usual, 2, "mmrm")
        yield require_speedup(f"{usual}, gls", 10, "gls")
        yield Target(large, "1,000 subjects", 10, measure_time_ratio((large, OURS), (usual, OURS)), True)
    for structure_name in ("Toeplitz", "Unstructured"):
        name = f"1,000 patterns, {structure_name.lower()}, d = 50"
        versions = compare_versions(f"cg.fit(data, cg.{structure_name}())", executables)
        problem, warm_up = problems.simulate_incomplete(50, 1000), problems.simulate_incomplete(16, 200)
        yield Benchmark(name, problem, versions, warm_up=warm_up, is_slow=True)
        yield require_speedup(name, 5, PREVIOUS)
