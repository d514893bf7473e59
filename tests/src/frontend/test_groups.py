"""`ln.group_norm`, against mlpack's equations in float64 on each group."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from reference import assert_close, assert_trees_close, count_kernel_calls, draw_normal

import jax_layernorm as ln

CHANNEL_COUNT = 12
X = draw_normal((2, 4, 5, CHANNEL_COUNT))
SCALE, BIAS = draw_normal((2, CHANNEL_COUNT), seed=1)


def compute_expected(x, group_count, scale, bias, dy, epsilon=1e-6, center=True, mask=True):
    """Returns y, dx, dscale and dbias for channels last, computed one group at a time."""
    x, scale, bias, dy = (np.asarray(value, np.float64) for value in (x, scale, bias, dy))
    mask = np.broadcast_to(mask, x.shape)
    xhat = np.empty_like(x)
    dx = np.empty_like(x)
    for example in range(len(x)):
        for channels in np.split(np.arange(x.shape[-1]), group_count):
            group = (example, ..., slice(channels[0], channels[-1] + 1))
            is_kept = mask[group]
            centered = x[group] - (x[group][is_kept].mean() if center else 0)
            rstd = 1 / np.sqrt(np.mean(centered[is_kept] ** 2) + epsilon)
            xhat[group] = centered * rstd
            dxhat = dy[group] * scale[channels]
            correction = center * dxhat.sum() + xhat[group] * np.sum(dxhat * xhat[group])
            dx[group] = rstd * (dxhat - is_kept * correction / is_kept.sum())
    other_axes = tuple(range(x.ndim - 1))
    return scale * xhat + bias, dx, (dy * xhat).sum(other_axes), dy.sum(other_axes)


@partial(jax.jit, static_argnames=["group_count", "channel_axis", "options"])
def run_step(x, scale, bias, dy, mask=None, *, group_count, channel_axis=-1, options=()):
    def normalize(x, scale, bias):
        keywords = dict(options, channel_axis=channel_axis, mask=mask)
        return ln.group_norm(x, group_count, scale, bias, **keywords)

    y, pullback = jax.vjp(normalize, x, scale, bias)
    return y, *pullback(dy)


def assert_matches_equations(x, group_count, channel_axis, implementation, mask=None, **options):
    """Moves the channels of `x` and `mask` to `channel_axis`, and checks y and the gradients."""
    dy = draw_normal(x.shape, x.dtype, seed=3)
    move_channels = partial(jax.tree.map, lambda value: np.moveaxis(value, -1, channel_axis))
    actual = run_step(
        move_channels(x),
        SCALE,
        BIAS,
        *move_channels((dy, mask)),
        group_count=group_count,
        channel_axis=channel_axis,
        options=(*options.items(), ("implementation", implementation)),
    )
    is_kept = True if mask is None else mask
    y, dx, dscale, dbias = compute_expected(
        x, group_count, SCALE, BIAS, dy, mask=is_kept, **options
    )
    expected = (*move_channels((y, dx)), dscale, dbias)
    for arguments in zip(actual, expected, [1e-5, 1e-4, 1e-4, 1e-4], strict=True):
        assert_close(*arguments)
    assert actual[0].dtype == x.dtype


parametrize_implementations = pytest.mark.parametrize("name", [None, "xla", "reference"])


@parametrize_implementations
@pytest.mark.parametrize(
    ("group_count", "channel_axis"), [(1, -1), (3, -1), (12, -1), (1, 1), (3, 1), (12, 1), (3, 2)]
)
def test_values_and_gradients(group_count, channel_axis, name):
    assert_matches_equations(X, group_count, channel_axis, name)


@parametrize_implementations
@pytest.mark.parametrize(
    "options",
    [{"center": False}, {"epsilon": 0.5}, {"mask": X > -1}, {"mask": X[..., :1] > -1}],
    ids=["uncentred", "epsilon", "mask of elements", "mask of pixels"],
)
def test_options(options, name):
    assert_matches_equations(X, 3, -1, name, **options)


def give_each_group(*values):
    """Returns an array that broadcasts to X, with one of `values` in each of three groups."""
    return np.repeat(np.float32(values), CHANNEL_COUNT // 3)


HARD_INPUTS = {
    "offsets": X + give_each_group(40000, 0, -1000),
    "an offset for each channel": X + np.float32(1000 * np.arange(CHANNEL_COUNT)),
    "huge": X * give_each_group(1e30, 1, 1e14),
    "bfloat16": (X + 8).astype(jnp.bfloat16),
    "float16": (X * 300).astype(np.float16),
}


@parametrize_implementations
@pytest.mark.parametrize("channel_axis", [-1, 1])
@pytest.mark.parametrize("case", HARD_INPUTS)
def test_hard_inputs(case, channel_axis, name):
    assert_matches_equations(HARD_INPUTS[case], 3, channel_axis, name)


@parametrize_implementations
def test_tiny_groups_with_zero_epsilon(name):
    assert_matches_equations(X * give_each_group(1e-30, 1, 1e-20), 3, -1, name, epsilon=0.0)


@parametrize_implementations
def test_a_constant_group_gives_its_bias_and_a_nan_stays_in_its_group(name):
    normalize = partial(ln.group_norm, num_groups=3, scale=SCALE, bias=BIAS, implementation=name)
    x = X.copy()
    x[..., :4] = 1e30 / 3
    x[0, 0, 0, 4] = np.nan
    expected = np.array(normalize(X))
    expected[..., :4] = BIAS[:4]
    expected[0, ..., 4:8] = np.nan
    np.testing.assert_array_equal(normalize(x), expected)


def test_int32_groups_with_large_offsets():
    x = np.int32(X * 4)
    offsets = np.repeat(np.int32([2**30, 0, -(2**30)]), 4)
    assert_trees_close(ln.group_norm(x + offsets, 3), ln.group_norm(np.float32(x), 3))


def test_the_defaults_match_flax():
    x = X * 1e-3  # The variance is so small that epsilon matters.
    expected = nn.GroupNorm(3, use_scale=False, use_bias=False).apply({}, x)
    assert_trees_close(ln.group_norm(x, 3), expected)
    options = {"scale_offset": 1.0, "activation": jax.nn.silu, "dtype": jnp.float16}
    y = ln.group_norm(x, np.int64(3), [1] * CHANNEL_COUNT, **options)
    assert_trees_close(y, jax.nn.silu(2 * expected).astype(jnp.float16))


@parametrize_implementations
@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.silu], ids=["relu", "silu"])
def test_a_fused_activation(activation, name):
    dy = draw_normal(X.shape, seed=3)
    options = (("activation", activation), ("implementation", name))
    actual = run_step(X, SCALE, BIAS, dy, group_count=3, options=options)
    y, pullback = jax.vjp(activation, np.float32(compute_expected(X, 3, SCALE, BIAS, dy)[0]))
    _, *gradients = compute_expected(X, 3, SCALE, BIAS, *pullback(dy))
    for arguments in zip(actual, (y, *gradients), strict=True):
        assert_close(*arguments)


def test_an_unfused_activation_sees_the_shape_of_x():
    y = ln.group_norm(X, 3, activation=lambda y: y * SCALE[None, None, None])
    assert_trees_close(y, ln.group_norm(X, 3, SCALE))


def test_an_input_with_no_spatial_axes():
    assert_matches_equations(X[:, 0, 0], 3, -1, None)


@pytest.mark.regression
@pytest.mark.parametrize("shape", [(0, 5, 12), (2, 0, 12), (2, 5, 0)], ids=str)
def test_empty_inputs(shape):
    x = np.zeros(shape, np.float32)
    parameter = np.ones(shape[-1], np.float32)
    actual = run_step(x, parameter, parameter, x, group_count=3)
    assert_trees_close(actual, (x, x, 0 * parameter, 0 * parameter), 0)


@pytest.mark.parametrize("channel_axis", [-1, 1])
def test_each_pass_is_one_kernel_call(channel_axis, cpu):
    x = np.moveaxis(X, -1, channel_axis)
    step = partial(run_step, group_count=3, channel_axis=channel_axis)
    assert count_kernel_calls(step, x, SCALE, BIAS, x) == (1, 1)


def test_vmap_over_x_and_the_scale():
    scales = np.stack([SCALE, BIAS])
    y = jax.vmap(lambda x, scale: ln.group_norm(x[None], 3, scale)[0])(X, scales)
    assert_trees_close(y, ln.group_norm(X, 3) * scales[:, None, None])


@pytest.mark.parametrize(
    ("spec", "group_count"),
    [
        (P("i", None, None, None), 3),
        (P("i", None, None, None), 12),
        (P(None, "i", None, None), 3),
        (P("j", None, None, "i"), 6),  # Each device holds whole groups.
        (P(None, None, None, ("i", "j")), 1),  # Each device holds a part of the only group.
        (P(None, None, None, "i"), 3),  # The middle group is on two devices.
    ],
    ids=str,
)
def test_explicit_sharding_is_kept(spec, group_count, unoptimized):
    mesh = jax.make_mesh((2, 2), ("i", "j"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    dy = draw_normal(X.shape, seed=3)
    with jax.set_mesh(mesh):
        x, sharded_dy = jax.device_put((X, dy), spec)
        scale = jax.device_put(SCALE, P(spec[-1]))
        actual = run_step(x, scale, BIAS, sharded_dy, group_count=group_count)
    assert [jax.typeof(value) for value in actual[:3]] == list(map(jax.typeof, (x, x, scale)))
    for arguments in zip(actual, compute_expected(X, group_count, SCALE, BIAS, dy), strict=True):
        assert_close(*arguments)


@pytest.mark.parametrize("shape", ["batch, height, width, 12", "batch, 4, 5, 3 * group_size"])
def test_symbolic_shapes(shape, unoptimized):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    scale = jax.ShapeDtypeStruct(x.shape[-1:], jnp.float32)
    exported = jax.export.export(jax.jit(lambda x, scale: ln.group_norm(x, 3, scale)))(x, scale)
    assert_trees_close(exported.call(X, SCALE), ln.group_norm(X, 3, SCALE))


@pytest.mark.parametrize(
    ("arguments", "channel_axis", "error", "message"),
    [
        ((X, 5), -1, ValueError, "num_groups=5.*the 12 channels.*channel_axis=-1"),
        ((X, 3), 1, ValueError, "num_groups=3.*the 4 channels.*channel_axis=1"),
        ((X, 0), -1, ValueError, "num_groups=0"),
        ((X, -3), -1, ValueError, "num_groups=-3"),
        ((X, 2, SCALE), 1, ValueError, r"scale has shape \(12,\).*4 channels.*channel_axis=1"),
        ((X, 3, None, 1.0), -1, ValueError, r"bias has shape \(\).*12 channels.*channel_axis=-1"),
        ((X, 2), 0, ValueError, "channel_axis=0.*the batch"),
        ((X, 2), -4, ValueError, "channel_axis=-4.*the batch"),
        ((X, 2), 4, ValueError, r"channel_axis=4.*\(2, 4, 5, 12\)"),
        ((SCALE, 3), -1, ValueError, r"the batch.*\(12,\)"),
        ((X, 3.0), -1, TypeError, "num_groups must be an int"),
        ((X, SCALE), -1, TypeError, "num_groups must be an int"),
        ((X, 3), (1, 2), TypeError, "channel_axis must be an int"),
        ((None, 3), -1, TypeError, "x must be an array"),
    ],
)
def test_invalid_arguments_are_refused(arguments, channel_axis, error, message):
    with pytest.raises(error, match=message):
        ln.group_norm(*arguments, channel_axis=channel_axis)
