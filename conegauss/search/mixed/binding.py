"""The order of validation: the rows, then the model for them, then the reduction of the data that this model allows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conegauss.constraints.constrained_model import ConstrainedModel
from conegauss.data.observations import Observations
from conegauss.data.sample import Sample, check_variable_count, read_sample
from conegauss.errors import InfeasibleError, SolverError
from conegauss.objectives.components import benefits_from_rows, is_long_series
from conegauss.structures import CovarianceModel, DataLayout, Fixed, RandomEffects, Structure, Tree
from conegauss.structures.algebra import Autoregressive, Identity, Sum
from conegauss.structures.mixed.groups import GroupedModel, NonlinearGroupedModel
from conegauss.structures.mixed.random_effects import find_random_effects
from conegauss.utils.arrays import conjugate_transpose
from conegauss.utils.labels import format_labels
from conegauss.utils.linalg import get_diagonal, standardize

type ModelCache = dict[tuple[Any, ...], ConstrainedModel]

# The Hessian in G squares the condition number of ZᴴZ, so it is nearly singular below this eigenvalue of their cosines.
MIN_EFFECT_EIGENVALUE = 1e-5


def bind_sample(
    data: Any,
    structure: Structure | None,
    build_model: Callable[[DataLayout], ConstrainedModel],
    cache: ModelCache,
    is_exact: bool,
    **sample_arguments: Any,
) -> tuple[Sample, ConstrainedModel]:
    """Return the sample and its model. `cache` keeps a model that depends on no row for the next data set."""
    bound: list[ConstrainedModel] = []

    def bind(layout: DataLayout) -> ConstrainedModel:
        key = (layout.labels, layout.is_complex, layout.row_count)
        is_reusable = layout.observations is None or layout.observations.table is layout.observations.groups is None
        constrained = cache[key] if is_reusable and key in cache else build_model(layout)
        _check_residual_term(constrained, layout)
        if is_reusable and constrained.model.row_index is None:
            cache[key] = constrained
        return constrained

    def needs_rows(observations: Observations) -> bool:
        terms = structure.terms if isinstance(structure, Sum) else [structure]
        # Only these can be fitted without a d x d matrix.
        is_component = [isinstance(term, RandomEffects | Tree | Identity | Fixed) for term in terms]
        if not (all(is_component) or isinstance(structure, Autoregressive)):
            check_variable_count(len(observations.labels), observations.rows.itemsize)
        bound.append(constrained := bind(DataLayout(observations.labels, observations.is_complex, observations)))
        if constrained.model.row_index is not None:
            return True
        is_plain = is_exact and bool(sample_arguments.get("assume_centered")) and constrained.is_unconstrained
        model, row_count = constrained.model, len(observations.rows)
        return is_plain and (benefits_from_rows(model, row_count) or is_long_series(model, row_count))

    sample = read_sample(data, needs_rows=needs_rows, **sample_arguments)
    return sample, bound[0] if bound else bind(DataLayout(sample.labels, sample.is_complex))


def _check_residual_term(constrained: ConstrainedModel, layout: DataLayout) -> None:
    """Raise InfeasibleError if `RandomEffects` alone has fewer effects than some row has values."""
    if not isinstance(constrained.structure, RandomEffects) or not (terms := find_random_effects(constrained.model)):
        return
    value_count = len(layout.labels) if layout.observed is None else layout.observed.sum(axis=1).max()
    if (effect_count := len(terms[0][1].effect_names)) < value_count:
        raise InfeasibleError(
            f"{constrained.structure!r} has {effect_count} effects for {value_count} values, so its covariance is "
            "singular; add a residual term, as in RandomEffects(...) + Identity()"
        )


def diagnose_collinear_effects(model: CovarianceModel, error: SolverError) -> None:
    """Raise a SolverError in place of `error` if the columns of some Z are nearly collinear, as years and 1 are."""
    inner = model.stack.inner if isinstance(model, GroupedModel | NonlinearGroupedModel) else model
    for _, term in find_random_effects(inner):
        loadings = term.loadings.reshape(-1, len(term.effect_names))
        gram = conjugate_transpose(loadings) @ loadings
        values, vectors = np.linalg.eigh(standardize(gram, np.where(get_diagonal(gram) > 0, get_diagonal(gram), 1)))
        if get_diagonal(gram).all() and values[0] < MIN_EFFECT_EIGENVALUE:
            names = [name for name, weight in zip(term.effect_names, vectors[:, 0], strict=True) if abs(weight) > 0.01]
            raise SolverError(
                f"the fit did not converge, and the random effects {format_labels(names)} are nearly collinear; "
                'subtract the mean from each covariate, as in RandomEffects("1 + center(time)"), or drop an effect',
                error.status,
            ) from error
