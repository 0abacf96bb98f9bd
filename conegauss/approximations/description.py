"""A convex scalar function of x, described as a small conic program in scalar unknowns."""

from dataclasses import dataclass, field
from math import isqrt

import numpy as np

from conegauss.utils.arrays import Array

# An affine expression is a list of terms (coefficient, unknown). Arrays in a term run over the LMIs
# of a stack; in the cost they are summed.
Terms = list[tuple[float | Array, int | Array]]

# The two unknowns that every description has: the number 1, and the argument.
ONE, X = 0, 1


@dataclass(frozen=True, eq=False)
class Stack:
    """LMIs of one order and one pattern.

    Term k of LMI i is `values[i, k]` times unknown `unknowns[i, k]`, in entry `entries[k]` of the triangle.
    """

    name: str
    order: int
    entries: Array
    values: Array
    unknowns: Array


@dataclass(eq=False)
class Description:
    """The function of x that is the least `cost` over the other unknowns, under the LMIs of `stacks`.

    It is finite from `lower` up.
    """

    lower: float
    size: int = 2
    cost: Terms = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)

    def add_unknowns(self, kinds: int, count: int) -> Array:
        """Return the indices of new unknowns, as an array of shape (kinds, count)."""
        first, self.size = self.size, self.size + kinds * count
        return np.arange(first, self.size).reshape(kinds, count)

    def add_lmis(self, name: str, count: int, *triangle: Terms, weight: float = 1.0) -> None:
        """Add `count` LMIs by their lower triangle, 11 or 11, 21, 22, all multiplied by `weight`."""
        terms = [(entry, *term) for entry, expression in enumerate(triangle) for term in expression]
        values, unknowns = np.empty((count, len(terms))), np.empty((count, len(terms)), int)
        for index, term in enumerate(terms):
            _, values[:, index], unknowns[:, index] = term
        entries = np.array([term[0] for term in terms])
        self.stacks.append(Stack(name, isqrt(2 * len(triangle)), entries, weight * values, unknowns))
