"""The persistent compilation cache stores kernels that run under Auto mesh axes."""

import gc
import logging

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from processes import run_python
from reference import apply_formula, assert_trees_close, count_kernel_calls, draw_normal

import jax_layernorm as ln
from jax_layernorm._src.primitives import compilation_cache

pytestmark = pytest.mark.usefixtures("cpu")

X = draw_normal((8, 32))


@pytest.fixture
def cache_directory(tmp_path):
    previous = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield
    jax.config.update("jax_compilation_cache_dir", previous)
    reset_cache()


def shard_batch(x):
    return jax.device_put(x, NamedSharding(Mesh(np.array(jax.devices("cpu")), "a"), P("a")))


def test_a_second_process_hits_and_runs_the_kernels(tmp_path):
    script = """
        import jax, numpy as np, jax_layernorm as ln
        from jax import P
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
        x = np.sin(np.arange(256, dtype="float32")).reshape(4, 2, 32)
        x = jax.device_put(x, jax.NamedSharding(mesh, P("a", "b")))
        scale = np.linspace(1, 2, 32, dtype="float32")
        manual = jax.shard_map(
            ln.layer_norm, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"}
        )
        # The first two programs differ in nothing but the callback.
        for layer in [ln.layer_norm, lambda *a: ln.layer_norm(*a, center=False), manual]:
            step = jax.value_and_grad(lambda scale, x: (layer(x, scale) ** 3)[..., :5].sum())
            compiled = jax.jit(step).lower(scale, x).compile()
            loss, gradient = compiled(scale, x)
            kernel_count = compiled.as_text().count('target="jax_layernorm')
            print(kernel_count, float(loss), np.asarray(gradient).sum())
        print(*(event.rsplit("/")[-1] for event in events if event.endswith(("hits", "misses"))))
    """
    settings = {
        "JAX_NUM_CPU_DEVICES": 4,
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_RAISE_PERSISTENT_CACHE_ERRORS": True,
    }
    *first, first_events = run_python(script, PYTHONHASHSEED=1, **settings).splitlines()
    *second, second_events = run_python(script, PYTHONHASHSEED=2, **settings).splitlines()
    assert first_events.split() == ["cache_misses"] * 3
    assert second_events.split() == ["cache_hits"] * 3
    assert first == second
    assert first[0] != first[1]
    assert [line.split()[0] for line in second] == ["2"] * 3


@pytest.mark.usefixtures("cache_directory")
@pytest.mark.parametrize("deleted_index", [0, 1])
def test_a_program_compiles_after_another_with_its_key_is_deleted(deleted_index):
    x = shard_batch(X)
    programs = [jax.jit(lambda x, n=n: n * ln.layer_norm(x)).lower(x) for n in (1, 2)]
    del programs[deleted_index]
    jax.clear_caches()
    gc.collect()
    assert_trees_close(programs[0].compile()(x), (2 - deleted_index) * apply_formula(X))


def test_jax_still_has_the_private_registry():
    """If this fails, the kernels no longer run under Auto axes with a cache directory."""
    assert hasattr(compilation_cache.get_callback_registry(), "setdefault")


@pytest.mark.usefixtures("cache_directory")
def test_without_the_private_registry_xla_runs_and_logs_why(monkeypatch, caplog):
    monkeypatch.delattr("jax._src.custom_partitioning._sharding_callbacks")
    with caplog.at_level(logging.INFO, "jax_layernorm"):
        assert count_kernel_calls(lambda x: ln.layer_norm(x), shard_batch(X[:4])) == (0, 0)
    assert "cannot store it in jax_compilation_cache_dir" in caplog.text
