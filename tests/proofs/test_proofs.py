"""The proofs through `fit`."""

import io
import pickle
import sys

import numpy as np
import pytest
from reference import draw, load_case
from scipy import linalg

import conegauss as cg
from conegauss.proofs import branch_and_bound
from conegauss.search import proving


@pytest.mark.parametrize(
    "name", ["correlation_bounds_democracy", "pattern_marks", "pattern_scaled_states", "toeplitz_banded_nile"]
)
def test_spectral_proof_replaces_the_restarts(name):
    fit = cg.fit(**load_case(name)[1])
    certificate = fit.certificate
    assert (fit.optimality, certificate.proof, certificate.starts, certificate.nodes) == ("global", "spectral", 1, 0)
    assert certificate.margin > 0 and 0 <= certificate.gap <= 1e-8 and "margin" in repr(certificate)
    assert fit.lower_bound == pytest.approx(fit.objective - certificate.gap, abs=1e-13)


def test_spectral_proof_is_deferred_where_no_search_runs():
    fit = cg.fit(**load_case("pattern_scaled_states")[1])
    assert fit._estimate.search.spectral_candidate is None
    assert pickle.loads(pickle.dumps(fit)).optimality == fit.optimality == "global"


@pytest.mark.parametrize(
    ("d", "structure", "is_complex"),
    [
        (48, cg.Toeplitz(2), False),
        (20, cg.Toeplitz(2), True),
        (26, cg.Pattern(np.tri(26, k=7) * np.tri(26, k=7).T), False),
    ],
)
def test_spectral_proof_of_large_models(d, structure, is_complex):
    column = np.append([2, 0.5j if is_complex else 0.5, 0.2], np.zeros(d - 3))
    fit = cg.fit(draw(linalg.toeplitz(column), (16 if d != 26 else 8) * d), structure)
    assert fit.certificate.proof == "spectral"


@pytest.mark.parametrize(
    ("name", "proof"),
    [
        ("linear_sleepstudy", "branch and bound"),
        ("linear_offset_bodyweight", "branch and bound"),
        ("correlation_setosa", "branch and bound"),
        ("tree_currencies", "matrix spectral"),
    ],
)
def test_requested_proof_of_real_cases(name, proof):
    case, arguments = load_case(name)
    fit = cg.fit(**arguments, prove=True)
    assert (fit.optimality, fit.certificate.proof) == ("global", proof)
    assert (fit.certificate.nodes > 0) == (proof == "branch and bound")
    assert fit.objective - 1e-8 <= fit.lower_bound <= case["expected"]["objective"] + 1e-9


@pytest.mark.parametrize("index", [1, 7])
def test_worse_minimum_is_not_proved_and_is_improved(index):
    case, arguments = load_case("correlation_setosa")
    worse, best = cg.fit(**arguments).minima[index], case["expected"]["objective"]
    for prove in (False, 1, 50):
        fit = cg.fit(**arguments, initial=worse.covariance, prove=prove)
        assert fit.objective == pytest.approx(worse.objective, abs=1e-9)
        assert fit.optimality == "local" and fit.lower_bound <= best
    fit = cg.fit(**arguments, initial=worse.covariance, prove=True)
    assert fit.optimality == "global" and fit.objective == pytest.approx(best, abs=1e-9)


@pytest.mark.parametrize("covariance", [1e-3, 1e-6, 3e-8, 0.0])
def test_near_ties_are_resolved(covariance):
    # The minima at correlations of about ±0.7 differ by 5.7 times the covariance.
    arguments = {"cov": [[0.25, covariance], [covariance, 0.25]], "structure": cg.Correlation()}
    start, best = [[1, -0.7], [-0.7, 1]], cg.fit(**arguments, starts=8).objective
    assert cg.fit(**arguments, initial=start).optimality == "local" or not covariance
    fit = cg.fit(**arguments, initial=start, prove=True)
    assert fit.optimality == "global" and fit.lower_bound <= best + 1e-13
    assert fit.objective == pytest.approx(best, abs=1e-12)


def test_node_limit_leaves_a_valid_bound_and_is_repeatable():
    arguments = load_case("correlation_setosa")[1] | {"starts": 40}
    fits = [cg.fit(**arguments, prove=limit) for limit in (9, 300, 300)]
    for fit, limit in zip(fits, (9, 300, 300), strict=True):
        assert fit.optimality == "local" and limit - 1 <= fit.certificate.nodes <= limit
        assert (
            fit.certificate.gap == pytest.approx(fit.objective - fit.lower_bound) and "prove=" in fit.certificate.reason
        )
    assert cg.fit(**arguments).lower_bound <= fits[0].lower_bound <= fits[1].lower_bound < fits[1].objective
    assert fits[1].certificate == fits[2].certificate


def test_depth_first_order_past_the_memory_limit_gives_the_same_proof(monkeypatch):
    monkeypatch.setattr(branch_and_bound, "MAX_OPEN_BOX_COUNT", 20)
    monkeypatch.setattr(branch_and_bound, "MAX_BATCH_SIZE", 64)
    certificate = cg.fit(**load_case("linear_offset_bodyweight")[1], prove=5000).certificate
    assert certificate.proof == "branch and bound" and certificate.nodes > 500


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_shown_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(proving, "PROGRESS_DELAY_SECONDS", 0)
    cg.fit(**load_case("linear_sleepstudy")[1], prove=True)
    assert ("proving" in stream.getvalue()) == is_terminal


@pytest.mark.parametrize(
    "kind",
    [
        "design",
        "reml",
        "missing",
        "singular",
        "singular reml",
        "singular bounded",
        "offset",
        "one row",
        "one row reml",
        "full and low rank reml",
    ],
)
def test_requested_proof_with_blocks_and_components(kind, build_arguments):
    arguments = build_arguments(kind, 3)
    fit, best = cg.fit(**arguments, starts=1, prove=True), cg.fit(**arguments, starts=30).objective
    assert fit.optimality == "global" and fit.objective - 1e-8 <= fit.lower_bound <= best + 1e-10


def test_spectral_proof_with_a_design_and_reml():
    rng = np.random.default_rng(0)
    design = np.dstack([np.ones((60, 4)), rng.standard_normal((60, 1)) * np.ones(4)])
    fit = cg.fit(draw(linalg.toeplitz([2, 1, 0.5, 0.2]), 60), cg.Toeplitz(), design=design, reml=True)
    assert fit.certificate.proof == "spectral" and fit.lower_bound == pytest.approx(fit.objective, abs=1e-8)


def test_spectral_proof_with_rare_patterns_of_missing_values():
    data = draw(linalg.toeplitz(0.5 ** np.arange(4)), 200)
    data[np.random.default_rng(0).random(data.shape) < 0.05] = np.nan
    assert cg.fit(data).certificate.proof == "spectral"


def test_spectral_proof_with_operator_constraints():
    data = draw(linalg.toeplitz(0.5 ** np.arange(18)), 130)
    fit = cg.fit(data, cg.Correlation(), constraints=lambda C: [C >> 0.4 * np.eye(18)])
    assert fit._estimate.constrained.operators is not None and fit.certificate.active
    assert fit.certificate.proof == "spectral"


def test_groups_are_proved_one_at_a_time():
    rng = np.random.default_rng(0)
    data, groups = rng.standard_normal((40, 3)) @ rng.standard_normal((3, 3)), np.arange(40) % 2
    fit = cg.fit(data, cg.Toeplitz(), groups=groups, prove=True)
    parts = [cg.fit(data[groups == group], cg.Toeplitz(), prove=True).certificate for group in (0, 1)]
    assert fit.optimality == "global" and fit.certificate.nodes == sum(part.nodes for part in parts) > 0


@pytest.mark.parametrize(
    "options",
    [
        {"penalty": lambda C: -0.01 * C[0, 1]},
        {"constraints": lambda C: [C.correlation()[0, 1] <= 0.9]},
        {"constraints": lambda C: [cg.condition_number(C) <= 50]},
    ],
)
def test_penalties_scalars_and_correlations_get_no_spectral_proof_or_branching(options):
    arguments = {"cov": [[0.25, 0.05], [0.05, 0.25]], "structure": cg.Correlation()}
    fit = cg.fit(**arguments, **options, initial=[[1, -0.6], [-0.6, 1]], prove=True)
    assert fit.optimality == "local" and fit.certificate.nodes == 0
    assert "penalty" in options or fit.lower_bound <= cg.fit(**arguments).objective + 1e-12


def test_single_scale_is_global_for_one_row():
    row = draw(np.eye(6), 1)
    fit = cg.fit(row, cg.Linear([linalg.toeplitz(0.5 ** np.arange(6))]), design=np.ones((1, 6, 1)), reml=True)
    assert fit.certificate.proof == "scale"


def test_redundant_scales_are_one_scale():
    kernel = linalg.toeplitz(0.5 ** np.arange(6))
    fit = cg.fit(draw(kernel, 2), cg.Linear([kernel, 2 * kernel], nonnegative=True), design=np.ones((6, 1)), prove=True)
    assert fit.certificate.proof == "scale"


def test_unbounded_likelihood_is_not_proved():
    # The centred kinship vanishes along the intercept, so under ML the likelihood grows as the noise falls to zero.
    rng = np.random.default_rng(1)
    markers = rng.standard_normal((30, 60))
    kinship = (markers - markers.mean(axis=0)) @ (markers - markers.mean(axis=0)).T / 60
    arguments = {"structure": cg.Linear([kinship, np.eye(30)], nonnegative=True), "design": np.ones((1, 30, 1))}
    row = draw(np.eye(30), 1, seed=4)
    assert cg.fit(row, **arguments, initial=np.eye(30), prove=200).optimality == "local"
    assert cg.fit(row, **arguments, reml=True, prove=500).optimality == "global"


def test_dependent_basis_is_proved():
    case, arguments = load_case("linear_sleepstudy")
    basis = np.array(case["structure"]["basis"])
    fit = cg.fit(**{**arguments, "structure": cg.Linear([*basis, basis[0] + basis[1]])}, prove=True)
    assert fit.optimality == "global" and fit.certificate.not_identified


def test_nothing_is_claimed_where_no_proof_applies():
    data = draw(linalg.toeplitz(0.6 ** np.arange(5)), 4)
    for structure, cause in ((cg.Toeplitz(), "well-conditioned"), (cg.Autoregressive(), "affine")):
        certificate = cg.fit(data, structure, prove=True).certificate
        assert (certificate.optimality, certificate.proof, certificate.gap) == ("local", None, None)
        assert cause in certificate.reason


def test_loose_tolerance_does_not_raise_the_lower_bound():
    case, arguments = load_case("correlation_holzinger")
    assert cg.fit(**arguments, tolerance=1e-2, prove=True).lower_bound <= case["expected"]["objective"] + 1e-9


@pytest.mark.parametrize(
    "options", [{"prove": -1}, {"prove": 2.5}, {"prove": "yes"}, {"prove": True, "approximation": cg.Rational()}]
)
def test_invalid_prove_is_refused(options):
    with pytest.raises(cg.InputError, match="prove"):
        cg.fit(cov=np.eye(2), **options)
