"""Inferring the values that each operation can take. A set may hold values that never occur, but misses none."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from sortinterp.rasp.compiler.neurons import UNDEFINED
from sortinterp.rasp.compiler.plan import MAX_TABLE, MAX_VALUES, Match, Variable, check_size
from sortinterp.rasp.language import Aggregate, LinearSequenceMap, RASPExpr, Select, Value
from sortinterp.rasp.values import ROUNDING, apply, as_numbers, in_order, tidy


class Widths(NamedTuple):
    """Bounds on the number of positions that a row of a selector selects."""

    least: int
    most: int


def is_linear(step: RASPExpr) -> bool:
    """Whether the weights compute the step without knowing which values its inputs take."""
    return isinstance(step, LinearSequenceMap | Aggregate) and step.is_numerical


def needing_values(steps: list[RASPExpr]) -> set[int]:
    """The `id` of each step whose values must be listed. Means can take too many values to list them all unasked."""
    needed: set[int] = set()
    for step in reversed(steps):
        if id(step) in needed or not is_linear(step):
            needed.update(id(child) for child in step.children)
    return needed


def results_of(name: str, function: Callable[..., Value], inputs: Sequence[Variable], numerical: bool) -> list[Value]:
    """`function` of every combination of the inputs' values, the last input varying fastest."""
    sets = [variable.known_values for variable in inputs]
    check_size(f"the combinations of values that {name!r} reads", int(np.prod([len(s) for s in sets])), MAX_TABLE)
    results = []
    for arguments in itertools.product(*sets):
        try:
            results.append(apply(function, arguments, numerical=numerical))
        except Exception:  # the combination may never occur; if the check meets it, the interpreter reports why
            results.append(UNDEFINED)
    return results


def value_set(name: str, results: Sequence[Value]) -> tuple[Value, ...]:
    values = set(results) - {UNDEFINED}
    check_size(f"the values of {name!r}", len(values), MAX_VALUES)
    return in_order(result for result in results if result is not UNDEFINED)


def select_table(name: str, step: Select, keys: Variable, queries: Variable) -> Bool[np.ndarray, "query key"]:
    check_size(f"the pairs of values that {name!r} compares", keys.width * queries.width, MAX_TABLE)

    def holds(key: Value, query: Value) -> bool:
        try:
            return key is not None and query is not None and bool(step.test(key, query))
        except Exception:  # as in `results_of`
            return False

    return np.array([[holds(key, query) for key in keys.known_values] for query in queries.known_values], bool)


def widths(matches: Sequence[Match], indices: Variable) -> Widths:
    """What follows from whether a position selects itself, and from the conditions on positions alone."""
    on_itself = [np.diag(match.table) if match.keys is match.queries else match.table for match in matches]
    most = indices.width - any(not table.any() for table in on_itself)
    for match in matches:
        if match.keys is indices:
            most = min(most, int(match.table.sum(axis=1).max()))
    least = int(all(table.all() for table in on_itself))
    return Widths(least, max(least, most))


def means(name: str, values: Sequence[Value], most: int) -> list[float]:
    """Every mean of one to `most` of the values, with repeats."""
    numbers = as_numbers(values)
    numbers = numbers[~np.isnan(numbers)]
    sums, found = np.zeros(1), set[float]()
    scale = float(np.abs(numbers).max(initial=0)) or 1.0
    for count in range(1, most + 1):
        check_size(f"the sums that {name!r} can reach", len(sums) * len(numbers), MAX_TABLE)
        sums = (sums[:, None] + numbers).ravel()
        sums[np.abs(sums) <= ROUNDING * scale] = 0
        sums = sums[np.unique(np.round(sums / scale, 12), return_index=True)[1]]
        check_size(f"the values of {name!r}", max(len(found), len(sums)), MAX_VALUES)
        found.update(map(tidy, (sums / count).tolist()))
    return sorted(found)
