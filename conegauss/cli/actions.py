"""The implementation of each command."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import click

import conegauss as cg
from conegauss.cli import reports
from conegauss.cli.inference import InferenceOptions
from conegauss.cli.messages import print_message
from conegauss.cli.output import Output, format_json
from conegauss.cli.problem import Problem, read_problem
from conegauss.cli.settings import pop_options
from conegauss.errors import ConegaussError, InputError, Message
from conegauss.utils.files import check_writable
from conegauss.utils.labels import escape_control_characters

DEFAULT_COMPARED_STRUCTURES = ("unstructured", "compound-symmetry", "toeplitz")
PLOT_OPTIONS = ("plot", "plot_residuals", "plot_means")


def fit(structures: Sequence[str], as_json: bool, as_csv: bool, output: str | None, **options: Any) -> None:
    destination = Output.from_options(as_json, as_csv, output)
    inference = pop_options(InferenceOptions, options)
    plots = {f"--{name.replace('_', '-')}": path for name in PLOT_OPTIONS if (path := options.pop(name)) is not None}
    if destination.format == "csv" and (inference.is_requested or options["groups"]):
        raise InputError("CSV holds one covariance alone; for inference or --groups use the table or --json")
    if "--plot-means" in plots and not inference.means:
        raise InputError("--plot-means draws marginal means; name their factor with --means")
    if "--plot" in plots and options["groups"]:
        raise InputError("--plot draws one covariance; with --groups use --plot-residuals, or fit one group at a time")
    if inference.means and not options["formula"]:
        raise InputError("--means needs a long table and the formula of its mean; pass --formula")
    if plots:
        from conegauss.cli import figures

        figures.check_paths(plots, output)
    problem = _read_problem(_get_single_structure(structures), options, output, *plots.values())
    (structure,) = problem.structures.values()
    result = _fit_structure(structure, problem)
    if destination.format == "json":
        text = format_json(reports.build_fit_record(result, problem, inference))
    elif destination.format == "csv":
        text = reports.format_covariance_csv(result)
    else:
        text = reports.format_fit(result, problem, inference)
    if plots:
        figures.write_figures(result, plots, inference)
    destination.write(text)


def _fit_structure(structure: Any, problem: Problem) -> cg.Fit:
    # Standard output holds the result alone, also with --verbose.
    with redirect_stdout(sys.stderr), warnings.catch_warnings(record=True) as caught:
        result = cg.fit(structure=structure, **problem.arguments)
    for warning in caught:
        print_message("note", next(iter(getattr(warning.message, "args", ())), warning.message))
    return result


def compare(structures: Sequence[str], as_json: bool, as_csv: bool, output: str | None, **options: Any) -> None:
    destination = Output.from_options(as_json, as_csv, output)
    if options["cov"] and options["n"] is None:
        raise InputError("likelihoods depend on the number of samples; pass --n")
    problem = _read_problem(structures or DEFAULT_COMPARED_STRUCTURES, options, output)
    fits, failures = {}, {}
    for name, structure in problem.structures.items():
        try:
            fits[name] = _fit_structure(structure, problem)
        except ConegaussError as error:
            failures[name] = error
    if not fits:
        raise next(iter(failures.values()))
    destination.write(reports.format_comparison(cg.compare(fits), failures, destination.format))
    for name, failure in failures.items():
        print_message("error", Message(t"{name}: {failure.message}"))
    if failures:
        raise click.exceptions.Exit(1)


def export(structures: Sequence[str], output: str, **options: Any) -> None:
    check_writable(output)
    problem = _read_problem(_get_single_structure(structures), options, output)
    (structure,) = problem.structures.values()
    program = cg.compile(structure=structure, **problem.arguments)
    program.write(output)
    click.echo(escape_control_characters(str(program)))


def _get_single_structure(structures: Sequence[str]) -> Sequence[str]:
    if len(structures) > 1:
        raise InputError(
            f"give --structure once; for a matrix that has them all write "
            f"--structure {'+'.join(structures)}, for their sum --structure '{' plus '.join(structures)}', "
            f"and to set them side by side use conegauss compare"
        )
    return structures or ["unstructured"]


def _read_problem(structures: Sequence[str], options: dict[str, Any], *outputs: str | None) -> Problem:
    problem = read_problem(structures=structures, **options)
    problem.protect_inputs(*outputs)
    for note in problem.notes:
        print_message("note", note)
    return problem
