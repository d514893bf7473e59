"""The basis of tracing: the current IR builder, run-time integers, control flow and calls.

Each function and operator here appends instructions to the function that is being traced. For
example, this traces to a loop that adds up the integers below a run-time `count`:

    total = Variable(to_scalar(0))
    with emit_loop(0, count) as index:
        total.set(total.get() + index)
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

from llvmlite import ir

from jax_layernorm._src.llvm.errors import call_llvmlite

INT16 = ir.IntType(16)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
VOID = ir.VoidType()

# The current builder is a context variable, because JAX may lower programs on several threads.
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


class _GuardedBuilder:
    """An `ir.IRBuilder` at the end of `block`, whose methods raise only CompilerError."""

    def __init__(self, block: ir.Block) -> None:
        self._builder = call_llvmlite(ir.IRBuilder, block)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._builder, name)
        return partial(call_llvmlite, attribute) if callable(attribute) else attribute


def get_builder() -> ir.IRBuilder:
    """Returns the builder that appends instructions to the function being traced."""
    return _builder.get()


@contextmanager
def use_builder(builder: ir.IRBuilder) -> Iterator[None]:
    """Makes `get_builder` return `builder` inside the `with` block."""
    token = _builder.set(builder)
    try:
        yield
    finally:
        _builder.reset(token)


@contextmanager
def trace_into(function: ir.Function) -> Iterator[None]:
    """Instructions emitted inside the `with` block become the body of `function`."""
    entry_block = function.append_basic_block()  # It holds only the stack allocations.
    body = function.append_basic_block()
    _GuardedBuilder(entry_block).branch(body)
    with use_builder(_GuardedBuilder(body)):
        yield


class Traced:
    """A value that is known only at run time. Its `ir` attribute is llvmlite's handle for it."""

    def __init__(self, ir_value: ir.Value) -> None:
        self.ir = ir_value

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value at trace time; use emit_if or where")

    def with_ir(self, ir_value: ir.Value) -> Self:
        """Wraps `ir_value` in the same Python type as this value."""
        return type(self)(ir_value)


class Scalar(Traced):
    """A signed 64-bit integer, which may also hold an address or a condition.

    A comparison gives 1 or 0. Equality is spelled `equals`, because `==` compares the Python
    objects. The operands of `//` and `%` must not be negative, and overflow is undefined.
    """

    def __add__(self, other: "Index") -> "Scalar":
        return Scalar(get_builder().add(self.ir, to_ir(other), flags=["nsw"]))

    def __sub__(self, other: "Index") -> "Scalar":
        return Scalar(get_builder().sub(self.ir, to_ir(other), flags=["nsw"]))

    def __rsub__(self, other: int) -> "Scalar":
        return Scalar(INT64(other)) - self

    def __mul__(self, other: "Index") -> "Scalar":
        return Scalar(get_builder().mul(self.ir, to_ir(other), flags=["nsw"]))

    def __floordiv__(self, other: "Index") -> "Scalar":
        return Scalar(get_builder().udiv(self.ir, to_ir(other)))

    def __mod__(self, other: "Index") -> "Scalar":
        return Scalar(get_builder().urem(self.ir, to_ir(other)))

    def __and__(self, other: "Index") -> "Scalar":
        return Scalar(get_builder().and_(self.ir, to_ir(other)))

    def __or__(self, other: "Index") -> "Scalar":
        return Scalar(get_builder().or_(self.ir, to_ir(other)))

    def __lt__(self, other: "Index") -> "Scalar":
        return self._compare("<", other)

    def __gt__(self, other: "Index") -> "Scalar":
        return self._compare(">", other)

    def __ge__(self, other: "Index") -> "Scalar":
        return self._compare(">=", other)

    def equals(self, other: "Index") -> "Scalar":
        return self._compare("==", other)

    def _compare(self, operator: str, other: "Index") -> "Scalar":
        builder = get_builder()
        return Scalar(builder.zext(builder.icmp_signed(operator, self.ir, to_ir(other)), INT64))

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__


# An integer or a condition that is known either at trace time (int) or at run time (Scalar).
type Index = Scalar | int


def to_ir(index: Index) -> ir.Value:
    return index.ir if isinstance(index, Scalar) else INT64(int(index))


def to_scalar(index: Index) -> Scalar:
    return Scalar(to_ir(index))


def minimum(left: Index, right: Index) -> Index:
    """Returns the smaller operand, which is an int if both operands are."""
    if isinstance(left, int) and isinstance(right, int):
        return min(left, right)
    return Scalar(call_intrinsic("smin", INT64, to_ir(left), to_ir(right)))


def select(condition: Index, if_true: Index, if_false: Index) -> Index:
    """Returns `if_true` if `condition` is not zero, and `if_false` otherwise."""
    if isinstance(condition, int):
        return if_true if condition else if_false
    return Scalar(get_builder().select(_is_true(condition), to_ir(if_true), to_ir(if_false)))


def ceil_div[T: (int, Scalar)](numerator: T, denominator: int) -> T:
    """Divides a non-negative `numerator`, rounding up."""
    return (numerator + (denominator - 1)) // denominator


class Variable[T: Traced]:
    """A traced value that can be assigned inside a run-time loop or branch.

    Assigning to a Python variable there would take effect only at trace time. A Variable is traced
    as a stack slot, which LLVM then replaces with a register.
    """

    def __init__(self, initial: T) -> None:
        builder = get_builder()
        with builder.goto_entry_block():
            self._slot = builder.alloca(initial.ir.type)
        self._initial = initial
        self.set(initial)

    def get(self) -> T:
        return self._initial.with_ir(get_builder().load(self._slot))

    def set(self, value: T) -> None:
        get_builder().store(value.ir, self._slot)


@contextmanager
def emit_loop(start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
    """Runs the `with` block for each index in `range(start, stop, step)`, and yields that index.

    `step` must be positive. A range that is known to hold one index emits no loop.
    """
    if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) == 1:
        yield start
        return
    counter = Variable(to_scalar(start))
    with emit_if(to_scalar(start) < stop), emit_repeat() as break_if:
        yield counter.get()
        counter.set(counter.get() + step)
        break_if(counter.get() >= stop)


@contextmanager
def emit_repeat() -> Iterator[Callable[[Index], None]]:
    """Repeats the `with` block like `while True`, and yields a function `break_if(condition)`."""
    builder = get_builder()
    body = builder.append_basic_block()
    exit_block = builder.append_basic_block()

    def break_if(condition: Index) -> None:
        with emit_if(to_scalar(condition)):
            builder.branch(exit_block)

    builder.branch(body)
    builder.position_at_end(body)
    yield break_if
    builder.branch(body)
    builder.position_at_end(exit_block)


@contextmanager
def emit_if(condition: Index) -> Iterator[None]:
    """Runs the `with` block if `condition` is not zero."""
    with get_builder().if_then(_is_true(condition)):
        yield


def emit_if_else(
    condition: Index, if_true: Callable[[], object], if_false: Callable[[], object]
) -> None:
    """Runs `if_true()` if `condition` is not zero, and `if_false()` otherwise.

    As in `jax.lax.cond`, both functions are traced. If `condition` is known at trace time, only
    the function that it selects is traced.
    """
    if isinstance(condition, int):
        selected = if_true if condition else if_false
        selected()
        return
    with get_builder().if_else(_is_true(condition)) as (true_branch, false_branch):
        with true_branch:
            if_true()
        with false_branch:
            if_false()


@contextmanager
def emit_preheader() -> Iterator[ir.IRBuilder]:
    """Yields a builder whose instructions run once, before all those of the `with` block.

    Code that is traced inside a loop can pass it to `use_builder`, to hoist a value out of the
    loop.
    """
    builder = get_builder()
    preheader = _GuardedBuilder(builder.block)
    body = builder.append_basic_block()
    builder.position_at_end(body)
    yield preheader
    preheader.branch(body)


def _is_true(condition: Index) -> ir.Value:
    return get_builder().icmp_signed("!=", to_ir(condition), INT64(0))


def declare_function(name: str, signature: ir.FunctionType) -> ir.Function:
    """Returns the current module's declaration of `name`, adding it on first use."""
    module = get_builder().module
    return module.globals.get(name) or ir.Function(module, signature, name)


def call_external(name: str, *arguments: Index) -> Scalar:
    """Calls a function that takes and returns 64-bit integers or addresses.

    Args:
        name: A function of the C library, or a symbol from `functions.compile_function`.
        *arguments: The function's arguments.

    Returns:
        The function's result, which is meaningless if its C type is narrower than 64 bits.
    """
    function = declare_function(name, ir.FunctionType(INT64, [INT64] * len(arguments)))
    return Scalar(get_builder().call(function, [*map(to_ir, arguments)]))


def call_address(address: Scalar, *arguments: Index) -> Scalar:
    """Calls the function at a run-time `address`, as `call_external` calls one by name."""
    builder = get_builder()
    signature = ir.FunctionType(INT64, [INT64] * len(arguments))
    function = builder.inttoptr(address.ir, signature.as_pointer())
    return Scalar(builder.call(function, [*map(to_ir, arguments)]))


def call_intrinsic(name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls the intrinsic `llvm.<name>`, where `name` omits any suffix for the operand types."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    if not name.startswith(("x86.", "aarch64.")):
        # An overloaded intrinsic needs a distinct name per type. LLVM's parser corrects the suffix.
        name += "." + re.sub(r"\W", "", str(signature))
    return get_builder().call(declare_function(f"llvm.{name}", signature), arguments)
