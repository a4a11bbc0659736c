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
from sortinterp.tasks.sequence import SequenceTask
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
        task: A sorter's task. If it is autoregressive, the items are followed by any separator and by the right answer
            but for its last token (teacher forcing), and the outputs are the positions that predict the answer.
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
    task: SequenceTask | None = None

    @classmethod
    def for_agent(cls, task: AgentTask | int) -> Adapter:
        """The adapter of an agent on `task`; a number stands for the default task of that length."""
        task = SwapTask(task) if isinstance(task, int) else task
        tokens, actions, ranked = tuple(range(task.n_tokens)), tuple(range(task.n_actions)), isinstance(task, SwapTask)
        distinct = isinstance(task, SwapTask) and not task.is_noisy
        return cls(tokens, tokens, task.length, task.length, actions, actions, ranked, distinct, last_only=True)

    @classmethod
    def for_sorter(cls, task: SequenceTask, architecture: Architecture) -> Adapter:
        """The adapter of a sorter. Logit i stands for token i; or for value i, if there is just one for each value."""
        values, tokens = task.vocabulary, tuple(range(task.first_token, task.first_token + task.vocab))
        columns = tuple(range(task.vocab)) if architecture.d_vocab_out == task.vocab else tokens
        lengths = task.lengths[0], task.length
        return cls(values, tokens, *lengths, columns, values, distinct=task.unique, prefix=task.prefix(), task=task)

    @classmethod
    def for_token_ids(cls, architecture: Architecture) -> Adapter:
        """The adapter of a bare `HookedTransformer`: raw token ids in, and every position an output."""
        tokens, columns = tuple(range(architecture.d_vocab)), tuple(range(architecture.d_vocab_out))
        return cls(tokens, tokens, 1, architecture.n_ctx, columns, columns)

    def check_fits(self, architecture: Architecture) -> None:
        """Refuse an adapter that names tokens, positions or columns that the architecture lacks."""
        for token in (*self.token_ids, *self.special_tokens):
            checks.whole("a token id", token, 0, architecture.d_vocab - 1)
        for column in self.columns:
            checks.whole("an output column", column, 0, architecture.d_vocab_out - 1)
        checks.whole("max_length", self.max_length, self.min_length, architecture.n_ctx - len(self.prefix))
        checks.whole("n_ctx", architecture.n_ctx, self.n_positions())
        checks.real("temperature", self.temperature, 0, above=True)
        outputs = 1 if self.output_values is None else len(self.output_values)
        if len(self.vocab) != len(self.token_ids) or len(self.columns) != outputs:
            raise ValueError("the adapter needs one token id for each value, and one column for each output.")

    def encode(self, inputs: Any) -> Int[np.ndarray, "batch position"]:
        """All the token ids that the model reads for one sequence or a batch. The result is always a batch."""
        return self.tokens(self.indices(as_batch(inputs).values))

    def indices(self, values: Shaped[np.ndarray, "batch length"]) -> Int[np.ndarray, "batch length"]:
        """The place in `vocab` of each value of a batch."""
        if not self.ranked:
            return self._look_up(values)
        return ranks(values, self.max_length) if self.distinct else observed(values, self.max_length, len(self.vocab))

    def tokens(self, indices: Int[np.ndarray, "batch length"]) -> Int[np.ndarray, "batch position"]:
        """All the token ids that the model reads for indices into `vocab`. For an agent, these are the ranks."""
        self.warn_of_several_targets()
        if self.task is not None and self.autoregressive:
            return self.task.joined(indices, self.task.answers(indices)[:, :-1])
        prefix = np.broadcast_to(np.array(self.prefix, np.int64), (len(indices), len(self.prefix)))
        return np.hstack([prefix, np.array(self.token_ids, np.int64)[indices]])

    def items(self, tokens: Int[np.ndarray, "batch position"]) -> Int[np.ndarray, "batch length"]:
        """The items of token ids as indices into `vocab`: the inverse of `tokens`."""
        index_of = np.zeros(max(self.token_ids) + 1, np.int64)
        index_of[list(self.token_ids)] = np.arange(len(self.token_ids))
        return index_of[tokens[:, self.item_slice(tokens.shape[1])]]

    def answers(self, indices: Int[np.ndarray, "batch length"]) -> Int[np.ndarray, "batch length"]:
        """For a sorter, which of `columns` is right at each output position."""
        if self.task is None:
            raise ValueError("only a sorter knows its answers. Declare the task: sortinterp.Sorter.from_model.")
        return self.task.answers(indices)

    def warn_of_several_targets(self) -> None:
        """Warn that the first target is taken, if the task has several."""
        if self.task is not None and len(names := list(self.task.targets)) > 1:
            checks.warn(
                f"this sorter has the targets {names}, and {names[0]!r} is taken. "
                "Choose one with sorter.for_target(name)."
            )

    @property
    def autoregressive(self) -> bool:
        """Whether the answer follows the items, and is generated."""
        return self.task is not None and self.task.autoregressive

    @property
    def special_tokens(self) -> dict[int, str]:
        """The label of each token that is no value, by id: `BOS`, `SEP`, or the name of a target."""
        return dict.fromkeys(self.prefix, "BOS") if self.task is None else self.task.special_tokens

    def token_labels(self, tokens: Int[np.ndarray, "*shape"]) -> Shaped[np.ndarray, "*shape"]:
        """What each token id stands for, as an array of objects: a value, or one of `special_tokens`."""
        labels = dict(zip(self.token_ids, self.vocab, strict=True)) | self.special_tokens
        return np.fromiter(map(labels.get, tokens.ravel().tolist()), object, tokens.size).reshape(tokens.shape)

    def n_positions(self, length: int | None = None) -> int:
        """The number of tokens that the model reads for `length` items, or else for the most that it takes."""
        items = self.max_length if length is None else length
        return len(self.prefix) + items + (self._n_separators + items - 1) * self.autoregressive

    def n_items(self, n_tokens: int) -> int:
        """The number of items in an input of `n_tokens` tokens: the inverse of `n_positions`."""
        rest = n_tokens - len(self.prefix)
        return (rest - self._n_separators + 1) // 2 if self.autoregressive else rest

    @property
    def _n_separators(self) -> int:
        return 0 if self.task is None else len(self.task.suffix)

    def item_slice(self, n_tokens: int) -> slice:
        """The token positions that hold the items."""
        return slice(len(self.prefix), len(self.prefix) + self.n_items(n_tokens))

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
        """Each token's position as tables show it: the first item is 0, and what comes before it is negative."""
        return np.arange(n_tokens) - len(self.prefix)

    def output_slice(self, n_tokens: int) -> slice:
        """The token positions that are outputs."""
        return slice(n_tokens - (1 if self.last_only else self.n_items(n_tokens)), n_tokens)

    def outputs(self, logits: Logits) -> Logits:
        """Of a model's `[batch, position, d_vocab_out]` logits, the `[batch, output position, column]` part."""
        full: Any = logits
        return full[..., self.output_slice(full.shape[-2]), :][..., list(self.columns)]

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "task"}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Adapter:
        return cls(**{name: with_tuples(value) for name, value in fields.items()})


def with_tuples(value: Any) -> Any:
    """A value read from JSON, with its lists turned back into tuples at any depth."""
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value
