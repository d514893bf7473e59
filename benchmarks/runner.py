"""Builds each contender's call for a case, checks that the results agree, and times the calls."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import gpu_clock, isolation, pytorch
from benchmarks.cases import Case, Group
from benchmarks.contenders import CONTENDERS, build_call
from benchmarks.workload import Call, JaxCall, Workload
from jax_layernorm._src.self_check.timing import time_interleaved

_PREPARE_TIMEOUT = 150  # seconds for a batch of GPU cases to compile
_MEASURE_TIMEOUT = 20  # seconds for one GPU case
_MAX_COMPARED_ELEMENTS = 2**24  # of each result
_REFERENCE = "Flax"

type Clock = Callable[[Workload, Mapping[str, Call]], dict[str, float]]
type Times = dict[str, dict[str, float]]  # seconds per call, by step and then by contender
type Result = tuple[Case | str, Times | isolation.JobError]


def run_on_cpu(group: Group, round_count: int) -> Iterator[Result]:
    def time_calls(workload: Workload, calls: Mapping[str, Call]) -> dict[str, float]:
        return time_interleaved(calls, round_count)

    for case in group.cases:
        with jax.enable_x64(case.dtype == "float64"):
            times = prepare_case(case, group.contenders, "cpu", time_calls)()
        yield case, times


def run_on_gpu(group: Group, round_count: int) -> Iterator[Result]:
    """Each case has a process of its own. With no GPU the cases shrink, and run on the CPU."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the GPU
    run_jobs = partial(
        isolation.run_jobs,
        process_count=2 * (os.cpu_count() or 1),
        prepare_timeout=_PREPARE_TIMEOUT,
        measure_timeout=_MEASURE_TIMEOUT,
    )
    (platform,) = run_jobs([_prepare_platform_query])
    if isinstance(platform, isolation.JobError):
        yield "JAX", platform
        return
    cases = [case if platform == "gpu" else case.shrink() for case in group.cases]
    clock = partial(gpu_clock.time_calls, round_count=round_count)
    # PyTorch has a process where JAX starts no back end, since each needs CUPTI to itself.
    names = [name for name in group.contenders if name != "PyTorch"]
    layers = [case for case in cases if pytorch.supports(case) and find_spec("torch")]
    jobs = [partial(prepare_case, case, names, platform, clock) for case in cases]
    results = run_jobs([partial(_prepare_pytorch, layers, platform, clock), *jobs])

    pytorch_times = next(results)
    if isinstance(pytorch_times, isolation.JobError):
        yield "PyTorch", pytorch_times
        pytorch_times = {}
    for case, times in zip(cases, results, strict=True):
        if str(case) in pytorch_times and not isinstance(times, isolation.JobError):
            times = {step: times[step] | pytorch_times[str(case)][step] for step in times}
        yield case, times


def prepare_case(
    case: Case, names: Sequence[str], platform: str, clock: Clock
) -> Callable[[], Times]:
    """Compiles and checks the contenders in `names`, and returns the function that times them."""
    workload = Workload(case, platform)
    calls = {}
    for step in case.steps:
        candidates = {name: build_call(CONTENDERS[name], workload, step) for name in names}
        calls[step] = {name: call for name, call in candidates.items() if call}
    # The reference is compiled first, so that the others reuse its choice of matrix kernels.
    references = [calls[step].get(_REFERENCE) for step in calls]
    others = [call for step in calls for call in calls[step].values() if call not in references]
    with ThreadPoolExecutor() as pool:
        for batch in (references, others):
            lowered = [call.lowered for call in batch if isinstance(call, JaxCall)]
            list(pool.map(jax.stages.Lowered.compile, lowered))
    if _REFERENCE in names:
        for step in calls:
            _check_agreement(case, step, calls[step])
    return lambda: {step: clock(workload, calls[step]) for step in calls}


def _prepare_platform_query() -> Callable[[], str]:
    platform = jax.default_backend()
    return lambda: platform


def _prepare_pytorch(
    cases: Sequence[Case], platform: str, clock: Clock
) -> Callable[[], dict[str, Times]]:
    if cases:  # loads the profiler's libraries while the other jobs compile
        prepare_case(cases[0].shrink(), ["PyTorch"], platform, clock)()
    timers = {str(case): prepare_case(case, ["PyTorch"], platform, clock) for case in cases}
    return lambda: {name: measure() for name, measure in timers.items()}


def _check_agreement(case: Case, step: str, calls: Mapping[str, Call]) -> None:
    expected = _sample_results(calls[_REFERENCE])
    # Leaves out parameter gradients that peers sum in 16 bits, or that include ReLU's slope at 0.
    is_16_bit = jnp.dtype(case.parameter_dtype or case.dtype).itemsize == 2
    if not case.network and (is_16_bit or case.options.activation == "relu"):
        expected = expected[: 4 if case.has_residual else 2]
    for name, call in calls.items():
        if name != _REFERENCE and CONTENDERS[name].is_norm:
            error = _compute_error(case, _sample_results(call), expected)
            if not error <= case.tolerance:
                raise AssertionError(
                    f"{name} differs from {_REFERENCE} on {case}, {step}: "
                    f"the relative error is {error:.2g}"
                )


def _sample_results(call: Call) -> list[np.ndarray]:
    arrays = [r.detach().float() if hasattr(r, "detach") else r for r in call()]  # of PyTorch
    return [np.ravel(array)[-_MAX_COMPARED_ELEMENTS:].astype(np.float32) for array in arrays]


def _compute_error(case: Case, actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """Over all results of a network in the 2-norm, and for the layer alone the largest in any."""
    if case.network:
        reference = np.concatenate(expected)
        return np.linalg.norm(np.concatenate(actual) - reference) / np.linalg.norm(reference)
    # Where ReLU's input is within rounding of zero, either slope is right.
    reduce = partial(np.quantile, q=0.999) if case.options.activation == "relu" else np.max
    pairs = zip(actual, expected, strict=False)  # oneDNN's call returns only y and dx
    return np.max([reduce(np.abs(a - e)) / np.abs(e).max() for a, e in pairs])
