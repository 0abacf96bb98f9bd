"""The functions that are minimised: the likelihood of complete data and of sample blocks, and its convex envelope."""

from abc import ABC, abstractmethod

from conegauss.data.blocks import SampleBlocks
from conegauss.data.sample import Sample
from conegauss.objectives.banded import BandedLikelihood, find_bandwidth
from conegauss.objectives.blocks import BlockLikelihood
from conegauss.objectives.centrosymmetric import MIN_CENTROSYMMETRIC_DIMENSION, CentrosymmetricLikelihood
from conegauss.objectives.gaussian import (
    CorrelationLikelihood,
    GaussianLikelihood,
    Likelihood,
    NonlinearGaussianLikelihood,
)
from conegauss.objectives.toeplitz import MAX_COSINE_DIMENSION, ToeplitzLikelihood
from conegauss.optimize import Objective
from conegauss.structures import AffineModel, CovarianceModel
from conegauss.structures.entries import EntryModel
from conegauss.structures.toeplitz import ToeplitzModel
from conegauss.utils.arrays import Array

__all__ = [
    "BlockLikelihood",
    "GaussianLikelihood",
    "HasObjective",
    "Likelihood",
    "make_affine_likelihood",
    "make_likelihood",
]


class HasObjective(ABC):
    """A model that has its own form of the likelihood of complete data."""

    @abstractmethod
    def make_objective(self, covariance: Array) -> Objective:
        """Return L for the sample `covariance`, with the Fisher matrix as its metric."""


def make_likelihood(sample: Sample, blocks: SampleBlocks | None, model: CovarianceModel) -> Objective:
    """Return the fastest objective for these data. `blocks` is None for complete data, which are a single block."""
    if blocks is not None:
        return BlockLikelihood(model, blocks, sample.reml)
    assert sample.covariance is not None
    if isinstance(model, HasObjective):
        return model.make_objective(sample.covariance)
    if not isinstance(model, AffineModel):
        return NonlinearGaussianLikelihood(model, sample.covariance[None])
    return make_affine_likelihood(model, sample.covariance[None])


def make_affine_likelihood(model: AffineModel, covariances: Array) -> GaussianLikelihood:
    """Return the fastest objective for a (k, d, d) stack of sample covariances."""
    if model.is_centrosymmetric:
        if isinstance(model, ToeplitzModel) and model.dimension <= MAX_COSINE_DIMENSION:
            return ToeplitzLikelihood(model, covariances)
        if model.dimension >= MIN_CENTROSYMMETRIC_DIMENSION:
            return CentrosymmetricLikelihood(model, covariances)
    if isinstance(model, EntryModel) and (bandwidth := find_bandwidth(model)) is not None:
        return BandedLikelihood(model, covariances, bandwidth)
    if isinstance(model, EntryModel) and model.has_unit_diagonal:
        return CorrelationLikelihood(model, covariances)
    return GaussianLikelihood(model, covariances)
