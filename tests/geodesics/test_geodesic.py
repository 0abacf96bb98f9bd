"""The distance, the curve, and projection onto it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.linalg import inv
from numpy.testing import assert_allclose
from pyriemann.geometry.distance import distance_riemann
from pyriemann.geometry.geodesic import geodesic_riemann
from reference import entry_error, objective
from scipy.linalg import eigvalsh
from scipy.optimize import minimize_scalar

import conegauss as cg

A, B, S = np.array([[2.0, 1], [1, 2]]), np.diag([1.0, 9]), np.array([[3.0, -1], [-1, 4]])
CRITERIA = ["natural", "likelihood", "reverse_kl", "hellinger"]
each_criterion = pytest.mark.parametrize("criterion", CRITERIA)


def textbook_cost(covariance, sample, criterion):
    ratios, freedom = eigvalsh(covariance, sample), 1 + np.iscomplexobj(sample)
    overlap = np.prod(np.sqrt(2) * ratios**0.25 / np.sqrt(1 + ratios)) ** freedom
    return {
        "natural": distance_riemann(covariance, sample),
        "likelihood": objective(covariance, sample),
        "reverse_kl": (ratios - np.log(ratios) - 1).sum() * freedom / 2,
        "hellinger": np.sqrt(1 - overlap),
    }[criterion]


def test_known_answers():
    assert cg.distance(A, B) == pytest.approx(1.95974563, abs=1e-8)
    found = [cg.Geodesic(A, B).project(S, criterion).t for criterion in CRITERIA[:3]]
    assert_allclose(found, [0.52895624, 0.56651368, 0.48978941], atol=1e-8, rtol=0)


@pytest.mark.parametrize("d", [1, 3, 25])
def test_distance_and_curve_agree_with_pyriemann(definite, d):
    A, B = definite(d), definite(d)
    curve, times = cg.Geodesic(A, B), [-1.5, 0.0, 0.3, 1.0, 2.0]
    assert_allclose([cg.distance(A, B), curve.length], distance_riemann(A, B), rtol=1e-11)
    for t, matrix in zip(times, curve(times), strict=True):
        assert entry_error(matrix, geodesic_riemann(A, B, t)) < 1e-10
        assert (matrix == matrix.conj().T).all()


@each_criterion
@pytest.mark.parametrize("d", [2, 7])
def test_projection_agrees_with_scalar_minimiser(definite, criterion, d):
    A, B, S = definite(d), definite(d), definite(d)
    curve = cg.Geodesic(A, B)
    expected = minimize_scalar(lambda t: textbook_cost(geodesic_riemann(A, B, float(t)), S, criterion))
    found = curve.project(S, criterion)
    assert found.t == pytest.approx(expected.x, abs=1e-6)
    assert found.cost == pytest.approx(expected.fun, abs=1e-11)
    assert found.optimality == "global"
    assert curve.cost(S, 1, criterion) == pytest.approx(textbook_cost(B, S, criterion))


@pytest.mark.parametrize("d", [2, 4, 9])
def test_invariance_under_congruence_and_inversion(definite, noise, d):
    matrices, Z = np.array([definite(d) for _ in range(3)]), noise(d, d)
    moved, inverted = Z @ matrices @ Z.conj().T, inv(matrices)

    def nearest(triple, criterion):
        return cg.Geodesic(*triple[:2]).project(triple[2], criterion).t

    assert_allclose([cg.distance(*moved[:2]), cg.distance(*inverted[:2])], cg.distance(*matrices[:2]))
    # Inversion swaps the two directions of the Kullback–Leibler divergence.
    for criterion, dual in zip(CRITERIA, ["natural", "reverse_kl", "likelihood", "hellinger"], strict=True):
        t = nearest(matrices, criterion)
        assert_allclose([nearest(moved, criterion), nearest(inverted, dual)], t, atol=1e-8)
        assert nearest(matrices[[1, 0, 2]], criterion) == pytest.approx(1 - t, abs=1e-8)


@each_criterion
def test_minimum_is_unique_and_projection_is_idempotent(definite, criterion):
    for d in (2, 3, 6):
        curve, S = cg.Geodesic(definite(d), definite(d)), definite(d)
        found = curve.project(S, criterion)
        for side in (-1, 1):
            assert (np.diff(curve.cost(S, found.t + side * np.linspace(0, 2, 30), criterion)) > 0).all()
        assert curve.project(found.covariance, criterion).t == pytest.approx(found.t, abs=1e-10)


@each_criterion
@pytest.mark.parametrize("equal_determinants", [False, True])
def test_all_criteria_agree_on_curve(definite, criterion, equal_determinants):
    A, B = definite(4), definite(4)
    if equal_determinants:
        B *= np.linalg.det(A @ inv(B)).real ** 0.25
    times = [-2.0, 0.0, 0.37, 1.0, 3.0]
    stack = [geodesic_riemann(A, B, t) for t in times]
    assert_allclose(cg.Geodesic(A, B).project(stack, criterion).t, times, atol=1e-8)


@pytest.mark.parametrize("ratio", [1e-8, 1.001, 7])
def test_proportional_anchors_have_closed_forms(definite, ratio):
    A, S = definite(4), definite(4)
    curve, ratios = cg.Geodesic(A, ratio * A), eigvalsh(S, A)
    means = np.log(ratios).mean(), np.log(ratios.mean()), -np.log((1 / ratios).mean())
    assert_allclose([curve.project(S, criterion).t for criterion in CRITERIA[:3]], means / np.log(ratio))


@each_criterion
@pytest.mark.parametrize("condition", [None, 1e10])
def test_equal_anchors_are_named(definite, criterion, condition):
    A = definite(5, condition)
    curve = cg.Geodesic(A, A * 3 / 3)
    assert cg.distance(A, A) == curve.length == 0
    assert entry_error(curve(5), A) < 1e-12
    with pytest.raises(cg.InputError, match="A and B are equal"):
        curve.project(definite(5), criterion)


@each_criterion
def test_accuracy_with_ill_conditioned_anchors(definite, criterion):
    matrices = np.array([definite(6) for _ in range(3)])
    expected = cg.Geodesic(*matrices[:2]).project(matrices[2], criterion).t
    rotated, units = np.linalg.cholesky(definite(6, 1e10)), np.diag(np.geomspace(1e-40, 1e40, 6))
    for Z, tolerance in ((rotated, 1e-5), (units, 1e-10)):
        A, B, S = Z @ matrices @ Z.conj().T
        assert cg.Geodesic(A, B).project(S, criterion).t == pytest.approx(expected, abs=tolerance)


@each_criterion
def test_anchors_ill_conditioned_in_different_directions(definite, criterion):
    A, B = definite(6, 1e10), definite(6, 1e10)
    curve = cg.Geodesic(A, B)
    assert max(entry_error(curve(0), A), entry_error(curve(1), B)) < 1e-5
    exact = np.linalg.norm(np.log(np.geomspace(1, 1e20, 6)))
    assert cg.distance(A, (inv(A) + inv(A).conj().T) / 2) == pytest.approx(exact, rel=1e-6)
    assert_allclose(curve.project(curve([0, 0.3, 1]), criterion).t, [0, 0.3, 1], atol=1e-6)
    S = definite(6)
    found = curve.project(S, criterion)
    assert (curve.cost(S, found.t + np.array([-1e-2, 1e-2]), criterion) >= found.cost).all()


@each_criterion
def test_projection_converges_from_distant_start(criterion):
    curve = cg.Geodesic(A, 2 * A)
    shift = curve.project(2.0**200 * S, criterion).t - curve.project(S, criterion).t
    assert shift == pytest.approx(200, abs=1e-8)


@pytest.mark.parametrize("criterion", [*CRITERIA, lambda ratios: (np.log(ratios) ** 4).sum()])
def test_stacks_and_bounds(definite, criterion):
    A, B = definite(3), definite(3)
    stack = np.reshape([definite(3) for _ in range(12)], (4, 3, 3, 3))
    free = np.array([[cg.Geodesic(A, B).project(S, criterion).t for S in row] for row in stack])
    lower, upper = np.quantile(free, [0.3, 0.7])
    curve = cg.Geodesic(A, B, bounds=(lower, upper))
    found = curve.project(stack, criterion)
    assert_allclose(found.t, free.clip(lower, upper), atol=1e-6)
    assert (found.at_bound == ((free < lower) | (free > upper))).all()
    assert found.covariance.shape == stack.shape
    assert_allclose(found.cost.ravel(), curve.cost(stack, found.t, criterion).reshape(12, 12).diagonal())
    assert_allclose(cg.distance(stack, A), [[distance_riemann(S, A) for S in row] for row in stack])


def test_spectral_function_receives_eigenvalues_of_ratio():
    curve = cg.Geodesic(A, B)
    found = curve.project(S, lambda ratios: (ratios - np.log(ratios)).sum())
    assert found.t == pytest.approx(0.48978941, abs=1e-7)
    assert found.optimality == "local"


def test_spectral_function_with_two_minima():
    def dips(ratios):
        return min(np.log(ratios[0]) ** 2, (np.log(ratios[0]) - 5) ** 2 - 1)

    assert cg.Geodesic([[1]], [[np.e]]).project([[1]], dips).t == pytest.approx(5, abs=1e-6)


def test_singular_samples(definite, noise):
    A, B, rows = definite(5), definite(5), noise(5, 2)
    curve, S = cg.Geodesic(A, B), rows @ rows.conj().T / 2
    expected = minimize_scalar(lambda t: objective(geodesic_riemann(A, B, float(t)), S)).x
    assert curve.project(S, "likelihood").t == pytest.approx(expected, abs=1e-6)
    with pytest.raises(cg.InputError, match=r"S\[1\] has rank 2 of 5.*likelihood"):
        curve.project([A, S])


def test_likelihood_without_maximum_is_named():
    anchors, S = (np.eye(2), np.diag([1, 0.5])), np.diag([1, 0])
    with pytest.raises(cg.UnboundedError, match="an upper bound"):
        cg.Geodesic(*anchors).project(S, "likelihood")
    assert cg.Geodesic(*anchors, bounds=(None, 3)).project(S, "likelihood").t == 3


def test_data_frames_are_matched_by_label():
    a, b, s = (pd.DataFrame(matrix, index=["x", "y"], columns=["x", "y"]) for matrix in (A, B, S))
    curve = cg.Geodesic(a, b.iloc[::-1, ::-1])
    assert cg.distance(a, b.iloc[::-1]) == pytest.approx(1.95974563)
    assert curve.project(s.iloc[::-1, ::-1]).t == pytest.approx(0.52895624)
    assert_allclose(curve.project([s, s.iloc[::-1, ::-1]]).t, 0.52895624)
    with pytest.raises(cg.InputError, match="labelled 'z', 'y'"):
        curve.project(s.rename(index={"x": "z"}, columns={"x": "z"}))


def test_input_is_not_modified_and_results_pickle():
    first, sample = A.copy(), S.copy()
    curve = cg.Geodesic(first, B)
    first[:] = 0
    found = pickle.loads(pickle.dumps(curve.project(sample)))
    assert (sample == S).all()
    assert_allclose(found.covariance, geodesic_riemann(A, B, 0.52895624), rtol=1e-7)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: cg.Geodesic([[1, 2], [2, 1]], B), "eigenvalue -1"),
        (lambda: cg.Geodesic(A, np.ones((2, 2))), "B has rank 1 of 2.*WassersteinGeodesic"),
        (lambda: cg.Geodesic(A, [[1, 0.5], [0, 1]]), "not symmetric"),
        (lambda: cg.Geodesic(A, np.eye(3)), "3 variables"),
        (lambda: cg.Geodesic(A, B, bounds=(1, 0)), "swap or widen"),
        (lambda: cg.Geodesic(A, B, bounds=1), "lower, upper"),
        (lambda: cg.Geodesic(A, B)(1e4), "range of floats"),
        (lambda: cg.Geodesic(A, B)(np.nan), "NaN"),
        (lambda: cg.Geodesic(A, B)(1j), "must be real"),
        (lambda: cg.Geodesic(np.eye(500), 2 * np.eye(500))(np.zeros(10**5)), "GB"),
        (lambda: cg.Geodesic(A, B).project(S, "euclid"), "choose from"),
        (lambda: cg.Geodesic(A, B).project(S, np.log), "one real number"),
        (lambda: cg.Geodesic(A, B).project(S, lambda ratios: 1), "singles out no t"),
        (lambda: cg.Geodesic(A, B).project(S, lambda ratios: np.log(ratios).sum()), "still falling"),
        (lambda: cg.Geodesic(A, B).project([[1, 2], [2, 1]], "likelihood"), "eigenvalue -1"),
        (lambda: cg.fit(cov=A, structure=cg.Geodesic(A, B) & cg.Toeplitz()), "intersected only with"),
        (lambda: cg.fit(cov=A, structure=cg.Toeplitz() & cg.Geodesic(A, B)), "intersected only with"),
        (lambda: cg.distance(A, np.eye(3)), "must match"),
        (lambda: cg.distance(np.eye(2), np.diag([1e-20, 1e20])), "cannot resolve"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(cg.ConegaussError, match=cause):
        call()
