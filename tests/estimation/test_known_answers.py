"""Small problems whose answers are known in closed form or from the literature."""

import numpy as np
import pytest
from reference import draw, entry_error, objective

import conegauss as cg

BACKENDS = ["auto", "clarabel", "scs"]
I2 = np.eye(2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_loewner_bounds_clip_eigenvalues(backend):
    S = np.array([[2, 1.5], [1.5, 2]])
    fit = cg.fit(cov=S, constraints=lambda C: [C >> I2, C << 3 * I2], backend=backend)
    assert np.allclose(fit.covariance, [[2, 1], [1, 2]], atol=1e-7)
    # Along each eigenvector the dual is the slope of log x + s/x.
    assert np.allclose(fit.duals[0], (1 - 0.5) * np.array([[1, -1], [-1, 1]]) / 2, atol=1e-6)
    assert np.allclose(fit.duals[1], (3.5 / 9 - 1 / 3) * np.ones((2, 2)) / 2, atol=1e-6)
    assert len(fit.certificate.active) == 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_fixed_correlation_known_answer(backend):
    S = np.array([[1, 0.3, 0.5], [0.3, 1, 0.4], [0.5, 0.4, 1]])
    fit = cg.fit(cov=S, structure=cg.Correlation(), constraints=lambda C: [C[0, 1] == 0.8], backend=backend)
    assert np.allclose(fit.covariance[:2, 2], [0.582286, 0.554272], atol=1e-6)
    K = fit.precision
    assert fit.duals[0] == pytest.approx(-2 * (K - K @ S @ K)[0, 1], abs=1e-7)


@pytest.mark.parametrize("backend", BACKENDS)
def test_definite_start_is_found(backend):
    fit = cg.fit(cov=I2, constraints=lambda C: [C[0, 1] == 2], backend=backend)
    # With equal variances v, the eigenvalues v ± 2 must have slopes that cancel.
    v = fit.covariance[0, 0]
    assert v > 2 and fit.covariance[1, 1] == pytest.approx(v)
    assert sum(1 / x - 1 / x**2 for x in (v - 2, v + 2)) == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("S", "rho"), [([[2, 1], [1, 2]], 0.361103), ([[0.25, 0.05], [0.05, 0.25]], 0.776667)])
def test_correlation_with_known_variances(S, rho, backend):
    fit = cg.fit(cov=S, structure=cg.Correlation(), backend=backend)
    assert fit.parameters == pytest.approx([rho], abs=1e-6)


def test_worse_minimum_is_reported_too():
    fit = cg.fit(cov=[[0.25, 0.05], [0.05, 0.25]], structure=cg.Correlation(), starts=8)
    assert [m.parameters[0] for m in fit.minima] == pytest.approx([0.776667, -0.623398], abs=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_closure_under_inversion_proves_nothing_under_constraint(sign):
    S = [[0.25, sign * 0.05], [sign * 0.05, 0.25]]
    fit = cg.fit(cov=S, structure=cg.CompoundSymmetry(), constraints=lambda C: [C[0, 0] == 1])
    assert fit.covariance[0, 1] == pytest.approx(sign * 0.776667, abs=1e-6)
    assert fit.certificate.proof == "spectral"


@pytest.mark.parametrize("approximation", [None, cg.Rational()])
def test_nearly_singular_fixed_model_is_feasible(approximation):
    fit = cg.fit(
        cov=np.eye(3),
        structure=cg.Correlation(),
        constraints=lambda C: [C[0, 1] == 0.5, C[0, 2] == 0.5, C[1, 2] == -0.49],
        approximation=approximation,
    )
    assert fit.parameters == pytest.approx([0.5, 0.5, -0.49], abs=1e-6)


@pytest.mark.parametrize("starts", [None, 1])
def test_saddle_escape_reports_tie(starts):
    fit = cg.fit(cov=0.25 * I2, structure=cg.Correlation(), starts=starts)
    assert abs(fit.parameters[0]) == pytest.approx(0.5**0.5, abs=1e-8)
    assert fit.certificate.ties == 1 and "tied" in repr(fit)
    assert fit.certificate.second_order


@pytest.mark.parametrize("n", [None, 3, 1000])
@pytest.mark.parametrize("seed", range(10))
def test_toeplitz_example_of_sturmfels_timme_and_zwiernik(seed, n):
    S = [[4 / 5, -9 / 5, -1 / 25], [-9 / 5, 79 / 16, 25 / 24], [-1 / 25, 25 / 24, 17 / 16]]
    fit = cg.fit(cov=S, n=n, structure=cg.Toeplitz(), seed=seed)
    assert fit.parameters == pytest.approx([2.5278323, -0.2159295, -1.4522863], abs=1e-6)
    assert fit.objective == pytest.approx(5.3466015490, abs=1e-9)
    assert fit.optimality == "local" and fit.lower_bound <= fit.objective


def test_toeplitz_from_singular_sample():
    fit = cg.fit([[1, 2, 0], [0, 1, 3]], cg.Toeplitz(), assume_centered=True)
    assert fit.parameters == pytest.approx([2.5, 1.25, 0], abs=1e-7)
    assert fit.objective == pytest.approx(5.055725, abs=1e-6)
    for withheld in ("lower_bound", "likelihood_ratio"):
        with pytest.raises(cg.InputError, match="singular"):
            getattr(fit, withheld)


def test_negative_common_covariance():
    S = 1.4 * np.eye(3) - 0.4
    assert np.allclose(cg.fit(cov=S, structure=cg.CompoundSymmetry()).covariance, S)
    components = cg.Linear({"noise": np.eye(3), "shared": np.ones((3, 3))}, nonnegative=True)
    fit = cg.fit(cov=S, structure=components)
    assert np.allclose(fit.covariance, np.eye(3))
    assert fit.certificate.active == ("shared >= 0",)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("observed", "last"),
    [({"cov": [[1, 1.5], [1.5, 4]], "n": 9}, 2), ({"data": [[1, 3]], "assume_centered": True}, 4)],
)
def test_tree_with_edge_of_zero(observed, last, backend):
    fit = cg.fit(**observed, labels="ab", structure=cg.Tree("(a,b);"), backend=backend)
    assert fit.edge_lengths == pytest.approx({"root": 1, "a": 0, "b": last}, abs=1e-7)
    assert fit.certificate.active == ("a >= 0",)
    assert np.isnan(fit.parameter_standard_errors).tolist() == [False, True, False]


def test_indefinite_covariance_is_refused():
    with pytest.raises(cg.InputError, match="eigenvalue -1"):
        cg.fit(cov=[[1, 2], [2, 1]])


@pytest.mark.parametrize("approximation", [None, cg.Rational()])
@pytest.mark.parametrize("fixed", [True, False])
def test_contradicting_correlations_are_named(fixed, approximation):
    def constraints(C):
        if fixed:
            return [C[0, 1] == 0.9, C[0, 2] == 0.9, C[1, 2] == -0.9, C[0, 3] <= 0.5]
        return [C[0, 1] >= 0.9, C[0, 2] >= 0.9, C[1, 2] <= -0.9, C[0, 3] <= 0.5]

    with pytest.raises(cg.InfeasibleError) as caught:
        cg.fit(cov=np.eye(4), structure=cg.Correlation(), constraints=constraints, approximation=approximation)
    assert all(name in str(caught.value) for name in ("C[0, 1]", "C[0, 2]", "C[1, 2]"))
    assert "C[0, 3]" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"structure": cg.Pattern(np.eye(3))},
        {"structure": cg.Tree("((a,flat),c);")},
        {"structure": cg.Linear([np.diag(row) for row in np.eye(3)])},
        {"constraints": lambda C: [C[0, 2] >= 0.1]},
        {"constraints": lambda C: [C << 9 * np.eye(3)]},
    ],
)
def test_constant_column_is_named(options):
    data = draw(np.eye(3), 30)
    data[:, 1] = 0.1
    with pytest.raises(cg.UnboundedError, match="'flat' does not vary"):
        cg.fit(data, labels=["a", "flat", "c"], **options)


def test_more_variables_than_samples():
    loadings = np.random.default_rng(0).standard_normal((60, 2))
    data = draw(loadings @ loadings.T + np.eye(60), 20)
    with pytest.raises(cg.UnboundedError, match="only 20 samples"):
        cg.fit(data)
    basis = [np.outer(column, column) for column in (*loadings.T, *np.eye(60))]
    fit = cg.fit(data, cg.Linear(basis, nonnegative=True))
    assert np.linalg.cholesky(fit.covariance).diagonal().min() > 0.1
    assert fit.certificate.stationarity < 1e-7


def test_identical_leaves_are_named():
    with pytest.raises(cg.UnboundedError, match="'a', 'b'"):
        cg.fit([[2, 2]], cg.Tree("(a,b);"), labels="ab", assume_centered=True)


@pytest.mark.parametrize("nonnegative", [False, True])
def test_dependent_components_are_named(nonnegative):
    S = np.cov(draw(np.eye(3) + 1, 40).T, bias=True)
    basis = {"noise": np.eye(3), "shared": np.ones((3, 3)), "both": np.eye(3) + 1}
    fit = cg.fit(cov=S, n=40, structure=cg.Linear(basis, nonnegative=nonnegative))
    simple = cg.fit(cov=S, n=40, structure=cg.CompoundSymmetry())
    assert entry_error(fit.covariance, simple.covariance) < 1e-8
    assert fit.certificate.not_identified == ("noise", "shared", "both")
    assert fit.aic == pytest.approx(simple.aic)
    with pytest.raises(cg.InputError, match=r"not identified|boundary"):
        _ = fit.parameter_standard_errors


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("constraints", [None, lambda C: [C[0, 1] >= 0], lambda C: [C[0, 0] == 1]])
def test_widely_scaled_variances(constraints, backend):
    S = np.array([[1, 0.999e6], [0.999e6, 1e12]])
    fit = cg.fit(cov=S, constraints=constraints, backend=backend)
    assert np.allclose(fit.covariance, S, rtol=1e-9, atol=0)


@pytest.mark.parametrize(("backend", "option"), [("clarabel", "max_iter"), ("scs", "max_iters")])
def test_stopped_solver_keeps_its_status(backend, option):
    with pytest.raises(cg.SolverError, match=r"(?i)max_?iter") as caught:
        cg.fit(
            draw(np.eye(3), 50),
            cg.Toeplitz(),
            approximation=cg.Rational(),
            backend=backend,
            backend_options={option: 1},
        )
    assert caught.value.status in str(caught.value)


def test_standard_errors_under_equalities():
    fit = cg.fit(cov=[[2, 1], [1, 2]], n=50, constraints=lambda C: [C[0, 1] == 0, C[0, 0] == C[1, 1]])
    assert np.allclose(fit.covariance, 2 * I2)
    assert np.allclose(fit.standard_errors, 0.282843 * I2, atol=1e-6)
    assert fit.likelihood_ratio.df == 2


@pytest.mark.parametrize(("reml", "variance"), [(False, 2 / 3), (True, 1)])
@pytest.mark.parametrize("design", [None, np.ones((3, 1, 1))])
def test_one_variance(design, reml, variance):
    fit = cg.fit([[1], [2], [3]], design=design, reml=reml)
    assert fit.covariance[0, 0] == pytest.approx(variance)
    assert fit.coefficients == pytest.approx([2])
    count = 3 - reml
    assert -2 * fit.log_likelihood == pytest.approx(count * (np.log(2 * np.pi * variance) + 1) + reml * np.log(3))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("assume_centered", [True, False])
def test_monotone_missing_values(assume_centered, backend):
    rows = [(1, 2), (-1, -2), (1, 0), (-1, 0), (3, np.nan), (-3, np.nan)]
    fit = cg.fit(rows, assume_centered=assume_centered, backend=backend)
    assert np.allclose(fit.covariance, np.array([[11, 11], [11, 14]]) / 3)
    assert fit.values_used == 10 and "10 of 12 values" in repr(fit)


def test_unobserved_pair():
    data = draw(np.eye(4) + 0.5, 200)
    data[::2, 2] = data[1::2, 3] = np.nan
    with pytest.raises(cg.InputError, match=r"do not identify cov\(c,d\):"):
        cg.fit(data, labels="abcd")
    assert cg.fit(data, cg.Toeplitz()).certificate.second_order


@pytest.mark.parametrize("backend", BACKENDS)
def test_hermitian_toeplitz(backend):
    fit = cg.fit([(1, 1j), (-1, -1j), (1, 0), (-1, 0)], cg.Toeplitz(), backend=backend)
    assert np.allclose(fit.covariance, [[0.75, -0.5j], [0.5j, 0.75]])


@pytest.mark.parametrize("approximation", [None, cg.Rational()])
def test_complex_objective_is_not_doubled(approximation):
    S = np.array([[2, 1j], [-1j, 2]])
    fit = cg.fit(cov=S, approximation=approximation)
    assert np.allclose(fit.covariance, S, atol=1e-4)
    assert fit.objective == pytest.approx(np.log(3) + 2) == objective(S, S)
