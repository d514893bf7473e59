"""What the layer is, independently of any device, kernel or JAX transform.

Start with reference.py. This directory imports no other part of the package.

    reference.py     the whole layer in ordinary jax.numpy operations
    equations.py     the notation, and the formulas for one element that every back end shares,
                     including those of the fused activations
    operands.py      the records that the rest of the package passes around
    activations.py   which functions are fused activations, and how the others are applied
    statistics.py    the method that keeps the mean and the variance accurate
"""
