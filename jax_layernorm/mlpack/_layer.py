"""One LayerNorm, and the record in which mlpack before version 4 stores it."""

import math
from dataclasses import dataclass

from ._record import TextArchive
from ._weights import Vector

FIELDS = {"size", "eps", "gamma", "beta"}
BARE_MLPACK4_FIELDS = {"value0", "size", "eps"}
BARE_MLPACK4 = (
    "this is a bare mlpack 4 layer, which is saved without gamma and beta; they are in the "
    "network's parameters, so save the whole network and use load_network"
)


@dataclass(frozen=True, eq=False)
class Layer:
    """A LayerNorm's float64 `params`, `{"scale": gamma, "bias": beta}`, and its `epsilon`."""

    params: dict[str, Vector]
    epsilon: float

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon < math.inf:
            raise ValueError(f"epsilon must be finite and not negative, but is {self.epsilon}")


@dataclass(frozen=True)
class LayerFile:
    """The contents of a file that holds one layer."""

    layer: Layer
    name: str  # of the root object; a binary file has none
    is_boost: bool


def from_fields(size: int, eps: float, gamma: Vector, beta: Vector) -> Layer:
    if gamma.size == beta.size == 0:
        raise ValueError("the layer was saved before it had weights; call Reset() before saving")
    if not size == gamma.size == beta.size:
        raise ValueError(f"size is {size}, but gamma has {gamma.size} entries and beta {beta.size}")
    return Layer({"scale": gamma, "bias": beta}, eps)


def from_archive(archive: TextArchive) -> LayerFile:
    record = archive.root
    if "cereal_class_version" in record.fields and (version := record["cereal_class_version"]):
        raise ValueError(f"not an mlpack LayerNorm: the class version is {version} instead of 0")
    entry_name = "item" if archive.is_boost else "elem"
    gamma = record.column("gamma", entry_name)
    beta = record.column("beta", entry_name)
    layer = from_fields(record["size"], record.real("eps"), gamma, beta)
    return LayerFile(layer, archive.root_name, archive.is_boost)
