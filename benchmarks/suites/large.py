"""Large matrices.

No peer fits these sizes, so the unit is one product of two d x d matrices. n = 4d. The tree has random splits and edge
lengths, and the banded data are a moving average plus white noise.
"""

from itertools import product

import numpy as np

import conegauss as cg
from benchmarks import problems
from benchmarks.implementations import prepare_matrix_product, use_fit
from benchmarks.records import OURS, PREVIOUS, Benchmark, Executables, Problem
from benchmarks.suites import SuiteItems
from benchmarks.targets import (
    Target,
    measure_memory,
    measure_time_ratio,
    require_speedup,
)
from benchmarks.versions import compare_versions
from tests.reference import draw

PRODUCT = "matrix product"


def generate_benchmarks(executables: Executables) -> SuiteItems:
    correlation, tree = "Correlation, d = 1,000", "Tree, 512 leaves"
    timed = {OURS: use_fit(), PRODUCT: prepare_matrix_product}
    for name, simulate, d, threshold in [
        (correlation, lambda d: problems.simulate_series(cg.Correlation(), d), 1000, 80),
        (tree, problems.simulate_tree, 512, 150),
    ]:
        yield Benchmark(name, simulate(d), timed, warm_up=simulate(64), is_slow=True)
        yield Target(name, f"one {PRODUCT}", threshold, measure_time_ratio((name, OURS), (name, PRODUCT)), True)
    yield Target(f"{correlation}, peak memory", "", 400, measure_memory((correlation, OURS)), True, " MB")
    banded = compare_versions("cg.fit(data, cg.Pattern(mask))", executables) | {PRODUCT: prepare_matrix_product}
    for bandwidth, noise in [(2, 1.0), (3, 0.1), (8, 0.5)]:
        name = f"Pattern, d = 1,000, bandwidth {bandwidth}"
        problem, warm_up = (problems.simulate_banded(d, bandwidth, noise) for d in (1000, 160))
        yield Benchmark(name, problem, banded, warm_up=warm_up, is_slow=True, is_extended=bandwidth == 8)
        yield require_speedup(name, 3, PREVIOUS)
    name = "Compound symmetry, d = 1,000"
    symmetric = compare_versions("cg.fit(data, cg.CompoundSymmetry())", executables) | {PRODUCT: prepare_matrix_product}
    yield Benchmark(name, Problem(draw(np.eye(1000) + 0.3, 4000)), symmetric, is_slow=True)
    yield require_speedup(name, 3, PREVIOUS)
    for shape, ratio in product(problems.SHAPES, (2, 4, 100)):
        problem = problems.simulate_series(cg.Correlation(), 128, ratio, shape)
        yield Benchmark(f"Correlation, d = 128, {shape}, n = {ratio}d", problem, timed, is_extended=True)
    for shape, ratio in product(problems.TREE_SHAPES, (2, 4, 100)):
        problem = problems.simulate_tree(128, ratio, shape)
        yield Benchmark(f"Tree, 128 leaves, {shape}, n = {ratio}d", problem, timed, is_extended=True)
