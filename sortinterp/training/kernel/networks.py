"""The actor and the critic as a pair, run by the tabulated pass where it is safe and by the general one otherwise."""

import numpy as np
from jaxtyping import Integer

from sortinterp.training.kernel import attention, tabulated
from sortinterp.training.kernel.buffers import LOGITS, VALUE, Block, Cells, Net, Rollout
from sortinterp.training.kernel.compiling import inlined
from sortinterp.training.kernel.folding import fold, unfold

Rows = Integer[np.ndarray, " sample"]


@inlined
def refold(actor: Net, critic: Net, cells: Cells) -> bool:
    """Bring the tables up to date with the weights, and say whether the tabulated pass may be used."""
    fold(actor.weights, actor.folding, actor.scale)
    fold(critic.weights, critic.folding, critic.scale)
    return tabulated.tabulate(actor.tables, critic.tables, cells)


@inlined
def forward(actor: Net, critic: Net, cells: Cells, use_cells: bool, rollout: Rollout, rows: Rows, block: Block) -> None:
    """Put the logits and the value of the samples `rows` in `block.outputs`."""
    if use_cells:
        tabulated.forward(cells.terms, rollout.cells, rows, block.outputs)
    else:
        logits = block.outputs[LOGITS : LOGITS + len(actor.tables.direct)]
        attention.forward(actor.tables, rollout.tokens, rows, block.patterns[0], logits)
        attention.forward(critic.tables, rollout.tokens, rows, block.patterns[1], block.outputs[VALUE:LOGITS])


@inlined
def backward(
    actor: Net, critic: Net, cells: Cells, use_cells: bool, rollout: Rollout, rows: Rows, block: Block
) -> None:
    """Add the gradient from `block.slopes` to that of the cells or of the tables."""
    if use_cells:
        tabulated.backward(cells.term_slopes, rollout.cells, rows, block.outputs, block.slopes)
    else:
        tokens, scratch = rollout.tokens, block.pattern_slopes
        logits, value = block.slopes[LOGITS : LOGITS + len(actor.tables.direct)], block.slopes[VALUE:LOGITS]
        attention.backward(actor.tables, tokens, rows, block.patterns[0], logits, scratch, actor.table_slopes)
        attention.backward(critic.tables, tokens, rows, block.patterns[1], value, scratch, critic.table_slopes)


@inlined
def push_to_weights(actor: Net, critic: Net, cells: Cells, use_cells: bool) -> None:
    """Turn all that `backward` has added up into the gradient of the real weights."""
    if use_cells:
        tabulated.untabulate(cells, actor.table_slopes, critic.table_slopes)
    unfold(actor.weights, actor.folding, actor.scale, actor.slopes, actor.gradient)
    unfold(critic.weights, critic.folding, critic.scale, critic.slopes, critic.gradient)
