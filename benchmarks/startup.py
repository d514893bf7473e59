"""Times the import, tracing and compilation in a new process, for this package and for Flax."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np

from jax_layernorm._src.self_check.timing import print_header, print_row

# Each variant is the shape and dtype of x, the name of a module, and the module's options.
_VARIANTS = [
    ((512, 768), "float32", "LayerNorm", {}),
    ((8, 128, 512), "bfloat16", "LayerNorm", {"dtype": jnp.bfloat16}),
    ((64, 1000), "float16", "LayerNorm", {"dtype": jnp.float16}),
    ((32, 100), "float32", "LayerNorm", {"use_bias": False}),
    ((16, 64, 384), "float32", "LayerNorm", {"use_scale": False, "use_bias": False}),
    ((8, 96, 784), "float32", "LayerNorm", {"reduction_axes": 1, "feature_axes": 1}),
    ((4, 256, 1024), "float32", "RMSNorm", {}),
    ((4, 256, 8, 64), "bfloat16", "RMSNorm", {"dtype": jnp.bfloat16}),
]


def _time_variants(package: str) -> list[float]:
    """Returns the CPU seconds after one variant and after all, including `package`'s import."""
    import flax.linen  # noqa: F401  (both packages need it, so it is not timed)

    jax.block_until_ready(jax.jit(jnp.sin)(1.0))  # starts XLA
    start = time.process_time()
    linen = import_module(f"{package}.linen")
    seconds = []
    for shape, dtype, name, options in _VARIANTS:
        x = np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)
        module = getattr(linen, name)(**options)

        def compute_loss(variables: dict, x: jax.Array, module=module) -> jax.Array:
            return jnp.sum(module.apply(variables, x) ** 3)

        shapes = jax.eval_shape(module.init, jax.random.key(0), x)
        variables = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
        jax.block_until_ready(jax.jit(module.apply)(variables, x))
        jax.block_until_ready(jax.jit(jax.grad(compute_loss, (0, 1)))(variables, x))
        seconds.append(time.process_time() - start)
    return [seconds[0], seconds[-1]]


def run(rounds: int) -> None:
    """Prints the median times of `rounds` new processes for each contender."""
    packages = {
        "Flax": "flax",
        "ours, empty cache": "jax_layernorm",
        "ours, warm cache": "jax_layernorm",
    }
    times: dict[str, list[list[float]]] = {name: [] for name in packages}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {"JAX_LAYERNORM_CACHE_DIR": cache_directory}
            for name, package in packages.items():
                printed = subprocess.check_output(
                    [sys.executable, "-m", __name__, package], env=environment
                )
                times[name].append([float(number) for number in printed.split()])
    title = "A forward pass and a gradient, at first use: seconds of processor time"
    print_header(title, ["layer", "1 variant", f"{len(_VARIANTS)} variants"])
    for name, runs in times.items():
        medians = [statistics.median(column) for column in zip(*runs, strict=True)]
        print_row([name, *(f"{median:.2f}" for median in medians)])


if __name__ == "__main__":
    print(*_time_variants(sys.argv[1]))
