"""cereal's JSON archives."""

import json
import re
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from ._layer import Layer
from ._record import MAX_DEPTH, TOO_DEEP, Record, TextArchive
from ._weights import Indices, Vector

_STEPS = bytes.maketrans(b'"[{]}', b"\x00\x01\x01\xff\xff")  # in depth: 0, 1, 1, -1, -1
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STRING = r'"(?:[^"\\]|\\.)*+"'
_TOKEN = re.compile(
    rf"""
    (?P<key>{_STRING}) \s*:\s* (?P<scalar>{_STRING}|[\w.+-]+)?
    | (?P<open>[\[{{])
    | (?P<close>[\]}}])
    | {_STRING}  # an item of a list, whose brackets are not structure
    """,
    re.VERBOSE,
)


def decode(data: bytes) -> TextArchive:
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
        top_level.child(root_name),
        is_boost=False,
        replace_entries=partial(_replace_entries, data),
    )


def encode(layer: Layer, name: str) -> bytes:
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


def _replace_entries(data: bytes, path: list[str], indices: Indices, values: Vector) -> bytes:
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
    """Locate each value at `path` below the root object. `json` reports no positions."""
    keys: list[str | None] = []  # the current key of each open object, and None for a list
    parse_key = cache(json.loads)  # nearly every key is "elem"
    for token in _TOKEN.finditer(text):
        if token["key"]:
            keys[-1] = parse_key(token["key"])
            if keys[1:] == path:
                yield token.span("scalar")
        elif token["open"]:
            keys.append(None)
        elif token["close"]:
            keys.pop()


def _check_depth(utf8: bytes) -> None:
    """Count the brackets outside strings first: `json` has no limit but the interpreter's stack."""
    unescaped = utf8.replace(b"\\\\", b"").replace(b'\\"', b"")
    steps = np.frombuffer(unescaped.translate(_STEPS, _NOT_STRUCTURE), np.int8)
    outside = ~np.logical_xor.accumulate(steps == 0)
    if steps[outside].cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise ValueError(TOO_DEEP)


def _format_matrix(values: Vector) -> str:
    # mlpack needs the header quoted, and one "elem" key for each entry.
    entries = json.dumps(values.tolist(), separators=(',\n            "elem": ', ":"))[1:-1]
    return f"""{{
            "n_rows": "{values.size}",
            "n_cols": "1",
            "vec_state": "0",
            "elem": {entries}
        }}"""
