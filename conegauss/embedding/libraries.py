"""The few operations that embedding needs from a modelling library, for each of the three."""

import math
from abc import ABC, abstractmethod
from importlib.util import find_spec
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from conegauss_backends import cvxpy as for_cvxpy
from conegauss_backends import mosek as for_fusion
from conegauss_backends import picos as for_picos
from scipy import sparse

from conegauss.errors import Argument, InputError, make_missing_extra_error
from conegauss.ir import StandardForm
from conegauss.utils.arrays import Array, as_numeric_array, symmetrize

_SERIAL_NUMBERS = count(1)  # the variables of a PICOS problem must differ in name


class AffineMatrix(NamedTuple):
    """A user's matrix. `parts` hold its entries by rows: the real parts, then any imaginary parts.

    `constant` is its value where the unknowns are 0, and `linear` what generic ones of about size 1 add.
    """

    parts: list[Any]
    constant: Array
    linear: Array
    unknown_count: int


class Library(ABC):
    @abstractmethod
    def read_matrix(self, matrix: Any, dimension: int) -> AffineMatrix:
        """Decompose an expression; raise `InputError` unless it is affine and `dimension` x `dimension`."""

    @abstractmethod
    def lower_form(self, form: StandardForm, leading: int) -> tuple[Any, Any, list[Any]]:
        """State `form` in new unknowns; return the `leading` ones, the objective and the constraints."""

    @abstractmethod
    def apply(self, matrix: sparse.sparray, vector: Any, offset: Array | None = None) -> Any:
        """Return the expression `matrix @ vector + offset`."""

    @abstractmethod
    def make_matrix(self, parts: list[Any], dimension: int) -> Any:
        """Return the matrix with these parts."""

    @abstractmethod
    def get_value(self, unknowns: Any) -> Array | None:
        """Return the value of the unknowns of `lower_form` after the user's solve; None if it gave no point."""

    @abstractmethod
    def stack(self, vectors: list[Any]) -> Any:
        """Return the concatenation of the vectors."""

    def equate(self, left: Any, right: Any) -> Any:
        return left == right


def _check_shape(shape: Any, dimension: int) -> None:
    if tuple(shape) != (dimension, dimension):
        raise InputError(
            f"the matrix has shape {tuple(map(int, shape))}, but the data have {dimension} variables; "
            f"pass a {dimension} x {dimension} expression"
        )


def _make_non_affine_error(matrix: Any) -> InputError:
    return InputError(
        f"the matrix {matrix!s:.80} is not affine in its variables, so its likelihood is not convex; "
        "make the covariance a variable of its own"
    )


def _make_generic_values(index: Array) -> Array:
    return np.asarray(2 + np.sin(index * math.e))


def _apply_attributes(leaf: Any, point: Array) -> Array:
    """Project onto the linear attributes of a CVXPY leaf. Its own projection would also clip to any bounds."""
    if leaf.attributes["diag"]:
        return np.diag(point.diagonal())
    if leaf.attributes["sparsity"]:
        mask = np.zeros(leaf.shape)
        mask[tuple(leaf.sparse_idx)] = 1
        point = point * mask
    return (
        symmetrize(point) if any(leaf.attributes[name] for name in ("symmetric", "hermitian", "PSD", "NSD")) else point
    )


class Cvxpy(Library):
    def read_matrix(self, matrix: Any, dimension: int) -> AffineMatrix:
        import cvxpy

        _check_shape(matrix.shape, dimension)
        if not matrix.is_affine():
            raise _make_non_affine_error(matrix)
        # Copies are evaluated, so the values of the user's variables stay as they are.
        zeros, points, unknown_count = {}, {}, 0
        for leaf in matrix.variables() + [p for p in matrix.parameters() if p.value is None]:
            real, imaginary = _make_generic_values(
                np.arange(unknown_count, unknown_count := unknown_count + 2 * leaf.size)
            ).reshape(2, *leaf.shape)
            point = _apply_attributes(leaf, real * (not leaf.is_imag()) + 1j * imaginary if leaf.is_complex() else real)
            points[id(leaf)] = cvxpy.Constant(point)
            zeros[id(leaf)] = cvxpy.Constant(point * isinstance(leaf, cvxpy.Parameter))
        constant, generic = (as_numeric_array(matrix.tree_copy(at).value, "the matrix") for at in (zeros, points))
        parts = [cvxpy.real(matrix), cvxpy.imag(matrix)] if matrix.is_complex() else [matrix]
        return AffineMatrix([cvxpy.vec(part, "C") for part in parts], constant, generic - constant, unknown_count // 2)

    def lower_form(self, form: StandardForm, leading: int) -> tuple[Any, Any, list[Any]]:
        x, objective, constraints = for_cvxpy.lower_form(form)
        return x[:leading], objective, constraints

    def apply(self, matrix: sparse.sparray, vector: Any, offset: Array | None = None) -> Any:
        return matrix @ vector if offset is None else matrix @ vector + offset

    def stack(self, vectors: list[Any]) -> Any:
        import cvxpy

        return cvxpy.hstack(vectors)

    def mark_convex(self, objective: Any) -> Any:
        """Add a convex term whose minimum is 0, so that the DCP rules refuse to maximise or square the objective."""
        import cvxpy

        return objective + cvxpy.abs(cvxpy.Variable())

    def make_matrix(self, parts: list[Any], dimension: int) -> Any:
        import cvxpy

        real, *imaginary = (cvxpy.reshape(part, (dimension, dimension), "C") for part in parts)
        return cvxpy.hermitian_wrap(real + 1j * imaginary[0]) if imaginary else cvxpy.symmetric_wrap(real)

    def get_value(self, unknowns: Any) -> Array | None:
        return unknowns.value  # type: ignore[no-any-return]


class Picos(Library):
    def read_matrix(self, matrix: Any, dimension: int) -> AffineMatrix:
        import cvxopt
        from picos.expressions import ComplexAffineExpression

        if not isinstance(matrix := matrix.refined, ComplexAffineExpression):
            raise _make_non_affine_error(matrix)
        _check_shape(matrix.shape, dimension)
        parts = [matrix.real, matrix.imag] if matrix.complex else [matrix]
        linear, unknown_count = np.zeros(dimension**2), 0
        for leaf, coefficients in matrix._linear_coefs.items():
            point = cvxopt.matrix(
                _make_generic_values(np.arange(unknown_count, unknown_count := unknown_count + leaf.dim))
            )
            linear = linear + np.ravel(coefficients * point)
        constant = np.array(cvxopt.matrix(matrix.cst.value_as_matrix))
        return AffineMatrix([part.T.vec for part in parts], constant, linear.reshape(constant.shape).T, unknown_count)

    def lower_form(self, form: StandardForm, leading: int) -> tuple[Any, Any, list[Any]]:
        form, _ = for_picos.remove_dependent_equalities(form)
        variables, objective, constraints = for_picos.lower_form(form, f"conegauss_{next(_SERIAL_NUMBERS)}")
        whole, rest = divmod(leading, variables[0].dim)
        pieces = variables[:whole] + ([variables[whole][:rest]] if rest else [])
        return self.stack(pieces), objective, constraints

    def apply(self, matrix: sparse.sparray, vector: Any, offset: Array | None = None) -> Any:
        return for_picos.build_affine(matrix, vector, offset)

    def stack(self, vectors: list[Any]) -> Any:
        import picos

        return picos.block([[vector] for vector in vectors]) if len(vectors) > 1 else vectors[0]

    def make_matrix(self, parts: list[Any], dimension: int) -> Any:
        real, *imaginary = (part.reshaped((dimension, dimension)).T for part in parts)
        return (real + 1j * imaginary[0] if imaginary else real).renamed("Σ")

    def get_value(self, unknowns: Any) -> Array | None:
        return np.ravel(unknowns.np) if unknowns.valued else None


class Fusion(Library):
    """Fusion has no complex numbers, so a Hermitian matrix is a pair (real part, imaginary part)."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def read_matrix(self, matrix: Any, dimension: int) -> AffineMatrix:
        from mosek.fusion import Expr

        parts = matrix if isinstance(matrix, tuple) else (matrix,)
        for part in parts:
            _check_shape(part.getShape(), dimension)
        values, unknowns = zip(*map(self._evaluate, parts), strict=True)
        value = values[0] + 1j * values[1] if len(parts) == 2 else values[0]
        constant, linear = value.reshape(2, dimension, dimension)
        return AffineMatrix([Expr.flatten(part) for part in parts], constant, linear, sum(unknowns))

    @staticmethod
    def _evaluate(expression: Any) -> tuple[Array, int]:
        """Return the constant and linear parts, and the number of unknowns.

        `eval` leaves sparse rows on a work stack. Unknown 0 is Fusion's own, and is fixed at 1.
        """
        from mosek.fusion import WorkStack

        rows, size = WorkStack(), expression.getSize()
        expression.eval(rows, WorkStack(), WorkStack())
        rows.pop_expr()
        stored = rows.i64[rows.sp_base :][: rows.nelem] if rows.hassp else np.arange(rows.nelem)
        entry = stored.repeat(np.diff(rows.i32[rows.ptr_base :][: rows.nelem + 1]))
        unknown, coefficient = rows.i64[rows.nidxs_base :][: rows.nnz], rows.f64[rows.cof_base :][: rows.nnz]
        terms = coefficient * np.where(unknown, _make_generic_values(unknown), 1)
        return np.bincount(entry + size * (unknown != 0), terms, 2 * size), len(np.unique(unknown))

    def lower_form(self, form: StandardForm, leading: int) -> tuple[Any, Any, list[Any]]:
        return for_fusion.lower_form(form, self.model, leading)

    def apply(self, matrix: sparse.sparray, vector: Any, offset: Array | None = None) -> Any:
        from mosek.fusion import ExprCompress

        # Fusion keeps repeated terms apart unless asked, and a chain of products would multiply them.
        return ExprCompress(for_fusion.build_affine(matrix, vector, offset))

    def stack(self, vectors: list[Any]) -> Any:
        from mosek.fusion import Expr

        return Expr.vstack(vectors)

    def make_matrix(self, parts: list[Any], dimension: int) -> Any:
        from mosek.fusion import Expr

        squares = tuple(Expr.reshape(part, dimension, dimension) for part in parts)
        return squares if len(squares) == 2 else squares[0]

    def equate(self, left: Any, right: Any) -> Any:
        from mosek.fusion import Domain, Expr

        return self.model.constraint(Expr.sub(left, right), Domain.equalsTo(0.0))

    def get_value(self, unknowns: Any) -> Array | None:
        from mosek.fusion import SolutionError

        try:
            return np.array(unknowns.level())
        except SolutionError:
            return None


def get_library_name(value: Any) -> str:
    """Return the modelling library whose class `value` has, or derives from; empty if there is none."""
    modules = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((module for module in modules if module in ("cvxpy", "picos", "mosek")), "")


def detect_library(matrix: Any) -> Library:
    """Return the library of a user's expression."""
    parts = matrix if isinstance(matrix, tuple) and len(matrix) == 2 else (matrix,)
    if all(get_library_name(part) == "mosek" and hasattr(part, "getShape") for part in parts):
        models = {id(model): model for part in parts if (model := part.getModel()) is not None}
        if len(models) == 1:
            return Fusion(*models.values())
    elif get_library_name(matrix) == "cvxpy" and hasattr(matrix, "is_affine"):
        return Cvxpy()
    elif get_library_name(matrix) == "picos" and hasattr(matrix, "refined"):
        return Picos()
    if any(get_library_name(part) == "mosek" for part in parts):
        raise InputError(
            "in Fusion, pass a matrix expression in the variables of one model, which is found from it: "
            "term = cg.embed(M.variable(Domain.inPSDCone(d)), cov=S), then "
            "M.objective(ObjectiveSense.Minimize, term.objective). The constraints are added to M for you"
        )
    raise InputError(
        "the first argument must be a matrix expression of CVXPY, PICOS or Fusion, or come from cg.variable, "
        f"not {type(matrix).__name__}; call cg.embed(matrix, data) or cg.embed(matrix, cov=S)"
    )


def get_library(library: Any) -> Library:
    """Return the library for "cvxpy", "picos" or a Fusion model."""
    if get_library_name(library) == "mosek" and hasattr(library, "getTask"):
        return Fusion(library)
    if not isinstance(library, str) or library not in ("cvxpy", "picos"):
        raise InputError(f"library must be 'cvxpy', 'picos' or a Fusion Model object, not {library!r}")
    if find_spec(library) is None:
        raise make_missing_extra_error(f"a variable in {library}", library)
    return Cvxpy() if library == "cvxpy" else Picos()


def check_numeric(**arguments: Any) -> None:
    """Raise `InputError` if one of these keyword arguments is an expression of a modelling library."""
    for name, value in arguments.items():
        if get_library_name(value):
            raise InputError(
                t"{Argument(name)} must hold numbers, not a {type(value).__name__} of the model; "
                t"for new data in CVXPY, embed with updatable=True and call term.update"
            )
