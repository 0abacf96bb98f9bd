"""Each bound against the objective itself, at random feasible points of its region."""

import numpy as np
import pytest
from scipy import linalg

import conegauss as cg
from conegauss.proofs import spectral
from conegauss.proofs.box_program import bound_quadratic
from conegauss.proofs.first_order import build_dense_model, build_gram_model
from conegauss.proofs.remainder import bound_curvature, bound_eigenvalue_range
from conegauss.search.proving import Prover, read_inputs

ONE_BLOCK_KINDS = ["toeplitz", "correlation", "bounds", "lmi", "norm", "complex"]
NONSINGULAR_KINDS = [*ONE_BLOCK_KINDS, "design", "reml", "complex design", "missing", "saturated", "saturated reml"]
COMPONENT_KINDS = ["singular", "singular reml", "singular bounded", "offset", "one row", "one row reml"]
COMPONENT_KINDS += ["random effects", "random effects reml", "fractional weights", "full and low rank"]


def build_prover(arguments):
    """The prover of the worst minimum that a search finds, so that better points exist if there are several."""
    search = cg.fit(**arguments, starts=8)._estimate.search
    return Prover(search.problem, read_inputs(search.problem), search.minima[-1:], None)


def draw_feasible_points(prover, count):
    """Points at all distances from the estimate, from a random walk, and the fit's own objective at each."""
    rng, program, start = np.random.default_rng(0), prover.problem.program, prover.minima[0].free_parameters
    scales = prover.problem.model.compute_scales(prover.problem.sample.variances)
    points, values = [start], [prover.minima[0].value]
    while len(points) <= count:
        origin = points[rng.integers(len(points))]
        point = origin * np.exp(rng.normal(0, 1, len(start)) * (rng.random() < 0.3))
        point = point + scales * rng.standard_normal(len(start)) * 10 ** rng.uniform(-2, 0.5)
        if program.feasible_set.contains(point) and (value := program.objective.compute_value(point)) < values[0] + 30:
            points.append(point)
            values.append(value)
    return np.array(points[1:]), np.array(values[1:])


def compute_deltas(prover, points):
    """The eigenvalues of Σ̂⁻¹Σ − I, whose extremes are those over all blocks."""
    estimate = prover.minima[0].covariance
    return np.array([linalg.eigvalsh(matrix, estimate) - 1 for matrix in prover.problem.model.compute_matrix(points)])


def test_curvature_bound_is_below_and_close_to_the_minimum():
    rng = np.random.default_rng(0)
    for _ in range(300):
        ratio, upper = 10 ** rng.uniform(-3, 1), 10 ** rng.uniform(-2, 3)
        lower = -rng.choice([rng.uniform(0.01, 1), 1, 2])
        delta = np.expm1(np.linspace(np.log1p(max(lower, -1 + 1e-7)), np.log1p(upper), 4000))
        least = (ratio / (1 + delta) - (delta - np.log1p(delta)) / delta**2)[np.abs(delta) > 1e-4].min()
        assert least - 1e-3 < bound_curvature(np.array(ratio), np.array(lower), np.array(upper)) <= least


@pytest.mark.parametrize("gap", [0, 1e-8, 1e-3, 0.5, 7, 200])
def test_eigenvalue_range_encloses_the_sublevel_set(gap):
    ends = np.array(bound_eigenvalue_range(gap))
    excess = np.log(ends) + 1 / ends - 1
    assert ends[0] < 1 < ends[1] and (excess >= gap).all() and (excess < 1.01 * gap + 1e-2).all()


def test_quadratic_bound_is_below_every_feasible_value():
    rng = np.random.default_rng(0)
    gradient, matrix = rng.standard_normal((200, 3)), rng.standard_normal((200, 3, 3))
    matrix = matrix @ matrix.mT - rng.exponential(size=(200, 1, 1)) * np.eye(3)
    rows, offsets = rng.standard_normal((200, 2, 3)), rng.uniform(-0.3, 1.2, (200, 2))
    rows /= np.abs(rows).sum(axis=2, keepdims=True)
    points = np.clip(rng.normal(0, 1, (3000, 3)), -1, 1)
    values = gradient @ points.T + np.vecdot(points @ matrix, points)
    least = np.where((rows @ points.T + offsets[..., None] >= 0).all(axis=1), values, np.inf).min(axis=1)
    bounds = bound_quadratic(gradient, matrix, rows, offsets)
    assert (bounds <= least + 1e-12).all() and np.median(least - bounds) < 0.7


@pytest.mark.parametrize("kind", [*NONSINGULAR_KINDS, "rare patterns"])
def test_spectral_bounds_are_below_the_objective(kind, build_arguments):
    prover = build_prover(build_arguments(kind, 0))
    estimate = prover.inputs.convert_minimum(prover.minima[0])
    model = build_dense_model(prover.likelihood, estimate).spectral
    points, values = draw_feasible_points(prover, 150)
    excess, deltas = values - estimate.value, compute_deltas(prover, points)
    is_in_range = (deltas[:, 0] >= model.delta_range[0]) & (deltas[:, -1] <= model.delta_range[1])
    assert (excess[~is_in_range] > 0).all()
    is_in_range |= deltas[:, 0] >= model.delta_range[0]
    extremes = np.where(deltas[:, -1] > -deltas[:, 0], deltas[:, -1], deltas[:, 0])[is_in_range]
    radius, gap = spectral.bound_locally(model)
    assert (excess[is_in_range][np.abs(extremes) <= radius] >= -gap).all()
    intervals = np.sort(np.expm1(np.log1p(extremes)[:, None] * [0.98, 1.02]))
    optimized = spectral.choose_multipliers(model, extremes)[0]
    bounds = spectral.bound_intervals(model, intervals, optimized)
    assert np.isfinite(bounds).all() and (bounds <= excess[is_in_range]).all()
    perturbed = optimized * np.random.default_rng(0).uniform(0.5, 1.5, optimized.shape)
    assert (spectral.bound_intervals(model, intervals, perturbed) <= excess[is_in_range]).all()


def test_cell_bound_covers_the_values_between_grid_points():
    rng, eigenvalues = np.random.default_rng(0), np.array([0.05, 0.7, 3.0])
    model = spectral.SpectralModel(eigenvalues, np.ones(3), None, None, 0.0, 0.0, 0.0, 0.3, 0.2)
    linear, quadratic = rng.standard_normal((2, 200, 5, 1))
    grid = np.expm1(np.sort(rng.uniform(-3, 2, (200, 4))))
    delta, (log_weights, inverse_weights) = np.linspace(grid[:, :1], grid[:, -1:], 2000, axis=-1), model.terms[:2]
    values = (
        log_weights * np.log1p(delta) - inverse_weights * delta / (1 + delta) + (linear + quadratic * delta) * delta
    )
    bounds = spectral._bound_cells(model, grid, linear, quadratic, np.zeros((3, 1, 1, 1)))
    assert (bounds <= values.min(axis=2) + 1e-12).all()


@pytest.mark.parametrize("kind", ["bounds", "complex", "correlation"])
def test_gram_forms_and_dense_basis_give_the_same_model(kind, build_arguments):
    prover = build_prover(build_arguments(kind, 0))
    problem, minimum = prover.problem, prover.minima[0]
    estimate = prover.inputs.convert_minimum(minimum)
    dense = build_dense_model(prover.likelihood, estimate).spectral
    gram = build_gram_model(problem.model, minimum.covariance, problem.sample.covariance, estimate, use_gram=True)
    np.testing.assert_allclose(gram.eigenvalues, dense.eigenvalues, atol=1e-10)
    assert gram.least_gram_ratio == pytest.approx(dense.least_gram_ratio, abs=1e-7)
    assert spectral.bound_locally(gram)[0] == spectral.bound_locally(dense)[0]


def test_matrix_cell_bound_covers_the_values_between_grid_points(build_arguments):
    bound, rng = build_prover(build_arguments("toeplitz", 0)).build_matrix_bound(), np.random.default_rng(0)
    for _ in range(40):
        multipliers, grid = rng.standard_normal((3, 4, 4)), np.expm1(np.sort(rng.uniform(-2, 1.5, 3)))
        multipliers, delta = multipliers + multipliers.mT, np.linspace(grid[0], grid[-1], 200)[:, None, None]
        values = np.log1p(delta) * np.eye(4) - delta / (1 + delta) * np.diag(bound.model.eigenvalues)
        values -= multipliers[0] + delta * multipliers[1] + delta**2 * multipliers[2]
        assert bound._bound_cells(grid, multipliers) <= np.linalg.eigvalsh(values).min()


@pytest.mark.parametrize("kind", ["toeplitz", "correlation", "bounds", "complex"])
def test_matrix_bound_is_below_the_objective(kind, build_arguments):
    prover = build_prover(build_arguments(kind, 2))
    bound = prover.build_matrix_bound()
    assert [bound.add_knot(extreme) for extreme in (0.1, 0.3, 1.0, 3.0, 9.0)].count(True)
    points, values = draw_feasible_points(prover, 60)
    for delta, value in zip(compute_deltas(prover, points), values, strict=True):
        if delta[-1] > -delta[0] and delta[0] >= bound.model.delta_range[0]:
            assert bound.bound_interval(delta[-1] * np.array([0.99, 1.01])) <= value - prover.minima[0].value


@pytest.mark.parametrize("kind", ["full and low rank", "full and low rank reml"])
def test_corner_bound_is_below_and_close_to_the_objective(kind, build_arguments):
    prover = build_prover(build_arguments(kind, 0))
    (corner,), objective = prover.build_bounder()[1].far_field.corners, prover.problem.program.objective
    differences = []
    for ratios in 10 ** np.random.default_rng(0).uniform([-7, -0.1, -7], [0, 0, 0], (40, 3)):
        value = min(objective.compute_value(scale * ratios) for scale in np.geomspace(0.1, 1e7, 25))
        differences.append(value - corner.constant - corner.weight * np.log(ratios[1] / (corner.row[1:] @ ratios)))
    assert 0 <= min(differences) < 1.5


@pytest.mark.parametrize("kind", [*NONSINGULAR_KINDS, *COMPONENT_KINDS, "groups"])
def test_box_bounds_are_below_the_objective(kind, build_arguments):
    prover, rng = build_prover(build_arguments(kind, 1)), np.random.default_rng(0)
    likelihood, bounder = prover.build_bounder()
    chart = bounder.chart
    bounder.neighborhoods = [n for n in [prover.find_neighborhood(likelihood, prover.minima[0])] if n]
    points, values = draw_feasible_points(prover, 100)
    points[0], values[0] = prover.minima[0].free_parameters, prover.minima[0].value
    homogeneous, rows = np.column_stack([np.ones(len(points)), points]), slice(int(chart.is_scale_free), None)
    coordinates = np.linalg.solve(chart.columns[rows], homogeneous[:, rows].T).T
    coordinates = coordinates[:, 1:] / coordinates[:, :1]
    is_inside = ((chart.lower <= coordinates) & (coordinates <= chart.upper)).all(axis=1)
    assert (values[~is_inside] > prover.minima[0].value).all()
    coordinates, values = coordinates.repeat(20, axis=0), values.repeat(20)
    half_widths = 10 ** (rng.uniform(-3.5, 0.5, (len(values), 1)) + rng.uniform(-0.5, 0.5, coordinates.shape))
    # The minimum over a box is usually at a vertex or on a face.
    centers = coordinates + half_widths * np.clip(rng.normal(0, 2, coordinates.shape), -1, 1)
    with np.errstate(all="ignore"):
        bounds = bounder.bound_boxes(centers, half_widths, np.inf).bounds
    assert (bounds <= values + 1e-10).all()
    if not chart.is_scale_free:
        assert np.median((values - bounds)[half_widths.max(axis=1) < 1e-3]) < 0.02
