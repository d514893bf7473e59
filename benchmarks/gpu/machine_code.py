"""Compiles the GPU kernels to machine code for several cards, with no GPU, and reports on it.

    python -m benchmarks.gpu.machine_code [width ...]

benchmarks/README.md lists the compiler packages that this needs. It fails if a kernel spills, needs
more shared memory than the card has, accesses a tensor by under 16 bytes, or moves too many bytes.
"""

import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.sharding import Mesh

from benchmarks.cases import Case, get_kernel_cases
from benchmarks.contenders import CONTENDERS
from benchmarks.gpu.cards import CARDS, CompileTarget, get_offline_devices
from benchmarks.programs import jit_step
from jax_layernorm._src.self_check.timing import print_header, print_row

WIDTHS = (64, 200, 768, 1280, 4096, 7168, 8184, 8192)
MAX_PASSES = 5.5  # for a training step that could do with 5


def lower_training(
    case: Case, contender: str, mesh: Mesh | None = None, platforms: tuple[str, ...] | None = None
) -> jax.stages.Lowered:
    program, types = jit_step(case, CONTENDERS[contender].build_norm, "training", mesh)
    return program.trace(*types).lower(lowering_platforms=platforms)


def count_passes(case: Case, lowered: jax.stages.Lowered) -> float:
    """Bytes that the kernels move, in multiples of x's. Partial sums are written and then read."""
    moved = 0
    for line in lowered.as_text().splitlines():
        if "custom_call @mosaic_gpu" in line:
            read, written = line.rpartition(" : ")[2].split(" -> ")
            sums = re.findall(r"tensor<\S+?>", written)[1:] if "backward" in line else []
            for shape, bits in re.findall(r"<([\dx]+)x[a-z]+(\d+)>", read + written + str(sums)):
                moved += math.prod(map(int, shape.split("x"))) * int(bits) // 8
    return moved / case.tensor_bytes


class Kernel(NamedTuple):
    """The columns of the report. Sizes are in bytes; the last three count machine instructions."""

    registers: int
    spilled: int
    shared: int
    instructions: int
    wide_accesses: int  # to global memory, of 16 bytes or more
    narrow_accesses: int  # reading epsilon is one

    @classmethod
    def read(cls, dumps: Path, direction: str) -> "Kernel":
        def dump(suffix: str) -> str:
            return next(dumps.glob(f"layer_norm_{direction}_*.{suffix}")).read_text()

        registers = int(re.search(r"Used (\d+) registers", dump("ptxas"))[1])
        spilled = int(re.search(r"(\d+) bytes spill stores", dump("ptxas"))[1])
        shared = int(re.search(r"smem_scratch_bytes=(\d+)", dump("resources.txt"))[1])
        opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z]\S*)", dump("sass_ctrl"))
        accesses = [opcode for opcode in opcodes if re.match(r"((LD|ST)G?|ATOMG?|REDG?)\b", opcode)]
        wide = sum(".128" in opcode or ".256" in opcode for opcode in accesses)
        return cls(registers, spilled, shared, len(opcodes), wide, len(accesses) - wide)


def main(widths: tuple[int, ...] = WIDTHS) -> None:
    cards = [card for card in CARDS.values() if card.capability >= (8, 0)]
    # Mosaic keeps to the first target that it sees, so each card has a process of its own.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        faults = [
            fault for found in pool.map(_report_card, cards, repeat(widths)) for fault in found
        ]
    if faults:
        sys.exit(f"Faults in: {', '.join(faults)}")


def _report_card(card: CompileTarget, widths: tuple[int, ...]) -> list[str]:
    mesh = Mesh(get_offline_devices(card), "devices")
    columns = ["case", *(field.replace("_", " ") for field in Kernel._fields), "passes"]
    print_header(f"{card.name}, JAX {jax.__version__}", columns)
    # With no GPU attached, Mosaic assumes an H100 whatever the target is.
    with mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: card.capability):
        return [
            fault for case in get_kernel_cases(widths) for fault in _report_case(case, card, mesh)
        ]


def _report_case(case: Case, card: CompileTarget, mesh: Mesh) -> Iterator[str]:
    """Prints the two kernels' rows, and yields the names of those at fault."""
    with (
        tempfile.TemporaryDirectory() as dumps,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=dumps),
    ):
        lowered = lower_training(case, "mosaic_gpu", mesh)
        lowered.compile()
        kernels = {name: Kernel.read(Path(dumps), name) for name in ("forward", "backward")}
    moved = count_passes(case, lowered)
    if moved > MAX_PASSES + 3 * case.has_residual:
        yield f"{case} on {card.name}"
    for direction, kernel in kernels.items():
        print_row(
            [f"{case} {direction}", *map(str, kernel), f"{moved:.2f}" * (direction != "forward")]
        )
        if kernel.spilled or kernel.narrow_accesses > 1 or kernel.shared + 1024 > card.shared_bytes:
            yield f"{case} {direction} on {card.name}"


if __name__ == "__main__":
    main(tuple(map(int, sys.argv[1:])) or WIDTHS)
