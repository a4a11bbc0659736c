"""Where an agent goes wrong, and the loops that it then falls into."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sortinterp.models.agent import Agent
from sortinterp.probes.agents import observations as metrics
from sortinterp.probes.agents.trajectories import episode_ends
from sortinterp.probes.hooks import probed_agent, read
from sortinterp.probes.inputs import Starts, as_tuples, unsorted_starts
from sortinterp.probes.tables import share_text
from sortinterp.tasks.permutations import descents, inversions, is_sorted, lexicographic_index, swapped

if TYPE_CHECKING:
    import pandas as pd

Ranks = Int[np.ndarray, "batch length"]
Choose = Callable[[Ranks], Int[np.ndarray, " batch"]]


class Loop(NamedTuple):
    """A cycle of states, from its lexicographically first. `actions[i]` is the swap made in `states[i]`."""

    states: tuple[tuple[int, ...], ...]
    actions: tuple[int, ...]


def find_loops(choose: Choose, ends: Ranks) -> tuple[list[Loop], Int[np.ndarray, " batch"]]:
    """The loops that the states `ends` lead to, the most often met first, and each state's loop; -1 if it sorts."""
    keys = _keys(ends)
    distinct = list(dict.fromkeys(keys))
    moves = _moves(choose, distinct)
    loops: list[Loop] = []
    number_of = {bytes(range(ends.shape[1])): -1}
    for key in distinct:
        path: dict[bytes, int] = {}
        while key not in number_of and key not in path:
            path[key], key = len(path), moves[key][1]
        if key in path:
            cycle = list(path)[path[key] :]
            first = cycle.index(min(cycle))
            cycle = cycle[first:] + cycle[:first]
            number_of[key] = len(loops)
            loops.append(Loop(tuple(map(tuple, cycle)), tuple(moves[state][0] for state in cycle)))
        number_of |= dict.fromkeys(path, number_of[key])
    numbers = np.array([number_of[key] for key in keys])
    counts = np.bincount(numbers + 1, minlength=len(loops) + 1)[1:].tolist()
    order = sorted(range(len(loops)), key=lambda number: (-counts[number], loops[number].states[0]))
    return [loops[number] for number in order], np.append(np.argsort(order), -1)[numbers]


def _keys(states: Ranks) -> list[bytes]:
    """Each state as bytes, which hash quickly and sort as the states do."""
    return states.astype(np.uint8, order="C").view(f"V{states.shape[1]}").ravel().tolist()


def _moves(choose: Choose, keys: list[bytes]) -> dict[bytes, tuple[int, bytes]]:
    """The action and the next state of every unsorted state that can be reached from `keys`."""
    moves: dict[bytes, tuple[int, bytes]] = {}
    while keys:
        states = np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1).astype(np.int64)
        states = states[~is_sorted(states)]
        if len(states) == 0:
            break
        actions = choose(states)
        reached = _keys(swapped(states, actions))
        moves |= zip(_keys(states), zip(actions.tolist(), reached, strict=True), strict=True)
        keys = [key for key in dict.fromkeys(reached) if key not in moves]
    return moves


@dataclass(frozen=True, eq=False, repr=False)
class Failures:
    """An agent's wrong swaps and loops. A mean over no errors or no loops is NaN.

    Attributes:
        n_inputs: The number of inputs tried.
        exhaustive: Whether those were all the unsorted permutations.
        wrong: The number of inputs on which the chosen pair is in order.
        n_loops: The number of loops found.
        looping_share: The share of starts that end in a loop.
        mean_loop_length: The mean number of states in a loop.
        longest_loop: The most states in a loop; 0 if there is none.
        largest_gap_share: The share of wrong swaps made at the largest attention gap of the best-ordered head.
        largest_gap_null: That share for a wrong swap chosen at random on the same inputs.
        errors: A row for each wrong input: `input`, `sequence`, `inversions`, `action`, `at_largest_gap` (a fraction
            where gaps tie) and the `loop` that it ends in, which is null if the agent still sorts it.
        loops: A row for each `loop`: its `length`, the number and `share` of `starts` that it catches, and its
            `states`, as ranks, and `actions`. The loop that catches most is first.
        loop_lengths: For each `length`, the number of `loops` and the `starts` that they catch.
        by_position: For each swap `position`, how often it is `chosen`, how often that is `wrong`, and `error_rate`.
        by_inversions: For each number of `inversions`, the `inputs` that have it, the `wrong`, and `error_rate`.
    """

    n_inputs: int
    exhaustive: bool
    wrong: int
    n_loops: int
    looping_share: float
    mean_loop_length: float
    longest_loop: int
    largest_gap_share: float
    largest_gap_null: float
    errors: pd.DataFrame
    loops: pd.DataFrame
    loop_lengths: pd.DataFrame
    by_position: pd.DataFrame
    by_inversions: pd.DataFrame

    def to_dict(self) -> dict[str, Any]:
        """The single numbers as flat JSON values, with None for NaN."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: None if math.isnan(v) else v for name, v in values.items() if isinstance(v, int | float)}

    def __repr__(self) -> str:
        lines = [f"Wrong on {self.wrong:,} of {'all ' * self.exhaustive}{self.n_inputs:,} inputs"]
        if self.wrong:
            lines.append(
                f"  wrong swaps at the largest gap: {share_text(self.largest_gap_share)} "
                f"(a random wrong swap: {share_text(self.largest_gap_null)})"
            )
        if self.n_loops:
            lines.append(f"  loops: {self.n_loops:,}, of up to {self.longest_loop} states")
            lines.append(f"  starts that end in one: {self.loops.starts.sum():,}")
        return "\n".join([*lines, "  see .errors, .loops, .loop_lengths, .by_position and .by_inversions"])


def failures(agent: Any, inputs: Any = None) -> Failures:
    """Find the inputs on which an agent swaps a pair that is in order, and the loops that keep it from sorting.

    Args:
        agent: An agent, or a `HookedTransformer` of the shape of one.
        inputs: As in `evaluate`.

    Example:
        >>> agent = si.reference_agent(length=3)
        >>> with si.intervene(agent, site="pattern", positions=[2], values=[1, 0, 0]):  # always swap the first pair
        ...     found = si.failures(agent)
        >>> found.errors.sequence.tolist(), found.loops.states[0]
        ([(0, 2, 1), (1, 2, 0)], ((0, 2, 1), (2, 0, 1)))
    """
    import pandas as pd

    subject = probed_agent(agent)
    starts = unsorted_starts(subject, inputs)
    count = len(starts.ranks)
    actions, raw_order = _choices(subject, starts.ranks)
    wrong = ~metrics.is_correct(starts.ranks, actions)
    at_largest_gap, null = _largest_gap_credits(subject, starts.ranks[wrong], actions[wrong], raw_order)
    loops, caught_by = _loops(subject, starts, actions)
    loop_table, disorder = _loop_table(loops, caught_by), inversions(starts.ranks)
    errors = {
        "input": starts.numbers[wrong],
        "sequence": pd.Series(as_tuples(starts.values[wrong]), dtype=object),
        "inversions": disorder[wrong],
        "action": actions[wrong],
        "at_largest_gap": at_largest_gap,
        "loop": pd.arrays.IntegerArray(caught_by[wrong], mask=caught_by[wrong] < 0),
    }
    by_length = loop_table.groupby("length", as_index=False)
    return Failures(
        n_inputs=count,
        exhaustive=starts.exhaustive,
        wrong=int(wrong.sum()),
        n_loops=len(loops),
        looping_share=float((caught_by >= 0).mean()),
        mean_loop_length=float(loop_table.length.mean()),
        longest_loop=max((len(loop.states) for loop in loops), default=0),
        largest_gap_share=float(at_largest_gap.mean()) if wrong.any() else math.nan,
        largest_gap_null=float(null.mean()) if wrong.any() else math.nan,
        errors=pd.DataFrame(errors),
        loops=loop_table,
        loop_lengths=by_length.agg(loops=("loop", "size"), starts=("starts", "sum")),
        by_position=_error_rates("position", "chosen", actions, wrong, np.arange(subject.length - 1)),
        by_inversions=_error_rates("inversions", "inputs", disorder, wrong, np.flatnonzero(np.bincount(disorder))),
    )


def _choices(agent: Agent, ranks: Ranks) -> tuple[Int[np.ndarray, " batch"], Float[np.ndarray, " head"]]:
    """The greedy actions, and each head's `raw_order`."""
    actions, totals = [], []
    for rows, logits, scores, _ in read(agent, agent.adapter.tokens(ranks)):
        actions.append(logits.argmax(axis=1))
        totals.append(metrics.order_agreement(ranks[rows], scores[..., -agent.length :]).sum(axis=1))
    return np.concatenate(actions), np.sum(totals, axis=0) / len(ranks)


def _largest_gap_credits(
    agent: Agent, ranks: Ranks, actions: Int[np.ndarray, " batch"], raw_order: Float[np.ndarray, " head"]
) -> Float[np.ndarray, "2 batch"]:
    """The top-1 credit of each wrong action, and that of a random wrong action."""
    head = metrics.best_head(raw_order)
    side = int(metrics.orientation(raw_order[head]) < 0)
    result = np.empty((2, len(ranks)))
    for rows, _, _, pattern in read(agent, agent.adapter.tokens(ranks)):
        credits = metrics.gap_credits(pattern[:, [head], -agent.length :], actions[rows], ~descents(ranks[rows]))
        result[:, rows] = credits[side, ::2, 0]
    return result


def _loops(agent: Agent, starts: Starts, actions: Int[np.ndarray, " batch"]) -> tuple[list[Loop], np.ndarray]:
    ends = episode_ends(agent, starts, actions)
    if starts.exhaustive:
        return find_loops(lambda states: actions[lexicographic_index(states) - 1], ends)
    policy = agent.policy()
    return find_loops(lambda states: policy(states).argmax(axis=1), ends)


def _loop_table(loops: list[Loop], caught_by: Int[np.ndarray, " batch"]) -> pd.DataFrame:
    import pandas as pd

    caught = np.bincount(caught_by[caught_by >= 0], minlength=len(loops))
    return pd.DataFrame(
        {
            "loop": np.arange(len(loops)),
            "length": np.array([len(loop.states) for loop in loops], np.int64),
            "starts": caught,
            "share": caught / len(caught_by),
            "states": pd.Series([loop.states for loop in loops], dtype=object),
            "actions": pd.Series([loop.actions for loop in loops], dtype=object),
        }
    )


def _error_rates(
    name: str, counted: str, groups: Int[np.ndarray, " batch"], wrong: Bool[np.ndarray, " batch"], shown: np.ndarray
) -> pd.DataFrame:
    """For each of the groups `shown`, its size and its errors."""
    import pandas as pd

    sizes, errors = (np.bincount(each, minlength=shown[-1] + 1)[shown] for each in (groups, groups[wrong]))
    table = pd.DataFrame({name: shown, counted: sizes, "wrong": errors})
    return table.assign(error_rate=table["wrong"] / table[counted])
