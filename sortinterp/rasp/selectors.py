"""The expressions of RASP that move information between positions: selectors, and what reads them."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from typing import Any

from sortinterp.rasp.language import RASPExpr, SOp, Value, checked, checked_function, indices

Predicate = Callable[[Value, Value], Any]


class Comparison(enum.Enum):
    """The usual predicates of `Select`. The key is on the left: `LT` selects the keys that are less than the query.

    Example:
        >>> si.rasp.Comparison.LT(1, 2)
        True
    """

    EQ = "=="
    LT = "<"
    LEQ = "<="
    GT = ">"
    GEQ = ">="
    NEQ = "!="
    TRUE = "True"
    FALSE = "False"

    def __call__(self, key: Value, query: Value) -> bool:
        return _COMPARISONS[self.value](key, query)


_COMPARISONS: dict[str, Predicate] = {
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "!=": operator.ne,
    "True": lambda key, query: True,
    "False": lambda key, query: False,
}


class Selector(RASPExpr):
    """A matrix of booleans, a row per query and a column per key. `&`, `|` and `~` combine selectors.

    Example:
        >>> same = si.rasp.Select(si.rasp.tokens, si.rasp.tokens, si.rasp.Comparison.EQ)
        >>> (~same)("ab")
        [[False, True], [True, False]]
    """

    def __and__(self, other: Selector) -> Selector:
        return SelectorAnd(self, other)

    def __or__(self, other: Selector) -> Selector:
        return SelectorOr(self, other)

    def __invert__(self) -> Selector:
        return SelectorNot(self)


class Select(Selector):
    """Selects where `predicate(key, query)` is true. A key or query that is None matches nothing.

    Example:
        >>> si.rasp.Select(si.rasp.tokens, si.rasp.tokens, si.rasp.Comparison.LT)([2, 1])
        [[False, True], [False, False]]
    """

    kind = "select"

    def __init__(self, keys: SOp, queries: SOp, predicate: Predicate) -> None:
        self.keys, self.queries = self.children = checked(SOp, "keys", keys), checked(SOp, "queries", queries)
        self.predicate = checked_function("Select's predicate", predicate)
        # Calling through the enum is several times slower, and a predicate is called for every pair of values.
        self.test = _COMPARISONS[predicate.value] if isinstance(predicate, Comparison) else predicate


class ConstantSelector(Select):
    """The matrix `value`. With `check_length`, an input must have as many items as `value` has rows.

    Example:
        >>> si.rasp.ConstantSelector([[1, 0], [1, 1]])("ab")
        [[True, False], [True, True]]
    """

    kind = "constant_selector"

    def __init__(self, value: Sequence[Sequence[bool]], check_length: bool = True) -> None:
        self.value, self.check_length = [list(row) for row in value], check_length
        super().__init__(indices, indices, lambda key, query: self.value[query][key])


class _SelectorPair(Selector):
    def __init__(self, fst: Selector, snd: Selector) -> None:
        self.fst, self.snd = self.children = checked(Selector, "fst", fst), checked(Selector, "snd", snd)


class SelectorAnd(_SelectorPair):
    """What both selectors select: `fst & snd`."""

    kind = "selector_and"


class SelectorOr(_SelectorPair):
    """What either selector selects: `fst | snd`."""

    kind = "selector_or"


class SelectorNot(Selector):
    """What the selector leaves out: `~inner`."""

    kind = "selector_not"

    def __init__(self, inner: Selector) -> None:
        (self.inner,) = self.children = (checked(Selector, "inner", inner),)


class SelectorWidth(SOp):
    """The number of positions that each row of `selector` selects.

    Example:
        >>> si.rasp.SelectorWidth(si.rasp.Select(si.rasp.tokens, si.rasp.tokens, si.rasp.Comparison.EQ))("aba")
        [2, 1, 2]
    """

    kind = "selector_width"

    def __init__(self, selector: Selector) -> None:
        (self.selector,) = self.children = (checked(Selector, "SelectorWidth's input", selector),)


class Aggregate(SOp):
    """Gathers `sop` from the selected positions, and gives `default` where a row selects nothing.

    If it or `sop` is marked `numerical`, it is their mean. Otherwise the selected values must all be equal.

    Example:
        >>> before = si.rasp.Select(si.rasp.indices, si.rasp.indices, lambda key, query: key == query - 1)
        >>> si.rasp.Aggregate(before, si.rasp.tokens, default="-")("abc")
        ['-', 'a', 'b']
    """

    kind = "aggregate"
    rearranges = False  # a promise, which the interpreter enforces, that every row finds its item in the whole input
    distinct_keys: SOp | None = None  # an operation whose values may not repeat within an input

    def __init__(self, selector: Selector, sop: SOp, default: Value = None) -> None:
        self.selector, self.sop = checked(Selector, "selector", selector), checked(SOp, "sop", sop)
        self.children, self.default, self.is_numerical = (selector, sop), default, sop.is_numerical


length = SelectorWidth(Select(indices, indices, Comparison.TRUE).named("everything")).named("length")


def selector_and(fst: Selector, snd: Selector, simplify: bool = True) -> Selector:
    """Tracr's name for `fst & snd`. `simplify` changes nothing: the compiler merges what it can.

    Example:
        >>> same = si.rasp.Select(si.rasp.tokens, si.rasp.tokens, si.rasp.Comparison.EQ)
        >>> si.rasp.selector_and(same, ~same)("a")
        [[False]]
    """
    return SelectorAnd(fst, snd)


def selector_or(fst: Selector, snd: Selector, simplify: bool = True) -> Selector:
    """Tracr's name for `fst | snd`. `simplify` changes nothing: the compiler merges what it can.

    Example:
        >>> same = si.rasp.Select(si.rasp.tokens, si.rasp.tokens, si.rasp.Comparison.EQ)
        >>> si.rasp.selector_or(same, ~same)("a")
        [[True]]
    """
    return SelectorOr(fst, snd)


def selector_not(inner: Selector, simplify: bool = True) -> Selector:
    """Tracr's name for `~inner`. `simplify` changes nothing: the compiler merges what it can.

    Example:
        >>> si.rasp.selector_not(si.rasp.Select(si.rasp.tokens, si.rasp.tokens, si.rasp.Comparison.EQ))("a")
        [[False]]
    """
    return SelectorNot(inner)
