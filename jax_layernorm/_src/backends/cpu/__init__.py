"""The CPU back end: kernels that are written in Python, traced into LLVM IR, and run by XLA.

This folder may import `llvm`, `core` and the modules directly under `backends`. Start with
forward.py, which has the two loops of the forward pass, and then read kernel.py, which calls them.

The kernel works on one *block* of samples at a time. It sums the block, derives its statistics, and
writes its results while the block is still in cache. A *group* is a set of samples that share their
parameters (see canonical.py). It is not a group norm's group, which is one sample here.

A block's samples are *rows* or *columns*, according to their layout in memory (blocks.py). A long
sample is summed in *segments* (segments.py). Threads take *tasks*, which are runs of blocks
(schedule.py). Each loop processes one SIMD *tile* per iteration (llvm/tiles.py).

While a program is lowered:

    backend.py            accepts or declines a call, and passes the kernel its buffers
    channel_axes.py       recognises group norms and instance norms
    call_shapes.py        the sizes of a call, from which the next three choose
    block_size.py         how many samples a block has
    variant.py            the static facts that the kernel is compiled for
    schedule.py           the run-time sizes, and the division of the work among threads

In the kernel, from the outside in:

    kernel.py             the entry point, and a thread's loop over its blocks
    addressing.py         where a block lies in each buffer
    workspace.py          a thread's temporary memory
    convergence.py        sums a block until its statistics are accurate
    segments.py           splits long samples, for accuracy and for more threads
    block_statistics.py   derives the statistics from the sums
    channels.py           merges the channels of a group norm
    forward.py            the loops of the forward pass
    backward.py           the loops of the backward pass
    blocks.py             a block's operands, and the order in which the loops visit them
    options.py            the static options of the loops
    reduction.py          adds up the threads' shares of dscale and dbias

derivative.py is a separate kernel, for forward mode and higher derivatives.
"""
