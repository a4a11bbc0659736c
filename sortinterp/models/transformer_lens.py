"""Building real `HookedTransformer`s. Importing this module imports TransformerLens, which takes seconds."""

import warnings
from collections.abc import Mapping

import numpy as np
import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig

from sortinterp.models.architecture import Architecture


def empty_module(config: HookedTransformerConfig) -> HookedTransformer:
    """A model for a config with `init_weights=False`, which leaves torch's global generator alone."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "HookedTransformer is deprecated", DeprecationWarning)
        return HookedTransformer(config, move_to_device=False)


def build_module(architecture: Architecture, weights: Mapping[str, np.ndarray]) -> HookedTransformer:
    """A model on the CPU that holds a copy of `weights`."""
    dtype = torch.float64 if any(array.dtype == np.float64 for array in weights.values()) else torch.float32
    module = empty_module(architecture.to_config(init_weights=False, dtype=dtype))
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(torch.tensor(np.ascontiguousarray(weights[name])))
    return module
