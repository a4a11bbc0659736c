"""Playing every environment of every agent at once, and estimating advantages."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sortinterp.tasks.permutations import permutations
from sortinterp.tasks.swap import SHAPING, SORTED_REWARD, STEP_REWARD
from sortinterp.training.ppo.settings import PPOSettings
from sortinterp.training.ppo.streams import GOLDEN, MIXERS, SHIFTS, Purpose, stream_key
from sortinterp.training.ppo.torch_engine.engine import Population
from sortinterp.training.ppo.torch_engine.networks import Forward

Chooser = Callable[[int, Float[Tensor, "agent swap env"]], Int[Tensor, "agent env"]]


class Rollout(NamedTuple):
    states: Int[Tensor, "agent length step env"]
    reached: Int[Tensor, "agent length step env"]  # after the swap and before any reset
    actions: Int[Tensor, "agent step env"]
    log_probabilities: Float[Tensor, "agent step env"]
    rewards: Float[Tensor, "agent step env"]
    is_sorted: Bool[Tensor, "agent step env"]
    has_ended: Bool[Tensor, "agent step env"]
    episode_returns: Float[Tensor, "agent step env"]  # so far
    episode_steps: Int[Tensor, "agent step env"]


def sampler(fractions: Float[Tensor, "agent step env"]) -> Chooser:
    """Choose each swap by where a uniform draw falls among the cumulative probabilities."""

    def choose(step: int, log_probabilities: Float[Tensor, "agent swap env"]) -> Int[Tensor, "agent env"]:
        return (log_probabilities[:, :-1].exp().cumsum(dim=1) <= fractions[:, step, None]).sum(dim=1)

    return choose


def collect(
    actor: Forward,
    population: Population,
    choose: Chooser,
    starts: Int[Tensor, "agent step length env"],
    settings: PPOSettings,
    pause: Callable[[], None],
) -> Rollout:
    """Play `num_steps` steps, and leave the environments in `population` where they end."""
    tokens, steps, returns = population.tokens, population.episode_steps, population.episode_returns
    goal = torch.arange(tokens.shape[1], device=tokens.device)[:, None]
    played = []
    for step in range(settings.num_steps):
        pause()
        log_probabilities = actor(tokens).log_softmax(dim=1)
        actions = choose(step, log_probabilities)
        places = actions[:, None] + goal[:2]
        pair = tokens.gather(1, places)
        reached = tokens.scatter(1, places, pair.flip(1))
        is_sorted = (reached == goal).all(dim=1)
        rewards = torch.full_like(returns, STEP_REWARD).masked_fill(is_sorted, SORTED_REWARD)
        if shaping := SHAPING[settings.reward]:
            rewards = rewards + shaping * (pair[:, 0] - pair[:, 1]).sign()
        steps, returns = steps + 1, returns + rewards
        has_ended = is_sorted | (steps >= settings.max_episode_steps)
        chosen = log_probabilities.gather(1, actions[:, None])[:, 0]
        played.append((tokens, reached, actions, chosen, rewards, is_sorted, has_ended, returns, steps))
        tokens = torch.where(has_ended[:, None], starts[:, step], reached)
        steps, returns = steps.masked_fill(has_ended, 0), returns.masked_fill(has_ended, 0)
    rollout = Rollout(*(torch.stack(column, dim=-2) for column in zip(*played, strict=True)))
    population.tokens.copy_(tokens)
    population.episode_steps.copy_(steps)
    population.episode_returns.copy_(returns)
    return rollout


def estimate_advantages(
    critic: Forward, rollout: Rollout, settings: PPOSettings
) -> tuple[Float[Tensor, "agent step env"], Float[Tensor, "agent step env"]]:
    """Each state's value, and its advantage. A truncated step bootstraps from the state that it reached."""

    def valued(states: Int[Tensor, "agent length step env"]) -> Float[Tensor, "agent step env"]:
        parts = states.flatten(2).split(settings.minibatch_size, dim=2)
        return torch.cat([critic(part) for part in parts], dim=2).view_as(rollout.rewards)

    values, ahead = valued(rollout.states), valued(rollout.reached).masked_fill(rollout.is_sorted, 0)
    advantages = rollout.rewards + settings.gamma * ahead - values
    carried = ~rollout.has_ended * (settings.gamma * settings.gae_lambda)
    for step in reversed(range(settings.num_steps - 1)):
        advantages[:, step].addcmul_(carried[:, step], advantages[:, step + 1])
    return values, advantages


def episode_sums(rollout: Rollout) -> Float[Tensor, "agent 4"]:
    """The returns and lengths of the episodes that ended, their count, and the count of the sorted ones."""
    columns = (rollout.episode_returns, rollout.episode_steps, rollout.has_ended, rollout.is_sorted)
    return torch.stack([(column * rollout.has_ended).sum(dim=(1, 2)).float() for column in columns], dim=1)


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
