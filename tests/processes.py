"""Runs scripts in fresh interpreters."""

import os
import subprocess
import sys
import textwrap


def start(script, *arguments, **environment):
    overrides = {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | overrides,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output(process):
    """Returns the stdout of `process`, which must exit with status 0."""
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, stderr
    return stdout.strip()


def run_python(script, *arguments, **environment):
    return output(start(script, *arguments, **environment))
