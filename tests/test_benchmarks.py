"""The benchmark compares equal computations, and loses no more than the case that fails."""

import os
import time
from functools import partial

import pytest

from benchmarks import isolation, norms, runner
from benchmarks.cases import GPU_CASES, get_suites, select_cases
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.report import print_report


def count_results(workload, calls):
    """A clock that times nothing."""
    return {name: len(call()) for name, call in calls.items()}


def test_a_crash_a_hang_or_an_error_loses_only_its_job():
    # The jobs are built from the standard library, which a spawned process can import.
    jobs = [
        partial(os._exit, 139),
        partial(partial, os._exit, 7),
        partial(partial, time.sleep, 600),
        partial(int, "text"),
        partial(partial, abs, -3),
    ]
    *errors, result = isolation.run_jobs(jobs, 5, prepare_timeout=120, measure_timeout=2)
    messages = ["exit status 139", "exit status 7", "timeout", "ValueError"]
    for error, message in zip(errors, messages, strict=True):
        assert isinstance(error, isolation.JobError)
        assert message in str(error)
    assert result == 3


@pytest.mark.parametrize("pattern", ["LayerNorm 16x4096", "GELU 256x256"])
def test_a_contender_with_other_results_is_not_timed(pattern, monkeypatch):
    monkeypatch.setitem(CONTENDERS, "identity", Contender(norms.build_identity))
    (case,) = select_cases(GPU_CASES, [pattern])
    with pytest.raises(AssertionError, match=r"identity differs from Flax on .*, forward"):
        runner.prepare_case(case.shrink(), ["Flax", "identity"], "cpu", count_results)


def test_a_contender_that_refuses_a_case_is_left_out(cpu):
    (case,) = select_cases(GPU_CASES, ["LayerNorm 16x4096"])
    names = ["Flax", "xla", "mosaic_gpu", "unfused"]
    measure = runner.prepare_case(case._replace(has_mask=True), names, "cpu", count_results)
    assert measure() == {"forward": {"Flax": 1, "xla": 1}, "training": {"Flax": 4, "xla": 4}}


def test_the_report_has_ratios_their_means_and_failures(capsys):
    group = get_suites(seed=0)["headline"][0]
    results = [
        (group.cases[0], {"training": {"ours": 2.0, "Flax": 1.0}}),
        (group.cases[1], {"training": {"ours": 1.0, "Flax": 8.0}}),
        (group.cases[2], isolation.JobError("exceeded its timeout")),
    ]
    ratios, failure_count = print_report(group, results)
    flax_ratios = {shape: row["Flax"] for shape, row in ratios.items()}
    assert flax_ratios == pytest.approx({"32x128": 0.5, "512x768": 8, "geometric mean": 2})
    assert failure_count == 1
    output = capsys.readouterr().out
    assert "FAILED: exceeded its timeout" in output
    assert "Slower than Flax, training: LayerNorm 32x128 float32 (0.50)\n" in output
