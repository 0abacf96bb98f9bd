"""Model matrices from formulas. formulaic evaluates terms as Python, so their syntax is restricted first."""

import ast
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from conegauss.errors import InputError, make_missing_extra_error
from conegauss.utils.arrays import Array, as_numeric_array
from conegauss.utils.labels import Labels, format_labels, format_list

if TYPE_CHECKING:
    import pandas as pd

_REDUCTIONS = frozenset(["mean", "median", "std", "min", "max", "sum"])
_COLUMN_METHODS = _REDUCTIONS | {"abs", "isin"}
_NUMPY_NAMES = (
    _REDUCTIONS
    | {name for name, value in vars(np).items() if isinstance(value, np.ufunc)}
    | {"where", "clip", "round", "sinc", "isin", "real", "imag", "pi", "e", "inf"}
)
_CONTRASTS = frozenset(["treatment", "SAS", "sum", "helmert", "diff", "poly", "custom"])
_OPERATIONS = (
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
    *(ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.keyword, ast.Load),
)
# Quoted text, or a name that contains dots.
_TOKEN = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|(?<![\w.])[^\W\d]\w*(?:\.\w*)+""")


def build_model_matrix(
    frame: pd.DataFrame, formula: str, response: str | None = None, new_frame: pd.DataFrame | None = None
) -> tuple[Array, Labels]:
    """Return the (rows, coefficients) matrix of `formula` on `frame`, and the names of its columns.

    `response` may stand on the left side of the formula, and nowhere else. With `new_frame` the matrix is that of its
    rows, coded with the levels and transforms of `frame`, and NaN in a row with a missing covariate.
    """
    try:
        import formulaic
    except ImportError:
        raise make_missing_extra_error("a formula", "formula") from None

    try:
        terms = _parse_formula(_quote_columns(formula, frame))
        if hasattr(terms, "lhs"):
            if [str(term).strip("`") for term in terms.lhs] != [response]:
                raise InputError(f"the left side of the formula must be {response!r}, or be left out")
            terms = terms.rhs
        if not isinstance(terms, formulaic.SimpleFormula) or not len(terms):
            raise InputError(f"the formula {formula!r} must be one sum of terms, such as 'arm * C(week)'")
        variables = {name for term in terms for factor in term.factors for name in _find_variables(factor, frame)}
        if response in variables:
            raise InputError(f"the response {response!r} cannot explain itself; take it out of the terms")
        used = [name for name in frame.columns if name in variables]
        check_complete(frame, used)
        with np.errstate(all="ignore"):  # a value that is not finite is reported below
            if new_frame is None and (products := _multiply_columns(terms, frame)) is not None:
                matrix, columns = products
            else:
                matrix = formulaic.model_matrix(terms, _select_columns(frame, used), context={}, na_action="raise")
                columns = matrix.columns
                if new_frame is not None:
                    matrix = _code_new_rows(matrix.model_spec, new_frame, used)
    except InputError:
        raise
    except (formulaic.errors.FormulaicError, SyntaxError, ValueError, TypeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")  # the rest repeats the formula in terminal colours
        raise InputError(
            f"the formula {formula!r} cannot be evaluated on this table: {reason}. Write one sum of terms, with "
            "C(name) for a factor; random effects belong in the structure, as in RandomEffects('1 + time')"
        ) from error
    names = (
        _TOKEN.sub(lambda name: name[0] if name[0] in formula else name[0].strip("`"), str(column))
        for column in columns
    )
    return as_numeric_array(matrix, f"the design of {formula!r}", allow_nan=new_frame is not None), tuple(names)


def find_formula_variables(frame: pd.DataFrame, formula: str) -> dict[str, bool]:
    """Return the columns that the terms of a valid `formula` read, and whether each is a factor."""
    import pandas as pd

    terms = _parse_formula(_quote_columns(formula, frame))
    variables: dict[str, bool] = {}
    for factor in (factor for term in getattr(terms, "rhs", terms) for factor in term.factors):
        for name in _find_variables(factor, frame):
            is_coded = re.match(rf"""C\((Q\()?[`'"]?{re.escape(name)}[`'"]?[,)]""", factor.expr) is not None
            variables[name] = variables.get(name) or is_coded or not pd.api.types.is_numeric_dtype(frame[name])
    return variables


def _quote_columns(formula: str, frame: pd.DataFrame) -> str:
    """R allows dots in names; unquoted, Python would read an attribute."""
    return _TOKEN.sub(lambda name: f"`{name[0]}`" if name[0] in frame else name[0], formula)


def check_complete(frame: pd.DataFrame, names: Iterable[str]) -> None:
    """Raise InputError if one of the columns `names` of `frame` has a missing value."""
    for name in names:
        if (missing := frame[name].array.isna()).any():
            raise InputError(
                f"{name!r} is missing in row {format_list(frame.index[missing])} of the table, counting from 0; "
                "fill it in or drop those rows, since only the response may have missing values"
            )


@lru_cache(maxsize=64)
def _parse_formula(formula: str) -> Any:
    import formulaic

    return formulaic.Formula(formula)


def _multiply_columns(terms: Any, frame: pd.DataFrame) -> tuple[Array, list[str]] | None:
    """Return the matrix and its column names if every term is 1 or a product of numeric columns; otherwise None.

    formulaic takes longer over such a formula than the fit of a few hundred subjects.
    """
    matrix = np.ones((len(frame), len(terms)))
    for index, term in enumerate(terms):
        for factor in term.factors if term != "1" else ():
            column = frame.get(factor.expr) if factor.eval_method.value == "lookup" else None
            if column is None or not isinstance(column.dtype, np.dtype) or column.dtype.kind not in "iuf":
                return None
            matrix[:, index] *= column.to_numpy()
    return matrix, ["Intercept" if term == "1" else ":".join(f.expr for f in term.factors) for term in terms]


def _select_columns(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Return the columns `names`, with text as categories. A level that no row has would leave a column of zeros."""
    import pandas as pd

    frame = frame[names].infer_objects()
    for name, dtype in frame.dtypes.items():
        if isinstance(dtype, pd.CategoricalDtype):
            frame[name] = frame[name].cat.remove_unused_categories()
        elif pd.api.types.is_string_dtype(frame[name]):
            frame[name] = frame[name].astype("category")
    return frame


def _code_new_rows(model_spec: Any, frame: pd.DataFrame, names: list[str]) -> Array:
    from formulaic.errors import DataMismatchWarning

    if absent := [name for name in names if name not in frame]:
        raise InputError(f"the new table has no column {format_labels(absent)}, which the fitted formula uses")
    is_complete = frame[names].notna().all(axis=1).to_numpy()
    try:
        with warnings.catch_warnings(action="error", category=DataMismatchWarning):
            values = np.asarray(model_spec.get_model_matrix(_select_columns(frame[is_complete], names), context={}))
    except DataMismatchWarning as mismatch:
        raise InputError(f"the new table has a factor level that the fit has not seen ({mismatch})") from None
    matrix = np.full((len(frame), values.shape[1]), np.nan, np.result_type(values, float))
    matrix[is_complete] = values
    return matrix


def _find_variables(factor: Any, columns: Collection[str]) -> list[str]:
    """Return the columns that a formulaic factor reads. Raise InputError if it could do anything but compute."""
    from formulaic.transforms import TRANSFORMS
    from formulaic.utils.code import sanitize_variable_names

    if factor.eval_method.value != "python":
        return [factor.expr] if factor.eval_method.value == "lookup" else []
    aliases: dict[str, str] = {}
    # formulaic's own unquoting, so that the expression checked is the one evaluated.
    expression = ast.parse(sanitize_variable_names(factor.expr, {}, aliases), mode="eval").body
    functions = {name for name, value in TRANSFORMS.items() if callable(value)} | {"abs", "range"}

    def visit(node: ast.AST) -> Iterator[str]:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
                yield name
            case ast.Name(name) if aliases.get(name, name) in columns:
                yield aliases.get(name, name)
            case ast.Name(name) if name in functions:
                pass
            case ast.Name(name) if name not in TRANSFORMS:
                raise InputError(f"the formula names {aliases.get(name, name)!r}, which is no column of the table")
            case ast.Attribute(ast.Name("np"), name) if name in _NUMPY_NAMES:
                pass
            case ast.Attribute(ast.Name("contr"), name) if name in _CONTRASTS:
                pass
            case ast.Attribute(value, name) if name in _COLUMN_METHODS:
                yield from visit(value)
            case ast.Call(function, arguments, keywords) if isinstance(function, ast.Attribute) or getattr(
                function, "id", None
            ) in functions - {"Q"}:
                for child in [*([function] if isinstance(function, ast.Attribute) else []), *arguments, *keywords]:
                    yield from visit(child)
            case _ if isinstance(node, _OPERATIONS):
                for child in ast.iter_child_nodes(node):
                    yield from visit(child)
            case _:
                raise InputError(
                    f"{ast.unparse(node)!r} is not allowed in a formula, which may use columns, arithmetic, NumPy's "
                    "elementwise functions and formulaic's transforms; compute the term as a column of the table"
                )

    return list(visit(expression))
