"""Covariance families along geodesics between given matrices, the anchors."""

from conegauss.geodesics.family import GeodesicFamily
from conegauss.geodesics.geodesic import Geodesic, GeodesicProjection
from conegauss.geodesics.projection import Projection
from conegauss.geodesics.spectra import distance
from conegauss.geodesics.wasserstein import WassersteinGeodesic, WassersteinProjection

__all__ = [
    "Geodesic",
    "GeodesicFamily",
    "GeodesicProjection",
    "Projection",
    "WassersteinGeodesic",
    "WassersteinProjection",
    "distance",
]
