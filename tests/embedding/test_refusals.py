"""Bad input to `embed` and `variable` is refused with its cause."""

import sys

import numpy as np
import pandas as pd
import pytest

import conegauss as cg

S = np.eye(3) + 0.2
INCOMPLETE = np.where(np.eye(9, 3), np.nan, np.random.default_rng(0).standard_normal((9, 3)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either data"),
        ({"cov": np.eye(4)}, r"shape \(3, 3\), but the data have 4"),
        ({"cov": np.ones((3, 3))}, "singular; use cg.likelihood_loss"),
        ({"data": INCOMPLETE}, "missing values"),
        ({"cov": S, "approximation": "rational"}, "approximation must be"),
        ({"cov": S, "around": -S}, "around= must be positive definite"),
        ({"cov": S, "around": np.eye(2)}, r"around= has shape \(2, 2\)"),
        ({"cov": S, "around": S + 0.1j * (np.tri(3) - np.tri(3).T)}, "around= is complex"),
    ],
)
def test_invalid_arguments(model, arguments, cause):
    with pytest.raises(cg.InputError, match=cause):
        cg.embed(model.matrix(3), **arguments)


def test_unsymmetric_matrix(model):
    with pytest.raises(cg.InputError, match="not symmetric"):
        cg.embed(model.unsymmetric(3), cov=S)


def test_expression_as_numeric_argument_is_refused(model):
    matrix = model.matrix(3)
    for name in ("data", "cov", "around"):
        with pytest.raises(cg.InputError, match=f"{name}= must hold numbers"):
            cg.embed(matrix, **{"cov": S, name: matrix})


def test_parameter_as_covariance_is_refused(cp):
    with pytest.raises(cg.InputError, match="cov= must hold numbers, not a Parameter"):
        cg.embed(cp.Variable((3, 3), symmetric=True), cov=cp.Parameter((3, 3), value=S))


def test_result_access_before_solve_raises(model):
    term = cg.embed(model.matrix(3), cov=S)
    assert "not solved" in repr(term)
    with pytest.raises(cg.InputError, match="no solution yet"):
        _ = term.exact
    with pytest.raises(cg.InputError, match="no solution yet"):
        _ = cg.variable(cg.Toeplitz(), 3, model.library).parameter_values


def test_infeasible_model_error_names_lower_end(cp):
    matrix = cp.Variable((3, 3), symmetric=True)
    term = cg.embed(matrix, cov=S)
    cp.Problem(cp.Minimize(term.objective), [*term.constraints, matrix[0, 0] == 1e-3]).solve("CLARABEL")
    with pytest.raises(cg.InputError, match=r"Rational\(lower=0.01\) may be the cause"):
        _ = term.covariance


def test_non_affine_matrix_is_refused(cp):
    matrix = cp.Variable((3, 3), symmetric=True)
    for wrong, cause in [(S, "not ndarray"), (matrix >> 0, "not PSD"), (matrix @ matrix, "not affine")]:
        with pytest.raises(cg.InputError, match=cause):
            cg.embed(wrong, cov=S)


def test_fusion_model_as_matrix_is_refused():
    with (
        pytest.importorskip("mosek.fusion").Model() as model,
        pytest.raises(cg.InputError, match="in Fusion"),
    ):
        cg.embed(model, cov=S)


def test_model_past_memory_limit(cp):
    with pytest.raises(cg.InputError, match="past the limit"):
        cg.embed(cp.Variable((240, 240), symmetric=True), cov=np.eye(240))


def test_badly_scaled_unknowns_warn(model):
    with pytest.warns(UserWarning, match=r"cg\.variable") as caught:
        cg.embed(model.matrix(3), cov=1e10 * S)
    assert caught[0].filename == __file__


@pytest.mark.usefixtures("cp")
def test_data_incompatible_with_variable_are_refused():
    variable = cg.variable(cg.Toeplitz(), 2, labels="ab")
    with pytest.raises(cg.InputError, match="data are complex, but the variable is real"):
        cg.embed(variable, cov=[[2, 1j], [-1j, 2]])
    with pytest.raises(cg.InputError, match="labelled 'x', 'y'"):
        cg.embed(variable, cov=pd.DataFrame(np.eye(2), index=["x", "y"], columns=["x", "y"]))


@pytest.mark.usefixtures("cp")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((cg.Toeplitz, 3), "structure must be an object"),
        ((cg.Toeplitz(), 0), "at least 1"),
        ((cg.Toeplitz(), 10**6), "past the limit"),
        ((cg.Toeplitz(), INCOMPLETE), r"like has shape \(9, 3\)"),
        ((cg.Toeplitz(), 3, "fusion"), "a Fusion Model object"),
        ((cg.Correlation(), 1), "no free parameter"),
        ((cg.Geodesic(S, np.eye(3)), 3), "not a linear structure"),
    ],
)
def test_invalid_variable(arguments, cause):
    with pytest.raises(cg.InputError, match=cause):
        cg.variable(*arguments)


@pytest.mark.parametrize("name", ["cvxpy", "picos"])
def test_missing_library_gives_install_command(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(cg.InputError, match=rf'pip install "\.\[{name}\]"'):
        cg.variable(cg.Toeplitz(), 3, name)


def test_maximised_or_squared_cvxpy_term_is_not_dcp(cp):
    objective = cg.embed(cp.Variable((3, 3), symmetric=True), cov=S).objective
    assert cp.Minimize(2 * objective).is_dcp() and cp.Maximize(-objective).is_dcp() and (objective <= 9).is_dcp()
    assert not cp.Maximize(objective).is_dcp() and not cp.Minimize(cp.square(objective)).is_dcp()
