"""PPO from top to bottom: collect, estimate advantages, update."""

import numpy as np
from jaxtyping import Bool, Float, UInt64

from sortinterp.training.ppo.engines import MEASURES
from sortinterp.training.ppo.kernel import adam, loss, networks
from sortinterp.training.ppo.kernel.memory import BLOCK, Workspace
from sortinterp.training.ppo.kernel.compiling import entry_point
from sortinterp.training.ppo.kernel.elementary import random_bits, shuffle
from sortinterp.training.ppo.kernel.rollout import collect, estimate_advantages
from sortinterp.training.ppo.kernel.simd import flush_denormals
from sortinterp.training.ppo.kernel.structs import unpacker

_AVERAGED = MEASURES.index("episode_return")  # the measures before this one are means over minibatches

unpack = unpacker(Workspace)


@entry_point
def run_updates(
    words: UInt64[np.ndarray, " word"],
    steps_done: int,
    adam_steps: int,
    learning_rates: Float[np.ndarray, " update"],
    history: Float[np.ndarray, "update measure"],
    cancelled: Bool[np.ndarray, " 1"],
    stamp: np.ndarray,
) -> int:
    """Run an update for each learning rate, and give how many were done before a divergence or a cancellation."""
    work, was_flushing = unpack(words), flush_denormals(True)
    settings, order, block = work.settings, work.rollout.order, work.learning
    batch = settings.num_envs * settings.num_steps
    size = batch // settings.num_minibatches
    use_cells = networks.refold(work)
    for update in range(len(learning_rates)):
        measures = history[update]
        collect(work, use_cells, steps_done, measures)
        estimate_advantages(work.rollout.facts, settings)
        for epoch in range(settings.update_epochs):
            shuffle(order, batch, random_bits(random_bits(settings.minibatch_key, steps_done), epoch))
            for first in range(0, batch, size):
                loss.gather(work.rollout.facts, order[first:], size, work.rollout.minibatch)
                for start in range(0, size, BLOCK):
                    rows = order[first + start :]
                    networks.forward(work, use_cells, rows, block)
                    loss.policy_loss(work, start, measures)
                    loss.value_loss(work, start, measures)
                    networks.backward(work, use_cells, rows, block)
                networks.push_to_weights(work, use_cells)
                adam_steps += 1
                if not adam.step(work, adam_steps, learning_rates[update]) or cancelled[0]:
                    flush_denormals(was_flushing)
                    return update
                use_cells = networks.refold(work)
        for measure in range(_AVERAGED):
            measures[measure] /= settings.update_epochs * settings.num_minibatches
        steps_done += batch
    flush_denormals(was_flushing)
    return len(learning_rates)
