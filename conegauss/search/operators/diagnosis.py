"""Why a run of the composite solver failed: an objective with no minimum, or constraints that nothing satisfies."""

from collections import Counter

import numpy as np

from conegauss.composite import CompositeProgram, CompositeResult, CompositeStatus, Evaluation
from conegauss.composite.program import Iterate
from conegauss.constraints.penalties import PenaltyKind
from conegauss.errors import Argument, ConegaussError, InfeasibleError, Message, SolverError, UnboundedError
from conegauss.ir import Cone
from conegauss.optimize import OptimizationResult, Termination
from conegauss.search.operators.closed_forms import find_loewner_bounds
from conegauss.search.problem import Problem
from conegauss.search.unboundedness import FLOOR_REMEDY, SINGULAR_IF_CONVERGED, check_bounded, make_unbounded_error
from conegauss.utils.arrays import Array
from conegauss.utils.labels import format_list
from conegauss.utils.linalg import get_diagonal, standardize, try_cholesky

# A run has diverged if its objective falls by this much while an unknown grows by this factor.
DIVERGENT_DECREASE, DIVERGENT_GROWTH = 1e6, 1e8
# A run has collapsed if the correlation matrix has an eigenvalue below the first, and the data's variance along its
# vector is below the second times that eigenvalue.
COLLAPSED_EIGENVALUE, COLLAPSED_RATIO = 1e-7, 1e-1
# A row is named in an infeasibility if its dual times its size is at least this fraction of the largest.
CONFLICT_FRACTION = 1e-4
# A failed run whose likelihood exceeds this for each variable has shrunk Σ far below the data.
SHRUNKEN_OBJECTIVE = 1e6


class Diagnosis:
    def __init__(self, problem: Problem, program: CompositeProgram) -> None:
        self.problem, self.program, self.term_set = problem, program, program.term_set

    def _find_collapsed_variables(self, evaluation: Evaluation) -> Array | None:
        """Return the variables of a direction in which Σ vanishes, if only an LMI that is violated could stop that."""
        problem, covariance = self.problem, evaluation.covariance
        if problem.sample.log_det is not None or covariance.ndim > 2:
            return None
        variances = np.maximum(get_diagonal(covariance), problem.sample.variances)
        is_complete = problem.blocks is None
        margin = SINGULAR_IF_CONVERGED
        if is_complete and not any(term.kind is Cone.PSD for term in self.program.terms):
            margin = COLLAPSED_EIGENVALUE
        if try_cholesky(covariance - np.diag(margin * variances)) is not None:
            return None
        values, vectors = np.linalg.eigh(standardize(covariance, variances))
        data_variance = np.vdot(vectors[:, 0], standardize(problem.initial_covariance, variances) @ vectors[:, 0]).real
        is_collapsed = (
            data_variance < COLLAPSED_RATIO * values[0] + SINGULAR_IF_CONVERGED**2
            if is_complete
            else values[0] > -margin
        )
        return np.flatnonzero(np.abs(vectors[:, 0]) > 1e-3) if is_collapsed else None

    def has_diverged(self, start: Evaluation, iterate: Iterate) -> bool:
        if iterate.value < min(start.value, 0) - DIVERGENT_DECREASE:
            size = max(np.abs(start.point).max(), self.problem.sample.variances.max())
            return bool(np.abs(iterate.point).max() > DIVERGENT_GROWTH * size)
        return self._find_collapsed_variables(iterate.evaluation) is not None

    def check_nonsingular(self, evaluation: Evaluation) -> None:
        outcome = OptimizationResult(
            Termination.CONVERGED, evaluation.theta[self.problem.reduction.free], evaluation.value, True, 0, Counter()
        )
        check_bounded(self.problem, outcome, False)

    def make_error(self, result: CompositeResult, iterations: int) -> ConegaussError:
        problem, evaluation = self.problem, result.evaluation
        if result.status is CompositeStatus.INFEASIBLE:
            return self._make_infeasible_error(result)
        has_floor = any(bound.coefficient > 0 for bound in find_loewner_bounds(self.program))
        if problem.sample.log_det is None and not has_floor and np.isfinite(evaluation.point).all():
            if (indices := self._find_collapsed_variables(evaluation)) is not None:
                return make_unbounded_error(problem.sample, indices)
            self.check_nonsingular(evaluation)
        if (
            problem.constrained.is_penalized
            and not self.term_set.compute_penalty(evaluation.graph_point) > -DIVERGENT_DECREASE
        ):
            return UnboundedError(
                t"the objective has no minimum: an affine term of {Argument('penalty')} falls without bound; add a "
                t"constraint that bounds it"
            )
        is_shrunken = evaluation.objective_value > SHRUNKEN_OBJECTIVE * problem.model.dimension
        if is_shrunken and (names := self._find_conflicting_constraints(result)):
            return SolverError(
                f"the fit did not converge: {format_list(names, 12)} force the covariance towards a singular matrix, "
                "far below the data. Either no positive definite matrix meets them, or a bound is in the wrong units",
                "not converged",
                constraints=names,
            )
        if result.status is CompositeStatus.ITERATION_LIMIT:
            message = t"the fit did not converge in {iterations} iterations; raise {Argument('max_iterations')}"
            hint = f". The data are singular, so there may be no maximum; {FLOOR_REMEDY}"
            if any(term.kind is PenaltyKind.LINEAR for term in self.term_set.terms):
                message = (
                    t"{message}, or bound the affine terms of {Argument('penalty')} if they can fall without limit"
                )
            return SolverError(
                Message(message, hint * (problem.sample.log_det is None and not has_floor)), Termination.ITERATION_LIMIT
            )
        return SolverError(
            f"the fit {result.status} after {iterations} iterations. If the covariance is nearly singular, "
            f"{FLOOR_REMEDY}; if the constraints have no interior, state them as equalities",
            "not converged",
        )

    def _find_conflicting_constraints(self, result: CompositeResult) -> list[str]:
        evaluation = result.evaluation
        shares = [
            np.abs(dual) * term.compute_magnitudes(evaluation.graph_point) * isinstance(term.kind, Cone)
            for term, dual in zip(self.term_set.terms, evaluation.expand_duals(result.duals), strict=True)
        ]
        threshold = CONFLICT_FRACTION * max(share.max(initial=0) for share in shares)
        return self.term_set.get_constraint_names([share > threshold for share in shares])

    def _make_infeasible_error(self, result: CompositeResult) -> InfeasibleError:
        constrained, names = self.problem.constrained, self._find_conflicting_constraints(result)
        if constrained.model.is_affine and self.program.graph.is_linear:
            return constrained.make_infeasible_error(names)
        return InfeasibleError(
            t"no matrix with the structure {constrained.structure!r} was found that meets {format_list(names, 12)}. "
            t"The problem is not convex; loosen one, or try {Argument('initial')} or more {Argument('starts')}",
            constraints=names,
        )
