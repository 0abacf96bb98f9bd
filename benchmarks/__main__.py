"""The command line of the benchmarks."""

import os
from collections.abc import Callable, Iterable
from datetime import date
from math import inf
from pathlib import Path
from time import perf_counter

import click

from benchmarks import manual, plots, report, runner
from benchmarks.records import Benchmark, Executables, RunOptions
from benchmarks.suites import SUITE_NAMES, SuiteItems, load_suite
from benchmarks.targets import NOT_RUN, Target
from benchmarks.user_data import generate_user_benchmarks
from conegauss import InputError

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
POSITIVE = click.FloatRange(0, min_open=True)


@click.command(epilog=f"Suites: {', '.join(SUITE_NAMES)}.")
@click.argument("suites", nargs=-1, type=click.Choice(SUITE_NAMES), metavar="[SUITE]...")
@click.option("--quick", is_flag=True, help="Only the small problems, in one round.")
@click.option("--extended", is_flag=True, help="Also the problems that the manual omits.")
@click.option("--only", default="", metavar="TEXT", help="Only the problems with this in their name.")
@click.option("--data", type=click.Path(exists=True, dir_okay=False), help="Your own samples, one a row.")
@click.option("-s", "--structure", multiple=True, metavar="NAME", help="For --data, as in `conegauss fit`.")
@click.option("--rounds", type=click.IntRange(1), default=5, metavar="N", help="The most rounds [5].")
@click.option("--time-limit", type=POSITIVE, default=inf, metavar="SECONDS", help="A shorter timeout for a call.")
@click.option("--memory-limit", type=POSITIVE, default=4.0, metavar="GB", help="The limit for a process [4].")
@click.option("--cpu-time", is_flag=True, help="Measure CPU time, which varies less on a busy machine.")
@click.option("--rscript", default="Rscript", metavar="PATH", help="The Rscript that runs the R peers.")
@click.option("--previous-python", metavar="PATH", help="A Python with another version of conegauss, to time too.")
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), default="build/benchmarks",
              show_default=True, help="The directory for the tables, JSON and plots.")  # fmt: skip
@click.option("--update-docs", is_flag=True, help="Rewrite these suites' sections of docs/benchmarks.md.")
def main(
    suites: tuple[str, ...],
    quick: bool,
    extended: bool,
    only: str,
    data: str | None,
    structure: tuple[str, ...],
    rounds: int,
    time_limit: float,
    memory_limit: float,
    cpu_time: bool,
    rscript: str,
    previous_python: str | None,
    output: Path,
    update_docs: bool,
) -> None:
    """Time conegauss and its peers on each SUITE, or on all of them."""
    if update_docs and (quick or extended or only or data):
        raise click.UsageError("--update-docs takes whole suites; omit --quick, --extended, --only and --data")
    if bool(data) != bool(structure):
        raise click.UsageError("--data and --structure go together, as in --data samples.csv -s toeplitz")
    if previous_python and os.sep in previous_python:
        previous_python = os.path.abspath(previous_python)  # it runs in another directory
    executables = Executables(rscript, previous_python)
    selected: dict[str, SuiteItems] = {
        name: load_suite(name).generate_benchmarks(executables) for name in suites or (() if data else SUITE_NAMES)
    }
    if data:
        try:
            selected["data"] = iter(list(generate_user_benchmarks(data, structure, executables)))
        except InputError as error:
            raise click.UsageError(str(error)) from None

    def is_selected(benchmark: Benchmark) -> bool:
        is_skipped = (quick and benchmark.is_slow) or (benchmark.is_extended and not extended)
        return only.lower() in benchmark.name.lower() and not is_skipped

    options = RunOptions(1 if quick else rounds, time_limit, memory_limit, cpu_time)
    environment, runs = report.describe_environment(rscript), []
    output.mkdir(parents=True, exist_ok=True)
    click.echo(report.format_measurement_table([]))
    for name, items in selected.items():
        runs.append(run := _run_suite(name, items, options, is_selected))
        report.write_results(output, runs, environment)
        if run.measurements:
            plots.plot_times(run, output)
        if update_docs:
            descriptions = {each: load_suite(each).__doc__ or each for each in SUITE_NAMES}
            PAGE.write_text(manual.update_page(PAGE.read_text("utf-8"), run, environment, descriptions), "utf-8")
    if only and not any(run.measurements for run in runs):
        raise click.UsageError(f"no problem has {only!r} in its name; {PAGE.name} lists them")
    plots.plot_targets(runs, output)
    if any(run.targets for run in runs):
        click.echo(f"\n{report.format_target_table(runs)}")
    click.echo(f"\nWritten to {output} after {sum(run.seconds for run in runs):.0f} s")


def _run_suite(
    name: str, items: Iterable[Benchmark | Target], options: RunOptions, is_selected: Callable[[Benchmark], bool]
) -> report.SuiteRun:
    start, measurements, targets = perf_counter(), {}, []
    for item in items:
        if isinstance(item, Target):
            targets.append(item)
        elif is_selected(item):
            for record in runner.run_benchmark(item, options):
                measurements[record.benchmark, record.implementation] = record
                click.echo(report.format_measurement_row(record))
    results = [result for target in targets if (result := target.evaluate(measurements)).measured != NOT_RUN]
    seconds, load_average = perf_counter() - start, os.getloadavg()[0]
    records = list(measurements.values())
    return report.SuiteRun(name, records, results, options.use_cpu_time, str(date.today()), seconds, load_average)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
