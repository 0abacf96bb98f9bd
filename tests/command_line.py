"""Running the shell command in this process."""

import json
import shlex

import pytest
from click.testing import CliRunner

from conegauss.cli import main


def run(line, **options):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False, **options)


def run_json(line, **options):
    result = run(f"{line} --json", **options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)
