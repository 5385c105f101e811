"""Runs Python in a new process, for what happens only once in each."""

import os
import subprocess
import sys
from pathlib import Path

import treadle


def python(*arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    """Runs the interpreter with the package under test, and these environment variables added."""
    environment = os.environ | {"PYTHONPATH": str(Path(treadle.__file__).parents[1])} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def output(*arguments: str, **variables: str) -> str:
    """Returns what `python` printed, having checked that it succeeded."""
    result = python(*arguments, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
