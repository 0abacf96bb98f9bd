"""The model protocol, θ ↦ Σ(θ) with its derivatives, and the base class of the structures that create a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from conegauss.data.long_table import LongTable, require_table
from conegauss.data.observations import Observations
from conegauss.errors import Argument, InputError
from conegauss.ir.cones import ConeConstraint
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels, format_labels

if TYPE_CHECKING:
    from conegauss.structures.affine import AffineModel


class DataLayout(NamedTuple):
    """The properties of the data that a structure needs to create its model.

    `observations` is None if there is only a covariance. A `row_index` runs over all its rows, also the empty ones.
    """

    labels: Labels
    is_complex: bool = False
    observations: Observations | None = None

    @property
    def row_count(self) -> int | None:
        return None if self.observations is None else len(self.observations.rows)

    @property
    def observed(self) -> Array | None:
        """(n, d) mask of the values that enter the likelihood."""
        return None if self.observations is None else self.observations.observed

    @property
    def predictable(self) -> Array | None:
        """(n, d) mask of the values whose covariance is known, if the rows are predicted and not fitted."""
        return None if self.observations is None else self.observations.predictable

    @property
    def used(self) -> Array | None:
        """(n, d) mask of the values whose covariance is needed: those that are fitted, or can be predicted."""
        return self.observed if self.predictable is None else self.predictable

    def find_used_variables(self, model: CovarianceModel) -> Array:
        """Return the mask, of shape `matrix_shape[:-1]`, of the variables that some row with that matrix uses."""
        if model.row_index is None or (used := self.used) is None:
            return np.ones(model.matrix_shape[:-1], bool)
        variables = np.zeros(model.matrix_shape[:-1], bool)
        np.logical_or.at(variables, model.row_index, used)
        return variables

    def check_row_count(self, count: int, what: str) -> None:
        """Raise InputError unless the data have `count` rows, as an array `what` with an entry for each row needs."""
        if self.row_count is None:
            raise InputError(
                t"{what} has an entry for each row of the data, so it has no conic program and needs the rows "
                t"themselves; pass them to cg.fit, without {Argument('cov')}"
            )
        if count != self.row_count:
            raise InputError(f"{what} is given for {count} rows, but the data have {self.row_count}; make them agree")

    def check_known(self, is_known: Array, what: str) -> None:
        """Raise InputError if the (d,) or (n, d) mask `is_known` is False for a value of the data.

        A missing value for which it is False is removed from `predictable`.
        """
        if (predictable := self.predictable) is not None:
            predictable &= is_known
        if not is_known.all() and (is_unknown := ~is_known & (True if self.observed is None else self.observed)).any():
            *row, variable = np.argwhere(is_unknown)[0]
            where = f" of row {row[0]}" if row else ""
            raise InputError(
                f"{what} is missing for variable {self.labels[variable]!r}{where}, where the data have a value; "
                "fill it in, or make that value NaN"
            )

    def convert_values(self, values: Array, what: str) -> Array:
        """Return `values` in the type of the data."""
        if self.is_complex or values.dtype.kind != "c":
            return values.astype(complex if self.is_complex else float, copy=False)
        if values.imag.any():
            raise InputError(
                f"{what} is complex but the data are real; for the circular complex model pass data.astype(complex)"
            )
        return values.real

    def get_table(self, what: str) -> LongTable:
        """Return the long table of the data, in which `what` is to be resolved."""
        table = require_table(None if self.observations is None else self.observations.table, what)
        self.check_known(table.mask, f"the row of the long table for {what}")
        return table

    def read_columns(self, names: Sequence[str]) -> Array:
        """Return columns of the long table as an (n, d, k) array, zero where the data have no value."""
        what = f"the column {format_labels(names)}"
        return self.get_table(what).read_columns(names, "the structure")


class CovarianceModel(ABC):
    """A smooth map from p real parameters θ to a Hermitian matrix Σ(θ) of shape `matrix_shape`.

    That shape is (d, d) if all rows of the data share Σ. Otherwise it is (m, d, d), and row i has the covariance
    `Σ[row_index[i]]`. `bounds` is None, or the (lower, upper) arrays that the optimiser keeps θ within.
    `constraints` are any other cone constraints on θ that belong to the model.
    """

    is_affine = False
    has_independent_basis = True  # known without a numerical test; for a nonlinear model, that of its Jacobian
    bounds: tuple[Array, Array] | None = None
    constraints: tuple[ConeConstraint, ...] = ()
    group_labels: Labels = ()

    def __init__(self, dimension: int, parameter_count: int, is_complex: bool, row_index: Array | None = None) -> None:
        self.dimension, self.parameter_count, self.is_complex = dimension, parameter_count, is_complex
        self.dtype = complex if is_complex else float
        self.row_index = row_index
        stack_shape = () if row_index is None else (int(row_index.max()) + 1,)
        self.matrix_shape = (*stack_shape, dimension, dimension)

    @property
    @abstractmethod
    def parameter_names(self) -> Labels:
        """One name for each parameter."""

    @abstractmethod
    def compute_matrix(self, theta: Array) -> Array:
        """Return Σ(θ): (..., p) -> (..., *matrix_shape). It holds NaN where θ is outside the model's domain."""

    @abstractmethod
    def linearize(self, theta: Array) -> AffineModel:
        """Return the Jacobian at θ: the affine model whose basis matrices are Bₖ = ∂Σ/∂θₖ."""

    @abstractmethod
    def contract_hessian(self, theta: Array, weights: Array) -> Array:
        """Return the (p, p) matrix tr(G ∂²Σ/∂θₖ∂θₗ), for Hermitian `weights` G of shape `matrix_shape`."""

    def compute_scales(self, variances: Array) -> Array:
        """Return the change of each parameter that changes a covariance with these variances by about 100%."""
        return np.ones(self.parameter_count)

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        """Return the natural (lower, upper) limits of the parameters, such as (0, ∞) for a variance."""
        unbounded = np.full(self.parameter_count, np.inf)
        return self.bounds or (-unbounded, unbounded)

    def solve_closed_form(self, covariance: Array) -> tuple[Array, float] | None:
        """Return the θ that minimises L for the sample `covariance`, and L there; None if Newton's method is needed.

        No bound or constraint of the model may be active at θ.
        """
        return None

    def compute_components(self, theta: Array) -> dict[str, Array]:
        """Return the named arrays that Σ(θ) is built from, such as a matrix of loadings."""
        return {}


class Structure(ABC):
    """Base class of the covariance structures. `a + b` is the sum of two, and `a & b` their intersection.

    Examples
    --------
    >>> cg.Toeplitz() & cg.Correlation()
    Toeplitz() & Correlation()
    """

    @abstractmethod
    def bind(self, layout: DataLayout) -> CovarianceModel:
        """Return the model of this structure for data with this `layout`."""

    @property
    def parts(self) -> tuple[Structure, ...]:
        """The structures that this one is the intersection of."""
        return (self,)

    def keep_parametrization(self, model: CovarianceModel) -> Structure:
        """Return a structure whose parameters mean the same for any data as those of its fitted `model` do."""
        return self

    def __add__(self, other: Structure) -> Structure:
        from conegauss.structures.algebra import Sum

        if not isinstance(other, Structure):
            raise InputError(f"+ adds two structures, as in Toeplitz() + Fixed(matrix), not {other!r:.60}")
        return Sum(self, other)

    def __radd__(self, other: object) -> Structure:
        """The built-in `sum` starts from 0."""
        return self if isinstance(other, int) and other == 0 else self + other  # type: ignore[operator]

    def __and__(self, other: Structure) -> Structure:
        if not isinstance(other, Structure):
            raise InputError(f"& joins two structures, such as Toeplitz() & Correlation(), not {other!r}")
        return Intersection(*self.parts, *other.parts)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Intersection(Structure):
    """The matrices that have all of several structures. The parameters are those of the first."""

    def __init__(self, *parts: Structure) -> None:
        self._parts = parts

    @property
    def parts(self) -> tuple[Structure, ...]:
        return self._parts

    def bind(self, layout: DataLayout) -> CovarianceModel:
        return self._parts[0].bind(layout)

    def __repr__(self) -> str:
        return " & ".join(map(repr, self._parts))
