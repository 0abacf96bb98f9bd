"""From data, a structure, constraints and an approximation to one conic program, and back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np
from scipy import linalg, sparse

from conegauss.approximations.base import Approximation
from conegauss.approximations.coordinates import choose_coordinates
from conegauss.approximations.epigraphs import Epigraphs
from conegauss.approximations.lifting import Lifted, solve_at_point
from conegauss.approximations.rational import DEFAULT_LOWER, MIN_LOWER, Rational
from conegauss.approximations.segments import Segments
from conegauss.approximations.target import INFLECTION, evaluate_continuation
from conegauss.approximations.whitening import Whitening
from conegauss.constraints.constrained_model import ConstrainedModel, build_constrained_model
from conegauss.constraints.terms import TermSet
from conegauss.data.sample import Sample, read_sample
from conegauss.errors import Argument, InfeasibleError, InputError, SolverError
from conegauss.ir import Backend, Block, Cone, Options, Program, Solution, Status, solve
from conegauss.ir.blocks import entry_rows
from conegauss.ir.triangles import triangle_size
from conegauss.structures import DataLayout, Structure, Unstructured
from conegauss.utils.arrays import Array, as_numeric_array
from conegauss.utils.labels import Labels, match_labels

SOLVED = (Status.OPTIMAL, Status.INACCURATE)
INACCURATE_CAVEAT = (
    "the solver may have lost accuracy; check the stationarity, or use the default fit (no approximation)"
)
MIN_TOLERANCE = 1e-8  # of the tolerances that a solver is given
# From this dimension a centrosymmetric model is stated in two blocks of half the order.
MIN_SPLIT_DIMENSION = 20
# From this order SCS starts from an estimate of the solution, which saves it about a third of its iterations.
MIN_WARM_START_ORDER = 32
# Where the whitened matrix has this condition number, SCS stalls on segments, so it gets only so many iterations.
STALLING_CONDITION, STALLING_ITERATIONS = 1e4, 100


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Compiled(Program):
    """A program whose minimum stands for the least L, with the way back from its unknowns to Σ.

    Attributes
    ----------
    approximation : Rational or Segments
        The approximation, with its lower end filled in.
    lower : float
        The program requires Σ ⪰ lower·S.
    labels : tuple of str

    Examples
    --------
    >>> from conegauss import ir
    >>> program = cg.compile(cov=[[2, 1], [1, 3]], structure=cg.Toeplitz())
    >>> updated = program.update(cov=[[3, 1], [1, 4]])
    >>> updated.parameters(ir.solve(updated, "scs", initial=ir.solve(program, "scs")).x).round(3)
    array([3.5, 1. ])
    """

    approximation: Approximation
    lower: float
    labels: Labels
    _problem: _WhitenedProblem
    _lifted: Lifted

    def parameters(self, x: Any) -> Array:
        """Return θ at a point x of this program, from any solver."""
        x = as_numeric_array(x, "the solution")
        if x.shape not in ((self.size,), (self.size, 1)) or np.iscomplexobj(x):
            raise InputError(f"the solution must be a real vector of {self.size} unknowns, not shape {x.shape}")
        coordinates, x = self._problem.coordinates, x.ravel()
        theta = coordinates.compute_parameters(
            np.concatenate([x[: coordinates.packed], x[self.size - coordinates.auxiliary_count :]])
        )
        return theta if coordinates.model.bounds is None else np.clip(theta, *coordinates.model.bounds)

    def covariance(self, x: Any) -> Array:
        """Return Σ at x, with its variables in the order of `labels`."""
        return self._problem.coordinates.model.compute_matrix(self.parameters(x))

    def whitened_range(self, x: Any) -> tuple[float, float]:
        """Return the least and greatest eigenvalue of S⁻¹Σ at x."""
        values = np.linalg.eigvalsh(self._problem.whitening.whiten(self.covariance(x)))
        return float(values[0]), float(values[-1])

    def within_range(self, x: Any) -> bool:
        """Return whether the approximation holds at x, and its lower end is not active."""
        return self.approximation.is_within_range(*self.whitened_range(x))

    def update(self, data: Any = None, *, cov: Any = None, assume_centered: bool = False) -> Compiled:
        """Return the program for new data of the same variables. It shares the approximation's LMIs with this one.

        The constraints and the lower end stay as they are. `ir.solve(new, "scs", initial=solution)` starts from a
        solution of this program.

        Parameters
        ----------
        data, cov, assume_centered
            As for `compile`.
        """
        sample, previous = read_sample(data, cov=cov, assume_centered=assume_centered), self._problem
        if (sample.dimension, sample.is_complex) != (len(self.labels), previous.sample.is_complex):
            kind = "complex" if previous.sample.is_complex else "real"
            raise InputError(f"the program takes {kind} data of {len(self.labels)} variables; call cg.compile again")
        order = match_labels(sample.labels, self.labels, "the data")
        covariance = sample.regular_covariance("an approximation")[np.ix_(order, order)]
        problem = _WhitenedProblem(
            read_sample(cov=covariance, labels=self.labels), previous.constrained, self.approximation
        )
        return problem.build_program(self.approximation, lifted=self._lifted)


@dataclass(frozen=True, eq=False)
class ApproximateSolution:
    """The minimiser of one approximation. `caveat` says why it may be far from a minimum of L."""

    parameters: Array
    duals: list[Array]  # one for each block of the model
    approximation: Approximation
    within_range: bool
    whitened_range: tuple[float, float]
    caveat: str | None
    backend: str
    iterations: int
    setup_time: float
    solve_time: float
    # With a penalty or scalars: the terms, whose duals replace those of the blocks, and the values of the scalars.
    term_set: TermSet | None = None
    scalars: Sequence[float] = ()


def compile(
    data: Any = None,
    structure: Structure | None = None,
    *,
    cov: Any = None,
    n: int | None = None,
    labels: Iterable[object] | None = None,
    assume_centered: bool = False,
    constraints: Any = None,
    penalty: Any = None,
    approximation: Approximation | None = None,
) -> Compiled:
    """Return the conic program that `fit` would solve with an approximation, for any solver or file.

    Its objective stands for L = log det Σ + tr(Σ⁻¹S), constant included, plus the penalty.

    Parameters
    ----------
    data, structure, cov, n, labels, assume_centered, constraints, penalty
        As for `fit`. The structure must be affine, the data complete and S nonsingular.
    approximation : Rational or Segments, optional
        By default `Rational()`.

    Returns
    -------
    Compiled
        `covariance(x)` maps a solution back, and `within_range(x)` tells whether the approximation holds there.

    Raises
    ------
    InputError
        If the input is not of this kind, or the program would exceed the memory limit.

    Examples
    --------
    >>> from conegauss import ir
    >>> program = cg.compile(cov=[[2, 1], [1, 3]], structure=cg.Toeplitz())
    >>> program.covariance(ir.solve(program).x).round(3)
    array([[2.5, 1. ],
           [1. , 2.5]])
    """
    structure = Unstructured() if structure is None else structure
    if not isinstance(structure, Structure):
        raise InputError(f"only a linear structure, such as Toeplitz(), can be compiled, not {structure!r}")
    sample = read_sample(data, cov=cov, n=n, labels=labels, assume_centered=assume_centered)
    constrained = build_constrained_model(
        structure, constraints, DataLayout(sample.labels, sample.is_complex), penalty, needs_rows=True
    )
    approximation = Rational() if approximation is None else approximation
    problem = _WhitenedProblem(sample, constrained, approximation)
    # The program cannot be solved again with a smaller lower end, so the choice is conservative.
    return problem.build_program(approximation.resolve_lower(problem.compute_safe_lower()))


def solve_approximately(
    sample: Sample,
    constrained: ConstrainedModel,
    approximation: Approximation,
    backend: str | Backend = "auto",
    options: Options | None = None,
) -> ApproximateSolution:
    """Minimise the approximation.

    Most of its LMIs describe eigenvalues far smaller than any that occur. So it is stated only above a
    guess, and again above a lower one if that was active. By convexity the minimiser is the same.
    """
    start = perf_counter()
    problem = _WhitenedProblem(sample, constrained, approximation)
    floor = approximation.resolve_lower(0.0).domain[0]
    lower, attained, greatest = problem.estimate_range()
    if backend == "scs" and isinstance(approximation, Segments) and 0 < STALLING_CONDITION * attained < greatest:
        options = {"max_iters": STALLING_ITERATIONS, **(options or {})}
    # A solver needs far longer to prove a guess infeasible than to maximise the least eigenvalue.
    if constrained.blocks or problem.epigraphs or attained < max(lower, floor):
        max_min_eigenvalue = problem.maximize_min_eigenvalue(floor, backend, options)
        if max_min_eigenvalue < 0.999 * floor:
            raise _make_infeasible_error(approximation.resolve_lower(0.0), max_min_eigenvalue)
        lower = min(lower, max_min_eigenvalue / 1.5)

    # A solver's step costs at least the cube of the order, so a large program is asked for fewer digits.
    growth = max(1.0, problem.whitening.order / 7) ** 3
    tolerance = min(float(np.clip(approximation.solver_tolerance, MIN_TOLERANCE, 1e-5)) * growth, 2e-4)
    solve_time, iterations = 0.0, 0
    while True:
        used = approximation.resolve_lower(lower)
        program = problem.build_program(used, lower)
        # An eigenvalue that is forced down to x makes the objective about 1/x, and the duals larger still.
        objective_scale = lower / 3 if lower < 0.02 else 1.0
        initial = problem.estimate_solution(used) if backend in ("auto", "scs") and objective_scale == 1 else None
        scaled = Program(objective_scale * program.cost, program.blocks)
        solution = solve(scaled, backend, options, tolerance=tolerance, initial=initial)
        solve_time, iterations = solve_time + solution.solve_time, iterations + solution.iterations
        if solution.status is Status.FAILED and tolerance > MIN_TOLERANCE:
            # Where eigenvalues lie far apart, a solver's own test of an inexact solution misses the small ones.
            tolerance = max(tolerance / 100, MIN_TOLERANCE)
            continue
        least, greatest = program.whitened_range(solution.x) if solution.status in SOLVED else (0.0, 0.0)
        if least <= 0:
            other = Argument("backend", "'scs'" if solution.backend == "clarabel" else "'clarabel'")
            raise SolverError(
                t"{solution.backend} ended with the status {solution.native_status!r} and no solution that passed "
                t"the checks; use {other} (Clarabel suits ill-conditioned models, and SCS large ones), raise the "
                t"limits in {Argument('backend_options')}, or use the default fit (no approximation)",
                solution.native_status,
            )
        if program.lower <= floor or least > 1.01 * program.lower:
            break
        lower = program.lower / 3

    is_inaccurate = solution.status is Status.INACCURATE or least < 1e-4
    duals = solution.duals[len(solution.duals) - len(problem.weights) :]
    result = ApproximateSolution(
        program.parameters(solution.x),
        [weights * dual / objective_scale for weights, dual in zip(problem.weights, duals, strict=True)],
        used,
        used.is_within_range(least, greatest),
        (least, greatest),
        used.get_caveat(least, greatest) or (INACCURATE_CAVEAT if is_inaccurate else None),
        solution.backend,
        iterations,
        perf_counter() - start - solve_time,
        solve_time,
    )
    if (epigraphs := problem.epigraphs) is None:
        return result
    end = program.size - problem.coordinates.auxiliary_count
    term_duals = epigraphs.read_duals(
        [dual / objective_scale for dual in solution.duals[len(solution.duals) - len(epigraphs.blocks) :]]
    )
    scalars = epigraphs.read_scalars(solution.x[end - epigraphs.extra_count : end]).tolist()
    return replace(result, duals=term_duals, term_set=epigraphs.term_set, scalars=scalars)


def _make_infeasible_error(approximation: Approximation, max_min_eigenvalue: float) -> InfeasibleError:
    if max_min_eigenvalue <= MIN_LOWER / 10:
        cause = (
            f"no covariance with the structure and the constraints meets Σ ⪰ {MIN_LOWER / 10:g} S, as an "
            "approximation needs; check the constraints and the units"
        )
    else:
        setting = approximation.lower_end_setting
        cause = f"{setting} is the cause: the model allows Σ ⪰ {max_min_eigenvalue:.3g} S at best; lower it"
    return InfeasibleError(f"{cause}, or use the default fit (no approximation)")


def _find_independent_rows(block: Block) -> Array:
    """Return the mask of a largest independent set among these equalities. Repeated ones can break a factorisation."""
    rows = np.column_stack([block.matrix[:, np.unique(block.matrix.indices)].toarray(), block.offset])
    factor, order = linalg.qr(rows.T, mode="r", pivoting=True)
    return np.isin(np.arange(len(rows)), order[: np.count_nonzero(np.abs(factor.diagonal()) > 1e-12)])


class _WhitenedProblem:
    """The model over y = (svec X, auxiliary unknowns): all of a program but its approximation."""

    def __init__(self, sample: Sample, constrained: ConstrainedModel, approximation: Approximation) -> None:
        if not isinstance(approximation, Approximation):
            raise InputError(f"approximation must be cg.Rational() or cg.Segments(), not {approximation!r}")
        self.sample, self.constrained, model = sample, constrained, constrained.affine_model
        is_split = model.is_centrosymmetric and model.dimension >= MIN_SPLIT_DIMENSION
        self.whitening = Whitening(sample.regular_covariance("an approximation"), is_split)
        approximation.check_program_memory(self.whitening.orders)
        self.coordinates = choose_coordinates(model, self.whitening)
        self.blocks = [Block("structure", Cone.ZERO, self.coordinates.equations, self.coordinates.offset)]
        self.weights: list[Array] = []  # of each model block's rows
        self.epigraphs, self.extra_count = None, 0
        if constrained.operators is not None:
            self.epigraphs = Epigraphs(constrained, self.coordinates, sample)
            self.blocks += self.epigraphs.blocks
            self.extra_count = self.epigraphs.extra_count
        elif constrained.blocks:
            scales = model.compute_scales(sample.variances)
            for block, weights in constrained.scale_blocks(scales):
                self._add_block(block, weights, scales)

    def _add_block(self, block: Block, weights: Array, scales: Array) -> None:
        """Restate a block over θ/scales, each cone divided by its largest coefficient or central value."""
        matrix = self.coordinates.pull_back(block.matrix @ sparse.diags_array(1 / scales, format="csr"))
        central = block.compute_slack(self.coordinates.compute_parameters(self.coordinates.center) / scales)
        lengths = np.sqrt(np.bincount(entry_rows(matrix), matrix.data**2, len(central)))
        sizes = np.maximum(lengths, np.abs(central)).reshape(-1, block.rows_per_cone).max(axis=1)
        # A constant row keeps its scale, or rounding error would be magnified into a violation.
        varies = lengths.reshape(-1, block.rows_per_cone).any(axis=1)
        factors = np.repeat(1 / np.where(varies, sizes, np.maximum(sizes, 1)), block.rows_per_cone)
        if block.cone is Cone.ZERO:
            factors *= _find_independent_rows(block)
        offset = factors * (central - matrix @ self.coordinates.center)
        matrix.data *= factors[entry_rows(matrix)]
        self.blocks.append(replace(block, matrix=matrix, offset=offset))
        self.weights.append(weights * factors)

    def _embed_blocks(self, size: int) -> tuple[Block, ...]:
        """Return the blocks over `size` unknowns, of which svec X are the first and the auxiliary ones the last."""
        packed = self.coordinates.packed
        embedded = []
        for block in self.blocks:
            old = block.matrix
            columns = old.indices + (size - old.shape[1]) * (old.indices >= packed)
            matrix = sparse.csr_array((old.data, columns, old.indptr), (old.shape[0], size))
            embedded.append(replace(block, matrix=matrix))
        return tuple(embedded)

    def build_program(self, approximation: Approximation, above: float = 0.0, lifted: Lifted | None = None) -> Compiled:
        whitening = self.whitening
        lifted = lifted or approximation.lift(
            whitening.orders, above=above, auxiliary_count=self.extra_count + self.coordinates.auxiliary_count
        )
        cost, constant = whitening.weight * lifted.cost, whitening.log_det + whitening.weight * lifted.constant
        if (epigraphs := self.epigraphs) is not None:
            padding = np.zeros(lifted.size - len(epigraphs.cost))
            cost, constant = (
                cost + np.insert(epigraphs.cost, self.coordinates.packed, padding),
                constant + epigraphs.constant,
            )
        return Compiled(
            cost,
            lifted.blocks + self._embed_blocks(lifted.size),
            constant=constant,
            approximation=approximation,
            lower=lifted.lower,
            labels=self.sample.labels,
            _problem=self,
            _lifted=lifted,
        )

    def estimate_range(self) -> tuple[float, float, float]:
        """Return a lower end to try, and the extreme whitened eigenvalues of the model's matrix nearest to S."""
        values = self.whitening.compute_eigenvalues(self.coordinates.center[: self.coordinates.packed])
        if values[0] > 0 and not self.coordinates.model.has_offset:
            # The likeliest multiple of it, or a smaller one where the affine continuation is larger.
            multiples = np.outer(np.geomspace(1, values[0] / values[-1], 200) * np.mean(1 / values), values)
            values = multiples[evaluate_continuation(multiples).sum(axis=1).argmin()]
        # f is so steep under 0.1 that only a model with few parameters goes there, and then with others far above 1.
        return max(0.85 * min(values[0], 1.0), 1 / max(values[-1], 10)), values[0], values[-1]

    def estimate_solution(self, approximation: Approximation) -> Solution | None:
        """Return the point and duals with X at the model's matrix nearest to S; None unless that is a good start."""
        whitening, coordinates = self.whitening, self.coordinates
        if whitening.order < MIN_WARM_START_ORDER or len(self.blocks) > 1 or not isinstance(approximation, Rational):
            return None
        packed = coordinates.center[: coordinates.packed]
        if (values := whitening.compute_eigenvalues(packed))[0] <= 0:
            return None
        multiple = 1.0 if coordinates.model.has_offset else np.mean(1 / values)
        if approximation.is_lower_end_active(multiple * values[0]):
            return None
        solution = solve_at_point(approximation.describe(), whitening.orders, multiple * packed)
        equations = sparse.csr_array(coordinates.equations)
        auxiliary = (
            -(equations[:, : len(packed)] @ (multiple * packed) + coordinates.offset) @ equations[:, len(packed) :]
        )
        duals = (*solution.duals[:-1], equations[:, : len(packed)] @ solution.duals[-1])
        return replace(solution, x=np.append(solution.x, auxiliary), duals=tuple(whitening.weight * z for z in duals))

    def compute_safe_lower(self) -> float:
        """Return a bound below which one eigenvalue costs more than a known Σ, so only a constraint activates it."""
        model = self.coordinates.model
        matrices = [self.coordinates.center[: self.coordinates.packed]]
        if (theta := model.find_interior_point(self.sample.variances)) is not None:
            matrices.append(self.whitening.pack(model.compute_matrix(theta)))
        excesses = [
            np.sum(evaluate_continuation(x) - 1) for x in map(self.whitening.compute_eigenvalues, matrices) if x[0] > 0
        ]
        # f(x) − 1 > 1/(2x) for x under 1/6.
        return min(DEFAULT_LOWER, 1 / (2 * min(excesses, default=1e3) + 6))

    def maximize_min_eigenvalue(self, floor: float, backend: str | Backend, options: Options | None) -> float:
        """Return the largest t up to 2 for which the model allows X ⪰ t·I; infinite if the solver cannot tell.

        It is found only finely enough to tell it from 0 and from `floor`.
        """
        size, packed, first = len(self.coordinates.center) + self.extra_count + 1, self.coordinates.packed, 0
        cost = -np.eye(1, size, packed)
        identity = sparse.csr_array(self.whitening.packed_identity[:, None])
        shifted = sparse.eye_array(packed, size, format="csr") + identity @ sparse.csr_array(cost)
        blocks: tuple[Block, ...] = (Block("objective bound", Cone.NONNEGATIVE, cost, np.array([INFLECTION])),)
        for order in self.whitening.orders:
            rows = shifted[first : (first := first + triangle_size(order))]
            blocks += (Block("least eigenvalue", Cone.PSD, rows, np.zeros(triangle_size(order)), order),)
        program = Program(cost[0], blocks + self._embed_blocks(size))
        for tolerance in (1e-3, 1e-6, 1e-10):
            solution = solve(program, backend, options, tolerance=tolerance)
            if solution.status not in (*SOLVED, Status.INFEASIBLE):
                return np.inf
            if min(abs(solution.objective), abs(solution.objective + floor)) > 30 * tolerance:
                break
        return -solution.objective
