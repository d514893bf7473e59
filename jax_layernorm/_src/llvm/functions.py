"""Functions that are compiled on their own, once for each signature, and shared by their callers.

As in `jax.jit`, arguments are pytrees. A Scalar or a Pointer is passed at run time. Every other
leaf is static, and must be hashable.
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

_lock = threading.RLock()


@dataclass(frozen=True)
class Parameter:
    """Stands for a run-time argument: a Pointer to `dtype`, or a Scalar if that is None."""

    dtype: np.dtype | None = None

    def bind(self, word: Scalar) -> Scalar | Pointer:
        return word if self.dtype is None else Pointer.from_address(word, self.dtype)


@dataclass(frozen=True)
class Signature:
    """All that is static in a tuple of arguments."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[Hashable, ...]

    @property
    def parameter_count(self) -> int:
        return sum(isinstance(leaf, Parameter) for leaf in self.leaves)

    def bind(self, words: Iterable[Scalar]) -> Any:
        """The arguments, given an integer or an address for each Parameter."""
        words = iter(words)
        leaves = [
            leaf.bind(next(words)) if isinstance(leaf, Parameter) else leaf for leaf in self.leaves
        ]
        return jax.tree.unflatten(self.structure, leaves)


def split_arguments(*arguments: object) -> tuple[Signature, list[Scalar]]:
    """The inverse of `Signature.bind`."""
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
    """Makes a call of `function` emit a call instruction, in place of its body."""

    @functools.wraps(function)
    def emit_call(*arguments: object) -> Scalar:
        signature, words = split_arguments(*arguments)
        return call_external(compile_function(function, signature), *words)

    return emit_call


def compile_function(function: TracedFunction, signature: Signature, name: str = "") -> str:
    """The symbol of a C function that takes and returns 64-bit integers."""
    with _lock:
        return _compile_function(function, signature, name or function.__name__)


@functools.cache
def _compile_function(function: TracedFunction, signature: Signature, name: str) -> str:
    function_type = ir.FunctionType(INT64, [INT64] * signature.parameter_count)
    ir_function = ir.Function(ir.Module(), function_type, name)
    ir_function.attributes.add("nounwind")
    with trace_into(ir_function):
        result = function(*signature.bind(map(Scalar, ir_function.args)))
        get_builder().ret(to_ir(0 if result is None else result))
    return compiler.link_function(ir_function)
