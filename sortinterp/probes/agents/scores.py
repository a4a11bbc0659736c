"""Scoring an agent: its accuracy, where its episodes end, and the two observations, each beside its baseline."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sortinterp.lazy import pd
from sortinterp.models.agent import Agent
from sortinterp.models.protocol import chunks
from sortinterp.probes.agents import observations as attention
from sortinterp.probes.agents.trajectories import greedy, play
from sortinterp.probes.agents.votes import vote_orders
from sortinterp.probes.hooks import chosen_heads, head_labels, read
from sortinterp.probes.inputs import Starts, input_columns, unsorted_starts
from sortinterp.probes.tables import score_table
from sortinterp.result import Result, Rows, counted, number
from sortinterp.tasks import MAX_EPISODE_STEPS
from sortinterp.tasks.permutations import is_sorted

_CREDITS = ("top1", "top2", "top1_null", "top2_null")


@dataclass(frozen=True, repr=False)
class HeadScores:
    """The attention metrics of one head. `Scores` describes the fields."""

    layer: int | None
    head: int | None
    raw_order: float | None
    orientation: int | None
    order: float | None
    order_null: float | None
    top1: float | None
    top2: float | None
    top1_null: float | None
    top2_null: float | None


_HEAD_FIELDS = [field.name for field in dataclasses.fields(HeadScores)]
_BASELINES = {
    "a random move": ("accuracy",),
    "untrained agents": ("order", "vote_order"),
    "a random correct swap": ("top1", "top2"),
}


@dataclass(frozen=True, repr=False)
class Scores(HeadScores, Result):
    """How well an agent sorts, and how far the last row of its attention explains its choice.

    What has no meaning is None: `top1`, `top2` and their baselines unless every move is a swap, `vote_order` and its
    baseline unless `votes` serves the agent, and all the attention metrics for an agent from `Agent.from_policy`.

    Attributes:
        accuracy: The share of inputs on which the chosen move lowers the distance to sorted order.
        accuracy_null: The accuracy of a move chosen at random.
        accuracy_ceiling: The accuracy of the best policy that sees one observation. It is 1 without noise or hidden
            items. With them it is None beyond length 6, and for your own inputs.
        wrong: The number of inputs on which the chosen move does not lower the distance.
        sorted_share: The share of inputs from which the greedy policy reaches sorted order. On a noisy task, 2,000
            inputs are played, for up to 1,000 moves.
        extra_moves: The mean number of moves beyond the fewest, over the inputs that end sorted; None if none does.
        layer: The layer of the head with the highest `order`. The attention metrics are that head's.
        head: Its index in the layer.
        raw_order: The share of position pairs on which attention scores and the tokens shown agree in order.
        orientation: +1 if attention rises with the token, -1 if it falls.
        order: The larger of `raw_order` and 1 - `raw_order`.
        order_null: The mean `order` of untrained agents of the same shape, each at its own best head.
        vote_order: How well the agent's table of votes ranks the tokens. Unlike `order`, it also sees an order that is
            held in the values. It is read from the weights, so it is the same on any inputs.
        vote_order_null: The mean `vote_order` of untrained agents of the same shape.
        top1: The share of chosen swaps that are at the largest attention gap.
        top2: The share of chosen swaps that are at one of the two largest gaps.
        top1_null: The `top1` of a correct swap chosen at random.
        top2_null: The `top2` of a correct swap chosen at random.
        n_inputs: The number of inputs scored; on a noisy task, of observations.
        exhaustive: Whether those were all the inputs that the agent can meet.
    """

    accuracy: float
    accuracy_null: float
    wrong: int
    sorted_share: float
    n_inputs: int
    exhaustive: bool
    extra_moves: float | None
    accuracy_ceiling: float | None
    vote_order: float | None
    vote_order_null: float | None
    _heads: tuple[HeadScores, ...]
    _inputs: str
    _is_noisy: bool

    @property
    def heads(self) -> pd.DataFrame:
        """The attention metrics of every head, a row per (layer, head)."""
        table = pd.DataFrame(map(dataclasses.asdict, self._heads), columns=_HEAD_FIELDS)
        return table.astype(dict.fromkeys(_CREDITS, float))

    def to_dict(self) -> dict[str, Any]:
        """The scores as flat JSON values."""
        names = ["accuracy", "sorted_share", *(field.name for field in dataclasses.fields(self))]
        return {name: getattr(self, name) for name in names if not name.startswith("_")}

    def to_frame(self) -> pd.DataFrame:
        """A number a row, as `target`, `length`, `layer`, `head`, `metric`, `value` and `n_inputs`, like a sorter's.

        The rows with no head are the whole agent's. Only a sorter's scores are split by target or length.
        """
        heads = [dataclasses.asdict(head) | {"n_inputs": self.n_inputs} for head in self._heads]
        return score_table([self.to_dict() | {"layer": None, "head": None}, *heads])

    def _sentences(self) -> list[str]:
        words = [f"Scores over {self._inputs}."]
        if len(self._heads) > 1:
            words.append(f"Attention is that of layer {self.layer} head {self.head}, the head with the highest order.")
        if self._is_noisy and self.accuracy_ceiling is not None:
            words.append(f"Noise or hidden items put a ceiling of {number(self.accuracy_ceiling)} on accuracy.")
        return words

    def _table(self) -> Rows:
        more_or_less = "more" if self.orientation == 1 else "less"
        limit = f" within {MAX_EPISODE_STEPS:,} moves" if self._is_noisy else ""
        meanings = {
            "accuracy": f"moves that bring the list closer to sorted ({self.wrong:,} wrong)",
            "sorted_share": f"inputs that the agent goes on to sort{limit}",
            "extra_moves": "moves beyond the fewest, per input that it sorts",
            "order": f"pairs of items in which the larger gets {more_or_less} attention",
            "vote_order": "pairs that attention and value vectors together put in order",
            "top1": "swaps made at the largest gap in attention",
            "top2": "swaps made at one of the two largest gaps",
        }
        scores = {name: score for name, score in self.to_dict().items() if score is not None}
        rows = [(name, scores[name], scores.get(f"{name}_null"), meanings[name]) for name in meanings if name in scores]
        return [("metric", "value", "baseline", "meaning"), *rows]

    def _legend(self) -> str:
        scores = self.to_dict()
        shown = {what: [name for name in names if scores[name] is not None] for what, names in _BASELINES.items()}
        baselines = [f"{what} ({', '.join(names)})" for what, names in shown.items() if names]
        return f"Baselines: {', '.join(baselines)}."


def evaluate_agent(agent: Agent, inputs: Any = None) -> Scores:
    """An agent's scores, each beside its baseline."""
    task, starts = agent.swap_task, unsorted_starts(agent, inputs)
    choices, (null, raw_order, credits) = [], (attention.RunningMean() for _ in range(3))
    for part in _measures(agent, starts):
        choices.append((part.actions, part.is_correct))
        null.add(part.correct_share)
        raw_order.add(part.raw_order)
        credits.add(part.credits)
    actions, is_correct = map(np.concatenate, zip(*choices, strict=True))
    heads, best = _head_scores(agent, None if inputs is None else starts.observations, raw_order.value, credits.value)
    is_solved, extra_moves = _episodes(agent, starts, actions)
    vote_order, vote_order_null = vote_orders(agent)
    return Scores(
        **best,
        accuracy=float(is_correct.mean()),
        accuracy_null=float(null.value),
        wrong=int((~is_correct).sum()),
        sorted_share=float(np.nanmean(is_solved)),
        n_inputs=len(actions),
        exhaustive=starts.exhaustive,
        extra_moves=None if np.isnan(extra_moves).all() else float(np.nanmean(extra_moves)),
        accuracy_ceiling=None if task.is_noisy and inputs is not None else task.ceiling(),
        vote_order=vote_order,
        vote_order_null=vote_order_null,
        _heads=heads,
        _inputs=_describe(agent, starts, is_given=inputs is not None),
        _is_noisy=task.is_noisy,
    )


def evaluate_agent_inputs(agent: Agent, inputs: Any, layer: int | None, head: int | None) -> pd.DataFrame:
    """What `evaluate_agent` averages, a row per input."""
    task, starts, heads = agent.swap_task, unsorted_starts(agent, inputs), []
    if agent.has_network or layer is not None or head is not None:
        heads = chosen_heads(agent, layer, head)
    if len(heads) > 1:
        heads = [attention.ordered_head(agent, layer, head, starts.observations)[0]]
    parts = zip(*_measures(agent, starts, heads), strict=True)
    measures = Measures(*(np.concatenate(part, axis=-1) for part in parts))
    is_solved, extra_moves = _episodes(agent, starts, measures.actions)
    columns = input_columns(task, starts) | {
        "action": measures.actions,
        "correct": measures.is_correct,
        "sorted": pd.array(is_solved, "boolean") if task.is_noisy else is_solved == 1,
        "extra_moves": extra_moves,
    }
    columns |= {name: np.nan for name in _HEAD_FIELDS if name != "order_null"}
    if not np.isnan(measures.raw_order).all():
        raw_order, (layer, head) = measures.raw_order[0], head_labels(agent)[heads[0]]
        orientation = attention.orientation(np.nanmean(raw_order))
        columns |= {"layer": layer, "head": head, "raw_order": raw_order, "orientation": orientation}
        columns["order"] = raw_order if orientation > 0 else 1 - raw_order
        columns |= zip(_CREDITS, measures.credits[int(orientation < 0), :, 0], strict=True)
    return pd.DataFrame(columns)


class Measures(NamedTuple):
    """What is measured on each input of a chunk. `credits` are those of `gap_credits`."""

    actions: Int[np.ndarray, " batch"]
    is_correct: Bool[np.ndarray, " batch"]
    correct_share: Float[np.ndarray, " batch"]
    raw_order: Float[np.ndarray, "head batch"]
    credits: Float[np.ndarray, "2 4 head batch"]


def _measures(agent: Agent, starts: Starts, heads: list[int] | slice = slice(None)) -> Iterator[Measures]:
    task = agent.swap_task
    for rows, actions, scores, pattern in _choices_and_attention(agent, starts.observations):
        correct = task.correct(starts.ranks[rows])
        yield Measures(
            actions,
            correct[np.arange(len(actions)), actions],
            attention.inputs_last(correct).mean(axis=0),
            attention.order_agreement(starts.observations[rows], scores[:, heads]),
            attention.gap_credits(pattern[:, heads], actions, correct, task.swaps),
        )


def _choices_and_attention(agent: Agent, seen: attention.Observations) -> Iterator[tuple[slice, Any, Any, Any]]:
    """In chunks: the rows, the actions, and the items' attention scores and weights, for no heads without a network."""
    if agent.has_network:
        for rows, logits, scores, pattern in read(agent, agent.adapter.lay_out(seen)):
            yield rows, logits.argmax(axis=1), scores[..., -agent.length :], pattern[..., -agent.length :]
    else:
        choose = greedy(agent)
        for rows in chunks(len(seen), agent.task.n_actions, 2**20):
            no_heads = np.empty((len(seen[rows]), 0, agent.length))
            yield rows, choose(seen[rows]), no_heads, no_heads


def _episodes(agent: Agent, starts: Starts, actions: np.ndarray) -> Float[np.ndarray, "2 batch"]:
    """For each start, 1 or 0 for whether it ends sorted, and its extra moves if it does. The rest is NaN."""
    rows, states, moves = play(agent, starts, actions)
    result, is_solved = np.full((2, len(actions)), np.nan), is_sorted(states)
    result[0, rows] = is_solved
    if len(solved := rows[is_solved]):
        result[1, solved] = moves[is_solved] - agent.swap_task.distance(starts.ranks[solved])
    return result


def _head_scores(
    agent: Agent,
    given: attention.Observations | None,
    raw_order: Float[np.ndarray, " head"],
    credits: Float[np.ndarray, "2 4 head"],
) -> tuple[tuple[HeadScores, ...], dict[str, Any]]:
    """Each head's scores, and the fields of the best-ordered head with the baseline of a best head."""
    if np.isnan(raw_order).all():  # there is no head, or no input shows two different items
        return (), dict.fromkeys(_HEAD_FIELDS)
    nulls, heads = attention.untrained_orders(agent, given), []
    for index, (label, raw) in enumerate(zip(head_labels(agent), raw_order.tolist(), strict=True)):
        orientation = attention.orientation(raw)
        oriented = [None if math.isnan(each) else each for each in credits[int(orientation < 0), :, index].tolist()]
        heads.append(HeadScores(*label, raw, orientation, max(raw, 1 - raw), float(nulls[:, index].mean()), *oriented))
    best = dataclasses.asdict(heads[attention.best_head(raw_order)])
    return tuple(heads), best | {"order_null": float(nulls.max(axis=1).mean())}


def _describe(agent: Agent, starts: Starts, is_given: bool) -> str:
    task, count = agent.swap_task, len(starts.ranks)
    if is_given:
        inputs = counted(count, "given input")
    elif starts.exhaustive and not task.is_noisy:
        inputs = f"all {count:,} unsorted inputs"
    else:
        inputs = counted(count, "sampled input")
    return f"{inputs} of " + (f"length {task.length}" if task.is_plain else task.describe())
