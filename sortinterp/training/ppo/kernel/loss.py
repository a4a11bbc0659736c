"""PPO's loss on a minibatch, and its gradient with respect to the logits and the value."""

import numpy as np
from jaxtyping import Float, Integer

from sortinterp.training.ppo.engines import MEASURES
from sortinterp.training.ppo.kernel.memory import (
    ACTION,
    ADVANTAGE,
    LOG_PROBABILITY,
    LOGITS,
    OLD_VALUE,
    TARGET,
    VALUE,
    WEIGHT,
    Workspace,
)
from sortinterp.training.ppo.kernel.compiling import compiled
from sortinterp.training.ppo.kernel.elementary import exp, log
from sortinterp.training.ppo.kernel.simd import (
    LANES,
    WIDE,
    fma,
    load,
    load_wide,
    maximum,
    minimum,
    registers,
    splat,
    store,
    total,
    transpose,
    where,
    zeros_like,
)
from sortinterp.training.ppo.settings import ADVANTAGE_EPSILON

_POLICY_LOSS, _VALUE_LOSS, _ENTROPY, _KL, _CLIPPED = map(
    MEASURES.index, ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")
)

Minibatch = Float[np.ndarray, "fact sample"]


@compiled
def gather(
    facts: Float[np.ndarray, "state fact"], rows: Integer[np.ndarray, " sample"], size: int, out: Minibatch
) -> None:
    """Lay out the facts of the samples `rows`, and normalise their advantages.

    `out[WEIGHT]` is 1 / size for a sample, and 0 for the padding that fills the last block.
    """
    group, mean, variance = registers(LANES), splat(0), splat(0)
    for at in range(0, out.shape[1], LANES):
        for slot in range(LANES):
            group[slot] = load(facts, (rows[np.uint64(at + slot)], 0))
        transpose(group)
        for fact in range(TARGET + 1):
            store(out, (fact, at), group[fact])
        mean = fma(group[ADVANTAGE], load(out, (WEIGHT, at)), mean)
    centre = total(mean)
    for at in range(0, out.shape[1], LANES):
        deviation = load(out, (ADVANTAGE, at)) - centre
        variance = fma(deviation * deviation, load(out, (WEIGHT, at)), variance)
    scale = 1 / (np.sqrt(total(variance) * size / (size - 1)) + ADVANTAGE_EPSILON)
    for at in range(0, out.shape[1], LANES):
        store(out, (ADVANTAGE, at), (load(out, (ADVANTAGE, at)) - centre) * scale)


@compiled
def policy_loss(work: Workspace, start: int, measures: Float[np.ndarray, " measure"]) -> None:
    """The clipped surrogate and the entropy bonus, for the block that begins at sample `start`."""
    outputs, slopes, minibatch = work.learning.outputs, work.learning.slopes, work.rollout.minibatch
    settings, actions = work.settings, len(work.actor.tables.direct)
    losses = entropies = divergences = clipped = zero = zeros_like(load_wide(outputs, (0, 0)))
    for at in range(0, outputs.shape[1], WIDE):
        action, weight = load_wide(minibatch, (ACTION, start + at)), load_wide(minibatch, (WEIGHT, start + at))
        highest = load_wide(outputs, (LOGITS, at))
        for lane in range(LOGITS + 1, LOGITS + actions):
            highest = maximum(highest, load_wide(outputs, (lane, at)))
        denominator = moment = chosen = option = zero
        for lane in range(LOGITS, LOGITS + actions):
            logit = load_wide(outputs, (lane, at)) - highest
            odds = exp(logit)
            store(slopes, (lane, at), odds)
            denominator += odds
            moment = fma(odds, logit, moment)
            chosen = where(action == option, logit, chosen)
            option += 1.0
        reciprocal, log_denominator = 1.0 / denominator, log(denominator)
        mean_logit = moment * reciprocal

        log_ratio = chosen - log_denominator - load_wide(minibatch, (LOG_PROBABILITY, start + at))
        ratio = exp(log_ratio)
        held = minimum(1 + settings.clip_coef, maximum(1 - settings.clip_coef, ratio))
        cost = zero - load_wide(minibatch, (ADVANTAGE, start + at)) * weight
        losses += maximum(cost * held, cost * ratio)
        entropies = fma(log_denominator - mean_logit, weight, entropies)
        divergences = fma(ratio - 1.0 - log_ratio, weight, divergences)
        clipped += where(held == ratio, zero, weight)

        # d log p(chosen) / d logit = [chosen] - p, and d entropy / d logit = -p (logit - mean logit).
        pull = where(cost * ratio >= cost * held, cost * ratio, zero)
        bonus, centre, option = weight * settings.ent_coef, highest + mean_logit, zero
        for lane in range(LOGITS, LOGITS + actions):
            probability = load_wide(slopes, (lane, at)) * reciprocal
            through_all = fma(bonus, load_wide(outputs, (lane, at)) - centre, zero - pull)
            store(slopes, (lane, at), fma(probability, through_all, where(action == option, pull, zero)))
            option += 1.0
    measures[_POLICY_LOSS] += total(losses)
    measures[_ENTROPY] += total(entropies)
    measures[_KL] += total(divergences)
    measures[_CLIPPED] += total(clipped)


@compiled
def value_loss(work: Workspace, start: int, measures: Float[np.ndarray, " measure"]) -> None:
    """Half the larger of two squared errors: the value's, and that of the value held near its old one."""
    outputs, slopes, minibatch = work.learning.outputs, work.learning.slopes, work.rollout.minibatch
    settings = work.settings
    losses = splat(0)
    for at in range(0, outputs.shape[1], LANES):
        value, old = load(outputs, (VALUE, at)), load(minibatch, (OLD_VALUE, start + at))
        target, weight = load(minibatch, (TARGET, start + at)), load(minibatch, (WEIGHT, start + at))
        error = value - target
        held = minimum(old + settings.clip_coef, maximum(old - settings.clip_coef, value)) - target
        losses = fma(maximum(held * held, error * error), weight, losses)
        store(slopes, (VALUE, at), where(held * held > error * error, 0.0, error * weight * settings.vf_coef))
    measures[_VALUE_LOSS] += 0.5 * total(losses)
