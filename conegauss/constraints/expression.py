"""Affine functions of the covariance, written as NumPy arrays are."""

from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Any, NoReturn

import numpy as np

from conegauss.constraints.axes import Axes, align_constant, get_axes, merge_axes, propagate_axes, resolve_index
from conegauss.constraints.sources import (
    ELEMENT_MASK,
    SOURCE_SHIFT,
    CorrelationSource,
    CovarianceSource,
    ProductSource,
    Source,
)
from conegauss.errors import InputError
from conegauss.ir import Cone
from conegauss.utils.arrays import Array, as_numeric_array
from conegauss.utils.labels import Labels
from conegauss.utils.limits import check_memory

AFFINE_ONLY = (
    "an expression may add entries of C or of C.correlation() and multiply them by constants; cg.norm or abs of the "
    "result may be bounded or penalised; for other convex terms use cg.embed"
)
# A matrix product is stored by its coefficients if it has at most this many, or at most this many for each coefficient
# of its operand. Otherwise it is applied as an operator.
MAX_EXPANDED_COEFFICIENTS, MAX_EXPANSION_FACTOR = 200_000, 4
MAX_TEXT_LENGTH = 80


def shorten_text(text: str) -> str:
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:38]} … {text[-38:]}"


class ConvexFunction:
    """A convex function of expressions. An operator with an expression on its left defers to it."""


class Constraint:
    """`expression` lies in `cone`: entry by entry, as one vector (bound first) or as one matrix."""

    def __init__(self, cone: Cone, expression: Expression, text: str) -> None:
        self.cone, self.expression, self.text = cone, expression, text

    @property
    def operands(self) -> tuple[Expression, ...]:
        """Expressions that have all the sources of this constraint."""
        return (self.expression,)

    def __bool__(self) -> NoReturn:
        raise InputError(
            f"the constraint {self.text} has no truth value; write `a <= x <= b`, `and` and `if` "
            "as separate constraints in a list"
        )

    def __repr__(self) -> str:
        return self.text


class Expression:
    """An array of affine functions of its `sources`: `constant + (weights * elements[entries]).sum(axis=-1)`.

    `entries` and `weights` have the shape of `constant` and one more axis, over the terms. An entry holds the number
    of a source and an index into its flattened elements. `labels` are those of the variables, and `axes` those along
    each axis of this array.
    """

    __pandas_priority__ = 5000
    __array_priority__ = 5000

    def __init__(
        self,
        entries: Array,
        weights: Array,
        constant: Array,
        labels: Labels,
        text: str,
        axes: Axes,
        sources: tuple[Source, ...],
    ) -> None:
        self.entries, self.weights, self.constant, self.sources = entries, weights, constant, sources
        self.labels, self.text, self.axes = labels, shorten_text(text), axes

    @staticmethod
    def from_source(source: Source, shape: tuple[int, ...], labels: Labels, text: str, axes: Axes) -> Expression:
        """Return the elements of `source` in this shape."""
        entries = np.arange(prod(shape)).reshape(*shape, 1)
        return Expression(entries, np.ones(entries.shape), np.zeros(shape), labels, text, axes, (source,))

    @property
    def is_real(self) -> bool:
        """Whether the coefficients and the sources are all real."""
        return "c" not in (self.weights.dtype.kind, self.constant.dtype.kind) and all(s.is_real for s in self.sources)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, as of an array."""
        return self.constant.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.constant.ndim

    def __repr__(self) -> str:
        return self.text

    def _replace(self, entries: Array, weights: Array, constant: Any, text: str, axes: Axes) -> Expression:
        return Expression(entries, weights, np.asarray(constant), self.labels, text, axes, self.sources)

    def _rearrange(self, rearrange: Any, text: str) -> Expression:
        """The elements that `rearrange` picks from an array of this shape."""
        size, terms = self.constant.size, self.entries.shape[-1]
        try:
            indices = np.asarray(rearrange(np.arange(size).reshape(self.shape)))
        except (ValueError, TypeError, IndexError) as error:
            raise InputError(f"{text} is not defined for shape {self.shape}: {error}") from None
        entries, weights = self.entries.reshape(size, terms), self.weights.reshape(size, terms)
        axes = propagate_axes(self.axes, self.shape, indices)
        return self._replace(entries[indices], weights[indices], self.constant.ravel()[indices], text, axes)

    def __getitem__(self, key: Any) -> Expression:
        keys = key if isinstance(key, tuple) else (key,)
        text = f"{self._operand}[{', '.join(map(describe_operand, keys))}]"
        index = keys if all(type(k) is int for k in keys) else resolve_index(keys, self.axes, self.labels, text)
        try:
            constant = self.constant[index]
        except (IndexError, TypeError, ValueError) as error:
            raise InputError(f"{text} is not an element of an array of shape {self.shape}: {error}") from None
        if np.ndim(constant):
            return self._rearrange(lambda indices: indices[index], text)
        # One entry is the common case, and must not cost a pass over the whole matrix.
        return self._replace(self.entries[*index, :], self.weights[*index, :], constant, text, ())

    def __len__(self) -> int:
        if not self.ndim:
            raise InputError(f"{self.text} is a single number, not a sequence")
        return self.shape[0]

    def __iter__(self) -> Iterator[Expression]:
        return (self[k] for k in range(len(self)))

    @property
    def _operand(self) -> str:
        return f"({self.text})" if any(sign in self.text for sign in (" + ", " - ", " * ", " @ ")) else self.text

    @property
    def T(self) -> Expression:
        """The transpose, without conjugation."""
        return self._rearrange(np.transpose, f"{self._operand}.T")

    def diagonal(self, offset: int = 0) -> Expression:
        """Return a diagonal of a matrix; a positive `offset` is above the main one."""
        text = f"{self._operand}.diagonal({offset or ''})"
        return self._rearrange(lambda indices: indices.diagonal(offset), text)

    def reshape(self, *shape: Any) -> Expression:
        """Return the same elements, by rows, in a new shape."""
        return self._rearrange(lambda indices: indices.reshape(*shape), self.text)

    def sum(self, axis: int | None = None) -> Expression:
        """Return the sum along `axis`, or of all elements."""
        text = f"{self._operand}.sum({'' if axis is None else axis})"
        last = self._rearrange(
            lambda indices: indices.ravel() if axis is None else np.moveaxis(indices, axis, -1), text
        )
        shape = (*last.shape[:-1], last.shape[-1] * last.entries.shape[-1])
        return self._replace(
            last.entries.reshape(shape),
            last.weights.reshape(shape),
            last.constant.sum(-1),
            text,
            last.axes[:-1],
        )

    def mean(self, axis: int | None = None) -> Expression:
        """Return the mean along `axis`, or of all elements."""
        total = self.sum(axis)
        return total * (total.constant.size / max(self.constant.size, 1))

    def trace(self) -> Expression:
        """Return the sum of the main diagonal."""
        return self.diagonal().sum().rename(f"{self._operand}.trace()")

    def conj(self) -> Expression:
        """Return the complex conjugate."""
        entries, sources = self.entries, list(self.sources)
        for number, source in enumerate(sources):
            if isinstance(source, CovarianceSource) and not source.is_real:
                # The conjugate of Σ[i, j] is Σ[j, i].
                row, column = np.divmod(entries & ELEMENT_MASK, len(self.labels))
                entries = entries + (entries >> SOURCE_SHIFT == number) * (column - row) * (len(self.labels) - 1)
            elif isinstance(source, ProductSource | CorrelationSource) and not source.is_real:
                sources[number] = source.conjugate
        text = f"{self._operand}.conj()"
        return Expression(
            entries, self.weights.conj(), self.constant.conj(), self.labels, text, self.axes, tuple(sources)
        )

    def correlation(self) -> Expression:
        """Return this square matrix scaled to a unit diagonal. Constraints on it are not convex in general."""
        return self._correlation

    @cached_property
    def _correlation(self) -> Expression:
        text = f"{self._operand}.correlation()"
        if self.ndim != 2 or not 0 < self.shape[0] == self.shape[1]:
            raise InputError(f"{text} needs a square matrix, not shape {self.shape}; index after correlation()")
        return Expression.from_source(CorrelationSource(self), self.shape, self.labels, text, self.axes)

    @property
    def real(self) -> Expression:
        """The real part."""
        return ((self + self.conj()) * 0.5).rename(f"{self._operand}.real")

    @property
    def imag(self) -> Expression:
        """The imaginary part."""
        return ((self - self.conj()) * -0.5j).rename(f"{self._operand}.imag")

    def rename(self, text: str) -> Expression:
        """Return the same expression, shown as `text` in messages and constraint names."""
        return self._replace(self.entries, self.weights, self.constant, text, self.axes)

    def _convert_constant(self, value: Any, axes: Axes | None = None) -> Array:
        """A constant as an array. A labelled one is matched to `axes`, by default this expression's."""
        what = f"the constant beside {self.text}"
        if not self.labels and get_axes(value):
            raise InputError(
                f"{what} is labelled, but a Scalar has no axes to match; pass an array in the variables' order"
            )
        return as_numeric_array(align_constant(value, self.axes if axes is None else axes, self.labels, what), what)

    def _broadcast_shape(self, other: tuple[int, ...], text: str) -> tuple[int, ...]:
        try:
            return self.shape if other in ((), self.shape) else np.broadcast_shapes(self.shape, other)
        except ValueError:
            raise InputError(f"{text} joins shapes {self.shape} and {other}; make them agree") from None

    def _broadcast_to(self, shape: tuple[int, ...]) -> Expression:
        return self if shape == self.shape else self._rearrange(lambda p: np.broadcast_to(p, shape), self.text)

    def _add(self, other: Any, sign: float, text: str) -> Expression:
        if not isinstance(other, Expression):
            values = self._convert_constant(other)
            expanded = self._broadcast_to(self._broadcast_shape(values.shape, text))
            return self._replace(
                expanded.entries, expanded.weights, expanded.constant + sign * values, text, expanded.axes
            )
        shape = self._broadcast_shape(other.shape, text)
        expanded, other = self._broadcast_to(shape), other._broadcast_to(shape)
        sources, entries = self.sources, other.entries
        if other.sources != sources:
            sources = tuple(dict.fromkeys(sources + other.sources))
            starts = np.array([sources.index(source) for source in other.sources]) << SOURCE_SHIFT
            entries = starts[entries >> SOURCE_SHIFT] + (entries & ELEMENT_MASK)
        return Expression(
            np.concatenate([expanded.entries, entries], axis=-1),
            np.concatenate([expanded.weights, sign * other.weights], axis=-1),
            np.asarray(expanded.constant + sign * other.constant),
            self.labels or other.labels,
            text,
            merge_axes(expanded.axes, other.axes),
            sources,
        )._collect_terms()

    def _collect_terms(self) -> Expression:
        """Return this with like terms collected, if there are more terms than entries of Σ."""
        if self.entries.shape[-1] <= max(len(self.labels) ** 2, 16):
            return self
        entries, indices = np.unique(self.entries, return_inverse=True)
        if len(entries) >= self.entries.shape[-1]:
            return self
        weights = np.zeros((*self.shape, len(entries)), self.weights.dtype)
        np.add.at(weights, (*(grid[..., None] for grid in np.indices(self.shape)), indices), self.weights)
        return self._replace(np.broadcast_to(entries, weights.shape), weights, self.constant, self.text, self.axes)

    def __add__(self, other: Any) -> Expression:
        if isinstance(other, ConvexFunction):
            return NotImplemented
        return self._add(other, 1.0, f"{self.text} + {describe_operand(other)}")

    def __radd__(self, other: Any) -> Expression:
        return self if type(other) is int and other == 0 else self + other

    def __sub__(self, other: Any) -> Expression:
        if isinstance(other, ConvexFunction):
            return NotImplemented
        return self._add(other, -1.0, f"{self.text} - {getattr(other, '_operand', None) or describe_operand(other)}")

    def __rsub__(self, other: Any) -> Expression:
        return (-self)._add(other, 1.0, f"{describe_operand(other)} - {self._operand}")

    def __neg__(self) -> Expression:
        return self._replace(self.entries, -self.weights, -self.constant, f"-{self._operand}", self.axes)

    def __pos__(self) -> Expression:
        return self

    def __mul__(self, other: Any) -> Expression:
        if isinstance(other, ConvexFunction):
            return NotImplemented
        if isinstance(other, Expression):
            self._raise_unsupported(f"the product {self._operand} * {other._operand}")
        values, text = self._convert_constant(other), f"{describe_operand(other)} * {self._operand}"
        expanded = self._broadcast_to(self._broadcast_shape(values.shape, text))
        return self._replace(
            expanded.entries, expanded.weights * values[..., None], expanded.constant * values, text, expanded.axes
        )

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Expression:
        if isinstance(other, Expression):
            self._raise_unsupported(f"the quotient {self._operand} / {other._operand}")
        values = self._convert_constant(other)
        if (np.abs(values) < 1e-300).any():
            raise InputError(f"{self._operand} is divided by zero; change the divisor")
        return (self * (1 / values)).rename(f"{self._operand} / {describe_operand(other)}")

    def __matmul__(self, other: Any) -> Expression:
        if isinstance(other, Expression):
            self._raise_unsupported(f"the product {self._operand} @ {other._operand}")
        return self._multiply_matrix(other, f"{self._operand} @ {describe_operand(other)}")

    def __rmatmul__(self, other: Any) -> Expression:
        text = f"{describe_operand(other)} @ {self._operand}"
        transposed = other.T if hasattr(other, "iloc") else self._convert_constant(other).T
        return self.T._multiply_matrix(transposed, text).T.rename(text)

    def _multiply_matrix(self, factor: Any, text: str) -> Expression:
        outer = get_axes(factor)[1:]
        matrix = self._convert_constant(factor, (*self.axes[-1:], *outer))
        if not (1 <= self.ndim <= 2 and 1 <= matrix.ndim <= 2 and 0 < self.shape[-1] == len(matrix)):
            raise InputError(f"{text} multiplies shapes {self.shape} and {matrix.shape}; make them agree")
        # Only the nonzero entries of each column make terms, so a sparse factor stays cheap.
        max_nonzeros = int(np.count_nonzero(matrix, axis=0).max(initial=0))
        constant = self.constant @ matrix
        shape = (*np.shape(constant), max_nonzeros * self.entries.shape[-1])
        axes = (*self.axes[:-1], *(outer or (None,) * (matrix.ndim - 1)))
        is_large = max_nonzeros > 1 and prod(shape) > max(
            MAX_EXPANDED_COEFFICIENTS, MAX_EXPANSION_FACTOR * self.entries.size
        )
        if is_large and not any(isinstance(s, CovarianceSource) and s.expands_products for s in self.sources):
            source = ProductSource(self, matrix.reshape(len(matrix), -1).copy())
            return Expression.from_source(source, np.shape(constant), self.labels, text, axes)
        check_memory(64.0 * prod(shape), text, "multiply by fewer or sparser rows, or use the default fit and backend")
        used = np.argsort(matrix.T == 0, axis=-1, kind="stable")[..., :max_nonzeros]
        weights = self.weights[..., used, :] * np.take_along_axis(matrix.T, used, axis=-1)[..., None]
        return self._replace(
            self.entries[..., used, :].reshape(shape), weights.reshape(shape), constant, text, axes
        )._collect_terms()

    def __eq__(self, other: Any) -> Constraint:  # type: ignore[override]
        text = f"{self.text} == {describe_operand(other)}"
        return Constraint(Cone.ZERO, (-self)._add(other, 1.0, text), text)

    def __le__(self, other: Any) -> Constraint:
        if isinstance(other, ConvexFunction):
            return NotImplemented
        return self._make_bound(other, 1.0, f"{self.text} <= {describe_operand(other)}")

    def __ge__(self, other: Any) -> Constraint:
        if isinstance(other, ConvexFunction):
            return NotImplemented
        return self._make_bound(other, -1.0, f"{self.text} >= {describe_operand(other)}")

    def _make_bound(self, bound: Any, side: float, text: str) -> Constraint:
        """`side * (bound − self) >= 0`. An infinite bound on that side is none, and its row reads 1 >= 0."""
        if isinstance(bound, float | int) and abs(bound) < 1e300:  # the common case, which needs no conversion
            weights, constant = -side * self.weights, side * (bound - self.constant)
            return Constraint(Cone.NONNEGATIVE, self._replace(self.entries, weights, constant, text, self.axes), text)
        is_infinite: Any = False
        if not isinstance(bound, Expression | int):
            bound = align_constant(bound, self.axes, self.labels, f"the bound on {self.text}")
            if np.any(is_infinite := np.equal(bound, side * np.inf)):
                bound = np.where(is_infinite, 0, bound)
        slack = (-self if side > 0 else self).rename(self.text)._add(bound, side, text)
        return Constraint(Cone.NONNEGATIVE, slack * ~is_infinite + is_infinite if np.any(is_infinite) else slack, text)

    def __lshift__(self, other: Any) -> Constraint:
        return (-self)._make_lmi(other, 1.0, f"{self.text} << {describe_operand(other)}")

    def __rshift__(self, other: Any) -> Constraint:
        return self._make_lmi(other, -1.0, f"{self.text} >> {describe_operand(other)}")

    __rlshift__, __rrshift__ = __rshift__, __lshift__

    def _make_lmi(self, other: Any, sign: float, text: str) -> Constraint:
        shape = other.shape if isinstance(other, Expression) else self._convert_constant(other).shape
        is_zero = not isinstance(other, Expression) and shape == () and other == 0
        if self.ndim != 2 or not 0 < self.shape[0] == self.shape[1] or (shape != self.shape and not is_zero):
            raise InputError(
                f"{text} compares shapes {self.shape} and {shape}, but << and >> need square matrices of "
                "one size; for a bound b on the eigenvalues write b * np.eye(d)"
            )
        return Constraint(Cone.PSD, self._add(other, sign, text), text)

    def _raise_unsupported(self, what: str) -> NoReturn:
        raise InputError(f"{what} is not affine in the covariance: {AFFINE_ONLY}")

    def __lt__(self, other: Any) -> NoReturn:
        raise InputError(f"a strict bound on {self.text} need not have a maximum; use <= or >=")

    __gt__ = __lt__

    def __ne__(self, other: Any) -> NoReturn:  # type: ignore[override]
        raise InputError(f"{self.text} != … is not a convex constraint; use ==, <= or >=")

    def _raise_nonlinear(self, *_: Any, **__: Any) -> NoReturn:
        self._raise_unsupported(f"a power, reciprocal or other nonlinear function of {self.text}")

    __pow__ = __rpow__ = __rtruediv__ = __floordiv__ = __mod__ = __round__ = max = min = _raise_nonlinear

    def _raise_no_value(self, *_: Any, **__: Any) -> NoReturn:
        self._raise_unsupported(f"{self.text} has no value while the constraints are written, and this use of it")

    __bool__ = __float__ = __int__ = __complex__ = _raise_no_value

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"{self.text} has no value while the constraints are written, so it cannot become an array. pandas "
            "asks for one when it stands left of @: write C @ w @ w or (C @ W).T @ W, which match by label"
        )

    def __abs__(self) -> Any:
        return _dispatch("absolute", self)

    def __array_ufunc__(self, function: np.ufunc, method: str, *arguments: Any, **options: Any) -> Any:
        return _dispatch(function.__name__ if method == "__call__" else method, *arguments, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return _dispatch(function.__name__, *arguments, **options)


# NumPy's functions by name. The module that defines norms adds its own.
FUNCTIONS: dict[str, Any] = {
    "trace": Expression.trace,
    "sum": Expression.sum,
    "mean": Expression.mean,
    "diag": lambda x, k=0: x * np.eye(len(x)) if x.ndim == 1 and not k else x.diagonal(k),
    "diagonal": Expression.diagonal,
    "transpose": lambda x: x.T,
    "reshape": Expression.reshape,
    "ravel": lambda x: x.reshape(-1),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "conjugate": Expression.conj,
    "negative": Expression.__neg__,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
}
_OPERATORS = {
    "add": ("__add__", "__radd__"),
    "subtract": ("__sub__", "__rsub__"),
    "multiply": ("__mul__", "__rmul__"),
    "divide": ("__truediv__", "__rtruediv__"),
    "matmul": ("__matmul__", "__rmatmul__"),
    "dot": ("__matmul__", "__rmatmul__"),
    "equal": ("__eq__", "__eq__"),
    "less_equal": ("__le__", "__ge__"),
    "greater_equal": ("__ge__", "__le__"),
    "less": ("__lt__", "__lt__"),
    "greater": ("__lt__", "__lt__"),
    "left_shift": ("__lshift__", "__rlshift__"),
    "right_shift": ("__rshift__", "__rrshift__"),
}


def _dispatch(name: str, *arguments: Any, **options: Any) -> Any:
    if name in _OPERATORS and not options:
        (left, right), (forward, reflected) = arguments, _OPERATORS[name]
        return getattr(left, forward)(right) if isinstance(left, Expression) else getattr(right, reflected)(left)
    if name in FUNCTIONS and isinstance(arguments[0], Expression):
        return FUNCTIONS[name](*arguments, **options)
    raise InputError(f"numpy.{name} of the covariance is not affine, or not supported: {AFFINE_ONLY}")


def describe_operand(value: Any) -> str:
    if isinstance(value, slice):
        ends = ("" if end is None else str(end) for end in (value.start, value.stop))
        return ":".join(ends) + ("" if value.step is None else f":{value.step}")
    if isinstance(value, float | complex):
        return f"{value:.6g}"
    if isinstance(value, str):
        return repr(str(value))
    if isinstance(value, Expression) or not getattr(value, "shape", ()):
        return str(value)
    return f"array({'x'.join(map(str, value.shape))})"
