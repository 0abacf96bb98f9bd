"""The result of projecting matrices onto a family."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from conegauss.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class Projection:
    """The nearest matrix of a family. For a stack of matrices, the stack's axes lead in each array.

    Attributes
    ----------
    t : float or ndarray
        A vector for a `GeodesicFamily`.
    cost : float or ndarray
        The criterion at t.
    optimality : str
        "global" where that is proved, otherwise "local".
    at_bound : bool or ndarray
        Whether each t lies on a bound.

    Examples
    --------
    >>> cg.GeodesicFamily([np.eye(2), np.diag([1, 4])], bounds=(0, 1)).project(np.diag([1, 9])).at_bound
    array([ True])
    """

    t: Any
    cost: Any
    optimality: str
    at_bound: Any
    family: Callable[[Any], Array] = field(repr=False)

    @property
    def covariance(self) -> Array:
        """The family's matrix at t, built on each use."""
        return self.family(self.t)
