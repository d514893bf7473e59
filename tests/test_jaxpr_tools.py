"""The table in docs/transforms.md: what each tool does with the layer, and with the formula."""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import checkify, jet, roofline
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from reference import assert_close, draw_normal

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("cpu")

PAGE = Path(__file__).parents[1] / "docs" / "transforms.md"
X = draw_normal((64, 128))
X_TYPE = jax.ShapeDtypeStruct(X.shape, X.dtype)


@pytest.fixture(scope="module")
def formula():
    names = {"jax": jax}
    exec(re.search(r"```python\n(def apply_formula\(.*?)```", PAGE.read_text(), re.S)[1], names)
    return partial(names["apply_formula"], scale=1.0, bias=0.0)


def build_pallas_call(norm, **options):
    def run_kernel(x_ref, y_ref):
        y_ref[...] = norm(x_ref[...])

    return pl.pallas_call(run_kernel, out_shape=X_TYPE, **options)


def lower_for_platform(platform, function):
    return jax.jit(function).trace(X).lower(lowering_platforms=(platform,))


def test_the_pallas_interpreter_runs_the_layer_and_the_formula(formula):
    for norm in (ln.layer_norm, formula):
        assert_close(build_pallas_call(norm, interpret=True)(X), ln.layer_norm(X))


def test_only_the_formula_lowers_in_a_tpu_kernel(formula):
    lower_for_platform("tpu", build_pallas_call(formula))
    with pytest.raises(NotImplementedError, match="layer_norm_forward"):
        lower_for_platform("tpu", build_pallas_call(ln.layer_norm))


def test_the_layer_does_not_lower_in_a_mosaic_gpu_kernel():
    def run_kernel(x_ref, y_ref):
        y_ref[...] = ln.layer_norm(plgpu.load(x_ref, layout=plgpu.Layout.WGMMA, optimized=False))

    with pytest.raises(NotImplementedError, match="layer_norm_forward"):
        lower_for_platform("cuda", plgpu.kernel(run_kernel, out_type=X_TYPE))


def test_cost_estimators_count_only_the_formula(formula):
    for norm, is_counted in [(ln.layer_norm, False), (formula, True)]:
        _, result = roofline.roofline(norm)(X_TYPE)
        assert (result.unfused_flops > 0) == is_counted
        assert (pl.estimate_cost(norm, X_TYPE).flops > 0) == is_counted


def test_cost_analysis_counts_only_xla():
    def count_flops(implementation):
        layer = jax.jit(partial(ln.layer_norm, implementation=implementation))
        return layer.lower(X).compile().cost_analysis()["flops"]

    assert count_flops("llvm") == -1
    assert count_flops("xla") > X.size


def test_jet_expands_only_the_formula(formula):
    direction = draw_normal(X.shape, seed=1)
    _, (tangent,) = jet.jet(formula, (X,), ((direction,),))
    assert_close(tangent, jax.jvp(ln.layer_norm, (X,), (direction,))[1], 1e-4)
    with pytest.raises(KeyError, match="layer_norm_forward"):
        jet.jet(ln.layer_norm, (X,), ((direction,),))


def test_float_checks_do_not_report_a_nan_in_the_layer():
    error, y = checkify.checkify(ln.layer_norm, checkify.float_checks)(jnp.full(4, jnp.inf))
    assert jnp.isnan(y).all()
    assert error.get() is None
