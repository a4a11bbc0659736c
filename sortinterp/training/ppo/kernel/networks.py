"""The actor and the critic as a pair, run by the tabulated pass where it is safe and by the general one otherwise."""

import numpy as np
from jaxtyping import Integer

from sortinterp.training.ppo.kernel import attention, tabulated
from sortinterp.training.ppo.kernel.memory import LOGITS, VALUE, Block, Workspace
from sortinterp.training.ppo.kernel.compiling import expanded
from sortinterp.training.ppo.kernel.one_layer import fold, unfold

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
    """Add the gradient from `block.slopes` to that of the cells or of the tables."""
    if use_cells:
        tabulated.backward(work.cells, work.rollout, rows, block)
    else:
        attention.backward(work.actor, work.rollout, rows, block, np.int64(LOGITS))
        attention.backward(work.critic, work.rollout, rows, block, np.int64(VALUE))


@expanded
def push_to_weights(work: Workspace, use_cells: bool) -> None:
    """Turn all that `backward` has added up into the gradient of the real weights."""
    if use_cells:
        tabulated.untabulate(work.cells, work.actor.table_slopes, work.critic.table_slopes)
    unfold(work.actor)
    unfold(work.critic)
