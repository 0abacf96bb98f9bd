"""The shortcut of `fit_many` and `bootstrap` against separate fits."""

import copy
import pickle

import numpy as np
import pytest
from reference import draw, entry_error
from scipy.linalg import toeplitz

import conegauss as cg
from conegauss.parallel import resampling
from conegauss.parallel.stacked import fit_together

D = 5
LAGS = np.abs(np.subtract.outer(range(D), range(D)))
STRUCTURES = [
    cg.Toeplitz(),
    cg.Toeplitz(2),
    cg.Correlation(),
    cg.CompoundSymmetry(),
    cg.Unstructured(),
    cg.Pattern(LAGS <= 2),
    cg.Linear([np.eye(D), 0.6**LAGS, LAGS == 1]),
]


def simulate_datasets(count=14, n=60, is_complex=False):
    covariance = toeplitz((0.4 + 0.05j if is_complex else 0.4) ** np.arange(D))
    return [draw(covariance, n, seed) + 0.1 for seed in range(count)]


def assert_fits_equal(actual, expected):
    assert entry_error(actual.covariance, expected.covariance) < 1e-8
    assert actual.objective == pytest.approx(expected.objective, abs=1e-11)
    np.testing.assert_allclose(actual.parameters, expected.parameters, atol=1e-8)
    assert (actual.n, actual.labels, actual.reml) == (expected.n, expected.labels, expected.reml)
    assert (actual.optimality, actual.certificate.starts) == (expected.optimality, expected.certificate.starts)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood)
    np.testing.assert_allclose(actual.mean, expected.mean)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_shortcut_matches_fit(structure, is_complex):
    datasets = simulate_datasets(is_complex=is_complex)
    fits = fit_together(datasets, structure, {})
    assert any(fits)
    for data, actual in list(zip(datasets, fits, strict=True))[::3]:
        if actual is not None:
            assert_fits_equal(actual, cg.fit(data, structure))


@pytest.mark.parametrize(
    "options",
    [{"reml": True}, {"assume_centered": True}, {"labels": list("abcde")}, {"starts": 1}, {"tolerance": 1e-12}],
)
def test_shortcut_applies_options(options):
    datasets = simulate_datasets()
    assert_fits_equal(
        fit_together(datasets, cg.Toeplitz(), options)[-1], cg.fit(datasets[-1], cg.Toeplitz(), **options)
    )


@pytest.mark.parametrize(
    "options",
    [{"starts": 3}, {"constraints": lambda C: [C[0, 1] <= 0]}, {"backend": "clarabel"}, {"max_iterations": 1}],
)
def test_shortcut_declines_options_that_change_the_search(options):
    assert not any(fit_together(simulate_datasets(), cg.Toeplitz(), options))


@pytest.mark.parametrize(("d", "n"), [(4, 7), (4, 15), (4, 16), (24, 47), (24, 48)])
def test_shortcut_accepts_only_single_start_searches(d, n):
    scales = np.geomspace(0.3, 1.2, 12)
    datasets = [scale * draw(toeplitz(0.5 ** np.arange(d)), n, seed) for seed, scale in enumerate(scales)]
    structure = cg.Correlation() if d == 4 else cg.Toeplitz()
    fits = fit_together(datasets, structure, {})
    assert all(fit.certificate.starts == 1 for fit in fits if fit)
    assert any(fits) or n < 4 * d


def test_irregular_datasets_match_fit():
    datasets = simulate_datasets(20)
    datasets[1][0, 0], datasets[2][0, 0], datasets[3][:, 1], datasets[4][:, 2] = np.nan, np.inf, 1e8, datasets[4][:, 0]
    datasets[5:10] = [1e70 * datasets[5], 1e-70 * datasets[6], datasets[7][:30], datasets[8].astype("f4"), [[1.0]]]
    for data, actual in zip(datasets[:11], cg.fit_many(datasets, cg.Toeplitz()), strict=False):
        try:
            expected = cg.fit(data, cg.Toeplitz())
        except cg.ConegaussError as error:
            assert (type(actual), str(actual)) == (type(error), str(error))
        else:
            assert_fits_equal(actual, expected)


@pytest.mark.parametrize("duplicate", [lambda fit: fit, copy.deepcopy, lambda fit: pickle.loads(pickle.dumps(fit))])
def test_deferred_fit_is_independent_of_later_changes(duplicate):
    datasets = np.array(simulate_datasets())
    expected, actual = cg.fit(datasets[2].copy(), cg.Toeplitz()), duplicate(cg.fit_many(datasets, cg.Toeplitz())[2])
    datasets[:], actual.parameters[:], actual.covariance[:] = 0, 0, 0
    assert not hasattr(actual, "no_such_attribute") and not hasattr(actual, "newick")
    assert all(hasattr(actual, name) for name in vars(cg.fit(cov=np.eye(2))))
    np.testing.assert_allclose(actual.precision, expected.precision, atol=1e-8)
    np.testing.assert_allclose(actual.standard_errors, expected.standard_errors, atol=1e-8)


@pytest.mark.parametrize("options", [{}, {"parametric": True}, {"reml": True}, {"weights": 1 + np.arange(60) % 3}])
@pytest.mark.parametrize("is_complex", [False, True])
def test_bootstrap_shortcut_matches_separate_refits(monkeypatch, options, is_complex):
    (data,) = simulate_datasets(1, is_complex=is_complex)
    actual = cg.bootstrap(data, cg.Toeplitz(), resamples=14, starts=1, **options)
    monkeypatch.setattr(resampling, "supports_options", lambda _: False)
    expected = cg.bootstrap(data, cg.Toeplitz(), resamples=14, starts=1, **options)
    np.testing.assert_allclose(actual.parameters, expected.parameters, atol=1e-8)
    np.testing.assert_allclose(actual.coefficients, expected.coefficients, atol=1e-12)
