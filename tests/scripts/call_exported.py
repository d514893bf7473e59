"""Calls the exported program in a directory on the inputs there, without importing the package."""

import sys
from pathlib import Path

import jax
import numpy as np

directory = Path(sys.argv[1])
artifact = jax.export.deserialize(bytearray((directory / "artifact").read_bytes()))
np.save(directory / "result", artifact.call(*np.load(directory / "inputs.npz").values()))
assert "jax_layernorm" not in sys.modules
