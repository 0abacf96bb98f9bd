"""`compile`: the program, and the way back from its unknowns."""

import numpy as np
import pandas as pd
import pytest
from conegauss_backends.scs import ScsBackend
from numpy.testing import assert_allclose
from reference import REPORT_CORRELATION, draw, entry_error
from scipy import linalg
from scipy.linalg import toeplitz

import conegauss as cg
from conegauss.ir import Status, solve

DATA = draw(linalg.toeplitz([2, 0.8, 0.3, 0.1]), 300)
COMPLEX_DATA = draw(linalg.toeplitz([2, 0.6 + 0.5j, 0.2j]), 300)


@pytest.mark.parametrize(
    ("data", "structure", "constraints"),
    [
        (DATA, None, None),
        (DATA, cg.Toeplitz(), lambda C: [C[0, 1] <= 0.6]),
        (DATA, cg.Pattern(linalg.toeplitz([1, 1, 1, 0])), lambda C: [C[0, 0] == 2.2]),
        (DATA, cg.Tree("((0,1),(2,3));"), None),
        (COMPLEX_DATA, cg.Toeplitz(), None),
    ],
    ids=["unstructured", "toeplitz", "pattern", "tree", "complex"],
)
def test_minimum_of_program_is_that_of_likelihood(data, structure, constraints):
    program = cg.compile(data, structure, constraints=constraints)
    solution, exact = solve(program), cg.fit(data, structure, constraints=constraints)
    assert program.within_range(solution.x)
    assert solution.objective == pytest.approx(exact.objective, abs=2e-5)
    assert entry_error(program.covariance(solution.x), exact.covariance) < 1e-4
    np.testing.assert_allclose(program.parameters(solution.x), exact.parameters, atol=1e-4)


@pytest.mark.parametrize("backend", ["clarabel", "scs"])
def test_full_and_truncated_hybrid_programs_have_equal_minima(backend):
    problem = {"data": draw(REPORT_CORRELATION[:3, :3], 100), "structure": cg.Correlation()}
    program = cg.compile(**problem, approximation=cg.Segments())
    solution = solve(program, backend, tolerance=1e-6)
    assert solution.status is Status.OPTIMAL
    fit = cg.fit(**problem, approximation=cg.Segments())
    assert entry_error(program.covariance(solution.x), fit.covariance) < 1e-3


def test_default_is_rational_with_lower_end_that_suits_data():
    assert cg.compile(DATA, cg.Toeplitz()).approximation == cg.Rational(lower=0.01)
    program = cg.compile(cov=200 * np.eye(2), structure=cg.Correlation())
    x = solve(program).x
    assert program.within_range(x)
    assert program.whitened_range(x) == pytest.approx((1 / 200, 1 / 200), rel=1e-3)


def test_summary_names_blocks():
    text = str(cg.compile(DATA, cg.Toeplitz(), constraints=lambda C: [C[0, 1] <= 0.6]))
    assert all(name in text for name in ("lower end", "squares", "cube", "structure", "C[0, 1] <= 0.6"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"data": DATA[:3]}, "default fit"),
        ({"data": DATA, "approximation": "rational"}, r"cg.Rational\(\)"),
        ({"data": DATA, "approximation": cg.Rational}, r"cg.Rational\(\)"),
        ({"data": DATA, "structure": cg.Geodesic(np.eye(4), 2 * np.eye(4))}, "linear structure"),
        ({"cov": np.eye(300), "approximation": cg.Segments("linear")}, "LMIs.*GB.*default fit"),
    ],
)
def test_compile_rejects_unsupported_input(arguments, cause):
    with pytest.raises(cg.InputError, match=cause):
        cg.compile(**arguments)


def test_point_of_another_program_is_refused():
    with pytest.raises(cg.InputError, match="unknowns"):
        cg.compile(DATA).covariance(np.ones(3))


@pytest.mark.parametrize("dimension", [19, 20, 21])
@pytest.mark.parametrize("structure", [cg.Toeplitz(), cg.Toeplitz() & cg.Correlation()], ids=repr)
def test_centrosymmetric_model_is_split_and_matches_exact_fit(dimension, structure):
    model = {"structure": structure, "constraints": lambda C: [C[0, 1] <= 0.45]}
    rows = draw(toeplitz(0.5 ** np.arange(dimension)), 40 * dimension)
    program, exact = cg.compile(rows, **model), cg.fit(rows, **model)
    assert max(block.order for block in program.blocks) == {19: 38, 20: 20, 21: 22}[dimension]
    solution = solve(program, "scs", tolerance=1e-6)
    assert solution.objective == pytest.approx(exact.objective, abs=2e-4)
    fit = cg.fit(rows, **model, approximation=cg.Rational())
    assert_allclose([program.covariance(solution.x), fit.covariance], [exact.covariance] * 2, atol=2e-4)
    assert fit.duals == pytest.approx(exact.duals, rel=1e-2)


@pytest.mark.parametrize("structure", [cg.Toeplitz(), cg.Correlation()], ids=repr)
def test_updated_program_matches_new_compilation_and_warm_start_saves_iterations(structure):
    frame = pd.DataFrame(draw(toeplitz(0.6 ** np.arange(8)), 401), columns=list("abcdefgh"))
    model = {"structure": structure, "constraints": lambda C: [C["a", "b"] <= 0.5]}
    program = cg.compile(frame[:-1], **model)
    updated, compiled = program.update(frame[1:][list("hgabcdef")]), cg.compile(frame[1:], **model)
    assert updated.blocks[0] is program.blocks[0]
    first, cold = (solve(each, "scs", tolerance=1e-5) for each in (program, compiled))
    warm = solve(updated, "scs", tolerance=1e-5, initial=first)
    assert warm.objective == pytest.approx(cold.objective, rel=1e-5)
    assert_allclose(updated.covariance(warm.x), compiled.covariance(cold.x), atol=1e-4)
    assert warm.iterations < cold.iterations


def test_update_and_warm_start_reject_other_shapes():
    program = cg.compile(cov=np.eye(3))
    for covariance in (np.eye(2), np.eye(3) + 0.1j * (np.tri(3) - np.tri(3).T)):
        with pytest.raises(cg.InputError, match="takes real data of 3 variables"):
            program.update(cov=covariance)
    with pytest.raises(cg.InputError, match="initial= must be the Solution"):
        solve(program, initial=solve(cg.compile(cov=np.eye(2))))


def test_scs_on_ill_conditioned_segments_stops_early_and_names_clarabel(monkeypatch):
    iteration_counts, run_scs = [], ScsBackend.solve

    def count_iterations(*arguments):
        iteration_counts.append((claim := run_scs(*arguments)).iterations)
        return claim

    monkeypatch.setattr(ScsBackend, "solve", count_iterations)
    S = toeplitz(np.exp(-((np.arange(5) / 4) ** 2))) + 1e-6 * np.eye(5)
    with pytest.raises(cg.SolverError, match="backend='clarabel'"):
        cg.fit(cov=S, structure=cg.CompoundSymmetry(), approximation=cg.Segments(), backend="scs")
    assert sum(iteration_counts) <= 400


@pytest.mark.parametrize(
    ("structure", "dimension", "phase"), [(cg.Toeplitz(), 33, 1), (cg.Correlation(), 32, 1), (cg.Toeplitz(), 16, 1j)]
)
def test_estimated_start_reduces_early_scs_residuals(structure, dimension, phase):
    rows = draw(toeplitz((0.5 * phase) ** np.arange(dimension)), 40 * dimension)
    program = cg.compile(rows, structure, approximation=cg.Rational(lower=0.3))
    starts = None, program._problem.estimate_solution(program.approximation)
    cold, warm = (max(solve(program, "scs", {"max_iters": 10}, initial=start).residuals) for start in starts)
    assert warm < cold / 10
    fit = cg.fit(rows, structure, approximation=cg.Rational())
    assert fit.objective == pytest.approx(cg.fit(rows, structure).objective, abs=1e-6)
