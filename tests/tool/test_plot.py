"""What is drawn is read back from the figure."""

import io
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from reference import draw, load_case
from scipy import stats

import conegauss as cg
from conegauss import plot

# A tree covariance, so the fit is exact: root 1, (a,b) 2, a 3, b 4, c 5.
S = np.array([[6.0, 3, 1], [3, 7, 1], [1, 1, 6]])


def fit_tree(newick="((a,b),c);", cov=S, labels="abc"):
    return cg.fit(cov=cov, n=50, labels=list(labels), structure=cg.Tree(newick))


def get_images(figure):
    return [image.get_array() for axes in figure.axes for image in axes.images]


def get_edges(figure, colour):
    """(start, end) of each horizontal line of this colour."""
    lines = [c for c in figure.axes[0].collections if np.allclose(c.get_color()[0][:3], colour, atol=0.01)]
    return sorted(np.round(s[:, 0], 4).tolist() for c in lines for s in c.get_segments() if s[0, 1] == s[1, 1])


def test_heatmaps_show_estimate_sample_and_residual():
    case, arguments = load_case("pattern_marks")
    fit, sample = cg.fit(**arguments), np.array(case["sample_covariance"])
    scale = np.sqrt(np.outer(fit.covariance.diagonal(), fit.covariance.diagonal()))
    figure = plot.heatmaps(fit, figure=Figure())
    assert np.allclose(get_images(figure), [fit.covariance, sample, (sample - fit.covariance) / scale])
    assert figure.axes[0].images[0].get_clim() == figure.axes[1].images[0].get_clim()
    assert [text.get_text() for text in figure.axes[0].get_yticklabels()] == case["labels"]
    assert np.allclose(get_images(plot.heatmaps(fit, standardize=True, figure=Figure()))[0], fit.covariance / scale)


def test_heatmaps_of_complex_and_incomplete_data():
    fit = cg.fit(draw(np.array([[2, 1j], [-1j, 2]]), 40), cg.Toeplitz())
    shown = get_images(plot.heatmaps(fit, figure=Figure()))
    assert np.allclose(shown[0] + 1j * shown[3], fit.covariance)
    data = draw(S, 40)
    data[:20, 0] = data[20:, 1] = np.nan
    fit = cg.fit(data, cg.Toeplitz())
    estimate, sample, _ = get_images(plot.heatmaps(fit, figure=Figure()))
    assert np.allclose(estimate, fit.covariance)
    assert np.argwhere(sample.mask).tolist() == [[0, 1], [1, 0]]


def test_edge_lengths_equal_variances():
    figure = plot.tree(fit_tree(), figure=Figure())
    assert get_edges(figure, (0, 0, 0)) == [[0, 1], [1, 3], [1, 6], [3, 6], [3, 7]]
    assert sorted(text.get_text() for text in figure.axes[0].texts) == list("12345")


def test_overlay_matches_leaves_by_name():
    figure = plot.tree(fit_tree(), fit_tree("(c,(b,a));", 2 * S), figure=Figure())
    assert get_edges(figure, (0.84, 0.15, 0.16)) == [[0, 2], [2, 6], [2, 12], [6, 12], [6, 14]]
    rows = {round(s[1, 0]): round(s[1, 1]) for s in figure.axes[0].collections[3].get_segments()}
    assert figure.axes[0].get_yticklabels()[rows[14]].get_text() == "b"
    with pytest.raises(cg.InputError, match="only one of the trees has 'c', 'd'"):
        plot.tree(fit_tree(), fit_tree("((a,b),d);", labels="abd"))


def test_labels_are_not_parsed_as_math():
    labels = [r"$\nosuch$", "US$ and C$", "_c"]
    fit = fit_tree(f"(('{labels[0]}','{labels[1]}'),_c);", labels=labels)
    for figure in (
        plot.heatmaps(fit, figure=Figure()),
        plot.tree(fit, fit, names=labels[::2], figure=Figure()),
    ):
        svg = io.StringIO()
        figure.savefig(svg, format="svg")  # an unknown command in a formula would raise
        assert all(f"<!-- {label} -->" in svg.getvalue() for label in labels)


@pytest.mark.parametrize("form", [cg.Rational(), cg.Segments(), cg.Segments("cubic", error="relative")], ids=repr)
def test_plotted_error_attains_its_bound(form):
    left, right = plot.approximation(form, figure=Figure()).axes
    x, exact = left.lines[0].get_data()
    assert np.allclose(exact, np.log(x) + 1 / x)
    assert np.allclose(left.lines[1].get_ydata(), form(x))
    assert 0.8 < np.abs(right.lines[0].get_ydata()).max() / form.error_bound < 1.001


def test_markers_are_at_cost_minima():
    geodesic = cg.Geodesic(np.eye(3), S)
    panels = plot.costs(geodesic, geodesic(1.4), figure=Figure()).axes
    assert len(panels) == 4
    for axes in panels:
        (t, cost), (mark, least) = (line.get_data() for line in axes.lines[-2:])
        assert mark == pytest.approx(1.4) and abs(t[cost.argmin()] - 1.4) < 0.02 and least <= cost.min() + 1e-9


def test_invalid_arguments_are_named():
    for call, message in [
        (lambda: plot.heatmaps(S), "result of fit"),
        (lambda: plot.tree(cg.fit(cov=S)), "Tree"),
        (lambda: plot.approximation("rational"), "Rational"),
        (lambda: plot.costs(S, S), "Geodesic"),
    ]:
        with pytest.raises(cg.InputError, match=message):
            call()


@pytest.mark.parametrize(
    "plot_fit", [plot.heatmaps, lambda fit, figure: plot.tree(fit, fit, names="\1\2", figure=figure)]
)
def test_control_characters_leave_svg_well_formed(plot_fit):
    fit, svg = fit_tree("(('a\x1b','b\x00'),'c\uffff');", labels=["a\x1b", "b\x00", "c\uffff"]), io.StringIO()
    plot_fit(fit, figure=Figure()).savefig(svg, format="svg")
    assert ElementTree.fromstring(svg.getvalue()).tag.endswith("svg")
    assert r"<!-- a\x1b -->" in svg.getvalue()


@pytest.mark.parametrize("row_count", [40, 900])
@pytest.mark.parametrize("is_complex", [False, True])
def test_residual_plot_shows_whitened_residuals(row_count, is_complex):
    data = draw(S + 0j if is_complex else S, row_count)
    fit = cg.fit(data, cg.Toeplitz())
    whitened = np.linalg.solve(np.linalg.cholesky(fit.covariance), (data - fit.mean).T).T
    expected = np.sqrt(2) * np.r_[whitened.real, whitened.imag] if is_complex else whitened
    by_mean, by_variable, quantiles = (axes.lines[0] for axes in plot.residuals(fit, figure=Figure()).axes)
    assert np.allclose(by_mean.get_ydata(), expected.ravel())
    assert np.allclose(by_mean.get_xdata()[:3], data.mean(axis=0).real)
    assert list(by_variable.get_xdata()[:4]) == [0, 1, 2, 0]
    x, y = quantiles.get_data()
    assert (y[0], y[-1]) == pytest.approx((expected.min(), expected.max())) and np.corrcoef(x, y)[0, 1] > 0.98


def test_marginal_means_plot_shows_cell_means_and_intervals():
    arms = np.repeat(["_a", r"$\nosuch$"], 10)
    wide = pd.DataFrame(draw(S, 20), columns=[1, 2, 4]).assign(id=range(20), estimate=arms)
    table = wide.melt(["id", "estimate"], var_name="week").astype({"week": int})
    data, design = cg.repeated_measures(table, "id", "week", "value", "estimate * C(week)")
    figure = plot.marginal_means(cg.fit(data, design=design, reml=True), "estimate", "week", figure=Figure())
    (axes,), groups = figure.axes, wide.groupby("estimate")[[1, 2, 4]]
    half_widths = stats.t.ppf(0.975, 18) * np.sqrt(groups.var().mean() / 10)
    for container, text in zip(axes.containers, axes.get_legend().get_texts(), strict=True):
        means = groups.mean().loc[text.get_text()].to_numpy()
        assert np.allclose(container.lines[0].get_ydata(), means)
        assert np.allclose(
            np.array(container.lines[2][0].get_segments())[:, :, 1].T, [means - half_widths, means + half_widths]
        )
    assert [text.get_text() for text in axes.get_xticklabels()] == ["1", "2", "4"]
    figure.savefig(io.StringIO(), format="svg")  # an unknown command in a formula would raise
