"""The cells of the mechanisms study, which its sweeps, questions and figures share."""

from __future__ import annotations

import math
from typing import Any

import pandas as pd

from sortinterp.papers.cells import where
from sortinterp.papers.study import Sweep
from sortinterp.papers.width.design import LONG_STEPS, SHORT_STEPS, WIDTHS
from sortinterp.studies.answers import FEWEST_SEEDS
from sortinterp.training.ppo.settings import LONG_SEQUENCE_STEPS, LONG_SEQUENCES

SEEDS = range(10)  # pilots used seeds from 100 on
WIDTH = 32

# The width study's widths and lengths, each length at the first of its two budgets that makes many agents accurate.
STEPS = {6: SHORT_STEPS[6], 8: LONG_STEPS}
SNAPSHOTS = {
    6: (20_000, 50_000, 100_000, 200_000, 500_000),
    8: (50_000, 100_000, 200_000, 500_000, 1_000_000, 2_000_000, 5_000_000),
}
QUICK_WIDTHS = (4, 8, 16, 32)

# Reward, by the recipe for long sequences, against imitation.
TAUGHT_STEPS = {6: 1_000_000, 8: LONG_SEQUENCE_STEPS[8], 12: LONG_SEQUENCE_STEPS[12]}
IMITATION_STEPS = 2000

# What the width paper leaves unsaid, one change at a time, on seeds whose outcome the width study has not shown.
OURS = "our defaults"
CHOICES: dict[str, dict[str, Any]] = {
    OURS: {},
    "initial weights a quarter as large": {"init_scale": 0.25},
    "initial weights twice as large": {"init_scale": 2.0},
    "layer norm": {"normalization_type": "LN"},
    "a shared critic": {"shared_critic": True},
    "a falling learning rate": {"anneal_lr": True},
    "episodes of at most 100 steps": {"max_episode_steps": 100},
}
CHOICE_SEEDS_FROM = 20
PERFECT_CELL: dict[str, Any] = {"length": 8, "d_model": (24, 48), "steps": 5_000_000}  # the paper pools 2M and 10M
PLATEAU_CELL: dict[str, Any] = {"length": 6, "d_model": (32, 128), "steps": SHORT_STEPS[6]}

PLAIN = "the paper's task"
TASKS: dict[str, dict[str, Any]] = {
    PLAIN: {},
    "any swaps": {"moves": "any"},
    "noise": {"noise": 0.1},
    "hidden items": {"hidden": 0.1},
    "two layers": {"n_layers": 2},
}
TASK_STEPS = 1_000_000

# An agent of the short length is grown and trained on, until it has had as many steps as one trained afresh.
SHORT, LONG = 8, 16
STEPS_BEFORE_GROWING = 1_000_000
BUDGETS = (2_000_000, LONG_SEQUENCE_STEPS[LONG])

SORTER: dict[str, Any] = {"length": 5, "n_layers": 2, "learning_rate": 3e-3, "anneal_lr": True, "batch_size": 128}
_TEN: dict[str, Any] = {"vocab": 10, "d_model": 32, "steps": 400}
# With one head, pilots got only about 80% of whole answers right. Nine inputs in ten have no repeats here.
_HUNDRED: dict[str, Any] = {"vocab": 100, "n_heads": 2, "d_model": 48, "d_head": 24, "d_mlp": 48, "steps": 1500}
_HUNDRED |= {"learning_rate": 1e-2, "weight_decay": 0.1, "max_grad_norm": 1.0}
BASE_SORTER = "10 values"
SORTERS: dict[str, dict[str, Any]] = {
    BASE_SORTER: _TEN,
    "10 values, no repeats": _TEN | {"unique": True},
    "100 values": _HUNDRED,
    "10 values, also reversing": _TEN | {"target": {"sort": "sort", "reverse": "reverse"}},
}
SORTER_SNAPSHOTS = (25, 50, 100)
SORTS_WELL = 0.95  # the share of whole answers that a sorter must get right before its algorithm is asked for
LLC: dict[str, Any] = {"localization": 1e3, "step_size": 3e-5, "burn_in": 100, "draws": 100}

# The base sorter, generating its answer one item at a time.
_GENERATING = _TEN | {"autoregressive": True, "separator": True}
GENERATING: dict[str, dict[str, Any]] = {
    "one layer, no repeats": _GENERATING | {"n_layers": 1, "unique": True},
    "one layer, repeats": _GENERATING | {"n_layers": 1},
    "two layers, no repeats": _GENERATING | {"unique": True},
    "two layers, repeats": _GENERATING,
}

# One-layer sorters whose training inputs come from windows of the values, of the least to the greatest width given.
GAP_TASK: dict[str, Any] = {"length": 6, "vocab": 32, "unique": True, "autoregressive": True, "separator": True}
GAP_SORTER: dict[str, Any] = {"n_layers": 1, "n_heads": 2, "d_model": 48, "d_head": 24}
GAP_SORTER |= {"attn_only": True, "normalization_type": "LN"}
GAP_TRAINING: dict[str, Any] = {"steps": 3000, "batch_size": 128, "learning_rate": 1e-2, "anneal_lr": True}
SMALL_GAPS, MIXED_GAPS, UNIFORM = "small gaps", "mixed gaps", "uniform inputs"
WINDOWS = {SMALL_GAPS: (12, 12), MIXED_GAPS: (6, 32), UNIFORM: (32, 32)}
CLEAR_COPYING = 0.5  # a head copies if its `copying` is at least this, and suppresses if it is as far below 0
MOST_SHARED = 0.25  # two heads split the values if under this share of those that one serves are the other's too
WIDE_GAP = 12  # no input of a small window has such a gap
SEEN_GAP = WINDOWS[SMALL_GAPS][1] - GAP_TASK["length"] + 1  # the widest that one can have
LEAST_UNPROVED = 1 / math.perm(GAP_TASK["vocab"], GAP_TASK["length"])  # one input, so that ratios exist
PROOF_SECONDS = 3


def seeds(quick: bool) -> range:
    return SEEDS[:FEWEST_SEEDS] if quick else SEEDS


def sweeps(quick: bool) -> dict[str, Sweep]:
    """A folder for each cell, named by its topic. The quick grid is a part of the full one."""
    seed, recipe = seeds(quick), {"d_model": WIDTH, **LONG_SEQUENCES}
    lengths, widths = ([min(STEPS)], QUICK_WIDTHS) if quick else (STEPS, WIDTHS)
    fresh = [CHOICE_SEEDS_FROM + each for each in seed]
    agents = {
        "width": [{"length": n, "d_model": widths, "steps": STEPS[n], "snapshots": SNAPSHOTS[n]} for n in lengths],
        "recipe": [
            recipe | {"length": n, "steps": TAUGHT_STEPS[n]} for n in ([*TAUGHT_STEPS][:1] if quick else TAUGHT_STEPS)
        ],
        **{folder("task", name): [recipe | {"length": 6, "steps": TASK_STEPS} | each] for name, each in TASKS.items()},
    }
    sorters = {BASE_SORTER: SORTERS[BASE_SORTER]} if quick else SORTERS
    sorters = sorters | {BASE_SORTER: sorters[BASE_SORTER] | {"snapshots": SORTER_SNAPSHOTS}}
    return {
        **{name: Sweep("agent", [grid | {"seed": seed} for grid in grids]) for name, grids in agents.items()},
        **{folder("sorter", name): Sweep("sorter", [SORTER | each | {"seed": seed}]) for name, each in sorters.items()},
        **{
            folder("generating", name): Sweep("sorter", [SORTER | each | {"seed": seed}])
            for name, each in ({} if quick else GENERATING).items()
        },
        **{
            folder("choice", name): Sweep(
                "agent", [cell | each | {"seed": fresh} for cell in (PERFECT_CELL, PLATEAU_CELL)]
            )
            for name, each in ({} if quick else CHOICES).items()
        },
    }


def folder(topic: str, cell: str) -> str:
    """Such as `task-any-swaps`."""
    return "-".join([topic, *cell.replace(",", "").replace("'", "").split()])


def at_the_end(stages: pd.DataFrame) -> pd.DataFrame:
    return stages[stages.step == stages.length.map(STEPS)]


def learnt(agents: pd.DataFrame) -> pd.DataFrame:
    """The agents that have come at least half of the way from a random move's accuracy to the best possible."""
    return agents[agents.accuracy >= (agents.accuracy_null + agents.accuracy_ceiling) / 2]


def sorting_well(sorters: pd.DataFrame) -> pd.DataFrame:
    return sorters[sorters.sequence_accuracy >= SORTS_WELL]


def with_choice(results: pd.DataFrame, name: str, cell: dict[str, Any]) -> pd.DataFrame:
    """The agents of one choice in `PERFECT_CELL` or `PLATEAU_CELL`, with whether each is `perfect`."""
    agents = where(results, sweep="choice", cell=name, length=cell["length"])
    return agents.assign(perfect=agents.wrong == 0)
