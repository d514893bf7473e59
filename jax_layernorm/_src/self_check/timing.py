"""Times functions in interleaved bursts, which tolerates a noisy machine, and prints tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

_WARMUP_CALL_COUNT = 12  # The heap keeps growing during the first few calls.
_BURST_SECONDS = 0.02
# Each library's threads spin for a while after its last call, and would slow the next one down.
_DISCARDED_SECONDS = 0.01


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], round_count: int
) -> dict[str, float]:
    """Returns the seconds that each of `calls` takes.

    A *burst* repeats one call for a fixed time. In each of `round_count` rounds, every call gets a
    burst. The result is the median over the rounds of each burst's median.
    """
    bursts: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        warmup_deadline = time.perf_counter() + 1
        for _ in range(_WARMUP_CALL_COUNT):
            call()
            if time.perf_counter() > warmup_deadline:
                break
    for _ in range(round_count):
        for name, call in calls.items():
            _time_burst(call, _DISCARDED_SECONDS)
            bursts[name].append(statistics.median(_time_burst(call, _BURST_SECONDS)))
    return {name: statistics.median(times) for name, times in bursts.items()}


def _time_burst(call: Callable[[], object], seconds: float) -> list[float]:
    """Repeats `call` for `seconds`, and returns the duration of each repetition."""
    times: list[float] = []
    start = time.perf_counter()
    now = start
    while not times or now - start < seconds:
        call()
        previous = now
        now = time.perf_counter()
        times.append(now - previous)
    return times


def print_header(title: str, columns: Sequence[str]) -> None:
    """Prints a title and the header of a Markdown table."""
    print(f"\n{title}\n")
    print_row(columns)
    print_row(["---"] + ["---:"] * (len(columns) - 1))


def print_row(cells: Iterable[str]) -> None:
    first, *rest = cells
    print(f"| {first:<38} |", *(f"{cell:>8} |" for cell in rest), flush=True)
