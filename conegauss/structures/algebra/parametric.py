"""A covariance that the user's own function computes."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import numpy as np

from conegauss.errors import InputError
from conegauss.structures.algebra.starts import get_variances
from conegauss.structures.base import CovarianceModel, DataLayout, Structure
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.utils.arrays import Array, as_hermitian, as_numeric_array
from conegauss.utils.labels import align_square_frame
from conegauss.utils.linalg import differentiate_numerically, get_diagonal

RELATIVE_STEP = 1e-5
# A parameter closer to 0 than this share of its start takes the difference step of that share.
MIN_STEP_SHARE = 0.01
# A start is rescaled if its log variances are this far from the data's, by steps of this length in them.
MAX_LOG_SCALE_ERROR, RESCALING_STEP, MAX_RESCALING_STEPS = 5.0, 0.8, 500


class Parametric(Structure):
    """Σ = `function`(θ), for any smooth function. Its derivatives are central differences.

    Parameters
    ----------
    function : callable
        Maps θ to a symmetric or Hermitian (d, d) matrix, or to an (n, d, d) array with one for each row. A point is
        outside the domain if the result holds NaN, or if the call raises `ArithmeticError` or `ValueError`.
    start : array_like or mapping
        A point where Σ is positive definite. It is moved first if its variances are far from the data's. The
        keys of a mapping name the parameters, and `function` then receives a dict.
    bounds : tuple, list or mapping, optional
        A tuple `(lower, upper)` of numbers or arrays; a list with a pair for each parameter; or a mapping from names to
        pairs. None is no bound. `function` is never called outside the bounds.

    Examples
    --------
    >>> def compute_covariance(theta):
    ...     return theta["variance"] * np.array([[1, theta["rho"]], [theta["rho"], 1]])
    >>> structure = cg.Parametric(compute_covariance, {"variance": 1, "rho": 0}, {"rho": (-1, 1)})
    >>> cg.fit(cov=[[2, 1], [1, 2]], structure=structure).parameters.round(6)
    array([2. , 0.5])
    """

    def __init__(self, function: Callable[[Any], Any], start: Any, bounds: Any = None) -> None:
        if not callable(function):
            raise InputError(f"function must map the parameters to a covariance matrix, but is {function!r:.60}")
        self.function = function
        self.keys = tuple(start) if isinstance(start, Mapping) else None
        self.start = np.array(as_numeric_array(start if self.keys is None else list(start.values()), "start"), ndmin=1)
        if self.start.ndim != 1 or not self.start.size or np.iscomplexobj(self.start):
            raise InputError(f"start must hold one real number for each parameter, not {start!r:.60}")
        self.names = tuple(map(str, self.keys or (f"theta[{k}]" for k in range(len(self.start)))))
        self.bounds = None if bounds is None else self._read_bounds(bounds)

    def _read_bounds(self, bounds: Any) -> tuple[Array, Array]:
        count = len(self.start)
        if isinstance(bounds, Mapping):
            if unknown := set(map(str, bounds)) - set(self.names):
                raise InputError(f"bounds names {sorted(unknown)}, but the parameters are {list(self.names)}")
            pairs = {str(name): pair for name, pair in bounds.items()}
            bounds = [pairs.get(name, (None, None)) for name in self.names]
        # With two parameters both forms have the same shape. The one that the type indicates is tried first.
        readings = []
        for is_pair_list in (False, True) if isinstance(bounds, tuple) else (True, False):
            try:
                sides = zip(*bounds, strict=True) if is_pair_list else bounds
                lower, upper = (np.broadcast_to(np.array(side, float), count) for side in sides)
            except TypeError, ValueError:
                continue
            readings.append((np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)))
        if not readings:
            raise InputError(f"bounds must be (lower, upper) or a list of {count} such pairs, not {bounds!r:.60}")
        faults = [(lower >= upper) | (self.start < lower) | (self.start > upper) for lower, upper in readings]
        for reading, is_invalid in zip(readings, faults, strict=True):
            if not is_invalid.any():
                return reading
        k, (lower, upper) = faults[0].argmax(), readings[0]
        raise InputError(
            f"{self.names[k]} has the start {self.start[k]:g} and the bounds ({lower[k]:g}, {upper[k]:g}); the lower "
            "bound must be below the upper, and the start within them",
            parameters=[self.names[k]],
        )

    def _call_function(self, theta: Array) -> Any:
        with np.errstate(all="ignore"):
            return self.function(theta.copy() if self.keys is None else dict(zip(self.keys, theta, strict=True)))

    def bind(self, layout: DataLayout) -> CovarianceModel:
        try:
            result = self._call_function(self.start)
        except Exception as error:
            raise InputError(f"function raised {error!r} at start={self.start.tolist()}; correct either") from error
        what, d = "the result of function at start", len(layout.labels)
        matrix = as_hermitian(align_square_frame(result, layout.labels, what), what, stack=True)
        if matrix.ndim > 3 or matrix.shape[-1] != d:
            raise InputError(f"{what} has shape {matrix.shape}, but must have the shape ({d}, {d}) or (n, {d}, {d})")
        if matrix.ndim == 3:
            layout.check_row_count(len(matrix), what)
        return ParametricModel(self, layout, np.arange(len(matrix)) if matrix.ndim == 3 else None)

    def __repr__(self) -> str:
        return f"Parametric({getattr(self.function, '__name__', 'function')})"


class ParametricModel(NonlinearModel):
    min_start_count = 8
    has_independent_basis = False

    def __init__(self, structure: Parametric, layout: DataLayout, row_index: Array | None) -> None:
        super().__init__(len(layout.labels), structure.names, layout.is_complex, row_index)
        self.structure, self.layout, self.bounds = structure, layout._replace(observations=None), structure.bounds
        lower, upper = self.get_parameter_ranges()
        self.widths, self.start = upper - lower, structure.start

    @property
    def magnitudes(self) -> Array:
        return np.where(self.start != 0, np.abs(self.start), np.minimum(self.widths, 1))

    def adapt_to_data(self, covariance: Array) -> ParametricModel:
        """Move a start whose variances are far from the data's, by damped Newton steps on their mean logarithm."""
        target, model = np.log(get_variances(covariance)).mean(), copy(self)

        def compute_error(theta: Array) -> Array:
            variances = get_diagonal(self.evaluate(theta))
            return np.array(np.log(variances[variances > 0]).mean() - target if (variances > 0).any() else np.nan)

        error = compute_error(model.start)
        if not abs(error) > MAX_LOG_SCALE_ERROR:
            return self
        for _ in range(MAX_RESCALING_STEPS):
            theta, scales = model.start, model.magnitudes
            slopes = scales * differentiate_numerically(
                compute_error, theta, model.compute_difference_steps(theta), self.bounds
            )
            if abs(error) < RESCALING_STEP or not slopes @ slopes > RELATIVE_STEP**2:
                break
            slopes[np.abs(slopes) < RELATIVE_STEP] = 0
            trial = self.clip_to_bounds(theta - np.sign(error) * RESCALING_STEP * scales * slopes / (slopes @ slopes))
            if not abs(trial_error := compute_error(trial)) < abs(error):
                break
            model.start, error = trial, trial_error
        return model

    def evaluate(self, theta: Array) -> Array:
        try:
            result = self.structure._call_function(theta)
        except ArithmeticError, ValueError:
            return np.full(self.matrix_shape, np.nan)
        what = "the result of function"
        matrix = np.asarray(align_square_frame(result, self.layout.labels, what))
        if matrix.shape != self.matrix_shape:
            raise InputError(f"{what} has shape {matrix.shape} at {theta.tolist()}, but {self.matrix_shape} at start")
        if not np.abs(matrix).max() < 1e150:
            return np.full(self.matrix_shape, np.nan)
        matrix = self.layout.convert_values(matrix, what)
        if np.array_equal(matrix, matrix.conj().mT):
            return matrix
        return as_hermitian(matrix, f"{what} at {theta.tolist()}", stack=True)

    def compute_difference_steps(self, theta: Array) -> Array:
        return RELATIVE_STEP * np.minimum(np.maximum(np.abs(theta), MIN_STEP_SHARE * self.magnitudes), self.widths)

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        """Random starts are uniform between two bounds, log-normal beside one, and otherwise normal."""
        model, (lower, upper) = self.adapt_to_data(covariance), self.get_parameter_ranges()
        start, magnitudes = model.start, model.magnitudes
        normal = rng.standard_normal((count, len(start)))
        with np.errstate(invalid="ignore"):
            starts = np.select(
                [np.isfinite(self.widths), np.isfinite(lower), np.isfinite(upper)],
                [
                    lower + self.widths * rng.random(normal.shape),
                    lower + np.where(start > lower, start - lower, magnitudes) * np.exp(normal),
                    upper - np.where(start < upper, upper - start, magnitudes) * np.exp(normal),
                ],
                start + magnitudes * normal,
            )
        starts[0] = start
        return starts

    def compute_scales(self, variances: Array) -> Array:
        return self.magnitudes
