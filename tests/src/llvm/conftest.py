import functools

import pytest

from jax_layernorm._src.backends import dispatch
from jax_layernorm._src.llvm import compiler, functions, host


@pytest.fixture
def cache_directory(monkeypatch, tmp_path):
    """Selects an empty directory for the disk cache."""
    monkeypatch.setenv("JAX_LAYERNORM_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def fresh_compiler(monkeypatch, cache_directory):
    """Makes the compiler detect, trace, compile, link and warn as in a new process."""
    for module, name in ((functions, "_compile_function"), (host, "get_processor")):
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    monkeypatch.setattr(compiler, "_addresses_by_symbol", {})
    monkeypatch.setattr(dispatch, "_warned_names", set())
