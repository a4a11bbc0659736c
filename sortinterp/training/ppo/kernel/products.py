"""Matrix products for thin operands. At these sizes a BLAS call spends longer on packing than on arithmetic.

Rows of `out` and `right` are padded to whole vectors. With `add`, the product is added to `out`.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from sortinterp.training.ppo.kernel.compiling import compiled, expanded, inlined
from sortinterp.training.ppo.kernel.simd import (
    LANES,
    fma,
    index_registers,
    load,
    registers,
    splat,
    store,
    total,
    totals,
)

Matrix = Float[np.ndarray, "rows columns"]


def _block(height: int, vectors: int) -> Callable[..., int]:
    """A function that computes blocks of `height` rows by `vectors` vectors, in registers, while they fit."""
    count = height * vectors

    @inlined
    def blocks(out: Matrix, left: Matrix, right: Matrix, add: bool, top: int, column: int) -> int:
        sums = registers(count)
        while column + vectors * LANES <= out.shape[1]:
            for slot in range(count):
                sums[slot] = splat(0)
            if add:
                for slot in range(count):
                    sums[slot] = load(out, (top + slot // vectors, column + slot % vectors * LANES))
            for inner in range(len(right)):
                for slot in range(count):
                    factor = left[np.uint64(top + slot // vectors), inner]
                    sums[slot] = fma(factor, load(right, (inner, column + slot % vectors * LANES)), sums[slot])
            for slot in range(count):
                store(out, (top + slot // vectors, column + slot % vectors * LANES), sums[slot])
            column += vectors * LANES
        return column

    return blocks


# Each block needs eight or more independent sums to keep the multipliers busy, and must fit in sixteen registers.
_6x2, _5x2, _4x2, _2x4, _1x4 = _block(6, 2), _block(5, 2), _block(4, 2), _block(2, 4), _block(1, 4)
_6x1, _5x1, _4x1, _2x1, _1x1 = _block(6, 1), _block(5, 1), _block(4, 1), _block(2, 1), _block(1, 1)


@expanded
def multiply(out: Matrix, left: Matrix, right: Matrix, add: bool) -> None:
    """out = left @ right, using as much of `left` as the rows of `out` and of `right` call for."""
    multiply_strided(out, left[::1, ::1], right, np.bool_(add))  # one set of types, transposed or not, is compiled once


@compiled
def multiply_strided(out: Matrix, left: Matrix, right: Matrix, add: np.bool_) -> None:
    top = left_edge = np.int64(0)
    while top < len(out):
        rows = len(out) - top
        if rows == 6 or rows > 8:
            _6x1(out, left, right, add, top, _6x2(out, left, right, add, top, left_edge))
            top += 6
        elif rows in (5, 7):
            _5x1(out, left, right, add, top, _5x2(out, left, right, add, top, left_edge))
            top += 5
        elif rows >= 4:
            _4x1(out, left, right, add, top, _4x2(out, left, right, add, top, left_edge))
            top += 4
        elif rows >= 2:
            _2x1(out, left, right, add, top, _2x4(out, left, right, add, top, left_edge))
            top += 2
        else:
            _1x1(out, left, right, add, top, _1x4(out, left, right, add, top, left_edge))
            top += 1


@compiled
def multiply_transposed(out: Matrix, left: Matrix, right: Matrix, add: bool) -> None:
    """out = left @ right.T. Eight rows of `right` stay in the cache while every row of `left` meets them.

    Where `right` ends within those eight, its last row stands in for the rest. Columns beyond them are left alone.
    """
    sums, others = registers(LANES), index_registers(LANES)
    for column in range(0, len(right), LANES):
        for slot in range(LANES):
            others[slot] = min(column + slot, len(right) - 1)
        for row in range(len(out)):
            for slot in range(LANES):
                sums[slot] = splat(0)
            for inner in range(0, right.shape[1], LANES):
                factors = load(left, (row, inner))
                for slot in range(LANES):
                    sums[slot] = fma(factors, load(right, (others[slot], inner)), sums[slot])
            result = totals(sums)
            store(out, (row, column), result + load(out, (row, column)) if add else result)


@inlined
def dot(left: Float[np.ndarray, " size"], right: Float[np.ndarray, " size"]) -> np.float32:
    sums = splat(0)
    for at in range(0, len(left), LANES):
        sums = fma(load(left, at), load(right, at), sums)
    return total(sums)


@inlined
def add_scaled(out: Float[np.ndarray, " size"], factor: float, vector: Float[np.ndarray, " size"]) -> None:
    for at in range(0, len(out), LANES):
        store(out, at, fma(factor, load(vector, at), load(out, at)))


@inlined
def copy(out: Float[np.ndarray, " size"], vector: Float[np.ndarray, " size"]) -> None:
    for at in range(0, len(out), LANES):
        store(out, at, load(vector, at))


@inlined
def clear(out: Float[np.ndarray, " size"]) -> None:
    for at in range(0, len(out), LANES):
        store(out, at, splat(0))


@inlined
def clear_rows(out: Matrix) -> None:
    for row in range(len(out)):
        clear(out[row])
