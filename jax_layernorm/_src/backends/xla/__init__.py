"""The back end for every platform: the layer in jax.numpy, arranged for XLA's compiler.

Each pass computes the statistics of the samples, and then applies `formulas.py` to them. The
statistics have several *forms*. All are equally accurate, but each suits one compiler's fusions:
`checked.py` has the form for CPUs, and `branchless.py` has those for accelerators.

Start reading at `backend.py`, which selects the form. This folder imports only `core/` and
`backends/interface.py`.
"""
