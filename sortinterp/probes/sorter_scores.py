"""Scoring a model that outputs the sorted sequence: a sorter, a compiled sort, or a bare model of that shape."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int, Shaped

from sortinterp.models.protocol import AdaptedModel, adapted, chunks
from sortinterp.probes.inputs import as_tuples
from sortinterp.rasp.values import in_order
from sortinterp.tasks.inputs import as_batch
from sortinterp.tasks.sequence import BENCHMARKS, SortingTask, benchmarks

if TYPE_CHECKING:
    import pandas as pd

SAMPLES = 10_000
_SEED = 0x1D5  # any fixed number: every model is scored on the same inputs
_MEANINGS = {
    "token_accuracy": "positions that are right",
    "sequence_accuracy": "outputs that are wholly right",
    "all_ascending": "outputs that never descend",
    "contains_all_inputs": "outputs that hold every value of the input",
    "unique_accuracy": "outputs that are wholly right, on inputs without repeats",
}


@dataclass(frozen=True, repr=False)
class SorterScores:
    """How well a model outputs the sorted sequence, taking its likeliest value at each position.

    Attributes:
        token_accuracy: The share of positions that are right.
        sequence_accuracy: The share of outputs that are wholly right.
        all_ascending: The share of outputs that never descend.
        contains_all_inputs: The share of outputs that hold every value of their input at least once.
        unique_accuracy: `sequence_accuracy` on inputs without repeats: those among the inputs given, or else up to
            10,000 more. None where there are none.
        wrong: The number of outputs with an error.
        n_inputs: The number of inputs scored.
        exhaustive: Whether those were all the inputs of the model's full length.
    """

    token_accuracy: float
    sequence_accuracy: float
    all_ascending: float
    contains_all_inputs: float
    unique_accuracy: float | None
    wrong: int
    n_inputs: int
    exhaustive: bool

    def to_dict(self) -> dict[str, Any]:
        """The scores as flat JSON values."""
        return dataclasses.asdict(self)

    def _lines(self) -> tuple[str, list[tuple[str, str, str]]]:
        heading = f"Scores on {'all ' * self.exhaustive}{self.n_inputs:,} inputs, of which {self.wrong:,} are wrong"
        shares = {name: share for name in _MEANINGS if (share := getattr(self, name)) is not None}
        # Rounded down, so that only a perfect score reads as 100%.
        return heading, [
            (name, f"{int(share * 1e4 + 1e-9) / 1e4:.2%}", _MEANINGS[name]) for name, share in shares.items()
        ]

    def __repr__(self) -> str:
        heading, lines = self._lines()
        return "\n".join([heading, *(f"  {name:<20}{share:>8}  {meaning}" for name, share, meaning in lines)])

    def _repr_html_(self) -> str:
        heading, lines = self._lines()
        left = 'style="text-align: left"'
        rows = "".join(
            f"<tr><th {left}>{name}</th><td>{share}</td><td {left}>{words}</td></tr>" for name, share, words in lines
        )
        return f"<table><caption>{heading}</caption>{rows}</table>"


class SorterScorer:
    """A model's inputs and outputs as ranks among the values that it can both read and output."""

    def __init__(self, model: Any) -> None:
        self.model: AdaptedModel = adapted(model)
        adapter = self.model.adapter
        outputs = adapter.output_values or ()
        shared = set(adapter.vocab) & set(outputs)
        if adapter.last_only or not shared:
            raise ValueError(
                "this model does not output one of its input values at each position, so it cannot be scored as a "
                "sort. For a swap policy, use sortinterp.Agent.from_model first."
            )
        length = min(adapter.max_length, len(shared)) if adapter.distinct else adapter.max_length
        self.task = SortingTask(length, len(shared), adapter.distinct)
        self._sortable = np.fromiter(in_order(shared), object)
        self._ranks = {value: rank for rank, value in enumerate(in_order({*adapter.vocab, *outputs}))}

    def standard_inputs(self, *, unique: bool = False) -> Shaped[np.ndarray, "batch length"]:
        task = dataclasses.replace(self.task, unique=unique or self.task.unique)
        indices = task.every_input() if task.size <= SAMPLES else task.sample(np.random.default_rng(_SEED), SAMPLES)
        return self._sortable[indices]

    def inputs(self, given: Any) -> Shaped[np.ndarray, "batch length"]:
        return self.standard_inputs() if given is None else as_batch(given).values

    def outputs(self, inputs: Shaped[np.ndarray, "batch length"]) -> Shaped[np.ndarray, "batch length"]:
        adapter = self.model.adapter
        tokens = adapter.encode(inputs)
        parts = chunks(len(tokens), tokens.shape[1] * len(adapter.columns))
        choices = np.concatenate([self.model.output_logits(tokens[rows]).argmax(axis=-1) for rows in parts])
        return np.fromiter(adapter.output_values or (), object)[choices]

    def ranks(self, values: Shaped[np.ndarray, "batch length"]) -> Int[np.ndarray, "batch length"]:
        return np.array([self._ranks[value] for value in values.ravel().tolist()]).reshape(values.shape)

    def benchmarks(self, inputs: Shaped[np.ndarray, "batch length"]) -> dict[str, np.ndarray]:
        outputs = self.outputs(inputs)
        return benchmarks(self.ranks(inputs), self.ranks(outputs))


def evaluate_sorter(model: Any, inputs: Any = None) -> SorterScores:
    """The benchmarks on `inputs`; without any, on 10,000 seeded inputs, or on all where there are no more."""
    scorer = SorterScorer(model)
    values, task = scorer.inputs(inputs), scorer.task
    results, exhaustive = scorer.benchmarks(values), inputs is None and task.size <= SAMPLES
    right = results["sequence_accuracy"]
    unique_right = right[np.diff(np.sort(scorer.ranks(values)), axis=1).all(axis=1)]
    if inputs is None and not (exhaustive or task.unique) and task.vocab >= task.length:
        unique_right = scorer.benchmarks(scorer.standard_inputs(unique=True))["sequence_accuracy"]
    return SorterScores(
        **{name: float(results[name].mean()) for name in BENCHMARKS},
        unique_accuracy=float(unique_right.mean()) if len(unique_right) else None,
        wrong=int((~right).sum()),
        n_inputs=len(values),
        exhaustive=exhaustive,
    )


def evaluate_sorter_inputs(model: Any, inputs: Any = None) -> pd.DataFrame:
    """A row per input: `input, sequence, output, correct, token_accuracy, all_ascending, contains_all_inputs`."""
    import pandas as pd

    scorer = SorterScorer(model)
    values = scorer.inputs(inputs)
    outputs = scorer.outputs(values)
    results = benchmarks(scorer.ranks(values), scorer.ranks(outputs))
    columns = {"input": np.arange(len(values)), "sequence": as_tuples(values), "output": as_tuples(outputs)}
    return pd.DataFrame(columns | {"correct": results.pop("sequence_accuracy")} | results)
