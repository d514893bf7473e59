"""A large file that is not mlpack's is refused from its extension or its header."""

import tracemalloc

import numpy as np
import pytest
from mlpack_samples import ARCHIVES

from jax_layernorm import mlpack
from jax_layernorm.mlpack._archive import HEADER_SIZE

FILE_SIZE = 64 * HEADER_SIZE
PARAMS = {"scale": [1.0], "bias": [0.0]}


def update_destination(path):
    source = ARCHIVES / f"v47_ffn{path.suffix.replace('safetensors', 'bin')}"
    mlpack.update_network(source, path, [layer.params for layer in mlpack.load_network(source)])


@pytest.mark.parametrize(
    "operation",
    [
        mlpack.load,
        mlpack.load_network,
        pytest.param(lambda path: mlpack.save(path, PARAMS), id="save"),
        pytest.param(lambda path: mlpack.update_network(path, path, []), id="update_source"),
        update_destination,
    ],
)
@pytest.mark.parametrize(
    ("file_name", "header", "cause"),
    [
        ("model.safetensors", b"", "unknown extension"),
        ("pytorch_model.bin", b"PK\x03\x04", "no mlpack header"),
        ("preallocated.bin", b"", "no mlpack header"),
        ("boost.bin", (ARCHIVES / "boost342_layer.bin").read_bytes()[:40], "Boost"),
        ("corpus.json", b'{"text": "', "no mlpack header"),
        ("corpus.xml", b"<corpus>", "no mlpack header"),
    ],
)
def test_the_file_is_not_read_whole(tmp_path, operation, file_name, header, cause):
    path = tmp_path / file_name
    with path.open("wb") as file:
        file.write(header)
        file.truncate(FILE_SIZE)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{file_name}: .*{cause}"):
            operation(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * HEADER_SIZE
    assert path.stat().st_size == FILE_SIZE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("sample", ["pre4_layer.json", "boost342_layer.xml", "v47_ffn.json"])
def test_a_large_text_archive_is_accepted(tmp_path, sample, encoding):
    read = mlpack.load_network if sample.startswith("v4") else lambda path: [mlpack.load(path)]
    text = (ARCHIVES / sample).read_text().replace('encoding="UTF-8"', "")
    (tmp_path / sample).write_text(text + " " * HEADER_SIZE, encoding)
    np.testing.assert_equal(read(tmp_path / sample)[0].params, read(ARCHIVES / sample)[0].params)


def test_a_large_binary_layer_of_zeros_is_accepted(tmp_path):
    params = mlpack.from_weights(np.zeros(HEADER_SIZE // 4))
    mlpack.save(tmp_path / "a.bin", params, epsilon=0)
    np.testing.assert_equal(mlpack.load(tmp_path / "a.bin").params, params)
