"""The forward and the backward kernel, each one pass over operands of canonical shapes.

Both compute a tile's statistics first. They then process the tile in slices of its features, so
that only one slice of the parameters occupies registers at a time. `backends/canonical.py` defines
the canonical shapes.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_layernorm._src.backends.interface import GpuSpec
from jax_layernorm._src.backends.mosaic_gpu.grid import Kernel, map_tiles
from jax_layernorm._src.backends.mosaic_gpu.register_tile import Ref, RegisterTile
from jax_layernorm._src.core import activations, equations
from jax_layernorm._src.core.operands import (
    Inputs,
    NormConfig,
    Outputs,
    get_residual_out_dtype,
    map_operands,
)
from jax_layernorm._src.core.statistics import compute_statistics


def run_forward(config: NormConfig, gpu: GpuSpec, inputs: Inputs[Array]) -> Outputs[Array]:
    """Returns y, and x + residual if there is a residual."""
    dtypes = Outputs[Any](y=config.dtype)
    if inputs.residual is not None:
        dtypes = Outputs(config.dtype, get_residual_out_dtype(inputs.x, inputs.residual))
    kernel = Kernel("layer_norm_forward", partial(_forward_tile, config), flops_per_element=8)
    return map_tiles(kernel, gpu, dtypes, inputs)


def run_backward(
    config: NormConfig, gpu: GpuSpec, inputs: Inputs[Array], cotangents: Outputs[Array]
) -> Inputs[Array]:
    """Returns the gradients of x and of the parameters that are present."""
    dtypes = Inputs[Any](*map_operands(lambda _, operand: operand.dtype, inputs))
    dtypes = dtypes._replace(epsilon=None)
    kernel = Kernel("layer_norm_backward", partial(_backward_tile, config), flops_per_element=16)
    return map_tiles(kernel, gpu, dtypes, inputs, cotangents)


def _forward_tile(
    config: NormConfig, tile: RegisterTile, outputs: Outputs[Ref], inputs: Inputs[Ref]
) -> None:
    """Normalises the rows of one tile. `grid.Kernel` describes the references."""
    x = tile.load_rows(inputs.x).astype(jnp.float32)
    if outputs.residual_out is not None:
        x += tile.load_rows(inputs.residual).astype(jnp.float32)
        residual_out = x.astype(outputs.residual_out.dtype)
        tile.store_rows(outputs.residual_out, residual_out)
        x = residual_out.astype(jnp.float32)
    xhat = compute_statistics(tile, x, inputs.epsilon, config.center).standardize(tile, x)
    for register_slice, gmem_slice in tile.split_features():
        xhat_slice = xhat[:, register_slice]
        y = equations.compute_output(
            xhat_slice, *_load_parameters(config, tile, inputs, gmem_slice)
        )
        if config.activation:
            y = activations.apply_fused(config.activation, y)
        tile.store_slice(outputs.y.at[:, gmem_slice], y)


def _backward_tile(
    config: NormConfig,
    tile: RegisterTile,
    gradients: Inputs[Ref],
    inputs: Inputs[Ref],
    cotangents: Outputs[Ref],
) -> None:
    """Stores dx for the rows of one tile, and adds their terms to the parameter gradients."""
    x = tile.load_rows(inputs.x).astype(jnp.float32)
    dy = tile.load_rows(cotangents.y)
    statistics = compute_statistics(tile, x, inputs.epsilon, config.center)
    xhat = statistics.standardize(tile, x)
    dxhat_slices = []
    for register_slice, gmem_slice in tile.split_features():
        gamma, beta = _load_parameters(config, tile, inputs, gmem_slice)
        dy_slice = dy[:, register_slice].astype(jnp.float32)
        if config.activation:
            y = equations.compute_output(xhat[:, register_slice], gamma, beta)
            dy_slice = activations.differentiate_fused(config.activation, y, dy_slice)
        terms = equations.compute_parameter_gradients(dy_slice, xhat[:, register_slice])
        for accumulator, term in zip((gradients.scale, gradients.bias), terms, strict=True):
            if accumulator is not None:
                accumulator.add(register_slice, term)
        # Without the barrier, NVIDIA's assembler, ptxas, would delay this product until dx is
        # computed, and would keep both dy and gamma in registers until then.
        dxhat_slices.append(lax.optimization_barrier(dy_slice * gamma))

    dresidual = None
    if cotangents.residual_out is not None:
        # Starting the load here lets it complete while the means are computed.
        dresidual = tile.load_rows(cotangents.residual_out)
    dxhat = jnp.concatenate(dxhat_slices, 1)
    mean_dxhat = tile.broadcast(tile.mean(dxhat)) if config.center else 0.0
    mean_dxhat_xhat = tile.broadcast(tile.mean(dxhat * xhat))
    rstd = tile.broadcast(statistics.rstd)
    dx = equations.compute_input_gradient(dxhat, xhat, rstd, mean_dxhat, mean_dxhat_xhat)
    tile.store_rows(gradients.x, dx if dresidual is None else dx + dresidual.astype(jnp.float32))


def _load_parameters(
    config: NormConfig, tile: RegisterTile, inputs: Inputs[Ref], gmem_slice: slice
) -> tuple[Array | float, Array | float]:
    """Returns gamma and beta for the features in `gmem_slice`."""
    gamma: Array | float = 1.0
    if inputs.scale is not None:
        scale = tile.load_slice(inputs.scale.at[gmem_slice]).astype(jnp.float32)
        gamma = equations.compute_gamma(scale, config.scale_offset)
    if inputs.bias is None:
        return gamma, 0.0
    return gamma, tile.load_slice(inputs.bias.at[gmem_slice]).astype(jnp.float32)
