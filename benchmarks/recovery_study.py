"""What each recovery path of the optimiser earns: `python -m benchmarks.recovery_study`.

Seeded hard problems are fitted from one start. Those that take a path are then fitted again with that path disabled.
"""

import warnings
from collections.abc import Iterator
from time import process_time
from typing import Any, NamedTuple
from unittest.mock import patch

import click
import numpy as np
from scipy import linalg

import conegauss as cg
from conegauss.optimize import Fallback


def return_none(*_: Any) -> None:
    return None


SUBPROBLEMS = "conegauss.optimize.subproblems"
# For each path, the attribute to replace and its replacement.
ABLATIONS: dict[Fallback, tuple[str, Any]] = {
    Fallback.HESSIAN_SHIFT: (f"{SUBPROBLEMS}.SubproblemSolver._find_shifts", lambda *_: (0.0,)),
    Fallback.EIGENVALUE_MODIFICATION: (f"{SUBPROBLEMS}.SubproblemSolver._solve_modified", return_none),
    Fallback.AUGMENTED_LAGRANGIAN: (f"{SUBPROBLEMS}.solve_by_multipliers", return_none),
    Fallback.CONIC_SOLVER: ("conegauss.optimize.conic.ConicSolver.solve_step", return_none),
    Fallback.CONTINUATION: ("conegauss.search.refinement.RIDGE_LEVELS", ()),
    Fallback.RESTART: ("conegauss.search.refinement._whiten_parameters", return_none),
    Fallback.SADDLE_ESCAPE: ("conegauss.search.multistart.MAX_SADDLE_DEPTH", 0),
}


class Outcome(NamedTuple):
    objective: float
    seconds: float
    fallbacks: dict[str, int]


def generate_problems(seed: int) -> Iterator[dict[str, Any]]:
    """Yield arguments of `fit`: variances far from the model's, collinear or few rows, symmetry, and cones."""
    rng = np.random.default_rng(seed)
    d = int(rng.integers(3, 9))
    mixing = rng.standard_normal((d, d))
    rows = rng.standard_normal((4 * d, d)) @ mixing
    variance = float(rows.var(axis=0).mean())
    nearly_singular = linalg.toeplitz(np.cos(rng.uniform(0, 3) * np.arange(d))) + 10 ** -rng.uniform(4, 11) * np.eye(d)
    yield {"data": rows * 10 ** -rng.uniform(0.5, 2.3), "structure": cg.Correlation()}
    yield {"data": rng.standard_normal((4 * d, d)) @ np.linalg.cholesky(nearly_singular).T, "structure": cg.Toeplitz()}
    yield {"cov": np.diag(rng.uniform(0.1, 0.6, d)), "structure": cg.Correlation()}
    yield {"data": rows[:3], "structure": cg.Toeplitz(), "constraints": lambda C: [C >> 0.2 * variance * np.eye(d)]}
    yield {"data": rows, "constraints": lambda C: [cg.norm(C - variance * np.eye(d)) <= variance, C[0, 1] >= 0]}
    floor = variance * 10 ** rng.uniform(2, 7)
    yield {"data": rows, "constraints": lambda C: [C.diagonal()[:2] >= floor]}
    yield {"data": rows, "structure": cg.GeodesicFamily([np.eye(d), np.eye(d) + 1, mixing.T @ mixing + np.eye(d)])}
    yield {"data": rows, "structure": cg.Autoregressive() + cg.Identity()}
    yield {"data": rows, "structure": cg.Matern(rng.uniform(0, 1, (d, 2))) + cg.Identity()}
    yield {"data": np.where(rng.random(rows.shape) < 0.05, np.nan, rows), "structure": cg.Factor(1)}


def solve(arguments: dict[str, Any]) -> Outcome:
    start_time = process_time()
    try:
        fit = cg.fit(**arguments, starts=1)
    except cg.ConegaussError:
        return Outcome(np.inf, process_time() - start_time, {})
    seconds = process_time() - start_time
    return Outcome(fit.objective, seconds, fit.certificate.fallbacks)


@click.command()
@click.option("--seeds", default=40, show_default=True, help="Each seed gives ten problems.")
def main(seeds: int) -> None:
    """Print one row for each recovery path."""
    warnings.simplefilter("ignore", UserWarning)  # of variances far from 1
    problems = [arguments for seed in range(seeds) for arguments in generate_problems(seed)]
    outcomes = [solve(arguments) for arguments in problems]
    click.echo(f"{sum(outcome.objective < np.inf for outcome in outcomes)} of {len(problems)} problems are fitted")
    click.echo("| Path | Taken by | Fail without it | End worse | Time without it |\n|---|---|---|---|---|")
    for path, (target, replacement) in ABLATIONS.items():
        with patch(target, replacement):
            pairs = [(a, solve(problem)) for a, problem in zip(outcomes, problems, strict=True) if path in a.fallbacks]
        failed = sum(b.objective == np.inf for _, b in pairs)
        worse = sum(a.objective + 1e-6 < b.objective < np.inf for a, b in pairs)
        ratio = sum(b.seconds for _, b in pairs) / (sum(a.seconds for a, _ in pairs) or 1)
        click.echo(f"| {path} | {len(pairs)} | {failed} | {worse} | {ratio:.1f}x |")


if __name__ == "__main__":
    main()
