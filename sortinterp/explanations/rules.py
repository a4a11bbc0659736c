"""The descriptions of an agent, from a named rule to its votes, each written as Python that runs alone."""

import math
import pprint
import textwrap
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sortinterp import checks
from sortinterp.explanations.fitting import Linear, Weighted, moved_positions
from sortinterp.explanations.playing import Rule
from sortinterp.models.folding import Folded
from sortinterp.tasks.swap import SwapTask

MAX_SEARCHED_LENGTH = 8  # beyond it, a search of every sequence in plain Python takes seconds at each start
VOTES = "votes"
_FITTED = ("weighted rule", "local", "linear", "linear by last item")


class Description(NamedTuple):
    """A policy: its name, how many fitted numbers it holds, what it does in words that follow "it", and its source.

    A user's rule has a `function` in place of source. A description that was fitted keeps its `fit`.
    """

    name: str
    numbers: int
    words: str
    source: str = ""
    fit: Linear | Weighted | None = None
    function: Rule | None = None


_AS_ADJACENT_SWAPS = {
    "first": "swaps the leftmost neighbours that are out of order, as insertion sort does",
    "last": "swaps the rightmost neighbours that are out of order",
    "greatest left item": "moves the greatest misplaced item one step to the right",
    "least right item": "moves the least misplaced item one step to the left",
    "greatest difference": "swaps the neighbours with the largest drop",
    "least difference": "swaps the neighbours with the smallest drop",
}

# For any swaps: what each does, which misplaced position i it takes, and the position j that it swaps with.
_TEXTBOOK = {
    "selection sort by least": ("swaps the least misplaced item into its place", "min", "x.index(i)"),
    "selection sort by greatest": ("swaps the greatest misplaced item into its place", "max", "x.index(i)"),
    "cycle sort": ("swaps the leftmost misplaced item into its place", "min", "x[i]"),
}


_CORRECT_MOVES = {
    "inversions": '''
def correct_moves(x):
    """A swap is correct if its two items are out of order."""
    return [a for a in range(len(x) - 1) if x[a] > x[a + 1]]
''',
    "cycles": '''
def correct_moves(x):
    """A swap is correct if its two positions lie on one cycle of x."""
    cycle = {}
    for start in range(len(x)):
        position = start
        while position not in cycle:
            cycle[position], position = start, x[position]
    return [a for a in range(len(LEFT)) if cycle[LEFT[a]] == cycle[RIGHT[a]]]
''',
    "table": '''
queue = [tuple(range(len(MOVES[0])))]
DISTANCE = {queue[0]: 0}  # the fewest moves that sort each sequence, found backwards from the sorted one
UNDO = [[move.index(position) for position in queue[0]] for move in MOVES]
for state in queue:
    for undo in UNDO:
        earlier = tuple([state[position] for position in undo])
        if earlier not in DISTANCE:
            DISTANCE[earlier] = DISTANCE[state] + 1
            queue.append(earlier)


def correct_moves(x):
    """Move a turns x into [x[i] for i in MOVES[a]], and is correct if that is nearer to sorted."""
    return [a for a, move in enumerate(MOVES) if DISTANCE[tuple(x[i] for i in move)] < DISTANCE[tuple(x)]]
''',
}

_TRUSTED = '''
def trusted(seen):
    """The order of the tokens as they are seen. A blank counts as being in its place, and ties keep their order."""
    values = [position if token == len(seen) else token for position, token in enumerate(seen)]
    order = sorted(range(len(seen)), key=values.__getitem__)
    return [order.index(position) for position in range(len(seen))]
'''

_WEIGHTED_SUMS = "scores = [sum([k * row[a] for k, row in zip(keys, READOUT)]) + bias for a, bias in enumerate({})]"


def can_name_correct_moves(task: SwapTask) -> bool:
    return task.distance_rule != "table" or task.length <= MAX_SEARCHED_LENGTH


def named_rules(task: SwapTask) -> list[Description]:
    """The rules that always make a correct move, and hold no fitted number."""
    if not can_name_correct_moves(task):
        return []
    (left, right), move = _items(task), _correct_move(task)
    rules = {"first": (f"takes the first {move}", "min", ""), "last": (f"takes the last {move}", "max", "")}
    measures = {"left item": left, "right item": right, "difference": f"{left} - {right}"}
    for word, pick in [("greatest", "max"), ("least", "min")]:
        for measure, key in measures.items():
            words = f"takes the {move} with the {word} {measure}"
            rules[f"{word} {measure}"] = (words, pick, f"key=lambda a: {key}, ")
    plainer = _AS_ADJACENT_SWAPS if task.moves == "adjacent" else {}
    among_correct = [
        _among_correct(task, name, plainer.get(name, words), {}, pick, key)
        for name, (words, pick, key) in rules.items()
    ]
    textbook = [_textbook_rule(task, name) for name in _TEXTBOOK] if task.moves == "any" else []
    return textbook + among_correct


def _textbook_rule(task: SwapTask, name: str) -> Description:
    does, pick, partner = _TEXTBOOK[name]
    body = [
        f"i = {pick}([i for i, item in enumerate(x) if item != i], default=0)",
        f"j = {partner}",
        "return list(zip(LEFT, RIGHT)).index((min(i, j), max(i, j))) if i != j else 0",
    ]
    words = f"{does}, which is {name}"
    return Description(name, 0, words, _trusting_module(task, words, {}, [], body))


def users_rules(task: SwapTask, given: Any) -> list[Description]:
    """The user's functions from a sequence to an action, each of which is checked as it is called."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and callable(given[name]) for name in given):
        raise TypeError(f"rules must give a function for each name, as in {{'my rule': fn}}, but got {given!r}.")
    if taken := given.keys() & {*_FITTED, VOTES, *(rule.name for rule in named_rules(task))}:
        raise ValueError(f"{min(taken)!r} already names a description. Give your rule another name.")

    def checked(name: str, sequence: list[int]) -> int:
        try:
            action = given[name](list(sequence))
        except Exception as error:
            error.add_note(f"This came from the rule {name!r}, on the sequence {sequence}.")
            raise
        return checks.whole(f"the action of the rule {name!r} for {sequence}", action, 0, task.n_actions - 1)

    return [Description(name, 0, f"follows your rule {name!r}", function=partial(checked, name)) for name in given]


def weighted_rule(task: SwapTask, fit: Weighted) -> Description:
    left, right = _items(task)
    words = f"takes the {_correct_move(task)} with the greatest sum of scores for the move and its two items"
    tables = {"LEFT_SCORE": fit.left, "RIGHT_SCORE": fit.right, "BIAS": fit.bias}
    key = f"key=lambda a: LEFT_SCORE[{left}] + RIGHT_SCORE[{right}] + BIAS[a], "
    return _among_correct(task, "weighted rule", words, tables, "max", key)._replace(fit=fit)


def local(task: SwapTask, fit: Linear) -> Description:
    (left, right), (first, last), actions = _items(task), moved_positions(task).T, np.arange(task.n_actions)
    weights = fit.readout[first, actions], np.where(first == last, 0, -fit.readout[last, actions])
    tables = {"KEY": fit.key[0], "LEFT_WEIGHT": weights[0], "RIGHT_WEIGHT": weights[1], "BIAS": fit.bias[0]}
    words = "replaces each item by a fitted number, and takes the move whose two numbers differ most, once weighted"
    score = f"LEFT_WEIGHT[a] * KEY[{left}] - RIGHT_WEIGHT[a] * KEY[{right}] + BIAS[a]"
    body = [f"scores = [{score} for a in range({task.n_actions})]"]
    return _by_score(task, "local", words, tables, body, fit)


def linear(task: SwapTask, fit: Linear) -> Description:
    tables = {"KEY": fit.key[0], "READOUT": fit.readout, "BIAS": fit.bias[0]}
    words = "replaces each item by a fitted number, and scores each move by a weighted sum of these numbers"
    body = ["keys = [KEY[item] for item in x]", _WEIGHTED_SUMS.format("BIAS")]
    return _by_score(task, "linear", words, tables, body, fit)


def linear_by_last_item(task: SwapTask, fit: Linear) -> Description:
    tables = {"KEY": fit.key, "READOUT": fit.readout, "BIAS": fit.bias}
    words = "replaces each item by a number that also depends on the last item, and scores moves by weighted sums"
    body = ["keys = [KEY[x[-1]][item] for item in x]", _WEIGHTED_SUMS.format("BIAS[x[-1]]")]
    return _by_score(task, "linear by last item", words, tables, body, fit)


def exact_votes(task: SwapTask, folded: Folded) -> Description:
    """The votes, computed from the folded tables, which hold the same in far fewer numbers."""
    tokens, qk, ov = folded.n_tokens, folded.qk[0], folded.ov[0]
    tables = {"QK_TOKEN": qk[:, :tokens], "QK_POSITION": qk[:, tokens:], "DIRECT": folded.direct}
    tables |= {"OV_TOKEN": ov[:tokens], "OV_POSITION": ov[tokens:]}
    words = "lets each item vote for each move by its value, its position and the last item, and adds up the votes"
    body = [
        "scores = [QK_TOKEN[x[-1]][item] + QK_POSITION[x[-1]][j] for j, item in enumerate(x)]",
        f"weights = [{math.e!r} ** (score - max(scores)) for score in scores]",
        "votes = [",
        "    [weight * (d + t + p) for d, t, p in zip(DIRECT[x[-1]], OV_TOKEN[item], OV_POSITION[j])]",
        "    for j, (item, weight) in enumerate(zip(x, weights))",
        "]",
        "totals = [sum(for_one_move) for for_one_move in zip(*votes)]",
        "return totals.index(max(totals))",
    ]
    constants = {name: table.tolist() for name, table in tables.items()}
    return Description(VOTES, _count(tables), words, _module(task, words, constants, [], body))


def _items(task: SwapTask) -> tuple[str, str]:
    """The code for the left and the right item of move `a`."""
    return ("x[a]", "x[a + 1]") if task.distance_rule == "inversions" else ("x[LEFT[a]]", "x[RIGHT[a]]")


def _correct_move(task: SwapTask) -> str:
    return "seemingly correct move" if task.is_noisy else "correct move"


def _actions(task: SwapTask) -> tuple[str, dict[str, Any]]:
    """What action `a` does, in words, and the constants that those words and `_items` read."""
    if task.distance_rule == "inversions":
        return "swaps the items at positions a and a + 1", {}
    first, last = moved_positions(task).T.tolist()
    constants = {"LEFT": first, "RIGHT": last}
    if task.distance_rule == "table":
        constants["MOVES"] = task.table.tolist()
    if task.swaps is not None:
        return "swaps the items at positions LEFT[a] and RIGHT[a]", constants
    if task.moves == "prefix":
        return "reverses the first a + 2 items", constants
    return "turns x into [x[i] for i in MOVES[a]]", constants


def _among_correct(
    task: SwapTask, name: str, words: str, tables: dict[str, np.ndarray], pick: str, key: str
) -> Description:
    helpers, body = [_CORRECT_MOVES[task.distance_rule]], [f"return {pick}(correct_moves(x), {key}default=0)"]
    return Description(name, _count(tables), words, _trusting_module(task, words, _rounded(tables), helpers, body))


def _by_score(
    task: SwapTask, name: str, words: str, tables: dict[str, np.ndarray], scoring: list[str], fit: Linear
) -> Description:
    body = [*scoring, "return scores.index(max(scores))"]
    return Description(name, _count(tables), words, _module(task, words, _rounded(tables), [], body), fit)


def _count(tables: dict[str, np.ndarray]) -> int:
    return sum(table.size for table in tables.values())


def _rounded(tables: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: (table.round(3) + 0.0).tolist() for name, table in tables.items()}


def _trusting_module(task: SwapTask, words: str, constants: dict[str, Any], helpers: list[str], body: list[str]) -> str:
    """The source of a rule that needs a permutation. On a noisy task, it takes what it sees for one."""
    if task.is_noisy:
        helpers, body = [*helpers, _TRUSTED], ["x = trusted(x)", *body]
    return _module(task, words, constants, helpers, body)


def _module(task: SwapTask, words: str, constants: dict[str, Any], helpers: list[str], body: list[str]) -> str:
    action, positions = _actions(task)
    heading = textwrap.fill(
        f"A policy for {task.describe()}. It {words}.", 100, initial_indent="# ", subsequent_indent="# "
    )
    assignments = [
        f"{name} = " + pprint.pformat(value, width=100, compact=True).replace("\n", "\n" + " " * (len(name) + 3))
        for name, value in (positions | constants).items()
    ]
    reads = (
        f"{task.length} tokens from 0 to {task.n_tokens - 1}" if task.is_noisy else f"the items 0 to {task.length - 1}"
    )
    docstring = f'"""The action a for a sequence of {reads}. It {action}."""'
    run = ["def run(sequence):", docstring, "x = list(sequence)", *body]
    function = "\n".join([run[0], *(f"    {line}".rstrip() for line in run[1:])])
    return "\n\n\n".join(["\n".join([heading, *assignments]), *map(str.strip, helpers), function]) + "\n"
