"""What the parts of `Fit` share: the estimate, lazy attributes, and the checks that come before any inference."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from math import log
from typing import TYPE_CHECKING, Any

from conegauss.data.sample import Sample
from conegauss.errors import Argument, ConegaussError, InputError, UnavailableError
from conegauss.inference.analysis import Analysis
from conegauss.results.estimates import Estimate
from conegauss.utils.arrays import Array
from conegauss.utils.labels import format_list

if TYPE_CHECKING:
    lazy_attribute = cached_property
else:

    class lazy_attribute(cached_property):
        """A cached property that raises its errors as UnavailableError, so that `hasattr` and `inspect` work."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            try:
                return super().__get__(instance, owner)
            except UnavailableError:
                raise
            except ConegaussError as error:
                fields = {name: getattr(error, name) for name in ("variables", "constraints", "parameters")}
                raise UnavailableError(error.message, **fields) from error


class FitBase:
    parameters: Array
    # A fit from a stack of data sets is created with its plain attributes and this, and no estimate yet.
    _build_estimate: Callable[[], Estimate]

    @cached_property
    def _estimate(self) -> Estimate:
        return self._build_estimate()

    @cached_property
    def _sample(self) -> Sample:
        return self._estimate.sample

    @lazy_attribute
    def _analysis(self) -> Analysis:
        return Analysis(self._estimate.minimum)

    def _get_row_count(self, purpose: str) -> float:
        if self._sample.n is None:
            raise UnavailableError(
                t"{purpose} needs the number of samples; pass {Argument('n')} along with {Argument('cov')}"
            )
        return self._sample.n

    def _get_analysis(self, subject: str) -> Analysis:
        """Return the analysis if the estimate supports inference. `subject`, with its verb, is what is asked for."""
        self._get_row_count("inference")
        self._estimate.check_asymptotic_normality(subject)
        return self._analysis

    def _check_mean_estimated(self) -> None:
        if not self._sample.estimates_mean:
            raise InputError(t"no mean was estimated; pass data, and {Argument('design')} for a regression")

    def _check_interior(self, subject: str) -> None:
        if names := self._estimate.minimum.active.names:
            raise UnavailableError(
                f"{subject} withheld: the estimate is on the boundary, where the usual theory fails (active: "
                f"{format_list(names)}). State known ones as equalities, or use profile intervals or cg.bootstrap",
                constraints=names,
            )


def convert_restricted_objective(value: float, n: float, dimension: int) -> float:
    """Return the REML objective of `n` complete rows, from the `value` of L for n − 1 centred ones."""
    return (1 - 1 / n) * value + dimension * log(n) / n


def build_frame(columns: Mapping[str, Any], index: Iterable[str], index_name: str) -> Any:
    import pandas as pd

    # R cannot read pandas's Arrow strings.
    return pd.DataFrame(columns, pd.Index(list(index), object, name=index_name))
