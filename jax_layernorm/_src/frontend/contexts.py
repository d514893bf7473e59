"""The settings that a `with` statement changes for the calls inside it.

Each is a JAX user context. Its value is local to the thread and is part of jit's cache key, so a
function that was traced under one value is traced again under another. Both are created at import,
because creating a user context while another thread runs JAX is unsafe.
"""

import contextlib
import threading
from collections.abc import Callable

import jax

# What `implementation=None` means: a tuple of names, or None for the platform's default.
default_implementations = jax.make_user_context()

# The `ExtraOptions` of the innermost `linen.accelerate`, or None outside it.
acceleration_extras = jax.make_user_context()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.entered_contexts: list[contextlib.ExitStack] = []


_thread_state = _ThreadState()


class ReentrantContext(contextlib.ContextDecorator):
    """A context manager and decorator that enters a new `create_context()` each time.

    The object stores nothing about the entries in progress. So it can be entered again, nested or
    from several threads, and a function that it decorates can be pickled.
    """

    def __init__(
        self, create_context: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> None:
        self.create_context = create_context

    def __enter__(self) -> None:
        stack = contextlib.ExitStack()
        stack.enter_context(self.create_context())
        _thread_state.entered_contexts.append(stack)

    def __exit__(self, *exception: object) -> None:
        _thread_state.entered_contexts.pop().close()


def set_default_implementations(
    names: tuple[str, ...] | None,
) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which `implementation=None` means `names`.

    Unlike `default_implementations` itself, this function can be pickled.
    """
    context: contextlib.AbstractContextManager[object] = default_implementations(names)
    return context
