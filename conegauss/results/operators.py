"""The estimate of a fit whose constraints and penalty are operators, and its optimality conditions.

They are recomputed from the terms as the user wrote them, before any became a bound or was scaled.
"""

from functools import cached_property
from typing import Any

import numpy as np

from conegauss.composite.preconditioners import factor_with_ridge
from conegauss.composite.program import CompositeProgram, Evaluation, Iterate, Multipliers
from conegauss.composite.scaling import compute_scalings
from conegauss.constraints.graph import GraphPoint
from conegauss.constraints.terms import Term, TermSet
from conegauss.errors import Argument, InputError
from conegauss.ir import Cone
from conegauss.objectives import make_likelihood
from conegauss.optimize import ConicSolver, OptimizerOptions
from conegauss.optimize.options import get_objective_scale
from conegauss.results.estimates import ApproximateEstimate, Estimate, ExactEstimate
from conegauss.results.verification import Residuals, compute_violation
from conegauss.search.multistart import Search, get_objective_tolerance
from conegauss.search.operators import OperatorMinimum
from conegauss.search.problem import build_problem
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import solve_lower


def measure_violations(term_set: TermSet, point: GraphPoint) -> dict[str, float]:
    """Return the violation of each constraint, relative to its terms."""
    violations, cones = (
        dict[str, float](),
        {k: term for k, term in enumerate(term_set.terms) if isinstance(term.kind, Cone)},
    )
    elements = {k: (term.evaluate(point.values), term.compute_magnitudes(point) + 1e-300) for k, term in cones.items()}
    for (constraint, _), segments in term_set.segments.items():
        name = getattr(constraint, "text", None) or constraint.name
        for index, rows, _ in segments:
            violation = compute_violation(Cone(cones[index].kind), *(part[rows] for part in elements[index]))
            violations[name] = max(violation, violations.get(name, 0.0))
    return violations


class OperatorCheck:
    """The violations and the residuals at a `minimum`."""

    def __init__(self, minimum: OperatorMinimum) -> None:
        self.minimum, self.term_set, self.point = minimum, minimum.program.term_set, minimum.evaluation.graph_point

    @cached_property
    def violations(self) -> dict[str, float]:
        return measure_violations(self.term_set, self.point)

    def _compute_gap(self, term: Term, dual: Array) -> float:
        """Return how far `dual` is from attaining the term's value, as the maximum over its multipliers."""
        if term.kind is Cone.ZERO or term.kind == "square":
            return 0.0
        product = float(np.vdot(dual, term.evaluate(self.point.values)).real)
        return abs(product + (0 if isinstance(term.kind, Cone) else term.compute_penalty(self.point.values)))

    def compute_residuals(self) -> Residuals:
        minimum, evaluation = self.minimum, self.minimum.evaluation
        pairs, program = list(zip(self.term_set.terms, minimum.term_duals, strict=True)), minimum.program
        adjoint = sum((term.rows.apply_adjoint(dual) for term, dual in pairs), np.zeros(program.graph.size))
        residual = evaluation.derivatives[0] - self.point.compute_gradient(self.point.backpropagate(adjoint))
        on_theta, on_scalars = np.split(residual, [len(evaluation.theta)])
        if program.is_matrix_free:
            squared_norm = abs(on_theta @ self.point.jacobian.make_fisher_inverse(minimum.covariance)(on_theta))
        else:
            squared_norm = (
                (solve_lower(factor_with_ridge(evaluation.fisher_matrix), on_theta) ** 2).sum() if len(on_theta) else 0
            )
        squared_norm += ((on_scalars * evaluation.point[len(on_theta) :]) ** 2).sum()
        gap = sum(self._compute_gap(term, dual) for term, dual in pairs)
        return Residuals(float(squared_norm) ** 0.5 / get_objective_scale(minimum.value), float(gap))


class OperatorEstimate(Estimate):
    """What the exact and the approximate estimate share. `minimum` is an `OperatorMinimum`."""

    minimum: OperatorMinimum  # type: ignore[assignment]

    @cached_property
    def penalty(self) -> float:  # type: ignore[override]
        return self.minimum.program.term_set.compute_penalty(self.minimum.evaluation.graph_point)

    @property
    def auxiliary(self) -> dict[str, float]:  # type: ignore[override]
        return self.minimum.program.term_set.get_auxiliary_values(self.minimum.evaluation.point)

    @cached_property
    def constraint_check(self) -> OperatorCheck:  # type: ignore[override]
        return OperatorCheck(self.minimum)

    @cached_property
    def residuals(self) -> Residuals:
        return self.constraint_check.compute_residuals()

    def get_reported_duals(self) -> list[Any]:
        return self.minimum.program.term_set.get_reported_duals(self.minimum.evaluation.point, self.minimum.term_duals)

    def check_asymptotic_normality(self, subject: str) -> None:
        self.check_unpenalized(subject)
        super().check_asymptotic_normality(subject)

    def measure_violations(self, theta: Array) -> dict[str, float]:
        """Return the violations at other parameters; none if there are scalars, whose values there are unknown."""
        term_set = self.minimum.program.term_set
        return {} if term_set.graph.scalars else measure_violations(term_set, GraphPoint(term_set.graph, theta))

    def compute_lower_bound(self) -> float:
        if self.constrained.is_penalized:
            raise InputError(t"a lower bound is withheld: with {Argument('penalty')} the estimate does not minimise L")
        return super().compute_lower_bound()


class ExactOperatorEstimate(OperatorEstimate, ExactEstimate):
    """The objectives of `minima` are those of L alone, in the order of L plus the penalty."""

    def __init__(self, search: Search) -> None:
        super().__init__(search)
        self.minima = [
            local._replace(objective=minimum.evaluation.objective_value)  # type: ignore[attr-defined]
            for local, minimum in zip(self.minima, search.minima, strict=True)
        ]
        self.best = self.minima[0]

    @property
    def tie_count(self) -> int:
        best = self.minimum.value
        return sum(other.value <= best + get_objective_tolerance(other.value) for other in self.search.minima[1:])


class ApproximateOperatorEstimate(OperatorEstimate, ApproximateEstimate):
    @cached_property
    def minimum(self) -> OperatorMinimum:  # type: ignore[override]
        problem, solution = (
            build_problem(self.sample, self.constrained, OptimizerOptions(), ConicSolver()),
            self.solution,
        )
        assert solution.term_set is not None
        objective = make_likelihood(self.sample, None, self.constrained.model)
        program = CompositeProgram(objective, solution.term_set, presolved_count=0)
        evaluation = Evaluation(program, np.concatenate([self.theta, solution.scalars]))
        # A solver leaves a small dual on every row. One update of the multipliers removes those of inactive rows.
        duals = program.separable.select_coupled(solution.duals)
        duals = Iterate(evaluation, Multipliers(duals, compute_scalings(evaluation), 1.0)).duals
        value = evaluation.objective_value + solution.term_set.compute_penalty(evaluation.graph_point)
        point = self.theta[problem.reduction.free]
        return OperatorMinimum(problem, point, value, slack_tolerance=1e-7, evaluation=evaluation, coupled_duals=duals)
