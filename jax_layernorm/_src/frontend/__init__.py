"""Turns a user's arguments into the operands of the layer.

Every public function and Flax module that normalises calls `entry.call_layer`, so start there.

    entry.py          chooses the dtypes, and binds the forward primitive
    options.py        the static arguments of a call
    validation.py     checks and converts each argument on its own
    shapes.py         checks the axes, the parameters and the mask against x's shape
    groups.py         reduces a group norm to an ordinary call
    integers.py       converts integer inputs to floats
    flax_support.py   what the linen and NNX modules share
    contexts.py       the state of `default_implementation` and `linen.accelerate`
    moments.py        the public function `moments`
    pickled_names.py  lets stored pickles of the modules load

This directory imports `primitives`, `backends` and `core`. It does not import Flax at run time,
because Flax is slow to import and the functions do not need it.
"""
