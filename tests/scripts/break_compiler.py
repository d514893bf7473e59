"""Breaks the CPU kernel's compiler before its first use, in the way that the argument names.

Checks that the default still works and that "llvm" raises. Prints each warning on a line.
"""

import sys
import warnings

import numpy as np
import pytest

import jax_layernorm as ln

match sys.argv[1]:
    case "llvmlite_is_missing":
        sys.modules["llvmlite"] = None
    case "llvmlite_lacks_a_type":
        from llvmlite import ir

        del ir.IntType
    case "jaxlib_rejects_the_handler":
        from jax_layernorm._src.llvm import abi

        abi.API_MAJOR = 99

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for x in ([1.0, 3.0], [[1.0, 3.0]]):
        np.testing.assert_allclose(ln.layer_norm(x).ravel(), [-1, 1], 1e-6)
for warning in caught:
    print(warning.message)
with pytest.raises(ValueError, match="could not be built"):
    ln.layer_norm([1.0, 3.0], implementation="llvm")
