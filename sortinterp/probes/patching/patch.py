"""Activation patching and ablation, by layer, head and position."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from sortinterp import checks
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.hooks import input_chunks, probed, run
from sortinterp.probes.inputs import encoded
from sortinterp.probes.patching.runners import Cell, PatchRunner, Run, grid
from sortinterp.probes.patching.metrics import Metric, checked_metric, choice_contrast, custom_effect, named_effect
from sortinterp.probes.tables import check_size, check_table_size, labels, optional_ints, tidy

if TYPE_CHECKING:
    import pandas as pd
    import torch

Tokens = Int[np.ndarray, "batch position"]
Prepare = Callable[[PatchRunner, slice], tuple[Run, dict[str, "torch.Tensor"], "torch.Tensor"]]
"""For some rows of the inputs: the unpatched run, the activations to patch in, and the contrast for `logit_diff`."""


def patch(
    model: Any,
    clean: Any,
    corrupted: Any,
    *,
    site: str | Sequence[str] = "resid_pre",
    metric: Metric | None = None,
    direction: str = "noising",
    layers: Any = None,
    heads: Any = None,
    positions: Any = None,
    reduce: str | None = "mean",
) -> pd.DataFrame:
    """Put one activation of one run into another, for each layer, head and position in turn, and measure the effect.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        clean: One sequence or a batch.
        corrupted: As many sequences, of the same length. A single one on either side is paired with all of the other.
        site: One or more of the sites of `intervene`. For `pattern`, a position is a destination row.
        metric: `"kl"` (the default) is KL(unpatched || patched). `"logit_diff"` is the patched logit of the clean
            run's choice minus that of the corrupted run's choice. `"squared_error"` (the default for numerical
            outputs) is the mean squared change of the output. Each is averaged over output positions. A function gets
            one patch's output logits, `[pair, output position, column]`, and returns a number, or one for each pair.
        direction: `"noising"` runs `clean` and patches `corrupted` in; `"denoising"` is the reverse.
        layers: The layers to patch; all unless given.
        heads: The heads to patch, at sites that have heads; all unless given.
        positions: The positions to patch, where the first item is 0 and BOS is -1; all unless given.
        reduce: `"mean"` averages over pairs; None keeps each, in a column `pair`.

    Returns:
        `site`, `layer`, `head` (null where the site has none), `position` and `value`.

    Example:
        >>> table = si.patch(si.reference_agent(length=4), clean=[2, 1, 3, 4], corrupted=[1, 2, 4, 3], site="pattern")
        >>> (table.value > 1e-6).tolist()  # only the last row of attention matters
        [False, False, False, True]
    """
    subject = probed(model)
    noising = checks.one_of("direction", direction, ["noising", "denoising"]) == "noising"
    both = _paired(subject.adapter.encode(clean), subject.adapter.encode(corrupted))
    tokens, others = both if noising else both[::-1]
    cells = grid(subject, tokens.shape[1], site, layers, heads, positions)
    choices_differ = []

    def prepare(runner: PatchRunner, rows: slice) -> tuple[Run, dict[str, torch.Tensor], torch.Tensor]:
        own, donor = runner.unpatched(tokens[rows], others[rows])
        contrast = choice_contrast(own.logits, donor.logits)
        choices_differ.append(bool(contrast.any()))
        return own, donor.activations, contrast * (1 if noising else -1)

    table = _effects(subject, tokens, cells, prepare, metric, reduce, row_name="pair")
    if metric == "logit_diff" and not any(choices_differ):
        warnings.warn(
            "the clean and corrupted runs choose the same output, so logit_diff is 0 for every patch. "
            "Pass inputs on which the choices differ, or use metric='kl'.",
            stacklevel=2,
        )
    return table


def ablate(
    model: Any,
    inputs: Any = None,
    *,
    site: str | Sequence[str] = "resid_pre",
    method: str = "zero",
    reference: Any = None,
    metric: Metric | None = None,
    layers: Any = None,
    heads: Any = None,
    positions: Any = None,
    reduce: str | None = "mean",
) -> pd.DataFrame:
    """Replace one activation by zero or by its mean, for each layer, head and position in turn.

    The other arguments and the result are those of `patch`, except that `logit_diff` sets the unablated choice against
    its runner-up, and that `reduce=None` adds the column `input`.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        inputs: One sequence or a batch; the model's standard inputs unless given.
        method: `"zero"`, or `"mean"` for the activation's mean at that position over `reference`.
        reference: The inputs to take the mean over. The default is `inputs`; or, if that is a single sequence, whose
            own mean would change nothing, the model's standard inputs.

    Example:
        >>> table = si.ablate(si.reference_agent(length=4), site="z", method="mean")
        >>> (table.value > 1e-6).tolist()
        [False, False, False, True]
    """
    subject = probed(model)
    adapter = subject.adapter
    tokens = encoded(adapter, inputs)
    cells = grid(subject, tokens.shape[1], site, layers, heads, positions)
    names = {cell.hook_name for cell in cells}
    if checks.one_of("method", method, ["zero", "mean"]) == "zero":
        if reference is not None:
            raise ValueError("reference is only for method='mean'. Pass that too, or leave reference out.")
        first = run(subject, tokens[next(input_chunks(subject, tokens))], names)[1]
        fill = {name: activation.new_zeros((1, *activation.shape[1:])) for name, activation in first.items()}
    elif reference is None and (tokens != tokens[0]).any():
        fill = _means(subject, tokens, names)
    else:
        averaged = encoded(adapter, reference, length=tokens.shape[1] - len(adapter.prefix))
        _check_lengths("inputs and reference", tokens, averaged)
        fill = _means(subject, averaged, names)

    def prepare(runner: PatchRunner, rows: slice) -> tuple[Run, dict[str, torch.Tensor], torch.Tensor]:
        (own,) = runner.unpatched(tokens[rows])
        return own, fill, choice_contrast(own.logits, None)

    return _effects(subject, tokens, cells, prepare, metric, reduce, row_name="input")


def _check_lengths(what: str, first: Tokens, second: Tokens) -> None:
    if difference := abs(first.shape[1] - second.shape[1]):
        raise ValueError(f"{what} must have one length, so that positions match, but differ by {difference}.")


def _paired(clean: Tokens, corrupted: Tokens) -> tuple[Tokens, ...]:
    _check_lengths("clean and corrupted", clean, corrupted)
    if len(clean) != len(corrupted) and 1 not in (len(clean), len(corrupted)):
        raise ValueError(
            f"there are {len(clean):,} clean inputs and {len(corrupted):,} corrupted ones. "
            "Pass as many of each, or a single one on either side."
        )
    return np.broadcast_arrays(clean, corrupted)


def _means(model: AdaptedModel, tokens: Tokens, names: set[str]) -> dict[str, torch.Tensor]:
    """Each activation's mean over the inputs, as a batch of one."""
    means: dict[str, Any] = dict.fromkeys(names, 0)
    for rows in input_chunks(model, tokens):
        for name, activation in run(model, tokens[rows], names)[1].items():
            means[name] += activation.mean(dim=0, keepdim=True) * (len(activation) / len(tokens))
    return means


def _effects(
    model: AdaptedModel,
    tokens: Tokens,
    cells: list[Cell],
    prepare: Prepare,
    metric: Metric | None,
    reduce: str | None,
    row_name: str,
) -> pd.DataFrame:
    """The table of each cell's effect."""
    metric = checked_metric(model.adapter, metric)
    each = checks.one_of("reduce", reduce, ["mean", None]) is None
    check_table_size((len(cells), len(tokens)), 6 if each else 1, "Pass fewer inputs, sites, layers or positions.")
    values = _values(model, tokens, cells, prepare, metric, each)
    cell_axis = {
        "site": labels([cell.site.name for cell in cells]),
        "layer": np.array([cell.layer for cell in cells]),
        "head": optional_ints([cell.head for cell in cells]),
        "position": np.array([cell.token for cell in cells]) - len(model.adapter.prefix),
    }
    if each:
        table = tidy([cell_axis, {row_name: np.arange(len(tokens))}], value=values)
    else:
        table = tidy([cell_axis], value=values.mean(axis=1))
    table.attrs["metric"] = metric if isinstance(metric, str) else getattr(metric, "__name__", "metric")
    return table


def _values(
    model: AdaptedModel, tokens: Tokens, cells: list[Cell], prepare: Prepare, metric: Metric, each: bool
) -> Float[np.ndarray, "cell batch"]:
    import torch

    runner = PatchRunner(model, cells)
    parts: list[Any] = []
    for rows in input_chunks(model, tokens):
        (unpatched, activations), donors, contrast = prepare(runner, rows)
        passes = runner.logits(tokens[rows], activations, donors)
        if isinstance(metric, str):
            temperature = model.adapter.temperature
            parts.append(np.vstack([named_effect(metric, part, unpatched, contrast, temperature) for part in passes]))
        else:  # a user's metric may index by row, so it must see all the rows at once
            size = len(cells) * len(tokens) * unpatched[0].nbytes
            check_size("the logits for your metric", size, "Pass fewer inputs, or use a built-in metric.")
            parts.append(torch.cat(list(passes)))
    if isinstance(metric, str):
        return np.hstack(parts)
    return np.array([custom_effect(metric, torch.cat(logits), each) for logits in zip(*parts, strict=True)])
