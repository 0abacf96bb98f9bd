import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from optimality import compute_gradient, draw_radar_snapshots, list_constraints, make_factor_correlation
from reference import draw, objective
from scipy import optimize

import conegauss as cg
from conegauss.constraints.specification import Specification

S5, I5 = make_factor_correlation(5), np.eye(5)


@pytest.fixture
def fit_both(monkeypatch):
    """Return a function that fits with dense rows and with operators."""

    def fit(*arguments, **options):
        fits = []
        for is_large in (False, True):
            monkeypatch.setattr(Specification, "is_large", lambda *_, value=is_large: value)
            fits.append(cg.fit(*arguments, starts=1, **options))
        return fits

    return fit


@pytest.mark.parametrize("seed", range(24))
def test_operators_agree_with_dense_rows(seed, fit_both):
    rng = np.random.default_rng(seed)
    indices, structure = rng.choice(10, 2, replace=False), [None, cg.Toeplitz(), cg.Correlation()][seed % 3]
    S = make_factor_correlation(5, seed=seed, is_complex=seed % 4 == 0)
    dense, fit = fit_both(
        cov=S, n=20, structure=structure, constraints=lambda C: [list_constraints(C)[k] for k in indices]
    )
    assert_allclose(fit.covariance, dense.covariance, atol=1e-7)
    for dual, expected in zip(fit.duals, dense.duals, strict=True):
        assert_allclose(dual, expected, atol=1e-5)
    assert set(fit.certificate.active) == set(dense.certificate.active)
    assert fit.certificate.least_curvature == pytest.approx(dense.certificate.least_curvature, rel=1e-2)
    assert fit.parameter_count == dense.parameter_count


def test_equalities_give_the_same_inference(fit_both):
    dense, fit = fit_both(
        draw(S5, 60), constraints=lambda C: [C[0, 1] == 0, C[0, 0] == C[1, 1], 2 * C[1, 1] == 2 * C[0, 0]]
    )
    assert_allclose(fit.standard_errors, dense.standard_errors, atol=1e-7)
    assert fit.likelihood_ratio == pytest.approx(dense.likelihood_ratio)


@pytest.mark.parametrize(
    ("is_complex", "has_design", "reml"), [(False, False, False), (False, True, True), (True, False, True)]
)
def test_hessian_product_with_missing_values_matches_the_dense_hessian(is_complex, has_design, reml):
    rng = np.random.default_rng(0)
    rows = draw(make_factor_correlation(4, is_complex=is_complex), 40)
    rows[rng.random(rows.shape) < 0.1] = np.nan
    fit = cg.fit(rows, design=rng.standard_normal((40, 4, 3)) if has_design else None, reml=reml, starts=1)
    likelihood, step = fit._estimate.minimum.problem.program.objective, rng.standard_normal(len(fit.parameters))
    state = likelihood.compute_gradient(1.1 * fit.parameters)[1]
    for weight in (0.0, 1.0):
        expected = likelihood.compute_hessians(state, np.array([weight]))[0] @ step
        assert_allclose(likelihood.make_hessian_operator(state, weight)(step), expected, atol=1e-10)


def test_missing_values_without_a_hessian_agree_with_dense_rows(fit_both):
    rows = draw(make_factor_correlation(25), 200)
    rows[:40, :3] = rows[30:60, -2:] = np.nan
    dense, fit = fit_both(rows, constraints=lambda C: [C[0, 1:] >= 0.1, C.trace() <= 23])
    assert_allclose(fit.covariance, dense.covariance, atol=1e-7)
    assert fit.duals[1] == pytest.approx(dense.duals[1], rel=1e-5)


@pytest.mark.parametrize(("n", "is_complex"), [(None, False), (20, False), (None, True)])
def test_correlation_matrix_with_a_floor_satisfies_the_optimality_conditions(n, is_complex):
    S, identity = make_factor_correlation(40, n, is_complex=is_complex), np.eye(40)
    fit = cg.fit(cov=S, structure=cg.Correlation(), constraints=lambda C: [C >> 0.4 * identity], starts=1)
    dual, slack = fit.duals[0], fit.covariance - 0.4 * identity
    assert np.abs((compute_gradient(fit.covariance, S) - dual)[identity == 0]).max() < 1e-6
    assert np.linalg.eigvalsh(slack)[0] == pytest.approx(0, abs=1e-7)
    assert np.linalg.eigvalsh(dual)[0] > -1e-10 and np.abs(dual @ slack).max() < 1e-6


def test_entry_bounds_hold_exactly_with_complementary_duals():
    S = make_factor_correlation(60)
    fit = cg.fit(cov=S, constraints=lambda C: [C >= 0.05], starts=1)
    assert fit.covariance.min() == 0.05 and fit.duals[0].min() == 0 and not fit.duals[0][fit.covariance > 0.05].any()
    assert_allclose(compute_gradient(fit.covariance, S), fit.duals[0], atol=1e-6)
    assert len(fit.certificate.active) == np.count_nonzero(fit.covariance == 0.05) // 2
    assert fit.certificate.second_order


def test_bounds_that_exclude_every_clipped_start_are_reached():
    mask = np.abs(np.subtract.outer(range(30), range(30))) == 1
    fit = cg.fit(cov=np.eye(30), structure=cg.Correlation(), constraints=lambda C: [C[mask] >= 0.9], starts=1)
    assert (fit.covariance[mask] == 0.9).all() and np.linalg.eigvalsh(fit.covariance)[0] > 0


def test_matrix_products_are_not_expanded():
    d = 120
    S, A = make_factor_correlation(d), np.random.default_rng(0).standard_normal((60, d)) / d**0.5
    tracemalloc.start()
    fit = cg.fit(cov=S, constraints=lambda C: [A @ C @ A.T << 3 * np.eye(60)], starts=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * S.nbytes
    assert np.linalg.eigvalsh(A @ fit.covariance @ A.T)[-1] == pytest.approx(3, abs=1e-6)
    assert_allclose(compute_gradient(fit.covariance, S), -A.T @ fit.duals[0] @ A, atol=1e-6)


def test_hermitian_toeplitz_above_a_noise_floor_from_few_snapshots():
    rows = draw_radar_snapshots(8)
    fit = cg.fit(rows, cg.Toeplitz(), assume_centered=True, constraints=lambda C: [C >> np.eye(32)])
    residual = compute_gradient(fit.covariance, fit.sample_covariance) - fit.duals[0]
    assert max(abs(residual.diagonal(k).sum()) for k in range(32)) < 1e-6
    assert np.linalg.eigvalsh(fit.covariance)[0] == pytest.approx(1, abs=1e-7)
    assert np.linalg.eigvalsh(fit.duals[0])[0] > -1e-10 and fit.certificate.complementarity < 1e-6


def test_large_toeplitz_uses_no_dense_jacobian():
    S, identity = make_factor_correlation(150), np.eye(150)
    fit = cg.fit(cov=S, structure=cg.Toeplitz(), constraints=lambda C: [C << 3 * identity], starts=1)
    assert not fit._estimate.minimum.program.is_direct
    residual = compute_gradient(fit.covariance, S) + fit.duals[0]
    assert max(abs(residual.diagonal(k).sum()) for k in range(150)) < 1e-6
    assert np.linalg.eigvalsh(fit.covariance)[-1] == pytest.approx(3, abs=1e-7)


@pytest.mark.parametrize(
    ("constraints", "names"),
    [
        (lambda C: [C >= 0, C[0, 1] <= -1, C.trace() <= 99], ("C >= 0 at [0, 1]", "C[0, 1] <= -1")),
        (lambda C: [C >> np.eye(30), C[0, 1] <= 5, C.trace() <= 29], ("C >> array(30x30)", "C.trace() <= 29")),
        (lambda C: [C[0, 0] <= 1, C[1, 1] <= 1, C[0, 1] >= 2], ("C[0, 0] <= 1", "C[1, 1] <= 1", "C[0, 1] >= 2")),
        (lambda C: [C.sum() <= -1], ("C.sum() <= -1",)),
    ],
)
def test_infeasible_constraints_are_named(constraints, names):
    with pytest.raises(cg.InfeasibleError) as caught:
        cg.fit(cov=make_factor_correlation(30), constraints=constraints)
    assert caught.value.constraints == names


@pytest.mark.parametrize("constraints", [lambda C: [C[0, 1] >= 0.9, C.trace() <= 20], lambda C: [C >= 0]])
def test_singular_data_without_a_floor_are_unbounded(constraints):
    with pytest.raises(cg.UnboundedError):
        cg.fit(cov=make_factor_correlation(26, n=8), constraints=constraints)


@pytest.mark.parametrize("penalty", [lambda C: 1e7 * cg.norm(C - I5), lambda C: 1e7 * abs(C - I5).sum()])
def test_strong_penalty_against_a_constraint_is_not_infeasible(penalty):
    fit = cg.fit(cov=S5, constraints=lambda C: [C[0, 0] + C[0, 1] / 4 >= 3], penalty=penalty, starts=1)
    assert fit.covariance[0, 0] + fit.covariance[0, 1] / 4 == pytest.approx(3)


def test_model_without_parameters_is_checked():
    fit = cg.fit(cov=S5, structure=cg.Fixed(I5), constraints=lambda C: [C >> 0.5 * I5], penalty=lambda C: cg.norm(C))
    assert fit.penalty == pytest.approx(5**0.5) and not fit.certificate.active
    with pytest.raises(cg.InfeasibleError):
        cg.fit(cov=S5, structure=cg.Fixed(I5), constraints=lambda C: [cg.condition_number(C + S5) <= 1.1])


def test_groups_tied_by_equalities_match_the_pooled_fit():
    rows, groups = draw(S5, 90), np.repeat(["a", "b", "c"], [20, 30, 40])
    fit = cg.fit(rows, groups=groups, constraints=lambda C: [C["a"] == C["b"], C["b"] == C["c"]], starts=1)
    centered = np.vstack([rows[groups == name] - rows[groups == name].mean(axis=0) for name in "abc"])
    pooled = cg.fit(centered, assume_centered=True)
    assert_allclose(fit.covariances["c"], pooled.covariance, atol=1e-7)
    assert_allclose(fit.standard_errors[0], pooled.standard_errors, atol=1e-7)
    assert cg.anova(fit, cg.fit(rows, groups=groups))["df"].item() == 30


def test_plain_covariance_stands_for_every_group():
    rows, groups = draw(S5, 60), np.repeat(["a", "b"], 30)
    constraints = lambda C: [cg.condition_number(C) <= 3, C[0, 0] <= 0.5]  # noqa: E731
    fit = cg.fit(rows, groups=groups, constraints=constraints, starts=1)
    for index, name in enumerate("ab"):
        alone = cg.fit(rows[groups == name], constraints=constraints, starts=1)
        assert_allclose(fit.covariances[name], alone.covariance, atol=1e-7)
        assert_allclose([dual[index] for dual in fit.duals], np.array(alone.duals) / 2, atol=1e-6)
    assert "C[0, 0] <= 0.5 in group b" in fit.certificate.active
    with pytest.raises(cg.InputError, match="names no group"):
        cg.fit(rows, groups=groups, constraints=lambda C: [C["c"] >= 0])


@pytest.mark.parametrize("n", [None, 12])
@pytest.mark.parametrize("is_complex", [False, True])
def test_proportional_loewner_bounds_clip_the_eigenvalues(n, is_complex):
    S, metric = make_factor_correlation(30, n, is_complex=is_complex), make_factor_correlation(30, seed=5)
    fit = cg.fit(cov=S, constraints=lambda C: [C >> 0.5 * metric, 2 * C << 6 * metric])
    root = np.linalg.cholesky(metric)
    values, vectors = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, S).conj().T))
    assert_allclose(fit.covariance, root @ (vectors * values.clip(0.5, 3)) @ vectors.conj().T @ root.T, atol=1e-10)
    assert_allclose(compute_gradient(fit.covariance, S), fit.duals[0] - 2 * fit.duals[1], atol=1e-9)
    assert (fit.optimality, fit.certificate.iterations) == ("global", 0)


@pytest.mark.parametrize(("n", "floor"), [(None, 0.01), (4, 0.01), (None, 0.6), (4, 2.0)])
def test_condition_number_matches_scalar_minimization(n, floor):
    S, identity = make_factor_correlation(8, n), np.eye(8)
    values = np.linalg.eigvalsh(S)

    def minimize_over_floor(limit):
        def profile(t):
            return np.sum(np.log(clipped := values.clip(t, limit * t)) + values / clipped)

        return min(optimize.minimize_scalar(profile, bounds=(floor, 9), options={"xatol": 1e-12}).fun, profile(floor))

    constraints = lambda C: [cg.condition_number(C) <= 3, C >> floor * identity]  # noqa: E731
    fit = cg.fit(cov=S, constraints=constraints)
    assert fit.optimality == "global" and fit.objective == pytest.approx(minimize_over_floor(3), abs=1e-9)
    assert fit.duals[0] == pytest.approx((minimize_over_floor(2.999) - minimize_over_floor(3.001)) / 0.002, abs=1e-5)
    # A bound on one entry, far from active, selects the iterative solver.
    iterative = cg.fit(cov=S, constraints=lambda C: [*constraints(C), C[0, 0] <= 1e3], starts=1)
    assert_allclose(iterative.covariance, fit.covariance, atol=1e-7)
    assert iterative.duals[0] == pytest.approx(fit.duals[0], abs=1e-6) and not iterative.auxiliary


@pytest.mark.parametrize("structure", [None, cg.Toeplitz()])
def test_scalar_reproduces_the_condition_number(structure):
    t = cg.Scalar("floor")
    fit = cg.fit(cov=S5, structure=structure, constraints=lambda C: [C >> t * I5, C << 2 * t * I5])
    expected = cg.fit(cov=S5, structure=structure, constraints=lambda C: [cg.condition_number(C) <= 2])
    assert_allclose(fit.covariance, expected.covariance, atol=1e-7)
    assert fit.auxiliary == {"floor": pytest.approx(np.linalg.eigvalsh(fit.covariance)[0], abs=1e-7)}
    assert np.linalg.cond(fit.covariance) == pytest.approx(2, abs=1e-6)


def test_scalar_epigraph_reproduces_the_norm_penalty():
    t = cg.Scalar("radius")
    fit = cg.fit(cov=S5, constraints=lambda C: [cg.norm(C - I5, 2) <= t], penalty=lambda C: 0.3 * t, starts=1)
    assert_allclose(fit.covariance, cg.fit(cov=S5, penalty=lambda C: 0.3 * cg.norm(C - I5, 2)).covariance, atol=1e-7)
    assert fit.duals[0].trace() == pytest.approx(0.3)


def test_scalar_equalities_are_counted_in_inference():
    rows = draw(S5, 50)
    fit = cg.fit(rows, constraints=lambda C: [C.diagonal() == cg.Scalar("variance")])
    expected = cg.fit(rows, constraints=lambda C: [C.diagonal()[1:] == C[0, 0]])
    assert fit.parameter_count == expected.parameter_count
    assert_allclose(fit.standard_errors, expected.standard_errors, atol=1e-7)


def test_correlation_bound_on_two_variables_matches_closed_form():
    S = np.array([[4.0, 4.8], [4.8, 9.0]])
    fit = cg.fit(cov=S, n=30, constraints=lambda C: [C.correlation()[0, 1] == 0.5])
    assert_allclose(fit.covariance, (1 - 0.5 * 0.8) / 0.75 * np.array([[4, 3], [3, 9]]), atol=1e-8)
    assert fit.likelihood_ratio.df == 1 and fit.optimality == "local"


@pytest.mark.parametrize("d", [5, 26])
def test_correlation_bounds_are_invariant_to_the_units_of_each_variable(d):
    S, units = make_factor_correlation(d), np.outer(scales := np.geomspace(1e-3, 1e3, d), scales)
    arguments = {"constraints": lambda C: [abs(C.correlation() - np.eye(d)) <= 0.3, C.correlation() <= 1], "starts": 1}
    fit, scaled = cg.fit(cov=S, **arguments), cg.fit(cov=S * units, **arguments)
    assert_allclose(scaled.covariance / units, fit.covariance, atol=1e-6)
    deviations = np.outer(roots := np.sqrt(fit.covariance.diagonal()), roots)
    gradient, dual = compute_gradient(fit.covariance, S), fit.duals[0][0] - fit.duals[0][1]
    assert np.abs(fit.covariance / deviations - np.eye(d)).max() == pytest.approx(0.3, abs=1e-7)
    assert np.abs((gradient * deviations + dual)[np.eye(d) == 0]).max() < 1e-6
    assert np.abs((gradient * fit.covariance).sum(axis=0)).max() < 1e-6


@pytest.mark.parametrize("backend", ["auto", "clarabel"])
def test_nonlinear_structure_with_constraints_matches_slsqp(backend):
    lags = np.abs(np.subtract.outer(range(5), range(5)))
    rows = draw(2 * 0.8**lags, 40)
    fit = cg.fit(rows, cg.Autoregressive(), constraints=lambda C: [C >> 0.5 * I5, C.trace() <= 7], backend=backend)
    build = lambda x: x[0] * x[1] ** lags  # noqa: E731
    limits = {"type": "ineq", "fun": lambda x: [np.linalg.eigvalsh(build(x))[0] - 0.5, 7 - 5 * x[0]]}
    expected = optimize.minimize(
        lambda x: objective(build(x), fit.sample_covariance), [1, 0.2], method="SLSQP", constraints=limits, tol=1e-14
    )
    assert_allclose(fit.covariance, build(expected.x), atol=1e-6)
    assert len(fit.certificate.active) == 2


def test_geodesic_takes_constraints_and_penalties():
    geodesic = cg.Geodesic(I5, S5)
    fit = cg.fit(cov=S5, structure=geodesic, constraints=lambda C: [C << 1.5 * I5])
    assert fit.parameters[0] == pytest.approx(np.log(1.5) / np.log(np.linalg.eigvalsh(S5)[-1]), abs=1e-7)
    values = np.linalg.eigvalsh(S5)
    expected = optimize.minimize_scalar(
        lambda t: np.sum(t * np.log(values) + values ** (1 - t) + 0.5 * (values**t - 1) ** 2)
    )
    penalized = cg.fit(cov=S5, structure=geodesic, penalty=lambda C: 0.5 * cg.norm(C - I5) ** 2)
    assert penalized.parameters[0] == pytest.approx(expected.x, abs=1e-6) and penalized.optimality == "local"


def test_infeasible_nonlinear_problem_names_the_constraint():
    with pytest.raises(cg.InfeasibleError, match="not convex") as caught:
        cg.fit(cov=S5, structure=cg.Autoregressive(), constraints=lambda C: [C[0, 0] == 1, C[0, 2] <= -0.2])
    assert "C[0, 2] <= -0.2" in caught.value.constraints


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (lambda C: cg.condition_number(C) <= 0.5, "at least 1"),
        (lambda C: cg.condition_number(C) >= 2, "bounded from above"),
        (lambda C: cg.condition_number(C[0]) <= 2, "square"),
        (lambda C: cg.condition_number(C[:2, 1:3]) <= 2, "not symmetric"),
        (lambda C: C[0].correlation() <= 1, "square"),
        (lambda C: C >> cg.Scalar("t") * C, "not affine"),
        (lambda C: C[0, 0] <= cg.Scalar(""), "nonempty string"),
        (lambda C: 1j * C[0, 0] <= cg.Scalar("t"), "orders complex numbers"),
        (lambda C: cg.norm(C, "nuc") <= 1, "not offered in a constraint"),
    ],
)
def test_invalid_constraint_is_refused(constraint, message):
    with pytest.raises(cg.InputError, match=message):
        cg.fit(cov=S5, constraints=lambda C: [constraint(C)])


def test_restarts_with_one_minimum_stay_within_twenty_times_the_first_run():
    arguments = {"cov": make_factor_correlation(10), "constraints": lambda C: [C >= 0.4]}
    first, search = (cg.fit(**arguments, starts=starts)._estimate.search for starts in (1, None))
    assert len(search.minima) == 1 and 4 < search.start_count < 17
    assert search.work < 20 * first.work


def test_constraints_with_no_interior_are_met():
    """Equal variances leave the random effects only singular covariances, so no multipliers exist."""
    structure = cg.RandomEffects(np.column_stack([np.ones(5), np.arange(5)])) + cg.Identity()
    fit = cg.fit(cov=S5, structure=structure, constraints=lambda C: [C.diagonal() == cg.Scalar("v")], starts=1)
    assert_allclose(fit.covariance, cg.fit(cov=S5, structure=cg.CompoundSymmetry()).covariance, atol=1e-3)


@pytest.mark.parametrize(("dimension", "groups"), [(30, None), (4, np.arange(200) % 2)])
@pytest.mark.parametrize(
    ("constraints", "equality_count"),
    [
        (lambda C: [C[0, 0] + C[1, 2] >= 1, C[0, 0] + C[1, 2] <= 1], 1),
        (lambda C: [C[0, 0] >= 1, C[1, 1] >= 1, C[0, 0] + C[1, 1] <= 2], 2),
        (lambda C: [C.correlation()[0, 1] >= 0.2, C.correlation()[0, 1] <= 0.2], 1),
        (lambda C: [C[0, 0] + C[1, 2] >= 2, C[0, 0] + C[1, 2] <= 2.01, C[1, 1] >= 2], 0),
    ],
)
def test_opposed_inequalities_count_as_equalities(dimension, groups, constraints, equality_count):
    rows = np.random.default_rng(0).standard_normal((200, dimension))
    free, constrained = (cg.fit(rows, groups=groups, constraints=c, starts=1) for c in (None, constraints))
    assert free.parameter_count - constrained.parameter_count == equality_count * (1 if groups is None else 2)
