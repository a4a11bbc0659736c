"""What a bare `HookedTransformer`, whose task nobody has declared, may be taken for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np

from sortinterp import checks
from sortinterp.models.configs import task_of
from sortinterp.models.sorter import recorded_task

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer

_AS_AGENT = "sortinterp.Agent.from_model(model, task=sortinterp.SwapTask(...))"
_AS_SORTER = "sortinterp.Sorter.from_model(model, task=sortinterp.SequenceTask(...))"


class UndeclaredTaskWarning(UserWarning):
    """A model whose task nobody has declared was read in a way that may be wrong."""


def has_agent_shape(module: HookedTransformer) -> bool:
    """Whether the model can read a permutation of its tokens, and has a logit for each adjacent swap."""
    config = module.cfg
    return bool(config.d_vocab_out == config.d_vocab - 1 and config.n_ctx >= config.d_vocab)


def bare_kind(module: HookedTransformer) -> Literal["agent", "sorter"]:
    """Whether the model is read as an agent of adjacent swaps, or as sorting `n_ctx` items in one pass.

    A config that records its task settles it. Otherwise a model that can be neither is refused, and one that could also
    be something else draws a warning.
    """
    if task_of(module.cfg):
        return "agent"
    if recorded_task(module.cfg):
        return "sorter"
    config, is_causal = module.cfg, module.cfg.attention_dir == "causal"
    shape = f"d_vocab={config.d_vocab}, d_vocab_out={config.d_vocab_out}, n_ctx={config.n_ctx}, {config.attention_dir}"
    if has_agent_shape(module) and not (is_causal and _generates_a_sort(module)):
        if not is_causal or config.n_ctx > config.d_vocab or not config.attn_only:
            checks.warn(
                f"this bare model ({shape}) is read as an agent that sorts {config.d_vocab} items by adjacent swaps, "
                "but a sorter with a BOS token or a separator can have the same shape. To say which it is, pass "
                f"sortinterp.Agent.from_model(model) or {_AS_SORTER}.",
                UndeclaredTaskWarning,
            )
        return "agent"
    if is_causal or config.d_vocab_out == config.d_vocab - 1:
        cause = (
            "Its attention is causal, so it cannot sort in one pass; it may generate its answer after a separator"
            if is_causal
            else "It has one token that it cannot output, perhaps a BOS token, and too few positions for an agent"
        )
        raise ValueError(
            f"the task of this bare model ({shape}) is unknown. {cause}. Declare the task: {_AS_SORTER}, or for a "
            f"model that chooses moves, {_AS_AGENT}."
        )
    checks.warn(
        f"this bare model ({shape}) is read as sorting {config.n_ctx} items from 0 to "
        f"{min(config.d_vocab, config.d_vocab_out) - 1} in one pass, with no BOS token. If it takes fewer items "
        f"or other tokens, its scores are wrong. To say what it reads, pass {_AS_SORTER}.",
        UndeclaredTaskWarning,
    )
    return "sorter"


def _generates_a_sort(module: HookedTransformer) -> bool:
    """Whether, given items, its spare token as a separator, and their sort, the model mostly predicts that sort."""
    import torch

    values, generator = module.cfg.d_vocab_out, np.random.default_rng(0)
    for length in range(2, min(module.cfg.n_ctx // 2, 64) + 1):
        items = generator.random((64, values)).argsort()[:, np.arange(length) % values]
        answer = np.sort(items)
        tokens = np.hstack([items, np.full((len(items), 1), values), answer[:, :-1]])
        with torch.no_grad():
            logits = module(torch.as_tensor(tokens, device=next(module.parameters()).device))
        is_right = (logits[:, length:].argmax(dim=-1).cpu().numpy() == answer).all(axis=1)
        if is_right.mean() > 0.5 and len(np.unique(answer[is_right], axis=0)) > 2:
            return True
    return False
