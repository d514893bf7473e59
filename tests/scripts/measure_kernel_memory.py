"""Prints by how many bytes the process grows over as many kernel calls as the argument says."""

import mmap
import sys
from pathlib import Path

import jax
from reference import draw_normal

import jax_layernorm as ln

# This input is large enough that each call allocates a job for the thread pool.
x = draw_normal((512, 128))
params = ln.init(128)


@jax.jit
def call_repeatedly(call_count):
    return jax.lax.fori_loop(
        0, call_count, lambda _, y: ln.apply(params, y, implementation="llvm"), x
    )


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


for _ in range(3):
    call_repeatedly(2000).block_until_ready()
initial_bytes = get_resident_bytes()
call_repeatedly(int(sys.argv[1])).block_until_ready()
print(get_resident_bytes() - initial_bytes)
