"""Permutations with few correct swaps. Uniform draws almost never hold one, yet every sort ends among them."""

import numpy as np
from jaxtyping import Int

from sortinterp.tasks.permutations import is_sorted, random_unsorted, swapped

_LEAST_NOISE = 0.3  # in ranks; it leaves about one inversion
_MOST_RUNS = 4


def nearly_sorted(generator: np.random.Generator, count: int, length: int) -> Int[np.ndarray, "count length"]:
    """Unsorted permutations: half with every item near its place, and half made of a few ascending runs."""
    near = count // 2
    noise = np.exp(generator.uniform(np.log(_LEAST_NOISE), np.log(length / 2), (near, 1)))
    places = np.arange(length) + noise * generator.standard_normal((near, length))
    runs = generator.integers(2, _MOST_RUNS + 1, (count - near, 1))
    run_of_token = np.floor(runs * generator.random((count - near, length)))
    tokens = np.concatenate([places, run_of_token]).argsort(axis=1, kind="stable")
    done = is_sorted(tokens)
    tokens[done] = swapped(tokens[done], generator.integers(length - 1, size=done.sum()))
    return tokens


def mixed_inputs(
    generator: np.random.Generator, count: int, length: int, nearly_sorted_share: float = 0.5
) -> Int[np.ndarray, "count length"]:
    """Unsorted permutations in random order, each nearly sorted with the given chance and otherwise uniform."""
    is_near = generator.random(count) < nearly_sorted_share
    tokens = np.empty((count, length), np.int64)
    tokens[is_near] = generator.permutation(nearly_sorted(generator, int(is_near.sum()), length))
    tokens[~is_near] = random_unsorted(generator, int((~is_near).sum()), length)
    return tokens
