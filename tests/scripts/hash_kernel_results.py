"""Prints a digest of the CPU kernel's results, on as many processors as the argument says."""

import hashlib
import os
import sys

import jax
from reference import draw_normal, run_vjp

processor_count = int(sys.argv[1])
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:processor_count])

# The shape of x, the normalised axes, and the shape of the parameters.
CASES = [
    ((3000, 320), -1, 320),
    ((320, 3000), 0, 320),
    ((9000, 1001), -1, 1001),
    ((1, 9000, 32, 4), (1, 3), (1, 1, 32, 4)),
]
for shape, axis, parameter_shape in CASES:
    x = draw_normal(shape)
    scale = draw_normal(parameter_shape, seed=1)
    results = jax.device_get(run_vjp(x, scale, scale, x * x, axis=axis, implementation="llvm"))
    print(hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest())
