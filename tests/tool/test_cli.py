import csv
import io
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import run, run_json
from reference import CASES, NAMES, draw, entry_error, load_case

import conegauss as cg
from conegauss.cli.messages import format_message
from conegauss.errors import Argument, Message, PythonUsage

GROWTH = pd.read_csv(CASES / "compound_symmetry_orthodont.csv")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    GROWTH.to_csv("growth.csv", index=False)


@pytest.mark.parametrize("name", NAMES)
def test_reference_cases_from_files(name):
    case, _ = load_case(name)
    labels, fields = case["labels"], case["structure"]
    pd.DataFrame(case["sample_covariance"], labels, labels).to_csv("cov.csv")
    spec = fields["kind"]
    if fields.get("bandwidth") is not None:
        spec += f":{fields['bandwidth']}"
    if "mask" in fields:
        pd.DataFrame(fields["mask"], labels, labels).iloc[::-1, ::-1].to_csv("mask.csv")
        spec += ":mask.csv"
    if "newick" in fields:
        Path("tree.nwk").write_text(fields["newick"] + "\n")
        spec += ":tree.nwk"
    if "basis" in fields:
        np.save("basis.npy", fields["basis"])
        spec += ":basis.npy" + ",nonnegative" * bool(fields.get("nonnegative"))
    if fields.get("offset") is not None:
        np.savetxt("offset.txt", fields["offset"])
        spec += ",offset=offset.txt"
    if bounds := case.get("bounds"):
        rows = [(labels[b["i"]], labels[b["j"]], b["lower"], b["upper"]) for b in bounds]
        pd.DataFrame(rows, columns=["row", "column", "lower", "upper"]).to_csv("bounds.csv", index=False)
        spec += " --bounds bounds.csv"
    fit = run_json(f"fit cov.csv --cov --n {case['n']} --structure {spec}")
    assert fit["labels"] == labels
    assert fit["log_likelihood"] == pytest.approx(case["expected"]["log_likelihood"], abs=1e-4)
    assert entry_error(np.array(fit["covariance"]), case["expected"]["covariance"]) < 1e-4
    assert fit["optimality"] in ("global", "local")
    assert ("newick" in fit) == ("newick" in fields)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("", {}),
        ("--assume-centered", {"assume_centered": True}),
        ("-s toeplitz:1 --reml --starts 3 --seed 1", {"structure": cg.Toeplitz(1), "reml": True}),
        ("-s toeplitz+correlation", {"structure": cg.Toeplitz() & cg.Correlation()}),
        ("-s 'tree:((age8,age10),age12,age14);'", {"structure": cg.Tree("((age8,age10),age12,age14);")}),
        (
            "-s toeplitz --approximation segments:kind=cubic,error=relative,epsilon=0.1 --backend clarabel",
            {
                "structure": cg.Toeplitz(),
                "approximation": cg.Segments("cubic", error="relative", epsilon=0.1),
                "backend": "clarabel",
            },
        ),
    ],
)
def test_options_match_python_arguments(options, arguments):
    expected, fit = cg.fit(GROWTH, **arguments), run_json(f"fit growth.csv {options}")
    assert entry_error(np.array(fit["covariance"]), expected.covariance) < 1e-6
    assert fit["optimality"] == expected.optimality


def test_missing_values_and_a_design_with_reml():
    incomplete = GROWTH.mask(np.eye(27, 4, dtype=bool))
    design = np.tile(np.vander([8, 10, 12, 14], 2), (27, 1, 1))
    np.save("design.npy", design)
    text = incomplete.to_csv(sep=";", decimal=",", na_rep="NA")
    fit = run_json("fit - -s compound-symmetry --design design.npy --reml", input=text)
    expected = cg.fit(incomplete, cg.CompoundSymmetry(), design=design, reml=True)
    assert fit["log_likelihood"] == pytest.approx(expected.log_likelihood)
    assert np.allclose(fit["coefficients"], expected.coefficients)
    assert fit["notes"] == ["left out the first column, which names the rows"]


def test_complex_samples_on_standard_input():
    data, stream = draw(np.array([[2, 1j], [-1j, 2]]), 40), io.BytesIO()
    np.save(stream, data)
    expected = data.T @ data.conj() / 40
    fit = run_json("fit - --assume-centered --labels u,v --summary", input=stream.getvalue())
    assert fit["labels"] == ["u", "v"]
    assert np.allclose(fit["covariance"]["real"] + 1j * np.array(fit["covariance"]["imag"]), expected)
    rows = list(csv.reader(io.StringIO(run("fit - --assume-centered --csv", input=stream.getvalue()).stdout)))
    assert complex(rows[1][2]) == pytest.approx(expected[0, 1])


def test_geodesic_and_linear_structures_from_tables():
    S = GROWTH.cov(ddof=0)
    (S / 2).to_csv("a+1.csv")
    (8 * S).to_csv("b.csv")
    assert run_json("fit growth.csv -s geodesic:a+1.csv,b.csv")["parameters"] == [pytest.approx(0.25)]
    assert run_json("fit growth.csv -s geodesic:a+1.csv,b.csv,lower=0.5")["parameters"] == [0.5]
    assert run_json("fit growth.csv -s linear:b.csv -c age14,age8")["parameters"] == [pytest.approx(1 / 8)]


def test_bounds_report_duals():
    Path("bounds.csv").write_text("row,column,lower,upper\nage8,age8,1,4\n")
    lower, upper = run_json("fit growth.csv -c age8 --bounds bounds.csv")["bounds"]
    assert lower == {"row": "age8", "column": "age8", "lower": 1, "dual": pytest.approx(0, abs=1e-8)}
    assert upper["dual"] == pytest.approx(GROWTH.age8.var(ddof=0) / 16 - 1 / 4)


def test_summary_reports_inference_or_reason():
    expected = cg.fit(GROWTH, cg.Toeplitz())
    fit = run_json("fit growth.csv -s toeplitz --summary")
    assert np.allclose(fit["standard_errors"], expected.standard_errors)
    assert fit["likelihood_ratio"]["df"] == 6 and fit["aic"] == pytest.approx(expected.aic)
    assert "AIC" in run("fit growth.csv -s toeplitz --summary").stdout
    bare = run_json("fit - --cov --summary", input=GROWTH.cov().to_csv())
    assert bare["log_likelihood"] is None and bare["standard_errors"] is None
    assert "--n" in bare["notes"][0]


def test_csv_round_trip_is_exact_and_escapes_formulas():
    assert run("fit growth.csv --labels '=A1,é,-b,c' -o estimate.csv").stdout == ""
    assert Path("estimate.csv").read_text(encoding="utf-8").startswith('"","\'=A1","é","\'-b","c"\n')
    fit = run_json("fit estimate.csv --cov")
    assert fit["labels"] == ["=A1", "é", "-b", "c"]
    assert np.allclose(fit["covariance"], GROWTH.cov(ddof=0), rtol=1e-13)


def run_redirected(line, **streams):
    command = [sys.executable, "-m", "conegauss.cli", *line.split()]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=60, check=False, **streams)


def test_redirected_input_is_not_overwritten():
    before = Path("growth.csv").read_bytes()
    with open("growth.csv") as source:
        result = run_redirected("fit - -o growth.csv", stdin=source)
    assert result.returncode == 2 and "one of the inputs" in result.stderr
    assert Path("growth.csv").read_bytes() == before


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="descriptors have no paths here")
@pytest.mark.parametrize("path", ["/dev/stdout", "/dev/fd/{}"])
def test_output_to_descriptor_appends(path):
    with open("log", "wb", buffering=0) as log:
        log.write(b"before\n")
        line = f"fit growth.csv --csv -o {path.format(log.fileno())}"
        assert run_redirected(line, stdout=log, pass_fds=[log.fileno()]).returncode == 0
        log.write(b"after\n")
    assert Path("log").read_text() == f"before\n{run('fit growth.csv --csv').stdout}after\n"


def test_control_characters_in_labels_are_escaped():
    printed = run("fit - ", input=GROWTH.rename(columns={"age8": "\x1b[2Jx"}).to_csv(index=False), color=True).stdout
    assert "\x1b" not in printed and "[2Jx" in printed


def test_compare_ranks_models_and_reports_failures():
    rows = {row["model"]: row for row in run_json("compare growth.csv")}
    assert min(rows, key=lambda name: rows[name]["bic"]) == "compound-symmetry"
    assert rows["toeplitz"]["log_likelihood"] == pytest.approx(cg.fit(GROWTH, cg.Toeplitz()).log_likelihood)
    result = run("compare - -s unstructured -s compound-symmetry --csv", input=GROWTH[:3].to_csv(index=False))
    assert result.exit_code == 1 and result.stderr.startswith("error: unstructured: ")
    table = pd.read_csv(io.StringIO(result.stdout), index_col="model")
    assert table.aic.notna().to_dict() == {"compound-symmetry": True, "unstructured": False}


@pytest.mark.parametrize("suffix", [".cbf", ".dat-s"])
def test_export_writes_the_compiled_program(suffix):
    result = run(f"export growth.csv -s toeplitz --approximation rational:tolerance=1e-3 -o shell{suffix}")
    data = np.ascontiguousarray(GROWTH)
    cg.compile(data, cg.Toeplitz(), labels=GROWTH.columns, approximation=cg.Rational(1e-3)).write(f"python{suffix}")
    assert Path(f"shell{suffix}").read_text() == Path(f"python{suffix}").read_text()
    assert "Conic program" in result.stdout


def test_plot_contains_heat_maps_and_tree():
    run_json("fit growth.csv -s 'tree:((age8,age10),age12,age14);' --plot fit.svg")
    svg = Path("fit.svg").read_text()
    assert "standardised residual" in svg and "variance from the root" in svg


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("fit", 2, "Missing argument"),
        ("fit nowhere.csv", 2, "cannot read nowhere.csv"),
        ("fit growth.csv --structur toeplitz", 2, "--structure"),
        ("fit growth.csv -s toeplits", 2, "choose from"),
        ("fit growth.csv -s tree", 2, "tree:tree.nwk"),
        ("fit growth.csv -s toeplitz:x", 2, "whole number"),
        ("fit growth.csv -s toeplitz -s correlation", 2, "toeplitz+correlation"),
        ("fit growth.csv -s pattern:growth.csv", 2, "square matrix"),
        ("fit growth.csv --approximation rational:nodes=3", 2, "tolerance, lower"),
        ("fit growth.csv --backend none", 2, "clarabel"),
        ("fit growth.csv --reml --assume-centered", 2, "--reml corrects"),
        ("fit growth.csv --json --csv", 2, "choose one"),
        ("fit growth.csv --plot fit.doc", 2, ".png"),
        ("fit growth.csv -o nowhere/fit.json", 2, "no directory"),
        ("fit growth.csv -o ./growth.csv", 2, "one of the inputs"),
        ("fit growth.csv -o fit.npy", 2, ".csv or .json"),
        ("fit growth.csv -o fit.parquet", 2, "not saved as .parquet"),
        ("fit growth.csv --csv -o fit.csv.gz", 2, "not saved as .gz"),
        ("compare growth.csv -o fit.html", 2, "not saved as .html"),
        ("fit growth.csv --n 5", 2, "--n is only needed with --cov"),
        ("fit growth.csv -c assume_centered=True", 2, "no column is named 'assume_centered=True'"),
        ("fit cov.csv", 2, "pass --cov"),
        ("compare cov.csv --cov", 2, "pass --n"),
        ("export growth.csv -o model.txt", 2, ".cbf"),
        ("fit growth.csv --bounds bounds.csv -o kept.json", 1, "age8"),
        (
            "fit growth.csv -s toeplitz --approximation rational --backend scs --backend-option max_iters=2",
            1,
            "scs",
        ),
    ],
)
def test_error_is_one_line_and_changes_no_file(line, status, expected):
    GROWTH.cov().to_csv("cov.csv")
    Path("bounds.csv").write_text("row,column,lower,upper\nage8,age8,,-1\n")
    Path("kept.json").write_text("earlier")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = run(line)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert result.stderr.startswith("error: ") and expected in result.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (Argument("assume_centered", "True"), "--assume-centered"),
        (Argument("backend", "'scs'"), "--backend scs"),
        (Argument("backend_options"), "--backend-option"),
        (Argument("approximation", "Rational()"), "--approximation rational"),
        (PythonUsage("fit.minima"), "minima in --json"),
        (Argument("parametric", "True"), "parametric=True (in Python)"),
    ],
)
def test_only_arguments_are_formatted_as_options(argument, expected):
    assert format_message(Message(t"column cov= needs {argument}")) == f"column cov= needs {expected}"


@pytest.mark.parametrize("path", sorted((CASES / "stored").glob("*.csv")), ids=lambda path: path.stem)
def test_covariance_csv_of_first_release_reads_back(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    fit = run_json(f"fit {shlex.quote(str(path))} --cov")
    assert (fit["labels"], fit["covariance"]) == (expected["labels"], expected["covariance"])
    assert run(f"fit {shlex.quote(str(path))} --cov --csv").stdout_bytes == path.read_bytes()


@pytest.mark.skipif(os.name != "posix", reason="needs preexec_fn")
@pytest.mark.parametrize(
    ("descriptor", "line", "expected"),
    [(0, "fit -", "standard input: it is closed"), (1, "fit growth.csv --json", "standard output: it is closed")],
)
def test_closed_standard_stream_is_reported(descriptor, line, expected):
    result = run_redirected(line, preexec_fn=lambda: os.close(descriptor))
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and expected in result.stderr


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs a directory that no user can write to")
@pytest.mark.parametrize("line", ["fit growth.csv -o", "export growth.csv -o", "fit growth.csv --plot"])
def test_unwritable_directory_is_reported_before_reading(line):
    result = run(f"{line.replace('growth', 'absent')} /proc/self/result.{'svg' if 'plot' in line else 'cbf'}")
    assert result.exit_code == 2 and "cannot write /proc/self/result" in result.stderr


@pytest.mark.skipif(os.name != "posix", reason="SIGTERM cannot be handled")
def test_sigterm_during_export_leaves_no_file():
    code = (
        "import os, signal; from conegauss.cli import main;"
        "os.fsync = lambda _: signal.raise_signal(signal.SIGTERM); main('export growth.csv -o model.cbf'.split())"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=60, check=False).returncode == -signal.SIGTERM
    assert os.listdir() == ["growth.csv"]
