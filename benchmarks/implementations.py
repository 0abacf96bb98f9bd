"""conegauss and its Python peers, each from raw data to a result.

A `prepare_` function is an implementation, and a `use_` function returns one.
"""

import os
import subprocess
import sys
from contextlib import suppress
from time import perf_counter, process_time
from typing import Any
from unittest.mock import patch

import numpy as np
from scipy.linalg import eigvalsh, toeplitz

import conegauss as cg
from benchmarks import naive_models
from benchmarks.problems import FORMULA
from benchmarks.records import Implementation, Job, Output, Problem, Timing
from conegauss import ir
from conegauss.utils.arrays import Array

NML = "nml-toeplitz"
MAX_REFUSAL_SECONDS = 3.0
OPEN_SOLVERS = ("clarabel", "scs")
_CONSTRUCTORS = {"clarabel": "clarabel.DefaultSolver", "scs": "scs.SCS"}


def read_fit_output(fit: cg.Fit) -> Output:
    return Output(fit.covariance, fit.objective, fit.setup_time, fit.solve_time)


def use_fit(**options: Any) -> Implementation:
    return lambda p: Job(lambda: cg.fit(p.data, p.structure, **p.options, **options), read_fit_output)


def prepare_fit_many(problem: Problem) -> Job:
    """Reading each covariance is part of the timed call."""
    return Job(
        lambda: [fit.covariance for fit in cg.fit_many(problem.data, problem.structure, n_jobs=1)],
        lambda covariances: Output(np.array(covariances)),
    )


def use_fit_each(**options: Any) -> Implementation:
    """For a problem whose data are problems by seed. It fails if any of them does, and says which.

    An error that comes within `MAX_REFUSAL_SECONDS` and names Clarabel as the remedy is not a failure, but a note.
    """

    def run(problems: dict[int, Problem]) -> Output:
        failures, refused = {}, []
        for seed, problem in problems.items():
            start = process_time()
            try:
                cg.fit(problem.data, problem.structure, **options)
            except cg.ConegaussError as error:
                if "backend='clarabel'" in str(error) and process_time() - start < MAX_REFUSAL_SECONDS:
                    refused.append(seed)
                else:
                    failures[seed] = error
        if failures:
            raise RuntimeError(f"no estimate for seeds {list(failures)}; {failures[min(failures)]}")
        return Output(note=f"seeds {refused} end in an error that names Clarabel" if refused else "")

    return lambda problem: Job(lambda: run(problem.data), lambda output: output)


def prepare_trial(problem: Problem) -> Job:
    def run() -> cg.Fit:
        columns = {"subject": "subject", "visit": "visit", "response": "y"}
        data, design = cg.repeated_measures(problem.data, **columns, formula=FORMULA)
        return cg.fit(data, problem.structure, design=design, reml=True)

    return Job(run, lambda fit: make_trial_output(fit.covariance, fit.log_likelihood, problem))


def make_trial_output(covariance: Array, log_likelihood: float, problem: Problem) -> Output:
    """The objective is each package's own restricted likelihood, on the scale of L."""
    return Output(covariance, -2 * log_likelihood / problem.data["subject"].nunique())


def prepare_nml(problem: Problem) -> Job:
    """nml-toeplitz at its default tolerance of 1e-8. One solver serves a whole stack, as it intends."""
    from nml import NMLSolver

    sets = problem.data.reshape(-1, *problem.data.shape[-2:])

    def run() -> list[Array]:
        with NMLSolver(sets.shape[2]) as solver:
            return [solver.solve(rows.T)["x"] for rows in sets - sets.mean(axis=1, keepdims=True)]

    # It returns half the variance.
    return Job(run, lambda rows: Output(np.array([toeplitz([2 * x[0], *x[1:]]) for x in rows])))


def prepare_matrix_product(problem: Problem) -> Job:
    d = problem.data.shape[1]
    left, right = np.random.default_rng(0).standard_normal((2, d, d))
    product = np.empty((d, d))
    return Job(lambda: np.matmul(left, right, out=product))


def _compute_second_moments(problem: Problem) -> Array:
    return problem.data.T @ problem.data / len(problem.data)


def use_baseline(solver: str) -> Implementation:
    """The hybrid model, stated constraint by constraint in CVXPY and solved at CVXPY's defaults."""

    def run(problem: Problem) -> Output:
        start = perf_counter()
        model, covariance = naive_models.cvxpy_model(_compute_second_moments(problem))
        model.solve(solver=solver.upper())
        if covariance.value is None:
            raise RuntimeError(f"{solver} ended as {model.status}")
        solve = model.solver_stats.solve_time + (model.solver_stats.setup_time or 0)
        return Output(
            covariance.value, setup_seconds=perf_counter() - start - solve, solve_seconds=solve, note=model.status
        )

    return lambda problem: Job(lambda: run(problem), lambda output: output)


class _SolverReached(KeyboardInterrupt):
    """An interrupt, which no library's handler catches."""


def stop_at_solver(solver: str, solve: Any) -> Job:
    """Time `solve` up to the moment at which it hands its matrices to the solver."""

    def stop(*_: Any, **__: Any) -> None:
        raise _SolverReached

    def run() -> None:
        with patch(_CONSTRUCTORS[solver], stop), suppress(_SolverReached):
            solve()
            raise RuntimeError(f"{solver} was never called")

    return Job(run)


def use_lowering(solver: str) -> Implementation:
    """Compile the whole hybrid model, and lower it for the solver."""

    @patch.dict(os.environ, CONEGAUSS_MEMORY_GB="inf")  # the limit guards a solve, which is never started here
    def solve(problem: Problem) -> None:
        program = cg.compile(problem.data, problem.structure, **problem.options, approximation=cg.Segments())
        ir.solve(program, solver)

    return lambda problem: stop_at_solver(solver, lambda: solve(problem))


def use_model_statement(library: str, *, embed: bool = False, solver: str = "clarabel") -> Implementation:
    """State the hybrid model by hand or with `cg.embed`. CVXPY also compiles it for `solver`."""

    def implementation(problem: Problem) -> Job:
        def build() -> Any:
            return getattr(naive_models, f"{library}_model")(_compute_second_moments(problem), embed=embed)[0]

        if library == "cvxpy":
            return stop_at_solver(solver, lambda: build().solve(solver=solver.upper()))
        return Job(build, lambda model: (library == "fusion" and model.dispose()) or Output())

    return implementation


def prepare_projection(problem: Problem) -> Job:
    A, B, S = problem.data
    return Job(lambda: cg.Geodesic(A, B).project(S, "natural").t, lambda t: _make_geodesic_output(t, problem))


def prepare_pyriemann(problem: Problem) -> Job:
    """Brent's method on the squared distance, which is nearly a parabola, to six digits of t."""
    from pyriemann.geometry.distance import distance_riemann
    from pyriemann.geometry.geodesic import geodesic_riemann
    from scipy.optimize import minimize_scalar

    A, B, S = problem.data

    def compute_distance(t: float) -> float:
        return float(distance_riemann(geodesic_riemann(A, B, t), S, squared=True))

    return Job(
        lambda: minimize_scalar(compute_distance, (0, 1), tol=1e-6).x, lambda t: _make_geodesic_output(t, problem)
    )


def _make_geodesic_output(t: float, problem: Problem) -> Output:
    A, B, S = problem.data
    covariance = cg.Geodesic(A, B)(t)
    return Output(covariance, float(np.sum(np.log(eigvalsh(covariance, S)) ** 2)))


def use_import(modules: str) -> Implementation:
    """Timed inside a new interpreter, so its own start is left out."""
    code = (
        "from time import perf_counter, process_time as wall, process_time as cpu; began = wall(), cpu(); "
        f"import {modules}; print(wall() - began[0], cpu() - began[1])"
    )
    return lambda _: Job(
        lambda: subprocess.check_output([sys.executable, "-c", code]),
        lambda stdout: Output(timing=Timing(*map(float, stdout.split()))),
    )
