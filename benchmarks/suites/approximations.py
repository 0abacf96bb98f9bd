"""The conic approximations.

The example is the 6 x 6 correlation matrix of Pham (2021), section 4.2.2, with 5,000 samples. The **baseline** is that
report's hybrid model, well scaled, stated constraint by constraint in CVXPY and solved at CVXPY's default settings.
`Segments()` has the same minimiser, but states only the pieces that the estimate can reach. At d = 100 and n = 4d the
optimum lies outside `Σ ⪯ 2S`, which is the source of the error of `Rational()` there.
"""

import conegauss as cg
from benchmarks import implementations, problems
from benchmarks.implementations import OPEN_SOLVERS, use_fit
from benchmarks.records import OURS, PREVIOUS, Benchmark, Executables
from benchmarks.suites import SuiteItems
from benchmarks.targets import (
    Target,
    measure_error_ratio,
    measure_speedup,
    require_speedup,
)
from benchmarks.versions import compare_versions

RATIONAL_FIT = "cg.fit(data, cg.Toeplitz(), approximation=cg.Rational())"


def generate_benchmarks(executables: Executables) -> SuiteItems:
    example, large = "6 x 6 example", "Toeplitz, d = 100"
    ours = {OURS: use_fit(), "`Rational()`": use_fit(approximation=cg.Rational())}
    segments = {"`Segments()`": use_fit(approximation=cg.Segments())}
    baselines = {f"baseline, {solver}": implementations.use_baseline(solver) for solver in OPEN_SOLVERS}
    warm_up = problems.simulate_report_example(2)
    yield Benchmark(example, problems.simulate_report_example(), ours | segments, baselines, warm_up)
    problem, warm_up = (problems.simulate_series(cg.Toeplitz(), d) for d in (100, 8))
    yield Benchmark(large, problem, ours, warm_up=warm_up, is_slow=True)
    name, versions = f"{large}, `Rational()`", compare_versions(RATIONAL_FIT, executables)
    yield Benchmark(name, problem, versions, warm_up=warm_up, is_slow=True, is_extended=True)
    yield require_speedup(name, 3, PREVIOUS)

    peers, rational = [(example, name) for name in baselines], (example, "`Rational()`")
    yield require_speedup(example, 1000, *baselines)
    yield Target(f"{example}, `Rational()`", "the baseline", 100, measure_speedup(rational, *peers))
    yield Target(f"{example}, `Rational()`, accuracy", "the baseline", 100, measure_error_ratio(rational, *peers))
    yield Target(f"{large}, `Rational()`", "the baseline at d = 6", 1, measure_speedup((large, rational[1]), *peers))
