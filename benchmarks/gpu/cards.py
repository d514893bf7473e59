"""NVIDIA cards that programs can be compiled for on a machine with no GPU."""

import importlib.util
import os
from typing import NamedTuple

import jax
from jax.experimental import topologies


class CompileTarget(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # of a multiprocessor; CUDA keeps 1 KiB for each block


CARDS = {
    "T4": CompileTarget("Tesla T4", (7, 5), 40, 64 * 1024),
    "A100": CompileTarget("NVIDIA A100-SXM4-80GB", (8, 0), 108, 164 * 1024),
    "L4": CompileTarget("NVIDIA L4", (8, 9), 58, 100 * 1024),
    "H100": CompileTarget("NVIDIA H100 80GB HBM3", (9, 0), 132, 228 * 1024),
    "B200": CompileTarget("NVIDIA B200", (10, 0), 148, 228 * 1024),
    "RTX5090": CompileTarget("NVIDIA GeForce RTX 5090", (12, 0), 170, 100 * 1024),
}

_TARGET = """
platform_name: "CUDA"
device_description_str: "{card.name}"
gpu_device_info {{
  cuda_compute_capability {{
    major: {card.capability[0]}  minor: {card.capability[1]}  feature_extension: {extension}
  }}
  core_count: {card.multiprocessors}  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {per_block}
  shared_memory_per_core: {card.shared_bytes}  l2_cache_size: 52428800
  device_memory_size: 85899345920  memory_bandwidth: 3350000000000
}}
"""


def get_offline_devices(card: CompileTarget, device_count: int = 1) -> list[jax.Device]:
    """Devices to compile for. Call this before JAX has started a back end."""
    nvidia = importlib.util.find_spec("nvidia.cu13")
    root = os.environ["CUDA_ROOT"] = next(iter(nvidia.submodule_search_locations))
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_cuda_data_dir={root}"
    jax.config.update("jax_platforms", "cpu")
    extension = "ACCELERATED_FEATURES" if card.capability >= (9, 0) else "NONE"
    target = _TARGET.format(card=card, extension=extension, per_block=card.shared_bytes - 1024)
    shape = f"1x1x{device_count}"
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology=shape)
    return topology.devices
