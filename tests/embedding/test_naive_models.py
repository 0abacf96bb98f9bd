"""The models that the benchmark states by hand are the ones that `embed` states."""

import runpy

import numpy as np
import pytest
from pages import ROOT

import conegauss as cg

MODELS = runpy.run_path(str(ROOT / "benchmarks" / "naive_models.py"))
S = np.array([[1.3, 0.3, 0.5], [0.3, 0.8, 0.4], [0.5, 0.4, 1.1]])
SEGMENTS = cg.Segments(delta=1e-2, epsilon=0.1, mu=0.5)


def cvxpy_value(problem):
    return problem.solve("CLARABEL")


def picos_value(problem):
    return problem.solve().value


def fusion_value(model):
    import mosek
    import mosek_stand_in

    with model:
        mosek_stand_in.Problem(task := model.getTask()).solve()
        return task.getprimalobj(mosek.soltype.itr)


@pytest.mark.parametrize("embed", [False, True])
@pytest.mark.parametrize(
    ("package", "name", "value"),
    [("cvxpy", "cvxpy", cvxpy_value), ("picos", "picos", picos_value), ("mosek", "fusion", fusion_value)],
)
def test_optimal_value_is_that_of_compiled_program(package, name, value, embed):
    pytest.importorskip(package)
    model, _ = MODELS[f"{name}_model"](S, SEGMENTS, embed=embed)
    program = cg.compile(cov=S, structure=cg.Correlation(), approximation=SEGMENTS)
    assert value(model) == pytest.approx(cg.ir.solve(program).objective, abs=1e-5)
