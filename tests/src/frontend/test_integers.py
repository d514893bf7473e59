"""NumPy and Python integers beyond 32 bits, with x64 off, against exact integer arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from reference import assert_close

import jax_layernorm as ln

TIMESTAMPS = 1_700_000_000_000 + 2_000_000_000 * np.arange(4)
NORMALIZED_RAMP = np.array([-3, -1, 1, 3]) / np.sqrt(5)
KEY = jax.random.key(0)


def normalize_exactly(x, mask=True):
    """Subtracts each row's offset in Python's exact integers, and normalises in float64."""
    mask = np.broadcast_to(mask, x.shape)
    offsets = np.take_along_axis(x, mask.argmax(-1, keepdims=True), -1)
    x = (x.astype(object) - offsets.astype(object)).astype(np.float64)
    options = {"axis": -1, "keepdims": True, "where": mask}
    return (x - x.mean(**options)) / np.sqrt(x.var(**options) + 1e-8)


def apply_accelerated(x):
    with ln.linen.accelerate():
        return nn.LayerNorm().init_with_output(KEY, x)[0]


INTERFACES = {
    "layer_norm": ln.layer_norm,
    "list": lambda x: ln.layer_norm(x.tolist()),
    "list of arrays": lambda x: ln.layer_norm([x, x])[0],
    "apply": lambda x: ln.apply(ln.init(4), x),
    "constant under jit": lambda x: jax.jit(lambda scale: ln.layer_norm(x, scale))(jnp.ones(4)),
    "gradient of scale": lambda x: jax.grad(lambda s: ln.layer_norm(x, s).sum())(jnp.ones(4)),
    "x of a sum": lambda x: ln.add_layer_norm(x, jnp.ones(4, jnp.int8))[0],
    "residual": lambda x: ln.add_layer_norm(np.ones(4, np.int32), x)[0],
    "group_norm": lambda x: ln.group_norm(np.concatenate([x, x[::-1]])[None], 2)[0, :4],
    "reference": lambda x: ln.layer_norm(x, implementation="reference"),
    "linen": lambda x: ln.LayerNorm().init_with_output(KEY, x)[0],
    "linen residual": lambda x: ln.LayerNorm().init_with_output(KEY, x, residual=x)[0][0],
    "accelerate": apply_accelerated,
    "nnx": lambda x: ln.nnx.LayerNorm(4, rngs=nnx.Rngs(0))(x),
    "nnx residual": lambda x: ln.nnx.LayerNorm(4, rngs=nnx.Rngs(0))(x, residual=x)[0],
}


@pytest.mark.parametrize("interface", INTERFACES)
def test_every_interface_keeps_all_64_bits(interface):
    for x in (TIMESTAMPS, 2**62 + np.arange(4), np.uint64(2**64 - 4) + np.arange(4, dtype="u8")):
        assert_close(INTERFACES[interface](x), NORMALIZED_RAMP)


@pytest.mark.parametrize("seed", range(4))
def test_random_offsets_and_spreads_with_a_traced_mask(seed):
    rng = np.random.default_rng(seed)
    # Powers of two put a carry between the elements of a row.
    offsets = rng.choice([-1, 1], (64, 1)) * 2 ** rng.integers(0, 62, (64, 1))
    spreads = 2 ** rng.integers(1, 62, (64, 1))
    mask = (rng.random((64, 8)) < 0.7) | (np.arange(8) == 3)
    x = np.where(mask, offsets + rng.integers(-spreads, spreads, (64, 8)), 2**63 - 1)
    y = jax.jit(lambda mask: ln.layer_norm(x, mask=mask))(mask)
    assert_close(np.where(mask, y, 0), np.where(mask, normalize_exactly(x, mask), 0))


def test_rms_norm_and_moments():
    x = TIMESTAMPS.astype(np.float64)
    assert_close(ln.rms_norm(TIMESTAMPS), x / np.sqrt(np.mean(x**2)))
    mean, variance = ln.moments(2**60 + np.arange(4))
    assert_close(mean, 2.0**60)
    assert_close(variance, 1.25)


@pytest.mark.parametrize(
    ("x", "residual"),
    [
        (2**31 - 4 + np.arange(4), np.full(4, 2)),  # Only the sum is beyond int32.
        (2**31 - 4 + np.arange(4), np.full(4, 2, np.int32)),
        (2**60 + np.arange(4), np.full(4, -(2**60))),  # Only the terms are beyond int32.
        (TIMESTAMPS, np.zeros(4, np.float32)),
    ],
)
def test_the_sum_does_not_wrap(x, residual):
    y, total = ln.add_layer_norm(x, residual)
    assert_close(y, NORMALIZED_RAMP, 1e-4 if residual.dtype == np.float32 else 1e-5)
    assert total.dtype == jnp.float32
    assert_close(total, x + residual, 1e-7)


@pytest.mark.regression
@pytest.mark.parametrize(
    ("first", "dtype"),
    [(2**31 - 3, np.int64), (-(2**31) - 1, np.int64), (2**32 - 3, np.uint64)],
    ids=["int32 maximum", "int32 minimum", "uint32 maximum"],
)
def test_one_past_a_32_bit_limit_does_not_wrap(first, dtype):
    assert_close(ln.layer_norm(first + np.arange(4, dtype=dtype)), NORMALIZED_RAMP)


@pytest.mark.parametrize("first", [2**31 - 4, -(2**31)])
def test_a_sum_that_reaches_a_32_bit_limit_stays_an_integer(first):
    x = first + np.arange(4)
    _, total = ln.add_layer_norm(x, np.zeros_like(x))
    assert total.dtype == jnp.int32
    np.testing.assert_array_equal(total, x)


def test_each_group_has_its_own_offset():
    offsets = np.repeat([2**62, -(2**40)], 4)
    y = ln.group_norm((offsets + np.tile(np.arange(4), 2))[None], 2)
    assert_close(y[0], np.tile(NORMALIZED_RAMP, 2))


def test_a_sum_that_fits_stays_an_integer():
    _, total = ln.add_layer_norm(np.arange(4), np.arange(4))
    assert total.dtype == jnp.int32
    np.testing.assert_array_equal(total, [0, 2, 4, 6])


def test_parameters_and_masks_do_not_wrap():
    x = np.arange(4.0)
    assert_close(ln.layer_norm(x, TIMESTAMPS, 2**40), NORMALIZED_RAMP * TIMESTAMPS + 2**40)
    assert_close(ln.layer_norm(x, mask=np.full(4, 2**32)), NORMALIZED_RAMP)


def test_integers_beyond_64_bits_are_refused():
    with pytest.raises(ValueError, match="x has integers beyond 64 bits"):
        ln.layer_norm([2**70, 1])
