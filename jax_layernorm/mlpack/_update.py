"""Changes the LayerNorm weights of a network, and nothing else."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ._network import Network, find_layer_norms
from ._weights import FloatArray, to_float64


def replace_layer_norms(network: Network, layer_weights: Sequence[FloatArray]) -> bytes:
    """Returns the contents of the network's file, with new weights in its LayerNorms.

    Args:
        network: The file to edit.
        layer_weights: One vector for each LayerNorm, in order, with gamma and then beta.

    Raises:
        ValueError: The vectors do not match the layers, or a value overflows float32.
    """
    norms = find_layer_norms(network)
    if len(layer_weights) != len(norms):
        raise ValueError(
            f"the network has {len(norms)} LayerNorm(s), but layer_params has "
            f"{len(layer_weights)}; pass one for each layer that load_network returns"
        )
    indices = [np.empty(0, np.intp)]
    values = [np.empty(0)]
    for layer_index, (norm, weights) in enumerate(zip(norms, layer_weights, strict=True)):
        stored = network.parameters[norm.weight_slice]
        if weights.size != stored.size:
            raise ValueError(
                f"layer_params[{layer_index}] has size {weights.size // 2}, "
                f"but that LayerNorm has size {stored.size // 2}"
            )
        # Skipping unchanged weights keeps their spelling in text, and a NaN's bits in binary.
        changed = np.flatnonzero(_find_differences(weights, to_float64(stored, "parameters")))
        new_values = weights[changed]
        if network.is_single_precision:
            new_values = _round_to_float32(new_values, f"layer_params[{layer_index}]")
        indices.append(norm.weight_slice.start + changed)
        values.append(new_values)
    return network.replace_parameters(np.concatenate(indices), np.concatenate(values))


def is_same_except_layer_norms(network: Network, other: Network) -> bool:
    """Returns whether two files differ, if at all, only in their LayerNorm weights."""
    if network.other_content != other.other_content:
        return False
    if network.parameters.size != other.parameters.size:
        return False
    differs = _find_differences(network.parameters, other.parameters)
    for norm in find_layer_norms(network):
        differs[norm.weight_slice] = False
    return not differs.any()


def _find_differences(left: FloatArray, right: FloatArray) -> NDArray[np.bool_]:
    """Compares bit patterns, so a NaN equals itself and -0.0 differs from 0.0."""
    unsigned = np.dtype(f"u{left.itemsize}")
    return np.asarray(left.view(unsigned) != right.view(unsigned))


def _round_to_float32(values: FloatArray, name: str) -> FloatArray:
    """Rounds as mlpack does on loading, so that a text file holds the values that mlpack uses."""
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float32)
    overflowed = values[np.isinf(rounded) & np.isfinite(values)]
    if overflowed.size:
        raise ValueError(f"{name} holds {overflowed[0]}, which overflows the network's float32")
    return rounded.astype(np.float64)
