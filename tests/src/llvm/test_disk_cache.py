"""The directory of compiled functions: its location, its size, and its failures."""

import errno
import os
from unittest.mock import Mock

import pytest

from jax_layernorm._src.llvm import disk_cache

CODE = b"machine code"


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def test_an_entry_is_found_by_its_key(cache_directory):
    disk_cache.write_entry("key", CODE)
    assert disk_cache.read_entry("key") == CODE
    assert disk_cache.read_entry("other key") is None


def test_a_damaged_entry_is_ignored_and_then_replaced(cache_directory):
    disk_cache.write_entry("key", CODE)
    (path,) = list_files(cache_directory)
    for damaged in (path.read_bytes()[:-1], path.read_bytes().replace(b"code", b"coda"), b""):
        path.write_bytes(damaged)
        assert disk_cache.read_entry("key") is None
        disk_cache.write_entry("key", CODE)
        assert disk_cache.read_entry("key") == CODE


def test_an_unwritable_directory_is_not_an_error(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAX_LAYERNORM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    disk_cache.write_entry("key", CODE)
    assert disk_cache.read_entry("key") is None


@pytest.mark.regression
def test_a_failed_rename_leaves_no_file(cache_directory, monkeypatch):
    monkeypatch.setattr(os, "replace", Mock(side_effect=OSError(errno.EIO, "I/O error")))
    disk_cache.write_entry("key", CODE)
    monkeypatch.setattr(os, "replace", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        disk_cache.write_entry("key", CODE)
    assert list_files(cache_directory) == []


@pytest.mark.regression
@pytest.mark.parametrize("code_size", [1000, 1 << 20], ids=["buffered", "unbuffered"])
def test_a_partial_write_leaves_no_file(cache_directory, code_size):
    resource = pytest.importorskip("resource", reason="needs a limit on the size of a file")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, hard_limit))
    try:
        disk_cache.write_entry("key", bytes(code_size))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert list_files(cache_directory) == []


@pytest.mark.regression
@pytest.mark.parametrize("code_size", [10, 8000])
def test_the_size_stays_below_the_limit(cache_directory, monkeypatch, code_size):
    """A small entry occupies a whole block of 4 KiB."""
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 2 << 20)
    for index in range(700):
        disk_cache.write_entry(str(index), bytes(code_size))
    total_bytes = sum(max(path.stat().st_size, 4096) for path in list_files(cache_directory))
    assert disk_cache.MAX_BYTES // 2 < total_bytes <= disk_cache.MAX_BYTES


def test_only_the_oldest_entries_are_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 256 * 3 * 4096)  # three for each subdirectory
    subdirectory = disk_cache._get_entry_path("key").parent
    subdirectory.mkdir()
    names = ["notes.txt", "b.kernel", "d.kernel", "a.kernel", "c.kernel"]
    for modification_time, name in enumerate(names):
        (subdirectory / name).touch()
        os.utime(subdirectory / name, (0, 10**9 + 10 * modification_time))
    disk_cache.write_entry("key", CODE)
    remaining_names = [name for name in names if (subdirectory / name).exists()]
    assert remaining_names == ["notes.txt", "a.kernel", "c.kernel"]
    assert disk_cache.read_entry("key") == CODE


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_new_directories_are_private(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_LAYERNORM_CACHE_DIR", str(tmp_path / "cache"))
    disk_cache.write_entry("key", CODE)
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0, 0, 0]


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("JAX_LAYERNORM_CACHE_DIR", "~/x", ["home/x"]),
        ("JAX_LAYERNORM_CACHE_DIR", "$HOME/x", ["home/x"]),
        ("XDG_CACHE_HOME", "~/x", ["home/x/jax_layernorm"]),
        ("JAX_LAYERNORM_CACHE_DIR", "~no_such_user/x", []),
        ("JAX_LAYERNORM_CACHE_DIR", "$NO_SUCH_VARIABLE/x", []),
    ],
)
def test_the_cache_directory_is_expanded(variable, value, expected, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JAX_LAYERNORM_CACHE_DIR", raising=False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv(variable, value)
    disk_cache.write_entry("key", CODE)
    directories = [path.parents[1].relative_to(tmp_path) for path in list_files(tmp_path)]
    assert [directory.as_posix() for directory in directories] == expected
