"""Every transform of the layer equals that transform of the plain formula."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from processes import run_script
from reference import apply_formula, assert_trees_close, count_kernel_calls, draw_normal

import jax_layernorm as ln
from jax_layernorm._src.primitives import autodiff

pytestmark = pytest.mark.usefixtures("unoptimized")

WIDTH = 64
X = draw_normal((3, WIDTH))
SCALE = draw_normal(WIDTH, seed=1)
BIAS = draw_normal(WIDTH, seed=2)
ALL_ARGNUMS = (0, 1, 2)

without_gpu_kernel = pytest.mark.no_gpu_kernel("the rules do not depend on the kernel")


# Each of these takes a layer, and returns a function of the same arguments.


def make_loss(layer):
    return lambda *arguments: jnp.sum(jnp.sin(layer(*arguments)))


def make_gradient(layer):
    return jax.grad(make_loss(layer), ALL_ARGNUMS)


def make_tangent(layer):
    return lambda *arguments: jax.jvp(layer, arguments, jax.tree.map(jnp.cos, arguments))[1]


def make_penalty(layer):
    return lambda *arguments: sum(jnp.sum(g**2) for g in make_gradient(layer)(*arguments))


def make_scan(layer):
    return lambda x, *p: lax.scan(lambda h, _: (layer(h, *p) + h, None), x, length=3)[0]


def make_invariant_scan(layer):
    return lambda x, s, b: lax.scan(lambda h, _: (layer(x, h, b)[0], None), s, length=2)[0]


def make_cond(layer):
    return lambda x, *p: lax.cond(x[0, 0] > 0, layer, lambda x, *_: x, x, *p)


TRANSFORMS = {
    "jvp": make_tangent,
    "jacfwd": lambda f: jax.jacfwd(f, ALL_ARGNUMS),
    "jacrev": lambda f: jax.jacrev(f, ALL_ARGNUMS),
    "linearize": lambda f: lambda *a: jax.linearize(f, *a)[1](*a),
    "linear_transpose": lambda f: (
        lambda *a: jax.linear_transpose(jax.linearize(f, *a)[1], *a)(a[0])
    ),
    "transposed_pullback": lambda f: lambda *a: jax.linear_transpose(jax.vjp(f, *a)[1], a[0])(a),
    "grad_of_one_parameter": lambda f: jax.grad(make_loss(f), 2),
    "hessian": lambda f: jax.hessian(make_loss(f), (0, 1)),
    "jvp_of_grad": lambda f: make_tangent(make_gradient(f)),
    "grad_of_grad": lambda f: jax.grad(make_penalty(f), ALL_ARGNUMS),
    "grad_of_jvp": lambda f: make_gradient(make_tangent(f)),
    "jvp_of_jvp": lambda f: make_tangent(make_tangent(f)),
    "third_order": lambda f: make_tangent(jax.grad(make_penalty(f))),
    "scan": lambda f: make_gradient(make_scan(f)),
    "scan_second_order": lambda f: jax.grad(make_penalty(make_scan(f))),
    "scan_invariant_input": lambda f: make_tangent(make_gradient(make_invariant_scan(f))),
    "scan_outer_derivative_only": lambda f: make_tangent(
        lambda x, s, b: jax.grad(lambda w: make_invariant_scan(f)(x, s, b) @ w)(BIAS)
    ),
    "cond": lambda f: make_gradient(make_cond(f)),
    "remat": lambda f: make_gradient(jax.checkpoint(f)),
    "remat_second_order": lambda f: jax.grad(make_penalty(jax.checkpoint(f))),
}


def make_residual_block(add_layer_norm):
    def layer(x, scale, bias):
        y, residual_out = add_layer_norm(x, jnp.cos(x), scale, bias)
        return y + residual_out

    return layer


def apply_residual_formula(x, residual, *parameters):
    return apply_formula(x + residual, *parameters), x + residual


@cache
def run_transformed_formula(name, has_residual):
    return jax.jit(
        TRANSFORMS[name](
            make_residual_block(apply_residual_formula) if has_residual else apply_formula
        )
    )(X, SCALE, BIAS)


@pytest.mark.parametrize("has_residual", [False, True], ids=["plain", "add"])
@pytest.mark.parametrize("name", TRANSFORMS)
@without_gpu_kernel
def test_transform(name, has_residual, implementation):
    ours = partial(
        ln.add_layer_norm if has_residual else ln.layer_norm, implementation=implementation
    )
    actual = jax.jit(TRANSFORMS[name](make_residual_block(ours) if has_residual else ours))(
        X, SCALE, BIAS
    )
    assert_trees_close(actual, run_transformed_formula(name, has_residual), 1e-4)


@pytest.mark.parametrize("result_index", [0, 1], ids=["y", "residual_out"])
@pytest.mark.parametrize("argument_index", [0, 1, 2], ids=["x", "residual", "scale"])
@without_gpu_kernel
def test_the_gradient_of_one_result_with_respect_to_one_argument(
    result_index, argument_index, implementation
):
    def differentiate(layer):
        return jax.grad(make_loss(lambda *a: layer(*a)[result_index]), argument_index)(
            X, X[::-1], SCALE, BIAS
        )

    ours = partial(ln.add_layer_norm, implementation=implementation)
    assert_trees_close(differentiate(ours), differentiate(apply_residual_formula))


EPSILON_TRANSFORMS = {
    "grad": jax.grad,
    "jacfwd": jax.jacfwd,
    "hessian": jax.hessian,
    "vmap": lambda f: lambda e: jax.vmap(jax.grad(f))(e * X[:, 0] ** 2),
}


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("name", EPSILON_TRANSFORMS)
@without_gpu_kernel
def test_traced_epsilon(name, center, implementation):
    transform = EPSILON_TRANSFORMS[name]

    def transform_in_epsilon(layer):
        return transform(
            lambda e: make_loss(partial(layer, epsilon=e, center=center))(X, SCALE, BIAS)
        )

    ours = partial(ln.layer_norm, implementation=implementation)
    assert_trees_close(
        *(jax.jit(transform_in_epsilon(f))(0.3) for f in (ours, apply_formula)), 1e-4
    )


@without_gpu_kernel
def test_the_derivative_of_a_tangent_with_respect_to_epsilon(implementation):
    def differentiate(layer, epsilon):
        def compute_tangent(epsilon):
            return make_tangent(partial(layer, epsilon=epsilon))(X, SCALE, BIAS)

        return jax.jacfwd(compute_tangent)(epsilon)

    layers = partial(ln.layer_norm, implementation=implementation), apply_formula
    assert_trees_close(*(jax.jit(partial(differentiate, layer))(0.3) for layer in layers))


def draw_batched_arguments(in_axes, size=5):
    def draw_batch(value, axis, seed):
        return (
            value
            if axis is None
            else np.moveaxis(draw_normal((size, *value.shape), seed=seed), 0, axis)
        )

    return list(map(draw_batch, (X, SCALE, BIAS), in_axes, ALL_ARGNUMS))


IN_AXES = [(0, None, None), (1, None, None), (2, None, None), (None, 0, 0), (None, 1, None)]
IN_AXES += [(None, None, 0), (0, 0, 0), (1, 0, None), (2, None, 1)]
ARRANGEMENTS = {
    "vmap_of_grad": lambda f, axes: jax.vmap(jax.value_and_grad(make_loss(f), ALL_ARGNUMS), axes),
    "grad_of_vmap": lambda f, axes: jax.value_and_grad(make_loss(jax.vmap(f, axes)), ALL_ARGNUMS),
}


@cache
def run_mapped(layer, arrangement, in_axes):
    return jax.jit(ARRANGEMENTS[arrangement](layer, in_axes))(*draw_batched_arguments(in_axes))


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("in_axes", IN_AXES, ids=str)
@pytest.mark.parametrize("implementation", ["xla", "mosaic_gpu"], indirect=True)
def test_vmap(in_axes, arrangement, implementation):
    """`test_vmap_is_one_kernel_call` runs the same cases on the CPU kernel."""
    layers = partial(ln.layer_norm, implementation=implementation), apply_formula
    assert_trees_close(*(run_mapped(layer, arrangement, in_axes) for layer in layers))


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("in_axes", IN_AXES, ids=str)
def test_vmap_is_one_kernel_call(in_axes, arrangement, cpu):
    function = jax.jit(ARRANGEMENTS[arrangement](ln.layer_norm, in_axes))
    arguments = draw_batched_arguments(in_axes)
    assert_trees_close(function(*arguments), run_mapped(apply_formula, arrangement, in_axes))
    assert count_kernel_calls(function, *arguments) == (1, 1)
    assert "while" not in function.lower(*arguments).as_text()


@cache
def run_nested_vmap(seed, implementation=None):
    """Applies two random vmaps over x, residual, scale and epsilon, with grad at a random depth.

    If `implementation` is None, it transforms the plain formula instead of the layer.
    """
    rng = np.random.default_rng(seed)
    axis = [-1, 0][seed % 2]
    shapes = [(WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH,), ()]
    levels = []
    for size in (2, 3):
        mapped = rng.random(4) < 0.4
        mapped[rng.integers(4)] = True
        axes = [
            int(rng.integers(len(s) + 1)) if m else None
            for s, m in zip(shapes, mapped, strict=True)
        ]
        shapes = [
            s if a is None else (*s[:a], size, *s[a:]) for s, a in zip(shapes, axes, strict=True)
        ]
        levels.append(partial(jax.vmap, in_axes=tuple(axes)))
    levels.insert(rng.integers(3), lambda f: jax.grad(make_loss(f), (0, 1, 2, 3)))

    def apply_ours(x, residual, scale, e):
        options = {"axis": axis, "epsilon": e * e, "implementation": implementation}
        if seed % 4 < 2:
            return ln.layer_norm(x, scale, **options) * residual
        return jnp.multiply(*ln.add_layer_norm(x, residual, scale, **options))

    def apply_reference(x, residual, scale, e):
        x, factor = (x, residual) if seed % 4 < 2 else (x + residual, x + residual)
        return apply_formula(x, scale, axis=axis, epsilon=e * e) * factor

    function = apply_ours if implementation else apply_reference
    for level in levels:
        function = level(function)
    arguments = [draw_normal(shape, seed=i) / 2 for i, shape in enumerate(shapes)]
    return jax.jit(function)(*arguments)


@pytest.mark.parametrize("seed", range(16))
@without_gpu_kernel
def test_nested_vmap(seed, implementation):
    assert_trees_close(run_nested_vmap(seed, implementation), run_nested_vmap(seed), 1e-4)


@partial(jax.jit, static_argnums=0)
def differentiate_ensemble(layer, *arguments):
    return make_gradient(jax.vmap(layer, (None, 0, 0)))(*arguments)


@pytest.mark.parametrize("member_count", [0, 1, 32, 33])
def test_ensemble_sizes(member_count, implementation):
    arguments = draw_batched_arguments((None, 0, 0), member_count)
    layers = partial(ln.layer_norm, implementation=implementation), apply_formula
    assert_trees_close(*(differentiate_ensemble(layer, *arguments) for layer in layers))


def test_masked_calls_transform_too():
    def apply_masked(x, scale, bias):
        return ln.layer_norm(x, scale, bias, mask=np.arange(WIDTH) < 9)

    def apply_masked_formula(x, scale, bias):
        kept = x[:, :9]
        return (x - kept.mean(1)[:, None]) / kept.std(1)[:, None] * scale[None] + bias[None]

    for name in ("jvp", "jacrev", "grad_of_grad", "jvp_of_jvp", "transposed_pullback"):
        results = (
            jax.jit(TRANSFORMS[name](f))(X, SCALE, BIAS)
            for f in (apply_masked, apply_masked_formula)
        )
        assert_trees_close(*results, 1e-4)


def test_reverse_mode_runs_through_the_custom_vjp(monkeypatch):
    backward = autodiff.layer_norm_custom_vjp.bwd
    assert isinstance(autodiff.layer_norm_custom_vjp, jax.custom_vjp)
    monkeypatch.setattr(
        autodiff.layer_norm_custom_vjp, "bwd", lambda *a: jax.tree.map(jnp.negative, backward(*a))
    )
    layer = partial(ln.layer_norm, epsilon=0.123)  # No cached trace has this epsilon.
    negated = jax.tree.map(jnp.negative, make_gradient(layer)(X, SCALE, BIAS))
    assert_trees_close(
        negated, make_gradient(partial(apply_formula, epsilon=0.123))(X, SCALE, BIAS)
    )


def test_derivatives_under_jax_custom_vjp3():
    settings = {"JAX_CUSTOM_VJP3": 1, "JAX_DISABLE_MOST_OPTIMIZATIONS": 1}
    assert run_script("differentiate_with_custom_vjp3.py", **settings) == "equal"


@pytest.mark.parametrize("name", ["scan", "cond", "jacrev"])
def test_control_flow_stays_on_the_kernel(name, cpu):
    assert count_kernel_calls(TRANSFORMS[name](ln.layer_norm), X, SCALE, BIAS)[1] == 1


def test_add_is_one_call_each_way(cpu):
    step = jax.value_and_grad(make_loss(make_residual_block(ln.add_layer_norm)), ALL_ARGNUMS)
    assert count_kernel_calls(step, X, SCALE, BIAS) == (1, 1)


def test_eval_shape():
    x = jax.ShapeDtypeStruct((2**20, 2**20), jnp.bfloat16)
    y = jax.eval_shape(ln.layer_norm, x)
    assert (y.shape, y.dtype) == (x.shape, x.dtype)


def test_eager_calls_do_not_retrace(cpu):
    def run_calls():
        return ln.layer_norm(X, SCALE, axis=[-1], epsilon=1e-5), make_gradient(ln.layer_norm)(
            X, SCALE, BIAS
        )

    first = run_calls()
    events = []

    def record_event(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        assert_trees_close(run_calls(), first, 0)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert not [event for event in events if "compile" in event]


def test_without_jit(implementation):
    with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True):
        actual = make_gradient(partial(ln.layer_norm, implementation=implementation))(
            X, SCALE, BIAS
        )
    assert_trees_close(actual, make_gradient(apply_formula)(X, SCALE, BIAS))


def test_gmres_transposes_a_pullback():
    def solve(layer):
        pullback = jax.vjp(layer, X)[1]
        return jax.scipy.sparse.linalg.gmres(lambda v: pullback(v)[0] + v, X[::-1], tol=1e-7)[0]

    assert_trees_close(
        *(jax.jit(partial(solve, f))() for f in (ln.layer_norm, apply_formula)), 1e-4
    )


def test_a_mapped_pullback_transposes():
    def compute_transpose(layer):
        pullback = jax.vmap(jax.vjp(layer, X, SCALE, BIAS)[1])
        dy = draw_normal((2, *X.shape))
        return jax.linear_transpose(pullback, dy)(jax.tree.map(jnp.cos, pullback(dy)))

    assert_trees_close(
        *(jax.jit(partial(compute_transpose, f))() for f in (ln.layer_norm, apply_formula)), 1e-4
    )


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, make_gradient, lambda f: jax.jit(make_gradient(f)), make_tangent],
    ids=["eager", "jit", "grad", "jit_grad", "jvp"],
)
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf], ids=str)
@pytest.mark.parametrize("mask", [None, np.arange(WIDTH) > 0], ids=["plain", "masked"])
def test_debugging_finds_a_nan_or_an_infinity(mask, invalid_value, transform):
    function = transform(partial(ln.layer_norm, mask=mask))
    # A scale of 3e38 makes y overflow, and the gradient of sin(y) is then NaN.
    scale = (
        SCALE * np.float32(np.nan) if np.isnan(invalid_value) else np.full(WIDTH, 3e38, np.float32)
    )
    with jax.debug_nans(True), jax.debug_infs(bool(np.isinf(invalid_value))):
        assert_trees_close(function(X, SCALE, BIAS), function(X, SCALE, BIAS), 0)
        with pytest.raises(FloatingPointError):
            transform(partial(ln.layer_norm, mask=mask))(X, scale, BIAS)


@pytest.mark.no_gpu_kernel("float64")
@pytest.mark.parametrize(
    "transform", [lambda f: f, make_gradient, make_tangent], ids=["y", "grad", "jvp"]
)
def test_float64_enabled_inside_a_jitted_function(transform, implementation):
    def run_in_float64(layer, *arguments):
        with jax.enable_x64(True):
            x, *parameters = (a.astype(jnp.float64) for a in arguments)
            results = transform(layer)(x + 1e9, *parameters)
            return jax.tree.map(lambda result: result.astype(jnp.float32), results)

    layers = partial(ln.layer_norm, implementation=implementation), apply_formula
    assert_trees_close(*(jax.jit(partial(run_in_float64, f))(X, SCALE, BIAS) for f in layers))


def test_a_mapped_tangent_transposes():
    def compute_transpose(layer):
        tangents = jax.tree.map(lambda a: np.stack([a, -2 * a]), (X, SCALE, BIAS))
        linear = jax.vmap(jax.linearize(layer, X, SCALE, BIAS)[1])
        return jax.linear_transpose(linear, *tangents)(draw_normal((2, *X.shape)))

    assert_trees_close(
        *(jax.jit(partial(compute_transpose, f))() for f in (ln.layer_norm, apply_formula)), 1e-4
    )


def test_a_sweep_of_epsilon_for_each_sample(implementation):
    def sweep_epsilon(layer):
        return jax.vmap(lambda x: jax.vmap(lambda e: layer(x, epsilon=e))(np.float32([0.1, 2])))(X)

    layers = partial(ln.layer_norm, implementation=implementation), apply_formula
    assert_trees_close(*(jax.jit(partial(sweep_epsilon, f))() for f in layers))


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_parameters_mapped_over_an_inner_axis_need_no_transpose(arrangement, cpu):
    map_over_heads = partial(jax.vmap, in_axes=(1, 0, 0), out_axes=1)
    x = draw_normal((24, 5, WIDTH))
    scales = draw_normal((5, WIDTH))
    step = {
        "grad_of_vmap": lambda *a: jax.vjp(map_over_heads(ln.layer_norm), *a)[1](a[0])[0],
        "vmap_of_grad": map_over_heads(lambda *a: jax.vjp(ln.layer_norm, *a)[1](a[0])[0]),
    }[arrangement]
    text = jax.jit(step).lower(x, scales, scales).compile().as_text()
    assert " transpose(" not in text and " copy(" not in text


def test_a_constant_bias_still_shifts_the_activation_in_the_backward_pass(cpu):
    def differentiate(layer):
        return jax.jit(jax.grad(make_loss(layer)))(X, SCALE, BIAS)

    actual = differentiate(partial(ln.layer_norm, activation=jax.nn.relu))
    assert_trees_close(actual, differentiate(lambda *a: jax.nn.relu(apply_formula(*a))))


@pytest.mark.optimized
def test_an_ensemble_sums_its_input_gradients_in_float32(cpu):
    """The members' gradients are 256 g, g and -256 g. A sum in bfloat16 would lose g."""
    x = X.astype(jnp.bfloat16)
    scales = np.float32([256, 1, -256])[:, None] * np.ones((1, WIDTH), np.float32)
    dy = draw_normal(X.shape, jnp.bfloat16, seed=3)

    @jax.jit
    def compute_gradient(x, scales):
        _, pullback = jax.vjp(lambda x: jax.vmap(ln.layer_norm, (None, 0))(x, scales), x)
        return pullback(jnp.broadcast_to(dy, (len(scales), *dy.shape)))[0]

    assert_trees_close(compute_gradient(x, scales), compute_gradient(x, scales[1:2]))
