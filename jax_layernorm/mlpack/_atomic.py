"""Replaces a file atomically, by writing a temporary file and renaming it."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def find_replaced_file(path: Path) -> Path | None:
    """Returns the file whose contents `write_atomically(path, ...)` would discard.

    Returns:
        The file, with symbolic links resolved, or None if it is missing or empty.

    Raises:
        OSError: `path` is a directory or is write-protected.
        ValueError: `path` is a device, a pipe or a socket.
    """
    target = Path(os.path.realpath(path))
    with _report_os_errors_as(path):
        try:
            status = target.stat()
        except FileNotFoundError:
            return None
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("refusing to replace a device, pipe or socket")
        if not os.access(target, os.W_OK):  # A rename ignores the file's own permissions.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return target if status.st_size else None


def write_atomically(path: Path, data: bytes) -> None:
    """Writes `data` to `path`, or leaves `path` unchanged if any step fails.

    As with `path.write_bytes`, symbolic links are followed and an existing file keeps its
    permissions. It also keeps its owner and its group, if this process may assign them.
    """
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    with _report_os_errors_as(path):
        try:
            with temporary.open("xb") as file:
                if target.exists():
                    _copy_permissions(target, temporary)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copies the mode, Linux's access control list and, where allowed, the group and the owner."""
    # `copystat` copies the extended attributes, which include the access control list.
    shutil.copystat(source, destination)
    if os.name != "posix":
        return
    status = source.stat()
    # These are separate calls, because a member of a group may assign that group to a file, but
    # only root may assign an owner.
    with suppress(OSError):
        os.chown(destination, -1, status.st_gid)
    with suppress(OSError):
        os.chown(destination, status.st_uid, -1)


@contextmanager
def _report_os_errors_as(path: Path) -> Iterator[None]:
    """Makes an OSError name `path`, instead of the temporary file or a link's target."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
