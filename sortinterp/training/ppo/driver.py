"""Training agents with PPO: the public call, and the driver that either engine runs under."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sortinterp.models.agent import Agent
from sortinterp.models.architecture import Architecture
from sortinterp.progress import progress_bar
from sortinterp.training.ppo.engines import Checkpoint, Engine
from sortinterp.training.ppo.records import Record
from sortinterp.training.ppo.runs import (
    NEVER_SORTED,
    AgentRun,
    NeverSortedWarning,
    TrainingDiverged,
    architecture_to_train,
    never_sorted,
    plan_run,
    same_population,
)
from sortinterp.training.ppo.settings import PPOSettings

if TYPE_CHECKING:
    from transformer_lens import HookedTransformerConfig

_SECONDS_BETWEEN_REPORTS = 0.1


def train_agent(
    config: HookedTransformerConfig | Architecture | Agent,
    steps: int | float | str = 1_000_000,
    *,
    seed: int | None = None,
    device: Any = None,
    engine: str | None = None,
    snapshots: Iterable[int] = (),
    progress: bool | None = None,
    **settings: Any,
) -> Agent:
    """Train an agent with PPO to sort by adjacent swaps, or train an agent further.

    Args:
        config: A config from `agent_config`, or an agent to go on from. That agent is left as it is, and its seed,
            engine and settings carry over unless given. The result then equals that of one unbroken run.
        steps: The total of environment steps, rounded up to whole updates.
        seed: Decides the first weights and every random draw; 0 unless given.
        device: `"cpu"` unless named, or any torch device such as `"cuda"`.
        engine: `"kernel"` or `"torch"`; the kernel wherever it can serve.
        snapshots: Steps at which to keep a copy of the agent, in `.snapshots`.
        progress: Whether to show a bar; by default only in a terminal or notebook.
        **settings: `learning_rate`, `num_envs`, `num_steps`, `update_epochs`, `num_minibatches`, `gamma`,
            `gae_lambda`, `clip_coef`, `ent_coef`, `vf_coef`, `max_grad_norm`, `anneal_lr`, `max_episode_steps` and
            `reward`. The defaults are the width paper's.

    Raises:
        TrainingDiverged: If the weights or gradients stop being finite.

    Example:
        >>> agent = si.train_agent(si.agent_config(length=4, d_model=16), steps=100_000, seed=0)
        >>> agent.sort([4, 1, 3, 2]).sorted
        True
    """
    start = config if isinstance(config, Agent) else None
    if start is not None:
        earlier = {name: value for name, value in start.training.settings.items() if name in PPOSettings.names()}
        settings = earlier | settings
        seed = start.training.seed if seed is None else seed
        engine = engine or ("torch" if start.training.engine == "torch" else None)
    arguments = {"seed": 0 if seed is None else seed, "snapshots": snapshots, "engine": engine, "device": device}
    run = plan_run(architecture_to_train(config), steps, **arguments, **settings)
    record = Record(run, start)
    with progress_bar(record.final_step, "training", "step", progress, initial=record.step) as bar:
        (result,) = _train([record], bar.update)
    if isinstance(result, TrainingDiverged):
        raise result
    if never_sorted(result):
        warnings.warn(NEVER_SORTED, NeverSortedWarning, stacklevel=2)
    return result


def populations(runs: Iterable[AgentRun], workers: int = 1) -> list[list[AgentRun]]:
    """The runs in groups that train together: alone on the kernel, and in batches that fit in memory on torch."""
    groups: dict[AgentRun, list[AgentRun]] = {}
    for run in runs:
        groups.setdefault(same_population(run), []).append(run)
    batches = []
    for group in groups.values():
        size = 1
        if group[0].engine == "torch":
            from sortinterp.training.ppo.torch_engine.engine import population_limit

            size = population_limit(group[0], workers)
        batches += [group[first : first + size] for first in range(0, len(group), size)]
    return batches


def train_population(
    runs: Sequence[AgentRun], on_steps: Callable[[int], Any] | None = None
) -> list[Agent | TrainingDiverged]:
    """Train one of `populations`. `on_steps` hears of progress several times a second, and may raise to cancel."""
    return _train([Record(run) for run in runs], on_steps or (lambda steps: None))


def _train(records: Sequence[Record], on_steps: Callable[[int], Any]) -> list[Agent | TrainingDiverged]:
    starts = [record.first_checkpoint() for record in records]
    engine = _engine([record.run for record in records], starts, pause=lambda: on_steps(0))
    schedule, stride = records[0], 1
    for stop in schedule.stops():
        while schedule.step < stop and not all(record.diverged for record in records):
            rates = schedule.learning_rates(stride, stop)
            started = time.perf_counter()
            measures = engine.advance(rates)
            seconds_each = (time.perf_counter() - started) / len(rates)
            stride = int(np.clip(_SECONDS_BETWEEN_REPORTS / max(seconds_each, 1e-6), 1, 16 * stride))
            for record, rows in zip(records, measures, strict=True):
                record.add_updates(rates, rows)
            on_steps(len(records) * len(rates) * schedule.run.settings.batch_size)
        for record, checkpoint in zip(records, engine.checkpoints(), strict=True):
            record.reach(checkpoint)
    return [record.result() for record in records]


def _engine(runs: Sequence[AgentRun], checkpoints: Sequence[Checkpoint], pause: Callable[[], None]) -> Engine:
    if runs[0].engine == "kernel":
        from sortinterp.training.ppo.kernel.engine import KernelEngine

        (run,), (checkpoint,) = runs, checkpoints
        return KernelEngine(run, checkpoint)
    from sortinterp.training.ppo.torch_engine.engine import TorchEngine

    return TorchEngine(runs, checkpoints, pause)
