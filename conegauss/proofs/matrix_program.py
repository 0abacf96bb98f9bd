"""An interior-point method for the semidefinite program that chooses matrix multipliers.

A general conic solver would not use that the many LMIs of this program differ only by two scalars. The result need
not be accurate, since the caller verifies it.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from conegauss.proofs.likelihood import combine
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize

MAX_ITERATIONS = 40
BOUNDARY_FRACTION = 0.95
# The program is solved once its dual value is this fraction of its primal value, or exceeds `AMPLE_VALUE`.
SUFFICIENT_FRACTION, AMPLE_VALUE = 0.7, 3.0
FEASIBILITY_TOLERANCE = 1e-4


class MatrixMultipliers(NamedTuple):
    matrices: Array  # (3, d, d): Y, Z and Q
    weights: Array  # (k,)


@lru_cache(maxsize=4)
def _build_hermitian_basis(order: int, is_complex: bool) -> sparse.csr_array:
    """Return (n, d²) rows that are an orthonormal basis of the symmetric or Hermitian matrices."""
    units = sparse.eye_array(order * order, format="csr")
    row, column = np.triu_indices(order, 1)
    upper, lower = units[row * order + column] / 2**0.5, units[column * order + row] / 2**0.5
    parts = [units[:: order + 1], upper + lower, *([1j * (upper - lower)] if is_complex else [])]
    return sparse.csr_array(sparse.vstack(parts))


def compute_model_form(basis: Array, linear: Array, quadratic: Array) -> Array:
    """Return M with (1, x)ᵀ M (1, x) = tr(ZΔ) + tr(QΔ²) for Δ = Σ xₖ `basis`[k], Z = `linear` and Q = `quadratic`."""
    rows, form = basis.reshape(len(basis), -1).conj(), np.zeros((len(basis) + 1,) * 2)
    form[0, 1:] = form[1:, 0] = (rows @ linear.ravel()).real / 2
    form[1:, 1:] = (rows @ (quadratic @ basis).reshape(len(basis), -1).T).real
    return form


def _compute_step_length(inverse_factors: list[Array], steps: list[Array]) -> float:
    whitened = [f @ step @ conjugate_transpose(f) for f, step in zip(inverse_factors, steps, strict=True)]
    return 1 / max(-min(np.linalg.eigvalsh(matrices).min() for matrices in whitened) / BOUNDARY_FRACTION, 1.0)


class _Program:
    """The variables are the coordinates of Y, Z and Q, then the weights, then ν. There are three stacks of LMIs."""

    def __init__(self, costs: Array, nodes: Array, basis: Array, forms: Array) -> None:
        self.order, self.nodes, self.powers = costs.shape[1], nodes, nodes[:, None] ** np.arange(3)
        self.units = _build_hermitian_basis(self.order, np.iscomplexobj(basis))
        self.unit_count, self.identity = self.units.shape[0], np.eye(self.order)
        zero, units = np.zeros_like(self.identity), self.units.toarray().reshape(-1, self.order, self.order)
        linear, quadratic = (
            [compute_model_form(basis, u, zero) for u in units],
            [compute_model_form(basis, zero, u) for u in units],
        )
        self.forms = np.concatenate([linear, quadratic, forms])
        self.offsets = [
            costs[:, :, None] * self.identity,
            np.zeros((1, *forms.shape[1:])),
            np.zeros((len(forms), 1, 1)),
        ]
        self.objective = np.concatenate([self.pack(self.identity), np.zeros(len(self.forms)), [1.0]])
        self.objective[3 * self.unit_count] = -1

    def pack(self, matrices: Array) -> Array:
        return (self.units.conj() @ matrices.reshape(-1, self.order**2).T).real.T.ravel()

    def unpack(self, variables: Array) -> MatrixMultipliers:
        matrices = variables[: 3 * self.unit_count].reshape(3, -1) @ self.units
        return MatrixMultipliers(matrices.reshape(3, self.order, self.order), variables[3 * self.unit_count : -1])

    def apply(self, variables: Array) -> list[Array]:
        """Return the linear part of the slacks."""
        matrices, weights = self.unpack(variables)
        slacks = -combine(self.powers, matrices)
        slacks[-1] -= variables[-1] * self.identity
        return [slacks, combine(variables[None, self.unit_count : -1], self.forms), weights[:, None, None]]

    def apply_adjoint(self, stacks: list[Array]) -> Array:
        moments, extreme = self.pack(combine(self.powers.T, stacks[0])), np.trace(stacks[0][-1]).real
        result = np.concatenate([-moments, stacks[2].ravel(), [-extreme]])
        result[self.unit_count : -1] += self.forms.reshape(len(self.forms), -1) @ stacks[1].ravel()
        return result

    def compute_schur_complement(self, primal: list[Array], inverses: list[Array]) -> Array:
        """Return the matrix of v ↦ adjoint(X apply(v) S⁻¹)."""
        n, d, size = self.unit_count, self.order, len(self.objective)
        matrix, left, right = np.zeros((size, size)), primal[0].reshape(-1, d * d), inverses[0].reshape(-1, d * d)
        moments = []
        for power in range(5):
            table = ((left.T * self.nodes**power) @ right).reshape(d, d, d, d).transpose(0, 3, 1, 2)
            moments.append((self.units @ (self.units.conj() @ table.reshape(d * d, -1)).T).real)
        matrix[: 3 * n, : 3 * n] = np.block([moments[k : k + 3] for k in range(3)])
        extreme = primal[0][-1] @ inverses[0][-1]
        matrix[-1, : 3 * n] = matrix[: 3 * n, -1] = np.kron(self.powers[-1], self.pack(extreme))
        matrix[-1, -1] = np.trace(extreme).real
        rows = (np.linalg.cholesky(primal[1]).mT @ self.forms @ np.linalg.cholesky(inverses[1])).reshape(
            size - n - 1, -1
        )
        matrix[n:-1, n:-1] += rows @ rows.T
        matrix[range(3 * n, size - 1), range(3 * n, size - 1)] += (primal[2] * inverses[2]).ravel()
        matrix[range(size), range(size)] *= 1 + 1e-12
        return matrix


def choose_matrix_multipliers(costs: Array, nodes: Array, basis: Array, forms: Array) -> MatrixMultipliers | None:
    """Return Y, Z, Q and w >= 0 that about maximise tr Y + ν − w₀, or None if the maximum is not positive.

    The constraints are Y + ξZ + ξ²Q ⪯ diag(`costs`[g]) for each ξ = `nodes`[g], with νI added on the left for the
    last, and `compute_model_form(basis, Z, Q)` + Σ wₖ `forms`[k] ⪰ 0. `forms` have norms of at most 1, and the first is
    the unit matrix of the constant.
    """
    program = _Program(costs, nodes, basis, forms)
    start = np.array([costs.min() - 2, 0, 1])[:, None, None] * program.identity
    variables = np.concatenate([program.pack(start), [1], np.full(len(forms) - 1, 0.5 / len(forms)), [0]])
    primal: list[Array] = []
    try:
        for _ in range(MAX_ITERATIONS):
            slacks = [offset + part for offset, part in zip(program.offsets, program.apply(variables), strict=True)]
            factors = [np.linalg.inv(np.linalg.cholesky(slack)) for slack in slacks]
            inverses = [conjugate_transpose(factor) @ factor for factor in factors]
            primal = primal or [inverse * (2 / len(nodes)) for inverse in inverses]
            value, gap = (
                program.objective @ variables,
                sum(np.vdot(x, s).real for x, s in zip(primal, slacks, strict=True)),
            )
            residual = np.abs(program.objective + program.apply_adjoint(primal)).max()
            if value > AMPLE_VALUE or (
                residual < FEASIBILITY_TOLERANCE and value > SUFFICIENT_FRACTION * (value + gap)
            ):
                break
            if residual < FEASIBILITY_TOLERANCE and value + gap < 0:
                return None
            schur = linalg.cho_factor(program.compute_schur_complement(primal, inverses), check_finite=False)
            primal_factors = [np.linalg.inv(np.linalg.cholesky(x)) for x in primal]
            targets = [np.zeros_like(x) for x in primal]
            for is_corrector in (False, True):
                step = linalg.cho_solve(schur, program.objective + program.apply_adjoint(targets), check_finite=False)
                slack_steps = program.apply(step)
                parts = list(zip(targets, primal, slack_steps, inverses, strict=True))
                primal_steps = [target - x - symmetrize(x @ ds @ inverse) for target, x, ds, inverse in parts]
                lengths = _compute_step_length(primal_factors, primal_steps), _compute_step_length(factors, slack_steps)
                if not is_corrector:
                    barrier = max((1 - min(lengths)) ** 2, 0.05) * gap / sum(x.shape[0] * x.shape[1] for x in primal)
                    corrections = zip(primal_steps, slack_steps, inverses, strict=True)
                    targets = [barrier * inverse - symmetrize(dx @ ds @ inverse) for dx, ds, inverse in corrections]
            primal = [x + lengths[0] * dx for x, dx in zip(primal, primal_steps, strict=True)]
            variables = variables + lengths[1] * step
    except np.linalg.LinAlgError:
        pass  # rounding has ended the progress, and the last iterate may still do
    return program.unpack(variables) if program.objective @ variables > 0 else None
