"""Seeded problems."""

from typing import Any

import numpy as np
from scipy.linalg import null_space, toeplitz

import conegauss as cg
from benchmarks.records import Problem
from conegauss.utils.arrays import Array
from tests.reference import REPORT_CORRELATION, draw, load_case

DEFAULT_SHAPE = "geometric"
# Autocorrelations by lag. The nearly singular one has a condition number of about 1e6 at d = 128.
SHAPES = {
    DEFAULT_SHAPE: lambda lags: 0.7**lags,
    "slowly decaying": lambda lags: (1.0 + lags) ** -0.3,
    "nearly singular": lambda lags: (1 - 1e-5) * np.exp(-((lags / 6) ** 2)) + 1e-5 * (lags == 0),
    "banded": lambda lags: np.maximum(1 - lags / 4, 0),
}
TREE_SHAPES = ("random", "deep", "nearly singular")
FORMULA = "arm * C(visit)"


def make_stationary_correlation(d: int, shape: str = DEFAULT_SHAPE) -> Array:
    """A Toeplitz correlation matrix."""
    return toeplitz(SHAPES[shape](np.arange(d)))


def simulate_series(
    structure: Any, d: int, rows_per_variable: int = 4, shape: str = DEFAULT_SHAPE, seed: int = 0
) -> Problem:
    """n = rows_per_variable · d samples of a stationary series with unit variance."""
    return Problem(draw(make_stationary_correlation(d, shape), rows_per_variable * d, seed), structure)


def simulate_report_example(d: int = 6) -> Problem:
    """The example of Pham (2021), section 4.2.2; at another d, a similar problem."""
    truth = REPORT_CORRELATION if d == 6 else make_stationary_correlation(d)
    return Problem(draw(truth, 5000), cg.Correlation(), {"assume_centered": True})


def simulate_stack(count: int, d: int) -> Problem:
    return Problem(draw(make_stationary_correlation(d), count * 4 * d).reshape(count, 4 * d, d), cg.Toeplitz())


def make_random_tree(d: int, shape: str = "random", seed: int = 0) -> tuple[str, Array]:
    """A binary tree on leaves named 0 to d − 1, and its covariance with random edge lengths."""
    rng, covariance = np.random.default_rng(seed), np.zeros((d, d))

    def build_subtree(first: int, last: int) -> str:
        is_leaf = last - first == 1
        scale = 1e-4 if is_leaf and shape == "nearly singular" else 1.0
        covariance[first:last, first:last] += scale * rng.uniform(0.2, 1.0)
        if is_leaf:
            return str(first)
        cut = first + 1 if shape == "deep" else int(rng.integers(first + 1, last))
        return f"({build_subtree(first, cut)},{build_subtree(cut, last)})"

    return build_subtree(0, d) + ";", covariance


def simulate_tree(d: int, rows_per_variable: int = 4, shape: str = "random", seed: int = 0) -> Problem:
    newick, covariance = make_random_tree(d, shape, seed)
    return Problem(draw(covariance, rows_per_variable * d, seed), cg.Tree(newick))


def simulate_assorted(count: int) -> list[Problem]:
    """d from 2 to 10 and n from 2d to 100d, over four structures."""
    problems = []
    for seed in range(count):
        rng, d = np.random.default_rng(seed), 2 + seed % 9
        rows_per_variable, shape = int(rng.choice([2, 4, 20, 100])), str(rng.choice(list(SHAPES)))
        structure = [cg.Correlation(), cg.Toeplitz(), cg.CompoundSymmetry(), None][seed % 4]
        problems.append(
            simulate_series(structure, d, rows_per_variable, shape, seed)
            if structure
            else simulate_tree(d, rows_per_variable, seed=seed)
        )
    return problems


def simulate_geodesic(d: int) -> Problem:
    """The data are the two anchors and a sample covariance from near the curve between them."""
    A, B = make_stationary_correlation(d), make_stationary_correlation(d, "slowly decaying")
    rows = draw(0.6 * A + 0.4 * B, 4 * d)
    return Problem((A, B, rows.T @ rows / len(rows)))


def simulate_trial(structure: Any, subjects: int, visits: int = 10) -> Problem:
    """A long table of two arms, in which each response is absent with probability 0.2."""
    import pandas as pd

    subject, visit = np.indices((subjects, visits)).reshape(2, -1)
    response = draw(make_stationary_correlation(visits), subjects).ravel() + 0.1 * visit * (1 + subject % 2)
    table = pd.DataFrame({"subject": subject, "visit": visit + 1, "arm": subject % 2, "y": response})
    return Problem(table[np.random.default_rng(1).random(len(table)) >= 0.2], structure)


def load_reference_case(name: str) -> tuple[dict[str, Any], Problem]:
    """The stored case, and rows that have exactly its sample covariance."""
    case, arguments = load_case(name)
    S, n = arguments.pop("cov"), arguments.pop("n")
    deviations, rank = np.sqrt(S.diagonal()), min(len(S), n - 1)
    values, vectors = np.linalg.eigh(S / np.outer(deviations, deviations))
    rows = null_space(np.ones((1, n)))[:, :rank] @ (vectors[:, -rank:] * np.sqrt(n * values[-rank:])).T
    return case, Problem(rows * deviations, arguments.pop("structure"), arguments)


def simulate_banded(d: int, bandwidth: int, noise: float) -> Problem:
    """4d samples of a moving average of `bandwidth` + 1 terms, plus white `noise`; the option `mask` is its band."""
    lags = toeplitz(np.arange(d))
    covariance = np.maximum(1 - lags / (bandwidth + 1), 0) + noise * np.eye(d)
    return Problem(draw(covariance, 4 * d), options={"mask": lags <= bandwidth})


def simulate_incomplete(d: int, n: int, missing_fraction: float = 0.2) -> Problem:
    """Rows of a stationary series with values missing at random. At d = 50 nearly every row has its own pattern."""
    rows = draw(make_stationary_correlation(d), n, seed=2)
    return Problem(np.where(np.random.default_rng(3).random(rows.shape) < missing_fraction, np.nan, rows))


def simulate_anchors(d: int) -> Problem:
    """4d samples from a matrix between three Wishart matrices, which are the option `anchors`."""
    anchors = [np.cov(draw(np.eye(d), 2 * d, seed).T) for seed in (1, 2, 3)]
    return Problem(draw(cg.GeodesicFamily(anchors)([0.6, 0.25]), 4 * d), options={"anchors": anchors})
