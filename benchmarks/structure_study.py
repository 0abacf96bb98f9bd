"""How often the default fit of a nonlinear structure fails, or misses the best minimum, on seeded problems.

    python -m benchmarks.structure_study [--problems 500] [--first 0] [--starts 100] [KIND ...]

The reference is the best of a search with `--starts` starts from another seed; 0 looks for failures only.
Half of the samples come from the structure and half from a random covariance; a quarter have missing values, and a
tenth are complex.
"""

import argparse
import time
from collections.abc import Callable
from math import inf
from typing import NamedTuple

import numpy as np

import conegauss as cg
from conegauss.structures import DataLayout
from conegauss.structures.algebra.starts import generate_starts
from conegauss.utils.arrays import Array, draw_standard_normal
from conegauss.utils.labels import get_default_labels

type Generator = np.random.Generator
# A default fit misses if its objective is this much above the reference.
MISS_TOLERANCE = 1e-6


def _draw_matern(rng: Generator, d: int) -> cg.Structure:
    return cg.Matern(rng.random((d, rng.integers(1, 3))), rng.choice([0.5, 0.5, 1.5, 2.5, inf]))


def _draw_heterogeneous(rng: Generator, d: int) -> cg.Structure:
    return cg.Heterogeneous(
        [cg.Autoregressive(), cg.CompoundSymmetry(), cg.Toeplitz(), cg.Antedependence()][rng.integers(4)]
    )


def _draw_exploratory(rng: Generator, d: int) -> cg.Structure:
    return cg.Factor(int(rng.integers(1, 1 + max(k for k in range(1, d) if (d - k) ** 2 >= d + k and k < 5))))


def _draw_confirmatory(rng: Generator, d: int) -> cg.Structure:
    rank = max(d // 3, 1)
    return cg.Factor(rank, np.arange(d)[:, None] % rank == np.arange(rank))


def _draw_kronecker(rng: Generator, d: int) -> cg.Structure:
    choices = [cg.Unstructured(), cg.Autoregressive(), cg.Toeplitz(), cg.CompoundSymmetry(), cg.Diagonal()]
    order = 3 if d % 3 == 0 else 2
    return cg.Kronecker(choices[rng.integers(5)], choices[rng.integers(5)], (order, d // order))


def _draw_parametric(rng: Generator, d: int) -> cg.Structure:
    lags = np.abs(np.subtract.outer(np.arange(d), np.arange(d)))

    def compute_arma(theta: Array) -> Array:
        return theta[0] * np.where(lags > 0, theta[1] * theta[2] ** np.maximum(lags - 1, 0), 1)

    return cg.Parametric(compute_arma, [1, 0.3, 0.5], [(0, None), (-1, 1), (-1, 1)])


# Each kind has its dimensions, and a function that draws a structure.
KINDS: dict[str, tuple[tuple[int, ...], Callable[[Generator, int], cg.Structure]]] = {
    "autoregressive": ((4, 5, 6, 8, 12), lambda rng, _: cg.Autoregressive(int(rng.integers(1, 4)))),
    "antedependence": ((3, 4, 6, 8), lambda *_: cg.Antedependence()),
    "matern": ((4, 6, 8, 12), _draw_matern),
    "heterogeneous": ((3, 4, 6, 8), _draw_heterogeneous),
    "exploratory": ((4, 6, 8, 10, 12), _draw_exploratory),
    "confirmatory": ((6, 7, 9), _draw_confirmatory),
    "kronecker": ((4, 6, 8, 9), _draw_kronecker),
    "parametric": ((4, 6, 8), _draw_parametric),
    "sum": (
        (4, 6, 8, 12),
        lambda rng, d: (_draw_matern(rng, d) if rng.random() < 0.5 else cg.Autoregressive()) + cg.Identity(),
    ),
}


class Outcome(NamedTuple):
    """`status` is "found", "missed", or the name of the default fit's exception."""

    status: str
    missed_by_one_start: bool = False
    start_count: int = 0
    seconds: float = 0.0


def draw_problem(kind: str, seed: int) -> tuple[Array, cg.Structure]:
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    dimensions, draw_structure = KINDS[kind]
    d, is_complex = int(rng.choice(dimensions)), bool(rng.random() < 0.1)
    structure, noise = draw_structure(rng, d), draw_standard_normal(rng, (d, d + 2), is_complex)
    covariance = noise @ noise.conj().T / (d + 2) + 0.1 * np.eye(d)
    if rng.random() < 0.5:
        model = structure.bind(DataLayout(get_default_labels(d), is_complex))
        members = model.compute_matrix(generate_starts(model, covariance, 6, rng))
        covariance = next(m for m in members[::-1] if np.linalg.eigvalsh(m)[0] > -1e-9) + 0.01 * np.eye(d)
    has_missing_values = rng.random() < 0.25
    n = d * int(rng.choice([5, 10, 30] if has_missing_values else [2, 5, 10, 30]))
    data = draw_standard_normal(rng, (n, d), is_complex) @ np.linalg.cholesky(covariance).T
    if has_missing_values:
        # Monotone dropout, as in a trial.
        data[np.arange(d) >= rng.integers(d // 2, 2 * d, n)[:, None]] = np.nan
    return data * np.exp(rng.normal()), structure


def run_problem(kind: str, seed: int, start_count: int) -> Outcome:
    data, structure = draw_problem(kind, seed)
    start_time = time.process_time()
    try:
        fit = cg.fit(data, structure)
    except cg.ConegaussError as error:
        return Outcome(type(error).__name__)
    seconds, best = time.process_time() - start_time, fit.objective
    if not start_count:
        return Outcome("found", False, fit.certificate.starts, seconds)
    objectives = []
    for count in (start_count, 1):
        try:
            objectives.append(cg.fit(data, structure, starts=count, seed=seed + 1).objective)
        except cg.ConegaussError:
            objectives.append(inf)
    best = min(best, *objectives) + MISS_TOLERANCE
    if objectives[0] == inf:
        return Outcome("reference failed")
    return Outcome("missed" if fit.objective > best else "found", objectives[1] > best, fit.certificate.starts, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", choices=list(KINDS), metavar="KIND")
    parser.add_argument("--problems", type=int, default=500)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--starts", type=int, default=100)
    arguments = parser.parse_args()
    print("| Structure | Problems | Missed | Missed by one start | Median starts | Median ms | Seeds not found |")
    print("|---|---|---|---|---|---|---|")
    for kind in arguments.kinds or KINDS:
        seeds = range(arguments.first, arguments.first + arguments.problems)
        outcomes = {seed: run_problem(kind, seed, arguments.starts) for seed in seeds}
        statuses, by_one_start, start_counts, seconds = zip(*outcomes.values(), strict=True)
        others = ", ".join(
            f"{seed} {outcome.status}" for seed, outcome in outcomes.items() if outcome.status != "found"
        )
        print(
            f"| {kind} | {len(seeds)} | {statuses.count('missed')} | {sum(by_one_start)} | "
            f"{np.median(start_counts):.0f} | {1e3 * np.median(seconds):.1f} | {others} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
