"""Compiling and linking: the cache key, the limit on code, concurrency and interrupts."""

import logging
from unittest.mock import Mock

import jax
import llvmlite
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from llvmlite import binding as llvm
from processes import read_stdout, run_script, start_script
from reference import apply_formula, assert_close, count_kernel_calls, draw_normal
from traced import call_traced

import jax_layernorm as ln
from jax_layernorm._src.llvm import compiler, functions, host

pytestmark = pytest.mark.usefixtures("cpu")


def add(value, constant):
    return value + constant


def test_functions_of_one_name_differ_by_their_code():
    assert [call_traced(add, np.int64(10), constant) for constant in (1, 2)] == [11, 12]


@pytest.mark.regression
@pytest.mark.parametrize(
    "changed",
    [None, "source", "llvmlite", "llvm", "triple", "name", "features", "disabled_features"],
)
def test_stored_code_is_reused_only_if_nothing_changed(changed, fresh_compiler, monkeypatch):
    """The mock always generates code for this processor, so the test can pretend to be on any."""
    processor = host.get_processor()
    machine = compiler.get_target_machine(processor)
    monkeypatch.setattr(compiler, "get_target_machine", Mock(return_value=machine))
    call_traced(add, np.int64(10), 1)

    functions._compile_function.cache_clear()
    compiler._addresses_by_symbol.clear()
    constant = 2 if changed == "source" else 1
    if changed == "llvmlite":
        monkeypatch.setattr(llvmlite, "__version__", "99")
    elif changed == "llvm":
        monkeypatch.setattr(llvm, "llvm_version_info", (99, 0, 0))
    elif changed in processor._fields:
        value = frozenset(["other"]) if changed.endswith("features") else "other"
        monkeypatch.setattr(host, "get_processor", lambda: processor._replace(**{changed: value}))
    assert call_traced(add, np.int64(10), constant) == 10 + constant
    assert compiler.get_target_machine.call_count == (1 if changed is None else 2)


@pytest.mark.slow
def test_concurrent_threads_and_processes_fill_a_cache_for_the_next(cache_directory):
    processes = [start_script("compile_on_threads.py") for _ in range(2)]
    outputs = {read_stdout(process) for process in processes}
    assert "{1} True" in outputs
    assert outputs <= {"{1} True", "{1} False"}
    assert run_script("compile_on_threads.py") == "{1} False"


def jit_layer(**options):
    """Returns a new function, which JAX must lower again."""
    return jax.jit(lambda x: ln.layer_norm(x, **options))


@pytest.mark.regression
def test_past_the_limit_only_new_kernels_use_xla(fresh_compiler, monkeypatch, caplog):
    old_x = draw_normal((3, 40))
    new_x = draw_normal((3, 41))
    assert count_kernel_calls(jit_layer(), old_x) == (1, 0)
    limit = len(compiler._addresses_by_symbol) + 1  # The next kernel reaches it partway.
    monkeypatch.setattr(compiler, "MAX_FUNCTION_COUNT", limit)
    with caplog.at_level(logging.INFO, "jax_layernorm"):
        for x in (new_x, old_x):
            assert_close(jit_layer()(x), apply_formula(x))
    reason = f"this process has reached its limit of {limit} compiled functions"
    assert caplog.messages == [
        f"forward float32[3, 41] on xla; not llvm: {reason}",
        "forward float32[3, 40] on llvm",
    ]
    with pytest.raises(ValueError, match=reason):
        jit_layer(implementation="llvm")(new_x)
    assert len(compiler._addresses_by_symbol) == limit


@pytest.mark.regression
def test_the_limit_can_be_reached_while_xla_partitions(fresh_compiler, monkeypatch):
    """Under Auto mesh axes, a kernel is compiled inside a callback from XLA's compiler."""
    monkeypatch.setattr(compiler, "MAX_FUNCTION_COUNT", 0)
    mesh = Mesh(jax.devices("cpu"), "batch")
    x = draw_normal((8, 40))
    sharded_x = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
    actual, expected = (
        jax.jit(jax.grad(lambda x, layer=layer: (layer(x) ** 3).sum()))(sharded_x)
        for layer in (ln.layer_norm, apply_formula)
    )
    assert_close(actual, expected)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="limit of 0"):
        jit_layer(implementation="llvm")(sharded_x)


@pytest.mark.regression
def test_an_interrupt_just_after_linking_is_harmless(fresh_compiler, monkeypatch):
    link = llvm.JITLibraryBuilder.link

    def link_and_interrupt(*arguments):
        link(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llvm.JITLibraryBuilder, "link", link_and_interrupt)
        jit_layer()(draw_normal((3, 40)))
    assert count_kernel_calls(jit_layer(), draw_normal((3, 40))) == (1, 0)


@pytest.mark.slow
def test_an_interrupt_at_any_line_is_harmless(cache_directory):
    assert int(run_script("interrupt_each_line.py")) > 100
