"""Playing the environments: random draws, choosing moves, stepping, resetting, and estimating advantages.

The step and the draws are compiled copies of `SwapTask.step` and `streams.random_bits`: one call into NumPy costs more
than ten whole steps here. The tests hold them equal.
"""

import numpy as np
from jaxtyping import Float, Integer

from sortinterp.tasks.swap import SORTED_REWARD, STEP_REWARD
from sortinterp.training.ppo.engines import MEASURES
from sortinterp.training.ppo.kernel import one_layer, tabulated
from sortinterp.training.ppo.kernel.compiling import compiled, inlined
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
from sortinterp.training.ppo.kernel.simd import LANES, exp, load, log, maximum, splat, store, where
from sortinterp.training.ppo.streams import GOLDEN, MIXERS, SHIFTS

_RETURN, _LENGTH, _EPISODES, _SORTED = map(
    MEASURES.index, ("episode_return", "episode_length", "episodes", "sorted_episodes")
)
_SORTED_REWARD, _STEP_REWARD = np.float32(SORTED_REWARD), np.float32(STEP_REWARD)
_GOLDEN, _MIXER_1, _MIXER_2 = (np.uint64(number) for number in (GOLDEN, *MIXERS))
_SHIFT_1, _SHIFT_2, _SHIFT_3 = (np.uint64(shift) for shift in SHIFTS)

Tokens = Integer[np.ndarray, " length"]
Measures = Float[np.ndarray, " measure"]


@compiled
def collect(work: Workspace, use_cells: bool, steps_done: int, measures: Measures) -> None:
    """Play `num_steps` steps in each environment, and value the states that they are left in."""
    rollout, envs, block, settings = work.rollout, work.envs, work.acting, work.settings
    count, tokens, records = settings.num_envs, rollout.tokens, rollout.records
    batch = count * settings.num_steps
    for env in range(count):
        for position in range(tokens.shape[1]):
            tokens[env, position] = tokens[batch + env, position]
        envs.misplaced[env] = _misplaced(tokens[env])
        tabulated.locate(tokens[env], rollout.cells[env])

    _select_step(envs, 0)
    one_layer.forward(work, use_cells, envs.rows, block)
    for first in range(0, batch, count):
        _choose(block, records[first : first + count], tokens.shape[1] - 1, settings.action_key, steps_done + first)
        _select_step(envs, first + count)
        if _swap(rollout, envs, settings, first):
            # An episode that ran out of time would have gone on, so its last reward gains the value of where it is.
            for env in range(count):
                tabulated.locate(tokens[first + count + env], rollout.cells[first + count + env])
            one_layer.forward(work, use_cells, envs.rows, block)
            for env in range(count):
                if envs.misplaced[env] and not records[first + env, GOES_ON]:
                    records[first + env, REWARD] += settings.gamma * block.outputs[VALUE, env]
        for env in range(count):
            row = np.uint64(first + count + env)
            if not records[np.uint64(first + env), GOES_ON]:
                _finish(envs, env, measures)
                envs.misplaced[env] = _restart(tokens[row], random_bits(settings.reset_key, steps_done + first + env))
            tabulated.locate(tokens[row], rollout.cells[row])
        one_layer.forward(work, use_cells, envs.rows, block)
    for env in range(count):
        records[batch + env, OLD_VALUE] = block.outputs[VALUE, env]


@inlined
def _select_step(envs: Environments, first: int) -> None:
    for env in range(len(envs.steps)):
        envs.rows[env] = first + env


@inlined
def _choose(block: Block, records: Float[np.ndarray, "env field"], actions: int, key: np.uint64, counter: int) -> None:
    """Sample each environment's swap, by where a uniform draw falls among the cumulative probabilities."""
    outputs, scratch = block.outputs, block.grads
    for env in range(len(records)):
        scratch[ACTION, env] = random_fraction(key, counter + env)
    for at in range(0, len(records), LANES):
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
    for env in range(len(records)):
        records[env, ACTION], records[env, LOG_PROBABILITY] = scratch[ACTION, env], scratch[LOG_PROBABILITY, env]
        records[env, OLD_VALUE] = outputs[VALUE, env]


@inlined
def _swap(rollout: Rollout, envs: Environments, settings: Settings, first: int) -> bool:
    """Write each environment's next state and reward, and say whether any episode ran out of time."""
    any_truncated = False
    for env in range(settings.num_envs):
        row = np.uint64(first + env)
        before, after, records = rollout.tokens[row], rollout.tokens[envs.rows[env]], rollout.records[row]
        for position in range(len(before)):
            after[position] = before[position]
        at = np.uint32(records[ACTION])
        beside = np.uint32(at + 1)
        left, right = before[at], before[beside]
        after[at], after[beside] = right, left
        misplaced = envs.misplaced[env] + (left == at) + (right == beside) - (right == at) - (left == beside)
        steps = envs.steps[env] + 1
        reward = _STEP_REWARD if misplaced else _SORTED_REWARD
        reward += settings.shaping * np.float32(2 * (left > right) - 1)
        is_late = steps >= settings.max_episode_steps
        records[REWARD], records[GOES_ON] = reward, (misplaced != 0) & (not is_late)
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
def estimate_advantages(records: Float[np.ndarray, "sample field"], settings: Settings) -> None:
    """Generalised advantage estimation, backwards in time. Nothing flows across the end of an episode."""
    for row in range(settings.num_envs * settings.num_steps - 1, -1, -1):
        now, following = records[np.uint64(row)], records[np.uint64(row + settings.num_envs)]
        ahead = following[OLD_VALUE] + settings.gae_lambda * following[ADVANTAGE]
        now[TARGET] = now[REWARD] + settings.gamma * now[GOES_ON] * ahead
        now[ADVANTAGE] = now[TARGET] - now[OLD_VALUE]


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
