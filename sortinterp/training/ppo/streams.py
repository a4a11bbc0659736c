"""The counter-based random numbers that every engine draws: SplitMix64, keyed on a seed and a purpose.

Draw number `counter` of a stream is a pure function of (seed, purpose, counter). So training resumes from a count,
and an agent's randomness does not depend on what trains beside it.
"""

import enum

import numpy as np
from jaxtyping import Float, Int, UInt64

from sortinterp.tasks.swap import SwapTask

GOLDEN = 0x9E3779B97F4A7C15
MIXERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
SHIFTS = (30, 27, 31)

# One draw decides what a position shows. From the top, its bits are the chance of noise, the chance of a blank, and
# the random item.
CHANCE_BITS, ITEM_BITS = 21, 22


class Purpose(enum.IntEnum):
    ACTOR = 0
    CRITIC = 1
    FIRST_STATES = 2
    ACTIONS = 3
    RESETS = 4
    MINIBATCHES = 5
    OBSERVATIONS = 6


def stream_key(seed: int, purpose: Purpose) -> np.uint64:
    """The key of one stream. `SeedSequence` keeps the streams of neighbouring seeds apart."""
    return np.random.SeedSequence(seed, spawn_key=(int(purpose),)).generate_state(1, np.uint64)[0]


def random_bits(key: np.uint64, counters: UInt64[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
    bits = key + (counters + np.uint64(1)) * np.uint64(GOLDEN)
    for shift, mixer in zip(SHIFTS, MIXERS, strict=False):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(mixer)
    return bits ^ (bits >> np.uint64(SHIFTS[-1]))


def threshold(chance: float) -> int:
    """The number that a field of `CHANCE_BITS` random bits is below with this chance."""
    return round(chance * 2**CHANCE_BITS)


def observed(
    task: SwapTask, key: np.uint64, counters: Int[np.ndarray, " *batch"], states: Int[np.ndarray, "*batch length"]
) -> Int[np.ndarray, "*batch length"]:
    """What an agent sees of each state in training: the definition that every engine follows.

    A state's counter is the number of environment steps before the one that acts on it, over all environments. The
    state in which an episode is truncated is seen with the counter of that environment's next step.
    """
    bits = random_bits(key, (counters[..., None] * task.length + np.arange(task.length)).astype(np.uint64))
    chances, item = (part.astype(np.int64) for part in np.divmod(bits, np.uint64(2**ITEM_BITS)))
    noise, hidden = np.divmod(chances, 2**CHANCE_BITS)
    shown = np.where(noise < threshold(task.noise), item * task.length >> ITEM_BITS, states)
    return np.where(hidden < threshold(task.hidden), task.length, shown)


def normals(key: np.uint64, start: int, count: int) -> Float[np.ndarray, " count"]:
    """Draws `start` onwards of a standard normal stream, by the Box-Muller transform of each draw's two halves."""
    bits = random_bits(key, np.arange(start, start + count, dtype=np.uint64))
    radius, angle = ((half + 0.5) / 2**32 for half in np.divmod(bits, np.uint64(2**32)))
    return np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)
