"""Seconds per call on a GPU. In a rehearsal, a CPU's times stand in for those of the kernels."""

import math
import statistics
import time
from collections.abc import Mapping

import jax

from benchmarks.workload import Call, JaxCall, Workload

_PROFILED_CALL_COUNT = 9
_BURST_SECONDS = 0.008


def time_calls(workload: Workload, calls: Mapping[str, Call], round_count: int) -> dict[str, float]:
    """Time in kernels for the layer alone. For a network it includes the gaps between them."""
    if workload.case.network:
        return _time_queues(calls, round_count)
    times = {}
    for name, call in calls.items():
        time_kernels = _time_jax_kernels if isinstance(call, JaxCall) else _time_pytorch_kernels
        times[name] = time_kernels(call, workload.platform == "gpu")
    return times


def _time_queues(calls: Mapping[str, JaxCall], round_count: int) -> dict[str, float]:
    """The median of interleaved bursts."""
    call_counts = {
        name: max(math.ceil(_BURST_SECONDS / _time_burst(call, 3)), 3)
        for name, call in calls.items()
    }
    bursts: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(round_count):
        for name, call in calls.items():
            bursts[name].append(_time_burst(call, call_counts[name]))
    return {name: statistics.median(times) for name, times in bursts.items()}


def _time_burst(call: JaxCall, call_count: int) -> float:
    call()
    start = time.perf_counter()
    for _ in range(call_count):
        results = call.program(*call.arguments)
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / call_count


def _time_jax_kernels(call: JaxCall, has_gpu: bool) -> float:
    """The sum of each kernel's median duration."""
    if not has_gpu:
        return _time_burst(call, _PROFILED_CALL_COUNT)
    from jax.experimental.mosaic.gpu import profiler

    cupti = profiler.Cupti(finalize=False)
    measure = cupti.measure(call.program, aggregate=False, iterations=_PROFILED_CALL_COUNT)
    _, traces = measure(*call.arguments)
    milliseconds = sum(
        statistics.median(duration for _, duration in launches)
        for launches in zip(*traces, strict=True)
    )
    return milliseconds / 1e3


def _time_pytorch_kernels(call: Call, has_gpu: bool) -> float:
    import torch

    activities = torch.profiler.ProfilerActivity
    synchronize = torch.cuda.synchronize if has_gpu else torch.cpu.synchronize
    call()
    synchronize()
    with torch.profiler.profile(
        activities=[activities.CUDA if has_gpu else activities.CPU]
    ) as trace:
        for _ in range(_PROFILED_CALL_COUNT):
            call()
        synchronize()
    field = "self_device_time_total" if has_gpu else "self_cpu_time_total"
    microseconds = sum(getattr(event, field) for event in trace.key_averages())
    return microseconds / 1e6 / _PROFILED_CALL_COUNT
