"""Seeded problems with variance components, and their likelihood by dense linear algebra."""

import numpy as np
from scipy import linalg


def draw_noise(rng, shape, is_complex=False):
    noise = rng.standard_normal(shape)
    return (noise + 1j * rng.standard_normal(shape)) / np.sqrt(2) if is_complex else noise


def draw_rows(rng, covariances, is_complex=False):
    """Return one row for each matrix of a stack."""
    return np.matvec(np.linalg.cholesky(covariances), draw_noise(rng, covariances.shape[:-1], is_complex))


def draw_tree(rng, leaf_count, max_children=2, is_ladder=False):
    """Return Newick text with the leaves "0", "1", …, and the lengths of the paths that they share."""
    subtrees, matrix = [(str(leaf), [leaf]) for leaf in range(leaf_count)], np.zeros((leaf_count, leaf_count))
    while len(subtrees) > 1:
        texts, leaves = [], []
        for _ in range(min(rng.integers(2, max_children + 1), len(subtrees))):
            text, below = subtrees.pop(-1 if is_ladder else rng.integers(len(subtrees)))
            length = round(rng.exponential() + 0.001, 4)
            matrix[np.ix_(below, below)] += length
            texts.append(f"{text}:{length}")
            leaves += below
        subtrees.append((f"({','.join(texts)})", leaves))
    return subtrees[0][0] + ";", matrix


def draw_growth(rng, n=30, d=5, is_complex=False):
    """Return rows with missing values, and their (n, d, 2) design, which is also that of the random effects."""
    design = np.stack([np.ones((n, d)), np.sort(rng.uniform(0, 4, (n, d)))], axis=-1)
    rows = draw_rows(rng, design @ [[1.5, 0.2], [0.2, 0.4]] @ design.mT + np.eye(d), is_complex) + design @ [2, 1]
    rows[:, 1:][rng.random((n, d - 1)) < 0.25] = np.nan
    return rows, design


def compute_dense_log_likelihood(rows, covariances, design=None, reml=False):
    """Return the log-likelihood of all observed values as one vector, at the generalised least-squares mean."""
    observed = ~np.isnan(rows)
    covariances = np.broadcast_to(covariances, (*rows.shape, rows.shape[1]))
    covariance = linalg.block_diag(*(c[np.ix_(mask, mask)] for c, mask in zip(covariances, observed, strict=True)))
    residuals, count, log_det = rows[observed], observed.sum(), np.linalg.slogdet(covariance)[1]
    if design is not None:
        matrix = np.broadcast_to(design, (*rows.shape, design.shape[-1]))[observed]
        weighted = np.linalg.solve(covariance, matrix).conj().T
        residuals = residuals - matrix @ np.linalg.solve(weighted @ matrix, weighted @ residuals)
        count, log_det = count - reml * matrix.shape[1], log_det + reml * np.linalg.slogdet(weighted @ matrix)[1]
    total = log_det + np.vdot(residuals, np.linalg.solve(covariance, residuals)).real
    return -(total + count * np.log(np.pi)) if np.iscomplexobj(rows) else -(total + count * np.log(2 * np.pi)) / 2
