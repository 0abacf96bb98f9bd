"""Backends.

A Toeplitz fit with n = 20d, by each approximation on each backend. PICOS runs CVXOPT. MOSEK is listed where it has a
licence.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import conegauss as cg
from benchmarks import problems
from benchmarks.implementations import OPEN_SOLVERS, use_fit
from benchmarks.records import Benchmark, Executables, Problem
from benchmarks.suites import SuiteItems


def _add_loewner_bound(problem: Problem) -> Problem:
    upper_bound = 1.1 * np.cov(problem.data.T)
    return replace(problem, options={"constraints": lambda C: [upper_bound >> C]})


def _add_entry_bounds(problem: Problem) -> Problem:
    return replace(problem, options={"constraints": lambda C: [C[0, 1] <= 0.5, C[0, 2] >= 0.3]})


def generate_benchmarks(_: Executables) -> SuiteItems:
    # The label, the approximation, the constraints, the sizes in the manual, and the extended sizes.
    rows: list[tuple[str, Any, Callable[[Problem], Problem], tuple[int, ...], tuple[int, ...]]] = [
        ("Exact, bounds", None, _add_entry_bounds, (32,), (4,)),
        ("Exact, Loewner bound", None, _add_loewner_bound, (16,), (4, 32)),
        ("Rational", cg.Rational(), replace, (4, 16), (8, 32)),
        ("Hybrid segments", cg.Segments(), replace, (4, 8), (16,)),
        ("Hybrid segments, relative", cg.Segments(error="relative"), replace, (), (4, 12)),
        ("Cubic segments", cg.Segments("cubic"), replace, (), (4, 12)),
        ("Alternate segments", cg.Segments("alternate"), replace, (), (4, 12)),
        ("Linear segments, ε = 0.1", cg.Segments("linear", epsilon=0.1), replace, (), (4, 12)),
    ]
    for label, approximation, constrain, sizes, extended_sizes in rows:
        backends = ("auto", *OPEN_SOLVERS, "picos", "mosek")
        timed = {"exact": use_fit()} | {name: use_fit(approximation=approximation, backend=name) for name in backends}
        for d in sorted(sizes + extended_sizes):
            problem, warm_up = (constrain(problems.simulate_series(cg.Toeplitz(), k, 20)) for k in (d, 3))
            name = f"{label}, d = {d}"
            yield Benchmark(name, problem, timed, {}, warm_up, 0.3, 3, is_slow=d > 4, is_extended=d not in sizes)
