"""The back end for every platform: the layer in jax.numpy, arranged for XLA's compiler.

Each pass computes the statistics of the samples, and then applies formulas.py to them. The
statistics have several *forms*. All are equally accurate, but each suits one platform's fusions.

    backend.py          selects the form: start reading here
    formulas.py         y and its derivatives, given xhat and rstd
    checked.py          the form for CPUs
    branchless.py       the forms for accelerators
    merging.py          the single reduction that branchless.py uses for centred samples
    across_devices.py   the statistics of samples that are split across devices
    channel_groups.py   replaces formulas.py for a channels-last group norm on a GPU
    samples.py          sums over a sample, with a mask or across devices
    rounding.py         converts operands to the compute dtype

This directory imports only `core/` and `backends/interface.py`.
"""
