"""The back ends, each of which computes the layer's primitives for one kind of device.

`xla/` is jax.numpy and runs everywhere. `cpu/` and `mosaic_gpu/` are kernels, and `canonical.py`
reshapes operands for them. Start reading at `interface.py`, which says what a back end must do,
and then `dispatch.py`, which selects one for each call.

This directory imports only `llvm/` and `core/`.
"""
