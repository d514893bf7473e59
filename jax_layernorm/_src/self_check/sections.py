"""Prints one section of the report of `python -m jax_layernorm`.

A back end's section compares its results with float64 NumPy, and times it beside Flax. The section
"default" shows which back end `implementation=None` selects.
"""

import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from jax_layernorm._src.backends.dispatch import BACKENDS, logger
from jax_layernorm._src.self_check.timing import print_header, print_row, time_interleaved

type ModuleTypes = Mapping[str, Callable[..., nn.Module]]  # Our modules, by Flax's class name.
type Variables = dict[str, dict[str, Array]]
type Arguments = tuple[Variables, Array, Array]  # The variables, x and dy.


class Case(NamedTuple):
    """A layer and an input to check."""

    norm: str  # The name of the Flax class.
    dtype: str
    shape: tuple[int, int]


class Distribution(NamedTuple):
    """The normal distribution that x is drawn from."""

    standard_deviation: float = 1
    mean: float = 0


EPSILON = 1e-6
CASES = [
    Case("LayerNorm", "float32", (1024, 768)),
    Case("LayerNorm", "bfloat16", (1024, 768)),
    Case("RMSNorm", "bfloat16", (256, 4096)),
]
# The first case is also checked on these inputs, which break the usual formula.
HARD_DISTRIBUTIONS = {
    "mean 1e5": Distribution(mean=1e5),
    "values near 1e30": Distribution(standard_deviation=1e30),
    "constant rows": Distribution(standard_deviation=0, mean=1234.567),
}
# For each dtype, the tolerance of y and that of the gradients.
TOLERANCES = {"float32": (1e-5, 1e-4), "bfloat16": (2**-7, 2**-7)}
COLUMNS = ["y error", "gradient", "Flax's y", "fwd us", "vs Flax", "train us", "vs Flax"]


def run_section(section: str, module_types: ModuleTypes) -> bool:
    """Prints a section, and returns whether all of its values are correct.

    Args:
        section: The name of a back end, or "default".
        module_types: Our linen modules, which this directory cannot import from the public package.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    platform = BACKENDS[section].platform if section in BACKENDS else None
    if platform == "cpu":  # an accelerator's failure must not affect a CPU back end
        jax.config.update("jax_platforms", "cpu")
    devices = jax.local_devices()
    if platform == "cuda" and devices[0].platform != "gpu":
        print(f"\n{section}: JAX sees no GPU")
        return True
    title = f"{section} on {devices[0].device_kind} ({len(devices)} here, {os.cpu_count()} CPUs)"
    if section == "default":
        print(f"\n{title}: what implementation=None picks\n")
        logger.addHandler(logging.StreamHandler(sys.stdout))
        logger.setLevel(logging.INFO)
        for case in CASES:
            module = module_types[case.norm](EPSILON, case.dtype)
            _, arguments = _draw_arguments(case, Distribution())
            jax.jit(partial(_run_training_step, module)).lower(*arguments)
        return True
    print_header(f"{title}. Errors are against float64; above 1x we are faster", ["case", *COLUMNS])
    return all([check_case(case, module_types, section) for case in CASES])


def check_case(case: Case, module_types: ModuleTypes, implementation: str) -> bool:
    """Prints a case's rows, and returns whether its values are correct."""
    modules = [
        module_types[case.norm](EPSILON, case.dtype, implementation=implementation),
        getattr(nn, case.norm)(EPSILON, case.dtype),
    ]
    forwards = [jax.jit(module.apply) for module in modules]
    steps = [jax.jit(partial(_run_training_step, module)) for module in modules]
    distributions = {"": Distribution()} | (HARD_DISTRIBUTIONS if case == CASES[0] else {})
    is_correct = True
    for name, distribution in distributions.items():
        expected, arguments = _draw_arguments(case, distribution)
        row_count, width = arguments[1].shape
        label = f"  {name}" if name else f"{case.norm} {case.dtype} {row_count}x{width}"
        try:
            outputs = [forward(*arguments[:2]) for forward in forwards]
            training_results = steps[0](*arguments)
        except ValueError as error:
            if "does not support" not in str(error) or "could not be built" in str(error):
                raise
            print_row([label, str(error).split(". Pass")[0]])
            break
        y_error, flax_error = (compute_error(y, expected[0]) for y in outputs)
        training_y_error, *gradient_errors = map(compute_error, training_results, expected)
        errors = [np.maximum(y_error, training_y_error), np.max(gradient_errors)]
        timings = [""] * 4
        if not np.less_equal(errors, TOLERANCES[case.dtype]).all():
            is_correct = False
            timings[0] = "WRONG"
        elif not name:
            timings = _time_pair(forwards, arguments[:2]) + _time_pair(steps, arguments)
        print_row([label, *(f"{error:.0e}" for error in (*errors, flax_error)), *timings])
    return is_correct


def compute_error(actual: Array, expected: np.ndarray) -> float:
    """Returns the largest error relative to the largest expected value. Any NaN makes it NaN.

    `actual` may hold several copies of the batch, as it does on an accelerator. All are compared.
    """
    copies = actual.reshape(-1, *expected.shape)
    extremes = np.array([copies.min(0), copies.max(0)] if len(copies) > 1 else copies, float)
    return float(np.abs(extremes - expected).max() / (np.abs(expected).max() or 1))


def _run_training_step(module: nn.Module, variables: Variables, x: Array, dy: Array) -> list[Array]:
    """Returns y, dx, dscale and any dbias."""
    y, pullback = jax.vjp(module.apply, variables, x)
    # In a model dy depends on y, so XLA cannot fuse the two passes. The barrier prevents that here.
    y, dy = jax.lax.optimization_barrier((y, dy))
    gradients = jax.tree.leaves(pullback(dy))  # The order is any dbias, dscale, dx.
    return [y, *reversed(gradients)]


def _draw_arguments(case: Case, distribution: Distribution) -> tuple[list[np.ndarray], Arguments]:
    """Returns the expected results of `_run_training_step` in float64, and its arguments."""
    generator = np.random.default_rng(0)
    dtype = jnp.dtype(case.dtype)
    center = case.norm == "LayerNorm"
    x, dy = generator.standard_normal((2, *case.shape), np.float32)
    x = (x * distribution.standard_deviation + distribution.mean).astype(dtype)
    dy = dy.astype(dtype)
    scale, bias = generator.standard_normal((2, case.shape[1]), np.float32)
    # On an accelerator the batch is repeated until x has 128 MiB. Otherwise launching a call would
    # take longer than running it.
    copy_count = 1 if jax.default_backend() == "cpu" else 2**27 // x.nbytes
    params = {"scale": scale, "bias": bias} if center else {"scale": scale}
    variables = jax.device_put({"params": params})
    arguments = (variables, jnp.tile(x, (copy_count, 1)), jnp.tile(dy, (copy_count, 1)))

    average = partial(np.mean, axis=1, keepdims=True)
    x = x.astype(float)
    dy = dy.astype(float)
    x -= center * average(x)
    rstd = (average(x * x) + EPSILON) ** -0.5
    xhat = x * rstd
    dxhat = dy * scale
    dx = rstd * (dxhat - center * average(dxhat) - xhat * average(dxhat * xhat))
    y = xhat * scale + center * bias
    return [y, dx, copy_count * (dy * xhat).sum(0), copy_count * dy.sum(0)], arguments


def _time_pair(programs: Sequence[Callable[..., object]], arguments: Sequence[object]) -> list[str]:
    """Times `programs`, ours and Flax's. Returns our microseconds and Flax's time over ours."""
    # Calls return before they run. A queue of them keeps an accelerator busy, and runs in order.
    queue_length = 1 if jax.default_backend() == "cpu" else 16

    def run_queue(program: Callable[..., object]) -> None:
        for _ in range(queue_length):
            results = program(*arguments)
        jax.block_until_ready(results)

    calls = {str(index): partial(run_queue, program) for index, program in enumerate(programs)}
    our_time, flax_time = time_interleaved(calls, round_count=5).values()
    return [f"{our_time / queue_length * 1e6:.0f}", f"{flax_time / our_time:.2f}x"]
