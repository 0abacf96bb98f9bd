"""Real data sets.

The problems in `tests/cases`, each against the package and tolerances that its file names. Both sides get rows that
have exactly the stored sample covariance. The peers make one start. The cars, interest rates and setosa have many
minima, and there the default search makes over 100 starts.
"""

from benchmarks import problems, r_peers
from benchmarks.implementations import NML, prepare_nml, use_fit
from benchmarks.records import OURS, Benchmark, Executables
from benchmarks.suites import SuiteItems
from benchmarks.targets import Target, measure_mean_speedup, require_speedup
from tests.reference import NAMES, SEVERAL_MINIMA


def generate_benchmarks(executables: Executables) -> SuiteItems:
    r_cases = {}
    for name in NAMES:
        case, problem = problems.load_reference_case(name)
        package = case["peer"].split()[0]
        if package != NML:
            r_cases[name] = package
        peer = prepare_nml if package == NML else r_peers.use_case_peer(executables.rscript, case)
        ours = {OURS: use_fit(), "one start": use_fit(starts=1)}
        yield Benchmark(name, problem, ours, {package: peer}, is_slow=not name.startswith(("pattern", "compound")))
        if name in SEVERAL_MINIMA:
            yield require_speedup(name, 3, package)
    for label, search, threshold in [("one start", "one start", 10), (OURS, "default search", 2)]:
        metric = measure_mean_speedup([((name, label), (name, package)) for name, package in r_cases.items()])
        yield Target(f"{len(r_cases)} real cases, {search}, geometric mean", "each case's R peer", threshold, metric)
