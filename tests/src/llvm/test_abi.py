"""The structs that the FFI handler reads, against the header of the installed jaxlib."""

import re
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_layernorm._src.llvm import abi

HEADER = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")


def test_the_declared_version_is_that_of_the_header():
    """XLA supports a version for 12 months. After an upgrade, check the layouts and raise it."""
    version = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", HEADER.read_text())
    assert tuple(map(int, version)) == (abi.API_MAJOR, abi.API_MINOR)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to read the header")
def test_the_layouts_match_the_header(tmp_path):
    expected_values = {"XLA_FFI_Extension_Metadata": abi.EXTENSION_METADATA}
    for name, layout in vars(abi).items():
        if not isinstance(layout, np.dtype) or layout.fields is None:
            continue
        struct = f"XLA_FFI_{name}"
        for field, (dtype, offset) in layout.fields.items():
            if not field.startswith("_"):
                member = f"XLA_FFI_{field}" if field[0].isupper() else field
                expected_values[f"offsetof({struct}, {member})"] = offset
                expected_values[f"sizeof((({struct}*)0)->{member})"] = dtype.itemsize
    assert len(expected_values) > 80
    assertions = [
        f'static_assert(({expression}) == {value}, "{expression}");'
        for expression, value in expected_values.items()
    ]
    (tmp_path / "check.cc").write_text("\n".join([f'#include "{HEADER}"', *assertions]))
    command = ["cc", "-fsyntax-only", "-w", "-fpermissive", tmp_path / "check.cc"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
