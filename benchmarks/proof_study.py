"""Whether the proofs reject local minima that are not the best, on seeded problems with several minima.

    python -m benchmarks.proof_study [--minima 2000] [--first 0]

Each worse minimum is handed to the proofs as if it were the estimate. Branch and bound is not allowed to replace it,
so its lower bound rises towards the best minimum, which it must not pass.
"""

import argparse
from collections import Counter, defaultdict
from itertools import count
from typing import Any

import numpy as np

import conegauss as cg
from benchmarks import search_study
from conegauss.proofs.spectral import PROOF_TOLERANCE
from conegauss.search.optimality import compute_lower_bound, prove_global_optimality
from conegauss.search.proving import Prover, prove_by_spectral_bound, read_inputs
from conegauss.utils.arrays import Array

KINDS = ("near tie", "correlation", "complex", "design", "missing", "components", "known variances", "search study")
COLUMNS = ("worse minima", "within 1e-4 of the best", "false proofs", "bound too high", "bound within 1e-3")
START_COUNT, NODE_LIMIT, MAX_MINIMA_PER_PROBLEM = 16, 500, 7
# Matrix multipliers and the envelope's bound are costly, so they are tried on one minimum in this many.
COSTLY_STRIDE = 10


def _draw_small_variances(rng: np.random.Generator, n: int, d: int, is_complex: bool = False) -> Array:
    noise = rng.standard_normal((n, d)) + (1j * rng.standard_normal((n, d)) if is_complex else 0)
    return noise * rng.uniform(0.15, 0.5, d)


def make_problem(seed: int) -> tuple[str, dict[str, Any]]:
    """Return the kind and the arguments of a fit that is likely to have several minima."""
    rng, kind = np.random.default_rng([16, seed]), KINDS[seed % len(KINDS)]
    d, correlation = int(rng.integers(2, 5)), {"structure": cg.Correlation()}
    if kind == "near tie":
        noise = rng.standard_normal((d, d)) * 10 ** rng.uniform(-8, -3)
        return kind, {"cov": np.diag(rng.uniform(0.05, 0.25, d)) + noise + noise.T, **correlation}
    if kind == "correlation":
        bound = rng.uniform(0.3, 1.2)
        return kind, {
            "data": _draw_small_variances(rng, 30, d),
            "constraints": lambda C: [C[0, 1] <= bound],
            **correlation,
        }
    if kind == "complex":
        return kind, {
            "data": _draw_small_variances(rng, 12, 3, True) / 2,
            "structure": cg.Toeplitz() & cg.Correlation(),
        }
    if kind in ("design", "missing"):
        data, design = _draw_small_variances(rng, 30, min(d, 3)), rng.standard_normal((30, min(d, 3), 1))
        data[:10, 0] = np.nan if kind == "missing" else data[:10, 0]
        return kind, {"data": data, "design": design, "reml": bool(rng.integers(2)), **correlation}
    if kind == "search study":
        return kind, search_study.problem(seed // len(KINDS))[1]
    # Clusters of very different eigenvalues, each of which favours its own variance.
    size = int(rng.integers(6, 16))
    exponents = np.resize([-3, 0, 3], size)
    eigenvalues = 10.0**exponents * rng.uniform(0.5, 2, size)
    rotation = np.linalg.qr(rng.standard_normal((size, size)))[0]
    row = rotation @ (
        rng.standard_normal(size) * np.sqrt(eigenvalues) * np.where(exponents, 1, 10 ** rng.uniform(0.4, 1.0))
    )
    matrix = rotation * eigenvalues @ rotation.T
    structure = cg.Linear([np.eye(size)], matrix, nonnegative=True)
    if kind == "components":
        structure = cg.Linear([np.eye(size), matrix], nonnegative=True)
    return kind, {
        "data": row[None],
        "structure": structure,
        "initial": matrix + 1e-5 * np.eye(size),
        "design": np.ones((size, 1)),
        "reml": bool(rng.integers(2)),
    }


def examine_problem(seed: int, tallies: dict[str, Counter[str]]) -> None:
    """Hand the worse minima of one problem to each proof, and count the outcomes in `tallies`."""
    kind, arguments = make_problem(seed)
    search = cg.fit(**arguments, starts=START_COUNT)._estimate.search  # type: ignore[attr-defined]
    problem, best, tally = search.problem, search.best.value, tallies[kind]
    if (inputs := read_inputs(problem)) is None:
        return
    for minimum in [m for m in search.minima if m.value > best + PROOF_TOLERANCE][:MAX_MINIMA_PER_PROBLEM]:
        prover, is_sampled = Prover(problem, inputs, [minimum], lambda _: None), tally[COLUMNS[0]] % COSTLY_STRIDE == 0
        with np.errstate(all="ignore"):
            attempt = prover.branch_and_bound(NODE_LIMIT)
            proofs = [prove_global_optimality(minimum), prove_by_spectral_bound(minimum), attempt.proof]
            proofs += [prover.prove_with_matrices()] if is_sampled else []
        bound = -np.inf if attempt.lower_bound is None else attempt.lower_bound
        if problem.sample.log_det is not None and is_sampled:
            bound = max(bound, compute_lower_bound(problem, minimum.free_parameters, minimum.value))
        outcomes = (True, minimum.value < best + 1e-4, any(proofs), bound > best + 1e-11, bound > best - 1e-3)
        tally.update(column for column, outcome in zip(COLUMNS, outcomes, strict=True) if outcome)
        if outcomes[2] or outcomes[3]:
            print(f"problem {seed} ({kind}): proofs {proofs}, bound less the best {bound - best:.3g}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("minima", 2000), ("first", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options, tallies = parser.parse_args(), defaultdict[str, Counter[str]](Counter)
    for seed in count(options.first):
        if sum(tally["worse minima"] for tally in tallies.values()) >= options.minima:
            break
        try:
            examine_problem(seed, tallies)
        except cg.ConegaussError as error:
            print(f"problem {seed} failed: {error}", flush=True)
    print("| " + " | ".join(("problems", *COLUMNS)) + " |\n" + "|---" * (1 + len(COLUMNS)) + "|")
    for kind, tally in {**tallies, "all": sum(tallies.values(), Counter[str]())}.items():
        print("| " + " | ".join((kind, *(str(tally[column]) for column in COLUMNS))) + " |")


if __name__ == "__main__":
    main()
