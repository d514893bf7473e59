"""Runs the layer alone with PyTorch's eager kernels."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from benchmarks.cases import Case
from benchmarks.norms import EPSILON, apply_affine
from benchmarks.workload import Call, Workload

if TYPE_CHECKING:
    from torch import Tensor


def supports(case: Case) -> bool:
    return not (case.network or case.is_mapped or case.has_residual)


def build_call(workload: Workload, step: str) -> Call:
    """Returns the call that runs `step`. On a GPU, that call does not wait for its kernels."""
    import torch
    from torch.nn import functional

    device = "cuda" if workload.platform == "gpu" else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise NotImplementedError("PyTorch sees no GPU")

    def convert_array(array: np.ndarray) -> "Tensor":
        """Returns a tensor of x's dtype, by way of bytes, since PyTorch cannot read bfloat16."""
        if array.dtype == bool:
            return torch.tensor(array, device=device)
        bits = torch.tensor(array.astype(workload.case.dtype).view(np.uint8), device=device)
        return bits.view(getattr(torch, workload.case.dtype)).requires_grad_(step == "training")

    operands, mask, dy = jax.tree.map(convert_array, workload.draw_arguments().select(step))
    x, _, params = operands
    options = workload.case.options
    norm = functional.layer_norm if options.center else functional.rms_norm
    size = (x.shape[options.axis],)
    weights = [params[name] for name in ("scale", "bias") if name in params]

    def apply_stock() -> "Tensor":
        return norm(x, size, *weights, eps=EPSILON)

    def apply_transposed() -> "Tensor":
        y = norm(x.movedim(options.axis, -1), size, *weights, eps=EPSILON)
        return y.movedim(-1, options.axis)

    def apply_with_separate_affine() -> "Tensor":
        return apply_affine(options, norm(x, size, eps=EPSILON), *weights)

    def apply_with_activation() -> "Tensor":
        return getattr(functional, options.activation)(apply_stock())

    def apply_with_mask() -> "Tensor":  # PyTorch's layer takes no mask.
        count = mask.sum(-1, True)
        centered = x - (x * mask).sum(-1, True) / count
        variance = (centered * centered * mask).sum(-1, True) / count
        return apply_affine(options, centered * (variance + EPSILON).rsqrt(), *weights)

    def apply_group_norm() -> "Tensor":
        # With the channels last, this view has PyTorch's channels_last memory format.
        channels_first = x.movedim(options.axis, 1)
        y = functional.group_norm(channels_first, options.group_count, *weights, eps=EPSILON)
        if options.activation:
            y = getattr(functional, options.activation)(y)
        return y.movedim(1, options.axis)

    apply = apply_stock if options.axis == -1 else apply_transposed
    if options.group_count:
        apply = apply_group_norm
    elif options.needs_separate_affine:
        apply = apply_with_separate_affine
    elif options.activation:
        apply = apply_with_activation
    elif mask is not None:
        apply = apply_with_mask
    if dy is None:
        return lambda: [apply()]
    inputs = jax.tree.leaves(operands)

    def run_training_step() -> list["Tensor"]:
        y = apply()
        return [y, *torch.autograd.grad(y, inputs, dy)]

    return run_training_step
