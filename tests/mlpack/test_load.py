"""Reading files that mlpack wrote, as they are and as people keep them."""

import codecs
import json
import re
import struct
import tracemalloc

import numpy as np
import pytest
from mlpack_samples import ARCHIVES, NETWORKS

from jax_layernorm import mlpack

LAYERS = ["pre4_layer.json", "pre4_layer.xml", "pre4_layer.bin", "boost342_layer.xml"]
JSON, XML, BIN, BOOST = LAYERS
FFN = "v47_ffn_mixed.json"


def read_layers(path, sample):
    return mlpack.load_network(path) if sample.startswith("v4") else [mlpack.load(path)]


def assert_holds_sample(layers, sample):
    expected = json.loads((ARCHIVES / sample).with_suffix(".expected.json").read_bytes())
    for layer, expected_layer in zip(layers, expected["layer_norms"], strict=True):
        assert layer.epsilon == expected_layer["eps"]
        assert layer.params.keys() == {"scale", "bias"}
        for key, mlpack_key in (("scale", "gamma"), ("bias", "beta")):
            np.testing.assert_array_equal(
                layer.params[key], expected_layer[mlpack_key], strict=True
            )


def replace_bytes(old, new):
    def edit(data):
        assert old in data
        return data.replace(old, new)

    return edit


def overwrite_u64(offset, value):
    return lambda data: data[:offset] + struct.pack("<Q", value) + data[offset + 8 :]


def reformat_json(data):
    return json.dumps(json.loads(data), indent=2, sort_keys=True).encode()


@pytest.fixture
def write_edited(tmp_path):
    """Provides a function that writes `edit(bytes of a sample)` to a file, and returns its path."""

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
    assert_holds_sample(read_layers(ARCHIVES / sample, sample), sample)


@pytest.mark.parametrize("sample", [JSON, XML, BOOST, FFN, "v45_ffn.xml"])
@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(replace_bytes(b"\n", b"\r\n"), id="crlf"),
        pytest.param(lambda data: codecs.BOM_UTF8 + data, id="byte-order mark"),
        pytest.param(lambda data: re.sub(rb"\n\s*", b"", data), id="one line"),
        pytest.param(lambda data: data + b"\n\n", id="blank lines at the end"),
        pytest.param(lambda data: re.sub(b"layer|model", "schïcht".encode(), data), id="root name"),
    ],
)
def test_text_files_as_editors_save_them(write_edited, sample, edit):
    assert_holds_sample(read_layers(write_edited(sample, edit), sample), sample)


@pytest.mark.parametrize(
    ("sample", "edit"),
    [
        (JSON, lambda data: re.sub(rb'"(\d+)"', rb"\1", data)),
        (JSON, replace_bytes(b'"size": 5', b'"size": "5"')),
        (JSON, replace_bytes(b"-2.0", b"-2")),
        (JSON, replace_bytes(b'"layer"', b'"\\"' + b"[{" * 200 + b'"')),
        (XML, replace_bytes(b"<size>5<", b"<!-- features --><size>\n 5\n<")),
        (FFN, replace_bytes(b"mlpack::TanH<arma::mat>", b"OurActivation")),
        (FFN, replace_bytes(b"arma::mat", b"arma::fmat")),
    ],
)
def test_other_spellings_of_the_same_content(write_edited, sample, edit):
    assert_holds_sample(read_layers(write_edited(sample, edit), sample), sample)


@pytest.mark.parametrize("sample", LAYERS)
def test_non_ascii_path_with_upper_case_extension(tmp_path, sample):
    path = tmp_path / f"模型 é.{sample.upper()}"
    path.write_bytes((ARCHIVES / sample).read_bytes())
    assert_holds_sample([mlpack.load(str(path))], sample)


@pytest.mark.parametrize("sample", [*LAYERS, FFN, "v47_ffn.bin"])
def test_loaded_arrays_can_be_edited(sample):
    for layer in read_layers(ARCHIVES / sample, sample):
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
def test_a_wrong_length_is_named(write_edited, sample, edit, cause):
    assert_refused(mlpack.load, write_edited(sample, edit), cause)


@pytest.mark.parametrize(
    ("sample", "edit", "cause"),
    [
        (JSON, replace_bytes(b'"size": 5', b'"size": 4'), "size is 4, but gamma has 5"),
        (XML, replace_bytes(b"<size>5", b"<size>6"), "size is 6, but gamma has 5"),
        (BIN, overwrite_u64(4, 3), "size is 3, but gamma has 5"),
        (BIN, overwrite_u64(28, 2), "gamma should be one column"),
        (JSON, replace_bytes(b'"n_cols": "1"', b'"n_cols": "2"'), "gamma should be one column"),
        (XML, replace_bytes(b"<elem>-2</elem>", b""), "gamma is declared 5 x 1, but holds 4"),
        (JSON, reformat_json, "collapsing the repeated 'elem' keys"),
        (FFN, reformat_json, "collapsing the repeated 'elem' keys"),
        (JSON, replace_bytes(b"-2.0", b"null"), "a number in 'gamma', found 'null'"),
        (JSON, replace_bytes(b"-2.0", b"true"), "a number in 'gamma', found True"),
        (JSON, replace_bytes(b"-2.0", b"[-2.0]"), "a number in 'gamma', found nested values"),
        (XML, replace_bytes(b">-2<", b">-2,5<"), "a number in 'gamma', found '-2,5'"),
        (JSON, replace_bytes(b'"size": 5', b'"size": -5'), "an unsigned integer in 'size'"),
        (JSON, replace_bytes(b'"size": 5', b'"size": 5, "size": 5'), "one field 'size', found 2"),
        (JSON, replace_bytes(b"0.00001", b"-1"), "epsilon must be finite and not negative"),
        (JSON, replace_bytes(b'version": 0', b'version": 1'), "class version is 1"),
        (JSON, replace_bytes(b'"eps"', b'"momentum": 0.1, "eps"'), "neither a LayerNorm.*momentum"),
        (JSON, replace_bytes(b'"layer"', b'"other": {}, "layer"'), "one object.*'other', 'layer'"),
        (JSON, lambda data: b"5", "a single value"),
        (JSON, lambda data: b"[" * 100_000, "too deep"),
        (JSON, lambda data: b'{"a":' * 300 + b"0" + b"}" * 300, "too deep"),
        (XML, lambda data: b"<a>" * 1000 + b"</a>" * 1000, "too deep"),
        (JSON, lambda data: b'["\\\\", "\\"", ' + b"[" * 200, "too deep"),
        (JSON, lambda data: ("[" * 201).encode("utf-16"), "too deep"),
        (JSON, lambda data: b"[" * 200, "truncated"),
        (XML, lambda data: b"<a>" * 201, "too deep"),
        (XML, lambda data: b"<a>" * 200, "truncated"),
        (XML, replace_bytes(b"cereal>", b"html>"), "root is <html>"),
        (XML, replace_bytes(b"utf-8", b"utf-9"), "unknown encoding"),
        (XML, replace_bytes(b"<cereal>", b"<!DOCTYPE cereal><cereal>"), "DOCTYPE"),
        (BOOST, replace_bytes(b"ation>\n<b", b'ation [<!ENTITY a "b">]>\n<b'), "DOCTYPE"),
        (BOOST, replace_bytes(b"ation>\n<b", b'ation SYSTEM "other.dtd">\n<b'), "DOCTYPE"),
        (FFN, replace_bytes(b"::LinearNoBias<", b"::Gate<"), "not understood: Gate; .* 46 .* 76$"),
        (FFN, replace_bytes(b"mlpack::Linear<", b"ours::Linear<"), "not understood: ours::Linear<"),
        (
            FFN,
            replace_bytes(b'"outSize": 4', b'"outSize": 3'),
            "70 weights, but parameters has 76$",
        ),
        (FFN, replace_bytes(b'"vecSize": 7', b'"vecSize": 8'), "'value7', found 0"),
        ("v45_ffn_convolutional.json", replace_bytes(b'"groups": 2', b'"groups": 0'), "0 groups"),
        ("v47_ffn_nested.json", replace_bytes(b"::AddMerge<", b"::Gate<"), "not understood: Gate;"),
    ],
)
def test_the_damage_is_named(write_edited, sample, edit, cause):
    assert_refused(lambda path: read_layers(path, sample), write_edited(sample, edit), cause)


@pytest.mark.regression
@pytest.mark.parametrize(
    "sample", ["v47_ffn_conv_glorot.bin", "v47_ffn_float.bin", "v47_ffn_activations.xml"]
)
def test_a_network_with_a_scale_layer_is_read(write_edited, sample):
    """mlpack 4.9's Scale stores one element, as LeakyReLU does, so renaming makes a sample."""

    def rename_type(data):
        old_name = re.search(rb"mlpack::LeakyReLU(<|&lt;)arma::f?mat(>|&gt;)", data)[0]
        new_name = old_name.replace(b"LeakyReLU", b"Scale")
        old_length, new_length = (struct.pack("<Q", len(name)) for name in (old_name, new_name))
        data = data.replace(old_length + old_name, new_length + new_name)  # in a binary file
        return data.replace(old_name, new_name)

    assert_holds_sample(mlpack.load_network(write_edited(sample, rename_type)), sample)


@pytest.mark.regression
@pytest.mark.parametrize(
    ("sample", "kind"),
    [
        ("v47_ffn_conv_glorot.bin", "LeakyReLU"),  # fields, but no weights
        ("v47_ffn.bin", "Linear"),
        ("v47_ffn.bin", "LayerNorm"),  # the last layer
        ("v47_ffn.json", "Linear"),
        ("v47_ffn.xml", "Linear"),
    ],
)
def test_an_unknown_layer_type_is_the_first_cause_given(write_edited, sample, kind):
    unknown_kind = kind[:-1] + "X"
    path = write_edited(sample, replace_bytes(kind.encode(), unknown_kind.encode()))
    with pytest.raises(ValueError) as raised:
        mlpack.load_network(path)
    assert str(raised.value).startswith(f"{path}: layer types not understood: {unknown_kind}; ")
    assert "damaged" not in str(raised.value)


def measure_refusal_memory(path, cause):
    tracemalloc.start()
    try:
        assert_refused(mlpack.load, path, cause)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("claimed_size", [10**8, 2**64 - 1])
def test_a_huge_claimed_size_allocates_nothing(write_edited, claimed_size):
    paths = [
        write_edited(
            BIN, lambda data: overwrite_u64(4, claimed_size)(overwrite_u64(20, claimed_size)(data))
        ),
        write_edited(JSON, replace_bytes(b'"5"', b'"%d"' % claimed_size)),
        write_edited(XML, replace_bytes(b">5<", b">%d<" % claimed_size)),
    ]
    assert max(measure_refusal_memory(path, "gamma") for path in paths) < 10**7


@pytest.mark.parametrize(
    ("sample", "head", "repeated", "tail", "cause", "max_size_ratio"),
    [
        (XML, b"", b"<a>", b"", "too deep", 5),
        (JSON, b"", b"[", b"", "too deep", 20),
        (JSON, b"", b'{"a":', b"", "too deep", 20),
        (JSON, b'{"a": [', b"0,", b"0]}", "neither", 20),
        (JSON, b'{"a": [', b'{"a":{}},', b"0]}", "neither", 20),
        (XML, b"<cereal><b>", b"<a><b/></a>", b"</b></cereal>", "neither", 30),
    ],
)
def test_memory_stays_in_proportion_to_a_bad_file(
    write_edited, sample, head, repeated, tail, cause, max_size_ratio
):
    path = write_edited(sample, lambda data: head + repeated * 20_000 + tail)
    assert measure_refusal_memory(path, cause) < max_size_ratio * path.stat().st_size


@pytest.mark.parametrize("sample", LAYERS)
def test_every_truncation_is_refused(tmp_path, sample):
    data = (ARCHIVES / sample).read_bytes()
    path = tmp_path / sample
    for length in range(len(data.rstrip())):
        path.write_bytes(data[:length])
        assert_refused(mlpack.load, path, "(truncated|empty)")


def mutate_bytes(data, rng):
    """Changes a byte, deletes a span, or replaces one token of the file with another."""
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
def test_a_mutated_file_loads_or_raises_value_error(write_edited, sample):
    rng = np.random.default_rng(0)
    for _ in range(200):
        path = write_edited(sample, lambda data: mutate_bytes(data, rng))
        try:
            layers = read_layers(path, sample)
        except ValueError as error:
            assert str(error).startswith(f"{path}: ")
        else:
            assert all(
                layer.params["scale"].shape == layer.params["bias"].shape for layer in layers
            )
