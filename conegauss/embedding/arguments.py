"""The validation of a user's matrix expression against the data, for `embed` and `likelihood_loss`."""

from typing import Any, NamedTuple

import numpy as np

from conegauss.data.sample import Sample
from conegauss.embedding.libraries import AffineMatrix, Library, detect_library
from conegauss.embedding.structured import Variable
from conegauss.errors import InputError
from conegauss.utils.arrays import as_hermitian
from conegauss.utils.labels import Labels


class MatrixArgument(NamedTuple):
    """A symmetric or Hermitian affine `expression`. The last two fields are those of a `Variable`, if it was one."""

    library: Library
    expression: Any
    affine: AffineMatrix
    labels: Labels | None
    constraints: list[Any]


def read_matrix_argument(matrix: Any, sample: Sample) -> MatrixArgument:
    is_variable = isinstance(matrix, Variable)
    library = detect_library(expression := matrix.matrix if is_variable else matrix)
    affine = library.read_matrix(expression, sample.dimension)
    try:
        as_hermitian(np.array([affine.constant, affine.constant + affine.linear]), "the matrix", stack=True)
    except InputError:
        raise InputError(
            "the matrix is not symmetric (or Hermitian) for every value of its variables; declare them "
            "symmetric (in Fusion, Domain.inPSDCone), or pass the mean of the matrix and its transpose"
        ) from None
    if not is_variable:
        return MatrixArgument(library, expression, affine, None, [])
    if sample.is_complex and len(affine.parts) == 1:
        raise InputError(
            "the data are complex, but the variable is real; create it with cg.variable(structure, S), "
            "S being the complex sample covariance"
        )
    return MatrixArgument(library, expression, affine, matrix.labels, matrix.constraints)
