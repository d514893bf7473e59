"""Which back end runs a call, and what the log and the warnings say about that."""

import logging
from functools import partial
from unittest.mock import Mock

import jax
import pytest
from reference import apply_formula, assert_close, count_kernel_calls, draw_normal

import jax_layernorm as ln
from jax_layernorm._src.backends import dispatch

pytestmark = pytest.mark.usefixtures("cpu", "unoptimized")


def run_step(x, **options):
    y, pullback = jax.vjp(partial(ln.layer_norm, **options), x)
    return y, pullback(y)


@pytest.mark.parametrize(
    ("names", "calls"),
    [(("mosaic_gpu", "llvm", "xla"), (1, 1)), (["xla", "llvm"], (0, 0)), (("llvm",), (1, 1))],
)
def test_the_first_back_end_that_supports_the_call_is_used(names, calls):
    assert (
        count_kernel_calls(partial(run_step, implementation=names), draw_normal((5, 64))) == calls
    )


@pytest.mark.parametrize(("height", "calls"), [(8, (1, 1)), (2048, (0, 0))])
def test_a_large_input_is_not_transposed_for_the_kernel(height, calls):
    """The normalised axes are not adjacent, and the parameters vary along the outer one."""
    module = ln.LayerNorm(reduction_axes=(0, 2), feature_axes=0)
    x = draw_normal((4, height, 64))
    variables = {"params": ln.init(4)}
    assert count_kernel_calls(jax.grad(lambda x: module.apply(variables, x).var()), x) == calls


def test_the_logger_says_what_ran_and_why(caplog):
    x = draw_normal((3, 21))
    with caplog.at_level(logging.INFO, "jax_layernorm"):
        jax.jit(run_step)(x)
        jax.export.export(jax.jit(ln.layer_norm))(x)
    assert caplog.messages == [
        "forward float32[3, 21] on llvm",
        "backward float32[3, 21] on llvm",
        "forward float32[3, 21] on xla; not llvm: an exported program may run where the kernel "
        "cannot",
    ]


def test_the_logger_says_where_a_named_kernel_cannot_be_used(caplog):
    with caplog.at_level(logging.INFO, "jax_layernorm"):
        ln.layer_norm(draw_normal((0, 27)), implementation="llvm")
    assert caplog.messages == ["forward float32[0, 27], which is empty, on xla"]


@pytest.fixture
def break_cpu_kernel(monkeypatch):
    """Provides a function that makes the CPU back end raise the given error."""

    def install(error):
        registration = dispatch.Registration("cpu", Mock(side_effect=error))
        monkeypatch.setitem(dispatch.BACKENDS, "llvm", registration)

    monkeypatch.setattr(dispatch, "_warned_names", set())
    return install


def test_a_missing_compiler_warns_once(break_cpu_kernel):
    break_cpu_kernel(ImportError("no compiler"))
    x = draw_normal((3, 23))
    with pytest.warns(RuntimeWarning, match="no compiler") as caught:
        assert_close(jax.jit(run_step)(x)[0], apply_formula(x))
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"'llvm' does not support.*no compiler"):
        ln.layer_norm(x, implementation="llvm")


def test_each_broken_back_end_gets_its_own_warning(break_cpu_kernel, monkeypatch):
    break_cpu_kernel(ImportError("no compiler"))
    monkeypatch.setitem(dispatch.BACKENDS, "mosaic_gpu", dispatch.BACKENDS["llvm"])
    with pytest.warns(RuntimeWarning) as caught:
        ln.layer_norm(draw_normal((3, 29)), implementation=("mosaic_gpu", "llvm", "xla"))
    assert [str(warning.message).split("'")[1] for warning in caught] == ["mosaic_gpu", "llvm"]


def test_a_bug_in_a_back_end_raises(break_cpu_kernel):
    break_cpu_kernel(TypeError("a bug"))
    with pytest.raises(TypeError, match="a bug"):
        ln.layer_norm(draw_normal((3, 25)))


def test_a_named_kernel_runs_even_where_xla_is_faster():
    module = ln.LayerNorm(reduction_axes=1, implementation="llvm")
    layer = partial(module.apply, {"params": ln.init(64)})
    assert count_kernel_calls(layer, draw_normal((4, 2048, 64))) == (1, 0)
