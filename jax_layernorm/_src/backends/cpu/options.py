"""The static options that the loops over a block are compiled for."""

import enum
from typing import NamedTuple


class ParameterMode(enum.Enum):
    """What `scale` and `bias` have one value for, which decides how their gradients are summed."""

    # Samples share the parameters, so their gradients are sums over the samples.
    PER_FEATURE = enum.auto()
    # Each sample has its own parameters, so their gradients need no sum.
    PER_ELEMENT = enum.auto()
    # A channel's features share one value, so the gradients are sums over them. See channels.py.
    PER_CHANNEL = enum.auto()


class LoopOptions(NamedTuple):
    """The first three fields are those of NormConfig."""

    center: bool
    scale_offset: float = 0.0
    activation: str | None = None
    parameter_mode: ParameterMode = ParameterMode.PER_FEATURE
