"""Constraints and penalties on hundreds of variables.

The rows have one common factor and four sparse ones, and n = 4d unless a row says otherwise. The unit is one
`numpy.linalg.eigh` of order d. A row fails unless the gradient of the Lagrangian, the violations and the products of
duals and slacks, recomputed in NumPy, are below 1e-6. The radar has 32 sensors and three jammers at 40 dB; its unit is
the unconstrained fit to 128 snapshots.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import conegauss as cg
from benchmarks.implementations import read_fit_output
from benchmarks.records import OURS, Benchmark, Executables, Implementation, Job, Output, Problem
from benchmarks.suites import SuiteItems
from benchmarks.targets import Target, measure_memory, measure_time_ratio
from conegauss.utils.arrays import Array
from tests.optimality import compute_gradient, draw_factor_rows, draw_radar_snapshots

TOLERANCE = 1e-6
EIGH, UNCONSTRAINED = "eigh", "unconstrained"
FLOOR, MAX_CORRELATION, MAX_CONDITION = 0.35, 0.4, 10


class Case(NamedTuple):
    """`compute_residuals` takes the fit and the gradient of L to arrays that vanish at a stationary point."""

    structure: Any
    arguments: dict[str, Any]
    compute_residuals: Callable[[cg.Fit, Array], list[Any]]


def _check_lmi(slack: Array, dual: Array) -> list[Any]:
    return [*(min(np.linalg.eigvalsh(matrix)[0], 0) for matrix in (slack, dual)), np.vdot(slack, dual)]


def _check_bounds(slack: Array, dual: Array) -> list[Any]:
    return [slack.clip(max=0), dual.clip(max=0), slack * dual]


def make_l1_case(weight: float) -> Case:
    def compute_residuals(fit: cg.Fit, gradient: Array) -> list[Any]:
        slopes = weight * (1 - np.eye(len(gradient))) * np.sign(fit.covariance)
        return [np.where(fit.covariance == 0, (np.abs(gradient) - weight).clip(0), gradient + slopes)]

    return Case(None, {"penalty": lambda C: weight * abs((1 - np.eye(len(C))) * C).sum()}, compute_residuals)


def make_floor_case(structure: Any, floor: float, project: Callable[[Array], Any]) -> Case:
    """`project` takes a gradient to the part of it that the structure can follow."""
    return Case(
        structure,
        {"constraints": lambda C: [C >> floor * np.eye(len(C))]},
        lambda fit, gradient: [
            project(gradient - fit.duals[0]),
            *_check_lmi(fit.covariance - floor * np.eye(len(gradient)), fit.duals[0]),
        ],
    )


def _drop_diagonal(matrix: Array) -> Array:
    return matrix - np.diag(matrix.diagonal())


def _check_correlation_bounds(fit: cg.Fit, gradient: Array) -> list[Any]:
    correlations, (upper, lower) = _drop_diagonal(fit.covariance), fit.duals[0]
    slack = MAX_CORRELATION - np.array([correlations, -correlations])
    return [_drop_diagonal(gradient + upper - lower), *_check_bounds(slack, fit.duals[0])]


def _check_condition_number(fit: cg.Fit, gradient: Array) -> list[Any]:
    """The positive and negative parts of the gradient are the duals of tI ⪯ Σ ⪯ κtI, and t is stationary."""
    values, vectors = np.linalg.eigh(gradient)
    lower, upper = (vectors * part.clip(0) @ vectors.T for part in (values, -values))
    floor = np.linalg.eigvalsh(fit.covariance)[0] * np.eye(len(gradient))
    slacks = fit.covariance - floor, MAX_CONDITION * floor - fit.covariance
    return [*_check_lmi(slacks[0], lower), *_check_lmi(slacks[1], upper), lower.trace() - MAX_CONDITION * upper.trace()]


NONNEGATIVE = Case(
    None,
    {"constraints": lambda C: [C >= 0]},
    lambda fit, gradient: [gradient - fit.duals[0], *_check_bounds(fit.covariance, fit.duals[0])],
)
BOUNDED = Case(
    cg.Correlation(), {"constraints": lambda C: [abs(C - np.eye(len(C))) <= MAX_CORRELATION]}, _check_correlation_bounds
)
CORRELATION_FLOOR, PLAIN_FLOOR = (
    make_floor_case(cg.Correlation(), FLOOR, _drop_diagonal),
    make_floor_case(None, FLOOR, np.asarray),
)
CONDITION = Case(None, {"constraints": lambda C: [cg.condition_number(C) <= MAX_CONDITION]}, _check_condition_number)
RADAR = make_floor_case(cg.Toeplitz(), 1.0, lambda matrix: [matrix.diagonal(k).sum() for k in range(len(matrix))])
# The name, the case, the rows for each variable, and the most eigendecompositions.
ROWS = [
    ("L1, weight 0.07", make_l1_case(0.07), 4, 150),
    ("L1, weight 0.35", make_l1_case(0.35), 4, 150),
    ("C >= 0", NONNEGATIVE, 4, 500),
    ("Correlations within ±0.4", BOUNDED, 4, 1000),
    ("Correlation with a floor", CORRELATION_FLOOR, 4, 700),
    ("Floor", PLAIN_FLOOR, 4, 20),
    ("Floor, n = d/2", PLAIN_FLOOR, 0.5, 20),
    ("Condition number", CONDITION, 4, 20),
    ("Condition number, n = d/2", CONDITION, 0.5, 20),
]


def measure_residual(case: Case, fit: cg.Fit) -> float:
    gradient = compute_gradient(fit.covariance, fit.sample_covariance)
    return max(float(np.abs(residual).max()) for residual in case.compute_residuals(fit, gradient))


def use_checked_fit(case: Case) -> Implementation:
    def read_output(fit: cg.Fit) -> Output:
        if not (residual := measure_residual(case, fit)) < TOLERANCE:
            raise ArithmeticError(f"the optimality conditions are missed by {residual:.1e}")
        return read_fit_output(fit)._replace(note=f"{np.mean(fit.covariance == 0):.0%} zeros" if fit.penalty else "")

    return lambda p: Job(lambda: cg.fit(p.data, case.structure, assume_centered=True, **case.arguments), read_output)


def prepare_eigh(problem: Problem) -> Job:
    covariance = np.cov(draw_factor_rows(problem.data.shape[1]).T)
    return Job(lambda: np.linalg.eigh(covariance))


def prepare_unconstrained_radar(_: Problem) -> Job:
    rows = draw_radar_snapshots(128)
    return Job(lambda: cg.fit(rows, cg.Toeplitz(), assume_centered=True))


def generate_benchmarks(_: Executables) -> SuiteItems:
    warm_up = Problem(draw_factor_rows(30))
    for d in (200, 500):
        for label, case, ratio, threshold in ROWS:
            name, problem = f"{label}, d = {d}", Problem(draw_factor_rows(d, int(ratio * d)))
            timed, is_large = {OURS: use_checked_fit(case), EIGH: prepare_eigh}, d > 200
            yield Benchmark(name, problem, timed, {}, warm_up, timeout=90, is_slow=is_large)
            yield Target(name, f"one {EIGH}", threshold, measure_time_ratio((name, OURS), (name, EIGH)), True)
    name, timed = (
        "Radar with a floor, n = 8",
        {OURS: use_checked_fit(RADAR), UNCONSTRAINED: prepare_unconstrained_radar},
    )
    yield Benchmark(name, Problem(draw_radar_snapshots(8)), timed)
    yield Target(name, UNCONSTRAINED, 30, measure_time_ratio((name, OURS), (name, UNCONSTRAINED)), True)
    problem = Problem(draw_factor_rows(1000))
    for label, case, *_ in (ROWS[0], ROWS[2], ROWS[4], ROWS[7]):
        name, timed = f"{label}, d = 1,000", {OURS: use_checked_fit(case)}
        yield Benchmark(name, problem, timed, {}, warm_up, timeout=300, is_slow=True, is_extended=True)
        yield Target(f"{name}, peak memory", "100 matrices", 800, measure_memory((name, OURS)), True, " MB")
