"""A labelled constant means the same in any order."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import CASES

import conegauss as cg

MARKS = pd.read_csv(CASES / "pattern_marks.csv")
S = MARKS.cov(ddof=0)
W = pd.Series([0.6, 0.1, 0.05, 0.15, 0.1], MARKS.columns)
BOOKS = pd.DataFrame({"long": W, "spread": [1, -1, 0, 0, 0]})


def reversed_labels(value):
    return value.iloc[::-1] if value.ndim == 1 else value.iloc[::-1, ::-1]


@pytest.mark.parametrize(
    "constraint",
    [
        lambda C, as_: abs(C) <= as_(0.9 * S),
        lambda C, as_: C[:2, :2] << as_(0.5 * S.iloc[:2, :2]),
        lambda C, as_: C[["algebra", "vectors"]][:, ["analysis", "mechanics"]] <= as_(0.5 * S.iloc[[2, 1], [3, 0]]),
        lambda C, as_: C["mechanics", ["vectors", "algebra"]] == as_(pd.Series({"vectors": 100, "algebra": 50})),
        lambda C, as_: C.sum(axis=0) <= as_(5000 * W),
        lambda C, as_: (C * as_(W)).sum() <= 300,
        lambda C, as_: C.diagonal()[as_(W > 0.5)] <= 120,
        lambda C, as_: C[as_(S < 100)] <= 60,
        lambda C, as_: np.diag(C) / as_(W) <= 400,
        lambda C, as_: C @ as_(W) @ as_(W) <= 100,
        lambda C, as_: np.dot(as_(W), np.dot(C, as_(W))) <= 100,
        lambda C, as_: ((C @ as_(BOOKS)).T @ as_(BOOKS)).diagonal() <= as_(pd.Series({"long": 90, "spread": 200})),
        lambda C, as_: cg.norm(C - as_(S / 2)) <= 50,
    ],
)
def test_matching_is_by_label(constraint):
    plain, labelled, shuffled = (
        cg.fit(MARKS, constraints=lambda C, as_=as_: [constraint(C, as_)], starts=1)
        for as_ in (np.asarray, lambda value: value, reversed_labels)
    )
    assert plain.objective > cg.fit(MARKS).objective + 1e-3
    assert np.allclose(labelled.covariance, plain.covariance)
    assert np.allclose(shuffled.covariance, plain.covariance)


def test_rows_of_polars_frame_follow_its_columns():
    bound = pl.DataFrame(reversed_labels(0.8 * S).to_dict("list"))
    assert np.allclose(cg.fit(MARKS, constraints=lambda C: [C << bound]).covariance, 0.8 * S)


def test_active_entries_are_named_by_label():
    fit = cg.fit(MARKS, constraints=lambda C: [C[1:3, 1:3] <= np.array([[999, 50], [50, 999]])])
    assert fit.certificate.active == ("C[1:3, 1:3] <= array(2x2) at [vectors, algebra]",)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        (lambda C: W @ C @ W <= 100, "write C @ w @ w"),
        (lambda C: C.diagonal(1) <= W[1:], "does not run over"),
        (lambda C: C.diagonal() <= W.rename({"algebra": "logic"}), "use the same names"),
        (lambda C: C.reshape(-1)["algebra"] <= 1, "use a position"),
    ],
)
def test_labels_that_cannot_be_matched_are_refused(constraint, cause):
    with pytest.raises(cg.InputError, match=cause):
        cg.fit(MARKS, constraints=lambda C: [constraint(C)])


def test_only_fits_of_same_data_are_compared():
    standard = (MARKS - MARKS.mean()) / MARKS.std()
    same = [cg.fit(MARKS), cg.fit(MARKS.iloc[::-1, ::-1]), cg.fit(MARKS, assume_centered=True)]
    table = cg.compare([*same, cg.fit(MARKS, design=np.ones((88, 5, 1)))])
    assert list(table["parameters"]) == [20, 20, 15, 16]
    for first, second, cause in [
        (cg.fit(MARKS, reml=True), cg.fit(10 * MARKS, reml=True), "different data"),
        (
            cg.fit(standard),
            cg.fit(standard.assign(algebra=standard["algebra"].to_numpy()[::-1])),
            "different data",
        ),
        (cg.fit(MARKS), cg.fit(cov=S, n=88), "cov="),
    ]:
        with pytest.raises(cg.InputError, match=cause):
            cg.compare([first, second])
