"""Finds the LayerNorms in an mlpack 4 network.

A network stores the weights of all its layers in one vector, `parameters`, with no offsets. A
LayerNorm's offset is therefore the sum of the weight counts of the layers before it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ._layer_types import (
    LAYER_TYPES,
    UNKNOWN_TYPE,
    describe_unknown_kinds,
    is_single_precision,
    parse_kind,
)
from ._record import Record, TextArchive
from ._weights import FloatArray, IndexArray

FFN_FIELDS = {"outputLayer", "initializeRule", "network", "parameters", "inputDimensions"}
RNN_FIELDS = {"bpttSteps", "single", "network"}
DAG_MESSAGE = "this is a DAGNetwork, which is not supported; only FFNs and RNNs are"
# cereal numbers the layer types of a file. At a type's first use, it sets this bit of the id and
# also stores the type's name.
FIRST_USE_BIT = 1 << 31


@dataclass(frozen=True, eq=False)
class Network:
    """The contents of an FFN or RNN file.

    Attributes:
        layers: The kind and the fields of each layer, in the order of their weights.
        parameters: The weights of all layers.
        is_single_precision: Whether mlpack holds those weights as float32.
        other_content: All that the file stores besides `parameters`, to compare with another file.
        replace_parameters: Takes ascending indices into `parameters` and their new values, and
            returns the contents of the edited file.
    """

    layers: list[tuple[str, Record]]
    parameters: FloatArray
    is_single_precision: bool
    other_content: object
    replace_parameters: Callable[[IndexArray, FloatArray], bytes]


@dataclass(frozen=True)
class LayerNormEntry:
    """A LayerNorm whose gamma and then beta are `network.parameters[weight_slice]`."""

    weight_slice: slice
    epsilon: float


def find_layer_norms(network: Network) -> list[LayerNormEntry]:
    """Returns the network's LayerNorms, in order.

    Raises:
        ValueError: The layers' weight counts do not add up to the length of `parameters`.
    """
    parameter_count = network.parameters.size
    if parameter_count == 0:
        raise ValueError("the network was saved before it had weights; call Reset() or train it")
    norms = []
    offset = 0
    for kind, layer in network.layers:
        weight_count = LAYER_TYPES.get(kind, UNKNOWN_TYPE).count_weights(layer)
        if kind == "LayerNorm":
            weight_slice = slice(offset, offset + weight_count)
            norms.append(LayerNormEntry(weight_slice, layer.get_float("eps")))
        offset += weight_count
    # If the counts add up, the unknown layers have no weights and every offset is certain.
    if offset != parameter_count:
        message = f"the layers account for {offset} weights, but parameters has {parameter_count}"
        unknown = describe_unknown_kinds(kind for kind, _ in network.layers)
        raise ValueError(f"{unknown}; {message}" if unknown else message)
    return norms


def read_network(archive: TextArchive) -> Network:
    """Reads an archive whose root object is an FFN, or an RNN, which contains an FFN."""
    is_rnn = "bpttSteps" in archive.root.fields
    ffn = archive.root.get_child("network") if is_rnn else archive.root
    ffn_path = ["network"] if is_rnn else []
    multi_layer = ffn.get_child("network")
    # The whole tree is searched, because a type's first use may be inside an unknown layer.
    type_names = {
        record["polymorphic_id"] & ~FIRST_USE_BIT: record.get_text("polymorphic_name")
        for record in multi_layer.walk()
        if "polymorphic_name" in record.fields
    }
    kinds = {type_id: parse_kind(name) for type_id, name in type_names.items()}
    rnn_fields = archive.root.omit_field("network") if is_rnn else None
    return Network(
        layers=list(_walk_layers("MultiLayer", multi_layer, kinds)),
        parameters=ffn.get_column("parameters"),
        is_single_precision=any(map(is_single_precision, type_names.values())),
        other_content=(rnn_fields, ffn.omit_field("parameters")),
        replace_parameters=partial(archive.replace_entries, [*ffn_path, "parameters", "elem"]),
    )


def _walk_layers(kind: str, layer: Record, kinds: dict[int, str]) -> Iterator[tuple[str, Record]]:
    """Yields `layer` and the layers inside it, depth first. `kinds` maps type ids to kinds."""
    yield kind, layer
    for name, form in LAYER_TYPES.get(kind, UNKNOWN_TYPE).fields:
        if form == "MultiLayer":
            yield from _walk_layers(form, layer.get_child(name), kinds)
        elif form == "pointer":
            yield from _walk_pointer(layer.get_child(name), kinds)
        elif form == "pointers":
            pointers = layer.get_child(name)
            for index in range(pointers["vecSize"]):
                yield from _walk_pointer(pointers.get_child(f"value{index}"), kinds)


def _walk_pointer(wrapper: Record, kinds: dict[int, str]) -> Iterator[tuple[str, Record]]:
    """Walks the layer inside the objects in which cereal wraps a pointer."""
    pointer = wrapper.get_child("smartPointer")
    type_id = pointer["polymorphic_id"] & ~FIRST_USE_BIT
    layer = pointer.get_child("ptr_wrapper").get_child("data")
    return _walk_layers(kinds.get(type_id, f"id {type_id}"), layer, kinds)
