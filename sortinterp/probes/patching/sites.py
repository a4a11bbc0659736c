"""Sites: the activations that can be patched, where a model keeps them, and how their axes are laid out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sortinterp import checks
from sortinterp.models.adapter import Adapter
from sortinterp.models.architecture import Architecture

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Site:
    """An activation that every layer has. In attention scores and patterns, a position is a destination row."""

    name: str
    position_axis: int = 1
    head_axis: int | None = None

    def hook_name(self, layer: int) -> str:
        return f"blocks.{layer}.{'' if self.head_axis is None else 'attn.'}hook_{self.name}"

    def n_heads(self, architecture: Architecture) -> int:
        """The length of the head axis. Grouped-query models have fewer keys and values than heads."""
        shared = architecture.options.get("n_key_value_heads") if self.name in ("k", "v") else None
        return shared or architecture.n_heads

    def by_position(self, activation: torch.Tensor) -> torch.Tensor:
        """A view of the activation as `[batch, position, head, feature]`, with one head where it has none."""
        return activation[:, :, None] if self.head_axis is None else activation.movedim(self.position_axis, 1)

    def masked_like(self, edited: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
        """`edited`, but with the attention mask of `original`, which scores hold as minus infinity."""
        return edited.where(original.isfinite(), original) if self.name == "attn_scores" else edited


_SITES = (
    Site("resid_pre"),
    *(Site(name, head_axis=2) for name in "qkv"),
    *(Site(name, position_axis=2, head_axis=1) for name in ("attn_scores", "pattern")),
    Site("z", head_axis=2),
    *map(Site, ("attn_out", "resid_mid", "mlp_out", "resid_post")),
)


def sites_of(architecture: Architecture) -> dict[str, Site]:
    """The sites that a model has, in the order of the forward pass."""
    absent = {"resid_mid", "mlp_out"} if architecture.d_mlp is None else set()
    if architecture.options.get("parallel_attn_mlp"):
        absent.add("resid_mid")
    return {site.name: site for site in _SITES if site.name not in absent and architecture.n_layers > 0}


def find_site(architecture: Architecture, name: Any) -> Site:
    """The site of that name, or an error that lists those that the model has."""
    sites = sites_of(architecture)
    if not isinstance(name, str) or name not in sites:
        hint = "" if any(name == site.name for site in _SITES) else checks.suggestion(name, sites)
        raise ValueError(f"this model has no site {name!r}.{hint} It has: {', '.join(sites) or 'none'}.")
    return sites[name]


def one_or_more(name: str, given: Any) -> list[Any]:
    """A value or a collection of values as a list."""
    is_single = isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", None) == 0
    values = [given] if is_single else list(given)
    if not values:
        raise ValueError(f"{name} is empty. Name at least one, or leave it out.")
    return values


def chosen(name: str, given: Any, count: int, first: int = 0) -> list[int]:
    """Of `count` numbers from `first`, those given, each once; all of them for None."""
    if given is None:
        return list(range(first, first + count))
    numbers = (checks.whole(f"each of {name}", each, first, first + count - 1) for each in one_or_more(name, given))
    return list(dict.fromkeys(numbers))


def chosen_tokens(adapter: Adapter, positions: Any, n_tokens: int) -> list[int]:
    """Positions, in which the first item is 0 and BOS is -1, as indices into a model's tokens."""
    try:
        numbers = chosen("positions", positions, n_tokens, first=-len(adapter.prefix))
    except ValueError as error:
        raise ValueError(f"{error} Positions count from the first item, never from the end; -1 is BOS.") from None
    return (np.array(numbers) + len(adapter.prefix)).tolist()
