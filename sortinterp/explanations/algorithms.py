"""The sorting algorithms that a sorter is tested for, each written as Python that runs alone.

Each source defines `variable(x)` and `output(x, value)`, which are the hypothesis, and `run(sequence)`.
"""

from typing import NamedTuple

from sortinterp.models.adapter import Adapter


class Algorithm(NamedTuple):
    """A way to sort.

    Attributes:
        name: Its name in the ladder.
        words: What the model does, if it runs this.
        variable: What its variable is, in words.
        source: Its Python.
        tokens: The model's tokens at which the variable is exchanged.
        dims: The most dimensions that it is sought in: enough for a one-hot code, or one for each count.
    """

    name: str
    words: str
    variable: str
    source: str
    tokens: range
    dims: int


_RUN = """

def run(sequence):
    x = list(sequence)
    return output(x, variable(x))
"""

_COUNT = '''# Count: a histogram, then running totals.
VALUES = range({vocab})


def variable(x):
    """How often each value occurs."""
    return [x.count(value) for value in VALUES]


def output(x, counts):
    """Each place gets the number of values whose running total does not reach past it."""
    totals = [counts[0]]
    for count in counts[1:]:
        totals.append(totals[-1] + count)
    return [sum(total <= place for total in totals) for place in range(len(x))]
'''

_RANK = '''# Rank: each item works out its place, and is fetched from there.


def variable(x):
    """For each item, where the copies of its value start and end in the answer."""
    return [(sum(other < item for other in x), sum(other <= item for other in x)) for item in x]


def output(x, runs):
    """Each place gets the value that claims it. None if different values claim one place."""
    claims = [{item for item, (start, end) in zip(x, runs) if start <= place < end} for place in range(len(x))]
    return [min(values) for values in claims] if all(len(values) == 1 for values in claims) else None
'''

_SUCCESSOR = '''# Successor: the least item above the last output, or that output again while copies of it remain.


def following(x, last, copies):
    return last if x.count(last) > copies else min((item for item in x if item > last), default=None)


def variable(x):
    """Before each output, the last one and how many copies of it are out."""
    states = [(-1, 0)]
    while len(states) < len(x):
        last, copies = states[-1]
        item = following(x, last, copies)
        states.append((item, copies + 1 if item == last else 1))
    return states


def output(x, states):
    """None if no item follows."""
    answer = [following(x, last, copies) for last, copies in states]
    return None if None in answer else answer
'''


def algorithms(adapter: Adapter, length: int | None = None) -> list[Algorithm]:
    """The candidates for a model, on inputs of `length` items or else of the most."""
    vocab, length, layout = len(adapter.vocab), length or adapter.max_length, adapter.layout(length)
    items, outputs = (range(layout.n_positions)[part] for part in (layout.item_positions, layout.output_positions))
    if adapter.distinct:
        rank_dims, successor_dims, when = length, vocab, ""
    else:
        rank_dims, successor_dims, when = 2 * length, vocab + length, ", once that has no copies left"
    counting = "it counts each value, and reads the answer from the running totals"
    ranking = "each item works out its place, and is fetched from there"
    candidates = [
        Algorithm("count", counting, "counts", _COUNT.format(vocab=vocab) + _RUN, outputs, vocab),
        Algorithm("rank", ranking, "ranks", _RANK + _RUN, items, rank_dims),
    ]
    if adapter.autoregressive:
        words = f"it outputs the least item above its last output{when}"
        candidates.append(Algorithm("successor", words, "last outputs", _SUCCESSOR + _RUN, outputs[1:], successor_dims))
    return candidates
