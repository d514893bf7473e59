"""The records in which operands travel through the package, and the static options of a call.

An *operand* is an array, or its abstract value, or None if the call does not have it. Every operand
has the rank of x, with size 1 along the axes that it is broadcast over. The *full shape* of a call
is the shape that all of its operands broadcast to, and is the shape of y. The *compute dtype* is
the dtype of all arithmetic, float32 or float64. The epsilon operand always has that dtype.

The *mask* is True for the elements that the statistics use, which are called *kept*. The others are
called *masked*. They are still normalised, with the statistics of the kept elements.

A *record* is a named tuple of operands. Each field is annotated with an `OperandKind`, from which
batching, sharding and the custom_vjp derive how to treat it.
"""

import dataclasses
import enum
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, NamedTuple, get_type_hints

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import DTypeLike

type Shaped = jax.Array | ShapedArray | jax.ShapeDtypeStruct


class OperandKind(enum.Enum):
    """Says what an operand has one value for. Its tangent and its gradient have the same kind."""

    ELEMENT = enum.auto()  # It has a value for each element of x.
    SAMPLE = enum.auto()  # It has size 1 along the normalised axes.
    PARAMETER = enum.auto()  # It is a scale or a bias, whose gradient is never summed in 16 bits.


# Every call has x, epsilon and y, so their types do not include None. A record of tangents or
# gradients may still lack them, and this default lets it.
_ABSENT: Any = None


class Inputs[T](NamedTuple):
    """The layer's inputs, or their tangents, or their gradients."""

    x: Annotated[T, OperandKind.ELEMENT] = _ABSENT
    epsilon: Annotated[T, OperandKind.SAMPLE] = _ABSENT  # Its dtype is the compute dtype.
    scale: Annotated[T | None, OperandKind.PARAMETER] = None
    bias: Annotated[T | None, OperandKind.PARAMETER] = None
    residual: Annotated[T | None, OperandKind.ELEMENT] = None
    mask: Annotated[T | None, OperandKind.ELEMENT] = None


class Outputs[T](NamedTuple):
    """The layer's outputs, or their tangents, or their cotangents."""

    y: Annotated[T, OperandKind.ELEMENT] = _ABSENT
    # This is x + residual, rounded exactly as it was normalised.
    residual_out: Annotated[T | None, OperandKind.ELEMENT] = None


class Standardized[T](NamedTuple):
    """The two values through which every derivative depends on x and epsilon."""

    xhat: Annotated[T, OperandKind.ELEMENT] = _ABSENT
    rstd: Annotated[T, OperandKind.SAMPLE] = _ABSENT  # 1 / sqrt(variance + epsilon)


type AnyRecord = Inputs[Any] | Outputs[Any] | Standardized[Any]


@cache
def get_operand_kinds(record_type: type) -> tuple[OperandKind, ...]:
    """Returns the kind of each field of the record class `record_type`."""
    hints = get_type_hints(record_type, include_extras=True)
    return tuple(hint.__metadata__[0] for hint in hints.values())


def map_operands[R: AnyRecord](function: Callable[..., object], record: R, *others: AnyRecord) -> R:
    """Applies `function` to each operand that is present in `record`.

    Args:
        function: Takes the operand's kind, the operand, and the same field of each of `others`.
        record: The record to map over.
        *others: Records with the same fields, whose operands may be None.

    Returns:
        A record of the same class with the results, and None wherever `record` has None.
    """
    record_type: type = type(record)
    rows = zip(get_operand_kinds(record_type), record, *others, strict=True)
    result: R = record_type(*[None if row[1] is None else function(*row) for row in rows])
    return result


# An epsilon in this range is *moderate*. It outweighs any square that underflows float32, and is
# itself negligible in a sample whose squares overflow. Accelerators then need less arithmetic.
MIN_MODERATE_EPSILON = 1e-20
MAX_MODERATE_EPSILON = 1e3


@dataclasses.dataclass(frozen=True)
class NormConfig:
    """The options of a call that are known when it is traced.

    Attributes:
        axes: The normalised axes, sorted and not negative.
        center: Whether the mean is subtracted. False gives RMSNorm.
        dtype: The dtype of y.
        scale_offset: A number that is added to `scale`, if there is one, in the compute dtype.
        activation: "relu" or "silu" if the back end applies that function to y.
        implementations: The back ends to try in order, or None for the platform's default.
        has_moderate_epsilon: Whether epsilon is known to lie between MIN_MODERATE_EPSILON and
            MAX_MODERATE_EPSILON.
        mesh_axes: For a call on one device's shard, the mesh axes that split each sample.
        training: Whether the call is being differentiated. A back end may read it to select the
            faster of two equally accurate methods.
    """

    axes: tuple[int, ...]
    center: bool
    dtype: np.dtype
    scale_offset: float = 0.0
    activation: str | None = None
    implementations: tuple[str, ...] | None = None
    has_moderate_epsilon: bool = False
    mesh_axes: tuple[str, ...] = ()
    training: bool = False


def get_compute_dtype(*dtypes: DTypeLike) -> np.dtype:
    """Returns the dtype of the arithmetic: float64 if any of `dtypes` is, and else float32."""
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


def get_residual_out_dtype(x: Shaped, residual: Shaped | None) -> np.dtype:
    """Returns the dtype of x + residual, or that of x if there is no residual."""
    return np.dtype(x.dtype if residual is None else jnp.promote_types(x.dtype, residual.dtype))


def get_aval(value: jax.Array | ShapedArray) -> ShapedArray:
    """Returns the abstract value of an array. An abstract value is returned as it is."""
    return value if isinstance(value, ShapedArray) else jax.typeof(value)


def get_full_shape(*operands: Shaped | None) -> tuple[int, ...]:
    """Returns the shape that `operands` broadcast to, ignoring any that is None."""
    shapes = [operand.shape for operand in operands if operand is not None]
    return tuple(jnp.broadcast_shapes(*shapes))


def unbroadcast(values: jax.Array, like: Shaped) -> jax.Array:
    """Sums `values` over the axes along which `like` is broadcast, and casts to its dtype."""
    axes = tuple(axis for axis in range(like.ndim) if like.shape[axis] != values.shape[axis])
    return jnp.sum(values, axes, keepdims=True).astype(like.dtype)
