"""What each head of an agent is needed for: its choices without that head, and with that head alone."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Int

from sortinterp import checks
from sortinterp.models.agent import Agent
from sortinterp.models.folding import Folded, fold, folding_obstacle
from sortinterp.probes.agents.trajectories import is_correct
from sortinterp.probes.hooks import checked_logits, head_labels, hooked, input_chunks, probed_agent, read_folded, run
from sortinterp.probes.inputs import input_tokens, unsorted_starts
from sortinterp.probes.tables import tidy
from sortinterp.tasks.swap import SwapTask

if TYPE_CHECKING:
    import pandas as pd
    import torch

Ranks = Int[np.ndarray, "batch length"]
Removed = Bool[np.ndarray, "case head"]
Choices = Int[np.ndarray, "case batch"]


def ablate_heads(agent: Any, inputs: Any = None, *, by_swap: bool = False) -> pd.DataFrame:
    """Remove each head of an agent in turn, and then all the others, and see which swaps it chooses.

    A head is removed by putting its mean output in its place, at each position. The mean is over `inputs`, or over the
    standard inputs if those are a single sequence. Heads that are copies of one another each do well alone. Heads that
    specialise are each needed, and for different swaps.

    Args:
        agent: An agent, or a `HookedTransformer` of the shape of one.
        inputs: As in `evaluate`.
        by_swap: Whether to split the inputs by the `swap` that the whole agent chooses.

    Returns:
        A row for each `layer` and `head`, and with `by_swap` each `swap`: the number of `inputs`; the whole agent's
        `accuracy`; `accuracy_without` the head; `accuracy_alone`, with all other heads removed; their null
        `accuracy_no_heads`; and `changed`, the share of choices that change without the head. Shares of no inputs are
        NaN.

    Example:
        >>> heads = si.ablate_heads(si.reference_agent(length=6))
        >>> heads[["head", "accuracy_without", "accuracy_alone"]].round(1)
           head  accuracy_without  accuracy_alone
        0     0               0.5             1.0
    """
    subject, by_swap = probed_agent(agent), checks.flag("by_swap", by_swap)
    labels, task = np.array(head_labels(subject)), subject.task
    starts = unsorted_starts(subject, inputs) if isinstance(task, SwapTask) else None
    ranks = input_tokens(subject, inputs) if starts is None else starts.observations
    reference = ranks if (ranks != ranks[0]).any() else subject.adapter.items(input_tokens(subject))
    one = np.eye(len(labels), dtype=bool)
    removed = np.vstack([np.zeros(len(labels), bool), np.ones(len(labels), bool), one, ~one])
    choices = _choices(subject, ranks, reference, removed)

    groups, count = (choices[0], subject.task.n_actions) if by_swap else (np.zeros_like(choices[0]), 1)
    sizes = np.bincount(groups, minlength=count)

    def shares(flags: Bool[np.ndarray, " batch"]) -> Float[np.ndarray, " group"]:
        return np.bincount(groups, flags, count) / np.where(sizes, sizes, np.nan)

    whole, no_heads, *others = (
        shares(np.full(len(ranks), np.nan) if starts is None else is_correct(task, starts.ranks, actions))
        for actions in choices
    )
    columns: dict[str, Any] = {
        "inputs": sizes,
        "accuracy": whole,
        "accuracy_without": others[: len(labels)],
        "accuracy_alone": others[len(labels) :],
        "accuracy_no_heads": no_heads,
        "changed": [shares(actions != choices[0]) for actions in choices[2 : 2 + len(labels)]],
    }
    axes = [{"layer": labels[:, 0], "head": labels[:, 1]}, {"swap": np.arange(count)} if by_swap else {}]
    return tidy(axes, **{name: np.broadcast_to(values, (len(labels), count)) for name, values in columns.items()})


def _choices(agent: Agent, ranks: Ranks, reference: Ranks, removed: Removed) -> Choices:
    """The agent's swaps in each case, where `removed` marks the heads that give their mean over `reference`."""
    cases, places = np.unique(removed, axis=0, return_inverse=True)  # with one or two heads, cases repeat
    if folding_obstacle(agent):
        return _hooked_choices(agent, ranks, reference, cases)[places.ravel()]
    return _folded_choices(fold(agent), ranks, reference, cases)[places.ravel()]


def _folded_choices(folded: Folded, ranks: Ranks, reference: Ranks, removed: Removed) -> Choices:
    def outputs(tokens: Ranks, pattern: np.ndarray) -> Float[np.ndarray, "head batch swap"]:
        heads = (Folded(folded.qk[[h]], folded.ov[[h]], 0 * folded.direct) for h in range(len(folded.ov)))
        return np.array([each.logits_given(tokens, pattern[:, [h]]) for h, each in enumerate(heads)])

    totals = [outputs(reference[each.rows], each.pattern).sum(axis=1) for each in read_folded(folded, reference)]
    means, parts = np.sum(totals, axis=0) / len(reference), []
    for rows, logits, _, pattern in read_folded(folded, ranks):
        changes = means[:, None] - outputs(ranks[rows], pattern)
        parts.append([(logits + changes[case].sum(axis=0)).argmax(axis=1) for case in removed])
    return np.hstack(parts)


def _hooked_choices(agent: Agent, ranks: Ranks, reference: Ranks, removed: Removed) -> Choices:
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(agent.network.architecture.n_layers)]
    tokens, averaged = agent.adapter.tokens(ranks), agent.adapter.tokens(reference)
    means: dict[str, Any] = dict.fromkeys(names, 0)
    for rows in input_chunks(agent, averaged):
        for name, z in run(agent, averaged[rows], names)[1].items():
            means[name] += z.sum(dim=0) / len(averaged)

    choices = []
    for case in removed:
        by_layer = zip(names, np.split(case, len(names)), strict=True)
        edits = {name: partial(_with_means, mean=means[name], heads=np.flatnonzero(mask)) for name, mask in by_layer}
        with hooked(agent, edits):
            choices.append(checked_logits(agent.output_logits(tokens)[:, 0]).argmax(axis=1))
    return np.array(choices)


def _with_means(
    z: Float[torch.Tensor, "batch position head width"],
    mean: Float[torch.Tensor, "position head width"],
    heads: Int[np.ndarray, " removed"],
) -> Float[torch.Tensor, "batch position head width"]:
    result = z.clone()
    result[:, :, heads.tolist()] = mean[:, heads.tolist()]
    return result
