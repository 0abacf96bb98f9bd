"""The likelihood in CVXPY.

The first rows minimise `L` plus an L1 penalty of 0.1 on the entries off the diagonal, for a stationary series with
n = 4d, from the data to the solution. `cg.solve` reaches a stationary point. One solve of `cg.embed` by SCS is an
approximation to it. The last row times new data in the hybrid model of a correlation matrix, until the solver receives
its matrices: through `term.update`, or by stating the model again by hand.
"""

import numpy as np

import conegauss as cg
from benchmarks import implementations, problems
from benchmarks.records import OURS, PREVIOUS, Benchmark, Executables, Job, Problem
from benchmarks.suites import SuiteItems
from benchmarks.targets import require_speedup
from benchmarks.versions import compare_versions

EMBEDDED, BY_HAND = "`cg.embed`, one solve", "by hand"
MODEL = """
import cvxpy as cp
C = cp.Variable((data.shape[1],) * 2, symmetric=True)
penalty = 0.1 * cp.sum(cp.abs(cp.multiply(1 - np.eye(data.shape[1]), C)))
"""
EXACT = MODEL + "cg.solve(cp.Problem(cp.Minimize(cg.likelihood_loss(C, data) + penalty))).objective"
APPROXIMATE = (
    MODEL
    + """
term = cg.embed(C, data)
cp.Problem(cp.Minimize(term.objective + penalty), term.constraints).solve(solver="SCS")
float(term.true_objective + penalty.value)
"""
)


def _prepare_update(problem: Problem) -> Job:
    import cvxpy as cp

    covariance = cp.Variable((problem.data.shape[1],) * 2, symmetric=True)
    term = cg.embed(covariance, np.roll(problem.data, 1, axis=1), approximation=cg.Segments(), updatable=True)
    model = cp.Problem(cp.Minimize(term.objective), [*term.constraints, cp.diag(covariance) == 1])
    model.get_problem_data("CLARABEL")

    def solve() -> None:
        term.update(problem.data)
        model.solve(solver="CLARABEL")

    return implementations.stop_at_solver("clarabel", solve)


def generate_benchmarks(executables: Executables) -> SuiteItems:
    exact, approximate = compare_versions(EXACT, executables), compare_versions(APPROXIMATE, executables)
    columns = {OURS: exact[OURS], EMBEDDED: approximate.pop(OURS)}
    warm_up = problems.simulate_series(cg.Unstructured(), 4)
    for d, compared in {10: columns, 50: columns | approximate, 200: {OURS: exact[OURS]}}.items():
        problem = problems.simulate_series(cg.Unstructured(), d)
        yield Benchmark(f"L1, d = {d}", problem, compared, warm_up=warm_up, timeout=60, is_slow=d > 10)
    yield require_speedup("L1, d = 50", 5, PREVIOUS)

    name, by_hand = "New data, d = 20", {BY_HAND: implementations.use_model_statement("cvxpy")}
    yield Benchmark(name, problems.simulate_report_example(20), {OURS: _prepare_update}, by_hand, is_slow=True)
    yield require_speedup(name, 20, BY_HAND)
