"""Counts what a compiled program does, from the text of its HLO."""

import math
import re
from collections import Counter
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"(%\S+) = (.*?) ([a-z-]+)\((.*)")
_COLLECTIVE = re.compile(r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)")
_FREE_OPCODES = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")
_ELEMENTWISE_OPCODES = ("convert", "bitcast", "bitcast-convert", "reduce-precision")


class Instruction(NamedTuple):
    result_bytes: int
    opcode: str
    operands: list[str]
    text: str  # from the operands to the end of the line


type Computation = dict[str, Instruction]


def count_work(hlo: str) -> Counter[str]:
    """Counts "bytes" read and written, "launches", "branches", "collectives", "gathered_bytes"."""
    computations = {name: _parse_computation(text) for name, text in _COMPUTATION.findall(hlo)}
    return _count_computation(computations, re.search(r"\nENTRY (%\S+)", hlo)[1])


def _parse_computation(text: str) -> Computation:
    computation = {}
    for name, result, opcode, rest in _INSTRUCTION.findall(text):
        result_bytes = sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            for kind, bits, shape in re.findall(r"([a-z]+)(\d*)\[(.*?)\]", result)
            if not (opcode == "custom-call" and kind + bits == "s8")  # cuBLAS's workspace
        )
        operands = re.findall(r"%[^,\s]+", rest.split(")")[0])
        computation[name] = Instruction(result_bytes, opcode, operands, rest)
    return computation


def _count_computation(computations: dict[str, Computation], name: str) -> Counter[str]:
    computation = computations[name]
    counts: Counter[str] = Counter()
    for instruction in computation.values():
        called = re.search(r"(?:calls|body)=(%[^,\s]+)", instruction.text)
        if instruction.opcode in ("all-gather", "all-gather-done", "all-to-all"):
            counts["gathered_bytes"] += instruction.result_bytes
        if instruction.opcode in _FREE_OPCODES or instruction.opcode.endswith("-done"):
            continue
        if instruction.opcode == "while":
            trip_count = int(re.search(r"known_trip_count\D+(\d+)", instruction.text)[1])
            for _ in range(trip_count):
                counts += _count_computation(computations, called[1])
        elif instruction.opcode == "async-start":
            counts += _count_computation(computations, called[1])
        elif instruction.opcode == "conditional":
            counts["branches"] += 1
        elif _COLLECTIVE.match(instruction.opcode):
            counts["collectives"] += 1
        else:
            counts["launches"] += 1
            counts["bytes"] += instruction.result_bytes
            for index, operand in enumerate(instruction.operands):
                fraction = _get_read_fraction(computations[called[1]], index) if called else 1
                counts["bytes"] += round(computation[operand].result_bytes * fraction)
    return counts


def _get_read_fraction(fusion: Computation, parameter_index: int) -> float:
    """A fusion that only slices an operand reads only the slices."""

    def get_fraction(name: str) -> float:
        fraction = 0.0
        for user_name, user in fusion.items():
            if name not in user.operands:
                continue
            if user.opcode in ("slice", "dynamic-slice"):
                fraction += user.result_bytes / fusion[name].result_bytes
            else:
                fraction += get_fraction(user_name) if user.opcode in _ELEMENTWISE_OPCODES else 1
        return min(fraction, 1) or 1

    for name, instruction in fusion.items():
        if instruction.opcode == "parameter" and instruction.text.startswith(f"{parameter_index})"):
            return get_fraction(name)
    raise ValueError(f"the fusion has no parameter {parameter_index}")
