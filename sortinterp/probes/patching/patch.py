"""Activation patching and ablation, by layer, head or neuron, and position."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from sortinterp import checks
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.hooks import input_chunks, mean_activations, probed
from sortinterp.probes.inputs import Group, laid_out_alike, length_groups, other_inputs, reference_batch
from sortinterp.probes.patching.metrics import Baseline, Metric, MetricArgument
from sortinterp.probes.patching.pairs import PairGroup, paired_groups, warn_if_alike
from sortinterp.probes.patching.runners import Activations, Cell, PlainRunner, Unpatched, runner_for
from sortinterp.probes.patching.sites import chosen, chosen_tokens, chosen_units, find_site, switched_on
from sortinterp.probes.tables import by_their_length, check_table_size, optional_ints, shared_tokens, tidy
from sortinterp.tasks.batch import Batch
from sortinterp.tasks.vocabulary import as_table

Prepare = Callable[[PlainRunner, slice], tuple[Unpatched, Activations, Baseline]]
"""For some rows of the inputs: the unpatched run, the activations to patch in, and the metric's baseline."""

_FEWER = "Pass fewer inputs, sites, layers, neurons or positions."


def patch(
    model: Any,
    clean: Any = None,
    corrupted: Any = None,
    *,
    site: str | Sequence[str] = "resid_pre",
    metric: MetricArgument = None,
    direction: str = "noising",
    layers: Any = None,
    heads: Any = None,
    neurons: Any = None,
    positions: Any = None,
    outputs: Any = None,
    reduce: str | None = "mean",
) -> pd.DataFrame:
    """Put one activation of one run into another, for each layer, head and position in turn, and measure the effect.

    It warns if most pairs give the same output, since every effect is then small whatever the model uses.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        clean: One sequence or a batch; those of `make_pairs` unless given.
        corrupted: As many sequences, each as long as its clean one; drawn by `make_pairs` unless given. A single one
            on either side is paired with all of the other.
        site: One or more of the sites of `intervene`. For `pattern`, a position is a destination row.
        metric: `"kl"` (the default) is KL(unpatched || patched). `"logit_diff"` is the patched logit of the clean
            run's choice minus that of the corrupted run's choice. `"accuracy"` is the share of patched choices that
            are right for the clean input. `"squared_error"` (the default for numerical outputs) is the mean squared
            change of the output. Each is averaged over output positions. A function gets one patch's output logits,
            `[pair, output position, column]`, and returns a number, or one for each pair.
        direction: `"noising"` runs `clean` and patches `corrupted` in; `"denoising"` is the reverse.
        layers: The layers to patch; all unless given.
        heads: The heads to patch, at sites that have heads; all unless given.
        neurons: The neurons to patch, at `mlp_pre` and `mlp_post`; all unless given.
        positions: The positions to patch, where the first item is 0 and BOS is -1; all unless given.
        outputs: The positions whose outputs the metric reads; all that are outputs unless given.
        reduce: `"mean"` averages over pairs; None keeps each, in a column `pair`.

    Returns:
        `site`, `layer`, `head` (missing where the site has none), `neuron` (only if a site has them), `position`,
        the name of the `metric`, and its `value`. `attrs["tokens"]` labels each position at which all the clean inputs
        hold the same token. Inputs of mixed lengths get these rows for each `length`.

    Example:
        >>> table = si.patch(si.reference_agent(length=4), clean=[2, 1, 3, 4], corrupted=[1, 2, 4, 3], site="pattern")
        >>> (table.value > 1e-6).tolist()  # only the last row of attention matters
        [False, False, False, True]
    """
    subject = probed(model)
    noising = checks.one_of("direction", direction, ["noising", "denoising"]) == "noising"
    groups = paired_groups(subject, clean, corrupted)
    same = np.zeros(sum(len(group.rows) for group in groups), bool)

    def table_of(group: PairGroup) -> pd.DataFrame:
        numbers, first, second = group
        cells = _grid(subject, first, site, layers, heads, neurons, positions)
        measure = Metric(subject, metric, outputs, first)

        def prepare(runner: PlainRunner, rows: slice) -> tuple[Unpatched, Activations, Baseline]:
            runs = runner.unpatched(first[rows], second[rows])
            own, donor = runs if noising else runs[::-1]
            baseline = measure.baseline(own.logits, first[rows], runs[0].logits, runs[1].logits)
            same[numbers[rows]] = measure.same_outputs(own.logits, donor.logits, baseline)
            return own, donor.activations, baseline

        return _effects(subject, Group(numbers, first if noising else second), cells, prepare, measure, reduce, "pair")

    table = by_their_length({group.clean.length: table_of(group) for group in groups})
    table.attrs["tokens"] = shared_tokens(subject.adapter, *(group.clean for group in groups))
    warn_if_alike(subject, groups, same)
    return table


def ablate(
    model: Any,
    inputs: Any = None,
    *,
    site: str | Sequence[str] = "resid_pre",
    method: str = "zero",
    reference: Any = None,
    metric: MetricArgument = None,
    layers: Any = None,
    heads: Any = None,
    neurons: Any = None,
    positions: Any = None,
    outputs: Any = None,
    reduce: str | None = "mean",
    seed: int = 0,
) -> pd.DataFrame:
    """Replace one activation by zero, its mean or another input's, for each layer, head and position in turn.

    The other arguments and the result are those of `patch`, except that `logit_diff` sets the unablated choice against
    its runner-up, and that `reduce=None` adds the column `input`.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        inputs: One sequence or a batch; the model's standard inputs unless given.
        method: `"zero"`; `"mean"`, for the activation's mean at that position over `reference`; or `"resample"`, for
            its value on another input, which is drawn from `reference` once for each of `inputs`.
        reference: The inputs to average or to draw from. The default is `inputs`; or, if that is a single sequence
            or has mixed lengths, the model's standard inputs of each length.
        seed: The seed of the draws for `"resample"`.

    Example:
        >>> table = si.ablate(si.reference_agent(length=4), site="z", method="mean")
        >>> (table.value > 1e-6).tolist()
        [False, False, False, True]
    """
    subject, generator = probed(model), np.random.default_rng(checks.seed(seed))
    method, groups = checks.one_of("method", method, ["zero", "mean", "resample"]), length_groups(subject, inputs)
    if method == "zero" and reference is not None:
        raise ValueError("reference is only for method='mean' or 'resample'. Pass one of those, or leave it out.")
    pairs: list[PairGroup] = []
    same = np.zeros(sum(len(group.rows) for group in groups), bool)

    def table_of(group: Group) -> pd.DataFrame:
        (numbers, batch), drawn = group, None
        pool = batch if method == "zero" else reference_batch(subject, groups, batch.length, reference)
        if method == "resample":
            others = other_inputs(subject, batch.items, generator, pool.items)
            batch, drawn = laid_out_alike(subject, batch.items, others)
            pairs.append(PairGroup(numbers, batch, drawn))
        cells = _grid(subject, batch, site, layers, heads, neurons, positions)
        measure = Metric(subject, metric, outputs, batch)
        with switched_on(subject, names := {cell.hook_name for cell in cells}):
            means = mean_activations(subject, pool, batch, names) if method == "mean" else None

        def prepare(runner: PlainRunner, rows: slice) -> tuple[Unpatched, Activations, Baseline]:
            own, *donors = runner.unpatched(*(each[rows] for each in (batch, drawn) if each is not None))
            baseline = measure.baseline(own.logits, batch[rows], own.logits)
            if donors:
                same[numbers[rows]] = measure.same_outputs(own.logits, donors[0].logits, baseline)
                return own, donors[0].activations, baseline
            fill = means or {name: each.new_zeros((1, *each.shape[1:])) for name, each in own.activations.items()}
            return own, fill, baseline

        return _effects(subject, Group(numbers, batch), cells, prepare, measure, reduce, "input")

    table = by_their_length({group.batch.length: table_of(group) for group in groups})
    table.attrs["tokens"] = shared_tokens(subject.adapter, *(group.batch for group in groups))
    warn_if_alike(subject, pairs, same)
    return table


def _grid(
    model: AdaptedModel, batch: Batch, site: Any, layers: Any, heads: Any, neurons: Any, positions: Any
) -> list[Cell]:
    """A cell for each site, layer, head or neuron, and position that is asked for."""
    architecture = model.network.architecture
    sites = list(dict.fromkeys(find_site(architecture, name) for name in checks.one_or_more("site", site)))
    units = chosen_units(architecture, sites, heads, neurons)
    numbers, tokens = chosen("layers", layers, architecture.n_layers), chosen_tokens(batch, positions)
    check_table_size((len(numbers), sum(map(len, units)), len(tokens)), 20 + len(batch), _FEWER)
    return [
        Cell(each, layer, unit, token)
        for each, own in zip(sites, units, strict=True)
        for layer in numbers
        for unit in own
        for token in tokens
    ]


def _effects(
    model: AdaptedModel,
    group: Group,
    cells: list[Cell],
    prepare: Prepare,
    metric: Metric,
    reduce: str | None,
    row_name: str,
) -> pd.DataFrame:
    """The table of each cell's effect."""
    each, batch = checks.one_of("reduce", reduce, ["mean", None]) is None, group.batch
    check_table_size((len(cells), len(batch)), 6 if each else 1, _FEWER)

    def parts() -> Iterator[tuple[Baseline, Iterator[torch.Tensor]]]:
        runner = runner_for(model, cells, batch, metric.outputs)
        for rows in input_chunks(model, batch):
            own, donors, baseline = prepare(runner, rows)
            yield baseline, runner.logits(batch[rows], own, donors)

    with switched_on(model, {cell.hook_name for cell in cells}):
        values = metric.over_chunks(parts(), len(cells), each)
    columns = {
        "site": as_table([cell.site.name for cell in cells]),
        "layer": np.array([cell.layer for cell in cells]),
        "head": optional_ints([cell.unit if cell.site.head_axis else None for cell in cells]),
    }
    if any(cell.site.has_neurons for cell in cells):
        columns["neuron"] = optional_ints([cell.unit if cell.site.has_neurons else None for cell in cells])
    columns["position"] = batch.positions[[cell.token for cell in cells]]
    table = tidy([columns, {row_name: group.rows}] if each else [columns], value=values)
    table.insert(len(table.columns) - 1, "metric", metric.name)
    return table
