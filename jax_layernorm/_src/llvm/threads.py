"""A parallel loop on XLA's thread pool."""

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

# A job is one parallel loop, on the heap. These are the indices of its 64-bit fields.
_FUNCTION, _CLOSURE, _TASK_COUNT, _CLAIMED, _CLAIMED_BY_WORKERS, _FINISHED, _REFERENCES = range(7)
_JOB_BYTES = 64


def parallel_for(
    frame: abi.Struct, task_count: Index, body: Callable[..., None], *arguments: object
) -> None:
    """Calls `body(task, *arguments)` for each task, in any order, and waits for all of them."""
    signature, words = split_arguments(*arguments)
    closure = allocate_stack(len(words), WORD)
    for index, word in enumerate(words):
        closure[index] = word
    thunk_signature, _ = split_arguments(body, signature, Parameter(WORD), Parameter())
    thunk = compile_function(_call_body, thunk_signature, body.__name__)
    function = _get_function_address(thunk)
    _run_tasks(frame["api"], frame["ctx"], function, closure.address, to_scalar(task_count))


def _call_body(
    body: Callable[..., None], signature: Signature, closure: Pointer, task: Scalar
) -> None:
    body(task, *signature.bind(closure[index] for index in range(signature.parameter_count)))


def _get_function_address(symbol: str) -> Scalar:
    function = declare_function(symbol, ir.FunctionType(INT64, []))
    return Scalar(get_builder().ptrtoint(function, INT64))


@subroutine
def _run_tasks(
    api_address: Scalar, context: Scalar, function: Scalar, closure: Scalar, task_count: Scalar
) -> None:
    api = abi.Struct(api_address, abi.Api)
    thread_count = allocate_stack(1, WORD)
    thread_count[0] = 1  # stays so if XLA has no thread pool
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
    worker_signature, _ = split_arguments(Parameter(WORD))
    worker = _get_function_address(compile_function(_run_as_worker, worker_signature))
    job[_REFERENCES] = worker_count + 1
    with emit_loop(0, worker_count):
        fields = {"ctx": context, "task": worker, "data": job.address}
        arguments = abi.create_arguments(abi.ThreadPool_Schedule_Args, **fields)
        with emit_if(_call_api(api, "ThreadPool_Schedule", arguments)):
            (job + _REFERENCES).fetch_add(-1)


def _run_as_caller(job: Pointer) -> None:
    """The caller can finish every task alone, so a busy pool cannot deadlock it."""
    own_count = Variable(to_scalar(0))
    with emit_repeat() as break_if:
        break_if((job + _CLAIMED).fetch_add(1) >= job[_TASK_COUNT])
        call_address(job[_FUNCTION], job[_CLOSURE], own_count.get())
        own_count.set(own_count.get() + 1)

    # On macOS a yield can last 10 ms, far longer than a task.
    polls_before_yield = 1 << 16 if host.is_system("darwin") else 1 << 8
    poll_count = Variable(to_scalar(0))
    with emit_repeat() as break_if:
        break_if((job + _FINISHED).load_atomic() + own_count.get() >= job[_TASK_COUNT])
        _emit_pause()
        poll_count.set(poll_count.get() + 1)
        with emit_if(poll_count.get() > polls_before_yield):
            call_external("SwitchToThread" if host.is_system("windows") else "sched_yield")
    _release_job(job)


def _run_as_worker(job: Pointer) -> None:
    """May start after the call has returned, when the job is the only memory still valid."""
    with emit_repeat() as break_if:
        break_if((job + _CLAIMED).fetch_add(1) >= job[_TASK_COUNT])
        # Workers take tasks from the end and the caller from the start, so that from one call to
        # the next the same data tends to be in the same core's cache.
        task = job[_TASK_COUNT] - 1 - (job + _CLAIMED_BY_WORKERS).fetch_add(1)
        call_address(job[_FUNCTION], job[_CLOSURE], task)
        (job + _FINISHED).fetch_add(1)
    _release_job(job)


def _release_job(job: Pointer) -> None:
    with emit_if((job + _REFERENCES).fetch_add(-1).equals(1)):
        call_external("free", job.address)


def _call_api(api: abi.Struct, name: str, arguments: abi.Struct) -> Scalar:
    """Returns a true condition if the function failed."""
    error = call_address(api[name], arguments.address)
    with emit_if(error):
        destroy_arguments = abi.create_arguments(abi.Error_Destroy_Args, error=error)
        call_address(api["Error_Destroy"], destroy_arguments.address)
    return error


def _emit_pause() -> None:
    if host.is_arm():
        call_intrinsic("aarch64.isb", VOID, INT32(15))
    elif host.has_feature("sse2"):
        call_intrinsic("x86.sse2.pause", VOID)
