"""An estimate with its evidence: from the exact search, or from one conic program."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from conegauss.approximations.compiler import ApproximateSolution
from conegauss.constraints.canonicalization import CanonicalConstraint
from conegauss.constraints.constrained_model import ConstrainedModel
from conegauss.data.sample import Sample
from conegauss.errors import Argument, InputError, Message, SolverError, UnavailableError
from conegauss.objectives import HasObjective, make_likelihood
from conegauss.optimize import ConicSolver, OptimizerOptions
from conegauss.optimize.options import get_objective_scale
from conegauss.proofs.spectral import PROOF_TOLERANCE
from conegauss.results.certificate import Certificate
from conegauss.results.verification import ConstraintCheck, Residuals, compute_residuals
from conegauss.search.minimum import Minimum
from conegauss.search.multistart import Search, get_objective_tolerance
from conegauss.search.optimality import Proof, compute_lower_bound
from conegauss.search.presolve.identification import find_null_directions
from conegauss.search.problem import build_problem
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels, format_list
from conegauss.utils.linalg import get_diagonal, standardize, try_cholesky

# The largest relative violation of a constraint that is returned, from the exact fit and from an approximation.
EXACT_FEASIBILITY, APPROXIMATE_FEASIBILITY = 1e-6, 1e-3
# The least eigenvalue of a correlation matrix that rounding leaves positive.
MIN_VARIANCE_RATIO = 1e-13
# The largest stationarity and complementarity that are returned, plus this multiple of Σ's condition number.
MAX_RESIDUAL, ROUNDING_ALLOWANCE = 1e-3, 1e-13
# Up to this tolerance the error of the objective, which is about its square, is negligible.
MAX_EXACT_TOLERANCE = 1e-6


class LocalMinimum(NamedTuple):
    """One of `Fit.minima`.

    Attributes
    ----------
    objective : float
    covariance : ndarray of shape (d, d)
    parameters : ndarray of shape (p,)

    Examples
    --------
    >>> fit = cg.fit(cov=[[0.25, 0.05], [0.05, 0.25]], structure=cg.Correlation(), starts=8)
    >>> [minimum.parameters.round(3).item() for minimum in fit.minima]
    [0.777, -0.623]
    """

    objective: float
    covariance: Array
    parameters: Array


class DeferredMinimum(NamedTuple):
    """A `LocalMinimum` whose matrix is formed on first use, since a fast likelihood has not needed it."""

    objective: float
    source: Minimum
    parameters: Array

    @property
    def covariance(self) -> Array:
        return self.source.covariance


class Estimate(ABC):
    """`theta` holds the parameters of `constrained.model`. Objectives are those minimised, before any REML weight."""

    within_range: bool | None = None
    penalty = 0.0
    auxiliary: Mapping[str, float] = MappingProxyType({})

    def __init__(
        self,
        sample: Sample,
        constrained: ConstrainedModel,
        theta: Array,
        minima: Sequence[LocalMinimum | DeferredMinimum],
    ) -> None:
        self.sample, self.constrained, self.theta, self.minima, self.best = (
            sample,
            constrained,
            theta,
            minima,
            minima[0],
        )

    @property
    @abstractmethod
    def minimum(self) -> Minimum:
        """The estimate as a point of the exact problem."""

    @property
    @abstractmethod
    def optimality(self) -> str:
        """One of "global", "local" and "approximate"."""

    @property
    @abstractmethod
    def reason(self) -> str:
        """The proof of `optimality`, or what was done."""

    @property
    @abstractmethod
    def block_duals(self) -> list[Array]:
        """One array for each block of the constrained model."""

    @abstractmethod
    def get_solver_statistics(self) -> dict[str, Any]:
        """Return the fields of the certificate that depend on the method."""

    @property
    def tie_count(self) -> int:
        best = self.best.objective
        return sum(other.objective <= best + get_objective_tolerance(other.objective) for other in self.minima[1:])

    @cached_property
    def not_identified(self) -> Labels:
        problem = self.minimum.problem
        if problem.program.null_space is None:
            return ()
        directions, mapping = find_null_directions(problem.model), problem.reduction.mapping
        return tuple(
            problem.find_changed_parameters(directions if mapping is None else mapping.apply_linear(directions))
        )

    @cached_property
    def constraint_duals(self) -> dict[CanonicalConstraint, Array]:
        return self.constrained.split_rows(self.block_duals)

    @cached_property
    def constraint_check(self) -> ConstraintCheck:
        covariance = np.empty((0, 0)) if self.constrained.is_unconstrained else self.best.covariance
        return ConstraintCheck(self.constrained, self.theta, covariance, self.sample.variances)

    @cached_property
    def residuals(self) -> Residuals:
        return compute_residuals(self.minimum, self.constraint_check, self.constraint_duals)

    def get_reported_duals(self) -> list[Any]:
        return [c.get_reported_dual(self.constraint_duals[c]) for c in self.constrained.stated]

    def check_unpenalized(self, subject: str) -> None:
        if self.constrained.is_penalized:
            raise UnavailableError(
                t"{subject} withheld: {Argument('penalty')} biases the estimate, so the usual theory fails. Refit "
                t"without it, with the zeros that it selected as a Pattern, or use cg.bootstrap"
            )

    def check_feasibility(self, tolerance: float, remedy: str) -> None:
        violations = self.constraint_check.violations
        if names := [name for name, violation in violations.items() if not violation <= tolerance]:
            raise SolverError(
                f"the point reached violates {format_list(names)} by {max(violations.values()):.2g} relative to its "
                f"terms, which exceeds the tolerance {tolerance:g}; {remedy}",
                "not feasible",
                constraints=names,
            )

    def check_asymptotic_normality(self, subject: str) -> None:  # noqa: B027
        """Raise InputError unless the estimate maximises the likelihood. `subject` is what would be withheld."""

    def compute_lower_bound(self) -> float:
        remedy = Message(t"try {Argument('prove', 'True')}, or search more widely with {Argument('starts')}")
        self.sample.regular_covariance("a lower bound", remedy)
        return compute_lower_bound(self.minimum.problem, self.minimum.free_parameters, self.minimum.value)

    def build_certificate(self) -> Certificate:
        whitened_range = None
        if self.sample.log_det is not None:
            values = linalg.eigvalsh(self.best.covariance, self.sample.covariance, check_finite=False)
            whitened_range = float(values[0]), float(values[-1])
        return Certificate(
            optimality=self.optimality,
            reason=self.reason,
            stationarity=self.residuals.stationarity,
            violation=float(max([0.0, *self.constraint_check.violations.values()])),
            complementarity=self.residuals.complementarity,
            active=self.minimum.active.names,
            not_identified=self.not_identified,
            whitened_range=whitened_range,
            within_range=self.within_range,
            minima=len(self.minima),
            ties=self.tie_count,
            **self.get_solver_statistics(),
        )


class ExactEstimate(Estimate):
    """The best minimum of a search. Under constraints, it is verified before it is returned."""

    def __init__(self, search: Search) -> None:
        problem, constrained = search.problem, search.problem.constrained
        minima = [DeferredMinimum(m.value, m, constrained.get_reported_parameters(m.parameters)) for m in search.minima]
        super().__init__(problem.sample, constrained, search.best.parameters, minima)
        self.search = search
        # Such an objective works on factors, and stays accurate where the matrix itself rounds to an indefinite one.
        if isinstance(constrained.model, HasObjective) and problem.blocks is None:
            covariance = search.best.covariance
            if try_cholesky(covariance - MIN_VARIANCE_RATIO * np.diag(get_diagonal(covariance))) is None:
                raise InputError(
                    f"the best matrix of {constrained.structure!r} is singular to double precision; put its matrices "
                    "in the units of the data, give it a free scale, or bound its parameters"
                )
        if not constrained.is_unconstrained:
            remedy = "bring the bounds nearer to the scale of the data, or state those with no interior as equalities"
            self.check_feasibility(EXACT_FEASIBILITY, remedy)
            self._check_stationarity(remedy)

    def _check_stationarity(self, remedy: str) -> None:
        residual = max(
            self.residuals.stationarity, self.residuals.complementarity / get_objective_scale(self.best.objective)
        )
        tolerance = MAX_RESIDUAL + 10 * self.search.problem.options.get_converged_decrement(len(self.theta)) ** 0.5
        if residual <= tolerance:
            return
        values = np.linalg.eigvalsh(standardize(self.best.covariance, get_diagonal(self.best.covariance)))
        if not (values.min() > 0 and residual <= min(tolerance + ROUNDING_ALLOWANCE * values.max() / values.min(), 1)):
            raise SolverError(
                f"the point reached misses the optimality conditions by {residual:.2g}, which exceeds the tolerance "
                f"{tolerance:.2g}; {remedy}",
                "not stationary",
            )

    @property
    def minimum(self) -> Minimum:
        return self.search.best

    @cached_property
    def proof(self) -> Proof | None:
        """The search's proof. It assumes the optimality conditions, which a loose tolerance may leave unmet."""
        proof = self.search.find_proof()
        if proof is None or self.search.problem.options.tolerance <= MAX_EXACT_TOLERANCE:
            return proof
        return proof if self.residuals.stationarity**2 + self.residuals.complementarity <= PROOF_TOLERANCE else None

    @property
    def optimality(self) -> str:
        return "local" if self.proof is None else "global"

    def compute_lower_bound(self) -> float:
        proof, bound = self.proof, self.search.attempt.lower_bound
        if proof is not None and proof.gap is not None:
            return self.best.objective - proof.gap
        if proof is not None and self.search.problem.options.tolerance <= MAX_EXACT_TOLERANCE:
            return self.best.objective
        if bound is not None and self.sample.log_det is None:
            return bound
        return max(super().compute_lower_bound(), -np.inf if bound is None else bound)

    @property
    def reason(self) -> str:
        search = self.search
        if self.proof is not None:
            return self.proof.reason
        if search.proof is not None:
            return Message(t"near the global minimum, but a proof needs a smaller {Argument('tolerance')}")
        note = search.attempt.note or search.note
        method = f"the best of {search.start_count} starts, reached by {search.hit_counts[search.best]}, but"
        method = "one start," if search.start_count == 1 else method
        return Message(t"{method} not proved to be the best{'; ' if note else ''}{note}")

    @property
    def block_duals(self) -> list[Array]:
        problem, gradient = self.minimum.problem, np.empty(0)
        if problem.reduction.mapping is not None:
            gradient = make_likelihood(self.sample, problem.blocks, self.constrained.model).compute_gradient(
                self.theta
            )[0]
        return problem.reduction.expand_duals(self.minimum.duals, gradient)

    def get_solver_statistics(self) -> dict[str, Any]:
        proof, attempt = self.proof, self.search.attempt
        has_gap = attempt.lower_bound is not None or (proof is not None and proof.gap is not None)
        return {
            "proof": proof and proof.name,
            "margin": proof and proof.margin,
            "gap": float(self.best.objective - self.compute_lower_bound()) if has_gap else None,
            "nodes": attempt.node_count,
            "least_curvature": self.minimum.least_curvature[0],
            "starts": self.search.start_count,
            "iterations": self.minimum.iterations,
            "backends": tuple(self.search.problem.solver.used_backends),
            "fallbacks": {str(name): count for name, count in self.search.fallbacks.items()},
        }


class ApproximateEstimate(Estimate):
    """The minimiser of one approximation, evaluated by the true likelihood."""

    def __init__(self, sample: Sample, constrained: ConstrainedModel, solution: ApproximateSolution) -> None:
        model, theta = constrained.model, solution.parameters
        value = make_likelihood(sample, None, model).compute_value(theta)
        best = LocalMinimum(value, model.compute_matrix(theta), constrained.get_reported_parameters(theta))
        super().__init__(sample, constrained, theta, [best])
        self.solution, self.within_range = solution, solution.within_range
        if not constrained.is_unconstrained:
            self.check_feasibility(APPROXIMATE_FEASIBILITY, "use the default fit (no approximation)")

    @cached_property
    def minimum(self) -> Minimum:
        problem = build_problem(self.sample, self.constrained, OptimizerOptions(), ConicSolver())
        point, duals = self.theta[problem.reduction.free], problem.reduction.reduce_duals(self.solution.duals)
        if (linear := problem.program.feasible_set.linear) is not None:
            # A solver leaves a small dual on every row.
            duals = (np.where(duals[0] > linear.compute_slack(point), duals[0], 0), *duals[1:])
        return Minimum(problem, point, self.best.objective, duals, slack_tolerance=1e-7)

    @property
    def optimality(self) -> str:
        return "approximate"

    @property
    def reason(self) -> str:
        validity = self.solution.caveat or "the estimate lies where the approximation holds"
        return Message(t"the minimiser of {self.solution.approximation!r}; {validity}")

    @property
    def block_duals(self) -> list[Array]:
        return self.solution.duals

    def check_asymptotic_normality(self, subject: str) -> None:
        super().check_asymptotic_normality(subject)
        # In these units a standard error is about 1/√n.
        if not self.residuals.stationarity**2 * (self.sample.n or 1) < 0.1:
            raise InputError(
                f"{subject} withheld: this approximate estimate is too far from a maximum of the likelihood "
                f"(stationarity {self.residuals.stationarity:.2g}); use the default fit (no approximation)"
            )

    def get_solver_statistics(self) -> dict[str, Any]:
        solution = self.solution
        return {
            "least_curvature": None,
            "starts": 0,
            "iterations": solution.iterations,
            "backends": (solution.backend,),
            "fallbacks": {},
        }
