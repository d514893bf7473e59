"""Tests every pair of options on every back end, against float64 NumPy and with strict promotion.

A *factor* is an option, and its *levels* are the values that are tried. A case has one level of
each factor, and compiles two CPU kernels. The number of cases is about the product of the two
largest level counts, so adding a factor costs less than adding a fifth level to one.
"""

import math
import os
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pairwise import contains, list_pairs, sample_cases
from reference import assert_close, draw_normal, mlpack

import jax_layernorm as ln

# Each letter is an axis of x: e for examples, r for rows, h for heads, and f and g for features.
LAYOUTS = {"trailing": "erhfg", "inner": "ehfgr", "scattered": "efrhg"}
SIZES = {
    "small": {"e": 2, "r": 7, "h": 3, "f": 9, "g": 8},
    "many_samples": {"e": 2, "r": 701, "h": 3, "f": 9, "g": 8},  # threads take runs of samples
    "wide_samples": {"e": 2, "r": 2, "h": 3, "f": 7, "g": 5717},  # threads take parts of a sample
}
PARAMETER_AXES = {"shared": "fg", "per_head": "hfg", "per_example": "efg", "per_sample": "erhfg"}
MASK_AXES = {"no_mask": None, "full_mask": "erhfg", "broadcast_mask": "ef"}
# Each tuple has the dtype of x and the residual, the parameters' dtype, and the dtype of y.
DTYPES = {
    "float32": ("float32", "float32", "float32"),
    "bfloat16": ("bfloat16", "bfloat16", "bfloat16"),
    "mixed": ("float16", "float32", "float32"),
    "float64": ("float64", "float64", "float64"),
}
ACTIVATIONS = {"linear": None, "relu": jax.nn.relu, "silu": jax.nn.silu}
FACTORS = {
    "parameter_axes": list(PARAMETER_AXES),
    "dtypes": list(DTYPES),
    "layout": list(LAYOUTS),
    "size": list(SIZES),
    "mask": list(MASK_AXES),
    "activation": list(ACTIVATIONS),
    "parameters": ["scale+bias", "scale", "bias"],
    "residual": ["no_residual", "residual"],
    "center": ["centered", "rms"],
    "mean": ["zero_mean", "large_mean"],
    "scale_offset": ["no_offset", "offset"],
}
# The CPU kernel handles parameters for each head only in the trailing layout, so pairs of levels
# alone would not combine each shape of parameters with each way of dividing work between threads.
THREADED_TRIPLES = [
    {"layout": "trailing", "parameter_axes": axes, "size": size}
    for axes, size in product(PARAMETER_AXES, ["many_samples", "wide_samples"])
]
CASES = sample_cases(FACTORS, THREADED_TRIPLES, seed=1)
GPU_KERNEL_FACTORS = FACTORS | {
    "dtypes": ["float32", "bfloat16", "mixed"],
    "size": ["small"],
    "mask": ["no_mask"],
}
GPU_KERNEL_CASES = sample_cases(GPU_KERNEL_FACTORS)


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: "-".join(case.values()))


@pytest.fixture
def strict_promotion(case):
    with jax.numpy_dtype_promotion("strict"), jax.enable_x64(case["dtypes"] == "float64"):
        yield


def get_shape(case, full_axes="erhfg"):
    """Returns the shape of x, with size 1 along the axes that `full_axes` does not name."""
    sizes = SIZES[case["size"]]
    return tuple(sizes[axis] if axis in full_axes else 1 for axis in LAYOUTS[case["layout"]])


def get_options(case):
    return {
        "axis": tuple(map(LAYOUTS[case["layout"]].index, "fg")),
        "epsilon": 0.01,
        "center": case["center"] == "centered",
        "dtype": jnp.dtype(DTYPES[case["dtypes"]][2]),
        "scale_offset": 1.0 if case["scale_offset"] == "offset" else 0.0,
        "activation": ACTIVATIONS[case["activation"]],
    }


def draw_arguments(case):
    """Returns the differentiable inputs, the mask, and the cotangents of the outputs."""
    x_dtype, parameter_dtype, y_dtype = map(jnp.dtype, DTYPES[case["dtypes"]])
    shape = get_shape(case)
    mean = 0
    if case["mean"] == "large_mean":
        mean = 30 if x_dtype.itemsize == 2 else 1000
    inputs = {"x": (mean + draw_normal(shape, np.float64)).astype(x_dtype)}
    cotangents = {"y": draw_normal(shape, y_dtype, seed=1)}
    if case["residual"] == "residual":
        inputs["residual"] = draw_normal(shape, x_dtype, seed=2)
        cotangents["residual_out"] = draw_normal(shape, x_dtype, seed=3)
    parameter_shape = get_shape(case, PARAMETER_AXES[case["parameter_axes"]])
    for seed, name in enumerate(case["parameters"].split("+"), start=4):
        inputs[name] = draw_normal(parameter_shape, parameter_dtype, seed)
    mask = None
    if mask_axes := MASK_AXES[case["mask"]]:
        mask = draw_normal(get_shape(case, mask_axes), seed=6) > -0.5
    if case["activation"] == "relu":  # a rounding error may cross its derivative's discontinuity
        cotangents["y"][abs(compute_preactivation(case, inputs, mask)[0]) < 1e-3] = 0
    return inputs, mask, cotangents


def add_residual(inputs):
    """Returns x plus any residual, rounded to the dtype of x."""
    return inputs["x"] + inputs["residual"] if "residual" in inputs else inputs["x"]


def standardize(case, inputs, mask, dxhat):
    """Returns xhat, and the dx that `dxhat` gives."""
    options = get_options(case)
    x = add_residual(inputs)
    ones = np.ones([x.shape[axis] for axis in options["axis"]])
    arguments = options["axis"], options["epsilon"], options["center"], mask
    return mlpack(x, ones, 0 * ones, dxhat, *arguments)[:2]


def compute_preactivation(case, inputs, mask):
    """Returns gamma * xhat + beta, gamma and xhat."""
    xhat, _ = standardize(case, inputs, mask, dxhat=np.zeros(get_shape(case)))
    gamma = 1
    if "scale" in inputs:
        gamma = np.float64(inputs["scale"]) + get_options(case)["scale_offset"]
    return gamma * xhat + np.float64(inputs.get("bias", 0)), gamma, xhat


def compute_expected(case, inputs, mask, cotangents):
    """Returns the outputs and the gradients, in float64."""
    y, gamma, xhat = compute_preactivation(case, inputs, mask)
    dy = np.float64(cotangents["y"])
    if case["activation"] == "relu":
        dy = dy * (y > 0)
        y = np.maximum(y, 0)
    elif case["activation"] == "silu":
        sigmoid = 1 / (1 + np.exp(-y))
        dy = dy * (sigmoid + y * sigmoid * (1 - sigmoid))
        y = y * sigmoid
    _, dx = standardize(case, inputs, mask, gamma * dy)
    dx += np.float64(cotangents.get("residual_out", 0))
    terms = {"x": dx, "residual": dx, "scale": dy * xhat, "bias": dy}
    gradients = {}
    for name, value in inputs.items():
        broadcast_axes = tuple(axis for axis, size in enumerate(value.shape) if size == 1)
        gradients[name] = terms[name].sum(broadcast_axes, keepdims=True)
    return {"y": y, "residual_out": add_residual(inputs)}, gradients


def run_step(options, inputs, mask, cotangents):
    """Returns the outputs of inference, those of training, and the gradients."""

    def apply_layer(inputs):
        if "residual" not in inputs:
            return {"y": ln.layer_norm(**inputs, mask=mask, **options)}
        y, residual_out = ln.add_layer_norm(**inputs, mask=mask, **options)
        return {"y": y, "residual_out": residual_out}

    outputs, pullback = jax.vjp(apply_layer, inputs)
    return apply_layer(inputs), outputs, *pullback(cotangents)


def lower_step(case, implementation, arguments):
    options = get_options(case) | {"implementation": implementation}
    return jax.jit(partial(run_step, options)).lower(*arguments)


def assert_case_matches_reference(case, implementation):
    arguments = draw_arguments(case)
    inputs, _, cotangents = arguments
    expected_outputs, expected_gradients = compute_expected(case, *arguments)
    *all_outputs, gradients = lower_step(case, implementation, arguments).compile()(*arguments)
    is_float64 = case["dtypes"] == "float64"
    tolerances = {"y": 1e-12 if is_float64 else 1e-5, "residual_out": 0}
    for outputs, name in product(all_outputs, cotangents):
        assert outputs[name].dtype == cotangents[name].dtype, name
        assert_close(outputs[name], expected_outputs[name], tolerances[name], name)
    for name, expected in expected_gradients.items():
        assert gradients[name].dtype == inputs[name].dtype, name
        assert_close(gradients[name], expected, 1e-12 if is_float64 else 2e-5, f"d{name}")


@parametrize_cases(CASES)
@pytest.mark.xla_for("cuda", "tpu")
@pytest.mark.no_gpu_kernel("the next test runs the GPU kernel, on the levels that it supports")
def test_outputs_and_gradients(case, implementation, strict_promotion, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert_case_matches_reference(case, implementation)


@parametrize_cases(GPU_KERNEL_CASES)
def test_outputs_and_gradients_on_the_gpu_kernel(case, gpu_kernels, strict_promotion):
    assert_case_matches_reference(case, "mosaic_gpu")


@parametrize_cases([case for case in CASES if case["size"] == "wide_samples"])
def test_llvm_has_the_same_bits_for_any_thread_count(case, cpu, strict_promotion, monkeypatch):
    arguments = draw_arguments(case)
    programs = set()
    results = []
    for thread_count in (1, 64):
        monkeypatch.setattr(os, "cpu_count", lambda count=thread_count: count)
        lowered = lower_step(case, "llvm", arguments)
        programs.add(lowered.as_text())
        results.append(lowered.compile()(*arguments))
    assert len(programs) == 2, "the samples are too narrow to be split between threads"
    jax.tree.map(np.testing.assert_array_equal, *results)


@pytest.mark.parametrize(
    ("factors", "required", "cases"),
    [(FACTORS, THREADED_TRIPLES, CASES), (GPU_KERNEL_FACTORS, [], GPU_KERNEL_CASES)],
    ids=["all", "gpu_kernel"],
)
def test_few_cases_contain_every_pair(factors, required, cases):
    for partial_case in [*required, *list_pairs(factors)]:
        assert any(contains(case, partial_case) for case in cases), partial_case
    assert len(cases) < 2 * math.prod(sorted(map(len, factors.values()))[-2:])
