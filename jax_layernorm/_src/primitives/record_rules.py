"""Registers differentiation rules that are written in terms of records.

JAX passes a rule flat lists, with special objects for a zero tangent (`ad.Zero`) and for the
operand that is being transposed (`ad.UndefinedPrimal`). The functions here convert those lists to
records, in which None stands for zero, so that the rules themselves contain only mathematics.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_layernorm._src.core.operands import (
    AnyRecord,
    Inputs,
    NormConfig,
    Shaped,
    map_operands,
    unbroadcast,
)
from jax_layernorm._src.primitives import definitions
from jax_layernorm._src.primitives.definitions import PrimitiveParams

type Records = Sequence[Inputs[Array]]  # All operands of one primitive, or their tangents.


def define_jvp(primitive: Primitive, rule: Callable[..., tuple[AnyRecord, AnyRecord]]) -> None:
    """Registers the forward-mode rule of `primitive`.

    Args:
        primitive: The primitive to differentiate.
        rule: A function of the config, the records of operands and the records of their tangents.
            It returns a record of results and a record of their tangents.
    """

    def apply_rule(
        values: Sequence[Array], tangents: Sequence[Array | ad.Zero], params: PrimitiveParams
    ) -> tuple[list[Array], list[Array | ad.Zero]]:
        operands = params.unflatten_operands(values)
        tangent_records = params.unflatten_operands(_replace_zeros(tangents))
        with definitions.enable_operand_precision(values):
            records = rule(params.config, operands, tangent_records)
        results, result_tangents = map(params.flatten_results, records)
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
            for result, tangent in zip(results, result_tangents, strict=True)
        ]

    ad.primitive_jvps[primitive] = apply_rule


def define_transpose(primitive: Primitive, rule: Callable[..., AnyRecord]) -> None:
    """Registers the transpose rule of `primitive`.

    The primitive must be linear in each of its records but the first. JAX transposes it with
    respect to one of them, the *linear record*, and supplies the values of the others.

    Args:
        primitive: The primitive to transpose.
        rule: A function of the config, the abstract values of the linear record, the cotangents of
            the results, and each other record. It returns the cotangents of the linear record.
    """

    def apply_rule(
        cotangents: Sequence[Array | ad.Zero],
        *values: Array | ad.UndefinedPrimal,
        params: PrimitiveParams,
    ) -> list[Array | None]:
        cotangent_record = params.unflatten_results(_replace_zeros(cotangents))
        if not jax.tree.leaves(cotangent_record):
            return [None] * len(values)

        # In `records`, an undefined operand has its abstract value, and every other one is None.
        avals = [value.aval if isinstance(value, ad.UndefinedPrimal) else None for value in values]
        records = params.unflatten_operands(avals)
        linear_index = next(i for i, record in enumerate(records) if jax.tree.leaves(record))
        linear_avals = records[linear_index]
        known_records = params.unflatten_operands(values)
        del known_records[linear_index]

        with definitions.enable_operand_precision(known_records[0]):
            result = rule(params.config, linear_avals, cotangent_record, *known_records)
            records[linear_index] = unbroadcast_record(result, linear_avals)

        # JAX expects one entry for each flat operand: its cotangent, or None if it is known.
        pairs = zip(chain(*records), chain(*params.operands), strict=True)
        return [cotangent for cotangent, is_present in pairs if is_present]

    ad.primitive_transposes[primitive] = apply_rule


def differentiate_expansion(
    expand: Callable[..., AnyRecord], config: NormConfig, primals: Records, tangents: Records
) -> tuple[AnyRecord, AnyRecord]:
    """Derives a forward-mode rule, by having JAX differentiate a primitive's expansion.

    Args:
        expand: The *expansion*: a function of the config and the records of operands that computes
            the primitive's results from other differentiable operations.
        config: The static configuration of the call.
        primals: The records of operands.
        tangents: The records of their tangents.

    Returns:
        The record of results, and the record of their tangents.
    """

    def apply_expansion(perturbed: Records) -> AnyRecord:
        return expand(config, *map(replace_operands, primals, perturbed))

    # An operand whose tangent is zero stays a constant, so JAX computes no terms for it.
    perturbed = tuple(map(select_operands, primals, tangents))
    results, result_tangents = jax.jvp(apply_expansion, [perturbed], [tuple(tangents)])
    return results, result_tangents


def add_terms(terms: Sequence[Array]) -> Any:
    """Returns the sum of `terms`. An empty sum is None, which stands for a zero tangent."""
    return sum(terms[1:], terms[0]) if terms else None


def select_operands[Record: AnyRecord](record: Record, selection: Record) -> Record:
    """Returns `record` with None in each field that is None in `selection`."""
    return map_operands(lambda _, __, value: value, selection, record)


def replace_operands[Record: AnyRecord](record: Record, replacements: Record) -> Record:
    """Returns `record` with each operand replaced by its field in `replacements`, unless None."""
    return map_operands(lambda _, old, new: old if new is None else new, record, replacements)


def unbroadcast_record[Record: AnyRecord](cotangents: AnyRecord, primals: Record) -> Record:
    """Sums each of `cotangents` to the shape of its field in `primals`, and casts it likewise."""

    def unbroadcast_operand(_: object, primal: Shaped, cotangent: Array | None) -> Array | None:
        return None if cotangent is None else unbroadcast(cotangent, primal)

    return map_operands(unbroadcast_operand, primals, cotangents)


def _replace_zeros(values: Sequence[Array | ad.Zero]) -> list[Array | None]:
    return [None if isinstance(value, ad.Zero) else value for value in values]
