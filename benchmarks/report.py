"""Prints the results of a group as a table of ratios, with a summary for each step."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.cases import Case, Group
from benchmarks.contenders import CONTENDERS
from benchmarks.isolation import JobError
from benchmarks.runner import Result
from jax_layernorm._src.self_check.timing import print_header, print_row

type Ratios = dict[str, float]  # by column

_LARGE_BYTES = 2**20  # of x, beyond which a call's fixed cost is small
_MIN_PASSES = {"forward": 2, "training": 5}  # over x's bytes, by the layer alone
_RAW_COPIES = ("cached copy", "streamed copy")  # which have no column but "best copy"
_PEERS = ("Flax", "PyTorch", "oneDNN", "Equinox", "ONNX RT")


class Report(NamedTuple):
    training_ratios: dict[str, Ratios]  # by shape, and their geometric mean
    failure_count: int


def print_report(group: Group, results: Iterable[Result]) -> Report:
    """Prints each row as its result arrives."""
    baseline, *others = group.contenders
    columns = [name for name in others if name not in _RAW_COPIES]
    if "XLA copy" in others:
        columns.append("best copy")
    if "no norm" in others:
        columns += ["Flax / no norm", "norm's cost / Flax's"]
    title = f"{group.title}: each contender's time over that of {baseline!r}"
    print_header(title, ["case", f"{baseline}, us", "GB/s", *columns])

    rows: dict[str, list[tuple[Case, Ratios]]] = defaultdict(list)  # by step
    failure_count = 0
    for case, result in results:
        if isinstance(result, JobError):
            failure_count += 1
            print_row([str(case), f"FAILED: {result}"])
            continue
        for step, times in result.items():
            seconds = times[baseline]
            ratios = _compute_ratios(times, seconds)
            rows[step].append((case, ratios))
            bandwidth = ""
            if not case.network:
                bandwidth = f"{_MIN_PASSES[step] * case.tensor_bytes / seconds / 1e9:.0f}"
            cells = _format_ratios(ratios, columns)
            print_row([f"{case}, {step}", f"{seconds * 1e6:.1f}", bandwidth, *cells])

    for step in rows:
        large_rows = [row for row in rows[step] if row[0].tensor_bytes > _LARGE_BYTES]
        for label, selected in [("", rows[step]), (" above 1 MB", large_rows)]:
            cells = _format_ratios(_compute_means(selected), columns)
            print_row([f"geometric mean{label}, {step}", "", "", *cells])
    for step in rows:
        _print_worst_cases(step, rows[step])
    training = {"x".join(map(str, case.shape)): ratios for case, ratios in rows["training"]}
    return Report(training | {"geometric mean": _compute_means(rows["training"])}, failure_count)


def _compute_ratios(times: Mapping[str, float], baseline: float) -> Ratios:
    ratios = {name: seconds / baseline for name, seconds in times.items()}
    if "XLA copy" in times:
        ratios["best copy"] = min(ratios[name] for name in times if not CONTENDERS[name].is_norm)
    if "no norm" in times:
        flax = times["Flax"]
        no_norm = times["no norm"]
        ratios["Flax / no norm"] = flax / no_norm
        if flax > 1.1 * no_norm:  # a cost within the noise has no meaningful ratio
            ratios["norm's cost / Flax's"] = (baseline - no_norm) / (flax - no_norm)
    return ratios


def _compute_means(rows: Sequence[tuple[Case, Ratios]]) -> Ratios:
    columns = defaultdict(list)
    for _, ratios in rows:
        for name, ratio in ratios.items():
            columns[name].append(ratio)
    # Noise can make the norm's cost negative.
    return {name: geometric_mean(values) for name, values in columns.items() if min(values) > 0}


def _format_ratios(ratios: Ratios, columns: Sequence[str]) -> list[str]:
    return [f"{ratios[name]:.2f}" if name in ratios else "" for name in columns]


def _print_worst_cases(step: str, rows: Sequence[tuple[Case, Ratios]]) -> None:
    def sort_cases(column: str) -> list[tuple[float, str]]:
        return sorted((ratios[column], str(case)) for case, ratios in rows if column in ratios)

    lists = {"Furthest from the best copy": sort_cases("best copy")[:5]}
    for peer in _PEERS:
        lists[f"Slower than {peer}"] = [entry for entry in sort_cases(peer) if entry[0] < 1]
    for heading, entries in lists.items():
        if entries:
            cases = "; ".join(f"{case} ({ratio:.2f})" for ratio, case in entries)
            print(f"\n{heading}, {step}: {cases}")
