"""The training behind `sortinterp train`: a default file name first, so that it can be checked before any work."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sortinterp import checks
from sortinterp.models.agent import Agent
from sortinterp.models.storage import SUFFIX
from sortinterp.progress import progress_bar
from sortinterp.sweeps.grid import plan_grid
from sortinterp.sweeps.kinds import run_kind
from sortinterp.training.ppo.driver import train_agent
from sortinterp.training.ppo.settings import PPOSettings
from sortinterp.workflows.loading import load

NamedTraining = tuple[str, Callable[[], Any]]


def new_training(
    kind: str, settings: dict[str, Any], engine: str | None, device: str | None, progress: bool | None
) -> NamedTraining:
    (planned,) = plan_grid(run_kind(kind), settings, engine, device)
    run = planned.run

    def agent() -> Agent:
        where = {"engine": run.engine, "device": run.device, "progress": progress}
        return train_agent(
            run.architecture, run.steps, seed=run.seed, snapshots=run.snapshots, **where, **vars(run.settings)
        )

    def other() -> Any:
        with progress_bar(run.steps, kind, "step", progress) as bar:
            (model,) = run_kind(kind).train([run], bar.update)
        if isinstance(model, Exception):
            raise model
        return model

    return f"{kind}-{planned.name}{SUFFIX}", agent if kind == "agent" else other


def continued_training(
    source: str, settings: dict[str, Any], engine: str | None, device: str | None, progress: bool | None
) -> NamedTraining:
    agent = load(source)
    if not isinstance(agent, Agent):
        raise ValueError(f"--from takes an agent, but {source} holds a {agent.kind} model.")
    if fixed := [name for name in settings if name not in ("steps", "seed", "snapshots", *PPOSettings.names())]:
        raise ValueError(f"an agent that goes on training keeps its shape. Leave out {', '.join(fixed)}.")
    if "steps" not in settings:
        raise ValueError(f"--from needs --steps, the total to reach. This agent has had {agent.training.steps:,}.")
    name = f"{Path(source).name.removesuffix(SUFFIX)}-to-{checks.whole('steps', settings['steps'])}{SUFFIX}"
    return name, lambda: train_agent(agent, engine=engine, device=device, progress=progress, **settings)
