"""The actors and critics of a population, run at once: folded where that is possible, else by `vmap`.

The folding is that of `models.folding`, written again in torch so that it has a gradient and an axis of agents on any
device. Samples lie along the last axis, so that the short axes (positions, outputs) do not cut the vectorised loops.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sortinterp.models.architecture import Architecture
from sortinterp.models.configs import critic_architecture
from sortinterp.models.folding import architecture_obstacle
from sortinterp.models.stacked import FlatWeights
from sortinterp.models.storage import prefixed
from sortinterp.training.ppo.engines import Pair

StackedWeights = Mapping[str, Float[Tensor, "agent ..."]]
Forward = Callable[[Int[Tensor, "agent length sample"]], Float[Tensor, "agent output sample"]]

_PREFIXES = ("actor/", "critic/")


class ActorCritic:
    """Runs agents whose parameters, the actor's and then the critic's, lie in one flat row each."""

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        roles = architecture, critic_architecture(architecture)
        shapes = {
            prefix + name: shape
            for prefix, role in zip(_PREFIXES, roles, strict=True)
            for name, shape in role.parameter_shapes().items()
        }
        self._flat = FlatWeights({name: torch.empty(shape, device="meta") for name, shape in shapes.items()})
        self._builders = [_folded if architecture_obstacle(role) is None else _mapped(role, device) for role in roles]

    def flat(self, pair: Pair) -> Float[np.ndarray, " size"]:
        """One agent's row."""
        actor, critic = map(prefixed, _PREFIXES, pair)
        return self._flat.flatten(actor | critic).numpy()

    def named(self, rows: Float[Tensor, "*agent size"]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Views of the actor's and the critic's parameters, under TransformerLens's names."""
        parts = self._flat.split(rows)
        actor, critic = (
            {name.removeprefix(prefix): part for name, part in parts.items() if name.startswith(prefix)}
            for prefix in _PREFIXES
        )
        return actor, critic

    def forwards(self, rows: Float[Tensor, "agent size"]) -> tuple[Forward, Forward]:
        """The actor and the critic, as functions from tokens to the outputs at the last position."""
        actor, critic = (build(named) for build, named in zip(self._builders, self.named(rows), strict=True))
        return actor, critic


def _folded(weights: StackedWeights) -> Forward:
    w = {name.rpartition(".")[2]: tensor for name, tensor in weights.items()}
    agents, length, _ = w["W_E"].shape
    sources = torch.cat([w["W_E"], w["W_pos"]], dim=1)[:, None]
    last = w["W_E"] + w["W_pos"][:, -1:]
    queries = (last[:, None] @ w["W_Q"] + w["b_Q"][:, :, None]) * w["W_Q"].shape[-1] ** -0.5
    readout = w["W_O"] @ w["W_U"][:, None]
    qk = (sources @ (w["W_K"] @ queries.mT)).flatten(1, 2)  # [agent, head x source, last token]
    ov = sources @ (w["W_V"] @ readout)  # [agent, head, source, output]
    bias = (w["b_V"][:, :, None] @ readout).sum(dim=1) + w["b_U"][:, None]
    direct = (last + w["b_O"][:, None]) @ w["W_U"] + bias
    output_table = torch.cat([ov[:, :, :length].flatten(1, 2), ov[:, :, length:].flatten(1, 2), direct], dim=1).mT

    def forward(tokens: Int[Tensor, "agent length sample"]) -> Float[Tensor, "agent output sample"]:
        # Rows are picked by a one-hot product, and tokens by a permutation, so no two gradients are ever scattered
        # to one place. On a GPU that would make the order of their sum, and so the result, vary from run to run.
        is_last = (tokens[:, -1:] == torch.arange(length, device=tokens.device)[:, None]).to(qk.dtype)
        by_token, by_position = (qk @ is_last).view(agents, -1, 2, length, tokens.shape[-1]).unbind(dim=2)
        places = tokens[:, None].expand_as(by_token)
        pattern = (by_token.gather(2, places) + by_position).softmax(dim=2)
        attended = torch.zeros_like(pattern).scatter(2, places, pattern)
        return output_table @ torch.cat([attended.flatten(1, 2), pattern.flatten(1, 2), is_last], dim=1)

    return forward


def _mapped(architecture: Architecture, device: torch.device) -> Callable[[StackedWeights], Forward]:
    from sortinterp.models.transformer_lens import empty_module

    module = empty_module(architecture.to_config(init_weights=False))
    torch.nn.Module.to(module, device)
    module.cfg.device = str(device)

    def one(weights: dict[str, Tensor], tokens: Int[Tensor, "sample length"]) -> Float[Tensor, "output sample"]:
        return torch.func.functional_call(module, weights, (tokens,))[:, -1].mT

    return lambda weights: lambda tokens: torch.vmap(one)(dict(weights), tokens.mT.contiguous())
