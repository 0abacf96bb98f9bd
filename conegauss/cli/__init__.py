"""The shell command."""

from conegauss.cli.commands import main

__all__ = ["main"]
