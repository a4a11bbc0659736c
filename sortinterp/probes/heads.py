"""What each head of a model is needed for: the model's accuracy without that head, and with that head alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from sortinterp import checks
from sortinterp.models.agent import Agent, with_task
from sortinterp.models.folding import Folded, fold, folding_obstacle
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.agents.observations import Observations
from sortinterp.probes.agents.trajectories import greedy, is_correct
from sortinterp.probes.hooks import head_labels, hooked, mean_activations, overwriting, probed, read_folded
from sortinterp.probes.inputs import SEQUENCE_SAMPLES, input_batch, length_groups, reference_batch, unsorted_starts
from sortinterp.probes.sorter_scores import SorterScorer, on_one_target
from sortinterp.probes.tables import by_their_length, tidy, with_move_names
from sortinterp.tasks.batch import Batch
from sortinterp.tasks.swap import SwapTask
from sortinterp.tasks.vocabulary import as_table

Measured = TypeVar("Measured")
Removed = Bool[np.ndarray, "case head"]
Choices = Int[np.ndarray, "case batch"]


def ablate_heads(model: Any, inputs: Any = None, *, by_swap: bool = False, by_position: bool = False) -> pd.DataFrame:
    """Remove each head of an agent or a sorter in turn, and then all the others, and see what it still gets right.

    A head is removed by putting its mean output in its place, at each position. The mean is over `inputs`, or over the
    standard inputs if those are a single sequence or of mixed lengths. Heads that are copies of one another each do
    well alone. Heads that specialise are each needed, and for different swaps or positions.

    Args:
        model: Any model that `evaluate` takes. A sorter that generates reads the right answer as it goes. That leaves
            its share of whole answers as it is, and keeps one position's error from spreading to the next.
        inputs: As in `evaluate`; but for a sorter, the default is at most 1,024 inputs of the full length.
        by_swap: For an agent, whether to split the inputs by the `swap` that the whole agent chooses.
        by_position: For a sorter, whether to score each output `position` apart. They are numbered as in `patch`,
            and mixed lengths get rows for each `length`.

    Returns:
        A row for each `layer` and `head`, and each `swap` or `position` if asked for: the number of `inputs`; the whole
        model's `accuracy`; `accuracy_without` the head; `accuracy_alone`, with all other heads removed; their baseline
        `accuracy_no_heads`; and `changed`, the share of choices that change without the head. Shares of no inputs are
        NaN. Beside a sorter's whole answers are the same four for single positions, from `token_accuracy` on.

    Example:
        >>> heads = si.ablate_heads(si.reference_agent(length=6))
        >>> heads[["head", "accuracy_without", "accuracy_alone"]].round(1)
           head  accuracy_without  accuracy_alone
        0     0               0.5             1.0
    """
    subject = probed(with_task(model))
    by_swap, by_position = checks.flag("by_swap", by_swap), checks.flag("by_position", by_position)
    is_wrong_split = by_position if isinstance(subject, Agent) else by_swap
    if is_wrong_split:
        raise ValueError("by_swap is for an agent, and by_position for a model that outputs a sequence. Use the other.")
    labels = np.array(head_labels(subject))
    one = np.eye(len(labels), dtype=bool)
    removed = np.vstack([np.zeros(len(labels), bool), np.ones(len(labels), bool), one, ~one])

    def table_of(columns: dict[str, Any], **split: np.ndarray) -> pd.DataFrame:
        shape = len(labels), len(columns["accuracy"])
        values = {name: np.broadcast_to(each, shape) for name, each in columns.items()}
        return tidy([{"layer": labels[:, 0], "head": labels[:, 1]}, split], **values)

    if isinstance(subject, Agent):
        swaps = {"swap": np.arange(subject.task.n_actions)} if by_swap else {}
        return with_move_names(table_of(_agent_columns(subject, inputs, removed, by_swap), **swaps), subject)
    runs = list(_sorter_runs(on_one_target(subject), inputs, removed))
    if not by_position:
        return table_of(_whole_answer_columns(runs))
    return by_their_length({each.length: table_of(_position_columns(each), position=each.positions) for each in runs})


def _by_case(name: str, shares: Float[np.ndarray, "case group"]) -> dict[str, Any]:
    """A score's four columns. The cases are the whole model, no heads, each head removed, and each head alone."""
    without, alone = np.split(shares[2:], 2)
    return {name: shares[0], f"{name}_without": without, f"{name}_alone": alone, f"{name}_no_heads": shares[1]}


class _Runs(NamedTuple):
    """A sorter's outputs on the inputs of one length. Those past the end of an answer are neither wrong nor changed."""

    length: int
    positions: Int[np.ndarray, " output"]
    counts: Bool[np.ndarray, "batch output"]
    wrong: Bool[np.ndarray, "case batch output"]
    changed: Bool[np.ndarray, "head batch output"]


def _sorter_runs(model: AdaptedModel, inputs: Any, removed: Removed) -> Iterator[_Runs]:
    scorer = SorterScorer(model)
    groups = length_groups(model, scorer.longest(SEQUENCE_SAMPLES) if inputs is None else inputs)
    for _, batch in groups:
        score = partial(scorer.scored, as_table(model.adapter.vocab)[batch.items], forced=True)
        averaged = reference_batch(model, groups, batch.length)
        whole, _, *others = results = _with_heads_removed(model, averaged, batch, removed, score)
        wrong = np.array([~each.is_right for each in results])
        changed = np.array([each.outputs != whole.outputs for each in others[: removed.shape[1]]]) & whole.counts
        yield _Runs(batch.length, batch.positions[batch.output_positions], whole.counts, wrong, changed)


def _position_columns(runs: _Runs) -> dict[str, Any]:
    inputs = runs.counts.sum(axis=0)
    accuracies = _by_case("accuracy", (inputs - runs.wrong.sum(axis=1)) / inputs)
    return {"inputs": inputs, **accuracies, "changed": runs.changed.sum(axis=1) / inputs}


def _whole_answer_columns(by_length: list[_Runs]) -> dict[str, Any]:
    def mean(by_input: Callable[[_Runs], Any]) -> np.ndarray:
        return np.hstack([by_input(runs) for runs in by_length]).mean(axis=1, keepdims=True)

    return {
        "inputs": sum(len(runs.counts) for runs in by_length),
        **_by_case("accuracy", mean(lambda runs: ~runs.wrong.any(axis=2))),
        "changed": mean(lambda runs: runs.changed.any(axis=2)),
        **_by_case(
            "token_accuracy", mean(lambda runs: (runs.counts & ~runs.wrong).sum(axis=2) / runs.counts.sum(axis=1))
        ),
    }


def _agent_columns(agent: Agent, inputs: Any, removed: Removed, by_swap: bool) -> dict[str, Any]:
    starts = unsorted_starts(agent, inputs) if isinstance(agent.task, SwapTask) else None
    ranks = input_batch(agent, inputs).items if starts is None else starts.observations
    reference = ranks if (ranks != ranks[0]).any() else input_batch(agent).items
    choices = _choices(agent, ranks, reference, removed)
    groups, count = (choices[0], agent.task.n_actions) if by_swap else (np.zeros_like(choices[0]), 1)
    sizes = np.bincount(groups, minlength=count)

    def shares(flags: Bool[np.ndarray, " batch"]) -> Float[np.ndarray, " group"]:
        return np.bincount(groups, flags, count) / np.where(sizes, sizes, np.nan)

    accuracies = [
        shares(np.full(len(ranks), np.nan) if starts is None else is_correct(agent.task, starts.ranks, actions))
        for actions in choices
    ]
    changed = [shares(actions != choices[0]) for actions in choices[2 : 2 + removed.shape[1]]]
    return {"inputs": sizes, **_by_case("accuracy", np.array(accuracies)), "changed": changed}


def _choices(agent: Agent, ranks: Observations, reference: Observations, removed: Removed) -> Choices:
    """The agent's swaps in each case, where `removed` marks the heads that give their mean over `reference`."""
    if folding_obstacle(agent) is None:
        return _folded_choices(fold(agent), ranks, reference, removed)
    averaged = agent.adapter.lay_out(reference)
    return np.array(_with_heads_removed(agent, averaged, averaged, removed, lambda: greedy(agent)(ranks)))


def _folded_choices(folded: Folded, ranks: Observations, reference: Observations, removed: Removed) -> Choices:
    def outputs(tokens: Observations, pattern: np.ndarray) -> Float[np.ndarray, "head batch swap"]:
        heads = (Folded(folded.qk[[h]], folded.ov[[h]], 0 * folded.direct) for h in range(len(folded.ov)))
        return np.array([each.logits_given(tokens, pattern[:, [h]]) for h, each in enumerate(heads)])

    totals = [outputs(reference[each.rows], each.pattern).sum(axis=1) for each in read_folded(folded, reference)]
    means, parts = np.sum(totals, axis=0) / len(reference), []
    for rows, logits, _, pattern in read_folded(folded, ranks):
        changes = means[:, None] - outputs(ranks[rows], pattern)
        parts.append([(logits + changes[case].sum(axis=0)).argmax(axis=1) for case in removed])
    return np.hstack(parts)


def _with_heads_removed(
    model: AdaptedModel, averaged: Batch, batch: Batch, removed: Removed, measure: Callable[[], Measured]
) -> list[Measured]:
    """What `measure` finds on `batch` in each case. The heads that are `removed` give their mean over `averaged`."""
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(model.network.architecture.n_layers)]
    means, results = mean_activations(model, averaged, batch, names), []
    cases, places = np.unique(removed, axis=0, return_inverse=True)  # with one or two heads, cases repeat
    for case in cases:
        by_layer = zip(names, (np.flatnonzero(mask).tolist() for mask in np.split(case, len(names))), strict=True)
        edits = {name: overwriting(np.s_[:, :, heads], means[name][:, :, heads]) for name, heads in by_layer}
        with hooked(model, edits):
            results.append(measure())
    return [results[place] for place in places.ravel()]
