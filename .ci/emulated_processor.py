"""A pytest plugin for .ci/arm, which makes LLVM report the processor in EMULATED_PROCESSOR.

LLVM detects an Arm processor from /proc/cpuinfo, and under qemu-user that file describes the host.
"""

import os

from llvmlite import binding as llvm

name, *features = os.environ["EMULATED_PROCESSOR"].split()
llvm.get_host_cpu_name = lambda: name
llvm.get_host_cpu_features = lambda: llvm.FeatureMap(dict.fromkeys(features, True))
