"""The hand-built agent, whose attention rises with the token and whose swap is at its largest gap."""

import numpy as np

from sortinterp.models.agent import Agent
from sortinterp.models.configs import agent_architecture
from sortinterp.models.network import Network
from sortinterp.tasks.permutations import checked_length

_SCORE_RANGE = 2.0  # from the smallest token to the largest; mild, so that float32 keeps every gap in the pattern


def reference_agent(length: int = 6) -> Agent:
    """An agent built by hand: attention rises with the token, and it swaps where attention falls most.

    Dimension 0 of its residual stream holds the token, and the other `length` a one-hot position.

    Example:
        >>> si.reference_agent(length=6).act([3, 1, 2, 6, 4, 5])
        3
    """
    length = checked_length(length)
    width = length + 1
    architecture = agent_architecture(length, width)
    weights = {name: np.zeros(shape, np.float32) for name, shape in architecture.parameter_shapes().items()}
    weights["embed.W_E"][:, 0] = np.linspace(0, _SCORE_RANGE, length)
    weights["pos_embed.W_pos"][:, 1:] = np.eye(length)

    # A constant query against dimension 0 makes the score equal that dimension.
    weights["blocks.0.attn.b_Q"][0, 0] = np.sqrt(width)
    weights["blocks.0.attn.W_K"][0, 0, 0] = 1

    # Copying the one-hot positions leaves the attention row in the last residual.
    weights["blocks.0.attn.W_V"][0, 1:, 1:] = weights["blocks.0.attn.W_O"][0, 1:, 1:] = np.eye(length)

    # Logit a is p[a] - p[a+1], scaled so that the policy is confident. The bias cancels the last position's one-hot.
    differences = length**2 * (np.eye(length, length - 1) - np.eye(length, length - 1, k=-1))
    weights["unembed.W_U"][1:] = differences
    weights["unembed.b_U"][:] = -differences[-1]
    return Agent(Network(architecture, weights))
