"""The package's imports run one way, and use only JAX's public modules."""

import ast
from pathlib import Path

import pytest

import jax_layernorm

PACKAGE = Path(jax_layernorm.__file__).parent
# Each part may import itself and the parts that it lists.
ALLOWED_IMPORTS = {
    "self_check": ["frontend", "primitives", "backends", "llvm", "core"],
    "frontend": ["primitives", "backends", "llvm", "core"],
    "primitives": ["backends", "llvm", "core"],
    "backends": ["llvm", "core"],
    "llvm": [],
    "core": [],
}


def list_imported_names(directory):
    """Returns the dotted name of everything that the files under `directory` import."""
    names = []
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            if isinstance(node, ast.ImportFrom):
                names += [f"{node.module}.{alias.name}" for alias in node.names]
    assert names
    return names


@pytest.mark.regression
@pytest.mark.parametrize("part", ALLOWED_IMPORTS)
def test_a_part_imports_only_lower_parts(part):
    allowed = tuple(f"jax_layernorm._src.{name}." for name in [part, *ALLOWED_IMPORTS[part]])
    for name in list_imported_names(PACKAGE / "_src" / part):
        assert name.startswith(allowed) or not name.startswith("jax_layernorm")


@pytest.mark.regression
def test_nothing_private_is_imported_from_jax():
    for name in list_imported_names(PACKAGE):
        assert not name.startswith(("jax._", "jaxlib._"))
