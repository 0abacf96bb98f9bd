"""The unknowns that expressions start from: the covariance, and auxiliary scalars."""

from collections.abc import Hashable, Iterator, Sequence
from numbers import Number
from typing import Any

import numpy as np

from conegauss.constraints.expression import Expression
from conegauss.constraints.sources import CovarianceSource, ScalarSource
from conegauss.errors import InputError
from conegauss.utils.labels import Labels, format_list


class Covariance(Expression):
    """The argument of `constraints=` and `penalty=`. A key among `group_labels` selects that group's matrix."""

    def __init__(
        self, labels: Labels, is_complex: bool, group_labels: Sequence[Hashable] = (), expands_products: bool = False
    ) -> None:
        self.group_labels, self._is_real, self._expands_products = group_labels, not is_complex, expands_products
        self._groups: dict[int, Expression] = {}
        vars(self).update(vars(self._make_matrix(labels, None, "C")))

    def _make_matrix(self, labels: Labels, group: int | None, text: str) -> Expression:
        source = CovarianceSource(self._is_real, group, self._expands_products)
        return Expression.from_source(source, (len(labels),) * 2, labels, text, (labels, labels))

    def __getitem__(self, key: Any) -> Expression:
        if (group := self._find_group(key)) is None:
            return super().__getitem__(key)
        if group not in self._groups:
            self._groups[group] = self._make_matrix(self.labels, group, f"C[{self.group_labels[group]!r}]")
        return self._groups[group]

    def __iter__(self) -> Iterator[Expression]:
        return (Expression.__getitem__(self, index) for index in range(len(self)))

    def _find_group(self, key: Any) -> int | None:
        """Return the index of the group that `key` names, as its label or as text; None if it indexes the matrix."""
        if not self.group_labels or isinstance(key, tuple | slice) or not isinstance(key, Hashable):
            return None
        labels: Sequence[Hashable] = list(map(str, self.group_labels)) if isinstance(key, str) else self.group_labels
        if key in labels:
            return labels.index(key)
        is_numeric_label = isinstance(key, Number | np.bool_) and any(isinstance(label, Number) for label in labels)
        if is_numeric_label or (isinstance(key, str) and key not in self.labels):
            raise InputError(
                f"C[{key!r}] names no group; the groups are {format_list(map(repr, self.group_labels))}, and "
                "a row of every group's matrix is C[i, :]"
            )
        return None


class Scalar(Expression):
    """A real auxiliary unknown, for use in `constraints=` and `penalty=`. Its estimate is `fit.auxiliary[name]`.

    Parameters
    ----------
    name : str
        Scalars of one name are the same unknown.

    Examples
    --------
    >>> t = cg.Scalar("variance")
    >>> fit = cg.fit(cov=np.diag([1.0, 3.0]), constraints=lambda C: [C.diagonal() == t])
    >>> round(fit.auxiliary["variance"], 6)
    2.0
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(f"the name of a Scalar must be a nonempty string, not {name!r}")
        vars(self).update(vars(Expression.from_source(ScalarSource(name), (), (), name, ())))
