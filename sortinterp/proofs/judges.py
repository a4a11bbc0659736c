"""What search and enumeration need of a model on its task: the inputs, their neighbours, and each input's margin."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sortinterp.models.agent import Agent, with_task
from sortinterp.models.generation import sees_later_tokens
from sortinterp.models.protocol import AdaptedModel, LogitChunks, checked_logits, chunks
from sortinterp.models.sorter import Sorter, checked_task
from sortinterp.probes.agents.observations import inputs_last
from sortinterp.probes.sorter_scores import SorterScorer
from sortinterp.rasp.compiled import CompiledModel
from sortinterp.rasp.values import in_order
from sortinterp.tasks.batch import NO_ANSWER, Batch, Indices
from sortinterp.tasks.permutations import is_sorted, permutation_chunks
from sortinterp.tasks.sequence import SequenceTask

_CHUNK_ITEMS = 2**16  # a second or less of a small model, so that a time limit is kept


class Verdicts(NamedTuple):
    """Each input's margin, and whether the model errs on it. That goes by `argmax`, so a margin of 0 may be either."""

    margins: Float[np.ndarray, " batch"]
    is_wrong: Bool[np.ndarray, " batch"]


class Effort(NamedTuple):
    """The size of a search: the inputs to draw, how many of them to climb from, and for how many rounds."""

    draws: int
    climbers: int
    rounds: int


class Judge(ABC):
    """A model on its task. An input is a row of ranks for an agent, and else of places in the vocabulary.

    Attributes:
        size: The number of inputs that `listed` gives.
        effort: How hard to search.
    """

    size: int
    effort: Effort

    @abstractmethod
    def __call__(self, inputs: Indices) -> Verdicts:
        """Run the model. A margin is the lead of the right output's logit over the best wrong one's."""

    @abstractmethod
    def allows(self, inputs: Indices) -> Bool[np.ndarray, " batch"]:
        """Which inputs have a right output. No others may be run."""

    @abstractmethod
    def listed(self) -> Iterator[Indices]:
        """Every input in chunks: the shortest first, and in lexicographic order. Some may not be allowed."""

    @abstractmethod
    def starts(self, generator: np.random.Generator) -> list[Indices]:
        """The allowed inputs that a search starts from, in batches of one length."""

    @abstractmethod
    def neighbours(self, generator: np.random.Generator, inputs: Indices, count: int) -> Int[np.ndarray, "_ length"]:
        """`count` rows for each input in turn, each with one small random change. Some may not be allowed."""


class AgentJudge(Judge):
    """Runs unsorted permutations through an agent as `act` does."""

    def __init__(self, agent: Agent) -> None:
        self.agent, self.task, self.policy = agent, agent.swap_task, agent.policy()
        self.size = math.factorial(agent.length) - 1
        self.effort = Effort(draws=2**14, climbers=256, rounds=2 * agent.length)

    def __call__(self, inputs: Indices) -> Verdicts:
        logits, correct = checked_logits(self.policy(inputs)), self.task.correct(inputs)
        right, values = inputs_last(correct), inputs_last(logits)
        margins = np.where(right, values, -np.inf).max(axis=0) - np.where(right, -np.inf, values).max(axis=0)
        return Verdicts(margins, ~correct[np.arange(len(inputs)), logits.argmax(axis=1)])

    def allows(self, inputs: Indices) -> Bool[np.ndarray, " batch"]:
        return ~is_sorted(inputs)

    def listed(self) -> Iterator[Indices]:
        return permutation_chunks(self.task.length)

    def starts(self, generator: np.random.Generator) -> list[Indices]:
        return [self.task.sample(generator, self.effort.draws, nearly_sorted=0.5)]

    def neighbours(self, generator: np.random.Generator, inputs: Indices, count: int) -> Int[np.ndarray, "_ length"]:
        orders = _reorderings(self.task.length)
        chosen = orders[generator.integers(len(orders), size=(len(inputs), count))]
        return inputs[np.arange(len(inputs))[:, None, None], chosen].reshape(-1, self.task.length)


@functools.cache
def _reorderings(length: int) -> Int[np.ndarray, "change length"]:
    """Every exchange of two items, and every move of one item to another place, as an order of positions."""
    changes = set()
    for source, target in itertools.permutations(range(length), 2):
        exchanged, moved = list(range(length)), list(range(length))
        exchanged[source], exchanged[target] = target, source
        moved.insert(target, moved.pop(source))
        changes |= {tuple(exchanged), tuple(moved)}
    return np.array(sorted(changes))


class Mistake(NamedTuple):
    """An input with what the model returns for it, what it should, and the position of its first wrong output.

    `given` and `right` are those two answers with an entry for each output, including any EOS.
    """

    input: tuple[Any, ...]
    output: Any
    answer: Any
    first_wrong: int
    given: tuple[Any, ...]
    right: tuple[Any, ...]


class Choices(NamedTuple):
    """At each output under teacher forcing: the logit that is greatest, the right one, and the right one's lead.

    Past the end of an answer, both are `NO_ANSWER` and the lead is infinite.
    """

    chosen: Int[np.ndarray, "batch output"]
    right: Int[np.ndarray, "batch output"]
    margins: Float[np.ndarray, "batch output"]


class SequenceJudge(Judge):
    """Runs the inputs of a `SequenceTask` with one target through a sorter. An input's margin is its least output's.

    A generated answer is right if and only if each output is right under teacher forcing, so one pass decides it. A
    sorter chooses among all of its logits, so it also errs where a token that is no output leads.
    """

    def __init__(self, model: AdaptedModel, task: SequenceTask) -> None:
        self.model, self.task = model, task
        self.size = sum(task.inputs(length).size for length in task.lengths)
        self.effort = Effort(draws=min(2**14, 2**18 // task.length), climbers=32, rounds=min(2 * task.length, 32))
        self._columns = np.array(model.adapter.columns)  # the logit of each of the task's `output_values`

    def batch(self, inputs: Indices) -> Batch:
        """The inputs as the model reads them, with their answers as places in the task's `output_values`."""
        return self.model.adapter.lay_out(inputs)

    def _logit_chunks(self, batch: Batch) -> LogitChunks:
        """All the logits among which the model chooses, for some rows at a time."""
        return self.model.logit_chunks(batch)

    def _given(self, inputs: Indices) -> tuple[Any, list[Any]]:
        """For a batch of one input: what the model returns, and its value at each output."""
        assert isinstance(self.model, Sorter)
        (places,), outputs = self.model.generate(inputs), self.task.output_values
        given = [outputs[place] if place >= 0 else None for place in places if place != NO_ANSWER]
        if self.task.eos is not None and len(ends := np.flatnonzero(places == len(outputs) - 1)):
            given = given[: ends[0] + 1]
        return self.task.as_answer(places), given

    def __call__(self, inputs: Indices) -> Verdicts:
        chosen, right, margins = self.choices(inputs)
        return Verdicts(margins.min(axis=1), np.asarray((chosen != right).any(axis=1)))

    def choices(self, inputs: Indices) -> Choices:
        batch = self.batch(inputs)
        right = self._columns[batch.answers]
        chosen, margins = np.empty_like(right), np.empty(right.shape)
        for rows, found in self._logit_chunks(batch):
            logits, at = checked_logits(found).astype(np.result_type(found, np.float32)), right[rows, :, None]
            chosen[rows], of_right = logits.argmax(axis=2), np.take_along_axis(logits, at, axis=2)[..., 0]
            np.put_along_axis(logits, at, -np.inf, axis=2)
            margins[rows] = of_right - logits.max(axis=2)
        is_past_end = ~batch.answer_mask
        chosen[is_past_end], right[is_past_end], margins[is_past_end] = NO_ANSWER, NO_ANSWER, np.inf
        return Choices(chosen, right, margins)

    def mistake(self, places: Sequence[int]) -> Mistake:
        """What the model gives for one input, and what it should."""
        task, inputs = self.task, np.array([places])
        batch, (output, given) = self.batch(inputs), self._given(inputs)
        assert batch.answers is not None
        right = [task.output_values[place] for place in batch.answers[0]]
        first_wrong = int(np.argmax([ours != theirs for ours, theirs in zip(given, right, strict=False)]))
        values = tuple(task.vocabulary[place] for place in places)
        return Mistake(values, output, task.as_answer(batch.answers[0]), first_wrong, tuple(given), tuple(right))

    def allows(self, inputs: Indices) -> Bool[np.ndarray, " batch"]:
        return self.task.allows(inputs)

    def listed(self) -> Iterator[Indices]:
        for length in self.task.lengths:
            yield from self.task.inputs(length).chunks(_CHUNK_ITEMS // length)

    def starts(self, generator: np.random.Generator) -> list[Indices]:
        """A claim is about every input, so uniform draws join those of a task with a distribution of its own."""
        task = self.task
        count = math.ceil(self.effort.draws / len(task.lengths_drawn))
        drawn = [task.draw(generator, count, length) for length in task.lengths_drawn]
        if not task.is_uniform:
            count = math.ceil(self.effort.draws / len(task.lengths))
            uniform = (task.inputs(length).sample(generator, count) for length in task.lengths)
            drawn += [allowed for inputs in uniform if len(allowed := inputs[task.allows(inputs)])]
        return drawn

    def neighbours(self, generator: np.random.Generator, inputs: Indices, count: int) -> Int[np.ndarray, "_ length"]:
        """One item takes a new value: any, one near its own, one near another item's, or the other's in exchange."""
        tried, vocab = inputs.repeat(count, axis=0), self.task.vocab
        rows, (at, other) = np.arange(len(tried)), generator.integers(inputs.shape[1], size=(2, len(tried)))
        old, others, step = tried[rows, at], tried[rows, other], generator.integers(-2, 3, len(tried))
        options = [generator.integers(vocab, size=len(tried)), old + step, others + step, others]
        kind = generator.integers(len(options), size=len(tried))
        new, is_exchange = np.choose(kind, options).clip(0, vocab - 1), kind == len(options) - 1
        if self.task.unique:  # an item that has the new value already takes the old one
            tried = np.where(tried == new[:, None], old[:, None], tried)
        tried[rows[is_exchange], other[is_exchange]] = old[is_exchange]
        tried[rows, at] = new
        return tried


class CompiledJudge(SequenceJudge):
    """A compiled model has its own tokens and outputs, so the task gives only the inputs and their answers."""

    model: CompiledModel

    def __init__(self, model: CompiledModel, task: SequenceTask) -> None:
        super().__init__(model, task)
        if model.adapter.output_values is None:
            raise ValueError("this compiled model outputs a number, so no logit is right. Make its output categorical.")
        if task.autoregressive:
            raise ValueError("a compiled model answers in one pass. Pass a task without autoregressive=True.")
        known = {value: column for column, value in enumerate(model.adapter.output_values)}
        self._columns = np.array([known.get(value, len(known)) for value in task.output_values])

    def batch(self, inputs: Indices) -> Batch:
        batch, answers = self.model.adapter.batch(self.task.values_at(inputs)), self.task.answer_places(inputs)
        last = batch.output_positions.stop
        return dataclasses.replace(batch, answers=answers, output_positions=slice(last - answers.shape[1], last))

    def _logit_chunks(self, batch: Batch) -> LogitChunks:
        """One more logit, which never leads, stands for the values that the model cannot output."""
        for rows in chunks(len(batch), batch.n_outputs * len(self.model.adapter.columns)):
            yield rows, np.pad(self.model.output_logits(batch[rows]), [(0, 0), (0, 0), (0, 1)], constant_values=-np.inf)

    def _given(self, inputs: Indices) -> tuple[Any, list[Any]]:
        (given,) = self.model(self.task.values_at(inputs))
        return (given[-1], given[-1:]) if self.task.answer_shape().is_one_label else (given, given)


def judged_model(model: Any, task: SequenceTask | None) -> AdaptedModel:
    """`model` as an agent, a sorter or a compiled model. `task` declares what any but an agent should do."""
    if task is None:
        return with_task(model)
    if isinstance(model, Agent):
        raise TypeError("task= is for a model that outputs a sequence. To put an agent on a task, use agent.on(task).")
    return model if isinstance(model, CompiledModel) else Sorter.from_model(model, task)


def sequence_judges(model: AdaptedModel, task: SequenceTask | None) -> dict[str, SequenceJudge]:
    """A judge for each target, by name. A compiled model without a task is judged as a sort."""
    if isinstance(model, Sorter):
        sorters = {name: model.for_target(name) for name in model.task.targets}
        is_altered = model.has_network and model.network.alteration()
        if is_altered and any(sees_later_tokens(each.output_logits, each.task) for each in sorters.values()):
            raise ValueError(  # teacher forcing would flatter it
                "this model's logits depend on later tokens, or on chance, so one pass does not show what it would "
                "answer. Remove any hook that lifts the causal mask or adds noise."
            )
        return {name: SequenceJudge(each, each.task) for name, each in sorters.items()}
    assert isinstance(model, CompiledModel)
    task = _sorting_task(model) if task is None else checked_task(task)
    if len(names := list(task.targets)) > 1:
        raise ValueError(f"a compiled model has one target, and the task has {names}. Pass task.for_target(name).")
    return {names[0]: CompiledJudge(model, task)}


def _sorting_task(model: CompiledModel) -> SequenceTask:
    SorterScorer(model)  # refuses a model that cannot output its values, and warns of one that seems to be no sort
    adapter, values = model.adapter, in_order(model.adapter.vocab)
    length = min(adapter.max_length, len(values)) if adapter.distinct else adapter.max_length
    return SequenceTask("sort", length, values=values, unique=adapter.distinct, min_length=adapter.min_length)
