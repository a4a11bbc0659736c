"""The one door to TransformerLens: building its configs, models and caches, and reading its models.

TransformerLens takes seconds to import, so each function here imports it when it is called.
"""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch
    from transformer_lens import ActivationCache, HookedTransformer, HookedTransformerConfig


# What a bridge's config and a HookedTransformerConfig have in common, where it decides what the model computes.
_BRIDGE_FIELDS = (
    *("n_layers", "n_heads", "d_model", "d_head", "n_ctx", "act_fn", "attn_only", "attention_dir", "eps", "final_rms"),
    *("normalization_type", "gated_mlp", "parallel_attn_mlp", "positional_embedding_type", "rotary_dim", "rotary_base"),
    *("rotary_adjacent_pairs", "attn_scale", "use_attn_scale", "scale_attn_by_inverse_layer_idx"),
    *("attn_scores_soft_cap", "output_logits_soft_cap"),
)
_CHECKED_POSITIONS = 192  # more than any task has


def is_hooked_transformer(candidate: Any) -> bool:
    """Whether `candidate` is a `HookedTransformer`, without importing TransformerLens to find out."""
    library = sys.modules.get("transformer_lens")  # another thread may be half way through importing it
    return isinstance(candidate, getattr(library, "HookedTransformer", ()))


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


def as_hooked_transformer(model: Any) -> HookedTransformer:
    """A `HookedTransformer` itself, or a checked copy of a `TransformerBridge` or of a Hugging Face model.

    A bridge is copied because some of its hooks silently differ from those of the same name in a `HookedTransformer`.
    """
    if is_hooked_transformer(model):
        return model
    classes = {each.__name__ for each in type(model).__mro__}
    if not classes & {"TransformerBridge", "PreTrainedModel"}:
        raise TypeError(
            f"expected a HookedTransformer, a TransformerBridge or a Hugging Face model, "
            f"but got {type(model).__name__}."
        )
    import torch
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    with torch.random.fork_rng([]):
        if "PreTrainedModel" in classes:  # a bridge replaces the parts of the model that it wraps
            model = build_bridge_from_module(copy.deepcopy(model), type(model).__name__, hf_config=model.config)
        try:
            module = _copy_of_bridge(model)
            fault = _difference(model, module)
        except (KeyError, RuntimeError, AssertionError, ValueError) as error:
            fault = f"its weights do not fit one ({error!r})"
    if fault:
        raise ValueError(
            f"this {model.cfg.architecture} cannot be copied into a HookedTransformer: {fault}. GPT-2, GPT-NeoX, Llama "
            "and native bridges can, once any hooks are removed. For another, build the HookedTransformer yourself."
        )
    return module


def _copy_of_bridge(bridge: Any) -> HookedTransformer:
    tensors = {name: each.detach().cpu() for name, each in bridge.tl_parameters().items()}
    weights = {name: (each.float() if each.element_size() < 4 else each).numpy() for name, each in tensors.items()}
    fields = {name: getattr(bridge.cfg, name) for name in _BRIDGE_FIELDS}
    fields |= {"d_vocab": len(weights["embed.W_E"]), "d_vocab_out": weights["unembed.W_U"].shape[1], "device": "cpu"}
    fields["d_mlp"] = None if fields["attn_only"] else weights["blocks.0.mlp.W_in"].shape[1]
    if rotary := getattr(bridge.cfg, "rope_parameters", None):
        fields["rotary_base"] = rotary["rope_theta"]
        fields["rotary_dim"] = int(fields["d_head"] * rotary.get("partial_rotary_factor", 1))
    if bridge.cfg.architecture == "TransformerLensNative" and fields["positional_embedding_type"] == "rotary":
        fields["rotary_adjacent_pairs"] = True  # whatever its config says
    return build_module(fields, weights)


def _difference(bridge: Any, module: HookedTransformer) -> str | None:
    """In words, how the logits of a bridge without dropout differ from its copy's; None if by rounding alone."""
    import torch

    config, parameter = module.cfg, next(bridge.parameters())
    shape = 4, min(config.n_ctx, _CHECKED_POSITIONS)
    tokens = torch.from_numpy(np.random.default_rng(0).integers(config.d_vocab, size=shape))
    modes = {part: part.training for part in (*bridge.modules(), *bridge.original_model.modules())}
    try:
        bridge.eval()
        with torch.no_grad():
            theirs, ours = bridge(tokens.to(parameter.device)).cpu(), module(tokens)
    finally:
        for part, mode in modes.items():
            part.training = mode
    gap, allowed = (theirs - ours).abs().max(), max(1e-4, 8 * torch.finfo(parameter.dtype).eps) * ours.abs().max()
    return None if gap <= allowed else f"the copy's logits differ from its own by up to {gap:.2g}"
