"""What can be checked for an accelerator without having one."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_layernorm as ln
from benchmarks.cases import get_kernel_cases
from benchmarks.gpu.machine_code import MAX_PASSES, count_passes, lower_training
from jax_layernorm._src.backends.interface import GpuSpec, Target
from jax_layernorm._src.primitives import lowering

layer = partial(ln.layer_norm, implementation="mosaic_gpu")


def create_array_type(*shape, dtype=jnp.float32, sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def lower_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))


def build_training_step(function):
    def step(*arguments):
        y, pullback = jax.vjp(function, *arguments)
        return pullback(y)

    return step


def count_gpu_kernel_calls(lowered):
    return lowered.as_text().count("custom_call @mosaic_gpu")


@pytest.mark.parametrize("case", get_kernel_cases([200, 8192]), ids=str)
def test_a_step_is_one_kernel_each_way_and_few_passes(case):
    lowered = lower_training(case, "mosaic_gpu", platforms=("cuda",))
    assert count_gpu_kernel_calls(lowered) == 2
    assert "stablehlo.pad" not in lowered.as_text()
    assert 5 < count_passes(case, lowered) - 3 * case.has_residual <= MAX_PASSES


@pytest.mark.parametrize(
    "shape",
    [(1, 64), (3, 72), (8, 128), (17, 128), (2, 512), (3, 1000), (1, 2048), (2**19 - 1, 4096)],
)
def test_few_rows_and_the_most_rows_lower(shape):
    x, scale = (
        create_array_type(*shape, dtype=jnp.bfloat16),
        create_array_type(shape[1], dtype=jnp.bfloat16),
    )
    assert count_gpu_kernel_calls(lower_for_cuda(build_training_step(layer), x, scale)) == 2


@pytest.mark.parametrize("parameters", [(4, 1, 1, 128), (6, 128), (4, 70, 6, 128)])
@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.silu])
def test_broadcast_parameters_and_activations_lower(parameters, activation):
    fused = build_training_step(partial(layer, activation=activation))
    lowered = lower_for_cuda(
        fused,
        create_array_type(4, 70, 6, 128),
        create_array_type(*parameters),
        create_array_type(*parameters),
    )
    assert count_gpu_kernel_calls(lowered) == 2


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="kernels cannot state their cost")
def test_xla_is_told_what_a_kernel_costs():
    text = lower_for_cuda(layer, create_array_type(100, 64)).as_text()
    assert re.search(r"flops\D+22: ?51200\b", text)


def test_float32_lowers_with_64_bit_types_enabled(x64):
    assert (
        count_gpu_kernel_calls(
            lower_for_cuda(
                build_training_step(layer), create_array_type(99, 1000), create_array_type(1000)
            )
        )
        == 2
    )


@pytest.mark.parametrize("x_axis", [0, None])
def test_all_groups_share_one_kernel_call(x_axis):
    x = create_array_type(5, 70, 128) if x_axis == 0 else create_array_type(70, 128)
    mapped = jax.vmap(lambda x, s, e: layer(x, s, s, epsilon=e), (x_axis, 0, 0))
    assert (
        count_gpu_kernel_calls(
            lower_for_cuda(
                build_training_step(mapped), x, create_array_type(5, 128), create_array_type(5)
            )
        )
        == 2
    )


def test_explicitly_sharded_rows_are_not_gathered():
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    x = create_array_type(400, 128, sharding=NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        lowered = lower_for_cuda(
            build_training_step(layer), x, create_array_type(128, sharding=NamedSharding(mesh, P()))
        )
    assert count_gpu_kernel_calls(lowered) == 2
    assert "tensor<1x100x1x128xf32>" in lowered.as_text()


def test_under_auto_axes_the_size_limit_applies_to_a_shard():
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))
    x = create_array_type(2**19, 4096, sharding=NamedSharding(mesh, P("rows")))
    assert "custom_call @CustomSPMDPartitioning" in lower_for_cuda(layer, x).as_text()


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (create_array_type(4, 56), "multiple of 8 from 64 to 8192; got 56"),
        (create_array_type(4, 197), "got 197"),
        (create_array_type(4, 8200), "got 8200"),
        (create_array_type(4, 64, dtype=jnp.float64), "got float64"),
        (create_array_type(2**19, 4096), r"2\*\*31 elements"),
    ],
)
def test_refusals_say_why_and_the_default_serves_the_call(x, reason, x64):
    with pytest.raises(ValueError, match=reason):
        lower_for_cuda(layer, x)
    assert count_gpu_kernel_calls(lower_for_cuda(ln.layer_norm, x)) == 0


def test_older_gpus_are_refused(monkeypatch):
    target = Target("cuda", gpu=GpuSpec("Tesla T4", "7.5", 40))
    monkeypatch.setattr(lowering, "read_target", lambda *_: target)
    with pytest.raises(ValueError, match=r"8\.0 or later; Tesla T4 has 7\.5"):
        lower_for_cuda(layer, create_array_type(11, 64))


def test_the_default_on_a_gpu_is_xla():
    assert (
        count_gpu_kernel_calls(
            lower_for_cuda(
                build_training_step(ln.layer_norm),
                create_array_type(99, 768),
                create_array_type(768),
            )
        )
        == 0
    )


@pytest.mark.parametrize("case", get_kernel_cases([768]), ids=str)
def test_the_default_lowers_for_tpu_to_plain_operations(case):
    text = lower_training(case, "ours", platforms=("tpu",)).as_text()
    assert "stablehlo.rsqrt" in text and "custom_call" not in text


def test_a_mask_is_refused():
    with pytest.raises(ValueError, match="mask must be None"):
        lower_for_cuda(lambda x: layer(x, mask=x > 0), create_array_type(4, 64))


def test_forward_mode_pairs_the_kernel_with_xla():
    assert (
        count_gpu_kernel_calls(
            lower_for_cuda(lambda x: jax.jvp(layer, (x,), (x,)), create_array_type(4, 64))
        )
        == 1
    )
