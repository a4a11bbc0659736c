"""Running a whole grid of patches, many in each forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.protocol import AdaptedModel, chunks
from sortinterp.probes.hooks import hooked, run
from sortinterp.probes.patching.sites import Site, chosen, chosen_tokens, find_site, one_or_more

if TYPE_CHECKING:
    import torch

_PASS_FLOATS = 2**21  # larger passes leave the processor's cache, and are no faster


class Cell(NamedTuple):
    """One patch. `token` is an index into the model's tokens, so any BOS is 0."""

    site: Site
    layer: int
    head: int | None
    token: int

    @property
    def hook_name(self) -> str:
        return self.site.hook_name(self.layer)


class Run(NamedTuple):
    """The output logits of a forward pass, and some of its activations."""

    logits: Float[torch.Tensor, "batch output column"]
    activations: dict[str, torch.Tensor]


def grid(model: AdaptedModel, n_tokens: int, site: Any, layers: Any, heads: Any, positions: Any) -> list[Cell]:
    """A cell for each site, layer, head and position that is asked for."""
    architecture = model.network.architecture
    sites = list(dict.fromkeys(find_site(architecture, name) for name in one_or_more("site", site)))
    if heads is not None and all(each.head_axis is None for each in sites):
        raise ValueError(f"the site {sites[0].name!r} has no heads. Leave heads out, or use q, k, v, z or pattern.")
    heads = None if heads is None else one_or_more("heads", heads)
    layer_numbers = chosen("layers", layers, architecture.n_layers)
    tokens = chosen_tokens(model.adapter, positions, n_tokens)
    cells = []
    for each in sites:
        numbers: Any = [None] if each.head_axis is None else chosen("heads", heads, each.n_heads(architecture))
        cells += [Cell(each, layer, head, token) for layer in layer_numbers for head in numbers for token in tokens]
    return cells


class PatchRunner:
    """Runs cells on copies of a batch, stacked into one.

    The layers before a patch are not run again. A model with hooks of the user's takes neither short cut, so that
    those hooks act in every run, and see the batch that they were written for.
    """

    def __init__(self, model: AdaptedModel, cells: Sequence[Cell]) -> None:
        self._model, self._cells, self._architecture = model, cells, model.network.architecture
        self._stacks = model.network.alteration() is None
        resumes = self._stacks and self._architecture.options.get("positional_embedding_type") != "shortformer"
        self._resume_names = {f"blocks.{cell.layer}.hook_resid_pre" for cell in cells} if resumes else set()

    def unpatched(self, *batches: Int[np.ndarray, "batch position"]) -> list[Run]:
        """A plain run of each batch, with the activations that patching from it or into it needs."""
        names = self._resume_names | {cell.hook_name for cell in self._cells}
        if not self._stacks:
            return [Run(*run(self._model, tokens, names)) for tokens in batches]
        logits, kept = run(self._model, np.vstack(batches), names)
        parts = chunks(len(logits), 1, budget=len(batches[0]))
        return [Run(logits[rows], {name: value[rows] for name, value in kept.items()}) for rows in parts]

    def logits(
        self,
        tokens: Int[np.ndarray, "batch position"],
        unpatched: Mapping[str, torch.Tensor],
        donors: Mapping[str, torch.Tensor],
    ) -> Iterator[Float[torch.Tensor, "cell batch output column"]]:
        """The output logits under each cell, some cells at a time. `donors` are the activations to patch in."""
        floats_each = len(tokens) * self._architecture.activation_floats(tokens.shape[1])
        for part in chunks(len(self._cells), floats_each, _PASS_FLOATS if self._stacks else 1):
            yield self._one_pass(self._cells[part], tokens, unpatched, donors)

    def _one_pass(
        self,
        cells: Sequence[Cell],
        tokens: Int[np.ndarray, "batch position"],
        unpatched: Mapping[str, torch.Tensor],
        donors: Mapping[str, torch.Tensor],
    ) -> Float[torch.Tensor, "cell batch output column"]:
        import torch

        by_name: dict[str, dict[int, Cell]] = {}
        for copy, cell in enumerate(cells):
            by_name.setdefault(cell.hook_name, {})[copy] = cell
        edits = {
            name: partial(_patched, cells=own, donor=donors[name], batch=len(tokens)) for name, own in by_name.items()
        }
        first = min(cell.layer for cell in cells) if self._resume_names else None
        start = self._model.on_device(tokens) if first is None else unpatched[f"blocks.{first}.hook_resid_pre"]
        with torch.no_grad(), hooked(self._model, edits):
            logits = self._model.model(torch.cat([start] * len(cells)), start_at_layer=first)
        return self._model.adapter.outputs(logits).unflatten(0, (len(cells), len(tokens)))


def _patched(activation: torch.Tensor, cells: Mapping[int, Cell], donor: torch.Tensor, batch: int) -> torch.Tensor:
    """Stacked copies of a batch's activation, with one cell of `donor` put into each copy that `cells` names."""
    site = next(iter(cells.values())).site
    tokens, heads = [cell.token for cell in cells.values()], [cell.head or 0 for cell in cells.values()]
    result = activation.clone()
    copies = site.by_position(result).unflatten(0, (-1, batch))
    copies[list(cells), :, tokens, heads] = site.by_position(donor)[:, tokens, heads].transpose(0, 1)
    return site.masked_like(result, activation)
