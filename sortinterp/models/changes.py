"""Finding what has been done to a `HookedTransformer` that its config and weights do not say.

No list of known changes would be complete. So the model is held against a twin, newly built from its config and sharing
its weights: part by part, and by its output on a sample.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.architecture import Architecture
from sortinterp.models.transformer_lens import empty_module

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer

Shortcut = Callable[[Int[np.ndarray, "batch position"]], Float[np.ndarray, "batch last_positions output"]]

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
_SAMPLE_TOKENS = 1024
_MOST_POSITIONS = 128
_TOLERANCE = 1e-3  # of the largest logit; float32 rounding in sharp attention stays well below it
_BOOK_KEEPING = frozenset({"training", "is_caching", "context_level"})  # attributes that change as a model is used


def first_hook(module: HookedTransformer) -> str | None:
    """A sentence that names a forward hook on the model, or None if it has none."""
    from torch.nn.modules import module as torch_modules

    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return "torch has a global forward hook"
    hooked = (name for name, part in module.named_modules() if any(getattr(part, table) for table in _HOOK_TABLES))
    return next((f"it has a hook on {name or 'the whole model'}" for name in hooked), None)


@contextmanager
def hooks_suspended(module: HookedTransformer) -> Iterator[None]:
    """Run the model without its forward hooks, and put them back on exit."""
    tables = [getattr(part, table) for part in module.modules() for table in _HOOK_TABLES]
    kept = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, hooks in zip(tables, kept, strict=True):
            table.update(hooks)


def stock_twin(module: HookedTransformer, architecture: Architecture) -> HookedTransformer:
    """The model that `architecture` describes, sharing whichever of the parameters of `module` fit it."""
    import torch

    first = next(module.parameters())
    stock = empty_module(architecture.to_config(init_weights=False, dtype=module.cfg.dtype, device=str(first.device)))
    torch.nn.Module.to(stock, first.device, first.dtype)
    shapes = _shapes(stock)
    own = module.named_parameters(remove_duplicate=False)
    fitting = {name: each.detach() for name, each in own if shapes.get(name) == each.shape}
    stock.load_state_dict(fitting, strict=False, assign=True)
    return stock


def changed_parameters(module: HookedTransformer, stock: HookedTransformer) -> str | None:
    """A sentence that names the parameters that were added, removed or reshaped, or None if none were."""
    names = sorted({name for name, _ in _shapes(module).items() ^ _shapes(stock).items()})
    return f"its parameters are not those of its config ({', '.join(names[:4])})" if names else None


def changed_part(module: HookedTransformer, stock: HookedTransformer) -> str | None:
    """A sentence that names a part whose class, methods, settings or buffers differ from the twin's, or None."""
    if parameters := changed_parameters(module, stock):
        return parameters
    parts = dict(module.named_modules(remove_duplicate=False))
    for name, twin in stock.named_modules():
        part = parts.get(name)
        if not isinstance(part, type(twin)) or _overrides_a_method(part, type(twin)):
            return f"{name or 'the whole model'} is not TransformerLens's own"
        for attribute, value in (vars(twin) | twin._buffers).items():
            if attribute not in _BOOK_KEEPING and _differs(getattr(part, attribute, None), value):
                return f"{name}.{attribute} is not what its config gives".lstrip(".")
    return None


def changed_output(module: HookedTransformer, stock: HookedTransformer, shortcut: Shortcut | None = None) -> str | None:
    """A sentence if, on seeded tokens, the model's logits are not the twin's or the shortcut's; otherwise None."""
    import torch

    config, device = stock.cfg, next(stock.parameters()).device
    positions = min(config.n_ctx, _MOST_POSITIONS)
    count = int(np.clip(2**22 // (positions * config.d_vocab_out), 1, _SAMPLE_TOKENS // positions))
    tokens = np.random.default_rng(0).integers(config.d_vocab, size=(count, positions))
    if config.d_vocab >= positions:  # half without repeats, as most tasks have them
        tokens[::2] = np.random.default_rng(0).random((count, config.d_vocab)).argsort()[::2, :positions]
    with torch.no_grad(), torch.random.fork_rng([]):  # a part of the user's may draw, as dropout does
        real, expected = (
            each(torch.as_tensor(tokens, device=device)).cpu().double().numpy() for each in (module, stock)
        )
    if real.shape != expected.shape or not _close(real, expected):
        return "its output is not what its config and weights give"
    if shortcut is not None and not _close(real[:, -(quick := shortcut(tokens)).shape[1] :], quick):
        return "its output is not what the fast path computes from its weights"
    return None


def _close(real: np.ndarray, expected: np.ndarray) -> bool:
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(real, expected, rtol=0, atol=_TOLERANCE * scale + 1e-7, equal_nan=True)


def _shapes(module: HookedTransformer) -> dict[str, tuple[int, ...]]:
    return {name: tuple(each.shape) for name, each in module.named_parameters(remove_duplicate=False)}


def _overrides_a_method(part: Any, stock_class: type) -> bool:
    added = [vars(part), *(vars(each) for each in type(part).__mro__ if each not in stock_class.__mro__)]
    names = {name for namespace in added for name in namespace} - {"__init__", "__repr__"}
    return any(callable(getattr(stock_class, name, None)) for name in names)


def _differs(own: Any, stock: Any) -> bool:
    """Whether a number, a text or a tensor has changed. Anything else is left to the comparison of outputs."""
    import torch

    if isinstance(stock, torch.Tensor):
        return not isinstance(own, torch.Tensor) or not torch.equal(own.cpu().double(), stock.cpu().double())
    return isinstance(stock, numbers.Number | str) and not np.array_equal(own, np.asarray(stock))
