"""The layer as JAX sees it: five primitives, with a rule for every transformation.

The frontend binds a primitive. JAX then applies the rules here to differentiate, batch, shard and
finally lower it, and the lowering rule calls a back end. This directory may import `backends`,
`llvm` and `core`, but not `frontend`.

Start with definitions.py, and then read the file for the transformation that you are changing:

- Differentiation: autodiff.py has the first order, and xhat_derivatives.py what all higher orders
  reduce to. record_rules.py registers their rules with JAX.
- `vmap`: batching.py.
- Sharding that shows in an array's type: alignment.py makes the operands agree, and
  reduced_axes.py handles `reduced` and `unreduced` operands.
- Running on each device's shard: explicit_axes.py and auto_axes.py, which share shards.py. Under
  Auto axes, XLA calls auto_callback.py, which converts XLA's shardings with auto_tilings.py. Inside
  a `shard_map` over all mesh axes the operands are shards already.
- Compilation: lowering.py. Importing it registers every rule.
"""
