"""The user's constraints and penalty, as returned by their functions, and the choice of the solver for them."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from conegauss.constraints.canonicalization import CanonicalConstraint
from conegauss.constraints.expression import Constraint, Expression
from conegauss.constraints.norms import SpectralBound
from conegauss.constraints.penalties import Penalty, as_penalty
from conegauss.constraints.sources import CovarianceSource
from conegauss.constraints.variables import Covariance
from conegauss.errors import InputError
from conegauss.ir import Cone
from conegauss.structures import CovarianceModel
from conegauss.structures.entries import EntryModel

type Constraints = Callable[[Expression], Any] | None
type PenaltyFunction = Callable[[Expression], Any] | None
EXAMPLES = {
    "constraints": "constraints=lambda C: [C[0, 1] >= 0.2]",
    "penalty": "penalty=lambda C: abs(weights * C).sum()",
}
# An entry model with more parameters than this forms no Hessian.
MAX_DENSE_ENTRY_PARAMETERS = 300
# Dense rows are faster than operators up to this many rows times parameters: of all constraints, and of curved cones.
MAX_DENSE_COEFFICIENTS, MAX_DENSE_CONE_COEFFICIENTS = 2_000_000, 10_000
# Dense rows are tried after a failure of the operators up to this many parameters, and coefficients of curved cones.
MAX_FALLBACK_PARAMETERS, MAX_FALLBACK_CONE_COEFFICIENTS = 700, 50_000


class Specification(NamedTuple):
    """`implied` are the constraints on θ of the other parts of an intersection."""

    constraints: tuple[Constraint, ...] = ()
    penalty: Penalty | None = None
    implied: tuple[CanonicalConstraint, ...] = ()

    def has_rows(self, model: CovarianceModel) -> bool:
        """Return whether the problem is one of affine rows over θ in cones, as the dense solver requires."""
        sources = (source for c in self.constraints for operand in c.operands for source in operand.sources)
        is_affine = (
            model.is_affine and model.row_index is None and all(isinstance(s, CovarianceSource) for s in sources)
        )
        return self.penalty is None and (is_affine or not self.constraints)

    def is_large(self, model: CovarianceModel) -> bool:
        """Return whether operators are faster than dense rows."""
        if isinstance(model, EntryModel) and model.parameter_count > MAX_DENSE_ENTRY_PARAMETERS:
            return bool(self.constraints or self.implied)
        return self._exceeds_dense_limits(model, MAX_DENSE_CONE_COEFFICIENTS)

    def can_fall_back_to_rows(self, model: CovarianceModel) -> bool:
        """Return whether dense rows are affordable, although operators are faster."""
        is_small = self.has_rows(model) and model.parameter_count <= MAX_FALLBACK_PARAMETERS
        return is_small and not self._exceeds_dense_limits(model, MAX_FALLBACK_CONE_COEFFICIENTS)

    def _exceeds_dense_limits(self, model: CovarianceModel, max_cone_coefficients: int) -> bool:
        counts = [(c.cone, _count_rows(c) * (1 + model.is_complex)) for c in self.constraints]
        cone_rows = sum(count * (1 + model.is_complex) // 2 for cone, count in counts if cone is Cone.PSD)
        rows = sum(count for _, count in counts) + sum(len(c.offset) for c in self.implied)
        size = model.parameter_count
        return rows * size > MAX_DENSE_COEFFICIENTS or cone_rows * size > max_cone_coefficients


def _count_rows(constraint: Constraint) -> int:
    is_spectral = isinstance(constraint, SpectralBound)
    return sum(constraint.operands[0].shape) ** 2 if is_spectral else constraint.expression.constant.size


def _call(function: Any, name: str, covariance: Expression) -> list[Any]:
    """Return the items that the argument `name` gives for the symbolic `covariance`."""
    if function is None or (isinstance(function, list | tuple) and not function):
        return []
    if not callable(function):
        raise InputError(f"{name} must be a function of the covariance, as in {EXAMPLES[name]}")
    try:
        items = function(covariance)
        is_single = isinstance(items, Expression | Penalty | str) or not isinstance(items, Iterable)
        return [items] if is_single else list(items)
    except InputError:
        raise
    except (TypeError, AttributeError, ValueError, IndexError) as error:
        raise InputError(f"the {name} could not be built ({error}); follow the example {EXAMPLES[name]}") from error


def build_specification(constraints: Constraints, penalty: PenaltyFunction, covariance: Covariance) -> Specification:
    items = _call(constraints, "constraints", covariance)
    for index, item in enumerate(items):
        if not isinstance(item, Constraint):
            raise InputError(
                f"constraint {index} is {item!r:.60}, not a comparison that involves the covariance; "
                f"return a flat list, as in {EXAMPLES['constraints']}"
            )
    total = _build_penalty(penalty, covariance)
    return Specification(tuple(items), total if total.terms or total.constant else None)


def _build_penalty(penalty: PenaltyFunction, covariance: Expression) -> Penalty:
    """Return what `penalty` gives, or the sum of the list that it gives."""
    terms = _call(penalty, "penalty", covariance)
    for term in terms:
        if isinstance(term, Constraint) or term is None:
            raise InputError(
                f"the penalty is {term!r:.60}, not a convex function; follow the example {EXAMPLES['penalty']}"
            )
    return as_penalty(sum(map(as_penalty, terms)))


def scale_penalty(penalty: PenaltyFunction, weight: float) -> PenaltyFunction:
    return None if penalty is None else lambda covariance: weight * _build_penalty(penalty, covariance)
