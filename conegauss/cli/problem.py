"""From the shared options to the arguments of `fit` and `compile`."""

import math
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import conegauss as cg
from conegauss.cli.data import DataOptions
from conegauss.cli.settings import parse_approximation, parse_settings, pop_options
from conegauss.cli.structures import StructureReader
from conegauss.errors import InputError
from conegauss.tables import Bound, Layout, read_bounds

_RELATIONS = {"lower": operator.ge, "upper": operator.le, "equal": operator.eq}


@dataclass(frozen=True)
class Problem:
    """`structures` are keyed by their spelling; `arguments` are all the others. `files` were read."""

    structures: dict[str, Any]
    arguments: dict[str, Any]
    bounds: list[tuple[str, str, str, float]]  # (row, column, a key of _RELATIONS, value); the first constraints
    notes: tuple[str, ...]
    files: list[str]

    def protect_inputs(self, *outputs: str | None) -> None:
        for output in filter(None, outputs):
            # Descriptor 0 is the file, if any, that standard input is redirected from.
            for source in (0 if file == "-" else file for file in self.files):
                if os.path.isfile(output) and os.path.exists(source) and os.path.samefile(source, output):
                    raise InputError(f"{output} is one of the inputs; write to another file")


def read_problem(
    *,
    structures: Sequence[str],
    bounds: str | None,
    min_eigenvalue: float | None,
    max_condition_number: float | None,
    l1: float | None,
    approximation: str | None,
    backend_option: Sequence[str] = (),
    initial: str | None = None,
    node_limit: int | None = None,
    **arguments: Any,
) -> Problem:
    """`arguments` are the fields of `DataOptions`, and the options that are arguments of `fit` as they are."""
    options = pop_options(DataOptions, arguments)
    if approximation is not None:
        arguments["approximation"] = parse_approximation(approximation)
    if backend_option:
        arguments["backend_options"] = parse_settings(backend_option)
    if node_limit is not None:
        arguments["prove"] = node_limit

    data, layout = options.read_data(structures), Layout(decimal=options.decimal)
    reader = StructureReader(data.labels, layout, data.columns)
    arguments |= data.arguments
    if options.design is not None:
        arguments["design"] = reader.read_variable_table(options.design)
    if initial is not None:
        arguments["initial"] = reader.read_matrix(initial)
    sides = [] if bounds is None else _split_bounds(read_bounds(bounds, data.labels, layout))
    if sides or min_eigenvalue is not None or max_condition_number is not None:
        arguments["constraints"] = _build_constraints(sides, min_eigenvalue, max_condition_number)
    if l1:
        arguments["penalty"] = lambda C: l1 * abs(C * (1 - np.eye(len(data.labels)))).sum()
    built = {spec: reader(spec) for spec in structures}
    # What the user left out is left to the library's defaults.
    arguments = {key: value for key, value in arguments.items() if value is not None and value is not False}
    return Problem(built, arguments, sides, data.notes, [*filter(None, [options.file, bounds]), *reader.files])


def _split_bounds(bounds: list[Bound]) -> list[tuple[str, str, str, float]]:
    sides = []
    for row, column, lower, upper in bounds:
        ends = {"equal": lower} if lower == upper else {"lower": lower, "upper": upper}
        sides += [(row, column, side, value) for side, value in ends.items() if not math.isnan(value)]
    return sides


def _build_constraints(
    sides: list[tuple[str, str, str, float]], min_eigenvalue: float | None, max_condition_number: float | None
) -> Callable[[Any], list[Any]]:
    def constrain(C: Any) -> list[Any]:
        constraints = [_RELATIONS[side](C[row, column], value) for row, column, side, value in sides]
        if min_eigenvalue is not None:
            constraints.append(C >> min_eigenvalue * np.eye(C.shape[-1]))
        if max_condition_number is not None:
            constraints.append(cg.condition_number(C) <= max_condition_number)
        return constraints

    return constrain
