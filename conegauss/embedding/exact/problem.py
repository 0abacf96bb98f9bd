"""A conic program plus weighted likelihood terms, and its objective for the optimiser."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from conegauss.data.blocks import SampleBlocks
from conegauss.data.sample import Sample
from conegauss.ir import StandardForm
from conegauss.objectives import make_likelihood
from conegauss.optimize import Objective, State
from conegauss.optimize.presolve import AffineMap
from conegauss.structures import AffineModel, DenseModel
from conegauss.structures.affine import GRAM_ENTRY_COST
from conegauss.structures.entries import EntryModel
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import Operator, get_diagonal, split_complex, try_cholesky

MAX_DENSE_BASIS_ENTRIES = 2e7
# Relative to its terms, the size below which a sum is zero.
CANCELLATION = 1e-12


@dataclass(frozen=True, eq=False)
class LossTerm:
    """`weight` times the likelihood of `sample` at the Σ with `Σ.ravel() = basis @ x + offset`."""

    weight: float
    sample: Sample
    blocks: SampleBlocks | None
    basis: sparse.csr_array
    offset: Array

    def compute_matrix(self, x: Array) -> Array:
        return (self.basis @ x + self.offset).reshape(self.sample.dimension, -1)

    def get_initial_covariance(self) -> Array:
        """Return S, or the pairwise covariance of incomplete data."""
        return np.asarray(self.sample.covariance if self.blocks is None else self.blocks.pairwise_covariance)

    def compute_entry_weights(self, variances: Array | None = None) -> Array:
        """Return the factors that take the entries of Σ to the units of `variances`, by default the sample's."""
        variances = self.sample.variances if variances is None else variances
        return np.outer(variances**-0.5, variances**-0.5).ravel()

    def standardize(self) -> tuple[sparse.csr_array, Array]:
        """Return the basis and the offset in the units of the sample's variances."""
        weights = self.compute_entry_weights()
        return sparse.diags_array(weights, format="csr") @ self.basis, weights * self.offset

    @cached_property
    def composition(self) -> tuple[Objective, AffineMap]:
        """The likelihood of whichever model has the cheaper Hessian, and the map from x to that model's parameters."""
        d, is_complex = self.sample.dimension, self.basis.dtype.kind == "c"
        columns = np.unique(self.basis.indices)
        support = ((np.diff(self.basis.indptr) > 0) | (self.offset != 0)).reshape(d, d)
        model: AffineModel = EntryModel(support | support.T | np.eye(d, dtype=bool), self.sample.labels, is_complex)
        dense_entries = len(columns) * d * d
        dense_cost, entry_cost = dense_entries * (2 * d + len(columns)), GRAM_ENTRY_COST * model.parameter_count**2
        if 0 < dense_entries < MAX_DENSE_BASIS_ENTRIES and dense_cost < entry_cost:
            matrices = self.basis[:, columns].T.toarray().reshape(-1, d, d)
            model = DenseModel(matrices, (), is_complex, self.offset.reshape(d, d))
            mapping = AffineMap(np.zeros(len(columns)), sparse.eye_array(self.basis.shape[1], format="csr")[columns])
        else:
            inverse = model.basis_left_inverse
            mapping = AffineMap((inverse @ self.offset).real, sparse.csr_array(split_complex(inverse @ self.basis)[0]))
        return make_likelihood(self.sample, self.blocks, model), mapping

    @cached_property
    def transposed_map(self) -> Any:
        return self.composition[1].basis.T


@dataclass(frozen=True, eq=False)
class LoweredProblem(Objective):
    """Minimise the objective of `form` plus the `terms`, under the constraints of `form`."""

    form: StandardForm
    terms: tuple[LossTerm, ...]

    @property
    def size(self) -> int:
        return len(self.form.c)

    @property
    def term_count(self) -> int:  # type: ignore[override]
        return max(term.sample.dimension for term in self.terms)

    def substitute(self, mapping: AffineMap) -> LoweredProblem:
        """Return the problem in the unknowns y with x = `mapping.apply(y)`."""
        form, origin, basis = self.form, mapping.origin, sparse.csr_array(mapping.basis)
        constant, gradient = self.evaluate_convex_part(origin)
        P = None if form.P is None else sparse.csr_array(basis.T @ form.P @ basis)
        A, b = form.A @ basis, form.b - form.A @ origin
        # What remains of a row that the substitution satisfies is rounding error.
        A = sparse.csr_array(A.multiply(abs(A) > CANCELLATION * (abs(form.A) @ abs(basis))))
        A.eliminate_zeros()
        b[np.abs(b) <= CANCELLATION * (abs(form.A) @ np.abs(origin))] = 0
        form = replace(form, P=P, c=gradient @ basis, constant=constant, A=A, b=b)
        terms = (
            replace(term, basis=term.basis @ basis, offset=term.offset + term.basis @ origin) for term in self.terms
        )
        return LoweredProblem(form, tuple(terms))

    def evaluate_convex_part(self, x: Array) -> tuple[float, Array]:
        """Return the value and the gradient of the objective of `form`."""
        gradient = self.form.c if self.form.P is None else self.form.c + self.form.P @ x
        return float((gradient + self.form.c) @ x / 2 + self.form.constant), gradient

    def is_definite(self, x: Array, margin: float = 0.0) -> bool:
        """Return whether each Σ at x exceeds `margin` times its own diagonal."""
        matrices = (term.compute_matrix(x) for term in self.terms)
        return all(try_cholesky(matrix - margin * np.diag(get_diagonal(matrix))) is not None for matrix in matrices)

    def estimate_start(self, shrinkage: float) -> Array:
        """Return the least-squares x for the sample covariances with their correlations multiplied by `shrinkage`."""
        from scipy.sparse.linalg import lsqr

        matrices: list[Any] = []
        targets = []
        for term in self.terms:
            (basis, offset), sample = term.standardize(), term.sample
            target = shrinkage * term.get_initial_covariance().ravel() * term.compute_entry_weights() - offset
            target += (1 - shrinkage) * np.eye(sample.dimension).ravel()
            matrices += split_complex(basis.astype(complex))
            targets += [target.real, target.imag]
        return lsqr(sparse.vstack(matrices, format="csr"), np.concatenate(targets))[0] if self.size else np.empty(0)

    def estimate_metric_diagonal(self, x: Array) -> Array:
        """Return about the diagonal of the metric at x."""
        diagonal = np.zeros(self.size) if self.form.P is None else self.form.P.diagonal()
        for term in self.terms:
            weights = term.compute_entry_weights(1 / np.abs(get_diagonal(np.linalg.inv(term.compute_matrix(x)))))
            diagonal = diagonal + term.weight * (weights**2 @ abs(term.basis).power(2))
        return diagonal

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        """The state holds, for each point, the state of each term."""
        values, states = np.empty(len(points)), np.empty((len(points), len(self.terms)), object)
        for k, x in enumerate(points):
            values[k] = self.evaluate_convex_part(x)[0]
            for index, term in enumerate(self.terms):
                likelihood, mapping = term.composition
                value, states[k, index] = likelihood.evaluate((mapping.basis @ x + mapping.origin)[None], [0])
                values[k] += term.weight * value[0]
        return values, (points, states)

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        gradients, states = np.array([self.evaluate_convex_part(x)[1] for x in state[0]]), state[1].copy()
        for k, index in np.ndindex(states.shape):
            term = self.terms[index]
            gradient, states[k, index] = term.composition[0].compute_gradients(states.item(k, index))
            gradients[k] += term.weight * (term.transposed_map @ gradient[0])
        return gradients, (state[0], states)

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        hessians = np.zeros((len(state[0]), self.size, self.size)) + (
            0 if self.form.P is None else self.form.P.toarray()
        )
        for k, index in np.ndindex(state[1].shape):
            term = self.terms[index]
            hessian = term.composition[0].compute_hessians(state[1].item(k, index), metric_weights[k : k + 1])[0]
            hessians[k] += term.weight * (term.transposed_map @ (term.transposed_map @ hessian).T)
        return hessians

    def make_hessian_operator(self, state: State, metric_weight: float) -> Operator:
        operators = []
        for term, term_state in zip(self.terms, state[1][0], strict=True):
            likelihood = term.composition[0]
            try:
                operators.append(likelihood.make_hessian_operator(term_state, metric_weight))
            except NotImplementedError:
                operators.append(likelihood.compute_hessians(term_state, np.array([metric_weight]))[0].dot)

        def multiply(step: Array) -> Array:
            product = 0 * step if self.form.P is None else self.form.P @ step
            for term, operator in zip(self.terms, operators, strict=True):
                product += term.weight * (term.transposed_map @ operator(term.composition[1].basis @ step))
            return product

        return multiply
