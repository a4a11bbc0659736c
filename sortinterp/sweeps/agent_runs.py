"""PPO agents as a kind of run."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from sortinterp.models.agent import Agent
from sortinterp.models.configs import agent_architecture
from sortinterp.probes.evaluation import evaluate
from sortinterp.sweeps.kinds import RunKind, Settings
from sortinterp.training.ppo.runs import NEVER_SORTED, AgentRun, NeverSortedWarning, never_sorted, plan_run
from sortinterp.training.ppo.settings import PPOSettings

if TYPE_CHECKING:
    import pandas as pd

_SHAPE = {"length": 6, "d_model": 32, "n_layers": 1, "n_heads": 1, "d_head": None}


class AgentRuns(RunKind):
    name = "agent"
    defaults: ClassVar[Mapping[str, Any]] = _SHAPE | {"steps": 1_000_000, "seed": 0} | dataclasses.asdict(PPOSettings())
    named = ("length", "d_model", "steps", "seed")
    follows: ClassVar[Mapping[str, str]] = {"d_head": "d_model"}
    headline = ("accuracy", "sorted_share", "order", "order_null", "top1", "top1_null", "top2", "top2_null")

    def plan(self, settings: Settings, snapshots: Sequence[int], engine: str | None, device: str | None) -> AgentRun:
        architecture = agent_architecture(**{name: settings[name] for name in _SHAPE})
        rest = {name: value for name, value in settings.items() if name not in _SHAPE}
        return plan_run(architecture, snapshots=snapshots, engine=engine, device=device, **rest)

    def settings(self, run: AgentRun) -> Settings:
        shape = {name: getattr(run.architecture, "n_ctx" if name == "length" else name) for name in _SHAPE}
        return shape | {"steps": run.steps, "seed": run.seed} | vars(run.settings)

    def train(self, runs: Sequence[AgentRun], on_steps: Callable[[int], None] | None) -> Sequence[Agent | Exception]:
        from sortinterp.training.ppo.driver import train_population

        return train_population(list(runs), on_steps)

    def score(self, model: Agent) -> dict[str, Any]:
        return evaluate(model).to_dict() | {"ever_sorted": not never_sorted(model)}

    def groups(self, runs: Sequence[AgentRun], workers: int) -> list[list[AgentRun]]:
        from sortinterp.training.ppo.driver import populations

        return populations(list(runs), workers)

    def threads(self, runs: Sequence[AgentRun], cores: int) -> int:
        return cores if all(run.engine == "kernel" for run in runs) else 1  # torch spreads a population by itself

    def review(self, table: pd.DataFrame) -> None:
        if "ever_sorted" in table and (count := int(table.ever_sorted.eq(False).sum())):
            warnings.warn(f"in {count} of {len(table)} runs, {NEVER_SORTED}", NeverSortedWarning, stacklevel=4)


KIND = AgentRuns()
