"""Runs scripts in fresh interpreters."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"


def start_script(name, *arguments, **environment):
    """Starts tests/scripts/`name`, which can import the package and the tests' helper modules."""
    overrides = {variable: str(value) for variable, value in environment.items()}
    search_path = [str(SCRIPTS.parents[1]), str(SCRIPTS.parent), os.environ.get("PYTHONPATH")]
    defaults = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(filter(None, search_path))}
    return subprocess.Popen(
        [sys.executable, SCRIPTS / name, *map(str, arguments)],
        env=os.environ | defaults | overrides,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_script(name, *arguments, **environment):
    return read_stdout(start_script(name, *arguments, **environment))


def read_stdout(process):
    """Returns the stdout of `process`, which must exit with status 0."""
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, stderr
    return stdout.strip()
