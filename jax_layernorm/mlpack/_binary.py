"""cereal's binary archives: little-endian values back to back, with no names or signature."""

import re
import struct
from contextlib import suppress
from functools import partial

import numpy as np

from ._layer import BARE_MLPACK4, Layer, LayerFile, from_fields
from ._layer_types import TYPES, UNKNOWN, describe_unknown, is_single_precision, parse_kind
from ._network import DAG, FIRST_USE, Network
from ._record import MAX_DEPTH, Object, Record, Value, check_column
from ._weights import Indices, Vector

# The first layer's type: its id, the length of its name, and the name's first letter.
_FIRST_TYPE = re.compile(rb"\x01\x00\x00\x80..\x00{6}[A-Za-z]", re.DOTALL)
_LIST_HEADER_SIZE = 12  # bytes before it: the number of layers, and the class version of pointers
_MAX_NAME_LENGTH = 1000  # the name is searched again for every layer of its type
_MAX_NESTING = MAX_DEPTH // 5  # about what the text formats allow


def decode(data: bytes) -> LayerFile | Network:
    """The file has no type tag, so it is identified by which record consumes it exactly."""
    reader = _Reader(data)
    try:
        reader.read_version("LayerNorm")
        size = reader.read_integer("size")
        (eps,) = reader.unpack("eps", "d")
        gamma = reader.read_column("gamma")
        beta = reader.read_column("beta")
        reader.check_end()
    except ValueError as error:
        if first_type := _FIRST_TYPE.search(data, _LIST_HEADER_SIZE):
            return _decode_network(data, first_type.start() - _LIST_HEADER_SIZE)
        problem = f"neither a whole LayerNorm nor a whole FFN or RNN: {error}"
        with suppress(ValueError):
            reader = _Reader(data)
            reader.read_record("LayerNorm")
            reader.check_end()
            problem = BARE_MLPACK4
        raise ValueError(problem) from None
    layer = from_fields(size, eps, gamma.astype(np.float64), beta.astype(np.float64))
    return LayerFile(layer, name="", is_boost=False)


def encode(layer: Layer, name: str) -> bytes:
    """The format does not store `name`."""
    size = layer.params["scale"].size
    matrix_header = struct.pack("<QQQ", size, 1, 0)
    gamma = matrix_header + layer.params["scale"].astype("<f8").tobytes()
    beta = matrix_header + layer.params["bias"].astype("<f8").tobytes()
    return struct.pack("<IQd", 0, size, layer.epsilon) + gamma + beta


def _decode_network(data: bytes, start: int) -> Network:
    """Read from the list of layers, past the loss and initialiser, whose types are not stored."""
    failures = []
    for step_code in ("0s", "Q"):  # only 4.5 stores time steps, and names do not tell it from 4.6
        reader = _Reader(data, start, step_code)
        try:
            return reader.read_network()
        except ValueError as error:
            unknown = describe_unknown({parse_kind(name) for name in reader.type_names.values()})
            failures.append((reader.offset, f"{error}{unknown}"))
    with suppress(ValueError):
        reader = _Reader(data, start)
        reader.read_field("network", "pointers")  # in a DAGNetwork, no MultiLayer surrounds it
        failures.append((reader.offset, DAG))
    raise ValueError(max(failures)[1])  # of the attempt that read furthest


def _replace_entries(
    head: memoryview, column: Vector, tail: memoryview, indices: Indices, values: Vector
) -> bytes:
    edited = column.copy()
    edited[indices] = values
    return b"".join([head, edited.data, tail])


class _Reader:
    """A position in the file, and what cereal remembers about the types before it."""

    def __init__(self, data: bytes, offset: int = 0, step_code: str = "0s") -> None:
        self.data = memoryview(data)
        self.offset = offset
        self.nesting = 0
        self.codes = {"size": "Q", "double": "d", "bool": "?", "element": "d", "step": step_code}
        self.versioned_types: set[str] = set()
        self.type_names: dict[int, str] = {}
        self.layers: list[tuple[str, Record]] = []

    def read_network(self) -> Network:
        self.versioned_types |= {"MultiLayer", "Layer"}  # by the network's own MultiLayer
        for name, form in TYPES["MultiLayer"].fields[1:]:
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
        self.read_version("pointer")
        type_id = self.read_integer("polymorphic_id", "I")
        if type_id == FIRST_USE + len(self.type_names) + 1:
            type_id -= FIRST_USE
            self.type_names[type_id] = self.read_string("polymorphic_name")[:_MAX_NAME_LENGTH]
            if is_single_precision(self.type_names[type_id]):
                self.codes["element"] = "f"
        if type_id not in self.type_names or self.read_integer("valid", "B") != 1:
            raise ValueError(f"truncated or damaged: no layer starts before byte {self.offset}")
        self.nesting += 1
        if self.nesting > _MAX_NESTING:
            raise ValueError(f"the nesting is too deep: more than {_MAX_NESTING} layers")
        kind = parse_kind(self.type_names[type_id])
        _, _, arguments = self.type_names[type_id].partition(",")
        self.layers.append((kind, Record(self.read_record(kind, arguments))))
        self.nesting -= 1

    def read_record(self, kind: str, arguments: str = "") -> Object:
        """`arguments` are the type's template arguments after the first."""
        self.read_version(kind + arguments)
        fields = TYPES.get(kind, UNKNOWN).fields
        return tuple((name, self.read_field(name, form, arguments)) for name, form in fields)

    def read_field(self, name: str, form: str, arguments: str = "") -> Value:
        """The value as the text formats give it, or "" where no weight count depends on it."""
        match form:
            case "size" | "double" | "bool" | "element" | "step":
                (value,) = self.unpack(name, self.codes[form])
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
                # A matrix's third number is 0 or 1 here, and attnMask became a cube in 4.7.
                slices = max(self.read_integer(name), 1)
                entry_form = "size" if form == "umat" else "element"
                self.skip_entries(name, rows * columns * slices, entry_form)
            case "penalty":
                named = re.search(r"\b(?:L([12])?|(Orthogonal))Regularizer(?:<(\d)>)?", arguments)
                self.read_version("Regularizer" + ("".join(named.groups("")) if named else ""))
                self.read_bytes("factor", 8 if named else 0)
            case "pointer" | "pointers":
                for _ in range(self.read_integer("vecSize") if form == "pointers" else 1):
                    self.read_pointer()
            case _:
                return self.read_record(form)
        return ""

    def read_version(self, cpp_type: str) -> None:
        """cereal writes a class version only where a type first occurs."""
        if cpp_type in self.versioned_types:
            return
        if version := self.read_integer("a class version", "I"):
            raise ValueError(f"truncated or damaged: a class version is {version} instead of 0")
        self.versioned_types.add(cpp_type)

    def read_column(self, name: str) -> Vector:
        rows, columns, _ = (self.read_integer(f"{name}'s header") for _ in range(3))
        check_column(name, rows, columns)
        element = np.dtype("<" + self.codes["element"])
        return np.frombuffer(self.read_bytes(name, rows * element.itemsize), element)

    def skip_entries(self, name: str, count: int, form: str) -> None:
        self.read_bytes(name, count * struct.calcsize(self.codes[form]))

    def read_string(self, name: str) -> str:
        return str(self.read_bytes(name, self.read_integer(name)), "utf-8", "replace")

    def read_integer(self, name: str, code: str = "Q") -> int:
        return int(self.unpack(name, code)[0])

    def unpack(self, name: str, code: str) -> tuple[float, ...]:
        return struct.unpack("<" + code, self.read_bytes(name, struct.calcsize(code)))

    def read_bytes(self, name: str, count: int) -> memoryview:
        if count > (left := len(self.data) - self.offset):
            raise ValueError(f"truncated or damaged: {name} needs {count} bytes, {left} are left")
        self.offset += count
        return self.data[self.offset - count : self.offset]

    def check_end(self) -> None:
        if left := len(self.data) - self.offset:
            raise ValueError(f"the file has {left} trailing bytes")
