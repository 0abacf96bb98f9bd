"""The attempts to prove the best minimum of a search global: the spectral bounds, and branch and bound."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from conegauss.errors import Argument, Message
from conegauss.proofs.first_order import DenseModel, FirstOrderPoint, build_dense_model, build_gram_model
from conegauss.proofs.likelihood import AffineLikelihood
from conegauss.proofs.presolve import take_contrasts, whiten_by_scatter
from conegauss.proofs.spectral import SpectralModel, bound_locally, may_succeed, prove_spectrally
from conegauss.search.minimum import Minimum
from conegauss.search.operators.minimum import OperatorMinimum
from conegauss.search.optimality import SCALE_PROOF, SINGLE_MATRIX_PROOF, Proof, compute_discrepancy
from conegauss.search.problem import Problem
from conegauss.search.proof_inputs import ProofInputs, has_convex_constraints
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array
from conegauss.utils.limits import get_memory_limit

# Only `prove=True` needs these modules, so `Prover` imports them on first use.
if TYPE_CHECKING:
    from conegauss.proofs.boxes import BoxBounder, Neighborhood
    from conegauss.proofs.branch_and_bound import BranchAndBoundState
    from conegauss.proofs.matrix_bound import MatrixBound

# Limits on the operations for a dense basis, by default and on request. It replaces Gram forms with a larger error.
MAX_DEFAULT_DENSE_COST, MAX_DENSE_COST, MAX_GRAM_ERROR = 3e7, 4e11, 1e-5
DENSE_BYTES_PER_ENTRY = 80.0
# Limits on the parameters of a Gram form: before a cheaper test goes first, for a matrix-free fit, and on request.
MAX_UNSCREENED_PARAMETERS, MAX_MATRIX_FREE_PARAMETERS, MAX_GRAM_PARAMETERS = 150, 800, 4000
# Past this many variables the bound is not tried by default if L is far above its unstructured minimum: it would fail.
MAX_UNSCREENED_DIMENSION, MAX_DISCREPANCY, MAX_DISCREPANCY_SLOPE = 32, 3.0, 0.05
# Limits for matrix multipliers: on the real entries of Σ, and on those times (parameters)².
MAX_MATRIX_BOUND_ENTRIES, MAX_MATRIX_BOUND_COST = 330, 2e6
# Matrix multipliers take about the time of this many nodes, so a lower node limit rules them out.
MATRIX_BOUND_NODE_COUNT = 10_000
# Up to this many parameters branch and bound is the faster of the two, and goes first.
MAX_FAST_BRANCHING_PARAMETERS = 4
MAX_BRANCHING_PARAMETERS, MAX_NEIGHBORHOOD_COUNT = 100, 16
# Past this share of the quadratic term, the mean is too important for a bound that leaves it out.
MAX_MEAN_SHARE = 0.25
# The arrays must reproduce the fit's own objective to this accuracy.
OBJECTIVE_TOLERANCE = 1e-7
PROGRESS_DELAY_SECONDS = 1.0


class ProofAttempt(NamedTuple):
    """What `prove=` achieved. `lower_bound` is None unless branch and bound ran; `note` says why there is no proof."""

    proof: Proof | None = None
    lower_bound: float | None = None
    node_count: int = 0
    note: str = ""


def read_inputs(problem: Problem) -> ProofInputs | None:
    """Return the inputs if the objective is the likelihood of an affine model under constraints that are dense rows."""
    if problem.constrained.operators is not None or not isinstance(problem.model, AffineModel):
        return None
    return ProofInputs(problem, problem.model)


def _estimate_dense_cost(inputs: ProofInputs) -> float:
    """Return the operations to whiten and orthonormalise a dense basis; infinite if it exceeds the memory limit."""
    model, blocks, max_entries = inputs.model, inputs.problem.blocks, get_memory_limit() / DENSE_BYTES_PER_ENTRY
    entry_count = (1.0 + inputs.parameter_count) * np.prod(model.matrix_shape)
    if blocks is not None and entry_count <= max_entries:
        entry_count = (1.0 + inputs.parameter_count) * len(blocks.weights) * model.dimension**2
    return np.inf if entry_count > max_entries else float(entry_count) * (inputs.parameter_count + model.dimension)


def _may_have_nonsingular_blocks(problem: Problem) -> bool:
    """Return whether each block, or one that contains the others, has enough rows for its variables and a mean."""
    sample = problem.sample
    if sample.rows is None or (blocks := problem.blocks) is None:
        return sample.log_det is not None
    # Sizes decide first, since a fast likelihood has not built the blocks.
    if (sample.value_count or 0) < np.prod(problem.model.matrix_shape[:-2]) * sample.dimension**2:
        return False
    orders = blocks.observed_mask.sum(axis=1)
    has_enough_rows = blocks.weights >= orders + sample.estimates_mean
    return bool(has_enough_rows.all() or (blocks.matrix_index is None and has_enough_rows[orders.argmax()]))


def _build_gram_model(inputs: ProofInputs, estimate: FirstOrderPoint, is_requested: bool) -> SpectralModel | None:
    problem, model, size = inputs.problem, inputs.model, inputs.parameter_count
    matrices = model.compute_matrix(estimate.point[1:]), problem.initial_covariance
    if model.has_fisher_inverse and size > MAX_UNSCREENED_PARAMETERS:
        coarse = build_gram_model(model, *matrices, estimate, use_gram=False)
        is_costly = problem.program.is_matrix_free and not is_requested and size > MAX_MATRIX_FREE_PARAMETERS
        is_too_large = size > MAX_GRAM_PARAMETERS or DENSE_BYTES_PER_ENTRY * size**2 > get_memory_limit()
        if coarse is None or is_costly or is_too_large or prove_spectrally(coarse):
            return coarse
        # If the bound fails even with the most favourable Gram form, the true one is not worth computing.
        if not may_succeed(replace(coarse, gram=np.ones((1, 1)))):
            return coarse
    return build_gram_model(model, *matrices, estimate, use_gram=True)


def build_spectral_model(inputs: ProofInputs, minimum: Minimum, is_requested: bool) -> SpectralModel | None:
    """Return the most accurate model whose cost is small beside that of the fit, unless a proof `is_requested`."""
    estimate, model = inputs.convert_minimum(minimum), None
    if inputs.problem.blocks is None and not len(inputs.null_directions):
        model = _build_gram_model(inputs, estimate, is_requested)
    is_accurate = model is not None and model.rounding_error < MAX_GRAM_ERROR
    if is_accurate or _estimate_dense_cost(inputs) > (MAX_DENSE_COST if is_requested else MAX_DEFAULT_DENSE_COST):
        return model
    dense = build_dense_model(inputs.build_likelihood(), estimate)
    return dense and dense.spectral


def prove_by_spectral_bound(minimum: Minimum, is_requested: bool = False) -> Proof | None:
    """Return the proof by the spectral bound with scalar multipliers, if it applies and succeeds."""
    problem = minimum.problem
    if not (isinstance(problem.model, AffineModel) and problem.model.parameter_count):
        return None
    if problem.constrained.operators is not None and not (
        isinstance(minimum, OperatorMinimum) and has_convex_constraints(minimum)
    ):
        return None
    d = problem.model.dimension
    if (
        not is_requested
        and d > MAX_UNSCREENED_DIMENSION
        and (compute_discrepancy(minimum) or 0) > MAX_DISCREPANCY + MAX_DISCREPANCY_SLOPE * d
    ):
        return None
    if not _may_have_nonsingular_blocks(problem) or not (inputs := ProofInputs(problem, problem.model)).parameter_count:
        return None
    found = None
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        model = build_spectral_model(inputs, minimum, is_requested)
        found = None if model is None else prove_spectrally(model)
    reason = "a spectral bound on the likelihood excludes every better matrix"
    return found and Proof("spectral", reason, found.gap, found.margin)


class Prover:
    """`minima` is the search's own list, best first; `minimize_from` runs the search from free parameters."""

    def __init__(
        self, problem: Problem, inputs: ProofInputs, minima: list[Minimum], minimize_from: Callable[[Array], None]
    ) -> None:
        from tqdm import tqdm

        self.problem, self.inputs, self.minima, self.minimize_from = problem, inputs, minima, minimize_from
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self.bar = tqdm(desc="proving", unit="node", delay=PROGRESS_DELAY_SECONDS, leave=False, disable=not is_terminal)

    @cached_property
    def original_likelihood(self) -> AffineLikelihood:
        return self.inputs.build_likelihood()

    @cached_property
    def likelihood(self) -> AffineLikelihood:
        return take_contrasts(self.original_likelihood)

    def build_matrix_bound(self) -> MatrixBound | None:
        from conegauss.proofs.matrix_bound import MatrixBound

        inputs, sample, d = self.inputs, self.problem.sample, self.inputs.model.dimension
        entry_count = d * d if sample.is_complex else d * (d + 1) // 2
        is_affordable = entry_count <= min(MAX_MATRIX_BOUND_ENTRIES, MAX_MATRIX_BOUND_COST / inputs.parameter_count**2)
        if sample.log_det is None or self.problem.blocks is not None or not is_affordable:
            return None
        estimate = inputs.convert_minimum(self.minima[0])
        if (dense := build_dense_model(self.likelihood, estimate)) is None:
            return None
        cuts = inputs.constraints.generate_cuts(estimate.point[None])[0]
        if len(cuts) > len(inputs.constraints.linear) or len(inputs.null_directions):
            cuts = np.vstack([cuts, estimate.cuts.sum(axis=0)])
        cuts = np.column_stack([cuts @ estimate.point, cuts[:, 1:] @ dense.axes])
        return MatrixBound(dense.spectral, dense.expansion.stacks[0].directions[0, :, 0], cuts)

    def prove_with_matrices(self) -> Proof | None:
        from conegauss.proofs.matrix_bound import prove_with_matrices

        if (bound := self.build_matrix_bound()) is None:
            return None
        found = prove_with_matrices(bound, lambda count: self._show_progress(self.bar.n, f"multipliers {count}"))
        reason = "a spectral bound with matrix multipliers excludes every better matrix"
        return found and Proof("matrix spectral", reason, found.gap, found.margin)

    def _show_progress(self, node_count: int, text: str) -> None:
        self.bar.set_postfix_str(text, refresh=False)
        self.bar.update(node_count - self.bar.n)

    def _matches_objective(self, likelihood: AffineLikelihood, point: Array, dense: DenseModel) -> bool:
        """Return whether `likelihood` is the function that the fit minimised, at a generic point near the estimate."""
        direction = np.cos(np.arange(1, len(point)) ** 1.5)
        step = dense.axes @ direction * np.sqrt(likelihood.weights.min() / (direction @ direction)) / 2
        expected = self.problem.program.objective.compute_value(self.inputs.expand_parameters(point[1:] + step))
        difference = likelihood.evaluate((point + np.append(0, step))[None])[0] - expected
        return bool(abs(difference) < OBJECTIVE_TOLERANCE + dense.spectral.rounding_error)

    def build_bounder(self) -> tuple[AffineLikelihood, BoxBounder] | None:
        """Return the first of three forms that applies: split and whitened, whitened, or split into components."""
        from conegauss.proofs.boxes import BoxBounder
        from conegauss.proofs.chart import build_chart
        from conegauss.proofs.components import ComponentBound, find_component_model
        from conegauss.proofs.far_field import EigenvalueBound

        constraints, estimate = self.inputs.constraints, self.inputs.convert_minimum(self.minima[0])
        components = find_component_model(self.likelihood, constraints, self.original_likelihood)
        is_cone = self.inputs.is_cone
        forms = [whiten_by_scatter(components.likelihood), components.likelihood] if components else []
        if not (forms and forms[0]):
            forms.insert(0, whiten_by_scatter(self.likelihood))
        for likelihood in forms:
            if likelihood is None or (dense := build_dense_model(likelihood, estimate)) is None:
                continue
            max_delta = dense.spectral.delta_range[1] if likelihood.is_whitened else np.inf
            if likelihood.is_whitened:
                # The eigenvalue bounds leave out the mean term, and need a bounded chart.
                has_large_mean = dense.spectral.mean_term > MAX_MEAN_SHARE * likelihood.degree
                is_bounded = dense.spectral.has_finite_range or (
                    is_cone and likelihood.weights.min() > likelihood.reml_weight
                )
                if not is_bounded or (components and has_large_mean):
                    continue
            likelihood = replace(likelihood, constant=estimate.value - likelihood.evaluate(estimate.point[None])[0])
            if not self._matches_objective(likelihood, estimate.point, dense):
                continue
            chart = build_chart(likelihood, estimate.point, is_cone, max_delta)
            if components is None or likelihood.is_whitened:
                return likelihood, BoxBounder(chart, constraints, EigenvalueBound(chart))
            far_field = ComponentBound(chart, components._replace(likelihood=likelihood))
            return likelihood, BoxBounder(chart, constraints, far_field)
        return None

    def find_neighborhood(self, likelihood: AffineLikelihood, minimum: Minimum) -> Neighborhood | None:
        from conegauss.proofs.boxes import Neighborhood

        if (dense := build_dense_model(likelihood, self.inputs.convert_minimum(minimum))) is None:
            return None
        radius, gap = bound_locally(dense.spectral)
        whiteners = tuple(stack.whitener[0] for stack in dense.expansion.stacks)
        return Neighborhood(whiteners, radius, minimum.value - gap) if radius else None

    def branch_and_bound(self, max_nodes: int | None) -> ProofAttempt:
        from conegauss.proofs.branch_and_bound import plan_nodes, run_branch_and_bound

        if self.inputs.parameter_count > MAX_BRANCHING_PARAMETERS:
            return ProofAttempt(note=f"branch and bound takes at most {MAX_BRANCHING_PARAMETERS} parameters")
        if (built := self.build_bounder()) is None:
            return ProofAttempt(
                note="branch and bound needs well-conditioned sample covariances, or semidefinite variance components"
            )
        likelihood, bounder = built
        neighborhoods: dict[Minimum, Neighborhood | None] = {}

        def update_neighborhoods() -> float:
            for minimum in self.minima[:MAX_NEIGHBORHOOD_COUNT]:
                if minimum not in neighborhoods:
                    neighborhoods[minimum] = self.find_neighborhood(likelihood, minimum)
            bounder.neighborhoods = [n for m in self.minima[:MAX_NEIGHBORHOOD_COUNT] if (n := neighborhoods[m])]
            return self.minima[0].value

        def minimize_from(parameters: Array) -> float:
            self.minimize_from(self.inputs.expand_parameters(parameters))
            return update_neighborhoods()

        def report_progress(state: BranchAndBoundState) -> None:
            self._show_progress(state.node_count, f"gap {state.value - state.lower_bound:.2g}")

        default_nodes, batch_size = plan_nodes(bounder)
        self.bar.total = limit = max_nodes or default_nodes
        state = run_branch_and_bound(bounder, update_neighborhoods(), limit, batch_size, minimize_from, report_progress)
        if state.is_proved:
            reason = "branch and bound excludes every better matrix"
            proof = Proof("branch and bound", reason, state.value - state.lower_bound)
            return ProofAttempt(proof, state.lower_bound, state.node_count)
        note: str = f"branch and bound stopped after {state.node_count} nodes, where rounding limits its bounds"
        if state.node_count + 2 > limit:
            larger = Argument("prove", str(10 * limit))
            note = Message(t"branch and bound stopped at its limit of {limit} nodes; raise it with {larger}")
        return ProofAttempt(None, state.lower_bound, state.node_count, note)


def prove_on_request(
    problem: Problem, minima: list[Minimum], minimize_from: Callable[[Array], None], max_nodes: int | None
) -> ProofAttempt:
    """Try each proof in turn on the first of `minima`. `minimize_from` may insert better ones into that list."""
    if proof := prove_by_spectral_bound(minima[0], is_requested=True):
        return ProofAttempt(proof)
    if (inputs := read_inputs(problem)) is None:
        return ProofAttempt(
            note="branch and bound needs an affine structure, and few convex constraints without a penalty or a scalar"
        )
    if inputs.parameter_count <= (0 if inputs.model.has_offset else 1):  # the other parameters are redundant
        return ProofAttempt(SCALE_PROOF if inputs.parameter_count else SINGLE_MATRIX_PROOF)
    if _estimate_dense_cost(inputs) > MAX_DENSE_COST:
        return ProofAttempt(note="the model is too large for branch and bound")
    prover, attempted = Prover(problem, inputs, minima, minimize_from), None
    uses_matrices = max_nodes is None or max_nodes >= MATRIX_BOUND_NODE_COUNT
    with prover.bar, np.errstate(all="ignore"):
        if uses_matrices and inputs.parameter_count > MAX_FAST_BRANCHING_PARAMETERS:
            attempted = minima[0]
            if proof := prover.prove_with_matrices():
                return ProofAttempt(proof)
        attempt = prover.branch_and_bound(max_nodes)
        if attempt.proof is None and minima[0] is not attempted:
            proof = prove_by_spectral_bound(minima[0], True) or (
                prover.prove_with_matrices() if uses_matrices else None
            )
            return attempt._replace(proof=proof)
    return attempt
