"""The public functions on files, and the rules for which existing files they replace."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from numpy.typing import ArrayLike

from ._archive import get_format, read_archive
from ._atomic import find_replaced_file, write_atomically
from ._layer import Layer, LayerFile
from ._network import Network, find_layer_norms
from ._update import is_same_except_layer_norms, replace_layer_norms
from ._weights import FloatArray, from_weights, to_float64, to_weights

StrPath = str | os.PathLike[str]
_DEFAULT_EPSILON = 1e-8
_DEFAULT_NAME = "layer"


def load(path: StrPath) -> Layer:
    """Reads one LayerNorm that `save`, or mlpack before version 4, wrote.

    Args:
        path: A .json, .xml or .bin file.

    Returns:
        The layer's float64 parameters and its epsilon.

    Raises:
        ValueError: The file is damaged or holds something else. The message names the cause.
        OSError: The file cannot be read.
    """
    with _prefix_errors(path):
        content = read_archive(Path(path), get_format(Path(path)))
        if isinstance(content, Network):
            raise ValueError("this is a network, not a single layer; use load_network")
        return content.layer


def load_network(path: StrPath) -> list[Layer]:
    """Reads every LayerNorm of an mlpack 4 FFN or RNN.

    Args:
        path: A .json, .xml or .bin file.

    Returns:
        The float64 parameters and the epsilon of each LayerNorm, in the network's order.

    Raises:
        ValueError: The file is damaged or holds something else, or an unknown layer type makes
            the position of the weights uncertain. The message names the cause.
        OSError: The file cannot be read.
    """
    with _prefix_errors(path):
        network = _read_network(Path(path))
        return [
            Layer(from_weights(network.parameters[norm.weight_slice]), norm.epsilon)
            for norm in find_layer_norms(network)
        ]


def save(
    path: StrPath,
    params: Mapping[str, ArrayLike],
    epsilon: ArrayLike | None = None,
    name: str | None = None,
) -> None:
    """Writes one LayerNorm, as mlpack before version 4 does.

    The write is atomic, so any failure leaves an existing file unchanged.

    Args:
        path: A .json, .xml or .bin file. If it exists, it must be empty or hold a single
            LayerNorm in the format that `save` writes.
        params: `{"scale": gamma, "bias": beta}`, as two vectors of one length.
        epsilon: A finite scalar that is not negative. The default is the epsilon of the layer
            that `path` holds, or 1e-8 for a new file.
        name: The name to pass to mlpack's `data::Load`. The default is the name of the layer that
            `path` holds, or "layer" for a new file. A .bin file stores no name.

    Raises:
        ValueError: An argument is invalid, or `path` holds something else.
        OSError: The file cannot be written.
    """
    with _prefix_errors(path):
        file_format = get_format(Path(path))
        params = from_weights(to_weights(params))
        previous = _read_replaced_layer(Path(path))
        if epsilon is None:
            epsilon = previous.layer.epsilon if previous else _DEFAULT_EPSILON
        if name is None:
            name = previous.name if previous else _DEFAULT_NAME
        epsilon = to_float64(epsilon, "epsilon")
        if epsilon.ndim:
            raise ValueError(f"epsilon must be a scalar, but has shape {epsilon.shape}")
        if not isinstance(name, str):
            raise ValueError(f"name must be a string, but is {name!r}")
        write_atomically(Path(path), file_format.encode(Layer(params, float(epsilon)), name))


def update_network(
    source: StrPath, destination: StrPath, layer_params: Iterable[Mapping[str, ArrayLike]]
) -> None:
    """Writes a copy of an mlpack 4 FFN or RNN file in which only the LayerNorm weights differ.

    The write is atomic, so any failure leaves both files unchanged. This example runs from the
    root of the project's repository:

    >>> import tempfile
    >>> from jax_layernorm import mlpack
    >>> source = "examples/mlpack_network.json"
    >>> layer_params = [layer.params for layer in mlpack.load_network(source)]
    >>> layer_params[0]["scale"][:] = 2.0
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     mlpack.update_network(source, f"{directory}/tuned.json", layer_params)
    ...     mlpack.load_network(f"{directory}/tuned.json")[0].params["scale"]
    array([2., 2., 2., 2., 2., 2.])

    Args:
        source: A file that `load_network` reads.
        destination: A path with the extension of `source`, which may be `source` itself. If it
            exists, it must be empty or hold the same network, with any LayerNorm weights.
        layer_params: The `{"scale", "bias"}` of every LayerNorm, in `load_network`'s order. They
            are rounded to float32 if the network is in single precision.

    Raises:
        ValueError: `source` is not supported, `layer_params` does not match its layers, or
            `destination` holds something else.
        OSError: A file cannot be read or written.
    """
    with _prefix_errors(source):
        file_format = get_format(Path(source))
    with _prefix_errors(destination):
        if get_format(Path(destination)) is not file_format:
            raise ValueError(
                f"destination must have the extension of source, {Path(source).suffix!r}; "
                "update_network does not convert between formats"
            )
    with _prefix_errors(source):
        layer_weights = _flatten_layer_params(layer_params)
        network = _read_network(Path(source))
        data = replace_layer_norms(network, layer_weights)
    with _prefix_errors(destination):
        _check_replaced_network(Path(destination), Path(source), network)
        write_atomically(Path(destination), data)


def _flatten_layer_params(layer_params: Iterable[Mapping[str, ArrayLike]]) -> list[FloatArray]:
    if isinstance(layer_params, Mapping) or not isinstance(layer_params, Iterable):
        raise ValueError(
            "layer_params must be a list with the params of each LayerNorm, "
            f"not {type(layer_params).__name__}"
        )
    layer_weights = []
    for index, params in enumerate(layer_params):
        with _prefix_errors(f"layer_params[{index}]"):
            layer_weights.append(to_weights(params))
    return layer_weights


def _check_replaced_network(destination: Path, source: Path, network: Network) -> None:
    """Raises if writing `network` to `destination` would lose more than LayerNorm weights."""
    replaced_path = find_replaced_file(destination)
    if replaced_path is None or replaced_path.samefile(source):
        return
    with _prefix_errors(f"refusing to replace a file that is not a copy of {source}"):
        content = read_archive(replaced_path, get_format(destination))
        if isinstance(content, LayerFile):
            raise ValueError("it is a single layer")
        if not is_same_except_layer_norms(network, content):
            raise ValueError(
                "the networks differ in more than their LayerNorm weights; "
                "choose another destination, or delete this one first"
            )


def _read_network(path: Path) -> Network:
    content = read_archive(path, get_format(path))
    if isinstance(content, LayerFile):
        raise ValueError("this is a single layer, not a network; use load")
    return content


def _read_replaced_layer(path: Path) -> LayerFile | None:
    """Returns the layer that `save` would replace, if any. Raises if `path` holds anything else."""
    replaced_path = find_replaced_file(path)
    if replaced_path is None:
        return None
    with _prefix_errors("refusing to replace a file that is not a single LayerNorm"):
        content = read_archive(replaced_path, get_format(path))
        if isinstance(content, Network):
            raise ValueError("it is a network")
    if content.is_boost:
        raise ValueError(
            "refusing to replace a Boost archive of mlpack 3, which cannot read the cereal format "
            "that save writes; choose another path"
        )
    return content


@contextmanager
def _prefix_errors(prefix: StrPath) -> Iterator[None]:
    """Puts `prefix` before the message of any ValueError from the `with` block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(prefix)}: {error}") from None
