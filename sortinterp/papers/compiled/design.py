"""*Interpreting Transformers on a Sorting Task*, as a study: trained sorters beside a compiled sort."""

from __future__ import annotations

from sortinterp.papers.compiled.claims import (
    EARLY_STEP,
    LAST_STEP,
    METHODS_L1,
    PAPER_STEP,
    RESULTS_L1,
    compiled_claims,
)
from sortinterp.papers.compiled.measures import SWEEP, tabulate
from sortinterp.papers.compiled.page import first_seed, page
from sortinterp.papers.study import Pretrained, Reproduction, Study, Sweep

_SPARSE_L1 = METHODS_L1[-1]
_FULL = {
    "l1": [0.0, *METHODS_L1, *RESULTS_L1],
    "seed": range(3),
    "steps": LAST_STEP,
    "snapshots": [EARLY_STEP, 150, PAPER_STEP, 600, 1000],
}
_QUICK = {"l1": [0.0, _SPARSE_L1], "seed": range(2), "steps": PAPER_STEP, "snapshots": [EARLY_STEP]}


def _sweeps(quick: bool) -> dict[str, Sweep]:
    # The paper names no gradient clipping, so the study has none.
    return {SWEEP: Sweep("sorter", [(_QUICK if quick else _FULL) | {"max_grad_norm": None}])}


def _pretrained(done: Reproduction) -> list[Pretrained]:
    (plain, plain_path), (sparse, sparse_path) = first_seed(done, 0), first_seed(done, _SPARSE_L1)
    task, steps = "Sorts ten digits", f"after {plain.training.steps:,} steps"
    return [
        Pretrained("sorter-plain", f"{task}: the paper's sorter, {steps}", plain.stripped(), plain_path),
        Pretrained("sorter-sparse", f"{task}, with l1={_SPARSE_L1:g}, {steps}", sparse.stripped(), sparse_path),
        Pretrained("sorter-step50", "sorter-plain at step 50, where it half sorts", plain.snapshots[EARLY_STEP]),
    ]


STUDY = Study(_sweeps, tabulate, compiled_claims, page, _pretrained)
