"""Scoring a model that outputs a sequence: a sorter on its task, or a compiled model as a sort."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from sortinterp import checks
from sortinterp.lazy import pd
from sortinterp.models.bare import UndeclaredTaskWarning
from sortinterp.models.protocol import AdaptedModel, adapted, checked_logits, chunks
from sortinterp.models.sorter import Sorter, checked_task
from sortinterp.probes.inputs import as_tuples
from sortinterp.probes.tables import score_table, stacked
from sortinterp.rasp.compiled import CompiledModel
from sortinterp.rasp.values import in_order
from sortinterp.result import Result, Rows, percent, tried_inputs
from sortinterp.tasks.batch import NO_ANSWER, Batch, Indices, Values
from sortinterp.tasks.benchmarks import BENCHMARKS, benchmarks, constant_accuracy
from sortinterp.tasks.inputs import by_length
from sortinterp.tasks.sequence import MAX_DRAWS, MAX_LENGTH, SequenceTask
from sortinterp.tasks.spaces import InputSpace, has_repeats
from sortinterp.tasks.vocabulary import as_table, places_in

SAMPLES = 10_000
_SEED = 0x1D5  # any fixed number: every model is scored on the same inputs
_MOST_LISTED = 12  # lengths, in the printed table
_MEANINGS = {
    "token_accuracy": "positions that are right",
    "sequence_accuracy": "outputs that are wholly right",
    "all_ascending": "outputs that never descend",
    "contains_all_inputs": "outputs that hold every value of the input",
    "unique_accuracy": "outputs that are wholly right, on inputs without repeats",
}


@dataclass(frozen=True, repr=False)
class SorterScores(Result):
    """How often a model's answer is right. It takes the likeliest token at each position, or generates greedily.

    Unless the inputs were given, a share over several lengths weighs each as often as the task draws it, as the
    training history does; or all alike, if `lengths` was passed.

    Attributes:
        token_accuracy: The share of positions that are right.
        sequence_accuracy: The share of outputs that are wholly right.
        all_ascending: The share of outputs that never descend. None unless the target is `"sort"`.
        contains_all_inputs: The share of outputs that hold every value of their input at least once. None unless the
            target is `"sort"`.
        unique_accuracy: `sequence_accuracy` on inputs without repeats: those among the inputs given, or else up to
            10,000 more. None where there are none.
        wrong: The number of outputs with an error.
        n_inputs: The number of inputs scored, each counted once for each target.
        exhaustive: Whether those were all the task's inputs; for a compiled model, all of its full length.
        token_accuracy_null: The `token_accuracy` of the best answer that ignores the input, on the same inputs.
        targets: With several targets, the scores of each by name. The other fields then pool them.
        lengths: With several lengths, or if `lengths` was passed, the scores at each length.
    """

    token_accuracy: float
    sequence_accuracy: float
    all_ascending: float | None
    contains_all_inputs: float | None
    unique_accuracy: float | None
    wrong: int
    n_inputs: int
    exhaustive: bool
    token_accuracy_null: float | None = None
    targets: dict[str, SorterScores] = field(default_factory=dict, hash=False)
    lengths: dict[int, SorterScores] = field(default_factory=dict, hash=False)

    @property
    def accuracy(self) -> float:
        """`sequence_accuracy`, under the name that an agent's scores use for the share of right outputs."""
        return self.sequence_accuracy

    def to_dict(self) -> dict[str, Any]:
        """The scores as flat JSON values. Each of several targets adds its two accuracies, with its name at the end."""
        flat = {name: value for name, value in vars(self).items() if not isinstance(value, dict)}
        for target, scores in self.targets.items():
            flat |= {f"{name}_{target}": getattr(scores, name) for name in BENCHMARKS[:2]}
        return flat | {"accuracy": self.accuracy}

    def to_frame(self) -> pd.DataFrame:
        """A number a row, as `target`, `length`, `layer`, `head`, `metric`, `value` and `n_inputs`, like an agent's.

        `target` and `length` are given where they vary. Only an agent's scores are split by layer and head.
        """
        return score_table(self._records())

    def _records(self) -> list[dict[str, Any]]:
        if self.targets:
            return [record | {"target": name} for name, each in self.targets.items() for record in each._records()]
        if self.lengths:
            return [record | {"length": n} for n, each in self.lengths.items() for record in each._records()]
        return [{"n_inputs": self.n_inputs, "accuracy": self.accuracy, **self._shares()}]

    def _shares(self) -> dict[str, float]:
        names = ["token_accuracy", "token_accuracy_null", *_MEANINGS]
        return {name: share for name in names if (share := getattr(self, name)) is not None}

    def _sentences(self) -> list[str]:
        words = [f"Wrong on {self.wrong:,} of {tried_inputs(self.n_inputs, self.exhaustive)}."]
        if self.lengths and not math.isclose(self.accuracy, 1 - self.wrong / self.n_inputs, abs_tol=0.001):
            words.append("The shares are means over the lengths, which have different numbers of inputs.")
        if len(self.lengths) > _MOST_LISTED:
            least, length = min((each.accuracy, length) for length, each in self.lengths.items())
            words.append(f"The lowest accuracy is {percent(least)}, at length {length}. See .lengths for the others.")
        return words

    def _table(self) -> Rows:
        shares = self._shares()
        shown = [name for name in _MEANINGS if name in shares]
        rows = [(name, shares[name], shares.get(f"{name}_null"), _MEANINGS[name]) for name in shown]
        parts = {f"target {name}": each for name, each in self.targets.items()}
        if len(self.lengths) <= _MOST_LISTED:
            parts |= {f"length {n}": each for n, each in self.lengths.items()}
        rows += [(name, each.accuracy, None, _MEANINGS["sequence_accuracy"]) for name, each in parts.items()]
        return [("metric", "value", "baseline", "meaning"), *rows]

    def _legend(self) -> str:
        return "" if self.token_accuracy_null is None else "Baseline: the best answer that ignores the input."


class _Scored(NamedTuple):
    """The results for a batch of one length.

    Attributes:
        inputs: As they were given.
        outputs: As places among the model's output values, with -1 for a token that is none.
        counts: The outputs that are part of the right answer.
        is_right: Whether each output is right. One that does not count is.
        results: Each input's benchmarks, and the baseline.
        is_unique: Which inputs have no repeats.
    """

    inputs: Values
    outputs: Indices
    counts: Bool[np.ndarray, "batch output"]
    is_right: Bool[np.ndarray, "batch output"]
    results: dict[str, np.ndarray]
    is_unique: Bool[np.ndarray, " batch"]

    @property
    def length(self) -> int:
        return self.inputs.shape[1]


class _Inputs(NamedTuple):
    """Inputs of one length, and whether they are all that the task has."""

    values: Values
    exhaustive: bool = False


class SorterScorer:
    """Scores a model on one target: a sorter's own, that of `task`, or else a sort of the values it can output."""

    def __init__(self, model: AdaptedModel, task: SequenceTask | None = None) -> None:
        self.model, adapter = model, model.adapter
        self.task = task = adapter.task or task
        shared = set(adapter.vocab) & set(adapter.output_values or ())
        if task is None and (adapter.last_only or not shared):
            raise ValueError(
                "this model does not output one of its input values at each position, so it cannot be scored as a "
                "sort. For a swap policy, use sortinterp.Agent.from_model first."
            )
        self._values = as_table(in_order(shared) if task is None else task.vocabulary)
        self._order = in_order({*adapter.vocab, *(adapter.output_values or ())}) if task is None else task.vocabulary
        longest = min(adapter.max_length, len(shared)) if adapter.distinct else adapter.max_length
        self._is_uniform = task is None or task.is_uniform
        self._shares = {longest: 1.0} if task is None else task.length_shares
        if task is None and isinstance(model, CompiledModel) and "sort" not in model.output:
            self._warn_unless_it_sorts(model.output)

    def _space(self, length: int) -> InputSpace:
        if self.task is None:
            return InputSpace(length, len(self._values), self.model.adapter.distinct)
        return self.task.inputs(length)

    def _warn_unless_it_sorts(self, name: str) -> None:
        """Try a few inputs without repeats, which even a naive sort gets right."""
        space = self._space(max(self._shares))
        distinct = InputSpace(min(space.length, space.vocab), space.vocab, unique=True)
        if distinct.length < self.model.adapter.min_length:
            distinct = space
        if self.scored(self._values[distinct.at_most(16, _SEED)]).results["sequence_accuracy"].mean() <= 0.5:
            checks.warn(
                f"this compiled model is scored as a sort, but its output {name!r} seems to be none. For another "
                "target, use sortinterp.evaluate(model, task=sortinterp.SequenceTask(...)); for a swap policy, "
                "sortinterp.Agent.from_model(model).",
                UndeclaredTaskWarning,
            )

    def longest(self, count: int) -> Values:
        """All inputs of the full length, or `count` seeded ones if there are more."""
        return self.standard_inputs(count, [max(self._shares)])[0].values

    def standard_inputs(
        self, samples: int | None = None, lengths: Sequence[int] | None = None, *, unique: bool = False
    ) -> list[_Inputs]:
        """For each length, seeded draws, or every input where that is no more.

        `samples` counts for each of `lengths`, and otherwise for all of the task's together.
        """
        shares = self._shares_of(lengths)
        spaces = [space._replace(unique=unique or space.unique) for space in map(self._space, shares)]
        for space in spaces:
            self.model.adapter.within_context(self.model.adapter.layout(space.length))
        if lengths is None:
            are_few = sum(map(self._size, spaces)) <= (samples or SAMPLES)
            counts = _split(samples or SAMPLES, list(shares.values()))
            return [self._inputs(*pair, are_few) for pair in zip(spaces, counts, strict=True) if pair[0].size]
        count = samples or max(1, SAMPLES // len(lengths))
        return [self._inputs(space, count, self._size(space) <= count) for space in spaces if space.size]

    def _shares_of(self, lengths: Sequence[int] | None) -> dict[int, float]:
        return self._shares if lengths is None else dict.fromkeys(lengths, 1 / len(lengths))

    def _size(self, space: InputSpace) -> float:
        """How many inputs there are to list. A function's draws cannot be listed."""
        if self.task is None or self.task.is_uniform:
            return space.size
        return len(self.task.listed_inputs[space.length]) if space.length in self.task.listed_inputs else math.inf

    def _inputs(self, space: InputSpace, count: int, lists_all: bool) -> _Inputs:
        task, generator = self.task, np.random.default_rng(_SEED)
        if task is not None and not lists_all and space.unique == task.unique:
            return _Inputs(self._values[task.draw(generator, count, space.length)])
        if task is not None and not self._is_uniform:
            items = task.listed_inputs[space.length]
        else:
            items = space.every_input() if lists_all else space.sample(generator, count)
        return _Inputs(
            self._values[items if task is None else items[task.allows(items)]], lists_all and self._is_uniform
        )

    def scored(self, inputs: Values, *, forced: bool = False) -> _Scored:
        """The results for one batch. With `forced`, a model that generates reads the right answer as it goes."""
        model, task = self.model, self.task
        batch = model.adapter.lay_out(model.adapter.indices(inputs, any_length=True))
        if isinstance(model, Sorter):
            items, answers = batch.items, batch.answers
            answers = model.task.answer_places(items) if answers is None else answers
            outputs = marked = model.predict_forced(batch) if forced else model.predict(batch)
        else:
            items = places_in(self._order, inputs) if task is None else task.places(inputs)
            answers = np.sort(items) if task is None else task.answer_places(items)
            outputs = self._choices(batch, answers)
            declared = task.labels if task is not None and task.labels else self._order
            marked = places_in(declared, as_table(model.adapter.output_values or [None]))[outputs]
        counts = answers != NO_ANSWER
        results = benchmarks(marked, answers, items if task is None or task.sorts else None)
        results["token_accuracy_null"] = np.full(len(inputs), constant_accuracy(answers))
        return _Scored(inputs, outputs, counts, (marked == answers) | ~counts, results, ~has_repeats(items))

    def _choices(self, batch: Batch, answers: Indices) -> Indices:
        """The outputs of a model that has no task of its own, and gives one at each item."""
        parts = chunks(len(batch), batch.n_positions * len(self.model.adapter.columns))
        choices = np.vstack([checked_logits(self.model.output_logits(batch[rows])).argmax(axis=-1) for rows in parts])
        if self.task is not None and self.task.answer_shape().is_one_label:
            return choices[:, -1:]
        if choices.shape != answers.shape:
            raise ValueError(
                f"this model gives an output for each of {batch.length} items, and the task's answers have other "
                "lengths. Score it on a task that it can answer."
            )
        return choices

    def shown_outputs(self, scored: _Scored) -> list[Any]:
        """Each answer as a cell of a table: a tuple of values, or one label."""
        model = self.model
        if not isinstance(model, Sorter):
            return as_tuples(as_table(model.adapter.output_values or [None])[scored.outputs])
        rows = list(np.where(scored.counts, scored.outputs, NO_ANSWER))
        wrong = np.flatnonzero(~scored.results["sequence_accuracy"])
        if model.task.eos is not None and len(wrong):  # a wrong answer may go on past the end of the right one
            for row, whole in zip(wrong, model.generate(model.task.places(scored.inputs[wrong])), strict=True):
                rows[row] = whole
        return [tuple(each) if isinstance(each, list) else each for each in map(model.task.as_answer, rows)]

    def scores(self, given: list[Values] | None, samples: int | None, lengths: Sequence[int] | None) -> SorterScores:
        inputs = self.standard_inputs(samples, lengths) if given is None else list(map(_Inputs, given))
        inputs = [each for each in inputs if len(each.values)]
        exhaustive = all(each.exhaustive for each in inputs)
        unique = batches = [self.scored(each.values) for each in inputs]
        if given is None and self._is_uniform and not (exhaustive or self._space(max(self._shares)).unique):
            more = self.standard_inputs(samples, lengths, unique=True)
            unique = [self.scored(each.values) for each in more if len(each.values)]
        scores = _pooled(batches, unique, exhaustive, self._shares_of(lengths) if given is None else None)
        if lengths or len(batches) > 1:
            for batch, (_, is_all) in zip(batches, inputs, strict=True):
                scores.lengths[batch.length] = _pooled([batch], [u for u in unique if u.length == batch.length], is_all)
        return scores


def _split(total: int, shares: list[float]) -> list[int]:
    """Whole numbers in these proportions that add up to `total`, unless it is too small to give each at least 1."""
    return np.diff(np.round(np.cumsum([0, *shares]) * total)).clip(1).astype(int).tolist()


def _pooled(
    batches: list[_Scored], unique: list[_Scored], exhaustive: bool, weights: Mapping[int, float] | None = None
) -> SorterScores:
    """The scores over several lengths. Each length has its weight, or without `weights` each input counts once."""

    def mean(by_length: dict[int, np.ndarray]) -> float:
        if weights is None or len(by_length) == 1:
            return float(np.concatenate(list(by_length.values())).mean())
        return float(np.average([each.mean() for each in by_length.values()], weights=[weights[n] for n in by_length]))

    means = {name: mean({batch.length: batch.results[name] for batch in batches}) for name in batches[0].results}
    shares: dict[str, Any] = dict.fromkeys(BENCHMARKS) | means
    right = {each.length: each.results["sequence_accuracy"][each.is_unique] for each in unique if each.is_unique.any()}
    return SorterScores(
        **shares,
        unique_accuracy=mean(right) if right else None,
        wrong=sum(int((~batch.results["sequence_accuracy"]).sum()) for batch in batches),
        n_inputs=sum(len(batch.inputs) for batch in batches),
        exhaustive=exhaustive,
    )


def _scorers(model: Any, task: SequenceTask | None) -> Iterator[tuple[str, SorterScorer]]:
    """A scorer for each target, by name."""
    if task is not None and isinstance(model, CompiledModel):  # which has its own tokens, and one target
        if len(names := list(checked_task(task).targets)) > 1:
            raise ValueError(f"a compiled model has one target, and the task has {names}. Pass task.for_target(name).")
        yield names[0], SorterScorer(model, task)
    elif task is not None or isinstance(model, Sorter):
        sorter = model if task is None else Sorter.from_model(model, task)
        yield from ((name, SorterScorer(sorter.for_target(name))) for name in sorter.task.targets)
    else:
        yield "sort", SorterScorer(adapted(model))


def on_one_target(model: AdaptedModel) -> AdaptedModel:
    """`model`; of a sorter with several targets the first, with a warning."""
    model.adapter.warn_of_several_targets()
    return model.for_target(next(iter(model.task.targets))) if isinstance(model, Sorter) else model


def evaluate_sorter(
    model: Any,
    inputs: Any = None,
    task: SequenceTask | None = None,
    *,
    samples: int | None = None,
    lengths: Iterable[int] | int | None = None,
) -> SorterScores:
    """The benchmarks on `inputs`; without any, on seeded inputs, or on all where there are no more."""
    if inputs is not None and not (samples is None and lengths is None):
        raise ValueError("samples and lengths say which inputs to draw. Leave them out, or else the inputs.")
    samples = None if samples is None else checks.whole("samples", samples, 1, MAX_DRAWS)
    if lengths is not None:
        lengths = sorted({checks.whole("a length", n, 1, MAX_LENGTH) for n in checks.one_or_more("lengths", lengths)})
    given = None if inputs is None else [group.values for group in by_length(inputs)]
    return _over_targets({name: scorer.scores(given, samples, lengths) for name, scorer in _scorers(model, task)})


def _over_targets(targets: dict[str, SorterScores]) -> SorterScores:
    first, *others = every = list(targets.values())
    if not others:
        return first
    shares = {name: [getattr(scores, name) for scores in every] for name in _MEANINGS}
    means: dict[str, Any] = {name: None if None in each else float(np.mean(each)) for name, each in shares.items()}
    means |= {"wrong": sum(scores.wrong for scores in every), "n_inputs": sum(scores.n_inputs for scores in every)}
    common = [n for n in first.lengths if all(n in scores.lengths for scores in every)]
    lengths = {n: _over_targets({name: scores.lengths[n] for name, scores in targets.items()}) for n in common}
    return dataclasses.replace(first, **means, targets=targets, lengths=lengths)


def evaluate_sorter_inputs(model: Any, inputs: Any = None, task: SequenceTask | None = None) -> pd.DataFrame:
    """A row per input: `input, sequence, output, correct, token_accuracy, all_ascending, contains_all_inputs`.

    Only a sort has the last two. With several targets, each has its rows, and `target` comes first.
    """
    given, tables = None if inputs is None else by_length(inputs), {}
    for name, scorer in _scorers(model, task):
        batches = [each.values for each in given or scorer.standard_inputs() if len(each.values)]
        parts = []
        for scored in map(scorer.scored, batches):
            results = {name: each for name, each in scored.results.items() if name != "token_accuracy_null"}
            columns = {"sequence": as_tuples(scored.inputs), "output": scorer.shown_outputs(scored)}
            parts.append(pd.DataFrame(columns | {"correct": results.pop("sequence_accuracy")} | results))
        table = pd.concat(parts, ignore_index=True)
        if given is not None:
            table = table.set_index(np.concatenate([group.rows for group in given])).sort_index()
        tables[name] = table.reset_index(names="input")
    return tables.popitem()[1] if len(tables) == 1 else stacked("target", tables)
