"""How often the default search misses the best minimum, on seeded small problems.

    python -m benchmarks.search_study [--problems 2400] [--first 0] [--starts 200] [--prove]

The reference is the best of a wide search from other seeds and of the default's own answer. `--prove` fits each
problem that stays local again, with `prove=True`.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import conegauss as cg
from conegauss.utils.arrays import Array

KINDS = ("correlation", "toeplitz", "banded", "symmetry", "pattern", "tree", "linear", "components", "free")


class Outcome(NamedTuple):
    kind: str
    missed: bool
    missed_by_one_start: bool
    claimed_global: bool
    proved_on_request: bool
    wrongly_global: bool
    bound_too_high: bool
    starts: int
    seconds: float


def _wishart(rng: np.random.Generator, d: int, rank: int) -> Array:
    factor = rng.standard_normal((d, rank))
    return factor @ factor.T / rank


def _newick(rng: np.random.Generator, d: int) -> tuple[str, Array]:
    """A random tree, and a covariance on it."""
    clades = [(str(k), np.arange(d) == k) for k in range(d)]
    covariance = np.diag(rng.exponential(size=d) + 0.05)
    while len(clades) > 1:
        joined = [clades.pop(rng.integers(len(clades))) for _ in range(min(rng.choice([2, 2, 3]), len(clades)))]
        leaves = np.any([marks for _, marks in joined], axis=0)
        clades.append((f"({','.join(text for text, _ in joined)})", leaves))
        covariance += rng.exponential() * np.outer(leaves, leaves)
    return clades[0][0] + ";", covariance


def _structure(kind: str, rng: np.random.Generator, d: int) -> tuple[cg.Structure, Array]:
    """The structure, and a positive definite member of it."""
    lags = np.abs(np.subtract.outer(np.arange(d), np.arange(d)))
    generic = _wishart(rng, d, d + 2) + 0.05 * np.eye(d)
    if kind == "correlation":
        return cg.Correlation(), generic / np.sqrt(np.outer(generic.diagonal(), generic.diagonal()))
    if kind in ("toeplitz", "banded"):
        width = d if kind == "toeplitz" else int(rng.integers(2, max(d, 3)))
        taps = np.append(rng.standard_normal(width), np.zeros(d))
        member = np.correlate(taps, taps, "full")[len(taps) - 1 :][lags] + 0.1 * np.eye(d)
        return cg.Toeplitz(None if kind == "toeplitz" else width - 1), member
    if kind == "symmetry":
        return cg.CompoundSymmetry(), np.eye(d) + rng.uniform(-0.8 / d, 3)
    if kind == "pattern":
        upper = np.triu(rng.random((d, d)) < rng.uniform(0.3, 0.8))
        mask = upper | upper.T | (lags == 0)
        return cg.Pattern(mask), generic * mask + max(0.1 - np.linalg.eigvalsh(generic * mask)[0], 0) * np.eye(d)
    if kind == "tree":
        text, member = _newick(rng, d)
        return cg.Tree(text), member
    count = int(rng.integers(1, d + 1))
    if kind == "linear":
        basis = [_wishart(rng, d, d) - _wishart(rng, d, d) for _ in range(count)]
        member = np.tensordot(rng.standard_normal(count), basis, 1)
        shift = (0.2 - np.linalg.eigvalsh(member)[0].clip(max=0)) * np.eye(d)
        return cg.Linear(basis, shift) if rng.random() < 0.4 else cg.Linear([np.eye(d), *basis]), member + shift
    if kind == "components":
        basis = [np.eye(d), *(_wishart(rng, d, rng.integers(1, 3)) for _ in range(count))]
        return cg.Linear(basis, nonnegative=True), np.tensordot(rng.exponential(size=count + 1) + 0.05, basis, 1)
    return cg.Unstructured(), generic


def _constraints(rng: np.random.Generator, member: Array) -> Callable[[Any], list[Any]]:
    """Constraints of one of six sorts, which `member` meets."""
    d, sort = len(member), rng.choice(6, p=[0.35, 0.2, 0.15, 0.1, 0.1, 0.1])
    entries = [tuple(rng.integers(d, size=2).tolist()) for _ in range(rng.integers(1, d + 1))]
    signs, room = rng.choice([-1.0, 1.0], len(entries)), rng.uniform(0.01, 0.3)
    return [
        lambda C: [s * C[e] <= s * member[e] + room for s, e in zip(signs, entries, strict=True)],
        lambda C: [C[e] == member[e] for e in entries[:2]],
        lambda C: [C.trace() == member.trace()],
        lambda C: [C.diagonal() >= member.diagonal() * (1 - room)],
        lambda C: [C >> member * (1 - room)] if signs[0] > 0 else [C << member * (1 + room)],
        lambda C: [cg.norm(C - member) <= 3 * room * np.linalg.norm(member)],
    ][sort]


def problem(seed: int) -> tuple[str, dict[str, Any]]:
    """One fit, with d from 2 to 8, n from d + 1 to 20d, and a wrong model two times in three."""
    rng = np.random.default_rng([2021, seed])
    kind, d = KINDS[seed % len(KINDS)], int(rng.integers(2, 9))
    n = int(np.exp(rng.uniform(np.log(d + 1), np.log(20 * d + 1))))
    structure, member = _structure(kind, rng, d)
    spread = np.exp(rng.normal(rng.normal(-0.3, 0.5), rng.uniform(0, 0.8), d))
    truth = [member, member, _wishart(rng, d, d + 1) + 0.02 * np.eye(d)][sort := rng.integers(3)]
    truth = truth * np.outer(spread, spread) if sort else truth
    data = rng.standard_normal((max(n, d + 1), d)) @ np.linalg.cholesky(truth).T
    constrained = kind == "free" or rng.random() < 0.5
    constraints = _constraints(rng, member) if constrained else None
    return kind, {"data": data, "structure": structure, "constraints": constraints, "assume_centered": True}


def judge(seed: int, starts: int, prove: bool = False) -> Outcome:
    kind, arguments = problem(seed)
    start_time = time.process_time()
    fit = cg.fit(**arguments)
    is_global, seconds = fit.optimality == "global", time.process_time() - start_time
    proved = cg.fit(**arguments, prove=True) if prove and not is_global else fit
    best = min(cg.fit(**arguments, starts=starts, seed=seed + 1).objective, fit.objective, proved.objective)
    return Outcome(
        kind,
        fit.objective > best + 1e-6,
        cg.fit(**arguments, starts=1).objective > best + 1e-6,
        is_global,
        proved.optimality == "global",
        any(other.optimality == "global" and other.objective > best + 2e-8 for other in (fit, proved)),
        max(fit.lower_bound, proved.lower_bound) > best + 1e-8,
        fit.certificate.starts,
        seconds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("problems", 2400), ("first", 0), ("starts", 200)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--prove", action="store_true")
    options = parser.parse_args()
    outcomes, failures = [], Counter[str]()
    for seed in range(options.first, options.first + options.problems):
        try:
            outcomes.append(outcome := judge(seed, options.starts, options.prove))
        except cg.ConegaussError as error:
            failures[KINDS[seed % len(KINDS)]] += 1
            print(f"problem {seed} failed: {error}", flush=True)
        else:
            if outcome.missed or outcome.wrongly_global or outcome.bound_too_high:
                print(f"problem {seed}: {outcome}", flush=True)
    print("| structure | problems | failed | one start misses | default misses | global | with `prove=True` "
          "| wrongly global | bound too high | median starts |")  # fmt: skip
    print("|---" * 10 + "|")
    for kind in (*KINDS, "all"):
        rows = [outcome for outcome in outcomes if kind in (outcome.kind, "all")]
        counts = np.sum(
            [
                (
                    o.missed_by_one_start,
                    o.missed,
                    o.claimed_global,
                    o.proved_on_request,
                    o.wrongly_global,
                    o.bound_too_high,
                )
                for o in rows
            ],
            axis=0,
        )
        failed = failures.total() if kind == "all" else failures[kind]
        cells = (kind, len(rows) + failed, failed, *counts, f"{np.median([o.starts for o in rows]):g}")
        print("| " + " | ".join(map(str, cells)) + " |")
    times = [1e3 * outcome.seconds for outcome in outcomes]
    print(f"default fit: median {np.median(times):.1f} ms, longest {max(times):.0f} ms")


if __name__ == "__main__":
    main()
