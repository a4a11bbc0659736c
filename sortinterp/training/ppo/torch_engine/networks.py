"""Running a population of networks at once: folded where that is possible, else by `vmap` over the real model.

Samples lie along the last axis, so that the short axes (positions, outputs) do not cut the vectorised loops short.
"""

from collections.abc import Callable, Mapping

import torch
from jaxtyping import Float, Int
from torch import Tensor

from sortinterp.models.architecture import Architecture
from sortinterp.models.folding import architecture_obstacle

StackedWeights = Mapping[str, Float[Tensor, "agent ..."]]
Forward = Callable[[Int[Tensor, "agent length sample"]], Float[Tensor, "agent output sample"]]
Binder = Callable[[StackedWeights], Forward]


def binder(architecture: Architecture, device: torch.device) -> Binder:
    """A function that turns stacked weights into the function from permutations to last-position outputs."""
    return _folded if architecture_obstacle(architecture) is None else _mapped(architecture, device)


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


def _mapped(architecture: Architecture, device: torch.device) -> Binder:
    from sortinterp.models.transformer_lens import empty_module

    module = empty_module(architecture.to_config(init_weights=False))
    torch.nn.Module.to(module, device)
    module.cfg.device = str(device)

    def one(weights: dict[str, Tensor], tokens: Int[Tensor, "sample length"]) -> Float[Tensor, "output sample"]:
        return torch.func.functional_call(module, weights, (tokens,))[:, -1].mT

    return lambda weights: lambda tokens: torch.vmap(one)(dict(weights), tokens.mT.contiguous())
