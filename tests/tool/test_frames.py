"""Frames in, labelled results out."""

from datetime import date, datetime, time, timedelta
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from reference import CASES

import conegauss as cg
from conegauss.data.frames import build_frame_like, read_rows

AIR = CASES / "gaps" / "airquality.csv"
either_library = pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
either_frame = pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
GROWTH = pd.read_csv(CASES / "compound_symmetry_orthodont.csv")
COLUMNS = GROWTH.to_dict("list")
COVARIANCE = GROWTH.cov(ddof=0)
ROWS = np.arange(27)


@either_library
def test_frame_with_missing_values_matches_array(read):
    numbers = np.genfromtxt(AIR, delimiter=",", skip_header=1)
    estimate = cg.fit(read(AIR)).to_frame()
    assert list(estimate.index) == list(estimate.columns) == ["ozone", "solar", "wind", "temperature"]
    assert_allclose(estimate, cg.fit(numbers).covariance, rtol=1e-10)


@either_library
def test_bootstrap_constraints_use_column_names(read):
    result = cg.bootstrap(read(AIR), resamples=3, constraints=lambda C: [C["wind", "solar"] == 0])
    assert_allclose(result.to_frame().loc["cov(solar,wind)"], 0, atol=1e-8)
    assert result.to_frame().loc["var(wind)", "standard_error"] > 0.01


def test_html_escapes_labels():
    fit = cg.fit(cov=[[2, 0.5], [0.5, 3]], labels=["<b>", "R&D"])
    matrix = ElementTree.fromstring(f"<div>{fit._repr_html_()}</div>").findall("table")[-1]
    cells = [[cell.text or "" for cell in row] for row in matrix]
    assert cells == [["", "<b>", "R&D"], ["<b>", "2", "0.5"], ["R&D", "0.5", "3"]]


@either_frame
@pytest.mark.parametrize("value", [date(2024, 1, 5), datetime(2024, 1, 5, 3), timedelta(3), time(3), "text", [1.0]])
def test_non_numeric_column_is_rejected_by_name(make_frame, value):
    with pytest.raises(cg.InputError, match="column 'when' holds text or dates") as caught:
        cg.fit(make_frame(COLUMNS | {"when": 27 * [value]}))
    assert caught.value.variables == ("when",)


@either_frame
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("id", ROWS),
        ("child", ROWS + 1),
        ("subject", ROWS * 7 % 31),
        ("order", ROWS * 5 % 27),
        ("time", ROWS / 12),
        ("Date", 45000.5 + ROWS**2 % 31),
    ],
)
def test_identifier_column_is_rejected_only_when_fitted(make_frame, name, values):
    frame = make_frame(COLUMNS | {name: values})
    with pytest.raises(cg.InputError, match=f"column '{name}' looks like row numbers"):
        cg.fit(frame)
    fit = cg.fit(frame.to_numpy(), labels=frame.columns)
    assert fit.score(frame) == pytest.approx(fit.log_likelihood / 27)


def test_categorical_column_is_rejected():
    for frame in (
        GROWTH.assign(sex=pd.Categorical(ROWS % 2)),
        pl.DataFrame(COLUMNS | {"sex": pl.Series(list(map(str, ROWS % 2)), dtype=pl.Categorical)}),
    ):
        with pytest.raises(cg.InputError, match="column 'sex' is categorical"):
            cg.fit(frame)


@pytest.mark.parametrize("seed", range(5))
def test_integer_and_sorted_measurements_are_accepted(seed):
    rng = np.random.default_rng(seed)
    values = np.c_[np.sort(rng.poisson(9, 90)), np.sort(rng.uniform(size=90)), rng.integers(1, 6, (90, 3))]
    assert_allclose(cg.fit(pd.DataFrame(values)).covariance, np.cov(values.T, ddof=0))


def test_pivoted_frame_may_be_sorted_by_a_visit():
    frame = GROWTH.assign(age8=ROWS**2).rename_axis(columns="visit")
    assert_allclose(cg.fit(frame).covariance, frame.cov(ddof=0))


@pytest.mark.parametrize("frame", [COVARIANCE, COVARIANCE[::-1], GROWTH.corr(), pl.DataFrame(COLUMNS).corr()])
def test_covariance_frame_is_rejected_as_data(frame):
    with pytest.raises(cg.InputError, match="cov=") as caught:
        cg.fit(frame, cg.CompoundSymmetry())
    assert caught.value.arguments == ("cov",)
    assert cg.fit(frame.to_numpy(), cg.CompoundSymmetry()).n == 4


@either_frame
def test_permuted_labels_match_columns_by_name(make_frame):
    labels = ["age12", "age8", "age14", "age10"]
    for fit in (
        cg.fit(make_frame(COLUMNS), labels=labels),
        cg.fit(cov=make_frame(COVARIANCE.to_dict("list")), labels=labels),
    ):
        assert list(fit.labels) == labels
        assert_allclose(fit.covariance, COVARIANCE.loc[labels, labels])
    design = np.broadcast_to(np.eye(4), (27, 4, 4))
    assert_allclose(cg.fit(make_frame(COLUMNS), labels=labels, design=design).coefficients, GROWTH.mean())
    resampled = cg.bootstrap(make_frame(COLUMNS), labels=labels, resamples=3)
    assert_allclose(resampled.covariances, cg.bootstrap(GROWTH[labels], resamples=3).covariances)


def test_estimator_matches_permuted_labels_by_name():
    from conegauss.sklearn import StructuredCovariance

    estimator = StructuredCovariance(labels=list(GROWTH.columns[::-1])).fit(GROWTH)
    assert_allclose(estimator.covariance_, COVARIANCE)
    assert_allclose(estimator.result_.to_frame().loc[GROWTH.columns, GROWTH.columns], COVARIANCE)


def test_lazy_frame_and_wide_integers_are_read():
    doubled = pl.DataFrame(COLUMNS) * 2
    for frame in (doubled.lazy(), doubled.cast(pl.Int128), doubled.cast({"age8": pl.UInt64, "age10": pl.Int64})):
        assert_allclose(cg.fit(frame).to_frame(), 4 * COVARIANCE)
    assert_allclose(cg.fit(cov=pl.LazyFrame(COVARIANCE.to_dict("list"))).covariance, COVARIANCE)


@either_frame
def test_infinite_value_is_reported_by_column_name(make_frame):
    with pytest.raises(cg.InputError, match="column 'age10' holds an infinite value in row 5"):
        cg.fit(make_frame(COLUMNS | {"age10": np.where(ROWS == 5, -np.inf, 1.0)}))


def test_nullable_complex_and_duplicate_columns_are_read():
    frame = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [1j, 2], "c": pd.array([None, True], "boolean")})
    assert_allclose(read_rows(frame.set_axis(list("aab"), axis=1)), [[1, 1j, np.nan], [np.nan, 2, 1]])


@pytest.mark.parametrize("template", [GROWTH[::-1], pl.DataFrame(COLUMNS), pl.LazyFrame(COLUMNS)])
def test_built_frame_has_library_and_names_of_template(template):
    frame = build_frame_like(template, np.ones((27, 4)))
    assert type(frame) is (pd.DataFrame if isinstance(template, pd.DataFrame) else pl.DataFrame)
    assert list(frame.columns) == list(COLUMNS) and (frame.to_numpy() == 1).all()
    assert list(getattr(frame, "index", ROWS[::-1])) == list(ROWS[::-1])
