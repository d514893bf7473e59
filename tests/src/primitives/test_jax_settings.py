"""JAX's compilation cache and its partitioner decide whether a kernel runs under Auto mesh axes."""

import json
import logging
from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from pairwise import sample_cases
from processes import run_script
from reference import apply_formula, assert_close

import jax_layernorm as ln

pytestmark = pytest.mark.usefixtures("cpu", "unoptimized")

POINTER_FLAG = "jax_remove_custom_partitioning_ptr_from_cache_key"
HAS_GSPMD = jax.__version_info__ < (0, 12, 1)
X = np.tile(np.float32([1, 2, 3, 4]), (8, 1))
LAYER_NORM_ROWS = np.tile([-1.341641, -0.447214, 0.447214, 1.341641], (8, 1))
RMS_NORM_ROWS = np.tile([0.365148, 0.730297, 1.095445, 1.460593], (8, 1))


@pytest.fixture
def update_config():
    """Yields `jax.config.update`, and restores the settings that these tests change."""
    names = [
        POINTER_FLAG,
        "jax_compilation_cache_dir",
        "jax_enable_compilation_cache",
        "jax_persistent_cache_min_compile_time_secs",
        "jax_use_shardy_partitioner",
    ]
    previous = {name: jax.config.values[name] for name in names}
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    yield jax.config.update
    for name, value in previous.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture
def cache(update_config, tmp_path):
    compilation_cache.set_cache_dir(str(tmp_path))


def create_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))


def shard_batch(x, axis_type=AxisType.Auto):
    return jax.device_put(x, NamedSharding(create_mesh(axis_type), P("data")))


def lower_norm(norm=ln.layer_norm, implementation=None):
    """Lowers a new function under Auto axes.

    All such programs have the same name and the same epsilon, so only the norm distinguishes them.
    """
    return jax.jit(lambda x: norm(x, epsilon=1e-8, implementation=implementation)).lower(
        shard_batch(X)
    )


def has_kernel(lowered):
    return "@CustomSPMDPartitioning" in lowered.as_text()


@pytest.mark.regression
@pytest.mark.parametrize("implementation_names", [None, ("llvm", "xla")], ids=str)
@pytest.mark.parametrize(
    ("has_flag", "reason"), [(False, "jax_compilation_cache_dir"), (True, POINTER_FLAG)]
)
def test_a_cache_selects_xla_and_logs_why(
    has_flag, reason, implementation_names, update_config, tmp_path, caplog
):
    update_config(POINTER_FLAG, has_flag)
    assert has_kernel(lower_norm(implementation=implementation_names))
    update_config("jax_compilation_cache_dir", str(tmp_path))
    with caplog.at_level(logging.INFO, "jax_layernorm"):
        assert not has_kernel(lower_norm(implementation=implementation_names))
    assert "on xla; not llvm: under Auto mesh axes" in caplog.text
    assert reason in caplog.text


@pytest.mark.usefixtures("cache")
def test_a_disabled_cache_keeps_the_kernel(update_config):
    update_config(POINTER_FLAG, True)
    update_config("jax_enable_compilation_cache", False)
    assert has_kernel(lower_norm())


@pytest.mark.regression
@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("implementation_name", [None, "llvm"])
def test_a_cache_works_under_set_mesh(implementation_name):
    with jax.set_mesh(create_mesh()):
        lowered = lower_norm(implementation=implementation_name)
        assert_close(lowered.compile()(shard_batch(X)), LAYER_NORM_ROWS)
    assert has_kernel(lowered) == (implementation_name == "llvm")


@pytest.mark.regression
@pytest.mark.usefixtures("cache")
def test_the_pointer_flag_does_not_confuse_two_norms(update_config):
    update_config(POINTER_FLAG, True)
    assert_close(lower_norm(ln.layer_norm).compile()(shard_batch(X)), LAYER_NORM_ROWS)
    assert_close(lower_norm(ln.rms_norm).compile()(shard_batch(X)), RMS_NORM_ROWS)
    with pytest.raises(ValueError, match=f"'llvm' does not support.*{POINTER_FLAG}=True"):
        lower_norm(implementation="llvm")


@pytest.mark.regression
@pytest.mark.parametrize("is_distributed", [False, True])
def test_a_cache_that_is_set_after_lowering_does_not_confuse_two_norms(
    is_distributed, update_config, tmp_path, monkeypatch
):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: is_distributed)
    layer_norm = lower_norm(ln.layer_norm)
    rms_norm = lower_norm(ln.rms_norm)
    assert has_kernel(layer_norm) and has_kernel(rms_norm)
    update_config("jax_compilation_cache_dir", str(tmp_path))
    update_config(POINTER_FLAG, True)
    assert_close(layer_norm.compile()(shard_batch(X)), LAYER_NORM_ROWS)
    assert_close(rms_norm.compile()(shard_batch(X)), RMS_NORM_ROWS)


@pytest.mark.regression
@pytest.mark.usefixtures("cache")
def test_a_cache_that_is_unset_but_still_open_never_returns_a_kernel(update_config, tmp_path):
    """A cached executable would call a kernel that a new process has not loaded."""
    update_config(POINTER_FLAG, True)
    lower_norm().compile()  # This opens the cache.
    update_config("jax_compilation_cache_dir", None)
    entry_count = len(list(tmp_path.iterdir()))
    for _ in range(2):
        assert_close(lower_norm().compile()(shard_batch(X)), LAYER_NORM_ROWS)
    assert len(list(tmp_path.iterdir())) == entry_count + 2


@pytest.mark.regression
def test_gspmd_selects_xla_and_refuses_a_named_kernel(update_config, monkeypatch, caplog):
    update_config("jax_use_shardy_partitioner", False)
    assert has_kernel(lower_norm()) != HAS_GSPMD
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    with caplog.at_level(logging.INFO, "jax_layernorm"):
        lowered = lower_norm()
    assert "jax_use_shardy_partitioner=False selects GSPMD" in caplog.text
    assert_close(lowered.compile()(shard_batch(X)), apply_formula(X))
    with pytest.raises(ValueError, match=r"'llvm' does not support.*GSPMD"):
        lower_norm(implementation="llvm")


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Manual], ids=str)
def test_other_axis_types_keep_the_kernel_under_every_setting(axis_type, update_config):
    update_config(POINTER_FLAG, True)
    update_config("jax_use_shardy_partitioner", False)
    layer = partial(
        ln.layer_norm, implementation=None
    )  # A new object, so that it is lowered again.
    if axis_type == AxisType.Manual:
        layer = jax.shard_map(layer, mesh=create_mesh(), in_specs=P("data"), out_specs=P("data"))
        x = shard_batch(X)
    else:
        x = shard_batch(X, axis_type)
    compiled = jax.jit(layer).lower(x).compile()
    assert 'target="jax_layernorm_forward' in compiled.as_text()
    assert_close(compiled(x), LAYER_NORM_ROWS)


FACTORS = {
    "cache": ["none", "cold", "warm"],
    "pointer_flag": [False, True],
    "shardy": [True, False],
    "set_mesh": [False, True],
    "axis_type": ["auto", "explicit", "manual"],
    "x64": [False, True],
    "jit": [False, True],
    "implementation": [None, "llvm"],
    "source": ["environment", "update"],
}
# Each row of the table in docs/sharding.md depends on more than two factors.
REQUIRED_CASES = [
    {"axis_type": "auto", "implementation": name, **settings}
    for name in FACTORS["implementation"]
    for settings in [
        {"shardy": True, "cache": "none"},
        {"shardy": True, "cache": "warm", "pointer_flag": False, "set_mesh": True},
        {"shardy": True, "cache": "warm", "pointer_flag": True},
        {"shardy": False},
    ]
]


def get_expected_outcome(case):
    """Returns "llvm" or "xla" for the back end that runs, or the setting that a refusal names."""
    is_named = case["implementation"] == "llvm"
    if case["axis_type"] != "auto":
        return "llvm"
    if HAS_GSPMD and not case["shardy"]:
        return "GSPMD" if is_named else "xla"
    if case["cache"] == "none":
        return "llvm"
    if not is_named:
        return "xla"
    return POINTER_FLAG if case["pointer_flag"] else "llvm"


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    sample_cases(FACTORS, REQUIRED_CASES),
    ids=lambda case: "-".join(map(str, case.values())),
)
def test_pairs_of_settings_in_new_processes(case, tmp_path):
    """The script compares each result with that of implementation="xla" on one device."""
    settings = {
        POINTER_FLAG: case["pointer_flag"],
        "jax_use_shardy_partitioner": case["shardy"],
        "jax_enable_x64": case["x64"],
        "jax_num_cpu_devices": 4,
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_raise_persistent_cache_errors": True,
    }
    if case["cache"] != "none":
        settings["jax_compilation_cache_dir"] = str(tmp_path)
    environment = {}
    if case["source"] == "environment":
        environment = {name.upper(): value for name, value in settings.items()}
        settings = {}
    arguments = json.dumps(case), json.dumps(settings)
    expected = get_expected_outcome(case)
    for _ in range(2 if case["cache"] == "warm" else 1):
        report = json.loads(run_script("run_under_settings.py", *arguments, **environment))
        if expected not in ("llvm", "xla"):
            assert expected in report["refusal"]
            return
        assert report["backends"] == [expected]
    if case["cache"] == "warm":
        uses_custom_partitioning = case["axis_type"] == "auto" and expected == "llvm"
        assert (report["cache_miss_count"] > 0) == uses_custom_partitioning
