"""Likelihood-ratio tests between nested fits."""

from itertools import pairwise
from typing import Any

import numpy as np

from conegauss.errors import Argument, InputError
from conegauss.inference.likelihood_ratio import Misfit, compute_scaling
from conegauss.inference.nesting import contains_design, project_onto_model
from conegauss.inference.rows import get_mean_design
from conegauss.ir import Cone
from conegauss.results.base import build_frame
from conegauss.results.comparison import check_comparable, have_same_mean
from conegauss.results.fit import Fit
from conegauss.results.operators import OperatorEstimate
from conegauss.results.verification import ConstraintCheck
from conegauss.utils.labels import format_list

# A deviance below this shows that the larger fit missed its maximum.
MIN_DEVIANCE = -1e-4
# The relative violation of a constraint that the smaller fit may have: in an affine model, and in a nonlinear one.
AFFINE_VIOLATION, NONLINEAR_VIOLATION = 1e-6, 1e-3
# The smaller fit is on a boundary if this fraction of a step away from the larger fit violates a constraint.
EXTRAPOLATION, BOUNDARY_VIOLATION = 0.02, 1e-9
NOT_NESTED = "these fits are not nested: {}. Compare them by AIC with cg.compare"


def anova(*fits: Fit) -> Any:
    """Test each fit against the next larger one by their likelihood ratio.

    Parameters
    ----------
    *fits : Fit
        Two or more nested fits of the same data, in any order. They may differ in the covariance, and unless they are
        REML fits, in the mean. If they are robust, the statistic is scaled (Satorra and Bentler 2001).

    Returns
    -------
    pandas.DataFrame
        One row for each test: `chi_square`, `df`, `p_value`, and a `note` that says when the chi-square distribution
        does not hold, as on a boundary.

    Raises
    ------
    InputError
        If the data differ, REML fits have different means, or the models are not nested.

    Examples
    --------
    >>> options = {"cov": [[2, 1, 0.2], [1, 2, 1], [0.2, 1, 2]], "n": 50}
    >>> small, large = (cg.fit(structure=s, **options) for s in (cg.CompoundSymmetry(), cg.Toeplitz()))
    >>> cg.anova(small, large)[["chi_square", "df", "p_value"]].round(4).to_numpy().tolist()
    [[12.6358, 1.0, 0.0004]]
    """
    if len(fits) < 2 or not all(isinstance(fit, Fit) for fit in fits):
        raise InputError("anova takes two or more results of cg.fit, as in cg.anova(small, large)")
    for fit in fits:
        fit._get_analysis("the likelihood-ratio test is")
        check_comparable(fits[0], fit)
        if fit.robust != fits[0].robust:
            raise InputError(t"only some of these fits have {Argument('robust', 'True')}; fit all of them one way")
    pairs = list(pairwise(sorted(fits, key=lambda fit: fit.parameter_count)))
    rows = [_test_pair(smaller, larger) for smaller, larger in pairs]
    columns = dict(zip(("chi_square", "df", "p_value", "note"), map(list, zip(*rows, strict=True)), strict=True))
    names = [" against ".join(f"{fit.structure!r} [{fit.parameter_count}]" for fit in pair) for pair in pairs]
    return build_frame(columns, names, "test").astype({"note": object})


def _test_pair(smaller: Fit, larger: Fit) -> tuple[float, int, float, str]:
    if not (df := larger.parameter_count - smaller.parameter_count):
        raise InputError(NOT_NESTED.format(f"both have {larger.parameter_count} parameters"))
    notes = _check_nesting(smaller, larger)
    if (deviance := 2 * (larger.log_likelihood - smaller.log_likelihood)) < MIN_DEVIANCE:
        raise InputError(
            t"the larger model has the lower likelihood, so either the fits are not nested or it missed its maximum; "
            t"refit it with more {Argument('starts')}"
        )
    scaling = compute_scaling(smaller._analysis, larger._analysis, df) if larger.robust else 1.0
    return *Misfit(max(deviance, 0.0), df, scaling).to_test(), "; ".join(notes)


def _check_nesting(smaller: Fit, larger: Fit) -> list[str]:
    """Raise InputError unless the estimate of `smaller` belongs to the model of `larger`, and return any caveats."""
    first, second, outer = smaller._sample, larger._sample, larger._estimate
    observations, projection = first.observations, None
    is_aligned = first.labels == second.labels and (
        observations is None
        or second.observations is None
        or (
            np.array_equal(observations.observed, second.observations.observed)
            and np.array_equal(observations.rows, second.observations.rows, equal_nan=True)
        )
    )
    if is_aligned:
        if observations is not None and not have_same_mean(first, second):
            observed = observations.observed[first.row_indices]
            designs = [get_mean_design(sample) for sample in (second, first)]
            if not contains_design(*(np.broadcast_to(z, (*observed.shape, z.shape[2]))[observed] for z in designs)):
                raise InputError(NOT_NESTED.format("the mean of the smaller one is no special case of the other's"))
        inner, mask = smaller._estimate, None if observations is None else observations.observed
        projection = project_onto_model(
            lambda: inner.best.covariance, inner.constrained.model, outer.constrained.model, outer.theta, mask
        )
    if projection is None:
        reason = "at this size" if is_aligned else "for rows or variables in different orders"
        note = f"nesting is assumed, since it cannot be checked {reason}"
        return [note + "; if the smaller model sets a variance to zero, the p-value is conservative"]
    if not projection.is_exact:
        raise InputError(NOT_NESTED.format(f"the smaller estimate does not have the structure {larger.structure!r}"))

    def find_violated(theta: Any, tolerance: float) -> list[str]:
        check = ConstraintCheck(
            outer.constrained, theta, outer.constrained.model.compute_matrix(theta), second.variances
        )
        violations = outer.measure_violations(theta) if isinstance(outer, OperatorEstimate) else check.violations
        names = [name for name, violation in violations.items() if violation > tolerance]
        for own in outer.constrained.own:
            if own.name in names and own.cone is Cone.NONNEGATIVE:  # name the bounds themselves
                names = [name for name in names if name != own.name] + [
                    *own.get_row_names(own.compute_slack(theta) < 0)
                ]
        return names

    theta, is_affine = projection.parameters, outer.constrained.model.is_affine
    # Parameters that depend on each other have many solutions, of which only some are feasible.
    if not outer.not_identified and (
        names := find_violated(theta, AFFINE_VIOLATION if is_affine else NONLINEAR_VIOLATION)
    ):
        raise InputError(NOT_NESTED.format(f"the smaller estimate violates {format_list(names)}"))
    names = find_violated(theta + EXTRAPOLATION * (theta - outer.theta), BOUNDARY_VIOLATION)
    notes = []
    if names := list(dict.fromkeys([*names, *outer.minimum.active.names])):
        notes.append(f"the p-value is conservative, because the test is on the boundary of {format_list(names)}")
    if projection.loses_rank:
        notes.append(
            "the p-value is unreliable, because the smaller model leaves parameters of the larger unidentified"
        )
    return notes
