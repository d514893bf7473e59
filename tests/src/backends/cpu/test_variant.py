"""A new length or image size reuses the kernels that earlier ones compiled."""

from functools import partial

import jax
import numpy as np
import pytest

import jax_layernorm as ln
from jax_layernorm._src.llvm import compiler

pytestmark = pytest.mark.usefixtures("cpu")


def compute_gradients(axis, x, scale):
    y, pullback = jax.vjp(partial(ln.layer_norm, axis=axis, implementation="llvm"), x, scale, scale)
    return pullback(y)


def compute_mapped_tangents(axis, x, scale):
    """x is broadcast against the tangents, so the derivative kernel gets strides."""
    layer = partial(ln.layer_norm, scale=scale, axis=axis, implementation="llvm")
    return jax.vmap(lambda tangent: jax.jvp(layer, (x,), (tangent,))[1])(jax.numpy.stack([x, x]))


# The step, the shape of x, the normalised axes and the shape of the scale. None is the length.
CASES = {
    "channels_first": (compute_gradients, (2, 96, None), 1, (96,)),
    "instance_first": (compute_gradients, (2, 96, None), 2, (1, 96, 1)),
    "instance_last": (compute_gradients, (2, None, 96), 1, (1, 1, 96)),
    "groups_first": (compute_gradients, (2, 8, 12, None), (2, 3), (1, 8, 12, 1)),
    "groups_last": (compute_gradients, (2, None, 8, 12), (1, 3), (1, 1, 8, 12)),
    "image": (compute_gradients, (2, None, 96), (1, 2), (1, 1, 96)),
    "width": (compute_gradients, (128, None), 1, (None,)),
    "heads": (compute_gradients, (4, None, 96), 2, (None, 96)),
    "derivative_of_rows": (compute_mapped_tangents, (2, None, 96), 2, (96,)),
    "derivative_of_instances": (compute_mapped_tangents, (2, 96, None), 2, (1, 96, 1)),
}


@pytest.mark.regression
@pytest.mark.parametrize("case", CASES)
def test_the_number_of_compiled_functions_is_bounded(case, monkeypatch):
    step, shape, axis, scale_shape = CASES[case]
    compiled_functions = []
    link_function = compiler.link_function

    def record_function(function):
        compiled_functions.append(function.name)
        return link_function(function)

    def lower_step(length):
        types = [
            jax.ShapeDtypeStruct([size or length for size in sizes], np.float32)
            for sizes in (shape, scale_shape)
        ]
        jax.jit(partial(step, axis)).lower(*types)

    monkeypatch.setattr(compiler, "link_function", record_function)
    lower_step(1001)
    compiled_functions.clear()
    for length in (700, 811, 922, 1030, 1147):
        lower_step(length)
    assert compiled_functions == []
