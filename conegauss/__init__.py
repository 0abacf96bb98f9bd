"""Maximum-likelihood Gaussian covariances under linear structure and convex constraints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from conegauss.approximations import Rational, Segments
from conegauss.approximations.compiler import Compiled, compile
from conegauss.constraints import Scalar, condition_number, norm
from conegauss.errors import ConegaussError, InfeasibleError, InputError, SolverError, UnavailableError, UnboundedError
from conegauss.fitting import fit
from conegauss.inference.coefficients import ContrastTest
from conegauss.inference.derived import DerivedParameter
from conegauss.inference.likelihood_ratio import FitIndices, LikelihoodRatio
from conegauss.ir import Program
from conegauss.results import Certificate, Fit, LocalMinimum, anova, compare
from conegauss.structures import (
    CompoundSymmetry,
    Correlation,
    Fixed,
    Linear,
    Pattern,
    RandomEffects,
    Structure,
    Toeplitz,
    Tree,
    Unstructured,
)
from conegauss.structures.algebra import (
    Antedependence,
    Autoregressive,
    Diagonal,
    Factor,
    Heterogeneous,
    Identity,
    Kronecker,
    Matern,
    Parametric,
    Sum,
)

if TYPE_CHECKING:
    from conegauss.data.long_format import repeated_measures
    from conegauss.embedding import SolveResult, Term, Variable, embed, likelihood_loss, solve, variable
    from conegauss.geodesics import (
        Geodesic,
        GeodesicFamily,
        GeodesicProjection,
        Projection,
        WassersteinGeodesic,
        WassersteinProjection,
        distance,
    )
    from conegauss.parallel import Bootstrap, bootstrap, fit_many

__version__ = "0.1.0"

# A plain fit needs none of these, so they are imported on first use.
_ON_DEMAND = {
    **dict.fromkeys(["SolveResult", "Term", "Variable", "embed", "likelihood_loss", "solve", "variable"], "embedding"),
    "repeated_measures": "data.long_format",
    **dict.fromkeys(["Geodesic", "GeodesicFamily", "WassersteinGeodesic", "distance"], "geodesics"),
    **dict.fromkeys(["GeodesicProjection", "Projection", "WassersteinProjection"], "geodesics"),
    **dict.fromkeys(["Bootstrap", "bootstrap", "fit_many"], "parallel"),
}

__all__ = [
    "Antedependence",
    "Autoregressive",
    "Bootstrap",
    "Certificate",
    "Compiled",
    "CompoundSymmetry",
    "ConegaussError",
    "ContrastTest",
    "Correlation",
    "DerivedParameter",
    "Diagonal",
    "Factor",
    "Fit",
    "FitIndices",
    "Fixed",
    "Geodesic",
    "GeodesicFamily",
    "GeodesicProjection",
    "Heterogeneous",
    "Identity",
    "InfeasibleError",
    "InputError",
    "Kronecker",
    "LikelihoodRatio",
    "Linear",
    "LocalMinimum",
    "Matern",
    "Parametric",
    "Pattern",
    "Program",
    "Projection",
    "RandomEffects",
    "Rational",
    "Scalar",
    "Segments",
    "SolveResult",
    "SolverError",
    "Structure",
    "Sum",
    "Term",
    "Toeplitz",
    "Tree",
    "UnavailableError",
    "UnboundedError",
    "Unstructured",
    "Variable",
    "WassersteinGeodesic",
    "WassersteinProjection",
    "anova",
    "bootstrap",
    "compare",
    "compile",
    "condition_number",
    "distance",
    "embed",
    "fit",
    "fit_many",
    "likelihood_loss",
    "norm",
    "repeated_measures",
    "solve",
    "variable",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _ON_DEMAND:
            return getattr(import_module(f"conegauss.{_ON_DEMAND[name]}"), name)
        raise AttributeError(f"module 'conegauss' has no attribute {name!r}")
