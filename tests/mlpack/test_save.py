"""Writing files for mlpack."""

import errno
import json
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mlpack_samples import ARCHIVES

from jax_layernorm import mlpack

PARAMS = {"scale": [1.5, 2.0], "bias": [-0.25, 0.0]}
EXISTING_LAYER = (ARCHIVES / "pre4_layer.bin").read_bytes()
every_format = pytest.mark.parametrize("file_name", ["a.json", "a.xml", "a.bin"])


def get_bits(params):
    return [np.asarray(params[key], np.float64).tobytes() for key in ("scale", "bias")]


def read_resaved_and_original(sample, directory):
    layer = mlpack.load(ARCHIVES / sample)
    mlpack.save(directory / sample, layer.params, layer.epsilon)
    return (directory / sample).read_bytes(), (ARCHIVES / sample).read_bytes()


@pytest.mark.parametrize("sample", ["pre4_layer.bin", "pre4_layer.xml"])
def test_binary_and_xml_equal_mlpacks_byte_for_byte(tmp_path, sample):
    actual, expected = read_resaved_and_original(sample, tmp_path)
    assert actual == expected


def test_json_has_mlpacks_keys_order_quoting_and_values(tmp_path):
    actual, expected = read_resaved_and_original("pre4_layer.json", tmp_path)
    assert json.loads(actual, object_pairs_hook=list) == json.loads(
        expected, object_pairs_hook=list
    )


@every_format
@pytest.mark.parametrize("size", [1, 2, 7, 5000])
def test_random_bit_patterns_round_trip(tmp_path, file_name, size):
    rng = np.random.default_rng(size)
    weights = np.frombuffer(rng.bytes(16 * size))
    params = mlpack.from_weights(np.where(np.isnan(weights), 0.0, weights))
    epsilon = 10 ** rng.uniform(-300, 0)
    mlpack.save(tmp_path / file_name, params, epsilon)
    layer = mlpack.load(tmp_path / file_name)
    assert (get_bits(layer.params), layer.epsilon) == (get_bits(params), epsilon)


@every_format
def test_special_values_round_trip(tmp_path, file_name):
    params = {"scale": [np.nan, np.inf, -np.inf], "bias": [-0.0, 5e-324, np.finfo(float).max]}
    mlpack.save(tmp_path / file_name, params, epsilon=0)
    layer = mlpack.load(tmp_path / file_name)
    assert (get_bits(layer.params), layer.epsilon) == (get_bits(params), 0)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32])
def test_jax_arrays_are_widened_exactly(tmp_path, dtype):
    params = {"scale": jnp.array([1.1, 300.7], dtype), "bias": jnp.array([0.1, -7], dtype)}
    mlpack.save(tmp_path / "a.json", params, jnp.float32(1e-5))
    layer = mlpack.load(tmp_path / "a.json")
    assert (get_bits(layer.params), layer.epsilon) == (get_bits(params), float(np.float32(1e-5)))


@pytest.mark.parametrize("x64", [False, True])
def test_jax_precision_does_not_matter(tmp_path, x64):
    params = {"scale": [0.1], "bias": [1e-300]}
    with jax.enable_x64(x64):
        mlpack.save(tmp_path / "a.bin", params)
        layer = mlpack.load(tmp_path / "a.bin")
    assert (get_bits(layer.params), layer.epsilon) == (get_bits(params), 1e-8)


@pytest.mark.parametrize("name", ['a": {}, "b', "back\\slash\n", "層", "<&>", ""])
def test_json_carries_any_name(tmp_path, name):
    mlpack.save(tmp_path / "a.json", PARAMS, name=name)
    assert list(json.loads((tmp_path / "a.json").read_bytes())) == [name]
    assert get_bits(mlpack.load(tmp_path / "a.json").params) == get_bits(PARAMS)


@pytest.mark.parametrize("name", ["block_1.norm-a", "層", "cereal", "elem"])
def test_xml_carries_element_names(tmp_path, name):
    mlpack.save(tmp_path / "a.XML", PARAMS, name=name)
    assert f"\t<{name}>".encode() in (tmp_path / "a.XML").read_bytes()
    assert get_bits(mlpack.load(tmp_path / "a.XML").params) == get_bits(PARAMS)


@pytest.mark.parametrize(
    ("file_name", "arguments", "cause"),
    [
        ("a.txt", {}, "unknown extension '.txt'"),
        ("a.bin", {"params": {"scale": [1.0]}}, "exactly 'scale' and 'bias'"),
        *[("a.bin", {"epsilon": bad}, "epsilon must") for bad in (-1, np.nan, np.inf, "1", [1, 2])],
        ("a.json", {"name": 1}, "name must be a string"),
        ("a.json", {"name": "\ud800"}, "surrogates not allowed"),
        *[
            ("a.xml", {"name": bad}, "XML cannot carry the name")
            for bad in (
                "",
                "1st",
                "my layer",
                "a ",
                'a b="c"',
                "a/><b",
                "!-- --><a",
                "x²",
                "\ud800",
            )
        ],
    ],
)
def test_bad_arguments_leave_the_file_unchanged(tmp_path, file_name, arguments, cause):
    path = tmp_path / file_name
    original = (ARCHIVES / f"pre4_layer{path.suffix.replace('txt', 'bin')}").read_bytes()
    path.write_bytes(original)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{cause}"):
        mlpack.save(path, **{"params": PARAMS, **arguments})
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: original}


def assert_not_replaced(path, cause):
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    message = f"^{re.escape(str(path))}: refusing to replace .* not a single LayerNorm: .*{cause}"
    with pytest.raises(ValueError, match=message):
        mlpack.save(path, PARAMS)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        *[(f"v47_ffn.{extension}", "it is a network") for extension in ("bin", "json", "xml")],
        ("v47_rnn_lstm.bin", "it is a network"),
        ("v47_rnn_float.xml", "it is a network"),
        ("v47_ffn_never_reset.json", "it is a network"),
        ("v47_dag.bin", "DAGNetwork"),
        ("v47_layer.xml", "bare mlpack 4 layer"),
        ("boost342_layer.bin", "Boost"),
        ("pre4_layer.expected.json", "holds one object"),
    ],
)
@pytest.mark.parametrize("is_link", [False, True])
def test_other_objects_are_not_replaced(tmp_path, sample, cause, is_link):
    path = tmp_path / sample
    if is_link:
        path.symlink_to("blob")
    path.write_bytes((ARCHIVES / sample).read_bytes())
    assert_not_replaced(path, cause)


@pytest.mark.parametrize(
    ("extension", "edit", "cause"),
    [
        ("json", lambda data: data.replace(b'"layer"', b'"notes": "", "layer"'), "one object"),
        ("json", lambda data: data.replace(b'"layer"', b'"layer": {}, "layer"'), "found 2"),
        ("json", lambda data: data.replace(b'"eps"', b'"momentum": 1, "eps"'), "momentum"),
        ("json", lambda data: b"[" + data + b"]", "a list"),
        ("json", lambda data: EXISTING_LAYER, "damaged"),
        ("json", lambda data: b"\n", "damaged"),
        ("xml", lambda data: data.replace(b"<cereal>", b"<cereal><a>1</a>"), "one object"),
        ("xml", lambda data: data[:-20], "truncated"),
        ("bin", lambda data: data * 2, "trailing bytes"),
        ("bin", lambda data: b"notes", "neither"),
    ],
)
def test_a_file_with_more_or_less_than_a_layer_is_not_replaced(tmp_path, extension, edit, cause):
    path = tmp_path / f"pre4_layer.{extension}"
    path.write_bytes(edit((ARCHIVES / path.name).read_bytes()))
    assert_not_replaced(path, cause)


@pytest.mark.skipif(
    os.name != "posix", reason="Windows resolves '..' without checking the directory"
)
def test_the_file_that_is_checked_is_the_one_that_would_be_written(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"notes")
    with pytest.raises(ValueError, match="refusing to replace"):
        mlpack.save(tmp_path / "missing" / ".." / "a.bin", PARAMS)
    assert (tmp_path / "a.bin").read_bytes() == b"notes"


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_only_regular_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe.bin")
    (tmp_path / "directory.bin").mkdir()
    (tmp_path / "loop.bin").symlink_to("loop.bin")
    before = {path: path.lstat().st_mode for path in tmp_path.iterdir()}
    for name, error in (("pipe", ValueError), ("directory", IsADirectoryError), ("loop", OSError)):
        with pytest.raises(error, match=rf"{name}\.bin"):
            mlpack.save(tmp_path / f"{name}.bin", PARAMS)
    assert {path: path.lstat().st_mode for path in tmp_path.iterdir()} == before


def test_an_unreadable_file_is_not_replaced(tmp_path, monkeypatch):
    def deny_access(path):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    (tmp_path / "a.bin").write_bytes(EXISTING_LAYER)
    with monkeypatch.context() as patch, pytest.raises(PermissionError, match=r"a\.bin"):
        patch.setattr(Path, "read_bytes", deny_access)  # chmod does not stop root
        mlpack.save(tmp_path / "a.bin", PARAMS)
    assert (tmp_path / "a.bin").read_bytes() == EXISTING_LAYER


@pytest.mark.parametrize("edit", [bytes, lambda data: data.replace(b"\n", b"\r\n")])
def test_a_boost_layer_is_not_replaced(tmp_path, edit):
    path = tmp_path / "a.xml"
    original = edit((ARCHIVES / "boost342_layer.xml").read_bytes())
    path.write_bytes(original)
    with pytest.raises(ValueError, match=r"a\.xml: refusing to replace a Boost archive"):
        mlpack.save(path, PARAMS)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: original}


@every_format
@pytest.mark.parametrize("stored", [1e-5, 0.0])
def test_the_files_epsilon_is_kept_unless_one_is_passed(tmp_path, file_name, stored):
    path = tmp_path / file_name
    mlpack.save(path, PARAMS, epsilon=stored)
    mlpack.save(path, {"scale": [3.0], "bias": [4.0]})
    assert mlpack.load(path).epsilon == stored
    for epsilon in (1e-8, 0.0):
        mlpack.save(path, PARAMS, epsilon)
        assert mlpack.load(path).epsilon == epsilon


@pytest.mark.parametrize("file_name", ["a.json", "a.xml"])
def test_the_files_name_is_kept_unless_one_is_passed(tmp_path, file_name):
    path = tmp_path / file_name
    mlpack.save(path, PARAMS, name="encoder_norm")
    original = path.read_bytes()
    mlpack.save(path, PARAMS)
    assert path.read_bytes() == original
    mlpack.save(path, PARAMS, name="layer")
    assert path.read_bytes() == original.replace(b"encoder_norm", b"layer")


@pytest.mark.parametrize("sample", ["pre4_layer.bin", "pre4_layer.json", "pre4_layer.xml"])
@pytest.mark.parametrize("is_empty", [False, True])
def test_a_layer_or_an_empty_file_is_replaced(tmp_path, sample, is_empty):
    (tmp_path / sample).write_bytes(b"" if is_empty else (ARCHIVES / sample).read_bytes())
    mlpack.save(tmp_path / sample, PARAMS)
    assert get_bits(mlpack.load(tmp_path / sample).params) == get_bits(PARAMS)
    assert mlpack.load(tmp_path / sample).epsilon == (1e-8 if is_empty else 1e-5)


def test_weights_with_the_bytes_of_a_network_are_still_a_layer(tmp_path):
    network = (ARCHIVES / "v47_ffn.bin").read_bytes()
    params = mlpack.from_weights(np.frombuffer(network[: len(network) // 16 * 16]))
    for _ in range(2):
        mlpack.save(tmp_path / "a.bin", params)
    assert get_bits(mlpack.load(tmp_path / "a.bin").params) == get_bits(params)


def test_a_full_disk_leaves_the_file_unchanged(tmp_path, monkeypatch):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "a.bin"
    path.write_bytes(EXISTING_LAYER)
    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(OSError, match=r"No space.*a\.bin"):
        mlpack.save(path, PARAMS)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: EXISTING_LAYER}


def test_a_write_protected_file_is_not_replaced(tmp_path, monkeypatch):
    path = tmp_path / "a.bin"
    path.write_bytes(EXISTING_LAYER)
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # chmod does not stop root
    with pytest.raises(PermissionError, match=r"a\.bin"):
        mlpack.save(path, PARAMS)
    assert path.read_bytes() == EXISTING_LAYER


def test_a_missing_directory_is_reported_with_the_callers_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing.*a\.bin"):
        mlpack.save(tmp_path / "missing" / "a.bin", PARAMS)


def test_links_and_permissions_survive(tmp_path):
    target = tmp_path / "blob"
    link = tmp_path / "latest.bin"
    target.write_bytes(EXISTING_LAYER)
    target.chmod(0o640)
    expected_mode = target.stat().st_mode  # Windows keeps only some of those bits.
    link.symlink_to(target.name)
    mlpack.save(link, PARAMS)
    assert link.is_symlink()
    assert target.stat().st_mode == expected_mode
    assert get_bits(mlpack.load(link).params) == get_bits(PARAMS)


def test_a_new_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    mlpack.save(tmp_path / "a.bin", PARAMS)
    assert (tmp_path / "a.bin").stat().st_mode == (tmp_path / "usual").stat().st_mode
