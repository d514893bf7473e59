"""Programs that contain the layer can be exported, and stored in the compilation cache."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import export
from processes import run_script
from reference import apply_formula, assert_close, draw_normal, mlpack

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized")

PLATFORMS = ("cpu", "cuda", "tpu")


def differentiate_input(layer):
    return jax.jit(jax.grad(lambda x, scale: (jax.vmap(layer, (0, None))(x, scale) ** 3).sum()))


@pytest.mark.parametrize("batch", ["6", "batch"])
def test_the_artifact_runs_without_this_package(batch, tmp_path):
    x = draw_normal((6, 2, 40))
    scale = draw_normal(40)
    specs = export.symbolic_args_specs((x, scale), (f"{batch}, ...", "..."))
    exported = export.export(differentiate_input(ln.layer_norm), platforms=PLATFORMS)(*specs)
    (tmp_path / "artifact").write_bytes(exported.serialize())
    np.savez(tmp_path / "inputs", x, scale)
    run_script("call_exported.py", tmp_path)
    assert_close(
        np.load(tmp_path / "result.npy"), differentiate_input(apply_formula)(x, scale), 1e-4
    )


@pytest.mark.parametrize("platform", PLATFORMS)
def test_modules_masks_and_ensembles_export_with_a_symbolic_batch(platform):
    def compute_loss(x, scales):
        layer = ln.LayerNorm(use_bias=False)
        y = layer.apply({"params": {"scale": scales[0]}}, x, mask=x > 0)
        y, residual_out = ln.add_layer_norm(x, y)
        return (jax.vmap(ln.layer_norm, (None, 0))(y * residual_out, scales) ** 3).sum()

    specs = export.symbolic_args_specs(
        (draw_normal((6, 40)), draw_normal((3, 40))), ("b, _", "e, _")
    )
    exported = export.export(jax.jit(jax.grad(compute_loss, (0, 1))), platforms=[platform])(*specs)
    assert [result.shape for result in exported.out_avals] == [spec.shape for spec in specs]
    assert "custom_call @jax_layernorm" not in exported.mlir_module()


def test_the_named_cpu_kernel_refuses_export():
    function = jax.jit(lambda x: ln.layer_norm(x, implementation="llvm"))
    with pytest.raises(ValueError, match="exported program"):
        export.export(function, platforms=["cpu"])(draw_normal((2, 8)))


@pytest.mark.slow
def test_the_persistent_cache_hits_in_a_second_process(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    first, second = (
        run_script("report_cache_events.py", **settings).splitlines() for _ in range(2)
    )
    assert first[0] == second[0]
    assert (first[1], second[1]) == ("cache_misses", "cache_hits")


@pytest.mark.parametrize("center", [True, False])
def test_a_gradient_exports_with_a_symbolic_number_of_features(center):
    def run_pullback(x, scale, dy):
        return jax.vjp(partial(ln.layer_norm, center=center), x, scale, scale)[1](dy)

    specs = export.symbolic_args_specs(
        (draw_normal((6, 4)), draw_normal(4), draw_normal((6, 4))), ("b, n", "n", "b, n")
    )
    exported = export.export(jax.jit(run_pullback), platforms=PLATFORMS)(*specs)
    for feature_count in (1, 2, 40):
        x = draw_normal((6, feature_count))
        scale = draw_normal(feature_count)
        dy = draw_normal((6, feature_count), seed=1)
        _, *expected = mlpack(x, scale, scale, dy, center=center)
        for actual_gradient, expected_gradient in zip(
            exported.call(x, scale, dy), expected, strict=True
        ):
            assert_close(actual_gradient, expected_gradient, 1e-4)
