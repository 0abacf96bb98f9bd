"""The entry points: from the user's arguments to a `Fit`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from time import perf_counter
from typing import Any

import numpy as np

from conegauss.approximations import Approximation
from conegauss.approximations.compiler import solve_approximately
from conegauss.constraints.canonicalization import canonicalize
from conegauss.constraints.constrained_model import ConstrainedModel, build_constrained_model
from conegauss.constraints.specification import Constraints, PenaltyFunction, Specification
from conegauss.errors import Argument, ConegaussError, InfeasibleError, InputError, SolverError, UnboundedError
from conegauss.ir import Backend, check_backend
from conegauss.objectives import make_affine_likelihood
from conegauss.optimize import ConicSolver, OptimizationResult, OptimizerOptions, Start, minimize
from conegauss.results import Fit
from conegauss.results.estimates import ApproximateEstimate, ExactEstimate
from conegauss.results.operators import ApproximateOperatorEstimate, ExactOperatorEstimate
from conegauss.results.summary import describe_variance_mismatch
from conegauss.search.initialization import convert_initial_covariance
from conegauss.search.mixed.binding import ModelCache, bind_sample, diagnose_collinear_effects
from conegauss.search.mixed.components import search_components
from conegauss.search.mixed.groups import search_groups
from conegauss.search.multistart import Search, initialize_search, search_minima
from conegauss.search.phase_one import solve_phase_one
from conegauss.search.problem import Problem, build_problem
from conegauss.structures import Structure
from conegauss.utils.arrays import Array, as_count, as_hermitian
from conegauss.utils.labels import Labels, align_square_frame, match_labels
from conegauss.utils.linalg import try_cholesky

MAX_STARTS = 1_000_000
MIN_TOLERANCE, MAX_TOLERANCE = 1e-15, 1e-2
# The entries of the covariances and Hessians in one stack of data sets, which then stays in the cache.
MAX_STACK_ENTRIES = 200_000
# Up to this many parameters, a failed fit is followed by a test of the constraints' feasibility.
MAX_DIAGNOSED_PARAMETERS = 500
# A correlation matrix with an eigenvalue below this may be positive definite by rounding alone.
ROUNDING_MARGIN = 1e-12
STALLED_STATUSES = ("not converged", "iteration limit")
DEFAULT_OPTIONS = OptimizerOptions()


def fit(
    data: Any = None,
    structure: Structure | None = None,
    *,
    cov: Any = None,
    n: float | None = None,
    labels: Iterable[object] | None = None,
    assume_centered: bool = False,
    design: Any = None,
    reml: bool = False,
    robust: bool = False,
    groups: Any = None,
    weights: Any = None,
    constraints: Constraints = None,
    penalty: PenaltyFunction = None,
    approximation: Approximation | None = None,
    backend: str | Backend = "auto",
    backend_options: Mapping[str, Any] | None = None,
    seed: int | None = 0,
    starts: int | None = None,
    initial: Any = None,
    prove: bool | int = False,
    tolerance: float = DEFAULT_OPTIONS.tolerance,
    max_iterations: int = DEFAULT_OPTIONS.max_iterations,
    verbose: bool = False,
) -> Fit:
    """Return the maximum-likelihood covariance with a structure, under convex constraints.

    Parameters
    ----------
    data : (n, d) array_like or data frame, optional
        One sample a row, real or complex, with NaN for a missing value.
    structure : Structure, optional
        Such as `Toeplitz()`, `Tree(newick)` or `Geodesic(A, B)`. The default is `Unstructured()`.
    cov : (d, d) array_like, optional
        In place of `data`, a sample covariance with divisor n.
    n : float, optional
        The number of samples behind `cov`, or an effective number. Only the log-likelihood and inference need it.
    labels : iterable of str, optional
        The names of the variables.
    assume_centered : bool, default False
        Whether the mean is known to be zero. Otherwise it is estimated.
    design : (n, d, q) or (d, q) array_like, optional
        Row i then has the mean `design[i] @ β`, or every row `design @ β`.
    reml : bool, default False
        Whether to maximise the restricted likelihood.
    robust : bool, default False
        Whether standard errors and tests are the sandwich ones, which hold for independent rows that are not Gaussian.
        The estimate is the same.
    groups : (n,) array_like or str, optional
        A label for each row, or a column of the table of `repeated_measures`. Each group has its own parameters and,
        without a `design`, its own mean.
    weights : (n,) array_like or str, optional
        A factor for each row's log-likelihood, or a column of that table. Whole numbers equal repeated rows.
    constraints : callable, optional
        A function of the covariance that returns a list, as in `lambda C: [C[0, 1] >= 0.2]`.
    penalty : callable, optional
        A convex function of the covariance to add to the objective, as in `lambda C: abs(weights * C).sum()`.
    approximation : Rational or Segments, optional
        Solve that one conic program, not the exact problem.
    backend : str or Backend, default "auto"
        The solver of the conic programs.
    backend_options : mapping, optional
        Options under that solver's own names.
    seed : int, default 0
        Of the random starts.
    starts : int, optional
        The number of starts. By default the search takes those that it needs.
    initial : Fit or (d, d) array_like, optional
        A warm start. It is the only start unless `starts` asks for more.
    prove : bool or int, default False
        Whether to try the costlier proofs of global optimality, up to branch and bound, which may find a better
        minimum. An integer is its node limit.
    tolerance : float, default 1e-9
        The error that may remain in each parameter, relative to Σ.
    max_iterations : int, default 1000
        The limit on the Newton iterations from one start.
    verbose : bool, default False
        Whether to print the iterations.

    Returns
    -------
    Fit

    Raises
    ------
    InputError
        If an argument is invalid or exceeds a limit.
    InfeasibleError
        If no positive definite matrix satisfies the constraints.
    UnboundedError
        If the likelihood has no maximum.
    SolverError
        If no point passes the checks of the optimality conditions.

    Warns
    -----
    UserWarning
        If `Correlation()` is fitted to data whose variances are far from 1.

    Examples
    --------
    >>> cg.fit(cov=[[2, 1.5], [1.5, 2]], constraints=lambda C: [C >> np.eye(2), C << 3 * np.eye(2)]).covariance.round(6)
    array([[2., 1.],
           [1., 2.]])
    """
    result = FitJob(**locals()).finish()
    if note := describe_variance_mismatch(result):
        warnings.warn(note, stacklevel=2)
    return result


def fit_stack(
    datasets: Sequence[Any], structure: Structure | None = None, **options: Any
) -> list[Fit | ConegaussError]:
    """Return `fit` of each data set, or the error of a fit that fails.

    The first runs of those that share a model advance as one stack.
    """
    models: ModelCache = {}
    jobs: list[FitJob | ConegaussError] = []
    stacks: dict[ConstrainedModel, list[tuple[FitJob, Problem, Start]]] = {}
    for data in datasets:
        try:
            jobs.append(job := FitJob(data, structure, models=models, **options))
        except ConegaussError as error:
            jobs.append(error)
            continue
        if job.problem and job.problem.is_stackable and isinstance(job.first, Start):
            stacks.setdefault(job.constrained, []).append((job, job.problem, job.first))
    start_time = perf_counter()
    for stack in stacks.values():
        problem, model = stack[0][1], stack[0][1].model
        size = max(1, MAX_STACK_ENTRIES // (model.dimension**2 + model.parameter_count**2))
        for chunk in (stack[k : k + size] for k in range(0, len(stack), size)):
            objective = make_affine_likelihood(
                model.linearize(chunk[0][2].point), np.array([member.initial_covariance for _, member, _ in chunk])
            )
            starts = [Start(start.point, start.interior_point, False, k) for k, (_, _, start) in enumerate(chunk)]
            results = minimize(problem.program._replace(objective=objective), starts, problem.options, problem.solver)
            for (job, _, _), result in zip(chunk, results, strict=True):
                job.first_result = result
    shared_time = (perf_counter() - start_time) / max(len(jobs), 1)
    fits: list[Fit | ConegaussError] = []
    for pending in jobs:
        try:
            fits.append(pending.finish(shared_time) if isinstance(pending, FitJob) else pending)
        except ConegaussError as error:
            fits.append(error)
    return fits


class FitJob:
    """A fit whose arguments have been validated and whose problem has been built."""

    def __init__(
        self,
        data: Any,
        structure: Structure | None,
        *,
        constraints: Constraints = None,
        penalty: PenaltyFunction = None,
        approximation: Approximation | None = None,
        backend: str | Backend = "auto",
        backend_options: Mapping[str, Any] | None = None,
        seed: int | None = 0,
        starts: int | None = None,
        initial: Any = None,
        prove: bool | int = False,
        tolerance: float = DEFAULT_OPTIONS.tolerance,
        max_iterations: int = DEFAULT_OPTIONS.max_iterations,
        verbose: bool = False,
        models: ModelCache | None = None,
        **sample_arguments: Any,
    ) -> None:
        start_time = perf_counter()
        if isinstance(data, Structure):
            raise InputError("the first argument is the data; with cov=, pass the structure as structure=")
        check_backend(backend, backend_options)
        self.seed = 0 if seed is None else as_count(seed, "seed", 0)
        self.starts = (None if initial is None else 1) if starts is None else as_count(starts, "starts", 1)
        if (self.starts or 0) > MAX_STARTS:
            raise InputError(f"starts is {starts}, past the limit of {MAX_STARTS}; ask for fewer")
        self.max_nodes = None if prove is None or isinstance(prove, bool | np.bool_) else as_count(prove, "prove", 0)
        self.is_proof_requested = bool(prove)
        if prove and approximation is not None:
            raise InputError(t"{Argument('prove')} applies to the exact fit; drop it or {Argument('approximation')}")
        options = validate_options(tolerance, max_iterations, verbose)
        if approximation is not None and (initial is not None or options is not DEFAULT_OPTIONS):
            raise InputError(
                t"{Argument('initial')}, {Argument('tolerance')}, {Argument('max_iterations')} and "
                t"{Argument('verbose')} control the exact fit; for an approximation, set its solver's own with "
                t"{Argument('backend_options')}"
            )
        self.approximation, needs_rows = approximation, approximation is not None or backend != "auto"
        build_model = partial(build_constrained_model, structure, constraints, penalty=penalty, needs_rows=needs_rows)
        self.sample, self.constrained = bind_sample(
            data, structure, build_model, {} if models is None else models, approximation is None, **sample_arguments
        )
        self.solver = ConicSolver(backend, None if backend_options is None else dict(backend_options))
        self.setup_time = perf_counter() - start_time
        self.search: Search | None = None
        warm_start = _match_parameters(self.constrained, self.sample.labels, initial)
        if approximation is None and (initial is None or warm_start is not None):
            self.search = search_components(
                self.sample, self.constrained, options, self.solver, self.seed, self.starts, warm_start
            )
        self.problem = self.first = None
        if approximation is None and self.search is None:
            self.problem = build_problem(self.sample, self.constrained, options, self.solver)
            self.setup_time = perf_counter() - start_time
            if self.sample.groups is not None and self.constrained.is_unconstrained and initial is None:
                self.search = search_groups(self.problem, self.seed, self.starts, self._prove)
            else:
                self.first = initialize_search(self.problem)
        self.first_result: OptimizationResult | None = None
        self.initial = initial
        self._apply_warm_start()
        self.solve_time = perf_counter() - start_time - self.setup_time

    def _apply_warm_start(self) -> None:
        if self.problem and (initial := self.initial) is not None:
            point = _convert_initial(self.problem, initial)
            if isinstance(self.first, Start) and point is not None:
                has_duals = isinstance(initial, Fit) and initial._estimate.constrained.operators is not None
                previous = initial._estimate.minimum if has_duals else initial
                self.first = Start(point, self.first.interior_point, previous=previous)

    def _switch_solver(self, error: SolverError) -> bool:
        """Restate operators as dense rows or the reverse, since each solves problems on which the other stalls.

        Return whether that was possible.
        """
        constrained, operators = self.constrained, self.constrained.operators
        if self.problem is None or self.problem.options.max_iterations < DEFAULT_OPTIONS.max_iterations:
            return False
        if operators is not None and operators.can_fall_back_to_rows(constrained.model):
            self.constrained = _restate_as_rows(constrained, operators)
        elif constrained.stated and self.solver.backend == "auto" and error.status in STALLED_STATUSES:
            sources = tuple(c.source for c in constrained.stated if c.source is not None)
            self.constrained = replace(
                constrained, implied=(), stated=(), operators=Specification(sources, None, constrained.implied)
            )
        else:
            return False
        self.problem = build_problem(self.sample, self.constrained, self.problem.options, self.solver)
        # Restarts on a problem this hard would cost far more than the search's budget estimates.
        self.first, self.starts = initialize_search(self.problem), self.starts or 1
        self._apply_warm_start()
        return True

    def finish(self, shared_time: float = 0.0) -> Fit:
        start_time = perf_counter() - shared_time - self.solve_time
        try:
            try:
                return self._solve(start_time)
            except SolverError as error:
                if not self._switch_solver(error):
                    raise
            return self._solve(start_time)
        except (InfeasibleError, SolverError, UnboundedError) as error:
            is_exact = self.approximation is None
            if not is_exact:
                with suppress(SolverError, InputError):
                    solve_phase_one(self.constrained, self.sample.variances, ConicSolver())
            elif not isinstance(error, InfeasibleError):
                self._check_feasibility()
            if is_exact and isinstance(error, SolverError) and error.status in STALLED_STATUSES:
                diagnose_collinear_effects(self.constrained.model, error)
            raise

    def _check_feasibility(self, search: Search | None = None) -> None:
        """Raise InfeasibleError if the constraints admit only singular matrices, which rounding can hide.

        A clearly positive definite minimum of `search` shows that they do not.
        """
        constrained, operators = self.constrained, self.constrained.operators
        has_constraints = constrained.stated or (operators is not None and operators.constraints)
        if not has_constraints or constrained.model.parameter_count > MAX_DIAGNOSED_PARAMETERS:
            return
        if search is not None:
            matrix = search.best.covariance
            if matrix.ndim > 2 or try_cholesky(matrix - np.diag(ROUNDING_MARGIN * matrix.diagonal())) is not None:
                return
        if operators is not None:
            if not operators._replace(penalty=None).can_fall_back_to_rows(constrained.model):
                return
            constrained = _restate_as_rows(constrained, operators)
        with suppress(SolverError, InputError):
            solve_phase_one(constrained, self.sample.variances, ConicSolver())

    def _prove(self, search: Search) -> None:
        if self.is_proof_requested:
            search.prove_on_request(self.max_nodes)

    def _solve(self, start_time: float) -> Fit:
        if self.problem is not None and self.first is not None:
            self.search = search_minima(self.problem, self.first, self.seed, self.starts, self.first_result)
            self._check_feasibility(self.search)
        if self.search is not None:
            self._prove(self.search)
            exact_type = ExactEstimate if self.constrained.operators is None else ExactOperatorEstimate
            return Fit(exact_type(self.search), self.setup_time, perf_counter() - start_time)
        assert self.approximation is not None
        solver = self.solver
        solution = solve_approximately(
            self.sample, self.constrained, self.approximation, solver.backend, solver.options
        )
        estimate_type = ApproximateEstimate if self.constrained.operators is None else ApproximateOperatorEstimate
        estimate = estimate_type(self.sample, self.constrained, solution)
        return Fit(estimate, self.setup_time + solution.setup_time, perf_counter() - start_time - solution.setup_time)


def _restate_as_rows(constrained: ConstrainedModel, operators: Specification) -> ConstrainedModel:
    stated = tuple(canonicalize(operators.constraints, constrained.affine_model))
    return replace(constrained, implied=operators.implied, stated=stated, operators=None)


def validate_options(tolerance: Any, max_iterations: Any, verbose: Any) -> OptimizerOptions:
    if tolerance is DEFAULT_OPTIONS.tolerance and max_iterations is DEFAULT_OPTIONS.max_iterations and verbose is False:
        return DEFAULT_OPTIONS
    if not (isinstance(tolerance, Real) and MIN_TOLERANCE <= float(tolerance) <= MAX_TOLERANCE):
        raise InputError(f"tolerance must be a number from {MIN_TOLERANCE:g} to {MAX_TOLERANCE:g}, not {tolerance!r}")
    options = OptimizerOptions(float(tolerance), as_count(max_iterations, "max_iterations", 1), verbose=bool(verbose))
    return DEFAULT_OPTIONS if options == DEFAULT_OPTIONS else options


def _match_parameters(constrained: ConstrainedModel, labels: Labels, initial: Any) -> Array | None:
    """Return the parameters of `initial` if it is a fit of the same structure, without forming a matrix."""
    if not isinstance(initial, Fit) or repr(initial.structure) != repr(constrained.structure):
        return None
    is_same = initial.parameter_names == constrained.model.parameter_names
    return (
        initial.parameters
        if is_same and (initial.labels == labels or constrained.model.row_index is not None)
        else None
    )


def _convert_initial(problem: Problem, initial: Any) -> Array | None:
    """Return the free parameters of a warm start, or None if the model has no unique point near to it."""
    labels, model = problem.sample.labels, problem.constrained.model
    if isinstance(initial, Fit):
        is_stack = model.row_index is not None or initial._estimate.constrained.model.row_index is not None
        if is_stack and initial.parameter_names == model.parameter_names:
            return initial.parameters[problem.reduction.free]
        # Equal names do not imply the same structure, so the parameters must reproduce the matrix.
        is_named_alike = initial.labels == labels and initial.parameter_names == model.parameter_names
        if is_named_alike and np.allclose(model.compute_matrix(initial.parameters), initial.covariance, 1e-8, 0):
            return initial.parameters[problem.reduction.free]
        order = match_labels(initial.labels, labels, "initial") if len(initial.labels) == len(labels) else slice(None)
        # Of the matrices of several groups or rows, the mean serves as the start.
        matrices = initial._estimate.best.covariance
        initial = matrices.reshape(-1, *matrices.shape[-2:]).mean(axis=0)[order][:, order]
    matrix = as_hermitian(align_square_frame(initial, labels, "initial"), "initial")
    if len(matrix) != len(labels):
        raise InputError(f"initial has {len(matrix)} variables, but the data have {len(labels)}; make them agree")
    if (np.iscomplexobj(matrix) and not model.is_complex) or try_cholesky(matrix) is None:
        raise InputError("initial must be a fit or a positive definite matrix, and real if the data are")
    return convert_initial_covariance(problem, matrix.astype(model.dtype))
