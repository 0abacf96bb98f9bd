"""The result of a fit: the estimate, its certificate, predictions, summaries and comparisons."""

from conegauss.results.certificate import Certificate
from conegauss.results.comparison import compare
from conegauss.results.estimates import LocalMinimum
from conegauss.results.fit import Fit
from conegauss.results.nested_tests import anova

__all__ = ["Certificate", "Fit", "LocalMinimum", "anova", "compare"]
