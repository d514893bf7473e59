"""Our linen modules against Flax's, and linen.accelerate."""

import dataclasses
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax_options import (
    CASES,
    COMMON_OPTIONS,
    DEFAULT_EPSILONS,
    MASK,
    NORMS,
    REQUIRED_OPTIONS,
    SHAPE,
)
from processes import run_script
from reference import assert_trees_close, count_kernel_calls, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized")

X = draw_normal(SHAPE)
KEY = jax.random.key(0)


def build_module(library, norm, **options):
    return getattr(library, norm)(**REQUIRED_OPTIONS[norm] | options)


def run_module_vjp(module, x=X, **keywords):
    """Returns the initial variables, y, and the gradients of the variables and of x."""
    variables = module.init(KEY, x)
    y, pullback = jax.vjp(lambda v, x: module.apply(v, x, **keywords), variables, x)
    return variables, y, pullback(draw_normal(y.shape, y.dtype, seed=1))


class Model(nn.Module):
    library: object = nn

    def setup(self):
        self.first = self.library.LayerNorm(epsilon=0.5, use_bias=False)

    @nn.compact
    def __call__(self, x):
        return self.library.RMSNorm()(nn.Dense(8)(self.first(x=x)))


@pytest.mark.parametrize("mask", [None, MASK], ids=["unmasked", "masked"])
@pytest.mark.parametrize(
    ("norm", "options"), [*CASES, ("LayerNorm", {"force_float32_reductions": False})], ids=str
)
def test_matches_flax(norm, options, mask):
    ours, stock = (
        build_module(library, norm, **COMMON_OPTIONS[norm] | options) for library in (ln, nn)
    )
    with jax.numpy_rank_promotion("allow"):
        assert_trees_close(run_module_vjp(ours, mask=mask), run_module_vjp(stock, mask=mask))


@pytest.mark.parametrize("norm", NORMS)
def test_output_dtype_is_flax_s(norm):
    floats = [jnp.float32, jnp.bfloat16, jnp.float16]
    for x_dtype, param_dtype, dtype in itertools.product([*floats, int], floats, [None, *floats]):
        options = {"dtype": dtype, "param_dtype": param_dtype}
        x = X.astype(x_dtype)
        ours, stock = (
            jax.eval_shape(build_module(library, norm, **options).init_with_output, KEY, x)
            for library in (ln, nn)
        )
        assert ours == stock


@pytest.mark.parametrize(("norm", "epsilon"), DEFAULT_EPSILONS.items())
def test_arguments_are_flax_s_in_flax_s_order(norm, epsilon):
    ours, stock = (
        {field.name: field.default for field in dataclasses.fields(getattr(library, norm))}
        for library in (ln, nn)
    )
    added = {"implementation": None, "scale_offset": 0.0, "activation": None}
    assert issubclass(getattr(ln, norm), getattr(nn, norm))
    assert list(ours) == [*list(stock)[:-2], *added, "parent", "name"]
    assert_trees_close(ours.pop("scale_init")(KEY, (3,)), stock.pop("scale_init")(KEY, (3,)), 0)
    assert ours == stock | added | {"epsilon": epsilon}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("names", "call_count"),
    [(None, 1), ("xla", 0), (["xla", "llvm"], 0), (["mosaic_gpu", "llvm"], 1)],
)
def test_implementation(norm, names, call_count, cpu):
    module = build_module(ln, norm, implementation=names)
    assert module in {module}
    assert count_kernel_calls(module.init_with_output, KEY, X) == (call_count, 0)


@pytest.mark.parametrize("norm", NORMS)
def test_scale_offset_and_activation(norm):
    module = build_module(ln, norm, epsilon=1e-6, scale_offset=1, activation=nn.silu)
    y, variables = module.init_with_output(KEY, X)
    assert not variables["params"]["scale"].any()
    assert_trees_close(y, nn.silu(build_module(nn, norm).init_with_output(KEY, X)[0]))
    assert module.clone(scale_init=nn.initializers.ones).init(KEY, X)["params"]["scale"].all()


@pytest.mark.parametrize(
    ("norm", "groups"),
    [
        ("LayerNorm", None),
        ("LayerNorm", [[0, 1], [2, 3]]),
        ("RMSNorm", None),
        ("GroupNorm", [[0, 1], [2, 3]]),
        ("InstanceNorm", None),
    ],
)
def test_axis_name(norm, groups):
    def draw_parameter(key, shape, dtype):  # JAX's generator is slow to compile.
        return draw_normal(shape, dtype, seed=2)

    def run_on_devices(library):
        options = COMMON_OPTIONS[norm] | {
            name: draw_parameter for name in COMMON_OPTIONS[norm] if "init" in name
        }
        module = getattr(library, norm)(**options, axis_name="i", axis_index_groups=groups)
        x = X.reshape(4, 2, 3, 16)
        return jax.pmap(lambda x: run_module_vjp(module, x), "i", devices=jax.devices("cpu"))(x)

    assert_trees_close(run_on_devices(ln), run_on_devices(nn))


@pytest.mark.parametrize("norm", NORMS)
def test_complex_input_is_left_to_flax(norm):
    x = X + 1j * X[::-1]
    ours, stock = (build_module(library, norm, epsilon=1e-3) for library in (ln, nn))
    expected = stock.init_with_output(KEY, x)[0]
    np.testing.assert_array_equal(ours.init_with_output(KEY, x)[0], expected)
    with ln.linen.accelerate():
        np.testing.assert_array_equal(stock.init_with_output(KEY, x)[0], expected)
    for option in ({"scale_offset": 1.0}, {"activation": jnp.tanh}):
        with pytest.raises(TypeError, match="real numbers"):
            ours.clone(**option).init(KEY, x)


def draw_complex_parameter(key, shape, dtype):
    return jnp.asarray(draw_normal(shape) + 1j * draw_normal(shape, seed=1))


@pytest.mark.regression
@pytest.mark.parametrize(
    ("norm", "initializer"),
    [
        ("LayerNorm", "scale_init"),
        ("LayerNorm", "bias_init"),
        ("RMSNorm", "scale_init"),
        ("GroupNorm", "scale_init"),
    ],
)
def test_a_complex_parameter_on_a_real_input_matches_flax(norm, initializer):
    options = COMMON_OPTIONS[norm] | {initializer: draw_complex_parameter}
    ours, stock = (build_module(library, norm, **options) for library in (ln, nn))
    expected, variables = stock.init_with_output(KEY, X)
    results = [ours.init_with_output(KEY, X)[0], ours.apply(variables, X)]
    with ln.linen.accelerate():
        results.append(stock.apply(variables, X))
    for y in results:
        assert y.dtype == jnp.complex64
        np.testing.assert_allclose(y, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("norm", "shape", "options"),
    [
        ("GroupNorm", (16,), {}),
        ("GroupNorm", (4, 16), {}),
        ("GroupNorm", (0, 3, 16), {}),
        ("GroupNorm", (2, 0, 16), {}),
        ("InstanceNorm", (4, 16), {}),
        ("InstanceNorm", (2, 0, 16), {}),
        ("InstanceNorm", (2, 3, 4, 5), {"feature_axes": (3, 1)}),
        ("LayerNorm", (4, 16), {"reduction_axes": ()}),
        ("RMSNorm", (4, 16), {"reduction_axes": ()}),
    ],
    ids=str,
)
def test_unusual_shapes_match_flax(norm, shape, options):
    options = COMMON_OPTIONS[norm] | options | {"use_fast_variance": False}
    ours, stock = (build_module(library, norm, **options) for library in (ln, nn))
    x = draw_normal(shape)
    assert_trees_close(ours.init_with_output(KEY, x), stock.init_with_output(KEY, x))


@pytest.mark.parametrize("norm", NORMS)
def test_an_integer_epsilon_by_keyword_matches_flax(norm):
    ours, stock = (build_module(library, norm, epsilon=1) for library in (ln, nn))
    assert_trees_close(ours.init_with_output(KEY, X), stock.init_with_output(KEY, X))


def test_partitioning_metadata_is_kept():
    init = nn.with_partitioning(nn.initializers.ones, ("model",))
    y, variables = ln.LayerNorm(scale_init=init).init_with_output(KEY, X)
    assert variables["params"]["scale"].names == ("model",)
    assert_trees_close(y, ln.layer_norm(X), 0)


def test_a_flax_checkpoint_loads(tmp_path):
    saved = jax.tree.map(lambda p: p + draw_normal(p.shape), Model().init(KEY, X))
    ours = Model(ln)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "model", ours.init(KEY, X))
    assert_trees_close(ours.apply(restored, X), Model().apply(saved, X))


def test_accelerate(cpu):
    def run_accelerated():
        with ln.linen.accelerate():
            return run_module_vjp(Model())

    assert_trees_close(run_accelerated(), run_module_vjp(Model()), 1e-4)
    assert count_kernel_calls(run_accelerated) == (2, 2)
    assert count_kernel_calls(lambda: run_module_vjp(Model())) == (0, 0)


@pytest.mark.regression
@pytest.mark.parametrize("norm", ["GroupNorm", "InstanceNorm"])
def test_accelerate_makes_an_image_norm_accurate_at_an_offset(norm):
    module = build_module(nn, norm)
    x = np.round(X * 1024) / 1024  # Adding the offset rounds nothing.
    expected, variables = module.init_with_output(KEY, x)
    with ln.linen.accelerate():
        assert_trees_close(module.apply(variables, x + 1000), expected)


@pytest.mark.parametrize("lift", [nn.remat, nn.jit])
def test_accelerate_reaches_into_lifted_modules(lift, cpu):
    def run_accelerated():
        with ln.linen.accelerate():
            return run_module_vjp(lift(Model)())

    assert count_kernel_calls(run_accelerated)[1] == 2


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.LayerNorm(use_scale=False, use_bias=False)(x), None


def is_on_our_layer(step):
    """Flax computes a wrong variance for this input, so the result shows whose code ran."""
    y, _ = step(1e6 + jnp.arange(4.0))
    return bool(abs(y[0] + 1.3416) < 1e-3)


def bind_module(module):
    return lambda x: module.apply({}, x, None)


def scan_once(x, step):
    return jax.lax.scan(step, x, length=1)


TRACING_TRANSFORMS = {
    "jax.jit": lambda: jax.jit(bind_module(Step())),
    "jit in jit": lambda: jax.jit(lambda x, inner=jax.jit(bind_module(Step())): inner(x)),  # noqa: B008
    "jax.checkpoint": lambda: jax.checkpoint(bind_module(Step())),
    "lax.scan": lambda: partial(scan_once, step=partial(Step().apply, {})),
    "nn.jit": lambda: bind_module(nn.jit(Step)()),
    "nn.remat": lambda: bind_module(nn.remat(Step)()),
    "nn.scan": lambda: bind_module(nn.scan(Step, length=1)()),
}


@pytest.mark.parametrize("is_first_traced_inside", [False, True])
@pytest.mark.parametrize("transform", TRACING_TRANSFORMS)
def test_accelerate_acts_exactly_while_it_is_entered(transform, is_first_traced_inside):
    step = TRACING_TRANSFORMS[transform]()
    assert is_first_traced_inside or not is_on_our_layer(step)
    with ln.linen.accelerate("xla"):
        assert is_on_our_layer(step)
    assert not is_on_our_layer(step)
    assert is_on_our_layer(jax.jit(ln.linen.accelerate("xla")(step)))
    assert not is_on_our_layer(jax.jit(step))


def test_entering_accelerate_again_traces_nothing():
    traces = []
    step = jax.jit(lambda x: traces.append(None) or Step().apply({}, x))
    for names in ("xla", ["xla"], ("xla",)):
        with ln.linen.accelerate(names), ln.linen.accelerate(names):
            assert is_on_our_layer(step)
        assert is_on_our_layer(ln.linen.accelerate(names)(step))
        assert not is_on_our_layer(step)
    assert len(traces) == 2


def test_the_innermost_accelerate_decides(cpu):
    step = jax.jit(bind_module(Step()))
    with ln.linen.accelerate("llvm"):
        with ln.linen.accelerate("xla"):
            assert count_kernel_calls(step, X) == (0, 0)
        assert count_kernel_calls(step, X) == (1, 0)
        assert count_kernel_calls(ln.LayerNorm(implementation="xla").init_with_output, KEY, X) == (
            0,
            0,
        )


def test_accelerate_keeps_to_its_thread_and_ends_on_an_error():
    step = jax.jit(bind_module(Step()))
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), ln.linen.accelerate("xla"):
            assert is_on_our_layer(step)
            assert not pool.submit(is_on_our_layer, step).result()
            raise KeyError
        assert pool.submit(ln.linen.accelerate("xla")(is_on_our_layer), step).result()
    assert not is_on_our_layer(step)


def test_one_context_object_can_be_entered_again_and_from_several_threads():
    step = jax.jit(bind_module(Step()))
    context = ln.linen.accelerate("xla")
    for _ in range(2):
        with context, ThreadPoolExecutor(1) as pool:
            with context:
                assert is_on_our_layer(step)
            assert pool.submit(context(is_on_our_layer), step).result()
            assert is_on_our_layer(step)
        assert not is_on_our_layer(step)


def test_a_decorated_function_survives_cloudpickle(tmp_path):
    context = ln.linen.accelerate("xla")

    @context
    def normalize(x):
        return nn.LayerNorm(use_scale=False, use_bias=False).apply({}, x)

    with context:
        (tmp_path / "function").write_bytes(cloudpickle.dumps(normalize))
    stdout = run_script("call_pickled_function.py", tmp_path / "function")
    assert float(stdout) == pytest.approx(-1.3416, abs=1e-3)


def test_a_stock_norm_refuses_residual_under_accelerate_too():
    with ln.linen.accelerate(), pytest.raises(TypeError, match="residual"):
        nn.LayerNorm().init(KEY, X, residual=X)


class Doubled(nn.LayerNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_accelerate_keeps_a_subclass_s_own_code():
    expected = run_module_vjp(Doubled())
    with ln.linen.accelerate():
        assert_trees_close(run_module_vjp(Doubled()), expected)


def test_accelerate_logs_what_it_swaps_and_leaves(caplog):
    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.remat(nn.RMSNorm)(name="last")(ln.LayerNorm()(Doubled()(Model()(x))))

    with caplog.at_level(logging.INFO, "jax_layernorm"), ln.linen.accelerate():
        jax.eval_shape(Stack().init, KEY, X)
    assert set(caplog.messages) == {
        "accelerate swapped LayerNorm at /Model_0/first",
        "accelerate swapped RMSNorm at /Model_0/RMSNorm_0",
        "accelerate left Doubled at /Doubled_0: its class overrides __call__",
        "accelerate swapped RMSNorm at /last",
    }


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ln.linen.accelerate(Model()), TypeError, r"with ln.linen.accelerate\(\):"),
        (lambda: ln.linen.accelerate(run_module_vjp), TypeError, r"@ln.linen.accelerate\(\)"),
        (lambda: ln.linen.accelerate("fast"), ValueError, "'llvm'"),
        (lambda: ln.LayerNorm(64, rngs=KEY), TypeError, r"ln.nnx.LayerNorm\(num_features, rngs"),
        (lambda: ln.RMSNorm(num_features=64), TypeError, r"ln.nnx.RMSNorm\(num_features, rngs"),
        (lambda: ln.RMSNorm(64), TypeError, r"Write RMSNorm\(\).*ln.nnx.RMSNorm\(64, rngs"),
        (lambda: ln.InstanceNorm(64), TypeError, r"ln.nnx.InstanceNorm\(64, rngs"),
        (lambda: ln.GroupNorm(64, rngs=KEY), TypeError, r"ln.nnx.GroupNorm\(num_features, rngs"),
        (lambda: ln.GroupNorm().init(KEY, X), ValueError, "num_groups=32.*the 16 channels"),
        (lambda: ln.GroupNorm(0).init(KEY, X), ValueError, "num_groups=0"),
        (lambda: ln.GroupNorm(4, 16).init(KEY, X), ValueError, "either num_groups or group_size"),
        (lambda: ln.GroupNorm(None).init(KEY, X), ValueError, "either num_groups or group_size"),
        (lambda: ln.GroupNorm(None, 5).init(KEY, X), ValueError, r"group_size=5.*\(4, 6, 16\)"),
        (lambda: ln.GroupNorm(4, reduction_axes=1).init(KEY, X), ValueError, "the last axis"),
        (lambda: ln.InstanceNorm(feature_axes=-3).init(KEY, X), ValueError, "batch axis"),
        (lambda: ln.RMSNorm(activation="silu"), TypeError, "jax.nn.silu"),
        (lambda: ln.RMSNorm(scale_offset=True), TypeError, "scale_offset"),
    ],
)
def test_invalid_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
