"""The width study's grid: 480 PPO agents, from width 2 to 128."""

from __future__ import annotations

from sortinterp.papers.study import Sweep

WIDTHS = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
ACCURATE = 0.99
WIDE_ABOVE = 16
LONG_STEPS = 10_000_000
SHORT_STEPS = {6: 1_000_000, 8: 2_000_000}

HEADLINE = ("accuracy", "order", "order_null", "top1", "top1_null", "top2", "top2_null")

# At a constant learning rate a short run is the start of the long one with its seed, and the two are pooled.
LONG_SEEDS, SHORT_SEEDS = range(10), range(10, 20)


def sweeps(quick: bool) -> dict[str, Sweep]:
    """The quick grid is a part of the full one, so a full run in the same folder keeps its agents."""
    short = [{"length": length, "steps": steps, "seed": SHORT_SEEDS} for length, steps in SHORT_STEPS.items()]
    long = [{"length": length, "steps": LONG_STEPS, "seed": LONG_SEEDS} for length in SHORT_STEPS]
    cells = [short[0] | {"seed": SHORT_SEEDS[:3]}] if quick else [*short, *long]
    return {"agents": Sweep("agent", [cell | {"d_model": WIDTHS} for cell in cells])}
