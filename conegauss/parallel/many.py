"""One model fitted to many data sets."""

from collections.abc import Iterable, Mapping
from functools import partial
from inspect import signature
from typing import Any

from conegauss.errors import ConegaussError, InputError
from conegauss.fitting import fit, fit_stack
from conegauss.parallel.chunks import run_in_chunks
from conegauss.parallel.stacked import fit_together, supports_data, supports_options
from conegauss.results import Fit
from conegauss.utils.labels import format_labels


def fit_many(
    datasets: Iterable[Any],
    structure: Any = None,
    *,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> list[Fit | ConegaussError]:
    """Fit one model to each of many data sets.

    Parameters
    ----------
    datasets : iterable of array_like, or (sets, n, d) array_like
        Each is the `data` of one `fit`.
    structure : Structure, optional
    n_jobs : int, optional
        As in joblib: −1 takes all cores, and None follows `joblib.parallel_config`, or else takes one. The results
        do not depend on it.
    progress : bool, optional
        Whether long work shows a progress bar. By default it does on a terminal.
    **options
        Those of `fit`, other than `cov`.

    Returns
    -------
    list of Fit or ConegaussError
        One for each data set, in order. The error stands in place of a fit that fails.

    Raises
    ------
    InputError
        If `datasets` is one table, or an option is unknown.

    Examples
    --------
    >>> fits = cg.fit_many([[[1, 2], [3, 0]], [[0, 0], [0, 0]]], cg.Toeplitz(), assume_centered=True)
    >>> fits[0].parameters.round(6), type(fits[1]).__name__
    (array([3.5, 1. ]), 'UnboundedError')
    """
    is_one_table = hasattr(datasets, "columns") or getattr(datasets, "ndim", None) == 2
    if is_one_table or isinstance(datasets, str | Mapping) or not isinstance(datasets, Iterable):
        raise InputError(
            "fit_many takes a list of data sets, or an array of shape (sets, samples, variables); "
            "for a dictionary pass its values(), and for one data set use fit"
        )
    options = checked_options(options, "fit_many", {"data", "cov"})
    datasets = list(datasets)
    job = partial(_fit_chunk, structure, options)
    has_shortcut = supports_options(options) and any(map(supports_data, datasets))
    shortcut = partial(fit_together, structure=structure, options=options) if has_shortcut else None
    return run_in_chunks(job, datasets, max(map(_get_dimension, datasets), default=1), n_jobs, progress, shortcut)


def checked_options(options: dict[str, Any], caller: str, refused: set[str]) -> dict[str, Any]:
    """Options of `fit`, in a form that can be used again and again."""
    if unknown := options.keys() - (signature(fit).parameters.keys() - refused):
        raise InputError(
            f"{caller} has no option {format_labels(sorted(unknown))}; it takes samples and the options of fit"
        )
    return {**options, "labels": list(labels)} if isinstance(labels := options.get("labels"), Iterable) else options


def _fit_chunk(structure: Any, options: dict[str, Any], chunk: Any) -> list[Fit | ConegaussError]:
    return fit_stack(chunk, structure, **options)


def _get_dimension(data: Any) -> int:
    """Only a guide to the size of a chunk; the fit checks the shape."""
    shape: tuple[int, ...] = getattr(data, "shape", ())
    return max(1, shape[1]) if len(shape) == 2 else 1
