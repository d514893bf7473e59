"""The interface that every back end implements, and what it knows of the program's target."""

import abc
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array
from jax.sharding import NamedSharding

from jax_layernorm._src.core.operands import Inputs, NormConfig, Outputs, Standardized, get_aval


class GpuSpec(NamedTuple):
    """An NVIDIA GPU. The defaults apply to a program that is lowered with none attached."""

    name: str = "H100"
    compute_capability: str = "9.0"
    multiprocessor_count: int = 132

    @property
    def is_ampere_or_later(self) -> bool:
        return int(self.compute_capability.split(".")[0]) >= 8


class Target(NamedTuple):
    """Describes what a program is being lowered for."""

    platform: str | None  # "cpu", "cuda", or None for any other platform.
    is_exported: bool = False  # jax.export will serialise the program.
    is_partitioned: bool = False  # XLA will split the program over devices.
    gpu: GpuSpec = GpuSpec()  # This applies only if `platform` is "cuda".


def splits_features(config: NormConfig, sharding: NamedSharding) -> bool:
    """Returns whether `sharding` splits a normalised axis over more than one device."""
    names = jax.tree.leaves([sharding.spec[axis] for axis in config.axes])
    return any(sharding.mesh.shape[name] > 1 for name in names)


class UnsupportedError(Exception):
    """A back end does not support a call. The message is the reason that the user sees."""


@dataclass(frozen=True)
class Backend(abc.ABC):
    """Computes the layer's primitives for one target and one set of options.

    The methods are traced while a program is lowered. Each may raise UnsupportedError, and the next
    back end is then tried. If the user named no back end (`config.implementations` is None), a
    kernel also raises it for calls on which XLA is faster. A kernel never gets an empty array.
    """

    target: Target
    config: NormConfig

    @abc.abstractmethod
    def forward(self, inputs: Inputs[Array]) -> Outputs[Array]:
        """Returns y, and x + residual if `inputs` has a residual."""

    @abc.abstractmethod
    def backward(self, inputs: Inputs[Array], cotangents: Outputs[Array]) -> Inputs[Array]:
        """Returns the gradients of `inputs`. The gradient of epsilon may be left as None.

        Args:
            inputs: The operands of the forward pass. They never include a residual: if the call
                had one, `inputs.x` is the sum.
            cotangents: The cotangent of y, and any cotangent of that sum, which is added to dx.
        """

    def standardize(self, inputs: Inputs[Array]) -> Standardized[Array]:
        """Returns xhat and rstd, for forward mode and higher derivatives."""
        raise UnsupportedError("it has no kernel for tangents or higher derivatives")

    def differentiate(self, standardized: Standardized[Array], directions: list[Array]) -> Array:
        """Returns the derivative of xhat along one to three `directions` of x."""
        raise UnsupportedError("it has no kernel for tangents or higher derivatives")


class KernelBackend(Backend):
    """A back end whose code is opaque to XLA, so that XLA can neither partition nor fuse it."""

    def check_supported(self, inputs: Inputs[Array]) -> None:
        """Raises UnsupportedError if the call is not supported. `inputs` may be abstract values."""
        if self.config.mesh_axes or splits_features(self.config, get_aval(inputs.x).sharding):
            raise UnsupportedError("it needs whole samples on each device")
