"""Tracing, the disk cache, and what can keep a kernel from loading."""

import ast
from pathlib import Path
from unittest.mock import Mock

import llvmlite
import numpy as np
import pytest
from processes import read_stdout, run_python, start_python
from traced import call_traced

from jax_layernorm._src.llvm import compiler, host


def test_the_toolkit_imports_nothing_of_the_layer():
    for path in Path(compiler.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jax_layernorm"):
                assert node.module.startswith("jax_layernorm._src.llvm"), path


def test_python_cannot_branch_on_a_traced_value():
    def branch(value):
        return 1 if value > 0 else 0

    with pytest.raises(TypeError, match="no truth value"):
        call_traced(branch, np.int64(1))


@pytest.fixture
def compile_object(monkeypatch):
    mock = Mock(return_value=b"machine code")
    monkeypatch.setattr(compiler, "compile_object", mock)
    return mock


def count_compilations(compile_object):
    """In two loads."""
    compile_object.reset_mock()
    for _ in range(2):
        assert compiler._load_or_compile("kernel", "") == b"machine code"
    return compile_object.call_count


def test_a_damaged_or_unwritable_cache_only_costs_time(compile_object, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_LAYERNORM_CACHE_DIR", str(tmp_path))
    assert count_compilations(compile_object) == 1
    (path,) = tmp_path.iterdir()
    for damaged in (path.read_bytes()[:-1], path.read_bytes().replace(b"code", b"coda"), b""):
        path.write_bytes(damaged)
        assert count_compilations(compile_object) == 1
    monkeypatch.setenv("JAX_LAYERNORM_CACHE_DIR", str(path / "cache"))
    assert count_compilations(compile_object) == 2


def test_the_key_depends_on_the_compiler_and_the_processor(monkeypatch):
    processor = host.get_processor()
    paths = {compiler._get_cache_path("kernel")}
    monkeypatch.setattr(llvmlite, "__version__", "99")
    for changes in [{}, {"name": "other"}, {"triple": "other"}, {"features": frozenset("x")}]:
        monkeypatch.setattr(host, "get_processor", Mock(return_value=processor._replace(**changes)))
        paths.add(compiler._get_cache_path("kernel"))
    assert len(paths) == 5


def test_functions_of_one_name_differ_by_their_code():
    assert [call_traced(lambda x, n=n: x + n, np.int64(10)) for n in (1, 2)] == [11, 12]


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("JAX_LAYERNORM_CACHE_DIR", "~/x", ["home/x"]),
        ("JAX_LAYERNORM_CACHE_DIR", "$HOME/x", ["home/x"]),
        ("XDG_CACHE_HOME", "~/x", ["home/x/jax_layernorm"]),
        ("JAX_LAYERNORM_CACHE_DIR", "~no_such_user/x", []),
        ("JAX_LAYERNORM_CACHE_DIR", "$NO_SUCH_VARIABLE/x", []),
    ],
)
def test_the_cache_directory_is_expanded(
    variable, value, expected, compile_object, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JAX_LAYERNORM_CACHE_DIR", raising=False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv(variable, value)
    count_compilations(compile_object)
    directories = [path.parent.relative_to(tmp_path) for path in tmp_path.rglob("kernel-*")]
    assert [directory.as_posix() for directory in directories] == expected


CONCURRENT_FIRST_CALLS = """
    import threading, jax, jax_layernorm as ln
    from concurrent.futures import ThreadPoolExecutor
    from unittest.mock import Mock
    from jax_layernorm._src.llvm import compiler
    compiler.compile_object = Mock(wraps=compiler.compile_object)
    barrier = threading.Barrier(8)
    def call(index):
        x = jax.numpy.array([1.0, 3.0] * (1 + index % 4))
        traced = jax.jit(lambda x: ln.layer_norm(x, implementation="llvm")).trace(x)
        barrier.wait()
        return round(traced.lower().compile()(x)[1].item())
    print(set(ThreadPoolExecutor(8).map(call, range(8))), compiler.compile_object.called)
"""


def test_concurrent_threads_and_processes_fill_a_cache_for_the_next(tmp_path):
    processes = [
        start_python(CONCURRENT_FIRST_CALLS, JAX_LAYERNORM_CACHE_DIR=tmp_path) for _ in range(2)
    ]
    assert (
        "{1} True" in {read_stdout(process) for process in processes} <= {"{1} True", "{1} False"}
    )
    assert run_python(CONCURRENT_FIRST_CALLS, JAX_LAYERNORM_CACHE_DIR=tmp_path) == "{1} False"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("sys.modules['llvmlite'] = None", "llvmlite"),
        ("from jax_layernorm._src.llvm import abi; abi.API_MAJOR = 99", "version"),
    ],
    ids=["llvmlite_is_missing", "jaxlib_rejects_the_handler"],
)
def test_the_default_falls_back_with_one_warning(fault, cause):
    script = f"""
        import sys, warnings
        import numpy as np, pytest, jax_layernorm as ln
        {fault}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for x in ([1.0, 3.0], [[1.0, 3.0]]):
                np.testing.assert_allclose(ln.layer_norm(x).ravel(), [-1, 1], 1e-6)
        print(*(warning.message for warning in caught), sep="|")
        with pytest.raises(ValueError, match="could not be built"):
            ln.layer_norm([1.0, 3.0], implementation="llvm")
    """
    (warning,) = run_python(script).split("|")
    assert "uses XLA" in warning
    assert cause in warning.partition("because")[2]
