"""Our NNX modules against Flax's and against our linen ones, and nnx.accelerate."""

import logging
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from flax_options import CASES, COMMON, MASK, NORMS, SHAPE
from reference import assert_trees_close, count_kernel_calls, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized")

X = draw_normal(SHAPE)


def build(layer, **options):
    features = math.prod(SHAPE[axis] for axis in np.atleast_1d(options.get("feature_axes", -1)))
    return layer(features, rngs=nnx.Rngs(0), **COMMON[layer.__name__] | options)


def outcome(module, x=X, **keywords):
    graph, state = nnx.split(module)
    y, pullback = jax.vjp(lambda s, x: nnx.merge(graph, s)(x, **keywords), state, x)
    return state, y, pullback(draw_normal(y.shape, y.dtype, seed=1))


def make_model(library=nnx, seed=0):
    rngs = nnx.Rngs(seed)
    shared = library.LayerNorm(16, epsilon=0.5, use_bias=False, rngs=rngs)
    return nnx.Sequential(shared, nnx.Linear(16, 16, rngs=rngs), shared, build(library.RMSNorm))


@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "masked"])
@pytest.mark.parametrize(("norm", "options"), CASES, ids=str)
def test_matches_flax(norm, options, mask):
    ours, theirs = (build(getattr(library, norm), **options) for library in (ln.nnx, nnx))
    assert isinstance(ours, type(theirs))
    with jax.numpy_rank_promotion("allow"):
        assert_trees_close(outcome(ours, mask=mask), outcome(theirs, mask=mask))


def test_rms_norm_takes_its_mask_by_position_as_flax_s_does():
    module = build(ln.nnx.RMSNorm)
    assert_trees_close(module(X, MASK), module(X, mask=MASK), 0)


@pytest.mark.parametrize(("norm", "epsilon"), [("LayerNorm", 1e-8), ("RMSNorm", 1e-6)])
def test_defaults(norm, epsilon):
    x = X * 1e-4  # so small that epsilon matters
    theirs = getattr(nnx, norm)(16, epsilon=epsilon, rngs=nnx.Rngs(0))
    assert_trees_close(getattr(ln.nnx, norm)(16, rngs=nnx.Rngs(0))(x), theirs(x))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("choice", "calls"),
    [(None, 1), ("xla", 0), (["xla", "llvm"], 0), (["mosaic_gpu", "llvm"], 1)],
)
def test_implementation(norm, choice, calls, cpu):
    built = build(getattr(ln.nnx, norm), implementation=choice)
    for module in (built, ln.nnx.accelerate(build(getattr(nnx, norm)), choice)):
        assert count_kernel_calls(lambda module, x: module(x), module, X) == (calls, 0)


@pytest.mark.parametrize("norm", NORMS)
def test_scale_offset_and_activation(norm):
    options = {"epsilon": 1e-6, "scale_offset": 1, "activation": nnx.silu, "rngs": nnx.Rngs(0)}
    module = getattr(ln.nnx, norm)(16, **options)
    assert not module.scale[...].any()
    assert_trees_close(module(X), nnx.silu(getattr(nnx, norm)(16, rngs=nnx.Rngs(0))(X)))
    assert getattr(ln.nnx, norm)(16, scale_init=nnx.initializers.ones, **options).scale[...].all()


@pytest.mark.parametrize("dtype", [None, jnp.float16])
@pytest.mark.parametrize(
    ("norm", "x_dtype"),
    [("LayerNorm", jnp.float32), ("LayerNorm", jnp.bfloat16), ("RMSNorm", jnp.bfloat16)],
)
def test_agrees_with_linen_bit_for_bit(norm, x_dtype, dtype):
    x = (X * 1e5).astype(x_dtype)
    module = build(getattr(ln.nnx, norm), dtype=dtype)
    variables = {"params": nnx.to_pure_dict(nnx.state(module))}
    y = module(x)
    assert_trees_close(y, getattr(ln, norm)(**COMMON[norm], dtype=dtype).apply(variables, x), 0)
    assert jnp.isfinite(y).all()
    assert y.dtype == build(getattr(nnx, norm), dtype=dtype)(X.astype(x_dtype)).dtype


@pytest.mark.parametrize("norm", NORMS)
def test_promote_dtype_and_metadata(norm):
    def halve(arrays, dtype):
        return [array / 2 for array in arrays]

    options = {"promote_dtype": halve, "scale_metadata": {"tag": "gain"}}
    ours, theirs = (build(getattr(library, norm), **options) for library in (ln.nnx, nnx))
    assert_trees_close(outcome(ours), outcome(theirs))
    assert ours.scale.tag == "gain"


@pytest.mark.parametrize("norm", NORMS)
def test_complex_input_is_left_to_flax(norm):
    ours, theirs = (build(getattr(library, norm)) for library in (ln.nnx, nnx))
    np.testing.assert_array_equal(ours(X + 1j * X[::-1]), theirs(X + 1j * X[::-1]))


def test_a_flax_checkpoint_loads(tmp_path):
    theirs, ours = make_model(seed=1), make_model(ln.nnx, seed=2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(theirs))
        checkpointer.wait_until_finished()
        nnx.update(ours, checkpointer.restore(tmp_path / "model", nnx.state(ours)))
    assert_trees_close(ours(X), theirs(X))


def test_accelerate(cpu):
    model = make_model()
    accelerated = ln.nnx.accelerate(model)
    assert_trees_close(outcome(accelerated), outcome(model), 1e-4)
    assert count_kernel_calls(lambda: outcome(accelerated)) == (3, 3)
    assert accelerated.layers[0] is accelerated.layers[2]
    assert accelerated.layers[0].scale is model.layers[0].scale
    assert type(model.layers[0]) is nnx.LayerNorm
    assert type(ln.nnx.accelerate(model.layers[0])) is ln.nnx.LayerNorm
    assert type(ln.nnx.accelerate({"a": [model]})["a"][0].layers[3]) is ln.nnx.RMSNorm


def test_accelerate_logs_what_it_swaps_and_leaves(caplog):
    model = nnx.Sequential(
        build(nnx.RMSNorm), Subclass(16, rngs=nnx.Rngs(0)), build(ln.nnx.RMSNorm)
    )
    with caplog.at_level(logging.INFO, "jax_layernorm"):
        assert type(ln.nnx.accelerate(model).layers[1]) is Subclass
    assert caplog.messages == [
        "accelerate swapped RMSNorm at /layers/0",
        "accelerate left Subclass at /layers/1: it is a subclass",
    ]


class Subclass(nnx.RMSNorm):
    pass


def test_accelerate_warns_once_if_there_is_no_stock_norm():
    subclass = Subclass(16, rngs=nnx.Rngs(0))
    models = [nnx.Linear(16, 16, rngs=nnx.Rngs(0)), subclass, [subclass, build(ln.nnx.RMSNorm)]]
    with pytest.warns(UserWarning, match="no stock.*with ln.nnx.LayerNorm") as record:
        for model in 2 * models:
            ln.nnx.accelerate(model)
    assert [warning.filename for warning in record] == [__file__] * len(models)


@pytest.mark.filterwarnings("error")
def test_accelerating_twice_does_not_warn():
    assert type(ln.nnx.accelerate(ln.nnx.accelerate(make_model())).layers[0]) is ln.nnx.LayerNorm


@pytest.mark.parametrize("is_jitted", [False, True])
def test_the_linen_context_warns_once_of_nnx_norms(is_jitted):
    model = make_model()
    step = nnx.jit(lambda model: model(X)) if is_jitted else lambda model: model(X)
    expected = step(model)

    def run_under_jit_context():
        with ln.linen.accelerate():
            return step(model)

    run = run_under_jit_context if is_jitted else ln.linen.accelerate()(lambda: step(model))
    with pytest.warns(UserWarning, match=r"write model = ln.nnx.accelerate\(model\)") as record:
        results = [run(), run()]
    assert [warning.filename for warning in record] == [__file__]
    assert_trees_close(results, [expected] * 2, 0)


def test_the_linen_context_does_not_warn_of_other_calls():
    linen_step = jax.jit(nn.LayerNorm().init_with_output)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):  # the second time, jit's cache hides the linen norm
            with ln.linen.accelerate("xla"):
                linen_step(jax.random.key(0), X)
                ln.nnx.accelerate(make_model())(X)
                build(ln.nnx.RMSNorm)(1j * X)
            assert make_model()(X).shape == SHAPE


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ln.nnx.LayerNorm(0, rngs=nnx.Rngs(0)), ValueError, "num_features"),
        (lambda: ln.nnx.LayerNorm((2, 3), rngs=nnx.Rngs(0)), TypeError, "one int"),
        (lambda: ln.nnx.LayerNorm(1, rngs=nnx.Rngs(0))(X), ValueError, r"\(1,\).*\(4, 6, 16\)"),
        (lambda: build(ln.nnx.LayerNorm, implementation="fast"), ValueError, "'llvm'"),
        (lambda: ln.nnx.accelerate(), TypeError, r"model = ln.nnx.accelerate\(model\)"),
        (lambda: ln.nnx.accelerate("xla"), TypeError, r"model = ln.nnx.accelerate\(model\)"),
        (lambda: ln.nnx.accelerate(ln.RMSNorm()), TypeError, r"with ln.linen.accelerate\(\):"),
        (lambda: ln.linen.accelerate(make_model()), TypeError, r"ln.nnx.accelerate\(model\)"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("choice", "call_count"), [(None, 1), ("xla", 0)])
def test_accelerate_passes_on_the_implementation(choice, call_count, cpu):
    model = ln.nnx.accelerate(nnx.LayerNorm(SHAPE[-1], rngs=nnx.Rngs(0)), choice)
    assert count_kernel_calls(lambda x: model(x), X) == (call_count, 0)
