"""cereal's XML archives, and Boost's, which mlpack 3 writes."""

from array import array
from contextlib import suppress
from functools import partial
from xml.parsers import expat

import numpy as np

from ._layer import Layer
from ._record import MAX_DEPTH, TOO_DEEP_MESSAGE, Record, TextArchive, Value
from ._weights import FloatArray, IndexArray

_BOOST_ROOT = "boost_serialization"
# The first two bytes of a tag identify UTF-16. expat's other encodings are supersets of ASCII.
_UTF16_ENCODINGS = {b"<\0": "utf-16-le", b"\0<": "utf-16-be"}


def decode(data: bytes) -> TextArchive:
    """Parses a file, and leaves its numbers as text."""
    document = _parse(data)
    tag = document.get_only_name()
    if tag not in ("cereal", _BOOST_ROOT):
        raise ValueError(f"not an mlpack file: the XML root is <{tag}> instead of <cereal>")
    top_level = document.get_child(tag)
    root_name = top_level.get_only_name()
    return TextArchive(
        root_name,
        top_level.get_child(root_name),
        is_boost=tag == _BOOST_ROOT,
        replace_entries=partial(_replace_entries, data),
    )


def encode(layer: Layer, name: str) -> bytes:
    """Returns the contents of a file that holds `layer` as the root object `name`."""
    if not _is_element_name(name):
        raise ValueError(
            f"XML cannot carry the name {name!r}; start with a letter and use only letters, "
            "digits, '_', '-' and '.', or save as .json"
        )
    return f"""\
<?xml version="1.0" encoding="utf-8"?>
<cereal>
\t<{name}>
\t\t<cereal_class_version>0</cereal_class_version>
\t\t<size>{layer.params["scale"].size}</size>
\t\t<eps>{layer.epsilon:.17g}</eps>
\t\t<gamma>{_format_matrix(layer.params["scale"])}</gamma>
\t\t<beta>{_format_matrix(layer.params["bias"])}</beta>
\t</{name}>
</cereal>

""".encode()


def _parse(data: bytes) -> Record:
    """Returns a record whose only field is the outermost element. Attributes are ignored."""
    open_elements: list[list[tuple[str, Value]]] = [[]]  # The children so far of each open element.
    text: list[str] = []

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        if len(open_elements) > MAX_DEPTH:
            raise ValueError(TOO_DEEP_MESSAGE)
        open_elements.append([])
        text.clear()

    def end_element(tag: str) -> None:
        children = open_elements.pop()
        open_elements[-1].append((tag, tuple(children) or "".join(text).strip()))

    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = start_element
    parser.EndElementHandler = end_element
    parser.CharacterDataHandler = text.append
    parser.StartDoctypeDeclHandler = _check_doctype
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, LookupError) as error:  # An unknown encoding is a LookupError.
        raise ValueError(f"the XML is truncated, damaged or has trailing bytes: {error}") from None
    return Record(tuple(open_elements[0]))


def _replace_entries(
    data: bytes, path: list[str], indices: IndexArray, values: FloatArray
) -> bytes:
    """Implements `TextArchive.replace_entries` for the file `data`."""
    spans = _find_spans(data, path)
    edited = bytearray()
    position = 0
    for start, end, value in zip(
        spans[indices, 0], spans[indices, 1], values.tolist(), strict=True
    ):
        encoding = _UTF16_ENCODINGS.get(data[end : end + 2], "ascii")
        edited += data[position:start]
        edited += f"{value:.17g}".encode(encoding)
        position = end
    edited += memoryview(data)[position:]
    return bytes(edited)


def _find_spans(data: bytes, path: list[str]) -> IndexArray:
    """Returns the (start, end) byte offsets of the content of each element at `path`.

    `path` starts below the two outermost elements, which are <cereal> and the root object.
    """
    open_tags: list[str] = []
    offsets = array("q")

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        open_tags.append(tag)

    def record_content_start(content: str) -> None:
        # Content arrives in several parts if it has line breaks, comments or character references.
        is_first_part = len(offsets) % 2 == 0
        if is_first_part and open_tags[2:] == path:
            offsets.append(parser.CurrentByteIndex)

    def end_element(tag: str) -> None:
        if open_tags[2:] == path:
            offsets.append(parser.CurrentByteIndex)
        open_tags.pop()

    parser = expat.ParserCreate()
    parser.StartElementHandler = start_element
    parser.DefaultHandler = record_content_start
    parser.EndElementHandler = end_element
    parser.Parse(data, True)
    return np.array(offsets, np.intp).reshape(-1, 2)


def _check_doctype(name: str, system: str | None, public: str | None, has_subset: int) -> None:
    # A DOCTYPE can declare entities that expand without bound. Only Boost's empty one is accepted.
    if name != _BOOST_ROOT or system or public or has_subset:
        raise ValueError("the XML has a DOCTYPE that mlpack does not write; remove it")


def _is_element_name(name: str) -> bool:
    # Asking the parser guarantees that whatever is saved can be loaded.
    with suppress(ValueError):
        return list(_parse(f"<{name}/>".encode()).fields) == [name]
    return False


def _format_matrix(values: FloatArray) -> str:
    entries = "".join(f"\t\t\t<elem>{value:.17g}</elem>\n" for value in values.tolist())
    return f"""
\t\t\t<n_rows>{values.size}</n_rows>
\t\t\t<n_cols>1</n_cols>
\t\t\t<vec_state>0</vec_state>
{entries}\t\t"""
