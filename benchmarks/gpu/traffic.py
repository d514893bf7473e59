"""Compiles whole models for a GPU, with none attached, and counts their work beside Flax's.

benchmarks/README.md lists the compiler packages that this needs. Counts are not times.
"""

import argparse
import sys
import time
from collections import Counter
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.cases import GPU_CASES, Case, select_cases
from benchmarks.contenders import CONTENDERS
from benchmarks.gpu import hlo
from benchmarks.gpu.cards import CARDS, get_offline_devices
from benchmarks.programs import jit_step
from jax_layernorm._src.self_check.timing import print_header, print_row

# The limits are per norm, beyond Flax's counts. Group norms and split features are allowed
# `_WIDE_ALLOWANCE` times as much.
MAX_EXTRA_PASSES = 0.5
MAX_EXTRA_LAUNCHES = 0.5
_WIDE_ALLOWANCE = 4
# A smaller tensor stays in the GPU's cache, and is outweighed by the parameters.
_MIN_TENSOR_BYTES = 2**20


class Compilation(NamedTuple):
    counts: Counter[str]
    seconds: float  # of processor time


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.traffic", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="selects the cases that contain any of these")
    parser.add_argument("--card", choices=CARDS, default="H100")
    parser.add_argument("--devices", type=int, default=1, help="the size of an Auto mesh axis")
    parser.add_argument("--split", choices=["batch", "features"], default="batch")
    parser.add_argument("--implementation", choices=["ours", "mosaic_gpu", "xla"], default="ours")
    options = parser.parse_args()
    cases = select_cases(GPU_CASES, options.patterns)
    if not cases:
        parser.error(f"no case matches; the cases are: {'; '.join(map(str, GPU_CASES))}")
    devices = get_offline_devices(CARDS[options.card], options.devices)
    mesh = Mesh(np.array(devices), ("devices",))

    title = f"Per norm, less Flax's: {options.devices} {options.card}, JAX {jax.__version__}"
    print_header(title, ["case", "passes", "launches", "collectives", "compile time ratio"])
    failures = []
    for case in cases:
        has_wide_limits = options.split == "features" or "GroupNorm" in case.name
        allowance = _WIDE_ALLOWANCE if has_wide_limits else 1
        if case.dtype == "bfloat16" and CARDS[options.card].capability < (8, 0):
            case = case._replace(dtype="float16")  # those cards have no bfloat16 matrix product
        for step in case.steps:
            flax, ours = (
                _compile_case(case._replace(split=options.split), name, step, mesh)
                for name in ("Flax", options.implementation)
            )
            extra = {
                key: (ours.counts[key] - flax.counts[key]) / case.norm_count
                for key in ("bytes", "launches", "collectives", "gathered_bytes", "branches")
            }
            shard_bytes = case.tensor_bytes / options.devices
            passes = extra["bytes"] / shard_bytes if shard_bytes >= _MIN_TENSOR_BYTES else 0
            cells = [f"{n:+.2f}" for n in (passes, extra["launches"], extra["collectives"])]
            print_row([f"{case}, {step}", *cells, f"{ours.seconds / flax.seconds:.2f}"])
            excesses = {
                "passes": passes > allowance * MAX_EXTRA_PASSES,
                "launches": extra["launches"] > allowance * MAX_EXTRA_LAUNCHES,
                "collectives": extra["collectives"] > 0,
                "gathers": extra["gathered_bytes"] > shard_bytes,
                "branches": extra["branches"] > 0,
            }
            failures += [f"{case}, {step}: {name}" for name in excesses if excesses[name]]
    if failures:
        print("\nBeyond the limits:", *failures, sep="\n")
    return 1 if failures else 0


def _compile_case(case: Case, contender: str, step: str, mesh: Mesh) -> Compilation:
    """x is padded to a multiple of the device count along the axis that is split."""
    shape = list(case.shape)
    shape[case.split_axis] += -shape[case.split_axis] % mesh.size
    case = case._replace(shape=tuple(shape))
    program, types = jit_step(case, CONTENDERS[contender].build_norm, step, mesh)
    start = time.process_time()
    compiled = program.lower(*types).compile()
    return Compilation(hlo.count_work(compiled.as_text()), time.process_time() - start)


if __name__ == "__main__":
    sys.exit(main())
