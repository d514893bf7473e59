"""Times the layer beside the peers that are installed, alone and inside models.

The suite "gpu" runs on a GPU, and the others on the CPU. With no GPU it is a rehearsal: the inputs
shrink, and the figures mean nothing.
"""

import argparse
import os
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import jax

from benchmarks import onednn, runner, startup
from benchmarks.cases import get_suites, select_cases
from benchmarks.report import print_report
from benchmarks.workload import MESH_SIZE

# Keeps glibc from returning freed memory to the system, so that no library pays for page faults.
_PINNED_ALLOCATOR = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
}
_PACKAGES = ("jax", "flax", "llvmlite", "torch", "equinox", "onnxruntime")


def main() -> int:
    options = _parse_options()
    suites = get_suites(options.seed)
    cases = [case for name in options.suites for g in suites.get(name, []) for case in g.cases]
    if options.patterns and not select_cases(cases, options.patterns):
        sys.exit(f"No case matches {options.patterns}. The cases are: {'; '.join(map(str, cases))}")

    jax.config.update("jax_platforms", "cpu")  # GPU cases run in other processes
    if "meshes" in options.suites:
        jax.config.update("jax_num_cpu_devices", MESH_SIZE)
    if options.suites != ["gpu"]:
        _set_up_cpu(options.allocator)
    print(", ".join(f"{name} {metadata.version(name)}" for name in filter(find_spec, _PACKAGES)))

    failure_count = 0
    for name in options.suites:
        if name == "startup":
            startup.run(options.rounds)
            continue
        run_group = runner.run_on_gpu if name == "gpu" else runner.run_on_cpu
        reports = {}
        for group in suites[name]:
            group = group._replace(cases=select_cases(group.cases, options.patterns))
            if group.cases:
                reports[group.title] = print_report(group, run_group(group, options.rounds))
        failure_count += sum(report.failure_count for report in reports.values())
        if name == "headline" and options.chart and reports:
            from benchmarks import chart

            ratios = {dtype: report.training_ratios for dtype, report in reports.items()}
            chart.draw_chart(ratios, options.chart)
    return 1 if failure_count else 0


def _parse_options() -> argparse.Namespace:
    names = [*get_suites(seed=0), "startup"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=names[:1], help=f"any of {', '.join(names)}")
    parser.add_argument(
        "-k",
        dest="patterns",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="selects the cases whose description contains any of these",
    )
    parser.add_argument("--allocator", choices=["pinned", "default"], default="pinned")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seed", type=int, default=0, help="selects the drawn shapes")
    parser.add_argument("--chart", type=Path, help="where the headline suite saves its chart")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"unknown suites {sorted(unknown)}; choose from {', '.join(names)}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1; got {options.rounds}")
    return options


def _set_up_cpu(allocator: str) -> None:
    """Restarts the process if the allocator must be pinned, and describes the machine."""
    if allocator == "pinned" and not _PINNED_ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | _PINNED_ALLOCATOR)
    from jax_layernorm._src.llvm import host  # needs llvmlite, which a GPU machine may lack

    print(f"{host.get_processor().name}, {os.cpu_count()} cores, {allocator} allocator")
    print(f"oneDNN {onednn.get_version() or 'not found'}")


if __name__ == "__main__":
    sys.exit(main())
