"""The Gymnasium environment `sortinterp/AdjacentSwap-v0`."""

from typing import Any

import gymnasium
import numpy as np
from jaxtyping import Int

from sortinterp import checks
from sortinterp.tasks.inputs import as_batch, ranks
from sortinterp.tasks.swap import SHAPING, SwapTask

Tokens = Int[np.ndarray, " length"]

_BAR, _BACKGROUND = (0, 114, 178), (255, 255, 255)


class AdjacentSwap(gymnasium.Env[np.ndarray, Any]):
    """Sort a permutation of 0..length-1. Action i swaps the items at positions i and i+1.

    An episode starts uniformly among the unsorted permutations, or at `options={"start": sequence}`. Reaching sorted
    order earns +1 and terminates; any other step earns -0.001. With `reward="shaped"`, a swap gains 0.1 more for
    removing an inversion and loses 0.1 for adding one. Registration adds Gymnasium's time limit of 1,000 steps.
    """

    metadata = {"render_modes": ["ansi", "human", "rgb_array"], "render_fps": 4}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(self, length: int = 6, reward: str = "sparse", render_mode: str | None = None) -> None:
        self.task = SwapTask(length)
        self.length = self.task.length
        self.render_mode = checks.one_of("render_mode", render_mode, [None, *self.metadata["render_modes"]])
        self.observation_space = gymnasium.spaces.MultiDiscrete(np.full(self.length, self.task.n_tokens))
        self.action_space = gymnasium.spaces.Discrete(self.task.n_actions)
        self._reward = checks.one_of("reward", reward, SHAPING)
        self._tokens = np.arange(self.length)
        self._last_action: int | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Tokens, dict[str, Any]]:
        super().reset(seed=seed)
        checks.known_settings(options or {}, ["start"])
        if options:
            start = ranks(as_batch(options["start"]).values, self.length)
            if len(start) != 1 or self.task.distance(start[0]) == 0:
                raise ValueError(f"an episode starts from one unsorted sequence, but got {options['start']!r}.")
        else:
            start = self.task.sample(self.np_random, 1)
        self._tokens, self._last_action = start[0], None
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Tokens, float, bool, bool, dict[str, Any]]:
        self._last_action = checks.whole("action", action, 0, self.task.n_actions - 1)
        (state,), (reward,), (is_sorted,) = self.task.step(
            self._tokens[None], np.array([self._last_action]), self._reward
        )
        self._tokens = state
        return self._observe(), float(reward), bool(is_sorted), False, {}

    def render(self) -> Any:
        """The sequence as text, with the pair that was last swapped in brackets; or as a picture of bars."""
        if self.render_mode is None:
            gymnasium.logger.warn('render() needs a mode: pass render_mode="ansi" to gymnasium.make.')
            return None
        if self.render_mode == "rgb_array":
            is_bar = np.arange(self.length)[::-1, None] <= self._tokens
            return np.where(is_bar[..., None], _BAR, _BACKGROUND).astype(np.uint8).repeat(16, axis=0).repeat(16, axis=1)
        items = [str(token) for token in self._tokens]
        if self._last_action is not None:
            left, right = self.task.swaps[self._last_action]
            items[left], items[right] = "[" + items[left], items[right] + "]"
        if self.render_mode == "ansi":
            return " ".join(items)
        print(*items)
        return None

    def _observe(self) -> Tokens:
        if self.render_mode == "human":
            self.render()
        return self._tokens.copy()
