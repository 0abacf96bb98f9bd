"""What every approximation offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from conegauss.approximations.description import Description
from conegauss.approximations.lifting import Lifted, check_program_memory, lift
from conegauss.approximations.target import INFLECTION, LAST_SLOPE, f, slope
from conegauss.errors import InputError
from conegauss.ir.triangles import svec
from conegauss.utils.arrays import Array, as_hermitian, as_numeric_array


class Approximation(ABC):
    """A convex stand-in for f(x) = log x + 1/x on `domain`, infinite below it and affine above it."""

    @property
    @abstractmethod
    def lower_end_setting(self) -> str:
        """The setting that fixes the lower end of `domain`, as the user would write it."""

    @property
    @abstractmethod
    def domain(self) -> tuple[float, float]:
        """The interval on which `error_bound` holds. Its upper end is always 2."""

    @property
    @abstractmethod
    def error_bound(self) -> float:
        """The most that the value differs from f on `domain`; divided by f where `error` is "relative"."""

    @property
    @abstractmethod
    def solver_tolerance(self) -> float:
        """The tolerance for a solver: one far below the approximation's own error gains nothing."""

    @abstractmethod
    def describe(self, above: float = 0.0) -> Description:
        """Return the scalar function as a conic program, which may overstate it below `above` to need fewer LMIs."""

    @abstractmethod
    def _evaluate(self, x: Array) -> Array:
        """Return the scalar function at points that are not below the domain."""

    def __call__(self, x: Any) -> Any:
        """Return the scalar function, at a number or at each entry of an array."""
        x = as_numeric_array(x, "the argument of an approximation")
        if np.iscomplexobj(x):
            raise InputError("the argument of an approximation must be real: it stands for an eigenvalue")
        lower = self.domain[0]
        return np.where(x < lower, np.inf, self._evaluate(np.maximum(x, lower)))[()]

    def resolve_lower(self, lower: float) -> Approximation:
        """Return this approximation, with its lower end at or below `lower` unless the user has set it."""
        return self

    def is_lower_end_active(self, least: float) -> bool:
        """Return whether the least whitened eigenvalue is on the lower end."""
        return least < 1.01 * self.domain[0]

    def get_caveat(self, least: float, greatest: float) -> str | None:
        """Return why a minimiser with this range of whitened eigenvalues need not be near a minimum of L."""
        if self.is_lower_end_active(least):
            return (
                f"{self.lower_end_setting} holds the estimate back, by requiring Σ ⪰ {self.domain[0]:g} S; "
                "lower it, or use the default fit (no approximation)"
            )
        if greatest > INFLECTION * (1 + 1e-6):
            return (
                f"the estimate reaches {greatest:.3g} S, and past 2 S the approximation overstates the "
                "objective; the default fit (no approximation) is exact there"
            )
        return None

    def is_within_range(self, least: float, greatest: float) -> bool:
        """Return whether `get_caveat` finds nothing."""
        return self.get_caveat(least, greatest) is None

    def check_program_memory(self, orders: Sequence[int]) -> None:
        """Raise `InputError` if even the smallest lifted program would be past the memory limit."""
        check_program_memory(self.resolve_lower(1.0).describe(1.0), orders)

    def lift(
        self,
        dimension: int | Sequence[int],
        around: Array | None = None,
        *,
        above: float = 0.0,
        auxiliary_count: int = 0,
    ) -> Lifted:
        """Return the program for the approximate tr f(X), for a real symmetric X of order `dimension`.

        A sequence gives the orders of the blocks of a block-diagonal X. Past 2 the affine continuation exceeds f by a
        convex amount. With `around`, a whitened matrix, that excess is subtracted to first order, which leaves a
        majoriser of tr f that touches it there. `above` is that of `describe`, and `auxiliary_count` unused unknowns
        come last, for the caller's own blocks.
        """
        lifted = lift(self.describe(above), np.atleast_1d(dimension).tolist(), auxiliary_count)
        if around is None:
            return lifted
        around = as_hermitian(around, "around")
        if around.shape != (dimension, dimension) or np.iscomplexobj(around):
            raise InputError(f"around must be a real {dimension} x {dimension} matrix, whitened like X")
        values, vectors = np.linalg.eigh(around)
        values = np.maximum(values, INFLECTION)
        gradient = svec((vectors * (slope(values) - LAST_SLOPE)) @ vectors.T)
        intercepts = f(values) - values * slope(values) - (f(INFLECTION) - INFLECTION * LAST_SLOPE)
        cost = lifted.cost + np.pad(gradient, (0, lifted.size - len(gradient)))
        return replace(lifted, cost=cost, constant=lifted.constant + float(intercepts.sum()))


def check_range(value: Any, name: str, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise InputError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
