"""One transformer's weights: plain arrays until the `HookedTransformer` is asked for, and that model from then on."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from sortinterp.models.architecture import Architecture
from sortinterp.models.transformer_lens import build_module, read_weights
from sortinterp.models.transformer_lens import is_hooked_transformer as is_hooked_transformer

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer

Weights = dict[str, np.ndarray]


def initial_weights(architecture: Architecture, normals: Callable[[tuple[int, ...]], np.ndarray]) -> Weights:
    """Weights as TransformerLens starts them: matrices from N(0, 0.8^2 / d_model), biases at 0 and gains at 1.

    `normals(shape)` gives standard normal draws, and is called for each matrix in turn.
    """
    spread = 0.8 / math.sqrt(architecture.d_model)
    return {
        name: (normals(shape) * spread if "W_" in name else np.full(shape, name.endswith(".w"))).astype(np.float32)
        for name, shape in architecture.parameter_shapes().items()
    }


def check_weights(architecture: Architecture, weights: Mapping[str, np.ndarray]) -> None:
    """Refuse weights whose names, shapes or types do not fit the architecture, and name each misfit."""
    if architecture.n_layers > len(weights):
        raise ValueError(f"{len(weights)} tensors do not fit a config with {architecture.n_layers:,} layers.")
    shapes = architecture.parameter_shapes()
    faults = [f"{name} is missing" for name in shapes if name not in weights]
    for name, array in weights.items():
        if name not in shapes:
            faults.append(f"{name} is unexpected")
        elif array.shape != shapes[name]:
            faults.append(f"{name} has shape {array.shape} in place of {shapes[name]}")
        elif array.dtype not in (np.float32, np.float64):
            faults.append(f"{name} holds {array.dtype} in place of float32")
    if faults:
        raise ValueError(f"the tensors do not fit the config: {'; '.join(faults)}.")


def check_finite(weights: Mapping[str, np.ndarray]) -> None:
    """Refuse weights that hold NaN or infinity. TransformerLens would hide some of them, as zeros."""
    if broken := [name for name, array in weights.items() if not np.isfinite(array).all()]:
        raise ValueError(f"the model has NaN or infinite values in {', '.join(broken)}. Restore or retrain it.")


class Network:
    """A transformer's architecture and weights. Once `module` has been read, that model is the only truth."""

    def __init__(self, architecture: Architecture, weights: Mapping[str, np.ndarray]) -> None:
        check_weights(architecture, weights)
        self._architecture = architecture
        self._weights = dict(weights)
        self._module: HookedTransformer | None = None

    @classmethod
    def from_module(cls, module: HookedTransformer) -> Network:
        """Wrap `module` itself, not a copy, so that later edits and hooks count."""
        network = cls.__new__(cls)
        network._architecture, network._weights, network._module = Architecture.from_config(module.cfg), {}, module
        return network

    @property
    def is_built(self) -> bool:
        return self._module is not None

    @property
    def module(self) -> HookedTransformer:
        if self._module is None:
            self._module, self._weights = build_module(self._architecture.config_fields(), self._weights), {}
        return self._module

    @property
    def architecture(self) -> Architecture:
        return self._architecture if self._module is None else Architecture.from_config(self._module.cfg)

    def weights(self) -> Weights:
        """A copy of the current parameters, under TransformerLens's names."""
        if self._module is None:
            return {name: array.copy() for name, array in self._weights.items()}
        return read_weights(self._module)

    def alteration(self) -> str | None:
        """What makes the model compute anything other than its weights say: a hook or a replaced part."""
        if self._module is None:
            return None
        from torch.nn import Identity
        from torch.nn.modules import module as torch_modules

        if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
            return "torch has a global forward hook"
        for name, part in self._module.named_modules():
            if part._forward_hooks or part._forward_pre_hooks:
                return f"it has a hook on {name or 'the whole model'}"
            is_stock = type(part).__module__.startswith("transformer_lens.") or type(part) is Identity
            if not is_stock or "forward" in vars(part):
                return f"{name or 'the whole model'} is not TransformerLens's own"
        return None

    def copy(self) -> Network:
        """A network with the current weights, and none of the hooks."""
        return Network(self.architecture, self.weights())
