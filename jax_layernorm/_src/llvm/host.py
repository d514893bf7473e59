"""The processor that the kernels are compiled for."""

import os
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import binding as llvm

CACHE_LINE_BYTES = 64
_OVERRIDE = "JAX_LAYERNORM_DISABLE_CPU_FEATURES"
# The features that the override can name, each with those queried here that depend on it.
_DEPENDENT_FEATURES = {
    "avx512f": ("avx512bw", "avx512bf16"),
    "avx": ("avx2", "f16c", "avx512f", "avx512bw", "avx512bf16"),
    "sve": (),
}


class Processor(NamedTuple):
    """In LLVM's terms."""

    triple: str
    name: str
    features: frozenset[str]
    disabled_features: frozenset[str]  # which `name` might imply


@cache
def get_processor() -> Processor:
    triple = llvm.get_process_triple()
    detected = llvm.get_host_cpu_features()
    disabled = {feature for feature, is_present in detected.items() if not is_present}
    if triple.startswith(("aarch64", "arm64")) and not detected.get("sve"):
        disabled.add("sve")  # a virtual machine can hide it, and Apple's cores report sve2
    for feature in os.environ.get(_OVERRIDE, "").lower().replace(",", " ").split():
        if feature not in _DEPENDENT_FEATURES:
            valid_names = ", ".join(_DEPENDENT_FEATURES)
            raise ValueError(f"{_OVERRIDE} may name {valid_names}; got {feature!r}.")
        disabled |= {feature, *_DEPENDENT_FEATURES[feature]} & detected.keys()
    features = frozenset(detected.keys() - disabled)
    return Processor(triple, llvm.get_host_cpu_name(), features, frozenset(disabled))


def format_features(processor: Processor) -> str:
    """LLVM applies the entries in order, and disabling a feature disables those that need it."""
    enabled = [f"+{feature}" for feature in sorted(processor.features)]
    disabled = [f"-{feature}" for feature in sorted(processor.disabled_features)]
    return ",".join(enabled + disabled)


def has_feature(feature: str) -> bool:
    return feature in get_processor().features


def is_arm() -> bool:
    return get_processor().triple.startswith(("aarch64", "arm64"))


def is_system(system: str) -> bool:
    """`system` is "linux", "darwin" or "windows"."""
    return system in get_processor().triple


def can_convert_float16() -> bool:
    return has_feature("f16c") or is_arm()


def get_register_lanes(dtype: np.dtype) -> int:
    """How many elements fill a vector register."""
    if has_feature("avx512f"):
        return 64 // dtype.itemsize
    return (32 if has_feature("avx") else 16) // dtype.itemsize
