"""The peers in R. One R session lasts for the life of a worker, and does its own timing (see peers.R)."""

import json
import subprocess
from collections.abc import Callable
from functools import cache, partial
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from benchmarks.implementations import make_trial_output
from benchmarks.records import Implementation, Job, Output, Problem, Timing
from conegauss.structures import newick
from conegauss.utils.arrays import Array

Case = dict[str, Any]


@cache
def _start_session(rscript: str) -> Any:
    command = [rscript, "--vanilla", str(Path(__file__).with_name("peers.R"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def evaluate_code(rscript: str, code: str) -> list[str]:
    """The elements of the value of one line of R."""
    session = _start_session(rscript)
    print(code, file=session.stdin, flush=True)
    for line in session.stdout:
        tag, *fields = line.rstrip("\n").split("\t")
        if tag == "@value":
            return fields
        if tag in ("@missing", "@error"):
            raise (ModuleNotFoundError if tag == "@missing" else RuntimeError)(" ".join(fields))
    raise RuntimeError("R exited without a reply")


def format_literal(value: Any) -> str:
    """A Python value as R source."""
    if isinstance(value, np.ndarray):
        numbers = ",".join(map(repr, value.astype(float).ravel("F").tolist())).replace("nan", "NA")
        return f"array(c({numbers}), c({','.join(map(str, value.shape))}))"
    return str(value).upper() if isinstance(value, bool) else json.dumps(value)


def prepare_job(rscript: str, peer: str, arguments: list[Any], read: Callable[[Array, float], Output]) -> Job:
    """The job that the R function `<peer>_job` returns for `arguments`. `read` gets its matrix and log-likelihood."""
    evaluate_code(rscript, f"{{job <- {peer}_job({', '.join(map(format_literal, arguments))}); NULL}}")

    def read_output(fields: list[str]) -> Output:
        wall, cpu, log_likelihood, *entries = (float(field.replace("NA", "nan")) for field in fields)
        covariance = np.reshape(entries, (round(len(entries) ** 0.5), -1))
        return read(covariance, log_likelihood)._replace(timing=Timing(wall, cpu))

    return Job(lambda: evaluate_code(rscript, "timed(job)"), read_output)


def use_trial_peer(rscript: str, peer: str, structure: str) -> Implementation:
    """`peer` is "gls" or "mmrm", and `structure` "unstructured", "toeplitz" or one of mmrm's own names."""

    def implementation(problem: Problem) -> Job:
        table = problem.data[["subject", "visit", "arm", "y"]].to_numpy()
        return prepare_job(rscript, peer, [table, structure], partial(make_trial_output, problem=problem))

    return implementation


def use_case_peer(rscript: str, case: Case) -> Implementation:
    """The package and the call that the case names."""
    package, structure = case["peer"].split()[0], case["structure"]

    def implementation(problem: Problem) -> Job:
        d = problem.data.shape[1]
        arguments: list[Any] = []
        if package == "lavaan":
            arguments = [_write_lavaan_model(case, d), "divided by its mean variance" in case["peer"]]
        elif package == "OpenMx":
            limits = np.full((2, d, d), np.nan)
            for bound in case["bounds"]:
                i, j = bound["i"], bound["j"]
                limits[:, i, j] = limits[:, j, i] = np.array([bound["lower"], bound["upper"]], dtype=float)
            arguments = [structure["kind"], *limits]
        elif package == "ggm":
            mask = np.array(structure["mask"])
            blocks = connected_components(mask)[1] if "for each" in case["peer"] else np.zeros(d)
            arguments = [mask, blocks, float(case["peer"].split("tol = ")[1].split(")")[0])]
        return prepare_job(rscript, package, [problem.data, *arguments], lambda covariance, _: Output(covariance))

    return implementation


def _write_lavaan_model(case: Case, d: int) -> str:
    """The structure in lavaan's syntax, on variables v0, v1, …"""
    structure, pairs = case["structure"], list(combinations_with_replacement(range(d), 2))
    match structure["kind"]:
        case "correlation":
            lines = [f"v{i} ~~ {'1*' * (i == j)}v{j}" for i, j in pairs]
        case "toeplitz":
            lines = [f"v{i} ~~ lag{j - i}*v{j}" for i, j in pairs if j - i <= structure.get("bandwidth", d)]
        case "linear":  # the one such case is a random line over known noise
            times, noise = np.sqrt(np.diag(structure["basis"][2])), np.diag(structure["offset"])
            lines = [f"a =~ 1*v{i}; b =~ {times[i]}*v{i}; v{i} ~~ {noise[i]}*v{i}" for i in range(d)]
            lines += ["a ~~ a + b", "b ~~ b"]
        case "tree":  # a latent variable for each inner node
            topology, lines = newick.parse_newick(structure["newick"]), []
            leaves: list[list[str]] = [[] for _ in topology.parents]
            for node, children in reversed(list(enumerate(topology.children))):
                name = f"n{node}" if children else f"v{case['labels'].index(topology.names[node])}"
                leaves[node] = [leaf for child in children for leaf in leaves[child]] or [name]
                lines += [f"{name} =~ 1*{leaf}" for leaf in leaves[node] if children]
                lines.append(f"{name} ~~ lower(0)*{name}")
    return "; ".join(lines)
