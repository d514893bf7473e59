"""Checks the CPU kernel's values when it is traced for registers of the given number of bytes.

For 16 and 32 bytes, JAX_LAYERNORM_DISABLE_CPU_FEATURES must disable any wider registers.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from reference import assert_close, assert_matches_reference, draw_normal

import jax_layernorm as ln
from jax_layernorm._src.llvm import host

register_bytes = int(sys.argv[1])
if register_bytes == 64:
    # LLVM splits wide vectors and masked accesses, so any processor can run the IR for AVX-512.
    has_feature = host.has_feature
    host.has_feature = lambda name: name in ("avx512f", "avx512bw") or has_feature(name)
assert host.get_register_lanes(np.dtype(np.uint8)) == register_bytes

assert_matches_reference(draw_normal((4200, 1003)), "llvm")
assert_matches_reference(1000 + draw_normal((3, 70_001)), "llvm")
assert_matches_reference(draw_normal((3001, 7), jnp.bfloat16), "llvm")
assert_matches_reference(draw_normal((37, 245), jnp.bfloat16), "llvm", axis=0)
assert_matches_reference(draw_normal((37, 45), np.float16), None)
x = draw_normal((37, 45))
for compute in (
    lambda **options: ln.layer_norm(x, mask=x > -1, **options),
    lambda **options: jax.hessian(lambda x: ln.layer_norm(x, **options)[0])(x[0]),
):
    assert_close(compute(implementation="llvm"), compute(implementation="xla"))
assert jnp.isnan(ln.layer_norm(jnp.full((45, 45), np.nan, jnp.bfloat16), axis=0)).all()
