"""Every export and public member has a docstring, every example runs, and the API reference is current."""

import doctest
import inspect

import numpy as np
import pytest
from matplotlib import pyplot
from pages import ROOT, prepare, skip_if_imports_are_missing

import conegauss as cg
from docs.generate_api import get_public_members, list_exports, render_reference

EXPORTS = list_exports()
parametrize_exports = pytest.mark.parametrize("name", EXPORTS)


@parametrize_exports
def test_export_and_public_members_are_documented(name):
    export = EXPORTS[name]
    assert "Examples\n--------\n" in (inspect.cleandoc(export.__doc__ or "")), "the docstring has no Examples section"
    assert [member for member, value in get_public_members(export).items() if not inspect.getdoc(value)] == []


@parametrize_exports
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(prepare(tmp_path))
    export = EXPORTS[name]
    runner = doctest.DebugRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    try:
        for value in [export, *get_public_members(export).values()]:
            text = inspect.getdoc(value) or ""
            skip_if_imports_are_missing(text)
            runner.run(doctest.DocTestParser().get_doctest(text, {"np": np, "cg": cg}, name, None, None))
    except doctest.DocTestFailure as failure:
        pytest.fail(f"{failure.example.source}expected:\n{failure.example.want}got:\n{failure.got}", pytrace=False)
    except doctest.UnexpectedException as failure:
        raise failure.exc_info[1] from None
    finally:
        pyplot.close("all")


def test_api_reference_is_current():
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == render_reference(), "run docs/generate_api.py"
