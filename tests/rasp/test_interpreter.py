import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sortinterp import rasp
from sortinterp.rasp import Aggregate, Comparison, Select, SelectorWidth, indices, tokens

BEFORE = Select(indices, indices, lambda key, query: key == query - 1)
ALL = Select(tokens, tokens, Comparison.TRUE)
numbers = st.lists(st.integers(-3, 5), min_size=1, max_size=8)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (tokens + 1, [4, 2, 3]),
        (10 - tokens, [7, 9, 8]),
        (np.int64(2) * tokens, [6, 2, 4]),
        (6 / tokens, [2, 6, 3]),
        (tokens // 2 + tokens % 2, [2, 1, 1]),
        (2**indices, [1, 2, 4]),
        (abs(-tokens), [3, 1, 2]),
        (tokens == indices, [False, True, True]),
        ((tokens > 1) & (indices != 0), [False, False, True]),
        (~((tokens <= 1) | (tokens >= 3)), [False, False, True]),
        (rasp.sop_not(indices), [True, False, False]),
        (rasp.length - indices, [3, 2, 1]),
        (rasp.Full("a"), ["a"] * 3),
        (rasp.ConstantSOp([5, 6, 7, 8], check_length=False), [5, 6, 7]),
        (rasp.LinearSequenceMap(tokens, indices, 1, -2), [3, -1, -2]),
        (Aggregate(BEFORE, tokens), [None, 3, 1]),
        (Aggregate(BEFORE, tokens) + 1 + tokens, [None, 5, 4]),
        (SelectorWidth(Select(Aggregate(BEFORE, tokens), tokens, Comparison.LT)), [1, 0, 1]),
        (Aggregate(ALL, rasp.numerical(tokens)), [2, 2, 2]),
        (SelectorWidth(rasp.selector_or(BEFORE, rasp.selector_not(ALL), simplify=False)), [0, 1, 1]),
        (SelectorWidth(rasp.selector_and(BEFORE, Select(tokens, tokens, Comparison.GEQ))), [0, 1, 0]),
        (Aggregate(rasp.ConstantSelector([[0, 0, 1], [1, 0, 0], [0, 0, 0]], False), tokens, 9), [2, 3, 9]),
    ],
)
def test_each_spelling_means_the_same_interpreted_and_compiled(program, expected):
    assert program([3, 1, 2]) == expected
    assert rasp.compile(program, [1, 2, 3], 3)([3, 1, 2]) == pytest.approx(expected)


@given(numbers)
def test_the_library_against_plain_python(xs):
    drops = [left - right for left, right in itertools.pairwise(xs)]
    assert rasp.sort()(xs) == sorted(xs)
    assert rasp.sort(keys=tokens % 3)(xs) == sorted(xs, key=lambda x: x % 3)
    assert rasp.sort_unique()(list(dict.fromkeys(xs))) == sorted(set(xs))
    assert rasp.reverse()(xs) == xs[::-1]
    assert rasp.histogram()(xs) == [xs.count(x) for x in xs]
    assert rasp.frac_prevs(tokens == 1)(xs) == [xs[: i + 1].count(1) / (i + 1) for i in range(len(xs))]
    assert set(rasp.first_descent()(xs)) == {next((i for i, drop in enumerate(drops) if drop > 0), len(xs))}
    assert set(rasp.largest_descent()(xs)) == {len(xs) if xs == sorted(xs) else drops.index(max(drops))}


def test_a_trace_shows_every_operation():
    assert rasp.trace(rasp.sort_unique(), [7, 2]) == {
        "tokens": [7, 2],
        "smaller": [[False, True], [False, False]],
        "target_position": [1, 0],
        "indices": [0, 1],
        "goes_here": [[False, True], [True, False]],
        "sort": [2, 7],
    }
    assert list(rasp.trace((tokens + 1).named("x") + (tokens * 2).named("x"), [1])) == [
        "tokens",
        "x",
        "x_2",
        "sequence_map",
    ]


def test_naming_and_marking_leave_the_original_alone():
    rasp.numerical(tokens.named("mine"))
    assert tokens.name == "tokens"
    assert rasp.is_categorical(tokens)


def test_inputs_as_people_type_them():
    import torch

    for given_as in ([2, 0, 1], (2, 0, 1), np.array([2, 0, 1]), torch.tensor([2, 0, 1]), iter([2, 0, 1])):
        assert [(type(x), x) for x in rasp.sort()(given_as)] == [(int, 0), (int, 1), (int, 2)]
    assert rasp.sort()("bca") == ["a", "b", "c"]
    assert rasp.sort()([]) == []


def test_a_long_chain_needs_no_recursion():
    program = tokens
    for _ in range(1500):
        program = program + 1
    assert program([0]) == [1500]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: rasp.sort_unique()([8, 3, 8]), ValueError, r"\[8, 3, 8\].*8 is repeated.*rasp.sort"),
        (lambda: Aggregate(ALL, tokens).named("mix")([1, 2]), ValueError, r"'mix'.*\[1, 2\].*both 1 and 2"),
        (lambda: (1 / tokens)([1, 0]), ValueError, "given 0, division by zero"),
        (lambda: rasp.numerical(Aggregate(ALL, tokens))("ab"), ValueError, "only numbers"),
        (lambda: rasp.Map(lambda x: [x], tokens)([1]), ValueError, "not hashable"),
        (lambda: rasp.ConstantSOp([1, 2])([1]), ValueError, "has 2 items"),
        (lambda: tokens([[1], [2]]), ValueError, "one sequence"),
        (lambda: 0 < tokens < 3, TypeError, "in place of and"),
        (lambda: rasp.Map(tokens, abs), TypeError, "order of the arguments"),
        (lambda: Aggregate(tokens, ALL), TypeError, "must be a selector"),
        (lambda: tokens & ALL, TypeError, "must be an SOp"),
        (lambda: Select(tokens, tokens, "<"), TypeError, "must be a function"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
