"""Differentiates two sharded norms under one case of test_jax_settings.py, and prints a report.

The arguments are that case, and the settings to pass to `jax.config.update`, both as JSON.
"""

import contextlib
import json
import logging
import re
import sys
from functools import partial
from logging.handlers import BufferingHandler

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_trees_close, draw_normal

import jax_layernorm as ln

case, settings = map(json.loads, sys.argv[1:])
for name, value in settings.items():
    jax.config.update(name, value)

dtype = np.float64 if case["x64"] else np.float32
x, dy = 1 + draw_normal((2, 8, 32), dtype)
scale = draw_normal(32, dtype, seed=1)
axis_type = AxisType.Explicit if case["axis_type"] == "explicit" else AxisType.Auto
mesh = jax.make_mesh((4,), ("data",), (axis_type,))


def run_vjp(layer, x, scale, dy):
    y, pullback = jax.vjp(layer, x, scale)
    return y, pullback(dy)


def run_sharded(norm):
    layer = partial(norm, implementation=case["implementation"])
    if case["axis_type"] == "manual":
        layer = jax.shard_map(layer, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    step = jax.jit(partial(run_vjp, layer)) if case["jit"] else partial(run_vjp, layer)
    shardings = [NamedSharding(mesh, spec) for spec in (P("data"), P(), P("data"))]
    with jax.set_mesh(mesh) if case["set_mesh"] else contextlib.nullcontext():
        return jax.device_get(step(*jax.device_put([x, scale, dy], shardings)))


# With equal epsilons, the two programs differ in nothing but the norm.
norms = [partial(norm, epsilon=1e-6) for norm in (ln.layer_norm, ln.rms_norm)]
expected = [
    jax.jit(partial(run_vjp, partial(norm, implementation="xla")))(x, scale, dy) for norm in norms
]
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
log = BufferingHandler(capacity=1000)
logging.getLogger("jax_layernorm").addHandler(log)
logging.getLogger("jax_layernorm").setLevel(logging.INFO)
try:
    actual = [run_sharded(norm) for norm in norms]
except ValueError as error:
    report = {"refusal": str(error)}
else:
    assert_trees_close(actual, expected, 1e-12 if case["x64"] else 2e-5)
    backends = {re.search(r" on (\w+)", record.getMessage())[1] for record in log.buffer}
    report = {
        "backends": sorted(backends),
        "cache_miss_count": sum(event.endswith("cache_misses") for event in events),
    }
print(json.dumps(report))
