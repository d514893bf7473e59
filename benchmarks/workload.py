"""A case's arguments, which all contenders share, and a JAX program that is bound to them."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks import programs
from benchmarks.cases import Case
from benchmarks.norms import NormFactory

MESH_SIZE = 2
_PERIOD = 100_003  # of the random values: a prime, which no width divides
_MASK_DENSITY = 0.9

# Runs one step, waits for it, and returns its results in the order of `programs.build_function`.
type Call = Callable[[], Sequence[Any]]


class Workload:
    """For the layer alone, JAX starts no back end until `device_arguments` is read."""

    def __init__(self, case: Case, platform: str) -> None:
        self.case = case
        self.platform = platform
        self.mesh = Mesh(jax.devices()[:MESH_SIZE], "devices") if case.split else None
        self._types = programs.get_argument_types(case, self.mesh)

    def draw_arguments(self) -> programs.Arguments:
        """NumPy arrays, with the same values in every call."""
        generator = np.random.default_rng(0)

        def draw_array(path: tuple[object, ...], like: jax.ShapeDtypeStruct) -> np.ndarray:
            if like.dtype == bool:
                return generator.random(like.shape) < _MASK_DENSITY
            values = generator.standard_normal(_PERIOD)
            if name := getattr(path[-1], "key", None):  # a parameter
                values *= math.prod(like.shape[:-1]) ** -0.5 if name == "kernel" else 0.5
            return np.resize(values.astype(like.dtype), like.shape)

        return jax.tree.map_with_path(draw_array, self._types)

    @cached_property
    def device_arguments(self) -> programs.Arguments:
        return jax.tree.map(
            lambda array, like: jax.device_put(array, like.sharding, may_alias=False),
            self.draw_arguments(),
            self._types,
        )


class JaxCall:
    """A `Call`. Compiling `lowered`, on any thread, saves the first call from doing so."""

    def __init__(self, build_norm: NormFactory, workload: Workload, step: str) -> None:
        self.program, _ = programs.jit_step(workload.case, build_norm, step, workload.mesh)
        self.arguments = jax.tree.leaves(workload.device_arguments.select(step))
        self.lowered = self.program.lower(*self.arguments)

    def __call__(self) -> list[jax.Array]:
        results = self.program(*self.arguments)
        results[-1].block_until_ready()  # a program's results become ready together
        return results
