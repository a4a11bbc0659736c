"""Differentiable forward passes for a stack of weight vectors, which supervised training and SGLD share.

Importing this module imports torch, but TransformerLens is needed only for models that `lean_forward` cannot run.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sortinterp.models.architecture import Architecture
from sortinterp.models.network import Network

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer

Stack = Mapping[str, Tensor]
"""Parameters under TransformerLens's names, each with a leading axis of copies."""


class ForwardResult(NamedTuple):
    """The logits, and the residual stream after each layer."""

    logits: Float[Tensor, "copies batch position d_vocab_out"]
    residuals: list[Float[Tensor, "copies batch position d_model"]]


Forward = Callable[[Stack, Int[Tensor, "batch position"]], ForwardResult]


class FlatWeights:
    """Converts named parameters to one vector and back, so that an update is one operation and not forty."""

    def __init__(self, parameters: Mapping[str, np.ndarray | Tensor]) -> None:
        self.shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]

    def flatten(self, parameters: Mapping[str, np.ndarray | Tensor]) -> Float[Tensor, " weights"]:
        return torch.cat([torch.as_tensor(parameters[name]).detach().reshape(-1) for name in self.shapes])

    def split(self, flat: Float[Tensor, "*copies weights"]) -> dict[str, Tensor]:
        """Views of `flat`, by name."""
        parts = zip(self.shapes.items(), flat.split(self._sizes, dim=-1), strict=True)
        return {name: part.reshape((*flat.shape[:-1], *shape)) for (name, shape), part in parts}


def is_lean(architecture: Architecture, layer_norm: bool = False) -> bool:
    """Whether `lean_forward` is to run this architecture. With many narrow heads it would not be the cheaper way.

    Layer norm is allowed only on request, since the lean pass rounds differently: a seed on one of the first release's
    tasks must keep the weights that it got through `HookedTransformer`.
    """
    if layer_norm and architecture.normalization_type == "LN":
        architecture = dataclasses.replace(architecture, normalization_type=None)
    return architecture.is_plain and architecture.act_fn == "relu" and architecture.d_model <= 4 * architecture.d_head


def forward_for(network: Network, layer_norm: bool = False) -> Forward:
    """The quickest forward pass that computes what `network` does, its hooks included. See `is_lean`."""
    lean = functools.partial(lean_forward, network.architecture)

    def lean_logits(tokens: Int[np.ndarray, "batch position"]) -> Float[np.ndarray, "batch position d_vocab_out"]:
        stack = {name: torch.from_numpy(array)[None] for name, array in network.weights().items()}
        return lean(stack, torch.from_numpy(tokens)).logits[0].double().numpy()

    if is_lean(network.architecture, layer_norm) and network.alteration(lean_logits) is None:
        return lean
    return functools.partial(module_forward, network.module)


def lean_forward(architecture: Architecture, weights: Stack, tokens: Int[Tensor, "batch position"]) -> ForwardResult:
    """What `HookedTransformer` computes for a plain architecture, with or without layer norm, in a few large products.

    This copy of the forward pass runs all copies of the weights at once, and spares the import of TransformerLens,
    which takes about as long as training the default sorter. `benchmarks/sorters.py` times both.
    """
    embedding = weights["embed.W_E"]
    shape = (len(embedding), *tokens.shape, -1)
    one_hot = torch.nn.functional.one_hot(tokens.flatten(), architecture.d_vocab).to(embedding.dtype)
    stream = (one_hot @ embedding).view(shape) + weights["pos_embed.W_pos"][:, None, : tokens.shape[1]]
    stream, residuals = stream.flatten(1, 2), []

    def normed(values: Float[Tensor, "copies rows d_model"], name: str) -> Float[Tensor, "copies rows d_model"]:
        if architecture.normalization_type is None:
            return values
        standard = torch.nn.functional.layer_norm(values, values.shape[-1:])  # its eps is TransformerLens's default
        return torch.addcmul(weights[f"{name}.b"][:, None], standard, weights[f"{name}.w"][:, None])

    for layer in range(architecture.n_layers):
        prefix = f"blocks.{layer}."
        block = {name.rpartition(".")[2]: weight for name, weight in weights.items() if name.startswith(prefix)}
        causal = architecture.attention_dir == "causal"
        stream = _add_attention(stream, normed(stream, prefix + "ln1"), block, tokens.shape[1], causal)
        if architecture.d_mlp is not None:
            hidden = torch.baddbmm(block["b_in"][:, None], normed(stream, prefix + "ln2"), block["W_in"]).relu_()
            stream = torch.baddbmm(block["b_out"][:, None], hidden, block["W_out"]).add_(stream)
        residuals.append(stream.view(shape))
    logits = torch.baddbmm(weights["unembed.b_U"][:, None], normed(stream, "ln_final"), weights["unembed.W_U"])
    return ForwardResult(logits.view(shape), residuals)


def _add_attention(
    residual: Float[Tensor, "copies rows d_model"],
    stream: Float[Tensor, "copies rows d_model"],
    block: Stack,
    positions: int,
    causal: bool,
) -> Float[Tensor, "copies rows d_model"]:
    """`residual` plus attention over `stream`. Taking W_Q W_K^T and W_V W_O first halves the large products."""
    keys = block["W_K"].mT / math.sqrt(block["W_K"].shape[-1])  # b_K shifts a row of scores, which softmax ignores
    qk, qk_bias = block["W_Q"] @ keys, block["b_Q"][:, :, None] @ keys
    ov = block["W_V"] @ block["W_O"]
    bias = (block["b_V"][:, :, None] @ block["W_O"]).sum(dim=1) + block["b_O"][:, None]  # attention rows sum to 1
    sequences = stream.view(-1, positions, stream.shape[-1])
    result = residual + bias
    for head in range(qk.shape[1]):
        queries = torch.baddbmm(qk_bias[:, head], stream, qk[:, head]).view_as(sequences)
        scores = torch.bmm(queries, sequences.mT)
        if causal:
            scores = scores + torch.full_like(scores[0], -math.inf).triu(1)
        mixed = torch.bmm(scores.softmax(dim=-1), sequences)
        result = result.baddbmm_(mixed.view_as(stream), ov[:, head])
    return result


def module_forward(module: HookedTransformer, weights: Stack, tokens: Int[Tensor, "batch position"]) -> ForwardResult:
    """The real model, hooks and all, run with each copy of the weights in turn."""
    seen: list[Tensor] = []
    handles = [
        point.register_forward_hook(lambda _point, _inputs, output: seen.append(output))
        for name, point in module.hook_dict.items()
        if name.endswith("hook_resid_post")
    ]
    try:
        copies = [dict(zip(weights, copy, strict=True)) for copy in zip(*weights.values(), strict=True)]
        logits = [torch.func.functional_call(module, copy, (tokens,)) for copy in copies]
    finally:
        for handle in handles:
            handle.remove()
    residuals = [torch.stack(seen[layer :: len(handles)]) for layer in range(len(handles))]
    return ForwardResult(torch.stack(logits), residuals)
