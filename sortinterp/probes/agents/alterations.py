"""An agent's choices when its attention is altered: by folded tables, or through hooks, with the same meaning."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.agent import Agent
from sortinterp.models.folding import Folded, fold, folding_obstacle, softmax
from sortinterp.models.protocol import chunks
from sortinterp.probes.agents.reading import FOLDED_CHUNK_FLOATS, read_hooked
from sortinterp.probes.hooks import Edit, as_array, hooked, input_chunks, run

if TYPE_CHECKING:
    import torch

Ranks = Int[np.ndarray, "batch length"]
Actions = Int[np.ndarray, " batch"]
Rows = Float[np.ndarray, "batch head source"]


def alterations(agent: Agent) -> FoldedAlterations | HookedAlterations:
    """The fastest way to alter the agent as it is now."""
    return HookedAlterations(agent) if folding_obstacle(agent) else FoldedAlterations(fold(agent))


class HookedAlterations:
    """Alterations of any agent. Each acts on every head of every layer at once."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._architecture = agent, agent.network.architecture
        self._layers = range(self._architecture.n_layers)

    def chunks(self, ranks: Ranks) -> Iterator[slice]:
        return input_chunks(self._agent, self._agent.adapter.tokens(ranks))

    def unaltered(self, ranks: Ranks) -> tuple[Actions, Rows]:
        """The agent's choices, and the last rows of its attention."""
        _, logits, _, pattern = zip(*read_hooked(self._agent, self._agent.adapter.tokens(ranks)), strict=True)
        return np.concatenate(logits).argmax(axis=1), np.concatenate(pattern)

    def with_rows(self, ranks: Ranks, rows: Rows) -> Actions:
        """The choices if the last rows of attention were `rows`."""
        by_layer = np.split(rows, len(self._layers), axis=1)
        edits = {f"blocks.{i}.attn.hook_pattern": partial(_with_last_row, rows=by_layer[i]) for i in self._layers}
        return self._choices(ranks, edits)

    def with_one_path(self, ranks: Ranks, circuit: str, part: str) -> Actions | None:
        """The choices if keys (`"qk"`) or values (`"ov"`) saw only one part: `"token"` or `"position"`.

        They are taken from a run in which the other embedding is its mean. None if there is no such embedding.
        """
        if part == "token" and self._architecture.options.get("positional_embedding_type") in ("rotary", "alibi"):
            return None
        names = [f"blocks.{layer}.attn.hook_{'k' if circuit == 'qk' else 'v'}" for layer in self._layers]
        averaged = "hook_pos_embed" if part == "token" else "hook_embed"
        with hooked(self._agent, {averaged: partial(_mean_over_items, first=len(self._agent.adapter.prefix))}):
            _, kept = run(self._agent, self._agent.adapter.tokens(ranks), names)
        return self._choices(ranks, {name: partial(_instead, replacement=kept[name]) for name in names})

    def _choices(self, ranks: Ranks, edits: Mapping[str, Edit]) -> Actions:
        with hooked(self._agent, edits):
            return as_array(run(self._agent, self._agent.adapter.tokens(ranks))[0][:, 0]).argmax(axis=1)


def _with_last_row(pattern: torch.Tensor, rows: Rows) -> torch.Tensor:
    result = pattern.clone()
    result[:, :, -1] = pattern.new_tensor(np.ascontiguousarray(rows))
    return result


def _mean_over_items(embedding: torch.Tensor, first: int) -> torch.Tensor:
    result = embedding.clone()
    result[:, first:] = embedding[:, first:].mean(dim=1, keepdim=True)
    return result


def _instead(_activation: torch.Tensor, replacement: torch.Tensor) -> torch.Tensor:
    return replacement


class FoldedAlterations:
    """The alterations of `HookedAlterations`, for an agent that folds."""

    def __init__(self, folded: Folded) -> None:
        self._folded = folded

    def chunks(self, ranks: Ranks) -> Iterator[slice]:
        return chunks(len(ranks), len(self._folded.qk) * self._folded.length, FOLDED_CHUNK_FLOATS)

    def unaltered(self, ranks: Ranks) -> tuple[Actions, Rows]:
        rows = softmax(self._folded.scores(ranks))
        return self.with_rows(ranks, rows), rows

    def with_rows(self, ranks: Ranks, rows: Rows) -> Actions:
        return self._folded.logits_given(ranks, rows).argmax(axis=1)

    def with_one_path(self, ranks: Ranks, circuit: str, part: str) -> Actions | None:
        length = self._folded.length
        table = getattr(self._folded, circuit).copy()
        by_source = table if circuit == "ov" else table.transpose(0, 2, 1)
        other = by_source[:, length:] if part == "token" else by_source[:, :length]
        other[:] = other.mean(axis=1, keepdims=True)
        return dataclasses.replace(self._folded, **{circuit: table}).logits(ranks).argmax(axis=1)
