"""Low-rank geodesics in factor form."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pyriemann.geometry.distance import distance_wasserstein
from pyriemann.geometry.geodesic import geodesic_wasserstein

import conegauss as cg


def gram(factor):
    return factor @ factor.conj().T


def test_known_midpoint():
    curve = cg.WassersteinGeodesic([[1], [0]], [[-1], [1]])
    assert_allclose(curve(0.5), [[1, -0.5], [-0.5, 0.25]])


def test_full_rank_agrees_with_pyriemann(definite):
    A, B, S = definite(4), definite(4), definite(4)
    curve = cg.WassersteinGeodesic.from_matrices(A, B)
    assert_allclose(curve(0.3), geodesic_wasserstein(A, B, 0.3))
    assert curve.length == pytest.approx(distance_wasserstein(A, B))
    found = curve.project(S)
    assert found.cost == pytest.approx(distance_wasserstein(found.covariance, S))


def test_curve_depends_only_on_matrices(noise):
    Y1, Y2, rotation = noise(7, 3), noise(7, 3), np.linalg.qr(noise(3, 3))[0]
    curve = cg.WassersteinGeodesic(Y1, Y2)
    assert_allclose(curve([0, 1]), [gram(Y1), gram(Y2)])
    assert_allclose(cg.WassersteinGeodesic(Y1 @ rotation, -Y2)(0.3), curve(0.3))
    assert_allclose(cg.WassersteinGeodesic.from_matrices(gram(Y1), gram(Y2))(0.3), curve(0.3))
    times = [-0.5, 0, 0.3, 1, 1.5]
    for found in (curve.project(curve(times)), curve.project(factor=curve.factor(times))):
        assert_allclose(found.t, times, atol=1e-9)
        assert found.cost.max() < 1e-9


@pytest.mark.parametrize("bounds", [None, (0, 1)])
def test_projection_is_no_worse_than_fine_grid(noise, bounds):
    grid = np.linspace(*(bounds or (-8, 8)), 1001)
    for d, rank, other in 5 * [(2, 1, 1), (3, 2, 1), (4, 2, 6)]:
        curve, X = cg.WassersteinGeodesic(noise(d, rank), noise(d, rank), bounds), noise(d, other)
        found = curve.project(factor=X)
        Y = curve.factor([found.t, *grid])
        overlaps = np.linalg.norm(X.conj().T @ Y, "nuc", axis=(1, 2))
        squares = np.linalg.norm(X) ** 2 + np.linalg.norm(Y, axis=(1, 2)) ** 2 - 2 * overlaps
        assert found.cost**2 == pytest.approx(squares[0])
        assert squares[0] <= squares.min() + 1e-12
        assert grid[0] <= found.t <= grid[-1] or not bounds


def test_memory_is_linear_in_dimension(noise):
    Y1, Y2 = noise(50_000, 3), noise(50_000, 3)
    curve = cg.WassersteinGeodesic(Y1, Y2)
    curve.project(factor=Y1)
    tracemalloc.start()
    found = cg.WassersteinGeodesic(Y1, Y2).project(factor=curve.factor(0.25))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.t == pytest.approx(0.25)
    assert peak < 30 * Y1.nbytes
    with pytest.raises(cg.InputError, match=r"factor\(t\)"):
        _ = found.covariance


def test_factors_are_matched_by_row_label():
    Y1, Y2 = pd.DataFrame({"f": [1, 0]}, ["x", "y"]), pd.DataFrame({"f": [1, -1]}, ["y", "x"])
    curve = cg.WassersteinGeodesic(Y1, Y2)
    assert_allclose(curve(0.5), [[1, -0.5], [-0.5, 0.25]])
    assert curve.project(factor=Y2).t == pytest.approx(1)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: cg.WassersteinGeodesic([1, 0], [0, 1]), "several geodesics"),
        (lambda: cg.WassersteinGeodesic([1, 0], [1, 1, 1]), "share a shape"),
        (lambda: cg.WassersteinGeodesic(np.ones((3, 2)), np.eye(3, 2)), "2 columns but rank 1"),
        (lambda: cg.WassersteinGeodesic(np.eye(2), np.eye(2) + 1), "from_matrices"),
        (lambda: cg.WassersteinGeodesic.from_matrices(np.eye(2), np.ones((2, 2))), "rank 2 and B has rank 1"),
        (lambda: cg.WassersteinGeodesic([1, 2], [-1, -2]).project(np.eye(2)), "anchors are equal"),
        (lambda: cg.WassersteinGeodesic([1, 2], [1, 1]).project(), "either"),
        (lambda: cg.WassersteinGeodesic([1, 2], [1, 1]).project(factor=[1, 2, 3]), "one row for each"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(cg.InputError, match=cause):
        call()
