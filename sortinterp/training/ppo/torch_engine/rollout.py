"""Playing every environment of every agent at once, and estimating advantages."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sortinterp.tasks.swap import SHAPING, SORTED_REWARD, STEP_REWARD
from sortinterp.training.ppo.settings import PPOSettings
from sortinterp.training.ppo.torch_engine.networks import Forward
from sortinterp.training.ppo.torch_engine.population import Population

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
