"""The `activation` option.

An activation is *fused* if the back ends compute it as part of the layer, as they do ReLU and SiLU.
Any other function is *unfused*, and is called on the layer's result.

`ACTIVATIONS` lists the fused functions. Their formulas are `equations.apply_activation` and
`equations.differentiate_activation`, which every back end calls.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_layernorm._src.core import equations

Activation = Callable[[jax.Array], jax.Array]
ACTIVATIONS: dict[str, Activation] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
_JAX_OPERATIONS = equations.Operations(jnp.where, jnp.full_like, lax.logistic)


@dataclasses.dataclass(frozen=True)
class FusedActivation:
    """Refers to a function in ACTIVATIONS by its key.

    Those functions are recognised by identity, which they lose when a module that holds one is
    copied or pickled. Modules therefore store this wrapper. Recognising them by `__name__` would be
    wrong, because a user's wrapper with a different derivative can have the same name.
    """

    name: str

    def __call__(self, y: jax.Array) -> jax.Array:
        return ACTIVATIONS[self.name](y)


def canonicalize(activation: Activation | None) -> Activation | None:
    """Returns a FusedActivation if the back ends fuse `activation`, and else `activation` itself.

    Raises:
        TypeError: `activation` is neither None nor a function.
    """
    if activation is None:
        return None
    for name, function in ACTIVATIONS.items():
        if activation is function:
            return FusedActivation(name)
    # Calling a class constructs an instance, except for a scalar type such as jnp.float32.
    is_class = isinstance(activation, type) and not isinstance(activation, type(jnp.float32))
    if is_class or not callable(activation):
        hint = " That is a class: pass an instance, or apply it to y." if is_class else ""
        raise TypeError(
            f"activation must be a function such as jax.nn.silu; got {activation!r}.{hint}"
        )
    return activation


def apply_unfused(activation: Activation, y: jax.Array) -> jax.Array:
    """Returns `activation(y)`.

    Raises:
        TypeError: The result is not an array of y's shape.
    """
    result = activation(y)
    is_array = isinstance(result, jax.Array | np.ndarray)
    if not is_array or result.shape != y.shape:
        found = f"shape {result.shape}" if is_array else type(result).__name__
        raise TypeError(
            f"activation must be elementwise, and return an array of y's shape {y.shape}; "
            f"{activation!r} returned {found}."
        )
    return result


def apply_fused(name: str, y: jax.Array) -> jax.Array:
    """Applies the fused activation `name` to the JAX array `y`."""
    result: jax.Array = equations.apply_activation(name, y, _JAX_OPERATIONS)
    return result


def differentiate_fused(name: str, y: jax.Array, dy: jax.Array) -> jax.Array:
    """Multiplies the tangent or cotangent `dy` by the derivative of activation `name` at `y`."""
    result: jax.Array = equations.differentiate_activation(name, y, dy, _JAX_OPERATIONS)
    return result
