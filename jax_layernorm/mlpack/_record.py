"""The tree that an archive is parsed into, with checked access to its fields."""

import re
import reprlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ._weights import FloatArray, IndexArray

MAX_DEPTH = 200  # A network takes 7 levels of nesting, and each container inside it 5 or 6 more.
TOO_DEEP_MESSAGE = f"the nesting is too deep: more than {MAX_DEPTH} levels"
_COLLAPSED_KEYS_HINT = (
    "; JSON formatters do this by collapsing the repeated 'elem' keys: use mlpack's file"
)

# The parsers represent an object as (name, value) pairs, which take far less memory than a Record.
type Value = Object | list[Value] | str | bool | None
type Object = tuple[tuple[str, Value], ...]


class Record:
    """A serialised C++ object, whose values stay text until a method asks for a type.

    `record[name]` and the `get_*` methods raise ValueError unless the field occurs exactly once
    and has the requested type.

    Attributes:
        fields: All the values for each name, because a name may repeat.
    """

    def __init__(self, pairs: Object) -> None:
        self.fields: dict[str, list[Value]] = {}
        for name, value in pairs:
            self.fields.setdefault(name, []).append(value)

    def walk(self) -> Iterator["Record"]:
        """Yields this record and every record inside it."""
        yield self
        for value in chain(*self.fields.values()):
            if isinstance(value, tuple):
                yield from Record(value).walk()

    def get_only_name(self) -> str:
        """Returns the name of the root object, given the record that surrounds it."""
        if len(self.fields) != 1:
            names = reprlib.repr(list(self.fields))
            raise ValueError(f"an mlpack file holds one object, but this one holds {names}")
        return next(iter(self.fields))

    def omit_field(self, name: str) -> dict[str, list[Value]]:
        """Returns a copy of `fields` without `name`."""
        return {key: values for key, values in self.fields.items() if key != name}

    def get_child(self, name: str) -> "Record":
        """Returns a field that is an object or a list."""
        value = self._get_value(name)
        if isinstance(value, list):
            # XML stores a list as an object with fields value0, value1 and so on. A JSON list is
            # converted to that, but only its first item, because no caller reads the others.
            value = tuple(("value0", item) for item in value[:1])
        if not isinstance(value, tuple):
            raise _create_type_error(name, value, "an object")
        return Record(value)

    def get_text(self, name: str) -> str:
        if not isinstance(value := self._get_value(name), str):
            raise _create_type_error(name, value, "text or a number")
        return value

    def __getitem__(self, name: str) -> int:
        """Returns a field that is an unsigned integer."""
        if not re.fullmatch("[0-9]{1,20}", text := self.get_text(name)):
            raise _create_type_error(name, text, "an unsigned integer")
        return int(text)

    def get_bool(self, name: str) -> bool:
        if (value := self._get_value(name)) not in (True, False, "true", "false"):
            raise _create_type_error(name, value, "true or false")
        return value in (True, "true")

    def get_float(self, name: str) -> float:
        return _parse_float(name, self._get_value(name))

    def get_column(self, name: str, entry_name: str = "elem") -> FloatArray:
        """Returns the entries of a one-column Armadillo matrix, which are named `entry_name`."""
        matrix = self.get_child(name)
        rows = matrix["n_rows"]
        columns = matrix["n_cols"]
        entries = matrix.fields.get(entry_name, [])
        check_column(name, rows, columns)
        if len(entries) != rows * columns:
            message = f"{name} is declared {rows} x {columns}, but holds {len(entries)} value(s)"
            raise ValueError(message + (_COLLAPSED_KEYS_HINT if len(entries) == 1 else ""))
        return np.fromiter(
            (_parse_float(name, entry) for entry in entries), np.float64, len(entries)
        )

    def _get_value(self, name: str) -> Value:
        if len(values := self.fields.get(name, [])) != 1:
            raise ValueError(f"expected one field {reprlib.repr(name)}, found {len(values)}")
        return values[0]


@dataclass(frozen=True)
class TextArchive:
    """A parsed JSON or XML file.

    Attributes:
        root_name: The name under which the object was saved.
        root: The saved object.
        is_boost: Whether mlpack 3 wrote the file, with Boost instead of cereal.
        replace_entries: Takes the path of names from `root` to a repeated field, ascending indices
            of that field's occurrences, and their new values. It returns the contents of the
            edited file. It edits the original text, because `root` lacks the XML attributes and
            the JSON quotes that mlpack requires.
    """

    root_name: str
    root: Record
    is_boost: bool
    replace_entries: Callable[[list[str], IndexArray, FloatArray], bytes]


def check_column(name: str, rows: int, columns: int) -> None:
    """Raises ValueError unless the matrix `name` has one column, or is 0 x 0."""
    if columns != 1 and (rows, columns) != (0, 0):
        raise ValueError(f"{name} should be one column, but is declared {rows} x {columns}")


def _parse_float(name: str, value: Value) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    raise _create_type_error(name, value, "a number")


def _create_type_error(name: str, value: Value, expected: str) -> ValueError:
    is_nested = isinstance(value, (tuple, list))
    found = "nested values" if is_nested else reprlib.repr("null" if value is None else value)
    return ValueError(f"expected {expected} in {reprlib.repr(name)}, found {found}")
