"""Running a model with our hooks beside the user's. Ours act after theirs, and only ours are removed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.agent import Agent, as_agent
from sortinterp.models.network import check_finite
from sortinterp.models.protocol import AdaptedModel, adapted, chunks

if TYPE_CHECKING:
    import torch

Edit = Callable[["torch.Tensor"], "torch.Tensor | None"]
"""Takes an activation, and returns the one to use in its place, or None to leave it."""


def probed(model: Any) -> AdaptedModel:
    """`model` under the protocol, unless its weights are broken: TransformerLens would hide that."""
    subject = adapted(model)
    check_finite(subject.network.weights())
    return subject


def probed_agent(model: Any) -> Agent:
    """`model` as an agent. One that outputs a sequence is refused: its last output would pass for a swap."""
    if isinstance(model, AdaptedModel) and not isinstance(model, Agent):
        raise ValueError(
            f"this probe needs an agent, which chooses swaps, but got a {type(model).__name__}. To score that, use "
            "sortinterp.evaluate. If it is a compiled swap policy, pass it to sortinterp.Agent.from_model first."
        )
    return as_agent(model)


def checked_logits(logits: np.ndarray) -> np.ndarray:
    """`logits`, unless they hold NaN, which `argmax` would take for a choice."""
    if np.isnan(logits).any():
        raise ValueError("the model's output holds NaN. Check its hooks, and the size of its weights.")
    return logits


@contextmanager
def hooked(model: AdaptedModel, edits: Mapping[str, Edit]) -> Iterator[None]:
    """Apply each edit at the hook point of its name, for the length of the block."""
    with ExitStack() as stack:
        for name, edit in edits.items():
            point = model.model.hook_dict[name]
            stack.enter_context(point.register_forward_hook(lambda _point, _input, value, edit=edit: edit(value)))
        yield


def run(
    model: AdaptedModel, tokens: Int[np.ndarray, "batch position"], names: Iterable[str] = ()
) -> tuple[Float[torch.Tensor, "batch output column"], dict[str, torch.Tensor]]:
    """The output logits of one forward pass, and the activations at the hook points named."""
    import torch

    kept: dict[str, torch.Tensor] = {}

    def keeper(name: str) -> Edit:
        # A copy, since a later hook of the user's may edit the same tensor in place.
        return lambda value: kept.__setitem__(name, value.clone())

    with torch.no_grad(), hooked(model, {name: keeper(name) for name in names}):
        return model.adapter.outputs(model.model(model.on_device(tokens))), kept


def input_chunks(model: AdaptedModel, tokens: Int[np.ndarray, "batch position"]) -> Iterator[slice]:
    """Slices of `tokens` so small that every layer's activations can be kept at once."""
    architecture = model.network.architecture
    return chunks(len(tokens), architecture.activation_floats(tokens.shape[1]) * max(1, architecture.n_layers))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A float64 copy on the CPU, which keeps no larger tensor alive."""
    return tensor.detach().cpu().double().numpy().copy()
