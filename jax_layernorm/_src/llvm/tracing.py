"""The function that is being traced, its integers and its control flow."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from llvmlite import ir

INT16 = ir.IntType(16)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
VOID = ir.VoidType()

# JAX may lower programs on several threads at once.
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def get_builder() -> ir.IRBuilder:
    return _builder.get()


@contextmanager
def use_builder(builder: ir.IRBuilder) -> Iterator[None]:
    token = _builder.set(builder)
    try:
        yield
    finally:
        _builder.reset(token)


@contextmanager
def trace_into(function: ir.Function) -> Iterator[None]:
    """Instructions emitted inside the `with` block become the body of `function`."""
    entry_block = function.append_basic_block()  # holds only the stack allocations
    body = function.append_basic_block()
    ir.IRBuilder(entry_block).branch(body)
    with use_builder(ir.IRBuilder(body)):
        yield


class Traced:
    """A value that is known only at run time."""

    def __init__(self, ir_value: ir.Value) -> None:
        self.ir = ir_value

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value at trace time; use emit_if or where")

    def with_ir(self, ir_value: ir.Value) -> Self:
        """Another value of the same type."""
        return type(self)(ir_value)


class Scalar(Traced):
    """A 64-bit integer. A comparison gives 1 or 0. Division needs non-negative operands."""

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


# An integer or a condition, known either at trace time or at run time.
type Index = Scalar | int


def to_ir(index: Index) -> ir.Value:
    return index.ir if isinstance(index, Scalar) else INT64(int(index))


def to_scalar(index: Index) -> Scalar:
    return Scalar(to_ir(index))


def minimum(left: Index, right: Index) -> Index:
    if isinstance(left, int) and isinstance(right, int):
        return min(left, right)
    return Scalar(call_intrinsic("smin", INT64, to_ir(left), to_ir(right)))


def ceil_div[T: (int, Scalar)](numerator: T, denominator: int) -> T:
    return (numerator + (denominator - 1)) // denominator


class Variable[T: Traced]:
    """A value that can change in a loop or a branch. LLVM keeps it in a register."""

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
    """Runs the `with` block for each index in `range(start, stop, step)`."""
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
    """Repeats the `with` block until it calls the yielded function with a true condition."""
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
    """Yields a builder for instructions that run once, before those of the `with` block."""
    builder = get_builder()
    preheader = ir.IRBuilder(builder.block)
    body = builder.append_basic_block()
    builder.position_at_end(body)
    yield preheader
    preheader.branch(body)


def _is_true(condition: Index) -> ir.Value:
    return get_builder().icmp_signed("!=", to_ir(condition), INT64(0))


def declare_function(name: str, signature: ir.FunctionType) -> ir.Function:
    module = get_builder().module
    return module.globals.get(name) or ir.Function(module, signature, name)


def call_external(name: str, *arguments: Index, result_type: ir.Type = INT64) -> Scalar:
    """Calls a function of the C library, or one compiled earlier, on integers and addresses."""
    builder = get_builder()
    function = declare_function(name, ir.FunctionType(result_type, [INT64] * len(arguments)))
    return Scalar(builder.sext(builder.call(function, [*map(to_ir, arguments)]), INT64))


def call_address(address: Scalar, *arguments: Index) -> Scalar:
    builder = get_builder()
    signature = ir.FunctionType(INT64, [INT64] * len(arguments))
    function = builder.inttoptr(address.ir, signature.as_pointer())
    return Scalar(builder.call(function, [*map(to_ir, arguments)]))


def call_intrinsic(name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    if not name.startswith(("x86.", "aarch64.")):
        # An overloaded intrinsic needs a distinct name per type. LLVM's parser corrects the suffix.
        name += "." + re.sub(r"\W", "", str(signature))
    return get_builder().call(declare_function(f"llvm.{name}", signature), arguments)
