"""Calling the user's own policy: a function of arrays, a torch module, or a Stable-Baselines3 model."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from jaxtyping import Float, Int

from sortinterp.models.calling import device_of, evaluating, modules_behind, torch_if_imported
from sortinterp.models.protocol import chunks
from sortinterp.tasks.external import AgentTask

Policy = Callable[[Int[np.ndarray, "batch length"]], Float[np.ndarray, "batch action"]]

_BATCH = 4096


def checked_policy(policy: Any, task: AgentTask) -> Policy:
    """`policy` as a function of arrays whose every answer is checked. It is tried once, so that a misfit shows now."""
    function = _of_arrays(policy)
    modules = modules_behind(function)

    def checked(observations: np.ndarray) -> np.ndarray:
        with evaluating(modules):
            parts = (observations[rows] for rows in chunks(len(observations), 1, _BATCH))
            scores = [_checked_scores(function(part.astype(np.int64)), part, task) for part in parts]
        return np.concatenate([np.empty((0, task.n_actions)), *scores])

    trial = task.sample(np.random.default_rng(0), 64)
    if (checked(trial).argmax(axis=1) != checked(trial[::-1])[::-1].argmax(axis=1)).any():
        raise ValueError(
            "the policy chose differently for the same observation, and loops, proofs and explanations need one "
            "choice for each. Return its logits or probabilities in place of a sample. What a random move scores is "
            "in every result, as the baseline."
        )
    return checked


def _of_arrays(policy: Any) -> Callable[[np.ndarray], Any]:
    if hasattr(getattr(policy, "policy", policy), "obs_to_tensor"):
        return _of_baselines(policy)
    if (torch := torch_if_imported()) and isinstance(policy, torch.nn.Module):
        return lambda observations: policy(torch.as_tensor(observations, device=device_of([policy])))
    if not callable(policy):
        raise TypeError(f"a policy is a function from observations to action scores, but got {type(policy).__name__}.")
    return policy


def _of_baselines(model: Any) -> Callable[[np.ndarray], Any]:
    """The action scores of a Stable-Baselines3 model or policy, which returns a sampled action when it is called."""
    policy, name = getattr(model, "policy", model), type(model).__name__
    if not isinstance(policy.action_space, Discrete):
        raise ValueError(f"an agent chooses one of several moves, but this {name} acts in {policy.action_space}.")
    if hasattr(policy, "lstm_actor"):
        raise ValueError(
            f"this {name} remembers earlier observations, and scores, proofs and explanations need one choice for "
            "each observation. To study its first move alone, pass a function that returns its logits from an empty "
            "memory."
        )
    if "action_masks" in inspect.signature(policy.predict).parameters:
        raise ValueError(
            f"this {name} chooses among the moves that a mask allows, and the mask is no part of it. Pass a function "
            "that returns policy.get_distribution(observations, action_masks).distribution.logits."
        )
    normalizer = None if model is policy else _normalizer(model)

    def scores(observations: np.ndarray) -> Any:
        seen, _ = policy.obs_to_tensor(observations if normalizer is None else normalizer.normalize_obs(observations))
        if hasattr(policy, "q_net"):
            return policy.q_net(seen)
        if hasattr(policy, "quantile_net"):
            return policy.quantile_net(seen).mean(dim=1)
        if hasattr(policy, "get_distribution"):
            return policy.get_distribution(seen).distribution.logits
        return np.eye(policy.action_space.n)[policy._predict(seen, deterministic=True).cpu().numpy()]

    return scores


def _normalizer(model: Any) -> Any:
    """The `VecNormalize` of a Stable-Baselines3 model, or None if it reads tokens as they are."""
    if (normalizer := model.get_vec_normalize_env()) is not None:
        return normalizer
    # A model's file holds no statistics of VecNormalize, but the last observations of its training give it away.
    # Loading it with an environment clears those. An on-policy model then still has raw ones, only under VecNormalize.
    if isinstance(model._last_obs, np.ndarray):
        was_rescaled = (model._last_obs % 1 != 0).any()
    else:
        was_rescaled = model._last_original_obs is not None and hasattr(model, "rollout_buffer")
    if was_rescaled:
        raise ValueError(
            f"this {type(model).__name__} was trained on rescaled observations, and does not hold the scale. If that "
            "was VecNormalize, call model.set_env(VecNormalize.load(path, envs)) first. For another wrapper, pass a "
            "function that rescales the observations and returns the model's logits."
        )
    return None


def _checked_scores(answer: Any, observations: np.ndarray, task: AgentTask) -> Float[np.ndarray, "batch action"]:
    wanted = (len(observations), task.n_actions)
    try:
        scores = np.asarray(answer.detach().cpu().double() if hasattr(answer, "detach") else answer, np.float64)
    except (TypeError, ValueError):
        scores = None
    if scores is None or scores.shape != wanted:
        got = f"a {type(answer).__name__}" if scores is None else f"the shape {scores.shape}"
        gives_actions = scores is not None and scores.ndim == 1
        hint = f" For a rule that gives actions, return np.eye({task.n_actions})[actions]." if gives_actions else ""
        raise ValueError(
            f"the policy must return a score for each observation and each action of {task.describe()}, here the "
            f"shape {wanted}, but it returned {got}.{hint}"
        )
    if (is_broken := np.isnan(scores).any(axis=1)).any():
        raise ValueError(f"the policy returned NaN for {observations[is_broken.argmax()].tolist()}. Return numbers.")
    return scores
