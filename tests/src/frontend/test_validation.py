"""What the functions accept, and the errors that they raise."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from processes import run_script
from reference import apply_formula, assert_trees_close, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized")

X = draw_normal((4, 6))


def defer_layer_norm(*arguments, **options):
    return lambda: ln.layer_norm(*arguments, **options)


INVALID_CALLS = [
    (lambda: ln.init(0), ValueError, "size must be a positive int.*got 0"),
    (lambda: ln.init(()), ValueError, "size must be a positive"),
    (lambda: ln.init(2.5), TypeError, "size must be an int.*2.5"),
    (lambda: ln.init(True), TypeError, "size must be an int"),
    (lambda: ln.init(3, int), TypeError, "floating type"),
    (lambda: ln.apply(ln.init(5), X), ValueError, r"\(5,\).*\(4, 6\) needs \(6,\)"),
    (lambda: ln.apply(ln.init(4), X), ValueError, "mlpack, pass axis=0"),
    (lambda: ln.apply(ln.init(1), X), ValueError, r"\(1,\).*pass axis, such as axis=-1"),
    (lambda: ln.init(3, scale_offset=None), TypeError, "scale_offset must be a number.*None"),
    (lambda: ln.apply(ln.init((2, 4, 6)), X), ValueError, r"\(2, 4, 6\).*\(4, 6\)"),
    (lambda: ln.apply({"gamma": X[0]}, X), ValueError, "'gamma'.*'scale'"),
    (lambda: ln.apply({"params": ln.init(6)}, X), ValueError, "under 'params'"),
    (lambda: ln.apply(X, ln.init(6)), TypeError, r"apply\(params, x\)"),
    (lambda: ln.apply(ln.init(6), X, eps=0.1), TypeError, "eps"),
    (
        defer_layer_norm(X, X[0], axis=0),
        ValueError,
        r"needs \(4,\) for axis=0.*reshape it to \(1, 6\)",
    ),
    (lambda: ln.rms_norm(X, center=True), TypeError, "center"),
    (defer_layer_norm(X, None, X[:2]), ValueError, r"bias has shape \(2, 6\).*\(4, 6\)"),
    (defer_layer_norm(X, axis=2), ValueError, "axis=2 is out of range.*-2 to 1"),
    (defer_layer_norm(X, axis=(1, -1)), ValueError, "twice"),
    (defer_layer_norm(X, axis=()), ValueError, "at least one axis"),
    (defer_layer_norm(X, axis=None), TypeError, "axis must be an int"),
    (lambda: jax.jit(ln.layer_norm)(X, axis=0), TypeError, "known before tracing"),
    (defer_layer_norm(1.0), ValueError, "at least one axis"),
    (defer_layer_norm(X[:, :0]), ValueError, "no features"),
    (defer_layer_norm(None), TypeError, "x must be an array"),
    (defer_layer_norm("text"), TypeError, "x must be an array"),
    (defer_layer_norm(X * 1j), TypeError, "real numbers; got complex64"),
    (defer_layer_norm(X, epsilon=-1e-5), ValueError, "epsilon.*-1e-05"),
    (defer_layer_norm(X, epsilon=np.nan), ValueError, "epsilon.*nan"),
    (defer_layer_norm(X, epsilon=jnp.array(-1.0)), ValueError, "epsilon.*-1"),
    (defer_layer_norm(X, epsilon=np.ones(2)), ValueError, "scalar"),
    (defer_layer_norm(X, epsilon="1e-5"), TypeError, "real number"),
    (defer_layer_norm(X, epsilon=1e-40), ValueError, "outside float32"),
    (defer_layer_norm(X, epsilon=np.array(1e-40)), ValueError, "1e-40 is outside float32"),
    (defer_layer_norm(X, epsilon=np.array(1e40)), ValueError, r"1e\+40 is outside float32"),
    (defer_layer_norm(X, epsilon=jnp.array(np.inf)), ValueError, "epsilon.*inf"),
    (defer_layer_norm(X, epsilon=None), TypeError, "real number"),
    (defer_layer_norm(X, center="no"), TypeError, "True or False"),
    (defer_layer_norm(X, dtype=jnp.int32), TypeError, "floating type"),
    (defer_layer_norm(X, mask=np.ones(4)), ValueError, r"mask of shape \(4,\).*\(4, 6\)"),
    (
        defer_layer_norm(X, implementation="cuda"),
        ValueError,
        "'cuda'.*None, 'xla', 'llvm', 'mosaic_gpu'",
    ),
    (
        defer_layer_norm(X, implementation="mosaic_gpu"),
        ValueError,
        "runs on cuda.*compiled for cpu",
    ),
    (lambda: ln.add_layer_norm(X, X[0]), ValueError, r"residual has shape \(6,\)"),
    (lambda: ln.add_layer_norm(X, None), TypeError, "residual must be an array"),
    (defer_layer_norm(X, np.ones((4, 2))), ValueError, r"scale has shape \(4, 2\).*must broadcast"),
    (defer_layer_norm(X, np.ones((2, 4, 6))), ValueError, r"scale has shape \(2, 4, 6\).*\(4, 6\)"),
    (defer_layer_norm(X, scale_offset="1"), TypeError, "scale_offset must be a number"),
    (defer_layer_norm(X, scale_offset=np.inf), ValueError, "scale_offset must be finite"),
    (defer_layer_norm(X, activation="relu"), TypeError, "activation must be a function.*'relu'"),
    (
        defer_layer_norm(X, activation=nn.PReLU),
        TypeError,
        "activation must be a function.*PReLU.*a class",
    ),
    (
        defer_layer_norm(X, activation=lambda y: None),
        TypeError,
        "activation must be elementwise.*NoneType",
    ),
    (
        defer_layer_norm(X, activation=jnp.sum),
        TypeError,
        r"activation must be elementwise.*shape \(\)",
    ),
    (defer_layer_norm(X, implementation=()), ValueError, "in order of preference"),
    (defer_layer_norm(X, implementation=("xla", None)), ValueError, "Unknown implementation"),
    (
        lambda: jax.export.export(
            jax.jit(lambda x: ln.layer_norm(x, implementation=["mosaic_gpu", "llvm"]))
        )(X),
        ValueError,
        "'mosaic_gpu' does not.*runs on cuda.*'llvm' does not.*exported",
    ),
    (defer_layer_norm(X, implementation=("llvm", "reference")), ValueError, "'reference' alone"),
    (lambda: ln.moments(X, 3), ValueError, "out of range"),
    (lambda: ln.LayerNorm(12), TypeError, "sets epsilon, not the size"),
    (lambda: ln.LayerNorm((3, 4)), TypeError, "sets epsilon, not the size"),
    (lambda: ln.LayerNorm(epsilon=-1.0), ValueError, "epsilon"),
    (lambda: ln.LayerNorm(reduction_axes=2).init(jax.random.key(0), X), ValueError, "out of range"),
]


@pytest.mark.parametrize(
    ("call", "error", "message"), INVALID_CALLS, ids=[m for *_, m in INVALID_CALLS]
)
def test_errors_name_their_cause(call, error, message, cpu):
    with pytest.raises(error, match=message):
        call()


class TorchSize(tuple):
    """Stands in for torch.Size, which is also a subclass of tuple."""


FUNCTIONS_OF_SCALE = {
    "layer_norm": lambda scale: ln.layer_norm(X, scale, X[0]),
    "rms_norm": lambda scale: ln.rms_norm(X, scale),
    "add_layer_norm": lambda scale: ln.add_layer_norm(X, X, scale),
    "apply": lambda scale: ln.apply({"scale": scale}, X, axis=-1),
    "list as x": lambda scale: ln.layer_norm(X.tolist(), scale),
}


@pytest.mark.regression
@pytest.mark.parametrize("function", FUNCTIONS_OF_SCALE)
def test_pytorch_s_normalized_shape_is_refused(function):
    for shape in [6, np.int64(6), (6,), [6], TorchSize([6]), (np.int64(6),), range(6, 7)]:
        with pytest.raises(TypeError, match=r"normalized_shape.*axis=-1\."):
            FUNCTIONS_OF_SCALE[function](shape)
    for shape in [(4, 6), [4, 6], TorchSize([4, 6])]:
        with pytest.raises(TypeError, match=r"normalized_shape.*axis=\(-2, -1\)"):
            FUNCTIONS_OF_SCALE[function](shape)


def test_a_symbolic_normalized_shape_is_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4, width"), jnp.float32)
    with pytest.raises(TypeError, match="normalized_shape"):
        jax.eval_shape(lambda x: ln.rms_norm(x, x.shape[-1:]), x)


@pytest.mark.parametrize("scale", [6.0, [6.0], np.array([6]), jnp.array(6), 4, (4,)], ids=repr)
def test_a_scale_that_is_not_the_shape_in_ints_multiplies(scale):
    assert_trees_close(ln.layer_norm(X, scale), apply_formula(X) * float(np.squeeze(scale)))


def test_apply_normalises_the_axes_that_the_parameters_cover():
    x = draw_normal((2, 4, 6))
    assert_trees_close(ln.apply(ln.init((4, 6)), x), ln.layer_norm(x, axis=(1, 2)))
    assert_trees_close(ln.apply({}, x), ln.layer_norm(x))
    assert_trees_close(ln.apply(ln.init((2, 1, 6)), x, axis=-1), ln.layer_norm(x))
    assert_trees_close(
        ln.apply({"scale": None, "bias": [3.0]}, X[:, :1]), np.full((4, 1), 3, "f4"), 0
    )


@pytest.mark.parametrize(
    ("x_shape", "shapes"),
    [
        ((2, 1, 4), {"scale": (2, 1, 4)}),  # adaLN at one token
        ((2, 3, 4), {"scale": (2, 1, 4)}),
        ((1, 4), {"bias": (1, 4)}),
        ((2, 3, 1), {"scale": (3, 1)}),
        ((2, 3, 4), {"scale": (4,), "bias": (3, 4)}),
        ((2, 3, 4), {"scale": (3, 4), "bias": (4,)}),
        ((2, 3, 4), {"scale": ()}),
    ],
    ids=str,
)
def test_apply_needs_an_axis_for_parameters_that_may_broadcast(x_shape, shapes):
    x = draw_normal(x_shape)
    params = {name: draw_normal(shape) for name, shape in shapes.items()}
    with pytest.raises(ValueError, match="pass axis"):
        ln.apply(params, x)
    assert jax.eval_shape(partial(ln.apply, axis=-1), params, x).shape == x_shape


def test_adaln_parameters_at_one_token_normalise_each_row():
    x = np.float32([[[1, 2, 3, 4]], [[100, 200, 300, 400]]])
    assert_trees_close(
        ln.apply({"scale": np.ones((2, 1, 4))}, x, axis=-1), apply_formula(jnp.array(x))
    )


@pytest.mark.parametrize("offset", [1.0, -0.5])
def test_init_with_a_scale_offset_is_the_identity(offset):
    params = ln.init(6, jnp.bfloat16, scale_offset=offset)
    assert_trees_close(params["scale"], jnp.full(6, 1 - offset, jnp.bfloat16), 0)
    assert_trees_close(ln.apply(params, X, scale_offset=offset), apply_formula(X))


def test_rms_norm():
    x = X * 1e-3  # The mean square is so small that epsilon matters.
    assert_trees_close(ln.rms_norm(x, X[0]), apply_formula(x, X[0], epsilon=1e-6, center=False))
    options = {
        "bias": X[:, 1],
        "axis": 0,
        "epsilon": 0.5,
        "mask": X > -1,
        "dtype": jnp.float16,
        "scale_offset": 1.0,
        "activation": jax.nn.relu,
        "implementation": "xla",
    }
    expected = ln.layer_norm(X, X[:, 0], center=False, **options)
    assert_trees_close(ln.rms_norm(X, X[:, 0], **options), expected, 0)


@pytest.mark.parametrize("create_array", [jnp.float32, np.float32, np.array])
@pytest.mark.parametrize(
    "layer",
    [
        lambda epsilon: ln.layer_norm(X, epsilon=epsilon),
        lambda epsilon: ln.add_layer_norm(X / 2, X / 2, epsilon=epsilon)[0],
        lambda epsilon: ln.LayerNorm(epsilon).init_with_output(jax.random.key(0), X)[0],
        lambda epsilon: ln.nnx.LayerNorm(6, epsilon=epsilon, rngs=nnx.Rngs(0))(X),
    ],
    ids=["layer_norm", "add_layer_norm", "linen", "nnx"],
)
def test_a_new_value_of_an_array_epsilon_compiles_nothing(layer, create_array, caplog):
    layer(create_array(0.25))
    for value in (0.375, 1e-30, 0.0):
        epsilon = create_array(value)
        with jax.log_compiles():
            y = layer(epsilon)
        assert not caplog.messages
        assert_trees_close(y, apply_formula(X, epsilon=value))


def test_an_array_epsilon_has_float64_s_range_and_precision(x64):
    x = X.astype(np.float64)
    for value in (0.1, 1e-300):
        scaled = x * np.sqrt(value)
        y = ln.layer_norm(scaled, epsilon=jnp.array(value), implementation="xla")
        assert_trees_close(y, apply_formula(scaled, epsilon=value), 1e-12)


def test_lists_and_numpy_scalars():
    y = ln.layer_norm([[1, 3]], [2, 2], [1, 1], axis=np.int64(1), epsilon=np.float32(0))
    np.testing.assert_allclose(y, [[-1, 3]], atol=1e-6)


def test_add_layer_norm_takes_a_mask():
    y, total = ln.add_layer_norm(X, X[::-1], mask=X > -1)
    assert_trees_close((y, total), (ln.layer_norm(X + X[::-1], mask=X > -1), X + X[::-1]))


def test_an_integer_sum_stays_an_integer():
    y, total = ln.add_layer_norm(np.int32([1, 2]), np.int32([0, 1]))
    assert_trees_close((y, total), (np.float32([-1, 1]), np.int32([1, 3])))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.int32])
@pytest.mark.parametrize("weak", [(True, False), (False, True), (True, True)], ids=str)
def test_residual_out_has_the_type_of_the_sum(weak, dtype):
    terms = [jnp.broadcast_to(0.3, (4,)) if w else jnp.arange(4, dtype=dtype) for w in weak]
    y, total = ln.add_layer_norm(*terms)
    expected = terms[0] + terms[1]
    assert jax.typeof(total) == jax.typeof(expected)
    assert_trees_close((y, total), (ln.layer_norm(expected), expected), 0)


def test_the_default_follows_the_platform_compiled_for():
    traced = jax.jit(ln.layer_norm).trace(X)
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("jax_layernorm_forward" in text) == (platform == "cpu")


def test_importing_starts_no_device_and_loads_no_llvm():
    run_script("import_package.py")
