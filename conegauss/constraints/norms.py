"""Norms and the condition number: terms of a penalty, or functions to bound from above."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from conegauss.constraints.expression import FUNCTIONS, Constraint, Expression, describe_operand
from conegauss.constraints.penalties import Penalty, PenaltyKind, PenaltyTerm
from conegauss.constraints.sources import ScalarSource
from conegauss.errors import Argument, InputError
from conegauss.ir import Cone
from conegauss.utils.arrays import Array, as_numeric_array


class SpectralBound(Constraint):
    """‖X‖₂ <= r, as [[rI, X], [Xᴴ, rI]] ⪰ 0. For a Hermitian X that is equivalent to the two smaller `halves`."""

    def __init__(self, operand: Expression, limit: Expression, text: str) -> None:
        self.cone, self.operand, self.limit, self.text = Cone.PSD, operand, limit, text

    @cached_property
    def expression(self) -> Expression:  # type: ignore[override]
        return dilate(self.operand) + self.limit * np.eye(sum(self.operand.shape))

    @property
    def operands(self) -> tuple[Expression, ...]:
        return self.operand, self.operand.conj(), self.limit

    @property
    def halves(self) -> tuple[Expression, Expression]:
        radius = self.limit * np.eye(len(self.operand))
        return radius - self.operand, radius + self.operand

    @staticmethod
    def join_duals(duals: Sequence[Array]) -> Array:
        """Return the dual of the block matrix, given those of `halves`."""
        diagonal, corner = (duals[0] + duals[1]) / 2, (duals[1] - duals[0]) / 2
        return np.block([[diagonal, corner], [corner, diagonal]])


class ConditionBound(Constraint):
    """λmax(X) <= κ λmin(X), as the `halves` X ⪰ tI and X ⪯ κtI with an auxiliary unknown t."""

    def __init__(self, operand: Expression, limit: float, text: str) -> None:
        self.cone, self.expression, self.limit, self.text = Cone.PSD, operand, limit, text
        self.scalar = ScalarSource(object())

    @property
    def operands(self) -> tuple[Expression, ...]:
        return self.expression, Expression.from_source(self.scalar, (), (), "t", ())

    @property
    def halves(self) -> tuple[Expression, Expression]:
        floor = self.operands[1] * np.eye(len(self.expression))
        return self.expression - floor, self.limit * floor - self.expression


def dilate(matrix: Expression) -> Expression:
    """Return [[0, X], [Xᴴ, 0]], whose eigenvalues are the singular values of X with both signs."""
    identity = np.eye(sum(matrix.shape))
    corner: Any = identity[:, : len(matrix)] @ matrix @ identity[len(matrix) :]
    return corner + corner.conj().T


class Norm(Penalty):
    """One norm of `operand`."""

    def __init__(self, operand: Expression, kind: PenaltyKind, text: str) -> None:
        super().__init__((PenaltyTerm(kind, operand),), text)
        self.operand, self.kind = operand, kind

    def __pow__(self, exponent: Any) -> Penalty:
        if self.kind is not PenaltyKind.EUCLIDEAN or np.ndim(exponent) or exponent != 2:
            self._refuse()
        return Penalty((PenaltyTerm(PenaltyKind.SQUARE, self.operand),), f"{self.text} ** 2")

    def make_upper_bound(self, bound: Any) -> Constraint:
        if self.kind not in (PenaltyKind.EUCLIDEAN, PenaltyKind.SPECTRAL):
            raise InputError(
                t"{self.text} is not offered in a constraint; add it to {Argument('penalty')}, or use cg.embed"
            )
        text, elements = _describe_bound(self.text, bound), self.operand.reshape(-1)
        limit = elements[:0].sum() + bound
        if limit.ndim:
            raise InputError(f"the bound on {self.text} must be one number, but has shape {limit.shape}")
        if self.kind is PenaltyKind.SPECTRAL:
            return SpectralBound(self.operand, limit, text)
        indices = np.arange(-1, len(elements))
        return Constraint(Cone.SECOND_ORDER, elements[indices] * (indices >= 0) + limit * (indices < 0), text)


class Magnitudes(Penalty):
    """The magnitude of each element of `operand`, or for the kind SQUARE its square. `sum` makes it one number."""

    def __init__(self, operand: Expression, text: str, kind: PenaltyKind = PenaltyKind.ABSOLUTE) -> None:
        super().__init__((PenaltyTerm(kind, operand),), text)
        self.operand, self.kind = operand, kind

    @property
    def terms(self) -> tuple[PenaltyTerm, ...]:
        if self.operand.ndim:
            raise InputError(
                f"{self.text} has shape {self.operand.shape}; bound it from above, or use .sum() to make it a penalty"
            )
        return self._terms

    def sum(self, axis: None = None, **_: Any) -> Penalty:
        if axis is not None:
            self._refuse()
        return Penalty(self._terms, f"({self.text}).sum()" if " * " in self.text else f"{self.text}.sum()")

    def mean(self, axis: None = None, **_: Any) -> Penalty:
        return self.sum(axis) / max(self.operand.constant.size, 1)

    def __getitem__(self, key: Any) -> Magnitudes:
        selected = self.operand[key]
        return Magnitudes(selected, f"abs({selected.text})" + " ** 2" * (self.kind is PenaltyKind.SQUARE), self.kind)

    def __mul__(self, other: Any) -> Penalty:
        if isinstance(other, Expression | Penalty):
            self._refuse()
        weights = as_numeric_array(other, f"the weights of {self.text}")
        if weights.dtype.kind == "c" or (weights < 0).any():
            raise InputError(f"a weight of {self.text} is negative or complex; it is convex only with weights >= 0")
        return Magnitudes(self._terms[0].scale(other).expression, f"{describe_operand(other)} * {self.text}", self.kind)

    def __pow__(self, exponent: Any) -> Penalty:
        if self.kind is PenaltyKind.SQUARE or np.ndim(exponent) or exponent != 2:
            self._refuse()
        return Magnitudes(self.operand, f"{self.text} ** 2", PenaltyKind.SQUARE)

    def make_upper_bound(self, bound: Any) -> Constraint:
        if self.kind is PenaltyKind.SQUARE:
            self._refuse()
        # The first axis of the dual is (upper bound, lower bound).
        signs, text = np.reshape([-1.0, 1.0], (2,) + (1,) * self.operand.ndim), _describe_bound(self.text, bound)
        return Constraint(Cone.NONNEGATIVE, self.operand.rename(text) * signs + bound, text)


class UpperBounded(Penalty):
    """A function that is offered in constraints only. `build_constraint` takes its upper bound and the text."""

    def __init__(self, text: str, build_constraint: Any) -> None:
        super().__init__((), text)
        self._build_constraint = build_constraint

    @property
    def terms(self) -> tuple[PenaltyTerm, ...]:
        raise InputError(f"{self.text} can only be bounded from above: write {self.text} <= bound as a constraint")

    def make_upper_bound(self, bound: Any) -> Constraint:
        return self._build_constraint(bound, _describe_bound(self.text, bound))


def _describe_bound(text: str, bound: Any) -> str:
    return f"{text} <= {bound if isinstance(bound, Expression | Penalty) or not np.ndim(bound) else 'array'}"


def norm(expression: Expression, ord: Any = None) -> Penalty:
    """Return a norm of an expression in the covariance, to bound from above or to add to a penalty.

    Parameters
    ----------
    expression : Expression
        A vector or a matrix, inside `constraints=` or `penalty=`.
    ord : None, "fro", "nuc", 1, 2 or numpy.inf
        As in `numpy.linalg.norm`. None and "fro" select the Euclidean norm of all elements, which a penalty may
        square. 2 is the spectral norm of a matrix. "nuc", and 1 for a vector, are for penalties only. `numpy.inf`
        is for a vector in a constraint only.

    Examples
    --------
    >>> fit = cg.fit(cov=[[2, 1], [1, 2]], constraints=lambda C: [cg.norm(C - np.eye(2)) <= 1])
    >>> fit.covariance.round(6)
    array([[1.5, 0.5],
           [0.5, 1.5]])
    """
    if not isinstance(expression, Expression) or not expression.constant.size:
        raise InputError("norm takes entries of the covariance inside constraints= or penalty=, as in norm(C - target)")
    text = f"norm({expression.text}{'' if ord is None else f', {ord}'})"
    if ord in (2, "nuc") and expression.ndim == 2:
        return Norm(expression, PenaltyKind.SPECTRAL if ord == 2 else PenaltyKind.NUCLEAR, text)
    if ord in (None, "fro", 2):
        return Norm(expression, PenaltyKind.EUCLIDEAN, text)
    if ord == 1 and expression.ndim < 2:
        return Norm(expression, PenaltyKind.ABSOLUTE, text)
    if ord == np.inf and expression.ndim < 2:
        return UpperBounded(text, lambda bound, _: Magnitudes(expression, text).make_upper_bound(bound))
    raise InputError(
        f"{text} is not offered: use 'fro', 2 or 'nuc'; abs(x) <= bound for each entry; abs(x).sum() for an L1 "
        "penalty; or cg.embed for other norms"
    )


def condition_number(matrix: Expression) -> Penalty:
    """Return the ratio of the largest to the least eigenvalue of a Hermitian expression, to bound from above.

    The bound also keeps `matrix` positive semidefinite. Its dual is the rate at which the objective falls as the
    bound rises.

    Parameters
    ----------
    matrix : Expression
        A square Hermitian expression inside `constraints=`, such as `C`, a block of it or `C.correlation()`.

    Examples
    --------
    >>> fit = cg.fit(cov=np.diag([1.0, 8.0]), constraints=lambda C: [cg.condition_number(C) <= 2])
    >>> fit.covariance.diagonal().round(6)
    array([2.5, 5. ])
    """
    if not isinstance(matrix, Expression) or matrix.ndim != 2 or not 0 < matrix.shape[0] == matrix.shape[1]:
        raise InputError("condition_number takes a square expression inside constraints=, as in condition_number(C)")

    def build_constraint(bound: Any, text: str) -> Constraint:
        limit = None if isinstance(bound, Expression | Penalty) else as_numeric_array(bound, f"the bound in {text}")
        if limit is None or limit.ndim or limit.dtype.kind == "c" or limit < 1:
            raise InputError(f"the bound in {text} must be one number of at least 1")
        return ConditionBound(matrix, float(limit), text)

    return UpperBounded(f"condition_number({matrix.text})", build_constraint)


FUNCTIONS.update(norm=norm, cond=condition_number, absolute=lambda x: Magnitudes(x, f"abs({x.text})"))
