"""Structures of mixed models, in which the rows of the data may have different covariances."""

from conegauss.structures.mixed.random_effects import RandomEffects

__all__ = ["RandomEffects"]
