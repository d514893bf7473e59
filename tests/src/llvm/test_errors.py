"""A failure of llvmlite falls back to XLA with one warning. A bug in a kernel raises."""

from unittest.mock import Mock

import jax
import pytest
from llvmlite import binding as llvm
from llvmlite import ir
from processes import run_script
from reference import apply_formula, assert_close, draw_normal

import jax_layernorm as ln
from jax_layernorm._src.backends.cpu import kernel
from jax_layernorm._src.llvm.tracing import emit_if, to_scalar

pytestmark = pytest.mark.usefixtures("cpu", "unoptimized", "fresh_compiler")

X = draw_normal((3, 40))
REMOVED = object()


def run_layer(**options):
    return jax.jit(lambda x: ln.layer_norm(x, **options))(X)


def create_failing_mock(error_type):
    return Mock(side_effect=error_type("a fault"))


@pytest.mark.regression
@pytest.mark.parametrize(
    ("owner", "name", "replacement", "cause"),
    [
        (llvm, "get_host_cpu_features", create_failing_mock(RuntimeError), "RuntimeError: a fault"),
        (llvm, "create_new_module_pass_manager", REMOVED, "AttributeError.*pass_manager"),
        (llvm.TargetMachine, "emit_object", lambda self: None, "TypeError.*argument"),
        (llvm.JITLibraryBuilder, "link", create_failing_mock(KeyError), "KeyError: 'a fault'"),
        (ir.Module, "__repr__", lambda self: "not IR", "RuntimeError: LLVM IR parsing error"),
        (ir.IRBuilder, "fmul", create_failing_mock(AssertionError), "AssertionError: a fault"),
        (ir.IRBuilder, "bitcast", REMOVED, "AttributeError.*bitcast"),
        (ir.IRBuilder, "load", lambda self, pointer: None, "TypeError.*keyword argument"),
        (ir, "ArrayType", REMOVED, "AttributeError.*ArrayType"),
        (ir, "ArrayType", ir.FunctionType, "TypeError.*not iterable"),
    ],
    ids=[
        "detection_raises",
        "function_is_removed",
        "method_is_changed",
        "linker_raises",
        "ir_is_rejected",
        "builder_raises",
        "builder_method_is_removed",
        "builder_method_is_changed",
        "type_is_removed",
        "type_raises",
    ],
)
def test_a_failure_of_llvmlite_falls_back(owner, name, replacement, cause, monkeypatch):
    if replacement is REMOVED:
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, name, replacement)
    with pytest.warns(RuntimeWarning, match=f"uses XLA in place of 'llvm'.*{cause}") as caught:
        for _ in range(2):
            assert_close(run_layer(), apply_formula(X))
    assert len(caught) == 1
    with pytest.raises(ValueError, match=f"could not be built.*{cause}"):
        run_layer(implementation="llvm")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("llvmlite_is_missing", "llvmlite"),
        ("llvmlite_lacks_a_type", "IntType"),
        ("jaxlib_rejects_the_handler", "version"),
    ],
)
def test_a_failure_to_load_falls_back(fault, cause):
    (warning,) = run_script("break_compiler.py", fault).splitlines()
    assert "uses XLA" in warning
    assert cause in warning.partition("because")[2]


@pytest.mark.regression
@pytest.mark.parametrize("error_type", [RuntimeError, AttributeError, TypeError])
def test_a_bug_in_a_kernel_raises(error_type, monkeypatch):
    def raise_in_branch(*arguments):
        with emit_if(to_scalar(1)):  # The error passes through a context manager of llvmlite.
            raise error_type("a bug")

    monkeypatch.setattr(kernel, "run_layer", raise_in_branch)
    with pytest.raises(error_type, match="a bug"):
        run_layer()


def test_a_bad_setting_raises(monkeypatch):
    monkeypatch.setenv("JAX_LAYERNORM_DISABLE_CPU_FEATURES", "avx512")
    with pytest.raises(ValueError, match=r"^JAX_LAYERNORM_DISABLE_CPU_FEATURES may name"):
        run_layer()


@pytest.mark.regression
def test_every_fallback_fails_the_test_suite(monkeypatch):
    """pyproject.toml turns the warning into an error."""
    monkeypatch.delattr(llvm, "parse_assembly")
    for _ in range(2):
        with pytest.raises(RuntimeWarning, match="uses XLA"):
            run_layer()
