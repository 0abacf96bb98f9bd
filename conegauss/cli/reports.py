"""Results as text, JSON and CSV."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from conegauss.cli.inference import InferenceOptions
from conegauss.cli.messages import format_message
from conegauss.cli.output import format_json
from conegauss.cli.problem import Problem
from conegauss.errors import ConegaussError, InputError
from conegauss.inference.likelihood_ratio import is_test_costly
from conegauss.results import Fit
from conegauss.results.summary import MAX_PRINTED_VARIABLES
from conegauss.tables import format_csv
from conegauss.utils.limits import check_memory

SUMMARY_KEYS = (
    "standard_errors",
    "parameter_standard_errors",
    "likelihood_ratio",
    "fit_indices",
    "aic",
    "bic",
    "robust",
)
# The memory of one number as a Python float and as text.
BYTES_PER_ENTRY = 100


def format_fit(fit: Fit, problem: Problem, inference: InferenceOptions) -> str:
    has_design = "design" in problem.arguments
    tables = {key: build for key, (build, is_explicit) in inference.list_tables(fit, has_design).items() if is_explicit}
    # Without a table of their own, coefficients are shown only in the summary.
    shows_summary = inference.summary or (has_design and "coefficient_table" not in tables)
    sections = [format_message(fit.summary() if shows_summary else fit.__repr__())]
    if not shows_summary and len(fit.labels) > MAX_PRINTED_VARIABLES:
        sections.append("--csv or --json gives the whole matrix")
    if newick := getattr(fit, "newick", None):
        sections.append(newick)
    for key, build in tables.items():
        method = (inference.intervals or "wald") if key == "parameter_table" else inference.test_method
        sections.append(f"{key.replace('_', ' ')} ({method or 'satterthwaite'})\n{_format_frame(build())}")
    return "\n\n".join(sections)


def _format_frame(frame: Any) -> str:
    def format_cell(cell: Any) -> str:
        if cell is None or isinstance(cell, np.ndarray) or cell != cell:
            return "-"
        return f"{cell:.6g}" if isinstance(cell, float | complex) else str(cell)

    return _include_index(frame).astype(object).map(format_cell).to_string(index=False)


def _include_index(frame: Any) -> Any:
    return frame if frame.index.name is None else frame.reset_index(allow_duplicates=True)


def get_covariance(fit: Fit) -> Any:
    """Return the covariance, unless it varies between samples or is too large to write."""
    size = BYTES_PER_ENTRY * len(fit.labels) ** 2
    check_memory(size, f"writing a covariance of {len(fit.labels)} variables", "read its parameters from --json")
    if not hasattr(fit, "covariance"):
        raise InputError("the samples of this fit differ in their covariance; --json gives its parameters")
    return fit.covariance


def format_covariance_csv(fit: Fit) -> str:
    rows = ([label, *row] for label, row in zip(fit.labels, get_covariance(fit).tolist(), strict=True))
    return format_csv([["", *fit.labels], *rows])


def build_fit_record(fit: Fit, problem: Problem, inference: InferenceOptions) -> dict[str, Any]:
    """Return the object that --json prints. A value that is not available is None, with its reason in "notes"."""
    notes, arguments = list(problem.notes), problem.arguments

    def compute_or_note(key: str, compute: Callable[[], Any]) -> Any:
        try:
            return compute()
        except ConegaussError as error:
            notes.append(f"{key}: {format_message(error)}")
            return None

    def get_attributes(*names: str) -> dict[str, Any]:
        return {name: compute_or_note(name, partial(getattr, fit, name)) for name in names}

    record = {
        "labels": fit.labels,
        "covariance": compute_or_note("covariance", partial(get_covariance, fit)),
        **get_attributes("log_likelihood", "optimality", "objective"),
        "minima": [minimum.objective for minimum in fit.minima],
        "structure": repr(fit.structure),
        "mean": getattr(fit, "mean", None),
        **get_attributes("parameter_names", "parameters", "n", "values_used", "reml"),
    }
    record |= {name: value for name in ("newick", "components") if (value := getattr(fit, name, None))}
    if "design" in arguments:
        record |= get_attributes(
            "coefficient_names", "coefficients", "coefficient_standard_errors", "aliased_coefficients"
        )
    if "groups" in arguments:
        record |= get_attributes("covariances", *(() if "design" in arguments else ("means",)))
    if (effects := getattr(fit, "random_effects", None)) is not None:
        record["random_effects"] = {
            "subjects": list(effects.index),
            "names": list(effects),
            "values": effects.to_numpy(),
        }
    if "penalty" in arguments:
        record |= get_attributes("penalty")
    if "prove" in arguments:
        record |= get_attributes("lower_bound", "certificate")
    if problem.bounds:
        record["bounds"] = [
            {"row": row, "column": column, side: value, "dual": dual}
            for (row, column, side, value), dual in zip(problem.bounds, fit.duals, strict=False)
        ]
    if inference.summary:
        skipped = {"standard_errors": "there is no covariance"} if record["covariance"] is None else {}
        if is_test_costly(fit._sample, len(fit.parameters)):
            reason = "not computed, since it needs the unstructured fit; fit that with conegauss compare"
            skipped |= dict.fromkeys(["likelihood_ratio", "fit_indices"], reason)
        record |= dict.fromkeys(SUMMARY_KEYS) | get_attributes(*(key for key in SUMMARY_KEYS if key not in skipped))
        notes += [f"{key}: {reason}" for key, reason in skipped.items()]
    for key, (build, is_explicit) in inference.list_tables(fit, "design" in arguments).items():
        frame = build() if is_explicit else compute_or_note(key, build)
        record[key] = None if frame is None else _include_index(frame).to_dict("records")
    return {**record, "notes": notes}


def format_comparison(table: Any, failures: dict[str, ConegaussError], output_format: str) -> str:
    """Format the frame that `compare` returns, and after it the models that have no fit."""
    header = [table.index.name, *table.columns]
    table = table.astype({"parameters": "Int64", "df": "Int64"}).reindex([*table.index, *failures])
    table = table.fillna({"optimality": "no fit"})
    rows = list(table.astype(object).where(table.notna(), None).itertuples())
    if output_format == "json":
        return format_json([dict(zip(header, row, strict=True)) for row in rows])
    if output_format == "csv":
        return format_csv([header, *rows])
    texts = {name: [_format_cell(name, row[k]) for row in rows] for k, name in enumerate(table.columns, 1)}
    return table.assign(**texts).to_string(index_names=False)


def _format_cell(column: str, cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.3g}" if column == "p_value" else f"{cell:.2f}"
    return "-" if cell is None else str(cell)
