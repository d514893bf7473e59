"""A pytest plugin for .ci/arm. qemu shows its guest the host's /proc/cpuinfo, which LLVM reads."""

import os

from llvmlite import binding as llvm

name, *features = os.environ["EMULATED_PROCESSOR"].split()
llvm.get_host_cpu_name = lambda: name
llvm.get_host_cpu_features = lambda: llvm.FeatureMap(dict.fromkeys(features, True))
