"""A fit as text and HTML."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from conegauss.errors import Argument, ConegaussError, Message, PythonUsage
from conegauss.inference.likelihood_ratio import estimate_inflation, is_test_costly
from conegauss.results.estimates import Estimate
from conegauss.structures import Correlation
from conegauss.utils.labels import format_list
from conegauss.utils.linalg import get_diagonal, standardize

if TYPE_CHECKING:
    from conegauss.results.fit import Fit

# A variance is far from 1 beyond this factor, if its likelihood-ratio statistic also exceeds this (p < 0.0001).
MAX_VARIANCE_RATIO, MIN_VARIANCE_CHI_SQUARE = 2.0, 15.2

MAX_PRINTED_VARIABLES = 12
MAX_PRINTED_PARAMETERS = 60
# A fit to rows may not have formed its covariance, and is not made to for printing if it is larger than this.
MAX_FORMED_VARIABLES = 500
# The arithmetic that a summary spends on one optional line.
MAX_OPERATIONS = 2e9
# The kurtosis is reported if it is this significant and this far from the Gaussian value, in this many rows.
MIN_KURTOSIS_Z, MIN_KURTOSIS_EXCESS, MIN_KURTOSIS_ROWS = 3.5, 0.1, 20
# The bias of the test is reported from this many of its standard deviations.
MIN_TEST_BIAS = 0.5
INDICES_FORMAT = "RMSEA {:.3f} (90% interval {:.3f} to {:.3f}), CFI {:.3f}, TLI {:.3f}, SRMR {:.3f}"
TEST_FIELD, ERRORS_FIELD = "against unstructured", "standard errors"
COLUMN_FORMATS = {
    "estimate": ("estimate", ".6g"),
    "standard_error": ("std. error", ".6g"),
    "df": ("df", ".1f"),
    "statistic": ("t", ".3f"),
    "p_value": ("p", ".3g"),
}


class Text(Message):
    """Its repr is the text itself, so that a prompt shows it as it prints."""

    __repr__ = str.__str__


def _collect_fields(fit: Fit, estimate: Estimate) -> dict[str, str]:
    """Return the fields that need no further computation."""
    sample = estimate.sample
    data = f"{len(fit.labels)} {'complex ' * sample.is_complex}variable{'s' * (len(fit.labels) > 1)}"
    if fit.n is not None:
        row_count = fit.n if sample.row_indices is None else len(sample.row_indices)
        value_count = fit.values_used if sample.weights is None else np.count_nonzero(sample.observations.observed)  # type: ignore[union-attr]
        data += f", {row_count} sample{'s' * (row_count > 1)}"
        data += "" if sample.weights is None else f" of total weight {fit.n:g}"
        data += f" in {len(sample.group_labels)} groups" * (len(sample.group_labels) > 1)
        if sample.observations is not None and (value_count != row_count * len(fit.labels) or sample.empty_rows):
            data += f", {value_count} of {sample.observations.rows.size} values observed"
        if sample.empty_rows:
            data += f" ({sample.empty_rows} further row{'s have' if sample.empty_rows > 1 else ' has'} none)"
    fields = {"structure": repr(fit.structure), "data": data, "objective": f"{fit.objective:.10g}"}
    if estimate.constrained.is_penalized:
        fields["penalty"] = f"{fit.penalty:.10g}"
    if fit.auxiliary:
        fields["auxiliary"] = format_list(f"{name} = {value:.6g}" for name, value in fit.auxiliary.items())
    if fit.n is not None:
        fields["REML log-likelihood" if fit.reml else "log-likelihood"] = f"{fit.log_likelihood:.6f}"
    fields["optimality"] = Message(t"{fit.optimality}: {estimate.reason}")
    if len(estimate.minima) > 1:
        ties = f", {estimate.tie_count} of them tied with this one" if estimate.tie_count else ""
        fields["other minima"] = Message(t"{len(estimate.minima) - 1}{ties}; see {PythonUsage('fit.minima')}")
    if estimate.minimum.active.names:
        fields["on the boundary"] = "active: " + format_list(estimate.minimum.active.names, 20)
    if estimate.not_identified:
        fields["not identified"] = (
            f"{format_list(estimate.not_identified, 20)} are dependent; the covariance is identified"
        )
    if sample.aliased_names:
        fields["aliased, dropped"] = format_list(sample.aliased_names, 20)
    if note := describe_variance_mismatch(fit):
        fields["note"] = note
    return fields


def describe_variance_mismatch(fit: Fit) -> Message | None:
    """Return a warning if `Correlation()` was fitted to variances that are far from 1, by more than chance."""
    if not any(isinstance(part, Correlation) for part in fit.structure.parts):
        return None
    variances = get_diagonal(fit.sample_covariance)
    variances = variances[np.isfinite(variances)]
    is_far = (variances < 1 / MAX_VARIANCE_RATIO) | (variances > MAX_VARIANCE_RATIO)
    if fit.n is not None:
        is_far &= fit.n * (variances - 1 - np.log(variances + 1e-300)) > MIN_VARIANCE_CHI_SQUARE
    if not is_far.any():
        return None
    usage = PythonUsage(", or keep the variances free and bound C.correlation() in constraints=")
    return Message(
        t"the sample variances, {variances.min():.3g} to {variances.max():.3g}, are far from 1. Correlation() does not "
        t"standardise: divide by the standard deviations if that is meant{usage}"
    )


def _format_fields(fields: dict[str, str]) -> list[str]:
    return [Message(f"{name:<21}", text) for name, text in fields.items()]


def _join_lines(lines: Sequence[str]) -> Text:
    return Text(*[piece for line in lines for piece in ("\n", line)][1:])


def _format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *(c.rjust(w) for c, w in zip(row[1:], widths[1:], strict=True))])
        for row in rows
    ]


def _format_matrix(fit: Fit) -> list[list[str]]:
    """Return the cells of the covariance; those of the parameters if there are several matrices or a huge one."""
    model = fit._estimate.constrained.model
    if model.row_index is not None or (fit._sample.rows is not None and model.dimension > MAX_FORMED_VARIABLES):
        pairs = list(zip(fit.parameter_names, fit.parameters, strict=True))
        cells = [[name, f"{value + 0:.5g}"] for name, value in pairs[:MAX_PRINTED_PARAMETERS]]
        return [["parameter", "estimate"], *cells, *[["…", "…"]] * (len(pairs) > len(cells))]
    labels, ellipsis = fit.labels[:MAX_PRINTED_VARIABLES], ["…"] * (len(fit.labels) > MAX_PRINTED_VARIABLES)
    rows = [["", *labels, *ellipsis]]
    rows += [
        [a, *(f"{x + 0:.5g}" for x in row[: len(labels)]), *ellipsis]
        for a, row in zip(labels, fit.covariance, strict=False)
    ]
    return rows + [ellipsis * len(rows[0])] * len(ellipsis)


def format_brief(fit: Fit, estimate: Estimate) -> Text:
    return _join_lines([*_format_fields(_collect_fields(fit, estimate)), "", *_format_table(_format_matrix(fit))])


def format_html(fit: Fit, estimate: Estimate) -> str:
    def format_rows(rows: Sequence[Sequence[str]], alignment: str) -> str:
        style = f' style="text-align:{alignment}"'
        cells = [
            f"<th{style}>{escape(first)}</th>" + "".join(f"<td{style}>{escape(cell)}</td>" for cell in rest)
            for first, *rest in rows
        ]
        # These classes keep a notebook from reading labels as mathematics.
        return '<table class="tex2jax_ignore mathjax_ignore"><tr>' + "</tr><tr>".join(cells) + "</tr></table>"

    return format_rows(list(_collect_fields(fit, estimate).items()), "left") + format_rows(_format_matrix(fit), "right")


def _format_estimates(heading: str, names: Sequence[str], columns: Mapping[str, Any]) -> list[str]:
    """Return the lines of a table of those `columns` that the summary prints."""
    shown = {COLUMN_FORMATS[key]: values for key, values in columns.items() if key in COLUMN_FORMATS}
    rows = [[heading, *(title for title, _ in shown)]]
    for index, name in enumerate(names[:MAX_PRINTED_PARAMETERS]):
        cells = ((values[index], spec) for (_, spec), values in shown.items())
        rows.append([name, *("withheld" if np.isnan(value) else format(value, spec) for value, spec in cells)])
    ellipsis = [f"… and {len(names) - MAX_PRINTED_PARAMETERS} more"] * (len(names) > MAX_PRINTED_PARAMETERS)
    return ["", *_format_table(rows), *ellipsis]


class _Summary:
    """Collects the `fields` of a summary. A result that is unavailable leaves its reason there."""

    def __init__(self, fit: Fit, estimate: Estimate) -> None:
        self.fit, self.sample, self.fields = fit, estimate.sample, _collect_fields(fit, estimate)
        self.model = estimate.constrained.model

    def try_compute[T](self, field: str, compute: Callable[[], T]) -> T | None:
        try:
            return compute()
        except ConegaussError as error:
            self.fields[field] = error.message
            return None

    @property
    def is_information_costly(self) -> bool:
        """Whether the information matrix costs far more than a fit that may not have needed it."""
        size = self.model.parameter_count
        cost = size**2 * (size + (0 if self.model.is_affine else self.model.dimension**2))
        return self.sample.rows is None and cost > MAX_OPERATIONS

    def add_conditioning(self) -> None:
        if self._estimate_factorization_cost() > MAX_OPERATIONS:
            return
        if self.model.row_index is not None:
            analysis = self.fit._analysis
            condition = analysis.build_rows(analysis.minimum.covariance).compute_condition_number()
            self.fields["condition number"] = f"at most {condition:.3g} for the correlation matrix of a row"
            return
        covariance = self.fit.covariance
        matrices = [covariance, standardize(covariance, np.abs(get_diagonal(covariance)).clip(1e-300))]
        least, greatest = np.linalg.eigvalsh(matrices).T[[0, -1]]
        if least[1] <= 0:
            self.fields["condition number"] = "infinite: only the submatrices that rows observe are positive definite"
            return
        # With unequal variances, the least eigenvalue is accurate only as the greatest of the inverse.
        is_accurate = least[0] > 1e-10 * greatest[0]
        condition = greatest[0] * (1 / least[0] if is_accurate else np.linalg.eigvalsh(self.fit.precision)[-1])
        self.fields["condition number"] = f"{condition:.3g}; {greatest[1] / least[1]:.3g} for the correlation matrix"

    def add_model_tests(self) -> None:
        fit, fields = self.fit, self.fields
        sample_size = f"; BIC counts the {fit.values_used} values of the one row" if fit.n == 1 else ""
        if criteria := self.try_compute("AIC, BIC", lambda: (fit.aic, fit.bic)):
            counts = f"{fit.parameter_count} free parameters{sample_size}"
            fields["AIC, BIC"] = f"{criteria[0]:.3f}, {criteria[1]:.3f} ({counts})"
        if is_test_costly(self.sample, len(fit.parameters)):
            fields[TEST_FIELD] = Message(
                "not computed, since it needs the unstructured fit; see ", PythonUsage("fit.likelihood_ratio")
            )
        elif (test := self.try_compute(TEST_FIELD, lambda: fit.likelihood_ratio)) and test.df:
            kind = "scaled chi-square" if fit.robust else "chi-square"
            fields[TEST_FIELD] = f"{kind} {test.chi_square:.4f} on {test.df} df, p = {test.p_value:.3g}"
            inflation = estimate_inflation(self.sample)
            if inflation * test.df > MIN_TEST_BIAS * (2 * test.df) ** 0.5:
                fields[TEST_FIELD] += f"; with so few rows for each variable, expect it about {inflation:.0%} too large"
            if indices := self.try_compute("fit indices", lambda: fit.fit_indices):
                fields["fit indices"] = INDICES_FORMAT.format(*indices)

    def add_kurtosis(self) -> None:
        sample = self.sample
        if sample.robust or sample.observations is None or (sample.n or 0) < MIN_KURTOSIS_ROWS:
            return
        if self._estimate_factorization_cost() > MAX_OPERATIONS:
            return
        # The sample covariance keeps a wrong structure from passing for kurtosis.
        is_ample = sample.log_det is not None and (sample.n or 0) > 4 * sample.dimension
        analysis = self.fit._analysis
        covariance = self.fit.sample_covariance if is_ample else analysis.minimum.covariance
        ratio, z_score = self.try_compute("kurtosis", lambda: analysis.build_rows(covariance).compute_kurtosis()) or (
            1,
            0,
        )
        if abs(z_score) > MIN_KURTOSIS_Z and abs(ratio - 1) > MIN_KURTOSIS_EXCESS:
            self.fields["kurtosis"] = Message(
                t"{ratio:.2f} times the Gaussian value (z = {z_score:.1f}), so the errors and tests of the covariance "
                t"are unreliable; pass {Argument('robust', 'True')}"
            )

    def _estimate_factorization_cost(self) -> float:
        """A fit to rows may have a fast path that is far cheaper than the factorization of its matrices."""
        return prod(self.model.matrix_shape) * self.model.dimension * (1 if self.sample.rows is None else 10)

    def compute_parameter_columns(self) -> dict[str, Any]:
        fit, columns = self.fit, {"estimate": self.fit.parameters}
        if fit.n is None:
            return columns
        if self.try_compute(ERRORS_FIELD, lambda: fit._get_analysis("standard errors are")) is None:
            return columns
        if self.is_information_costly and fit._analysis.closed_form_errors is None:
            self.fields[ERRORS_FIELD] = Message(
                "not computed for so many parameters; see ", PythonUsage("fit.parameter_standard_errors")
            )
        elif (errors := self.try_compute(ERRORS_FIELD, lambda: fit.parameter_standard_errors)) is not None:
            columns["standard_error"], notes = errors, ["robust (sandwich)"] * fit.robust
            notes += ["withheld where an active bound affects them"] * bool(np.isnan(errors).any())
            if notes:
                self.fields[ERRORS_FIELD] = "; ".join(notes)
            self.add_kurtosis()
        return columns

    def compute_coefficient_columns(self) -> dict[str, Any]:
        fit, count = self.fit, min(len(self.fit.coefficients), MAX_PRINTED_PARAMETERS)
        tests = self.try_compute("coefficient tests", lambda: fit._get_coefficient_tests("satterthwaite"))
        if tests is None:
            errors = self.try_compute("coefficient tests", lambda: fit._get_coefficient_tests("asymptotic"))
            return {"estimate": fit.coefficients} | (
                {"standard_error": fit.coefficient_standard_errors} if errors else {}
            )
        self.fields["coefficient tests"] = "t, with Satterthwaite degrees of freedom"
        return tests.tabulate(np.eye(count, len(fit.coefficients)), 0.95)


def format_summary(fit: Fit, estimate: Estimate) -> Text:
    summary = _Summary(fit, estimate)
    fields = summary.fields
    summary.add_conditioning()
    if fit.n is None:
        fields["inference"] = Message(t"needs the number of samples; pass {Argument('n')} along with {Argument('cov')}")
    else:
        summary.add_model_tests()
    tables = _format_estimates("parameter", fit.parameter_names, summary.compute_parameter_columns())
    if estimate.sample.design is not None:
        tables += _format_estimates("coefficient", fit.coefficient_names, summary.compute_coefficient_columns())
    if fit.optimality == "approximate" and (
        certificate := summary.try_compute("stationarity", lambda: fit.certificate)
    ):
        fields["stationarity"] = f"{certificate.stationarity:.1e}"
    fields["time"] = f"set-up {fit.setup_time * 1e3:.3g} ms, solve {fit.solve_time * 1e3:.3g} ms"
    return _join_lines(_format_fields(fields) + tables)
