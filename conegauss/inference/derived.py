"""Functions of the parameters, with delta-method standard errors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np

from conegauss.errors import Argument, ConegaussError, InputError
from conegauss.utils.arrays import Array, as_confidence_level
from conegauss.utils.labels import Labels, format_labels
from conegauss.utils.linalg import differentiate_numerically

type IntervalMethod = Literal["wald", "profile"]

# The step of a central difference, relative to the size of the parameter.
DIFFERENCE_STEP = 1e-5


class NamedParameters(Mapping[str, float]):
    """Parameter values by name, or by position. `is_read` records which of them a function has used."""

    def __init__(self, values: Array, indices: Mapping[str, int], is_read: Array) -> None:
        self._values, self._indices, self._is_read = values, indices, is_read

    def __getitem__(self, key: Any) -> Any:
        index = self._indices[key] if isinstance(key, str) else key
        self._is_read[index] = True
        return self._values[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self[:], dtype)


class ParameterFunction:
    """The user's scalar `function`, with its numerical gradient. `scales` are typical changes of the parameters."""

    def __init__(
        self, function: Callable[[Any], float], names: Labels, scales: Array, ranges: tuple[Array, Array]
    ) -> None:
        if not callable(function):
            raise InputError(f"derive takes a function of the parameters, such as lambda θ: 2 * θ[{names[0]!r}]")
        self.function, self.scales, self.ranges = function, scales, ranges
        self.indices, self.is_read = {name: index for index, name in enumerate(names)}, np.zeros(len(names), bool)

    def evaluate(self, theta: Array) -> float:
        try:
            with np.errstate(all="ignore"):
                value = self.function(NamedParameters(theta, self.indices, self.is_read))
        except LookupError as error:
            raise InputError(
                f"the function reads the parameter {error}; the parameters are {format_labels(self.indices)}"
            ) from error
        except ArithmeticError, ValueError:  # outside its domain, as math.sqrt reports it
            return np.nan
        if not isinstance(number := np.asarray(value)[()], Real):
            raise InputError(f"the function must return one real number, not {value!r:.60}; derive each separately")
        return float(number)

    def __call__(self, theta: Array) -> tuple[float, Array]:
        value, gradient = self.evaluate(theta), np.zeros(len(theta))
        used, (lower, upper) = np.flatnonzero(self.is_read), self.ranges

        def evaluate_used(values: Array) -> Any:
            changed = theta.copy()
            changed[used] = values
            return self.evaluate(changed)

        # A variance far below its scale needs a step relative to itself.
        sizes = np.where((lower == 0) & (theta > 0), theta, np.maximum(np.abs(theta), self.scales))[used]
        if len(used):
            bounds = lower[used], upper[used]
            gradient[used] = differentiate_numerically(evaluate_used, theta[used], DIFFERENCE_STEP * sizes, bounds)
        return value, gradient


@dataclass(frozen=True, eq=False, repr=False)
class DerivedParameter:
    """A function of the covariance parameters, as `Fit.derive` returns it.

    Attributes
    ----------
    estimate : float

    Examples
    --------
    >>> fit = cg.fit(cov=[[2, 1], [1, 2]], n=100, structure=cg.Linear({"A": np.ones((2, 2)), "E": np.eye(2)}))
    >>> fit.derive(lambda θ: θ["A"] / (θ["A"] + θ["E"]))
    estimate 0.5, standard error 0.075
    """

    estimate: float
    _compute_error: Callable[[], float] = field(repr=False)
    _find_limits: Callable[[float], tuple[float, float]] = field(repr=False)

    @property
    def standard_error(self) -> float:
        """By the delta method. It raises `UnavailableError` where an active constraint affects the function."""
        return self._compute_error()

    def confidence_interval(self, level: float = 0.95, method: IntervalMethod = "wald") -> tuple[float, float]:
        """Return the lower and upper limit.

        Parameters
        ----------
        level : float
        method : {"wald", "profile"}
            The Wald interval is symmetric. The profile-likelihood interval holds only values that the model allows.
        """
        from statistics import NormalDist

        if check_interval_method(method) == "profile":
            return self._find_limits(level)
        half_width = NormalDist().inv_cdf((1 + as_confidence_level(level)) / 2) * self.standard_error
        return self.estimate - half_width, self.estimate + half_width

    def __repr__(self) -> str:
        try:
            return f"estimate {self.estimate:.6g}, standard error {self.standard_error:.6g}"
        except ConegaussError as error:
            return f"estimate {self.estimate:.6g}; {error}"


def check_interval_method(method: IntervalMethod) -> IntervalMethod:
    if method not in ("wald", "profile"):
        raise InputError(t"{Argument('method')} must be 'wald' or 'profile', not {method!r}")
    return method
