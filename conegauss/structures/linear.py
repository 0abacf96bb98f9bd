"""A general affine structure, a known matrix, and compound symmetry."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conegauss.errors import InputError
from conegauss.structures.base import DataLayout, Structure
from conegauss.structures.dense import DenseModel
from conegauss.utils.arrays import Array, as_hermitian, as_numeric_array, group_rows
from conegauss.utils.labels import align_square_frame, get_column_labels, match_labels
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import get_diagonal


class KnownMatrices:
    """Named Hermitian matrices of one order: each (d, d), or (n, d, d) with one for each row of the data.

    An entry of the second kind may be NaN, if the data do not observe both its variables.
    """

    def __init__(self, terms: Sequence[tuple[str, Any]]) -> None:
        self.names = [name for name, _ in terms]
        self.labels = next((labels for _, matrix in terms if (labels := get_column_labels(matrix))), None)
        self.matrices, self.known_masks = [], {}
        for name, matrix in terms:
            matrix = align_square_frame(matrix, self.labels or (), name)
            values = as_numeric_array(matrix, name, allow_nan=True) if len(_get_shape(matrix)) == 3 else None
            if values is not None and values.shape[1] == values.shape[2] and (is_unknown := np.isnan(values)).any():
                self.known_masks[name], matrix = ~is_unknown, np.where(is_unknown, 0, values)
            self.matrices.append(as_hermitian(matrix, name, stack=values is not None))
        for name, matrix in zip(self.names, self.matrices, strict=True):
            if matrix.shape[-1] != self.matrices[0].shape[-1]:
                raise InputError(
                    f"{name} has shape {matrix.shape} but {self.names[0]} has {self.matrices[0].shape}; "
                    "give matrices of one size"
                )

    def bind(self, layout: DataLayout, what: str) -> tuple[Array, Array | None]:
        """Return the matrices as (k, d, d) and None, or as (k, m, d, d) with the index of each row's."""
        matrices, d = self.matrices, self.matrices[0].shape[-1]
        if d != len(layout.labels):
            raise InputError(f"{what} is {d} x {d} but there are {len(layout.labels)} variables; make them agree")
        if self.labels is not None:
            order = match_labels(self.labels, layout.labels, what)
            # Frames are matched by label, and the matrices given with them follow their order.
            matrices = [matrix[..., order, :][..., order] for matrix in matrices]
        matrices, row_index = [layout.convert_values(matrix, what) for matrix in matrices], None
        if stacks := {name: matrix for name, matrix in zip(self.names, matrices, strict=True) if matrix.ndim == 3}:
            for name, stack in stacks.items():
                layout.check_row_count(len(stack), name)
                if (is_known := self.known_masks.get(name)) is not None and (observed := layout.observed) is not None:
                    layout.check_known((is_known | ~observed[:, None]).all(axis=2) & is_known.diagonal(0, 1, 2), name)
            first, row_index = group_rows(np.hstack([stack.reshape(len(stack), -1) for stack in stacks.values()]))
            check_memory(
                16.0 * len(matrices) * len(first) * d * d, f"{what} for {len(first)} rows", "use RandomEffects"
            )
            if len(first) == 1 and not self.known_masks:
                first, row_index = first[0], None
            matrices = list(np.broadcast_arrays(*(m[first] if m.ndim == 3 else m for m in matrices)))
        return np.array(matrices), row_index


class Fixed(Structure):
    """A known covariance with no parameter, as a term of a sum: the sampling errors of a meta-analysis.

    Parameters
    ----------
    V : array_like of shape (d, d) or (n, d, d), or str
        One matrix for all rows, or one for each, with NaN allowed where a value of the data is missing. A frame is
        matched by label. A name selects a column of known variances in the table of `repeated_measures`.

    Examples
    --------
    >>> effects, variances = np.array([0.1, 0.9, 0.5]), np.array([0.02, 0.02, 0.04])
    >>> structure = cg.Fixed(variances[:, None, None]) + cg.Identity()
    >>> cg.fit(effects[:, None], structure).parameters.round(3)
    array([0.092])
    """

    def __init__(self, V: Any) -> None:
        self.column = V if isinstance(V, str) else None
        if self.column is not None:
            return
        if len(_get_shape(V)) < 2:
            raise InputError(
                f"V must have shape (d, d) or (n, d, d), but has shape {_get_shape(V)}; for one variance for each "
                "variable use np.diag(V), and for one for each row V[:, None, None]"
            )
        self._matrices = self._validate(V, "V")

    @staticmethod
    def _validate(values: Any, name: str) -> KnownMatrices:
        matrices = KnownMatrices([(name, values)])
        if (least := get_diagonal(matrices.matrices[0]).min()) < 0:
            raise InputError(f"{name} holds the negative variance {least:g}; give variances and covariances")
        return matrices

    def bind(self, layout: DataLayout) -> DenseModel:
        if self.column is None:
            known = self._matrices
        else:
            variances, d = layout.read_columns([self.column])[..., 0], len(layout.labels)
            check_memory(32.0 * variances.size * d, f"{self!r} for {d} values a subject", "split the largest subjects")
            known = self._validate(variances[:, :, None] * np.eye(d), f"column {self.column!r}")
        (matrix,), row_index = known.bind(layout, "V")
        return DenseModel(np.empty((0, *matrix.shape)), (), layout.is_complex, matrix, row_index)

    def __repr__(self) -> str:
        return f"Fixed({self.column!r})" if self.column else f"Fixed(V of shape {self._matrices.matrices[0].shape})"


def _get_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of an array, a frame or nested lists; () if they are ragged."""
    try:
        return np.shape(value)
    except ValueError:
        return ()


# An eigenvalue of compound symmetry below this fraction of the variance is left to the tests of the general fit.
MIN_EIGENVALUE_RATIO = 1e-6


class Linear(Structure):
    """Σ = offset + Σₖ θₖ basis[k].

    Parameters
    ----------
    basis : sequence or mapping of array_like, each (d, d) or (n, d, d)
        Symmetric or Hermitian matrices. The keys of a mapping name the parameters. Frames are matched by label.
        With shape (n, d, d) each row of the data has its own matrix, which may be NaN where a value is missing.
    offset : (d, d) or (n, d, d) array_like, optional
        A constant term.
    nonnegative : bool or sequence of bool, default False
        Whether θₖ >= 0: one flag for all parameters, or one for each.

    Examples
    --------
    >>> components = cg.Linear({"shared": np.ones((2, 2)), "noise": np.eye(2)}, nonnegative=True)
    >>> cg.fit(cov=[[3, 1], [1, 3]], structure=components).parameters.round(6)
    array([1., 2.])
    """

    def __init__(self, basis: Any, offset: Any = None, nonnegative: Any = False) -> None:
        try:
            named = dict(basis) if isinstance(basis, Mapping) else {f"basis[{k}]": m for k, m in enumerate(basis)}
        except TypeError:
            raise InputError(f"basis must be a list of matrices, not {basis!r}") from None
        if not named:
            raise InputError("basis is empty; give at least one matrix")
        self.names = tuple(map(str, named))
        flags = np.array(nonnegative, object)
        if flags.shape not in ((), (len(named),)) or not all(flag in (True, False) for flag in flags.flat):
            raise InputError(
                f"nonnegative must be True, False or a list of {len(named)} such flags, one for each basis matrix, "
                f"not {nonnegative!r:.60}"
            )
        self.nonnegative = np.broadcast_to(flags.astype(bool), len(named))
        terms = list(zip(self.names, named.values(), strict=True))
        terms += [] if offset is None else [("offset", offset)]
        self._matrices = KnownMatrices(terms)

    def bind(self, layout: DataLayout) -> DenseModel:
        (matrices, row_index), count = self._matrices.bind(layout, "the basis"), len(self.names)
        offset = matrices[count] if len(matrices) > count else None
        model = DenseModel(matrices[:count], self.names, layout.is_complex, offset, row_index)
        if self.nonnegative.any():
            model.bounds = np.where(self.nonnegative, 0.0, -np.inf), np.full(count, np.inf)
        return model

    def __repr__(self) -> str:
        offset = ", offset" if len(self._matrices.names) > len(self.names) else ""
        count = np.count_nonzero(self.nonnegative)
        flags = ", nonnegative" if self.nonnegative.all() else f", {count} nonnegative" if count else ""
        return f"Linear({len(self.names)} matrices{offset}{flags})"


class CompoundSymmetry(Structure):
    """One common variance and one common covariance, of either sign.

    Examples
    --------
    >>> cg.fit(cov=[[1, 0.5], [0.5, 3]], structure=cg.CompoundSymmetry()).parameters.round(6)
    array([2. , 0.5])
    """

    def bind(self, layout: DataLayout) -> DenseModel:
        return CompoundSymmetryModel(len(layout.labels), layout.is_complex)


class CompoundSymmetryModel(DenseModel):
    has_independent_basis = True
    is_closed_under_inversion = True

    def __init__(self, d: int, is_complex: bool) -> None:
        matrices = np.zeros((2, d, d))
        matrices[1] = 1
        matrices[:, range(d), range(d)] = [[1], [0]]
        super().__init__(matrices[:d], ("variance", "covariance")[:d], is_complex)

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        return np.array([0, -np.inf])[: self.parameter_count], np.full(self.parameter_count, np.inf)

    def find_interior_point(self, variances: Array) -> Array:
        return np.array([variances.mean(), 0.0])[: self.parameter_count]

    def estimate_parameters(self, matrices: Array) -> Array:
        d = self.dimension
        return self.apply_adjoint(matrices) / np.array([d, d * (d - 1)])[: self.parameter_count]

    def solve_closed_form(self, covariance: Array) -> tuple[Array, float] | None:
        """Σ has the variances of S along the constant vector and, on average, across it."""
        d, theta = self.dimension, self.estimate_parameters(covariance)
        along, across = theta[0] + (d - 1) * theta[-1], theta[0] - theta[-1]
        if not min(along, across) > MIN_EIGENVALUE_RATIO * theta[0]:
            return None
        return theta, float(np.log(along) + (d - 1) * np.log(across) + d)
