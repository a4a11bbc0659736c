"""One-layer networks: from weights to tables, samples through the tables, and the gradient back to the weights.

Every table entry is the dot product of a source (a token or position embedding) with a reader: the direction in
which a query, or an output, reads the residual stream. So one product with the sources gives all three tables.

This is `models.folding` again, in float32 and with its derivative, since it runs after every minibatch, in the time of
a few calls into NumPy.
"""

import numpy as np
from jaxtyping import Integer

from sortinterp.training.ppo.kernel import attention, tabulated
from sortinterp.training.ppo.kernel.compiling import compiled, expanded, inlined
from sortinterp.training.ppo.kernel.memory import LOGITS, VALUE, Block, K, Network, Q, V, Workspace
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

Rows = Integer[np.ndarray, " sample"]


@expanded
def refold(work: Workspace) -> bool:
    """Bring the tables up to date with the weights, and say whether the tabulated pass may be used."""
    fold(work.actor)
    fold(work.critic)
    return tabulated.tabulate(work.actor.tables, work.critic.tables, work.cells)


@expanded
def forward(work: Workspace, use_cells: bool, rows: Rows, block: Block) -> None:
    """Put the logits and the value of the samples `rows` in `block.outputs`."""
    if use_cells:
        tabulated.forward(work.cells, work.rollout, rows, block)
    else:
        attention.forward(work.actor, work.rollout, rows, block, np.int64(LOGITS))
        attention.forward(work.critic, work.rollout, rows, block, np.int64(VALUE))


@expanded
def backward(work: Workspace, use_cells: bool, rows: Rows, block: Block) -> None:
    """Add the gradient from `block.grads` to that of the cells or of the tables."""
    if use_cells:
        tabulated.backward(work.cells, work.rollout, rows, block)
    else:
        attention.backward(work.actor, work.rollout, rows, block, np.int64(LOGITS))
        attention.backward(work.critic, work.rollout, rows, block, np.int64(VALUE))


@expanded
def weight_gradients(work: Workspace, use_cells: bool) -> None:
    """Turn all that `backward` has added up into the gradient of the real weights."""
    if use_cells:
        tabulated.untabulate(work.cells, work.actor.table_grads, work.critic.table_grads)
    unfold(work.actor)
    unfold(work.critic)


@compiled
def fold(net: Network) -> None:
    weights, scale, table, readers = net.weights, net.scale, net.folding.table, net.folding.readers
    last, queries, readout = net.folding.last, net.folding.queries, net.folding.readout
    heads, tokens, outputs = len(queries), len(last), readout.shape[1]
    direct, b_o = len(table) - outputs, tokens + net.length  # b_O is the source after the last position
    for token in range(tokens):
        copy(last[token], weights.sources[token])
        add_scaled(last[token], 1, weights.sources[b_o - 1])
    for head in range(heads):
        qk, ov = head * tokens, heads * tokens + head * outputs
        multiply(queries[head], last, weights.w_qkv[head, Q], False)
        for token in range(tokens):
            for at in range(0, queries.shape[2], LANES):
                store(
                    queries,
                    (head, token, at),
                    (load(queries, (head, token, at)) + load(weights.b_q, (head, at))) * scale,
                )
        multiply_transposed(readers[qk : qk + tokens], queries[head], weights.w_qkv[head, K], False)
        multiply_transposed(readout[head], weights.w_u, weights.w_o[head], False)
        multiply_transposed(readers[ov : ov + outputs], readout[head], weights.w_qkv[head, V], False)
    for output in range(outputs):
        copy(readers[direct + output], weights.w_u[output])
    multiply_transposed(table, readers, weights.sources, False)

    # The direct path adds the last position's embedding and every bias to each token's column.
    for output in range(outputs):
        row = table[direct + output]
        constant = row[b_o - 1] + row[b_o] + weights.b_u[output]
        for head in range(heads):
            constant += dot(readout[head, output], weights.b_v[head])
        for token in range(tokens):
            row[token] += constant


@compiled
def unfold(net: Network) -> None:
    """The chain rule through `fold`: from `grads.table`, left cleared, to `gradient` and `gradient_factors`."""
    weights, folding, scale, grads, gradient = net.weights, net.folding, net.scale, net.grads, net.gradient
    heads, tokens, outputs = len(folding.queries), len(folding.last), folding.readout.shape[1]
    direct, b_o = len(folding.table) - outputs, tokens + net.length
    for output in range(outputs):
        row, constant = grads.table[direct + output], np.float32(0)
        for token in range(tokens):
            constant += row[token]
        row[b_o - 1] = row[b_o] = gradient.b_u[output] = constant

    multiply(grads.readers, grads.table, weights.sources[: b_o + 1], False)
    multiply(gradient.sources[: b_o + 1], grads.table.T, folding.readers, False)
    clear_rows(grads.table)
    for output in range(outputs):
        copy(gradient.w_u[output], grads.readers[direct + output])

    for head in range(heads):
        qk, ov = head * tokens, heads * tokens + head * outputs
        key_grads, query_grads = grads.readers[qk : qk + tokens], grads.queries[head]
        multiply(query_grads, key_grads, weights.w_qkv[head, K], False)
        clear(gradient.b_q[head])
        for token in range(tokens):
            for at in range(0, query_grads.shape[1], LANES):
                store(query_grads, (token, at), load(query_grads, (token, at)) * scale)
            add_scaled(gradient.b_q[head], 1, query_grads[token])
        multiply_transposed(grads.last, query_grads, weights.w_qkv[head, Q], head > 0)

        value_grads, readout_grads = grads.readers[ov : ov + outputs], grads.readout[head]
        multiply(readout_grads, value_grads, weights.w_qkv[head, V], False)
        clear(gradient.b_v[head])
        for output in range(outputs):
            add_scaled(readout_grads[output], gradient.b_u[output], weights.b_v[head])
            add_scaled(gradient.b_v[head], gradient.b_u[output], folding.readout[head, output])
        multiply(gradient.w_u, readout_grads, weights.w_o[head], True)

    for token in range(tokens):
        add_scaled(gradient.sources[token], 1, grads.last[token])
        add_scaled(gradient.sources[b_o - 1], 1, grads.last[token])


@inlined
def gradient_factors(net: Network, matrix: int) -> tuple[Matrix, Matrix]:
    """After `unfold`, the gradient of a matrix is `left.T @ right`. Matrices count as they lie in memory."""
    folding, grads = net.folding, net.grads
    heads, tokens, outputs = len(folding.queries), len(folding.last), folding.readout.shape[1]
    if matrix >= 3 * heads:  # W_O; the last readers are W_U as it was before the step
        return grads.readout[matrix - 3 * heads], folding.readers[len(folding.readers) - outputs :]
    head, letter = matrix // 3, matrix % 3
    if letter == Q:
        return folding.last, grads.queries[head]
    if letter == K:
        return grads.readers[head * tokens : (head + 1) * tokens], folding.queries[head]
    first = heads * tokens + head * outputs
    return grads.readers[first : first + outputs], folding.readout[head]
