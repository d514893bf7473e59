"""Checks every back end on this machine against float64, and times it beside Flax."""

import argparse
import contextlib
import platform
import subprocess
import sys
from importlib import metadata

from jax_layernorm import __version__
from jax_layernorm._src.backends.dispatch import IMPLEMENTATIONS

# Each section runs in a worker process, so that a crash loses only that section. The main process
# initialises no JAX back end, because only one process at a time can use a TPU.
WORKER = [sys.executable, "-X", "faulthandler", "-u", "-m", "jax_layernorm", "--worker"]
SECTIONS = (*IMPLEMENTATIONS, "default")
WRONG_VALUES = 10  # A worker exits with this status if a result is beyond its tolerance.


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m jax_layernorm", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all if none")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each section")
    parser.add_argument("--worker", choices=SECTIONS, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if set(options.sections) - set(SECTIONS) or not options.timeout > 0:
        parser.error(f"sections are {', '.join(SECTIONS)}, and --timeout is a positive number")
    if options.worker:
        return _run_worker(options.worker)

    print(f"jax_layernorm {__version__}, Python {platform.python_version()}, {platform.platform()}")
    plugins = [
        entry.dist.name for entry in metadata.entry_points(group="jax_plugins") if entry.dist
    ]
    for name in ("jax", "jaxlib", *plugins, "libtpu", "flax", "llvmlite", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            print(name, metadata.version(name), flush=True)
    failed_sections = []
    for section in options.sections or SECTIONS:
        if failure := _run_section(section, options.timeout):
            failed_sections.append(section)
            print(f"\n{section} {failure}", flush=True)
    print(f"\nFAILED: {', '.join(failed_sections)}" if failed_sections else "\nNo faults found.")
    return 1 if failed_sections else 0


def _run_worker(section: str) -> int:
    from jax_layernorm import LayerNorm, RMSNorm  # only workers import Flax
    from jax_layernorm._src.self_check import sections

    is_correct = sections.run_section(section, {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm})
    return 0 if is_correct else WRONG_VALUES


def _run_section(section: str, timeout: float) -> str | None:
    """Runs `section` in a worker process. Returns a description of its failure, or None."""
    worker = subprocess.Popen([*WORKER, section])
    try:
        status = worker.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"hung: it was stopped after {timeout:g} s (see --timeout)"
    finally:
        worker.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a hung driver can block SIGKILL
            worker.wait(10)
    outcomes = {0: None, WRONG_VALUES: "gave wrong values"}
    return outcomes.get(status, f"crashed with exit status {status}")


if __name__ == "__main__":
    sys.exit(main())
