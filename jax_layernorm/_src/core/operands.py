"""The records of operands, each operand's kind, and the static configuration of a call.

An operand is an array, or its abstract value, or None if it is absent. All have x's rank, with
size 1 along the axes that they are broadcast over. A per-element result has the shape that all of
a call's operands broadcast to.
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
    """What an operand has one value for. Its tangent and its gradient are of the same kind."""

    ELEMENT = enum.auto()
    SAMPLE = enum.auto()  # size 1 along the normalised axes
    PARAMETER = enum.auto()  # its gradient is never summed in 16 bits


# The default of a field that every call has, but a record of tangents or gradients may lack.
_ABSENT: Any = None


class Inputs[T](NamedTuple):
    """The layer's inputs, or their tangents, or their gradients."""

    x: Annotated[T, OperandKind.ELEMENT] = _ABSENT
    epsilon: Annotated[T, OperandKind.SAMPLE] = _ABSENT  # in the dtype of the arithmetic
    scale: Annotated[T | None, OperandKind.PARAMETER] = None
    bias: Annotated[T | None, OperandKind.PARAMETER] = None
    residual: Annotated[T | None, OperandKind.ELEMENT] = None
    mask: Annotated[T | None, OperandKind.ELEMENT] = None


class Outputs[T](NamedTuple):
    """The layer's outputs, or their tangents, or their cotangents."""

    y: Annotated[T, OperandKind.ELEMENT] = _ABSENT
    # x + residual, exactly as it was normalised
    residual_out: Annotated[T | None, OperandKind.ELEMENT] = None


class Standardized[T](NamedTuple):
    """All that the derivatives need to know of x and epsilon."""

    xhat: Annotated[T, OperandKind.ELEMENT] = _ABSENT
    rstd: Annotated[T, OperandKind.SAMPLE] = _ABSENT  # 1 / sqrt(variance + epsilon)


type AnyRecord = Inputs[Any] | Outputs[Any] | Standardized[Any]


@cache
def get_operand_kinds(record_type: type) -> tuple[OperandKind, ...]:
    hints = get_type_hints(record_type, include_extras=True)
    return tuple(hint.__metadata__[0] for hint in hints.values())


def map_operands[R: AnyRecord](function: Callable[..., object], record: R, *others: AnyRecord) -> R:
    """Calls `function(kind, operand, *its counterparts in others)` for each operand present."""
    record_type: type = type(record)
    rows = zip(get_operand_kinds(record_type), record, *others, strict=True)
    result: R = record_type(*[None if row[1] is None else function(*row) for row in rows])
    return result


# In this range epsilon hides the squares that underflow float32, and is itself negligible beside
# the variance of a sample whose squares overflow. Accelerators then need less arithmetic.
MIN_MODERATE_EPSILON = 1e-20
MAX_MODERATE_EPSILON = 1e3


@dataclasses.dataclass(frozen=True)
class NormConfig:
    """The static part of a call."""

    axes: tuple[int, ...]  # normalised axes: sorted, non-negative
    center: bool
    dtype: np.dtype  # of y
    scale_offset: float = 0.0  # added to a scale that is present, in the dtype of the arithmetic
    activation: str | None = None  # "relu" or "silu", applied to y
    implementations: tuple[str, ...] | None = None  # None: the default for the platform
    has_moderate_epsilon: bool = False  # False also where its value is unknown
    mesh_axes: tuple[str, ...] = ()  # on a shard: the mesh axes that split each sample
    training: bool = False  # a hint that derivatives are being taken


def get_compute_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The dtype of the arithmetic: float64 if any of `dtypes` is, else float32."""
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


def get_residual_out_dtype(x: Shaped, residual: Shaped | None) -> np.dtype:
    return np.dtype(x.dtype if residual is None else jnp.promote_types(x.dtype, residual.dtype))


def get_full_shape(*operands: Shaped | None) -> tuple[int, ...]:
    """The shape that the operands present broadcast to."""
    shapes = [operand.shape for operand in operands if operand is not None]
    return tuple(jnp.broadcast_shapes(*shapes))


def unbroadcast(values: jax.Array, like: Shaped) -> jax.Array:
    """Sums over the axes that `like` is broadcast along, and casts to its dtype."""
    axes = tuple(axis for axis in range(like.ndim) if like.shape[axis] != values.shape[axis])
    return jnp.sum(values, axes, keepdims=True).astype(like.dtype)
