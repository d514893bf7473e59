"""Moves LayerNorm parameters between mlpack's files and JAX, without changing any value.

This package needs only NumPy, and imports no other part of jax_layernorm. Start reading at
`_files`, which has the public functions on files. They pass a file to `_archive`, which selects
its format: `_json`, `_xml` or `_binary`. The result is one layer (`_layer`) or a network
(`_network`). To support another of mlpack's layer types, add a row to `_layer_types`.

The parsers produce the tree in `_record`. `_weights` converts between our parameters and mlpack's
flat vector, `_update` edits the weights of a network, and `_atomic` replaces a file.

mlpack writes its files with the C++ library cereal, which calls such a file an archive.
"""

from ._files import load, load_network, save, update_network
from ._layer import Layer
from ._weights import from_weights, to_weights

__all__ = ["Layer", "from_weights", "load", "load_network", "save", "to_weights", "update_network"]
