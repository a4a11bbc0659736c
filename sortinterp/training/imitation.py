"""Training an agent on the correct swaps themselves, in place of a reward."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from sortinterp import checks
from sortinterp.models.agent import Agent
from sortinterp.models.architecture import Architecture
from sortinterp.progress import progress_bar
from sortinterp.tasks.hard_inputs import mixed_inputs
from sortinterp.training.devices import checked_device
from sortinterp.training.imitator import Imitator
from sortinterp.training.ppo.runs import (
    architecture_to_train,
    check_agent_architecture,
    checked_snapshots,
    initial_agent,
)

if TYPE_CHECKING:
    from transformer_lens import HookedTransformerConfig

MAX_STEPS = 10**7
MAX_BATCH = 2**16
_DRAWN_AT_ONCE = 2**13


def imitate(
    config: HookedTransformerConfig | Architecture | Agent,
    steps: int | float | str = 2000,
    *,
    seed: int | None = None,
    learning_rate: float = 3e-3,
    anneal_lr: bool = True,
    batch_size: int = 256,
    nearly_sorted: float = 0.5,
    device: Any = None,
    snapshots: Iterable[int] = (),
    progress: bool | None = None,
) -> Agent:
    """Train an agent by supervision: the loss is -log of the total probability that it gives to correct swaps.

    Args:
        config: A config from `agent_config`, or an agent whose weights to start from. That agent is left as it is.
        steps: The Adam steps of this call, each on a fresh batch.
        seed: Decides the batches, and the first weights, which are those of `train_agent` with the same seed.
            It is the agent's own, or 0, unless given.
        learning_rate: Adam's.
        anneal_lr: Whether the learning rate falls in a line to zero.
        batch_size: The inputs in each step.
        nearly_sorted: The share of inputs that have few correct swaps, as near the end of a sort. The rest are
            uniform.
        device: `"cpu"` unless named, or any torch device.
        snapshots: Steps at which to keep a copy of the agent, in `.snapshots`.
        progress: Whether to show a bar; by default only in a terminal or notebook.

    Returns:
        An agent whose `training.methods` ends in `"imitation"`. `train_agent` starts PPO from its weights.

    Raises:
        TrainingDiverged: If the weights or gradients stop being finite.

    Example:
        >>> agent = si.imitate(si.agent_config(length=5, d_model=16), steps=500, seed=0)
        >>> agent.sort([4, 1, 5, 3, 2]).sorted, agent.training.methods
        (True, ('imitation',))
    """
    architecture = trainable_architecture(config)
    steps = checks.whole("steps", steps, 0, MAX_STEPS)
    kept, seed = checked_snapshots(snapshots, steps), stage_seed(config, seed)
    settings: dict[str, Any] = {
        "learning_rate": checks.real("learning_rate", learning_rate, 0),
        "anneal_lr": checks.flag("anneal_lr", anneal_lr),
        "batch_size": checks.whole("batch_size", batch_size, 1, MAX_BATCH),
        "nearly_sorted": checks.real("nearly_sorted", nearly_sorted, 0, 1),
    }
    start = config if isinstance(config, Agent) else initial_agent(architecture, seed)
    imitator = Imitator(start, checked_device(device))
    batches = _batches(stage_generator(start, seed), start.length, settings["batch_size"], settings["nearly_sorted"])
    rates = settings["learning_rate"] * (1 - settings["anneal_lr"] * np.arange(steps) / max(steps, 1))
    losses, accuracies = np.empty((2, steps), np.float32)
    taken = {0: imitator.network()} if 0 in kept else {}
    with progress_bar(steps, "imitating", "step", progress) as bar:
        for step, rate in enumerate(rates):
            losses[step], accuracies[step] = imitator.update(next(batches), float(rate))
            if imitator.steps in kept:
                taken[imitator.steps] = imitator.network()
            bar.update(1)
    history: dict[str, np.ndarray] = {"step": np.arange(1, steps + 1), "loss": losses, "accuracy": accuracies}
    agent = imitator.agent("imitation", seed, settings, history | {"learning_rate": rates.astype(np.float32)})
    agent.snapshots = {step: Agent(network, training=agent.training.until(step)) for step, network in taken.items()}
    return agent


def trainable_architecture(config: Any) -> Architecture:
    """The architecture of a config or an agent, unless it cannot be trained or saved."""
    architecture = architecture_to_train(config)
    check_agent_architecture(architecture)
    return architecture


def stage_seed(start: Any, seed: Any) -> int:
    """The seed given, or else that of the agent `start`, or else 0."""
    if seed is None:
        return (start.training.seed if isinstance(start, Agent) else None) or 0
    return checks.seed(seed)


def stage_generator(start: Agent, seed: int) -> np.random.Generator:
    """The random stream for the next stage of an agent's training, which differs from those of its earlier stages."""
    return np.random.default_rng([seed, len(start.training.methods)])


def _batches(
    generator: np.random.Generator, length: int, size: int, nearly_sorted: float
) -> Iterator[Int[np.ndarray, "batch length"]]:
    while True:
        drawn = mixed_inputs(generator, size * max(1, _DRAWN_AT_ONCE // size), length, nearly_sorted)
        yield from drawn.reshape(-1, size, length)
