"""The cells of the extensions study, which its sweeps, questions and figures share."""

from __future__ import annotations

from typing import Any

import pandas as pd

from sortinterp.papers.cells import where
from sortinterp.papers.study import Sweep
from sortinterp.papers.width.design import ACCURATE
from sortinterp.studies.answers import FEWEST_SEEDS
from sortinterp.training.ppo.settings import LONG_SEQUENCE_STEPS, LONG_SEQUENCES, PPOSettings

HEADLINE = ("accuracy", "order", "order_null", "top1", "top1_null")
SEEDS = range(10)  # the recipe was chosen on other seeds

# Agents trained by the recipe. Those of the base length and width serve most questions.
LENGTHS = (8, 12, 16)
LENGTH, WIDTH = 8, 32
WIDTHS = (4, 8, 16, 32)
HEADS = (2, 4)

COMPRESSED_WIDTHS = (16, 32, 128)
LEVELS = {"prune": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9), "quantize": (8, 7, 6, 5, 4, 3, 2)}

# Agents trained with the width paper's settings, in which shape and learning rate vary.
SHAPE_LENGTH, SHAPE_STEPS = 6, 1_000_000
SHAPE_WIDTHS = (4, 16, 64)
RATE = PPOSettings().learning_rate
RATES = tuple(RATE * factor for factor in (1 / 16, 1 / 4, 1, 4, 16))
_BATCH = PPOSettings().batch_size
WATCHED_UPDATES = tuple((update * _BATCH, (update + 1) * _BATCH) for update in range(0, SHAPE_STEPS // _BATCH, 200))


def recipe(length: int) -> dict[str, Any]:
    """The steps and settings that train an agent of this length."""
    return {"steps": LONG_SEQUENCE_STEPS[length], **LONG_SEQUENCES}


def sweeps(quick: bool) -> dict[str, Sweep]:
    """The quick grid is a part of the full one, so a full run in the same folder keeps its agents."""
    seeds = SEEDS[:FEWEST_SEEDS] if quick else SEEDS
    cells = {length: recipe(length) | {"length": length, "seed": seeds} for length in LENGTHS}
    base = cells[LENGTH] | {"d_model": WIDTH}
    paper: dict[str, Any] = {"length": SHAPE_LENGTH, "steps": SHAPE_STEPS, "seed": seeds}
    paper["snapshots"] = [step for update in WATCHED_UPDATES for step in update]
    widths = SHAPE_WIDTHS[::2] if quick else SHAPE_WIDTHS
    shapes = [paper | {"d_model": widths, "d_head": widths}]
    if quick:
        return {"recipe": Sweep("agent", [base]), "shapes": Sweep("agent", shapes)}
    lengths = [cell | {"d_model": WIDTHS} for cell in cells.values()]
    return {
        "recipe": Sweep("agent", [*lengths, base | {"d_model": COMPRESSED_WIDTHS}, base | {"n_heads": HEADS}]),
        "shapes": Sweep("agent", [*shapes, paper | {"d_model": widths, "learning_rate": RATES}]),
    }


def recipe_agents(results: pd.DataFrame) -> pd.DataFrame:
    """The one-head agents that the recipe trained."""
    return where(results, sweep="recipe", n_heads=1)


def most_accurate(agents: pd.DataFrame) -> pd.Series:
    """The run with the highest accuracy; the first of them on a tie."""
    return agents.iloc[int(agents.accuracy.argmax())]


def widths_needed(results: pd.DataFrame, length: int) -> pd.Series:
    """Each seed's narrowest accurate width. A seed with none counts as twice the widest that was tried."""
    tried = where(recipe_agents(results), length=length)
    tried = tried[tried.d_model.isin(WIDTHS)]
    if tried.d_model.nunique() < len(WIDTHS):
        return pd.Series(dtype=float)
    return tried.d_model.where(tried.accuracy >= ACCURATE, 2 * max(WIDTHS)).groupby(tried.seed).min()


def with_shares_kept(compression: pd.DataFrame) -> pd.DataFrame:
    """Add `accuracy_kept` and `order_kept`: what is left of the agent's lead over the baseline, from 0 to 1."""
    kept = {}
    for score in ("accuracy", "order"):
        null = compression[f"{score}_null"]
        lead = compression[f"{score}_before"] - null
        kept[f"{score}_kept"] = ((compression[score] - null) / lead.where(lead > 0)).clip(0, 1)
    return compression.assign(**kept)
