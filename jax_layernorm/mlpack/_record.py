"""The tree that an archive is parsed into, with checked access to its fields."""

import re
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ._weights import Indices, Vector

MAX_DEPTH = 200  # A network takes 7 levels, and each container inside it 5 or 6 more.
TOO_DEEP = f"the nesting is too deep: more than {MAX_DEPTH} levels"
_COLLAPSED = "; JSON formatters do this by collapsing the repeated 'elem' keys: use mlpack's file"

# Parsers build plain tuples, which cost a fraction of a Record's memory.
type Value = Object | list[Value] | str | bool | None
type Object = tuple[tuple[str, Value], ...]


class Record:
    """A serialised object. A name may repeat, and values stay text until a type is asked for."""

    def __init__(self, pairs: Object) -> None:
        self.fields: dict[str, list[Value]] = {}
        for name, value in pairs:
            self.fields.setdefault(name, []).append(value)

    def walk(self) -> Iterator["Record"]:
        """This record and every record inside it."""
        yield self
        for value in chain(*self.fields.values()):
            if isinstance(value, tuple):
                yield from Record(value).walk()

    def get_only_name(self) -> str:
        if len(self.fields) != 1:
            names = reprlib.repr(list(self.fields))
            raise ValueError(f"an mlpack file holds one object, but this one holds {names}")
        return next(iter(self.fields))

    def omit_field(self, name: str) -> dict[str, list[Value]]:
        return {key: values for key, values in self.fields.items() if key != name}

    def child(self, name: str) -> "Record":
        if isinstance(value := self._field(name), list):  # as in XML, but only the item we need
            value = tuple(("value0", item) for item in value[:1])
        if not isinstance(value, tuple):
            raise _wrong_type(name, value, "an object")
        return Record(value)

    def text(self, name: str) -> str:
        if not isinstance(value := self._field(name), str):
            raise _wrong_type(name, value, "text or a number")
        return value

    def __getitem__(self, name: str) -> int:
        if not re.fullmatch("[0-9]{1,20}", text := self.text(name)):
            raise _wrong_type(name, text, "an unsigned integer")
        return int(text)

    def flag(self, name: str) -> bool:
        if (value := self._field(name)) not in (True, False, "true", "false"):
            raise _wrong_type(name, value, "true or false")
        return value in (True, "true")

    def real(self, name: str) -> float:
        return _real(name, self._field(name))

    def column(self, name: str, entry_name: str = "elem") -> Vector:
        """The entries of a one-column Armadillo matrix."""
        matrix = self.child(name)
        rows = matrix["n_rows"]
        columns = matrix["n_cols"]
        entries = matrix.fields.get(entry_name, [])
        check_column(name, rows, columns)
        if len(entries) != rows * columns:
            problem = f"{name} is declared {rows} x {columns}, but holds {len(entries)} value(s)"
            raise ValueError(problem + (_COLLAPSED if len(entries) == 1 else ""))
        return np.fromiter((_real(name, entry) for entry in entries), np.float64, len(entries))

    def _field(self, name: str) -> Value:
        if len(values := self.fields.get(name, [])) != 1:
            raise ValueError(f"expected one field {reprlib.repr(name)}, found {len(values)}")
        return values[0]


@dataclass(frozen=True)
class TextArchive:
    """A parsed JSON or XML file."""

    root_name: str
    root: Record
    is_boost: bool
    # Takes the path of names from `root` to a repeated field, ascending indices of its
    # occurrences, and their new values; returns the edited file. It edits the original text,
    # because the tree lacks the XML attributes and the JSON quotes that mlpack requires.
    replace_entries: Callable[[list[str], Indices, Vector], bytes]


def check_column(name: str, rows: int, columns: int) -> None:
    if columns != 1 and (rows, columns) != (0, 0):
        raise ValueError(f"{name} should be one column, but is declared {rows} x {columns}")


def _real(name: str, value: Value) -> float:
    try:
        return float(value if isinstance(value, str) else "")  # float(True) would pass
    except ValueError:
        raise _wrong_type(name, value, "a number") from None


def _wrong_type(name: str, value: Value, expected: str) -> ValueError:
    nested = isinstance(value, (tuple, list))
    found = "nested values" if nested else reprlib.repr("null" if value is None else value)
    return ValueError(f"expected {expected} in {reprlib.repr(name)}, found {found}")
