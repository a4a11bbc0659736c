"""What `failures` returns for a sequence model."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from sortinterp.lazy import pd
from sortinterp.proofs.failures.features import Inputs, Rows, given_rows, padded
from sortinterp.proofs.failures.groups import Group, Rate
from sortinterp.proofs.failures.simplifying import Items
from sortinterp.proofs.judges import Mistake, SequenceJudge
from sortinterp.result import Result, counted, percent, tried_inputs

_EXAMPLE_COLUMNS = ["input", "output", "answer", "first_wrong", "condition"]
_GROUP_COLUMNS = ["condition", "share", "error_rate", "low", "high", "base_rate", "n_inputs"]


class Example(NamedTuple):
    """A failing input as places in the vocabulary, with the judge that ran it and the first condition that it meets."""

    judge: SequenceJudge
    items: Items
    mistake: Mistake
    condition: str | None

    def row(self) -> tuple[Any, ...]:
        """Its sequences are tuples, as in every other table."""
        return *(tuple(each) if isinstance(each, list) else each for each in self.mistake[:4]), self.condition


class TargetFailures(NamedTuple):
    """What was found for one target. `errors` are the examples, as places in the vocabulary."""

    judge: SequenceJudge
    base: Rate
    exhaustive: bool
    is_searched: bool
    groups: list[Group]
    errors: list[Items]

    def met(self, rows: Rows) -> dict[str, np.ndarray]:
        """For each condition in words, which of some inputs meet it."""
        described = Inputs(self.judge.task, rows)
        return {group.condition.words(): group.condition(described) for group in self.groups}

    def examples(self) -> list[Example]:
        met = self.met(padded(self.errors, self.judge.task.length))
        conditions = [next((words for words in met if met[words][row]), None) for row in range(len(self.errors))]
        return [
            Example(self.judge, items, self.judge.mistake(items), words)
            for items, words in zip(self.errors, conditions, strict=True)
        ]

    def group_rows(self) -> list[tuple[Any, ...]]:
        return [
            (condition.words(), share, rate.value, *rate.interval(), self.base.value, rate.draws)
            for condition, share, rate in self.groups
        ]


class SequenceFailures(Result):
    """Inputs on which a sequence model's answer is wrong, and what they have in common.

    With several targets, both tables start with a column `target`, and the counts are pooled.

    Attributes:
        examples: A row for each of a few failing inputs, the simplest first: the `input`, the model's `output`, the
            right `answer`, the position of the `first_wrong` output, and the first `condition` that the input meets.
        groups: A row for each `condition` under which the model errs more often than usual, the worst first. `share`
            is the share of the task's inputs that meet it. `error_rate`, with its 95% interval from `low` to `high`,
            is measured on `n_inputs` of them that played no part in finding it. `base_rate` is that of all inputs.
        base_rate: The share of the sample on which the answer is wrong.
        wrong: The number of those inputs.
        n_inputs: The size of the sample.
        exhaustive: Whether the sample was all of the task's inputs.
    """

    def __init__(self, targets: dict[str, TargetFailures]) -> None:
        self._targets, self._examples = targets, {name: each.examples() for name, each in targets.items()}
        rows = {name: [example.row() for example in part] for name, part in self._examples.items()}
        self.examples = _joined(rows, _EXAMPLE_COLUMNS)
        self.groups = _joined({name: each.group_rows() for name, each in targets.items()}, _GROUP_COLUMNS)
        self.wrong = sum(each.base.wrong for each in targets.values())
        self.n_inputs = sum(each.base.draws for each in targets.values())
        self.base_rate = self.wrong / self.n_inputs
        self.exhaustive = all(each.exhaustive for each in targets.values())

    def meets(self, inputs: Any) -> pd.DataFrame:
        """Which of your own inputs meet each condition: a row for each input, and a column for each condition."""
        parts = [each.met(given_rows(each.judge.task, inputs)) for each in self._targets.values()]
        return pd.DataFrame({words: met for part in parts for words, met in part.items()})

    def to_dict(self) -> dict[str, Any]:
        """The single numbers as flat JSON values."""
        return {name: getattr(self, name) for name in ("n_inputs", "exhaustive", "wrong", "base_rate")}

    def to_frame(self) -> pd.DataFrame:
        """A copy of `groups`."""
        return self.groups.copy()

    def _sources(self) -> list[Example]:
        """What a view needs for each row of `examples`."""
        return [example for part in self._examples.values() for example in part]

    def _sentences(self) -> list[str]:
        words = []
        for name, found in self._targets.items():
            if len(self._targets) > 1:
                words.append(f"Target {name!r}:")
            words += _findings(found, self._examples[name])
        return words

    def _has_figure(self) -> bool:
        return not self.examples.empty


def _findings(found: TargetFailures, examples: list[Example]) -> list[str]:
    base = found.base
    words = [f"Wrong on {base.wrong:,} of {tried_inputs(base.draws, found.exhaustive)} ({percent(base.value)})."]
    if not examples:
        return [*words, "A search found no error either, but proves nothing."] if found.is_searched else words
    if not base.wrong:
        words.append("A search found errors that the sample missed.")
    for condition, share, rate in found.groups:
        low, high = map(percent, rate.interval())
        words.append(
            f"Where {condition.words()} ({percent(share)} of inputs), it is wrong on {percent(rate.value)} of "
            f"{counted(rate.draws, 'new input')} (95% interval: {low} to {high})."
        )
    if not found.groups:
        words.append("No condition was found under which it errs more often.")
    elif list(values := found.judge.task.vocabulary) != _counting_from(values):
        words.append("Order and differences refer to places in the task's list of values.")
    first = examples[0].mistake
    return [
        *words,
        f"The simplest error found: on {list(first.input)} it gives {first.output!r}, not {first.answer!r}.",
    ]


def _counting_from(values: tuple[Any, ...]) -> list[int]:
    first = values[0] if isinstance(values[0], int) else 0
    return list(range(first, first + len(values)))


def _joined(rows: dict[str, list[tuple[Any, ...]]], columns: list[str]) -> pd.DataFrame:
    table = pd.DataFrame([(name, *row) for name, part in rows.items() for row in part], columns=["target", *columns])
    return table if len(rows) > 1 else table.drop(columns="target")
