"""The approximations as scalar functions, against formulas written out here."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.spatial import ConvexHull

from conegauss import InputError, Rational, Segments

KINDS = ["linear", "cubic", "alternate", "hybrid"]
FORMS = [
    *(Segments(kind, error=error) for kind in KINDS for error in ("absolute", "relative")),
    *(Segments(kind, epsilon=0.1, count=12) for kind in KINDS),
    Segments(delta=1e-6, epsilon=1e-3, mu=0.3),
    Rational(),
    Rational(tolerance=1e-9, lower=0.5),
    Rational(tolerance=1e-3, lower=1e-8),
]


def f(x):
    return np.log(x) + 1 / x


def piece(form, low, high, x):
    """One segment as chapter 3 of the report defines it."""
    if form.kind == "cubic":
        nodes = low + (high - low) * np.array([0, 0.25, 0.75, 1])
        return np.polynomial.Polynomial.fit(nodes, f(nodes), 3)(x)
    if form.kind == "alternate" or (form.kind == "hybrid" and high <= form.mu):
        return 1 / x + np.interp(x, [low, high], np.log([low, high]))
    return np.interp(x, [low, high], [f(low), f(high)])


@pytest.mark.parametrize("form", FORMS, ids=repr)
def test_error_bound_is_valid_and_tight(form):
    x = np.geomspace(*form.domain, 4001)
    error = np.abs(form(x) - f(x)) / (f(x) if form.error == "relative" else 1)
    assert form.error_bound / 3 < error.max() <= form.error_bound
    if isinstance(form, Rational):
        assert form.error_bound <= form.tolerance
    elif form.count is None:
        assert form.error_bound <= form.delta


@pytest.mark.parametrize("form", FORMS, ids=repr)
def test_form_is_convex_with_minimum_at_one_and_affine_above_two(form):
    lower = form.domain[0]
    x = np.linspace(max(lower, 0.05), 3, 600)
    assert np.diff(form(x), 2).min() > -1e-12
    assert form(1.0) <= form([0.99, 1.01]).min()
    assert form(40.0) - form(2.0) == pytest.approx(38 / 4)
    assert form(0.99 * lower) == np.inf


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "settings",
    [
        {"delta": 0.6, "epsilon": 0.2, "mu": 1},
        {"delta": 0.02, "epsilon": 0.05, "mu": 0.3},
        {"delta": 0.05, "epsilon": 0.02, "mu": 1.5, "error": "relative"},
        {"epsilon": 0.05, "mu": 0.5, "count": 3},
    ],
    ids=str,
)
def test_segments_are_convex_envelope_of_their_pieces(kind, settings):
    form = Segments(kind, **settings)
    points = [
        np.column_stack([x := np.geomspace(low, high, 10_000), piece(form, low, high, x)])
        for low, high in pairwise(form.waypoints)
    ]
    points = np.vstack(points)
    on_the_ray = [4, 1 + (points @ [-1 / 4, 1]).min()]
    points = np.vstack([points, on_the_ray])
    a, b, c = ConvexHull(points).equations.T
    x = np.geomspace(form.epsilon, 3, 200)
    below = b < -1e-9
    envelope = (-(np.outer(x, a[below]) + c[below]) / b[below]).max(axis=1)
    np.testing.assert_allclose(form(x), envelope, atol=1e-6, rtol=1e-6)


def test_chords_lie_above_and_alternate_pieces_below():
    x = np.geomspace(0.1, 2, 500)
    assert (Segments("linear", epsilon=0.1)(x) >= f(x) - 1e-14).all()
    assert (Segments("alternate")(x) <= f(x) + 1e-14).all()


@pytest.mark.parametrize("delta", [1e-3, 1e-5])
def test_adaptive_waypoint_count_is_near_minimal(delta):
    # A chord of log x from a to b has the error log²(b/a)/8, to leading order.
    fewest = np.log(2 / 1e-5) / np.sqrt(8 * delta)
    assert len(Segments("alternate", delta).waypoints) - 1 == pytest.approx(fewest, rel=0.02)


def test_uniform_waypoints_have_larger_error_than_adaptive():
    adaptive = Segments("linear", delta=0.01, epsilon=0.1)
    even = Segments("linear", epsilon=0.1, count=len(adaptive.waypoints) - 1)
    assert np.ptp(np.diff(even.waypoints)) < 0.01
    assert even.error_bound > 10 * adaptive.error_bound


def test_defaults_are_those_of_report():
    assert Segments() == Segments("hybrid", delta=5e-4, epsilon=1e-5, mu=1e-2, error="absolute")


@pytest.mark.parametrize("tolerance", [1, 1e-4, 1e-10])
@pytest.mark.parametrize("lower", [1, 0.7, 0.05, 1e-4, 1e-8])
def test_rational_form_exists_over_whole_range_of_settings(tolerance, lower):
    form, x = Rational(tolerance, lower), np.geomspace(lower, 2, 5000)
    assert np.abs(form(x) / f(x) - 1).max() <= tolerance


@pytest.mark.parametrize(
    "settings",
    [{"kind": "linear", "delta": 1e-8}, {"kind": "linear", "epsilon": 1e-9}, {"delta": 1e-13}],
    ids=str,
)
def test_piece_count_limit_raises_with_alternative(settings):
    with pytest.raises(InputError, match=r"Rational\(\)"):
        Segments(**settings).describe()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Segments("taylor"), "kind must be one of"),
        (lambda: Segments(error="snr"), "error must be one of"),
        (lambda: Segments(delta=0), "delta"),
        (lambda: Segments(delta=np.nan), "delta"),
        (lambda: Segments(epsilon=2), "epsilon"),
        (lambda: Segments(mu="small"), "mu"),
        (lambda: Segments(count=2.5), "count"),
        (lambda: Segments(count=10**7), r"count.*Rational\(\)"),
        (lambda: Rational(tolerance=-1), "tolerance"),
        (lambda: Rational(lower=0), "lower"),
        (lambda: Rational()(1j), "real"),
    ],
)
def test_invalid_setting_is_named(make, cause):
    with pytest.raises(InputError, match=cause):
        make()
