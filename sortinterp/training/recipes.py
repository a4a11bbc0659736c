"""PPO settings that train accurate agents at lengths where the paper's do not. See docs/long-sequences.md."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

LONG_SEQUENCES: Mapping[str, Any] = MappingProxyType(
    {
        "reward": "shaped",
        "gamma": 0.5,
        "learning_rate": 1e-3,
        "anneal_lr": True,
        "ent_coef": 0.1,
        "max_episode_steps": 100,
    }
)

LONG_SEQUENCE_STEPS: Mapping[int, int] = MappingProxyType({8: 3_000_000, 12: 4_000_000, 16: 6_000_000})
"""The environment steps that the recipe takes at each length."""
