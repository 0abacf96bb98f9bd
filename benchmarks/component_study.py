"""How often the default search of a variance-component model misses the best of many starts.

Run `python -m benchmarks.component_study [PROBLEMS]`. The samples are small, where other minima are most frequent.
"""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

import conegauss as cg
from benchmarks.suites.mixed import simulate_phylogeny
from conegauss.utils.arrays import Array

REFERENCE_STARTS, TOLERANCE = 25, 1e-6

type Arguments = tuple[Array, cg.Structure, dict[str, Any]]


def _draw_scale(rng: np.random.Generator, *shape: int) -> Array:
    return np.exp(rng.normal(0, 2, shape)) * (rng.random(shape) < 0.8)


def draw_slopes(rng: np.random.Generator) -> Arguments:
    n, d, q = rng.choice([5, 10, 20, 60, 100]), rng.integers(5, 9), rng.integers(1, 4)
    design = rng.uniform(0, 3, (n, d, 1)) ** np.arange(3) + [0, rng.choice([0, 10]), 0]
    effects = rng.standard_normal((n, q)) * _draw_scale(rng, q) @ rng.standard_normal((q, q))
    rows = np.matvec(design[..., :q], effects) + rng.standard_t(5, (n, d))
    rows[2:, 1:][rng.random((n - 2, d - 1)) < 0.4] = np.nan
    return rows, cg.RandomEffects(design[..., :q]) + cg.Identity(), {"design": design[..., :2]}


def draw_phylogeny(rng: np.random.Generator) -> Arguments:
    newick, table = simulate_phylogeny(int(rng.integers(10, 300)), bool(rng.random() < 0.2))
    trait = (table["y"] - table["x"]) * _draw_scale(rng) + rng.standard_t(5, len(table))
    options = {"design": np.column_stack([np.ones(len(table)), table["x"]]), "labels": list(table.index)}
    return trait.to_numpy()[None], cg.Tree(newick, "given") + cg.Identity(), options


def draw_kinship(rng: np.random.Generator) -> Arguments:
    d = int(rng.integers(15, 150))
    markers = rng.standard_normal((d, int(d * rng.choice([0.3, 0.7, 3]))))
    markers -= markers.mean(axis=0) * (rng.random() < 0.5)
    trait = markers @ rng.standard_normal(markers.shape[1]) * _draw_scale(rng) / np.sqrt(d) + rng.standard_normal(d)
    structure = cg.Linear([markers @ markers.T], nonnegative=True) + cg.Identity()
    return trait[None], structure, {"design": np.ones((d, 1))}


def draw_meta_analysis(rng: np.random.Generator) -> Arguments:
    variances = np.exp(rng.normal(0, 2, rng.integers(3, 40)))
    effects = rng.standard_t(3, len(variances)) * np.sqrt(variances + _draw_scale(rng))
    return effects[:, None], cg.Fixed(variances[:, None, None]) + cg.Identity(), {}


def run_study(draw: Callable[[np.random.Generator], Arguments], problem_count: int) -> Counter[str]:
    """Return how many problems had each outcome."""
    outcomes = Counter[str]()
    for seed in range(problem_count):
        data, structure, options = draw(np.random.default_rng(seed))
        try:
            fit = cg.fit(data, structure, reml=bool(seed % 2), **options)
            best = cg.fit(data, structure, reml=bool(seed % 2), starts=REFERENCE_STARTS, seed=1, **options)
        except cg.ConegaussError as error:
            outcomes[f"{type(error).__name__} (seed {seed})"] += 1
            continue
        is_missed = best.log_likelihood > fit.log_likelihood + TOLERANCE
        outcomes[f"missed (seed {seed})" if is_missed else "best"] += 1
        outcomes["several minima"] += best.certificate.minima > 1
        outcomes["on the boundary"] += bool(fit.certificate.active)
        outcomes["stationarity above 1e-5"] += fit.certificate.stationarity > 1e-5
    return outcomes


if __name__ == "__main__":
    for generator in (draw_slopes, draw_phylogeny, draw_kinship, draw_meta_analysis):
        print(generator.__name__, dict(run_study(generator, int(sys.argv[1]) if sys.argv[1:] else 200)), flush=True)
