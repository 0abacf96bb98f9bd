"""Nonnegative combinations of convex functions of the covariance."""

from enum import StrEnum
from typing import Any, NamedTuple, NoReturn

import numpy as np

from conegauss.constraints.expression import ConvexFunction, Expression, describe_operand, shorten_text
from conegauss.errors import Argument, InputError
from conegauss.utils.arrays import as_numeric_array


class PenaltyKind(StrEnum):
    LINEAR = "linear"  # the sum of the elements
    ABSOLUTE = "absolute"  # the sum of their magnitudes
    SQUARE = "square"  # the sum of their squared magnitudes
    EUCLIDEAN = "euclidean"
    SPECTRAL = "spectral"
    NUCLEAR = "nuclear"


class PenaltyTerm(NamedTuple):
    kind: PenaltyKind
    expression: Expression

    def scale(self, weight: Any) -> PenaltyTerm:
        return PenaltyTerm(
            self.kind, self.expression * (np.sqrt(weight) if self.kind is PenaltyKind.SQUARE else weight)
        )


class Penalty(ConvexFunction):
    """A convex function of the covariance: the sum of `terms` and `constant`."""

    __array_ufunc__: Any = None
    __pandas_priority__ = 5000

    def __init__(self, terms: tuple[PenaltyTerm, ...], text: str, constant: float = 0.0) -> None:
        self._terms, self.text, self.constant = terms, shorten_text(text), constant

    @property
    def terms(self) -> tuple[PenaltyTerm, ...]:
        return self._terms

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Any) -> Penalty:
        addend = as_penalty(other)
        return Penalty(self.terms + addend.terms, f"{self.text} + {addend.text}", self.constant + addend.constant)

    def __radd__(self, other: Any) -> Penalty:
        return self if type(other) is int and other == 0 else as_penalty(other) + self

    def __sub__(self, other: Any) -> Penalty:
        return self + -other

    def __mul__(self, other: Any) -> Penalty:
        if isinstance(other, Expression | Penalty):
            self._refuse()
        weight = _as_real_number(other, f"the weight of {self.text}")
        if weight < 0:
            raise InputError(f"the weight of {self.text} is {weight:g}; a penalty is convex only with weights >= 0")
        terms = tuple(term.scale(weight) for term in self.terms) if weight else ()
        operand = f"({self.text})" if len(self.terms) > 1 else self.text
        return Penalty(terms, f"{weight:.6g} * {operand}", weight * self.constant)

    def __rmul__(self, other: Any) -> Penalty:
        return self * other

    def __truediv__(self, other: Any) -> Penalty:
        if isinstance(other, Expression | Penalty):
            self._refuse()
        if (np.abs(as_numeric_array(other, f"the divisor of {self.text}")) < 1e-300).any():
            raise InputError(f"{self.text} is divided by zero; change the divisor")
        return self * (1 / other)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            t"{self.text} is convex but not affine. In {Argument('penalty')} it may be added to other terms with a "
            t"nonnegative weight. In a constraint, cg.norm(x) and abs(x) can only be bounded from above: write "
            t"cg.norm(x) <= bound, with everything else on the right; for other convex constraints use cg.embed"
        )

    def make_upper_bound(self, bound: Any) -> Any:
        self._refuse()

    def __le__(self, bound: Any) -> Any:
        return self.make_upper_bound(bound)

    def __pow__(self, exponent: Any) -> Penalty:
        self._refuse()

    __ge__ = __gt__ = __lt__ = __rsub__ = __neg__ = __rtruediv__ = __bool__ = __array__ = max = _refuse
    __eq__ = __ne__ = _refuse


def _as_real_number(value: Any, what: str) -> float:
    number = as_numeric_array(value, what)
    if number.ndim or number.dtype.kind == "c":
        raise InputError(f"{what} must be one real number, not {describe_operand(value)}")
    return float(number)


def as_penalty(value: Any) -> Penalty:
    """Return a penalty, an affine expression of one element or a number as a penalty."""
    if isinstance(value, Penalty):
        return Penalty(value.terms, value.text, value.constant)
    if not isinstance(value, Expression):
        return Penalty((), describe_operand(value), _as_real_number(value, "a term of a penalty"))
    if value.ndim:
        raise InputError(f"the penalty term {value.text} has shape {value.shape}; reduce it to one number with .sum()")
    return Penalty((PenaltyTerm(PenaltyKind.LINEAR, value),), value.text)
