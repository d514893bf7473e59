"""What the layer is, independently of any device, kernel or JAX transform.

Start with reference.py, which is the whole layer in ordinary jax.numpy operations. equations.py has
mlpack's formulas for one element, which every back end shares. operands.py defines the records that
the rest of the package passes around, activations.py the fused activations, and statistics.py the
method that keeps the mean and the variance accurate.

This folder imports no other part of the package.
"""
