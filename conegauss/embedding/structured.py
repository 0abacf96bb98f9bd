"""A matrix with a given structure, as an expression in a user's model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from conegauss.constraints.constrained_model import build_constrained_model
from conegauss.data.sample import read_sample
from conegauss.embedding.libraries import get_library
from conegauss.errors import InputError, UnavailableError
from conegauss.ir import Program
from conegauss.structures import DataLayout, Structure
from conegauss.utils.arrays import Array, as_count, as_numeric_array
from conegauss.utils.labels import Labels
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import split_complex


@dataclass(frozen=True, eq=False)
class Variable:
    """A structured matrix in a user's model, as `variable` returns it.

    Attributes
    ----------
    matrix, parameters : expression
        Σ and its parameters.
    constraints : list
        What completes the structure, such as a tree's nonnegative edges or the second part of `a & b`, but not
        Σ ⪰ 0. `embed` and `likelihood_loss` include them when they are given the `Variable` itself.
    labels, parameter_names : tuple of str

    Examples
    --------
    >>> import cvxpy as cp
    >>> isinstance(cg.variable(cg.Toeplitz(), 3).matrix, cp.Expression)
    True
    """

    matrix: Any = field(repr=False)
    parameters: Any = field(repr=False)
    constraints: list[Any] = field(repr=False)
    labels: Labels
    parameter_names: Labels
    _get_parameter_values: Callable[[], Array | None] = field(repr=False)

    @property
    def parameter_values(self) -> Array:
        """The parameters after the latest solve. Fusion cannot evaluate an expression by itself."""
        if (values := self._get_parameter_values()) is None:
            raise UnavailableError("the model has no solution yet; solve it first")
        return values


def variable(
    structure: Structure, like: Any, library: Any = "cvxpy", *, labels: Iterable[object] | None = None
) -> Variable:
    """Create a matrix with an affine `structure` in a CVXPY, PICOS or Fusion model.

    Parameters
    ----------
    structure : Structure
    like : int, or array or frame of shape (d, d)
        The dimension, or better a covariance matrix. The unknowns are then scaled to its units, and the matrix is
        Hermitian if it is complex.
    library : "cvxpy", "picos" or a Fusion Model
    labels : sequence, optional
        The names of the variables; by default those of `like`, if it is a frame.

    Returns
    -------
    Variable

    Examples
    --------
    >>> import cvxpy as cp
    >>> C = cg.variable(cg.Toeplitz(), 2)
    >>> _ = cg.solve(cp.Problem(cp.Minimize(cg.likelihood_loss(C, cov=[[2, 1], [1, 3]]))))
    >>> C.parameter_values.round(6)
    array([2.5, 1. ])
    """
    host = get_library(library)
    sample = read_sample(cov=_as_covariance(like), labels=labels)
    constrained = build_constrained_model(structure, None, DataLayout(sample.labels, sample.is_complex))
    model = constrained.affine_model
    if not model.parameter_count:
        raise InputError(f"{structure!r} has no free parameter here; use the constant matrix itself")
    scales = model.compute_scales(sample.variances)
    blocks = tuple(block for block, _ in constrained.scale_blocks(scales))
    unknowns, _, constraints = host.lower_form(
        Program(np.zeros(model.parameter_count), blocks).standard_form(), model.parameter_count
    )

    unscale = sparse.diags_array(scales, format="csr")
    basis, offset = model.basis @ unscale, model.offset.ravel()
    offsets = [offset.real, offset.imag][: 1 + sample.is_complex]
    parts = [
        host.apply(part, unknowns, constant) for part, constant in zip(split_complex(basis), offsets, strict=False)
    ]
    reported = constrained.reported_model
    to_reported, origin = unscale, None
    if reported is not model:
        to_reported, origin = (
            split_complex(reported.linearize(scales).basis_left_inverse @ basis)[0],
            constrained.get_reported_parameters(np.zeros(model.parameter_count)),
        )
    matrix, parameters = host.make_matrix(parts, sample.dimension), host.apply(to_reported, unknowns, origin)

    def get_parameter_values() -> Array | None:
        values = host.get_value(unknowns)
        return None if values is None else constrained.get_reported_parameters(scales * values)

    return Variable(matrix, parameters, constraints, sample.labels, reported.parameter_names, get_parameter_values)


def _as_covariance(like: Any) -> Any:
    if np.isscalar(like):
        dimension = as_count(like, "the dimension", 1)
        check_memory(200.0 * dimension**2, f"a {dimension} x {dimension} variable", "check the dimension")
        return np.eye(dimension)
    shape = as_numeric_array(like, "like", allow_nan=True).shape
    if len(shape) != 2 or shape[0] != shape[1]:
        raise InputError(f"like has shape {shape}; pass the number of variables, or a covariance matrix in their units")
    return like
