"""The suites: one module for each subject, discovered automatically.

A module defines `generate_benchmarks(executables)`, which yields its benchmarks and targets. Its docstring is its
section of docs/benchmarks.md: the first line is the heading, and the rest precedes the table.
"""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

from benchmarks.records import Benchmark
from benchmarks.targets import Target

type SuiteItems = Iterator[Benchmark | Target]

# The order of the manual. Suites that are not listed go between the two groups, alphabetically.
_FIRST = ("cases", "toeplitz", "large", "missing", "geodesics")
_LAST = ("approximations", "setup", "backends", "reliability", "interfaces", "tables", "imports")
_MODULES = {module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")}
SUITE_NAMES = [name for name in (*_FIRST, *sorted(_MODULES - {*_FIRST, *_LAST}), *_LAST) if name in _MODULES]


def load_suite(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")
