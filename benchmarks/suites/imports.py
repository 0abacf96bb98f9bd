"""Import time.

Timed inside a new interpreter, beside the parts of SciPy that conegauss imports.
"""

from benchmarks import implementations
from benchmarks.records import OURS, Benchmark, Executables, Problem
from benchmarks.suites import SuiteItems
from benchmarks.targets import Target, measure_time_ratio


def generate_benchmarks(_: Executables) -> SuiteItems:
    name, scipy = "`import`", "scipy.linalg, scipy.sparse"
    yield Benchmark(name, Problem(None), {modules: implementations.use_import(modules) for modules in (OURS, scipy)})
    yield Target("`import conegauss`", scipy, 1.3, measure_time_ratio((name, OURS), (name, scipy)), True)
