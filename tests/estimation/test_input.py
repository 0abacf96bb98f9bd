"""Bad input is refused with its cause, and a job past a limit at once."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import draw

import conegauss as cg

DATA = draw(np.eye(3) + 0.5, 20)
FRAME = pd.DataFrame(DATA, columns=list("abc"))
WHOLE = np.array([[1, 2], [-(2**31), 5], [3, 1], [7, 4]], np.int32)


@pytest.fixture
def no_solver(monkeypatch):
    monkeypatch.setattr("conegauss.fitting.search_minima", None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either data"),
        ({"data": DATA, "cov": np.eye(3)}, "not both"),
        ({"data": cg.Toeplitz(), "cov": np.eye(3)}, "structure="),
        ({"data": np.where(DATA > 1, np.inf, DATA)}, "infinite value at position"),
        ({"data": DATA[0]}, r"shape \(3,\)"),
        ({"data": DATA[:1]}, "one sample"),
        ({"data": [[1, 2], [3]]}, "rectangular"),
        ({"data": DATA * 1e200}, "change its units"),
        ({"data": DATA, "n": 7}, "20 rows"),
        ({"data": DATA, "labels": "aab"}, "labelled 'a'"),
        ({"data": DATA, "labels": "ab"}, "2 labels for 3"),
        ({"data": FRAME.assign(b=np.nan)}, r"do not identify cov\(a,b\), var\(b\)"),
        ({"data": FRAME.assign(kind="x")}, "'kind' holds text"),
        ({"data": FRAME.assign(day=pd.Timestamp("2020-01-01"))}, "'day' holds text or dates"),
        ({"data": pl.DataFrame({"a": [1.0, 2.0], "kind": ["x", "y"]})}, "'kind' holds text"),
        ({"data": WHOLE}, "missing integer"),
        ({"data": pd.DataFrame(WHOLE).assign(c=0.5)}, "missing integer"),
        ({"cov": [[1, np.nan], [np.nan, 1]]}, r"NaN at position \[0, 1\]"),
        ({"cov": np.ones((2, 3))}, "square"),
        ({"cov": [[1, 0.2], [0.3, 1]]}, "not symmetric"),
        ({"cov": [[1, 0.2j], [0.2j, 1]]}, "not Hermitian"),
        ({"cov": [[-1, 0], [0, 1]]}, "eigenvalue -1"),
        ({"cov": np.eye(2), "n": 0.5}, "at least 1"),
        ({"cov": np.eye(2), "reml": True}, "samples themselves"),
        ({"data": DATA, "backend": "gurobi"}, "gurobi.*clarabel"),
        ({"data": DATA, "structure": "toeplitz"}, r"cg.Toeplitz\(\)"),
        ({"data": DATA, "structure": cg.Toeplitz}, r"cg.Toeplitz\(\)"),
        ({"data": DATA, "approximation": "rational"}, "Rational"),
        ({"data": DATA, "starts": 0}, "at least 1"),
        ({"data": DATA, "starts": 10**9}, "past the limit"),
        ({"data": DATA, "design": np.ones((20, 3))}, r"shape \(20, 3, q\)"),
        ({"data": DATA, "design": np.zeros((20, 3, 2))}, "zero at every observed value"),
        ({"data": FRAME, "structure": cg.Tree("(a,(b,x));")}, "no variable is named 'x'.*no leaf 'c'"),
        ({"data": DATA, "structure": cg.Pattern(np.eye(4))}, "3 x 3"),
        ({"data": DATA, "structure": cg.Linear([np.eye(2)])}, "3 variables"),
        ({"data": DATA, "constraints": [1]}, "function of the covariance"),
        ({"data": DATA, "constraints": lambda C: [C[0, 0] * C[1, 1] <= 1]}, "product.*not affine"),
        ({"data": DATA, "constraints": lambda C: [np.log(C[0, 0]) <= 1]}, "numpy.log.*not affine"),
        ({"data": DATA, "constraints": lambda C: [np.linalg.inv(C)[0, 1] == 0]}, "inv.*not affine"),
        ({"data": DATA, "constraints": lambda C: [cg.norm(C) >= 1]}, "bounded from above"),
        ({"data": DATA, "constraints": lambda C: [0 <= C[0, 1] <= 1]}, "separate constraints"),
        ({"data": DATA, "constraints": lambda C: [C[0, 1] < 1]}, "strict"),
        ({"data": DATA, "constraints": lambda C: [C >> 1]}, r"b \* np.eye"),
        ({"data": DATA, "constraints": lambda C: [C[0, 3] == 0]}, "not an element"),
        ({"data": FRAME, "constraints": lambda C: [C["a", "z"] == 0]}, "labelled 'z'"),
    ],
)
def test_bad_input_is_named_before_any_solver_runs(arguments, cause, no_solver):
    with pytest.raises(cg.InputError, match=cause):
        cg.fit(**arguments)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("((a,b),c;", "never closed"),
        ("(a,b));", "no matching"),
        ("(a,,b);", "no name"),
        ("(a:x,b);", "not a number"),
        ("(a,b);(c,d);", "after the closing"),
        ("(a,a);", "more than one leaf"),
        ("", "ends too soon"),
    ],
)
def test_malformed_tree_is_named(text, cause):
    with pytest.raises(cg.InputError, match=cause):
        cg.Tree(text)


def test_deeply_nested_newick():
    tree = cg.Tree("(" * 50_000 + "a,b" + ")" * 50_000 + ";")
    assert cg.fit(cov=[[2, 1], [1, 3]], labels="ab", structure=tree).parameters == pytest.approx([1, 1, 2])
    ladder = cg.Tree("(" * 20_000 + "0" + "".join(f",{k + 1})" for k in range(20_000)) + ";")
    with pytest.raises(cg.InputError, match="past the limit"):
        cg.fit(np.zeros((2, 20_001)), ladder)


def test_hessian_too_large_is_refused():
    with pytest.raises(cg.InputError, match=r"past the limit.*(fewer parameters|Rational)"):
        cg.fit(draw(np.eye(400), 500), cg.Correlation(), backend="clarabel")


def test_memory_limit_is_configurable(monkeypatch):
    monkeypatch.setenv("CONEGAUSS_MEMORY_GB", "0.001")
    with pytest.raises(cg.InputError, match=r"limit of 0.001 GB"):
        cg.fit(cov=np.eye(40), structure=cg.Correlation(), backend="clarabel")


@pytest.mark.parametrize("frame", [FRAME, pl.DataFrame(FRAME.to_dict("list")), FRAME.astype("Float64")])
def test_frame_gives_labelled_result(frame):
    fit = cg.fit(frame, constraints=lambda C: [C["c", "a"] == 0.25])
    assert fit.to_frame().loc["a", "c"] == pytest.approx(0.25)
    assert np.allclose(fit.covariance, cg.fit(DATA, constraints=lambda C: [C[0, 2] == 0.25]).covariance)


def test_labels_stay_text_in_notebook():
    page = cg.fit(DATA, labels=["<script>", "a&b", "c"])._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page


@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize("seed", range(8))
def test_single_precision_does_not_hide_singular_covariance(seed, wrap):
    S = wrap(np.cov(draw(np.eye(5), 4, seed).astype(np.float32).T, dtype=np.float32, bias=True))
    with pytest.raises(cg.UnboundedError):
        cg.fit(cov=S)
    with pytest.raises(cg.UnboundedError):
        cg.fit(cov=np.array(S, float).round(7), n=4)
    assert cg.fit(cov=S, structure=cg.CompoundSymmetry()).parameters[0] == pytest.approx(np.trace(S) / 5)


def test_infinite_bound_is_no_bound():
    upper = np.array([np.inf, 0.5, np.inf])
    fit = cg.fit(DATA, constraints=lambda C: [C.diagonal() <= upper, C[0, 1] >= -np.inf])
    plain = cg.fit(DATA, constraints=lambda C: [C[1, 1] <= 0.5])
    assert np.allclose(fit.covariance, plain.covariance)
    assert np.allclose(fit.duals[0], [0, plain.duals[0], 0]) and fit.duals[1] == 0
    with pytest.raises(cg.InputError, match="infinite"):
        cg.fit(DATA, constraints=lambda C: [C.diagonal() >= upper])


def test_geodesic_far_from_data_is_right_or_refused():
    S = np.cov(DATA.T, bias=True)
    curve = cg.Geodesic(np.diag(S.diagonal()), S)
    # The information on t is the same all along a geodesic.
    error = cg.fit(DATA, curve).parameter_standard_errors
    assert cg.fit(DATA * 1e-2, curve).parameter_standard_errors == pytest.approx(error, rel=1e-4)
    with pytest.raises(cg.InputError, match="units of the data"):
        cg.fit(DATA * 1e-9, curve)


def test_numbers_near_overflow_are_refused():
    for arguments in ({"cov": [[1, 0], [0, 9e307]]}, {"data": [[0, np.nan], [1, 0], [2, 2e154]]}):
        with pytest.raises(cg.InputError, match="change its units"):
            cg.fit(**arguments)


def test_zero_radius_norm_bound():
    fit = cg.fit(DATA[:2], cg.Correlation(), constraints=lambda C: [cg.norm(C - np.eye(3)) <= 0])
    assert np.allclose(fit.covariance, np.eye(3), atol=1e-10) and fit.certificate.violation < 1e-6
