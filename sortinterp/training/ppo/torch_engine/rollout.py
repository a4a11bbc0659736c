"""Playing every environment of every agent at once, and estimating advantages.

This is the task's step and the random streams of `streams.py`, on a torch device. All of an update's randomness is
drawn at its start, so that nothing waits on the host.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sortinterp.tasks.permutations import permutations
from sortinterp.tasks.swap import SHAPING, SORTED_REWARD, STEP_REWARD, SwapTask
from sortinterp.training.ppo.settings import PPOSettings
from sortinterp.training.ppo.streams import GOLDEN, MIXERS, SHIFTS, Purpose, stream_key
from sortinterp.training.ppo.torch_engine.networks import Forward

Chooser = Callable[[int, Float[Tensor, "agent action env"]], Int[Tensor, "agent env"]]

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


def sampler(fractions: Float[Tensor, "agent step env"]) -> Chooser:
    """Choose each action by where a uniform draw falls among the cumulative probabilities."""

    def choose(step: int, log_probabilities: Float[Tensor, "agent action env"]) -> Int[Tensor, "agent env"]:
        return (log_probabilities[:, :-1].exp().cumsum(dim=1) <= fractions[:, step, None]).sum(dim=1)

    return choose


class EpisodeTensors(NamedTuple):
    """The episode in progress in each environment."""

    tokens: Int[Tensor, "agent length env"]
    steps: Int[Tensor, "agent env"]
    returns: Float[Tensor, "agent env"]


class Rollout(NamedTuple):
    observations: Int[Tensor, "agent length step env"]
    reached: Int[Tensor, "agent length step env"]  # as seen after the action and before any reset
    actions: Int[Tensor, "agent step env"]
    log_probabilities: Float[Tensor, "agent step env"]
    rewards: Float[Tensor, "agent step env"]
    terminated: Bool[Tensor, "agent step env"]
    ended: Bool[Tensor, "agent step env"]  # terminated or truncated


class Environments:
    """The rules of a `SwapTask`, for every environment of every agent at once."""

    def __init__(self, task: SwapTask, settings: PPOSettings, device: torch.device) -> None:
        self._settings = settings
        self._table = torch.tensor(task.table, device=device)
        self._goal = torch.arange(task.length, device=device)[:, None]

    def collect(
        self,
        actor: Forward,
        episodes: EpisodeTensors,
        choose: Chooser,
        starts: Int[Tensor, "agent step length env"],
        pause: Callable[[], None],
    ) -> tuple[Rollout, Float[Tensor, "agent 4"]]:
        """Play `num_steps` steps, and leave `episodes` where they end. Also gives the last four `MEASURES`."""
        tokens, steps, played = episodes.tokens, episodes.steps, []
        for step in range(self._settings.num_steps):
            pause()
            log_probabilities = actor(tokens).log_softmax(dim=1)
            actions = choose(step, log_probabilities)
            reached = tokens.gather(1, self._table[actions].mT)
            is_sorted, steps = (reached == self._goal).all(dim=1), steps + 1
            has_ended = is_sorted | (steps >= self._settings.max_episode_steps)
            chosen = log_probabilities.gather(1, actions[:, None])[:, 0]
            played.append((tokens, reached, actions, chosen, is_sorted, has_ended, steps))
            tokens = torch.where(has_ended[:, None], starts[:, step], reached)
            steps = steps.masked_fill(has_ended, 0)
        states, reached, actions, chosen, terminated, ended, lengths = (
            torch.stack(column, dim=-2) for column in zip(*played, strict=True)
        )
        episodes.tokens.copy_(tokens)
        episodes.steps.copy_(steps)
        rewards = torch.full_like(chosen, STEP_REWARD).masked_fill(terminated, SORTED_REWARD)
        if shaping := SHAPING[self._settings.reward]:
            rewards += shaping * (self.distance(states) - self.distance(reached))
        columns = (_running_returns(episodes.returns, rewards, ended), lengths, ended, terminated)
        sums = torch.stack([(column * ended).sum(dim=(1, 2)).float() for column in columns], dim=1)
        return Rollout(states, reached, actions, chosen, rewards, terminated, ended), sums

    def distance(self, states: Int[Tensor, "agent length step env"]) -> Int[Tensor, "agent step env"]:
        """The fewest moves that sort each state."""
        later = [(states[:, at + 1 :] < states[:, at, None]).sum(dim=1) for at in range(states.shape[1] - 1)]
        return torch.stack(later).sum(dim=0)


def _running_returns(
    returns: Float[Tensor, "agent env"], rewards: Float[Tensor, "agent step env"], ended: Bool[Tensor, "agent step env"]
) -> Float[Tensor, "agent step env"]:
    """The episode's return so far at each step. `returns` is moved on to the end of the rollout."""
    running = []
    for step in range(rewards.shape[1]):
        running.append(returns + rewards[:, step])
        returns.copy_(running[-1].masked_fill(ended[:, step], 0))
    return torch.stack(running, dim=1)


def estimate_advantages(
    critic: Forward, rollout: Rollout, settings: PPOSettings
) -> tuple[Float[Tensor, "agent step env"], Float[Tensor, "agent step env"]]:
    """Each observation's value, and its advantage. A truncated step bootstraps from the state that it reached."""

    def valued(states: Int[Tensor, "agent length step env"]) -> Float[Tensor, "agent step env"]:
        parts = states.flatten(2).split(settings.minibatch_size, dim=2)
        return torch.cat([critic(part) for part in parts], dim=2).view_as(rollout.rewards)

    values, ahead = valued(rollout.observations), valued(rollout.reached).masked_fill(rollout.terminated, 0)
    advantages = rollout.rewards + settings.gamma * ahead - values
    carried = ~rollout.ended * (settings.gamma * settings.gae_lambda)
    for step in reversed(range(settings.num_steps - 1)):
        advantages[:, step].addcmul_(carried[:, step], advantages[:, step + 1])
    return values, advantages
