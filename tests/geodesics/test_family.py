"""Families with several parameters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pyriemann.geometry.distance import distance_riemann
from pyriemann.geometry.geodesic import geodesic_riemann
from reference import objective
from scipy.optimize import minimize

import conegauss as cg


def chain(anchors, t):
    matrix = anchors[0]
    for anchor, share in zip(anchors[1:], t, strict=False):
        matrix = geodesic_riemann(matrix, anchor, float(share))
    return matrix * np.exp(t[-1]) if len(t) == len(anchors) else matrix


def test_members_are_geodesics_between_geodesics(definite):
    A, B, C, D = (definite(4) for _ in range(4))
    t = [0.3, -0.4, 1.2]
    assert_allclose(cg.GeodesicFamily([A, B, C], scale=True)(t), chain([A, B, C], t))
    surface = cg.GeodesicFamily([cg.Geodesic(A, B), cg.Geodesic(C, D)])
    expected = geodesic_riemann(geodesic_riemann(A, B, 0.3), geodesic_riemann(C, D, -0.4), 1.2)
    assert_allclose(surface([t, t]), [expected, expected])
    assert surface.parameter_names == ("t1", "t2", "t3")


@pytest.mark.parametrize("criterion", ["natural", "likelihood", "reverse_kl", "hellinger"])
def test_matrix_is_recovered(definite, criterion):
    anchors, t = [definite(4) for _ in range(4)], [0.3, 1.3, -0.2, 9.0]
    found = cg.GeodesicFamily(anchors, scale=True).project(chain(anchors, t), criterion, starts=2)
    assert_allclose(found.t, t, atol=1e-7)
    assert found.optimality == "local"


@pytest.mark.parametrize("bounds", [None, (0.45, 1)])
@pytest.mark.parametrize(("criterion", "cost"), [("natural", distance_riemann), ("likelihood", objective)])
def test_projection_agrees_with_general_minimiser(definite, criterion, cost, bounds):
    anchors, S = [definite(4) for _ in range(3)], definite(4)
    found = cg.GeodesicFamily(anchors, bounds=bounds).project(S, criterion)
    expected = minimize(lambda t: cost(chain(anchors, t), S), [0.5, 0.5], bounds=2 * [bounds or (-2, 3)], tol=1e-13)
    assert_allclose(found.t, expected.x, atol=1e-5)
    assert found.cost == pytest.approx(expected.fun, abs=1e-10)
    assert (found.at_bound == np.isin(expected.x, bounds or (-2, 3))).all()


def test_scaled_geodesic_is_convex_and_ignores_units(definite):
    A, B, S = definite(5), definite(5), definite(5)
    found = cg.GeodesicFamily([A, B], scale=True).project([S, 1e12 * S], "likelihood")
    assert found.optimality == "global"
    assert_allclose(found.t[1] - found.t[0], [0, np.log(1e12)], atol=1e-8)
    assert np.trace(np.linalg.solve(found.covariance[0], S)) == pytest.approx(5)
    assert cg.GeodesicFamily([A, B]).project(S).t == pytest.approx([cg.Geodesic(A, B).project(S).t])


def test_projection_near_last_anchor_converges(definite, noise):
    held = 0
    for _ in range(10):
        anchors = [definite(3) for _ in range(3)]
        rows = np.linalg.cholesky(anchors[2]) @ noise(3, 100)
        S = rows @ rows.conj().T / 100
        found = cg.GeodesicFamily(anchors).project(S, "likelihood")
        assert found.cost <= objective(anchors[2], S)
        assert found.at_bound.tolist() == [found.t[0] in (-2, 3), False]
        held += found.at_bound[0]
    assert held > 0
    assert cg.GeodesicFamily(anchors).project(anchors[2]).cost < 1e-6


def test_bounds_override_inner_limits():
    anchors = [np.eye(3), np.diag([2, 1, 1]), np.diag([1, 2, 1])]
    S = chain(anchors, [5, 0.5])
    assert cg.GeodesicFamily(anchors).project(S).t[0] == 3
    assert_allclose(cg.GeodesicFamily(anchors, bounds=(None, 9)).project(S).t, [5, 0.5])


def test_spectral_function_matches_named_criterion(definite):
    family, S = cg.GeodesicFamily([definite(3) for _ in range(3)]), definite(3)
    found = family.project(S, lambda ratios: (np.log(ratios) ** 2).sum(), starts=2)
    assert_allclose(found.t, family.project(S, starts=2).t, atol=1e-6)


def test_ill_conditioned_anchors(definite):
    anchors, t = [definite(5, 1e10) for _ in range(3)], [0.4, 0.3]
    family = cg.GeodesicFamily(anchors)
    for criterion in ("natural", "likelihood"):
        assert_allclose(family.project(family(t), criterion).t, t, atol=1e-5)


def test_derivatives_match_differences(definite):
    A, B, C, D, S = (definite(4) for _ in range(5))
    for family in (cg.Geodesic(A, B), cg.GeodesicFamily([cg.Geodesic(A, B), cg.Geodesic(C, D)], scale=True)):
        fit = cg.fit(cov=S, structure=family, starts=2)
        t, steps = fit.parameters, 1e-4 * np.eye(len(fit.parameters))
        likelihood = fit._estimate.minimum.problem.program.objective

        def evaluate(point, family=family):
            return family(point).reshape(4, 4)

        differences = [(evaluate(t + h) - evaluate(t - h)) / 2e-4 for h in steps]
        assert_allclose(fit._estimate.constrained.model.compute_jacobian(t), differences, atol=1e-6)
        second_differences = [
            [sum(a * b * objective(evaluate(t + a * h + b * k), S) for a in (-1, 1) for b in (-1, 1)) for h in steps]
            for k in steps
        ]
        assert_allclose(likelihood.compute_derivatives(t)[1], np.array(second_differences) / 4e-8, atol=1e-3)
        assert fit.objective == pytest.approx(objective(fit.covariance, S))


def test_likelihood_without_maximum_is_named():
    family = cg.GeodesicFamily([np.eye(2), np.diag([1, 2])], scale=True)
    with pytest.raises(cg.UnboundedError, match="singular"):
        family.project(np.diag([1, 0]), "likelihood")


def test_redundant_anchors_are_named(definite):
    A, B, S = definite(3), definite(3), definite(3)
    for anchors, name in (
        ([A, A, B], "t1"),
        ([A, B, cg.Geodesic(A, B)(0.9)], "t2"),
        ([A, 2 * A], "log_scale"),
    ):
        with pytest.raises(cg.InputError, match=f"{name} is not identified"):
            cg.GeodesicFamily(anchors, scale=True).project(S)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: cg.GeodesicFamily([np.eye(2)]), "two anchors"),
        (lambda: cg.GeodesicFamily(3), "list of matrices"),
        (lambda: cg.GeodesicFamily([np.eye(2), np.eye(3)]), "one size"),
        (lambda: cg.GeodesicFamily([np.eye(2), np.ones((2, 2))]), "anchor 1 has rank 1"),
        (lambda: cg.GeodesicFamily([np.eye(2), 2 * np.eye(2)])([1, 2]), "shape"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(cg.InputError, match=cause):
        call()
