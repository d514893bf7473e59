"""A user's type checker accepts correct calls, and catches mistakes."""

import inspect
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from flax import nnx
from flax_options import NORMS

import jax_layernorm as ln
from jax_layernorm._src.backends import dispatch
from jax_layernorm._src.frontend import validation

ROOT = Path(__file__).parents[1]
VALID_LINES = """
from typing import assert_type
import flax.linen as nn
import jax
from flax import nnx
import jax_layernorm as ln
Pair = tuple[jax.Array, jax.Array]
x = jax.numpy.ones(4)
rngs = nnx.Rngs(0)
params = ln.init(4, scale_offset=1.0)
assert_type(ln.apply(params, x, center=False, implementation="xla"), jax.Array)
assert_type(ln.rms_norm(x, 2.0, activation=jax.nn.relu, implementation=["xla"]), jax.Array)
assert_type(ln.add_layer_norm(x, x, implementation=("mosaic_gpu", "xla")), Pair)
assert_type(ln.LayerNorm(1e-5, use_bias=False, activation=nn.silu, name="a")(x), jax.Array)
assert_type(ln.RMSNorm(epsilon=1e-5, scale_offset=1.0)(x, residual=x), Pair)
assert_type(ln.nnx.LayerNorm(4, use_bias=False, rngs=rngs)(x, mask=x > 0), jax.Array)
assert_type(ln.nnx.RMSNorm(4, dtype=jax.numpy.bfloat16, rngs=rngs)(x, residual=x), Pair)
assert_type(ln.nnx.accelerate(nnx.Linear(4, 4, rngs=rngs)), nnx.Linear)
assert_type(ln.group_norm(x, 2, channel_axis=1, implementation="reference"), jax.Array)
assert_type(ln.GroupNorm(2, activation=nn.silu)(x), jax.Array)
assert_type(ln.InstanceNorm(feature_axes=1)(x), jax.Array)
assert_type(ln.nnx.GroupNorm(4, None, 2, use_bias=False, rngs=rngs)(x), jax.Array)
assert_type(ln.nnx.InstanceNorm(4, feature_axes=1, rngs=rngs)(x), jax.Array)
with ln.default_implementation("reference"): pass
with ln.linen.accelerate("xla"): pass
assert_type(ln.linen.accelerate()(ln.moments)(x), Pair)
""".strip().splitlines()
INVALID_LINES = """
ln.apply(params, x, centre=False)
ln.rms_norm(x, center=True)
ln.layernorm
ln.layer_norm(x, implementation="XLA")
ln.apply(params, x, implementation=("xla", "cuda"))
ln.LayerNorm(implementation="XLA")
ln.LayerNorm(eps=1e-5)
ln.RMSNorm(use_bias=False)
ln.LayerNorm()(x, residual=x).shape
ln.linen.accelerate("XLA")
ln.default_implementation(("llvm", "reference"))
ln.group_norm(x, 2, axis=1)
ln.nnx.GroupNorm(4, feature_axes=1, rngs=rngs)
ln.nnx.RMSNorm(4)
ln.nnx.LayerNorm(4)
ln.nnx.RMSNorm(4, use_bias=False, rngs=rngs)
ln.nnx.LayerNorm(4, implementation="XLA", rngs=rngs)
""".strip().splitlines()


@pytest.mark.slow
def test_mypy_reports_exactly_the_invalid_lines(tmp_path):
    lines = VALID_LINES + INVALID_LINES
    (tmp_path / "sample.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "sample.py"]
    environment = os.environ | {"MYPYPATH": str(ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    line_numbers = re.findall(r"^sample\.py:(\d+): error", result.stdout, re.MULTILINE)
    reported = {lines[int(number) - 1] for number in line_numbers}
    assert reported == set(INVALID_LINES), result.stdout + result.stderr


def test_the_implementation_type_names_every_back_end():
    assert typing.get_args(validation.BackendName) == dispatch.IMPLEMENTATIONS


@pytest.mark.parametrize("norm", NORMS)
def test_the_nnx_signatures_have_all_of_flax_s_options(norm):
    ours, stock = (inspect.signature(getattr(m, norm).__init__).parameters for m in (ln.nnx, nnx))
    (options,) = typing.get_args(ours["options"].annotation)
    names = ours.keys() - {"options"} | typing.get_type_hints(options).keys()
    assert names == {*stock, "implementation", "scale_offset", "activation"}
