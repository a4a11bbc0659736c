"""A plain model's layers with less arithmetic, for patching. `benchmarks/patching.py` shows the need for this copy."""

import math
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from sortinterp.models.protocol import AdaptedModel

Stream = Float[Tensor, "batch position d_model"]
Rows = Float[Tensor, "batch row width"]
"""Vectors of the residual stream, each with a 1 at its end. A matrix's last row is then its bias."""


class _Layer(NamedTuple):
    heads: list[tuple[Float[Tensor, "width width"], Float[Tensor, "width width"]]]  # QK and OV
    mlp: tuple[Float[Tensor, "width neuron"], Float[Tensor, "neuron written"]] | None


class LeanModel:
    """The layers and the unembedding of a model that `is_lean`, with each head's matrices multiplied out.

    The last layer runs only at `outputs`, which count among the output positions, and its MLP writes to their logits.
    """

    @torch.no_grad()
    def __init__(self, model: AdaptedModel, outputs: list[int]) -> None:
        module, self._adapter, self._outputs = model.model, model.adapter, outputs
        self._is_causal = module.cfg.attention_dir == "causal"
        self._unembedding = _with_bias(module.W_U, module.b_U)[:, list(self._adapter.columns)]
        self._layers = [_Layer(_heads(block.attn), _mlp(block)) for block in module.blocks]
        if last := self._layers[-1].mlp:
            self._layers[-1] = self._layers[-1]._replace(mlp=(last[0], last[1] @ self._unembedding))

    def logits(
        self, stream: Stream, layer: int, streams: list[Stream] | None = None
    ) -> Float[Tensor, "batch output column"]:
        """The logits from the stream before `layer`. `streams` gets the stream before each layer that runs."""
        rows = pad(stream, (0, 1), value=1)
        if layer == len(self._layers):
            return rows[:, self._read(stream.shape[1])] @ self._unembedding
        for number in range(layer, len(self._layers)):
            if streams is not None:
                streams.append(rows[..., :-1])
            rows = self._through(rows, number)
        return rows

    def patched_logits(
        self, stream: Stream, donor: Stream, layer: int, tokens: list[int]
    ) -> Float[Tensor, "batch patch output column"]:
        """The logits with each of `tokens` in turn taken from `donor`, in the stream before `layer`.

        Each patched stream is a choice of rows from the two runs, so in this layer all share their scores and values.
        """
        places = torch.arange(length := stream.shape[1], device=stream.device)
        choices = places + length * (places == places.new_tensor(tokens)[:, None])
        rows = self._through(pad(torch.cat([stream, donor], dim=1), (0, 1), value=1), layer, choices)
        for number in range(layer + 1, len(self._layers)):
            rows = self._through(rows, number)
        return rows.unflatten(0, (len(stream), len(tokens)))

    def _read(self, length: int) -> list[int]:
        return [self._adapter.output_slice(length).start + each for each in self._outputs]

    def _through(self, rows: Rows, layer: int, choices: Int[Tensor, "patch position"] | None = None) -> Tensor:
        """The stream after a layer, or after the last the logits; with `choices`, a copy for each choice of rows."""
        (heads, mlp), is_last = self._layers[layer], layer == len(self._layers) - 1
        length = rows.shape[1] if choices is None else choices.shape[1]
        at = self._read(length) if is_last else list(range(length))
        scoring = rows.mT.contiguous()  # a small product is five times slower on a transposed view
        mask = rows.new_full((length, length), -math.inf).triu(1)[at] if self._is_causal else None
        if choices is None:
            result = rows.clone() if at == list(range(length)) else rows[:, at]
            asking = result.clone() if len(heads) > 1 else result
        else:
            asked = choices[:, at].flatten()
            result, asking = rows.index_select(1, asked), rows
            seen = choices[:, None].expand(-1, len(at), -1)
            cells = (asked.view(len(choices), -1, 1) * rows.shape[1] + seen).flatten()
        for qk, ov in heads:
            scores = asking @ qk @ scoring
            if choices is not None:
                scores = scores.flatten(1).gather(1, cells.expand(len(rows), -1)).view(-1, len(at), length)
            pattern = _softmax(scores if mask is None else scores.add_(mask))
            if choices is not None:
                spread = pattern.new_zeros((*result.shape[:2], rows.shape[1]))
                pattern = spread.scatter_(
                    2, seen.flatten(0, 1).expand(len(rows), -1, -1), pattern.view(*result.shape[:2], -1)
                )
            result.baddbmm_(pattern.contiguous(), rows @ ov)
        stream = result.flatten(0, 1)
        result = stream @ self._unembedding if is_last else stream
        if mlp:
            result.addmm_((stream @ mlp[0]).relu_(), mlp[1])
        return result.unflatten(0, (-1, len(at)))


def _softmax(scores: Tensor) -> Tensor:
    """Softmax along the last axis. Where that is short, it is several times quicker as the first."""
    return scores.flatten(0, -2).T.softmax(dim=0).T.view_as(scores)


def _with_bias(matrix: Tensor, bias: Tensor) -> Tensor:
    return torch.cat([matrix, bias.unsqueeze(-2)], dim=-2)


def _heads(attn: Any) -> list[tuple[Tensor, Tensor]]:
    queries, keys, values = (_with_bias(getattr(attn, f"W_{x}"), getattr(attn, f"b_{x}")) for x in "QKV")
    ov = values @ attn.W_O
    ov[0, -1] += attn.b_O  # a row of attention sums to 1
    return list(zip(queries @ keys.mT / math.sqrt(keys.shape[-1]), pad(ov, (0, 1)), strict=True))


def _mlp(block: Any) -> tuple[Tensor, Tensor] | None:
    if block.cfg.attn_only:
        return None
    w_in = pad(_with_bias(block.mlp.W_in, block.mlp.b_in), (0, 1))
    w_in[-1, -1] = 1  # one more neuron, which is always 1 and writes b_out
    return w_in, pad(_with_bias(block.mlp.W_out, block.mlp.b_out), (0, 1))
