"""A population's state as tensors on one device, and its conversion from and to checkpoints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sortinterp.models.architecture import Architecture
from sortinterp.models.configs import critic_architecture
from sortinterp.training.ppo.engines import Checkpoint, Episodes, Pair


class Layout:
    """Where each parameter of the actor and the critic lies in an agent's one flat row."""

    def __init__(self, architecture: Architecture) -> None:
        self._shapes = architecture.parameter_shapes(), critic_architecture(architecture).parameter_shapes()
        self.sizes = [math.prod(shape) for shapes in self._shapes for shape in shapes.values()]

    def flat(self, pair: Pair) -> Float[np.ndarray, " size"]:
        return np.concatenate(
            [each[name].ravel() for each, names in zip(pair, self._shapes, strict=True) for name in names]
        )

    def named(self, rows: Float[Tensor, "*agent size"]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        parts = iter(rows.split(self.sizes, dim=-1))
        actor, critic = (
            {name: next(parts).unflatten(-1, shape) for name, shape in shapes.items()} for shapes in self._shapes
        )
        return actor, critic


class Population(NamedTuple):
    """An update changes these tensors in place, so that a CUDA graph can replay it."""

    weights: Float[Tensor, "agent size"]
    first_moments: Float[Tensor, "agent size"]
    second_moments: Float[Tensor, "agent size"]
    tokens: Int[Tensor, "agent length env"]
    episode_steps: Int[Tensor, "agent env"]
    episode_returns: Float[Tensor, "agent env"]
    steps: Int[Tensor, ""]
    adam_steps: Int[Tensor, ""]

    @classmethod
    def of(cls, checkpoints: Sequence[Checkpoint], layout: Layout, device: torch.device) -> Population:
        def stacked(rows: Any, dtype: torch.dtype) -> Tensor:
            return torch.tensor(np.array(rows), dtype=dtype, device=device)

        return cls(
            weights=stacked([layout.flat(each.weights) for each in checkpoints], torch.float32),
            first_moments=stacked([layout.flat(each.first_moments) for each in checkpoints], torch.float32),
            second_moments=stacked([layout.flat(each.second_moments) for each in checkpoints], torch.float32),
            tokens=stacked([each.episodes.tokens.T for each in checkpoints], torch.int64),
            episode_steps=stacked([each.episodes.steps for each in checkpoints], torch.int64),
            episode_returns=stacked([each.episodes.returns for each in checkpoints], torch.float32),
            steps=stacked(checkpoints[0].steps, torch.int64),
            adam_steps=stacked(checkpoints[0].adam_steps, torch.int64),
        )

    def checkpoints(self, layout: Layout) -> list[Checkpoint]:
        host = Population(*(tensor.cpu() for tensor in self))

        def pair(row: Float[Tensor, " size"]) -> Pair:
            actor, critic = ({name: part.numpy().copy() for name, part in each.items()} for each in layout.named(row))
            return actor, critic

        def checkpoint(agent: int) -> Checkpoint:
            in_progress = (host.tokens[agent].T, host.episode_steps[agent], host.episode_returns[agent])
            episodes = Episodes(*(tensor.numpy().copy() for tensor in in_progress))
            moments = pair(host.first_moments[agent]), pair(host.second_moments[agent])
            return Checkpoint(pair(host.weights[agent]), *moments, int(host.adam_steps), episodes, int(host.steps))

        return [checkpoint(agent) for agent in range(len(host.weights))]
