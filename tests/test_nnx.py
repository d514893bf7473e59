"""Our NNX modules against Flax's and against our linen ones, and nnx.accelerate."""

import logging
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax_options import (
    CASES,
    COMMON_OPTIONS,
    DEFAULT_EPSILONS,
    MASK,
    NORMS,
    REQUIRED_OPTIONS,
    SHAPE,
)
from reference import assert_trees_close, count_kernel_calls, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized")

X = draw_normal(SHAPE)


def build_module(cls, **options):
    """Returns a module for inputs of SHAPE, with random parameters."""
    feature_axes = np.atleast_1d(options.get("feature_axes", -1))
    feature_count = math.prod(SHAPE[axis] for axis in feature_axes)
    return cls(feature_count, rngs=nnx.Rngs(0), **COMMON_OPTIONS[cls.__name__] | options)


def build_default_module(library, norm, **options):
    return getattr(library, norm)(16, rngs=nnx.Rngs(0), **REQUIRED_OPTIONS[norm], **options)


def run_module_vjp(module, x=X, **keywords):
    """Returns the state, y, and the gradients of the state and of x."""
    graph, state = nnx.split(module)
    y, pullback = jax.vjp(lambda s, x: nnx.merge(graph, s)(x, **keywords), state, x)
    return state, y, pullback(draw_normal(y.shape, y.dtype, seed=1))


def build_model(library=nnx, seed=0):
    rngs = nnx.Rngs(seed)
    shared = library.LayerNorm(16, epsilon=0.5, use_bias=False, rngs=rngs)
    return nnx.Sequential(
        shared, nnx.Linear(16, 16, rngs=rngs), shared, build_module(library.RMSNorm)
    )


@pytest.mark.parametrize("mask", [None, MASK], ids=["unmasked", "masked"])
@pytest.mark.parametrize(
    ("norm", "options"), [*CASES, ("GroupNorm", {"reduction_axes": (0, 1)})], ids=str
)
def test_matches_flax(norm, options, mask):
    ours, stock = (build_module(getattr(library, norm), **options) for library in (ln.nnx, nnx))
    assert isinstance(ours, type(stock))
    with jax.numpy_rank_promotion("allow"):
        assert_trees_close(run_module_vjp(ours, mask=mask), run_module_vjp(stock, mask=mask))


def test_rms_norm_takes_its_mask_by_position_as_flax_s_does():
    module = build_module(ln.nnx.RMSNorm)
    assert_trees_close(module(X, MASK), module(X, mask=MASK), 0)


@pytest.mark.parametrize(("norm", "epsilon"), DEFAULT_EPSILONS.items())
def test_defaults(norm, epsilon):
    x = X * 1e-4  # The variance is so small that epsilon matters.
    stock = build_default_module(nnx, norm, epsilon=epsilon)
    assert_trees_close(build_default_module(ln.nnx, norm)(x), stock(x))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("names", "call_count"),
    [(None, 1), ("xla", 0), (["xla", "llvm"], 0), (["mosaic_gpu", "llvm"], 1)],
)
def test_implementation(norm, names, call_count, cpu):
    built = build_module(getattr(ln.nnx, norm), implementation=names)
    for module in (built, ln.nnx.accelerate(build_module(getattr(nnx, norm)), names)):
        assert count_kernel_calls(lambda module, x: module(x), module, X) == (call_count, 0)


@pytest.mark.parametrize("norm", NORMS)
def test_scale_offset_and_activation(norm):
    options = {"epsilon": 1e-6, "scale_offset": 1, "activation": nnx.silu}
    module = build_default_module(ln.nnx, norm, **options)
    assert not module.scale[...].any()
    assert_trees_close(module(X), nnx.silu(build_default_module(nnx, norm)(X)))
    module = build_default_module(ln.nnx, norm, scale_init=nnx.initializers.ones, **options)
    assert module.scale[...].all()


@pytest.mark.parametrize("dtype", [None, jnp.float16])
@pytest.mark.parametrize(
    ("norm", "x_dtype"),
    [
        ("LayerNorm", jnp.float32),
        ("LayerNorm", jnp.bfloat16),
        ("RMSNorm", jnp.bfloat16),
        ("GroupNorm", jnp.bfloat16),
    ],
)
def test_agrees_with_linen_bit_for_bit(norm, x_dtype, dtype):
    x = (X * 1e5).astype(x_dtype)
    module = build_module(getattr(ln.nnx, norm), dtype=dtype)
    variables = {"params": nnx.to_pure_dict(nnx.state(module))}
    y = module(x)
    assert_trees_close(
        y, getattr(ln, norm)(**COMMON_OPTIONS[norm], dtype=dtype).apply(variables, x), 0
    )
    assert jnp.isfinite(y).all()
    assert y.dtype == build_module(getattr(nnx, norm), dtype=dtype)(X.astype(x_dtype)).dtype


@pytest.mark.parametrize("norm", NORMS)
def test_promote_dtype_and_metadata(norm):
    def halve_operands(arrays, dtype):
        return [array / 2 for array in arrays]

    options = {"promote_dtype": halve_operands, "scale_metadata": {"tag": "gain"}}
    ours, stock = (build_module(getattr(library, norm), **options) for library in (ln.nnx, nnx))
    assert_trees_close(run_module_vjp(ours), run_module_vjp(stock))
    assert ours.scale.tag == "gain"


@pytest.mark.parametrize("norm", NORMS)
def test_complex_input_is_left_to_flax(norm):
    ours, stock = (build_module(getattr(library, norm)) for library in (ln.nnx, nnx))
    np.testing.assert_array_equal(ours(X + 1j * X[::-1]), stock(X + 1j * X[::-1]))


@pytest.mark.regression
@pytest.mark.parametrize("norm", NORMS)
def test_a_complex_scale_on_a_real_input_is_left_to_flax(norm):
    stock = build_module(getattr(nnx, norm))
    stock.scale = nnx.Param(1j * stock.scale[...])
    np.testing.assert_array_equal(ln.nnx.accelerate(stock)(X), stock(X))


def test_group_norm_takes_its_groups_by_position():
    for arguments in [(16, 2), (16, None, 2)]:
        ours, stock = (m.GroupNorm(*arguments, rngs=nnx.Rngs(0)) for m in (ln.nnx, nnx))
        assert (ours.num_groups, ours.group_size) == (stock.num_groups, stock.group_size)


def test_a_flax_checkpoint_loads(tmp_path):
    stock = build_model(seed=1)
    ours = build_model(ln.nnx, seed=2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(stock))
        checkpointer.wait_until_finished()
        nnx.update(ours, checkpointer.restore(tmp_path / "model", nnx.state(ours)))
    assert_trees_close(ours(X), stock(X))


def test_accelerate(cpu):
    model = build_model()
    accelerated = ln.nnx.accelerate(model)
    assert_trees_close(run_module_vjp(accelerated), run_module_vjp(model), 1e-4)
    assert count_kernel_calls(lambda: run_module_vjp(accelerated)) == (3, 3)
    assert accelerated.layers[0] is accelerated.layers[2]
    assert accelerated.layers[0].scale is model.layers[0].scale
    assert type(model.layers[0]) is nnx.LayerNorm
    assert type(ln.nnx.accelerate(model.layers[0])) is ln.nnx.LayerNorm
    assert type(ln.nnx.accelerate({"a": [model]})["a"][0].layers[3]) is ln.nnx.RMSNorm


@pytest.mark.parametrize("norm", NORMS)
def test_accelerate_replaces_each_class(norm):
    stock = build_module(getattr(nnx, norm))
    accelerated = ln.nnx.accelerate(stock)
    assert type(accelerated) is getattr(ln.nnx, norm)
    assert_trees_close(accelerated(X), stock(X))


def test_optimizer_state_made_from_the_variables_fits_the_accelerated_model():
    model = build_module(nnx.LayerNorm)
    transformation = optax.adam(0.1)
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)
    optax_state = transformation.init(nnx.state(model))
    accelerated = ln.nnx.accelerate(model)
    _, _, (gradients, _) = run_module_vjp(accelerated)
    updates, _ = transformation.update(gradients, optax_state)
    expected = model.scale[...] + updates["scale"][...]
    optimizer.update(accelerated, gradients)
    assert_trees_close(model.scale[...], expected)


@pytest.mark.regression
def test_accelerate_does_not_advise_itself_for_a_model_of_another_library():
    with pytest.raises(TypeError, match=r"In Equinox.*ln\.layer_norm") as error:
        ln.nnx.accelerate({"weight": X})
    assert "accelerate(model)" not in str(error.value)


def test_accelerate_logs_what_it_swaps_and_leaves(caplog):
    model = nnx.Sequential(
        build_module(nnx.RMSNorm), Subclass(16, rngs=nnx.Rngs(0)), build_module(ln.nnx.RMSNorm)
    )
    with caplog.at_level(logging.INFO, "jax_layernorm"):
        assert type(ln.nnx.accelerate(model).layers[1]) is Subclass
    assert caplog.messages == [
        "accelerate swapped RMSNorm at /layers/0",
        "accelerate left Subclass at /layers/1: it is a subclass",
    ]


class Subclass(nnx.RMSNorm):
    pass


def test_accelerate_warns_if_there_is_no_stock_norm():
    subclass = Subclass(16, rngs=nnx.Rngs(0))
    models = [
        nnx.Linear(16, 16, rngs=nnx.Rngs(0)),
        subclass,
        [subclass, build_module(ln.nnx.RMSNorm)],
    ]
    with pytest.warns(UserWarning, match="no stock.*with ln.nnx.LayerNorm") as record:
        for model in models:
            ln.nnx.accelerate(model)
    assert [warning.filename for warning in record] == [__file__] * len(models)


@pytest.mark.filterwarnings("error")
def test_accelerating_twice_does_not_warn():
    assert type(ln.nnx.accelerate(ln.nnx.accelerate(build_model())).layers[0]) is ln.nnx.LayerNorm


def test_the_linen_context_leaves_nnx_norms_alone(cpu):
    model = build_model()
    with ln.linen.accelerate():
        assert count_kernel_calls(lambda x: model(x), X) == (0, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ln.nnx.LayerNorm(0, rngs=nnx.Rngs(0)), ValueError, "num_features"),
        (lambda: ln.nnx.LayerNorm((2, 3), rngs=nnx.Rngs(0)), TypeError, "one int"),
        (lambda: ln.nnx.LayerNorm(1, rngs=nnx.Rngs(0))(X), ValueError, r"\(1,\).*\(4, 6, 16\)"),
        (lambda: build_module(ln.nnx.LayerNorm, implementation="fast"), ValueError, "'llvm'"),
        (lambda: ln.nnx.GroupNorm(16, rngs=nnx.Rngs(0)), ValueError, "32.*16"),
        (lambda: ln.nnx.GroupNorm(8, 4, rngs=nnx.Rngs(0))(X), ValueError, r"\(8,\).*\(16,\)"),
        (lambda: build_module(ln.nnx.InstanceNorm, feature_axes=0)(X), ValueError, "batch axis"),
        (lambda: ln.nnx.accelerate(), TypeError, r"model = ln.nnx.accelerate\(model\)"),
        (lambda: ln.nnx.accelerate("xla"), TypeError, r"model = ln.nnx.accelerate\(model\)"),
        (lambda: ln.nnx.accelerate(ln.RMSNorm()), TypeError, r"with ln.linen.accelerate\(\):"),
        (lambda: ln.linen.accelerate(build_model()), TypeError, r"ln.nnx.accelerate\(model\)"),
    ],
)
def test_invalid_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("names", "call_count"), [(None, 1), ("xla", 0)])
def test_accelerate_passes_on_the_implementation(names, call_count, cpu):
    model = ln.nnx.accelerate(nnx.LayerNorm(SHAPE[-1], rngs=nnx.Rngs(0)), names)
    assert count_kernel_calls(lambda x: model(x), X) == (call_count, 0)
