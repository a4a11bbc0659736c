"""Making pairs of a clean and a corrupted input, for patching."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from sortinterp import checks
from sortinterp.models.adapter import Adapter
from sortinterp.models.protocol import adapted
from sortinterp.probes.inputs import random_indices, vocab_indices
from sortinterp.probes.tables import labels
from sortinterp.tasks.inputs import as_batch


class Pairs(NamedTuple):
    """Two batches of inputs, `clean` and `corrupted`; row i of one goes with row i of the other."""

    clean: Shaped[np.ndarray, "pair length"]
    corrupted: Shaped[np.ndarray, "pair length"]


def make_pairs(model: Any, inputs: Any = None, *, kind: str = "reversed", samples: int = 64, seed: int = 0) -> Pairs:
    """Pair clean inputs with corrupted ones that the model can read.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        inputs: The clean inputs, one sequence or a batch; random ones unless given.
        kind: `"reversed"`; `"swap"`, which exchanges two unequal neighbours at random; or `"random"`, another input
            altogether, which for an agent is another order of the same numbers.
        samples: How many clean inputs to draw, if none are given.
        seed: The seed of the draws.

    Example:
        >>> agent = si.reference_agent(length=3)
        >>> si.make_pairs(agent, [20, 10, 30]).corrupted.tolist()
        [[30, 10, 20]]
        >>> len(si.patch(agent, *si.make_pairs(agent, kind="swap")))
        3
    """
    adapter, generator = adapted(model).adapter, np.random.default_rng(checks.seed(seed))
    kind, samples = checks.one_of("kind", kind, ["reversed", "swap", "random"]), checks.whole("samples", samples, 1)
    if inputs is None:
        inputs = labels(adapter.vocab)[_drawn(adapter, generator, samples, varied=kind == "swap")]
    clean = as_batch(inputs).values
    indices = vocab_indices(adapter, adapter.encode(clean))
    if kind == "reversed":
        corrupted = clean[:, ::-1]
    elif kind == "swap":
        corrupted = _one_swap_away(clean, indices, generator)
    elif adapter.ranked:
        corrupted = np.take_along_axis(np.sort(clean), other_inputs(adapter, indices, generator), axis=1)
    else:
        corrupted = labels(adapter.vocab)[other_inputs(adapter, indices, generator)]
    return Pairs(clean.copy(), corrupted.copy())


def _drawn(adapter: Adapter, generator: np.random.Generator, count: int, varied: bool) -> Int[np.ndarray, "n length"]:
    """Random inputs; if `varied`, none with all its items equal, where the model allows that."""
    indices = random_indices(adapter, generator, count)
    if varied and min(len(adapter.vocab), indices.shape[1]) > 1:
        while (constant := np.ptp(indices, axis=1) == 0).any():
            indices[constant] = random_indices(adapter, generator, int(constant.sum()))
    return indices


def _one_swap_away(
    values: Shaped[np.ndarray, "pair length"], indices: Int[np.ndarray, "pair length"], generator: np.random.Generator
) -> Shaped[np.ndarray, "pair length"]:
    unequal = indices[:, 1:] != indices[:, :-1]
    if not (possible := unequal.any(axis=1)).all():
        raise ValueError(f"no swap changes {values[possible.argmin()].tolist()}. Use kind='random' for it.")
    left = np.where(unequal, generator.random(unequal.shape), -1).argmax(axis=1)[:, None]
    places = np.arange(values.shape[1])
    return np.take_along_axis(values, places + (places == left) - (places == left + 1), axis=1)


def other_inputs(
    adapter: Adapter, indices: Int[np.ndarray, "pair length"], generator: np.random.Generator
) -> Int[np.ndarray, "pair length"]:
    """For each input, a random one that differs from it, as indices into the vocabulary."""
    if len(adapter.vocab) == 1 or (adapter.ranked and adapter.max_length == 2):
        return indices[:, ::-1]  # there is nothing to choose from
    others = indices.copy()
    while (same := (others == indices).all(axis=1)).any():
        others[same] = random_indices(adapter, generator, int(same.sum()), indices.shape[1])
    return others
