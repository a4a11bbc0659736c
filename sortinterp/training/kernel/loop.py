"""PPO from top to bottom: collect, estimate advantages, update."""

import numpy as np
from jaxtyping import Bool, Float

from sortinterp.training.engines import MEASURES
from sortinterp.training.kernel import adam, loss, networks
from sortinterp.training.kernel.buffers import BLOCK, Adam, Block, Cells, Environments, Net, Rollout, Settings
from sortinterp.training.kernel.compiling import entry_point
from sortinterp.training.kernel.elementary import random_bits, shuffle
from sortinterp.training.kernel.rollout import collect, estimate_advantages
from sortinterp.training.kernel.simd import flush_denormals

_AVERAGED = MEASURES.index("episode_return")  # the measures before this one are means over minibatches


@entry_point
def run_updates(
    actor: Net,
    critic: Net,
    cells: Cells,
    rollout: Rollout,
    envs: Environments,
    acting: Block,
    learning: Block,
    optimiser: Adam,
    settings: Settings,
    steps_done: int,
    adam_steps: int,
    learning_rates: Float[np.ndarray, " update"],
    history: Float[np.ndarray, "update measure"],
    cancelled: Bool[np.ndarray, " 1"],
    stamp: np.ndarray,
) -> int:
    """Run an update for each learning rate, and give how many were done before a divergence or a cancellation."""
    was_flushing = flush_denormals(True)
    batch, actions = settings.num_envs * settings.num_steps, len(actor.tables.direct)
    size = batch // settings.num_minibatches
    use_cells = networks.refold(actor, critic, cells)
    for update in range(len(learning_rates)):
        measures = history[update]
        collect(actor, critic, cells, use_cells, rollout, envs, acting, settings, steps_done, measures)
        estimate_advantages(rollout.facts, settings)
        for epoch in range(settings.update_epochs):
            shuffle(rollout.order, batch, random_bits(random_bits(settings.minibatch_key, steps_done), epoch))
            for first in range(0, batch, size):
                loss.gather(rollout.facts, rollout.order[first:], size, rollout.minibatch)
                for start in range(0, size, BLOCK):
                    rows, outputs, slopes = rollout.order[first + start :], learning.outputs, learning.slopes
                    networks.forward(actor, critic, cells, use_cells, rollout, rows, learning)
                    loss.policy_loss(outputs, slopes, actions, rollout.minibatch, start, settings, measures)
                    loss.value_loss(outputs, slopes, rollout.minibatch, start, settings, measures)
                    networks.backward(actor, critic, cells, use_cells, rollout, rows, learning)
                networks.push_to_weights(actor, critic, cells, use_cells)
                adam_steps += 1
                if not adam.step(optimiser, adam_steps, learning_rates[update], settings.max_grad_norm) or cancelled[0]:
                    flush_denormals(was_flushing)
                    return update
                use_cells = networks.refold(actor, critic, cells)
        for measure in range(_AVERAGED):
            measures[measure] /= settings.update_epochs * settings.num_minibatches
        steps_done += batch
    flush_denormals(was_flushing)
    return len(learning_rates)
