"""From a long table to wide data and a design."""

import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from reference import CASES

import conegauss as cg
from conegauss.data.sample import read_sample

NAN = np.nan
# Subject b has no response in week 10, a has no row for week 2, and c has no response at all.
COLUMNS = {
    "id": ["b", "a", "b", "b", "a", "c"],
    "week": [10, 1, 1, 2, 10, 1],
    "arm": ["drug", "placebo", "drug", "drug", "placebo", "other"],
    "dose": [None, 0.0, 1.5, 2.5, 0.0, None],
    "y": [None, 4.0, 1.0, 2.0, 6.0, None],
}
WIDE = [[1, 2, NAN], [4, NAN, 6], [NAN, NAN, NAN]]


def widen(formula=None, **changes):
    return cg.repeated_measures(pd.DataFrame(COLUMNS | changes), "id", "week", "y", formula)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(COLUMNS, index=6 * [7]),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pd.DataFrame(COLUMNS).astype(object),
        pd.DataFrame(COLUMNS).astype({"id": "category", "arm": "category"}),
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).cast({"arm": pl.Categorical, "dose": pl.Decimal(5, 2)}),
    ],
    ids=["repeated index", "nullable", "objects", "categories", "polars", "polars decimals"],
)
@pytest.mark.parametrize("formula", ["arm + dose + week", "y ~ arm + dose + week"])
def test_values_and_design_are_pivoted(table, formula):
    data, design = cg.repeated_measures(table, "id", "week", "y", formula)
    assert (list(data.index), list(data.columns)) == (["b", "a", "c"], [1, 2, 10])
    assert_array_equal(data, WIDE)
    assert design.columns == ("Intercept", "arm[T.placebo]", "dose", "week")
    missing = 4 * [NAN]
    expected = [[[1, 0, 1.5, 1], [1, 0, 2.5, 2], missing], [[1, 1, 0, 1], missing, [1, 1, 0, 10]], 3 * [missing]]
    assert_array_equal(design, expected)


@pytest.mark.parametrize(
    "names",
    [
        ["V1", "V2", "V10"],
        ["visit-1", "visit-2", "visit-10"],
        ["day -14", "day -7", "day 1"],
        ["0.25 h", "0.5 h", "10 h"],
        ["1", "2", "10"],
        list(pd.to_datetime(["2020-12-31", "2021-01-02", "2021-02-01"])),
    ],
)
@pytest.mark.parametrize("kind", [list, pd.Categorical])
def test_visits_are_sorted_naturally(names, kind):
    data, design = widen("week", week=kind([names[i] for i in (2, 0, 0, 1, 2, 0)]))
    assert list(data.columns) == names
    assert_array_equal(data, WIDE)
    assert_array_equal(np.asarray(design)[0, :2], [[1, 0, 0], [1, 1, 0]])


def test_categorical_visits_keep_order_and_unused_levels():
    order, visits = ["start", "unused", "mid", "end"], ["end", "start", "start", "mid", "end", "start"]
    for table in (
        pd.DataFrame(COLUMNS | {"week": pd.Categorical(visits, order, ordered=True)}),
        pd.DataFrame(COLUMNS | {"week": pd.Categorical(visits, order)}),
        pl.DataFrame(COLUMNS | {"week": pl.Series(visits, dtype=pl.Enum(order))}),
    ):
        data, design = cg.repeated_measures(table, "id", "week", "y")
        assert list(data.columns) == order
        assert_array_equal(data, np.insert(WIDE, 1, NAN, axis=1))
        assert design is None


def test_table_is_not_mutated():
    table = pd.DataFrame(COLUMNS | {"week": [f"w{week}" for week in COLUMNS["week"]], "notes": 6 * [[1]]})
    before = table.copy()
    cg.repeated_measures(table, "id", "week", "y", "arm + week")
    pd.testing.assert_frame_equal(table, before)


def test_complex_response_keeps_imaginary_part():
    assert widen(y=[NAN, 4j, 1, 2, 6, NAN]).data.loc["a", 1] == 4j


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"week": [10, 1, 1, 1, 10, 1]}, "id b has more than one row for week 1"),
        ({"week": [10, 1, None, 2, 10, 1]}, "'week' is missing in row 2"),
        ({"id": ["b", "a", "b", None, "a", "c"]}, "'id' is missing in row 3"),
        ({"formula": "dose", "dose": [1, 1, 1, 1, None, 1]}, "'dose' is missing in row 4"),
        ({"formula": "C(arm)", "arm": ["x", None, "x", "x", "z", "x"]}, "'arm' is missing in row 1"),
        ({"week": ["end", "start", "start", "mid", "end", "start"]}, "ordered=True"),
        ({"week": ["1/2", "30/1", "30/1", "31/1", "1/2", "30/1"]}, "cannot be told"),
        ({"y": list("uvwxyz")}, "column 'y'"),
        ({"y": 6 * [NAN]}, "every value of 'y'"),
        ({"formula": "age"}, "age"),
        ({"formula": "arm +* ("}, "cannot be evaluated"),
        ({"formula": "np.log(dose)"}, "infinite"),
        ({"formula": "np.sqrt(dose - 1)"}, "null values"),
        ({"formula": "np.log(y) ~ arm"}, "left side"),
        ({"formula": "0"}, "sum of terms"),
        ({"formula": "arm | dose"}, "sum of terms"),
        ({"formula": "week + (1 | id)"}, "random effects belong in the structure"),
        ({"formula": "arm + y"}, "cannot explain itself"),
    ],
)
def test_invalid_table_or_formula_is_rejected(changes, cause):
    with pytest.raises(cg.InputError, match=cause):
        widen(**changes)


def test_invalid_argument_is_named():
    table = pd.DataFrame(COLUMNS)
    for arguments, cause in (
        ((table, "id", "time", "y"), "visit='time'.*'week'"),
        ((table, "id", "id", "y"), "three different"),
        ((table[:0], "id", "week", "y"), "no rows"),
        ((table.rename(columns={"dose": "y"}), "id", "week", "y"), "more than one column named 'y'"),
        ((np.eye(3), 0, 1, 2), "pandas or polars"),
    ):
        with pytest.raises(cg.InputError, match=cause):
            cg.repeated_measures(*arguments)


def test_exact_times_as_visits_exceed_memory_limit():
    table = pd.DataFrame({"id": np.arange(10**5) // 2, "time": np.arange(10**5) / 7, "y": 1.0})
    with pytest.raises(cg.InputError, match="planned visits"):
        cg.repeated_measures(table, "id", "time", "y")


def test_formulaic_is_needed_only_for_formula(monkeypatch):
    monkeypatch.setitem(sys.modules, "formulaic", None)
    assert_array_equal(widen().data, WIDE)
    with pytest.raises(cg.InputError, match=r"conegauss\[formula\]"):
        widen("arm")


def test_design_is_matched_to_sorted_or_sliced_frame():
    table = pd.read_csv(CASES / "gaps" / "blues.csv")
    data, design = cg.repeated_measures(table, "patient", "month", "bdi", "baseline + treatment")
    fit = cg.fit(data, design=design)
    permuted = data.sort_values(data.columns[0]).iloc[:, ::-1]
    assert np.allclose(cg.fit(permuted, design=design).coefficients, fit.coefficients)
    assert np.isclose(fit.score(permuted, design), fit.score(data, design))
    assert np.isclose(
        cg.fit(data[20:], design=design).objective, cg.fit(data[20:], design=np.asarray(design)[20:]).objective
    )
    with pytest.raises(cg.InputError, match="the design has no patient"):
        cg.fit(data.rename(index={data.index[0]: -1}), design=design)


def test_fractional_visit_names_are_sorted():
    assert list(widen(week=[".75", ".125", ".125", ".5", ".75", ".125"]).data.columns) == [".125", ".5", ".75"]


@pytest.mark.parametrize(
    "formula",
    [
        "I(dose + np.size(np.savetxt('written.txt', [1])))",
        "I(dose + (dose.to_csv('written.txt') is None))",
        "{open('written.txt', 'w').write('')}",
        "I(__import__('pathlib').Path('written.txt').touch())",
        "C(arm, levels=[np.save('written.txt', 1)])",
        "I([np][0].savetxt('written.txt', [1]))",
        "I((lambda: np.savetxt('written.txt', [1]))())",
        "Q(np.savetxt('written.txt', [1]))",
        "I(np.add.__class__)",
        "I(np)",
    ],
)
def test_formula_with_side_effects_is_rejected(formula, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cg.InputError, match="not allowed in a formula"):
        widen(formula)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("np.log(week)", np.log([1, 2])),
        ("I(-week ** 2 / 2 + np.pi)", [np.pi - 0.5, np.pi - 2]),
        ("{np.where(week > 1, dose, 0)}", [0, 2.5]),
        ("center(dose)", [0.5, 1.5]),
        ("I(dose - dose.mean())", [0.5, 1.5]),
        ("I(Q('dose') - np.max(dose))", [-1, 0]),
        ("C(arm, contr.treatment(base='placebo'))", [1, 1]),
        ("C(arm, Treatment('placebo'))", [1, 1]),
        ("poly(week, degree=1, raw=True)", [1, 2]),
    ],
)
def test_formula_allows_arithmetic_and_transforms(term, expected):
    assert_array_equal(np.asarray(widen(term).design)[0, :2, 1], expected)


def test_formula_reads_dotted_names():
    design = widen("y ~ y.pre + np.log(y.pre):week", **{"y.pre": [3, 5, 3, 3, 5, 1]}).design
    assert design.columns == ("Intercept", "y.pre", "np.log(y.pre):week")
    assert_array_equal(np.asarray(design)[0, 1], [1, 3, 2 * np.log(3)])
    with pytest.raises(cg.InputError, match=r"'y\.pre' is missing in row 1"):
        widen("np.log(y.pre)", **{"y.pre": [3, None, 3, 3, 5, 1]})


def test_aliased_coefficient_is_dropped_and_named():
    table = pd.read_csv(CASES / "gaps" / "blues.csv").query("not (treatment == 'TAU' and month == 8)")
    data, design = cg.repeated_measures(table, "patient", "month", "bdi", "treatment * C(month)")
    sample = read_sample(data, design=design)
    assert sample.aliased_names == ("treatment[T.TAU]:C(month)[T.8]",) == design.columns[-1:]
    assert sample.coefficient_names == design.columns[:-1]
    expected = cg.fit(data, design=np.asarray(design)[:, :, :-1], reml=True)
    assert cg.fit(data, design=design, reml=True).log_likelihood == pytest.approx(expected.log_likelihood)


@pytest.mark.parametrize("row_count", [3, 40, 6000])
@pytest.mark.parametrize("unit", [1, 1j])
def test_later_dependent_columns_are_aliased(row_count, unit):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, row_count, 3))
    year = 2020 + a
    design = np.stack([0 * a, a**0, 1e9 * year, unit * a, year**2, 1e-9 * b, a - unit * b], axis=2)
    sample = read_sample(rng.standard_normal((row_count, 3)), design=design)
    assert sample.aliased_names == ("beta0", "beta3", "beta6")
    assert_array_equal(sample.design_columns, [1, 2, 4, 5])
    assert_array_equal(sample.design, design[:, :, [1, 2, 4, 5]])
