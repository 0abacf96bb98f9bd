"""Seeded simulations of error rates: `python -m benchmarks.calibration_study [TRIALS]`."""

import sys

import numpy as np
from scipy.linalg import toeplitz

import conegauss as cg

VISIT_COVARIANCE = toeplitz(0.6 ** np.arange(4)) * np.outer([1.0, 1.2, 1.4, 1.6], [1.0, 1.2, 1.4, 1.6])
LAGS = np.array([2.0, 0.9, 0.3, 0.1])
METHODS = ("asymptotic", "satterthwaite", "kenward_roger")


def simulate_trial(rng: np.random.Generator, subject_count: int = 20) -> tuple[np.ndarray, np.ndarray]:
    """Return the data and design of two equal arms without an effect. A high value makes dropout more likely."""
    d = len(VISIT_COVARIANCE)
    data = rng.multivariate_normal(np.zeros(d), VISIT_COVARIANCE, subject_count)
    leaves = rng.random((subject_count, d - 1)) < np.where(data[:, :-1] > 0, 0.15, 0.05)
    data[:, 1:][np.logical_or.accumulate(leaves, axis=1)] = np.nan
    arms = np.column_stack([np.ones(subject_count), np.arange(subject_count) % 2])
    return data, np.einsum("ia,jk->ijak", arms, np.eye(d)).reshape(subject_count, d, 2 * d)


def measure_test_sizes(trial_count: int) -> dict[str, float]:
    """Return how often each method rejects, at 5%, the true hypothesis of no effect at the last visit."""
    p_values = []
    for seed in range(trial_count):
        data, design = simulate_trial(np.random.default_rng(seed))
        try:
            fit = cg.fit(data, design=design, reml=True, starts=1)
            p_values.append([fit.test_contrast(np.eye(design.shape[2])[-1], method=m).p_value for m in METHODS])
        except cg.ConegaussError:
            continue
    rates = dict(zip(METHODS, np.mean(np.array(p_values) < 0.05, axis=0).tolist(), strict=True))
    return rates | {"no test": 1 - len(p_values) / trial_count}


def measure_coverage(trial_count: int, row_count: int = 1000, df: int = 8) -> dict[str, list[float]]:
    """Return how often the 95% interval of each lag covers it, for multivariate Student-t rows."""
    covered: dict[str, list[np.ndarray]] = {"Gaussian": [], "robust": []}
    for seed in range(trial_count):
        rng = np.random.default_rng(seed)
        data = rng.multivariate_normal(np.zeros(len(LAGS)), toeplitz(LAGS), row_count)
        data *= np.sqrt((df - 2) / rng.chisquare(df, (row_count, 1)))
        for name, outcomes in covered.items():
            lower, upper = cg.fit(data, cg.Toeplitz(), robust=name == "robust").confidence_intervals().T
            outcomes.append((lower <= LAGS) & (upper >= LAGS))
    return {name: np.mean(outcomes, axis=0).round(4).tolist() for name, outcomes in covered.items()}


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 4000
    print("size of a 5% test, 20 subjects:", measure_test_sizes(count))
    print("coverage of 95% intervals, Student-t rows:", measure_coverage(count))
