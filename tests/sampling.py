"""A pytest plugin that runs a seeded sample of the test cases, unless `--full` is given.

The sample has every case of a test that is marked `regression`, and no case of one that is marked
`slow`. Of any other test it has one case. Successive tests of a module take turns among the back
ends, so that each module reaches all of them.
"""

import itertools
import random
from collections import Counter

import pytest


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case, and not a seeded sample")
    parser.addoption("--sample-seed", type=int, default=0, help="selects another sample")


@pytest.hookimpl(trylast=True)  # The sample is drawn from what -k and -m have selected.
def pytest_collection_modifyitems(config, items):
    if _runs_every_case(config):
        return
    selected = set(select_sample(items, config.getoption("sample_seed")))
    config.hook.pytest_deselected(items=[item for item in items if item not in selected])
    items[:] = [item for item in items if item in selected]


def pytest_terminal_summary(terminalreporter, config):
    if not _runs_every_case(config):
        terminalreporter.write_line("This was a seeded sample. Add --full to run every case.")


def select_sample(items, seed):
    """Yields the items that the module's docstring describes."""
    use_counts = Counter()  # by module and back end
    for (path, name), group in itertools.groupby(items, lambda i: (i.path, i.originalname)):
        cases = [item for item in group if not item.get_closest_marker("slow")]
        regressions = [item for item in cases if item.get_closest_marker("regression")]
        if regressions or not cases:
            yield from regressions
            continue
        random.Random(f"{seed} {name}").shuffle(cases)
        case = min(cases, key=lambda item: use_counts[path, _get_backend(item)])
        use_counts[path, _get_backend(case)] += 1
        yield case


def _get_backend(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return str(parameters.get("implementation"))


def _runs_every_case(config):
    """A test that is named on the command line, as `file::test`, also runs every case."""
    return config.getoption("full") or any("::" in argument for argument in config.args)
