"""jax.export and the persistent compilation cache."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import export
from processes import run_python
from reference import apply_formula, assert_close, draw_normal, mlpack

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized")

PLATFORMS = ("cpu", "cuda", "tpu")


def input_gradient(layer):
    return jax.jit(jax.grad(lambda x, scale: (jax.vmap(layer, (0, None))(x, scale) ** 3).sum()))


@pytest.mark.parametrize("batch", ["6", "batch"])
def test_the_artifact_runs_without_this_package(batch, tmp_path):
    x, scale = draw_normal((6, 2, 40)), draw_normal(40)
    specs = export.symbolic_args_specs((x, scale), (f"{batch}, ...", "..."))
    exported = export.export(input_gradient(ln.layer_norm), platforms=PLATFORMS)(*specs)
    (tmp_path / "artifact").write_bytes(exported.serialize())
    np.savez(tmp_path / "inputs", x, scale)
    run_python(
        """
        import os, pathlib, sys
        import jax, numpy as np
        os.chdir(sys.argv[1])
        artifact = jax.export.deserialize(bytearray(pathlib.Path("artifact").read_bytes()))
        np.save("result", artifact.call(*np.load("inputs.npz").values()))
        assert "jax_layernorm" not in sys.modules
        """,
        tmp_path,
    )
    assert_close(np.load(tmp_path / "result.npy"), input_gradient(apply_formula)(x, scale), 1e-4)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_modules_masks_and_ensembles_export_with_a_symbolic_batch(platform):
    def model(x, scales):
        layer = ln.LayerNorm(use_bias=False)
        y = layer.apply({"params": {"scale": scales[0]}}, x, mask=x > 0)
        y, total = ln.add_layer_norm(x, y)
        return (jax.vmap(ln.layer_norm, (None, 0))(y * total, scales) ** 3).sum()

    specs = export.symbolic_args_specs(
        (draw_normal((6, 40)), draw_normal((3, 40))), ("b, _", "e, _")
    )
    exported = export.export(jax.jit(jax.grad(model, (0, 1))), platforms=[platform])(*specs)
    assert [result.shape for result in exported.out_avals] == [spec.shape for spec in specs]
    assert "custom_call @jax_layernorm" not in exported.mlir_module()


def test_the_named_cpu_kernel_refuses_export():
    function = jax.jit(lambda x: ln.layer_norm(x, implementation="llvm"))
    with pytest.raises(ValueError, match="exported program"):
        export.export(function, platforms=["cpu"])(draw_normal((2, 8)))


def test_the_persistent_cache_hits_in_a_second_process(tmp_path):
    script = """
        import jax, numpy as np, jax_layernorm as ln
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        step = jax.jit(jax.grad(lambda x: (ln.layer_norm(x, implementation="llvm") ** 3).sum()))
        print(step(np.arange(9, dtype="float32") ** 2).tolist())
        print(*(event.rsplit("/")[-1] for event in events if event.endswith(("hits", "misses"))))
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    first, second = (run_python(script, **settings).splitlines() for _ in range(2))
    assert first[0] == second[0]
    assert (first[1], second[1]) == ("cache_misses", "cache_hits")


@pytest.mark.parametrize("center", [True, False])
def test_a_gradient_exports_with_a_symbolic_number_of_features(center):
    def step(x, scale, dy):
        return jax.vjp(partial(ln.layer_norm, center=center), x, scale, scale)[1](dy)

    specs = export.symbolic_args_specs(
        (draw_normal((6, 4)), draw_normal(4), draw_normal((6, 4))), ("b, n", "n", "b, n")
    )
    exported = export.export(jax.jit(step), platforms=PLATFORMS)(*specs)
    for features in (1, 2, 40):
        x, scale, dy = (
            draw_normal((6, features)),
            draw_normal(features),
            draw_normal((6, features), seed=1),
        )
        _, *expected = mlpack(x, scale, scale, dy, center=center)
        for ours, theirs in zip(exported.call(x, scale, dy), expected, strict=True):
            assert_close(ours, theirs, 1e-4)
