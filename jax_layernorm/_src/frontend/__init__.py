"""Turns a user's arguments into the operands of the layer.

The public functions and the Flax modules all call `entry.call_layer`, so start reading there. It
validates the arguments (`validation`, `shapes`), chooses the dtypes, and binds the forward
primitive. `groups` and `integers` reduce group norms and integer inputs to that ordinary call.
`flax_support` holds what the linen and NNX modules share, `contexts` the state of
`default_implementation` and `linen.accelerate`, and `moments` the function of that name.
`pickled_names` lets stored pickles of the modules load.

This folder may import `primitives`, `backends` and `core`. It does not import Flax at run time,
because Flax is slow to import and the functions do not need it.
"""
