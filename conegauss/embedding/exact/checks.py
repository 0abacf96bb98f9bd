"""What holds at a point of a lowered problem: the optimality conditions, and proofs that it is the global minimum."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from conegauss.embedding.exact.direct import ReducedProblem
from conegauss.embedding.exact.problem import LoweredProblem
from conegauss.errors import UnboundedError
from conegauss.ir import Residuals, StandardForm
from conegauss.ir.evidence import compute_residuals
from conegauss.objectives.envelope import is_below_tangent_point
from conegauss.proofs.first_order import FirstOrderPoint, build_gram_model
from conegauss.proofs.spectral import prove_spectrally
from conegauss.search.optimality import MAX_CLOSURE_ENTRIES, is_closed_under_inversion
from conegauss.search.unboundedness import SINGULAR_IF_EXHAUSTED, make_unbounded_error
from conegauss.structures import DenseModel
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import get_diagonal, standardize

# In scaled units: the size of the unknowns at which a run that has not converged is taken to diverge.
DIVERGED_SIZE = 1e7
EXTENDED_CONE_TOLERANCE = 1e-7
INACTIVE_DUAL = 1e-9


def measure_residuals(problem: LoweredProblem, x: Array, y: Array) -> Residuals:
    """Recompute the optimality conditions from the problem's own rows, with the gradient in the metric's units."""
    form = problem.form
    if not problem.is_definite(x) or not _satisfies_extended_cones(form, x):
        return Residuals(np.inf, np.inf, np.inf)
    diagonal = problem.estimate_metric_diagonal(x)
    scales = np.where(diagonal > 0, diagonal, 1) ** -0.5
    gradient = problem.compute_gradient(x)[0] * scales
    linearized = replace(form, P=None, c=gradient, A=form.A @ sparse.diags_array(scales, format="csr"))
    gap = abs(y @ (form.b - form.A @ x)) / (1 + np.abs(y) @ np.abs(form.b))
    return compute_residuals(linearized, x / scales, y)._replace(gap=float(gap))


def _satisfies_extended_cones(form: StandardForm, point: Array) -> bool:
    slack = (form.b - form.A @ point)[form.extended_rows].reshape(-1, 3)
    margin, count, powers = EXTENDED_CONE_TOLERANCE * (1 + np.abs(slack)), form.exponential_count, np.array(form.powers)
    x, y, z = (slack + margin * [-1, 1, 1])[:count].T
    left, right, _ = (slack + margin)[count:].T
    with np.errstate(invalid="ignore", divide="ignore"):
        means = left**powers * right ** (1 - powers)
        return bool(
            (x <= y * np.log(z / y)).all() and (y > 0).all() and (means >= (np.abs(slack) - margin)[count:, 2]).all()
        )


def find_unboundedness(problem: LoweredProblem, x: Array, is_held_by_cone: bool = False) -> UnboundedError | None:
    """Return the error for a run that ended at x without converging, if x shows that it diverges."""
    for term in problem.terms:
        covariance = term.compute_matrix(x)
        variances = np.maximum(np.abs(get_diagonal(covariance)), term.sample.variances)
        values, vectors = np.linalg.eigh(standardize(covariance, variances))
        if term.sample.log_det is None and not is_held_by_cone and values[0] < SINGULAR_IF_EXHAUSTED:
            return make_unbounded_error(term.sample, np.flatnonzero(np.abs(vectors[:, 0]) > 1e-3))
    if np.abs(x).max(initial=0) > DIVERGED_SIZE:
        return UnboundedError(
            "the objective keeps decreasing as the variables grow; bound them, or check the signs of its terms"
        )
    return None


def prove_global_optimality(
    problem: LoweredProblem, x: Array, y: Array, rest_floor: float, reduction: tuple[ReducedProblem, Array] | None
) -> str | None:
    """Return why a stationary point is the global minimum, or None if no proof applies.

    A better point exceeds the unstructured minimum of no term by more than this one's total excess, provided that the
    rest of the objective has a known lower bound. Otherwise only the envelope over all matrices can be used.
    """
    form, terms = problem.form, problem.terms
    is_rest_constant = not form.c.any() and (form.P is None or not form.P.count_nonzero())
    if all(term.sample.log_det is not None and term.sample.covariance is not None for term in terms):
        floor = form.constant if is_rest_constant else rest_floor
        floor += sum(term.weight * ((term.sample.log_det or 0.0) + term.sample.dimension) for term in terms)
        excess = max(problem.compute_value(x) - floor, 0.0)
        if all(
            is_below_tangent_point(t.compute_matrix(x), t.get_initial_covariance(), excess / t.weight) for t in terms
        ):
            return "the estimate lies where each likelihood equals its convex envelope"
    if reduction is None or not is_rest_constant or len(terms) > 1 or terms[0].blocks is not None:
        return None
    return _prove_single_likelihood(*reduction, y)


def _prove_single_likelihood(reduced: ReducedProblem, point: Array, y: Array) -> str | None:
    """Try the proofs for one likelihood of complete data over a convex set, with nothing else in the objective."""
    form, (term,) = reduced.problem.form, reduced.problem.terms
    if not len(point):
        return "the constraints leave one matrix"
    if np.prod(term.basis.shape) > MAX_CLOSURE_ENTRIES:
        return None
    covariance, S = term.compute_matrix(point), term.get_initial_covariance()
    matrices = term.basis.T.toarray().reshape(-1, *covariance.shape)
    model = DenseModel(matrices, (), np.iscomplexobj(matrices), term.offset.reshape(covariance.shape))
    # The dual of a bound far above the data is small, but its product with the row's terms is not.
    row_sizes = np.maximum(abs(form.A) @ np.abs(point) + np.abs(form.b), 1)
    is_interior = np.abs(y * row_sizes)[reduced.equality_count :].max(initial=0) < INACTIVE_DUAL
    if is_interior and is_closed_under_inversion(model, covariance):
        return "the model is closed under inversion, so the likelihood is convex in the precision matrix"
    # The constraints, weighted by their duals, sum to one linear inequality that holds on the feasible set.
    cuts = np.append(y @ form.b, -y @ form.A)[None][: int(not is_interior)]
    estimate = FirstOrderPoint(np.append(1.0, point), reduced.problem.compute_value(point), cuts)
    with np.errstate(all="ignore"):
        bound = None if term.sample.log_det is None else build_gram_model(model, covariance, S, estimate, True)
        is_proved = bound is not None and prove_spectrally(bound) is not None
    return "a spectral bound on the likelihood excludes every better matrix" if is_proved else None
