"""Each way of saving a table gives the clean file's numbers, or a message that names the cause."""

import csv
import gzip
import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from reference import CASES

from conegauss.errors import InputError
from conegauss.tables import Layout, format_csv, read_bounds, read_matrix, read_samples, sheet

CLEAN = (CASES / "compound_symmetry_orthodont.csv").read_text()
HEADER, *ROWS = CLEAN.splitlines()
FRAME = pd.read_csv(io.StringIO(CLEAN))
VALUES, LABELS = FRAME.to_numpy(), tuple(FRAME.columns)
BODY = "\n".join(ROWS)


@pytest.fixture(params=["by cell", "pandas"])
def save(tmp_path, monkeypatch, request):
    """Write a file that is parsed as those on one side of the size threshold are."""
    monkeypatch.setattr(sheet, "BULK_BYTES", 0 if request.param == "pandas" else np.inf)

    def write(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


def with_column(name, cell):
    return "\n".join([f"{name},{HEADER}", *(f"{cell(k)},{row}" for k, row in enumerate(ROWS, 1))])


def with_remarks(remarks, **options):
    """The remarks are by row, and are written as they are, with no quoting."""
    text = FRAME.assign(remark=[f"<{k}>" if k in remarks else "ok" for k in range(27)]).to_csv(index=False, **options)
    for k, remark in remarks.items():
        text = text.replace(f"<{k}>", remark)
    return text


NAMED = FRAME.rename(index="F{}".format)


def with_rows(above=(), below=(), **options):
    parts = [pd.DataFrame(dict(above)).T, NAMED, pd.DataFrame(dict(below)).T]
    return pd.concat([part for part in parts if len(part)]).to_csv(**options)


def numpy_text(**options):
    text = io.StringIO()
    np.savetxt(text, VALUES, **options)
    return text.getvalue()


SAME = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "semicolons": CLEAN.replace(",", ";"),
    "aligned by spaces": FRAME.to_string(index=False),
    "space after commas": CLEAN.replace(",", ", "),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "all quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n") + ",",
    "empty margin": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "NumPy": numpy_text(header=" ".join(LABELS)),
    "NumPy with commas": numpy_text(header=HEADER, delimiter=","),
}
NOTED = {
    "title": "Growth of 27 children\n\n" + CLEAN,
    "padded title": "Growth,,,\n,,,\n" + CLEAN,
    "export details": "Exported,2024-01-05\nRows,27\n" + CLEAN,
    "pandas index": FRAME.to_csv(),
    "shuffled pandas index": FRAME.set_axis(np.arange(27) * 5 % 31).to_csv(),
    "pandas index read back": with_column("Unnamed: 0", lambda k: 3 * k),
    "R write.csv": with_column('""', lambda k: f'"{k}"'),
    "R write.table": with_column("", lambda k: f'"{k}"')[1:].replace(",", " "),
    "row numbers": with_column("child", lambda k: k),
    "row numbers last": FRAME.assign(n=range(27)).to_csv(index=False),
    "years": with_column("when", lambda k: 1990 + k),
    "row names": with_column("child", lambda k: f'"F{k}, a; b"'),
    "dates": with_column("day", lambda k: f"2024-01-{k:02}"),
    "dotted dates": with_column("day", lambda k: f"{k:02}.01.2024"),
    "row numbers with a gap": with_column("id", lambda k: "" if k == 6 else k),
    "remarks over several lines": with_remarks({3: '"moved, then, at 12,\n2 left, a, b, c, d"', 9: 'said "no"'}),
    "long remarks": with_remarks(dict.fromkeys(range(27), '"' + "seen 2 times\n" * 6 + '"'), sep=";"),
    "rows named like statistics": NAMED.rename(index={"F0": "Min", "F25": "SD", "F26": "Max"}).to_csv(),
    "rows named with #": with_column("child", lambda k: f"# {k}"),
    "serial dates": with_column("Date", lambda k: 45000 + k * k),
}


@pytest.mark.parametrize("name", [*SAME, *NOTED])
def test_variant_matches_clean_table(save, name):
    table = read_samples(save({**SAME, **NOTED}[name]))
    assert table.labels == LABELS
    assert np.array_equal(table.values, VALUES)
    assert table.notes or name in SAME


@pytest.mark.parametrize(
    "text",
    [
        BODY,
        BODY.replace(",", ";").replace(".", ","),
        BODY.replace(",", " ").replace(".", ","),
        numpy_text(),
        FRAME.to_csv(header=False),
        with_column("child", lambda k: f"F{k}").split("\n", 1)[1],
    ],
)
def test_no_header(save, text):
    table = read_samples(save(text))
    assert table.labels is None
    assert np.array_equal(table.values, VALUES)
    assert "no header" in table.notes[0]


@pytest.mark.parametrize("word", ["", "NA", "NaN", "n/a", "#N/A", ".", "-nan", "#NA"])
def test_missing_values(save, word):
    table = read_samples(save(CLEAN.replace("21,20,21.5,23", f"{word},20,{word},23")))
    expected = VALUES.copy()
    expected[0, [0, 2]] = np.nan
    assert np.array_equal(table.values, expected, equal_nan=True)


REFUSED = {
    "line 3: '#DIV/0!' in column 'age10'": CLEAN.replace("21,21.5,24,", "21,#DIV/0!,24,"),
    "line 2: 'inf' in column 'age8'": CLEAN.replace("21,20,", "inf,20,"),
    "'2_1' in column 'age8'": CLEAN.replace("21,20,", "2_1,20,"),
    r"'\$1' in column 'price'": with_column("price", lambda k: f"${k}"),
    "'1%' in column 'rate'": with_column("rate", lambda k: f"{k}%"),
    "line 29: this row has 2 cells": CLEAN + "21,20",
    "line 29: this row has 5 cells": CLEAN + "21,20,21,5,23",
    "line 29: this row holds the totals": CLEAN + ",".join(map(str, VALUES.sum(axis=0))),
    "line 29: the row 'Mean' is a summary": with_column("child", lambda k: f"F{k}") + "\nMean,22,23,25,26",
    "line 2: this looks like a second header": f"{HEADER}\nmm,mm,mm,mm\n{BODY}",
    "if it is a title, pass --skip 1": f"Growth\n{BODY}",
    "'subject' looks like row numbers": with_column("subject", lambda k: 100 + k * 7 % 31),
    "'kept' looks like row numbers": with_column("kept", lambda k: k + k // 3),
    "'order' looks like row numbers": with_column("order", lambda k: 1 + k * 5 % 27),
    "'t' looks like row numbers": with_column("t", lambda k: k / 10),
    "may be column names or a sample": f"8,10,12,14\n{BODY}",
    "line 1: this row may be column names": BODY.replace("21,20,", "21,2O,", 1),
    "column 2 shares the name 'age10'": CLEAN.replace("age12", "age10"),
    "column 2 has no name": CLEAN.replace("age10", ""),
    "'notes' has no values": FRAME.assign(notes="").to_csv(index=False),
    "the decimal mark of '23.5' is not that of '20,5'": CLEAN.replace(",", ";").replace("20.5", "20,5", 1),
    "'1.234' may have a decimal mark": "a;b\n1.234;5\n2.345;7\n4.100;1",
    "'1,234' may have a decimal mark": "a\tb\n1,234\t5\n2,345\t7\n4,100\t1",
    "not UTF-8": CLEAN.encode("utf-16"),
    "is empty": "\n",
    "no rows": HEADER,
    "no column of numbers": "a,b\nx,y\nz,w",
}


@pytest.mark.parametrize("message", REFUSED)
def test_error_names_cause(save, message):
    with pytest.raises(InputError, match=message):
        read_samples(save(REFUSED[message]))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (with_remarks({7: '"moved'}), 9),
        (with_remarks({7: '"moved', 8: 'back"'}), 9),
        (with_remarks({0: '"moved', 20: '"back"'}, sep=";", decimal=","), 2),
        (with_remarks({7: '"moved'}, sep=" "), 9),
        (NAMED.to_csv().replace("F3,", '"F3,').replace("F9,", 'F9",'), 5),
        (SAME["semicolons and decimal commas"].replace("age10", '"age10'), 1),
        ('"' + SAME["semicolons and decimal commas"], 1),
    ],
)
def test_unclosed_quote_is_rejected(save, text, line):
    with pytest.raises(InputError, match=f"line {line}: a quotation mark is left open"):
        read_samples(save(text))


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("id", lambda k: "" if k == 6 else k * 7 % 31),
        ("kept", lambda k: "NA" if k == 6 else k + k // 3),
        ("Unnamed: 0", lambda k: k * 7 % 31),
        ("child", lambda k: (k + 2) // 3),
        ("time", lambda k: round(1990 + k / 12, 3)),
        ("time", lambda k: "" if k == 6 else round(k / 3, 2)),
    ],
)
def test_identifiers_and_times_are_not_fitted(save, name, cell):
    path = save(FRAME.assign(**{name: [cell(k) for k in range(1, 28)]}).to_csv())
    with pytest.raises(InputError, match=f"'{name}' looks like row numbers"):
        read_samples(path)
    assert np.array_equal(read_samples(path, exclude=[name]).values, VALUES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_rows(above={"Total": FRAME.sum()}), "line 2: this row holds the totals"),
        (with_rows(below={"a": FRAME.sum(), "b": FRAME.mean()}, index=False), "line 29: this row holds the totals"),
        (with_rows(above={"Mean": FRAME.mean().round(1)}), "line 2: the row 'Mean'"),
        (with_rows(below=FRAME.describe().T), "line 29: the row 'count'"),
        (with_rows(below=FRAME.agg(["mean", "std", "min", "max"]).T), "line 29: the row 'mean'"),
        (with_rows(below={"SD": FRAME.std().round(2)}), "line 29: the row 'SD'"),
        (with_rows(below={"Median": FRAME.median()}), "line 29: the row 'Median'"),
        (NAMED[["age8", "age10"]].to_csv().replace("\n", "\nunit,mm,mm\n", 1), "line 2: this looks like a second"),
        (CLEAN.replace(ROWS[2], f"# {ROWS[2]}"), "line 4: this row is commented out"),
        (f"# {BODY}", "line 1: this row is commented out"),
        (NAMED.to_csv(sep=" ", index_label="child").replace("F3", "# F3"), "line 5: this row is commented out"),
        (with_rows(below={f"G{k}": FRAME.iloc[k % 27] for k in range(60)}) + "# H,1,2,3,4", "line 89: .* commented"),
        (FRAME[::-1].to_csv(sep=" ", index_label=False), "if it is the header, name every column"),
    ],
)
def test_summary_and_comment_rows_are_rejected(save, text, message):
    with pytest.raises(InputError, match=message):
        read_samples(save(text))


@pytest.mark.parametrize("seed", range(10))
def test_sorted_and_small_integer_measurements_are_kept(save, seed):
    rng = np.random.default_rng(seed)
    sorted_ones = np.c_[np.sort(rng.poisson(9, 30)), np.sort(rng.uniform(size=30))]
    for values in (sorted_ones, rng.integers(-2, 3, (30, 2)), rng.poisson(0.3, (30, 2))):
        assert np.array_equal(read_samples(save(format_csv([["a", "b"], *values.tolist()]))).values, values)


@pytest.mark.parametrize("header", [",a,b", "a b"])
def test_empty_first_sample_is_not_header(save, header):
    body = "ann,NA,NA\nbob,2.5,2.1\ncy,3.1,4.4"
    table = read_samples(save(f"{header}\n{body if ',' in header else body.replace(',', ' ')}"))
    assert table.labels == ("a", "b")
    assert np.array_equal(table.values, [[np.nan, np.nan], [2.5, 2.1], [3.1, 4.4]], equal_nan=True)


@pytest.mark.parametrize("header", ["", "weight\n", "weight, kg\n"])
def test_one_column_of_decimal_commas(save, header):
    text = header + FRAME.age8.to_csv(sep=";", decimal=",", index=False, header=False)
    assert np.array_equal(read_samples(save(text), Layout(decimal=",")).values, VALUES[:, :1])


def test_commas_still_separate_beside_quoted_decimal_commas(save):
    assert np.array_equal(read_samples(save(SAME["quoted decimal commas"]), Layout(decimal=",")).values, VALUES)


def test_options_resolve_ambiguous_tables(save):
    ages = save(f"8,10,12,14\n{BODY}")
    assert read_samples(ages, Layout(header=True)).labels == ("8", "10", "12", "14")
    assert read_samples(ages, Layout(header=False)).values.shape == (28, 4)
    assert np.array_equal(read_samples(save(f"Growth\n{BODY}"), Layout(skip=1)).values, VALUES)
    ambiguous = save("a;b\n1.234;5\n2.345;7\n4.100;1")
    assert read_samples(ambiguous, Layout(decimal=".")).values[0, 0] == 1.234
    assert read_samples(ambiguous, Layout(decimal=",")).values[0, 0] == 1234
    numbered = save(with_column("t", lambda k: k / 10))
    assert read_samples(numbered, exclude=["t"]).labels == LABELS
    assert read_samples(numbered, columns=["age14,t:age10"]).labels == ("age14", "t", "age8", "age10")


@pytest.mark.parametrize("header", ["child,8,10,12,14", ",8,10,12,14"])
def test_numbers_as_names_beside_row_numbers(save, header):
    table = read_samples(save(with_column("child", lambda k: k).replace(f"child,{HEADER}", header)))
    assert table.labels == ("8", "10", "12", "14")
    assert np.array_equal(table.values, VALUES)


@pytest.mark.parametrize("text", ['a,b\n"1,234.5",−2\n7,3', "a;b\n1.234,5;-2\n7;3", "a;b\n1\u00a0234,5;-2\n7;3"])
def test_thousands_separators(save, text):
    assert read_samples(save(text)).values.tolist() == [[1234.5, -2], [7, 3]]


@pytest.mark.parametrize("seed", range(12))
def test_random_tables_are_read_exactly(save, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(0, 10.0 ** rng.integers(-3, 5), (rng.integers(6, 90), rng.integers(2, 12)))
    separator, decimal = [(",", "."), (";", ","), ("\t", "."), (" ", ".")][seed % 4]
    frame = pd.DataFrame(values).add_prefix("v")
    text = frame.to_csv(sep=separator, decimal=decimal, index=False, header=seed % 3 > 0)
    assert np.array_equal(read_samples(save(text)).values, values)


COVARIANCE = FRAME.cov()


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (COVARIANCE.to_csv(), LABELS),
        (COVARIANCE.to_csv(index_label="variable", sep=";", decimal=","), LABELS),
        (COVARIANCE.to_csv(index_label=False), LABELS),
        (COVARIANCE.iloc[::-1].to_csv(), LABELS),
        (COVARIANCE.to_csv(index=False), LABELS),
        (COVARIANCE.to_csv(header=False), LABELS),
        (COVARIANCE.reset_index(drop=True).to_csv(), LABELS),
        (COVARIANCE.to_csv(index=False, header=False), None),
        (pd.DataFrame(COVARIANCE.to_numpy()).to_csv(), ("0", "1", "2", "3")),
        (pd.DataFrame(COVARIANCE.to_numpy()).to_csv(index=False), ("0", "1", "2", "3")),
    ],
)
def test_matrices(save, text, labels):
    table = read_matrix(save(text))
    assert table.labels == labels
    assert np.array_equal(table.values, COVARIANCE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN, "27 rows and 4 columns"),
        (",a,b\na,1,\nb,2,5", "'b' has no value"),
        (",a,b\na,1,0\nc,0,1", "same names"),
    ],
)
def test_bad_matrices(save, text, message):
    with pytest.raises(InputError, match=message):
        read_matrix(save(text))


def test_boolean_mask(save):
    assert read_matrix(save("a,b\nTRUE,FALSE\nFALSE,TRUE")).values.tolist() == [[1, 0], [0, 1]]


def test_bounds(save):
    first, second = read_bounds(save("row;column;lower;upper\na;b;0,5;\nb;b;-Inf;2"), ("a", "b"))
    assert first[:3] == ("a", "b", 0.5) and np.isnan(first.upper)
    assert np.isnan(second.lower) and second.upper == 2
    for row, message in {"a,c,0,1": "no variable is named 'c'", "a,b,2,1": "lower 2 exceeds upper 1"}.items():
        with pytest.raises(InputError, match=f"line 2: {message}"):
            read_bounds(save(f"row,column,lower,upper\n{row}"), ("a", "b"))


def test_npy_reads_complex_and_rejects_objects(tmp_path):
    np.save(tmp_path / "z.npy", VALUES * 1j)
    assert np.array_equal(read_samples(str(tmp_path / "z.npy"), columns=["1:2"]).values, VALUES[:, 1:3] * 1j)
    np.save(tmp_path / "objects.npy", VALUES.astype(object))
    with pytest.raises(InputError, match="save a numeric array"):
        read_samples(str(tmp_path / "objects.npy"))


def test_written_labels_stay_text_and_read_back(save):
    labels = ["=1+1", "-x", "@a", 'b,"c"']
    text = format_csv(
        [["", *labels], *([label, *row] for label, row in zip(labels, (-np.eye(4)).tolist(), strict=True))]
    )
    assert next(csv.reader(io.StringIO(text))) == ["", "'=1+1", "'-x", "'@a", 'b,"c"']
    table = read_matrix(save(text))
    assert table.labels == tuple(labels)
    assert np.array_equal(table.values, -np.eye(4))


def write_workbook(frame, **options):
    stream = io.BytesIO()
    frame.to_excel(stream, **options)
    return stream.getvalue()


@pytest.mark.parametrize(
    "write",
    [
        lambda frame, index: gzip.compress(frame.to_csv(index=index).encode()),
        lambda frame, index: write_workbook(frame, index=index, startrow=2),
        lambda frame, index: frame.to_parquet(index=index),
    ],
    ids=["gzip", "xlsx", "parquet"],
)
def test_binary_formats_match_csv(save, write, request):
    if "parquet" in request.node.name:
        pytest.importorskip("pyarrow")
    incomplete = NAMED.mask(np.eye(27, 4, dtype=bool))
    annotated = incomplete.assign(id=range(27), day=pd.Timestamp("2024-01-05"), flag=True)
    for index in (True, False):
        table = read_samples(save(write(annotated, index)))
        assert table.labels == LABELS and len(table.notes) == 3 + index
        assert np.array_equal(table.values, incomplete, equal_nan=True)
        matrix = read_matrix(save(write(COVARIANCE, index)))
        assert matrix.labels == LABELS and np.allclose(matrix.values, COVARIANCE, rtol=1e-15)
    with pytest.raises(InputError, match=r"(line|row) \d+: the row 'Total'"):
        read_samples(save(write(pd.concat([NAMED, FRAME.sum().to_frame("Total").T]), True)))
    content = write(FRAME, False)
    with pytest.raises(InputError, match="cannot read"):
        read_samples(save(content[:40] + content[-4:]))


def test_workbook_error_value_is_rejected(save):
    with pytest.raises(InputError, match="line 5: '#DIV/0!' in column 'age8'"):
        read_samples(save(write_workbook(FRAME.astype(object).replace({"age8": {23.5: "#DIV/0!"}}), index=False)))


@pytest.mark.parametrize(
    ("last_rows", "expected"),
    [
        ("1,5;2\n", [1.5, 2]),
        ("1.5;NA", [1.5, np.nan]),
        ("\n;\n1.234,5; 2 ;\n;", [1234.5, 2]),
        ("1.234;2\n", "line 302: '1.234' may have a decimal mark"),
        ("1\n1;2;3\n", "line 302: this row has 1 cell "),
        ("\n1;x\n", "line 303: 'x' in column 'b'"),
        ("1;1e999\n", "line 302: .* not a plain number"),
        ("# 1;2\n", "line 302: this row is commented out"),
    ],
)
def test_rows_after_preview_are_checked(save, last_rows, expected):
    path = save("a;b\n" + "".join(f"{k * k % 7};{k * k % 11}\n" for k in range(300)) + last_rows)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_samples(path)
    else:
        assert np.array_equal(read_samples(path).values[300:], [expected], equal_nan=True)


def test_too_many_columns_are_rejected_before_parsing(save, monkeypatch):
    monkeypatch.delattr(sheet.Sheet, "load")
    with pytest.raises(InputError, match="a covariance of 60000 variables"):
        read_samples(save(",".join(f"v{k}" for k in range(60000)) + 3 * ("\n1" + 59999 * ",2")))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_memory_is_within_estimate_or_refused(tmp_path, monkeypatch, compress):
    digits, path = np.random.default_rng(0).integers(0, 10, (60000, 10)), tmp_path / "digits"
    path.write_bytes(compress(pd.DataFrame(digits).add_prefix("v").to_csv(index=False).encode()))
    tracemalloc.start()
    values = read_samples(str(path)).values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(values, digits)
    monkeypatch.setenv("CONEGAUSS_MEMORY_GB", str(peak / 1e9))
    with pytest.raises(InputError, match="past the limit"):
        read_samples(str(path))
