"""One PPO update of a whole population: collect, estimate advantages, learn. Nothing in it waits on the host."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sortinterp.models.configs import critic_architecture
from sortinterp.training.ppo.runs import AgentRun
from sortinterp.training.ppo.settings import ADAM_BETAS, ADAM_EPSILON, ADVANTAGE_EPSILON, CLIP_EPSILON
from sortinterp.training.ppo.torch_engine.draws import Draws
from sortinterp.training.ppo.torch_engine.networks import Forward, binder
from sortinterp.training.ppo.torch_engine.population import Layout, Population
from sortinterp.training.ppo.torch_engine.rollout import Chooser, collect, episode_sums, estimate_advantages, sampler


class Samples(NamedTuple):
    states: Int[Tensor, "agent length sample"]
    actions: Int[Tensor, "agent 1 sample"]
    log_probabilities: Float[Tensor, "agent 1 sample"]
    values: Float[Tensor, "agent 1 sample"]
    advantages: Float[Tensor, "agent 1 sample"]


class Updater:
    """PPO for runs that differ only in their seeds. Every mean, norm and moment is an agent's own."""

    def __init__(self, runs: Sequence[AgentRun], device: torch.device) -> None:
        shape, self.settings = runs[0].architecture, runs[0].settings
        self.layout = Layout(shape)
        self._binders = binder(shape, device), binder(critic_architecture(shape), device)
        self._draws = Draws([run.seed for run in runs], shape.n_ctx, self.settings, device)
        self.pause: Callable[[], None] = lambda: None  # called often; may raise to cancel

    def update(self, population: Population, learning_rate: Float[Tensor, ""]) -> Float[Tensor, "agent measure"]:
        draws, steps = self._draws, population.steps
        choose = sampler(draws.fractions(steps))
        return self.update_with(population, learning_rate, choose, draws.starts(steps), draws.orders(steps))

    @torch.no_grad()
    def update_with(
        self,
        population: Population,
        learning_rate: Float[Tensor, ""],
        choose: Chooser,
        starts: Int[Tensor, "agent step length env"],
        orders: Int[Tensor, "agent epoch sample"],
    ) -> Float[Tensor, "agent measure"]:
        """An update with all of its randomness given."""
        actor, critic = self._networks(population.weights)
        rollout = collect(actor, population, choose, starts, self.settings, self.pause)
        values, advantages = estimate_advantages(critic, rollout, self.settings)
        columns = (rollout.actions, rollout.log_probabilities, values, advantages)
        samples = Samples(rollout.states.flatten(2), *(column.flatten(1)[:, None] for column in columns))

        measured = []
        for rows in orders.flatten(1)[:, None].split(self.settings.minibatch_size, dim=2):
            self.pause()
            minibatch = Samples(*(column.gather(2, rows.expand(-1, column.shape[1], -1)) for column in samples))
            gradient, measures = self.gradient(population.weights, minibatch)
            norm = self._adam_step(population, gradient, learning_rate)
            measured.append(measures.masked_fill(~norm.isfinite(), math.nan))
        population.steps.add_(self.settings.batch_size)
        return torch.cat([torch.stack(measured).mean(dim=0), episode_sums(rollout)], dim=1)

    @torch.no_grad()
    def can_run(self, population: Population) -> Bool[Tensor, "agent 1"]:
        """Whether each agent's outputs are finite in the states that its environments are in."""
        outputs = torch.cat([network(population.tokens) for network in self._networks(population.weights)], dim=1)
        return outputs.isfinite().flatten(1).all(dim=1, keepdim=True)

    def _networks(self, weights: Float[Tensor, "agent size"]) -> tuple[Forward, Forward]:
        actor, critic = (bind(named) for bind, named in zip(self._binders, self.layout.named(weights), strict=True))
        return actor, critic

    def gradient(
        self, weights: Float[Tensor, "agent size"], minibatch: Samples
    ) -> tuple[Float[Tensor, "agent size"], Float[Tensor, "agent 5"]]:
        """The gradient of each agent's loss, and its policy loss, value loss, entropy, KL and clip fraction."""
        settings, clip = self.settings, self.settings.clip_coef
        deviation, mean = torch.std_mean(minibatch.advantages, dim=2, keepdim=True)
        cost = (mean - minibatch.advantages) / (deviation + ADVANTAGE_EPSILON)
        target = minibatch.values + minibatch.advantages
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            actor, critic = self._networks(weights)
            log_probabilities, value = actor(minibatch.states).log_softmax(dim=1), critic(minibatch.states)
            log_ratio = log_probabilities.gather(1, minibatch.actions) - minibatch.log_probabilities
            ratio = log_ratio.exp()
            held_value = value.clamp(minibatch.values - clip, minibatch.values + clip)
            policy_loss = torch.maximum(cost * ratio, cost * ratio.clamp(1 - clip, 1 + clip))
            value_loss = 0.5 * torch.maximum((value - target).square(), (held_value - target).square())
            entropy = -(log_probabilities.exp() * log_probabilities).sum(dim=1, keepdim=True)
            loss = policy_loss - settings.ent_coef * entropy + settings.vf_coef * value_loss
            (gradient,) = torch.autograd.grad(loss.mean(dim=2).sum(), weights)
        measures = [policy_loss, value_loss, entropy, ratio - 1 - log_ratio, ((ratio - 1).abs() > clip).float()]
        return gradient, torch.cat(measures, dim=1).detach().mean(dim=2)

    def _adam_step(
        self, population: Population, gradient: Float[Tensor, "agent size"], learning_rate: Float[Tensor, ""]
    ) -> Float[Tensor, "agent 1"]:
        """Clip each agent's gradient and take a step. Gives the norms before clipping."""
        norm = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        gradient.mul_((self.settings.max_grad_norm / (norm + CLIP_EPSILON)).clamp(max=1))
        number = population.adam_steps.add_(1).float()
        first_correction, second_correction = (-torch.expm1(number * math.log(beta)) for beta in ADAM_BETAS)
        population.first_moments.lerp_(gradient, 1 - ADAM_BETAS[0])
        population.second_moments.mul_(ADAM_BETAS[1]).addcmul_(gradient, gradient, value=1 - ADAM_BETAS[1])
        root = second_correction.sqrt()
        step = torch.sqrt(population.second_moments, out=gradient).add_(ADAM_EPSILON * root)
        torch.div(population.first_moments, step, out=step)
        population.weights.addcmul_(step, learning_rate * root / first_correction, value=-1)
        return norm
