"""Stochastic gradient Langevin dynamics around a model's weights. Importing this module imports torch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from sortinterp.probes.llc.result import LLCEstimate, SGLDSettings

NOISE, BATCHES = range(2)  # the purposes that an estimate draws random numbers for
_CHECK_EVERY = 50  # looking for a divergence makes the host wait for the device


class Objective(NamedTuple):
    """A loss over flat weights.

    Attributes:
        origin: The model's own weights.
        losses: Draws a batch, and returns each chain's loss on it and the loss at `origin`.
        description: The loss, in words.
    """

    origin: Float[Tensor, " weights"]
    losses: Callable[[Float[Tensor, "chain weights"]], tuple[Float[Tensor, " chain"], Float[Tensor, ""]]]
    description: str


def stream_seed(seed: int, purpose: int) -> int:
    """A seed for one purpose, unrelated to that of any other seed or purpose."""
    return int(np.random.SeedSequence(seed, spawn_key=[0x11C, purpose]).generate_state(1)[0])


def sample(objective: Objective, settings: SGLDSettings, on_steps: Callable[[int], object]) -> LLCEstimate:
    """Run all chains as one batch: w += -(step_size / 2) (nbeta grad L + localization (w - w*)) + N(0, step_size)."""
    origin, half_step = objective.origin, settings.step_size / 2
    weights = origin.repeat(settings.chains, 1).requires_grad_()
    noise = torch.empty_like(weights)
    generator = torch.Generator(origin.device).manual_seed(stream_seed(settings.seed, NOISE))
    record = origin.new_full((settings.steps, settings.chains + 1), math.nan)
    for step in range(settings.steps):
        with torch.enable_grad():
            losses, baseline = objective.losses(weights)
            gradient = _gradient(losses, weights)
        with torch.no_grad():
            record[step, :-1], record[step, -1] = losses, baseline
            weights.lerp_(origin, half_step * settings.localization)
            weights.add_(gradient, alpha=-half_step * settings.nbeta)
            weights.add_(noise.normal_(generator=generator), alpha=math.sqrt(settings.step_size))
            if step == 0 and not baseline.isfinite():
                raise ValueError(f"the loss of the model itself is {baseline.item()}. It must be finite to be sampled.")
            # The weights and not the loss are watched, since TransformerLens turns NaN attention into zeros.
            if (step % _CHECK_EVERY == 0 or step == settings.steps - 1) and not weights.isfinite().all():
                record[step, :-1] = math.nan
                break
        on_steps(1)
    values = record.nan_to_num(math.nan, math.nan, math.nan).cpu().double().numpy().T
    return LLCEstimate(values[:-1], values[-1], settings, objective.description, len(origin))


def _gradient(losses: Float[Tensor, " chain"], weights: Float[Tensor, "chain weights"]) -> Tensor:
    gradient = torch.autograd.grad(losses.sum(), weights, allow_unused=True)[0] if losses.requires_grad else None
    if gradient is None:
        raise ValueError(
            "the loss does not depend on the parameters of the module that it is given. Compute it from that "
            "module, and with no detach() or torch.no_grad()."
        )
    return gradient
