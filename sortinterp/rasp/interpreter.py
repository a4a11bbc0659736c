"""The interpreter: what a program means. It runs a batch at a time, and calls each function once per distinct value."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from sortinterp import checks
from sortinterp.rasp.graph import Names, walk
from sortinterp.rasp.language import (
    Aggregate,
    Indices,
    Map,
    RASPExpr,
    Select,
    SelectorAnd,
    SelectorNot,
    SelectorOr,
    SelectorWidth,
    SequenceMap,
    SOp,
    Tokens,
    Value,
    checked,
)
from sortinterp.rasp.values import ROUNDING, apply, as_numbers, plain, tidy
from sortinterp.tasks.inputs import as_batch

Matrix = Bool[np.ndarray, "batch query key"]


class Column(NamedTuple):
    """An operation's value at each position of each input, as an index into `values`."""

    codes: Int[np.ndarray, "batch length"]
    values: Sequence[Value]

    def row(self, number: int) -> list[Value]:
        return [self.values[code] for code in self.codes[number]]


class _Fault(Exception):
    """A step has no value on the input in `row`."""

    def __init__(self, row: Any, reason: str) -> None:
        self.row, self.reason = int(row), reason


def _coded(items: Iterable[Value], codes: np.ndarray) -> Column:
    """The column in which code i stands for the i-th item, with repeats merged."""
    places: dict[tuple[type, Value], int] = {}
    merged = np.array([places.setdefault((type(item), item), len(places)) for item in items], np.int64)
    return Column(merged[codes], [item for _, item in places])


def _first_row(found: Bool[np.ndarray, "batch ..."]) -> int:
    return int(found.reshape(len(found), -1).any(axis=1).argmax())


def _tabulate(function: Callable[..., Value], columns: Sequence[Column]) -> tuple[list[Value], np.ndarray]:
    """`function` of each combination of values that occurs, and which of those results each place has."""
    sizes = [len(column.values) for column in columns]
    joint = np.ravel_multi_index(tuple(column.codes for column in columns), sizes)
    if np.prod(sizes) <= 16 * joint.size:  # marking is faster than sorting
        occurs = np.zeros(np.prod(sizes), bool)
        occurs[joint] = True
        combinations, codes = np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[joint]
    else:
        combinations, codes = np.unique(joint, return_inverse=True)
    parts = zip(columns, np.unravel_index(combinations, sizes), strict=True)
    results: list[Value] = []
    for arguments in zip(*([column.values[code] for code in part.tolist()] for column, part in parts), strict=True):
        try:
            results.append(function(*arguments))
        except Exception as error:
            reason = f"given {' and '.join(map(repr, arguments))}, {error} ({type(error).__name__})."
            raise _Fault(_first_row(codes == len(results)), reason) from error
    return results, codes


def _map(step: Map | SequenceMap, inputs: Sequence[Column]) -> Column:
    return _coded(*_tabulate(lambda *values: apply(step.f, values, numerical=step.is_numerical), inputs))


def _select(step: Select, keys: Column, queries: Column) -> Matrix:
    pairs = [Column(keys.codes[:, None, :], keys.values), Column(queries.codes[:, :, None], queries.values)]
    results, codes = _tabulate(
        lambda key, query: key is not None and query is not None and step.test(key, query), pairs
    )
    return np.array([bool(result) for result in results])[codes]


def _gather(step: Aggregate, selected: Matrix, source: Column) -> Column:
    first = np.take_along_axis(source.codes, selected.argmax(axis=2), axis=1)
    places: dict[Value, int] = {}
    equal = np.array([places.setdefault(value, len(places)) for value in source.values])  # 1 and 1.0 do not clash
    if (clash := selected & (equal[source.codes][:, None, :] != equal[first][:, :, None])).any():
        row, query, key = np.argwhere(clash)[0]
        one, other = source.values[first[row, query]], source.values[source.codes[row, key]]
        raise _Fault(
            row,
            f"position {query} selects both {one!r} and {other!r}, but a categorical aggregate can copy only one "
            "value. Select fewer positions, or wrap it in rasp.numerical to take their mean.",
        )
    return _coded([*source.values, plain(step.default)], np.where(selected.any(axis=2), first, len(source.values)))


def _average(step: Aggregate, selected: Matrix, source: Column) -> Column:
    numbers = as_numbers(source.values)[source.codes]
    if (unfit := selected & np.isnan(numbers)[:, None, :]).any():
        row, query, key = np.argwhere(unfit)[0]
        value = source.values[source.codes[row, key]]
        raise _Fault(row, f"position {query} selects {value!r}, but only numbers can be averaged.")
    counts = selected.sum(axis=2)
    terms = np.nan_to_num(numbers)
    sums, sizes = (np.einsum("bqk,bk->bq", selected, each) for each in (terms, np.abs(terms)))
    sums[np.abs(sums) <= ROUNDING * sizes] = 0
    means, codes = np.unique(sums / np.maximum(counts, 1), return_inverse=True)
    return _coded([*map(tidy, means.tolist()), plain(step.default)], np.where(counts > 0, codes, len(means)))


def _check_promises(step: Aggregate, selected: Matrix, keys: Column | None, masked: bool) -> None:
    if step.rearranges and masked:
        raise _Fault(0, "every position needs to see the whole input. Leave causal=False.")
    if keys is not None:
        places: dict[Value, int] = {}
        equal = np.array([places.setdefault(value, len(places)) for value in keys.values])[keys.codes]
        if (repeats := np.diff(np.sort(equal), axis=1) == 0).any():
            values = keys.row(row := _first_row(repeats))
            value = max(values, key=values.count)
            raise _Fault(row, f"it takes distinct values, but {value!r} is repeated. For repeats, use rasp.sort().")
    if step.rearranges and (empty := ~selected.any(axis=2)).any():
        row, query = np.argwhere(empty)[0]
        raise _Fault(row, f"no item goes to position {query}. Its keys must have an order, and not be None.")


def _step(step: RASPExpr, known: dict[int, Any], inputs: Column, mask: np.ndarray) -> Any:
    given = [known[id(child)] for child in step.children]
    length = inputs.codes.shape[1]
    constant: Any = step
    if getattr(step, "check_length", False) and len(constant.value) != length:
        raise _Fault(0, f"the constant has {len(constant.value)} items. Pass check_length=False to allow fewer.")
    match step:
        case Tokens():
            return inputs
        case Indices():
            return Column(np.broadcast_to(np.arange(length), inputs.codes.shape), range(length))
        case Map() | SequenceMap():
            return _map(step, given)
        case Select():
            return _select(step, *given) & mask
        case SelectorAnd():
            return given[0] & given[1]
        case SelectorOr():
            return given[0] | given[1]
        case SelectorNot():
            return ~given[0] & mask
        case SelectorWidth():
            return Column(given[0].sum(axis=2), range(length + 1))
        case Aggregate():
            _check_promises(step, given[0], known.get(id(step.distinct_keys)), masked=not mask.all())
            return (_average if step.is_numerical else _gather)(step, *given)
    raise TypeError(f"{type(step).__name__} is not an operation of RASP.")


def interpret(steps: list[RASPExpr], names: Names, inputs: Column, *, causal: bool) -> dict[int, Any]:
    """The `Column` of each SOp and the `Matrix` of each selector, by the `id` of the step."""
    length = inputs.codes.shape[1]
    mask = np.tri(length, dtype=bool) if causal else np.ones((length, length), bool)
    known: dict[int, Any] = {}
    for step in steps:
        try:
            known[id(step)] = _step(step, known, inputs, mask)
        except _Fault as fault:
            where = f"{names[step]!r} has no value on the input {inputs.row(fault.row)}"
            raise ValueError(f"{where}{' under a causal mask' * causal}: {fault.reason}") from fault.__cause__
    return known


def _on_one(program: RASPExpr, sequence: Any, causal: bool) -> list[tuple[str, list[Any]]]:
    steps = walk([program if isinstance(program, RASPExpr) else checked(SOp, "the program", program)])
    names = Names(steps)
    given = list(sequence) if isinstance(sequence, str) else sequence
    batch = as_batch(given := list(given) if hasattr(given, "__next__") else given)
    if not batch.single:
        raise ValueError(f"the interpreter takes one sequence at a time, but got a batch of {len(batch.values)}.")
    items = [plain(item) for item in given]
    if not items:
        return [(names[step], []) for step in steps]
    known = interpret(steps, names, _coded(items, np.arange(len(items))[None]), causal=checks.flag("causal", causal))
    results = (known[id(step)] for step in steps)
    rows = (result.row(0) if isinstance(result, Column) else result[0].tolist() for result in results)
    return [(names[step], row) for step, row in zip(steps, rows, strict=True)]


def evaluate(program: RASPExpr, sequence: Any, *, causal: bool = False) -> list[Any]:
    """The program's value on one sequence; `program(sequence)` is the same.

    Args:
        program: An SOp, which gives a list, or a selector, which gives a list of rows.
        sequence: The input. Text is read as its characters.
        causal: Whether every selector is masked, so that no position sees a later one.

    Example:
        >>> si.rasp.evaluate(si.rasp.histogram(), "hello", causal=True)
        [1, 1, 1, 2, 1]
    """
    return _on_one(program, sequence, causal)[-1][1]


def trace(program: RASPExpr, sequence: Any, *, causal: bool = False) -> dict[str, list[Any]]:
    """The value of every operation of the program on one sequence, by name and in the order computed.

    Example:
        >>> si.rasp.trace(si.rasp.sort_unique(), [7, 2, 5])["target_position"]
        [2, 0, 1]
    """
    return dict(_on_one(program, sequence, causal))
