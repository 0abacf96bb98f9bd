"""Likelihoods of variance components that exploit a low rank, a tree, or a single known matrix."""

from conegauss.objectives.components.likelihood import ComponentLikelihood
from conegauss.objectives.components.selection import benefits_from_rows, build_component_likelihood, split_components
from conegauss.objectives.components.series import build_series_likelihood, exclude_unit_roots, is_long_series
from conegauss.objectives.components.woodbury import WoodburyLikelihood, build_woodbury_likelihood

__all__ = [
    "ComponentLikelihood",
    "WoodburyLikelihood",
    "benefits_from_rows",
    "build_component_likelihood",
    "build_series_likelihood",
    "build_woodbury_likelihood",
    "exclude_unit_roots",
    "is_long_series",
    "split_components",
]
