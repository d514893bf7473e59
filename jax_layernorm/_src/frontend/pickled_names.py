"""Keeps the private names that stored pickles refer to importable.

A pickle refers to a function or a class by its module and name. A pickled linen norm refers to its
default `scale_init`, and a norm with ReLU or SiLU to `FusedActivation`. A pickled NNX model holds
its weights too, so moving or renaming either object requires an entry here.
"""

import sys
import types

from jax_layernorm._src.core.activations import FusedActivation
from jax_layernorm._src.frontend.flax_support import initialize_identity_scale

# The modules and names that version 0.3.0 wrote, and the objects that they refer to.
_MODULE_ALIASES: dict[str, dict[str, object]] = {
    "jax_layernorm._src.activations": {"FusedActivation": FusedActivation},
    "jax_layernorm._src.flax_support": {"identity_scale": initialize_identity_scale},
}


def register_module_aliases() -> None:
    """Adds each module of `_MODULE_ALIASES` to `sys.modules`, where `pickle` looks it up."""
    for module_name, attributes in _MODULE_ALIASES.items():
        module = types.ModuleType(module_name)
        vars(module).update(attributes)
        sys.modules[module_name] = module
