"""Reading files that mlpack wrote, as they are and as people keep them."""

import codecs
import json
import re
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from jax_layernorm import mlpack

ARCHIVES = Path(__file__).parents[1] / "data" / "archives"
LAYERS = ["pre4_layer.json", "pre4_layer.xml", "pre4_layer.bin", "boost342_layer.xml"]
NETWORKS = sorted(p.name for p in ARCHIVES.glob("v4*") if p.with_suffix(".expected.json").exists())
JSON, XML, BIN, BOOST = LAYERS
FFN = "v47_ffn_mixed.json"


def read(path, sample):
    return mlpack.load_network(path) if sample.startswith("v4") else [mlpack.load(path)]


def assert_holds_sample(layers, sample):
    expected = json.loads((ARCHIVES / sample).with_suffix(".expected.json").read_bytes())
    for layer, truth in zip(layers, expected["layer_norms"], strict=True):
        assert layer.epsilon == truth["eps"]
        assert layer.params.keys() == {"scale", "bias"}
        for ours, theirs in (("scale", "gamma"), ("bias", "beta")):
            np.testing.assert_array_equal(layer.params[ours], truth[theirs], strict=True)


def replace(old, new):
    def edit(data):
        assert old in data
        return data.replace(old, new)

    return edit


def patch(offset, value):
    return lambda data: data[:offset] + struct.pack("<Q", value) + data[offset + 8 :]


def reformat(data):
    return json.dumps(json.loads(data), indent=2, sort_keys=True).encode()


@pytest.fixture
def edited(tmp_path):
    def write(sample, edit):
        path = tmp_path / sample
        path.write_bytes(edit((ARCHIVES / sample).read_bytes()))
        return path

    return write


def assert_refused(reader, path, cause):
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{cause}"):
        reader(path)


@pytest.mark.parametrize("sample", LAYERS + NETWORKS)
def test_values_are_exactly_mlpacks(sample):
    assert_holds_sample(read(ARCHIVES / sample, sample), sample)


@pytest.mark.parametrize("sample", [JSON, XML, BOOST, FFN, "v45_ffn.xml"])
@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(lambda data: codecs.BOM_UTF8 + data, id="byte-order mark"),
        pytest.param(lambda data: re.sub(rb"\n\s*", b"", data), id="one line"),
        pytest.param(lambda data: data + b"\n\n", id="blank lines at the end"),
        pytest.param(lambda data: re.sub(b"layer|model", "schïcht".encode(), data), id="root name"),
    ],
)
def test_text_files_as_editors_save_them(edited, sample, edit):
    assert_holds_sample(read(edited(sample, edit), sample), sample)


@pytest.mark.parametrize(
    ("sample", "edit"),
    [
        (JSON, lambda data: re.sub(rb'"(\d+)"', rb"\1", data)),
        (JSON, replace(b'"size": 5', b'"size": "5"')),
        (JSON, replace(b"-2.0", b"-2")),
        (JSON, replace(b'"layer"', b'"\\"' + b"[{" * 200 + b'"')),
        (XML, replace(b"<size>5<", b"<!-- features --><size>\n 5\n<")),
        (FFN, replace(b"mlpack::TanH<arma::mat>", b"OurActivation")),
        (FFN, replace(b"arma::mat", b"arma::fmat")),
    ],
)
def test_other_spellings_of_the_same_content(edited, sample, edit):
    assert_holds_sample(read(edited(sample, edit), sample), sample)


@pytest.mark.parametrize("sample", LAYERS)
def test_non_ascii_path_with_upper_case_extension(tmp_path, sample):
    path = tmp_path / f"模型 é.{sample.upper()}"
    path.write_bytes((ARCHIVES / sample).read_bytes())
    assert_holds_sample([mlpack.load(str(path))], sample)


@pytest.mark.parametrize("sample", [*LAYERS, FFN, "v47_ffn.bin"])
def test_loaded_arrays_can_be_edited(sample):
    for layer in read(ARCHIVES / sample, sample):
        assert all(array.flags.writeable for array in layer.params.values())


@pytest.mark.parametrize("extension", ["json", "xml", "bin"])
@pytest.mark.parametrize(
    ("reader", "stem", "cause"),
    [
        (mlpack.load, "pre4_layer_never_reset", "before it had weights"),
        (mlpack.load, "v47_layer", "bare mlpack 4 layer.*network's parameters"),
        (mlpack.load_network, "v47_layer", "bare mlpack 4 layer"),
        (mlpack.load, "v47_ffn", "network.*use load_network"),
        (mlpack.load_network, "pre4_layer", "single layer.*use load$"),
    ],
)
def test_the_wrong_kind_of_object_is_named(reader, stem, extension, cause):
    assert_refused(reader, ARCHIVES / f"{stem}.{extension}", cause)


@pytest.mark.parametrize(
    ("reader", "sample", "cause"),
    [
        (mlpack.load_network, "v47_dag.bin", "DAGNetwork"),
        (mlpack.load_network, "v47_dag.xml", "DAGNetwork"),
        (mlpack.load, "v47_rnn_float.xml", "network.*use load_network"),
        (mlpack.load_network, "v47_ffn_never_reset.bin", "before it had weights"),
        (mlpack.load_network, "v47_ffn_never_reset.json", "before it had weights"),
        (mlpack.load, "boost342_layer.txt", "Boost.*as .xml"),
        (mlpack.load, "boost342_layer.bin", "Boost.*as .xml"),
        (mlpack.load, "README.md", "unknown extension '.md'"),
    ],
)
def test_unsupported_files_are_named(reader, sample, cause):
    assert_refused(reader, ARCHIVES / sample, cause)


@pytest.mark.parametrize("sample", LAYERS)
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:-9], "truncated"),
        (lambda data: data + b"x", "trailing bytes"),
    ],
)
def test_wrong_length(edited, sample, edit, cause):
    assert_refused(mlpack.load, edited(sample, edit), cause)


@pytest.mark.parametrize(
    ("sample", "edit", "cause"),
    [
        (JSON, replace(b'"size": 5', b'"size": 4'), "size is 4, but gamma has 5"),
        (XML, replace(b"<size>5", b"<size>6"), "size is 6, but gamma has 5"),
        (BIN, patch(4, 3), "size is 3, but gamma has 5"),
        (BIN, patch(28, 2), "gamma should be one column"),
        (JSON, replace(b'"n_cols": "1"', b'"n_cols": "2"'), "gamma should be one column"),
        (XML, replace(b"<elem>-2</elem>", b""), "gamma is declared 5 x 1, but holds 4"),
        (JSON, reformat, "collapsing the repeated 'elem' keys"),
        (FFN, reformat, "collapsing the repeated 'elem' keys"),
        (JSON, replace(b"-2.0", b"null"), "a number in 'gamma', found 'null'"),
        (JSON, replace(b"-2.0", b"true"), "a number in 'gamma', found True"),
        (JSON, replace(b"-2.0", b"[-2.0]"), "a number in 'gamma', found nested values"),
        (XML, replace(b">-2<", b">-2,5<"), "a number in 'gamma', found '-2,5'"),
        (JSON, replace(b'"size": 5', b'"size": -5'), "an unsigned integer in 'size'"),
        (JSON, replace(b'"size": 5', b'"size": 5, "size": 5'), "one field 'size', found 2"),
        (JSON, replace(b"0.00001", b"-1"), "epsilon must be finite and not negative"),
        (JSON, replace(b'version": 0', b'version": 1'), "class version is 1"),
        (JSON, replace(b'"eps"', b'"momentum": 0.1, "eps"'), "neither a LayerNorm.*momentum"),
        (JSON, replace(b'"layer"', b'"other": {}, "layer"'), "one object.*'other', 'layer'"),
        (JSON, lambda data: b"5", "a single value"),
        (JSON, lambda data: b"[" * 100_000, "too deep"),
        (JSON, lambda data: b'{"a":' * 300 + b"0" + b"}" * 300, "too deep"),
        (XML, lambda data: b"<a>" * 1000 + b"</a>" * 1000, "too deep"),
        (JSON, lambda data: b'["\\\\", "\\"", ' + b"[" * 200, "too deep"),
        (JSON, lambda data: ("[" * 201).encode("utf-16"), "too deep"),
        (JSON, lambda data: b"[" * 200, "truncated"),
        (XML, lambda data: b"<a>" * 201, "too deep"),
        (XML, lambda data: b"<a>" * 200, "truncated"),
        (XML, replace(b"cereal>", b"html>"), "root is <html>"),
        (XML, replace(b"utf-8", b"utf-9"), "unknown encoding"),
        (XML, replace(b"<cereal>", b"<!DOCTYPE cereal><cereal>"), "DOCTYPE"),
        (BOOST, replace(b"ation>\n<b", b'ation [<!ENTITY a "b">]>\n<b'), "DOCTYPE"),
        (BOOST, replace(b"ation>\n<b", b'ation SYSTEM "other.dtd">\n<b'), "DOCTYPE"),
        (FFN, replace(b"::LinearNoBias<", b"::Gate<"), "46 .* 76; .* not understood: Gate$"),
        (FFN, replace(b"mlpack::Linear<", b"ours::Linear<"), "not understood: ours::Linear<"),
        (FFN, replace(b'"outSize": 4', b'"outSize": 3'), "70 weights, but parameters has 76$"),
        (FFN, replace(b'"vecSize": 7', b'"vecSize": 8'), "'value7', found 0"),
        ("v45_ffn_convolutional.json", replace(b'"groups": 2', b'"groups": 0'), "0 groups"),
        ("v47_ffn_nested.json", replace(b"::AddMerge<", b"::Gate<"), "not understood: Gate$"),
    ],
)
def test_the_damage_is_named(edited, sample, edit, cause):
    assert_refused(lambda path: read(path, sample), edited(sample, edit), cause)


def memory_to_refuse(path, cause):
    tracemalloc.start()
    try:
        assert_refused(mlpack.load, path, cause)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("claim", [10**8, 2**64 - 1])
def test_a_huge_claimed_size_allocates_nothing(edited, claim):
    paths = [
        edited(BIN, lambda data: patch(4, claim)(patch(20, claim)(data))),
        edited(JSON, replace(b'"5"', b'"%d"' % claim)),
        edited(XML, replace(b">5<", b">%d<" % claim)),
    ]
    assert max(memory_to_refuse(path, "gamma") for path in paths) < 10**7


@pytest.mark.parametrize(
    ("sample", "head", "piece", "tail", "cause", "copies"),
    [
        (XML, b"", b"<a>", b"", "too deep", 5),
        (JSON, b"", b"[", b"", "too deep", 20),
        (JSON, b"", b'{"a":', b"", "too deep", 20),
        (JSON, b'{"a": [', b"0,", b"0]}", "neither", 20),
        (JSON, b'{"a": [', b'{"a":{}},', b"0]}", "neither", 20),
        (XML, b"<cereal><b>", b"<a><b/></a>", b"</b></cereal>", "neither", 30),
    ],
)
def test_memory_stays_in_proportion_to_a_bad_file(edited, sample, head, piece, tail, cause, copies):
    path = edited(sample, lambda data: head + piece * 20_000 + tail)
    assert memory_to_refuse(path, cause) < copies * path.stat().st_size


@pytest.mark.parametrize("sample", LAYERS)
def test_every_truncation_is_refused(tmp_path, sample):
    data, path = (ARCHIVES / sample).read_bytes(), tmp_path / sample
    for length in range(len(data.rstrip())):
        path.write_bytes(data[:length])
        assert_refused(mlpack.load, path, "(truncated|empty)")


def mutate(data, rng):
    """Change a byte, drop a span, or put one token of the file in the place of another."""
    start = rng.integers(len(data))
    match rng.integers(3):
        case 0:
            return data[:start] + rng.bytes(1) + data[start + 1 :]
        case 1:
            return data[:start] + data[start + rng.integers(1, 60) :]
    tokens = list(re.finditer(rb"[\w.-]+", data))
    old, new = (tokens[index] for index in rng.integers(len(tokens), size=2))
    return data[: old.start()] + new[0] + data[old.end() :]


@pytest.mark.parametrize(
    "sample", [*LAYERS, "v47_layer.bin", "v47_ffn_nested.json", "v47_rnn_float.xml"]
)
def test_a_mutated_file_loads_or_raises_value_error(edited, sample):
    rng = np.random.default_rng(0)
    for _ in range(200):
        path = edited(sample, lambda data: mutate(data, rng))
        try:
            layers = read(path, sample)
        except ValueError as error:
            assert str(error).startswith(f"{path}: ")
        else:
            assert all(one.params["scale"].shape == one.params["bias"].shape for one in layers)
