"""Imitates a worker of `python -m jax_layernorm` that fails in the section "llvm".

The arguments are an exit status or "hang", and the section.
"""

import sys
import time

fault, section = sys.argv[1:]
print("row", section, flush=True)
if section == "llvm":
    if fault == "hang":
        time.sleep(600)
    sys.exit(int(fault))
