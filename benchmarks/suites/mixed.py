"""Mixed models and variance components.

Random slopes are fitted by REML from a long table, with 3 to 10 irregular times for each subject; `MathAchieve` has
7,185 pupils in 160 schools. The kinship matrix comes from 3,000 markers, and gaston's time includes its
eigendecomposition. A tree is random, or a ladder as deep as it has tips; both programs get it already parsed, and fit
one trait with a covariate and independent noise. The known loadings are those of five independent factors, with
n = 1,000.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import conegauss as cg
from benchmarks import r_peers
from benchmarks.records import OURS, PREVIOUS, Benchmark, Executables, Job, Output, Problem
from benchmarks.suites import SuiteItems
from benchmarks.targets import Target, measure_memory, measure_time_ratio, require_speedup
from benchmarks.versions import compare_versions
from conegauss.utils.arrays import Array

MARKER_COUNT, FACTOR_COUNT = 3000, 5
# A version without RandomEffects needs one basis matrix for each variance.
LOADINGS_SOURCE = """
if hasattr(cg, "RandomEffects"):
    structure = cg.RandomEffects(loadings, cg.Diagonal()) + cg.Diagonal()
else:
    structure = cg.Linear([np.outer(v, v) for v in [*loadings.T, *np.eye(len(loadings))]], nonnegative=True)
cg.fit(data, structure)
"""


def _load_peers(rscript: str) -> None:
    path = Path(__file__).parents[1] / "mixed_peers.R"
    r_peers.evaluate_code(rscript, f"{{source({r_peers.format_literal(str(path))}); NULL}}")


def _make_job(run: Callable[[], cg.Fit]) -> Job:
    return Job(run, lambda fit: Output(objective=-2 * fit.log_likelihood / (fit.values_used or 1)))


def _make_peer_job(rscript: str, name: str, write: Callable[[str], Any], value_count: int, *arguments: Any) -> Job:
    """The data travel in a file, which the job has read once it is prepared."""
    _load_peers(rscript)
    with TemporaryDirectory() as directory:
        write(path := str(Path(directory) / "data"))
        return r_peers.prepare_job(
            rscript, name, [path, *arguments], lambda _, value: Output(objective=-2 * value / value_count)
        )


def simulate_slopes(subject_count: int, is_singular: bool = False) -> pd.DataFrame:
    rng = np.random.default_rng(subject_count)
    subjects = np.arange(subject_count).repeat(rng.integers(3, 11, subject_count))
    times = rng.uniform(0, 5, len(subjects))
    lines = rng.multivariate_normal([10, 1], [[4, 0.4], [0.4, 0.5]], subject_count)[subjects]
    noise = rng.standard_normal(len(subjects))
    if is_singular:  # with equal intercepts, and noise that averages less than chance would, G has rank one
        lines[:, 0], noise = 10, noise - (np.bincount(subjects, noise) / np.bincount(subjects))[subjects]
    values = lines[:, 0] + lines[:, 1] * times + noise
    return pd.DataFrame({"subject": subjects, "time": times, "y": values})


def _load_slopes(rscript: str, problem: Problem) -> pd.DataFrame:
    """The problem's data are a number of subjects, or None for `MathAchieve`, which R supplies."""
    if problem.data is not None:
        return simulate_slopes(problem.data, **problem.options)
    _load_peers(rscript)
    with TemporaryDirectory() as directory:
        path = r_peers.format_literal(str(Path(directory) / "data"))
        return pd.read_csv(r_peers.evaluate_code(rscript, f"write_achievement({path})")[0])


def prepare_slopes(rscript: str, problem: Problem) -> Job:
    table = _load_slopes(rscript, problem)

    def run() -> cg.Fit:
        data, design = cg.repeated_measures(table, "subject", None, "y", "1 + time")
        return cg.fit(data, cg.RandomEffects("1 + time") + cg.Identity(), design=design, reml=True)

    return _make_job(run)


def prepare_lme4(rscript: str, problem: Problem) -> Job:
    table = _load_slopes(rscript, problem)
    return _make_peer_job(rscript, "slopes", table.to_csv, len(table))


def simulate_kinship(d: int) -> tuple[Array, Array, Array]:
    """Return a trait, a covariate and the kinship matrix."""
    rng = np.random.default_rng(d)
    markers = rng.binomial(2, rng.uniform(0.1, 0.5, MARKER_COUNT), (d, MARKER_COUNT))
    markers = (markers - markers.mean(axis=0)) / markers.std(axis=0) / np.sqrt(MARKER_COUNT)
    covariate, noise = rng.standard_normal((2, d))
    return markers @ rng.standard_normal(MARKER_COUNT) + covariate + noise, covariate, markers @ markers.T


def prepare_kinship(problem: Problem) -> Job:
    trait, covariate, kinship = simulate_kinship(problem.data)
    design = np.column_stack([np.ones(len(trait)), covariate])
    return _make_job(
        lambda: cg.fit(trait[None], cg.Linear([kinship], nonnegative=True) + cg.Identity(), design=design, reml=True)
    )


def prepare_gaston(rscript: str, problem: Problem) -> Job:
    return _make_peer_job(
        rscript, "kinship", np.vstack(simulate_kinship(problem.data)).tofile, problem.data, problem.data
    )


def simulate_phylogeny(tip_count: int, is_ladder: bool) -> tuple[str, pd.DataFrame]:
    """Return a tree whose subtrees join at random or in sequence, and a trait `y` with its covariate `x`."""
    rng, names = np.random.default_rng(tip_count), [f"t{tip}" for tip in range(tip_count)]
    subtrees = [(name, np.array([tip])) for tip, name in enumerate(names)]
    covariate, trait = rng.standard_normal((2, tip_count))
    while len(subtrees) > 1:
        pair = [subtrees.pop(-1 if is_ladder else rng.integers(len(subtrees))) for _ in range(2)]
        lengths = rng.uniform(0.001, 1, 2).round(6)
        for (_, tips), length in zip(pair, lengths, strict=True):
            trait[tips] += np.sqrt(length) * rng.standard_normal()
        subtrees.append((f"({pair[0][0]}:{lengths[0]},{pair[1][0]}:{lengths[1]})", np.append(pair[0][1], pair[1][1])))
    return subtrees[0][0] + ";", pd.DataFrame({"x": covariate, "y": trait + covariate}, names)


def prepare_phylogeny(problem: Problem) -> Job:
    newick, table = simulate_phylogeny(*problem.data)
    tree, trait, labels = cg.Tree(newick, lengths="given"), table["y"].to_numpy(), table.index.tolist()
    design = np.column_stack([np.ones(len(table)), table["x"]])
    return _make_job(lambda: cg.fit(trait[None], tree + cg.Identity(), design=design, labels=labels))


def prepare_phylolm(rscript: str, problem: Problem) -> Job:
    newick, table = simulate_phylogeny(*problem.data)
    return _make_peer_job(rscript, "phylogeny", table.to_csv, len(table), newick)


def simulate_loadings(d: int) -> Problem:
    rng = np.random.default_rng(d)
    loadings, noise = rng.standard_normal((d, FACTOR_COUNT)), rng.standard_normal((2 * d, d))
    factors = rng.standard_normal((2 * d, FACTOR_COUNT)) * np.linspace(0.3, 1, FACTOR_COUNT)
    return Problem(factors @ loadings.T + noise * rng.uniform(0.5, 1.5, d), options={"loadings": loadings})


def generate_benchmarks(executables: Executables) -> SuiteItems:
    rscript = executables.rscript
    ours, peers = {OURS: partial(prepare_slopes, rscript)}, {"lme4": partial(prepare_lme4, rscript)}
    for size, subject_count in {"200 subjects": 200, "20,000 subjects": 20_000, "MathAchieve": None}.items():
        name = f"Random slopes, {size}"
        yield Benchmark(name, Problem(subject_count), ours, peers, Problem(200), is_slow=subject_count != 200)
        yield require_speedup(name, 2, "lme4")
    yield Benchmark(
        "Random slopes, singular optimum, 200 subjects", Problem(200, options={"is_singular": True}), ours, peers
    )

    name, peers = "Kinship plus noise, d = 2,000", {"gaston": partial(prepare_gaston, rscript)}
    yield Benchmark(name, Problem(2000), {OURS: prepare_kinship}, peers, Problem(100), is_slow=True)
    yield require_speedup(name, 2, "gaston")

    small, large, ladder = (
        f"Tree plus noise, {size}" for size in ("1,000 tips", "10,000 tips", "ladder of 2,000 tips")
    )
    peers = {"phylolm": partial(prepare_phylolm, rscript)}
    for name, shape in {small: (1000, False), large: (10_000, False), ladder: (2000, True)}.items():
        yield Benchmark(
            name, Problem(shape), {OURS: prepare_phylogeny}, peers, Problem((1000, False)), is_slow=name != small
        )
    yield require_speedup(small, 2, "phylolm")
    yield require_speedup(large, 2, "phylolm")
    yield Target(f"{large}, time", "1,000 tips", 12, measure_time_ratio((large, OURS), (small, OURS)), True)
    yield Target(f"{large}, peak memory", "1,000 tips", 2, measure_memory((large, OURS), (small, OURS)), True)

    name, versions = "Known loadings plus a diagonal, d = 500", compare_versions(LOADINGS_SOURCE, executables)
    yield Benchmark(name, simulate_loadings(500), versions, warm_up=simulate_loadings(50), timeout=60, is_slow=True)
    yield require_speedup(name, 100, PREVIOUS)
