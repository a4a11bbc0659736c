"""Scoring an agent: its accuracy, where its episodes end, and the two observations, each beside its null."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.agent import Agent
from sortinterp.probes.agents import observations as metrics
from sortinterp.probes.agents.trajectories import episode_ends
from sortinterp.probes.hooks import chosen_heads, head_labels, read
from sortinterp.probes.inputs import Starts, as_tuples, unsorted_starts
from sortinterp.probes.tables import share_text
from sortinterp.tasks.permutations import is_sorted

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class HeadScores:
    """The attention metrics of one head. `Scores` describes the fields."""

    layer: int
    head: int
    raw_order: float
    orientation: int
    order: float
    order_null: float
    top1: float
    top2: float
    top1_null: float
    top2_null: float


@dataclass(frozen=True, repr=False)
class Scores(HeadScores):
    """How well an agent sorts, and how far the last row of its attention explains its choice.

    Attributes:
        accuracy: The share of inputs on which the chosen pair is out of order.
        accuracy_null: The accuracy of a swap chosen at random.
        wrong: The number of inputs on which the chosen pair is in order.
        sorted_share: The share of inputs from which the greedy policy reaches sorted order.
        layer: The layer of the head with the highest `order`. The attention metrics are that head's.
        head: Its index in the layer.
        raw_order: The share of position pairs on which attention scores and tokens agree in order.
        orientation: +1 if attention rises with the token, -1 if it falls.
        order: The larger of `raw_order` and 1 - `raw_order`.
        order_null: The mean `order` of untrained agents of the same shape, each at its own best head.
        top1: The share of chosen swaps that are at the largest attention gap.
        top2: The share of chosen swaps that are at one of the two largest gaps.
        top1_null: The `top1` of a correct swap chosen at random.
        top2_null: The `top2` of a correct swap chosen at random.
        n_inputs: The number of inputs scored.
        exhaustive: Whether those were all the unsorted permutations.
    """

    accuracy: float
    accuracy_null: float
    wrong: int
    sorted_share: float
    n_inputs: int
    exhaustive: bool
    _heads: tuple[HeadScores, ...]
    _inputs: str

    @property
    def heads(self) -> pd.DataFrame:
        """The attention metrics of every head, a row per (layer, head)."""
        import pandas as pd

        return pd.DataFrame(map(dataclasses.asdict, self._heads))

    def to_dict(self) -> dict[str, Any]:
        """The scores as flat JSON values."""
        names = ["accuracy", "sorted_share", *(field.name for field in dataclasses.fields(self))]
        return {name: getattr(self, name) for name in names if not name.startswith("_")}

    def _title(self) -> str:
        several = f", layer {self.layer} head {self.head} (best-ordered of {len(self._heads)})"
        return f"Scores over {self._inputs}" + several * (len(self._heads) > 1)

    def _rows(self) -> list[tuple[str, str, str, str]]:
        trend = "rises" if self.orientation > 0 else "falls"
        rows = [
            ("accuracy", self.accuracy_null, f"{self.wrong:,} wrong; null: a random swap"),
            ("sorted_share", None, "starts that end sorted, not in a loop"),
            ("order", self.order_null, f"attention {trend} with the token; null: untrained agents"),
            ("top1", self.top1_null, "swap at the largest gap; null: a random correct swap"),
            ("top2", self.top2_null, "swap at one of the two largest gaps; null: likewise"),
        ]
        return [(name, share_text(getattr(self, name)), share_text(null), note) for name, null, note in rows]

    def __repr__(self) -> str:
        rows = [("", "value", "null", ""), *self._rows()]
        lines = [f"  {name:<13}{value:<10}{null:<8}{note}".rstrip() for name, value, null, note in rows]
        return "\n".join([self._title(), *lines])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in cells) + "</tr>"

        header = line("th", ("metric", "value", "null", "meaning"))
        body = "".join(line("td", row) for row in self._rows())
        return f"<table><caption>{self._title()}</caption><thead>{header}</thead><tbody>{body}</tbody></table>"


_CREDITS = ("top1", "top2", "top1_null", "top2_null")


class Measures(NamedTuple):
    """What is measured on each input of a chunk. `credits` are those of `metrics.gap_credits`."""

    actions: Int[np.ndarray, " batch"]
    raw_order: Float[np.ndarray, "head batch"]
    credits: Float[np.ndarray, "2 4 head batch"]


def evaluate_agent(agent: Agent, inputs: Any = None) -> Scores:
    """An agent's scores, each beside its null."""
    starts = unsorted_starts(agent, inputs)
    count = len(starts.ranks)
    actions, raw_order, credits = _summed(agent, starts)
    nulls = metrics.untrained_orders(agent, None if inputs is None else starts.ranks)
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
        accuracy_null=float(agent.task.correct(starts.ranks).mean()),
        wrong=count - right,
        sorted_share=float(is_sorted(episode_ends(agent, starts, actions)).mean()),
        n_inputs=count,
        exhaustive=starts.exhaustive,
        _heads=heads,
        _inputs=f"{count:,} {origin} of length {agent.length}",
    )


def evaluate_agent_inputs(agent: Agent, inputs: Any, layer: int | None, head: int | None) -> pd.DataFrame:
    """What `evaluate_agent` averages, a row per input."""
    import pandas as pd

    starts = unsorted_starts(agent, inputs)
    (layer, head), (actions, (raw_order,), credits) = _one_head_measures(agent, starts, layer, head)
    orientation = metrics.orientation(raw_order.mean())
    return pd.DataFrame(
        {
            "input": starts.numbers,
            "sequence": as_tuples(starts.values),
            "inversions": agent.task.distance(starts.ranks),
            "action": actions,
            "correct": metrics.is_correct(starts.ranks, actions),
            "sorted": is_sorted(episode_ends(agent, starts, actions)),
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


def _measures(agent: Agent, starts: Starts, heads: slice = slice(None)) -> Iterator[Measures]:
    items = slice(len(agent.adapter.prefix), None)
    for rows, logits, scores, pattern in read(agent, agent.adapter.tokens(starts.ranks)):
        ranks, actions = starts.ranks[rows], logits.argmax(axis=1)
        raw_order = metrics.order_agreement(ranks, scores[:, heads, items])
        yield Measures(
            actions, raw_order, metrics.gap_credits(pattern[:, heads, items], actions, agent.task.correct(ranks))
        )


def _summed(agent: Agent, starts: Starts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every action, and the other measures summed over the inputs."""
    parts = [(each.actions, each.raw_order.sum(-1), each.credits.sum(-1)) for each in _measures(agent, starts)]
    actions, raw_order, credits = zip(*parts, strict=True)
    return np.concatenate(actions), np.sum(raw_order, axis=0), np.sum(credits, axis=0)


def _head_scores(label: tuple[int, int], raw: float, credits: Float[np.ndarray, "2 4"], null: float) -> HeadScores:
    orientation = metrics.orientation(raw)
    oriented = dict(zip(_CREDITS, credits[int(orientation < 0)].tolist(), strict=True))
    return HeadScores(*label, float(raw), orientation, float(max(raw, 1 - raw)), float(null), **oriented)
