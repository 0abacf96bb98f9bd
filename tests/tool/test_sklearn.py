import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import CASES, draw
from scipy.linalg import toeplitz
from scipy.stats import multivariate_normal
from sklearn.covariance import EmpiricalCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import conegauss as cg
from conegauss.sklearn import StructuredCovariance

BANDED = toeplitz([1, 0.45, 0, 0, 0, 0])
DATA = draw(BANDED, 60)


@parametrize_with_checks([StructuredCovariance(), StructuredCovariance(cg.Toeplitz())])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("centered", [False, True])
def test_unstructured_is_empirical_covariance(centered):
    ours, theirs = (
        kind(assume_centered=centered).fit(DATA + 1) for kind in (StructuredCovariance, EmpiricalCovariance)
    )
    for name in ("covariance_", "precision_", "location_"):
        assert np.allclose(getattr(ours, name), getattr(theirs, name))
    fresh = draw(BANDED, 9, 1)
    assert ours.score(fresh) == pytest.approx(theirs.score(fresh))
    assert np.allclose(ours.mahalanobis(fresh), theirs.mahalanobis(fresh))
    assert ours.error_norm(BANDED) == pytest.approx(theirs.error_norm(BANDED))


def test_grid_search_finds_bandwidth():
    grid = {"structure": [cg.Toeplitz(0), cg.Toeplitz(1), cg.CompoundSymmetry(), cg.Unstructured()]}
    search = GridSearchCV(StructuredCovariance(), grid, error_score="raise").fit(DATA)
    assert search.best_index_ == 1


def test_structure_helps_discriminant_analysis_with_few_samples():
    truth = toeplitz(0.8 ** np.arange(20))

    def classes(n, seed):
        y = np.arange(n) % 2
        return draw(truth, n, seed) + 0.2 * np.outer(y, (-1) ** np.arange(20)), y

    structured = StructuredCovariance(cg.Toeplitz())
    ours = LinearDiscriminantAnalysis("lsqr", covariance_estimator=structured).fit(*classes(30, 0))
    plain = LinearDiscriminantAnalysis("lsqr").fit(*classes(30, 0))
    assert np.allclose(ours.covariance_, toeplitz(ours.covariance_[0]))
    assert ours.score(*classes(2000, 1)) > plain.score(*classes(2000, 1)) + 0.03


def test_nan_is_missing_value():
    gaps = DATA.copy()
    gaps[::3, 0] = np.nan
    model = StructuredCovariance(cg.Toeplitz()).fit(gaps)
    assert np.array_equal(model.covariance_, cg.fit(gaps, cg.Toeplitz()).covariance)
    marginal = multivariate_normal(model.location_[1:], model.covariance_[1:, 1:])
    assert model.score(gaps[::3]) == pytest.approx(marginal.logpdf(DATA[::3, 1:]).mean())


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_frames_name_variables(read):
    frame = read(CASES / "compound_symmetry_orthodont.csv")
    tree = cg.Tree("((age14,age12),(age10,age8));")
    model = StructuredCovariance(tree, constraints=lambda C: [C["age8", "age8"] <= 5]).fit(frame)
    assert model.covariance_[0, 0] == pytest.approx(5)
    assert list(model.result_.to_frame().index) == list(frame.columns)
    assert model.score(frame) == pytest.approx(model.result_.log_likelihood / 27)


def test_integer_column_names_are_labels_too():
    frame, tree = pd.DataFrame(DATA[:, :4], columns=[2, 0, 3, 1]), cg.Tree("((0,1),(2,3));")
    assert np.allclose(StructuredCovariance(tree).fit(frame).covariance_, cg.fit(frame, tree).covariance)
