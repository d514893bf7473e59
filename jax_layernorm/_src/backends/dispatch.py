"""Selects the back end for one call, once the platform and the partitioning are known."""

import importlib
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax

from jax_layernorm._src.backends.interface import Backend, Target, UnsupportedError
from jax_layernorm._src.backends.mosaic_gpu.backend import MosaicGpuBackend
from jax_layernorm._src.backends.xla.backend import XlaBackend
from jax_layernorm._src.core.operands import NormConfig
from jax_layernorm._src.llvm import errors

logger = logging.getLogger("jax_layernorm")


class Registration(NamedTuple):
    """An entry of `BACKENDS`.

    Attributes:
        platform: The platform that the back end runs on, or None if it runs on all of them.
        create_backend: Creates the back end for one call.
    """

    platform: str | None
    create_backend: Callable[[Target, NormConfig], Backend]


def _create_cpu_backend(target: Target, config: NormConfig) -> Backend:
    """Imports the CPU back end on first use, so that the package works without llvmlite."""
    module_name = "jax_layernorm._src.backends.cpu.backend"
    module = errors.call_llvmlite(importlib.import_module, module_name)
    backend: Backend = module.CpuBackend(target, config)
    return backend


BACKENDS = {
    "xla": Registration(None, XlaBackend),
    "llvm": Registration("cpu", _create_cpu_backend),
    "mosaic_gpu": Registration("cuda", MosaicGpuBackend),
}
IMPLEMENTATIONS = tuple(BACKENDS)

_warned_names: set[str] = set()


def get_default_names(target: Target) -> tuple[str, ...]:
    """Returns the back ends that `implementation=None` tries: the platform's kernel, then XLA."""
    platforms = {name: entry.platform for name, entry in BACKENDS.items() if entry.platform}
    return (*(name for name in platforms if platforms[name] == target.platform), "xla")


def lower_first_supported[Lowered](
    lower: Callable[[Backend], Lowered],
    names: Sequence[str],
    target: Target,
    config: NormConfig,
    label: str,
) -> Lowered:
    """Lowers a call on the first back end that supports it, and logs which one that is.

    A back end whose compiler is broken is skipped too, with one warning per process.

    Args:
        lower: Lowers the call on the given back end, or raises UnsupportedError.
        names: Keys of `BACKENDS`, in order of preference.
        target: What the program is being lowered for.
        config: The call's static options.
        label: Describes the call in the log, such as "forward float32[8, 64]".

    Returns:
        The result of `lower`.

    Raises:
        ValueError: No back end supports the call. The message gives each one's reason.
    """
    reasons: dict[str, str] = {}
    for name in names:
        try:
            lowered = lower(_create_backend(name, target, config))
        except (UnsupportedError, errors.CodeLimitError) as error:
            reasons[name] = str(error)
        except Exception as error:
            if not _is_compiler_failure(error):
                raise
            reasons[name] = f"the kernel could not be built ({errors.describe_error(error)})"
            if name == names[-1]:
                raise create_unsupported_error(reasons) from error
            _warn_once(name, reasons[name])
        else:
            skipped = "".join(f"; not {other}: {reason}" for other, reason in reasons.items())
            logger.info("%s on %s%s", label, name, skipped)
            return lowered
    raise create_unsupported_error(reasons)


def create_unsupported_error(reasons: Mapping[str, str]) -> ValueError:
    """Returns the error for a call that no back end supports, given each one's reason by name."""
    sentences = [
        f"implementation={name!r} does not support this call: {reason}. "
        for name, reason in reasons.items()
    ]
    return ValueError("".join(sentences) + "Pass implementation=None to use XLA for such calls.")


def _create_backend(name: str, target: Target, config: NormConfig) -> Backend:
    platform, create_backend = BACKENDS[name]
    if platform not in (None, target.platform):
        actual = target.platform or "another platform"
        raise UnsupportedError(
            f"it runs on {platform}, and the program is being compiled for {actual}"
        )
    return create_backend(target, config)


def _is_compiler_failure(error: Exception) -> bool:
    """Returns whether `error` comes from a missing or incompatible compiler, not from a bug here.

    Apart from llvmlite's failures, a package or a shared library can fail to load, and jaxlib can
    reject a kernel's FFI handler.
    """
    loading_errors = (ImportError, OSError, jax.errors.JaxRuntimeError)
    return isinstance(error, loading_errors) or errors.is_llvmlite_failure(error)


def _warn_once(name: str, reason: str) -> None:
    if name in _warned_names:
        return
    message = f"jax_layernorm uses XLA in place of {name!r}, because {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    # A filter that turns the warning into an error skips this line, so every fallback then raises.
    _warned_names.add(name)
