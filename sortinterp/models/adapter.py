"""The adapter: how values become a model's tokens, and which of its logits are the output."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Int, Shaped

from sortinterp import checks
from sortinterp.models.architecture import Architecture
from sortinterp.tasks.external import AgentTask
from sortinterp.tasks.inputs import as_batch, observed, ranks
from sortinterp.tasks.swap import SwapTask

Logits = TypeVar("Logits")  # a NumPy array or a torch tensor


@dataclass(frozen=True)
class Adapter:
    """All that a probe needs to know about a model besides its `HookedTransformer`.

    Attributes:
        vocab: The values that the model reads.
        token_ids: The token id of each value in `vocab`.
        min_length: The fewest items in an input.
        max_length: The most items in an input.
        columns: The logit columns that are the output.
        output_values: What each of `columns` stands for; None where the one column is itself a number.
        ranked: Whether inputs are any distinct numbers, which are ranked before `vocab` is looked up. Unless
            `distinct`, they may also be noisy observations.
        distinct: Whether a value may appear only once in an input.
        prefix: Token ids that go before the items (BOS). Their positions count as negative.
        last_only: Whether only the last position is an output, and not every item's position.
        temperature: What logits are divided by before a softmax.
    """

    vocab: tuple[Any, ...]
    token_ids: tuple[int, ...]
    min_length: int
    max_length: int
    columns: tuple[int, ...]
    output_values: tuple[Any, ...] | None
    ranked: bool = False
    distinct: bool = False
    prefix: tuple[int, ...] = ()
    last_only: bool = False
    temperature: float = 1.0

    @classmethod
    def for_agent(cls, task: AgentTask | int) -> Adapter:
        """The adapter of an agent on `task`; a number stands for the default task of that length."""
        task = SwapTask(task) if isinstance(task, int) else task
        tokens, actions, ranked = tuple(range(task.n_tokens)), tuple(range(task.n_actions)), isinstance(task, SwapTask)
        distinct = isinstance(task, SwapTask) and not task.is_noisy
        return cls(tokens, tokens, task.length, task.length, actions, actions, ranked, distinct, last_only=True)

    @classmethod
    def for_token_ids(cls, architecture: Architecture) -> Adapter:
        """The adapter of a bare `HookedTransformer`: raw token ids in, and every position an output."""
        tokens, columns = tuple(range(architecture.d_vocab)), tuple(range(architecture.d_vocab_out))
        return cls(tokens, tokens, 1, architecture.n_ctx, columns, columns)

    def check_fits(self, architecture: Architecture) -> None:
        """Refuse an adapter that names tokens, positions or columns that the architecture lacks."""
        for token in (*self.token_ids, *self.prefix):
            checks.whole("a token id", token, 0, architecture.d_vocab - 1)
        for column in self.columns:
            checks.whole("an output column", column, 0, architecture.d_vocab_out - 1)
        checks.whole("max_length", self.max_length, self.min_length, architecture.n_ctx - len(self.prefix))
        checks.real("temperature", self.temperature, 0, above=True)
        outputs = 1 if self.output_values is None else len(self.output_values)
        if len(self.vocab) != len(self.token_ids) or len(self.columns) != outputs:
            raise ValueError("the adapter needs one token id for each value, and one column for each output.")

    def encode(self, inputs: Any) -> Int[np.ndarray, "batch position"]:
        """The token ids, prefix included, of one sequence or a batch. The result is always a batch."""
        return self.tokens(self.indices(as_batch(inputs).values))

    def indices(self, values: Shaped[np.ndarray, "batch length"]) -> Int[np.ndarray, "batch length"]:
        """The place in `vocab` of each value of a batch."""
        if not self.ranked:
            return self._look_up(values)
        return ranks(values, self.max_length) if self.distinct else observed(values, self.max_length, len(self.vocab))

    def tokens(self, indices: Int[np.ndarray, "batch length"]) -> Int[np.ndarray, "batch position"]:
        """The token ids, prefix included, of indices into `vocab`. For an agent, these are the ranks."""
        prefix = np.broadcast_to(np.array(self.prefix, np.int64), (len(indices), len(self.prefix)))
        return np.hstack([prefix, np.array(self.token_ids, np.int64)[indices]])

    def _look_up(self, values: Shaped[np.ndarray, "batch length"]) -> Int[np.ndarray, "batch length"]:
        if not self.min_length <= values.shape[1] <= self.max_length:
            lengths = f"{self.min_length} to " * (self.min_length < self.max_length) + str(self.max_length)
            raise ValueError(f"this model takes {lengths} items, but got {values.shape[1]}: {values[0].tolist()}.")
        places = {value: index for index, value in enumerate(self.vocab)}
        items = values.ravel().tolist()
        indices = np.array([places.get(item, -1) for item in items], np.int64).reshape(values.shape)
        if (indices < 0).any():
            shown = [repr(value) for value in self.vocab]
            listed = ", ".join(shown if len(shown) <= 12 else [*shown[:6], "...", *shown[-2:]])
            raise ValueError(f"{items[int(indices.argmin())]!r} is not in this model's vocabulary: {listed}.")
        if self.distinct and (repeats := (np.diff(np.sort(indices), axis=1) == 0).any(axis=1)).any():
            sequence = values[repeats.argmax()].tolist()
            value = max(sequence, key=sequence.count)
            raise ValueError(f"this model takes distinct values, but {value!r} is repeated in {sequence}.")
        return indices

    def positions(self, n_tokens: int) -> Int[np.ndarray, " position"]:
        """Each token's position as tables show it: the first item is 0, and BOS is -1."""
        return np.arange(n_tokens) - len(self.prefix)

    def output_slice(self, n_tokens: int) -> slice:
        """The token positions that are outputs."""
        return slice(n_tokens - 1 if self.last_only else len(self.prefix), n_tokens)

    def outputs(self, logits: Logits) -> Logits:
        """Of a model's `[batch, position, d_vocab_out]` logits, the `[batch, output position, column]` part."""
        full: Any = logits
        return full[..., self.output_slice(full.shape[-2]), :][..., list(self.columns)]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Adapter:
        return cls(**{name: with_tuples(value) for name, value in fields.items()})


def with_tuples(value: Any) -> Any:
    """A value read from JSON, with its lists turned back into tuples at any depth."""
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value
