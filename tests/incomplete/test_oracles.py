"""Agreement with the stored answers of R's nlme and lavaan on real data with gaps."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import CASES, entry_error

import conegauss as cg

GAPS = CASES / "gaps"
SOLAR_WIND = np.ones((4, 4), bool)
SOLAR_WIND[1, 2] = SOLAR_WIND[2, 1] = False
STRUCTURES = {
    "unstructured": cg.Unstructured(),
    "toeplitz": cg.Toeplitz(),
    "compound_symmetry": cg.CompoundSymmetry(),
    "solar_wind_uncorrelated": cg.Pattern(SOLAR_WIND),
}


def each_answer(peer):
    answers = json.loads((GAPS / f"{peer}.json").read_text())["answers"]
    names = ["-".join(a[key] for key in ("data", "structure", "method") if key in a) for a in answers]
    return pytest.mark.parametrize("answer", answers, ids=names)


def read(answer):
    table = pd.read_csv(GAPS / f"{answer['data']}.csv")
    if "subject" not in answer:
        return table, None
    formula = answer["formula"].replace("factor(", "C(") if "formula" in answer else None
    return cg.repeated_measures(table, answer["subject"], answer["visit"], answer["response"], formula)


def name_in_r(name):
    return re.sub(r"\[T\.(.*?)\]", r"\1", name).replace("C(", "factor(").replace("Intercept", "(Intercept)")


def check_likelihood_and_covariance(fit, data, answer):
    assert data.count().sum() == answer["values"] < data.size
    assert fit.log_likelihood == pytest.approx(answer["log_likelihood"], abs=1e-4)
    assert entry_error(fit.covariance, answer["covariance"]) < 1e-3


@each_answer("nlme")
def test_gls(answer):
    data, design = read(answer)
    reml = answer["method"] == "REML"
    fit = cg.fit(data, STRUCTURES[answer["structure"]], design=design, reml=reml)
    check_likelihood_and_covariance(fit, data, answer)
    assert list(map(name_in_r, design.columns)) == answer["coefficient_names"]
    # Under ML, gls widens its standard errors by √(N / (N − q)).
    widening = 1 if reml else np.sqrt(answer["values"] / (answer["values"] - len(design.columns)))
    errors = np.asarray(fit.coefficient_standard_errors)
    assert_allclose(errors * widening, answer["coefficient_standard_errors"], rtol=1e-3)
    assert (np.abs(np.asarray(fit.coefficients) - answer["coefficients"]) < 1e-3 * errors).all()


@each_answer("lavaan")
def test_full_information_likelihood(answer):
    data, _ = read(answer)
    fit = cg.fit(data, STRUCTURES[answer["structure"]])
    check_likelihood_and_covariance(fit, data, answer)
    assert (np.abs(fit.mean - np.array(answer["mean"])) < 1e-4 * np.sqrt(fit.covariance.diagonal())).all()


@pytest.mark.parametrize(
    ("structure", "deviances"),
    [
        ("unstructured", (419.477, 424.547)),
        ("toeplitz", (424.643, 429.392)),
        ("compound_symmetry", (428.639, 433.757)),
    ],
)
def test_orthodont_with_line_for_each_sex(structure, deviances):
    wide = pd.read_csv(CASES / "compound_symmetry_orthodont.csv").set_axis([8, 10, 12, 14], axis=1)
    table = wide.reset_index(names="child").melt("child", var_name="age", value_name="distance")
    table["girl"] = table["child"] < 11
    data, design = cg.repeated_measures(table, "child", "age", "distance", "girl * age")
    fits = [cg.fit(data, STRUCTURES[structure], design=design, reml=reml) for reml in (False, True)]
    assert_allclose([-2 * fit.log_likelihood for fit in fits], deviances, atol=5e-4, rtol=0)
