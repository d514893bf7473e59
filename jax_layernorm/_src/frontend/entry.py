"""The path that every call takes, from the user's arguments to the forward primitive.

`call_layer` runs on every eager call, so it only converts the arguments to arrays. Everything else
happens in `_apply_layer`, which is jitted and therefore runs once for each combination of shapes,
dtypes and options.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_layernorm._src.backends import dispatch
from jax_layernorm._src.backends.xla import across_devices
from jax_layernorm._src.core import activations, reference, statistics
from jax_layernorm._src.core.operands import (
    MAX_MODERATE_EPSILON,
    MIN_MODERATE_EPSILON,
    Inputs,
    NormConfig,
    Outputs,
    get_compute_dtype,
    map_operands,
)
from jax_layernorm._src.frontend import contexts, integers, shapes, validation
from jax_layernorm._src.frontend.options import CallOptions
from jax_layernorm._src.frontend.validation import REFERENCE
from jax_layernorm._src.primitives import (
    alignment,
    definitions,
    lowering,  # noqa: F401  (importing it registers every rule of the primitives)
    reduced_axes,
)

# The dtypes that the back ends load and store. Any other is converted to the compute dtype.
_BACKEND_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)


def call_layer(
    options: CallOptions,
    arguments: Inputs[ArrayLike],
    activation: activations.Activation | None = None,
) -> Outputs[Array]:
    """Computes the layer for a public function or module.

    Args:
        options: The static options of the call.
        arguments: The user's arguments, not yet converted or validated.
        activation: An elementwise function to apply to y, or None.

    Returns:
        y, and `x + residual` if there is a residual. Both have x's shape.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an argument has the wrong shape or value.
    """
    static_epsilon, epsilon_operand = _split_epsilon(arguments.epsilon)
    inputs = validation.convert_arguments(arguments, epsilon_operand)
    integer_sum = None
    if any(map(integers.is_narrowed, inputs)):
        inputs, integer_sum = integers.convert_wrapping_inputs(options, inputs)

    activation = activations.canonicalize(activation)
    activation_name = None
    if isinstance(activation, activations.FusedActivation):
        activation_name = activation.name
    outputs: Outputs[Array] = _layer_norm(options, static_epsilon, activation_name, inputs)

    if integer_sum is not None:
        outputs = outputs._replace(residual_out=integer_sum)
    if activation is not None and activation_name is None:
        # An unfused activation cannot be a static argument of jit, because it may be a new lambda
        # in each call, or close over tracers.
        outputs = outputs._replace(y=activations.apply_unfused(activation, outputs.y))
    return outputs


def _split_epsilon(value: object) -> tuple[float | None, Array | float | None]:
    """Validates epsilon, and decides whether it is a constant of the program or an operand.

    A Python number is a constant. An array is an operand, so that a new value compiles nothing.
    The exception is an array whose value float32 cannot represent, which is a constant too.

    Returns:
        `(constant, None)` or `(None, operand)`.
    """
    epsilon = validation.validate_epsilon(value)
    if type(epsilon) is float:
        return epsilon, None
    if isinstance(epsilon, jax.core.Tracer):
        return None, epsilon
    if not validation.is_representable(float(epsilon), np.float32):
        # This value is valid only in float64. The compute dtype is chosen during tracing, where
        # the value of an operand cannot be checked.
        return float(epsilon), None
    # Passing the caller's own array avoids a transfer to the device in each call. An array that is
    # committed to a device is passed as a float, because jit refuses it if x is on other devices.
    if isinstance(value, Array) and not value.committed:
        return None, value
    return None, float(epsilon)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _layer_norm(
    options: CallOptions,
    static_epsilon: float | None,
    activation_name: str | None,
    inputs: Inputs[Array],
) -> Outputs[Array]:
    """The jitted part of a call. Its name appears in jaxprs and profiles."""
    if options.implementations is None:
        options = options._replace(implementations=contexts.default_implementations.value)
    if any(map(_is_reduced_or_unreduced, jax.tree.leaves(inputs))):
        return _apply_to_reduced_inputs(options, static_epsilon, activation_name, inputs)
    return _apply_layer(options, static_epsilon, activation_name, inputs)


def _apply_layer(
    options: CallOptions,
    static_epsilon: float | None,
    activation_name: str | None,
    inputs: Inputs[Array],
    bind_forward: Callable[[NormConfig, Inputs[Array]], Outputs[Array]] = definitions.forward,
) -> Outputs[Array]:
    """Validates `inputs`, chooses the dtypes, and binds the forward primitive.

    Args:
        options: The static options of the call.
        static_epsilon: The value of epsilon, or None if it is `inputs.epsilon`.
        activation_name: The name of a fused activation, or None.
        inputs: The user's arrays.
        bind_forward: Binds the forward primitive. Only `_apply_to_reduced_inputs` replaces the
            default.

    Returns:
        y, and `x + residual` if there is a residual.
    """
    # Validate the arrays, and give them all the same rank.
    axes, operands = shapes.arrange_operands(options, inputs)
    unfused_sum = None
    if operands.residual is not None and not _can_fuse_residual(options, operands):
        unfused_sum = _add_residual(options, operands.x, operands.residual)
        operands = operands._replace(x=unfused_sum, residual=None)

    # Choose the dtypes.
    output_dtype, compute_dtype = _choose_dtypes(options, operands)
    if options.center and integers.is_wide_integer(operands.x):
        x = integers.subtract_maximum(
            operands.x, axes, compute_dtype, operands.mask, options.collective_axes
        )
        operands = operands._replace(x=x)
    operands = _cast_operands(operands, static_epsilon, compute_dtype)

    # Bind the forward primitive, or take one of the routes that trace jax.numpy directly.
    config = NormConfig(
        axes=axes,
        center=options.center,
        dtype=_get_backend_dtype(output_dtype, compute_dtype),
        scale_offset=options.scale_offset,
        activation=activation_name,
        implementations=options.implementations,
        has_moderate_epsilon=_is_moderate(static_epsilon),
    )
    operands = alignment.align_operands(operands)
    if options.collective_axes is not None:
        outputs = _apply_across_devices(config, options.collective_axes, operands)
    elif options.implementations == REFERENCE:
        outputs = reference.apply_layer(config, operands)
    else:
        outputs = bind_forward(config, operands)

    residual_out = outputs.residual_out if unfused_sum is None else unfused_sum
    outputs = Outputs(outputs.y.astype(output_dtype), residual_out)
    return map_operands(lambda _, result: shapes.restore_shape(result, inputs.x), outputs)


def _can_fuse_residual(options: CallOptions, inputs: Inputs[Array]) -> bool:
    """Returns whether the back end can compute `x + residual`.

    It cannot if the samples are split across devices, or if the sum's dtype, sharding or varying
    mesh axes depend on the rules of `jax.numpy`.
    """
    x = jax.typeof(inputs.x)
    residual = jax.typeof(inputs.residual)
    varying = [jax.typeof(value).manual_axis_type.varying for value in jax.tree.leaves(inputs)]
    return (
        options.collective_axes is None
        and all(term.dtype in _BACKEND_DTYPES and not term.weak_type for term in (x, residual))
        and x.sharding.spec == residual.sharding.spec
        and all(axes <= x.manual_axis_type.varying for axes in varying)
    )


def _add_residual(options: CallOptions, x: Array, residual: Array) -> Array:
    """Returns `x + residual`, for a call in which the back end cannot compute that sum."""
    total = x + residual
    if total.dtype.itemsize > 1 or not jnp.issubdtype(total.dtype, jnp.floating):
        return total
    # XLA would otherwise normalise the sum from before its rounding to float8.
    if options.implementations == REFERENCE:
        return statistics.upcast_rounded(total, total.dtype)  # The reference has no barrier.
    rounded: Array = lax.optimization_barrier(total)
    return rounded


def _choose_dtypes(options: CallOptions, inputs: Inputs[Array]) -> tuple[np.dtype, np.dtype]:
    """Returns the dtype of y, and the compute dtype, in which all arithmetic is done."""
    x = inputs.x
    input_dtype = x.dtype if inputs.residual is None else jnp.result_type(x, inputs.residual)
    if options.dtype is not None:
        output_dtype = validation.validate_float_dtype(options.dtype)
    elif jnp.issubdtype(input_dtype, jnp.floating):
        output_dtype = input_dtype
    else:
        output_dtype = np.dtype(np.float32)
    return output_dtype, get_compute_dtype(input_dtype, output_dtype)


def _cast_operands(
    inputs: Inputs[Array], static_epsilon: float | None, compute_dtype: np.dtype
) -> Inputs[Array]:
    """Gives each operand a dtype that the back ends load, and makes epsilon an operand."""
    epsilon: ArrayLike = inputs.epsilon
    if static_epsilon is not None:
        epsilon = validation.check_epsilon_range(static_epsilon, compute_dtype)
    epsilon = jnp.full((1,) * inputs.x.ndim, epsilon, compute_dtype)
    numeric_operands = map_operands(
        lambda _, value: value.astype(_get_backend_dtype(value.dtype, compute_dtype)),
        inputs._replace(epsilon=epsilon, mask=None),
    )
    return numeric_operands._replace(mask=inputs.mask)


def _get_backend_dtype(dtype: np.dtype, compute_dtype: np.dtype) -> np.dtype:
    return dtype if dtype in _BACKEND_DTYPES else compute_dtype


def _is_moderate(epsilon: float | None) -> bool:
    return epsilon is not None and MIN_MODERATE_EPSILON <= epsilon <= MAX_MODERATE_EPSILON


def _apply_across_devices(
    config: NormConfig, collective_axes: across_devices.CollectiveAxes, inputs: Inputs[Array]
) -> Outputs[Array]:
    """Computes the layer on samples that are split along a Flax module's `axis_name`."""
    if config.implementations != REFERENCE:
        if mesh_axes := collective_axes.get_mesh_axes(inputs.x):
            return definitions.forward(dataclasses.replace(config, mesh_axes=mesh_axes), inputs)
        reason = "samples are split across devices"
        if config.implementations is not None and "xla" not in config.implementations:
            raise dispatch.create_unsupported_error(dict.fromkeys(config.implementations, reason))
        dispatch.logger.info("%s%s on xla: %s", inputs.x.dtype, list(inputs.x.shape), reason)
    return Outputs(y=across_devices.normalize(config, collective_axes, inputs))


def _is_reduced_or_unreduced(value: Array) -> bool:
    aval = jax.typeof(value)
    axis_states = (aval.sharding.spec, aval.manual_axis_type)
    return any(state.reduced or state.unreduced for state in axis_states)


def _apply_to_reduced_inputs(
    options: CallOptions,
    static_epsilon: float | None,
    activation_name: str | None,
    inputs: Inputs[Array],
) -> Outputs[Array]:
    """Wraps `_apply_layer` for operands whose type is `reduced`. See reduced_axes.py."""
    operands: Inputs[Array] = Inputs._make(
        map(reduced_axes.strip_reduced_axes, Inputs._fields, inputs)
    )
    if options.collective_axes is not None or options.implementations == REFERENCE:
        # Only `call_forward` handles reduced parameters, and neither `axis_name` nor the reference
        # goes through it.
        operands = reduced_axes.restrict_reduced_axes(operands, frozenset())
    outputs = _apply_layer(
        options, static_epsilon, activation_name, operands, reduced_axes.call_forward
    )
    terms = jax.tree.leaves((inputs.x, inputs.residual))
    return map_operands(
        lambda _, result: reduced_axes.restore_reduced_axes(result, *terms), outputs
    )
