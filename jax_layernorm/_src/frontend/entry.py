"""The entry point that every public interface calls."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_layernorm._src.backends import dispatch
from jax_layernorm._src.backends.xla import across_devices
from jax_layernorm._src.core import activations
from jax_layernorm._src.core.operands import (
    MAX_MODERATE_EPSILON,
    MIN_MODERATE_EPSILON,
    Inputs,
    NormConfig,
    Outputs,
    get_compute_dtype,
    map_operands,
)
from jax_layernorm._src.frontend import integers, validation
from jax_layernorm._src.frontend.integers import AnyArray
from jax_layernorm._src.primitives import (
    alignment,
    definitions,
    lowering,  # noqa: F401  (importing it registers every rule of the primitives)
    reduced_axes,
)

_KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)


class Options(NamedTuple):
    """The hashable arguments. They key jit's cache, so most checks run only when tracing."""

    axis: tuple[int, ...]
    center: bool
    dtype: DTypeLike | None
    implementations: tuple[str, ...] | None
    scale_offset: float = 0.0
    feature_axes: tuple[int, ...] | None = None  # the axes of a Flax module's parameters
    devices: across_devices.Devices | None = None


def call_layer(
    options: Options, inputs: Inputs[ArrayLike], activation: activations.Activation | None = None
) -> Outputs[jax.Array]:
    """`inputs` are the caller's arguments, not yet converted or validated."""
    static_epsilon, epsilon_operand = _split_epsilon(inputs.epsilon)
    arguments = inputs._replace(epsilon=None)  # type: ignore[arg-type]
    arrays: Inputs[AnyArray] = Inputs._make(
        map(validation.convert_to_array, Inputs._fields, arguments)
    )
    digits = None
    if any(map(integers.is_narrowed, arrays)):
        digits = integers.split_if_wrapping(*_get_terms(arrays))
        arrays = Inputs._make(map(integers.convert_if_wrapping, arrays))
    if epsilon_operand is not None:
        arrays = arrays._replace(epsilon=epsilon_operand)  # type: ignore[arg-type]

    activation = activations.canonicalize(activation)
    fused_name = activation.name if isinstance(activation, activations.FusedActivation) else None
    outputs: Outputs[jax.Array] = _jitted_layer_norm(
        options, static_epsilon, fused_name, arrays, digits
    )
    if activation is None or fused_name:
        return outputs
    # An unfused activation is not in jit's cache key: it may be a new lambda, or hold tracers.
    return outputs._replace(y=activations.apply_unfused(activation, outputs.y))


def _split_epsilon(value: object) -> tuple[float | None, jax.Array | float | None]:
    """Returns epsilon either as a constant of the program or as an operand, and None.

    An array is an operand, so that a new value compiles nothing. One outside float32 is not:
    only the trace knows the type of the arithmetic, and it needs the value to check the range.
    """
    epsilon = validation.validate_epsilon(value)
    if type(epsilon) is float:
        return epsilon, None
    if isinstance(epsilon, jax.core.Tracer):
        return None, epsilon
    if not validation.is_representable(float(epsilon), np.float32):
        return float(epsilon), None
    # A number costs a transfer in each call, but a committed array may be on other devices than x.
    if isinstance(value, jax.Array) and not value.committed:
        return None, value
    return None, float(epsilon)


def _get_terms[T: AnyArray](inputs: Inputs[T]) -> list[T]:
    """x and any residual, validated."""
    x = validation.check_real("x", inputs.x)
    return (
        [x] if inputs.residual is None else [x, validation.check_residual(inputs.residual, x.shape)]
    )


def _layer_norm(
    options: Options,
    epsilon: float | None,
    activation: str | None,
    inputs: Inputs[jax.Array],
    digits: list[jax.Array] | None,
) -> Outputs[jax.Array]:
    """If `epsilon` is None it is among the inputs. `digits` replace x + residual if that wraps."""
    terms = _get_terms(inputs)
    operands: Inputs[jax.Array] = Inputs._make(
        map(reduced_axes.strip_reduced_axes, Inputs._fields, inputs)
    )
    outputs = _normalize(options, epsilon, activation, operands, digits)
    return map_operands(
        lambda _, result: reduced_axes.restore_reduced_axes(result, *terms), outputs
    )


_jitted_layer_norm = jax.jit(_layer_norm, static_argnums=(0, 1, 2))


def _normalize(
    options: Options,
    epsilon: float | None,
    activation: str | None,
    inputs: Inputs[jax.Array],
    digits: list[jax.Array] | None,
) -> Outputs[jax.Array]:
    x = inputs.x
    axes = validation.canonicalize_reduction_axes("axis", options.axis, x.shape)
    residual = None  # set if the back end adds it
    residual_out = None  # set if x + residual is computed here
    if digits is not None:
        x = integers.join_digits(digits, get_compute_dtype())
        residual_out = None if inputs.residual is None else x
    elif inputs.residual is not None:
        if options.devices is None and _can_fuse_residual(inputs):
            residual = inputs.residual
        else:
            x = x + inputs.residual
            if x.dtype.itemsize == 1:  # XLA would skip the rounding to float8
                x = lax.optimization_barrier(x)
            residual_out = x

    input_dtype = x.dtype if residual is None else jnp.result_type(x, residual)
    if options.dtype is not None:
        dtype = validation.validate_float_dtype(options.dtype)
    else:
        dtype = input_dtype if jnp.issubdtype(input_dtype, jnp.floating) else jnp.dtype(jnp.float32)
    compute_dtype = get_compute_dtype(input_dtype, dtype)

    mask = None if inputs.mask is None else validation.convert_mask(inputs.mask, x.shape)
    if options.center and (digits or integers.is_wide_integer(x)):
        x = integers.subtract_maximum(digits or [x], axes, compute_dtype, mask, options.devices)
    is_moderate = epsilon is not None and MIN_MODERATE_EPSILON <= epsilon <= MAX_MODERATE_EPSILON
    epsilon_value = (
        inputs.epsilon
        if epsilon is None
        else validation.check_epsilon_range(epsilon, compute_dtype)
    )
    parameters = {
        name: validation.reshape_parameter(name, value, x.shape, axes, options.feature_axes)
        for name, value in {"scale": inputs.scale, "bias": inputs.bias}.items()
        if value is not None
    }
    inputs = Inputs(
        x=x,
        epsilon=jnp.full((1,) * x.ndim, epsilon_value, compute_dtype),
        residual=residual,
        **parameters,
    )
    inputs = map_operands(
        lambda _, value: value.astype(_get_kernel_dtype(value.dtype, compute_dtype)), inputs
    )
    inputs = alignment.align_operands(inputs._replace(mask=mask))

    config = NormConfig(
        axes=axes,
        center=options.center,
        dtype=_get_kernel_dtype(dtype, compute_dtype),
        scale_offset=options.scale_offset,
        activation=activation,
        implementations=options.implementations,
        has_moderate_epsilon=is_moderate,
    )
    if options.devices is None:
        outputs = reduced_axes.call_forward(config, inputs)
    elif mesh_axes := options.devices.get_mesh_axes(inputs.x):
        outputs = definitions.forward(dataclasses.replace(config, mesh_axes=mesh_axes), inputs)
    elif "xla" in (names := options.implementations or ["xla"]):
        dispatch.logger.info("%s%s on xla: samples are split across devices", x.dtype, [*x.shape])
        inputs = reduced_axes.restrict_reduced_axes(inputs, frozenset())
        outputs = Outputs(y=across_devices.normalize(config, options.devices, inputs))
    else:
        raise dispatch.create_unsupported_error(
            dict.fromkeys(names, "samples are split across devices")
        )
    return Outputs(
        y=outputs.y.astype(dtype),
        residual_out=outputs.residual_out if residual_out is None else residual_out,
    )


def _get_kernel_dtype(dtype: np.dtype, compute_dtype: np.dtype) -> np.dtype:
    return dtype if dtype in _KERNEL_DTYPES else compute_dtype


def _can_fuse_residual(inputs: Inputs[jax.Array]) -> bool:
    """False if jax.numpy must determine the dtype or the sharding of x + residual."""
    x, residual = map(jax.typeof, (inputs.x, inputs.residual))
    varying = [jax.typeof(value).manual_axis_type.varying for value in jax.tree.leaves(inputs)]
    return (
        all(term.dtype in _KERNEL_DTYPES and not term.weak_type for term in (x, residual))
        and x.sharding.spec == residual.sharding.spec
        and all(axes <= x.manual_axis_type.varying for axes in varying)
    )
