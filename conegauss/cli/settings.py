"""KEY=VALUE settings, and approximations from their shell spelling."""

import json
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import conegauss as cg
from conegauss.errors import InputError


def pop_options[T](kind: type[T], options: dict[str, Any]) -> T:
    """Build the dataclass `kind` from those `options` that are its fields, and remove them."""
    return kind(**{field.name: options.pop(field.name) for field in fields(kind) if field.name in options})  # type: ignore[arg-type]


def parse_value(text: str) -> Any:
    """Return `text` as a number, a boolean or another JSON value if it is one, and otherwise unchanged."""
    for convert in (int, float, lambda text: json.loads(text.lower() if text.isalpha() else text)):
        try:
            return convert(text)
        except ValueError:
            continue
    return text


def parse_settings(pairs: Iterable[str]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"{pair!r} is not a setting; write KEY=VALUE")
        settings[key.strip()] = parse_value(text.strip())
    return settings


def parse_approximation(spec: str) -> Any:
    name, _, arguments = spec.partition(":")
    kind: Any = {"rational": cg.Rational, "segments": cg.Segments}.get(name.lower())
    if kind is None:
        raise InputError(f"there is no approximation {name!r}; choose rational or segments")
    given, known = parse_settings(filter(None, arguments.split(","))), [field.name for field in fields(kind)]
    for key in given:
        if key not in known:
            raise InputError(f"{name} has no setting {key!r}; its settings are {', '.join(known)}")
    return kind(**given)
