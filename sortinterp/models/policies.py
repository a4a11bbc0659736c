"""Calling the user's own policy: a function of arrays, a torch module, or a Stable-Baselines3 model."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.protocol import chunks
from sortinterp.tasks.external import AgentTask

Policy = Callable[[Int[np.ndarray, "batch length"]], Float[np.ndarray, "batch action"]]

_BATCH = 4096


def checked_policy(policy: Any, task: AgentTask) -> Policy:
    """`policy` as a function of arrays whose every answer is checked. It is tried once, so that a misfit shows now."""
    function = _of_arrays(policy)

    def checked(observations: np.ndarray) -> np.ndarray:
        torch = _torch_if_imported()
        with torch.no_grad() if torch else contextlib.nullcontext():
            parts = (observations[rows] for rows in chunks(len(observations), 1, _BATCH))
            scores = [_checked_scores(function(part.astype(np.int64)), part, task) for part in parts]
        return np.concatenate([np.empty((0, task.n_actions)), *scores])

    trial = task.sample(np.random.default_rng(0), 64)
    if (checked(trial).argmax(axis=1) != checked(trial[::-1])[::-1].argmax(axis=1)).any():
        raise ValueError(
            "the policy chose differently for the same observation, and loops, proofs and explanations need one "
            "choice for each. Return its logits or probabilities in place of a sample, and turn off any dropout. "
            "What a random move scores is in every result, as the null."
        )
    return checked


def _of_arrays(policy: Any) -> Callable[[np.ndarray], Any]:
    inner = getattr(policy, "policy", policy)
    if hasattr(inner, "obs_to_tensor"):  # Stable-Baselines3, whose policies return a sampled action when called
        if hasattr(inner, "q_net"):
            return lambda observations: inner.q_net(inner.obs_to_tensor(observations)[0])
        return lambda observations: inner.get_distribution(inner.obs_to_tensor(observations)[0]).distribution.logits
    if (torch := _torch_if_imported()) and isinstance(policy, torch.nn.Module):
        device = next((parameter.device for parameter in policy.parameters()), "cpu")
        return lambda observations: policy(torch.as_tensor(observations, device=device))
    if not callable(policy):
        raise TypeError(f"a policy is a function from observations to action scores, but got {type(policy).__name__}.")
    return policy


def _checked_scores(answer: Any, observations: np.ndarray, task: AgentTask) -> Float[np.ndarray, "batch action"]:
    wanted = (len(observations), task.n_actions)
    try:
        scores = np.asarray(answer.detach().cpu().double() if hasattr(answer, "detach") else answer, np.float64)
    except (TypeError, ValueError):
        scores = None
    if scores is None or scores.shape != wanted:
        got = f"a {type(answer).__name__}" if scores is None else f"the shape {scores.shape}"
        hint = f" For a rule that gives actions, return np.eye({task.n_actions})[actions]." * (
            scores is not None and scores.ndim == 1
        )
        raise ValueError(
            f"the policy must return a score for each observation and each action of {task.describe()}, here the "
            f"shape {wanted}, but it returned {got}.{hint}"
        )
    if (is_broken := np.isnan(scores).any(axis=1)).any():
        raise ValueError(f"the policy returned NaN for {observations[is_broken.argmax()].tolist()}. Return numbers.")
    return scores


def _torch_if_imported() -> Any:
    """`import_module` waits for any thread that is half way through importing it."""
    return importlib.import_module("torch") if sys.modules.get("torch") else None
