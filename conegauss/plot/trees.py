"""A fitted tree, alone or laid over another."""

from typing import Any

import numpy as np

from conegauss.errors import InputError
from conegauss.plot.canvas import LITERAL_TEXT, format_tick_label, get_figure
from conegauss.results import Fit
from conegauss.structures.newick import parse_newick
from conegauss.utils.labels import escape_control_characters, format_labels

MAX_LABELLED_LEAVES = 150


def get_tree_size(fit: Fit) -> tuple[float, float]:
    """Return a figure size, in inches, that fits every leaf label."""
    return 8.0, 1.3 + 0.27 * min(len(fit.labels), MAX_LABELLED_LEAVES)


def tree(
    fit: Fit, over: Fit | None = None, *, names: tuple[str, str] = ("fit", "reference"), figure: Any = None
) -> Any:
    """Plot a fitted tree, with each edge as long as its variance.

    The depth of a leaf is its variance, and the depth of two leaves' common ancestor is their covariance.

    Parameters
    ----------
    fit : Fit
        A fit of `Tree`, drawn in black.
    over : Fit, optional
        A second fit with the same leaves, drawn in red.
    names : (str, str), optional
        The legend's entries for `fit` and `over`.
    figure : matplotlib.figure.Figure or SubFigure, optional
        The figure to draw on. By default a new one.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from conegauss import plot
    >>> fit = cg.fit(cov=[[2, 1], [1, 3]], labels=["a", "b"], structure=cg.Tree("(a,b);"))
    >>> sorted(text.get_text() for text in plot.tree(fit, figure=Figure()).axes[0].texts)
    ['1', '1', '2']
    """
    front = _TreeLayout(fit)
    back = None if over is None else _TreeLayout(over)
    if back is not None and (unmatched := set(front.leaves) ^ set(back.leaves)):
        raise InputError(
            f"only one of the trees has {format_labels(sorted(unmatched))}; fit both to the same variables"
        )
    rows = {leaf: float(row) for row, leaf in enumerate(front.leaves)}
    figure = get_figure(figure, *get_tree_size(fit))
    axes = figure.subplots()
    lines = [front.draw(axes, rows, color="black", linewidth=1.2, zorder=3)]
    width = front.depths.max()
    if back is not None:
        # A small shift keeps shared edges from hiding each other.
        shifted = {leaf: row + 0.16 for leaf, row in rows.items()}
        lines.append(back.draw(axes, shifted, color="tab:red", linewidth=1.2))
        width = max(width, back.depths.max())
        legend = axes.legend(lines, ["a", "b"], ncols=2, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=escape_control_characters(str(name)), **LITERAL_TEXT)
    elif len(rows) <= MAX_LABELLED_LEAVES:
        front.write_lengths(axes, rows)

    named = front.leaves[:: -(-len(rows) // MAX_LABELLED_LEAVES)]
    axes.yaxis.tick_right()
    axes.set_yticks([rows[leaf] for leaf in named], map(format_tick_label, named), fontsize="small", **LITERAL_TEXT)
    axes.hlines(list(rows.values()), front.depths[front.leaf_nodes], 1.03 * width, "0.75", ":", linewidth=0.7)
    axes.tick_params(axis="y", length=0)
    axes.set(xlim=(-0.04 * width, 1.03 * width), ylim=(len(rows) - 0.4, -0.8), xlabel="variance from the root")
    axes.spines[["left", "top", "right"]].set_visible(False)
    return figure


class _TreeLayout:
    def __init__(self, fit: Fit) -> None:
        if not isinstance(fit, Fit):
            raise InputError(f"tree takes the result of fitting a Tree, not {type(fit).__name__}")
        topology = parse_newick(fit.newick)
        self.children = topology.children
        self.leaf_nodes = [node for node, children in enumerate(self.children) if not children]
        self.leaves = [topology.names[node] for node in self.leaf_nodes]
        self.lengths = np.array(list(fit.edge_lengths.values()))
        self.depths = self.lengths.copy()
        for node, parent in enumerate(topology.parents[1:], 1):
            self.depths[node] += self.depths[parent]

    def _compute_heights(self, rows: dict[str, float]) -> list[float]:
        heights = dict(zip(self.leaf_nodes, map(rows.__getitem__, self.leaves), strict=True))
        for node in reversed(range(len(self.children))):
            if below := [heights[child] for child in self.children[node]]:
                heights[node] = (min(below) + max(below)) / 2
        return [heights[node] for node in range(len(heights))]

    def draw(self, axes: Any, rows: dict[str, float], **style: Any) -> Any:
        heights = self._compute_heights(rows)
        branches = [(node, [heights[child] for child in children]) for node, children in enumerate(self.children)]
        spans = [(self.depths[node], min(ends), max(ends)) for node, ends in branches if ends]
        axes.vlines(*np.reshape(spans, (-1, 3)).T, capstyle="projecting", **style)
        return axes.hlines(heights, self.depths - self.lengths, self.depths, **style)

    def write_lengths(self, axes: Any, rows: dict[str, float]) -> None:
        width = self.depths.max()
        heights = np.array(self._compute_heights(rows))
        for node, height in enumerate(heights):
            length, is_leaf = self.lengths[node], not self.children[node]
            # A number wider than its edge goes past the leaf, or ends at the node.
            fits = length > 0.05 * width
            # It goes under its edge where it would cover the number of an earlier one.
            near = np.abs(self.depths[:node] - self.depths[node]) < 0.05 * width
            under = not is_leaf and (near & (np.abs(height - heights[:node] - 0.2) <= 0.2)).any()
            axes.annotate(
                f"{length:.3g}",
                (self.depths[node] - fits * length / 2, height),
                xytext=(0 if fits else 3 if is_leaf else -2, -1.5 if under else 1.5),
                textcoords="offset points",
                ha="center" if fits else "left" if is_leaf else "right",
                va="top" if under else "bottom",
                fontsize="x-small",
                color="tab:blue",
                bbox={"facecolor": "white", "edgecolor": "none", "pad": 0, "alpha": 0.85},
                zorder=4,
            )
