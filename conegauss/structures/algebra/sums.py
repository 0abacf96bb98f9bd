"""The sum of structures, `a + b`."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import linalg

from conegauss.structures.affine import AffineModel
from conegauss.structures.algebra.restriction import bind_term, get_scale_weights
from conegauss.structures.algebra.stacking import (
    AffineSum,
    TermStack,
    get_slices,
    get_term_ranges,
    inherit_constraints,
    join_intervals,
    join_names,
    normalize_parts,
)
from conegauss.structures.algebra.starts import (
    compute_term_scales,
    generate_starts,
    get_scale_exponents,
    rescale_parameters,
)
from conegauss.structures.base import CovarianceModel, DataLayout, Structure
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.utils.arrays import Array

# Random starts split the variance among the terms by a Dirichlet distribution, and leave each at least this share.
SHARE_CONCENTRATION, MIN_SHARE = 0.6, 0.005
MIN_START_COUNT = 8


class Sum(Structure):
    """Σ = Σₐ + Σᵦ + …: the structure `a + b`. It is affine if all its terms are.

    The parameters are those of the `terms`, in order. If terms share a parameter name, their names get the prefix
    of their class.

    Examples
    --------
    >>> structure = cg.Autoregressive() + cg.Identity()
    >>> cg.fit(cov=[[3, 1, 0.5], [1, 3, 1], [0.5, 1, 3]], structure=structure).parameter_names
    ('Autoregressive.variance', 'Autoregressive.correlation', 'Identity.variance')
    """

    def __init__(self, *terms: Structure) -> None:
        self.terms: tuple[Structure, ...] = tuple(
            part for term in terms for part in (term.terms if isinstance(term, Sum) else [term])
        )

    def bind(self, layout: DataLayout) -> CovarianceModel:
        models = [bind_term(term, layout) for term in self.terms]
        classes = [type(term.parts[0]).__name__ for term in self.terms]
        counts = Counter(classes)
        prefixes = [
            f"{name}{classes[: t + 1].count(name)}" if counts[name] > 1 else name for t, name in enumerate(classes)
        ]
        affine = [model for model in models if isinstance(model, AffineModel)]
        return SumModel(affine, prefixes) if len(affine) == len(models) else NonlinearSumModel(models, prefixes)

    def __repr__(self) -> str:
        return " + ".join(f"({term!r})" if len(term.parts) > 1 else repr(term) for term in self.terms)


def _collect_components(model: SumModel | NonlinearSumModel, theta: Array) -> dict[str, Array]:
    """Return the matrix of each term under its prefix, and the term's own components under "prefix.name"."""
    components = {}
    for term, part, prefix in zip(model.terms, model.slices, model.prefixes, strict=True):
        matrix = term.compute_matrix(theta[part])
        components[prefix] = matrix if term.row_index is None else matrix[term.row_index]
        components |= {f"{prefix}.{name}": value for name, value in term.compute_components(theta[part]).items()}
    return components


class SumModel(AffineSum):
    """The model of a sum of affine structures."""

    def __init__(self, terms: Sequence[AffineModel], prefixes: Sequence[str]) -> None:
        super().__init__(terms, join_names(terms, prefixes))
        self.prefixes = prefixes
        inherit_constraints(self, terms)
        self.has_independent_basis = False

    def compute_components(self, theta: Array) -> dict[str, Array]:
        return _collect_components(self, theta)


class NonlinearSumModel(NonlinearModel):
    """The model of a sum with a nonlinear term. The parameters of the `terms` lie at `slices`."""

    def __init__(self, terms: Sequence[CovarianceModel], prefixes: Sequence[str]) -> None:
        self.terms, self.slices, self.stack, self.prefixes = tuple(terms), get_slices(terms), TermStack(terms), prefixes
        super().__init__(terms[0].dimension, join_names(terms, prefixes), terms[0].is_complex, self.stack.row_index)
        inherit_constraints(self, terms)
        self.has_independent_basis = False
        self.copy_search_hints(*terms)
        self.min_start_count, self.has_reliable_start, self.singularity_reason = MIN_START_COUNT, False, None
        exponents = [e for term in terms if (e := get_scale_exponents(term)) is not None]
        if len(exponents) == len(terms):
            self.scale_exponents = np.concatenate(exponents)

    def compute_scale_weights(self) -> Array:
        return np.concatenate([get_scale_weights(term) for term in self.terms])

    def normalize_parameters(self, theta: Array) -> Array:
        return normalize_parts(self.terms, theta)

    def evaluate(self, theta: Array) -> Array:
        first, *rest = (
            self.stack.expand(t, term.compute_matrix(theta[self.slices[t]])) for t, term in enumerate(self.terms)
        )
        return sum(rest, first)

    def linearize(self, theta: Array) -> AffineModel:
        jacobians = [term.linearize(theta[part]) for term, part in zip(self.terms, self.slices, strict=True)]
        return AffineSum(jacobians, self.parameter_names, self.stack).simplify()

    def contract_hessian(self, theta: Array, weights: Array) -> Array:
        blocks = [
            term.contract_hessian(theta[self.slices[t]], self.stack.reduce(t, weights))
            for t, term in enumerate(self.terms)
        ]
        return linalg.block_diag(*blocks)

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        term_count = len(self.terms)
        factors = term_count * (rng.dirichlet(np.full(term_count, SHARE_CONCENTRATION), count) + MIN_SHARE)
        factors[0] = 1
        starts = [
            rescale_parameters(term, generate_starts(term, covariance / term_count, count, rng), factors[:, t])
            for t, term in enumerate(self.terms)
        ]
        return np.hstack(starts)

    def compute_scales(self, variances: Array) -> Array:
        return np.concatenate([compute_term_scales(term, variances) for term in self.terms])

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        return join_intervals([get_term_ranges(term) for term in self.terms])

    def compute_components(self, theta: Array) -> dict[str, Array]:
        return _collect_components(self, theta)
