"""python -m jax_layernorm."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processes import run_python

import jax_layernorm as ln
from jax_layernorm import __main__ as command
from jax_layernorm._src.frontend import flax_support
from jax_layernorm._src.self_check import sections

SMALL = [sections.Case("LayerNorm", "float32", (8, 64))]


@pytest.fixture
def worker(monkeypatch):
    """Has each section run a script in place of the real one."""
    return lambda script: monkeypatch.setattr(command, "WORKER", [sys.executable, "-uc", script])


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(sections, "CASES", SMALL)
    monkeypatch.setattr(
        sections, "time_interleaved", lambda calls, round_count: dict.fromkeys(calls, 1.0)
    )


def test_the_report(worker, monkeypatch, capfd):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    worker(f"""
import sys
from jax_layernorm import __main__
from jax_layernorm._src.self_check import sections
from jax_layernorm._src.self_check.sections import Case
sections.CASES = {SMALL}
sys.exit(__main__.main(["--worker", sys.argv[1]]))""")
    assert command.main(["llvm", "default"]) == 0
    printed = capfd.readouterr().out
    assert printed.startswith(f"jax_layernorm {ln.__version__}")
    assert f"jax {jax.__version__}\n" in printed
    assert re.search(r"LayerNorm float32 8x64 .*\dx .*\dx", printed)
    assert all(name in printed for name in sections.HARD_DISTRIBUTIONS)
    assert "backward float32[8, 64] on " in printed


def test_the_command_itself_starts_no_back_end():
    script = """
        import runpy, jax
        jax.config.update("jax_platforms", "absent")  # the worker still has JAX_PLATFORMS=cpu
        runpy.run_module("jax_layernorm", run_name="__main__")
    """
    assert "mosaic_gpu: JAX sees no GPU" in run_python(script, "mosaic_gpu")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (f"sys.exit({command.WRONG_VALUES})", "llvm gave wrong values"),
        ("os._exit(139)", "llvm crashed with exit status 139"),
        ("time.sleep(600)", "llvm hung"),
    ],
)
def test_a_fault_stays_in_its_section(fault, message, worker, capfd):
    worker(f"import os, sys, time\nprint('row', sys.argv[1])\nif 'llvm' in sys.argv: {fault}")
    assert command.main(["--timeout", "3"]) == 1
    printed = capfd.readouterr().out
    assert re.findall(r"row (\w+)", printed) == list(command.SECTIONS)
    assert message in printed
    assert printed.endswith("FAILED: llvm\n")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y, x: y.at[3, 5].add(1e-3),
        lambda y, x: y + (y - jax.lax.stop_gradient(y)) / 100,
        lambda y, x: jnp.where(x > 1e29, jnp.nan, y),
    ],
    ids=["one value", "gradients only", "hard input only"],
)
def test_a_wrong_value_is_found(spoil, small, monkeypatch, capfd):
    normalize = flax_support.normalize
    monkeypatch.setattr(
        flax_support, "normalize", lambda m, i, *rest: spoil(normalize(m, i, *rest), i.x)
    )
    assert command.main(["--worker", "xla"]) == command.WRONG_VALUES
    assert "WRONG" in capfd.readouterr().out


def test_every_copy_of_an_accelerator_s_input_is_checked():
    expected = np.ones((2, 4))
    for wrong in (0, 2):
        assert sections.compute_error(jnp.ones((6, 4)).at[3, 1].set(wrong), expected) == 1


def test_a_refusal_is_a_row_and_no_fault(capfd):
    case = sections.Case("RMSNorm", "bfloat16", (8, 1))
    assert sections.check_case(case, {"RMSNorm": ln.RMSNorm}, "mosaic_gpu")
    assert "does not support this call" in capfd.readouterr().out


@pytest.mark.parametrize("arguments", [["cuda"], ["--timeout", "0"]])
def test_mistakes(arguments, capfd):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert "sections are xla, llvm" in capfd.readouterr().err
