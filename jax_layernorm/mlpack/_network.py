"""Find the LayerNorms in an mlpack 4 network, which has one vector of weights and no offsets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ._layer_types import TYPES, UNKNOWN, describe_unknown, is_single_precision, parse_kind
from ._record import Record, TextArchive
from ._weights import Indices, Vector

FFN_FIELDS = {"outputLayer", "initializeRule", "network", "parameters", "inputDimensions"}
RNN_FIELDS = {"bpttSteps", "single", "network"}
DAG = "this is a DAGNetwork, which is not supported; only FFNs and RNNs are"
FIRST_USE = 1 << 31  # cereal sets this bit of a type's id where it also gives the type's name


@dataclass(frozen=True, eq=False)
class Network:
    """The contents of an FFN or RNN file."""

    layers: list[tuple[str, Record]]  # each one's kind and fields, in the order of the weights
    parameters: Vector
    is_single_precision: bool
    # Everything that the file stores besides `parameters`, for comparison with another file's.
    other_content: object
    # Takes ascending indices into `parameters` and their new values; returns the edited file.
    replace_parameters: Callable[[Indices, Vector], bytes]


@dataclass(frozen=True)
class LayerNormEntry:
    rows: slice  # of [gamma; beta] in the network's parameters
    epsilon: float


def find_layer_norms(network: Network) -> list[LayerNormEntry]:
    parameter_count = network.parameters.size
    if parameter_count == 0:
        raise ValueError("the network was saved before it had weights; call Reset() or train it")
    norms = []
    offset = 0
    for kind, layer in network.layers:
        count_weights = TYPES.get(kind, UNKNOWN).count_weights
        weight_count = count_weights(layer) if count_weights else 0
        if kind == "LayerNorm":
            norms.append(LayerNormEntry(slice(offset, offset + weight_count), layer.real("eps")))
        offset += weight_count
    # If the counts add up, the unknown layers have no weights and every offset is certain.
    if offset != parameter_count:
        problem = f"the layers account for {offset} weights, but parameters has {parameter_count}"
        raise ValueError(problem + describe_unknown({kind for kind, _ in network.layers}))
    return norms


def from_archive(archive: TextArchive) -> Network:
    is_rnn = "bpttSteps" in archive.root.fields
    ffn = archive.root.child("network") if is_rnn else archive.root
    ffn_path = ["network"] if is_rnn else []
    multi_layer = ffn.child("network")
    type_names = {  # also of the types first used inside a layer that is not understood
        record["polymorphic_id"] & ~FIRST_USE: record.text("polymorphic_name")
        for record in multi_layer.walk()
        if "polymorphic_name" in record.fields
    }
    kinds = {type_id: parse_kind(name) for type_id, name in type_names.items()}
    rnn_fields = archive.root.omit_field("network") if is_rnn else None
    return Network(
        layers=list(_walk_layers("MultiLayer", multi_layer, kinds)),
        parameters=ffn.column("parameters"),
        is_single_precision=any(map(is_single_precision, type_names.values())),
        other_content=(rnn_fields, ffn.omit_field("parameters")),
        replace_parameters=partial(archive.replace_entries, [*ffn_path, "parameters", "elem"]),
    )


def _walk_layers(kind: str, layer: Record, kinds: dict[int, str]) -> Iterator[tuple[str, Record]]:
    """Yield `layer` and the layers inside it, depth first."""
    yield kind, layer
    for name, form in TYPES.get(kind, UNKNOWN).fields:
        if form == "MultiLayer":
            yield from _walk_layers(form, layer.child(name), kinds)
        elif form == "pointer":
            yield from _walk_pointer(layer.child(name), kinds)
        elif form == "pointers":
            pointers = layer.child(name)
            for index in range(pointers["vecSize"]):
                yield from _walk_pointer(pointers.child(f"value{index}"), kinds)


def _walk_pointer(wrapper: Record, kinds: dict[int, str]) -> Iterator[tuple[str, Record]]:
    pointer = wrapper.child("smartPointer")
    type_id = pointer["polymorphic_id"] & ~FIRST_USE
    layer = pointer.child("ptr_wrapper").child("data")
    return _walk_layers(kinds.get(type_id, f"id {type_id}"), layer, kinds)
