"""The interface that a solver implements, and its discovery through entry points."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache
from typing import Any

from conegauss.errors import Argument, InputError
from conegauss.ir.solution import Claim
from conegauss.ir.standard import StandardForm

Options = Mapping[str, Any]


class Backend(ABC):
    """A stateless adapter to one solver, which it imports only inside `solve`."""

    name: str = "unnamed"

    @abstractmethod
    def solve(self, form: StandardForm, options: Options, tolerance: float) -> Claim:
        """Solve `form`, which has at least one unknown.

        `options` go to the solver under its own names and win over `tolerance`; one that it does not take
        raises `InputError`. No outcome of the solve raises.
        """

    def memory(self, form: StandardForm, options: Options) -> float:
        """Return an estimate of the bytes that the solve would need; past the memory limit it is not started."""
        return 0.0


@cache
def _get_entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="conegauss.backends")}


def backend_names() -> list[str]:
    """Return the names of the installed backends."""
    return sorted(_get_entry_points())


def check_backend(backend: str | Backend, options: Options | None) -> None:
    """Refuse an unknown backend or malformed options, without importing any solver."""
    if options is not None and not (isinstance(options, Mapping) and all(isinstance(k, str) for k in options)):
        raise InputError(t"{Argument('backend_options')} must map the solver's option names to values, not {options!r}")
    if isinstance(backend, Backend):
        return
    if not isinstance(backend, str) or (backend != "auto" and backend not in _get_entry_points()):
        names = ", ".join(repr(name) for name in ["auto", *backend_names()])
        raise InputError(f"unknown backend {backend!r}; choose one of {names}")


@cache
def load_backend(name: str) -> Backend:
    try:
        return _get_entry_points()[name].load()()  # type: ignore[no-any-return]
    except Exception as error:  # the code of another package
        raise InputError(f"backend {name!r} cannot be loaded ({error!r}); reinstall its package") from error
