"""The private names in stored pickles of modules still resolve."""

import io
import pickle

import jax
import pytest
from flax import nnx
from processes import run_script

import jax_layernorm as ln


@pytest.mark.regression
def test_the_names_that_version_0_3_0_pickled_resolve():
    module = ln.LayerNorm(activation=jax.nn.silu)
    find_class = pickle.Unpickler(io.BytesIO()).find_class
    assert find_class("jax_layernorm._src.flax_support", "identity_scale") is module.scale_init
    activation_class = find_class("jax_layernorm._src.activations", "FusedActivation")
    assert activation_class is type(module.activation)


def test_a_pickled_name_resolves_before_the_package_is_imported():
    stdout = run_script("load_pickled_name.py", "jax_layernorm._src.activations", "FusedActivation")
    assert stdout == "FusedActivation"


def test_pickled_modules_refer_to_only_two_private_names():
    """If one of these names changes, pickled_names.py needs an alias for the name given here."""
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module_name, name):
            names.add(f"{module_name}.{name}")
            return super().find_class(module_name, name)

    modules = [
        ln.GroupNorm(activation=jax.nn.silu),
        ln.nnx.LayerNorm(4, activation=jax.nn.relu, rngs=nnx.Rngs(0)),
    ]
    RecordingUnpickler(io.BytesIO(pickle.dumps(modules))).load()
    assert {name for name in names if name.startswith("jax_layernorm._src")} == {
        "jax_layernorm._src.core.activations.FusedActivation",
        "jax_layernorm._src.frontend.flax_support.initialize_identity_scale",
    }
