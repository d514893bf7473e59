"""Turns a case and a norm into a JAX function, and gives the types of its arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import networks, norms
from benchmarks.cases import Case

type Tree = Any  # of arrays, or of their types


class Operands(NamedTuple):
    """The arguments that have derivatives."""

    x: Tree
    residual: Tree
    params: Tree


class Arguments(NamedTuple):
    """All arguments of a program."""

    operands: Operands
    mask: Tree = None
    dy: Tree = None  # only for the layer alone

    def select(self, step: str) -> "Arguments":
        """Returns the arguments that `step` uses, since each one adds to the time of a call."""
        return self._replace(dy=None) if step == "forward" else self


type Apply = Callable[[Operands], Tree]


def _compute_output(apply: Apply, operands: Operands, dy: None) -> Tree:
    return apply(operands)


def _compute_gradients(apply: Apply, operands: Operands, dy: Array | None) -> Tree:
    """Runs both passes. A barrier takes the place of a loss, so that XLA does not fuse them."""
    y, pullback = jax.vjp(apply, operands)
    if dy is None:
        return pullback(jax.lax.optimization_barrier(y))
    y, dy = jax.lax.optimization_barrier((y, dy))
    return y, pullback(jax.tree.map(lambda _: dy, y))


def _compute_tangent(apply: Apply, operands: Operands, dy: None) -> Tree:
    return jax.jvp(apply, (operands,), (operands,))


def _compute_hessian_vector(apply: Apply, operands: Operands, dy: None) -> Tree:
    return _compute_tangent(partial(_compute_gradients, apply, dy=None), operands, None)[1]


def _compute_laplacian_gradient(apply: Apply, operands: Operands, dy: None) -> Tree:
    """Runs the training step of a physics-informed network."""

    def compute_loss(params: Tree) -> Array:
        hessian = jax.hessian(lambda point: apply(Operands(point, None, params))[0])
        return jnp.mean(jax.vmap(lambda point: jnp.trace(hessian(point)))(operands.x) ** 2)

    return jax.grad(compute_loss)(operands.params)


STEPS = {
    "forward": _compute_output,
    "training": _compute_gradients,
    "tangent": _compute_tangent,
    "Hessian-vector": _compute_hessian_vector,
    "Laplacian gradient": _compute_laplacian_gradient,
}


def build_function(
    case: Case, build_norm: norms.NormFactory, step: str, mesh: Mesh | None = None
) -> Callable[[Arguments], list[Array]]:
    """Returns the function that runs `step` of `case`, with the norm of `build_norm`.

    For the layer alone, its results are y and then, in training, the gradients of the operands.
    """
    if case.network:
        module = _build_network(case, build_norm, mesh)

        def apply(mask: None, operands: Operands) -> Tree:
            return module.apply(operands.params, operands.x)
    else:
        x_type = jax.ShapeDtypeStruct(case.shape[case.is_mapped :], case.dtype)
        norm = build_norm(case.options, x_type)
        if case.is_mapped:
            norm = jax.vmap(norm, (0, 0 if case.transform == "vmap" else None))

        def apply(mask: Array | None, operands: Operands) -> Tree:
            return norm(operands.params, operands.x, mask=mask, residual=operands.residual)

    def run_step(arguments: Arguments) -> list[Array]:
        operands, mask, dy = arguments
        return jax.tree.leaves(STEPS[step](partial(apply, mask), operands, dy))

    return run_step


def get_argument_types(case: Case, mesh: Mesh | None = None) -> Arguments:
    """Returns the arguments' shapes and dtypes. A `mesh` splits all but the parameters."""
    tensor = jax.ShapeDtypeStruct(case.shape, case.dtype, sharding=_get_sharding(case, mesh))
    replicated = mesh and NamedSharding(mesh, PartitionSpec())
    if case.network:
        module = _build_network(case, norms.build_identity, mesh)
        params = jax.eval_shape(module.init, jax.random.key(0), tensor)
        params = jax.tree.map(lambda leaf: leaf.update(sharding=replicated), params)
        return Arguments(Operands(tensor, None, params))
    mapped_shape = case.shape[: case.is_mapped]
    dtype = case.parameter_dtype or case.dtype
    params = {
        name: jax.ShapeDtypeStruct(mapped_shape + shape, dtype, sharding=replicated)
        for name, shape in case.options.get_parameter_shapes(case.shape).items()
    }
    x = tensor.update(shape=case.shape[1:]) if case.transform == "ensemble" else tensor
    residual = tensor if case.has_residual else None
    mask = tensor.update(dtype=bool) if case.has_mask else None
    return Arguments(Operands(x, residual, params), mask, dy=tensor)


def jit_step(
    case: Case, build_norm: norms.NormFactory, step: str, mesh: Mesh | None = None
) -> tuple[jax.stages.Wrapped, list[jax.ShapeDtypeStruct]]:
    """Returns the jitted program and its argument types, as a flat list for cheaper calls."""
    function = build_function(case, build_norm, step, mesh)
    types, structure = jax.tree.flatten(get_argument_types(case, mesh).select(step))
    return jax.jit(lambda *leaves: function(structure.unflatten(leaves))), types


def _get_sharding(case: Case, mesh: Mesh | None) -> NamedSharding | None:
    return mesh and NamedSharding(mesh, PartitionSpec(*[None] * case.split_axis, *mesh.axis_names))


def _build_network(
    case: Case, build_norm: norms.NormFactory, mesh: Mesh | None
) -> networks.NetworkModule:
    def apply_norm(
        x: Array, mask: Array | None = None, residual: Array | None = None, **options: Any
    ) -> norms.Output:
        if case.split == "features" and x.shape == case.shape:
            x = jax.lax.with_sharding_constraint(x, _get_sharding(case, mesh))
        return networks.NormModule(build_norm, norms.NormOptions(**options))(x, mask, residual)

    return networks.NetworkModule(case.network, apply_norm)
