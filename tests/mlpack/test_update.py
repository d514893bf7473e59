"""Writing LayerNorm weights back into a network file."""

import codecs
import errno
import json
import os
import re
import shutil
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest
from mlpack_samples import ARCHIVES, NETWORKS

from jax_layernorm import mlpack

SINGLE_PRECISION = [sample for sample in NETWORKS if "float" in sample]
every_format = pytest.mark.parametrize("sample", ["v47_ffn.bin", "v47_ffn.json", "v47_ffn.xml"])


@pytest.fixture
def source(tmp_path, sample):
    return Path(shutil.copy(ARCHIVES / sample, tmp_path / sample))


@pytest.fixture
def destination(source):
    return source.with_stem("tuned")


def load_params(path):
    return [layer.params for layer in mlpack.load_network(path)]


def draw_params(path, seed=0):
    """Returns random weights for the network at `path`, which float32 represents exactly."""
    rng = np.random.default_rng(seed)
    sizes = [params["scale"].size for params in load_params(path)]
    return [mlpack.from_weights(rng.standard_normal(2 * size, np.float32)) for size in sizes]


def flatten_params(layer_params):
    return np.concatenate([mlpack.to_weights(params) for params in layer_params])


def assert_holds(path, layer_params):
    assert flatten_params(load_params(path)).tobytes() == flatten_params(layer_params).tobytes()


def assert_refused(source, destination, layer_params, message, error_type=ValueError):
    before = {path: path.read_bytes() for path in source.parent.iterdir()}
    with pytest.raises(error_type, match=message):
        mlpack.update_network(source, destination, layer_params)
    assert {path: path.read_bytes() for path in source.parent.iterdir()} == before


@pytest.mark.parametrize("sample", NETWORKS)
def test_only_the_layer_norm_weights_change(source, destination):
    layer_params = draw_params(source)
    mlpack.update_network(source, destination, layer_params)
    assert_holds(destination, layer_params)
    original = (ARCHIVES / source.name).read_bytes()
    assert source.read_bytes() == original
    if source.suffix == ".bin":
        mlpack.update_network(destination, destination, load_params(source))
        assert destination.read_bytes() == original
    else:
        line_pairs = zip(original.split(b"\n"), destination.read_bytes().split(b"\n"), strict=True)
        changed = [(old, new) for old, new in line_pairs if old != new]
        assert len(changed) == flatten_params(layer_params).size
        for old, new in changed:
            assert re.sub(rb"-?\d[\d.e+-]*", b"", old) == re.sub(rb"-?\d[\d.e+-]*", b"", new)


@pytest.mark.parametrize("sample", NETWORKS)
def test_the_original_weights_reproduce_the_file(source, destination):
    mlpack.update_network(source, destination, load_params(source))
    assert destination.read_bytes() == source.read_bytes()


@every_format
def test_the_weights_are_at_the_offsets_that_mlpack_reported(source, destination):
    recorded = json.loads((ARCHIVES / "v47_ffn.expected.json").read_bytes())
    expected = np.array(recorded["parameters"])
    layer_params = draw_params(source)
    for norm, params in zip(recorded["layer_norms"], layer_params, strict=True):
        expected[norm["offset"] :][: 2 * norm["size"]] = [*params["scale"], *params["bias"]]
    mlpack.update_network(source, destination, layer_params)
    data = destination.read_bytes()
    if source.suffix == ".bin":
        actual = np.frombuffer(data[-16 - expected.nbytes : -16])
    elif source.suffix == ".xml":
        actual = [float(entry.text) for entry in ElementTree.fromstring(data).iter("elem")]
    else:
        actual = [float(entry) for entry in re.findall(rb'"elem": ([^,\s]+)', data)]
    np.testing.assert_array_equal(actual, expected)


@every_format
@pytest.mark.parametrize("seed", range(5))
def test_any_bit_pattern_round_trips(source, seed):
    rng = np.random.default_rng(seed)
    layer_params = load_params(source)
    for params in layer_params:
        values = np.frombuffer(rng.bytes(params["scale"].nbytes))
        params["scale"] = np.where(np.isnan(values), 0.0, values)
    layer_params[0]["bias"] = rng.permutation([np.nan, np.inf, -np.inf, -0.0, 5e-324, 1e22])
    mlpack.update_network(source, source, layer_params)
    assert_holds(source, layer_params)
    mlpack.update_network(source, source, draw_params(source))
    assert_holds(source, draw_params(source))


@every_format
def test_jax_arrays_from_a_generator(source):
    layer_params = [
        {name: jnp.asarray(value, jnp.bfloat16) for name, value in params.items()}
        for params in draw_params(source)
    ]
    mlpack.update_network(str(source), str(source), iter(layer_params))
    assert_holds(source, layer_params)


@pytest.mark.parametrize("sample", SINGLE_PRECISION)
def test_single_precision_rounds_and_refuses_overflow(source):
    layer_params = load_params(source)
    layer_params[-1]["bias"][:2] = [0.1, -np.inf]
    mlpack.update_network(source, source, layer_params)
    assert load_params(source)[-1]["bias"][:2].tolist() == [float(np.float32(0.1)), -np.inf]
    layer_params[0]["scale"][0] = 1e39
    assert_refused(source, source, layer_params, r"layer_params\[0\] holds 1e\+39.*float32")


@pytest.mark.parametrize("sample", ["v47_rnn_float.bin"])
def test_a_signalling_nan_keeps_its_bits(source, destination):
    data = source.read_bytes()
    source.write_bytes(data[:-20] + b"\x01\x00\x80\x7f" + data[-16:])
    mlpack.update_network(source, destination, load_params(source))
    assert destination.read_bytes() == source.read_bytes()


def encode_as(encoding):
    return lambda data: data.decode().replace("utf-8", "utf-16").encode(encoding)


@pytest.mark.parametrize("sample", ["v47_ffn_mixed.json", "v47_rnn_float.xml"])
@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda data: data.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(lambda data: codecs.BOM_UTF8 + data, id="byte-order mark"),
        pytest.param(lambda data: re.sub(rb"\n\s*", b"", data), id="one line"),
        pytest.param(lambda data: data.replace(b'": ', b'"\n\t:\n\t'), id="split members"),
        pytest.param(lambda data: data.replace(b"model", "réseau層".encode()), id="root name"),
        pytest.param(lambda data: data.replace(b"model", b"parameters"), id="field as root name"),
        pytest.param(encode_as("utf-16"), id="utf-16"),
        pytest.param(encode_as("utf-16-be"), id="utf-16-be"),
    ],
)
def test_a_resaved_file_gives_the_resaved_result(source, destination, edit):
    layer_params = draw_params(source)
    mlpack.update_network(source, destination, layer_params)
    expected = edit(destination.read_bytes())
    source.write_bytes(edit(source.read_bytes()))
    mlpack.update_network(source, destination, layer_params)
    assert destination.read_bytes() == expected


@pytest.mark.parametrize(
    ("sample", "pattern", "replacement"),
    [
        ("v47_ffn.json", rb'"elem": ([^,\s]+)', rb'"elem": "\1"'),
        ("v47_ffn.json", rb'"elem"', rb'"\\u0065lem"'),
        ("v47_ffn.json", rb'"model"', rb'"{[\\"parameters\\": {\\\\"'),
        ("v47_ffn.json", rb'"reduction"', rb'"a": ["}", {"parameters": {"elem": 1}}], "reduction"'),
        ("v47_ffn.xml", rb"<elem>(.*)</elem>", rb'<elem type="a>b">\n  \1\n</elem >'),
        ("v47_ffn.xml", rb"<elem>(.*)</elem>", rb"<elem><![CDATA[\1]]></elem>"),
        ("v47_ffn.xml", rb"<parameters>", rb"<parameters><!-- <elem>1</elem> -->"),
        ("v47_ffn.xml", rb"<reduction>", rb"<parameters><elem>1</elem></parameters><reduction>"),
        ("v47_ffn.xml", rb'utf-8"\?>', b'iso-8859-1"?><!-- \xe9 -->'),
    ],
)
def test_other_spellings_of_the_same_content(source, pattern, replacement):
    data, match_count = re.subn(pattern, replacement, source.read_bytes())
    assert match_count
    source.write_bytes(data)
    layer_params = draw_params(source)
    mlpack.update_network(source, source, layer_params)
    assert_holds(source, layer_params)


@pytest.mark.parametrize("sample", ["v47_ffn.json"])
def test_a_network_without_layer_norms_is_copied(source, destination):
    text = source.read_text().replace("LayerNorm", "BatchNorm")  # also has 2 * size weights
    source.write_text(text)
    mlpack.update_network(source, destination, [])
    assert destination.read_text() == text


@every_format
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda params: params[:1], r"2 LayerNorm\(s\), but layer_params has 1"),
        (lambda params: params * 2, r"2 LayerNorm\(s\), but layer_params has 4"),
        (lambda params: params[::-1], r"layer_params\[0\] has size 3, .* has size 6"),
        (lambda params: params[0], "must be a list .* not dict"),
        (lambda params: None, "must be a list .* not NoneType"),
        (lambda params: [params[0], {"scale": [1, 2, 3]}], r"layer_params\[1\]: .*'bias'"),
        (lambda params: [mlpack.Layer(params[0], 0.1)], r"layer_params\[0\]: .*not Layer"),
    ],
)
def test_bad_layer_params_change_nothing(source, destination, edit, cause):
    for path in (source, destination):
        assert_refused(source, path, edit(draw_params(source)), f"{source.name}: .*{cause}")


@pytest.mark.parametrize("sample", ["v47_ffn.bin"])
def test_the_extensions_must_match(source):
    layer_params = draw_params(source)
    assert_refused(source, source.with_name("a.json"), layer_params, r"a\.json: .*source, '\.bin'")
    assert_refused(source, source.with_name("a"), layer_params, "a: unknown extension ''")
    mlpack.update_network(source, source.with_name("a.BIN"), layer_params)
    assert_holds(source.with_name("a.BIN"), layer_params)


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ("pre4_layer.json", "single layer"),
        ("v47_dag.bin", "DAGNetwork"),
        ("v47_ffn_never_reset.bin", "before it had weights"),
    ],
)
def test_an_unsupported_source_is_named(source, destination, cause):
    assert_refused(source, destination, [], f"{source.name}: .*{cause}")


@every_format
def test_an_empty_file_or_an_earlier_result_is_replaced(source, destination):
    destination.touch()
    for seed in range(2):
        mlpack.update_network(source, destination, draw_params(source, seed))
        assert_holds(destination, draw_params(source, seed))


@every_format
@pytest.mark.parametrize(
    ("stem", "cause"),
    [("pre4_layer", "single layer"), ("v47_ffn_mixed", "differ in more"), ("v47_layer", "bare")],
)
def test_an_unrelated_destination_is_not_replaced(source, destination, stem, cause):
    shutil.copy(ARCHIVES / f"{stem}{source.suffix}", destination)
    message = f"{destination.name}: refusing to replace .*{cause}"
    assert_refused(source, destination, draw_params(source), message)


@pytest.mark.parametrize(
    ("sample", "old", "new"),
    [
        ("v47_ffn.bin", np.float64(-0.72266671962826057).tobytes(), bytes(8)),
        ("v47_ffn.json", b"-0.7226667", b"-0.8226667"),
        ("v47_ffn.xml", b"-0.7226667", b"-0.8226667"),
        ("v47_ffn.bin", np.float64(0.001).tobytes(), bytes(8)),
        ("v47_ffn.json", b'"eps": 0.001', b'"eps": 0.002'),
        ("v47_rnn_float.xml", b"<bpttSteps>", b"<bpttSteps>1"),
    ],
)
def test_a_retrained_or_reconfigured_copy_is_not_replaced(source, destination, old, new):
    destination.write_bytes(source.read_bytes().replace(old, new))
    assert_refused(source, destination, draw_params(source), "differ in more than their LayerNorm")


@pytest.mark.parametrize("sample", ["v47_ffn.xml"])
def test_a_copy_with_another_parameter_count_is_not_replaced(source, destination):
    text = re.sub(r"(?<=<n_rows>)\d+", lambda match: str(int(match[0]) + 1), source.read_text())
    destination.write_text(text.replace("</parameters>", "<elem>1</elem></parameters>"))
    assert_refused(source, destination, draw_params(source), "differ in more than their LayerNorm")


@every_format
def test_a_full_disk_leaves_the_source_unchanged(source, monkeypatch):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_no_space)
    assert_refused(source, source, draw_params(source), f"No space.*{source.name}", OSError)


@pytest.mark.parametrize("sample", ["v47_ffn.bin"])
def test_a_link_to_the_source_updates_the_source(source, destination):
    destination.symlink_to(source.name)
    mlpack.update_network(source, destination, draw_params(source))
    assert destination.is_symlink()
    assert_holds(source, draw_params(source))


@pytest.mark.parametrize(
    ("sample", "entry"),
    [("v48_ffn_yolo.json", '"elem": {},'), ("v48_ffn_yolo.xml", "<elem>{}</elem>")],
)
def test_memory_is_proportional_to_the_file(source, entry):
    size = 5000
    text = re.sub(r'(?<=size": )24|(?<=<size>)24', str(size), source.read_text())
    text = re.sub(r'(?<=n_rows": ")48|(?<=<n_rows>)48', str(2 * size), text)
    extra_entries = entry.format(np.pi) * (2 * size - 48)
    source.write_text(re.sub('(?="elem"|<elem>)', extra_entries, text, count=1))
    layer_params = draw_params(source)
    tracemalloc.start()
    try:
        mlpack.update_network(source, source, layer_params)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_holds(source, layer_params)
    assert peak < 15 * source.stat().st_size
