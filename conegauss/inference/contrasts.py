"""Linear hypotheses about the coefficients, from arrays, mappings or text."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from conegauss.errors import InputError
from conegauss.utils.arrays import Array, as_numeric_array
from conegauss.utils.labels import Labels, format_labels, get_column_labels

# A level in a coefficient's name, as in "arm[T.drug]".
_LEVEL = re.compile(r"\[[^\]]*\](?=:|$)")


def read_hypothesis(hypothesis: Any, names: Labels, is_complex: bool) -> tuple[Array, Array]:
    """Return L and c of Lβ = c for the coefficients `names`. L is (q,) for one contrast and otherwise (k, q)."""
    if isinstance(hypothesis, list | tuple) and hypothesis and all(isinstance(row, str) for row in hypothesis):
        rows = np.vstack([_parse_hypothesis(row, names) for row in hypothesis])
    elif isinstance(hypothesis, str):
        rows = _parse_hypothesis(hypothesis, names)
    else:
        weights = _read_weights(hypothesis, names)
        rows = np.concatenate([weights, np.zeros((*weights.shape[:-1], 1))], axis=-1)
    if np.iscomplexobj(rows) and not is_complex:
        raise InputError("the contrast is complex but the coefficients are real; test its two parts jointly")
    if not rows[..., :-1].any(axis=-1).all():
        raise InputError("a contrast is zero for every coefficient; give some coefficient a weight in each row")
    return rows[..., :-1], -rows[..., -1]


def _read_weights(hypothesis: Any, names: Labels) -> Array:
    given = get_column_labels(hypothesis)
    if given is None and (isinstance(hypothesis, Mapping) or hasattr(hypothesis, "iloc")):
        given, hypothesis = tuple(map(str, hypothesis.keys())), [weight for _, weight in hypothesis.items()]
    weights = as_numeric_array(hypothesis, "the contrast")
    if given is not None and given != tuple(map(str, range(len(names)))):
        if unknown := [name for name in given if name not in names]:
            raise InputError(
                f"the contrast names {format_labels(unknown)}; the coefficients are {format_labels(names)}"
            )
        return weights @ np.eye(len(names))[[names.index(name) for name in given]]
    if weights.ndim not in (1, 2) or weights.shape[-1] != len(names) or not weights.size:
        raise InputError(
            f"the contrast must have shape ({len(names)},) or (k, {len(names)}), with a weight for each of "
            f"{format_labels(names)}, but has shape {weights.shape}"
        )
    return weights


def _parse_hypothesis(text: str, names: Labels) -> Array:
    """Return the weights of the coefficients, then the constant, of each comma-separated equation in `text`."""
    identity, name = np.eye(len(names) + 1), text.strip()
    if name in names:
        return identity[names.index(name)]
    if term_columns := [k for k, column in enumerate(names) if _LEVEL.sub("", column) == name]:
        return identity[term_columns[0] if len(term_columns) == 1 else term_columns]
    # Names hold brackets, colons and spaces, so they become identifiers before Python parses the text.
    longest_first = sorted(names, key=len, reverse=True)
    quoted = "|".join(map(re.escape, longest_first))
    bare = "|".join(re.escape(name) for name in longest_first if not re.fullmatch(r"[-+\d.]*", name)) or "(?!)"
    pattern = rf"`({quoted})`|(?<![\w.])({bare})(?![\w.\[:])"
    source = re.sub(pattern, lambda match: f"_{names.index(match[1] or match[2])}", name)

    def evaluate(node: ast.expr) -> Array:
        match node:
            case ast.Name(identifier) if re.fullmatch(r"_\d+", identifier) and identifier not in text:
                return identity[int(identifier[1:])]
            case ast.Constant(int() | float() | complex() as number):
                return number * identity[-1]
            case ast.UnaryOp(ast.UAdd() | ast.USub() as sign, operand):
                return evaluate(operand) * (1 if isinstance(sign, ast.UAdd) else -1)
            case ast.BinOp(left, ast.Add(), right):
                return evaluate(left) + evaluate(right)
            case ast.BinOp(left, ast.Sub(), right):
                return evaluate(left) - evaluate(right)
            case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
                first, second = evaluate(left), evaluate(right)
                if not second[:-1].any() and (second[-1] or isinstance(operator, ast.Mult)):
                    return first * second[-1] if isinstance(operator, ast.Mult) else first / second[-1]
                if not first[:-1].any() and isinstance(operator, ast.Mult):
                    return first[-1] * second
        raise SyntaxError

    try:
        rows = []
        for equation in source.split(","):
            sides = [evaluate(ast.parse(side.strip(), mode="eval").body) for side in re.split("==?", equation)]
            rows += [left - right for left, right in zip(sides, sides[1:] or [0 * sides[0]], strict=False)]
    except SyntaxError, RecursionError, OverflowError:
        raise InputError(
            f"the hypothesis {text!r:.200} is not a list of linear equations in the coefficients "
            f"{format_labels(names)}; write it like '`{names[-1]}` - 2 * `{names[0]}` = 0'"
        ) from None
    return as_numeric_array(rows[0] if len(rows) == 1 else rows, "the contrast")
