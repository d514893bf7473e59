"""A kernel appears only in a program that is compiled for the kernel's own platform alone."""

import logging
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.compute_on import compute_on
from reference import apply_formula, assert_trees_close, count_kernel_calls, draw_normal

import jax_layernorm as ln

X = draw_normal((8, 64))
KERNELS_FIRST = ("llvm", "mosaic_gpu", "xla")

place_on_host = partial(
    compute_on, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device
)


def differentiate(layer):
    return jax.grad(lambda x: jnp.sin(layer(x)).sum())


def differentiate_twice(layer):
    return lambda x: jax.jvp(differentiate(layer), (x,), (jnp.cos(x),))[1]


def lower_for(platforms, function):
    return jax.jit(function).trace(X).lower(lowering_platforms=platforms).as_text()


def assert_no_kernel(text):
    assert "stablehlo.rsqrt" in text
    assert "custom_call @jax_layernorm" not in text
    assert "custom_call @mosaic_gpu" not in text


@pytest.mark.regression
@pytest.mark.parametrize(
    ("platform", "names", "transform"),
    [
        ("cuda", None, place_on_host),
        ("cuda", KERNELS_FIRST, lambda layer: differentiate(place_on_host(layer))),
        ("tpu", None, lambda layer: place_on_host(differentiate_twice(layer))),
    ],
    ids=["forward", "gradient", "second order"],
)
def test_host_offloading_from_an_accelerator_uses_xla(platform, names, transform, caplog):
    with caplog.at_level(logging.INFO, "jax_layernorm"):
        assert_no_kernel(
            lower_for((platform,), transform(partial(ln.layer_norm, implementation=names)))
        )
    assert "not llvm: compute_on places this call on cpu" in caplog.text


def test_host_offloading_from_an_accelerator_refuses_the_named_cpu_kernel():
    layer = place_on_host(partial(ln.layer_norm, implementation="llvm"))
    with pytest.raises(ValueError, match=r"compute_on places this call on cpu.* compiled for cuda"):
        lower_for(("cuda",), layer)


@pytest.mark.usefixtures("cpu", "unoptimized")
def test_host_offloading_in_a_cpu_program_keeps_the_kernel():
    step = jax.jit(differentiate(place_on_host(ln.layer_norm)))
    assert_trees_close(step(X), jax.jit(differentiate(apply_formula))(X))
    assert count_kernel_calls(step, X) == (1, 1)


@pytest.mark.regression
@pytest.mark.parametrize(
    "transform",
    [
        differentiate_twice,
        lambda layer: lambda x: lax.platform_dependent(x, cpu=layer, default=layer),
    ],
    ids=["second order", "platform_dependent"],
)
def test_lowering_for_several_platforms_uses_xla(transform):
    layer = partial(ln.layer_norm, implementation=KERNELS_FIRST)
    assert_no_kernel(lower_for(("cpu", "cuda"), transform(layer)))
