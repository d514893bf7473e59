"""The work of `python -m jax_layernorm`, which checks and times each back end on this machine.

Start reading at `sections.py`. `timing.py` also serves the benchmarks. This directory may import
any other part of `_src`, and no other part imports it.
"""
