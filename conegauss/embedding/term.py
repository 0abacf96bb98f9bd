"""The likelihood as a convex term, and what can be said of it after the user's solve."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from conegauss.approximations import Approximation, Rational, Whitening
from conegauss.approximations.rational import DEFAULT_LOWER
from conegauss.approximations.target import INFLECTION, LAST_SLOPE, f, slope
from conegauss.data.sample import Sample, read_sample
from conegauss.embedding.arguments import MatrixArgument, read_matrix_argument
from conegauss.embedding.libraries import Cvxpy, check_numeric
from conegauss.embedding.linking import build_link, compute_factors, estimate_unknown_sizes
from conegauss.errors import Argument, InputError, UnavailableError
from conegauss.ir.triangles import hermitian_dual, smat, to_real_form, triangle_size
from conegauss.utils.arrays import Array, as_hermitian, symmetrize
from conegauss.utils.labels import align_square_frame, match_labels
from conegauss.utils.limits import check_memory

# The error in the gradient of L, per relative change in Σ, up to which a majoriser counts as exact.
GRADIENT_TOLERANCE = 1e-5
# Measured, with the copies that the three libraries and a solver make.
BYTES_PER_COEFFICIENT = 600
# From this many parameter entries CVXPY uses its COO compiler, which is several times as fast for the link.
MIN_PARAMETER_SIZE = 1000


class Term:
    """A convex stand-in for L = log det Σ + tr(Σ⁻¹S) in a user's model, as `embed` returns it.

    The properties describe the point at which the user's latest solve ended.

    Attributes
    ----------
    objective : expression
        Stands for L, constant included, wherever it is minimised under `constraints`.
    constraints : list
        To be added to the user's problem. In Fusion they are already in the model.
    approximation : Rational or Segments
        The approximation, with its lower end filled in.

    Examples
    --------
    >>> import cvxpy as cp
    >>> term = cg.embed(cp.Variable((2, 2), symmetric=True), cov=[[2, 1], [1, 3]])
    >>> _ = cp.Problem(cp.Minimize(term.objective), term.constraints).solve("CLARABEL")
    >>> term.exact, round(term.true_objective, 4)
    (True, 3.6094)
    """

    def __init__(
        self,
        matrix: MatrixArgument,
        sample: Sample,
        approximation: Approximation,
        around: Any,
        sizes: Array,
        updatable: bool,
    ) -> None:
        self._library, self._labels = matrix.library, matrix.labels or sample.labels
        self._is_complex = sample.is_complex or len(matrix.affine.parts) == 2
        self._whitening = whitening = self._create_whitening(sample)
        self._weight = sample.dimension / whitening.order
        self._around = None if around is None else self._whiten_around(around)
        lower = DEFAULT_LOWER if self._around is None else min(DEFAULT_LOWER, np.linalg.eigvalsh(self._around)[0] / 2)
        self.approximation = approximation.resolve_lower(lower)
        form = self.approximation.lift(whitening.order, self._around).standard_form()
        check_memory(
            BYTES_PER_COEFFICIENT * (form.A.nnz + whitening.order**3 / 2),
            f"embedding a {sample.dimension} x {sample.dimension} matrix with {self.approximation!r}",
            "use cg.likelihood_loss and cg.solve",
        )
        # A solver's equilibration cannot bridge the whole ratio between the user's unknowns and X, which is about 1.
        # So the new unknowns are measured in a unit between the two.
        self._unit = float(np.exp(np.log(sizes).mean() / 2))
        cost, constant = self._weight * form.c / self._unit, self._weight * (form.constant + whitening.log_det)
        form = replace(form, A=form.A / self._unit, c=cost, constant=constant)
        self._unknowns, self.objective, self.constraints = self._library.lower_form(
            form, triangle_size(whitening.order)
        )

        self._deviations, self._initial_log_det = np.linalg.norm(whitening.root, axis=1), whitening.log_det
        factors = compute_factors(whitening, self._deviations)
        if isinstance(self._library, Cvxpy):
            self.objective = self._library.mark_convex(self.objective)
        self._parameter: Any = None
        if updatable:
            factors = self._add_parameter(factors.shape[1])
        self.constraints += build_link(
            self._library, matrix.affine, self._unknowns, self._unit, factors, self._deviations, sizes
        )
        self.constraints += matrix.constraints

    def _create_whitening(self, sample: Sample) -> Whitening:
        covariance = sample.regular_covariance("embedding", "use cg.likelihood_loss and cg.solve, or cg.fit")
        order = match_labels(sample.labels, self._labels, "the data")
        covariance = covariance[np.ix_(order, order)]
        return Whitening(to_real_form(covariance) if self._is_complex else covariance)

    def _whiten_around(self, around: Any) -> Array:
        name, shape = Argument("around"), (len(self._labels),) * 2
        point = as_hermitian(align_square_frame(around, self._labels, "around"), "around")
        if point.shape != shape:
            raise InputError(t"{name} has shape {point.shape}, but the matrix has shape {shape}")
        if point.imag.any() and not self._is_complex:
            raise InputError(t"{name} is complex, but the matrix and the data are real; pass a real covariance")
        whitened = self._whitening.whiten(to_real_form(point) if self._is_complex else point.real)
        if np.linalg.eigvalsh(whitened)[0] <= 0:
            raise InputError(t"{name} must be positive definite; pass term.covariance from an earlier solve, or S")
        return whitened

    def _add_parameter(self, factor_size: int) -> Any:
        """Create the one CVXPY parameter that holds everything that depends on the data; return its two factors."""
        import cvxpy

        self._parameter = cvxpy.Parameter(max(2 * factor_size + 1, MIN_PARAMETER_SIZE), name="conegauss_data")
        self._assign_parameter()
        # Through a variable, so that the objective may be multiplied by the user's own parameters.
        change = cvxpy.Variable()
        self.objective += change
        self.constraints.append(change == self._parameter[2 * factor_size])
        return self._parameter[:factor_size], self._parameter[factor_size : 2 * factor_size]

    def _assign_parameter(self) -> None:
        change = self._weight * (self._whitening.log_det - self._initial_log_det)
        values = np.append(compute_factors(self._whitening, self._deviations), change)
        self._parameter.value = np.pad(values, (0, self._parameter.size - len(values)))

    def update(self, data: Any = None, *, cov: Any = None, assume_centered: bool = False) -> None:
        """Replace the data of an `updatable` term. The same `Problem` then solves again without being compiled again.

        Parameters
        ----------
        data, cov, assume_centered
            As for `embed`, with the same variables. Their units should be about those of the first data.
        """
        if self._parameter is None:
            raise InputError(t"this term cannot take new data; create it with {Argument('updatable', 'True')}")
        check_numeric(data=data, cov=cov)
        sample = read_sample(data, cov=cov, assume_centered=assume_centered)
        if sample.dimension != len(self._labels) or (sample.is_complex and not self._is_complex):
            kind = "complex" if self._is_complex else "real"
            raise InputError(f"the term takes {kind} data of {len(self._labels)} variables; call cg.embed again")
        self._whitening = self._create_whitening(sample)
        self._assign_parameter()
        self._unknowns.variables()[0].value = None

    def _get_whitened(self) -> Array:
        if (x := self._library.get_value(self._unknowns)) is None:
            raise UnavailableError(
                "the model has no solution yet: solve it first, with term.constraints. If it is "
                f"infeasible, {self.approximation.lower_end_setting} may be the cause, by requiring "
                f"Σ ⪰ {self.approximation.domain[0]:g} S; lower it"
            )
        return smat(x / self._unit)

    @property
    def covariance(self) -> Array:
        """Σ as an array, which `around=` accepts."""
        covariance = self._whitening.root @ self._get_whitened() @ self._whitening.root.T
        return symmetrize(hermitian_dual(covariance) / 2 if self._is_complex else covariance)

    @property
    def whitened_range(self) -> tuple[float, float]:
        """The least and greatest eigenvalue of S⁻¹Σ."""
        values = np.linalg.eigvalsh(self._get_whitened())
        return float(values[0]), float(values[-1])

    @property
    def true_objective(self) -> float:
        """The exact L at `covariance`."""
        values = np.linalg.eigvalsh(self._get_whitened())
        return self._weight * (self._whitening.log_det + float(f(values).sum())) if values[0] > 0 else np.inf

    @property
    def exact(self) -> bool:
        """Whether the term had the value and the gradient of L, to within the approximation's own error.

        If so, and the user's solver converged, the point is stationary for the model with the exact L.
        """
        return self.caveat is None

    @property
    def caveat(self) -> str | None:
        """Why the term was not exact, and the remedy; None if it was."""
        values, vectors = np.linalg.eigh(whitened := self._get_whitened())
        if self.approximation.is_lower_end_active(values[0]):
            return (
                f"{self.approximation.lower_end_setting} holds the estimate back, by requiring "
                f"Σ ⪰ {self.approximation.domain[0]:g} S; embed again with a smaller lower end"
            )
        error = _compute_concave_gradient(whitened)
        error -= 0 if self._around is None else _compute_concave_gradient(self._around)
        root = vectors * np.sqrt(values)
        if np.linalg.norm(root.T @ error @ root, 2) > GRADIENT_TOLERANCE:
            return (
                f"the estimate reaches {values[-1]:.3g} S, and the term overstates L there; use cg.likelihood_loss "
                "and cg.solve, or embed again with around=term.covariance and solve, until the term is exact"
            )
        return None

    def __repr__(self) -> str:
        is_solved = self._library.get_value(self._unknowns) is not None
        state = self.caveat or "exact at the solution" if is_solved else "not solved"
        return f"<likelihood term, {self.approximation!r}: {state}>"


def _compute_concave_gradient(whitened: Array) -> Array:
    """Return the gradient of f less its affine continuation."""
    values, vectors = np.linalg.eigh(whitened)
    return (vectors * (slope(np.maximum(values, INFLECTION)) - LAST_SLOPE)) @ vectors.T


def embed(
    matrix: Any,
    data: Any = None,
    *,
    cov: Any = None,
    n: int | None = None,
    labels: Iterable[object] | None = None,
    assume_centered: bool = False,
    approximation: Approximation | None = None,
    around: Any = None,
    updatable: bool = False,
) -> Term:
    """Return L = log det Σ + tr(Σ⁻¹S) as a convex term in Σ = `matrix`, for a CVXPY, PICOS or Fusion model.

    The term follows L while Σ ⪯ 2S, and lies above it beyond. For the exact L in CVXPY, use `likelihood_loss`.

    Parameters
    ----------
    matrix : expression or Variable
        Affine, and symmetric or Hermitian. In Fusion a Hermitian matrix is a pair (real part, imaginary part).
    data, cov, n, labels, assume_centered
        As for `fit`. The data must be complete, and S nonsingular.
    approximation : Rational or Segments, optional
        By default `Rational()`, which here requires Σ ⪰ 0.01 S.
    around : array of shape (d, d), optional
        A covariance at which the term is to touch L. Solving again around each solution descends to a stationary
        point.
    updatable : bool
        In CVXPY, hold the data in a `Parameter`, so that `Term.update` can replace them. The first compilation then
        takes a little longer.

    Returns
    -------
    Term
        Minimise its `objective` under its `constraints`.

    Raises
    ------
    InputError
        If the matrix or the data are not of this kind, or the model would exceed the memory limit.

    Examples
    --------
    >>> import cvxpy as cp
    >>> C = cp.Variable((2, 2), symmetric=True)
    >>> term = cg.embed(C, cov=[[2, 1], [1, 3]])
    >>> _ = cp.Problem(cp.Minimize(term.objective), [*term.constraints, C[0, 0] == C[1, 1]]).solve("CLARABEL")
    >>> C.value.round(3)
    array([[2.5, 1. ],
           [1. , 2.5]])
    """
    check_numeric(data=data, cov=cov, around=around)
    sample = read_sample(data, cov=cov, n=n, labels=labels, assume_centered=assume_centered)
    approximation = Rational() if approximation is None else approximation
    if not isinstance(approximation, Approximation):
        raise InputError(f"approximation must be cg.Rational() or cg.Segments(), not {approximation!r}")
    argument = read_matrix_argument(matrix, sample)
    if updatable and not isinstance(argument.library, Cvxpy):
        raise InputError(t"{Argument('updatable', 'True')} needs CVXPY; in PICOS or Fusion, embed again in a new model")
    order = match_labels(sample.labels, argument.labels or sample.labels, "the data")
    return Term(
        argument,
        sample,
        approximation,
        around,
        estimate_unknown_sizes(argument.affine, sample.variances[order]),
        updatable,
    )
