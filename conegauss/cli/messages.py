"""Errors and notes for a terminal: one line each, with the shell's options in place of Python's arguments."""

import atexit
import gc
import io
import os
import sys
from typing import Any, NoReturn

import click

from conegauss.data.long_format import ORDERED_CATEGORIES
from conegauss.errors import Argument, ConegaussError, InputError, Message, PythonUsage
from conegauss.utils.labels import escape_control_characters

# The options whose names are not those of their Python arguments.
_OPTIONS = {"backend_options": "--backend-option", "penalty": "--l1", "data": "FILE"}
# The options of the command `fit`, which `commands` registers once it has defined them.
FIT_OPTIONS: set[str] = set()
# By their Python text, the usages that the shell spells in another way.
_USAGES = {
    "design=np.ones((d, 1))": "--design with one column of ones",
    "method=": "--test-method",
    "method='asymptotic'": "--test-method asymptotic",
    "method='profile'": "--intervals profile",
    "fit.minima": "minima in --json",
    "fit.parameter_standard_errors": "--intervals wald",
    ORDERED_CATEGORIES.name: "--visit-order",
}


def format_argument(argument: Argument) -> str:
    """Return the shell's spelling of a Python argument."""
    if isinstance(argument, PythonUsage) or str(argument) in _USAGES:
        return _USAGES.get(str(argument), f"{argument} (in Python)")
    option = _OPTIONS.get(argument.name, f"--{argument.name.replace('_', '-')}")
    if argument.name not in _OPTIONS and option not in FIT_OPTIONS:
        return f"{argument} (in Python)"
    value = argument.value.strip("'\"").removeprefix("cg.")
    value = value.removesuffix("()").lower() if value.endswith("()") else value
    return option if value in ("", "True") else f"{option} {value}"


def format_message(message: object) -> str:
    """Return an error or a text with its arguments spelled as options."""
    message = getattr(message, "message", message)
    return message.render(format_argument) if isinstance(message, Message) else str(message)


def print_message(kind: str, message: object) -> None:
    click.echo(f"{kind}: {escape_control_characters(' '.join(format_message(message).split()))}", err=True)


class ErrorReportingGroup(click.Group):
    """Prints each error on one line. Exits with 2 for invalid input, and with 1 when valid input has no estimate."""

    def main(self, *arguments: Any, **options: Any) -> NoReturn:
        # Collecting the modules of SciPy and pandas at exit would take a tenth of a short command's time.
        atexit.register(gc.freeze)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if sys.stderr is None:  # its descriptor was closed
            sys.stderr = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
        try:
            status = super().main(*arguments, **{**options, "standalone_mode": False}) or 0
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            status = error.exit_code
        except click.ClickException as error:
            print_message("error", error.format_message())
            status = error.exit_code
        except (ConegaussError, OSError) as error:
            print_message("error", error)
            status = 2 if isinstance(error, InputError) else 1
        except click.Abort:
            print_message("error", "interrupted")
            status = 130
        sys.exit(status)
