"""Tells a failure of llvmlite, after which XLA can take over, from a bug in a traced function.

This module must not import llvmlite, because it is needed when that import fails.
"""

import traceback
from collections.abc import Callable


class CompilerError(Exception):
    """A call into llvmlite failed. The message is the type and the message of the cause."""


class CodeLimitError(Exception):
    """The process has linked as many functions as `compiler.MAX_FUNCTION_COUNT` allows."""


def call_llvmlite[**P, R](function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls a `function` that belongs to llvmlite, or that does nothing but use it.

    Raises:
        CompilerError: In place of any exception, because llvmlite has no exception types of its
            own. It raises RuntimeError for IR that it rejects, and a release that changes its
            API causes AttributeError or TypeError.
    """
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise CompilerError(describe_error(error)) from error


def is_llvmlite_failure(error: Exception) -> bool:
    """Returns whether llvmlite raised `error`, or lacks the attribute that `error` names.

    Traced functions use llvmlite's types and constants directly, not through `call_llvmlite`. So
    an exception of any type is attributed to the innermost frame of llvmlite or of this package.
    """
    if isinstance(error, CompilerError):
        return True
    if isinstance(error, AttributeError) and _get_package(error.obj) == "llvmlite":
        return True
    frames = traceback.walk_tb(error.__traceback__)
    packages = [frame.f_globals.get("__package__") or "" for frame, _ in frames]
    known = [name for name in packages if name.startswith(("llvmlite", "jax_layernorm"))]
    return bool(known) and known[-1].startswith("llvmlite")


def describe_error(error: Exception) -> str:
    """Returns the type and the message of `error`, or those of a CompilerError's cause."""
    return str(error) if isinstance(error, CompilerError) else f"{type(error).__name__}: {error}"


def _get_package(owner: object) -> str:
    """Returns the top-level package of a module, a class or an instance."""
    module_name = getattr(owner, "__module__", None) or getattr(owner, "__name__", "")
    return str(module_name).partition(".")[0]
