"""mlpack's LayerNorm for JAX and Flax."""

import importlib
from typing import TYPE_CHECKING

from jax_layernorm._src.frontend import pickled_names
from jax_layernorm.functional import (
    add_layer_norm,
    apply,
    default_implementation,
    group_norm,
    init,
    layer_norm,
    moments,
    rms_norm,
)

__version__ = "0.4.0"

__all__ = [
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RMSNorm",
    "add_layer_norm",
    "apply",
    "default_implementation",
    "group_norm",
    "init",
    "layer_norm",
    "linen",
    "mlpack",
    "moments",
    "nnx",
    "rms_norm",
]

pickled_names.register_module_aliases()

if TYPE_CHECKING:
    from jax_layernorm import linen, mlpack, nnx
    from jax_layernorm.linen import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
else:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> object:
        """Imports these names on first use, because Flax is slow to import."""
        if name in ("linen", "mlpack", "nnx"):
            return importlib.import_module(f"{__name__}.{name}")
        if name in ("GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"):
            return getattr(__getattr__("linen"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
