"""The agents of the extensions study that ship with the package. Rules choose them."""

from __future__ import annotations

import math
from typing import Any

from sortinterp.papers.extensions import design
from sortinterp.papers.extensions.design import LENGTH, WIDTH, where
from sortinterp.papers.study import Pretrained, Reproduction
from sortinterp.workflows.loading import load


def chosen_agents(done: Reproduction) -> list[Pretrained]:
    """The most accurate agent of each cell, with the lowest seed among equals."""
    recipe, taught = (
        where(done.results, sweep="recipe", d_model=WIDTH),
        where(done.tables["teachers"], teacher="imitation"),
    )
    cells = {
        **{f"length{n}": (f"length {n}, by PPO alone", where(recipe, length=n)) for n in design.LENGTHS[1:]},
        "two-heads": (f"length {LENGTH} with two heads, by PPO alone", where(recipe, n_heads=2)),
        "imitation": (f"length {LENGTH}, by imitation", where(taught, n_layers=1)),
        "two-layers": (f"length {LENGTH} with two layers, by imitation", where(taught, n_layers=2)),
    }
    trained = [
        _pretrained(done, name, f"The most accurate of {len(cell)} agents of {words}", design.most_accurate(cell))
        for name, (words, cell) in cells.items()
        if len(cell)
    ]
    repairs = done.tables["repairs"]
    return trained + [_repaired(done, row) for _, row in repairs[repairs.proved & (repairs.length > LENGTH)].iterrows()]


def _repaired(done: Reproduction, row: Any) -> Pretrained:
    name, inputs = f"agent-length{row.length}", math.factorial(row.length) - 1
    description = f"{name} after repair, so no PPO result: proved right on all {inputs:,} unsorted inputs"
    return Pretrained(f"{name}-repaired", description, load(done.folder / row.path))


def _pretrained(done: Reproduction, name: str, rule: str, row: Any) -> Pretrained:
    inputs = f"all {row.n_inputs:,} inputs" if row.exhaustive else f"{row.n_inputs:,} sampled inputs"
    description = (
        f"{rule}: d_model {WIDTH}, seed {row.seed}; {row.wrong:,} wrong of {inputs}, order {row.order:.2f}, "
        f"top-1 {row.top1:.2f}"
    )
    run = row.path if (done.results.path == row.path).any() else None
    return Pretrained(f"agent-{name}", description, load(done.folder / row.path), run)
