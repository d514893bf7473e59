"""Replace a file's contents all at once or not at all."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def find_replaced_file(path: Path) -> Path | None:
    """The file whose contents `write_atomically(path, ...)` would discard, if there are any.

    Raises if that file must not be replaced, whatever it holds.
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
        if not os.access(target, os.W_OK):  # a rename ignores the file's own permissions
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return target if status.st_size else None


def write_atomically(path: Path, data: bytes) -> None:
    """As with `path.write_bytes`, symbolic links are followed and permission bits are kept."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    with _report_os_errors_as(path):
        try:
            with temporary.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def _report_os_errors_as(path: Path) -> Iterator[None]:
    """Name the caller's path instead of the temporary file or a link's target."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
