"""Write docs/api.md from the docstrings of the exports: `python docs/generate_api.py`."""

import annotationlib
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from textwrap import dedent
from typing import Any

import conegauss
from conegauss import plot
from conegauss.sklearn import StructuredCovariance

HEADER = """# API reference

`python docs/generate_api.py` writes this page from the docstrings. The examples assume `import numpy as np` and
`import conegauss as cg`, and `help()` shows the same text."""
TABLE_SECTIONS = ("Parameters", "Other Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns")


def list_exports() -> dict[str, Any]:
    """Return each public function and class by the name that a user writes."""
    return {
        **{f"cg.{name}": getattr(conegauss, name) for name in sorted(conegauss.__all__, key=str.lower)},
        **{f"plot.{name}": getattr(plot, name) for name in plot.__all__},
        "sklearn.StructuredCovariance": StructuredCovariance,
    }


def get_public_members(export: Any, *, inherited: bool = True) -> dict[str, Any]:
    """Return the methods and properties that conegauss defines for a class.

    With `inherited=False`, those of a base class that is itself exported are left out, overrides included.
    """
    bases = [base for base in getattr(export, "__mro__", ()) if base.__module__.startswith("conegauss")]
    exported_bases = [] if inherited else [base for base in bases[1:] if base.__name__ in conegauss.__all__]
    names = {name for base in bases for name in vars(base) if not name.startswith("_")}
    members = {name: inspect.getattr_static(export, name) for name in sorted(names)}
    return {
        name: getattr(export, name)
        for name, value in members.items()
        if isinstance(value, property | cached_property | classmethod | staticmethod) or inspect.isfunction(value)
        if getattr(value, "__module__", "conegauss").startswith("conegauss")
        if not getattr(value, "__name__", "").startswith("_")  # an alias of a method that only raises
        if not any(hasattr(base, name) for base in exported_bases)
    }


def format_signature(name: str, value: Any) -> str:
    """Return the call without annotations, or the bare name of a property or of a class that users do not build."""
    if not callable(value) or (inspect.isclass(value) and "Parameters\n---" not in (inspect.getdoc(value) or "")):
        return name
    signature = inspect.signature(value, annotation_format=annotationlib.Format.STRING)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def render_docstring(value: Any) -> Iterator[str]:
    """Yield the Markdown blocks of a NumPy-style docstring."""
    summary, *sections = re.split(r"(?m)^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(value) or "")
    yield summary.strip()
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title in TABLE_SECTIONS:
            rows = [f"| {title} | Description |", "|---|---|"]
            for head, description in re.findall(r"(?m)^(\S.*)\n?((?:(?: .*)?\n|(?: .*)\Z)*)", body):
                name, _, kind = head.partition(" : ")
                cells = f"`{name}`" + (f" ({kind})" if kind else ""), " ".join(description.split())
                rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
            yield "\n".join(rows)
        else:
            yield f"```pycon\n{dedent(body).strip()}\n```" if title == "Examples" else f"**{title}.** {body.strip()}"


def render_reference() -> str:
    """Return the text of the page."""
    exports = list_exports()
    anchors = [name.replace(".", "").lower() for name in exports]
    # The second of two headings that differ only in case, such as Fit and fit, gets a suffix.
    anchors = [anchor + "-1" * (anchor in anchors[:index]) for index, anchor in enumerate(anchors)]
    blocks = [HEADER, ",\n".join(f"[`{name}`](#{anchor})" for name, anchor in zip(exports, anchors, strict=True))]
    for name, export in exports.items():
        signature = format_signature(name, export)
        blocks += [f"## {name}", *([f"`{signature}`"] if signature != name else []), *render_docstring(export)]
        for member, value in get_public_members(export, inherited=False).items():
            blocks += [f"### `{format_signature(f'{export.__name__}.{member}', value)}`", *render_docstring(value)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_reference(), encoding="utf-8")
