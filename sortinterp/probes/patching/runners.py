"""Running a whole grid of patches: one at a time, or many in each forward pass where that gives the same."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.protocol import AdaptedModel, chunks
from sortinterp.probes.hooks import hooked, run
from sortinterp.probes.patching.sites import Site

if TYPE_CHECKING:
    import torch

PASS_FLOATS = 2**21  # larger passes leave the processor's cache, and are no faster

Tokens = Int[np.ndarray, "batch position"]
Activations = Mapping[str, "torch.Tensor"]


class Cell(NamedTuple):
    """One patch. `unit` is a head or a neuron, or else 0. `token` indexes the model's tokens, so any BOS is 0."""

    site: Site
    layer: int
    unit: int
    token: int

    @property
    def hook_name(self) -> str:
        return self.site.hook_name(self.layer)


class Run(NamedTuple):
    """The output logits of a forward pass, and some of its activations."""

    logits: Float[torch.Tensor, "batch output column"]
    activations: dict[str, torch.Tensor]


class PlainRunner:
    """Runs the whole model once for each patch, so that the user's hooks see the batch that they were written for."""

    def __init__(self, model: AdaptedModel, cells: Sequence[Cell]) -> None:
        self._model, self._names = model, {cell.hook_name for cell in cells}

    def unpatched(self, *batches: Tokens) -> list[Run]:
        """A run of each batch, with the activations that patching from it or into it needs."""
        return [Run(*run(self._model, tokens, self._names)) for tokens in batches]

    def logits(
        self, cells: Sequence[Cell], tokens: Tokens, own: Activations, donors: Activations
    ) -> Iterator[Float[torch.Tensor, "cell batch output column"]]:
        """The output logits under each cell, some cells at a time. `donors` are the activations to patch in."""
        for cell in cells:
            with hooked(self._model, _edits([cell], donors, len(tokens))):
                logits = run(self._model, tokens)[0]
            yield logits[None]


class StackedRunner(PlainRunner):
    """Runs patches on copies of a batch, stacked into one, and skips the layers before them."""

    def __init__(self, model: AdaptedModel, cells: Sequence[Cell]) -> None:
        super().__init__(model, cells)
        self._architecture = model.network.architecture
        self._resumes = self._architecture.options.get("positional_embedding_type") != "shortformer"
        self._names |= {f"blocks.{cell.layer}.hook_resid_pre" for cell in cells}

    def unpatched(self, *batches: Tokens) -> list[Run]:
        return split_run(Run(*run(self._model, np.vstack(batches), self._names)), len(batches[0]))

    def logits(
        self, cells: Sequence[Cell], tokens: Tokens, own: Activations, donors: Activations
    ) -> Iterator[Float[torch.Tensor, "cell batch output column"]]:
        import torch

        floats_each = len(tokens) * self._architecture.activation_floats(tokens.shape[1])
        for part in (cells[some] for some in chunks(len(cells), floats_each, PASS_FLOATS)):
            first = min(cell.layer for cell in part) if self._resumes else None
            start = self._model.on_device(tokens) if first is None else own[f"blocks.{first}.hook_resid_pre"]
            with torch.no_grad(), hooked(self._model, _edits(part, donors, len(tokens))):
                logits = self._model.model(torch.cat([start] * len(part)), start_at_layer=first)
            yield self._model.adapter.outputs(logits).unflatten(0, (len(part), len(tokens)))


def split_run(whole: Run, size: int) -> list[Run]:
    """The runs of batches of `size` inputs that were stacked into one."""
    parts = chunks(len(whole.logits), 1, budget=size)
    return [Run(whole.logits[rows], {name: each[rows] for name, each in whole.activations.items()}) for rows in parts]


def _edits(cells: Sequence[Cell], donors: Activations, batch: int) -> dict[str, partial[torch.Tensor]]:
    """By hook point, the edit that applies cell i to copy i of a batch."""
    by_name: dict[str, dict[int, Cell]] = {}
    for copy, cell in enumerate(cells):
        by_name.setdefault(cell.hook_name, {})[copy] = cell
    return {name: partial(_patched, cells=own, donor=donors[name], batch=batch) for name, own in by_name.items()}


def _patched(activation: torch.Tensor, cells: Mapping[int, Cell], donor: torch.Tensor, batch: int) -> torch.Tensor:
    """Stacked copies of a batch's activation, with one cell of `donor` put into each copy that `cells` names."""
    site = next(iter(cells.values())).site
    tokens, units = [cell.token for cell in cells.values()], [cell.unit for cell in cells.values()]
    result = activation.clone()
    copies = site.by_position(result).unflatten(0, (-1, batch))
    copies[list(cells), :, tokens, units] = site.by_position(donor)[:, tokens, units].transpose(0, 1)
    return site.masked_like(result, activation)


def agree(quick: torch.Tensor, real: torch.Tensor, tolerance: float) -> bool:
    """Whether two sets of logits differ by no more than `tolerance` times the largest."""
    scale = float(real.nan_to_num(0, 0, 0).abs().max())
    return quick.shape == real.shape and bool(quick.isclose(real, rtol=0, atol=tolerance * scale + 1e-9).all())
