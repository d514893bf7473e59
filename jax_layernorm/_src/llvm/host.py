"""Describes the processor that this process runs on, for which the kernels are compiled."""

import os
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import binding as llvm

from jax_layernorm._src.llvm.errors import call_llvmlite

CACHE_LINE_BYTES = 64
_ARM_ARCHITECTURES = ("aarch64", "arm64")
_OVERRIDE_VARIABLE = "JAX_LAYERNORM_DISABLE_CPU_FEATURES"
# Each key is a feature that the variable can disable. Its value lists the features that depend on
# it, among those that the kernels pass to `has_feature`.
_DEPENDENT_FEATURES = {
    "avx512f": ("avx512bw", "avx512bf16"),
    "avx": ("avx2", "f16c", "avx512f", "avx512bw", "avx512bf16"),
    "sve": (),
}


class Processor(NamedTuple):
    """A processor, in LLVM's names.

    Attributes:
        triple: The architecture and the operating system, such as "x86_64-unknown-linux-gnu".
        name: The model, such as "znver3".
        features: The instruction set extensions that the kernels may use, such as "avx2".
        disabled_features: The extensions that LLVM must not use, even if the model implies them.
    """

    triple: str
    name: str
    features: frozenset[str]
    disabled_features: frozenset[str]


@cache
def get_processor() -> Processor:
    """Returns this processor, without the features in JAX_LAYERNORM_DISABLE_CPU_FEATURES.

    Raises:
        ValueError: The variable names a feature that it cannot disable.
        CompilerError: llvmlite failed.
    """
    detected = call_llvmlite(_detect_processor)
    disabled = set()
    for feature in os.environ.get(_OVERRIDE_VARIABLE, "").lower().replace(",", " ").split():
        if feature not in _DEPENDENT_FEATURES:
            valid_names = ", ".join(_DEPENDENT_FEATURES)
            raise ValueError(f"{_OVERRIDE_VARIABLE} may name {valid_names}; got {feature!r}.")
        disabled |= {feature, *_DEPENDENT_FEATURES[feature]} & detected.features
    return detected._replace(
        features=detected.features - disabled,
        disabled_features=detected.disabled_features | disabled,
    )


def _detect_processor() -> Processor:
    triple = llvm.get_process_triple()
    reported = llvm.get_host_cpu_features()
    present = frozenset(feature for feature, is_present in reported.items() if is_present)
    absent = frozenset(reported.keys() - present)
    if triple.startswith(_ARM_ARCHITECTURES) and "sve" not in present:
        # LLVM would infer SVE from the model, although a virtual machine can hide it, or from the
        # "sve2" that Apple's cores report.
        absent |= {"sve"}
    return Processor(triple, llvm.get_host_cpu_name(), present, absent)


def format_features(processor: Processor) -> str:
    """Returns LLVM's feature string for `processor`, such as "+avx,+avx2,-avx512f".

    LLVM applies the entries in order, and enabling a feature enables those that it depends on.
    The disabled features therefore come last.
    """
    enabled = [f"+{feature}" for feature in sorted(processor.features)]
    disabled = [f"-{feature}" for feature in sorted(processor.disabled_features)]
    return ",".join(enabled + disabled)


def has_feature(feature: str) -> bool:
    return feature in get_processor().features


def is_arm() -> bool:
    return get_processor().triple.startswith(_ARM_ARCHITECTURES)


def is_system(system: str) -> bool:
    """Returns whether the operating system is `system`: "linux", "darwin" or "windows"."""
    return system in get_processor().triple


def can_convert_float16() -> bool:
    """Returns whether the processor has instructions that convert to and from float16."""
    return has_feature("f16c") or is_arm()


def get_register_lanes(dtype: np.dtype) -> int:
    """Returns how many elements of `dtype` fill a vector register. SVE's width is not used."""
    if has_feature("avx512f"):
        return 64 // dtype.itemsize
    return (32 if has_feature("avx") else 16) // dtype.itemsize
