"""Long tables, composed structures, constraints and inference through the shell, against stored answers of R."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import run, run_json
from numpy.testing import assert_allclose
from reference import CASES, load_case

import conegauss as cg
from conegauss.cli.structures import StructureReader
from conegauss.tables import Layout, sheet

GROWTH = pd.read_csv(CASES / "compound_symmetry_orthodont.csv")
S = GROWTH.cov(ddof=0).to_numpy()
AGES = np.array([8.0, 10, 12, 14])
BLUES = pd.read_csv(CASES / "gaps" / "blues.csv")
TRIAL = "--subject patient --visit month --formula 'bdi ~ baseline + drug + treatment * C(month)' --reml"


def load_answers(path, **conditions):
    answers = json.loads((CASES / path).read_text())
    return next(answer for answer in answers if conditions.items() <= answer.items())


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    GROWTH.to_csv("growth.csv", index=False)
    for name in ("gaps/blues.csv", "mixed/sleep.csv", "mixed/bcg.csv", "mixed/carnivores.csv", "mixed/carnivores.nwk"):
        shutil.copy(CASES / name, ".")
    pd.DataFrame({"age": AGES}, GROWTH.columns)[::-1].to_csv("ages.csv")
    np.savetxt("z.txt", np.vander(AGES, 2))
    np.savetxt("ones.txt", np.ones((4, 4)))
    np.savetxt("eye.txt", np.eye(4))


@pytest.mark.parametrize(
    ("spec", "structure"),
    [
        ("diagonal", cg.Diagonal()),
        ("antedependence", cg.Antedependence()),
        ("heterogeneous:autoregressive:2", cg.Heterogeneous(cg.Autoregressive(2))),
        ("heterogeneous:(autoregressive plus identity)", cg.Heterogeneous(cg.Autoregressive() + cg.Identity())),
        ("matern:ages.csv,nu=1.5 plus identity", cg.Matern(AGES, 1.5) + cg.Identity()),
        ("factor:1", cg.Factor(1)),
        ("factor:a=age8:age10,b=(age12,age14)", cg.Factor(2, [[1, 0], [1, 0], [0, 1], [0, 1]])),
        ("kronecker:unstructured,toeplitz:1,shape=2x2", cg.Kronecker(cg.Unstructured(), cg.Toeplitz(1), (2, 2))),
        (
            "random:z.txt,structure=diagonal plus fixed:eye.txt",
            cg.RandomEffects(np.vander(AGES, 2), cg.Diagonal()) + cg.Fixed(np.eye(4)),
        ),
        ("linear:ones.txt plus diagonal+toeplitz", (cg.Linear([np.ones((4, 4))]) + cg.Diagonal()) & cg.Toeplitz()),
        ("linear:ones.txt,nonnegative=eye.txt", cg.Linear([np.ones((4, 4)), np.eye(4)], nonnegative=[False, True])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_structure_spelling_matches_python(spec, structure):
    fit, expected = run_json(f"fit growth.csv -s '{spec}'"), cg.fit(GROWTH, structure)
    assert_allclose(fit["covariance"], expected.covariance, rtol=1e-6)
    assert len(fit["parameters"]) == len(expected.parameters)


def test_plus_inside_formula_is_no_operator():
    read = StructureReader(("1", "2"), Layout(), columns=("time", "tree"))
    assert repr(read("random:1 + time plus identity")) == repr(cg.RandomEffects("1 + time") + cg.Identity())
    assert repr(read("random:(1+tree)")) == repr(cg.RandomEffects("1+tree"))
    assert repr(read("random:poly(time, 2)")) == repr(cg.RandomEffects("poly(time, 2)"))


def test_random_slopes_match_lme4():
    expected = load_answers("mixed/lme4.json", data="sleep", reml=True, diagonal=False)
    line = "fit sleep.csv --subject subject --formula 'y ~ time' -s 'random:1+time plus identity' --reml"
    fit = run_json(f"{line} --summary")
    assert fit["log_likelihood"] == pytest.approx(expected["log_likelihood"], abs=1e-5)
    assert fit["coefficient_names"] == ["Intercept", "time"] == fit["random_effects"]["names"]
    assert_allclose(fit["coefficient_standard_errors"], expected["standard_errors"], rtol=1e-3)
    assert fit["random_effects"]["subjects"][:5] == list(map(str, expected["subjects"]))
    assert_allclose(fit["random_effects"]["values"][:5], expected["random_effects"], rtol=1e-3)


def test_meta_analysis_matches_metafor():
    expected = load_answers("mixed/metafor.json", data="bcg", mean="1 + latitude", reml=False)
    line = "fit bcg.csv --subject study --formula 'y ~ latitude' -s 'fixed:v plus identity'"
    fit = run_json(line)
    assert fit["log_likelihood"] == pytest.approx(expected["log_likelihood"], abs=1e-5)
    assert fit["covariance"] is None and fit["notes"][0].startswith("covariance: ")
    assert "latitude" in run(line).stdout


def test_one_sample_on_tree_matches_phylolm():
    expected = load_answers("mixed/phylolm.json", data="carnivores", noise=True)
    spec = "tree:carnivores.nwk,lengths=given plus identity"
    fit = run_json(f"fit carnivores.csv --visit species --formula 'y ~ log_body' -s '{spec}'")
    assert fit["log_likelihood"] == pytest.approx(expected["log_likelihood"], abs=1e-5)


def test_matern_reads_columns_of_long_table():
    fit = run_json("fit sleep.csv --subject subject --formula 'y ~ time' -s matern:time")
    expected = run_json("fit sleep.csv --subject subject --visit time --formula 'y ~ time' -s autoregressive")
    assert fit["log_likelihood"] == pytest.approx(expected["log_likelihood"])


@pytest.mark.parametrize("method", ["satterthwaite", "kenward_roger"])
def test_trial_inference_matches_mmrm(method):
    expected = load_answers("inference/mmrm.json", name="blues", structure="us", method=method, reml=True)
    line = f"fit blues.csv {TRIAL} --test-method {method.replace('_', '-')} --means treatment --by month"
    fit = run_json(f"{line} --contrast 'treatment[T.TAU]' --contrast 'treatment:C(month)'")
    coefficients, means = (pd.DataFrame(fit[key]) for key in ("coefficient_table", "marginal_means"))
    assert list(coefficients.coefficient) == fit["coefficient_names"]
    for column in ("estimate", "standard_error", "df"):
        assert_allclose(coefficients[column], expected["coefficients"][column], rtol=1e-3)
        assert_allclose(means[column], expected["means"][column], rtol=1e-3)
    single, joint = fit["contrasts"]
    assert single["upper"] == pytest.approx(coefficients.upper[3])
    assert joint["numerator_df"] == 3 and joint["upper"] is None
    printed = run(f"{line} --pairwise").stdout
    assert f"{coefficients.standard_error[3]:.6g}" in printed and "BtheB - TAU" in printed


def test_summary_tables_are_labelled():
    expected = cg.fit(GROWTH, cg.CompoundSymmetry(), robust=True)
    fit = run_json("fit growth.csv -s compound-symmetry --robust --summary --level 0.9")
    table = pd.DataFrame(fit["parameter_table"]).set_index("parameter")
    assert list(table.index) == ["variance", "covariance"] and fit["robust"]
    assert_allclose(table, expected.parameter_table(0.9))
    assert fit["fit_indices"]["srmr"] == pytest.approx(expected.fit_indices.srmr)
    profile = run_json("fit growth.csv -c age8 --intervals profile")["parameter_table"][0]
    for ratio in S[0, 0] / np.array([profile["lower"], profile["upper"]]):
        assert 27 * (ratio - np.log(ratio) - 1) == pytest.approx(3.841459, rel=1e-4)


@pytest.mark.parametrize("bulk_bytes", [0, np.inf])
@pytest.mark.parametrize(
    ("visits", "options"),
    [
        ({}, ""),
        ({month: f"month {month}" for month in (2, 3, 5, 8)}, ""),
        ({2: "2023-12-31", 3: "2024-01-15", 5: "2024-02-01", 8: "2024-10-01"}, ""),
        ({2: "start", 3: "early", 5: "late", 8: "end"}, "--visit-order start,early,late,end"),
    ],
)
def test_long_table_variants_give_same_fit(monkeypatch, bulk_bytes, visits, options):
    monkeypatch.setattr(sheet, "BULK_BYTES", bulk_bytes)
    # Subjects 1.1 and 1.10 differ, and a column that the model does not use may hold anything.
    table = BLUES.assign(month=BLUES.month.map(lambda m: visits.get(m, m)), patient="1." + BLUES.patient.astype(str))
    table = table.assign(baseline=table.baseline / 4, base=["#REF!", *range(399)]).sample(frac=1, random_state=0)
    text = "Trial\n" + table.to_csv(sep=";", decimal=",")
    fit = run_json(f"fit - {TRIAL} -s toeplitz {options}", input=text)
    data, design = cg.repeated_measures(
        BLUES, "patient", "month", "bdi", "I(baseline / 4) + drug + treatment * C(month)"
    )
    expected = cg.fit(data, cg.Toeplitz(), design=design, reml=True)
    assert fit["log_likelihood"] == pytest.approx(expected.log_likelihood)


def test_groups_and_weights_equal_split_and_repeated_rows():
    table = GROWTH.assign(sex=11 * ["F"] + 16 * ["M"], count=np.arange(27) % 3)
    wide = run_json("fit - --groups sex --weights count", input=table.to_csv(index=False))
    long_table = table.reset_index().melt(["index", "sex", "count"], var_name="age")
    line = "fit - --subject index --visit age --response value --groups sex --weights count"
    for fit in (wide, run_json(line, input=long_table.to_csv(index=False))):
        for sex, rows in table.loc[table.index.repeat(table["count"])].groupby("sex")[list(GROWTH)]:
            assert_allclose(fit["covariances"][sex], rows.cov(ddof=0), rtol=1e-6)
            assert_allclose(fit["means"][sex], rows.mean())


def test_shared_design_and_fractional_sample_size():
    fit = run_json("fit growth.csv --design z.txt -s identity")
    assert_allclose(fit["coefficients"], np.polyfit(AGES, GROWTH.mean(), 1))
    fit = run_json("fit - --cov --n 13.5", input=GROWTH.cov(ddof=0).to_csv())
    assert 2 * fit["log_likelihood"] == pytest.approx(cg.fit(GROWTH).log_likelihood)


def test_eigenvalue_floor_and_condition_number_clip_eigenvalues():
    floored = run_json("fit growth.csv --min-eigenvalue 2.5")["covariance"]
    assert_allclose(np.linalg.eigvalsh(floored), np.maximum(np.linalg.eigvalsh(S), 2.5), rtol=1e-6)
    values = np.linalg.eigvalsh(run_json("fit growth.csv --max-condition-number 4")["covariance"])
    assert values[-1] / values[0] == pytest.approx(4)
    assert_allclose(values, np.clip(np.linalg.eigvalsh(S), values[0], values[-1]), rtol=1e-6)


def test_l1_penalty_satisfies_subgradient_condition():
    weight, off_diagonal = 0.06, 1 - np.eye(4)
    fit = run_json(f"fit growth.csv --l1 {weight}")
    covariance = np.array(fit["covariance"])
    precision = np.linalg.inv(covariance)
    gradient, nonzero = precision - precision @ S @ precision, covariance != 0
    assert_allclose(gradient[nonzero], -weight * (np.sign(covariance) * off_diagonal)[nonzero], atol=1e-6)
    assert (np.abs(gradient) <= weight + 1e-6).all()
    assert fit["penalty"] == pytest.approx(weight * np.abs(covariance * off_diagonal).sum())
    assert_allclose(run_json("fit growth.csv --l1 10")["covariance"], np.diag(S.diagonal()), rtol=1e-6)


def test_export_includes_constraints_and_penalty():
    sizes = []
    for options in ("", "--min-eigenvalue 2", "--l1 0.1", "--max-condition-number 4"):
        assert run(f"export growth.csv -s toeplitz {options} -o model.cbf").exit_code == 0
        sizes.append(Path("model.cbf").stat().st_size)
    assert min(sizes[1:]) > sizes[0]


def test_optimizer_options():
    run("fit growth.csv -s toeplitz -o earlier.csv")
    limited = "fit growth.csv -s toeplitz --max-iterations 2"
    assert "--max-iterations" in run(limited).stderr
    result = run(f"{limited} --initial earlier.csv --tolerance 1e-6 --verbose --csv")
    assert_allclose(pd.read_csv(io.StringIO(result.stdout), index_col=0), pd.read_csv("earlier.csv", index_col=0))
    assert "iteration" in result.stderr


def test_prove_closes_gap_or_stops_at_node_limit():
    case, arguments = load_case("linear_sleepstudy")
    np.save("cov.npy", arguments["cov"])
    np.save("basis.npy", case["structure"]["basis"])
    line = f"fit cov.npy --cov --n {case['n']} -s linear:basis.npy"
    proved, stopped = run_json(f"{line} --prove"), run_json(f"{line} --node-limit 1")
    assert (proved["optimality"], stopped["optimality"]) == ("global", "local")
    assert proved["certificate"]["nodes"] > stopped["certificate"]["nodes"]
    assert stopped["lower_bound"] < proved["lower_bound"] == pytest.approx(proved["objective"])


@pytest.mark.parametrize("level", ["tau", "TAU.", "ＴＡＵ"])
def test_misspelled_level_is_rejected(level):
    text = BLUES.assign(treatment=BLUES.treatment.mask(BLUES.index == 3, level)).to_csv(index=False)
    assert f"line 5: '{level}' and 'TAU' in column 'treatment'" in run(f"fit - {TRIAL}", input=text).stderr


def test_short_levels_and_none_are_kept():
    text = GROWTH.assign(type=9 * ["Aa", "aa", "None"]).to_csv(index=False)
    assert list(run_json("fit - --groups type -s identity", input=text)["covariances"]) == ["Aa", "None", "aa"]


def test_compare_takes_long_table():
    rows = run_json(f"compare blues.csv {TRIAL} -s unstructured -s compound-symmetry")
    assert [round(row["aic"], 1) for row in rows] == [1887.0, 1875.4]


def test_plots_of_residuals_and_means():
    run_json(f"fit blues.csv {TRIAL} --means treatment --by month --plot-means means.svg --plot-residuals errors.svg")
    assert "<!-- BtheB -->" in Path("means.svg").read_text()
    assert "normal quantile" in Path("errors.svg").read_text()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("growth.csv -s 'toeplitz plus nothing'", "no structure 'nothing'"),
        ("growth.csv -s kronecker:identity,identity", "shape=2x3"),
        ("growth.csv -s factor:a=age8,a=age10", "distinct factors"),
        ("growth.csv -s random:time", "cannot read time"),
        ("growth.csv -s matern:sleep.csv", "180 rows but there are 4 variables"),
        ("growth.csv --l1 nan", "not finite"),
        ("growth.csv --groups age8 --csv", "one covariance alone"),
        ("growth.csv --by age8", "--means"),
        ("growth.csv --plot a.svg --plot-residuals a.svg", "its own file"),
        ("growth.csv --means age8", "--formula"),
        ("growth.csv --test-method kenward-roger", "--reml"),
        ("growth.csv --initial eye.txt -o eye.txt", "one of the inputs"),
        ("blues.csv --subject patient", "--response"),
        ("blues.csv --response bdi --visit month", "--subject"),
        ("blues.csv --response drug --subject patient", "line 2: 'No' in column 'drug'"),
        ("blues.csv --response bdi --subject id", "no column is named 'id'"),
        (f"blues.csv {TRIAL} --visit-order 2,3", "each visit once"),
        ("named.csv --subject patient --visit month --response bdi", "state the order with --visit-order"),
        (f"blues.csv {TRIAL} -c bdi", "takes no --columns"),
        (f"typo.csv {TRIAL}", "line 4: '2O' in column 'baseline'"),
        ("blues.csv --subject patient --formula 'bdi ~ I(np.save(\"a\", 1))'", "not allowed in a formula"),
    ],
)
def test_invalid_input_is_one_line_and_writes_no_file(line, expected):
    BLUES.astype(object).assign(baseline=lambda t: t.baseline.mask(t.index == 2, "2O")).to_csv("typo.csv", index=False)
    BLUES.assign(month=BLUES.month.map({2: "a", 3: "b", 5: "c", 8: "d"})).to_csv("named.csv")
    before = set(Path().iterdir())
    result = run(f"fit {line}")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert expected in result.stderr
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("mean", ["--response y", "--formula 'y ~ 1'"])
def test_unused_visit_keeps_lags(mean):
    text = pd.read_csv("sleep.csv").query("time != 4").to_csv(index=False)
    line = f"fit - --subject subject --visit time {mean}"
    fit = run_json(f"{line} --visit-order 0,1,2,3,4,5,6,7,8,9 -s autoregressive", input=text)
    expected = run_json(f"{line} -s matern:time", input=text)
    assert len(fit["labels"]) == 10
    assert fit["log_likelihood"] == pytest.approx(expected["log_likelihood"])
