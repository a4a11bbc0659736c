"""An agent's logits with their gradient: by hand through the folded tables where it can be, else by autograd."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.architecture import Architecture
from sortinterp.models.network import Network, Weights

Backward = Callable[[Float[np.ndarray, "swap batch"]], Weights]
"""Takes the gradient of a loss by the logits, and returns its gradient by each weight."""

Forward = Callable[[Weights, Int[np.ndarray, "batch length"]], tuple[Float[np.ndarray, "swap batch"], Backward]]

LEAST_EXPONENT = -40.0  # what lies below adds nothing in float32, and would make slow denormal numbers


def folded_forward(
    weights: Weights, tokens: Int[np.ndarray, "batch length"]
) -> tuple[Float[np.ndarray, "swap batch"], Backward]:
    """The pass of `models.folding`, with samples on the last axis so that every loop is long."""
    w = {name.rpartition(".")[2]: array for name, array in weights.items()}
    (batch, length), heads, scale = tokens.shape, len(w["W_Q"]), 1 / math.sqrt(w["W_Q"].shape[-1])
    sources, last = np.vstack([w["W_E"], w["W_pos"]]), w["W_E"] + w["W_pos"][-1]
    queries, keys = (last @ w["W_Q"] + w["b_Q"][:, None]) * scale, sources @ w["W_K"]
    values, readout = sources @ w["W_V"], w["W_O"] @ w["W_U"]
    values[:, length:] += w["b_V"][:, None]  # attention to the positions sums to one
    ov = (values @ readout).reshape(-1, length - 1)
    direct = (last + w["b_O"]) @ w["W_U"] + w["b_U"]

    is_last = (tokens[:, -1] == np.arange(length)[:, None]).astype(sources.dtype)
    cells = tokens.T * batch + np.arange(batch)  # where the token at each position lies in a [token, sample] array

    def by_position(by_source: Float[np.ndarray, "head source batch"]) -> Float[np.ndarray, "head length batch"]:
        return by_source.reshape(heads, -1).take(cells, axis=1) + by_source[:, length:]

    def by_source(rows: Float[np.ndarray, "head length batch"]) -> Float[np.ndarray, "head source batch"]:
        spread = np.concatenate([rows, rows], axis=1)
        for head in range(heads):
            spread[head].reshape(-1)[cells] = rows[head]
        return spread

    scores = by_position(keys @ queries.mT @ is_last)
    pattern = np.exp(np.maximum(scores - scores.max(axis=1, keepdims=True), LEAST_EXPONENT))
    pattern /= pattern.sum(axis=1, keepdims=True)
    attended = by_source(pattern).reshape(-1, batch)

    def backward(d_logits: Float[np.ndarray, "swap batch"]) -> Weights:
        d_pattern = by_position((ov @ d_logits).reshape(heads, -1, batch))
        d_scores = pattern * (d_pattern - (pattern * d_pattern).sum(axis=1, keepdims=True))
        d_qk, d_direct = by_source(d_scores) @ is_last.T, is_last @ d_logits.T
        d_ov = (attended @ d_logits.T).reshape(heads, 2 * length, -1)
        d_queries, d_keys = d_qk.mT @ keys * scale, d_qk @ queries
        d_values, d_readout, d_residual = d_ov @ readout.mT, values.mT @ d_ov, d_direct @ w["W_U"].T
        d_last = d_residual + (d_queries @ w["W_Q"].mT).sum(axis=0)
        d_sources = (d_keys @ w["W_K"].mT + d_values @ w["W_V"].mT).sum(axis=0)
        d_sources[-1] += d_last.sum(axis=0)
        gradients = {
            "W_E": d_sources[:length] + d_last,
            "W_pos": d_sources[length:],
            "W_Q": last.T @ d_queries,
            "b_Q": d_queries.sum(axis=1),
            "W_K": sources.T @ d_keys,
            "b_K": np.zeros_like(w["b_K"]),
            "W_V": sources.T @ d_values,
            "b_V": d_values[:, length:].sum(axis=1),
            "W_O": d_readout @ w["W_U"].T,
            "b_O": d_residual.sum(axis=0),
            "W_U": (last + w["b_O"]).T @ d_direct + (w["W_O"].mT @ d_readout).sum(axis=0),
            "b_U": d_direct.sum(axis=0),
        }
        return {name: gradients[name.rpartition(".")[2]] for name in weights}

    return ov.T @ attended + direct.T @ is_last, backward


def autograd_forward(architecture: Architecture, start: Weights, device: str) -> Forward:
    """The same for any architecture, on any torch device."""
    import torch

    from sortinterp.models.stacked import forward_for

    network = Network(architecture, start)
    with torch.inference_mode(False):
        run = forward_for(network)
        if network.is_built:
            torch.nn.Module.to(network.module, device)
            network.module.cfg.device = device

    @torch.inference_mode(False)
    @torch.enable_grad()
    def forward(
        weights: Weights, tokens: Int[np.ndarray, "batch length"]
    ) -> tuple[Float[np.ndarray, "swap batch"], Backward]:
        leaves = {name: torch.tensor(array[None], device=device, requires_grad=True) for name, array in weights.items()}
        logits = run(leaves, torch.tensor(tokens, device=device)).logits[0, :, -1].T

        @torch.inference_mode(False)
        def backward(d_logits: Float[np.ndarray, "swap batch"]) -> Weights:
            seed = torch.tensor(d_logits, device=device)
            gradients = torch.autograd.grad(logits, list(leaves.values()), seed, materialize_grads=True)
            return {name: each[0].detach().cpu().numpy() for name, each in zip(leaves, gradients, strict=True)}

        return logits.detach().cpu().numpy(), backward

    return forward
