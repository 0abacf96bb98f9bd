"""The operator solver against Clarabel on seeded mixes of constraints, or its benchmark cases on real returns.

    python -m benchmarks.constraint_study [--problems 500] [--first 0]
    python -m benchmarks.constraint_study --prices prices.csv [--variables 200]

Clarabel solves each Newton step on dense rows, from the same data and start. The prices have one column for each asset;
`write.csv(stockdata$data, row.names = FALSE)` with R's package huge gives 452 stocks of the S&P 500.
"""

import argparse
from collections import Counter
from functools import partial
from time import process_time
from timeit import repeat
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import conegauss as cg
from benchmarks.suites.constraints import ROWS, measure_residual
from conegauss.constraints.specification import Specification
from tests.optimality import list_constraints, make_factor_correlation

AGREEMENT, MAX_RESIDUAL = 1e-5, 1e-8
STRUCTURES = (cg.Unstructured(), cg.Toeplitz(), cg.Correlation(), cg.CompoundSymmetry())
# Daily log returns are clipped here, since the prices are not adjusted for splits.
MAX_RETURN = 0.2


class Differences(NamedTuple):
    objective: float
    covariance: float
    duals: float
    residual: float  # the larger of the two fits' own, in stationarity and complementarity


def compare_mix(seed: int) -> Differences | str:
    """Return the differences between the two solvers, or the outcomes if either has no estimate."""
    rng, structure = np.random.default_rng(seed), STRUCTURES[seed % len(STRUCTURES)]
    is_complex = rng.random() < 0.2
    d = int(rng.integers(3, 7 if is_complex else 11) if seed % 25 else rng.integers(11, 21))
    S = make_factor_correlation(d, d * int(rng.choice([2, 4, 20])), seed, is_complex and d < 7)
    indices, outcomes = rng.choice(10, rng.integers(1, 4), replace=False), list[cg.Fit | cg.ConegaussError]()
    for backend in ("auto", "clarabel"):
        with patch.object(Specification, "is_large", return_value=True):
            try:
                constraints = lambda C: [list_constraints(C)[index] for index in indices]  # noqa: E731
                outcomes.append(cg.fit(cov=S, structure=structure, constraints=constraints, backend=backend, starts=1))
            except cg.ConegaussError as error:
                outcomes.append(error)
    ours, theirs = outcomes
    if not (isinstance(ours, cg.Fit) and isinstance(theirs, cg.Fit)):
        return " and ".join(type(outcome).__name__ for outcome in outcomes)
    duals = max(np.abs(np.subtract(*pair)).max() for pair in zip(ours.duals, theirs.duals, strict=True))
    residual = max(max(fit.certificate.stationarity, fit.certificate.complementarity) for fit in (ours, theirs))
    covariance = np.abs(ours.covariance - theirs.covariance).max()
    return Differences(ours.objective - theirs.objective, float(covariance), float(duals), residual)


def classify(result: Differences | str) -> str:
    if isinstance(result, str):
        return "both infeasible" if result == "InfeasibleError and InfeasibleError" else "different"
    if not max(abs(result.objective), result.covariance) < AGREEMENT:
        return "different"
    # Two sets of duals that both satisfy the optimality conditions show that the duals are not unique.
    return (
        "equal"
        if result.duals < AGREEMENT
        else "equal, duals not unique"
        if result.residual < MAX_RESIDUAL
        else "different"
    )


def run_mixes(first: int, count: int) -> None:
    outcomes = Counter[str]()
    for seed in range(first, first + count):
        outcomes[outcome := classify(result := compare_mix(seed))] += 1
        if outcome == "different":
            print(f"seed {seed}: {result}", flush=True)
    print(f"To {AGREEMENT:g}: {dict(outcomes)}")


def run_returns(path: str, d: int) -> None:
    prices = np.loadtxt(path, delimiter=",", skiprows=1)[:, :d]
    returns = np.diff(np.log(prices), axis=0).clip(-MAX_RETURN, MAX_RETURN)
    unit = min(repeat(partial(np.linalg.eigh, np.corrcoef(returns.T)), timer=process_time, number=1))
    for label, case, ratio, threshold in ROWS:
        rows = returns if ratio > 1 else returns[: int(ratio * d)]
        rows, start = (rows - rows.mean(axis=0)) / rows.std(axis=0), process_time()
        fit = cg.fit(rows, case.structure, **case.arguments)
        seconds = process_time() - start
        print(
            f"{label:28}{seconds / unit:6.0f} of {threshold:4} eigh, residual {measure_residual(case, fit):.0e}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("problems", 500), ("first", 0), ("variables", 200)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--prices")
    arguments = parser.parse_args()
    if arguments.prices:
        run_returns(arguments.prices, arguments.variables)
    else:
        run_mixes(arguments.first, arguments.problems)


if __name__ == "__main__":
    main()
