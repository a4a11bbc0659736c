"""The random streams on a torch device. All of an update's randomness is drawn at its start, without a loop."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sortinterp.tasks.permutations import permutations
from sortinterp.training.ppo.settings import PPOSettings
from sortinterp.training.ppo.streams import GOLDEN, MIXERS, SHIFTS, Purpose, stream_key

_LISTED_LENGTH = 8


def _signed(number: int) -> int:
    return number - 2**64 * (number >= 2**63)


def _shifted(bits: Int[Tensor, "*shape"], shift: int) -> Int[Tensor, "*shape"]:
    """A shift to the right that brings in zeros. torch has only signed 64-bit arithmetic."""
    return (bits >> shift) & (2 ** (64 - shift) - 1)


def random_bits(keys: Int[Tensor, "..."], counters: Int[Tensor, "..."]) -> Int[Tensor, "..."]:
    """As `streams.random_bits`, with the keys and the counters broadcast against each other."""
    bits = keys + (counters + 1) * _signed(GOLDEN)
    for shift, mixer in zip(SHIFTS, MIXERS, strict=False):
        bits = (bits ^ _shifted(bits, shift)) * _signed(mixer)
    return bits ^ _shifted(bits, SHIFTS[-1])


class Draws:
    """Each agent's streams. Every method takes the count of steps done, which is their position."""

    def __init__(self, seeds: Sequence[int], length: int, settings: PPOSettings, device: torch.device) -> None:
        def keys(purpose: Purpose) -> Int[Tensor, "agent 1 1"]:
            unsigned = np.array([stream_key(seed, purpose) for seed in seeds])
            return torch.tensor(unsigned.view(np.int64), device=device)[:, None, None]

        self._actions, self._resets, self._orders = map(keys, (Purpose.ACTIONS, Purpose.RESETS, Purpose.MINIBATCHES))
        self._samples = torch.arange(settings.batch_size, device=device).view(settings.num_steps, settings.num_envs)
        self._epochs = torch.arange(settings.update_epochs, device=device)[:, None]
        self._positions = torch.arange(length, device=device)
        listed = np.tile(np.arange(length), (len(head := permutations(min(length, _LISTED_LENGTH))), 1))
        listed[:, : head.shape[1]] = head
        self._listed = torch.tensor(listed, device=device)

    def fractions(self, steps: Int[Tensor, ""]) -> Float[Tensor, "agent step env"]:
        """Uniform draws from [0, 1), one for each action."""
        return _shifted(random_bits(self._actions, steps + self._samples), 40).float() * 2.0**-24

    def starts(self, steps: Int[Tensor, ""]) -> Int[Tensor, "agent step length env"]:
        """For each step of each environment, the unsorted permutation that follows if the episode ends there."""
        bits = random_bits(self._resets, steps + self._samples)
        starts = self._listed[_shifted(bits, 1) % len(self._listed)]
        if len(self._positions) > _LISTED_LENGTH:
            # Redrawing would need the host. So the listed permutation stands in for a sorted draw, one in length!.
            drawn = random_bits(bits[..., None], self._positions).argsort(dim=-1)
            starts = torch.where((drawn == self._positions).all(dim=-1, keepdim=True), starts, drawn)
        return starts.transpose(2, 3)

    def orders(self, steps: Int[Tensor, ""]) -> Int[Tensor, "agent epoch sample"]:
        """The order of the samples in each epoch."""
        keys = random_bits(random_bits(self._orders, steps), self._epochs)
        return random_bits(keys, self._samples.flatten()).argsort(dim=-1)
