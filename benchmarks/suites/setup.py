"""Stating a model.

The time to state the whole hybrid model without solving it, against the same model written by hand. Compiling and CVXPY
are timed until the solver receives its matrices, and PICOS and Fusion until the model is stated.
"""

from benchmarks import implementations, problems
from benchmarks.implementations import OPEN_SOLVERS
from benchmarks.records import OURS, Benchmark, Executables
from benchmarks.suites import SuiteItems
from benchmarks.targets import require_speedup

BY_HAND = "by hand"


def generate_benchmarks(_: Executables) -> SuiteItems:
    state = implementations.use_model_statement
    for d in (6, 20):
        problem = problems.simulate_report_example(d)
        rows = [
            (f"Compile for {solver}", implementations.use_lowering(solver), state("cvxpy", solver=solver), 50)
            for solver in OPEN_SOLVERS
        ] + [
            (f"Embed in {library}", state(library.lower(), embed=True), state(library.lower()), threshold)
            for library, threshold in {"CVXPY": 20 if d == 6 else 10, "PICOS": 3, "Fusion": 15 if d == 6 else 5}.items()
        ]
        for task, ours, by_hand, threshold in rows:
            name = f"{task}, d = {d}"
            yield Benchmark(name, problem, {OURS: ours}, {BY_HAND: by_hand}, is_slow=d > 6, is_extended=d == 6)
            yield require_speedup(name, threshold, BY_HAND)
