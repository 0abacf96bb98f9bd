"""The layout that docs/architecture.md describes."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import conegauss

ROOT = Path(conegauss.__file__).parent
PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
del MODULES["__init__"]
# One row of the page's first table is one layer.
LAYERS = {
    name: index
    for index, row in enumerate(re.findall(r"(?m)^\| (`.*?) \|", PAGE.partition("\n## ")[0]))
    for name in re.findall(r"`(\w+)/?`", row)
}


def find_imports(node):
    """Yield the modules of the package that `node` imports at run time, inside functions too."""
    if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "conegauss":
        for alias in node.names:
            name = f"{node.module}.{alias.name}".removeprefix("conegauss.")
            yield name if name in MODULES else name.rpartition(".")[0]
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from find_imports(child)


IMPORTS = {
    name: set(find_imports(ast.parse(path.read_text(encoding="utf-8")))) - {""} for name, path in MODULES.items()
}


def test_imports_have_no_cycle():
    # `Structure.__add__` returns a subclass of `Structure`, which it imports when it is called.
    imports = IMPORTS | {"structures.base": IMPORTS["structures.base"] - {"structures.algebra"}}
    assert set(TopologicalSorter(imports).static_order()) == set(MODULES)


def test_packages_import_only_from_earlier_layers():
    pairs = {(name.partition(".")[0], other.partition(".")[0]) for name, others in IMPORTS.items() for other in others}
    assert {(name, other) for name, other in pairs if LAYERS[other] > LAYERS[name]} == set()


def test_optimizer_imports_no_statistics():
    imported = {other.partition(".")[0] for name in IMPORTS if name.startswith("optimize") for other in IMPORTS[name]}
    assert imported == {"errors", "utils", "ir", "optimize"}


@pytest.mark.parametrize("directory", sorted({path.parent for path in MODULES.values()}), ids=lambda path: path.name)
def test_package_has_at_most_15_modules(directory):
    assert Counter(path.parent for path in ROOT.rglob("*.py"))[directory] <= 15
