"""Playing the environments: sampling swaps, stepping, resetting, and estimating advantages."""

import numpy as np
from jaxtyping import Float, Integer

from sortinterp.tasks.swap import SORTED_REWARD, STEP_REWARD
from sortinterp.training.ppo.engines import MEASURES
from sortinterp.training.ppo.kernel import networks, tabulated
from sortinterp.training.ppo.kernel.memory import (
    ACTION,
    ADVANTAGE,
    GOES_ON,
    LOG_PROBABILITY,
    LOGITS,
    OLD_VALUE,
    REWARD,
    TARGET,
    VALUE,
    Block,
    Environments,
    Rollout,
    Settings,
    Workspace,
)
from sortinterp.training.ppo.kernel.compiling import compiled, inlined
from sortinterp.training.ppo.kernel.elementary import exp, log, random_bits, random_fraction, shuffle
from sortinterp.training.ppo.kernel.simd import LANES, load, maximum, splat, store, where

_RETURN, _LENGTH, _EPISODES, _SORTED = map(
    MEASURES.index, ("episode_return", "episode_length", "episodes", "sorted_episodes")
)
_SORTED_REWARD, _STEP_REWARD = np.float32(SORTED_REWARD), np.float32(STEP_REWARD)

Tokens = Integer[np.ndarray, " length"]
Measures = Float[np.ndarray, " measure"]


@compiled
def collect(work: Workspace, use_cells: bool, steps_done: int, measures: Measures) -> None:
    """Play `num_steps` steps in each environment, and value the states that they are left in."""
    rollout, envs, block, settings = work.rollout, work.envs, work.acting, work.settings
    count, tokens, facts = settings.num_envs, rollout.tokens, rollout.facts
    batch = count * settings.num_steps
    for env in range(count):
        for position in range(tokens.shape[1]):
            tokens[env, position] = tokens[batch + env, position]
        envs.misplaced[env] = _misplaced(tokens[env])
        tabulated.locate(tokens[env], rollout.cells[env])

    _point_at(envs, 0)
    networks.forward(work, use_cells, envs.rows, block)
    for first in range(0, batch, count):
        _choose(block, facts[first : first + count], tokens.shape[1] - 1, settings.action_key, steps_done + first)
        _point_at(envs, first + count)
        if _swap(rollout, envs, settings, first):
            # An episode that ran out of time would have gone on, so its last reward gains the value of where it is.
            for env in range(count):
                tabulated.locate(tokens[first + count + env], rollout.cells[first + count + env])
            networks.forward(work, use_cells, envs.rows, block)
            for env in range(count):
                if envs.misplaced[env] and not facts[first + env, GOES_ON]:
                    facts[first + env, REWARD] += settings.gamma * block.outputs[VALUE, env]
        for env in range(count):
            row = np.uint64(first + count + env)
            if not facts[np.uint64(first + env), GOES_ON]:
                _finish(envs, env, measures)
                envs.misplaced[env] = _restart(tokens[row], random_bits(settings.reset_key, steps_done + first + env))
            tabulated.locate(tokens[row], rollout.cells[row])
        networks.forward(work, use_cells, envs.rows, block)
    for env in range(count):
        facts[batch + env, OLD_VALUE] = block.outputs[VALUE, env]


@inlined
def _point_at(envs: Environments, first: int) -> None:
    for env in range(len(envs.steps)):
        envs.rows[env] = first + env


@inlined
def _choose(block: Block, facts: Float[np.ndarray, "env fact"], actions: int, key: np.uint64, counter: int) -> None:
    """Sample each environment's swap, by where a uniform draw falls among the cumulative probabilities."""
    outputs, scratch = block.outputs, block.slopes
    for env in range(len(facts)):
        scratch[ACTION, env] = random_fraction(key, counter + env)
    for at in range(0, len(facts), LANES):
        highest, running = load(outputs, (LOGITS, at)), splat(0)
        for lane in range(LOGITS + 1, LOGITS + actions):
            highest = maximum(highest, load(outputs, (lane, at)))
        for lane in range(LOGITS, LOGITS + actions):
            running += exp(load(outputs, (lane, at)) - highest)
            store(scratch, (lane, at), running)
        threshold, choice, logit = load(scratch, (ACTION, at)) * running, splat(0), load(outputs, (LOGITS, at))
        for action in range(1, actions):
            is_past = load(scratch, (LOGITS + action - 1, at)) <= threshold
            choice = where(is_past, action, choice)
            logit = where(is_past, load(outputs, (LOGITS + action, at)), logit)
        store(scratch, (ACTION, at), choice)
        store(scratch, (LOG_PROBABILITY, at), logit - highest - log(running))
    for env in range(len(facts)):
        facts[env, ACTION], facts[env, LOG_PROBABILITY] = scratch[ACTION, env], scratch[LOG_PROBABILITY, env]
        facts[env, OLD_VALUE] = outputs[VALUE, env]


@inlined
def _swap(rollout: Rollout, envs: Environments, settings: Settings, first: int) -> bool:
    """Write each environment's next state and reward, and say whether any episode ran out of time."""
    any_truncated = False
    for env in range(settings.num_envs):
        row = np.uint64(first + env)
        before, after, facts = rollout.tokens[row], rollout.tokens[envs.rows[env]], rollout.facts[row]
        for position in range(len(before)):
            after[position] = before[position]
        at = np.uint32(facts[ACTION])
        beside = np.uint32(at + 1)
        left, right = before[at], before[beside]
        after[at], after[beside] = right, left
        misplaced = envs.misplaced[env] + (left == at) + (right == beside) - (right == at) - (left == beside)
        steps = envs.steps[env] + 1
        reward = _STEP_REWARD if misplaced else _SORTED_REWARD
        reward += settings.shaping * np.float32(2 * (left > right) - 1)
        is_late = steps >= settings.max_episode_steps
        facts[REWARD], facts[GOES_ON] = reward, (misplaced != 0) & (not is_late)
        envs.misplaced[env], envs.steps[env] = misplaced, steps
        envs.returns[env] += reward
        any_truncated |= is_late & (misplaced != 0)
    return any_truncated


@inlined
def _finish(envs: Environments, env: int, measures: Measures) -> None:
    measures[_RETURN] += envs.returns[env]
    measures[_LENGTH] += envs.steps[env]
    measures[_EPISODES] += 1
    measures[_SORTED] += envs.misplaced[env] == 0
    envs.returns[env] = envs.steps[env] = 0


@inlined
def _misplaced(tokens: Tokens) -> int:
    count = 0
    for position in range(len(tokens)):
        count += tokens[position] != position
    return count


@inlined
def _restart(tokens: Tokens, key: np.uint64) -> int:
    """Draw an unsorted permutation, and give the number of its misplaced tokens."""
    misplaced = 0
    while misplaced == 0:
        shuffle(tokens, len(tokens), key)
        misplaced, key = _misplaced(tokens), random_bits(key, len(tokens))
    return misplaced


@compiled
def estimate_advantages(facts: Float[np.ndarray, "sample fact"], settings: Settings) -> None:
    """Generalised advantage estimation, backwards in time. Nothing flows across the end of an episode."""
    for row in range(settings.num_envs * settings.num_steps - 1, -1, -1):
        now, following = facts[np.uint64(row)], facts[np.uint64(row + settings.num_envs)]
        ahead = following[OLD_VALUE] + settings.gae_lambda * following[ADVANTAGE]
        now[TARGET] = now[REWARD] + settings.gamma * now[GOES_ON] * ahead
        now[ADVANTAGE] = now[TARGET] - now[OLD_VALUE]
