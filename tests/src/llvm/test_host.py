"""The choice of processor, and kernels for other instruction sets than the present one."""

import os
import platform
from pathlib import Path

import pytest
from llvmlite import binding as llvm
from processes import run_python

from jax_layernorm._src.llvm import host
from jax_layernorm._src.llvm.vectors import FLOAT32

OVERRIDE = "JAX_LAYERNORM_DISABLE_CPU_FEATURES"
ZEN_5 = ("x86_64-linux", "sse2 avx avx2 f16c avx512f avx512bw avx512bf16")


@pytest.fixture
def detect_features(monkeypatch):
    """Returns the features for LLVM, on a machine that it describes as given."""

    def detect(triple, features, override=""):
        detected = llvm.FeatureMap(dict.fromkeys(features.split(), True))
        monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
        monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: detected)
        monkeypatch.setenv(OVERRIDE, override)
        host.get_processor.cache_clear()
        return host.format_features(host.get_processor())

    yield detect
    host.get_processor.cache_clear()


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


CHECKS = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import jax, jax.numpy as jnp, numpy as np, jax_layernorm as ln
    from reference import assert_close, check, normal
    from jax_layernorm._src.llvm import host
    exec(sys.argv[2])
    check(normal((4200, 1003)), "llvm")
    check(1000 + normal((3, 70_001)), "llvm")
    check(normal((3001, 7), jnp.bfloat16), "llvm")
    check(normal((37, 245), jnp.bfloat16), "llvm", axis=0)
    check(normal((37, 45), np.float16), None)
    x = normal((37, 45))
    for step in (
        lambda **options: ln.layer_norm(x, mask=x > -1, **options),
        lambda **options: jax.hessian(lambda x: ln.layer_norm(x, **options)[0])(x[0]),
    ):
        assert_close(step(implementation="llvm"), step(implementation="xla"))
    assert jnp.isnan(ln.layer_norm(jnp.full((45, 45), np.nan, jnp.bfloat16), axis=0)).all()
"""
# LLVM splits wide vectors and masked accesses, so any processor runs the IR that AVX-512 gets.
TRACE_FOR_AVX512 = """
has_feature = host.has_feature
host.has_feature = lambda name: name in ("avx512f", "avx512bw") or has_feature(name)
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 features")
@pytest.mark.parametrize(
    "register_bytes", sorted({16, 32, 64} - {4 * host.get_register_lanes(FLOAT32)})
)
def test_values_with_other_register_widths(register_bytes):
    override = {16: "avx", 32: "avx512f", 64: os.environ.get(OVERRIDE, "")}[register_bytes]
    patch = TRACE_FOR_AVX512 if register_bytes == 64 else ""
    run_python(CHECKS, Path(__file__).parents[2], patch, **{OVERRIDE: override})
