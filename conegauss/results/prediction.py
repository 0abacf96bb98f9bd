"""The members of `Fit` that describe the distribution of rows: fitted ones, their random effects, and new ones."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from conegauss.data.conditional import RowCovariances, index_covariances
from conegauss.data.frames import build_frame_like, read_rows
from conegauss.data.observations import DESIGN, Observations
from conegauss.errors import Argument, InputError
from conegauss.objectives.components import ComponentLikelihood
from conegauss.results.base import FitBase, lazy_attribute
from conegauss.results.new_rows import compute_covariances, read_new_rows
from conegauss.structures.mixed.groups import GroupedModel, NonlinearGroupedModel
from conegauss.structures.mixed.random_effects import find_random_effects
from conegauss.utils.arrays import Array, as_count, symmetrize
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import invert_stack


class Prediction(FitBase):
    @lazy_attribute
    def covariance(self) -> Array:
        """The (d, d) estimate, with its variables in the order of `labels`, if all rows share it."""
        if self._estimate.constrained.model.row_index is not None:
            kind = "rows" if self._sample.groups is None else "groups"
            raise InputError(f"the {kind} of this fit have different covariances; use fit.covariances")
        return self._estimate.best.covariance.copy()

    @lazy_attribute
    def covariances(self) -> Array | dict[Hashable, Array]:
        """With groups, a dictionary of their covariances. Otherwise (n, d, d): that of each row of the data.

        If the covariance varies within a group, its entry holds one for each of its rows that has a value. The entries
        are NaN where a long table has no value for a row, or an array of the structure holds NaN.
        """
        observations, model = self._get_observations("a covariance for each row"), self._estimate.constrained.model
        labels = observations.group_labels
        if isinstance(model, GroupedModel | NonlinearGroupedModel) and model.stack.inner_index is None:
            return dict(zip(labels, self._estimate.best.covariance.copy(), strict=True))
        size = 2.0 * observations.rows.nbytes * model.dimension
        check_memory(size, f"the covariances of {len(observations.rows)} rows", "use fit.parameters")
        observed = observations.observed
        uses_fitted = observations.table is not None or observed.all()
        stack, is_known = (self._row_covariances, observed) if uses_fitted else compute_covariances(self, observations)
        matrices = stack.matrices[stack.row_index]
        matrices[~(is_known[:, :, None] & is_known[:, None, :])] = np.nan
        if observations.groups is None:
            return matrices
        return {label: matrices[(observations.groups == k) & observed.any(axis=1)] for k, label in enumerate(labels)}

    @lazy_attribute
    def precision(self) -> Array:
        """The inverse of `covariance`."""
        self.covariance  # noqa: B018 - it raises unless the rows share one
        return symmetrize(invert_stack(self._estimate.best.covariance[None])[0][0])

    @lazy_attribute
    def coefficients(self) -> Array:
        """β of `design @ β`, or without a design the estimated mean, group by group."""
        self._check_mean_estimated()
        return self._analysis.regression.coefficients if self._sample.mean is None else self._sample.mean

    @lazy_attribute
    def _group_means(self) -> Array:
        """(groups, d) means of a fit without a design."""
        sample = self._sample
        if sample.design is not None:
            raise InputError(t"the mean of this fit depends on {DESIGN}; use fit.coefficients")
        if sample.rows is None or not sample.estimates_mean:
            mean = np.zeros(sample.dimension) if sample.mean is None else sample.mean
            return np.tile(mean, (max(len(sample.group_labels), 1), 1))
        means = np.full(sample.free_means.shape, np.nan, sample.rows.dtype)
        means[sample.free_means] = self.coefficients
        return means

    @lazy_attribute
    def mean(self) -> Array | None:
        """(d,) mean: zero if it was assumed so, NaN for an empty column, and None with `cov=` or a design."""
        sample = self._sample
        if sample.mean is not None or sample.rows is None or sample.design is not None:
            return sample.mean
        if sample.groups is not None:
            raise InputError("each group of this fit has its own mean; use fit.means")
        return self._group_means[0].copy()

    @lazy_attribute
    def means(self) -> dict[Hashable, Array]:
        """The (d,) mean of each group, for a fit with groups and without a design."""
        if self._sample.groups is None or self._sample.design is not None:
            raise InputError(t"only a fit with {Argument('groups')} and no {DESIGN} has a mean for each group")
        return dict(zip(self._sample.group_labels, self._group_means.copy(), strict=True))

    def _get_observations(self, what: str) -> Observations:
        if self._sample.observations is None:
            raise InputError(t"{what} needs the rows of the data; fit them in place of {Argument('cov')}")
        return self._sample.observations

    @lazy_attribute
    def _row_covariances(self) -> RowCovariances:
        row_count = len(self._get_observations("a covariance for each row").rows)
        return index_covariances(self._estimate.best.covariance, self._estimate.constrained.model.row_index, row_count)

    def _compute_residuals(self, observations: Observations) -> Array:
        sample = self._sample
        if sample.design is None:
            means = self._group_means[0 if observations.groups is None else observations.groups]
        else:
            means = np.zeros_like(observations.rows)
            means[sample.row_indices] = sample.design @ self.coefficients
        return np.where(observations.observed, observations.rows - means, np.nan)

    @lazy_attribute
    def random_effects(self) -> Any:
        """A pandas frame of the predicted effects G Zᵢᵀ Σᵢ⁻¹ (yᵢ − meanᵢ) of each row, for `RandomEffects` in a sum."""
        model, theta = self._estimate.constrained.model, self._estimate.theta
        thetas = theta[None]
        if isinstance(model, GroupedModel | NonlinearGroupedModel):
            model, thetas = model.stack.inner, theta.reshape(len(model.group_labels), -1)
        if not (terms := find_random_effects(model)):
            raise InputError(f"{self._estimate.constrained.structure!r} has no term RandomEffects(...)")
        import pandas as pd

        observations = self._get_observations("the prediction of random effects")
        scores, effects, names = self._compute_effect_scores(observations, [term for _, term in terms]), [], []
        for number, ((part, term), score) in enumerate(zip(terms, scores, strict=True), 1):
            covariances = term.effects.compute_matrix(thetas[:, part])
            effects.append(np.matvec(covariances[0 if observations.groups is None else observations.groups], score))
            is_ambiguous = any(
                set(term.effect_names) & set(other.effect_names) for _, other in terms if other is not term
            )
            names += [f"RandomEffects{number}.{name}" if is_ambiguous else name for name in term.effect_names]
        return pd.DataFrame(np.hstack(effects), observations.index, pd.Index(names, dtype=object))

    def _compute_effect_scores(self, observations: Observations, terms: list[Any]) -> list[Array]:
        """Return Zᵢᴴ Σᵢ⁻¹ rᵢ of each term, for all rows of the data."""
        objective, sample = self._estimate.minimum.problem.program.objective, self._sample
        if isinstance(objective, ComponentLikelihood) and (factors := objective.blocks[0].loadings) is not None:
            evaluation = objective.regress(self._estimate.theta)[1]
            assert evaluation is not None
            scores = np.zeros((len(observations.rows), factors.shape[2]), factors.dtype)
            roots = 1 if sample.weights is None else np.sqrt(sample.weights)[:, None]
            scores[sample.row_indices] = (
                np.matvec(factors.conj().mT, evaluation.solutions[0][: len(factors), :, -1]) / roots
            )
            return np.split(scores, np.cumsum([len(term.effect_names) for term in terms[:-1]], dtype=int), axis=1)
        solutions = self._row_covariances.solve(self._compute_residuals(observations))[0]
        return [np.matvec(term.loadings[term.row_index].conj().mT, solutions) for term in terms]

    def score_samples(self, data: Any, design: Any = None, groups: Any = None) -> Array:
        """Return the log-likelihood of each new row, from its observed values. After `cov=` the mean is zero.

        Formulas and column names resolve against the table of the new data. An array of the structure with an entry
        for each row needs as many new rows, which it describes by position.

        Parameters
        ----------
        data : (m, d) array_like
        design : (m, d, q) or (d, q) array_like, optional
            That of the new rows, if the fit had a design.
        groups : (m,) array_like or str, optional
            Those of the new rows, if the fit had groups. The default is the fitted column of the long table.

        Returns
        -------
        ndarray of shape (m,)
        """
        new = read_new_rows(self, data, design, groups)
        return new.covariances.compute_log_densities(new.rows - new.means)

    def score(self, data: Any, design: Any = None, groups: Any = None) -> float:
        """Return the mean of `score_samples` over the rows that have an observed value.

        Parameters
        ----------
        data, design, groups
            As in `score_samples`.
        """
        if not (is_observed := ~np.isnan(read_rows(data)).all(axis=1)).any():
            raise InputError("every value of data is missing; pass at least one observed value")
        return float(self.score_samples(data, design, groups)[is_observed].mean())

    def impute(self, data: Any, design: Any = None, groups: Any = None) -> Any:
        """Return a copy of `data` with each NaN replaced by its conditional mean. A frame gives a frame.

        A value stays NaN if its design or covariance is unknown, as when a long table has no row with its covariates.

        Parameters
        ----------
        data, design, groups
            As in `score_samples`.
        """
        rows, means, covariances, order = read_new_rows(self, data, design, groups, predicts_missing=True)
        expected = means + covariances.compute_conditional_means(rows - means)
        return build_frame_like(data, np.where(np.isnan(rows), expected, rows)[:, np.argsort(order)])

    def sample(self, n: int | None = None, seed: Any = None, design: Any = None, groups: Any = None) -> Array:
        """Return draws from the fitted Gaussian, NaN where the design or an array of the structure is.

        Parameters
        ----------
        n : int, optional
            By default the number of rows of `design` or `groups`, or else 1.
        seed : int or numpy.random.Generator, optional
        design, groups
            As in `score_samples`.

        Returns
        -------
        ndarray of shape (n, d)
        """
        shape = np.shape(design)
        if n is None:
            n = shape[0] if len(shape) == 3 else len(groups) if np.ndim(groups) == 1 else 1
        n, d = as_count(n, "n", 1), shape[1] if hasattr(design, "table") else self._sample.dimension
        check_memory(8.0 * n * d * (6 + 6 * self._sample.is_complex), f"{n} draws", "take fewer at a time")
        if not (seed is None or isinstance(seed, np.random.Generator)):
            seed = as_count(seed, "seed", 0)
        new = read_new_rows(self, np.full((n, d), np.nan), design, groups)
        is_known = np.broadcast_to(~np.isnan(new.means), (n, d))
        return new.means + new.covariances.draw_rows(is_known, np.random.default_rng(seed))
