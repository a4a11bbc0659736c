"""Setting the kernel up on chosen weights, and reading back what it played."""

import dataclasses

import numpy as np

from sortinterp.models.configs import agent_architecture, critic_architecture
from sortinterp.tasks.swap import SwapTask
from sortinterp.training.ppo.kernel.memory import ACTION
from sortinterp.training.ppo.runs import plan_run
from sortinterp.training.ppo.streams import Purpose, random_bits, stream_key
from tests.helpers import random_network
from tests.training.plain_ppo import Played


def random_start(length=6, d_model=12, *, sharpness=1.0, seed=0, shape=None, task=None, **settings):
    """A run, and a checkpoint in which every weight and bias is random. `sharpness` scales the attention scores."""
    task = task or SwapTask(length)
    architecture = dataclasses.replace(agent_architecture(d_model=d_model, task=task), **shape or {})
    run = plan_run(architecture, 0, task=task, seed=seed, **settings)
    shapes = architecture, critic_architecture(architecture)
    weights = tuple(random_network(each, 2 * seed + role).weights() for role, each in enumerate(shapes))
    for each in weights:
        each["blocks.0.attn.W_K"] *= sharpness
    start = run.start()
    critic = {name: weights[1][name] for name in start.weights[1]}
    return run, dataclasses.replace(start, weights=(weights[0], critic))


def played_by(engine, run):
    """The rollout of the kernel's last update."""
    steps, envs = run.settings.num_steps, run.settings.num_envs
    states = engine.rollout.states.reshape(steps + 1, envs, -1).astype(np.int64)
    return Played(states, engine.rollout.records[: steps * envs, ACTION].reshape(steps, envs).astype(np.int64))


def kernel_orders(run, steps_done):
    """The order of the samples in each epoch of the kernel's update that starts at `steps_done`."""
    key = random_bits(stream_key(run.seed, Purpose.MINIBATCHES), np.array([steps_done], np.uint64))[0]
    orders = []
    for epoch_key in random_bits(key, np.arange(run.settings.update_epochs, dtype=np.uint64)):
        order = list(range(run.settings.batch_size))
        for item, bits in enumerate(random_bits(epoch_key, np.array(order, np.uint64)).tolist()):
            other = (bits >> 32) * (item + 1) >> 32
            order[item], order[other] = order[other], order[item]
        orders.append(order)
    return np.array(orders)
