"""The interface that every back end implements, and what it knows of the program's target."""

import abc
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jax_layernorm._src.core.operands import Inputs, NormConfig, Outputs, Standardized


class GpuSpec(NamedTuple):
    """An NVIDIA GPU. The defaults apply to a program that is lowered with none attached."""

    name: str = "H100"
    compute_capability: str = "9.0"
    multiprocessor_count: int = 132

    @property
    def is_ampere_or_later(self) -> bool:
        return int(self.compute_capability.split(".")[0]) >= 8


class Target(NamedTuple):
    """What a program is being lowered for."""

    platform: str | None  # None: neither CPU nor CUDA
    is_exported: bool = False
    is_partitioned: bool = False  # XLA will split the program over devices
    gpu: GpuSpec = GpuSpec()


def splits_features(config: NormConfig, sharding: NamedSharding) -> bool:
    """Whether an Explicit axis of several devices splits a normalised axis."""
    names = jax.tree.leaves([sharding.spec[axis] for axis in config.axes])
    return any(sharding.mesh.shape[name] > 1 for name in names)


class UnsupportedError(Exception):
    """A back end declines a call. The message is the reason that the user sees."""


@dataclass(frozen=True)
class Backend(abc.ABC):
    """Evaluates the primitives. Each method may raise UnsupportedError.

    Where `config.implementations` is None, a kernel also declines the calls on which XLA is faster.
    Only XLA is given empty arrays.
    """

    target: Target
    config: NormConfig

    @abc.abstractmethod
    def forward(self, inputs: Inputs[Array]) -> Outputs[Array]: ...

    @abc.abstractmethod
    def backward(self, inputs: Inputs[Array], cotangents: Outputs[Array]) -> Inputs[Array]:
        """The gradients of the inputs. That of epsilon may be left out.

        There is no residual: x is the sum, and any `cotangents.residual_out` is added to dx.
        """

    def standardize(self, inputs: Inputs[Array]) -> Standardized[Array]:
        raise UnsupportedError("it has no kernel for tangents or higher derivatives")

    def differentiate(self, standardized: Standardized[Array], directions: list[Array]) -> Array:
        """The derivative of xhat along one to three directions of x."""
        raise UnsupportedError("it has no kernel for tangents or higher derivatives")

    def check_supported(self, inputs: Inputs[Array]) -> None:
        """Raises UnsupportedError for a call that it declines. `inputs` may be abstract."""
        return None


class KernelBackend(Backend):
    """A back end that XLA cannot see into, and so cannot partition or fuse."""

    def check_supported(self, inputs: Inputs[Array]) -> None:
        aval = inputs.x if isinstance(inputs.x, ShapedArray) else jax.typeof(inputs.x)
        if self.config.mesh_axes or splits_features(self.config, aval.sharding):
            raise UnsupportedError("it needs whole samples on each device")
