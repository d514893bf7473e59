"""Run-time integers and control flow."""

import ast
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from traced import call_traced

from jax_layernorm._src.llvm import tracing
from jax_layernorm._src.llvm.tracing import Variable, emit_if_else, emit_loop, to_scalar


def test_the_llvm_package_imports_nothing_of_the_layer():
    for path in Path(tracing.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jax_layernorm"):
                assert node.module.startswith("jax_layernorm._src.llvm"), path


def test_python_cannot_branch_on_a_traced_value():
    def branch(value):
        return 1 if value > 0 else 0

    with pytest.raises(TypeError, match="no truth value"):
        call_traced(branch, np.int64(1))


def test_if_else_selects_a_branch_at_run_time():
    def select(condition):
        result = Variable(to_scalar(0))
        emit_if_else(condition, lambda: result.set(to_scalar(1)), lambda: result.set(to_scalar(2)))
        return result.get()

    assert [call_traced(select, np.int64(condition)) for condition in (-4, 0, 1)] == [1, 2, 1]


@pytest.mark.parametrize("condition", [False, True])
def test_if_else_traces_one_branch_for_a_static_condition(condition):
    if_true = Mock()
    if_false = Mock()
    emit_if_else(condition, if_true, if_false)
    assert (if_true.called, if_false.called) == (condition, not condition)


def test_a_loop_visits_the_indices_of_a_range():
    def sum_range(start, stop):
        total = Variable(to_scalar(0))
        with emit_loop(start, stop, 3) as index:
            total.set(total.get() + index)
        return total.get()

    for start, stop in [(5, 5), (5, 2), (5, 6), (5, 8), (5, 9), (1, 100)]:
        expected = sum(range(start, stop, 3))
        assert call_traced(sum_range, start, stop) == expected
        assert call_traced(sum_range, np.int64(start), np.int64(stop)) == expected
