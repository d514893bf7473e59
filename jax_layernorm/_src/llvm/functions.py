"""Compiles traced functions separately, once for each signature, so that callers share them.

As in `jax.jit`, arguments are pytrees. A Scalar or a Pointer is passed at run time, as a word: a
64-bit integer that holds the value or the address. Every other leaf is static, which means that it
must be hashable and that the function is compiled again for each of its values.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from jax_layernorm._src.llvm import compiler
from jax_layernorm._src.llvm.errors import call_llvmlite
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.tracing import (
    INT64,
    Index,
    Scalar,
    call_external,
    get_builder,
    to_ir,
    trace_into,
)

type TracedFunction = Callable[..., Index | None]

# The lock is reentrant because tracing a function compiles the subroutines that it calls.
_lock = threading.RLock()


@dataclass(frozen=True)
class Parameter:
    """A placeholder for a run-time argument: a Pointer to `dtype`, or a Scalar if that is None."""

    dtype: np.dtype | None = None

    def bind(self, word: Scalar) -> Scalar | Pointer:
        """Returns the argument that was passed as `word`."""
        return word if self.dtype is None else Pointer.from_address(word, self.dtype)


@dataclass(frozen=True)
class Signature:
    """A flattened tuple of arguments, in which a Parameter replaces each run-time leaf."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[Hashable, ...]

    @property
    def parameter_count(self) -> int:
        return sum(isinstance(leaf, Parameter) for leaf in self.leaves)

    def bind(self, words: Iterable[Scalar]) -> Any:
        """Rebuilds the tuple of arguments, given one word for each Parameter."""
        words = iter(words)
        leaves = [
            leaf.bind(next(words)) if isinstance(leaf, Parameter) else leaf for leaf in self.leaves
        ]
        return jax.tree.unflatten(self.structure, leaves)


def split_arguments(*arguments: object) -> tuple[Signature, list[Scalar]]:
    """Separates what is static in `arguments` from what is passed at run time.

    Args:
        *arguments: Pytrees. Outside a traced function, where no Scalar or Pointer exists, a
            Parameter may take the place of one. It adds no word.

    Returns:
        The signature, and the word for each Scalar and Pointer. `Signature.bind` is the inverse.
    """
    leaves, structure = jax.tree.flatten(arguments)
    words = []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Pointer):
            words.append(leaf.address)
            leaves[index] = Parameter(leaf.dtype)
        elif isinstance(leaf, Scalar):
            words.append(leaf)
            leaves[index] = Parameter()
    return Signature(structure, tuple(leaves)), words


def subroutine(function: TracedFunction) -> Callable[..., Scalar]:
    """Decorates a traced function so that it is compiled separately, instead of being inlined.

    The decorated function takes positional arguments only. It returns `function`'s result as a
    Scalar, which is 0 if `function` returns None.
    """

    @functools.wraps(function)
    def emit_call(*arguments: object) -> Scalar:
        signature, words = split_arguments(*arguments)
        return call_external(compile_function(function, signature), *words)

    return emit_call


def compile_function(function: TracedFunction, signature: Signature, name: str = "") -> str:
    """Traces, compiles and links `function` for `signature`, unless that was done before.

    Args:
        function: A traced function, which returns an integer or None.
        signature: The arguments to trace it with, from `split_arguments`.
        name: The prefix of the symbol. The default is the name of `function`.

    Returns:
        The symbol of a C function that takes one word for each Parameter, and returns a word.

    Raises:
        CodeLimitError: The process may link no more functions.
        CompilerError: llvmlite failed.
    """
    with _lock:
        return _compile_function(function, signature, name or function.__name__)


@functools.cache
def _compile_function(function: TracedFunction, signature: Signature, name: str) -> str:
    ir_function = call_llvmlite(_create_ir_function, name, signature.parameter_count)
    with trace_into(ir_function):
        result = function(*signature.bind(map(Scalar, ir_function.args)))
        get_builder().ret(to_ir(0 if result is None else result))
    return compiler.link_function(ir_function)


def _create_ir_function(name: str, parameter_count: int) -> ir.Function:
    """Returns a function with no body yet, in a module of its own."""
    function_type = ir.FunctionType(INT64, [INT64] * parameter_count)
    ir_function = ir.Function(ir.Module(), function_type, name)
    ir_function.attributes.add("nounwind")
    return ir_function
