"""Structures from their shell spelling.

structure := sum ("+" sum)*        the intersection; "&" is the same
sum       := term (" plus " term)*
term      := "(" structure ")" | NAME [":" ITEM ("," ITEM)*]
"""

import inspect
import operator
import re
from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

import conegauss as cg
from conegauss.cli.settings import parse_value
from conegauss.errors import InputError
from conegauss.tables import Layout, find_columns, read_array, read_matrix, read_text, read_variable_table
from conegauss.utils.labels import Labels, match_labels

_WITHOUT_ARGUMENTS = {
    "unstructured": "Unstructured",
    "correlation": "Correlation",
    "compound-symmetry": "CompoundSymmetry",
    "identity": "Identity",
    "diagonal": "Diagonal",
    "antedependence": "Antedependence",
}
# Each is built by the method of `StructureReader` that is named after it.
_EXAMPLES = {
    "toeplitz": "2",
    "autoregressive": "2",
    "pattern": "mask.csv",
    "tree": "tree.nwk,lengths=given",
    "linear": "first.csv,second.csv,offset=known.csv,nonnegative",
    "geodesic": "a.csv,b.csv,lower=0,upper=1",
    "fixed": "known.csv",
    "random": "1+time,structure=diagonal",
    "matern": "x,y,nu=1.5",
    "heterogeneous": "autoregressive",
    "factor": "2",
    "kronecker": "unstructured,autoregressive,shape=2x3",
}
_NAMES = [*_WITHOUT_ARGUMENTS, *_EXAMPLES]
# An operator that no structure follows belongs to a file name, a formula or a number.
_BEFORE_STRUCTURE = rf"(?=[(\s]*(?:{'|'.join(_NAMES).replace('-', '[-_]')})(?:[:+&)\s]|$))"
_OPERATORS = {rf"(?i)\s*[+&]\s*{_BEFORE_STRUCTURE}": operator.and_, r"(?i)\s+plus\s+": operator.add}


def _get_depths(text: str) -> list[int]:
    """Return the nesting depth after each character. Unbalanced brackets, as in a file name, do not nest."""
    depths = list(accumulate((character in "([{") - (character in ")]}") for character in text))
    return [0] * len(text) if text and depths[-1] else depths


def _split_outside_brackets(text: str, pattern: str) -> list[str]:
    depths = _get_depths(text)
    spans = [match.span() for match in re.finditer(pattern, text) if not depths[match.start()]]
    starts, stops = [0, *(stop for _, stop in spans)], [*(start for start, _ in spans), len(text)]
    return [text[start:stop].strip() for start, stop in zip(starts, stops, strict=True)]


def _remove_parentheses(text: str) -> str:
    is_enclosed = text.startswith("(") and text.endswith(")") and all(_get_depths(text)[:-1])
    return text[1:-1] if is_enclosed else text


class StructureReader:
    """Builds structures for the variables `labels`, and lists in `files` what it read.

    `columns` are those of the long table, if the data come from one.
    """

    def __init__(self, labels: Labels, layout: Layout, columns: Labels | None = None) -> None:
        self.labels, self.layout, self.columns = labels, layout, columns
        self.files: list[str] = []
        # The factors of a Kronecker product and the covariance of random effects have variables of their own.
        self._is_nested = False

    def __call__(self, spec: str) -> Any:
        for pattern, combine in _OPERATORS.items():
            if len(parts := _split_outside_brackets(spec, pattern)) > 1:
                return reduce(combine, map(self, parts))
        if (inner := _remove_parentheses(spec := spec.strip())) != spec:
            return self(inner)
        word, _, argument = spec.partition(":")
        name = word.lower().replace("_", "-")
        if name in _WITHOUT_ARGUMENTS:
            if argument:
                raise InputError(f"{name} takes nothing after its name; write --structure {name}")
            return getattr(cg, _WITHOUT_ARGUMENTS[name])()
        if name not in _EXAMPLES:
            raise InputError(f"there is no structure {word!r}; choose from {', '.join(_NAMES)}")
        build: Callable[..., Any] = getattr(self, f"_build_{name}")
        signature = inspect.signature(build)
        # A structure of one argument takes the whole text, commas included.
        is_whole = len(signature.parameters) == 1 and "*" not in str(signature)
        items = [argument] if is_whole else _split_outside_brackets(argument, ",")
        positional, keywords = [], {}
        for item in filter(None, items):
            key, equals, value = item.partition("=")
            if equals and key in signature.parameters and signature.parameters[key].kind.name == "KEYWORD_ONLY":
                keywords[key] = value
            else:
                positional.append(item)
        try:
            signature.bind(*positional, **keywords)
        except TypeError:
            problem = f"cannot take {argument!r}" if argument else "needs its input"
            raise InputError(f"{name} {problem}; write it as in --structure {name}:{_EXAMPLES[name]}") from None
        return build(*positional, **keywords)

    def _read_nested(self, spec: str) -> Any:
        was_nested, self._is_nested = self._is_nested, True
        structure = self(spec)
        self._is_nested = was_nested
        return structure

    def _register_file(self, name: str) -> str:
        # A shell does not expand a ~ that follows a colon.
        self.files.append(str(Path.home() / name[2:]) if name.startswith("~/") else name)
        return self.files[-1]

    def read_matrix(self, name: str) -> Any:
        """Return a matrix in the variables' order. One with names may cover more variables than are fitted."""
        table = read_matrix(self._register_file(name), self.layout)
        if self._is_nested:
            return table.values
        if table.labels is not None and set(table.labels) >= set(self.labels):
            order = find_columns(table.labels, self.labels)
        elif len(table.values) == len(self.labels):
            order = match_labels(table.labels, self.labels, name)
        else:
            size = len(table.values)
            raise InputError(f"{name} is {size} x {size} but there are {len(self.labels)} variables; make them agree")
        return table.values[np.ix_(order, order)]

    def read_variable_table(self, name: str) -> Any:
        if self._is_nested:
            return read_array(self._register_file(name), 1, 2)
        return read_variable_table(self._register_file(name), self.labels, self.layout)

    def _names_columns(self, text: str) -> bool:
        """Return whether `text` refers to the long table and not to a file."""
        return self.columns is not None and (text in self.columns or not Path(text).expanduser().is_file())

    def _build_toeplitz(self, bandwidth: str | None = None) -> Any:
        return cg.Toeplitz(None if bandwidth is None else parse_value(bandwidth))

    def _build_autoregressive(self, order: str = "1") -> Any:
        return cg.Autoregressive(parse_value(order))

    def _build_pattern(self, mask: str) -> Any:
        return cg.Pattern(self.read_matrix(mask))

    def _build_tree(self, argument: str) -> Any:
        tree, *lengths = re.split(r",lengths=(?=\w+$)", argument)
        text = tree if tree.startswith("(") else read_text(self._register_file(tree))
        return cg.Tree(text, **({"lengths": lengths[0]} if lengths else {}))

    def _build_linear(self, *items: str) -> Any:
        offsets = [item.removeprefix("offset=") for item in items if item.startswith("offset=")]
        signed = [item.removeprefix("nonnegative=") for item in items if item.startswith("nonnegative=")]
        names = [item for item in items if item != "nonnegative" and not item.startswith(("offset=", "nonnegative="))]
        names += signed
        if not names:
            raise InputError(f"linear needs its input; write it as in --structure linear:{_EXAMPLES['linear']}")
        nonnegative: Any = "nonnegative" in items or (bool(signed) and [name in signed for name in names])
        basis: Any
        if len(names) == 1 and names[0].lower().endswith(".npy"):
            basis, nonnegative = read_array(self._register_file(names[0]), 2, 3, 4), bool(nonnegative)
            basis = basis[None] if basis.ndim == 2 else basis
        else:
            stems = [Path(name).stem for name in names]
            keys = stems if len(set(stems)) == len(stems) else names
            basis = dict(zip(keys, map(self.read_matrix, names), strict=True))
        return cg.Linear(basis, sum(map(self.read_matrix, offsets)) if offsets else None, nonnegative)

    def _build_geodesic(self, first: str, second: str, *, lower: str = "null", upper: str = "null") -> Any:
        A, B = map(self.read_matrix, (first, second))
        return cg.Geodesic(A, B, bounds=(parse_value(lower), parse_value(upper)))

    def _build_fixed(self, source: str) -> Any:
        if self._names_columns(source):
            return cg.Fixed(source)
        is_array = source.lower().endswith(".npy")
        return cg.Fixed(read_array(self._register_file(source), 2, 3) if is_array else self.read_matrix(source))

    def _build_random(self, source: str, *, structure: str = "unstructured") -> Any:
        effects = _remove_parentheses(source) if self._names_columns(source) else self.read_variable_table(source)
        return cg.RandomEffects(effects, self._read_nested(structure))

    def _build_matern(self, source: str, *more: str, nu: str = "0.5") -> Any:
        if more and self.columns is None:
            raise InputError("matern takes column names only in a long table; give one file of coordinates instead")
        is_file = not more and not self._names_columns(source)
        return cg.Matern(self.read_variable_table(source) if is_file else [source, *more], parse_value(nu))

    def _build_heterogeneous(self, structure: str) -> Any:
        return cg.Heterogeneous(self(structure))

    def _build_factor(self, first: str, *more: str) -> Any:
        if first.isdecimal() and not more:
            return cg.Factor(int(first))
        factors = [item.partition("=") for item in (first, *more)]
        if not all(members for _, _, members in factors) or len({name for name, _, _ in factors}) < len(factors):
            raise InputError(
                "factor takes a rank, as in factor:2, or distinct factors with their variables, as in "
                "'factor:verbal=(a,b,c),speed=d:f'"
            )
        mask = {
            name: [self.labels[k] for k in find_columns(self.labels, [_remove_parentheses(members)])]
            for name, _, members in factors
        }
        return cg.Factor(len(mask), mask)

    def _build_kronecker(self, first: str, second: str, *, shape: str) -> Any:
        orders = tuple(map(parse_value, shape.lower().split("x")))
        return cg.Kronecker(self._read_nested(first), self._read_nested(second), orders)
