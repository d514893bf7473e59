"""Selects the back end for one call, once the platform and the partitioning are known."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax

from jax_layernorm._src.backends.interface import Backend, Target, UnsupportedError
from jax_layernorm._src.backends.mosaic_gpu import MosaicGpuBackend
from jax_layernorm._src.backends.xla.backend import XlaBackend
from jax_layernorm._src.core.operands import NormConfig

logger = logging.getLogger("jax_layernorm")


class Registration(NamedTuple):
    platform: str | None  # None: every platform
    create_backend: Callable[[Target, NormConfig], Backend]


def _create_cpu_backend(target: Target, config: NormConfig) -> Backend:
    from jax_layernorm._src.backends.cpu.backend import CpuBackend  # llvmlite may fail to load

    return CpuBackend(target, config)


BACKENDS = {
    "xla": Registration(None, XlaBackend),
    "llvm": Registration("cpu", _create_cpu_backend),
    "mosaic_gpu": Registration("cuda", MosaicGpuBackend),
}
IMPLEMENTATIONS = tuple(BACKENDS)

# From a compiler that is missing or incompatible: a package or a shared library fails to load, the
# system forbids executable memory, or jaxlib rejects the handler. Any other error is a bug.
_COMPILER_ERRORS = (ImportError, OSError, jax.errors.JaxRuntimeError)
_warned_names: set[str] = set()


def get_default_names(target: Target) -> tuple[str, ...]:
    """The platform's kernel, if it has one, and then XLA."""
    platforms = {name: entry.platform for name, entry in BACKENDS.items() if entry.platform}
    return (*(name for name in platforms if platforms[name] == target.platform), "xla")


def lower_first_supported[Lowered](
    lower: Callable[[Backend], Lowered],
    names: Sequence[str],
    target: Target,
    config: NormConfig,
    label: str,
) -> Lowered:
    """Calls `lower` with each named back end until one accepts. `label` is for the log."""
    reasons: dict[str, str] = {}
    for name in names:
        try:
            lowered = lower(_create_backend(name, target, config))
        except UnsupportedError as error:
            reasons[name] = str(error)
        except _COMPILER_ERRORS as error:
            reasons[name] = f"the kernel could not be built ({type(error).__name__}: {error})"
            if name == names[-1]:
                raise create_unsupported_error(reasons) from error
            _warn_once(name, reasons[name])
        else:
            skipped = "".join(f"; not {other}: {reason}" for other, reason in reasons.items())
            logger.info("%s on %s%s", label, name, skipped)
            return lowered
    raise create_unsupported_error(reasons)


def create_unsupported_error(reasons: Mapping[str, str]) -> ValueError:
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


def _warn_once(name: str, reason: str) -> None:
    if name not in _warned_names:
        _warned_names.add(name)
        message = f"jax_layernorm uses XLA in place of {name!r}, because {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
