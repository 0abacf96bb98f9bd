"""The commands and their options."""

import math
from collections.abc import Callable
from typing import Any

import click

from conegauss.cli import actions
from conegauss.cli.messages import FIT_OPTIONS, ErrorReportingGroup

Command = Callable[..., None]

STRUCTURES = """\b
Structures. Write toeplitz+correlation for both at once, and 'random:1 plus identity' for a sum:
  unstructured, identity, diagonal, compound-symmetry, antedependence
  correlation               unit variances; the data are not standardised
  toeplitz[:BANDWIDTH], autoregressive[:ORDER]
  heterogeneous:STRUCTURE   its correlations, with free variances
  pattern:MASK              a table: 1 for a free entry, 0 for a zero
  factor:RANK               or factors with their variables: 'factor:f=(a,b,c),g=d:f'
  random:FORMULA            or a file of Z; also structure=STRUCTURE
  matern:X,Y,...            columns of a long table, or one file; also nu=NU
  fixed:FILE                a known covariance, or a long table's column of variances
  tree:NEWICK               a file, or the text itself; also lengths=given
  linear:B1,B2,...          tables, or one .npy stack; also offset=FILE, nonnegative[=FILE]
  kronecker:A,B,shape=2x3   two structures
  geodesic:A,B              two tables; also lower=T, upper=T
"""


class _Number(click.FloatRange):
    """A finite number in a range. An integral one becomes an `int`."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not finite.", param, ctx)
        return int(number) if number.is_integer() and number < 2**53 else number


_POSITIVE = _Number(0, min_open=True)


def _combine_options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _make_structure_option(description: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option("-s", "--structure", "structures", multiple=True, metavar="NAME", help=description, **settings)


_problem_options = _combine_options(
    click.argument("file"),
    click.option("--bounds", metavar="FILE", help="Bounds on entries: a table of row,column,lower,upper."),
    click.option("--min-eigenvalue", type=_POSITIVE, help="A floor on the eigenvalues."),
    click.option("--max-condition-number", type=_Number(1), help="A bound on the ratio of the extreme eigenvalues."),
    click.option("--l1", type=_Number(0), help="The weight of an L1 penalty on the entries off the diagonal."),
    click.option("--cov", is_flag=True, help="FILE is a sample covariance (divisor n), not samples."),
    click.option("-n", "--n", type=_POSITIVE, metavar="N", help="The number of samples behind --cov."),
    click.option("--assume-centered", is_flag=True, help="The mean is known to be zero."),
    click.option("-c", "--columns", multiple=True, metavar="NAMES", help="The variables, such as a,b,d:g."),
    click.option("-x", "--exclude", multiple=True, metavar="NAMES", help="Columns to leave out."),
    click.option("--labels", metavar="NAMES", help="New names for the variables, such as a,b,c."),
    click.option("--header/--no-header", default=None, help="Whether the first row holds names."),
    click.option("--skip", type=click.IntRange(0), default=0, metavar="N", help="Skip the first N lines."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option(
        "--approximation",
        metavar="NAME",
        help="rational or segments, with any settings: segments:kind=cubic,delta=1e-3.",
    ),
)
_solver_options = _combine_options(
    click.option("--response", metavar="COLUMN", help="FILE is a long table, with one value of this column a row."),
    click.option("--subject", metavar="COLUMN", help="The column that names the independent samples of a long table."),
    click.option("--visit", metavar="COLUMN", help="The column that names its variables; none for irregular times."),
    click.option("--visit-order", metavar="NAMES", help="The visits in their order, such as baseline,follow-up."),
    click.option("--formula", metavar="TEXT", help="The mean in a long table, such as 'y ~ arm * C(week)'."),
    click.option("--design", metavar="FILE", help="The mean's design: a (d, q) table, or an (n, d, q) .npy array."),
    click.option("--groups", metavar="COLUMN", help="Fit one covariance for each value of this column."),
    click.option("--weights", metavar="COLUMN", help="The weight of each sample; 2 counts it twice."),
    click.option("--robust", is_flag=True, help="Sandwich standard errors and scaled tests."),
    click.option("--reml", is_flag=True, help="Maximise the restricted likelihood."),
    click.option("--backend", metavar="NAME", help="auto (the default), clarabel, scs, mosek or picos."),
    click.option("--backend-option", multiple=True, metavar="KEY=VALUE", help="A setting of that solver."),
    click.option("--starts", type=click.IntRange(1), metavar="N", help="How many starts the search takes."),
    click.option("--seed", type=click.IntRange(0), metavar="N", help="The seed of the search."),
    click.option("--initial", metavar="FILE", help="A covariance to start from, such as an earlier --csv."),
    click.option("--tolerance", type=_POSITIVE, help="The relative error that may remain in the estimate."),
    click.option("--max-iterations", type=click.IntRange(1), metavar="N", help="The limit on iterations from a start."),
    click.option("--verbose", is_flag=True, help="Print the iterations to standard error."),
    click.option("--prove", is_flag=True, help="Try to prove the global optimum by branch and bound."),
    click.option("--node-limit", type=click.IntRange(1), metavar="N", help="--prove, with at most N nodes."),
)
_inference_options = _combine_options(
    click.option("--summary", is_flag=True, help="Add standard errors, tests, AIC and BIC."),
    click.option(
        "--test-method",
        type=click.Choice(["satterthwaite", "kenward-roger", "asymptotic"]),
        help="Add the coefficient table by this method, which contrasts and means use too.",
    ),
    click.option("--intervals", type=click.Choice(["wald", "profile"]), help="Add intervals for the parameters."),
    click.option(
        "--level", type=_Number(0, 1, min_open=True, max_open=True), help="The confidence level.  [default: 0.95]"
    ),
    click.option("--contrast", multiple=True, metavar="TEXT", help="Test a term, or equations in the coefficients."),
    click.option("--means", multiple=True, metavar="COLUMN", help="Add the marginal means of this factor."),
    click.option("--by", multiple=True, metavar="COLUMN", help="Repeat --means within each level of this column."),
    click.option("--at", multiple=True, metavar="COLUMN=VALUE", help="For --means, a value or a list such as [4,8]."),
    click.option("--pairwise", is_flag=True, help="Give the differences of --means."),
    click.option("--adjust", type=click.Choice(["tukey", "bonferroni"]), help="Make --pairwise simultaneous."),
)
_output_options = _combine_options(
    click.option("--json", "as_json", is_flag=True, help="Write JSON."),
    click.option("--csv", "as_csv", is_flag=True, help="Write CSV."),
    click.option("-o", "--output", metavar="FILE", help="Write here; .json and .csv choose the format."),
)


@click.group(
    cls=ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="conegauss", message="conegauss %(version)s")
def main() -> None:
    """Fit a Gaussian covariance by maximum likelihood under a structure and bounds.

    \b
    For example:
      conegauss fit samples.csv --structure toeplitz
    """


@main.command(epilog=STRUCTURES)
@_make_structure_option("The structure; see below.  [default: unstructured]")
@_problem_options
@_solver_options
@_output_options
@_inference_options
@click.option("--plot", metavar="FILE", help="Draw heat maps, and any tree, to a .png, .svg or .pdf file.")
@click.option("--plot-residuals", metavar="FILE", help="Draw the normalized residuals.")
@click.option("--plot-means", metavar="FILE", help="Draw --means with their intervals.")
def fit(**options: Any) -> None:
    """Estimate the covariance of the samples in FILE.

    FILE has one sample a row: CSV or TSV (also gzipped), .xlsx, .parquet or .npy, or - for standard input.
    An empty cell or NA is a missing value.
    """
    actions.fit(**options)


@main.command(epilog=STRUCTURES)
@_make_structure_option("A structure to fit; repeat it for each.  [default: unstructured, compound-symmetry, toeplitz]")
@_problem_options
@_solver_options
@_output_options
def compare(**options: Any) -> None:
    """Fit several structures to FILE, and compare their likelihoods."""
    actions.compare(**options)


@main.command(epilog=STRUCTURES)
@_make_structure_option("The structure; see below.  [default: unstructured]")
@_problem_options
@click.option("-o", "--output", metavar="FILE", required=True, help="A .cbf (CBF) or .dat-s (SDPA) file.")
def export(**options: Any) -> None:
    """Write the conic program for FILE, for another solver to read.

    The approximation is rational unless another is named.
    """
    actions.export(**options)


FIT_OPTIONS.update(option for parameter in fit.params for option in parameter.opts)
