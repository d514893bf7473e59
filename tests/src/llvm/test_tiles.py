"""Both orders of visiting a matrix, compared with NumPy's broadcasting."""

from functools import partial

import numpy as np
import pytest
from traced import call_traced

from jax_layernorm._src.llvm import tile_loops
from jax_layernorm._src.llvm.tiles import Matrix, View

PADDING = 64
BY_LINE = partial(tile_loops.iterate_by_line, register_count=4, run_length=3)
BY_LANE = partial(tile_loops.iterate_by_lane, register_count=2, band_height=3)
# A NumPy integer is passed at run time, and a Python one is static.
RUN_TIME_LANE_COUNTS = np.array([16, 17, 31, 64, 77, 131])
both_orders = pytest.mark.parametrize("iterate", [BY_LINE, BY_LANE], ids=["by_line", "by_lane"])


def sum_products(iterate, values, factors, sums, line_count, lane_count):
    """Adds a weighted sum of each line to `sums`, or of each lane if `iterate` is BY_LANE."""
    is_by_line = iterate is BY_LINE
    values = View(values, varies_by_line=True, varies_by_lane=True)
    factors = View(factors, varies_by_line=not is_by_line, varies_by_lane=is_by_line)
    sums = View(sums, varies_by_line=is_by_line, varies_by_lane=not is_by_line)
    matrix = Matrix(line_count, lane_count, lane_count, sums.pointer.dtype, has_many_lines=True)
    for tile in iterate(matrix):
        tile.accumulate(sums, (tile.load(values) + 1) * (tile.load(factors) + 1))


@pytest.mark.parametrize(
    "lane_counts", [[1], [3], [8], [21], [64], [131], RUN_TIME_LANE_COUNTS], ids=str
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@both_orders
def test_sums_count_each_element_once(iterate, dtype, lane_counts):
    rng = np.random.default_rng(0)
    for lane_count in lane_counts:
        for line_count in np.array([1, 7, 16, 37, 256, 600]):
            values = rng.integers(0, 9, (line_count, lane_count)).astype(dtype)
            terms = values.T if iterate is BY_LINE else values
            factors = rng.integers(0, 9, len(terms)).astype(dtype)
            expected = np.pad((factors + 1) @ (terms + 1), (0, PADDING)) + 5
            sums = np.full_like(expected, 5)
            call_traced(sum_products, iterate, values, factors, sums, line_count, lane_count)
            np.testing.assert_array_equal(sums, expected)


def double_in_place(iterate, values, line_count, lane_count):
    view = View(values, varies_by_line=True, varies_by_lane=True)
    for tile in iterate(Matrix(line_count, lane_count, lane_count, values.dtype)):
        tile.update(view, tile.load(view) * 2)


@both_orders
def test_overlapping_tiles_update_each_element_once(iterate):
    for lane_count in RUN_TIME_LANE_COUNTS:
        values = np.ones((5, lane_count), np.float32)
        call_traced(double_in_place, iterate, values, 4, lane_count)
        np.testing.assert_array_equal(values[:4], 2)
        np.testing.assert_array_equal(values[4], 1)
