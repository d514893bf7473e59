"""One LayerNorm, and the record in which mlpack before version 4 stores it."""

import math
from dataclasses import dataclass

from ._record import TextArchive
from ._weights import FloatArray

FIELDS = {"size", "eps", "gamma", "beta"}
# A bare layer is one that mlpack 4 saved on its own, outside a network.
BARE_MLPACK4_FIELDS = {"value0", "size", "eps"}
BARE_MLPACK4_MESSAGE = (
    "this is a bare mlpack 4 layer, which is saved without gamma and beta; they are in the "
    "network's parameters, so save the whole network and use load_network"
)


@dataclass(frozen=True, eq=False)
class Layer:
    """A LayerNorm that was read from a file.

    Attributes:
        params: `{"scale": gamma, "bias": beta}`, as float64 NumPy vectors.
        epsilon: The constant that is added to the variance.
    """

    params: dict[str, FloatArray]
    epsilon: float

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon < math.inf:
            raise ValueError(f"epsilon must be finite and not negative, but is {self.epsilon}")


@dataclass(frozen=True)
class LayerFile:
    """The contents of a file that holds one layer.

    Attributes:
        layer: The layer.
        name: The name of the root object, which is "" in a binary file.
        is_boost: Whether mlpack 3 wrote the file, with Boost instead of cereal.
    """

    layer: Layer
    name: str
    is_boost: bool


def create_layer(size: int, eps: float, gamma: FloatArray, beta: FloatArray) -> Layer:
    """Builds a Layer from the stored fields, and raises ValueError if they disagree."""
    if gamma.size == beta.size == 0:
        raise ValueError("the layer was saved before it had weights; call Reset() before saving")
    if not size == gamma.size == beta.size:
        raise ValueError(f"size is {size}, but gamma has {gamma.size} entries and beta {beta.size}")
    return Layer({"scale": gamma, "bias": beta}, eps)


def read_layer(archive: TextArchive) -> LayerFile:
    """Reads an archive whose root object has the fields in `FIELDS`."""
    record = archive.root
    if "cereal_class_version" in record.fields and (version := record["cereal_class_version"]):
        raise ValueError(f"not an mlpack LayerNorm: the class version is {version} instead of 0")
    entry_name = "item" if archive.is_boost else "elem"
    gamma = record.get_column("gamma", entry_name)
    beta = record.get_column("beta", entry_name)
    layer = create_layer(record["size"], record.get_float("eps"), gamma, beta)
    return LayerFile(layer, archive.root_name, archive.is_boost)
