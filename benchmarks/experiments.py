"""The experiments of Pham (2021), repeated: `python -m benchmarks.experiments [NAME ...]`.

Each one prints the table of docs/experiments.md and draws its figure.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from time import process_time
from typing import Any

import click
import numpy as np
from matplotlib.figure import Figure
from scipy import linalg, stats
from threadpoolctl import threadpool_limits

import conegauss as cg
from benchmarks.problems import REPORT_CORRELATION, draw
from conegauss.approximations.target import f
from conegauss.ir import Status, solve
from conegauss.utils.arrays import Array

FIGURES = Path(__file__).resolve().parents[1] / "docs" / "figures"
KINDS = ("linear", "cubic", "alternate", "hybrid")
CENTRED: dict[str, Any] = {"structure": cg.Correlation(), "assume_centered": True}

# Eight hosts behind shared links. Each link adds an independent delay with this variance, in ms².
HOSTS = "abcdefgh"
NETWORK = "((a,b),((c,(d,e)),(f,(g,h))));"
LINKS = {HOSTS: 4, "ab": 3, "cdefgh": 20, "cde": 12, "de": 6, "fgh": 30, "gh": 8}
LINKS |= dict(zip(HOSTS, (2, 5, 9, 4, 14, 7, 18, 10), strict=True))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> str:
        return f"{value:.3g}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else value

    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(cell, row)), "|", flush=True)
    print()


def pieces(**settings: Any) -> int:
    return len(cg.Segments(**settings).waypoints) - 1


def counts(figure: Figure, _: int) -> None:
    """Figures 3.7 and 3.8."""
    figure.set_size_inches(12, 3.6)
    by_delta, by_epsilon, by_error = figure.subplots(1, 3)
    deltas, epsilons = np.geomspace(1e-1, 1e-6, 16), np.geomspace(0.3, 1e-6, 16)
    for kind in KINDS:
        by_delta.loglog(deltas, [pieces(kind=kind, delta=x, epsilon=1e-3) for x in deltas], label=kind)
        by_epsilon.loglog(epsilons, [pieces(kind=kind, epsilon=x) for x in epsilons])
    by_delta.set(xlabel="δ, at ε = 1e-3", ylabel="segments")
    by_epsilon.set(xlabel="ε, at δ = 5e-4", ylabel="segments")
    by_delta.legend()
    for error, colour in {"absolute": "black", "relative": "tab:purple"}.items():
        form = cg.Segments(delta=7e-4, epsilon=5e-4, mu=2e-2, error=error)
        middles = np.sqrt(form.waypoints[1:] * form.waypoints[:-1])
        label = f"{error}: {len(middles)} segments"
        by_error.loglog(middles, abs(form(middles) - f(middles)), ".", ms=3, color=colour, label=label)
    by_error.set(xlabel="x, at δ = 7e-4, ε = 5e-4, μ = 0.02", ylabel="error in the middle of each segment")
    by_error.legend()
    table(
        ["At the defaults", *KINDS],
        [[error, *(pieces(kind=kind, error=error) for kind in KINDS)] for error in ("absolute", "relative")],
    )
    mus = (1e-2, 1e-3, 1e-4, 1e-5)
    table(["Hybrid, μ", *mus], [[e, *(pieces(mu=mu, error=e) for mu in mus)] for e in ("absolute", "relative")])


def _solve_whole(data: Array, form: cg.Segments) -> None:
    program = cg.compile(data, approximation=form, **CENTRED)
    status = solve(program, "clarabel", tolerance=form.solver_tolerance).status
    if status not in (Status.OPTIMAL, Status.INACCURATE):
        raise cg.SolverError(f"{form} ended as {status}")


def settings(figure: Figure, trials: int) -> None:
    """Figures 5.1 to 5.3. Errors are the largest in any entry, averaged over samples of the 6 x 6 example."""
    samples = [draw(REPORT_CORRELATION, 5000, seed) for seed in range(max(trials // 10, 1))]
    exact = [cg.fit(data, **CENTRED).covariance for data in samples]
    sweeps = {
        "δ": {x: cg.Segments(delta=x) for x in (3e-2, 1e-2, 2e-3, 5e-4, 1e-4, 2e-5)},
        "ε": {x: cg.Segments(epsilon=x) for x in (1e-1, 1e-2, 1e-3, 1e-5, 1e-7)},
        "μ": {x: cg.Segments(mu=x, error="relative") for x in (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5)},
    }
    figure.set_size_inches(12, 6)
    panels = figure.subplots(2, 3, sharex="col", sharey="row")
    for (name, forms), (above, below) in zip(sweeps.items(), panels.T, strict=True):
        rows = []
        for form in forms.values():
            start = process_time()
            _solve_whole(samples[0], form)
            middle = process_time()
            fits = np.array([cg.fit(x, approximation=form, backend="clarabel", **CENTRED).covariance for x in samples])
            errors = [abs(fits - other).max(axis=(1, 2)).mean() for other in (exact, REPORT_CORRELATION)]
            rows.append([middle - start, (process_time() - middle) / len(samples), *errors])
        whole, shortened, from_exact, from_truth = np.transpose(rows)
        above.loglog(list(forms), whole, "o-", label="the whole program")
        above.loglog(list(forms), shortened, "o-", label="as fit shortens it")
        below.loglog(list(forms), from_truth, "o-", color="black", label="from the truth")
        below.loglog(list(forms), from_exact, "o-", color="tab:red", label="from the exact estimate")
        below.set_xlabel(name + ", with relative error" * (name == "μ"))
        table([name, *forms], [["from the exact estimate", *from_exact], ["from the truth", *from_truth]])
    for axes, label in zip(panels[:, 0], ("CPU seconds, Clarabel", "largest error in Σ"), strict=True):
        axes.set_ylabel(label)
        axes.legend()
    sampling = abs(np.array(exact) - REPORT_CORRELATION).max(axis=(1, 2)).mean()
    print(f"The exact estimate is {sampling:.3g} from the truth.\n")


def _losses(data: Array, truth: Array, **model: Any) -> dict[str, float]:
    """Each estimate's L on the true covariance, less the least possible: twice the Kullback–Leibler loss."""
    exact = cg.fit(data, **model)
    S = exact.sample_covariance
    estimates = {"sample covariance": S, "default fit": exact.covariance}
    estimates["Rational()"] = cg.fit(data, **model, approximation=cg.Rational()).covariance
    try:
        confined = cg.fit(data, **model, constraints=lambda C: [C << 2 * S], approximation=cg.Rational())
        estimates["confined to Σ ⪯ 2S"] = confined.covariance
    except cg.InfeasibleError:
        pass
    losses = {name: float(np.sum(f(linalg.eigvalsh(each, truth)) - 1)) for name, each in estimates.items()}
    return losses | {"reach": linalg.eigvalsh(exact.covariance, S)[-1]}


def _compare(axes: Any, title: str, trials: list[dict[str, float]]) -> None:
    sample, rows = np.array([trial["sample covariance"] for trial in trials]), []
    rows.append(["sample covariance", len(trials), np.median(sample), ""])
    for name, marker in {"default fit": "o", "Rational()": "+", "confined to Σ ⪯ 2S": "x"}.items():
        losses = np.array([trial.get(name, np.nan) for trial in trials])
        rows.append([name, int(np.isfinite(losses).sum()), np.nanmedian(losses), int(np.sum(losses < sample))])
        axes.loglog(sample, losses, marker, markersize=4, alpha=0.7, label=name)
    axes.axline((sample.min(),) * 2, (sample.max(),) * 2, color="0.5", linewidth=1, label="equal loss")
    axes.set(title=title, xlabel="loss of the sample covariance", ylabel="loss of the estimate")
    axes.tick_params(which="minor", labelbottom=False, labelleft=False)
    axes.legend(fontsize="small")
    table([title, "exists", "median loss", "beats S"], rows)
    print(f"The exact estimate lies in Σ ⪯ 2S in {sum(trial['reach'] <= 2 for trial in trials)} trials.\n")


def correlation(figure: Figure, trials: int) -> None:
    """Figure 5.4, on 6 x 6 correlation matrices with random eigenvalues."""
    figure.set_size_inches(10, 4.2)
    for axes, n in zip(figure.subplots(1, 2), (15, 100), strict=True):
        results = []
        for seed in range(trials):
            rng = np.random.default_rng([n, seed])
            truth = stats.random_correlation.rvs(6 * rng.dirichlet(np.full(6, 2.0)), rng, tol=1e-10)
            results.append(_losses(draw(truth, n, seed), truth, **CENTRED))
        _compare(axes, f"n = {n}", results)


def tree(figure: Figure, trials: int) -> None:
    """Figure 5.7, on simulated round-trip times with unknown means."""
    behind = np.array([[host in hosts for host in HOSTS] for hosts in LINKS])
    truth = behind.T * list(LINKS.values()) @ behind
    model = {"structure": cg.Tree(NETWORK), "labels": list(HOSTS)}
    means = np.linspace(40, 320, len(HOSTS))
    results = [_losses(means + draw(truth, 15, seed), truth, **model) for seed in range(trials)]
    figure.set_size_inches(6, 4.4)
    _compare(figure.subplots(), "8 leaves, n = 15", results)


EXPERIMENTS: dict[str, Callable[[Figure, int], None]] = {
    run.__name__: run for run in (counts, settings, correlation, tree)
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(EXPERIMENTS)))
@click.option("--trials", default=100, show_default=True, type=click.IntRange(2), help="Simulated data sets.")
@click.option("--output", "-o", default=FIGURES, type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(names: Sequence[str], trials: int, output: Path) -> None:
    with threadpool_limits(1):
        for name in names or EXPERIMENTS:
            figure = Figure(layout="constrained")
            EXPERIMENTS[name](figure, trials)
            figure.savefig(output / f"experiment-{name}.png", dpi=90)


if __name__ == "__main__":
    main()
