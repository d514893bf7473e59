"""A worker of `python -m jax_layernorm` with one small case. Its argument is the section."""

import sys

from jax_layernorm import __main__ as command
from jax_layernorm._src.self_check import sections

sections.CASES = [sections.Case("LayerNorm", "float32", (8, 64))]
sys.exit(command.main(["--worker", sys.argv[1]]))
