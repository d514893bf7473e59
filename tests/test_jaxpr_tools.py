"""Tools that read a jaxpr work under `default_implementation("reference")`.

Each test also shows what the tool does without it, as docs/transforms.md describes. The conversion
to ONNX is in scripts/check_onnx_conversion.py.
"""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import checkify, jet, roofline
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from reference import assert_close, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("cpu", "unoptimized")

X = draw_normal((64, 128))
X_TYPE = jax.ShapeDtypeStruct(X.shape, X.dtype)


def apply_with_every_option(x):
    """Derives the other operands from x, because a Pallas kernel cannot capture arrays."""
    mask = jax.lax.broadcasted_iota(np.int32, x.shape, 1) > 2
    options = {"mask": mask, "scale_offset": 1.0, "activation": jax.nn.silu}
    return ln.add_layer_norm(x, x, x[:1], x[1:2], **options)[0]


LAYERS = pytest.mark.parametrize(
    "layer", [ln.layer_norm, ln.rms_norm, apply_with_every_option], ids=lambda layer: layer.__name__
)


def build_pallas_call(layer, dtype=np.float32, **options):
    def run_kernel(x_ref, y_ref):
        y_ref[...] = layer(x_ref[...])

    return pl.pallas_call(run_kernel, out_shape=jax.ShapeDtypeStruct(X.shape, dtype), **options)


def lower_for_platform(platform, function, x=X):
    return jax.jit(function).trace(x).lower(lowering_platforms=(platform,))


@pytest.mark.parametrize("implementation", [None, "reference"])
def test_the_pallas_interpreter_runs_the_layer(implementation):
    layer = partial(ln.layer_norm, implementation=implementation)
    assert_close(build_pallas_call(layer, interpret=True)(X), ln.layer_norm(X))


@LAYERS
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_pallas_kernel_lowers_for_tpu(dtype, layer):
    kernel = build_pallas_call(layer, dtype)
    with pytest.raises(NotImplementedError, match="layer_norm_forward"):
        lower_for_platform("tpu", kernel, X.astype(dtype))
    with ln.default_implementation("reference"):
        assert "tpu_custom_call" in lower_for_platform("tpu", kernel, X.astype(dtype)).as_text()


def test_the_primitive_does_not_lower_in_a_mosaic_gpu_kernel():
    def run_kernel(x_ref, y_ref):
        y_ref[...] = ln.layer_norm(plgpu.load(x_ref, layout=plgpu.Layout.WGMMA, optimized=False))

    with pytest.raises(NotImplementedError, match="layer_norm_forward"):
        lower_for_platform("cuda", plgpu.kernel(run_kernel, out_type=X_TYPE))


@LAYERS
def test_cost_estimators_count_the_flops(layer):
    def count_flops():
        _, result = roofline.roofline(layer)(X_TYPE)
        return np.array([result.unfused_flops, pl.estimate_cost(layer, X_TYPE).flops])

    assert (count_flops() <= X.size).all()
    with ln.default_implementation("reference"):
        assert (count_flops() > 3 * X.size).all()


def test_cost_analysis_counts_every_implementation_but_the_kernel():
    def count_flops(implementation):
        layer = jax.jit(partial(ln.layer_norm, implementation=implementation))
        return layer.lower(X).compile().cost_analysis()["flops"]

    assert count_flops("llvm") == -1
    assert count_flops("xla") > X.size
    assert count_flops("reference") > X.size


def test_tabulate_counts_the_flops():
    def read_flops():
        module = ln.nnx.LayerNorm(128, rngs=nnx.Rngs(0))
        options = {"compute_flops": True, "console_kwargs": {"width": 200, "force_terminal": False}}
        rows = nnx.tabulate(module, jnp.asarray(X), **options).splitlines()
        module_row = next(row for row in rows if re.search(r"│ LayerNorm", row))
        return int(re.search(r"│ (-?\d+) +│", module_row)[1])

    assert read_flops() == -1
    with ln.default_implementation("reference"):
        assert read_flops() > 3 * X.size


@LAYERS
def test_jet_gives_the_first_two_derivatives(layer):
    x = 1000 + X if layer is ln.layer_norm else X
    direction = draw_normal(X.shape, seed=1)

    def expand(x):
        return jet.jet(layer, (x,), ((direction, np.zeros_like(direction)),))[1]

    def compute_tangent(x):
        return jax.jvp(layer, (x,), (direction,))[1]

    with pytest.raises(KeyError, match="layer_norm_forward"):
        jax.eval_shape(expand, x)
    with ln.default_implementation("reference"):
        actual_terms = jax.jit(expand)(x)
    expected_terms = jax.jit(lambda x: jax.jvp(compute_tangent, (x,), (direction,)))(x)
    for actual, expected in zip(actual_terms, expected_terms, strict=True):
        assert_close(actual, expected, 1e-4)


def test_float_checks_report_a_nan_in_the_layer():
    checked_layer = jax.jit(checkify.checkify(ln.layer_norm, checkify.float_checks))
    infinite_x = np.full(4, np.inf, np.float32)
    error, y = checked_layer(infinite_x)
    assert np.isnan(y).all()
    assert error.get() is None
    with ln.default_implementation("reference"):
        assert "nan generated" in checked_layer(infinite_x)[0].get()


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("is_masked", [False, True], ids=["unmasked", "masked"])
def test_float_checks_accept_hard_inputs(is_masked, center):
    x = np.float32([[0, 0, 0, 0], [7, 7, 7, 7], [1e30, -1e30, 2e30, 0], [1e-30, 0, 0, 0]])
    mask = None
    if is_masked:
        mask = np.arange(16).reshape(4, 4) < 11  # The last sample is fully masked.
        x = np.where(mask, x, -np.inf)
    layer = partial(ln.layer_norm, center=center, mask=mask, implementation="reference")
    error, _ = jax.jit(checkify.checkify(layer, checkify.float_checks))(x)
    assert error.get() is None
