"""Exact functions as ReLU neurons: look-up tables on one-hot variables, and steps on numbers."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from sortinterp.rasp.compiler.plan import MAX_PARAMETERS, CompileError, Neurons, Variable, check_size
from sortinterp.rasp.values import Value, as_numbers

UNDEFINED = object()  # the result of a function that raised; the check refuses the program if an input gets there


def encoded(variable: Variable, values: Sequence[Value]) -> Float[np.ndarray, "value dimension"]:
    """What the variable's dimensions hold for each of the values: zeros for one that it cannot hold."""
    if variable.numerical:
        return np.nan_to_num(as_numbers(values))[:, None]
    places = {value: place for place, value in enumerate(variable.known_values)}
    rows = np.zeros((len(values), len(places)), np.float32)
    for row, value in enumerate(values):
        if value in places:
            rows[row, places[value]] = 1
    return rows


def as_number(variable: Variable) -> Float[np.ndarray, "dimension 1"]:
    """The weights that read a variable as one number, whichever way it is held."""
    return np.ones((1, 1)) if variable.numerical else np.nan_to_num(as_numbers(variable.known_values))[:, None]


def check_weights_size(output: Variable, units: int, input_width: int) -> None:
    """Refuse, before its tables are made, a part whose neurons or head dimensions alone would pass the limit."""
    check_size(f"the weights of {output.name!r}", 2 * units * (input_width + output.width), MAX_PARAMETERS)


def _groups(results: Sequence[Value]) -> dict[Value, list[int]]:
    """The places at which each result occurs."""
    groups: dict[Value, list[int]] = {}
    for place, result in enumerate(results):
        if result is not UNDEFINED:
            groups.setdefault(result, []).append(place)
    return groups


def _indicators(width: int, groups: Sequence[Sequence[int]]) -> Float[np.ndarray, "dimension neuron"]:
    weights = np.zeros((width, len(groups)), np.float32)
    for neuron, places in enumerate(groups):
        weights[places, neuron] = 1
    return weights


def look_up(output: Variable, source: Variable, results: Sequence[Value]) -> Neurons:
    """A neuron for each result, which fires when `source` has any value that gives it."""
    groups = _groups(results)
    check_weights_size(output, len(groups), source.width)
    reads = _indicators(source.width, list(groups.values()))
    return Neurons(output, [(source, reads)], np.zeros(len(groups)), encoded(output, list(groups)))


def look_up_pair(output: Variable, first: Variable, second: Variable, results: Sequence[Sequence[Value]]) -> Neurons:
    """For each value of `first`, a neuron for each result: relu(x + y - 1) is x and y."""
    cells = [(row, *group) for row, each in enumerate(results) for group in _groups(each).items()]
    check_weights_size(output, len(cells), first.width + second.width)
    reads = [
        (first, _indicators(first.width, [[row] for row, _, _ in cells])),
        (second, _indicators(second.width, [places for _, _, places in cells])),
    ]
    return Neurons(output, reads, -np.ones(len(cells)), encoded(output, [result for _, result, _ in cells]))


def weighted_sum(output: Variable, terms: Sequence[tuple[Variable, float]]) -> Neurons:
    """A linear combination z, as relu(z) - relu(-z)."""
    signs = np.array([1.0, -1.0])
    reads = [(variable, factor * as_number(variable) * signs) for variable, factor in terms]
    return Neurons(output, reads, np.zeros(2), signs[:, None])


def staircase(output: Variable, source: Variable, levels: Sequence[float], results: Sequence[Value]) -> Neurons:
    """The function that is `results[i]` when the number `source` is `levels[i]`, and flat around each level.

    A step is relu(z) - relu(z - 1). Its slope is a power of two and its offset whole, so that floating point loses
    nothing in the subtraction however steep the step is.
    """
    order = [place for place in np.argsort(levels) if results[place] is not UNDEFINED]
    check_weights_size(output, 2 * output.width, 1)
    ascending = np.array(levels, float)[order]
    heights = encoded(output, [results[place] for place in order])
    rises = np.diff(heights, axis=0)
    steps = np.flatnonzero(rises.any(axis=1))
    low, high = ascending[steps], ascending[steps + 1]
    if (close := high - low < 1e-11 * np.abs(ascending).max()).any():
        raise CompileError(
            f"{output.name!r} has to tell {float(low[close][0])!r} from {float(high[close][0])!r} in {source.name!r}, "
            "which is too fine for floating point. Round that operation's values, or make it categorical."
        )
    slopes = 2.0 ** np.ceil(np.log2(4 / (high - low)))
    offsets = -np.floor(slopes * (low + high) / 2)
    reads = np.concatenate([[0], np.repeat(slopes, 2)])[None]
    bias = np.concatenate([[1], np.column_stack([offsets, offsets - 1]).ravel()])
    pairs = np.stack([rises[steps], -rises[steps]], axis=1).reshape(-1, output.width)
    return Neurons(output, [(source, reads)], bias, np.vstack([heights[:1], pairs]))
