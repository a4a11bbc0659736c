"""Reading users' sequences: lists, tuples, arrays and tensors, one at a time or in a batch."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Set
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from sortinterp import checks
from sortinterp.tasks.batch import Values

_MAX_RANGE = 2**16  # a range is one sequence, and no model reads one so long
_MAX_ITERATED = 4_000_000  # enough for every permutation of ten items


class Sequences(NamedTuple):
    """Sequences of one length, and whether they were given as a single sequence."""

    values: Values
    single: bool


def _without_tensors(inputs: Any) -> Any:
    if hasattr(inputs, "detach"):
        tensor = inputs.detach().cpu()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    if isinstance(inputs, range | Iterator):
        inputs = checks.limited("the input", inputs, _MAX_RANGE if isinstance(inputs, range) else _MAX_ITERATED)
    is_column_of_sequences = getattr(inputs, "dtype", None) == np.dtype(object) and inputs.ndim == 1
    if isinstance(inputs, list | tuple) or is_column_of_sequences:
        return [_without_tensors(item) for item in inputs]
    return inputs


def as_batch(inputs: Any) -> Sequences:
    """One sequence or a batch of them as a two-dimensional array. Text is kept as objects, never coerced."""
    if isinstance(inputs, str | bytes | Set | Mapping) or not hasattr(inputs, "__iter__"):
        raise ValueError(f"expected a sequence such as [3, 1, 2], or a batch of them, but got {inputs!r}.")
    inputs = _without_tensors(inputs)
    try:
        values = np.asarray(inputs)
    except ValueError:
        raise ValueError("this needs sequences that all have one length. Pass each length on its own.") from None
    if values.dtype.kind in "US":
        values = np.asarray(inputs, dtype=object)
    if values.ndim not in (1, 2):
        raise ValueError(f"expected one sequence or a batch of sequences, but got an array of shape {values.shape}.")
    if values.ndim == 2 and len(values) == 0:
        raise ValueError("the batch is empty. Pass at least one sequence.")
    return Sequences(np.atleast_2d(values), single=values.ndim == 1)


class SameLength(NamedTuple):
    """The sequences of one length among the user's, and the row of each in what they passed."""

    rows: Int[np.ndarray, " batch"]
    values: Values


def by_length(inputs: Any) -> list[SameLength]:
    """One sequence, a batch, or a list of sequences of mixed lengths, in a group for each length, shortest first."""
    inputs = _without_tensors(inputs)
    if not _has_mixed_lengths(inputs):
        values = as_batch(inputs).values
        return [SameLength(np.arange(len(values)), values)]
    lengths = np.array([len(row) for row in inputs])
    groups = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
    return [SameLength(rows, as_batch([inputs[row] for row in rows]).values) for rows in groups]


def _has_mixed_lengths(inputs: Any) -> bool:
    are_rows = isinstance(inputs, list) and all(isinstance(row, list) or np.ndim(row) == 1 for row in inputs)
    return are_rows and len({len(row) for row in inputs}) > 1


def for_one_or_many(compute: Callable[[Values], Any], inputs: Any) -> Any:
    """What `compute` gives for a batch; for a single sequence, its one row; for mixed lengths, a list of the rows."""
    inputs = _without_tensors(inputs)
    if _has_mixed_lengths(inputs):
        found = {
            row: each for rows, values in by_length(inputs) for row, each in zip(rows, compute(values), strict=True)
        }
        return [found[row] for row in sorted(found)]
    values, single = as_batch(inputs)
    result = compute(values)
    return result[0] if single else result


def are_permutations(values: Values) -> bool:
    """Whether the values are int64, and every row holds each of 0..length-1."""
    length = values.shape[1]
    if values.dtype != np.int64 or values.view(np.uint64).max(initial=0) >= length:
        return False
    if length > 64:
        return bool((np.sort(values) == np.arange(length)).all())
    # A bit for each item is quicker than sorting.
    return bool(((np.uint64(1) << values.view(np.uint64)) @ np.ones(length, np.uint64) == 2**length - 1).all())


def ranks(values: Values, length: int) -> Int[np.ndarray, "batch length"]:
    """The rank, from 0, of each of `length` distinct real numbers in every row."""
    task = f"this agent sorts {length} distinct numbers"
    if values.shape[1] != length:
        raise ValueError(f"{task}, but got {values.shape[1]}: {values[0].tolist()}.")
    if are_permutations(values):
        return values.copy()
    if values.dtype.kind not in "iuf":
        for item in values.flat:
            if not isinstance(item, numbers.Real | Decimal):
                raise ValueError(f"{task}, but {item!r} is not a real number.")
    if (missing := np.asarray(values != values).any(axis=1)).any():
        raise ValueError(f"{task}, but NaN has no place in an order: {values[missing.argmax()].tolist()}.")
    order = np.argsort(values, axis=1, kind="stable")
    ascending = np.take_along_axis(values, order, axis=1)
    if (ties := ascending[:, 1:] == ascending[:, :-1]).any():
        row, column = np.argwhere(ties)[0]
        sequence, value = values[row].tolist(), ascending[row].tolist()[column]
        times = "twice" if sequence.count(value) == 2 else f"{sequence.count(value)} times"
        raise ValueError(
            f"{task}, but {value} appears {times} in {sequence}. "
            "For sequences with repeats, use a sorter (sortinterp.train_sorter)."
        )
    result = np.empty_like(order)
    np.put_along_axis(result, order, np.arange(length), axis=1)
    return result


def observed(values: Values, length: int, n_tokens: int) -> Int[np.ndarray, "batch length"]:
    """The tokens of a noisy task's inputs. Rows of tokens are observations, as they stand; other numbers are ranked.

    Where there is a blank, it is the token `length`, or None.
    """
    is_blank = np.equal(values, None) if values.dtype == object else np.zeros(values.shape, bool)  # type: ignore[call-overload]
    if is_blank.any() and n_tokens == length:
        raise ValueError("None stands for a hidden item, but this agent's task hides none. Pass every item.")
    tokens = np.where(is_blank, length, values)
    is_token = np.isin(tokens, np.arange(n_tokens))
    if values.shape[1] == length and is_token.all():
        tokens = tokens.astype(np.int64)
        if not is_blank.any() and are_permutations(tokens - 1):
            checks.warn(
                f"{length} is read as the blank in {values[0].tolist()}, since this task hides items. "
                f"For a sequence with nothing hidden, count from 0 to {length - 1}."
            )
        return tokens
    if values.shape[1] == length and (is_blank.any() or any(len(set(row)) < length for row in values.tolist())):
        raise ValueError(
            f"with a repeat or a blank, an input is an observation, and holds only the tokens 0 to {n_tokens - 1}. "
            f"{values[~is_token].tolist()[0]!r} is none of them."
        )
    return ranks(values, length)
