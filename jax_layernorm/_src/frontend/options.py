"""The static options of a call, as the public functions and modules pass them to `entry`."""

from typing import NamedTuple

from jax.typing import DTypeLike

from jax_layernorm._src.backends.xla.across_devices import CollectiveAxes


class CallOptions(NamedTuple):
    """The hashable arguments of a call.

    They are part of jit's cache key, so the checks that compare them with x's shape run only when
    the call is traced.

    Attributes:
        axes: The axes to normalise. They may be negative and in any order, unless `feature_axes`
            is set.
        center: Whether the mean is subtracted.
        dtype: The dtype of y. None selects that of x, or float32 if x is not floating.
        implementations: The names of the implementations to try, in order. None selects the
            default.
        scale_offset: A number that is added to the scale.
        feature_axes: The axes that the scale and the bias lie along. The Flax modules and
            `group_norm` set it, and must pass both it and `axes` sorted and non-negative. If it is
            None, a parameter lies along `axes`, or else broadcasts to x.
        group_count: For a group norm, the number of groups that its one feature axis is split
            into. That axis must also be in `axes`.
        collective_axes: The mapped axes that split each sample, from a Flax module's `axis_name`.
    """

    axes: tuple[int, ...]
    center: bool
    dtype: DTypeLike | None
    implementations: tuple[str, ...] | None
    scale_offset: float = 0.0
    feature_axes: tuple[int, ...] | None = None
    group_count: int | None = None
    collective_axes: CollectiveAxes | None = None
