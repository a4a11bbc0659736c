"""Scoring a model: whether it sorts, and for an agent, the two observations beside their nulls."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.agent import Agent, as_agent
from sortinterp.models.network import is_hooked_transformer
from sortinterp.models.protocol import adapted
from sortinterp.probes.agents import observations as metrics
from sortinterp.probes.agents.observations import untrained_orders
from sortinterp.probes.agents.scores import HeadScores, Scores
from sortinterp.probes.agents.trajectories import landings
from sortinterp.probes.hooks import chosen_heads, head_labels, read
from sortinterp.probes.inputs import Starts, as_tuples, unsorted_starts
from sortinterp.tasks.permutations import descents, inversions, is_sorted

if TYPE_CHECKING:
    import pandas as pd

_CREDITS = ("top1", "top2", "top1_null", "top2_null")


class Measures(NamedTuple):
    """What is measured on each input of a chunk. `credits` are those of `metrics.gap_credits`."""

    actions: Int[np.ndarray, " batch"]
    raw_order: Float[np.ndarray, "head batch"]
    credits: Float[np.ndarray, "2 4 head batch"]


def evaluate(model: Any, inputs: Any = None) -> Any:
    """Score an agent, or a model that outputs the sorted sequence.

    Args:
        model: An agent, a sorter, a compiled sort, or a `HookedTransformer` of the shape of one.
        inputs: One sequence or a batch. For an agent, the default is every unsorted permutation up to length 9, and
            100,000 seeded samples beyond; inputs that are already sorted are left out, with a warning.

    Returns:
        For an agent, `Scores`. For any other model, a sorter's scores. Both have `to_dict()`.

    Example:
        >>> scores = si.evaluate(si.reference_agent(length=6))
        >>> scores.accuracy, scores.order, scores.top1, round(scores.top1_null, 2)
        (1.0, 1.0, 1.0, 0.45)
    """
    if not _chooses_swaps(model):
        from sortinterp.probes.sorter_scores import evaluate_sorter

        return evaluate_sorter(model, inputs)
    agent = as_agent(model)
    starts = unsorted_starts(agent, inputs)
    count = len(starts.ranks)
    actions, raw_order, credits = _summed(agent, starts)
    nulls = untrained_orders(agent, None if inputs is None else starts.ranks)
    heads = tuple(
        _head_scores(label, raw_order[index] / count, credits[:, :, index] / count, nulls[:, index].mean())
        for index, label in enumerate(head_labels(agent))
    )
    best = dataclasses.replace(heads[metrics.best_head(raw_order / count)], order_null=float(nulls.max(axis=1).mean()))
    right = int(metrics.is_correct(starts.ranks, actions).sum())
    origin = "given inputs" if inputs is not None else "inputs (all)" if starts.exhaustive else "sampled inputs"
    return Scores(
        **dataclasses.asdict(best),
        accuracy=right / count,
        accuracy_null=float(descents(starts.ranks).mean()),
        wrong=count - right,
        sorted_share=float(is_sorted(landings(agent, starts, actions)).mean()),
        n_inputs=count,
        exhaustive=starts.exhaustive,
        _heads=heads,
        _inputs=f"{count:,} {origin} of length {agent.length}",
    )


def evaluate_inputs(
    model: Any, inputs: Any = None, *, layer: int | None = None, head: int | None = None
) -> pd.DataFrame:
    """What `evaluate` averages, a row per input.

    Args:
        model: As in `evaluate`.
        inputs: As in `evaluate`.
        layer: For an agent, the layer whose attention is measured.
        head: For an agent, the head. Among the heads that `layer` and `head` allow, the best-ordered is taken.

    Returns:
        For an agent: `input` (its row in the batch), `sequence`, `inversions`, `action`, `correct`, `sorted` (whether
        the policy sorts it in the end), `layer`, `head`, `raw_order`, `orientation`, `order`, `top1`, `top2`,
        `top1_null` and `top2_null`. The orientation is the head's over all the inputs, so one input's `order` can be
        under one half.

    Example:
        >>> si.evaluate_inputs(si.reference_agent(length=3), [30, 10, 20])[["sequence", "action", "correct"]]
               sequence  action  correct
        0  (30, 10, 20)       0     True
    """
    import pandas as pd

    if not _chooses_swaps(model):
        from sortinterp.probes.sorter_scores import evaluate_sorter_inputs

        if layer is not None or head is not None:
            raise ValueError("layer and head choose among an agent's heads, and this is no agent. Leave them out.")
        return evaluate_sorter_inputs(model, inputs)
    agent = as_agent(model)
    starts = unsorted_starts(agent, inputs)
    (layer, head), (actions, (raw_order,), credits) = _one_head_measures(agent, starts, layer, head)
    orientation = metrics.orientation(raw_order.mean())
    return pd.DataFrame(
        {
            "input": starts.numbers,
            "sequence": as_tuples(starts.values),
            "inversions": inversions(starts.ranks),
            "action": actions,
            "correct": metrics.is_correct(starts.ranks, actions),
            "sorted": is_sorted(landings(agent, starts, actions)),
            "layer": layer,
            "head": head,
            "raw_order": raw_order,
            "orientation": orientation,
            "order": raw_order if orientation > 0 else 1 - raw_order,
            **dict(zip(_CREDITS, credits[int(orientation < 0), :, 0], strict=True)),
        }
    )


def _one_head_measures(
    agent: Agent, starts: Starts, layer: int | None = None, head: int | None = None
) -> tuple[tuple[int, int], Measures]:
    """The (layer, head) with the highest `order` among those allowed, and its measures on every input."""
    allowed = chosen_heads(agent, layer, head)
    index = allowed[0]
    if len(allowed) > 1:
        index = allowed[metrics.best_head(_summed(agent, starts)[1][allowed] / len(starts.ranks))]
    parts = zip(*_measures(agent, starts, slice(index, index + 1)), strict=True)
    return head_labels(agent)[index], Measures(*(np.concatenate(part, axis=-1) for part in parts))


def _chooses_swaps(model: Any) -> bool:
    if is_hooked_transformer(model):
        return bool(model.cfg.d_vocab_out == model.cfg.d_vocab - 1)
    return isinstance(adapted(model), Agent)


def _measures(agent: Agent, starts: Starts, heads: slice = slice(None)) -> Iterator[Measures]:
    items = slice(len(agent.adapter.prefix), None)
    for rows, logits, scores, pattern in read(agent, agent.adapter.tokens(starts.ranks)):
        ranks, actions = starts.ranks[rows], logits.argmax(axis=1)
        raw_order = metrics.order_agreement(ranks, scores[:, heads, items])
        yield Measures(actions, raw_order, metrics.gap_credits(pattern[:, heads, items], actions, descents(ranks)))


def _summed(agent: Agent, starts: Starts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every action, and the other measures summed over the inputs."""
    parts = [(each.actions, each.raw_order.sum(-1), each.credits.sum(-1)) for each in _measures(agent, starts)]
    actions, raw_order, credits = zip(*parts, strict=True)
    return np.concatenate(actions), np.sum(raw_order, axis=0), np.sum(credits, axis=0)


def _head_scores(label: tuple[int, int], raw: float, credits: Float[np.ndarray, "2 4"], null: float) -> HeadScores:
    orientation = metrics.orientation(raw)
    oriented = dict(zip(_CREDITS, credits[int(orientation < 0)].tolist(), strict=True))
    return HeadScores(*label, float(raw), orientation, float(max(raw, 1 - raw)), float(null), **oriented)
