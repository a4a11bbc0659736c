"""The one door to TransformerLens: building its configs, models and caches, and reading its models.

TransformerLens takes seconds to import, so each function here imports it when it is called.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch
    from transformer_lens import ActivationCache, HookedTransformer, HookedTransformerConfig


def is_hooked_transformer(candidate: Any) -> bool:
    """Whether `candidate` is a `HookedTransformer`, without importing TransformerLens to find out."""
    library = sys.modules.get("transformer_lens")
    return library is not None and isinstance(candidate, library.HookedTransformer)


def make_config(**fields: Any) -> HookedTransformerConfig:
    from transformer_lens import HookedTransformerConfig

    return HookedTransformerConfig(**fields)


def make_cache(activations: dict[str, torch.Tensor], module: HookedTransformer, **options: Any) -> ActivationCache:
    from transformer_lens import ActivationCache

    return ActivationCache(activations, module, **options)


def empty_module(config: HookedTransformerConfig) -> HookedTransformer:
    """A model for a config with `init_weights=False`, which leaves torch's global generator alone."""
    from transformer_lens import HookedTransformer

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "HookedTransformer is deprecated", DeprecationWarning)
        return HookedTransformer(config, move_to_device=False)


def parameter_shapes(config: HookedTransformerConfig) -> dict[str, tuple[int, ...]]:
    """The shape of each parameter of such a model, found without allocating any."""
    import torch

    with torch.device("meta"):
        return {name: tuple(parameter.shape) for name, parameter in empty_module(config).named_parameters()}


def build_module(fields: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> HookedTransformer:
    """A model with these config fields that holds a copy of `weights`."""
    import torch

    dtype = torch.float64 if any(array.dtype == np.float64 for array in weights.values()) else torch.float32
    module = empty_module(make_config(**fields, init_weights=False, dtype=dtype))
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(torch.tensor(np.ascontiguousarray(weights[name])))
    return module


def read_weights(module: HookedTransformer) -> dict[str, np.ndarray]:
    """A copy of the model's parameters, in at least single precision. Tied ones appear under each of their names."""
    parameters = {name: each.detach().cpu() for name, each in module.named_parameters(remove_duplicate=False)}
    return {
        name: (each.float() if each.element_size() < 4 else each).numpy().copy() for name, each in parameters.items()
    }
