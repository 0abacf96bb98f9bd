"""Seeded problems of each kind that the proofs cover, with wrong models and small samples."""

import numpy as np
import pytest
from reference import draw

import conegauss as cg


def make_wishart(rng, d, rank, is_complex=False):
    factor = rng.standard_normal((d, rank)) + (1j * rng.standard_normal((d, rank)) if is_complex else 0)
    return factor @ factor.conj().T / rank


def make_arguments(kind, seed):
    rng, d = np.random.default_rng([7, seed]), 4
    is_complex = kind.startswith("complex")
    data = draw(make_wishart(rng, d, 6, is_complex) * 0.4, 14, seed)
    design = np.dstack([np.ones((14, d)), rng.standard_normal((14, 1)) * np.arange(d)])
    basis = [np.eye(d), make_wishart(rng, d, 1), make_wishart(rng, d, 2)]
    components = cg.Linear(basis, nonnegative=True)
    kinship, row = make_wishart(rng, 12, 30), rng.standard_normal((1, 12))
    row_design = np.dstack([np.ones((1, 12)), rng.standard_normal((1, 12))])
    missing = draw(make_wishart(rng, d, 6), 40, seed)
    missing[:15, 0] = np.nan
    rare = np.where(rng.random((40, d)) < 0.05, np.nan, draw(np.eye(d) + 0.5, 40, seed))
    slopes = np.dstack([np.ones((14, d)), rng.standard_normal((14, d))])
    subjects = {"data": data + np.matvec(slopes, rng.standard_normal((14, 2))), "design": slopes}
    mixed_ranks = cg.Linear([kinship, np.kron(np.eye(4), np.ones((3, 3))), np.eye(12)], nonnegative=True)
    weighted = {"weights": [0.3, 2.5, 1.2], "reml": True}
    grouped = {"groups": np.arange(25) % 3 == 0, "design": rng.standard_normal((25, 2, 1))}
    return {
        "toeplitz": {"data": data, "structure": cg.Toeplitz()},
        "correlation": {"data": data[:, :3], "structure": cg.Correlation()},
        "bounds": {"data": data, "structure": cg.Toeplitz(), "constraints": lambda C: [C[0, 1] >= 0.3, C[0, 0] <= 2]},
        "lmi": {"data": data, "structure": cg.Toeplitz(), "constraints": lambda C: [C >> 0.6 * np.eye(d)]},
        "norm": {"data": data, "structure": cg.Toeplitz(), "constraints": lambda C: [cg.norm(C - np.eye(d)) <= 0.8]},
        "complex": {"data": data[:, :3], "structure": cg.Toeplitz()},
        "complex design": {"data": data, "structure": components, "design": design, "reml": True},
        "design": {"data": data, "structure": cg.Toeplitz(), "design": design},
        "reml": {"data": data, "structure": cg.Toeplitz(), "design": design, "reml": True},
        # Where the model is saturated, the bounds from eigenvalues are attained.
        "saturated": {"data": 1e3 * data[:, :2], "constraints": lambda C: [C[0, 0] <= 1e9]},
        "saturated reml": {"data": missing[15:, :2], "design": np.tile(np.eye(2), (25, 1, 1)), "reml": True},
        "random effects": {**subjects, "structure": cg.RandomEffects(slopes) + cg.Identity()},
        "random effects reml": {**subjects, "structure": cg.RandomEffects(slopes) + cg.Identity(), "reml": True},
        "fractional weights": {"data": data[:3], "structure": components, "design": design[:3], **weighted},
        "groups": {"data": missing[15:, :2], "structure": cg.Toeplitz(), **grouped},
        "rare patterns": {"data": rare, "structure": cg.Toeplitz(), "reml": True},
        "missing": {"data": missing, "structure": cg.Toeplitz()},
        "singular": {"data": data[:3], "structure": components},
        "singular reml": {"data": data[:3], "structure": components, "design": design[:3], "reml": True},
        "singular bounded": {"data": data[:3], "structure": components, "constraints": lambda C: [C.trace() >= 3]},
        "offset": {"data": data[:2], "structure": cg.Linear(basis[1:], 0.1 * np.eye(d), nonnegative=True)},
        "one row": {"data": row, "structure": cg.Linear([kinship, np.eye(12)], nonnegative=True), "design": row_design},
        "full and low rank": {"data": row, "structure": mixed_ranks, "design": row_design},
        "full and low rank reml": {"data": row, "structure": mixed_ranks, "design": row_design, "reml": True},
        "one row reml": {
            "data": row,
            "structure": cg.Linear([make_wishart(rng, 12, 4), make_wishart(rng, 12, 3), np.eye(12)], nonnegative=True),
            "design": row_design,
            "reml": True,
        },
    }[kind]


@pytest.fixture
def build_arguments():
    return make_arguments
