"""Where an agent goes wrong, and the loops that it then falls into."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sortinterp.lazy import pd
from sortinterp.models.agent import Agent
from sortinterp.probes.agents import observations as attention
from sortinterp.probes.agents.trajectories import Actions, Choose, greedy, is_correct, play
from sortinterp.probes.hooks import read
from sortinterp.probes.inputs import Starts, input_columns, unsorted_starts
from sortinterp.probes.tables import long_table, stacked
from sortinterp.result import Result, counted, percent, tried_inputs
from sortinterp.tasks.permutations import is_sorted, lexicographic_index
from sortinterp.tasks.swap import States, SwapTask


class Loop(NamedTuple):
    """A cycle of states, from its lexicographically first. `actions[i]` is the move made in `states[i]`."""

    states: tuple[tuple[int, ...], ...]
    actions: tuple[int, ...]


def find_loops(task: SwapTask, choose: Choose, ends: States) -> tuple[list[Loop], Int[np.ndarray, " batch"]]:
    """The loops that the states `ends` lead to, the most often met first, and each state's loop; -1 if it sorts."""
    keys = _keys(ends)
    distinct = list(dict.fromkeys(keys))
    moves = _moves(task, choose, distinct)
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


def _keys(states: States) -> list[bytes]:
    """Each state as bytes, which hash quickly and sort as the states do."""
    return states.astype(np.uint8, order="C").view(f"V{states.shape[1]}").ravel().tolist()


def _moves(task: SwapTask, choose: Choose, keys: list[bytes]) -> dict[bytes, tuple[int, bytes]]:
    """The action and the next state of every unsorted state that can be reached from `keys`."""
    moves: dict[bytes, tuple[int, bytes]] = {}
    while keys:
        states = np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1).astype(np.int64)
        states = states[~is_sorted(states)]
        if len(states) == 0:
            break
        actions = choose(states)
        reached = _keys(task.apply(states, actions))
        moves |= zip(_keys(states), zip(actions.tolist(), reached, strict=True), strict=True)
        keys = [key for key in dict.fromkeys(reached) if key not in moves]
    return moves


@dataclass(frozen=True, eq=False, repr=False)
class Failures(Result):
    """An agent's wrong moves and loops. A mean over no errors or no loops is NaN.

    On a noisy task, chance ends any loop, so none is looked for: the loop tables are empty, their counts None, and
    their shares NaN. The gaps are NaN unless every move is a swap and the agent has attention.

    Attributes:
        n_inputs: The number of inputs tried.
        exhaustive: Whether those were all the inputs that the agent can meet.
        wrong: The number of inputs on which the chosen move does not lower the distance.
        n_loops: The number of loops found.
        looping_share: The share of starts that end in a loop.
        mean_loop_length: The mean number of states in a loop.
        longest_loop: The most states in a loop; 0 if there is none.
        largest_gap_share: The share of wrong swaps made at the largest attention gap of the best-ordered head.
        largest_gap_null: That share for a wrong swap chosen at random on the same inputs.
        errors: A row for each wrong input: `input`, `sequence`, on a noisy task its `observation`, `inversions`,
            `distance`, `action`, `at_largest_gap` (a fraction where gaps tie) and the `loop` that it ends in, which is
            missing if it ends in none.
        loops: A row for each `loop`: its `length`, the number and `share` of `starts` that it catches, and its
            `states`, as ranks, and `actions`. The loop that catches most is first.
        loop_lengths: For each `length`, the number of `loops` and the `starts` that they catch.
        by_position: With adjacent swaps, `by_move` by the `position` of the left item; with other moves, None.
        by_inversions: For each number of `inversions`, the `inputs` that have it, the `wrong`, and `error_rate`.
        by_move: For each `action`, its name as `move`, how often it is `chosen`, the `wrong`, and `error_rate`.
        by_distance: As `by_inversions`, for each `distance`: the fewest moves that sort an input.
    """

    n_inputs: int
    exhaustive: bool
    wrong: int
    n_loops: int | None
    looping_share: float
    mean_loop_length: float
    longest_loop: int | None
    largest_gap_share: float
    largest_gap_null: float
    errors: pd.DataFrame
    loops: pd.DataFrame
    loop_lengths: pd.DataFrame
    by_position: pd.DataFrame | None
    by_inversions: pd.DataFrame
    by_move: pd.DataFrame
    by_distance: pd.DataFrame

    def to_dict(self) -> dict[str, Any]:
        """The single numbers as flat JSON values, with None for NaN."""
        names = [field.name for field in dataclasses.fields(self)]
        values = {name: getattr(self, name) for name in names[: names.index("errors")]}
        return {name: None if value is None or math.isnan(value) else value for name, value in values.items()}

    def to_frame(self) -> pd.DataFrame:
        """A number a row: `by`, `group`, `metric` and `value`.

        `by` is `"all"` for the totals. Otherwise it says what `group` numbers: an `"action"`, a `"distance"`, a
        `"loop"` or a wrong `"input"`.
        """
        tables = {"all": pd.DataFrame([{"all": None, **self.to_dict()}], dtype=float), "action": self.by_move}
        tables |= {"distance": self.by_distance, "loop": self.loops, "input": self.errors}
        numbers = {by: table.select_dtypes("number").rename(columns={by: "group"}) for by, table in tables.items()}
        return stacked("by", {by: long_table(["group"], table) for by, table in numbers.items()})

    def _sentences(self) -> list[str]:
        words = [f"Wrong on {self.wrong:,} of {tried_inputs(self.n_inputs, self.exhaustive)}."]
        if not math.isnan(self.largest_gap_share):
            share, null = percent(self.largest_gap_share), percent(self.largest_gap_null)
            words.append(
                f"{share} of the wrong swaps are at the largest gap in attention, against {null} of random wrong swaps."
            )
        if self.n_loops is None:
            words.append("Loops are not looked for, since on a noisy task chance ends them.")
        elif self.n_loops:
            loops = f"{counted(self.n_loops, 'loop')} of up to {self.longest_loop} moves"
            words.append(f"It never sorts {percent(self.looping_share)} of inputs, which lead into {loops}.")
        return [*words, "See .errors, .loops, .loop_lengths, .by_move and .by_distance."]


def agent_failures(agent: Agent, inputs: Any = None) -> Failures:
    """Find the inputs on which an agent makes a wrong move, and the loops that keep it from sorting."""
    task, starts = agent.swap_task, unsorted_starts(agent, inputs)
    actions = greedy(agent)(starts.observations)
    wrong = ~is_correct(task, starts.ranks, actions)
    at_largest_gap, null = _largest_gap_credits(agent, starts, actions, wrong)
    loops, caught_by = _loops(agent, starts, actions)
    loop_table = _loop_table(loops, caught_by)
    errors = input_columns(task, starts, wrong) | {
        "action": actions[wrong],
        "at_largest_gap": at_largest_gap,
        "loop": pd.arrays.IntegerArray(caught_by[wrong], mask=caught_by[wrong] < 0),
    }
    by_action = _error_rates("action", "chosen", actions, wrong, np.arange(task.n_actions))
    return Failures(
        n_inputs=len(actions),
        exhaustive=starts.exhaustive,
        wrong=int(wrong.sum()),
        n_loops=None if task.is_noisy else len(loops),
        looping_share=math.nan if task.is_noisy else float((caught_by >= 0).mean()),
        mean_loop_length=float(loop_table.length.mean()),
        longest_loop=None if task.is_noisy else max((len(loop.states) for loop in loops), default=0),
        largest_gap_share=float(at_largest_gap.mean()) if wrong.any() else math.nan,
        largest_gap_null=float(null.mean()) if wrong.any() else math.nan,
        errors=pd.DataFrame(errors),
        loops=loop_table,
        loop_lengths=loop_table.groupby("length", as_index=False).agg(loops=("loop", "size"), starts=("starts", "sum")),
        by_position=by_action.rename(columns={"action": "position"}) if task.moves == "adjacent" else None,
        by_inversions=_error_rates("inversions", "inputs", SwapTask(task.length).distance(starts.ranks), wrong),
        by_move=by_action.assign(move=task.move_names)[["action", "move", "chosen", "wrong", "error_rate"]],
        by_distance=_error_rates("distance", "inputs", task.distance(starts.ranks), wrong),
    )


def _largest_gap_credits(
    agent: Agent, starts: Starts, actions: Actions, wrong: Bool[np.ndarray, " batch"]
) -> Float[np.ndarray, "2 wrong"]:
    """The top-1 credit of each wrong action, and that of a random wrong action."""
    task, result = agent.swap_task, np.full((2, wrong.sum()), np.nan)
    if task.swaps is None or not agent.has_network or not wrong.any():
        return result
    head, raw_order = attention.ordered_head(agent, observations=starts.observations)
    if math.isnan(raw_order):  # no input shows two different items, so gaps have no direction
        return result
    states, actions, side = starts.ranks[wrong], actions[wrong], int(attention.orientation(raw_order) < 0)
    for rows, _, _, pattern in read(agent, agent.adapter.lay_out(starts.observations[wrong])):
        row, is_wrong = pattern[:, [head], -agent.length :], ~task.correct(states[rows])
        result[:, rows] = attention.gap_credits(row, actions[rows], is_wrong, task.swaps)[side, ::2, 0]
    return result


def _loops(agent: Agent, starts: Starts, actions: Actions) -> tuple[list[Loop], Int[np.ndarray, " batch"]]:
    task = agent.swap_task
    if task.is_noisy:
        return [], np.full(len(actions), -1)
    choose = (lambda states: actions[lexicographic_index(states) - 1]) if starts.exhaustive else greedy(agent)
    return find_loops(task, choose, play(agent, starts, actions).states)


def _loop_table(loops: list[Loop], caught_by: Int[np.ndarray, " batch"]) -> pd.DataFrame:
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
    name: str, total: str, groups: Int[np.ndarray, " batch"], wrong: Bool[np.ndarray, " batch"], shown: Any = None
) -> pd.DataFrame:
    """For each of the groups `shown`, by default those that occur, its size and its errors."""
    shown = np.flatnonzero(np.bincount(groups)) if shown is None else shown
    sizes, errors = (np.bincount(each, minlength=shown[-1] + 1)[shown] for each in (groups, groups[wrong]))
    table = pd.DataFrame({name: shown, total: sizes, "wrong": errors})
    return table.assign(error_rate=table["wrong"] / table[total])
