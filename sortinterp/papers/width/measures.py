"""What the width study measures on each agent."""

from __future__ import annotations

from typing import Any

import pandas as pd

import sortinterp as si
from sortinterp.papers.workspace import Workspace


def _analyses(agent: si.Agent) -> dict[str, Any]:
    """One agent's causal tests and failures, as columns."""
    tests, failed = si.causal_tests(agent).set_index("test"), si.failures(agent)
    return {
        **{f"accuracy_{test}": tests.accuracy[test] for test in tests.index if test != "baseline"},
        **{name: tests[name]["transplant"] for name in ("donor_accuracy", "donor_agreement")},
        **{f"{name}_null": tests[name]["baseline"] for name in ("donor_accuracy", "donor_agreement")},
        **{name: getattr(failed, name) for name in ("n_loops", "mean_loop_length", "longest_loop")},
        "largest_gap": failed.largest_gap_share,
        "largest_gap_null": failed.largest_gap_null,
    }


def tabulate(work: Workspace) -> dict[str, pd.DataFrame]:
    table = work.with_measured(work.runs["agents"], _analyses, stage="analyses")
    table = table.sort_values(["length", "steps", "d_model", "seed"])
    return {"results": table[[*table.columns.drop("path"), "path"]]}
