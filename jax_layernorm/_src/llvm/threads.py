"""A parallel loop on XLA's thread pool.

A job is one run of the loop, and a task is one of its iterations. The caller is the thread on which
XLA runs the kernel. It schedules workers on the pool, and then runs tasks as they do, until none is
left to claim.
"""

from collections.abc import Callable

from llvmlite import ir

from jax_layernorm._src.llvm import abi, host
from jax_layernorm._src.llvm.functions import (
    Parameter,
    Signature,
    compile_function,
    split_arguments,
    subroutine,
)
from jax_layernorm._src.llvm.memory import WORD, Pointer, allocate_stack
from jax_layernorm._src.llvm.tracing import (
    INT32,
    INT64,
    VOID,
    Index,
    Scalar,
    Variable,
    call_address,
    call_external,
    call_intrinsic,
    declare_function,
    emit_if,
    emit_if_else,
    emit_loop,
    emit_repeat,
    get_builder,
    minimum,
    to_scalar,
)

# A job's state is an array of 64-bit integers, with the indices below. It is on the heap, because a
# worker may start after the caller has returned.
_FUNCTION = 0  # The address of `function(closure, task)`, which runs one task.
_CLOSURE = 1  # The address of the loop body's run-time arguments, on the caller's stack.
_TASK_COUNT = 2
_CLAIM_COUNT = 3  # How many times any thread has tried to claim a task.
_WORKER_STARTED_COUNT = 4  # How many tasks the workers have started.
_WORKER_FINISHED_COUNT = 5  # How many tasks the workers have finished.
_REFERENCE_COUNT = 6  # How many threads have yet to release the job.
_JOB_BYTES = 64


def parallel_for(
    frame: abi.Struct, task_count: Index, body: Callable[..., None], *arguments: object
) -> None:
    """Runs `body(task, *arguments)` for each task in `range(task_count)`, and waits for them all.

    Args:
        frame: XLA's call frame, which the kernel received from `ffi.call_kernel`.
        task_count: The number of tasks, which may run in any order and on any thread.
        body: A traced function. It is compiled separately, so every run-time value that it uses
            must be among `arguments`.
        *arguments: Pytrees of static values, Scalars and Pointers.
    """
    signature, words = split_arguments(*arguments)
    closure = allocate_stack(len(words), WORD)
    for index, word in enumerate(words):
        closure[index] = word
    task_signature, _ = split_arguments(body, signature, Parameter(WORD), Parameter())
    task_symbol = compile_function(_call_body, task_signature, body.__name__)
    function = _get_function_address(task_symbol)
    _run_tasks(frame["api"], frame["ctx"], function, closure.address, to_scalar(task_count))


def _call_body(
    body: Callable[..., None], signature: Signature, closure: Pointer, task: Scalar
) -> None:
    """Calls `body` for one task, with the arguments that `parallel_for` stored in `closure`."""
    body(task, *signature.bind(closure[index] for index in range(signature.parameter_count)))


def _get_function_address(symbol: str) -> Scalar:
    function = declare_function(symbol, ir.FunctionType(INT64, []))
    return Scalar(get_builder().ptrtoint(function, INT64))


@subroutine
def _run_tasks(
    api_address: Scalar, context: Scalar, function: Scalar, closure: Scalar, task_count: Scalar
) -> None:
    """Runs the tasks as a job, or serially if there is only one thread or `calloc` fails."""
    api = abi.Struct(api_address, abi.Api)
    thread_count = allocate_stack(1, WORD)
    thread_count[0] = 1  # XLA leaves this unchanged if it has no thread pool.
    with emit_if(task_count > 1):
        fields = {"ctx": context, "num_threads": thread_count.address}
        arguments = abi.create_arguments(abi.ThreadPool_NumThreads_Args, **fields)
        _call_api(api, "ThreadPool_NumThreads", arguments)
    worker_count = to_scalar(minimum(task_count, thread_count[0]) - 1)
    job_address = Variable(to_scalar(0))
    with emit_if(worker_count > 0):
        job_address.set(call_external("calloc", 1, _JOB_BYTES))

    def run_in_parallel() -> None:
        job = Pointer.from_address(job_address.get(), WORD)
        job[_FUNCTION] = function
        job[_CLOSURE] = closure
        job[_TASK_COUNT] = task_count
        _schedule_workers(api, context, job, worker_count)
        _run_as_caller(job)

    def run_serially() -> None:
        with emit_loop(0, task_count) as task:
            call_address(function, closure, task)

    emit_if_else(job_address.get(), run_in_parallel, run_serially)


def _schedule_workers(api: abi.Struct, context: Scalar, job: Pointer, worker_count: Scalar) -> None:
    """Asks XLA's thread pool to run `worker_count` workers on `job`.

    The caller holds one reference to `job`, and so does each worker that XLA accepts.
    """
    worker_signature, _ = split_arguments(Parameter(WORD))
    worker = _get_function_address(compile_function(_run_as_worker, worker_signature))
    job[_REFERENCE_COUNT] = worker_count + 1
    with emit_loop(0, worker_count):
        fields = {"ctx": context, "task": worker, "data": job.address}
        arguments = abi.create_arguments(abi.ThreadPool_Schedule_Args, **fields)
        with emit_if(_call_api(api, "ThreadPool_Schedule", arguments)):
            (job + _REFERENCE_COUNT).fetch_add(-1)


def _run_as_caller(job: Pointer) -> None:
    """Runs tasks in ascending order until all are claimed, and waits for the workers' tasks.

    The caller never waits for a worker to start, so a busy pool cannot cause a deadlock.
    """
    own_count = Variable(to_scalar(0))
    with emit_repeat() as break_if:
        break_if((job + _CLAIM_COUNT).fetch_add(1) >= job[_TASK_COUNT])
        call_address(job[_FUNCTION], job[_CLOSURE], own_count.get())
        own_count.set(own_count.get() + 1)

    # The caller polls, and after a while also yields its core between polls. On macOS a yield can
    # last 10 ms, far longer than a task, so there the caller polls longer before it yields.
    polls_before_yield = 1 << 16 if host.is_system("darwin") else 1 << 8
    poll_count = Variable(to_scalar(0))
    with emit_repeat() as break_if:
        finished_count = (job + _WORKER_FINISHED_COUNT).load_atomic() + own_count.get()
        break_if(finished_count >= job[_TASK_COUNT])
        _emit_pause()
        poll_count.set(poll_count.get() + 1)
        with emit_if(poll_count.get() > polls_before_yield):
            call_external("SwitchToThread" if host.is_system("windows") else "sched_yield")
    _release_job(job)


def _run_as_worker(job: Pointer) -> None:
    """Runs tasks in descending order until all are claimed.

    A worker may start after the caller has returned. Only `job` is valid memory then, and the
    worker finds no task to claim.
    """
    with emit_repeat() as break_if:
        break_if((job + _CLAIM_COUNT).fetch_add(1) >= job[_TASK_COUNT])
        # Workers take tasks from the end and the caller from the start, so that from one call to
        # the next the same data tends to be in the same core's cache.
        task = job[_TASK_COUNT] - 1 - (job + _WORKER_STARTED_COUNT).fetch_add(1)
        call_address(job[_FUNCTION], job[_CLOSURE], task)
        (job + _WORKER_FINISHED_COUNT).fetch_add(1)
    _release_job(job)


def _release_job(job: Pointer) -> None:
    """Drops one reference to `job`, and frees it if that was the last."""
    with emit_if((job + _REFERENCE_COUNT).fetch_add(-1).equals(1)):
        call_external("free", job.address)


def _call_api(api: abi.Struct, name: str, arguments: abi.Struct) -> Scalar:
    """Calls the function `name` of XLA's API, and returns a nonzero value if it failed."""
    error = call_address(api[name], arguments.address)
    with emit_if(error):
        destroy_arguments = abi.create_arguments(abi.Error_Destroy_Args, error=error)
        call_address(api["Error_Destroy"], destroy_arguments.address)
    return error


def _emit_pause() -> None:
    """Emits the instruction that slows down a polling loop, to spare the core's resources."""
    if host.is_arm():
        call_intrinsic("aarch64.isb", VOID, INT32(15))
    elif host.has_feature("sse2"):
        call_intrinsic("x86.sse2.pause", VOID)
