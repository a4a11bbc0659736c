"""The architecture of an agent, and its limits."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from sortinterp import checks
from sortinterp.models.architecture import Architecture
from sortinterp.tasks.permutations import checked_length

if TYPE_CHECKING:
    from transformer_lens import HookedTransformerConfig

MAX_WIDTH = 1024
MAX_LAYERS = 16
MAX_HEADS = 32


def agent_architecture(
    length: int = 6, d_model: int = 32, *, n_layers: int = 1, n_heads: int = 1, d_head: int | None = None
) -> Architecture:
    """What `agent_config` describes, without the import of TransformerLens."""
    length = checked_length(length)
    d_model = checks.whole("d_model", d_model, 1, MAX_WIDTH)
    return Architecture(
        n_layers=checks.whole("n_layers", n_layers, 1, MAX_LAYERS),
        n_heads=checks.whole("n_heads", n_heads, 1, MAX_HEADS),
        d_model=d_model,
        d_head=d_model if d_head is None else checks.whole("d_head", d_head, 1, MAX_WIDTH),
        n_ctx=length,
        d_vocab=length,
        d_vocab_out=length - 1,
    )


def critic_architecture(actor: Architecture) -> Architecture:
    """The actor's architecture with a single output."""
    return dataclasses.replace(actor, d_vocab_out=1)


def agent_config(
    length: int = 6, d_model: int = 32, *, n_layers: int = 1, n_heads: int = 1, d_head: int | None = None
) -> HookedTransformerConfig:
    """The config of an attention-only agent that sorts `length` items by adjacent swaps.

    Args:
        length: The number of items, from 2 to 64.
        d_model: The width of the residual stream, from 1 to 1,024.
        n_layers: The number of attention layers.
        n_heads: The number of heads in each layer.
        d_head: The width of each head; `d_model` unless given.

    Example:
        >>> si.agent_config(length=6, d_model=32).d_vocab_out
        5
    """
    return agent_architecture(length, d_model, n_layers=n_layers, n_heads=n_heads, d_head=d_head).to_config()
