"""The search of an exploratory factor model, over its d unique variances alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from conegauss.objectives.factor_profile import FactorProfile
from conegauss.optimize import FeasibleSet, NonlinearProgram, OptimizationResult, OptimizerOptions, Start, minimize
from conegauss.optimize.feasible_set import make_bound_constraint
from conegauss.search.budget import MAX_RESTARTS, OPERATIONS_PER_UNIT, WORK_BUDGET
from conegauss.search.minimum import Minimum
from conegauss.search.problem import Problem
from conegauss.search.unboundedness import make_unbounded_error
from conegauss.structures.algebra.factor import MIN_START_UNIQUENESS, FactorModel, draw_uniquenesses
from conegauss.structures.algebra.principal_factors import compute_loadings
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import standardize, try_cholesky

# The profile is singular where a unique variance is 0, so it stops at this share of the variance.
MIN_UNIQUENESS = 1e-6
# One start suffices if no unique share is below this, and the factors are separated from the next eigenvalue.
MIN_REGULAR_UNIQUENESS = 0.01
# They are if its excess over 1 is at most d times the slope, and at most the limit, of the weakest factor's excess.
SEPARATION_SLOPE, MAX_SEPARATION_RATIO = 1 / 80, 0.35
# From this dimension on, a larger ratio is allowed for an eigenvalue that sampling noise explains.
MIN_NOISE_DIMENSION, MAX_NOISE_RATIO = 30, 0.7
# A search ends after this many starts without an improvement, for each distinct minimum up to the limit.
STARTS_PER_MINIMUM, MAX_WINDOW, ROUND_STARTS = 16, 64, 8
TIE_TOLERANCE = 1e-7


def has_factor_profile(problem: Problem) -> bool:
    """Return whether the loadings of `problem` can be eliminated in closed form."""
    model, constrained = problem.model, problem.constrained
    is_plain = problem.blocks is None and constrained.is_unconstrained and problem.solver.backend == "auto"
    return isinstance(model, FactorModel) and model.is_exploratory and is_plain


def choose_factor_start(problem: Problem) -> Start:
    """Return a point of which only the unique variances are set, as the search reads no others."""
    model, variances = problem.model, problem.initial_covariance.diagonal().real
    assert isinstance(model, FactorModel)
    if (is_constant := variances <= 0).any():
        raise make_unbounded_error(problem.sample, np.flatnonzero(is_constant)[:1])
    point = np.zeros(model.parameter_count)
    point[-len(variances) :] = variances * (0.5 if model.principal is None else model.principal.uniquenesses)
    return Start(point, point)


def has_separated_factors(problem: Problem, loadings: Array, uniquenesses: Array) -> bool:
    """Return whether another minimum is unlikely, given Λ and Ψ of the correlation matrix with a diagonal ΛᴴΨ⁻¹Λ."""
    (d, n), scaled = (len(uniquenesses), problem.sample.n), loadings / np.sqrt(uniquenesses)[:, None]
    weakest = np.vecdot(scaled.T, scaled.T).real.min()
    limit = 1 + min(SEPARATION_SLOPE * d, MAX_SEPARATION_RATIO) * weakest
    if n is not None and d >= MIN_NOISE_DIMENSION:
        limit = max(limit, min((1 + (d / n) ** 0.5) ** 2, 1 + MAX_NOISE_RATIO * weakest))
    covariance = problem.initial_covariance
    margin = scaled @ scaled.conj().T - standardize(covariance, uniquenesses * covariance.diagonal().real)
    margin.flat[:: d + 1] += limit
    return uniquenesses.min() > MIN_REGULAR_UNIQUENESS and try_cholesky(margin) is not None


def get_principal_minimum(problem: Problem) -> Minimum | None:
    """Return the minimum that the model reached while it adapted to the data, if the options are the defaults."""
    model, variances, options = problem.model, problem.initial_covariance.diagonal().real, problem.options
    assert isinstance(model, FactorModel)
    principal = model.principal
    if principal is None or principal.objective is None or options != OptimizerOptions():
        return None
    if not has_separated_factors(problem, principal.loadings, principal.uniquenesses):
        return None
    loadings = np.sqrt(variances)[:, None] * principal.loadings
    theta = model.pack_parameters(loadings, np.eye(len(model.pivots)), variances * principal.uniquenesses)
    value, duals = principal.objective + float(np.log(variances).sum()), problem.program.feasible_set.make_zero_duals()
    return Minimum(problem, theta, value, duals, True, principal.iterations)


@dataclass(eq=False)
class ProfileMinimum:
    result: OptimizationResult
    hit_count: int = 1

    @property
    def is_interior(self) -> bool:
        """Whether it is a strict minimum of the full problem too, with no bound active."""
        result = self.result
        return result.is_converged and result.step is not None and result.step.is_newton and not result.duals[0].any()


class FactorSearch:
    """The distinct minima of the profile, best first. Its unknowns are the unique shares of the sample variances."""

    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.model, FactorModel)
        self.problem, self.model, self.variances = problem, problem.model, problem.initial_covariance.diagonal().real
        self.profile = FactorProfile(standardize(problem.initial_covariance, self.variances), len(self.model.pivots))
        d = self.model.dimension
        bounds = make_bound_constraint(np.full(d, MIN_UNIQUENESS), np.full(d, np.inf))
        self.program = NonlinearProgram(self.profile, FeasibleSet(bounds))
        self.minima: list[ProfileMinimum] = []
        self.start_count = self.last_improvement = 0

    def run(self, first: Array, seed: int, starts: int | None) -> bool:
        """Search from the parameters `first`. Return False if the search stopped at its budget."""
        self._explore([np.clip(first[-len(self.variances) :] / self.variances, MIN_UNIQUENESS, 1)])
        shares, is_regular = self.minima[0].result.point, starts is None and self.minima[0].is_interior
        if is_regular and has_separated_factors(self.problem, self._compute_loadings(shares), shares):
            return True
        d, candidates = self.model.dimension, self._generate_starts(np.random.default_rng(seed))
        run_cost = 12 * (3e-4 + (20 + 2 * self.profile.rank) * d**3 / OPERATIONS_PER_UNIT)
        limit = starts or 1 + min(int(WORK_BUDGET / run_cost), MAX_RESTARTS)
        while self.start_count < limit and (starts or not self._is_complete):
            self._explore(list(islice(candidates, min(ROUND_STARTS, limit - self.start_count))))
        return bool(starts) or self._is_complete

    @property
    def _is_complete(self) -> bool:
        return self.start_count >= self.last_improvement + min(STARTS_PER_MINIMUM * len(self.minima), MAX_WINDOW)

    def _compute_loadings(self, shares: Array) -> Array:
        spectrum, rank = self.profile.compute_spectrum(shares), self.profile.rank
        return compute_loadings(spectrum.values[:rank], spectrum.vectors[:, :rank], shares)

    def _generate_starts(self, rng: np.random.Generator) -> Iterator[Array]:
        """Yield random starts, and in turn the best minimum with each variable made nearly a factor itself."""
        order = rng.permutation(self.model.dimension)
        for index in count():
            yield draw_uniquenesses(len(order), rng)
            point = self.minima[0].result.point
            point = np.where((point < MIN_REGULAR_UNIQUENESS) & (rng.random(len(order)) < 0.5), 0.7, point)
            point[order[index % len(order)]] = MIN_START_UNIQUENESS
            yield point

    def _explore(self, points: list[Array]) -> None:
        starts = [Start(point, point, is_feasible=True) for point in points]
        for result in minimize(self.program, starts, self.problem.options, self.problem.solver):
            self.start_count += 1
            if known := [m for m in self.minima if abs(m.result.value - result.value) < TIE_TOLERANCE]:
                known[0].hit_count += 1
            elif not self.minima or result.value < self.minima[0].result.value:
                self.minima.insert(0, ProfileMinimum(result))
                self.last_improvement = self.start_count
            elif result.is_converged:
                self.minima.append(ProfileMinimum(result))
        self.minima.sort(key=lambda minimum: minimum.result.value)

    def expand_minimum(self, minimum: ProfileMinimum) -> tuple[Array, float]:
        """Return the parameters of the model, and its objective, at a minimum of the profile."""
        shares = minimum.result.point
        loadings = np.sqrt(self.variances)[:, None] * self._compute_loadings(shares)
        theta = self.model.pack_parameters(loadings, np.eye(self.profile.rank), shares * self.variances)
        return theta, minimum.result.value + float(np.log(self.variances).sum())
