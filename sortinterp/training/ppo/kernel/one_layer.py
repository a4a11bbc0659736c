"""From a network's weights to its tables, and from the tables' gradient back to the weights.

Every table entry is the dot product of a source (a token or position embedding) with a reader: the direction in
which a query, or an output, reads the residual stream. So one product with the sources gives all three tables.
"""

import numpy as np

from sortinterp.training.ppo.kernel.memory import K, Net, Q, V
from sortinterp.training.ppo.kernel.compiling import compiled, inlined
from sortinterp.training.ppo.kernel.products import (
    Matrix,
    add_scaled,
    clear,
    clear_rows,
    copy,
    dot,
    multiply,
    multiply_transposed,
)
from sortinterp.training.ppo.kernel.simd import LANES, load, store


@compiled
def fold(net: Net) -> None:
    weights, scale, table, readers = net.weights, net.scale, net.folding.table, net.folding.readers
    last, queries, readout = net.folding.last, net.folding.queries, net.folding.readout
    heads, length, outputs = len(queries), len(last), readout.shape[1]
    direct = len(table) - outputs
    for token in range(length):
        copy(last[token], weights.sources[token])
        add_scaled(last[token], 1, weights.sources[2 * length - 1])
    for head in range(heads):
        qk, ov = head * length, heads * length + head * outputs
        multiply(queries[head], last, weights.w_qkv[head, Q], False)
        for token in range(length):
            for at in range(0, queries.shape[2], LANES):
                store(
                    queries,
                    (head, token, at),
                    (load(queries, (head, token, at)) + load(weights.b_q, (head, at))) * scale,
                )
        multiply_transposed(readers[qk : qk + length], queries[head], weights.w_qkv[head, K], False)
        multiply_transposed(readout[head], weights.w_u, weights.w_o[head], False)
        multiply_transposed(readers[ov : ov + outputs], readout[head], weights.w_qkv[head, V], False)
    for output in range(outputs):
        copy(readers[direct + output], weights.w_u[output])
    multiply_transposed(table, readers, weights.sources, False)

    # The direct path adds the last position's embedding and every bias to each token's column.
    for output in range(outputs):
        row = table[direct + output]
        constant = row[2 * length - 1] + row[2 * length] + weights.b_u[output]
        for head in range(heads):
            constant += dot(readout[head, output], weights.b_v[head])
        for token in range(length):
            row[token] += constant


@compiled
def unfold(net: Net) -> None:
    """The chain rule through `fold`: from `slopes.table`, left cleared, to `gradient` and `gradient_factors`."""
    weights, folding, scale, slopes, gradient = net.weights, net.folding, net.scale, net.slopes, net.gradient
    heads, length, outputs = len(folding.queries), len(folding.last), folding.readout.shape[1]
    direct, used = len(folding.table) - outputs, 2 * length + 1
    for output in range(outputs):
        row, constant = slopes.table[direct + output], np.float32(0)
        for token in range(length):
            constant += row[token]
        row[2 * length - 1] = row[2 * length] = gradient.b_u[output] = constant

    multiply(slopes.readers, slopes.table, weights.sources[:used], False)
    multiply(gradient.sources[:used], slopes.table.T, folding.readers, False)
    clear_rows(slopes.table)
    for output in range(outputs):
        copy(gradient.w_u[output], slopes.readers[direct + output])

    for head in range(heads):
        qk, ov = head * length, heads * length + head * outputs
        key_slopes, query_slopes = slopes.readers[qk : qk + length], slopes.queries[head]
        multiply(query_slopes, key_slopes, weights.w_qkv[head, K], False)
        clear(gradient.b_q[head])
        for token in range(length):
            for at in range(0, query_slopes.shape[1], LANES):
                store(query_slopes, (token, at), load(query_slopes, (token, at)) * scale)
            add_scaled(gradient.b_q[head], 1, query_slopes[token])
        multiply_transposed(slopes.last, query_slopes, weights.w_qkv[head, Q], head > 0)

        value_slopes, readout_slopes = slopes.readers[ov : ov + outputs], slopes.readout[head]
        multiply(readout_slopes, value_slopes, weights.w_qkv[head, V], False)
        clear(gradient.b_v[head])
        for output in range(outputs):
            add_scaled(readout_slopes[output], gradient.b_u[output], weights.b_v[head])
            add_scaled(gradient.b_v[head], gradient.b_u[output], folding.readout[head, output])
        multiply(gradient.w_u, readout_slopes, weights.w_o[head], True)

    for token in range(length):
        add_scaled(gradient.sources[token], 1, slopes.last[token])
        add_scaled(gradient.sources[2 * length - 1], 1, slopes.last[token])


@inlined
def gradient_factors(net: Net, matrix: int) -> tuple[Matrix, Matrix]:
    """After `unfold`, the gradient of a matrix is `left.T @ right`. Matrices count as they lie in memory."""
    folding, slopes = net.folding, net.slopes
    heads, length, outputs = len(folding.queries), len(folding.last), folding.readout.shape[1]
    if matrix >= 3 * heads:  # W_O; the last readers are W_U as it was before the step
        return slopes.readout[matrix - 3 * heads], folding.readers[len(folding.readers) - outputs :]
    head, letter = matrix // 3, matrix % 3
    if letter == Q:
        return folding.last, slopes.queries[head]
    if letter == K:
        return slopes.readers[head * length : (head + 1) * length], folding.queries[head]
    first = heads * length + head * outputs
    return slopes.readers[first : first + outputs], folding.readout[head]
