"""The kernel for NVIDIA's GPUs, written in Pallas Mosaic GPU.

It runs only if the caller passes `implementation="mosaic_gpu"`. A *row* is one sample, and its
*width* is its number of features.

A *block* of 128 threads loads a *tile* of whole rows into its registers, and computes each pass
from there. Start reading at `kernels.py`, which has the arithmetic for one tile. `register_tile.py`
lays a tile out over the threads, `grid.py` distributes the tiles over blocks, and `backend.py`
decides which calls the kernel supports. In names, gmem is the GPU's global memory, and smem is the
shared memory of one block.

This directory imports only `core/`, `backends/interface.py` and `backends/canonical.py`.
"""
