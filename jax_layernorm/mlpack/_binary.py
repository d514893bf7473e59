"""cereal's binary archives: little-endian values back to back, with no names or signature.

A record does not state its length, so a network can be read only by following the fields that
`_layer_types` lists for each of its layers.
"""

import re
import struct
from contextlib import suppress
from functools import partial

import numpy as np

from ._layer import BARE_MLPACK4_MESSAGE, Layer, LayerFile, create_layer
from ._layer_types import (
    LAYER_TYPES,
    UNKNOWN_TYPE,
    describe_unknown_kinds,
    is_single_precision,
    parse_kind,
)
from ._network import DAG_MESSAGE, FIRST_USE_BIT, Network
from ._record import MAX_DEPTH, Object, Record, Value, check_column
from ._weights import FloatArray, IndexArray

# The start of a network's first layer: the type id 1 with FIRST_USE_BIT set, the 64-bit length of
# the type's name, and that name's first letter.
_FIRST_TYPE_PATTERN = re.compile(rb"\x01\x00\x00\x80..\x00{6}[A-Za-z]", re.DOTALL)
# A header precedes the first layer. It holds the layer count and the pointers' class version.
_LIST_HEADER_SIZE = 12
# A type's name is parsed again for each layer of that type, so a longer name is truncated.
_MAX_NAME_LENGTH = 1000
# A nested layer takes about 5 levels in a text archive, so this matches the limit there.
_MAX_NESTING = MAX_DEPTH // 5


def decode(data: bytes) -> LayerFile | Network:
    """Reads a layer or a network. The file does not say which it holds, so both are tried."""
    reader = _Reader(data)
    try:
        reader.read_version("LayerNorm")
        size = reader.read_integer("size")
        (eps,) = reader.unpack("eps", "d")
        gamma = reader.read_column("gamma")
        beta = reader.read_column("beta")
        reader.check_end()
    except ValueError as error:
        if first_type := _FIRST_TYPE_PATTERN.search(data, _LIST_HEADER_SIZE):
            return _decode_network(data, first_type.start() - _LIST_HEADER_SIZE)
        if _is_bare_mlpack4_layer(data):
            raise ValueError(BARE_MLPACK4_MESSAGE) from None
        raise ValueError(f"neither a whole LayerNorm nor a whole FFN or RNN: {error}") from None
    layer = create_layer(size, eps, gamma.astype(np.float64), beta.astype(np.float64))
    return LayerFile(layer, name="", is_boost=False)


def encode(layer: Layer, name: str) -> bytes:
    """Returns the contents of a file that holds `layer`. This format does not store `name`."""
    size = layer.params["scale"].size
    matrix_header = struct.pack("<QQQ", size, 1, 0)
    gamma = matrix_header + layer.params["scale"].astype("<f8").tobytes()
    beta = matrix_header + layer.params["bias"].astype("<f8").tobytes()
    return struct.pack("<IQd", 0, size, layer.epsilon) + gamma + beta


def _is_bare_mlpack4_layer(data: bytes) -> bool:
    reader = _Reader(data)
    try:
        reader.read_record("LayerNorm")
        reader.check_end()
    except ValueError:
        return False
    return True


def _decode_network(data: bytes, start: int) -> Network:
    """Reads a network whose list of layers begins at the offset `start`.

    The loss and the initialiser precede that list. They are skipped, because their types are not
    stored. If every attempt fails, the error is from the attempt that read furthest.
    """
    failures = []
    for has_time_steps in (False, True):  # Nothing in the file tells mlpack 4.5 from 4.6.
        reader = _Reader(data, start, has_time_steps)
        try:
            return reader.read_network()
        except ValueError as error:
            message = str(error)
            if unknown := describe_unknown_kinds(map(parse_kind, reader.type_names.values())):
                # The reader took that type to have no fields, so `error` is only a symptom.
                message = f"{unknown}; reading stopped at byte {reader.offset} of {len(data)}"
            failures.append((reader.offset, message))
    with suppress(ValueError):
        reader = _Reader(data, start)
        reader.read_field("network", "pointers")  # No MultiLayer surrounds a DAGNetwork's list.
        failures.append((reader.offset, DAG_MESSAGE))
    _, message = max(failures)
    raise ValueError(message)


def _replace_entries(
    head: memoryview, column: FloatArray, tail: memoryview, indices: IndexArray, values: FloatArray
) -> bytes:
    """Joins the parts of a file again, with `values` at `indices` of `column`."""
    edited = column.copy()
    edited[indices] = values
    return b"".join([head, edited.data, tail])


class _Reader:
    """A position in a file, and what cereal remembers about the types before that position.

    Each `read_*` method advances the position. Its `name` argument is only for error messages.

    Attributes:
        nesting: How many layers enclose the position.
        struct_codes: The `struct` format of each scalar form that `_layer_types` defines.
        versioned_types: The C++ types whose class version has been read.
        type_names: The C++ name of each layer type so far, by its id in this file.
        layers: The kind and the fields of each layer so far.
    """

    def __init__(self, data: bytes, offset: int = 0, has_time_steps: bool = False) -> None:
        self.data = memoryview(data)
        self.offset = offset
        self.nesting = 0
        self.struct_codes = {
            "size": "Q",
            "double": "d",
            "bool": "?",
            "element": "d",  # This becomes "f" once a type's name shows single precision.
            "step": "Q" if has_time_steps else "0s",  # "0s" consumes no bytes.
        }
        self.versioned_types: set[str] = set()
        self.type_names: dict[int, str] = {}
        self.layers: list[tuple[str, Record]] = []

    def read_network(self) -> Network:
        """Reads from the list of layers to the end of the file."""
        # The list is a field of the network's own MultiLayer. The class versions of MultiLayer and
        # of its base class, Layer, precede the list, so they do not occur again.
        self.versioned_types |= {"MultiLayer", "Layer"}
        for name, form in LAYER_TYPES["MultiLayer"].fields[1:]:
            self.read_field(name, form)
        parameters = self.read_column("parameters")
        head = self.data[: self.offset - parameters.nbytes]
        tail = self.data[self.offset :]
        self.read_field("inputDimensions", "list")
        self.check_end()
        return Network(
            layers=self.layers,
            parameters=parameters,
            is_single_precision=parameters.itemsize == 4,
            other_content=(head, tail),
            replace_parameters=partial(_replace_entries, head, parameters, tail),
        )

    def read_pointer(self) -> None:
        """Reads one layer of any type, and appends it to `layers` after any that it contains."""
        self.read_version("pointer")
        type_id = self.read_integer("polymorphic_id", "I")
        if type_id == FIRST_USE_BIT + len(self.type_names) + 1:
            type_id -= FIRST_USE_BIT
            self.type_names[type_id] = self.read_string("polymorphic_name")[:_MAX_NAME_LENGTH]
            if is_single_precision(self.type_names[type_id]):
                self.struct_codes["element"] = "f"
        if type_id not in self.type_names or self.read_integer("valid", "B") != 1:
            raise ValueError(f"truncated or damaged: no layer starts before byte {self.offset}")
        self.nesting += 1
        if self.nesting > _MAX_NESTING:
            raise ValueError(f"the nesting is too deep: more than {_MAX_NESTING} layers")
        kind = parse_kind(self.type_names[type_id])
        _, _, template_arguments = self.type_names[type_id].partition(",")
        self.layers.append((kind, Record(self.read_record(kind, template_arguments))))
        self.nesting -= 1

    def read_record(self, kind: str, template_arguments: str = "") -> Object:
        """Reads the fields of one `kind` of layer.

        `template_arguments` holds the C++ type's template arguments after the first. They name any
        regulariser, and each distinct type has its own class version.
        """
        self.read_version(kind + template_arguments)
        fields = LAYER_TYPES.get(kind, UNKNOWN_TYPE).fields
        return tuple(
            (name, self.read_field(name, form, template_arguments)) for name, form in fields
        )

    def read_field(self, name: str, form: str, template_arguments: str = "") -> Value:
        """Reads one field, and returns it as the text formats would.

        Only what a weight count can depend on is kept: a list is cut to its first item, and the
        forms that are skipped return "".
        """
        match form:
            case "size" | "double" | "bool" | "element" | "step":
                (value,) = self.unpack(name, self.struct_codes[form])
                return str(value).lower()
            case "string":
                return self.read_string(name)
            case "list":
                items = self.read_bytes(name, 8 * self.read_integer(name))
                return [str(int.from_bytes(items[:8], "little"))]
            case "elements":
                self.skip_entries(name, self.read_integer(name), "element")
            case "matrix" | "cube" | "umat":
                rows = self.read_integer(name)
                columns = self.read_integer(name)
                # The third number is a cube's slice count, or a matrix's vec_state, which is 0 or 1
                # here. One rule reads both, because attnMask changed from matrix to cube in 4.7.
                slices = max(self.read_integer(name), 1)
                entry_form = "size" if form == "umat" else "element"
                self.skip_entries(name, rows * columns * slices, entry_form)
            case "regularizer":
                self.skip_regularizer(template_arguments)
            case "pointer" | "pointers":
                for _ in range(self.read_integer("vecSize") if form == "pointers" else 1):
                    self.read_pointer()
            case _:
                return self.read_record(form)
        return ""

    def skip_regularizer(self, template_arguments: str) -> None:
        """Skips the regulariser that a layer's `template_arguments` name, or the default one."""
        match = re.search(r"\b(?:L([12])?|(Orthogonal))Regularizer(?:<(\d)>)?", template_arguments)
        if match is None:
            self.read_version("Regularizer")
            return
        # L2Regularizer and LRegularizer<2> are one C++ type, so both give "Regularizer2".
        self.read_version("Regularizer" + "".join(match.groups("")))
        self.read_bytes("factor", 8)

    def read_version(self, cpp_type: str) -> None:
        """Checks the class version, which cereal writes only where a type first occurs."""
        if cpp_type in self.versioned_types:
            return
        if version := self.read_integer("a class version", "I"):
            raise ValueError(f"truncated or damaged: a class version is {version} instead of 0")
        self.versioned_types.add(cpp_type)

    def read_column(self, name: str) -> FloatArray:
        """Returns a view of a one-column matrix, in the file's precision."""
        rows, columns, _ = (self.read_integer(f"{name}'s header") for _ in range(3))
        check_column(name, rows, columns)
        element = np.dtype("<" + self.struct_codes["element"])
        return np.frombuffer(self.read_bytes(name, rows * element.itemsize), element)

    def skip_entries(self, name: str, count: int, form: str) -> None:
        self.read_bytes(name, count * struct.calcsize(self.struct_codes[form]))

    def read_string(self, name: str) -> str:
        return str(self.read_bytes(name, self.read_integer(name)), "utf-8", "replace")

    def read_integer(self, name: str, code: str = "Q") -> int:
        return int(self.unpack(name, code)[0])

    def unpack(self, name: str, code: str) -> tuple[float, ...]:
        return struct.unpack("<" + code, self.read_bytes(name, struct.calcsize(code)))

    def read_bytes(self, name: str, count: int) -> memoryview:
        if count > (remaining := len(self.data) - self.offset):
            raise ValueError(
                f"truncated or damaged: {name} needs {count} bytes, {remaining} are left"
            )
        self.offset += count
        return self.data[self.offset - count : self.offset]

    def check_end(self) -> None:
        if remaining := len(self.data) - self.offset:
            raise ValueError(f"the file has {remaining} trailing bytes")
