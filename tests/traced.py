"""Runs traced functions on NumPy arrays, with no XLA in between."""

import ctypes

import numpy as np

from jax_layernorm._src.llvm import compiler
from jax_layernorm._src.llvm.functions import Parameter, compile_function, split_arguments


def call_traced(function, *arguments):
    """Compiles and calls `function`, and returns its integer result.

    A NumPy array is passed as a Pointer, and a NumPy integer as a Scalar. Every other argument is
    static.
    """
    parameters = []
    words = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            parameters.append(Parameter(argument.dtype))
            words.append(argument.ctypes.data)
        elif isinstance(argument, np.integer):
            parameters.append(Parameter())
            words.append(int(argument))
        else:
            parameters.append(argument)
    signature, _ = split_arguments(*parameters)
    address = compiler.get_address(compile_function(function, signature))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(words)))(address)(*words)
