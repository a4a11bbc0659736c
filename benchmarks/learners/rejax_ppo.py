"""Rejax, with the same network and environment in JAX and the whole loop compiled.

The network computes only the last position's query and output, which is the fastest form short of folding.
"""

import distrax
import jax
import numpy as np
import optax
from flax import linen as nn
from gymnax.environments import spaces
from jax import numpy as jnp
from rejax import PPO

from sortinterp.tasks.swap import SORTED_REWARD, STEP_REWARD
from sortinterp.training.ppo.settings import PPOSettings

OURS = PPOSettings()


class AdjacentSwap:
    default_params = None

    def __init__(self, length):
        self.length = length

    def action_space(self, params):
        return spaces.Discrete(self.length - 1)

    def observation_space(self, params):
        return spaces.Box(0, self.length - 1, (self.length,))

    def reset(self, key, params):
        # A sorted start, one in length!, is reversed: a loop to redraw it would only slow this peer down.
        tokens = jax.random.permutation(key, self.length)
        tokens = jnp.where((jnp.diff(tokens) > 0).all(), tokens[::-1], tokens)
        return tokens, (tokens, 0)

    def step(self, key, state, action, params):
        tokens, steps = state
        tokens = tokens.at[action].set(tokens[action + 1]).at[action + 1].set(tokens[action])
        is_sorted = (jnp.diff(tokens) > 0).all()
        done = is_sorted | (steps + 1 >= OURS.max_episode_steps)
        state = jax.tree.map(lambda a, b: jnp.where(done, a, b), self.reset(key, params)[1], (tokens, steps + 1))
        return state[0], state, jnp.where(is_sorted, SORTED_REWARD, STEP_REWARD), done, {}


class Transformer(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, tokens):
        length, start = tokens.shape[-1], nn.initializers.normal(0.8 / self.width**0.5)
        query, key, value, out = (nn.Dense(self.width, kernel_init=start) for _ in range(4))
        residual = nn.Embed(length, self.width, embedding_init=start)(tokens.astype(jnp.int32))
        residual += self.param("positions", start, (length, self.width))
        scores = jnp.einsum("bd,bjd->bj", query(residual[:, -1]), key(residual)) / self.width**0.5
        attended = jnp.einsum("bj,bjd->bd", nn.softmax(scores), value(residual))
        return nn.Dense(self.outputs, kernel_init=start)(residual[:, -1] + out(attended))


class Actor(nn.Module):
    logits: Transformer

    def __call__(self, tokens, key):
        return self.action_log_prob(tokens, key)

    def action_log_prob(self, tokens, key):
        return distrax.Categorical(self.logits(tokens)).sample_and_log_prob(seed=key)

    def log_prob_entropy(self, tokens, action):
        policy = distrax.Categorical(self.logits(tokens))
        return policy.log_prob(action), policy.entropy()

    def greedy(self, tokens):
        return self.logits(tokens).argmax(axis=-1)


class Critic(nn.Module):
    values: Transformer

    def __call__(self, tokens):
        return self.values(tokens)[:, 0]


class Learner:
    def __init__(self, length, width, seed):
        self.ppo = PPO(
            env=AdjacentSwap(length),
            env_params=None,
            eval_callback=None,
            actor=Actor(Transformer(width, length - 1)),
            critic=Critic(Transformer(width, 1)),
            num_epochs=OURS.update_epochs,
            clip_eps=OURS.clip_coef,
            **{name: getattr(OURS, name) for name in ("num_envs", "num_steps", "num_minibatches", "gamma")},
            **{name: getattr(OURS, name) for name in ("gae_lambda", "ent_coef", "vf_coef")},
        )
        state = self.ppo.init_state(jax.random.PRNGKey(seed))

        # Rejax clips each element and uses Adam's usual epsilon. This is the nearest it comes to the paper's settings.
        optimiser = optax.chain(optax.clip_by_global_norm(OURS.max_grad_norm), optax.adam(OURS.learning_rate, eps=1e-5))
        for name in ("actor_ts", "critic_ts"):
            old = getattr(state, name)
            state = state.replace(**{name: old.create(apply_fn=(), params=old.params, tx=optimiser)})
        self.state = jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)), state)  # no weak types: one compile
        self.loop = jax.jit(lambda state, n: jax.lax.fori_loop(0, n, lambda _, s: self.ppo.train_iteration(s), state))

    def train(self, updates):
        self.state = jax.block_until_ready(self.loop(self.state, updates))
        return 1024 * updates

    def act(self, tokens):
        return np.asarray(self.ppo.actor.apply(self.state.actor_ts.params, tokens, method="greedy"))
