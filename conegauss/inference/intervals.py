"""Wald intervals that stay within the range of each parameter."""

import numpy as np

from conegauss.utils.arrays import Array


def compute_wald_intervals(estimates: Array, errors: Array, ranges: tuple[Array, Array], level: float) -> Array:
    """Return (p, 2) intervals that are symmetric on the scale that maps each parameter's range to the real line.

    That is the logarithm of the distance from a single limit, and the logit between two.
    """
    from statistics import NormalDist

    offsets = NormalDist().inv_cdf((1 + level) / 2) * errors[:, None] * [-1, 1]
    estimates, lower, upper = estimates[:, None], ranges[0][:, None], ranges[1][:, None]
    with np.errstate(all="ignore"):  # each formula is used only where its limits are finite
        above, below = estimates - lower, upper - estimates
        odds = above / below * np.exp(offsets * (1 / above + 1 / below))
        return np.select(
            [offsets == 0, np.isfinite(lower) & np.isfinite(upper), np.isfinite(lower), np.isfinite(upper)],
            [
                estimates,
                upper - (upper - lower) / (1 + odds),
                lower + above * np.exp(offsets / above),
                upper - below * np.exp(-offsets / below),
            ],
            estimates + offsets,
        )
