"""Segments on ill-conditioned problems.

`Segments()` on 100 seeded problems, with d from 2 to 10 and n from 2d to 100d. The data are stationary series, so
compound symmetry is a wrong model for them, and its optimum can lie far outside `Σ ⪯ 2S`. The time is for all 25
problems of a row, and a single failure fails it. On SCS, a prompt error that names Clarabel does not.
"""

import conegauss as cg
from benchmarks import implementations, problems
from benchmarks.implementations import OPEN_SOLVERS
from benchmarks.records import Benchmark, Executables, Problem
from benchmarks.suites import SuiteItems
from benchmarks.targets import (
    require_success,
)


def generate_benchmarks(_: Executables) -> SuiteItems:
    groups: dict[str, dict[int, Problem]] = {}
    for seed, problem in enumerate(problems.simulate_assorted(100)):
        groups.setdefault(f"{type(problem.structure).__name__}, 25 problems", {})[seed] = problem
    solvers = {name: implementations.use_fit_each(approximation=cg.Segments(), backend=name) for name in OPEN_SOLVERS}
    warm_up = Problem({0: problems.simulate_report_example(2)})
    for name, group in groups.items():
        yield Benchmark(name, Problem(group), solvers, {}, warm_up, 0, timeout=90, is_slow=True)
    for solver in OPEN_SOLVERS:
        yield require_success(f"Hybrid segments, 100 problems, {solver}", *((name, solver) for name in groups))
