"""Compiles the CPU kernel for other processors, and counts the instructions of its inner loops.

    python -m benchmarks.cpu_compile [--targets neon avx512] [--dtypes float32] [--dump DIRECTORY]

The counts are not times. The command fails if an inner loop spills registers or moves single lanes.
"""

import argparse
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

import jax_layernorm as ln
from jax_layernorm._src.backends.cpu import backward, forward
from jax_layernorm._src.llvm import compiler, ffi, functions, host
from jax_layernorm._src.llvm.vectors import FLOAT32

_ARM = "aarch64-unknown-linux-gnu"
_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = "sse2 avx avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
# Each target's LLVM triple, processor name and features.
TARGETS = {
    "neon": (_ARM, "neoverse-n1", "neon"),
    "sve": (_ARM, "neoverse-v1", "neon sve"),
    "avx2": (_X86, "haswell", _AVX2),
    "avx512": (_X86, "skylake-avx512", _AVX512),
    "avx512bf16": (_X86, "znver5", f"{_AVX512} avx512bf16"),
}
# The loops of each pass, and the number of registers that one iteration processes.
_PASSES = {
    "forward": (("accumulate_moments", "write_outputs"), forward.TILE_REGISTERS),
    "backward": (("accumulate_all_sums", "write_gradients"), backward.TILE_REGISTERS),
}
_SHAPE = (512, 512)

_INNER_LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t[a-z].*\n)*?\t[a-z].*\s\1\n)", re.MULTILINE)
_SPILL = re.compile(r"[xyz]mm.*\(%rsp\)|\(%rsp\).*[xyz]mm|\bq\d+,.*\[sp")
_ONE_LANE = re.compile(r"(ld1|st1)\b.*}\[\d+\]|v?(pinsr|pextr|insertps|extractps).*\(")


def _compile_inner_loops(dtype: str, axis: int) -> dict[str, str]:
    """Returns the assembly of each subroutine's main loop on the fast path, by its name."""
    machine = compiler.get_target_machine(host.get_processor())
    loops: dict[str, str] = {}

    def record_loop(function: ir.Function) -> str:
        assembly = machine.emit_assembly(compiler.optimize_module(str(function.module), machine))
        if bodies := [body for _, body in _INNER_LOOP.findall(assembly)]:
            loops.setdefault(function.name, max(bodies, key=len))  # the fast path is traced first
        return function.name

    def run_step(x: jax.Array, scale: jax.Array) -> object:
        options = {"axis": axis, "implementation": "llvm"}
        y, pullback = jax.vjp(lambda *inputs: ln.layer_norm(*inputs, **options), x, scale, scale)
        return pullback(y)

    functions._compile_function.cache_clear()
    with (
        mock.patch.object(compiler, "link_function", record_loop),
        mock.patch.object(ffi, "_register_handler"),
    ):
        jax.jit(run_step).lower(np.ones(_SHAPE, dtype), np.ones(_SHAPE[axis], np.float32))
    return loops


def _report_case(target: str, dtype: str, axis: int, dump_directory: Path | None) -> list[str]:
    """Prints one row of the table, and returns a message for each fault in its loops."""
    loops = _compile_inner_loops(dtype, axis)
    cells = [target, dtype, "rows" if axis else "columns"]
    label = "-".join(cells)
    faults = []
    for names, register_count in _PASSES.values():
        assembly = "".join(loops[name] for name in names)
        element_count = register_count * host.get_register_lanes(FLOAT32)
        cells.append(f"{len(assembly.splitlines()) / element_count:.2f}")
        if match := _SPILL.search(assembly) or _ONE_LANE.search(assembly):
            faults.append(f"{label}: a spill or a single lane in {names}: {match[0]}")
    if dump_directory:
        listings = [f"{name}:\n{assembly}" for name, assembly in loops.items()]
        (dump_directory / f"{label}.s").write_text("\n".join(listings))
    print("|", " | ".join(cells), "|", flush=True)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--dump", type=Path, help="a directory for the loops' assembly")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()

    print("| target | dtype | samples | forward, per element | backward, per element |")
    print("|---|---|---|---:|---:|")
    faults = []
    for target in options.targets:
        triple, name, features = TARGETS[target]
        processor = host.Processor(triple, name, frozenset(features.split()), frozenset())
        with mock.patch.object(host, "get_processor", return_value=processor):
            for dtype, axis in [*((dtype, 1) for dtype in options.dtypes), (options.dtypes[0], 0)]:
                faults += _report_case(target, dtype, axis, options.dump)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
