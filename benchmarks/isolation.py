"""Runs jobs in processes of their own: all prepare in parallel, then one at a time measures."""

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

# A job prepares its programs, and returns the function that measures them.
type Job = Callable[[], Callable[[], Any]]


class JobError(Exception):
    """The job raised, crashed or exceeded its timeout."""


def run_jobs(
    jobs: Sequence[Job], process_count: int, prepare_timeout: float, measure_timeout: float
) -> Iterator[Any]:
    """Yields each job's measurement, or a JobError, in order. Timeouts are in seconds."""
    for batch in itertools.batched(jobs, process_count):
        workers = [_Worker(job) for job in batch]
        deadline = time.monotonic() + prepare_timeout
        errors = [worker.receive(deadline - time.monotonic()) for worker in workers]
        for worker, error in zip(workers, errors, strict=True):
            yield error or worker.measure(measure_timeout)


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, child_connection), daemon=True)
        self._process.start()
        child_connection.close()  # or a crash would not close the pipe

    def receive(self, timeout: float) -> Any:
        try:
            if self._connection.poll(max(timeout, 0)):
                return self._connection.recv()
        except EOFError:
            self._process.join(1)
            return JobError(f"crashed with exit status {self._process.exitcode}")
        self._process.kill()
        return JobError("exceeded its timeout")

    def measure(self, timeout: float) -> Any:
        self._connection.send("measure")
        result = self.receive(timeout)
        self._process.kill()
        return result


def _serve(job: Job, connection: Connection) -> None:
    try:
        measure = job()
        connection.send(None)
        connection.recv()
        connection.send(measure())
    except Exception as error:
        connection.send(JobError(f"{type(error).__name__}: {error!s:.300}"))
