"""A file that is replaced keeps who may read and write it."""

import errno
import os
import shutil
import stat
import struct

import pytest
from mlpack_samples import ARCHIVES

from jax_layernorm import mlpack

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs owners and groups")

OTHER_USER = 12345
OTHER_GROUP = 23456


@pytest.fixture(params=["pre4_layer.bin", "v47_ffn.bin"])
def path(request, tmp_path):
    """A copy of a layer file for `save`, or of a network file for `update_network`."""
    shutil.copyfile(ARCHIVES / request.param, tmp_path / request.param)
    return tmp_path / request.param


def replace_file(path):
    original = path.read_bytes()
    if path.name.startswith("pre4"):
        mlpack.save(path, {"scale": [2.0], "bias": [3.0]})
    else:
        layer_params = [layer.params for layer in mlpack.load_network(path)]
        layer_params[0]["scale"] += 1
        mlpack.update_network(path, path, layer_params)
    assert path.read_bytes() != original


def assign_to_other_user(path):
    if os.geteuid() != 0:
        pytest.skip("only root can create another user's file")
    os.chown(path, OTHER_USER, OTHER_GROUP)
    path.chmod(0o660)


def get_permissions(path):
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


@pytest.mark.regression
def test_the_owner_and_the_group_are_kept(path):
    assign_to_other_user(path)
    replace_file(path)
    assert get_permissions(path) == (OTHER_USER, OTHER_GROUP, 0o660)


def test_a_group_member_keeps_the_group_and_becomes_the_owner(path, monkeypatch):
    assign_to_other_user(path)
    chown = os.chown

    def chown_as_group_member(path, user, group):
        if user != -1:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        chown(path, user, group)

    monkeypatch.setattr(os, "chown", chown_as_group_member)
    replace_file(path)
    assert get_permissions(path) == (os.geteuid(), OTHER_GROUP, 0o660)


@pytest.mark.parametrize("error_code", [errno.EPERM, errno.EINVAL])
def test_the_file_is_written_even_if_no_owner_can_be_assigned(path, error_code, monkeypatch):
    """EINVAL is the error in a container that does not map the file's owner."""

    def refuse_chown(*arguments):
        raise OSError(error_code, os.strerror(error_code))

    path.chmod(0o604)
    monkeypatch.setattr(os, "chown", refuse_chown)
    replace_file(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o604


@pytest.mark.regression
def test_the_access_control_list_is_kept(path):
    attribute = "system.posix_acl_access"
    no_id = 2**32 - 1
    # Each entry is (tag, permission bits, id), for the owner, a user, the group, the mask, others.
    entries = [(1, 6, no_id), (2, 4, OTHER_USER), (4, 0, no_id), (16, 4, no_id), (32, 0, no_id)]
    expected = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(path, attribute, expected)
    except (AttributeError, OSError):
        pytest.skip("needs Linux's access control lists")
    replace_file(path)
    assert os.getxattr(path, attribute) == expected


def test_the_modification_time_advances(path):
    os.utime(path, (10**9, 10**9))
    replace_file(path)
    assert path.stat().st_mtime > 10**9
