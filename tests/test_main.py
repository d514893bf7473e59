"""python -m jax_layernorm."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processes import SCRIPTS, run_script

import jax_layernorm as ln
from jax_layernorm import __main__ as command
from jax_layernorm._src.frontend import flax_support
from jax_layernorm._src.self_check import sections


@pytest.fixture
def replace_worker(monkeypatch):
    """Returns a function that makes each section run a script in place of the real worker."""

    def replace(script_name, *arguments):
        worker = [sys.executable, "-u", SCRIPTS / script_name, *arguments]
        monkeypatch.setattr(command, "WORKER", worker)

    return replace


@pytest.fixture
def small_untimed_case(monkeypatch):
    monkeypatch.setattr(sections, "CASES", [sections.Case("LayerNorm", "float32", (8, 64))])
    monkeypatch.setattr(
        sections, "time_interleaved", lambda calls, round_count: dict.fromkeys(calls, 1.0)
    )


@pytest.mark.slow
def test_the_report(replace_worker, monkeypatch, capfd):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    replace_worker("self_check_small_worker.py")
    assert command.main(["llvm", "default"]) == 0
    printed = capfd.readouterr().out
    assert printed.startswith(f"jax_layernorm {ln.__version__}")
    assert f"jax {jax.__version__}\n" in printed
    assert re.search(r"LayerNorm float32 8x64 .*\dx .*\dx", printed)
    assert all(name in printed for name in sections.HARD_DISTRIBUTIONS)
    assert "backward float32[8, 64] on " in printed


@pytest.mark.slow
def test_the_command_itself_starts_no_back_end():
    printed = run_script("self_check_without_platform.py", "mosaic_gpu")
    assert "mosaic_gpu: JAX sees no GPU" in printed


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (str(command.WRONG_VALUES), "llvm gave wrong values"),
        ("139", "llvm crashed with exit status 139"),
        ("hang", "llvm hung"),
    ],
)
def test_a_fault_stays_in_its_section(fault, message, replace_worker, capfd):
    replace_worker("self_check_faulty_worker.py", fault)
    assert command.main(["--timeout", "3"]) == 1
    printed = capfd.readouterr().out
    assert re.findall(r"row (\w+)", printed) == list(command.SECTIONS)
    assert message in printed
    assert printed.endswith("FAILED: llvm\n")


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda y, x: y.at[3, 5].add(1e-3),
        lambda y, x: y + (y - jax.lax.stop_gradient(y)) / 100,
        lambda y, x: jnp.where(x > 1e29, jnp.nan, y),
    ],
    ids=["one value", "gradients only", "hard input only"],
)
def test_a_wrong_value_is_found(corrupt, small_untimed_case, monkeypatch, capfd):
    normalize = flax_support.normalize
    monkeypatch.setattr(
        flax_support, "normalize", lambda m, i, *rest: corrupt(normalize(m, i, *rest), i.x)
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
def test_invalid_arguments_are_refused(arguments, capfd):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert "sections are xla, llvm" in capfd.readouterr().err
