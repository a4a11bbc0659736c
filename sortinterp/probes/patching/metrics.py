"""The metrics by which the effect of a patch is measured."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from sortinterp import checks
from sortinterp.models.adapter import Adapter

if TYPE_CHECKING:
    import torch

Metric = str | Callable[["torch.Tensor"], Any]


def checked_metric(adapter: Adapter, metric: Metric | None) -> Metric:
    """`metric`, or the default for the model's kind of output."""
    numerical = adapter.output_values is None
    if metric is None or callable(metric):
        return metric or ("squared_error" if numerical else "kl")
    name = checks.one_of("metric", metric, ["kl", "logit_diff", "squared_error"])
    if numerical and name != "squared_error":
        raise ValueError(f"{name} needs a choice among outputs, but this model outputs a number. Use 'squared_error'.")
    return name


def named_effect(
    metric: str,
    patched: Float[torch.Tensor, "patch pair output column"],
    unpatched: Float[torch.Tensor, "pair output column"],
    contrast: Float[torch.Tensor, "pair output column"],
    temperature: float,
) -> Float[np.ndarray, "patch pair"]:
    """A built-in metric, averaged over output positions. `contrast` weighs the columns for `logit_diff`."""
    after, before = patched.cpu().double(), unpatched.cpu().double()
    if metric == "kl":
        log_after, log_before = (after / temperature).log_softmax(-1), (before / temperature).log_softmax(-1)
        terms = (log_before.exp() * (log_before - log_after)).where(log_before.isfinite(), 0)
        return terms.sum(-1).clamp(min=0).mean(-1).numpy()
    if metric == "logit_diff":
        weights = contrast.cpu()
        return (after * weights).where(weights != 0, 0).sum(-1).mean(-1).numpy()
    return (after - before).square().mean((-1, -2)).numpy()


def choice_contrast(
    clean: Float[torch.Tensor, "pair output column"], corrupted: Float[torch.Tensor, "pair output column"] | None
) -> Float[torch.Tensor, "pair output column"]:
    """+1 at the clean run's choice, and -1 at the corrupted run's; without such a run, at the runner-up."""
    choice = clean.argmax(-1, keepdim=True)
    rival = (clean.scatter(-1, choice, -np.inf) if corrupted is None else corrupted).argmax(-1, keepdim=True)
    zeros = clean.new_zeros(clean.shape)
    return zeros.scatter(-1, choice, 1) - zeros.scatter(-1, rival, 1)


def custom_effect(
    metric: Callable[[torch.Tensor], Any], logits: Float[torch.Tensor, "pair output column"], each: bool
) -> Float[np.ndarray, " pair"]:
    """A user's metric for one patch. Unless a value is needed for `each` pair, one for all of them will do."""
    import torch

    result = metric(logits)
    plain = result.detach().cpu().double().numpy() if torch.is_tensor(result) else np.asarray(result)
    if plain.dtype.kind not in "biuf":
        raise ValueError(f"the metric must return numbers, but returned {result!r}.")
    if plain.size != len(logits) and (each or plain.size != 1):
        wanted = "" if each else "one number, or "
        raise ValueError(
            f"the metric must return {wanted}a number for each of the {len(logits):,} rows of its logits, but "
            f"returned shape {plain.shape}. Its logits are (row, output position, column)."
        )
    return np.broadcast_to(plain.ravel().astype(float), len(logits))
