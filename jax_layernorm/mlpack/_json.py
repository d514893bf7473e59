"""cereal's JSON archives.

cereal repeats the key "elem" for each entry of a matrix, so objects are parsed into tuples of pairs
instead of dicts.
"""

import json
import re
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from ._layer import Layer
from ._record import MAX_DEPTH, TOO_DEEP_MESSAGE, Record, TextArchive
from ._weights import FloatArray, IndexArray

# Maps a quote to 0, an opening bracket to 1 and a closing bracket to -1, as int8.
_DEPTH_CHANGES = bytes.maketrans(b'"[{]}', b"\x00\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STRING = r'"(?:[^"\\]|\\.)*+"'
_TOKEN_PATTERN = re.compile(
    rf"""
    (?P<key>{_STRING}) \s*:\s* (?P<scalar>{_STRING}|[\w.+-]+)?
    | (?P<open>[\[{{])
    | (?P<close>[\]}}])
    | {_STRING}  # A string in a list is consumed, so that brackets inside it are not counted.
    """,
    re.VERBOSE,
)


def decode(data: bytes) -> TextArchive:
    """Parses a file, and leaves its numbers as text."""
    try:
        text = data.decode(json.detect_encoding(data))
        _check_depth(text.encode())
        document = json.loads(
            text, object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=str
        )
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"the JSON is truncated, damaged or has trailing bytes: {error}") from None
    if not isinstance(document, tuple):
        raise ValueError("the JSON is a single value or a list, not an mlpack object")
    top_level = Record(document)
    root_name = top_level.get_only_name()
    return TextArchive(
        root_name,
        top_level.get_child(root_name),
        is_boost=False,
        replace_entries=partial(_replace_entries, data),
    )


def encode(layer: Layer, name: str) -> bytes:
    """Returns the contents of a file that holds `layer` as the root object `name`."""
    return f"""\
{{
    {json.dumps(name, ensure_ascii=False)}: {{
        "cereal_class_version": 0,
        "size": {layer.params["scale"].size},
        "eps": {layer.epsilon!r},
        "gamma": {_format_matrix(layer.params["scale"])},
        "beta": {_format_matrix(layer.params["bias"])}
    }}
}}""".encode()


def _replace_entries(
    data: bytes, path: list[str], indices: IndexArray, values: FloatArray
) -> bytes:
    """Implements `TextArchive.replace_entries` for the file `data`."""
    encoding = json.detect_encoding(data)
    text = data.decode(encoding)
    spans = np.fromiter(_find_spans(text, path), (np.intp, 2))
    literals = json.dumps(values.tolist(), separators=(" ", ":")).strip("[]").split()
    pieces = []
    position = 0
    for start, end, literal in zip(spans[indices, 0], spans[indices, 1], literals, strict=True):
        pieces.append(text[position:start] + literal)
        position = end
    pieces.append(text[position:])
    return "".join(pieces).encode(encoding)


def _find_spans(text: str, path: list[str]) -> Iterator[tuple[int, int]]:
    """Yields the (start, end) offsets in `text` of each value at `path` below the root object.

    This scans the text again, because the `json` module reports no positions.
    """
    keys: list[str | None] = []  # The current key of each open object, or None for a list.
    parse_key = cache(json.loads)  # Nearly every key is "elem".
    for token in _TOKEN_PATTERN.finditer(text):
        if token["key"]:
            keys[-1] = parse_key(token["key"])
            if keys[1:] == path:
                yield token.span("scalar")
        elif token["open"]:
            keys.append(None)
        elif token["close"]:
            keys.pop()


def _check_depth(utf8: bytes) -> None:
    """Raises ValueError for deep nesting, which `json` limits only by the interpreter's stack."""
    unescaped = utf8.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth_changes = np.frombuffer(unescaped.translate(_DEPTH_CHANGES, _NOT_STRUCTURE), np.int8)
    is_quote = depth_changes == 0
    is_in_string = np.logical_xor.accumulate(is_quote)
    if depth_changes[~is_in_string].cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise ValueError(TOO_DEEP_MESSAGE)


def _format_matrix(values: FloatArray) -> str:
    # mlpack requires quotes around the three header values, and one "elem" key for each entry.
    entries = json.dumps(values.tolist(), separators=(',\n            "elem": ', ":"))[1:-1]
    return f"""{{
            "n_rows": "{values.size}",
            "n_cols": "1",
            "vec_state": "0",
            "elem": {entries}
        }}"""
