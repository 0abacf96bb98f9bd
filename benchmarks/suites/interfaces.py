"""Interfaces.

Each feature with n = 20d, through `cg.fit` or its equivalent, the scikit-learn estimator, and the shell command, whose
time includes starting Python and reading the file. An empty cell is a feature that the interface does not offer.
"""

import json
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import conegauss as cg
from benchmarks import implementations, problems
from benchmarks.records import Benchmark, Executables, Implementation, Job, Output, Problem
from benchmarks.suites import SuiteItems
from conegauss.constraints import norm
from tests.reference import draw

SMALL, LARGE = 5, 50
LISTED_FEATURES = (
    "Correlation",
    "Toeplitz",
    "Tree",
    "Geodesic",
    "Bounds",
    "Missing values",
    "Bootstrap, 100 resamples",
)


class Feature(NamedTuple):
    """`shell` is the command line, less the file of samples."""

    problem: Problem
    shell: str | None
    interfaces: dict[str, Implementation]


def prepare_estimator(problem: Problem) -> Job:
    from conegauss.sklearn import StructuredCovariance

    return Job(
        lambda: StructuredCovariance(problem.structure, **problem.options).fit(problem.data),
        lambda model: implementations.read_fit_output(model.result_),
    )


def prepare_embedding(problem: Problem) -> Job:
    """One solve of the term in CVXPY, by SCS."""
    import cvxpy as cp

    from conegauss.embedding import variable

    def run() -> Any:
        matrix = variable(problem.structure, np.cov(problem.data.T))
        term = cg.embed(matrix, problem.data, approximation=problem.options.get("approximation"))
        constraints = problem.options.get("constraints", lambda _: [])(matrix.matrix)
        cp.Problem(cp.Minimize(term.objective), term.constraints + constraints).solve(solver="SCS")
        return term

    return Job(run, lambda term: Output(term.covariance, note=term.caveat or ""))


def prepare_shell(problem: Problem, command_line: str, temporary_directory: str) -> Job:
    """The whole command, with the start of Python and the reading of the file."""
    directory = Path(temporary_directory, str(problem.data.shape[1]))
    if np.iscomplexobj(problem.data):
        np.save(file := directory / "samples.npy", problem.data)
    else:
        np.savetxt(file := directory / "samples.csv", problem.data, delimiter=",")
    command = [sys.executable, "-m", "conegauss.cli", *command_line.split(), file.name]

    def run() -> str:
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(process.stderr)
        return process.stdout

    def read(stdout: str) -> Output:
        if "--json" not in command_line:
            return Output()
        fit = json.loads(stdout)
        matrix = fit["covariance"]
        parts = [matrix["real"], 1j * np.array(matrix["imag"])] if isinstance(matrix, dict) else [matrix]
        return Output(np.sum(parts, axis=0), fit["objective"])

    return Job(run, read)


def _build_features(d: int, directory: Path) -> dict[str, Feature]:
    """The files that the command lines name are written to `directory`."""
    covariance, lags = problems.make_stationary_correlation(d), np.abs(np.subtract.outer(range(d), range(d)))
    rows, toeplitz = draw(covariance, 20 * d), cg.Toeplitz()
    newick, tree_covariance = problems.make_random_tree(d)
    arrays = {
        "mask": 1.0 * (lags <= 2),
        "basis": np.array([np.eye(d), 0.5**lags, 0.9**lags]),
        "a": 0.5**lags,
        "b": 0.9**lags,
        "design": np.stack(np.broadcast_arrays(1.0, np.arange(d), np.arange(20 * d)[:, None] % 2), axis=-1),
    }
    directory.mkdir()
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array)
    (directory / "tree.nwk").write_text(newick)
    (directory / "bounds.csv").write_text("row,column,lower,upper\n0,1,,0.5\n")
    incomplete = np.where(np.random.default_rng(1).random(rows.shape) < 0.2, np.nan, rows)
    banded = draw(problems.make_stationary_correlation(d, "banded") * (lags <= 2) + np.eye(d), 20 * d)
    upper_bound = 0.8 * np.linalg.eigvalsh(covariance)[-1] * np.eye(d)

    function = {"function": implementations.use_fit()}
    fitting_interfaces = function | {"estimator": prepare_estimator}
    all_interfaces = fitting_interfaces | {"embedding": prepare_embedding}

    def fit(
        arguments: str | None, structure: Any, data: Any = rows, interfaces: Any = all_interfaces, **options: Any
    ) -> Feature:
        return Feature(Problem(data, structure, options), arguments and f"fit --json -s {arguments}", interfaces)

    def call(command_line: str | None, function: Any) -> Feature:
        return Feature(Problem(rows, toeplitz), command_line, {"function": lambda p: Job(lambda: function(p.data))})

    def plot(data: Any) -> None:
        from conegauss.plot import heatmaps

        heatmaps(cg.fit(data, toeplitz)).savefig(directory / "fit.png")

    compared = (cg.Unstructured(), cg.CompoundSymmetry(), toeplitz)
    return {
        "Unstructured": fit("unstructured", cg.Unstructured()),
        "Correlation": fit("correlation", cg.Correlation()),
        "Toeplitz": fit("toeplitz", toeplitz),
        "Banded Toeplitz": fit("toeplitz:2", cg.Toeplitz(2), banded),
        "Compound symmetry": fit("compound-symmetry", cg.CompoundSymmetry(), draw(np.eye(d) + 0.5, 20 * d)),
        "Pattern": fit("pattern:mask.npy", cg.Pattern(arrays["mask"]), banded),
        "Tree": fit("tree:tree.nwk", cg.Tree(newick), draw(tree_covariance, 20 * d)),
        "Linear": fit("linear:basis.npy", cg.Linear(arrays["basis"])),
        "Intersection": fit("toeplitz+correlation", toeplitz & cg.Correlation()),
        "Geodesic": fit("geodesic:a.npy,b.npy", cg.Geodesic(arrays["a"], arrays["b"]), interfaces=fitting_interfaces),
        "Bounds": fit("toeplitz --bounds bounds.csv", toeplitz, constraints=lambda C: [C[0, 1] <= 0.5]),
        "Loewner bound": fit(None, toeplitz, constraints=lambda C: [C << upper_bound]),
        "Norm bound": fit(
            None, toeplitz, interfaces=fitting_interfaces, constraints=lambda C: [norm(C - covariance) <= 0.02]
        ),
        "Rational": fit("toeplitz --approximation rational", toeplitz, approximation=cg.Rational()),
        "Segments": fit("toeplitz --approximation segments", toeplitz, approximation=cg.Segments()),
        "Missing values": fit("toeplitz", toeplitz, incomplete, fitting_interfaces),
        "Design, REML": fit(
            "toeplitz --design design.npy --reml",
            toeplitz,
            interfaces=function,
            design=arrays["design"],
            reml=True,
        ),
        "Complex data": fit(
            "toeplitz",
            toeplitz,
            draw(covariance * 1j ** np.subtract.outer(range(d), range(d)), 20 * d),
            function | {"embedding": prepare_embedding},
        ),
        "Summary": call("fit -s toeplitz --summary", lambda data: cg.fit(data, toeplitz).summary()),
        "Comparison": call("compare", lambda data: str(cg.compare([cg.fit(data, each) for each in compared]))),
        "Export": call("export -s toeplitz -o a.cbf", lambda X: cg.compile(X, toeplitz).write(directory / "a.cbf")),
        "Plot": call("fit -s toeplitz --plot fit.png", plot),
        "Bootstrap, 100 resamples": call(None, lambda data: cg.bootstrap(data, toeplitz, resamples=100)),
    }


def generate_benchmarks(_: Executables) -> SuiteItems:
    with TemporaryDirectory() as directory:
        features = {d: _build_features(d, Path(directory, str(d))) for d in (SMALL, LARGE)}
        for (name, small), d in product(features[SMALL].items(), features):
            problem, command_line, interfaces = features[d][name]
            if command_line:
                shell = partial(prepare_shell, command_line=command_line, temporary_directory=directory)
                interfaces = interfaces | {"shell": shell}
            if d == LARGE and name in LISTED_FEATURES:
                listed = {label: each for label, each in interfaces.items() if label != "embedding"}
                yield Benchmark(f"{name}, d = {d}", problem, listed, {}, small.problem, 0.3, 10)
            label = f"{name}, d = {d}, all interfaces"
            yield Benchmark(label, problem, interfaces, {}, small.problem, 0.3, 10, d == LARGE, is_extended=True)
