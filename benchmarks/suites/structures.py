"""Nonlinear structures.

The trial is that of the section on missing values, with 1,000 subjects, and each row fits one of mmrm's covariance
structures to it. The factor data have n = 4d rows and five factors: one loads on every variable, and each of the
others on 40% of them. scikit-learn's `FactorAnalysis` runs with its defaults, which stop short of the optimum.
"""

import numpy as np

import conegauss as cg
from benchmarks import implementations, problems, r_peers
from benchmarks.records import OURS, Benchmark, Executables, Job, Output, Problem
from benchmarks.suites import SuiteItems
from benchmarks.targets import require_speedup

FACTOR_COUNT = 5
MMRM_STRUCTURES = {
    "ar1": cg.Autoregressive(),
    "ar1h": cg.Heterogeneous(cg.Autoregressive()),
    "csh": cg.Heterogeneous(cg.CompoundSymmetry()),
    "toeph": cg.Heterogeneous(cg.Toeplitz()),
    "ad": cg.Antedependence(),
    "adh": cg.Heterogeneous(cg.Antedependence()),
    "sp_exp": cg.Matern("visit"),
}


def simulate_factors(d: int) -> Problem:
    rng = np.random.default_rng(d)
    loadings = 0.5 * rng.standard_normal((d, FACTOR_COUNT)) * (rng.random((d, FACTOR_COUNT)) < 0.4)
    loadings[:, 0] = rng.uniform(0.2, 0.7, d)
    noise = rng.standard_normal((4 * d, d)) * np.sqrt(rng.uniform(0.4, 1.4, d))
    return Problem(rng.standard_normal((4 * d, FACTOR_COUNT)) @ loadings.T + noise, cg.Factor(FACTOR_COUNT))


def prepare_factor_analysis(problem: Problem) -> Job:
    from sklearn.decomposition import FactorAnalysis

    return Job(lambda: FactorAnalysis(FACTOR_COUNT).fit(problem.data), lambda fitted: Output(fitted.get_covariance()))


def generate_benchmarks(executables: Executables) -> SuiteItems:
    for kind, structure in MMRM_STRUCTURES.items():
        name, peer = f"Trial, {kind}", r_peers.use_trial_peer(executables.rscript, "mmrm", kind)
        warm_up, problem = problems.simulate_trial(structure, 100, 4), problems.simulate_trial(structure, 1000)
        yield Benchmark(name, problem, {OURS: implementations.prepare_trial}, {"mmrm": peer}, warm_up, is_slow=True)
        yield require_speedup(name, 10, "mmrm")
    for d in (50, 500):
        name, peers = f"Factor({FACTOR_COUNT}), d = {d}", {"scikit-learn": prepare_factor_analysis}
        yield Benchmark(name, simulate_factors(d), {OURS: implementations.use_fit()}, peers, is_slow=d > 50)
        yield require_speedup(name, 2, "scikit-learn")
