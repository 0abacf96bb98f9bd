"""Every code block of the README and the manual is run, page by page, and every link resolves."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
from matplotlib import pyplot
from pages import PAGES, ROOT, SHELLS, blocks, commands, prepare, run_shell, shows, skip_if_imports_are_missing

# A pycon block is a docstring example, which test_docstrings.py runs.
NOT_CODE = ("", "pycon", "text", "toml", "json", "csv", "math")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def check_without_running(words):
    """True for a command that would install, or run these tests or a benchmark, after checking what it names.

    test_packaging.py does the installs, and the benchmarks have their own tests.
    """
    if "pip" in words and "install" in words:
        for extras in re.findall(r"(?:\.|conegauss)\[(.*?)\]", " ".join(words)):
            assert set(extras.split(",")) <= set(PROJECT["optional-dependencies"])
        return True
    scripts = [word for word in words if word.removeprefix("./").startswith(("benchmarks/", ".ci/", "docs/"))]
    if "-m" in words and (module := words[words.index("-m") + 1]).startswith("benchmarks"):
        path = ROOT / module.replace(".", "/")
        assert path.with_suffix(".py").is_file() or (path / "__main__.py").is_file()
        return True
    if runs_checks := bool({"pytest", "ruff", "mypy"} & set(words)):
        scripts += [word for word in words if word.startswith("tests/")]
    for script in scripts:
        assert (ROOT / script).exists()
    return runs_checks or bool(scripts)


def run_console(code, directory, location):
    for command, expected in commands(code):
        if check_without_running(shlex.split(command.replace("\\\n", " ").split("\n")[0], comments=True)):
            continue
        process = run_shell(command, directory)
        assert (process.returncode != 0) == ("error:" in expected), f"{location}: {command}\n{process.stdout}"
        assert not expected.strip() or shows(expected, process.stdout), (
            f"{location}: {command} prints\n{process.stdout}"
        )


@parametrize_pages
def test_python_and_shell_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(prepare(tmp_path))
    namespace = {"__name__": "__main__"}
    try:
        for language, line, code in blocks(page):
            assert language in ("python", "r", *SHELLS, *NOT_CODE), f"{page.name}:{line} would never be run"
            if language == "python":
                skip_if_imports_are_missing(code)
                exec(compile("\n" * (line - 1) + code, str(page), "exec"), namespace)
            elif language in SHELLS:
                run_console(code, tmp_path, f"{page.name}:{line}")
    finally:
        pyplot.close("all")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(block[0] == "r" for block in blocks(page))],
    ids=lambda page: page.name,
)
def test_r_blocks(page, tmp_path):
    environment = {**os.environ, "RETICULATE_PYTHON": sys.executable}
    probe = ["Rscript", "-e", "find.package('nlme'); stopifnot(reticulate::py_numpy_available(TRUE))"]
    if not shutil.which("Rscript") or subprocess.run(probe, env=environment, capture_output=True).returncode:
        pytest.skip("needs R with nlme and a reticulate that supports NumPy 2")
    (tmp_path / "page.R").write_text("".join(code for language, _, code in blocks(page) if language == "r"))
    process = subprocess.run(
        ["Rscript", "page.R"],
        cwd=prepare(tmp_path),
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "Warning" not in process.stderr


@parametrize_pages
def test_relative_links_resolve(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_console_mismatch_is_detected(tmp_path):
    run_console("$ echo took 12 ms in all\ntook 3.5 ms …\n$ sed s/./b/ <<END\n$ a\nEND\nb a\n", tmp_path, "page")
    for code in ["$ echo one\ntwo\n", "false\n", "$ false | true\n", '$ pip install ".[none]"\n']:
        with pytest.raises(AssertionError):
            run_console(code, tmp_path, "page")
