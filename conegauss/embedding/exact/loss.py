"""The likelihood as a CVXPY expression."""

from collections.abc import Iterable
from typing import Any

from conegauss.data.sample import read_sample
from conegauss.embedding.arguments import read_matrix_argument
from conegauss.embedding.libraries import Cvxpy, check_numeric
from conegauss.errors import InputError
from conegauss.utils.labels import match_labels


def likelihood_loss(
    matrix: Any,
    data: Any = None,
    *,
    cov: Any = None,
    n: int | None = None,
    labels: Iterable[object] | None = None,
    assume_centered: bool = False,
    design: Any = None,
    reml: bool = False,
) -> Any:
    """Return the exact L = log det Σ + tr(Σ⁻¹S) as a CVXPY expression in Σ = `matrix`, for `solve` to minimise.

    Parameters
    ----------
    matrix : CVXPY expression or Variable
        Affine, and symmetric or Hermitian. The constraints of a `Variable` come with it.
    data, cov, n, labels, assume_centered, design, reml
        As for `fit`. S may be singular, and the data may be complex or have missing values.

    Returns
    -------
    cvxpy.Expression
        A scalar with the value of `Fit.objective`, infinite unless Σ is positive definite. It is not convex, so
        `Problem.solve` refuses it.

    Raises
    ------
    InputError
        If the data are invalid, or the matrix is not of this kind.

    Examples
    --------
    >>> import cvxpy as cp
    >>> C = cp.Variable((2, 2), symmetric=True, value=np.eye(2))
    >>> float(cg.likelihood_loss(C, cov=[[2, 1], [1, 3]]).value)
    5.0
    """
    check_numeric(data=data, cov=cov, design=design)
    sample = read_sample(data, cov=cov, n=n, labels=labels, assume_centered=assume_centered, design=design, reml=reml)
    argument = read_matrix_argument(matrix, sample)
    if not isinstance(argument.library, Cvxpy):
        raise InputError("likelihood_loss takes a CVXPY expression; in PICOS or Fusion, use cg.embed")
    from conegauss.embedding.exact.atom import LikelihoodLoss

    order, expression = match_labels(argument.labels, sample.labels, "the variable"), argument.expression
    return LikelihoodLoss(
        expression if order == sorted(order) else expression[order][:, order], sample, argument.constraints
    )
