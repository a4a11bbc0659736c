"""Options that several commands share."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from sortinterp.training.ppo.settings import PPOSettings

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model file, or the name of a pretrained model.")]
Out = Annotated[str | None, typer.Option(metavar="FILE", help="The file to write.  [default: named after the model]")]
Kind = Annotated[str, typer.Option(metavar="NAME", help="agent or sorter.")]
Engine = Annotated[
    str | None, typer.Option(metavar="NAME", help="kernel, cuda or torch.  [default: the fastest that fits]")
]
Device = Annotated[str | None, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N.  [default: cpu]")]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Runs to train at once.  [default: one a core]")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Train on this Dask scheduler's workers.")]
Progress = Annotated[
    bool | None, typer.Option(help="Show progress bars.  [default: in a terminal]", show_default=False)
]
Others = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Any setting by name, such as a sorter's l1=1e-5."),
]

_HELP = {
    "length": "Items to sort.  [default: 6]",
    "d_model": "Width of the residual stream.  [default: 32]",
    "steps": "Training steps, such as 1M, 1e6 or 1_000_000.  [default: 1M]",
    "seed": "Random seed.  [default: 0]",
    "moves": "adjacent, any, prefix, or permutations such as '[[1,0,2],[1,2,0]]'.  [default: adjacent]",
    "noise": "Chance that a position shows a random item.  [default: 0]",
    "hidden": "Chance that an item is hidden from the agent.  [default: 0]",
    "n_layers": "Layers.  [default: 1]",
    "n_heads": "Heads in each layer.  [default: 1]",
    "d_head": "Width of each head.  [default: d-model]",
    "normalization_type": "none, or LN for layer norm.  [default: none]",
    "attention_dir": "causal or bidirectional.  [default: causal]",
    "snapshots": "Steps at which to keep a copy of the model, such as 0,100k,500k.",
}
_PPO_HELP = {
    "learning_rate": "Adam's step size.",
    "num_envs": "Environments that run side by side.",
    "num_steps": "Steps in each environment between updates.",
    "update_epochs": "Passes over each rollout.",
    "num_minibatches": "Minibatches in each pass.",
    "gamma": "Discount.",
    "gae_lambda": "Lambda of the advantage estimate.",
    "clip_coef": "Clip on the ratio and on the value.",
    "ent_coef": "Weight of the entropy bonus.",
    "vf_coef": "Weight of the value loss.",
    "max_grad_norm": "Clip on the gradient's norm.",
    "anneal_lr": "Let the learning rate fall to zero.",
    "max_episode_steps": "Steps after which an episode is cut off.",
    "reward": "sparse (for sorted order only) or shaped (for each correct move).",
    "init_scale": "Factor on the spread of the first weights.",
    "shared_critic": "Let the critic share the actor's transformer.",
}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an option for each setting of an agent, in place of its `**settings`."""
    ppo = {each.name: f"{_PPO_HELP[each.name]}  [default: {each.default}]" for each in dataclasses.fields(PPOSettings)}
    signature = inspect.signature(command, eval_str=True)
    parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    for name, text in (_HELP | ppo).items():
        is_flag = isinstance(getattr(PPOSettings, name, None), bool)
        option = typer.Option(None, help=text, show_default=False, metavar=None if is_flag else "VALUE")
        annotation = bool | None if is_flag else list[str] | None
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)
        )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def typed_settings(settings: Mapping[str, Any], others: list[str] | None) -> dict[str, str]:
    """The text of each setting that was given. A repeated option makes a list."""
    texts = {
        name: [str(given)] if isinstance(given, bool) else list(given)
        for name, given in settings.items()
        if isinstance(given, bool) or given
    }
    for assignment in others or ():
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, such as l1=1e-5, but got {assignment!r}.")
        texts.setdefault(name.strip().replace("-", "_"), []).append(text)
    if "task" in texts:
        raise ValueError("give a task by its fields, such as --moves any, or --kind sorter --set target=reverse.")
    return {name: " ".join(parts) for name, parts in texts.items()}
