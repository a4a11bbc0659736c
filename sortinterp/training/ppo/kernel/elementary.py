"""Vector exp and log to float32 accuracy, and the random streams, in compiled form."""

import math

import numpy as np

from sortinterp.training.ppo.kernel.compiling import inlined
from sortinterp.training.ppo.kernel.simd import (
    Vector,
    bits_and,
    bits_left,
    bits_plus,
    bits_right,
    fma,
    maximum,
    minimum,
)
from sortinterp.training.ppo.streams import GOLDEN, MIXERS, SHIFTS

_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23 + 127  # adding this rounds to a whole number, and leaves a biased exponent in the low bits
_ROOT_HALF_BITS, _ONE_BITS, _TWO_TO_23_BITS = 0x3F3504F3, 0x3F800000, 0x4B000000
_RECENTRE = _ONE_BITS - _ROOT_HALF_BITS
_GOLDEN, _MIXER_1, _MIXER_2 = (np.uint64(number) for number in (GOLDEN, *MIXERS))
_SHIFT_1, _SHIFT_2, _SHIFT_3 = (np.uint64(shift) for shift in SHIFTS)


@inlined
def exp(x: Vector) -> Vector:
    """exp(x) = 2^k exp(r), with |r| <= ln(2) / 2 and a Taylor series for exp(r). It is 0 below -88."""
    x = minimum(88.0, maximum(-88.0, x))
    rounded = fma(x, 1 / _LN2, _ROUNDER)
    k = rounded - _ROUNDER
    r = fma(k, _LN2_HIGH - _LN2, fma(k, -_LN2_HIGH, x))
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    return fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0) * bits_left(rounded, 23)


@inlined
def log(x: Vector) -> Vector:
    """log(x) = k ln(2) + 2 atanh((m - 1) / (m + 1)), where x = 2^k m and m is within a factor sqrt(2) of 1."""
    shifted = bits_plus(x, _RECENTRE)
    k = bits_plus(bits_right(shifted, 23), _TWO_TO_23_BITS) - (2.0**23 + 127)
    m = bits_plus(bits_and(shifted, 0x7FFFFF), _ROOT_HALF_BITS)
    s = (m - 1.0) / (m + 1.0)
    square = s * s
    series = fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return fma(k, _LN2, s * series)


@inlined
def random_bits(key: np.uint64, counter: int) -> np.uint64:
    """As `streams.random_bits`, for one counter."""
    bits = key + np.uint64(counter + 1) * _GOLDEN
    bits = (bits ^ (bits >> _SHIFT_1)) * _MIXER_1
    bits = (bits ^ (bits >> _SHIFT_2)) * _MIXER_2
    return bits ^ (bits >> _SHIFT_3)


@inlined
def random_fraction(key: np.uint64, counter: int) -> np.float32:
    """A uniform draw from [0, 1)."""
    return np.float32(np.int32(random_bits(key, counter) >> np.uint64(40))) * np.float32(2.0**-24)


@inlined
def shuffle(items: np.ndarray, count: int, key: np.uint64) -> None:
    """Fill the first `count` items with a uniform permutation of 0..count-1 (Fisher-Yates, inside out)."""
    for item in range(count):
        other = ((random_bits(key, item) >> np.uint64(32)) * np.uint64(item + 1)) >> np.uint64(32)
        items[item] = items[other]
        items[other] = item
