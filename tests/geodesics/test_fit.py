"""Geodesic families through `fit`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pyriemann.geometry.geodesic import geodesic_riemann
from reference import draw, objective
from scipy import stats
from scipy.linalg import eigvalsh
from scipy.optimize import minimize, minimize_scalar

import conegauss as cg

A, B, S = np.array([[2.0, 1], [1, 2]]), np.diag([1.0, 9]), np.array([[3.0, -1], [-1, 4]])


def test_known_answer():
    fit = cg.fit(cov=S, n=50, structure=cg.Geodesic(A, B))
    assert fit.parameters == pytest.approx([0.56651368], abs=1e-8)
    assert (list(fit.parameter_names), fit.optimality) == (["t"], "global")
    assert fit.objective == pytest.approx(objective(fit.covariance, S))
    assert fit.likelihood_ratio.df == 2


def test_likelihood_and_standard_error(definite):
    A, B = definite(4), definite(4)
    freedom, data = 1 + np.iscomplexobj(A), draw(geodesic_riemann(A, B, 0.3), 60)
    fit = cg.fit(data, cg.Geodesic(A, B), assume_centered=True)
    best = minimize_scalar(lambda t: objective(geodesic_riemann(A, B, float(t)), data.T @ data.conj() / 60))
    assert fit.parameters == pytest.approx([best.x], abs=1e-6)
    assert fit.log_likelihood == pytest.approx(-30 * freedom * (best.fun + 4 * np.log(2 * np.pi / freedom)))
    # The information per sample is half the squared length, or all of it for complex data.
    assert fit.parameter_standard_errors == pytest.approx([(30 * freedom) ** -0.5 / cg.distance(A, B)])


def test_intervals_cover(definite):
    curve = cg.Geodesic(definite(5), definite(5))
    samples = draw(curve(0.4), 1000 * 60).reshape(1000, 60, 5)
    lower, upper = np.array([cg.fit(data, curve).confidence_intervals()[0] for data in samples]).T
    assert 0.93 <= np.mean((lower <= 0.4) & (upper >= 0.4)) <= 0.97


def test_geodesic_is_compared_with_linear_structures(definite):
    curve = cg.Geodesic(definite(4), definite(4))
    data = draw(curve(0.4), 200)
    fits = [cg.fit(data, structure) for structure in (curve, cg.Toeplitz(), cg.Unstructured())]
    assert fits[0].bic < min(fits[1].bic, fits[2].bic)
    assert len(cg.compare(fits)) == 3


def test_family_with_scale():
    family = cg.GeodesicFamily([np.eye(3), np.diag([1, 2, 5]), np.eye(3) + 1], scale=True)
    data = draw(family([0.4, 0.5, 3]), 5000)
    fit = cg.fit(data, family)
    assert (np.abs(fit.parameters - [0.4, 0.5, 3]) < 3 * fit.parameter_standard_errors).all()
    density = stats.multivariate_normal(data.mean(axis=0), family(fit.parameters))
    assert fit.log_likelihood == pytest.approx(density.logpdf(data).sum())


def test_bounds_and_singular_samples():
    assert cg.fit(cov=S, structure=cg.Geodesic(A, B, bounds=(0, 0.25))).parameters == [0.25]
    fit = cg.fit([[1, 2]], cg.Geodesic(A, B), assume_centered=True)
    best = minimize_scalar(lambda t: objective(geodesic_riemann(A, B, float(t)), np.outer([1, 2], [1, 2])))
    assert fit.parameters == pytest.approx([best.x], abs=1e-6)


@pytest.mark.parametrize("make", [cg.Geodesic, lambda *anchors: cg.GeodesicFamily(anchors, scale=True)])
def test_anchors_follow_labels_of_data(definite, make):
    anchors, names, order = [definite(3), definite(3)], list("xyz"), [1, 2, 0]
    data = draw(definite(3), 30)
    expected = cg.fit(data, make(*anchors))
    family = make(*(pd.DataFrame(anchor, names, names) for anchor in anchors))
    fit = cg.fit(pd.DataFrame(data, columns=names).iloc[:, order], family)
    assert_allclose(fit.covariance, expected.covariance[np.ix_(order, order)])
    assert_allclose(cg.fit(data, family).covariance, expected.covariance)
    with pytest.raises(cg.InputError, match="labelled 'x', 'y', 'z'"):
        cg.fit(data, family, labels="abc")


def test_ball_around_estimate_constrains_structured_fit():
    centre, radius = cg.fit(cov=S, structure=cg.Geodesic(A, np.diag([3, 4]))).covariance, 0.25

    def ball(C):
        return [C >> np.exp(-radius) * centre, C << np.exp(radius) * centre]

    def slack(row):
        return radius - np.abs(np.log(eigvalsh([row, row[::-1]], centre)))

    assert slack(cg.fit(cov=S, structure=cg.CompoundSymmetry()).covariance[0]).min() < 0
    fit = cg.fit(cov=S, structure=cg.Toeplitz(), constraints=ball)
    expected = minimize(
        lambda row: objective(np.array([row, row[::-1]]), S),
        [centre.trace() / 2, centre[0, 1]],
        constraints={"type": "ineq", "fun": slack},
        tol=1e-12,
    )
    assert_allclose(fit.covariance[0], expected.x, atol=1e-5)
    assert slack(fit.covariance[0]).min() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("structure", "options", "cause"),
    [
        (cg.Geodesic(np.eye(3), 2 * np.eye(3)), {}, "3 variables, but the data have 2"),
        (cg.Geodesic(A, [[2, 1j], [-1j, 2]]), {}, "anchors are complex"),
        (cg.Geodesic(A, A), {}, "A and B are equal"),
        (cg.WassersteinGeodesic([1, 0], [1, 1]), {}, "project"),
    ],
)
def test_invalid_fit_names_cause(structure, options, cause):
    with pytest.raises(cg.InputError, match=cause):
        cg.fit(cov=S, n=50, structure=structure, **options)


@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize("anchor_count", [2, 3])
def test_missing_values_and_design_match_general_minimiser(definite, anchor_count, reml):
    anchors, rng = [definite(4) for _ in range(anchor_count)], np.random.default_rng(0)
    family = cg.Geodesic(*anchors) if anchor_count == 2 else cg.GeodesicFamily(anchors)
    design = rng.standard_normal((40, 4, 2))
    data = draw(family([0.4, 0.3][: anchor_count - 1]).reshape(4, 4), 40) + design @ [1, -2]
    data[rng.random(data.shape) < 0.15] = np.nan
    observed = ~np.isnan(data).ravel()

    def evaluate(t):
        factor = np.linalg.cholesky(np.kron(np.eye(40), family(t).reshape(4, 4))[np.ix_(observed, observed)])
        X, y = (np.linalg.solve(factor, part[observed]) for part in (design.reshape(-1, 2), data.ravel()))
        log_det = 2 * np.log(factor.diagonal().real).sum() + reml * np.linalg.slogdet(X.conj().T @ X)[1]
        return (log_det + np.linalg.lstsq(X, y)[1][0]) / 40

    fit, expected = cg.fit(data, family, design=design, reml=reml), minimize(evaluate, [0.4, 0.3][: anchor_count - 1])
    assert fit.objective == pytest.approx(expected.fun, abs=1e-8) and fit.optimality == "local"
    assert_allclose(fit.parameters, expected.x, atol=1e-3)
    assert fit.certificate.stationarity < 1e-7 and fit.parameter_standard_errors.min() > 0


def test_affine_proofs_and_programs_do_not_apply():
    family = cg.GeodesicFamily([np.eye(2), A, B])
    fit = cg.fit(cov=family([0.3, 0.4]), structure=family)
    assert fit.optimality == "local" and fit.certificate.starts >= 8
    for solve in (cg.compile, lambda **arguments: cg.fit(**arguments, approximation=cg.Rational())):
        with pytest.raises(cg.InputError, match="not a linear structure"):
            solve(cov=S, structure=family)
