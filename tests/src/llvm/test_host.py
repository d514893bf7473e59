"""Detecting the processor, and running kernels for other register widths than its own."""

import os
import platform

import pytest
from llvmlite import binding as llvm
from processes import run_script

from jax_layernorm._src.llvm import host
from jax_layernorm._src.llvm.vectors import FLOAT32

OVERRIDE = "JAX_LAYERNORM_DISABLE_CPU_FEATURES"
ZEN_5 = ("x86_64-linux", "sse2 avx avx2 f16c avx512f avx512bw avx512bf16")


@pytest.fixture
def detect_features(monkeypatch, fresh_compiler):
    """Provides a function that returns LLVM's feature string for a mocked processor."""

    def detect(triple, features, override=""):
        detected = llvm.FeatureMap(dict.fromkeys(features.split(), True))
        monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
        monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: detected)
        monkeypatch.setenv(OVERRIDE, override)
        host.get_processor.cache_clear()
        return host.format_features(host.get_processor())

    return detect


def test_a_feature_that_is_reported_as_absent_is_disabled(monkeypatch, fresh_compiler):
    reported = llvm.FeatureMap({"avx": True, "avx2": False})
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "x86_64-linux")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: reported)
    monkeypatch.delenv(OVERRIDE, raising=False)
    assert host.format_features(host.get_processor()) == "+avx,-avx2"


def test_sve_is_used_only_where_it_is_detected(detect_features):
    assert detect_features("aarch64-linux", "neon sve sve2") == "+neon,+sve,+sve2"
    assert detect_features("aarch64-linux", "neon sve2") == "+neon,+sve2,-sve"
    assert detect_features("arm64-apple-darwin", "") == "-sve"
    assert detect_features("aarch64-linux", "neon sve", "sve") == "+neon,-sve"


@pytest.mark.parametrize(
    ("override", "lanes"), [("", 16), ("AVX512F", 8), ("sve, avx512f", 8), ("avx", 4)]
)
def test_the_override_disables_a_feature_and_those_that_need_it(override, lanes, detect_features):
    detect_features(*ZEN_5, override)
    assert host.get_register_lanes(FLOAT32) == lanes
    assert host.has_feature("avx512bw") == (lanes == 16)
    assert host.can_convert_float16() == (lanes > 4)


def test_an_unknown_feature_is_named(detect_features):
    with pytest.raises(ValueError, match=f"{OVERRIDE} may name avx512f, avx, sve; got 'avx512'"):
        detect_features(*ZEN_5, "avx512")


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 features")
@pytest.mark.parametrize(
    "register_bytes", sorted({16, 32, 64} - {4 * host.get_register_lanes(FLOAT32)})
)
def test_values_with_other_register_widths(register_bytes):
    override = {16: "avx", 32: "avx512f", 64: os.environ.get(OVERRIDE, "")}[register_bytes]
    run_script("check_register_width.py", register_bytes, **{OVERRIDE: override})
