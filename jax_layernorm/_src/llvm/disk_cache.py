"""Stores object code on disk, so that later processes need not compile it again.

An entry is one file, which holds a checksum and then the code. The cache only saves time, so a
missing, damaged or unwritable entry is not an error. Processes may share the directory without
locks, because an entry appears through an atomic rename.

Entries are spread over 256 subdirectories, each with an equal share of `MAX_BYTES`. A write
therefore enforces the limit by listing one subdirectory, not the whole cache.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

MAX_BYTES = 64 << 20
_SUBDIRECTORY_COUNT = 256  # A subdirectory's name is two hexadecimal digits.
_BLOCK_BYTES = 4096  # Most file systems allocate at least this much for a file.
_CHECKSUM_BYTES = 32
_SUFFIX = ".kernel"  # Eviction deletes no file without this suffix.


def read_entry(key: str) -> bytes | None:
    """Returns the code that is stored for `key`, or None if it is missing or damaged."""
    try:
        entry = _get_entry_path(key).read_bytes()
    except OSError:
        return None
    code = entry[_CHECKSUM_BYTES:]
    return code if entry[:_CHECKSUM_BYTES] == hashlib.sha256(code).digest() else None


def write_entry(key: str, code: bytes) -> None:
    """Stores `code` for `key`, which may be of any length, if the directory is writable."""
    with contextlib.suppress(OSError):
        path = _get_entry_path(key)
        subdirectory = path.parent
        for directory in (subdirectory.parent, subdirectory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The temporary file is deleted if the `with` block fails. It has an entry's suffix, so
        # that it is evicted eventually if the process is killed.
        with tempfile.NamedTemporaryFile(
            dir=subdirectory, suffix=_SUFFIX, delete_on_close=False
        ) as file:
            file.write(hashlib.sha256(code).digest() + code)
            file.close()
            os.replace(file.name, path)
        _evict_oldest_entries(subdirectory)


def _evict_oldest_entries(subdirectory: Path) -> None:
    """Keeps the most recently written entries that fit in `subdirectory`'s share of `MAX_BYTES`.

    Reading an entry does not change its modification time, so it does not delay its eviction.
    """
    statuses = {}
    for path in subdirectory.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # Another process may have removed it.
            statuses[path] = path.stat()
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime_ns, reverse=True):
        total_bytes += max(statuses[path].st_size, _BLOCK_BYTES)
        if total_bytes > MAX_BYTES // _SUBDIRECTORY_COUNT:
            path.unlink(missing_ok=True)


def _get_entry_path(key: str) -> Path:
    digest = hashlib.sha256(key.encode()).hexdigest()
    return _get_cache_directory() / digest[:2] / (digest[2:32] + _SUFFIX)


def _get_cache_directory() -> Path:
    """Returns the directory that the environment selects, with `~` and `$NAME` expanded.

    The expansion is done here because a value from a Dockerfile or a .env file passes through no
    shell.

    Raises:
        FileNotFoundError: A leading `~` or `$NAME` cannot be expanded.
    """
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax_layernorm")
    setting = os.environ.get("JAX_LAYERNORM_CACHE_DIR") or default
    directory = os.path.expanduser(os.path.expandvars(setting))
    if directory.startswith(("~", "$")):
        raise FileNotFoundError(f"Cannot expand the cache directory {setting!r}.")
    return Path(directory)
