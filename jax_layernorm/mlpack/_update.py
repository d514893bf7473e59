"""Change the LayerNorm weights of a network, and nothing else."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ._network import Network, find_layer_norms
from ._weights import Vector, as_float64


def replace_layer_norms(network: Network, layer_weights: Sequence[Vector]) -> bytes:
    """The network's file, with each LayerNorm's [gamma; beta] taken from `layer_weights`."""
    norms = find_layer_norms(network)
    if len(layer_weights) != len(norms):
        raise ValueError(
            f"the network has {len(norms)} LayerNorm(s), but layer_params has "
            f"{len(layer_weights)}; pass one for each layer that load_network returns"
        )
    indices = [np.empty(0, np.intp)]
    values = [np.empty(0)]
    for layer_index, (norm, weights) in enumerate(zip(norms, layer_weights, strict=True)):
        stored = network.parameters[norm.rows]
        if weights.size != stored.size:
            raise ValueError(
                f"layer_params[{layer_index}] has size {weights.size // 2}, "
                f"but that LayerNorm has size {stored.size // 2}"
            )
        # Skipping unchanged weights keeps their spelling in text, and a NaN's bits in binary.
        changed = np.flatnonzero(_find_differences(weights, as_float64(stored, "parameters")))
        new_values = weights[changed]
        if network.is_single_precision:
            new_values = _round_to_float32(new_values, f"layer_params[{layer_index}]")
        indices.append(norm.rows.start + changed)
        values.append(new_values)
    return network.replace_parameters(np.concatenate(indices), np.concatenate(values))


def is_same_except_layer_norms(network: Network, other: Network) -> bool:
    if network.other_content != other.other_content:
        return False
    if network.parameters.size != other.parameters.size:
        return False
    differs = _find_differences(network.parameters, other.parameters)
    for norm in find_layer_norms(network):
        differs[norm.rows] = False
    return not differs.any()


def _find_differences(left: Vector, right: Vector) -> NDArray[np.bool_]:
    """True where the values differ. Unlike `!=`, NaN equals itself and -0.0 differs from 0.0."""
    unsigned = np.dtype(f"u{left.itemsize}")
    return np.asarray(left.view(unsigned) != right.view(unsigned))


def _round_to_float32(values: Vector, name: str) -> Vector:
    """Round as mlpack would on loading, so that text holds the values that mlpack computes with."""
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float32)
    overflowed = values[np.isinf(rounded) & np.isfinite(values)]
    if overflowed.size:
        raise ValueError(f"{name} holds {overflowed[0]}, which overflows the network's float32")
    return rounded.astype(np.float64)
