"""The package as users get it: built, installed without extras, and run outside the checkout.

No index is needed. A clean environment gets links to just the packages that the core declares, and theirs.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from pages import PAGES, ROOT, SHELLS, blocks, commands, prepare, run_shell

SOURCES = ("pyproject.toml", "README.md", "LICENSE", "conegauss", "backends")
DATA = "tests/cases/compound_symmetry_orthodont.csv"


def run_command(*command, cwd):
    process = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def link_requirements(requirements, packages):
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            distribution = metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(distribution.locate_file(top))
            link_requirements(distribution.requires or [], packages)


def install_wheel(wheel, directory):
    """Return the Python of a new environment that holds the wheel and what it requires."""
    venv.create(directory, symlinks=True)
    python = directory / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
    link_requirements(
        tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"],
        packages,
    )
    run_command(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-index",
        "--no-compile",
        wheel,
        cwd=directory,
    )
    return python


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, directory)
    return directory


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, which is thus tested too."""
    directory = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, repository, cwd=directory)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def core(wheel, tmp_path_factory):
    return install_wheel(wheel, tmp_path_factory.mktemp("core"))


def check_readme_example(python, directory):
    prepare(directory)
    example = next(code for language, _, code in blocks(PAGES[0]) if language == "python")
    printed = run_command(python, "-I", "-c", f"{example}\nimport conegauss; print(conegauss.__file__)", cwd=directory)
    assert Path(printed.splitlines()[-1]).is_relative_to(python.parent.parent)
    shell = [line for kind, _, code in blocks(PAGES[0]) if kind in SHELLS for line, _ in commands(code)]
    process = run_shell(next(line for line in shell if line.startswith("conegauss ")), directory, python)
    assert process.returncode == 0, process.stdout


def test_wheel_contains_every_module_and_type_markers(wheel):
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    expected = {"conegauss/py.typed", "conegauss_backends/py.typed"}
    for source, package in {"conegauss": "conegauss", "backends": "conegauss_backends"}.items():
        expected |= {f"{package}/{path.relative_to(ROOT / source)}" for path in (ROOT / source).rglob("*.py")}
    assert shipped == expected


def test_wheel_runs_readme_example(core, tmp_path):
    check_readme_example(core, tmp_path)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_url_install_runs_readme_example(repository, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run_command(*git, "init", cwd=repository)
    run_command(*git, "add", *SOURCES, cwd=repository)
    run_command(*git, "commit", "--message", "Snapshot", cwd=repository)
    # The two halves of `pip install git+URL`, so that the build can use this environment's setuptools.
    url = f"git+{repository.as_uri()}"
    run_command(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        url,
        cwd=tmp_path,
    )
    check_readme_example(install_wheel(next(tmp_path.glob("*.whl")), tmp_path / "environment"), tmp_path)


WITHOUT_EXTRAS = f"""
import json, pandas, conegauss as cg
from conegauss import plot
data = pandas.read_csv({DATA!r})
for backend in ("auto", "clarabel", "scs"):
    fit = cg.fit(data, cg.Toeplitz(), backend=backend, constraints=lambda C: [C[0, 0] <= 6])
    assert abs(fit.covariance[0, 0] - 6) < 1e-5
assert len(cg.compare(cg.fit_many([data, data], cg.Toeplitz()))) == 2
long = data.reset_index().melt("index")
features = {{
    "plot": lambda: plot.heatmaps(fit),
    "sklearn": lambda: __import__("conegauss.sklearn"),
    "formula": lambda: cg.repeated_measures(long, "index", "variable", "value", "variable"),
    "mosek": lambda: cg.fit(data, cg.Toeplitz(), backend="mosek"),
    "picos": lambda: cg.fit(data, cg.Toeplitz(), backend="picos"),
}}
messages = dict.fromkeys(features, "no error")
for extra, feature in features.items():
    try:
        feature()
    except cg.ConegaussError as error:
        messages[extra] = str(error)
print(json.dumps(messages))
"""


def test_core_runs_without_extras_and_errors_name_the_extra(core, tmp_path):
    messages = json.loads(run_command(core, "-I", "-c", WITHOUT_EXTRAS, cwd=prepare(tmp_path)))
    process = run_shell(f"conegauss fit {DATA} --plot fit.png", tmp_path, core)
    assert process.returncode == 2
    for extra, message in [*messages.items(), ("plot", process.stdout)]:
        assert f"conegauss[{extra}]" in message


SLOW_IMPORTS = {
    "clarabel",
    "scs",
    "mosek",
    "picos",
    "cvxpy",
    "pandas",
    "polars",
    "matplotlib",
    "sklearn",
    "joblib",
    "tqdm",
}
SLOW_IMPORTS |= {"scipy.optimize", "scipy.stats", "scipy.special", "scipy.fft"}


@pytest.mark.parametrize(
    ("code", "forbidden"),
    [
        ("import conegauss as cg; cg.fit, cg.fit_many, cg.Geodesic, cg.embed", SLOW_IMPORTS | {"click"}),
        (f"from conegauss.cli import main; main(['fit', {DATA!r}, '--json', '-s', 'toeplitz'])", SLOW_IMPORTS),
    ],
    ids=["import", "shell command"],
)
def test_slow_imports_are_deferred(code, forbidden):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    loaded = run_command(sys.executable, "-c", f"{report}\n{code}", cwd=ROOT).splitlines()[-1].split()
    assert "conegauss" in loaded
    assert not forbidden.intersection(loaded)
