"""Move LayerNorm parameters between mlpack and JAX, exactly."""

from ._files import load, load_network, save, update_network
from ._layer import Layer
from ._weights import from_weights, to_weights

__all__ = ["Layer", "from_weights", "load", "load_network", "save", "to_weights", "update_network"]
