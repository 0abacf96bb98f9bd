"""What must hold of any fit: equivariance, optimality conditions, purity and repeatability."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import NAMES, draw, entry_error, load_case, objective
from scipy import linalg

import conegauss as cg
from benchmarks import search_study
from conegauss.objectives import GaussianLikelihood
from conegauss.objectives.centrosymmetric import CentrosymmetricLikelihood
from conegauss.structures import DataLayout


def generic(d, seed):
    factor = np.random.default_rng(seed).standard_normal((d, d + 2))
    return factor @ factor.T / d + 0.1 * np.eye(d)


@pytest.mark.parametrize("seed", range(36))
def test_default_search_matches_exhaustive_search(seed):
    outcome = search_study.judge(seed, starts=40)
    assert not outcome.missed and not outcome.bound_too_high


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(("corr", "pattern", "tree"))])
def test_equivariance_under_permutation(name):
    case, arguments = load_case(name)
    order = np.random.default_rng(1).permutation(len(case["labels"]))
    moved = {
        **arguments,
        "cov": arguments["cov"][np.ix_(order, order)],
        "labels": np.array(case["labels"])[order],
    }
    if "mask" in case["structure"]:
        moved["structure"] = cg.Pattern(np.array(case["structure"]["mask"])[np.ix_(order, order)])
    if "constraints" in arguments:
        back = np.argsort(order)
        moved["constraints"] = lambda C: arguments["constraints"](C[back][:, back])
    fit, other = cg.fit(**arguments), cg.fit(**moved)
    assert entry_error(other.covariance, fit.covariance[np.ix_(order, order)]) < 1e-7
    assert other.optimality == fit.optimality


@pytest.mark.parametrize("factor", [1e-6, 1e6])
@pytest.mark.parametrize(
    "name",
    ["toeplitz_banded_nile", "toeplitz_sunspots", "tree_currencies", "linear_sleepstudy", "pattern_marks"],
)
def test_equivariance_under_scaling(name, factor):
    _, arguments = load_case(name)
    fit, other = cg.fit(**arguments), cg.fit(**{**arguments, "cov": arguments["cov"] * factor**2})
    assert entry_error(other.covariance / factor**2, fit.covariance) < 1e-7
    assert (other.optimality, other.certificate.active) == (fit.optimality, fit.certificate.active)


CONSTRAINTS = {
    "none": lambda C, u, S: [],
    "bound": lambda C, u, S: [C[0, 1] >= (S[0, 1] + 0.3) * u[0] * u[1], C[2, 2] <= 0.5 * S[2, 2] * u[2] ** 2],
    "equality": lambda C, u, S: [C[0, 0] / u[0] ** 2 == C[3, 3] / u[3] ** 2, C[1, 2] == 0.1 * u[1] * u[2]],
    "upper": lambda C, u, S: [C << np.diag(u**2)],
    "lower": lambda C, u, S: [C >> 0.8 * np.diag(u**2)],
    "norm": lambda C, u, S: [cg.norm(C / np.outer(u, u) - np.eye(4)) <= 0.5],
}


@pytest.mark.parametrize("backend", ["auto", "clarabel", "scs"])
@pytest.mark.parametrize("sort", CONSTRAINTS)
@pytest.mark.parametrize("seed", range(2))
def test_equivariance_under_diagonal_scaling(seed, sort, backend):
    S, units = generic(4, seed), np.random.default_rng(seed).permutation([1e-6, 1e-2, 1e3, 1e6])
    band = cg.Pattern(np.abs(np.subtract.outer(range(4), range(4))) <= 2)
    fit, other = (
        cg.fit(
            cov=S * np.outer(u, u),
            structure=band,
            constraints=lambda C, u=u: CONSTRAINTS[sort](C, u, S),
            backend=backend,
            starts=1,
        )
        for u in (np.ones(4), units)
    )
    assert entry_error(other.covariance / np.outer(units, units), fit.covariance) < 1e-6
    assert other.optimality == fit.optimality
    assert len(other.certificate.active) == len(fit.certificate.active)
    assert other.certificate.stationarity < 1e-6 and other.certificate.violation < 1e-8


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_loewner_bounds_have_closed_form(seed, is_complex):
    S = generic(5, seed)
    if is_complex:
        data = draw(S.astype(complex), 9, seed)
        S = data.T @ data.conj() / 9
    values, vectors = np.linalg.eigh(S)
    fit = cg.fit(cov=S, constraints=lambda C: [C >> 0.6 * np.eye(5), C << 1.5 * np.eye(5)], starts=1)
    clipped = values.clip(0.6, 1.5)
    assert entry_error(fit.covariance, vectors * clipped @ vectors.conj().T) < 1e-8
    slopes = 1 / clipped - values / clipped**2
    assert np.allclose(fit.duals[0], vectors * slopes.clip(min=0) @ vectors.conj().T, atol=1e-6)
    assert np.allclose(fit.duals[1], vectors * (-slopes).clip(min=0) @ vectors.conj().T, atol=1e-6)


@pytest.mark.parametrize(
    "constraint",
    [
        lambda C, b: C[0, 1] <= b - 1.2,
        lambda C, b: C.trace() == 3 * b,
        lambda C, b: abs(C[0, 1:]) <= b / 20,
        lambda C, b: cg.norm(C - np.eye(4)) <= b / 2,
        lambda C, b: cg.norm(C - np.eye(4), 2) <= b / 2,
        lambda C, b: C << b * np.eye(4),
    ],
)
@pytest.mark.parametrize("structure", [cg.Unstructured(), cg.Toeplitz()])
def test_dual_matches_finite_difference_sensitivity(structure, constraint):
    S = linalg.toeplitz([1.3, 0.6, 0.3, 0.2]) + 0.2 * generic(4, 0)
    low, fit, high = (
        cg.fit(cov=S, structure=structure, constraints=lambda C, b=b: [constraint(C, b)], starts=1)
        for b in (1 - 1e-4, 1.0, 1 + 1e-4)
    )
    symbol = cg.constraints.Covariance(tuple("0123"), is_complex=False)
    # How the constraint's own terms move with b, weighted by the dual.
    moved = constraint(symbol, 2.0).expression.constant - constraint(symbol, 1.0).expression.constant
    price = np.sum(fit.duals[0] * moved)
    assert abs(price) > 1e-3
    assert (high.objective - low.objective) / 2e-4 == pytest.approx(-price, rel=1e-4)


@pytest.mark.parametrize("digits", [4, 8, 11])
@pytest.mark.parametrize("structure", [cg.Toeplitz(), cg.Correlation(), cg.Toeplitz() & cg.Correlation()])
def test_nearly_singular_matrix_is_recovered(structure, digits):
    lags = np.arange(8)
    S = linalg.toeplitz(np.cos(0.3 * lags) + np.cos(1.1 * lags) + 10.0**-digits * (lags == 0))
    S /= S[0, 0]
    fit = cg.fit(cov=S, n=100, structure=structure)
    assert np.allclose(linalg.eigvalsh(fit.covariance, S), 1, atol=10.0 ** (digits - 13))


@pytest.mark.parametrize(
    ("structure", "d"),
    [
        (cg.Toeplitz(), 150),
        (cg.Toeplitz(bandwidth=3), 150),
        (cg.Correlation(), 60),
        (cg.Pattern(np.abs(np.subtract.outer(range(60), range(60))) < 12), 60),
        (cg.Pattern(np.abs(np.subtract.outer(range(60), range(60))) < 50), 60),
    ],
)
@pytest.mark.parametrize("dtype", [float, complex])
def test_large_fits_are_stationary(structure, d, dtype):
    data = draw(linalg.toeplitz(np.append([1, 0.4, 0.2], np.zeros(d - 3))).astype(dtype), 3 * d)
    fit = cg.fit(data, structure, assume_centered=True)
    S, K = data.T @ data.conj() / len(data), np.linalg.inv(fit.covariance)
    basis = structure.bind(DataLayout(fit.labels, dtype is complex)).basis
    assert np.abs((basis.T @ (K - K @ S @ K).T.ravel()).real).max() < 1e-6
    assert fit.objective == pytest.approx(objective(fit.covariance, S), abs=1e-9)
    assert fit.certificate.second_order


def test_intersection_does_not_depend_on_its_order():
    data = draw(linalg.toeplitz(0.6 ** np.arange(24)), 100)
    band = cg.Pattern(np.abs(np.subtract.outer(range(24), range(24))) <= 3)
    plain = cg.fit(data, cg.Toeplitz(bandwidth=3), constraints=lambda C: [C[0, 0] == 1])
    for structure in (cg.Toeplitz() & cg.Correlation() & band, cg.Correlation() & band & cg.Toeplitz()):
        fit = cg.fit(data, structure)
        assert entry_error(fit.covariance, plain.covariance) < 1e-8
        assert np.allclose(fit.standard_errors, plain.standard_errors)
        assert fit.parameter_names == structure.parts[0].bind(DataLayout(fit.labels)).parameter_names
        assert fit.parameter_count == plain.parameter_count == 3 + 24


@pytest.mark.parametrize("approximation", [None, cg.Rational()])
def test_inputs_are_not_modified(approximation):
    data, bound, basis = draw(generic(3, 0), 20), 4 * np.eye(3), np.array([np.eye(3), np.ones((3, 3))])
    S, gappy, design = data.T @ data / 20, data.copy(), np.ones((20, 3, 1))
    gappy[0, 0] = np.nan
    for array in (data, bound, basis, S, gappy, design):
        array.flags.writeable = False
    common = {"structure": cg.Linear(basis), "constraints": lambda C: [C << bound]}
    first = cg.fit(data, **common, assume_centered=True, approximation=approximation)
    second = cg.fit(cov=S, **common, approximation=approximation)
    assert entry_error(first.covariance, second.covariance) < 1e-6
    assert not np.shares_memory(cg.fit(cov=S).covariance, S)
    assert cg.fit(gappy, **common, design=design, reml=True).values_used == 59


def test_threads_agree_with_serial_fits():
    problems = [search_study.problem(seed)[1] for seed in range(24)]
    serial = [cg.fit(**arguments, starts=5) for arguments in problems]
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda arguments: cg.fit(**arguments, starts=5), problems))
    assert all(np.array_equal(a.covariance, b.covariance) for a, b in zip(serial, threaded, strict=True))


@pytest.mark.parametrize("approximation", [None, cg.Rational()])
def test_fit_survives_pickling(approximation):
    fit = cg.fit(
        draw(generic(4, 0), 50),
        cg.Toeplitz(),
        constraints=lambda C: [C[0, 1] == 0.1],
        approximation=approximation,
    )
    copy = pickle.loads(pickle.dumps(fit))
    assert copy.summary() == fit.summary() and copy.duals == fit.duals


@pytest.mark.parametrize("d", [1, 2, 7, 8])
def test_centrosymmetric_likelihood_matches_full(d):
    family, S = cg.Toeplitz().bind(DataLayout(tuple(map(str, range(d))))), generic(d, 0)[None]
    whole, halved = GaussianLikelihood(family, S), CentrosymmetricLikelihood(family, S)
    point = 1.7 * 0.6 ** np.arange(d)
    assert halved.compute_value(point) == pytest.approx(objective(linalg.toeplitz(point), S[0]))
    assert halved.compute_value(-point) == np.inf
    assert all(map(np.allclose, whole.compute_derivatives(point), halved.compute_derivatives(point), strict=False))


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    "structure", [cg.Correlation(), cg.Unstructured(), cg.Pattern(linalg.toeplitz(np.arange(30)) < 16)]
)
@pytest.mark.parametrize(
    "constraints",
    [
        lambda C: [C[0, 1].real >= 0.7, C[0, 1].real <= 0.9, C[2, 3:9].real <= 0.1],
        lambda C: [C.trace() == 30, C[0, 1] == C[4, 9], C[5, 6] == -0.5],
        lambda C: [C[:3, :3].sum() == 7, C[0, 1].real <= 0.55, 2 * C[0, 1].real <= 1.1],
    ],
)
def test_matrix_free_matches_dense(constraints, structure, dtype, monkeypatch):
    data = draw(linalg.toeplitz(0.5 ** np.arange(30)).astype(dtype), 150)
    iterative = cg.fit(data, structure, constraints=constraints, starts=1)
    assert iterative._estimate.minimum.problem.program.is_matrix_free and iterative.certificate.stationarity < 1e-6
    monkeypatch.setattr("conegauss.search.problem.MAX_DENSE_PARAMETERS", 10**9)
    direct = cg.fit(data, structure, constraints=constraints, starts=1)
    assert entry_error(iterative.covariance, direct.covariance) < 1e-7
    assert iterative.certificate.active == direct.certificate.active
    assert iterative.certificate.least_curvature == pytest.approx(direct.certificate.least_curvature, rel=0.1)
    assert np.allclose(np.sum(iterative.duals[0]), np.sum(direct.duals[0]), atol=1e-6)


@pytest.mark.parametrize("floor", [1e-1, 1e-3, 1e-6])
@pytest.mark.parametrize("n", [4, 7])
def test_eigenvalue_floor_bounds_singular_sample(n, floor):
    data = draw(generic(7, n), n)
    values, vectors = np.linalg.eigh(np.cov(data.T, bias=True))
    fit = cg.fit(data, constraints=lambda C: [C >> floor * np.eye(7)])
    expected = vectors * values.clip(min=floor) @ vectors.T
    assert np.allclose(linalg.eigvalsh(fit.covariance, expected), 1, atol=1e-5)
    assert fit.optimality == "global"


@pytest.mark.parametrize("seed", range(12))
def test_global_claim_under_loewner_bounds_survives_search(seed):
    structure = [cg.Unstructured(), cg.CompoundSymmetry(), cg.Pattern(linalg.block_diag(np.ones((3, 3)), 1))][seed % 3]
    low = generic(4, seed + 50)
    arguments = {
        "cov": generic(4, seed) / 9,
        "structure": structure,
        "constraints": lambda C: [C >> low, C << 99 * low],
    }
    fit = cg.fit(**arguments)
    assert fit.optimality == "global" and fit.certificate.starts == 1
    assert len(cg.fit(**arguments, starts=8).minima) == 1
