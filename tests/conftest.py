import contextlib
import gc
import os

import gpu_interpreter
import jax
import pytest

from jax_layernorm._src.backends import dispatch
from jax_layernorm._src.backends.xla.backend import XlaBackend
from jax_layernorm._src.frontend import validation

# Test workers share a GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The sharding tests need several devices, and this must be set before any is used.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# JAX's caches hold millions of objects, which each full collection traverses.
gc.set_threshold(100_000)
# One process that runs every test compiles more functions than a program is allowed.
with contextlib.suppress(ImportError):  # The GPU tests do not need llvmlite.
    from jax_layernorm._src.llvm import compiler

    compiler.MAX_FUNCTION_COUNT = 20_000


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Work stealing keeps adjacent tests, which share compiled programs, on one worker.

    `--dist` in addopts would fail wherever xdist is not installed.
    """
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.getoption("dist") == "load" else None


def pytest_generate_tests(metafunc):
    """A test that takes `implementation` runs on each back end, as its marks amend the list."""
    parametrized = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "implementation" in metafunc.fixturenames and "implementation" not in parametrized:
        marked = metafunc.definition.get_closest_marker
        names = ["xla", "llvm"]
        names += ["reference"] * (not marked("no_reference"))
        if mark := marked("xla_for"):
            names += [f"xla_for_{platform}" for platform in mark.args]
        names += ["mosaic_gpu"] * (not marked("no_gpu_kernel"))
        metafunc.parametrize("implementation", names, indirect=True)


@pytest.fixture
def implementation(request, monkeypatch):
    name = request.param
    if name not in ("xla", "reference"):
        request.getfixturevalue("gpu_kernels" if name == "mosaic_gpu" else "cpu")
    if name.startswith("xla_for_"):
        monkeypatch.setitem(
            dispatch.BACKENDS, name, create_registration(name.removeprefix("xla_for_"))
        )
        monkeypatch.setattr(validation, "IMPLEMENTATIONS", tuple(dispatch.BACKENDS))
    return name


def create_registration(platform):
    """A back end that runs the XLA path on the CPU, in the form that it takes on `platform`."""

    def create_backend(target, config):
        return XlaBackend(target._replace(platform=platform), config)

    return dispatch.Registration(None, create_backend)


@pytest.fixture
def gpu_kernels(request):
    """Makes implementation="mosaic_gpu" run: on the GPU if there is one, or else interpreted."""
    with contextlib.ExitStack() as stack:
        if jax.default_backend() != "gpu":
            if request.node.get_closest_marker("large"):
                pytest.skip("too big for the GPU interpreter")
            request.getfixturevalue("cpu")
            stack.enter_context(gpu_interpreter.install_backend())
        yield


@pytest.fixture
def cpu():
    """The default device is in jit's cache key, so setting it needlessly would compile twice."""
    with contextlib.ExitStack() as stack:
        if jax.default_backend() != "cpu":
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        yield


@pytest.fixture
def unoptimized(request):
    """Halves XLA's compile time. Not for tests of rounding, which depends on the machine code."""
    previous = jax.config.read("jax_disable_most_optimizations")
    if not request.node.get_closest_marker("optimized"):
        jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", previous)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
