"""The grouped likelihood against the whole stacked Gaussian, and its derivatives against differences."""

import numpy as np
import pytest
from reference import draw, entry_error
from scipy import linalg, optimize

import conegauss as cg
from conegauss.structures import DataLayout


def observed(is_complex, seed=0, n=25):
    rng = np.random.default_rng(seed)
    design = rng.standard_normal((n, 4, 2)) + (1j * rng.standard_normal((n, 4, 2)) if is_complex else 0)
    design[n // 2 :] = design[0]
    data = design @ [1, -2] + draw(linalg.toeplitz([2, 0.8j if is_complex else 0.8, 0.3, 0.1]), n, seed)
    data[:, 1:][rng.random((n, 3)) < 0.25] = np.nan
    return data, design


def stacked_log_likelihood(covariance, data, design, reml):
    seen = ~np.isnan(data).ravel()
    V = np.kron(np.eye(len(data)), covariance)[np.ix_(seen, seen)]
    y, Z = data.ravel()[seen], design.reshape(data.size, -1)[seen]
    information = Z.conj().T @ np.linalg.solve(V, Z)
    beta = np.linalg.solve(information, Z.conj().T @ np.linalg.solve(V, y))
    power, base = (1, np.pi) if np.iscomplexobj(data) else (0.5, 2 * np.pi)
    total = np.linalg.slogdet(base * V)[1] + np.vdot(y - Z @ beta, np.linalg.solve(V, y - Z @ beta)).real
    return -power * (total + reml * np.linalg.slogdet(information / base)[1]), beta, information


@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("has_design", [False, True])
@pytest.mark.parametrize("structure", [cg.Toeplitz(), cg.Unstructured()])
def test_fit_maximises_stacked_likelihood(structure, has_design, is_complex, reml):
    data, design = observed(is_complex)
    fit = cg.fit(data, structure, design=design if has_design else None, reml=reml, starts=1)
    design = design if has_design else np.tile(np.eye(4), (len(data), 1, 1))
    value, beta, information = stacked_log_likelihood(fit.covariance, data, design, reml)
    assert fit.log_likelihood == pytest.approx(value, abs=1e-9)
    assert np.allclose(fit.coefficients, beta)
    assert np.allclose(fit.coefficient_covariance, np.linalg.inv(information))

    family = structure.bind(DataLayout(fit.labels, is_complex))
    slopes = optimize.approx_fprime(
        fit.parameters,
        lambda theta: stacked_log_likelihood(family.compute_matrix(theta), data, design, reml)[0],
        1e-7,
    )
    assert np.abs(slopes).max() < 1e-4

    objective, point = fit._estimate.minimum.problem.program.objective, 1.1 * fit.parameters
    differences = optimize.approx_fprime(point, lambda theta: objective.compute_derivatives(theta)[0], 1e-7)
    assert np.allclose(objective.compute_derivatives(point)[1], differences, atol=1e-4)


@pytest.mark.parametrize("backend", ["clarabel", "scs"])
def test_constraints_and_backends_work_with_missing_values(backend):
    data, design = observed(False)
    fits = [
        cg.fit(
            data,
            cg.Tree("((0,1),(2,3));"),
            design=design,
            reml=True,
            constraints=lambda C: [C[0, 2] >= 0.9, C << 4 * np.eye(4), C[0, 0] == C[3, 3]],
            backend=name,
            starts=1,
        )
        for name in ("auto", backend)
    ]
    assert entry_error(fits[0].covariance, fits[1].covariance) < 1e-6
    assert fits[1].certificate.stationarity < 1e-6 and fits[1].optimality == "local"
    assert fits[1].covariance[0, 2] == pytest.approx(0.9) and fits[1].duals[0] > 0


def test_one_conic_program_is_refused_for_missing_values():
    with pytest.raises(cg.InputError, match=r"missing values.*default fit"):
        cg.fit(observed(False)[0], approximation=cg.Rational())


def test_row_with_no_values_is_counted():
    data = np.vstack([observed(False)[0], np.full(4, np.nan)])
    assert "1 further row has none" in repr(cg.fit(data))


@pytest.mark.parametrize("structure", [cg.CompoundSymmetry(), cg.Unstructured()])
@pytest.mark.parametrize("reml", [False, True])
def test_exact_mean_fit_is_unbounded(structure, reml):
    design = np.random.default_rng(0).standard_normal((50, 4, 3))
    with pytest.raises(cg.UnboundedError):
        cg.fit(design @ [1.0, 2.0, 3.0], structure, design=design, reml=reml)


def test_constant_column_with_missing_values_is_named():
    data = observed(False)[0]
    data[:, 2] = 0 * data[:, 2] + 0.1
    with pytest.raises(cg.UnboundedError, match="'2' does not vary"):
        cg.fit(data)


def test_eigenvalue_floor_bounds_incomplete_likelihood():
    rng = np.random.default_rng(1)
    data = rng.normal(size=(30, 6)) @ np.linalg.cholesky(linalg.toeplitz(0.5 ** np.arange(6))).T
    data[rng.random(data.shape) < 0.3] = np.nan
    with pytest.raises(cg.UnboundedError, match="C >> eps"):
        cg.fit(data)
    fit = cg.fit(data, constraints=lambda C: [C >> 1e-3 * np.eye(6)], starts=1)
    assert np.linalg.eigvalsh(fit.covariance)[0] == pytest.approx(1e-3)
    assert fit.certificate.stationarity < 1e-7 and fit.certificate.second_order
