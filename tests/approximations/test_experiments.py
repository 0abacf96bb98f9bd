"""The script behind docs/experiments.md, on a few trials."""

import subprocess
import sys

from pages import ROOT


def test_script_draws_its_figures_and_prints_counts_of_manual(tmp_path):
    names = ["counts", "correlation", "tree"]
    command = [sys.executable, "-m", "benchmarks.experiments", *names, "--trials", "2", "-o", tmp_path]
    printed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, encoding="utf-8").stdout
    assert {path.name for path in tmp_path.iterdir()} == {f"experiment-{name}.png" for name in names}
    counts = [line.split("|", 2)[2] for line in printed.splitlines() if line.startswith(("| abs", "| rel"))]
    page = (ROOT / "docs" / "experiments.md").read_text(encoding="utf-8")
    assert len(counts) == 4
    assert all(row in page for row in counts)
