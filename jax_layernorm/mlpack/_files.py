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
from ._weights import Vector, as_float64, from_weights, to_weights

StrPath = str | os.PathLike[str]
_DEFAULT_EPSILON = 1e-8
_DEFAULT_NAME = "layer"


def load(path: StrPath) -> Layer:
    """Read a LayerNorm that `save`, or mlpack before version 4, wrote as .json, .xml or .bin.

    Raises ValueError, naming the file and the cause, if it holds anything else.
    """
    with _prefix_errors(path):
        content = read_archive(Path(path), get_format(Path(path)))
        if isinstance(content, Network):
            raise ValueError("this is a network, not a single layer; use load_network")
        return content.layer


def load_network(path: StrPath) -> list[Layer]:
    """Read every LayerNorm, in order, of an mlpack 4 FFN or RNN saved as .bin, .json or .xml.

    Raises ValueError, naming the file and the cause, if their weights cannot be located for sure.
    """
    with _prefix_errors(path):
        network = _read_network(Path(path))
        return [
            Layer(from_weights(network.parameters[norm.rows]), norm.epsilon)
            for norm in find_layer_norms(network)
        ]


def save(
    path: StrPath,
    params: Mapping[str, ArrayLike],
    epsilon: ArrayLike | None = None,
    name: str | None = None,
) -> None:
    """Write a LayerNorm as mlpack before version 4 does, in the format of `path`'s extension.

    `name` is the one to give mlpack's `data::Load`. `epsilon` and `name` default to those of the
    layer that `path` already holds, and for a new file to 1e-8 and "layer".

    A non-empty file is replaced only if it holds a single LayerNorm in the format that `save`
    writes. Otherwise, as on any failure, it is left whole.
    """
    with _prefix_errors(path):
        file_format = get_format(Path(path))
        params = from_weights(to_weights(params))
        previous = _read_replaced_layer(Path(path))
        if epsilon is None:
            epsilon = previous.layer.epsilon if previous else _DEFAULT_EPSILON
        if name is None:
            name = previous.name if previous else _DEFAULT_NAME
        epsilon = as_float64(epsilon, "epsilon")
        if epsilon.ndim:
            raise ValueError(f"epsilon must be a scalar, but has shape {epsilon.shape}")
        if not isinstance(name, str):
            raise ValueError(f"name must be a string, but is {name!r}")
        write_atomically(Path(path), file_format.encode(Layer(params, float(epsilon)), name))


def update_network(
    source: StrPath, destination: StrPath, layer_params: Iterable[Mapping[str, ArrayLike]]
) -> None:
    """Write a copy of an mlpack 4 FFN or RNN file in which only the LayerNorm weights differ.

    `layer_params` has the `{"scale", "bias"}` of every LayerNorm, in `load_network`'s order. They
    are rounded to float32 if the network is in single precision.

    `destination` has the extension of `source`, and may be `source` itself. A non-empty file is
    replaced only if it holds this network, with any LayerNorm weights. The write is atomic, and
    on any failure no file changes.

    From the root of the project's repository:

    >>> import tempfile
    >>> from jax_layernorm import mlpack
    >>> source = "examples/mlpack_network.json"
    >>> layer_params = [layer.params for layer in mlpack.load_network(source)]
    >>> layer_params[0]["scale"][:] = 2.0
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     mlpack.update_network(source, f"{directory}/tuned.json", layer_params)
    ...     mlpack.load_network(f"{directory}/tuned.json")[0].params["scale"]
    array([2., 2., 2., 2., 2., 2.])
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


def _flatten_layer_params(layer_params: Iterable[Mapping[str, ArrayLike]]) -> list[Vector]:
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
    """Raise if writing `network` to `destination` would lose more than LayerNorm weights."""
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
    """The layer that saving to `path` would replace. Raises if `path` holds anything else."""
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
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(prefix)}: {error}") from None
