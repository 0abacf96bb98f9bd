"""Likelihood-ratio tests between fits, and their refusals."""

import numpy as np
import pytest
from reference import draw
from scipy import linalg, stats

import conegauss as cg

DATA = draw(linalg.toeplitz([2.0, 1.2, 0.8, 0.6]), 60)
INCOMPLETE = np.where(np.arange(240).reshape(60, 4) % 7, DATA, np.nan)
DESIGN = np.random.default_rng(0).standard_normal((60, 4, 3))
GROUPS = np.arange(60) % 2
INTERCEPT = cg.Linear({"subject": np.ones((4, 4)), "noise": np.eye(4)}, nonnegative=True)
SLOPES = np.stack([np.ones((60, 4)), DESIGN[..., 0]], axis=-1)


@pytest.mark.parametrize("data", [DATA, INCOMPLETE])
@pytest.mark.parametrize("robust", [False, True])
def test_test_against_unstructured_equals_likelihood_ratio(data, robust):
    small = cg.fit(data, cg.Toeplitz(), robust=robust)
    (row,) = cg.anova(cg.fit(data, robust=robust), small).itertuples(index=False)
    assert row[:3] == pytest.approx(small.likelihood_ratio) and row.note == ""


@pytest.mark.parametrize(
    ("smaller", "larger", "df", "note"),
    [
        ({"structure": cg.Autoregressive()}, {"structure": cg.Toeplitz()}, 2, ""),
        ({"structure": cg.Identity()}, {"structure": cg.Autoregressive()}, 1, ""),
        ({"structure": cg.Autoregressive()}, {"structure": cg.Heterogeneous(cg.Antedependence())}, 5, ""),
        ({"structure": cg.Identity()}, {"structure": cg.CompoundSymmetry()}, 1, ""),
        ({"structure": cg.Identity()}, {"structure": INTERCEPT}, 1, "conservative.*subject >= 0"),
        ({"structure": cg.Diagonal()}, {"structure": cg.Factor(1)}, 4, "unidentified"),
        ({"constraints": lambda C: [C[0, 3] == 0]}, {"constraints": lambda C: [C[0, 3] >= 0]}, 1, "conservative"),
        ({"design": DESIGN[..., :1]}, {"design": DESIGN @ np.triu(np.ones((3, 3)))[:, ::-1]}, 2, ""),
        ({"assume_centered": True}, {}, 4, ""),
        ({"structure": cg.Toeplitz()}, {"structure": cg.Toeplitz(), "groups": GROUPS}, 8, ""),
        ({"structure": INTERCEPT}, {"structure": cg.RandomEffects(SLOPES) + cg.Identity()}, 2, "conservative"),
    ],
)
def test_nested_fits_give_the_deviance_and_its_caveat(smaller, larger, df, note):
    small, large = cg.fit(DATA, **smaller), cg.fit(DATA, **larger)
    table, deviance = cg.anova(small, large), 2 * (large.log_likelihood - small.log_likelihood)
    assert table.iloc[0, :3].tolist() == pytest.approx([deviance, df, stats.chi2.sf(deviance, df)])
    assert table["note"].str.contains(note or "^$").item()


@pytest.mark.parametrize(
    ("smaller", "larger", "cause"),
    [
        ({"structure": cg.Toeplitz()}, {"data": DATA + 1e-5 * np.eye(60, 4)}, "different data"),
        ({"structure": cg.Toeplitz(), "data": INCOMPLETE}, {"data": INCOMPLETE * -1}, "different data"),
        ({"structure": cg.Toeplitz(), "weights": 1.0 + GROUPS}, {"weights": 2.0 - GROUPS}, "different data"),
        ({"design": DESIGN[..., :1], "reml": True}, {"design": DESIGN, "reml": True}, "reml=False"),
        ({"reml": True}, {"groups": GROUPS, "reml": True}, "reml=False"),
        ({"structure": cg.Toeplitz()}, {"reml": True}, "one way"),
        ({"structure": cg.Toeplitz()}, {"robust": True}, "one way"),
        ({"structure": cg.Toeplitz()}, {"structure": cg.Diagonal()}, "both have 8"),
        ({"structure": cg.Toeplitz()}, {"structure": cg.Pattern(np.tri(4, k=1) * np.tri(4, k=1).T > 0)}, "not nested"),
        ({"structure": cg.CompoundSymmetry()}, {"structure": cg.Antedependence()}, "not nested"),
        ({"structure": cg.Toeplitz()}, {"constraints": lambda C: [C[0, 1] <= 0.5]}, r"violates C\[0, 1\]"),
        ({"design": DESIGN[..., :1]}, {"design": DESIGN[..., 1:]}, "the mean"),
    ],
)
def test_incomparable_fits_are_refused(smaller, larger, cause):
    small, large = (cg.fit(**({"data": DATA} | options)) for options in (smaller, larger))
    with pytest.raises(cg.InputError, match=cause):
        cg.anova(small, large)


def test_data_changed_in_place_between_fits_are_refused():
    data = INCOMPLETE.copy()
    small = cg.fit(data, cg.Toeplitz())
    data *= 0.9
    with pytest.raises(cg.InputError, match="different data"):
        cg.anova(small, cg.fit(data))


def test_several_fits_are_tested_in_sequence():
    fits = [cg.fit(DATA, structure) for structure in (cg.Toeplitz(), cg.Unstructured(), cg.CompoundSymmetry())]
    table = cg.anova(*fits)
    assert table["df"].tolist() == [2, 6]
    assert table["chi_square"].sum() == pytest.approx(fits[2].likelihood_ratio.chi_square)
    assert "assumed" in cg.anova(fits[0], cg.fit(DATA[::-1]))["note"].item()


def test_groups_are_tested_against_one_unstructured_matrix_each():
    fit, parts = cg.fit(DATA, cg.Toeplitz(), groups=GROUPS), [cg.fit(DATA[k::2], cg.Toeplitz()) for k in range(2)]
    assert fit.likelihood_ratio[:2] == pytest.approx(np.sum([part.likelihood_ratio[:2] for part in parts], axis=0))
    assert fit.fit_indices.srmr == pytest.approx(np.mean([part.fit_indices.srmr for part in parts]))
