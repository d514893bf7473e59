"""Read an mlpack file: select its format, and identify the object that it holds."""

import re
from pathlib import Path
from types import ModuleType

from . import _binary, _json, _layer, _network, _xml
from ._layer import LayerFile
from ._network import Network
from ._record import TextArchive

HEADER_SIZE = 1 << 20
_FORMATS = {".json": _json, ".xml": _xml, ".bin": _binary}
_BOOST_SIGNATURE = re.compile(rb"(22 |\x16\x00+)serialization::archive")
_BOOST_REMEDY = "load it in mlpack 3 and save the layer as .xml"


def get_format(path: Path) -> ModuleType:
    """The module that decodes and encodes files with `path`'s extension."""
    extension = path.suffix.lower()
    if extension in _FORMATS:
        return _FORMATS[extension]
    message = f"unknown extension {path.suffix!r}; use one of {', '.join(_FORMATS)}"
    if extension == ".txt":
        message += f"; if this is a Boost text archive, {_BOOST_REMEDY}"
    raise ValueError(message)


def read_archive(path: Path, file_format: ModuleType) -> LayerFile | Network:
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
    _check_not_boost(header)
    if file_format is _binary:
        # The root's class version is 0, and a nonzero size or type id follows within a few fields.
        is_plausible = header.startswith(bytes(4)) and any(header)
    else:
        text = header.replace(b"\0", b"")  # UTF-16 and UTF-32 pad ASCII with zero bytes
        is_plausible = b"cereal_class_version" in text or b"n_rows" in text
    if not is_plausible:
        raise ValueError(f"not an mlpack file: its first {HEADER_SIZE} bytes hold no mlpack header")


def _check_not_boost(data: bytes) -> None:
    if _BOOST_SIGNATURE.match(data):
        raise ValueError(
            f"this is a Boost text or binary archive, which is not supported; {_BOOST_REMEDY}"
        )


def _identify_root(archive: TextArchive) -> LayerFile | Network:
    fields = archive.root.fields.keys() - {"cereal_class_version"}
    if fields == _layer.FIELDS:  # exactly: a BatchNorm has all of these, and more
        return _layer.from_archive(archive)
    if fields in (_network.FFN_FIELDS, _network.RNN_FIELDS):
        return _network.from_archive(archive)
    if "childrenList" in fields:
        raise ValueError(_network.DAG)
    if fields == _layer.BARE_MLPACK4_FIELDS:
        raise ValueError(_layer.BARE_MLPACK4)
    raise ValueError(f"neither a LayerNorm, an FFN nor an RNN: it holds {sorted(fields)!s:.200}")
