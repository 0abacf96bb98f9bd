"""The package shown in docs/writing-a-backend.md is installed and run as that page says."""

import os
import shlex
import subprocess
import sys

import pytest
from pages import ROOT, blocks, commands


def test_documented_package_installs_and_conforms(tmp_path):
    pytest.importorskip("qics")
    first = {}
    for language, _, code in blocks(ROOT / "docs" / "writing-a-backend.md"):
        first.setdefault(language, code)
    (source := tmp_path / "source").mkdir()
    (source / "pyproject.toml").write_text(first["toml"], encoding="utf-8")
    (source / "conegauss_qics.py").write_text(first["python"], encoding="utf-8")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)

    command, shown = commands(first["text"])[-1]
    run = subprocess.run(
        [sys.executable, *shlex.split(command)[1:]],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert (run.stdout, run.returncode) == (shown, 0), run.stderr
