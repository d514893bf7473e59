"""Compares the accuracy of LayerNorms in float32: `python -m benchmarks.accuracy`.

An error is the largest absolute difference from float64 arithmetic on the same float32 inputs,
divided by the largest expected value. Every layer has a scale of 1, a bias of 0 and one epsilon.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import torch
from matplotlib.figure import Figure

import jax_layernorm as ln
from jax_layernorm._src.self_check.timing import print_header, print_row, time_interleaved

EPSILON = 1e-6
WIDTH = 768
ROW_COUNT = 64
OFFSETS = np.logspace(0, 6, 25)
TIMED_ROW_COUNTS = (512, 4096)
TOLERANCES = {"y": 1e-5, "dx": 1e-4}  # as in docs/numerics.md

FAST_FLAX = "Flax"
STABLE_FLAX = "Flax, use_fast_variance=False"
OURS = "jax_layernorm"
MODULES = {
    FAST_FLAX: nn.LayerNorm(EPSILON),
    STABLE_FLAX: nn.LayerNorm(EPSILON, use_fast_variance=False),
    OURS: ln.LayerNorm(EPSILON),
}
COLORS = {FAST_FLAX: "#4477aa", STABLE_FLAX: "#66ccee", "PyTorch": "#ee7733", OURS: "#aa3377"}


class Errors(NamedTuple):
    """The errors of a layer's output and of its input's gradient."""

    y: float
    dx: float


def run_forward(module: nn.Module, params: dict, x: jax.Array) -> jax.Array:
    return module.apply({"params": params}, x)


def run_training(module: nn.Module, params: dict, x: jax.Array, dy: jax.Array) -> tuple:
    """Returns y, and the gradients of `params` and `x`."""
    y, pullback = jax.vjp(partial(run_forward, module), params, x)
    return y, *pullback(dy)


def run_flax_module(module: nn.Module, x: np.ndarray, dy: np.ndarray) -> tuple:
    """Returns y and dx."""
    y, _, dx = jax.jit(run_training, static_argnums=0)(module, ln.init(WIDTH), x, dy)
    return y, dx


def run_pytorch(x: np.ndarray, dy: np.ndarray) -> tuple:
    """Returns y and dx."""
    x_tensor = torch.tensor(x, requires_grad=True)
    y = torch.nn.LayerNorm(WIDTH, eps=EPSILON)(x_tensor)
    (dx,) = torch.autograd.grad(y, x_tensor, torch.tensor(dy))
    return y.detach().numpy(), dx.numpy()


def run_float64(x: np.ndarray, dy: np.ndarray) -> tuple:
    """Returns the expected y and dx."""
    x = x.astype(np.float64)
    dy = dy.astype(np.float64)
    rstd = 1 / np.sqrt(x.var(-1, keepdims=True) + EPSILON)
    y = (x - x.mean(-1, keepdims=True)) * rstd
    dx = rstd * (dy - dy.mean(-1, keepdims=True) - y * (dy * y).mean(-1, keepdims=True))
    return y, dx


LAYERS: dict[str, Callable[[np.ndarray, np.ndarray], tuple]] = {
    FAST_FLAX: partial(run_flax_module, MODULES[FAST_FLAX]),
    STABLE_FLAX: partial(run_flax_module, MODULES[STABLE_FLAX]),
    "PyTorch": run_pytorch,
    OURS: partial(run_flax_module, MODULES[OURS]),
}


def draw_normal(row_count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((row_count, WIDTH), np.float32)


def compute_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the error, which is absolute if every expected value is zero."""
    largest_expected = np.abs(expected).max() or 1
    return float(np.abs(np.asarray(actual) - expected).max() / largest_expected)


def measure_errors(x: np.ndarray) -> dict[str, Errors]:
    """Returns each layer's errors on `x`, rounded to float32."""
    x = x.astype(np.float32)
    dy = draw_normal(ROW_COUNT, seed=1)
    expected = run_float64(x, dy)
    return {
        name: Errors(*map(compute_error, run_layer(x, dy), expected))
        for name, run_layer in LAYERS.items()
    }


def print_errors() -> None:
    noise = draw_normal(ROW_COUNT, seed=0)
    inputs = {f"{offset:g} + randn": offset + noise for offset in (0, 10, 100, 1000, 40000, 1e6)}
    inputs["constant 1234.567"] = np.full_like(noise, 1234.567)
    inputs |= {f"{factor:g} * randn": factor * noise for factor in (1e14, 1e19, 1e30)}
    errors = {label: measure_errors(x) for label, x in inputs.items()}
    for result in Errors._fields:
        print_header(f"The error of {result}, on {ROW_COUNT}x{WIDTH}", ["x", *LAYERS])
        for label, row in errors.items():
            print_row([label, *(f"{getattr(cell, result):.1e}" for cell in row.values())])


def run_blocking(function: Callable[..., object], *arguments: object) -> None:
    jax.block_until_ready(function(*arguments))


def print_times() -> None:
    """Prints what `use_fast_variance=False` costs in time."""
    print_header("Flax's time with use_fast_variance=False, over its default's", ["Step", "Ratio"])
    params = ln.init(WIDTH)
    for row_count in TIMED_ROW_COUNTS:
        x = jax.device_put(draw_normal(row_count, seed=0))
        dy = jax.device_put(draw_normal(row_count, seed=1))
        steps = {"forward": (run_forward, params, x), "training": (run_training, params, x, dy)}
        for step, (function, *arguments) in steps.items():
            calls = {
                name: partial(run_blocking, jax.jit(partial(function, MODULES[name])), *arguments)
                for name in (FAST_FLAX, STABLE_FLAX)
            }
            seconds = time_interleaved(calls, round_count=25)
            ratio = seconds[STABLE_FLAX] / seconds[FAST_FLAX]
            print_row([f"{step} {row_count}x{WIDTH}", f"{ratio:.2f}"])


def draw_chart(path: Path) -> None:
    """Writes a picture of each layer's errors against the offset of its input."""
    noise = draw_normal(ROW_COUNT, seed=0)
    errors = [measure_errors(offset + noise) for offset in OFFSETS]
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    figure.suptitle(
        f"Relative error in float32 on rows of offset + randn({WIDTH}): lower is better"
    )
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    titles = {"y": "output", "dx": "gradient of the input"}
    for panel, (result, title) in zip(panels, titles.items(), strict=True):
        for name, color in COLORS.items():
            curve = [getattr(row[name], result) for row in errors]
            panel.loglog(OFFSETS, curve, color=color, label=name, marker="o", markersize=3)
        panel.axhline(TOLERANCES[result], color="black", linewidth=0.8)
        panel.text(
            OFFSETS[-1], TOLERANCES[result], "our tolerance", ha="right", va="bottom", size=8
        )
        panel.set_title(title)
        panel.set_xlabel("offset")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("largest error / largest value")
    figure.legend(
        handles=panels[0].lines[: len(COLORS)],
        frameon=False,
        loc="outside lower center",
        ncols=len(COLORS),
    )
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="write the error against the offset to this PNG")
    parser.add_argument("--time", action="store_true", help="also time Flax's two settings")
    arguments = parser.parse_args()
    print_errors()
    if arguments.chart:
        draw_chart(arguments.chart)
    if arguments.time:
        print_times()


if __name__ == "__main__":
    main()
