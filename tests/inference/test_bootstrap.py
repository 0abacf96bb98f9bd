"""The bootstrap of coefficients, and of models whose rows differ."""

import numpy as np
import pandas as pd
import pytest
from reference import CASES, draw

import conegauss as cg

DATA = draw(np.eye(3) + 1, 40) + np.arange(3)


@pytest.mark.parametrize("parametric", [False, True])
def test_errors_of_means_match_closed_form(parametric):
    result = cg.bootstrap(DATA, resamples=400, parametric=parametric)
    table, errors = result.coefficient_table(), DATA.std(axis=0) / np.sqrt(40)
    assert table["standard_error"].to_numpy() == pytest.approx(errors, rel=0.12)
    assert table["lower"].to_numpy() == pytest.approx(DATA.mean(axis=0) - 1.96 * errors, abs=0.1)


def test_resample_of_a_mixed_model_equals_fit_to_repeated_subjects():
    table = pd.read_csv(CASES / "inference" / "chicks.csv")
    structure = cg.RandomEffects("1 + np.sqrt(day)") + cg.Identity()
    data, design = cg.repeated_measures(table, "chick", None, "weight", "day")
    result = cg.bootstrap(data, structure, design=design, reml=True, resamples=2, seed=3)
    picked = data.index[np.random.default_rng(np.random.SeedSequence(3, spawn_key=(1,))).integers(50, size=50)]
    repeated = pd.concat([table[table["chick"] == chick].assign(chick=k) for k, chick in enumerate(picked)])
    data, design = cg.repeated_measures(repeated, "chick", None, "weight", "day")
    expected = cg.fit(data, structure, design=design, reml=True)
    assert result.parameters[1] == pytest.approx(expected.parameters, rel=1e-5)
    assert result.coefficients[1] == pytest.approx(expected.coefficients, rel=1e-5)


@pytest.mark.parametrize("parametric", [False, True])
def test_groups_are_resampled_separately(parametric):
    groups = np.arange(40) % 2
    result = cg.bootstrap(
        DATA * 100.0 ** groups[:, None], cg.Identity(), groups=groups, resamples=60, parametric=parametric
    )
    assert result.covariances.shape == (60, 2, 3, 3)
    assert result.parameters.mean(axis=0) == pytest.approx(result.fit.parameters, rel=0.15)


def test_weights_count_as_repeated_rows():
    result = cg.bootstrap(DATA, weights=np.full(40, 4), resamples=300)
    assert result.coefficient_standard_errors == pytest.approx(DATA.std(axis=0) / np.sqrt(160), rel=0.15)
    with pytest.raises(cg.InputError, match="repeat the rows"):
        cg.bootstrap(DATA, weights=np.full(40, 4), parametric=True)


def test_resample_that_loses_a_coefficient_counts_as_failure():
    design = np.stack([np.ones((40, 3)), np.tile(np.arange(40)[:, None] < 2, 3)], axis=-1)
    result = cg.bootstrap(DATA, cg.Toeplitz(), design=design, resamples=30)
    assert result.failures and all("beta1" in str(error) for error in result.failures.values())
    assert np.flatnonzero(np.isnan(result.coefficients[:, 0])).tolist() == list(result.failures)
