"""PPO as a textbook has it, by autograd through `HookedTransformer` in float64: the judge of both engines."""

from dataclasses import dataclass

import numpy as np
import torch

from sortinterp.models.configs import critic_architecture
from sortinterp.models.transformer_lens import build_module
from sortinterp.training.ppo.engines import Experience
from sortinterp.training.ppo.streams import Purpose, observed, stream_key


@dataclass
class Played:
    """A rollout, as [step, env] arrays. `states` are the true ones, with one more step: where the play ends."""

    states: np.ndarray
    actions: np.ndarray


class PlainPPO:
    def __init__(self, run, checkpoint):
        self.settings, self.task, self.steps = run.settings, run.task, checkpoint.steps
        self.observation_key = stream_key(run.seed, Purpose.OBSERVATIONS)
        shapes = run.architecture, critic_architecture(run.architecture)
        actor, critic = checkpoint.weights
        self.names = list(actor), list(critic)
        self.actor, self.critic = (
            build_module(shape.config_fields(), {name: array.astype(np.float64) for name, array in weights.items()})
            for shape, weights in zip(shapes, (actor, actor | critic), strict=True)
        )
        if self.settings.shared_critic:
            for name, part in self.actor.named_children():
                if name != "unembed":
                    setattr(self.critic, name, part)
        self.parameters = list(dict.fromkeys([*self.actor.parameters(), *self.critic.parameters()]))
        self.optimiser = torch.optim.Adam(self.parameters, lr=self.settings.learning_rate, eps=1e-5)
        self.episode_steps = checkpoint.episodes.steps.copy()

    def outputs(self, states):
        tokens = torch.tensor(np.asarray(states, np.int64))
        return self.actor(tokens)[:, -1], self.critic(tokens)[:, -1, 0]

    def experience(self, played):
        """What the agent saw, and the rewards and episode ends, by the rules of the task."""
        task, settings, states = self.task, self.settings, played.states[:-1]
        reached, rewards = states.copy(), np.zeros(played.actions.shape)
        for sample, action in np.ndenumerate(played.actions):
            reached[sample] = states[sample][task.table[action]]
            if settings.reward == "shaped":
                rewards[sample] = 0.1 * (task.distance(states[sample]) - task.distance(reached[sample]))
        terminated = (reached == np.arange(task.length)).all(axis=2)
        rewards += np.where(terminated, 1, -0.001)
        ended = terminated.copy()
        for step in range(len(ended)):
            self.episode_steps += 1
            ended[step] |= self.episode_steps >= settings.max_episode_steps
            self.episode_steps[ended[step]] = 0
        counters = self.steps + np.arange(rewards.size).reshape(rewards.shape)
        self.steps += rewards.size
        seen = observed(task, self.observation_key, counters, states)
        seen_after = observed(task, self.observation_key, counters + settings.num_envs, reached)
        return Experience(seen, seen_after, played.actions, rewards, terminated, ended)

    @torch.no_grad()
    def samples(self, played):
        """The columns of a rollout, `Played` or `Experience`, with advantages by their definition as a sum."""
        settings, given = self.settings, played if isinstance(played, Experience) else self.experience(played)
        (steps, envs, length), actions, ended = given.observations.shape, given.actions.ravel(), given.ended
        states, reached = given.observations.reshape(-1, length), given.reached.reshape(-1, length)
        logits, values = self.outputs(states)
        ahead = ~given.terminated.ravel() * self.outputs(reached)[1].numpy()
        deltas = given.rewards.ravel() + settings.gamma * ahead - values.numpy()
        advantages = np.zeros((steps, envs))
        for step, env in np.ndindex(steps, envs):
            for later in range(step, steps):
                advantages[step, env] += (settings.gamma * settings.gae_lambda) ** (later - step) * deltas[
                    later * envs + env
                ]
                if ended[later, env]:
                    break
        advantages, actions = torch.tensor(advantages.ravel()), torch.tensor(actions.astype(np.int64))
        log_probabilities = torch.distributions.Categorical(logits=logits).log_prob(actions)
        return torch.tensor(states.astype(np.int64)), actions, log_probabilities, values, advantages

    def loss(self, states, actions, old_log_probabilities, old_values, advantages):
        settings, targets = self.settings, old_values + advantages
        logits, values = self.outputs(states)
        policy = torch.distributions.Categorical(logits=logits)
        log_ratio = policy.log_prob(actions) - old_log_probabilities
        ratio, clip = log_ratio.exp(), settings.clip_coef
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        held = old_values + (values - old_values).clamp(-clip, clip)
        measures = {
            "policy_loss": torch.max(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)).mean(),
            "value_loss": 0.5 * torch.max((values - targets) ** 2, (held - targets) ** 2).mean(),
            "entropy": policy.entropy().mean(),
            "approx_kl": (ratio - 1 - log_ratio).mean(),
            "clip_fraction": ((ratio - 1).abs() > clip).double().mean(),
        }
        total = (
            measures["policy_loss"]
            - settings.ent_coef * measures["entropy"]
            + settings.vf_coef * measures["value_loss"]
        )
        return total, {name: value.item() for name, value in measures.items()}

    def gradient(self, played):
        """The gradient of the loss over the whole rollout, as one minibatch."""
        self.optimiser.zero_grad()
        self.loss(*self.samples(played))[0].backward()
        return self._named(lambda parameter: parameter.grad.numpy())

    def update(self, played, orders):
        """One update, with the samples of each epoch in the given order. Gives the mean of each measure."""
        samples, measured = self.samples(played), []
        for order in orders:
            for rows in np.split(np.asarray(order, np.int64), self.settings.num_minibatches):
                total, measures = self.loss(*(column[rows] for column in samples))
                self.optimiser.zero_grad()
                total.backward()
                torch.nn.utils.clip_grad_norm_(self.parameters, self.settings.max_grad_norm)
                self.optimiser.step()
                measured.append(measures)
        return {name: np.mean([each[name] for each in measured]) for name in measured[0]}

    def weights(self):
        return self._named(lambda parameter: parameter.detach().numpy())

    def _named(self, read):
        models = zip((self.actor, self.critic), self.names, strict=True)
        return [{name: read(model.get_parameter(name)) for name in names} for model, names in models]


def assert_same_weights(ours, theirs, atol):
    for our_weights, their_weights in zip(ours, theirs, strict=True):
        assert our_weights.keys() == their_weights.keys()
        for name, array in our_weights.items():
            np.testing.assert_allclose(array, their_weights[name], rtol=1e-6, atol=atol, err_msg=name)
