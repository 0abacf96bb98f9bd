"""The fast likelihoods of variance components against the general one, dense algebra and finite differences."""

import pickle
import tracemalloc

import numpy as np
import pytest
from mixed_problems import compute_dense_log_likelihood, draw_growth, draw_noise, draw_rows, draw_tree

import conegauss as cg
from conegauss import fitting
from conegauss.objectives.components import ComponentLikelihood, WoodburyLikelihood, selection, woodbury
from conegauss.objectives.components.factored import FactoredLikelihood
from conegauss.search.mixed import components


def get_objective(fit):
    return fit._estimate.minimum.problem.program.objective


def make_problem(kind, is_complex, d=30):
    """Return the data, the structure and the options of `fit`."""
    rng = np.random.default_rng(3)
    if kind in ("slopes", "weighted slopes", "two terms"):
        rows, design = draw_growth(rng, is_complex=is_complex)
        loadings = design * np.exp(1j * rng.random(design.shape)) if is_complex else design
        effects = cg.RandomEffects(loadings)
        if kind == "two terms":
            effects = cg.RandomEffects(loadings[..., :1]) + cg.RandomEffects(loadings[..., 1:], cg.Fixed([[0.4]]))
        weights = rng.uniform(0, 3, len(rows)) if kind == "weighted slopes" else None
        return rows, effects + cg.Identity(), {"design": design, "weights": weights}
    if kind == "crossed":
        indicators = [np.eye(5)[rng.integers(5, size=2 * d)] for _ in range(2)]
        terms = [cg.RandomEffects(z, cg.Identity()) for z in indicators]
        rows = draw_rows(rng, (sum(z @ z.T for z in indicators) + np.eye(2 * d))[None], is_complex)
        return rows, terms[0] + terms[1] + cg.Identity(), {"design": np.ones((2 * d, 1))}
    if kind in ("kinship", "markers", "pedigree"):
        markers = draw_noise(rng, (d, 2 * d), is_complex) * rng.exponential(size=2 * d) ** 2 / d
        matrix = markers @ markers.conj().T
        structure = cg.Linear({"genetic": matrix}, nonnegative=True)
        if kind == "markers":
            structure = cg.RandomEffects(markers, cg.Identity())
        elif kind == "pedigree":
            structure = cg.RandomEffects(np.eye(d), cg.Linear([matrix]))
        structure += cg.Identity()
    else:
        newick, matrix = draw_tree(rng, d, 2 if kind == "ladder" else 4, kind == "ladder")
        structure = cg.Tree(newick, lengths="given") + cg.Identity()
        if kind == "tree with errors":
            structure += cg.Fixed(rng.uniform(0, 0.3, (3, d, 1)) * np.eye(d))
    rows = draw_rows(rng, np.tile(matrix + np.eye(d), (3, 1, 1)), is_complex)
    rows[0, [2, 7]] = np.nan
    return rows, structure, {"design": draw_noise(rng, (3, d, 2), is_complex), "weights": [1, 2.5, 0.5]}


@pytest.fixture
def fit_generally(monkeypatch):
    def fit(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(fitting, "search_components", lambda *_: None)
            return cg.fit(*arguments, starts=1, **options)

    return fit


def check_derivatives(objective, reference, point):
    assert objective.compute_value(point) == pytest.approx(reference.compute_value(point), abs=1e-10)
    derivatives = objective.compute_derivatives(point)
    for actual, expected in zip(derivatives, reference.compute_derivatives(point), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-8, 1e-10 * np.abs(expected).max())
    step = 1e-5 * np.cos(np.arange(len(point))) * np.abs(point)
    (gradient, hessian, _), ends = derivatives, (point + step, point - step)
    assert gradient @ step == pytest.approx(np.subtract(*map(objective.compute_value, ends)) / 2, rel=1e-5)
    change = np.subtract(*(objective.compute_gradient(end)[0] for end in ends)) / 2
    np.testing.assert_allclose(hessian @ step, change, 1e-5, 1e-6 * np.abs(change).max())


KINDS = [
    "slopes",
    "weighted slopes",
    "two terms",
    "crossed",
    "kinship",
    "markers",
    "pedigree",
    "tree",
    "ladder",
    "tree with errors",
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("is_complex", "reml"), [(False, False), (False, True), (True, True)])
def test_fast_likelihood_matches_general_likelihood(kind, is_complex, reml, fit_generally):
    data, structure, options = make_problem(kind, is_complex)
    fast, general = (fit(data, structure, reml=reml, **options) for fit in (cg.fit, fit_generally))
    assert isinstance(get_objective(fast), ComponentLikelihood)
    assert not isinstance(get_objective(general), ComponentLikelihood)
    check_derivatives(get_objective(fast), get_objective(general), 1.3 * fast.parameters + 0.02)
    assert fast.log_likelihood == pytest.approx(general.log_likelihood, abs=1e-8)
    assert fast.certificate.stationarity < 1e-7
    np.testing.assert_allclose(fast.coefficients, general.coefficients, 1e-6)
    np.testing.assert_allclose(fast.coefficient_covariance, general.coefficient_covariance, 1e-6)
    np.testing.assert_allclose(fast.parameter_standard_errors, general.parameter_standard_errors, 1e-5)
    if not is_complex:
        method = "kenward_roger" if reml else "satterthwaite"
        np.testing.assert_allclose(*(fit.coefficient_table(method=method) for fit in (fast, general)), 1e-5, 1e-9)
    if hasattr(general, "random_effects"):
        np.testing.assert_allclose(fast.random_effects, general.random_effects, 1e-5, 1e-7)
    if options.get("weights") is None:
        expected = compute_dense_log_likelihood(data, fast.covariances, options["design"], reml)
        assert fast.log_likelihood == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("offset", [-1, 0])
@pytest.mark.parametrize("has_design", [False, True])
def test_tree_likelihood_on_both_sides_of_threshold(offset, has_design):
    rng, d = np.random.default_rng(0), selection.MIN_REDUCED_DIMENSION + offset
    newick, matrix = draw_tree(rng, d, 3)
    rows, design = draw_rows(rng, matrix[None] + np.eye(d)), np.ones((d, 1)) if has_design else None
    fit = cg.fit(rows, cg.Tree(newick, "given") + cg.Identity(), design=design, assume_centered=not has_design)
    assert isinstance(get_objective(fit), ComponentLikelihood) == (offset == 0)
    np.testing.assert_allclose(fit.covariance, fit.parameters[0] * matrix + fit.parameters[1] * np.eye(d))
    assert fit.log_likelihood == pytest.approx(compute_dense_log_likelihood(rows, fit.covariance, design), abs=1e-9)
    grid = [(a, b) for a in np.geomspace(0.01, 10, 12) for b in np.geomspace(0.01, 10, 12)]
    assert all(
        compute_dense_log_likelihood(rows, a * matrix + b * np.eye(d), design) < fit.log_likelihood for a, b in grid
    )


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("variances", [cg.Diagonal(), cg.Identity()])
@pytest.mark.parametrize("offset", [-1, 0])
def test_woodbury_likelihood_matches_general_likelihood(is_complex, variances, offset, fit_generally):
    rng, d = np.random.default_rng(1), woodbury.MIN_DIMENSION + offset
    loadings = draw_noise(rng, (d, 3), is_complex)
    rows = draw_noise(rng, (40, 3), is_complex) @ loadings.T + draw_noise(rng, (40, d), is_complex)
    structure = variances + cg.RandomEffects(loadings) if is_complex else cg.RandomEffects(loadings) + variances
    fast, general = cg.fit(rows, structure), fit_generally(rows, structure)
    assert isinstance(get_objective(fast), WoodburyLikelihood) == (offset == 0)
    np.testing.assert_allclose(fast.parameters, general.parameters, 1e-6, 1e-8)
    check_derivatives(get_objective(fast), get_objective(general), 1.3 * fast.parameters)


def test_woodbury_likelihood_reaches_zero_unique_variance(fit_generally):
    rng = np.random.default_rng(2)
    loadings = rng.standard_normal((woodbury.MIN_DIMENSION, 2))
    covariance = loadings @ loadings.T + np.diag(np.r_[-0.005, np.ones(len(loadings) - 1)])
    options = {"cov": covariance, "n": 1000, "structure": cg.RandomEffects(loadings) + cg.Diagonal()}
    fit = cg.fit(**options)
    assert isinstance(get_objective(fit), WoodburyLikelihood) and fit.certificate.active == ("var(0) >= 0",)
    assert fit.objective == pytest.approx(fit_generally(**options).objective, abs=1e-10)


@pytest.mark.parametrize("is_complex", [False, True])
def test_factored_likelihood_derivatives_match_finite_differences(is_complex):
    data, structure, options = make_problem("slopes", is_complex)
    fit = cg.fit(data, structure, starts=1, **options)
    likelihood, theta = get_objective(fit), 1.5 * fit.parameters
    objective = FactoredLikelihood(
        likelihood, theta, [(likelihood.model.slices[0], likelihood.model.terms[0].effects, np.eye(2))]
    )
    np.testing.assert_allclose(objective.compute_parameters(objective.start), theta, atol=1e-8)
    check_derivatives(objective, objective, objective.start + 0.1)
    assert np.linalg.eigvalsh(objective.compute_derivatives(objective.start)[2])[0] > 0


@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize("is_complex", [False, True])
def test_interpolated_tree_minimum_matches_newton(reml, is_complex):
    data, structure, options = make_problem("tree", is_complex)
    interpolated, iterated = (cg.fit(data, structure, reml=reml, tolerance=t, **options) for t in (1e-9, 1e-12))
    assert interpolated.certificate.iterations == 0 < iterated.certificate.iterations
    np.testing.assert_allclose(interpolated.parameters, iterated.parameters, 1e-9)
    assert interpolated.objective == pytest.approx(iterated.objective, abs=1e-11)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(iterated)).coefficients, interpolated.coefficients)


@pytest.mark.parametrize("max_dimension", [4, 5])
def test_iteration_limit_is_reported_on_both_sides_of_threshold(max_dimension, monkeypatch):
    monkeypatch.setattr(components, "MAX_GENERAL_DIMENSION", max_dimension)
    rows, design = draw_growth(np.random.default_rng(0), 10)
    with pytest.raises(cg.SolverError, match="max_iterations"):
        cg.fit(rows, cg.RandomEffects(design) + cg.Identity(), design=design, starts=1, max_iterations=1)


@pytest.mark.parametrize("is_complex", [False, True])
def test_centred_kinship_reaches_full_heritability_under_reml(is_complex):
    rng, d = np.random.default_rng(0), 60
    markers = draw_noise(rng, (d, 200), is_complex)
    kinship = (markers := markers - markers.mean(axis=0)) @ markers.conj().T / 200
    rows, design = 3 + kinship @ draw_noise(rng, d, is_complex)[:, None], np.ones((d, 1))
    fit = cg.fit(rows.T, cg.Linear([kinship], nonnegative=True) + cg.Identity(), design=design, reml=True)
    assert fit.certificate.active == (f"variance >= {fit.parameters[1]:g}",) and fit.certificate.stationarity < 1e-6
    # A multiple of XXᴴ in Σ leaves the restricted likelihood unchanged, and makes the limit definite.
    limit = compute_dense_log_likelihood(rows.T, fit.parameters[0] * kinship + 1, design, reml=True)
    assert 0 < limit - fit.log_likelihood < 1e-4 and "variance >=" in fit.summary()


def test_singular_limit_of_kinship_model_is_diagnosed():
    markers = np.random.default_rng(0).standard_normal((20, 12))
    structure = cg.Linear([markers @ markers.T], nonnegative=True) + cg.Identity()
    with pytest.raises(cg.UnboundedError, match="small known term"):
        cg.fit(markers.sum(axis=1)[None], structure, assume_centered=True, starts=1)


@pytest.mark.parametrize("is_ladder", [False, True])
def test_large_tree_needs_no_dense_matrix(is_ladder):
    rng, d = np.random.default_rng(0), 4096
    subtrees = [f"{leaf}:1" for leaf in range(d)]
    while len(subtrees) > 1:
        subtrees.insert(len(subtrees) if is_ladder else 0, f"({subtrees.pop()},{subtrees.pop()}):0.5")
    structure, rows = cg.Tree(subtrees[0] + ";", "given") + cg.Identity(), rng.standard_normal((1, d))
    cg.fit(rows[:, :2], design=np.ones((2, 1)), structure=cg.Identity()).summary()  # imports
    tracemalloc.start()
    try:
        fit = cg.fit(rows, structure, design=np.ones((d, 1)), reml=True, starts=1)
        assert "coefficient" in fit.summary() and "rate" in repr(fit) and fit.certificate.stationarity < 1e-7
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < d * d / 2


@pytest.mark.parametrize(("origin", "unit", "response_unit"), [(2000, 1, 1), (0, 1e7, 1e-9), (1.7e9, 3e7, 1e12)])
@pytest.mark.parametrize("is_singular", [False, True])
def test_random_slopes_are_invariant_to_origin_and_units(origin, unit, response_unit, is_singular):
    rng = np.random.default_rng(4)
    rows, design = draw_growth(rng, 60)
    if is_singular:  # noise that sums to zero in each row leaves the intercepts no variance
        noise = rng.standard_normal(rows.shape)
        rows = rng.standard_normal((60, 1)) * design[..., 1] + noise - noise.mean(axis=1, keepdims=True)
    shifted = design @ [[1, origin], [0, unit]]
    plain = cg.fit(rows, cg.RandomEffects(design) + cg.Identity(), design=design)
    fit = cg.fit(rows * response_unit, cg.RandomEffects(shifted) + cg.Identity(), design=shifted)
    assert bool(plain.certificate.active) == bool(fit.certificate.active) == is_singular
    assert fit.log_likelihood + fit.values_used * np.log(response_unit) == pytest.approx(plain.log_likelihood, abs=1e-5)
