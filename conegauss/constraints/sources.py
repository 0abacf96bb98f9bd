"""The arrays that an expression is linear in: the covariance, scalars, and functions of other expressions."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from conegauss.utils.arrays import Array

if TYPE_CHECKING:
    from conegauss.constraints.expression import Expression

# Element i of an expression's source number s has the index `s << SOURCE_SHIFT | i`.
SOURCE_SHIFT = 40
ELEMENT_MASK = (1 << SOURCE_SHIFT) - 1


@dataclass(frozen=True)
class CovarianceSource:
    """The matrix of one `group`. With None, the expression stands for each matrix of the model in turn."""

    is_real: bool
    group: int | None = None
    expands_products: bool = False  # a product stores its coefficients whatever their number


@dataclass(frozen=True)
class ScalarSource:
    """A real auxiliary unknown, identified by its `name`: a string, or a private key if the library created it."""

    name: Hashable
    is_real = True


@dataclass(frozen=True, eq=False)
class ProductSource:
    """`operand @ factor`, kept as an operator because its coefficients would be too many to store."""

    operand: Expression
    factor: Array

    @property
    def size(self) -> int:
        return self.operand.constant.size // len(self.factor) * self.factor.shape[1]

    @property
    def is_real(self) -> bool:
        return self.operand.is_real and self.factor.dtype.kind != "c"

    @cached_property
    def conjugate(self) -> ProductSource:
        return ProductSource(self.operand.conj(), self.factor.conj())


@dataclass(frozen=True, eq=False)
class CorrelationSource:
    """The square `operand` scaled to a unit diagonal. It is the only source that is not affine in the covariance."""

    operand: Expression

    @property
    def size(self) -> int:
        return self.operand.constant.size

    @property
    def is_real(self) -> bool:
        return self.operand.is_real

    @cached_property
    def conjugate(self) -> CorrelationSource:
        return CorrelationSource(self.operand.conj())


type Source = CovarianceSource | ScalarSource | ProductSource | CorrelationSource
