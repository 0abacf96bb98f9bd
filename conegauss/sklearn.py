"""`fit` as a scikit-learn covariance estimator. It needs the `sklearn` extra."""

from numbers import Real
from typing import Any, Self

import numpy as np

from conegauss.constraints.specification import scale_penalty
from conegauss.data.frames import get_column_order
from conegauss.data.screening import check_frame_of_samples
from conegauss.errors import InputError, make_missing_extra_error
from conegauss.fitting import fit
from conegauss.results import Fit
from conegauss.utils.arrays import Array
from conegauss.utils.labels import get_column_labels

try:
    from sklearn.covariance import EmpiricalCovariance
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise make_missing_extra_error("StructuredCovariance", "sklearn") from error


class StructuredCovariance(EmpiricalCovariance):
    """The maximum-likelihood covariance under a structure, constraints and a penalty. NaN is a missing value.

    Parameters
    ----------
    structure, constraints, penalty, assume_centered, reml, approximation, backend, backend_options, seed, starts
        As for `conegauss.fit`.
    alpha : float, default 1
        The nonnegative weight that multiplies `penalty`.
    labels : iterable of str, optional
        The names of the columns of a plain array, which is what a pipeline or discriminant analysis passes on.
    warm_start : bool, default False
        Whether `fit` starts from the previous estimate, as along a path of weights or a rolling window.

    Attributes
    ----------
    covariance_, precision_ : ndarray of shape (n_features, n_features)
    location_ : ndarray of shape (n_features,)
    result_ : Fit
        With its certificate, standard errors and summary.

    Examples
    --------
    >>> from conegauss.sklearn import StructuredCovariance
    >>> rows = [[1.0, 2.0], [2.0, 1.0], [3.0, 4.0], [4.0, 3.0]]
    >>> StructuredCovariance(penalty=lambda C: abs(C[0, 1]), alpha=2).fit(rows).covariance_.round(6)
    array([[1.25, 0.  ],
           [0.  , 1.25]])
    """

    result_: Fit

    def __init__(
        self,
        structure: Any = None,
        *,
        constraints: Any = None,
        penalty: Any = None,
        alpha: float = 1.0,
        assume_centered: bool = False,
        reml: bool = False,
        labels: Any = None,
        approximation: Any = None,
        backend: str = "auto",
        backend_options: dict[str, Any] | None = None,
        seed: int = 0,
        starts: int | None = None,
        warm_start: bool = False,
    ) -> None:
        self.structure = structure
        self.constraints = constraints
        self.penalty = penalty
        self.alpha = alpha
        self.assume_centered = assume_centered
        self.reml = reml
        self.labels = labels
        self.approximation = approximation
        self.backend = backend
        self.backend_options = backend_options
        self.seed = seed
        self.starts = starts
        self.warm_start = warm_start

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to X, of shape (n_samples, n_features). `y` is not used."""
        least = 1 if self.assume_centered else 2
        # Fitted attributes follow the columns of X, also when `labels` lists their names in another order.
        named = self.labels is None or get_column_order(X, tuple(map(str, self.labels))) is not None
        options = {**self.get_params(deep=False), "labels": get_column_labels(X) if named else self.labels}
        frame, X = X, validate_data(self, X, ensure_all_finite="allow-nan", ensure_min_samples=least)
        if (columns := get_column_labels(frame)) is not None:
            check_frame_of_samples(frame, X.astype(float, copy=False), columns)
        alpha, is_warm = options.pop("alpha"), options.pop("warm_start") and hasattr(self, "result_")
        if not (isinstance(alpha, Real) and 0 <= float(alpha) < np.inf):
            raise InputError(f"alpha must be a finite number >= 0, not {alpha!r}")
        options["penalty"] = scale_penalty(self.penalty, float(alpha))
        if is_warm and self.approximation is None and len(self.result_.labels) == X.shape[1]:
            options["initial"] = self.result_
        result = fit(X, **options)
        if not hasattr(result, "covariance"):
            raise InputError(f"under {self.structure!r} the rows have different covariances; use conegauss.fit")
        self.result_ = result
        self.covariance_ = self.result_.covariance.copy()
        self.precision_ = self.result_.precision.copy()
        self.location_ = np.array(self.result_.mean)
        return self

    def score(self, X_test: Any, y: Any = None) -> float:
        """The mean log-likelihood of the rows of `X_test`, each on the values that it has."""
        check_is_fitted(self)
        return self.result_.score(validate_data(self, X_test, ensure_all_finite="allow-nan", reset=False))

    def get_precision(self) -> Array:
        """Return `precision_`."""
        check_is_fitted(self)
        return self.precision_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
