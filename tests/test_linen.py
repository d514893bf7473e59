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
from flax_options import CASES, COMMON, MASK, NORMS, SHAPE
from processes import run_python
from reference import assert_trees_close, count_kernel_calls, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("unoptimized")

X, KEY = draw_normal(SHAPE), jax.random.key(0)


def outcome(module, x=X, **keywords):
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


@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "masked"])
@pytest.mark.parametrize(
    ("norm", "options"), [*CASES, ("LayerNorm", {"force_float32_reductions": False})], ids=str
)
def test_matches_flax(norm, options, mask):
    ours, theirs = (getattr(library, norm)(**COMMON[norm], **options) for library in (ln, nn))
    with jax.numpy_rank_promotion("allow"):
        assert_trees_close(outcome(ours, mask=mask), outcome(theirs, mask=mask))


@pytest.mark.parametrize("norm", NORMS)
def test_output_dtype_is_flax_s(norm):
    floats = [jnp.float32, jnp.bfloat16, jnp.float16]
    for x_dtype, param_dtype, dtype in itertools.product([*floats, int], floats, [None, *floats]):
        options, x = {"dtype": dtype, "param_dtype": param_dtype}, X.astype(x_dtype)
        ours, theirs = (
            jax.eval_shape(getattr(library, norm)(**options).init_with_output, KEY, x)
            for library in (ln, nn)
        )
        assert ours == theirs


@pytest.mark.parametrize(("norm", "epsilon"), [("LayerNorm", 1e-8), ("RMSNorm", 1e-6)])
def test_arguments_are_flax_s_in_flax_s_order(norm, epsilon):
    ours, theirs = (
        {field.name: field.default for field in dataclasses.fields(getattr(library, norm))}
        for library in (ln, nn)
    )
    added = {"implementation": None, "scale_offset": 0.0, "activation": None}
    assert issubclass(getattr(ln, norm), getattr(nn, norm))
    assert list(ours) == [*list(theirs)[:-2], *added, "parent", "name"]
    assert_trees_close(ours.pop("scale_init")(KEY, (3,)), theirs.pop("scale_init")(KEY, (3,)), 0)
    assert ours == theirs | added | {"epsilon": epsilon}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("choice", "calls"),
    [(None, 1), ("xla", 0), (["xla", "llvm"], 0), (["mosaic_gpu", "llvm"], 1)],
)
def test_implementation(norm, choice, calls, cpu):
    module = getattr(ln, norm)(implementation=choice)
    assert module in {module}
    assert count_kernel_calls(module.init_with_output, KEY, X) == (calls, 0)


@pytest.mark.parametrize("norm", NORMS)
def test_scale_offset_and_activation(norm):
    module = getattr(ln, norm)(epsilon=1e-6, scale_offset=1, activation=nn.silu)
    y, variables = module.init_with_output(KEY, X)
    assert not variables["params"]["scale"].any()
    assert_trees_close(y, nn.silu(getattr(nn, norm)().init_with_output(KEY, X)[0]))
    assert module.clone(scale_init=nn.initializers.ones).init(KEY, X)["params"]["scale"].all()


@pytest.mark.parametrize(
    ("norm", "groups"), [("LayerNorm", None), ("LayerNorm", [[0, 1], [2, 3]]), ("RMSNorm", None)]
)
def test_axis_name(norm, groups):
    def draw_parameter(key, shape, dtype):  # JAX's generator is slow to compile
        return draw_normal(shape, dtype, seed=2)

    def run(library):
        options = COMMON[norm] | {name: draw_parameter for name in COMMON[norm] if "init" in name}
        module = getattr(library, norm)(**options, axis_name="i", axis_index_groups=groups)
        return jax.pmap(lambda x: outcome(module, x), "i", devices=jax.devices("cpu"))(X)

    assert_trees_close(run(ln), run(nn))


@pytest.mark.parametrize("norm", NORMS)
def test_complex_input_is_left_to_flax(norm):
    x = X + 1j * X[::-1]
    ours, theirs = (getattr(library, norm)(epsilon=1e-3) for library in (ln, nn))
    expected = theirs.init_with_output(KEY, x)[0]
    np.testing.assert_array_equal(ours.init_with_output(KEY, x)[0], expected)
    with ln.linen.accelerate():
        np.testing.assert_array_equal(theirs.init_with_output(KEY, x)[0], expected)
    for option in ({"scale_offset": 1.0}, {"activation": jnp.tanh}):
        with pytest.raises(TypeError, match="real numbers"):
            ours.clone(**option).init(KEY, x)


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
    def accelerated():
        with ln.linen.accelerate():
            return outcome(Model())

    assert_trees_close(accelerated(), outcome(Model()), 1e-4)
    assert count_kernel_calls(accelerated) == (2, 2)
    assert count_kernel_calls(lambda: outcome(Model())) == (0, 0)


@pytest.mark.parametrize("lift", [nn.remat, nn.jit])
def test_accelerate_reaches_into_lifted_modules(lift, cpu):
    def accelerated():
        with ln.linen.accelerate():
            return outcome(lift(Model)())

    assert count_kernel_calls(accelerated)[1] == 2


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.LayerNorm(use_scale=False, use_bias=False)(x), None


def runs_ours(step):
    """Flax's variance cancels on this input, so the result tells whose code ran."""
    y, _ = step(1e6 + jnp.arange(4.0))
    return bool(abs(y[0] + 1.3416) < 1e-3)


def applied(module):
    return lambda x: module.apply({}, x, None)


def scanned(x, step):
    return jax.lax.scan(step, x, length=1)


TRACED = {
    "jax.jit": lambda: jax.jit(applied(Step())),
    "jit in jit": lambda: jax.jit(lambda x, inner=jax.jit(applied(Step())): inner(x)),  # noqa: B008
    "jax.checkpoint": lambda: jax.checkpoint(applied(Step())),
    "lax.scan": lambda: partial(scanned, step=partial(Step().apply, {})),
    "nn.jit": lambda: applied(nn.jit(Step)()),
    "nn.remat": lambda: applied(nn.remat(Step)()),
    "nn.scan": lambda: applied(nn.scan(Step, length=1)()),
}


@pytest.mark.parametrize("first_inside", [False, True])
@pytest.mark.parametrize("transform", TRACED)
def test_accelerate_acts_exactly_while_it_is_entered(transform, first_inside):
    step = TRACED[transform]()
    assert first_inside or not runs_ours(step)
    with ln.linen.accelerate("xla"):
        assert runs_ours(step)
    assert not runs_ours(step)
    assert runs_ours(jax.jit(ln.linen.accelerate("xla")(step)))
    assert not runs_ours(jax.jit(step))


def test_entering_accelerate_again_traces_nothing():
    traces = []
    step = jax.jit(lambda x: traces.append(None) or Step().apply({}, x))
    for choice in ("xla", ["xla"], ("xla",)):
        with ln.linen.accelerate(choice), ln.linen.accelerate(choice):
            assert runs_ours(step)
        assert runs_ours(ln.linen.accelerate(choice)(step))
        assert not runs_ours(step)
    assert len(traces) == 2


def test_the_innermost_accelerate_decides(cpu):
    step = jax.jit(applied(Step()))
    with ln.linen.accelerate("llvm"):
        with ln.linen.accelerate("xla"):
            assert count_kernel_calls(step, X) == (0, 0)
        assert count_kernel_calls(step, X) == (1, 0)
        assert count_kernel_calls(ln.LayerNorm(implementation="xla").init_with_output, KEY, X) == (
            0,
            0,
        )


def test_accelerate_keeps_to_its_thread_and_ends_on_an_error():
    step = jax.jit(applied(Step()))
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), ln.linen.accelerate("xla"):
            assert runs_ours(step)
            assert not pool.submit(runs_ours, step).result()
            raise KeyError
        assert pool.submit(ln.linen.accelerate("xla")(runs_ours), step).result()
    assert not runs_ours(step)


def test_one_context_object_can_be_entered_again_and_from_several_threads():
    step = jax.jit(applied(Step()))
    context = ln.linen.accelerate("xla")
    for _ in range(2):
        with context, ThreadPoolExecutor(1) as pool:
            with context:
                assert runs_ours(step)
            assert pool.submit(context(runs_ours), step).result()
            assert runs_ours(step)
        assert not runs_ours(step)


def test_a_decorated_function_survives_cloudpickle(tmp_path):
    context = ln.linen.accelerate("xla")

    @context
    def normalize(x):
        return nn.LayerNorm(use_scale=False, use_bias=False).apply({}, x)

    with context:
        (tmp_path / "function").write_bytes(cloudpickle.dumps(normalize))
    script = """
        import pathlib, pickle, sys
        import numpy as np
        print(pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())(1e6 + np.arange(4.0))[0])
    """
    assert float(run_python(script, tmp_path / "function")) == pytest.approx(-1.3416, abs=1e-3)


def test_a_stock_norm_refuses_residual_under_accelerate_too():
    with ln.linen.accelerate(), pytest.raises(TypeError, match="residual"):
        nn.LayerNorm().init(KEY, X, residual=X)


class Doubled(nn.LayerNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_accelerate_keeps_a_subclass_s_own_code():
    expected = outcome(Doubled())
    with ln.linen.accelerate():
        assert_trees_close(outcome(Doubled()), expected)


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
        (lambda: ln.linen.accelerate(outcome), TypeError, r"@ln.linen.accelerate\(\)"),
        (lambda: ln.linen.accelerate("fast"), ValueError, "'llvm'"),
        (lambda: ln.LayerNorm(64, rngs=KEY), TypeError, r"ln.nnx.LayerNorm\(num_features, rngs"),
        (lambda: ln.RMSNorm(num_features=64), TypeError, r"ln.nnx.RMSNorm\(num_features, rngs"),
        (lambda: ln.RMSNorm(64), TypeError, r"Write RMSNorm\(\).*ln.nnx.RMSNorm\(64, rngs"),
        (lambda: ln.RMSNorm(activation="silu"), TypeError, "jax.nn.silu"),
        (lambda: ln.RMSNorm(scale_offset=True), TypeError, "scale_offset"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
