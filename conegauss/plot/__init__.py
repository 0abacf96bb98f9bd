"""Plots of fits, approximations and geodesics. They need the `plot` extra.

Each function draws on `figure`, a Matplotlib figure or subfigure, or else on a new one, and returns it.
"""

from conegauss.plot.curves import approximation, costs
from conegauss.plot.matrices import heatmaps
from conegauss.plot.regression import marginal_means, residuals
from conegauss.plot.trees import tree

__all__ = ["approximation", "costs", "heatmaps", "marginal_means", "residuals", "tree"]
