import io
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
from reference import CASES, draw, entry_error
from scipy.linalg import toeplitz

import conegauss as cg
from conegauss.parallel import chunks

TRUTH = toeplitz(0.6 ** np.arange(4))
GROWTH = pd.read_csv(CASES / "compound_symmetry_orthodont.csv")
DATASETS = [draw(TRUTH, 30, seed) for seed in range(40)]


def capped():
    return lambda C: [C[0, 1] <= 0.5]


def work(**options):
    fits = cg.fit_many([*DATASETS, np.ones((5, 4))], cg.Toeplitz(), constraints=capped(), **options)
    assert isinstance(fits.pop(), cg.UnboundedError)
    refits = cg.bootstrap(GROWTH, cg.Toeplitz(), resamples=40, **options)
    return np.array([fit.covariance for fit in fits]), refits.covariances


@pytest.fixture(scope="module")
def serial():
    return work()


def test_stacked_fits_match_single_fits(serial):
    for data, covariance in zip(DATASETS, serial[0], strict=True):
        assert entry_error(covariance, cg.fit(data, cg.Toeplitz(), constraints=capped()).covariance) < 1e-6


@pytest.mark.parametrize(("backend", "workers"), [("loky", 2), ("threading", 3)])
def test_results_do_not_depend_on_workers(serial, backend, workers):
    with joblib.parallel_config(backend):
        assert np.array_equal(work(n_jobs=workers), serial)


def test_dask_cluster_matches_serial(serial):
    from distributed import Client, LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster, Client(cluster) as client:
        with joblib.parallel_config("dask"):
            assert np.array_equal(work(), serial)
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) >= 2


def test_failures_keep_their_indices():
    gaps = DATASETS[1].copy()
    gaps[0, 0] = np.nan
    given = [GROWTH, "no data", gaps, np.ones((5, 4)), DATASETS[0][:, :3], np.full((5, 4), np.inf)] * 6
    fits = cg.fit_many(iter(given), cg.Toeplitz())
    assert [type(fit) for fit in fits] == [
        cg.Fit,
        cg.InputError,
        cg.Fit,
        cg.UnboundedError,
        cg.Fit,
        cg.InputError,
    ] * 6
    assert tuple(fits[0].labels) == tuple(GROWTH.columns)
    assert entry_error(fits[2].covariance, cg.fit(gaps, cg.Toeplitz()).covariance) < 1e-6
    assert cg.fit_many([]) == []


@pytest.mark.parametrize("datasets", [GROWTH, DATASETS[0], {"a": GROWTH}, 3])
def test_single_table_is_refused(datasets):
    with pytest.raises(cg.InputError, match="list of data sets"):
        cg.fit_many(datasets)


def test_misspelt_option_is_named_once():
    with pytest.raises(cg.InputError, match="no option 'backnd'"):
        cg.fit_many(DATASETS, cg.Toeplitz(), backnd="scs")


def test_whole_numbers_may_be_floats_as_they_are_from_r():
    floats = cg.bootstrap(GROWTH, resamples=4.0, seed=2.0, n_jobs=1.0)
    assert np.array_equal(floats.parameters, cg.bootstrap(GROWTH, resamples=4, seed=2).parameters)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_terminal(monkeypatch, terminal):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", Screen())
    monkeypatch.setattr(chunks, "SECONDS_BEFORE_BAR", 0)
    cg.fit_many(DATASETS[:5])
    assert "/5" in sys.stderr.getvalue() if terminal else sys.stderr.getvalue() == ""


@pytest.mark.parametrize("is_complex", [False, True])
def test_parametric_bootstrap_has_wishart_spread(is_complex):
    S = np.array([[2, 0.6 + 0.8j], [0.6 - 0.8j, 1]]) if is_complex else TRUTH
    result = cg.bootstrap(cov=S, n=200, parametric=True, resamples=1500)
    variances = np.outer(S.diagonal(), S.diagonal()).real + (0 if is_complex else S**2)
    assert np.allclose(result.standard_errors, np.sqrt(variances * 199) / 200, rtol=0.07)
    assert entry_error(result.covariances.mean(axis=0), S * 199 / 200) < 0.01


def test_resampling_rows_follows_heavy_tails():
    data = np.random.default_rng(0).laplace(size=(400, 2))
    result = cg.bootstrap(data, resamples=1500)
    expected = ((data - data.mean(axis=0)) ** 2).std(axis=0) / np.sqrt(400)
    assert np.allclose(result.standard_errors.diagonal(), expected, rtol=0.07)
    lower, upper = result.confidence_intervals(0.9).T
    assert np.allclose(((lower <= result.parameters) & (result.parameters <= upper)).mean(axis=0), 0.9, atol=0.002)


def test_resample_depends_only_on_seed_and_its_number():
    short, long, other = (cg.bootstrap(GROWTH, resamples=k, seed=seed) for k, seed in [(5, 1), (50, 1), (5, 2)])
    assert np.allclose(short.parameters, long.parameters[:5], rtol=1e-9)
    assert not np.allclose(short.parameters, other.parameters)


def test_failed_resamples_are_kept_and_reported():
    result = cg.bootstrap(DATASETS[0][:9], resamples=40)
    assert 0 < len(result.failures) <= 10
    assert np.flatnonzero(np.isnan(result.parameters[:, 0])).tolist() == list(result.failures)
    assert np.isfinite(result.standard_errors).all()
    assert f"{len(result.failures)} failed" in repr(result)


@pytest.mark.parametrize("parametric", [False, True])
def test_design_is_resampled_with_rows(parametric):
    design = np.random.default_rng(1).normal(size=(30, 4, 1))
    data = DATASETS[0] + 100 * design[:, :, 0]
    data[0, 0] = np.nan
    result = cg.bootstrap(data, cg.Toeplitz(), design=design, reml=True, resamples=20, parametric=parametric)
    assert not result.failures
    assert entry_error(result.covariances.mean(axis=0), result.fit.covariance) < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": TRUTH, "n": 30}, "parametric=True"),
        ({"data": GROWTH, "resamples": 1}, "at least 2"),
        ({"data": GROWTH, "resamples": 10**9}, "fewer resamples"),
        ({"data": GROWTH, "n_jobs": 0}, "n_jobs"),
    ],
)
def test_bootstrap_refusals(options, message):
    with pytest.raises(cg.InputError, match=message):
        cg.bootstrap(**options)


def test_bootstrap_refuses_unknown_option_and_huge_sample():
    with pytest.raises(cg.InputError, match="no option 'foo'"):
        cg.bootstrap(GROWTH, foo=1)
    with pytest.raises(cg.InputError, match="past the limit"):
        cg.bootstrap(cov=TRUTH, n=10**10, parametric=True, resamples=5)


def test_label_generator_is_reused():
    assert {fit.labels for fit in cg.fit_many(DATASETS, labels=(name for name in "abcd"))} == {tuple("abcd")}
