"""The context that `linen.accelerate` returns."""

import contextlib
import functools
import sys
import threading
from types import CodeType

from flax import linen as nn

from jax_layernorm._src.frontend import contexts, flax_support

# The sys.monitoring tool IDs that Python assigns to no debugger, profiler or optimizer.
_UNASSIGNED_TOOL_IDS = (4, 3)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.entries: list[tuple[AccelerationContext, contextlib.ExitStack]] = []


_thread_state = _ThreadState()


class AccelerationContext(contextlib.ContextDecorator):
    """Holds no per-entry state, so it is reentrant, thread-safe and picklable."""

    def __init__(
        self,
        interceptor: nn.module.Interceptor,
        extras: flax_support.ExtraOptions,
        call_site: flax_support.CallSite,
    ) -> None:
        self.interceptor = interceptor
        self.extras = extras
        self.call_site = call_site

    def __enter__(self) -> None:
        if "flax.nnx" in sys.modules:  # it is slow to import, and a linen model does not need it
            _monitor_nnx_norms()
        stack = contextlib.ExitStack()
        if not _thread_state.entries:
            stack.enter_context(nn.intercept_methods(self.interceptor))
        stack.enter_context(contexts.acceleration_extras(self.extras))
        _thread_state.entries.append((self, stack))

    def __exit__(self, *exception: object) -> None:
        _, stack = _thread_state.entries.pop()
        stack.close()


@functools.cache
def _monitor_nnx_norms() -> None:
    """Registers a callback for each call of a stock NNX norm, which linen does not intercept.

    A context in which no linen norm ran would be no evidence: a jitted function may have been
    traced earlier. The events are local to two functions, so no other code is slowed.
    """
    from flax import nnx

    monitoring = sys.monitoring
    for tool_id in _UNASSIGNED_TOOL_IDS:
        try:
            monitoring.use_tool_id(tool_id, "jax_layernorm")
        except ValueError:  # another tool has this ID
            continue
        monitoring.register_callback(tool_id, monitoring.events.PY_START, _warn_about_nnx_norm)
        for norm in (nnx.LayerNorm, nnx.RMSNorm):
            monitoring.set_local_events(tool_id, norm.__call__.__code__, monitoring.events.PY_START)
        return


def _warn_about_nnx_norm(code: CodeType, instruction_offset: int) -> None:
    if not _thread_state.entries:
        return
    layer = sys._getframe(1).f_locals.get("self")
    if hasattr(layer, "scale_offset"):  # our subclass, which calls Flax's for complex dtypes
        return
    context, _ = _thread_state.entries[-1]
    flax_support.warn_once(
        "ln.linen.accelerate does not reach the flax.nnx norms that were called under it, so they "
        "run on Flax's code. For NNX, write model = ln.nnx.accelerate(model).",
        context.call_site,
    )
