"""The width paper: 480 PPO agents, from width 2 to 128."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import pandas as pd

from sortinterp.papers.study import Study, Sweep
from sortinterp.papers.width.claims import LONG_STEPS, SHORT_STEPS, width_claims
from sortinterp.papers.width.measures import story_agents
from sortinterp.papers.width.page import width_page
from sortinterp.papers.workspace import Workspace
from sortinterp.probes.agents.causal import causal_tests
from sortinterp.probes.agents.failures import failures
from sortinterp.workflows.loading import load

WIDTHS = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)

# At a constant learning rate a short run is the start of the long one with its seed, and the two are pooled.
LONG_SEEDS, SHORT_SEEDS = range(10), range(10, 20)


def _sweeps(quick: bool) -> dict[str, Sweep]:
    """The quick grid is a part of the full one, so a full run in the same folder keeps its agents."""
    short = [{"length": length, "steps": steps, "seed": SHORT_SEEDS} for length, steps in SHORT_STEPS.items()]
    long = [{"length": length, "steps": LONG_STEPS, "seed": LONG_SEEDS} for length in SHORT_STEPS]
    cells = [short[0] | {"seed": SHORT_SEEDS[:3]}] if quick else [*short, *long]
    return {"agents": Sweep("agent", [cell | {"d_model": WIDTHS} for cell in cells])}


def _analyses(file: Path) -> dict[str, Any]:
    """One agent's causal tests and failures, as columns."""
    agent = load(file)
    tests, failed = causal_tests(agent).set_index("test"), failures(agent)
    return {
        **{f"accuracy_{test}": tests.accuracy[test] for test in tests.index if test != "baseline"},
        **{name: tests[name]["transplant"] for name in ("donor_accuracy", "donor_agreement")},
        **{f"{name}_null": tests[name]["baseline"] for name in ("donor_accuracy", "donor_agreement")},
        **{name: getattr(failed, name) for name in ("n_loops", "mean_loop_length", "longest_loop")},
        "largest_gap": failed.largest_gap_share,
        "largest_gap_null": failed.largest_gap_null,
    }


def _tabulate(work: Workspace) -> dict[str, pd.DataFrame]:
    runs = work.runs["agents"]
    analyses = work.jobs("analyses", {path: functools.partial(_analyses, work.folder / path) for path in runs.path})
    table = runs.join(analyses.set_index("job"), on="path").sort_values(["length", "steps", "d_model", "seed"])
    return {"results": table[[*table.columns.drop("path"), "path"]]}


STUDY = Study(
    sweeps=_sweeps,
    tabulate=_tabulate,
    claims=lambda tables: width_claims(tables["results"]),
    page=width_page,
    pretrained=story_agents,
    headline=("accuracy", "order", "order_null", "top1", "top1_null", "top2", "top2_null"),
)
