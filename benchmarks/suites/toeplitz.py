"""Toeplitz matrices.

The autocorrelation is `0.7^lag` unless the row names another, and n = 4d. "Slowly decaying" is `(1 + lag)^−0.3`, and
"nearly singular" is `exp(−(lag/6)²)` with 1e-5 of white noise. nml-toeplitz (Cederberg) is Newton's method in C, at its
default tolerance of 1e-8. It always solves the complex problem, so real data cost it more than they need to. In the
rows of `fit_many`, one of its solvers serves all the problems, and conegauss uses one process and reads each
covariance.
"""

from itertools import product

import conegauss as cg
from benchmarks import problems
from benchmarks.implementations import NML, prepare_fit_many, prepare_nml, use_fit
from benchmarks.records import OURS, Benchmark, Executables
from benchmarks.suites import SuiteItems
from benchmarks.targets import (
    require_speedup,
)


def generate_benchmarks(_: Executables) -> SuiteItems:
    ours, peer, warm_up = {OURS: use_fit()}, {NML: prepare_nml}, problems.simulate_series(cg.Toeplitz(), 8)
    for d, threshold in {64: 1, 128: 2, 256: 2, 512: 4, 1024: 4}.items():
        name, problem = f"d = {d}", problems.simulate_series(cg.Toeplitz(), d)
        yield Benchmark(name, problem, ours, peer, warm_up, is_slow=d > 256, is_extended=d in (128, 512))
        yield require_speedup(name, threshold, NML)
    for shape, ratio in product(problems.SHAPES, (2, 4, 100)):
        problem = problems.simulate_series(cg.Toeplitz(), 128, ratio, shape)
        is_listed = ratio == 4 and shape in ("slowly decaying", "nearly singular")
        name = f"d = 128, {shape}" + f", n = {ratio}d" * (not is_listed)
        yield Benchmark(name, problem, ours, peer, warm_up, is_slow=True, is_extended=not is_listed)
    for count, d in [(1000, 16), (1000, 6), (200, 48)]:
        name = f"`fit_many`, {count:,} problems, d = {d}"
        yield Benchmark(name, problems.simulate_stack(count, d), {OURS: prepare_fit_many}, peer, is_slow=d != 16)
        if d == 16:
            yield require_speedup(name, 1, NML)
