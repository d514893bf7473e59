"""Both orders of visiting a matrix, against NumPy's broadcasting."""

from functools import partial

import numpy as np
import pytest
from traced import call_traced

from jax_layernorm._src.llvm import tiles
from jax_layernorm._src.llvm.tiles import Matrix, View

PADDING = 64
BY_LINE = partial(tiles.iterate_by_line, register_count=4)
BY_LANE = partial(tiles.iterate_by_lane, register_count=2, band_height=3)


def sum_products(iterate, values, factors, sums, line_count, lane_count):
    """Weighted sums of the lines, or of the lanes, as the order suits."""
    sums_lines = iterate is BY_LINE
    values = View(values, lane_count, True)
    factors = View(factors, int(not sums_lines), sums_lines)
    sums = View(sums, int(sums_lines), not sums_lines)
    for tile in iterate(Matrix(line_count, lane_count, lane_count, sums.pointer.dtype)):
        tile.accumulate(sums, (tile.load(values) + 1) * (tile.load(factors) + 1))


@pytest.mark.parametrize("lane_count", [1, 3, 8, 21, 64, 131])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("iterate", [BY_LINE, BY_LANE], ids=["by_line", "by_lane"])
def test_sums_count_each_element_once(iterate, dtype, lane_count):
    rng = np.random.default_rng(0)
    for line_count in np.array([1, 7, 16, 37, tiles.MAX_LINES]):
        values = rng.integers(0, 9, (line_count, lane_count)).astype(dtype)
        summed_first = values.T if iterate is BY_LINE else values
        factors = rng.integers(0, 9, len(summed_first)).astype(dtype)
        expected = np.pad((factors + 1) @ (summed_first + 1), (0, PADDING)) + 5
        sums = np.full_like(expected, 5)
        call_traced(sum_products, iterate, values, factors, sums, line_count, lane_count)
        np.testing.assert_array_equal(sums, expected)
