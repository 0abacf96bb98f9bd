"""The problems, the peers' adapters and the command."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from reference import CASES, NAMES, entry_error

import conegauss as cg
from benchmarks import implementations, manual, problems, r_peers, report, runner
from benchmarks.__main__ import PAGE, main
from benchmarks.records import Benchmark, Executables, Job, Measurement, Output, RunOptions
from benchmarks.suites import SUITE_NAMES, load_suite
from benchmarks.targets import NOT_RUN, Target


@pytest.mark.parametrize("name", SUITE_NAMES)
def test_suite_defines_benchmarks_of_its_targets(name):
    records, targets, suite = {}, [], load_suite(name)
    for item in suite.generate_benchmarks(Executables(previous_python="python")):
        if isinstance(item, Target):
            targets.append(item)
            continue
        for label in (*item.implementations, *item.peers):
            assert (item.name, label) not in records
            records[item.name, label] = Measurement(item.name, label, seconds=1, error=1, is_peer=label in item.peers)
    assert NOT_RUN not in [target.evaluate(records).measured for target in targets]
    run = report.SuiteRun(name, list(records.values()), [])
    page = manual.update_page(PAGE.read_text("utf-8"), run, "", {name: suite.__doc__})
    assert manual.format_summary_table(run.measurements) in page


@pytest.mark.parametrize("name", NAMES)
def test_case_rows_reproduce_sample_covariance(name):
    case, problem = problems.load_reference_case(name)
    assert len(problem.data) == case["n"]
    assert entry_error(np.cov(problem.data.T, bias=True), case["sample_covariance"]) < 1e-9


@pytest.mark.parametrize("shape", problems.TREE_SHAPES)
def test_simulated_tree_covariance_is_in_model(shape):
    newick, covariance = problems.make_random_tree(7, shape)
    assert entry_error(cg.fit(cov=covariance, structure=cg.Tree(newick)).covariance, covariance) < 1e-8


@pytest.mark.parametrize(
    ("package", "problem", "ours", "peer"),
    [
        ("nml", problems.simulate_stack(3, 5), implementations.prepare_fit_many, implementations.prepare_nml),
        (
            "pyriemann",
            problems.simulate_geodesic(4),
            implementations.prepare_projection,
            implementations.prepare_pyriemann,
        ),
    ],
)
def test_python_peer_matches_conegauss(package, problem, ours, peer):
    pytest.importorskip(package)
    expected, actual = (job.read_output(job.run()).covariance for job in (ours(problem), peer(problem)))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
@pytest.mark.parametrize("name", ["compound_symmetry_orthodont", "tree_small_sample_growth"])
def test_r_peer_matches_stored_estimate(name):
    case, problem = problems.load_reference_case(name)
    expected = np.array(case["expected"]["covariance"])
    stored, peers = {"stored": lambda _: Job(lambda: expected, Output)}, {"R": r_peers.use_case_peer("Rscript", case)}
    _, peer = runner.run_benchmark(Benchmark(name, problem, stored, peers), RunOptions(round_count=1))
    if peer.status == "missing":
        pytest.skip(peer.note)
    assert peer.error < 1e-4, peer


def test_command_benchmarks_user_data(tmp_path):
    data = CASES / "compound_symmetry_orthodont.csv"
    arguments = ["--data", data, "-s", "toeplitz", "--quick", "--rscript", "no-such-rscript", "-o", tmp_path]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    assert "| toeplitz | lavaan | missing |" in result.output
    (suite,) = json.loads((tmp_path / "results.json").read_text())["suites"]
    errors = {record["implementation"]: record["error"] for record in suite["measurements"]}
    assert 0 < errors["Rational(), scs"] < errors["Segments(), scs"] < 0.1
    assert (tmp_path / "data.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--quick", "--update-docs"], "whole suites"),
        (["-s", "toeplitz"], "go together"),
        (["--data", str(CASES / "pattern_marks.csv"), "-s", "circular"], "no structure 'circular'"),
    ],
)
def test_command_rejects_invalid_options(arguments, message):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize("solver", implementations.OPEN_SOLVERS)
def test_lowering_stops_at_the_solver(solver):
    assert implementations.use_lowering(solver)(problems.simulate_report_example(3)).run() is None
    fit = cg.fit(cov=np.eye(2), approximation=cg.Rational(), backend=solver)
    np.testing.assert_allclose(fit.covariance, np.eye(2), atol=1e-3)
