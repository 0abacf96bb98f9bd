"""The code blocks of the README and the manual, and how each kind is run."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from reference import CASES

ROOT = CASES.parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The test extra leaves these out on a Python that has no wheels for them.
OPTIONAL_MODULES = ("cvxpy", "picos", "qics")
SHELLS = ("console", "sh", "bash")


def blocks(page):
    """(language, first line, code) for each fenced block."""
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(r"^( *)```([^\n]*)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL):
        code = re.sub(rf"(?m)^{match[1]}", "", match[3])
        yield match[2].strip().lower(), text.count("\n", 0, match.start(3)) + 1, code


def commands(code):
    """(command, the output shown below it). In a block with no prompt, every line is a command."""
    if not re.search(r"(?m)^\$ ", code):
        return [(line, "") for line in code.replace("\\\n", " ").splitlines() if line.strip()]
    pattern = r"(?ms)^\$ ([^\n]*<< ?'?(\w+)'?[^\n]*\n.*?^\2$|(?:[^\n]*\\\n)*[^\n]*)\n(.*?)(?=^\$ |\Z)"
    return [(command, shown) for command, _, shown in re.findall(pattern, code)]


def shows(shown, printed):
    """Whether `printed` is what a page shows, but for spacing, times and whatever … stands for."""

    def plain(text):
        return " ".join(re.sub(r"\b[\d.]+(e-\d+)? ?[mµ]?s\b", "TIME", text).split())

    return re.fullmatch(".*".join(re.escape(part.strip()) for part in plain(shown).split("…")), plain(printed))


def skip_if_imports_are_missing(code):
    for module in OPTIONAL_MODULES:
        if re.search(rf"\b(import|from) {module}\b", code):
            pytest.importorskip(module)


def prepare(directory):
    shutil.copytree(CASES, directory / CASES.relative_to(ROOT))
    return directory


def run_shell(command, directory, python=sys.executable):
    """Run with this Python's commands first on the path; errors are mixed into the output."""
    environment = {**os.environ, "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("PYTHONPATH", None)
    return subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", command],
        cwd=directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=600,
    )
