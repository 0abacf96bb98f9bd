"""Error bounds for a projection."""

import numpy as np
import pytest

import conegauss as cg


def sample_covariances(noise, covariance, n, count, centre=True):
    rows = noise(count, n, len(covariance)) @ np.linalg.cholesky(covariance).T
    rows -= centre * rows.mean(axis=1, keepdims=True)
    return rows.mT @ rows.conj() / n


@pytest.mark.parametrize("criterion", ["natural", "likelihood", "reverse_kl", "hellinger"])
@pytest.mark.parametrize(("n", "centred"), [(8, False), (8, True), (200, False)])
def test_intervals_cover(noise, definite, criterion, n, centred):
    curve = cg.Geodesic(definite(4), 3 * definite(4))
    found = curve.project(sample_covariances(noise, curve(0.7), n, 2000, not centred), criterion)
    lower, upper = found.confidence_interval(n, assume_centered=centred).T
    assert 0.93 <= np.mean((lower <= 0.7) & (upper >= 0.7)) <= 0.97
    assert found.standard_error(n, assume_centered=centred) == pytest.approx(found.t.std(), rel=0.08)


def test_intervals_cover_with_fewer_samples_than_variables(noise, definite):
    curve = cg.Geodesic(definite(12), 3 * definite(12))
    found = curve.project(sample_covariances(noise, curve(0.2), 4, 2000), "likelihood")
    lower, upper = found.confidence_interval(4).T
    assert 0.93 <= np.mean((lower <= 0.2) & (upper >= 0.2)) <= 0.97


def test_interval_stays_within_bounds():
    found = cg.Geodesic(np.eye(2), np.diag([2, 5]), bounds=(0, 1)).project(np.diag([3, 9]))
    lower, upper = found.confidence_interval(100)
    assert 0.7 < lower < upper == 1


def test_bad_input_names_its_cause():
    found = cg.Geodesic(np.eye(3), np.diag([2, 5, 1])).project(np.eye(3))
    for arguments, cause in (((3,), "at least 4"), ((9, 95), "level"), ((9, 0.9999), "raise draws")):
        with pytest.raises(cg.InputError, match=cause):
            found.confidence_interval(*arguments)
