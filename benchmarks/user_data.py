"""Benchmarks on a user's own table of samples."""

from collections.abc import Iterator, Sequence

import numpy as np

import conegauss as cg
from benchmarks import r_peers
from benchmarks.implementations import NML, OPEN_SOLVERS, prepare_nml, use_fit
from benchmarks.records import OURS, Benchmark, Executables, Implementation, Problem
from conegauss.cli.structures import StructureReader
from conegauss.tables import Layout, read_samples
from conegauss.utils.labels import validate_labels


def generate_user_benchmarks(file: str, specs: Sequence[str], executables: Executables) -> Iterator[Benchmark]:
    """One benchmark for each of `specs`, which are structures as the shell command spells them."""
    table = read_samples(file)
    labels = validate_labels(table.labels, table.values.shape[1])
    is_complete = not np.isnan(table.values).any()
    for spec in specs:
        problem = Problem(table.values, StructureReader(labels, Layout())(spec), {"labels": labels})
        implementations = {OURS: use_fit(), "one start": use_fit(starts=1)}
        peers: dict[str, Implementation] = {}
        if is_complete:
            implementations |= {
                f"{approximation.__name__}(), {solver}": use_fit(approximation=approximation(), backend=solver)
                for approximation in (cg.Rational, cg.Segments)
                for solver in OPEN_SOLVERS
            }
        if is_complete and np.isrealobj(table.values):
            if spec == "toeplitz":
                peers[NML] = prepare_nml
            if spec in ("toeplitz", "correlation"):
                case = {"peer": "lavaan", "structure": {"kind": spec}}
                peers["lavaan"] = r_peers.use_case_peer(executables.rscript, case)
        yield Benchmark(spec, problem, implementations, peers, timeout=120)
