"""Exported files, read by other people's readers."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import REPORT_CORRELATION, draw, entry_error

import conegauss as cg
from conegauss.conformance import build_planted_program
from conegauss.ir import Block, Cone, Program, solve
from conegauss.utils.files import replace_atomically

# MOSEK ends the whole process on some malformed files, so it reads in one of its own.
READ_CBF = """
import json, sys, mosek, mosek_stand_in
with mosek.Task() as task:
    task.readdata(sys.argv[1])
    mosek_stand_in.Problem(task).solve()
    which = mosek.soltype.itr
    print(json.dumps([task.getprimalobj(which), list(task.getxx(which)), mosek_stand_in.judge(task)]))
"""


def read_cbf(program, path):
    pytest.importorskip("mosek")
    program.write(path := path / "model.cbf")
    tests = Path(__file__).parents[1]
    run = subprocess.run([sys.executable, "-c", READ_CBF, path], cwd=tests, capture_output=True, check=True)
    value, x, violation = json.loads(run.stdout)
    assert violation < 1e-5
    return value, np.array(x[: program.size])


def read_sdpa(program, path):
    qics = pytest.importorskip("qics")
    program.write(path := path / "model.dat-s")
    result = qics.Solver(qics.io.read_sdpa(str(path)), verbose=0).solve()
    return program.constant - result["p_obj"], result["y_opt"].ravel()[: program.size]


@pytest.mark.parametrize("read", [read_cbf, read_sdpa])
@pytest.mark.parametrize("rank", [0, 3])
def test_file_round_trip_preserves_every_cone(read, rank, tmp_path):
    program, x, _ = build_planted_program(rank=rank)
    value, actual = read(program, tmp_path)
    assert value == pytest.approx(program.value(x), abs=1e-5)
    assert_allclose(actual, x, atol=1e-3)


@pytest.mark.parametrize("read", [read_cbf, read_sdpa])
def test_external_solution_maps_to_covariance(read, tmp_path):
    data = draw(REPORT_CORRELATION[:4, :4], 200)
    program = cg.compile(data, cg.Correlation(), constraints=lambda C: [C[0, 1] >= 0.2])
    value, x = read(program, tmp_path)
    own = solve(program)
    assert value == pytest.approx(own.objective, abs=1e-6)
    assert entry_error(program.covariance(x), program.covariance(own.x)) < 1e-4
    assert program.covariance(x)[0, 1] == pytest.approx(0.2, abs=1e-6)


@pytest.mark.parametrize(("suffix", "comment"), [(".cbf", "#"), (".dat-s", "*")])
def test_block_name_is_escaped_in_comment(suffix, comment, tmp_path):
    path = tmp_path / f"model{suffix}"
    Program([1], [Block("größe\nINJECTED", Cone.NONNEGATIVE, [[1]], [0])]).write(path)
    assert [line[0] for line in path.read_text("ascii").splitlines() if "INJECTED" in line] == [comment]


@pytest.mark.parametrize(("name", "cause"), [("model.mps", r"\.cbf"), ("absent/model.cbf", "cannot write")])
def test_invalid_path_raises_and_creates_no_file(name, cause, tmp_path):
    with pytest.raises(cg.InputError, match=cause):
        build_planted_program()[0].write(tmp_path / name)
    assert not os.listdir(tmp_path)


def test_failed_write_keeps_old_file(tmp_path):
    (path := tmp_path / "kept.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), replace_atomically(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_text()) == (["kept.txt"], "old")


def test_replacing_follows_link_and_keeps_permissions(tmp_path):
    (target := tmp_path / "private.txt").touch(0o600)
    (link := tmp_path / "link.txt").symlink_to(target)
    with replace_atomically(link) as scratch:
        scratch.write_text("new")
    assert link.is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new", 0o600)
