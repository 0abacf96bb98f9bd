import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from optimality import OURS, PENALTIES, compute_gradient, make_factor_correlation, measure_proximal_step
from reference import draw, objective

import conegauss as cg
from conegauss import ir
from conegauss.utils import progress

S5, I5 = make_factor_correlation(5), np.eye(5)


def make_l1_penalty(weight, d):
    return lambda C: weight * abs((1 - np.eye(d)) * C).sum()


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("name", PENALTIES)
def test_estimate_is_a_fixed_point_of_the_proximal_gradient_step(name, is_complex):
    pytest.importorskip("cvxpy")
    S, constrain = make_factor_correlation(5, is_complex=is_complex), lambda C: [C >> 0.5 * I5]
    fit = cg.fit(cov=S, constraints=constrain, penalty=lambda C: PENALTIES[name](OURS, C, I5), starts=1)
    step, value = measure_proximal_step(fit, S, PENALTIES[name], constrain)
    assert step < 2e-5
    assert fit.penalty == pytest.approx(value, abs=1e-9)
    assert fit.objective == pytest.approx(objective(fit.covariance, S), abs=1e-12)


@pytest.mark.parametrize("name", ["l1", "frobenius", "ridge", "spectral", "nuclear", "rectangular", "affine"])
@pytest.mark.parametrize("is_complex", [False, True])
def test_named_backend_solves_the_steps_of_a_penalized_fit(name, is_complex, monkeypatch):
    from conegauss.search.operators import runs

    arguments = {
        "cov": make_factor_correlation(4, is_complex=is_complex),
        "penalty": lambda C: PENALTIES[name](OURS, C, np.eye(4)),
        "constraints": lambda C: [C >> 0.5 * np.eye(4)],
        "starts": 1,
    }
    expected, ends, solve = cg.fit(**arguments), [], runs.solve_sequentially
    monkeypatch.setattr(runs, "solve_sequentially", lambda *given: ends.append(solve(*given)) or ends[-1])
    fit = cg.fit(**arguments, backend="clarabel")
    assert fit.certificate.backends == ("clarabel",)
    assert_allclose(ends[0][0].covariance, expected.covariance, atol=3e-4)
    assert_allclose(fit.covariance, expected.covariance, atol=1e-7)
    assert_allclose(fit.duals[0], expected.duals[0], atol=1e-6)


@pytest.mark.parametrize(("d", "is_complex"), [(24, False), (25, False), (60, False), (17, True), (18, True)])
def test_l1_gives_exact_zeros_that_satisfy_the_subgradient_conditions(d, is_complex):
    S, weight = make_factor_correlation(d, is_complex=is_complex), 0.15
    fit = cg.fit(cov=S, penalty=make_l1_penalty(weight, d), starts=1)
    gradient, is_zero = compute_gradient(fit.covariance, S), fit.covariance == 0
    assert 0.2 < is_zero.mean() < 0.95
    assert np.abs(gradient[is_zero]).max() <= weight + 1e-7
    assert np.abs(gradient + weight * (1 - np.eye(d)) * np.sign(fit.covariance))[~is_zero].max() < 1e-6


def test_diagonal_estimate_from_the_critical_weight():
    critical = np.abs(S5 - I5).max()
    assert_allclose(cg.fit(cov=S5, penalty=make_l1_penalty(1.001 * critical, 5), initial=I5).covariance, I5, atol=1e-12)
    assert np.count_nonzero(cg.fit(cov=S5, penalty=make_l1_penalty(0.99 * critical, 5), initial=I5).covariance) > 5


def test_trace_penalty_matches_closed_form():
    values, vectors = np.linalg.eigh(S5)
    fit = cg.fit(cov=S5, penalty=lambda C: 0.4 * C.trace())
    assert_allclose(fit.covariance, vectors * (np.sqrt(1 + 1.6 * values) - 1) / 0.8 @ vectors.T, atol=1e-9)
    assert fit.optimality == "local"


@pytest.mark.parametrize(
    "penalty",
    [
        lambda C: np.sum(np.abs(C - I5)) / 10,
        lambda C: (0.1 * np.ones((5, 5)) * abs(C - I5)).sum(),
        lambda C: 2.5 * abs(C - I5).mean(),
        lambda C: sum(0.1 * abs(C[i, j] - (i == j)) for i in range(5) for j in range(5)),
        lambda C: [0.1 * cg.norm(row, 1) for row in C - I5],
        lambda C: np.float64(0.1) * (abs(C - I5)[I5 == 0].sum() + abs(C.diagonal() - 1).sum()),
    ],
)
def test_equivalent_spellings_agree(penalty):
    expected = cg.fit(cov=S5, penalty=lambda C: 0.1 * abs(C - I5).sum(), starts=1)
    fit = cg.fit(cov=S5, penalty=penalty, starts=1)
    assert_allclose(fit.covariance, expected.covariance, atol=1e-9)
    assert fit.penalty == pytest.approx(expected.penalty)


@pytest.mark.parametrize("unit", [1e-40, 1e-6, 1e8, 1e40])
def test_estimate_is_equivariant_under_a_change_of_units(unit):
    def fit_in_units(u):
        penalty = lambda C: (0.1 * abs((1 - I5) * C).sum() + 0.1 * cg.norm(C, 2)) / u  # noqa: E731
        return cg.fit(cov=u * S5, penalty=penalty, constraints=lambda C: [C >> 0.6 * u * I5], starts=1)

    expected, fit = fit_in_units(1.0), fit_in_units(unit)
    assert_allclose(fit.covariance / unit, expected.covariance, atol=1e-7)
    assert_allclose(fit.duals[0] * unit, expected.duals[0], atol=1e-6)


def test_reml_minimizes_the_reported_objective_plus_the_penalty():
    rows, penalty = draw(S5, 12), make_l1_penalty(0.05, 5)
    fit = cg.fit(rows, reml=True, penalty=penalty, starts=1)
    by_design = cg.fit(rows, design=np.tile(I5, (12, 1, 1)), reml=True, penalty=penalty, starts=1)
    assert_allclose(fit.covariance, by_design.covariance, atol=1e-7)
    assert fit.penalty == pytest.approx(0.05 * np.abs(fit.covariance * (1 - I5)).sum())


def test_inference_is_withheld_with_the_reason():
    fit = cg.fit(draw(S5, 40), penalty=make_l1_penalty(0.1, 5), starts=1)
    for name in ("standard_errors", "likelihood_ratio", "aic", "lower_bound", "coefficient_standard_errors"):
        with pytest.raises(cg.InputError, match=r"withheld.*penalty="):
            getattr(fit, name)
    assert "penalty" in repr(fit) and "withheld" in fit.summary()
    assert fit.certificate.stationarity < 1e-7 and fit.certificate.second_order
    assert pickle.loads(pickle.dumps(fit)).penalty == fit.penalty


def test_zero_weight_is_no_penalty():
    fit = cg.fit(cov=S5, n=20, penalty=make_l1_penalty(0, 5))
    assert fit.penalty == 0 and fit.optimality == "global" and fit.standard_errors.min() > 0


def test_warm_start_along_a_path_takes_fewer_iterations():
    S = make_factor_correlation(30)
    arguments = {"cov": S, "constraints": lambda C: [C >> 0.5 * np.eye(30)], "starts": 1}
    previous, cold = (cg.fit(**arguments, penalty=make_l1_penalty(weight, 30)) for weight in (0.1, 0.098))
    warm = cg.fit(**arguments, penalty=make_l1_penalty(0.098, 30), initial=previous)
    assert_allclose(warm.covariance, cold.covariance, atol=1e-6)
    assert warm.certificate.iterations < 0.7 * cold.certificate.iterations


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cov": make_factor_correlation(8, n=4), "penalty": make_l1_penalty(0.1, 8)}, "no maximum"),
        ({"cov": S5, "penalty": lambda C: -C.trace()}, "falls without bound"),
        ({"cov": S5, "penalty": lambda C: cg.Scalar("t") + cg.norm(C)}, "falls without bound"),
    ],
)
def test_unbounded_objective_is_diagnosed(arguments, message):
    with pytest.raises(cg.UnboundedError, match=message):
        cg.fit(**arguments)


@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        (0.1, "must be a function"),
        (lambda C: None, "not a convex function"),
        (lambda C: C >= 0, "not a convex function"),
        (lambda C: abs(C), r"\.sum\(\)"),
        (lambda C: C, r"\.sum\(\)"),
        (lambda C: -0.1 * cg.norm(C), "weights >= 0"),
        (lambda C: ((I5 - 0.5) * abs(C)).sum(), "weights >= 0"),
        (lambda C: C.trace() - cg.norm(C), "convex but not affine"),
        (lambda C: cg.norm(C, "nuc") ** 2, "convex but not affine"),
        (lambda C: C[0, 0] * cg.norm(C), "convex but not affine"),
        (lambda C: np.nan * cg.norm(C), "NaN|finite"),
        (lambda C: 1j * C[0, 0], "complex"),
        (lambda C: cg.condition_number(C), "only be bounded"),
    ],
)
def test_invalid_penalty_is_refused(penalty, message):
    with pytest.raises(cg.InputError, match=message):
        cg.fit(cov=S5, penalty=penalty)


@pytest.mark.parametrize("name", ["l1", "ridge", "nuclear", "affine"])
@pytest.mark.parametrize(("structure", "is_complex"), [(None, False), (cg.Toeplitz(), False), (None, True)])
def test_approximation_with_a_penalty_and_scalars_matches_the_exact_fit(name, structure, is_complex):
    identity, t = np.eye(3), cg.Scalar("t")
    arguments = {
        "cov": 100 * make_factor_correlation(3, n=30, is_complex=is_complex),
        "structure": structure,
        "penalty": lambda C: PENALTIES[name](OURS, C / 100, identity),
        "constraints": lambda C: [C >> t * identity, C << 1.3 * t * identity],
    }
    exact, fit = cg.fit(**arguments, starts=1), cg.fit(**arguments, approximation=cg.Rational(), backend="clarabel")
    assert_allclose(fit.covariance, exact.covariance, atol=0.1)
    assert_allclose(fit.duals[1], exact.duals[1], atol=2e-5)
    assert fit.certificate.stationarity < 1e-3
    solution = ir.solve(cg.compile(**arguments).update(cov=arguments["cov"]), "clarabel")
    assert solution.objective == pytest.approx(exact.objective + exact.penalty, abs=1e-4)


def test_correlation_has_no_conic_program():
    with pytest.raises(cg.InputError, match="default fit"):
        cg.compile(cov=S5, constraints=lambda C: [C.correlation()[0, 1] <= 0.1])


def test_estimator_weight_is_chosen_by_cross_validation():
    from sklearn.model_selection import GridSearchCV

    from conegauss.sklearn import StructuredCovariance

    rows = draw(np.eye(12) + 0.45 * (np.eye(12, k=1) + np.eye(12, k=-1)), 60)
    estimator = StructuredCovariance(penalty=make_l1_penalty(1, 12), starts=1)
    search = GridSearchCV(estimator, {"alpha": [0, 0.2, 5]}, cv=3).fit(rows)
    expected = cg.fit(rows, penalty=make_l1_penalty(0.2, 12), starts=1)
    assert search.best_params_ == {"alpha": 0.2}
    assert_allclose(search.best_estimator_.covariance_, expected.covariance, atol=1e-9)
    assert search.best_estimator_.set_params(warm_start=True).fit(rows).result_.certificate.iterations <= 1
    with pytest.raises(cg.InputError, match="alpha"):
        estimator.set_params(alpha=-1).fit(rows)


def test_progress_is_shown_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY", 0.0)
    cg.fit(cov=S5, penalty=make_l1_penalty(0.1, 5))
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    cg.fit(cov=S5, penalty=make_l1_penalty(0.1, 5))
    *_, line, _, erased, _ = capsys.readouterr().err.split("\r")
    assert "iteration" in line and erased == " " * len(line.rstrip())


def test_warm_start_within_rounding_of_the_zeros_gives_exact_zeros():
    fit = cg.fit(cov=S5, penalty=make_l1_penalty(0.3, 5))
    warm = cg.fit(cov=S5, penalty=make_l1_penalty(0.3, 5), initial=fit.covariance + 1e-12)
    assert (fit.covariance == 0).any() and np.array_equal(warm.covariance == 0, fit.covariance == 0)
