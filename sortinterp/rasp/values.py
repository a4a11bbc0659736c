"""Values as the interpreter and the compiler both see them."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

Value = Any
ROUNDING = 1e-13  # a difference this small, beside the numbers that made it, is floating point's


def plain(value: Value) -> Value:
    """A NumPy or torch scalar as the Python value that it holds."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def is_number(value: Value) -> bool:
    return isinstance(value, numbers.Real | Decimal) and math.isfinite(value)


@functools.lru_cache(maxsize=2**16)
def tidy(number: float) -> float:
    """The simple fraction that `number` is within rounding of, or else its first 12 digits.

    So a mean does not depend on the order of its sum, and `2/3 - 1/3 == 1/3` holds in a program as in its weights.
    """
    simple = float(Fraction(number).limit_denominator(100_000))
    return simple if abs(simple - number) <= ROUNDING * abs(number) else float(f"{number:.12g}")


def apply(function: Callable[..., Value], arguments: Iterable[Value], *, numerical: bool) -> Value:
    """The result of a program's function, which is None if any argument is."""
    arguments = tuple(arguments)
    result = None if any(each is None for each in arguments) else plain(function(*arguments))
    if numerical and result is not None and not is_number(result):
        raise ValueError(f"it is marked numerical, but its value is {result!r}")
    if result != result:
        raise ValueError("its value is NaN")
    try:
        hash(result)
    except TypeError:
        raise TypeError(f"its value {result!r} is not hashable; use a number, text or a tuple") from None
    return tidy(result) if numerical and isinstance(result, float) else result


def in_order(values: Iterable[Value]) -> tuple[Value, ...]:
    """The distinct values, the same way in every run: numbers ascending, then text, then the rest, and None last."""

    def place(value: Value) -> tuple[int, Any]:
        if isinstance(value, numbers.Real | Decimal):
            return 0, value
        return (1, value) if isinstance(value, str) else (2 + (value is None), repr(value))

    return tuple(sorted(dict.fromkeys(values), key=place))


def as_numbers(values: Iterable[Value]) -> np.ndarray:
    """The values as floats, with NaN for any that is not a number."""
    return np.array([float(value) if is_number(value) else np.nan for value in values])
