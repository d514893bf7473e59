"""Reads an mlpack file: selects its format, and identifies the object that it holds."""

import re
from pathlib import Path
from types import ModuleType

from . import _binary, _json, _layer, _network, _xml
from ._layer import LayerFile
from ._network import Network
from ._record import TextArchive

HEADER_SIZE = 1 << 20  # A larger file is read only if this many leading bytes look like mlpack's.
_FORMATS = {".json": _json, ".xml": _xml, ".bin": _binary}
_BOOST_SIGNATURE = re.compile(rb"(22 |\x16\x00+)serialization::archive")
_BOOST_REMEDY = "load it in mlpack 3 and save the layer as .xml"


def get_format(path: Path) -> ModuleType:
    """Returns the module whose `decode` and `encode` handle files with `path`'s extension."""
    extension = path.suffix.lower()
    if extension in _FORMATS:
        return _FORMATS[extension]
    message = f"unknown extension {path.suffix!r}; use one of {', '.join(_FORMATS)}"
    if extension == ".txt":
        message += f"; if this is a Boost text archive, {_BOOST_REMEDY}"
    raise ValueError(message)


def read_archive(path: Path, file_format: ModuleType) -> LayerFile | Network:
    """Reads the layer or the network in a file.

    Args:
        path: The file.
        file_format: The result of `get_format` for the caller's path. If that path is a symbolic
            link, `path` may be its target, which can have another extension.

    Raises:
        ValueError: The file is damaged, or holds something else.
    """
    # Other frameworks' checkpoints and data sets have the same extensions, and can exceed memory.
    if path.stat().st_size > HEADER_SIZE:
        with path.open("rb") as file:
            _check_header(file.read(HEADER_SIZE), file_format)
    data = path.read_bytes()
    if not data:
        raise ValueError("the file is empty")
    _check_not_boost(data)
    if file_format is _binary:
        return _binary.decode(data)
    return _identify_root(file_format.decode(data))


def _check_header(header: bytes, file_format: ModuleType) -> None:
    """Raises ValueError unless `header` could be the start of a supported archive."""
    _check_not_boost(header)
    if file_format is _binary:
        # The root's class version is 0, and a nonzero size or type id follows within a few fields.
        is_plausible = header.startswith(bytes(4)) and any(header)
    else:
        text = header.replace(b"\0", b"")  # UTF-16 and UTF-32 pad ASCII with zero bytes.
        is_plausible = b"cereal_class_version" in text or b"n_rows" in text
    if not is_plausible:
        raise ValueError(f"not an mlpack file: its first {HEADER_SIZE} bytes hold no mlpack header")


def _check_not_boost(data: bytes) -> None:
    if _BOOST_SIGNATURE.match(data):
        raise ValueError(
            f"this is a Boost text or binary archive, which is not supported; {_BOOST_REMEDY}"
        )


def _identify_root(archive: TextArchive) -> LayerFile | Network:
    """Identifies the root object by the names of its fields, because its type is not stored."""
    fields = archive.root.fields.keys() - {"cereal_class_version"}
    if fields == _layer.FIELDS:  # A superset would also match a BatchNorm.
        return _layer.read_layer(archive)
    if fields in (_network.FFN_FIELDS, _network.RNN_FIELDS):
        return _network.read_network(archive)
    if "childrenList" in fields:
        raise ValueError(_network.DAG_MESSAGE)
    if fields == _layer.BARE_MLPACK4_FIELDS:
        raise ValueError(_layer.BARE_MLPACK4_MESSAGE)
    raise ValueError(f"neither a LayerNorm, an FFN nor an RNN: it holds {sorted(fields)!s:.200}")
