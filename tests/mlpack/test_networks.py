"""Binary networks, and the table of layer types behind every format."""

import re
import struct
import tracemalloc

import numpy as np
import pytest
from mlpack_samples import ARCHIVES, NETWORKS

from jax_layernorm import mlpack
from jax_layernorm.mlpack._archive import get_format, read_archive
from jax_layernorm.mlpack._layer_types import LAYER_TYPES, UNKNOWN_TYPE

BINARY = [sample for sample in NETWORKS if sample.endswith(".bin")]


@pytest.fixture
def load_bytes(tmp_path):
    def write_and_load(data):
        (tmp_path / "model.bin").write_bytes(data)
        return mlpack.load_network(tmp_path / "model.bin")

    return write_and_load


def pack_u64(*values):
    return struct.pack(f"<{len(values)}Q", *values)


VERSION = bytes(4)  # a class version of 0
# The record of the base class Layer: two lists of dimensions, and two flags.
BASE = pack_u64(1, 2, 1, 2) + b"\x01\x00"


def pack_pointer(type_id, name=None):
    """Returns the bytes before a layer's base. Pass `name` where a type is first used."""
    if name is None:
        return struct.pack("<IB", type_id, 1)
    name = f"mlpack::{name}<arma::mat>".encode()
    return struct.pack("<IQ", type_id + 2**31, len(name)) + name + b"\x01" + VERSION


def pack_ffn(layers, parameters):
    header = VERSION * 5 + BASE + pack_u64(len(layers)) + VERSION
    weights = pack_u64(len(parameters), 1, 0) + np.asarray(parameters, "<f8").tobytes()
    return header + b"".join(layers) + pack_u64(0, 0, 0) + weights + pack_u64(1, 2)


def pack_layer_norm(*type_id_and_name):
    return pack_pointer(*type_id_and_name) + BASE + pack_u64(2) + struct.pack("<d", 0.5)


def test_the_table_has_the_fields_that_mlpack_writes():
    renamed = {"BatchNorm": {"size": "inputUnits"}}
    seen_kinds = set()
    for path in (ARCHIVES / sample for sample in NETWORKS if sample not in BINARY):
        for kind, layer in read_archive(path, get_format(path)).layers:
            names = [renamed.get(kind, {}).get(name, name) for name in layer.fields]
            names = [name for name in names if name != "cereal_class_version"]
            assert names == [name for name, _ in LAYER_TYPES[kind].fields], kind
            seen_kinds.add(kind)
    for kind, layer_type in LAYER_TYPES.items():
        has_weights = layer_type.count_weights is not UNKNOWN_TYPE.count_weights
        assert kind in seen_kinds or not has_weights, kind


def test_every_type_with_fields_is_in_a_binary_sample():
    names = b"".join((ARCHIVES / sample).read_bytes() for sample in BINARY).decode("latin-1")
    missing = {
        kind
        for kind in LAYER_TYPES.keys() - {"Layer", "RecurrentLayer"}
        if len(LAYER_TYPES[kind].fields) > 1 and not re.search(f"mlpack::{kind}(Type)?<", names)
    }
    assert missing == {"Scale"}  # test_load.py derives a sample of it.


@pytest.mark.parametrize(
    ("sample", "old", "new", "cause"),
    [
        ("v47_ffn.bin", b"::Linear<", b"::Lineal<", "not understood: Lineal;"),
        ("v45_rnn_lstm.bin", b"::LSTMType<", b"::LSTXType<", "not understood: LSTX;"),
        ("v47_ffn.bin", b"mlpack::Linear<", b"theirs::Linear<", "not understood: theirs::Linear<"),
        ("v47_ffn.bin", b"mat>\x01", b"mat>\x00", "damaged: no layer starts"),
        ("v47_ffn.bin", b"\x02\x00\x00\x80", b"\x03\x00\x00\x80", "damaged: no layer starts"),
        ("v47_ffn_mixed.bin", b"\x07" + bytes(11) + b"\x01", bytes(12) + b"\x01", "one column"),
        ("v47_ffn.bin", b"mat>\x01\x00", b"mat>\x01\x01", "class version is 1"),
    ],
)
def test_the_damage_is_named(load_bytes, sample, old, new, cause):
    with pytest.raises(ValueError, match=rf"model\.bin: .*{cause}"):
        load_bytes((ARCHIVES / sample).read_bytes().replace(old, new))


def test_a_programs_own_activation_may_come_first(load_bytes):
    activation = pack_pointer(1, "Cubic").replace(b"mlpack", b"theirs") + BASE
    (layer,) = load_bytes(pack_ffn([activation, pack_layer_norm(2, "LayerNorm")], [1, 2, 3, 4]))
    assert (mlpack.to_weights(layer.params).tolist(), layer.epsilon) == ([1, 2, 3, 4], 0.5)


@pytest.mark.parametrize("count", [3, 5])
def test_weight_counts_must_add_up(load_bytes, count):
    with pytest.raises(ValueError, match=f"account for 4 weights, but parameters has {count}$"):
        load_bytes(pack_ffn([pack_layer_norm(1, "LayerNorm")], range(count)))


def test_single_precision_spelled_out(load_bytes):
    data = (ARCHIVES / "v47_rnn_float.bin").read_bytes()
    expected = mlpack.to_weights(load_bytes(data)[-1].params)
    for name in re.findall(rb"mlpack::\w+<arma::fmat>", data):
        spelled = name.replace(b"fmat", b"Mat<float>")
        data = data.replace(pack_u64(len(name)) + name, pack_u64(len(spelled)) + spelled)
    assert b"fmat" not in data
    np.testing.assert_array_equal(mlpack.to_weights(load_bytes(data)[-1].params), expected)


def test_a_long_name_is_not_copied_for_each_layer(load_bytes):
    name = pack_pointer(2, "a" * 10**5)
    data = pack_ffn(
        [pack_layer_norm(1, "LayerNorm"), name + BASE, *[pack_pointer(2) + BASE] * 200], range(4)
    )
    tracemalloc.start()
    try:
        assert len(load_bytes(data)) == 1
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_a_network_without_norms_gives_none(load_bytes):
    assert load_bytes(pack_ffn([pack_pointer(1, "PReLU") + BASE + bytes(8)], [0.25])) == []


def test_a_signalling_nan_in_single_precision_does_not_warn(load_bytes, recwarn):
    data = (ARCHIVES / "v47_rnn_float.bin").read_bytes()
    assert np.isnan(
        load_bytes(data[:-20] + b"\x01\x00\x80\x7f" + data[-16:])[-1].params["bias"][-1]
    )
    assert not recwarn


@pytest.mark.parametrize("depth", [39, 40, 10_000])
def test_nesting_is_limited(load_bytes, depth):
    opening = pack_pointer(1, "MultiLayer")[:-4] + BASE + pack_u64(1)
    opening += (pack_pointer(1) + BASE + pack_u64(1)) * (depth - 1)
    data = pack_ffn(
        [opening + pack_layer_norm(2, "LayerNorm") + pack_u64(0, 0, 0) * depth], [1, 2, 3, 4]
    )
    if depth < 40:
        assert len(load_bytes(data)) == 1
    else:
        with pytest.raises(ValueError, match="too deep"):
            load_bytes(data)


def test_layers_in_sequence_are_not_nested(load_bytes):
    layers = load_bytes(
        pack_ffn([pack_layer_norm(1, "LayerNorm"), *[pack_layer_norm(1)] * 499], range(2000))
    )
    assert [layer.params["bias"][-1] for layer in layers] == list(range(3, 2000, 4))


def test_a_large_network_is_not_copied_or_retained(tmp_path):
    linear = pack_pointer(1, "Linear") + BASE + pack_u64(999, 1000) + VERSION
    (tmp_path / "a.bin").write_bytes(
        pack_ffn([linear, pack_layer_norm(2, "LayerNorm")], np.arange(10**6 + 4))
    )
    tracemalloc.start()
    try:
        (layer,) = mlpack.load_network(tmp_path / "a.bin")
        retained, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert layer.params["bias"].tolist() == [10**6 + 2, 10**6 + 3]
    assert retained < 10**6 and peak < 10**7


@pytest.mark.parametrize("claimed_size", [10**8, 2**64 - 1])
def test_no_claimed_size_allocates(load_bytes, claimed_size):
    data = pack_ffn(
        [pack_pointer(1, "Add") + BASE + pack_u64(1, 1, 1, 0, 0), pack_layer_norm(2, "LayerNorm")],
        range(5),
    )
    refusal_count = 0
    tracemalloc.start()
    try:
        for offset in range(len(data) - 7):
            try:
                load_bytes(data[:offset] + pack_u64(claimed_size) + data[offset + 8 :])
            except ValueError:
                refusal_count += 1
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10**6 and refusal_count > 100


@pytest.mark.parametrize("sample", BINARY)
def test_the_file_must_end_where_its_records_do(load_bytes, sample):
    data = (ARCHIVES / sample).read_bytes()
    with pytest.raises(ValueError, match=r"has 1 trailing bytes$"):
        load_bytes(data + b"\0")
    for length in [len(data) - 1, *np.random.default_rng(0).integers(1, len(data), 25)]:
        with pytest.raises(ValueError, match=r"model\.bin: .*(truncated|nor a whole FFN)"):
            load_bytes(data[:length])


@pytest.mark.parametrize("sample", BINARY)
def test_a_changed_byte_is_refused_or_changes_one_value_at_most(load_bytes, sample):
    def load_values(data):
        layers = load_bytes(data)
        return np.concatenate(
            [[*mlpack.to_weights(layer.params), layer.epsilon] for layer in layers]
        )

    data = (ARCHIVES / sample).read_bytes()
    rng = np.random.default_rng(0)
    expected = load_values(data)
    for offset in rng.integers(len(data), size=60):
        try:
            actual = load_values(data[:offset] + rng.bytes(1) + data[offset + 1 :])
        except ValueError as error:
            assert "model.bin: " in str(error)
        else:
            assert np.count_nonzero(actual != expected) <= 1
