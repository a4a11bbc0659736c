"""PPO from top to bottom: collect, estimate advantages, and step down the loss of each minibatch."""

import numpy as np
from jaxtyping import Bool, Float, Integer

from sortinterp.training.ppo.engines import MEASURES
from sortinterp.training.ppo.kernel.adam import step_constants
from sortinterp.training.ppo.kernel.compiling import compiled, entry_point, unpack
from sortinterp.training.ppo.kernel.memory import (
    ACTION,
    ADVANTAGE,
    BLOCK,
    LOG_PROBABILITY,
    LOGITS,
    OLD_VALUE,
    TARGET,
    VALUE,
    WEIGHT,
    Workspace,
)
from sortinterp.training.ppo.kernel.products import Matrix
from sortinterp.training.ppo.kernel.rollout import collect, estimate_advantages, layers_of, random_bits, review, shuffle
from sortinterp.training.ppo.kernel.simd import (
    LANES,
    WIDE,
    exp,
    flush_denormals,
    fma,
    load,
    load_wide,
    log,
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

AVERAGED = MEASURES.index("episode_return")  # the measures before this one are means over minibatches
_POLICY_LOSS, _VALUE_LOSS, _ENTROPY, _KL, _CLIPPED = map(
    MEASURES.index, ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")
)

Minibatch = Float[np.ndarray, "field sample"]


@entry_point
def run_updates(
    packed_networks: np.ndarray,
    packed_workspace: np.ndarray,
    steps_done: int,
    adam_steps: int,
    learning_rates: Float[np.ndarray, " update"],
    history: Float[np.ndarray, "update measure"],
    cancelled: Bool[np.ndarray, " 1"],
) -> int:
    """Run an update for each learning rate, and give how many were done before a divergence or a cancellation."""
    nets, work, was_flushing = unpack(packed_networks), unpack(packed_workspace), flush_denormals(True)
    layers, settings, order, block = layers_of(nets), work.settings, work.rollout.order, nets.learning
    batch = settings.num_envs * settings.num_steps
    size = batch // settings.num_minibatches
    layers.refold(nets)
    for update in range(len(learning_rates)):
        measures = history[update]
        if len(work.task.table):
            collect(nets, work, steps_done, measures)
        else:
            review(nets, work)
        estimate_advantages(work.rollout.records, settings)
        for epoch in range(settings.update_epochs):
            shuffle(order, batch, random_bits(random_bits(settings.minibatch_key, steps_done), epoch))
            for first in range(0, batch, size):
                gather(work.rollout.records, order[first:], size, work.rollout.minibatch)
                for start in range(0, size, BLOCK):
                    rows = order[first + start :]
                    layers.forward(nets, work.rollout, rows, block)
                    policy_loss(work, block.outputs, block.grads, start, measures)
                    value_loss(work, block.outputs, block.grads, start, measures)
                    layers.backward(nets, work.rollout, rows, block)
                norm = np.sqrt(layers.weight_gradients(nets))
                if not np.isfinite(norm) or cancelled[0]:
                    flush_denormals(was_flushing)
                    return update
                adam_steps += 1
                constants = step_constants(adam_steps, learning_rates[update], norm, settings.max_grad_norm)
                layers.step(nets, work.adam, constants)
        for measure in range(AVERAGED):
            measures[measure] /= settings.update_epochs * settings.num_minibatches
        steps_done += batch
    flush_denormals(was_flushing)
    return len(learning_rates)


@compiled
def gather(
    records: Float[np.ndarray, "state field"], rows: Integer[np.ndarray, " sample"], size: int, out: Minibatch
) -> None:
    """Lay out the records of the samples `rows`, and normalise their advantages.

    `out[WEIGHT]` is 1 / size for a sample, and 0 for the padding that fills the last block.
    """
    group, mean, variance = registers(LANES), splat(0), splat(0)
    for at in range(0, out.shape[1], LANES):
        for slot in range(LANES):
            group[slot] = load(records, (rows[np.uint64(at + slot)], 0))
        transpose(group)
        for field in range(TARGET + 1):
            store(out, (field, at), group[field])
        mean = fma(group[ADVANTAGE], load(out, (WEIGHT, at)), mean)
    centre = total(mean)
    for at in range(0, out.shape[1], LANES):
        deviation = load(out, (ADVANTAGE, at)) - centre
        variance = fma(deviation * deviation, load(out, (WEIGHT, at)), variance)
    scale = 1 / (np.sqrt(total(variance) * size / (size - 1)) + ADVANTAGE_EPSILON)
    for at in range(0, out.shape[1], LANES):
        store(out, (ADVANTAGE, at), (load(out, (ADVANTAGE, at)) - centre) * scale)


@compiled
def policy_loss(
    work: Workspace, outputs: Matrix, grads: Matrix, start: int, measures: Float[np.ndarray, " measure"]
) -> None:
    """The clipped surrogate and the entropy bonus, for the block that begins at sample `start`."""
    minibatch, settings, actions = work.rollout.minibatch, work.settings, work.settings.n_actions
    losses = entropies = divergences = clipped = zero = zeros_like(load_wide(outputs, (0, 0)))
    for at in range(0, outputs.shape[1], WIDE):
        action, weight = load_wide(minibatch, (ACTION, start + at)), load_wide(minibatch, (WEIGHT, start + at))
        highest = load_wide(outputs, (LOGITS, at))
        for lane in range(LOGITS + 1, LOGITS + actions):
            highest = maximum(highest, load_wide(outputs, (lane, at)))
        denominator = moment = chosen = option = zero
        for lane in range(LOGITS, LOGITS + actions):
            logit = load_wide(outputs, (lane, at)) - highest
            unnormalised = exp(logit)
            store(grads, (lane, at), unnormalised)
            denominator += unnormalised
            moment = fma(unnormalised, logit, moment)
            chosen = where(action == option, logit, chosen)
            option += 1.0
        reciprocal, log_denominator = 1.0 / denominator, log(denominator)
        mean_logit = moment * reciprocal

        log_ratio = chosen - log_denominator - load_wide(minibatch, (LOG_PROBABILITY, start + at))
        ratio = exp(log_ratio)
        clamped = minimum(1 + settings.clip_coef, maximum(1 - settings.clip_coef, ratio))
        cost = zero - load_wide(minibatch, (ADVANTAGE, start + at)) * weight
        losses += maximum(cost * clamped, cost * ratio)
        entropies = fma(log_denominator - mean_logit, weight, entropies)
        divergences = fma(ratio - 1.0 - log_ratio, weight, divergences)
        clipped += where(clamped == ratio, zero, weight)

        # d log p(chosen) / d logit = [chosen] - p, and d entropy / d logit = -p (logit - mean logit).
        chosen_grad = where(cost * ratio >= cost * clamped, cost * ratio, zero)
        bonus, centre, option = weight * settings.ent_coef, highest + mean_logit, zero
        for lane in range(LOGITS, LOGITS + actions):
            probability = load_wide(grads, (lane, at)) * reciprocal
            through_all = fma(bonus, load_wide(outputs, (lane, at)) - centre, zero - chosen_grad)
            store(grads, (lane, at), fma(probability, through_all, where(action == option, chosen_grad, zero)))
            option += 1.0
    measures[_POLICY_LOSS] += total(losses)
    measures[_ENTROPY] += total(entropies)
    measures[_KL] += total(divergences)
    measures[_CLIPPED] += total(clipped)


@compiled
def value_loss(
    work: Workspace, outputs: Matrix, grads: Matrix, start: int, measures: Float[np.ndarray, " measure"]
) -> None:
    """Half the larger of two squared errors: the value's, and that of the value clamped near its old one."""
    minibatch, settings = work.rollout.minibatch, work.settings
    losses = splat(0)
    for at in range(0, outputs.shape[1], LANES):
        value, old = load(outputs, (VALUE, at)), load(minibatch, (OLD_VALUE, start + at))
        target, weight = load(minibatch, (TARGET, start + at)), load(minibatch, (WEIGHT, start + at))
        error = value - target
        clamped = minimum(old + settings.clip_coef, maximum(old - settings.clip_coef, value)) - target
        losses = fma(maximum(clamped * clamped, error * error), weight, losses)
        store(grads, (VALUE, at), where(clamped * clamped > error * error, 0.0, error * weight * settings.vf_coef))
    measures[_VALUE_LOSS] += 0.5 * total(losses)
