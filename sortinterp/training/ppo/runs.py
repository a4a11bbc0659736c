"""One PPO run as checked, plain data, and what can go wrong with it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from sortinterp import checks
from sortinterp.models.adapter import Adapter
from sortinterp.models.agent import Agent
from sortinterp.models.architecture import Architecture
from sortinterp.models.configs import agent_architecture
from sortinterp.models.folding import architecture_obstacle
from sortinterp.models.network import Network
from sortinterp.training.common import TrainingDiverged as TrainingDiverged
from sortinterp.training.common import checked_device, checked_snapshots
from sortinterp.training.ppo.engines import initial_weights
from sortinterp.training.ppo.settings import PPOSettings

ENGINES = ("kernel", "torch")
MAX_STEPS = 10**12

NEVER_SORTED = (
    "no episode ever ended sorted, so the agent had no reward to learn from. "
    'Pass reward="shaped", which rewards each correct swap, or train for more steps.'
)


class NeverSortedWarning(UserWarning):
    """No episode of a run ended sorted."""


@dataclass(frozen=True)
class AgentRun:
    """Everything that decides a trained agent. Make one with `plan_run`."""

    architecture: Architecture
    settings: PPOSettings
    steps: int
    seed: int
    snapshots: tuple[int, ...]
    engine: str
    device: str


def plan_run(
    architecture: Architecture,
    steps: Any,
    *,
    seed: Any = 0,
    snapshots: Any = (),
    engine: str | None = None,
    device: Any = None,
    **settings: Any,
) -> AgentRun:
    """Check a run's arguments and choose its engine, before any work is done."""
    checks.known_settings(settings, PPOSettings.names())
    check_agent_architecture(architecture)
    steps = checks.whole("steps", steps, 0, MAX_STEPS)
    device = checked_device(device)
    return AgentRun(
        architecture=architecture,
        settings=PPOSettings(**settings),
        steps=steps,
        seed=checks.seed(seed),
        snapshots=checked_snapshots(snapshots, steps),
        engine=_chosen_engine(engine, architecture, device),
        device=device,
    )


def architecture_to_train(config: Any) -> Architecture:
    """The architecture of a config or an agent. One that training would misread is refused."""
    if isinstance(config, Architecture):
        return config
    if isinstance(config, Agent):
        if config.adapter != Adapter.for_agent(config.length):
            raise ValueError("a compiled policy cannot be trained. Start from sortinterp.agent_config.")
        for network in filter(None, (config.network, config.critic_network)):
            if alteration := network.alteration():
                raise ValueError(f"training would ignore a change to this agent: {alteration}. Undo that first.")
        return config.network.architecture
    if not (dataclasses.is_dataclass(config) and hasattr(config, "initializer_range")):
        raise TypeError(
            f"expected a config from sortinterp.agent_config, or an agent, but got {type(config).__name__}. "
            "To train a HookedTransformer, pass sortinterp.Agent.from_model(model)."
        )
    given: Any = config
    architecture = Architecture.from_config(given)
    if given.init_mode != "gpt2" or not np.isclose(given.initializer_range, architecture.to_config().initializer_range):
        raise ValueError(
            "the config's init_mode or initializer_range differs from the default for its d_model, and training draws "
            "its own first weights. Make a new config, or pass sortinterp.Agent.from_model(HookedTransformer(config))."
        )
    return architecture


def check_agent_architecture(architecture: Architecture) -> None:
    """Refuse an architecture that is outside the limits, or is not that of an agent."""
    sizes = {name: getattr(architecture, name) for name in ("d_model", "n_layers", "n_heads", "d_head")}
    expected = agent_architecture(architecture.d_vocab, **sizes)
    if (architecture.n_ctx, architecture.d_vocab_out) != (expected.n_ctx, expected.d_vocab_out):
        raise ValueError(
            f"an agent with d_vocab={expected.d_vocab} needs n_ctx={expected.n_ctx} and d_vocab_out="
            f"{expected.d_vocab_out}, but got {architecture.n_ctx} and {architecture.d_vocab_out}. "
            "Make the config with sortinterp.agent_config."
        )
    architecture.to_json()  # so that the result can be saved


def _chosen_engine(engine: str | None, architecture: Architecture, device: str) -> str:
    obstacle = architecture_obstacle(architecture) or (None if device == "cpu" else f"the device is {device}")
    if engine is None:
        return "torch" if obstacle else "kernel"
    if checks.one_of("engine", engine, ENGINES) == "kernel" and obstacle:
        raise ValueError(
            f'the kernel trains one-layer attention-only agents on the CPU, but here {obstacle}. Use engine="torch".'
        )
    return engine


def initial_agent(architecture: Architecture, seed: int) -> Agent:
    """The untrained agent from which a run with this seed starts."""
    return Agent(Network(architecture, initial_weights(architecture, seed)))


def never_sorted(agent: Agent) -> bool:
    """Whether the agent trained on the sparse reward without ever receiving it."""
    ended_sorted = agent.training.history.get("sorted_episodes", ())
    return len(ended_sorted) > 0 and not any(ended_sorted) and agent.training.settings.get("reward") == "sparse"


def same_population(run: AgentRun) -> AgentRun:
    """A key that is equal for the runs that can train in one batch."""
    return dataclasses.replace(run, seed=0)
