"""What the compiled-vs-trained study measures on each sorter."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import sortinterp as si
from sortinterp.models.loading import open_model
from sortinterp.papers.compiled.design import (
    EARLY_STEP,
    PAPER_INPUTS,
    PAPER_STEP,
    SWEEP,
    THRESHOLD,
)
from sortinterp.papers.study import Reproduction
from sortinterp.papers.workspace import Workspace


def at_step(sorter: si.Sorter, step: int) -> si.Sorter:
    return sorter if step == sorter.training.steps else sorter.snapshots[step]


def compiled_sort() -> si.rasp.CompiledModel:
    return si.rasp.compile(si.rasp.sort(), vocab=range(10), max_length=10)


def tabulate(work: Workspace) -> dict[str, pd.DataFrame]:
    return {
        "results": work.with_measured(work.runs[SWEEP], _paper_step, stage="paper-step", threads=1),
        "history": _each_run(work, "history", lambda sorter: sorter.history.round(6)),
        "milestones": _each_run(work, "milestones", _milestones),
        "layers": _each_run(work, "layers", _layers),
        "lens": _each_run(work, "lens", _lens),
        "early": _each_run(work, "early", _early_outputs),
        "low_rank": _each_run(work, "low-rank", _low_rank),
        "compiled": work.jobs("compiled", {"sort": lambda: _by_layer(compiled_sort())}, threads=1).drop(columns="job"),
        "llc": llc_table(work),
    }


def _each_run(work: Workspace, stage: str, measure: Callable[[si.Sorter], Any]) -> pd.DataFrame:
    """The rows that `measure` gives for each sorter, under its `l1` and `seed`."""
    runs = work.runs[SWEEP][["l1", "seed", "path"]]
    return work.with_measured(runs, measure, stage=stage, threads=1).drop(columns="path")


def llc_table(work: Workspace) -> pd.DataFrame:
    """A job for each sorter and snapshot, as these take half of the study's time."""

    def estimate(step: int, sorter: si.Sorter) -> dict[str, Any]:
        # The sampler's seed is the sorter's, so that an interval over seeds takes in the sampler's noise as well.
        row = si.estimate_llc(at_step(sorter, step), seed=sorter.training.seed or 0, progress=False).to_dict()
        return {"step": step} | {name: value for name, value in row.items() if name != "seed"}

    first = open_model(work.folder / work.runs[SWEEP].path.iloc[0])
    steps = [*first.snapshots, first.training.steps]
    parts = [_each_run(work, f"llc-{step}", functools.partial(estimate, step)) for step in steps]
    return pd.concat(parts).sort_values(["l1", "seed", "step"], ignore_index=True)


def patch_from(sorter: si.Sorter, name: str, **where: Any) -> pd.DataFrame:
    """The paper's patching: one of its inputs into the run on the sorted one."""
    with warnings.catch_warnings():
        # The reversed input has the sorted one's answer. The report says so beside the figure and the claim.
        warnings.filterwarnings("ignore", "the clean and corrupted runs choose the same output")
        return si.patch(sorter, PAPER_INPUTS["sorted"], PAPER_INPUTS[name], **where)


def _paper_step(sorter: si.Sorter) -> dict[str, float]:
    """The scores where the paper stops, and how much more the ends matter than the middle in reversed patching."""
    model = at_step(sorter, PAPER_STEP)
    scores = si.evaluate(model).to_dict() | model.history.iloc[-1][["sparsity", "residual_size"]].to_dict()
    effects = patch_from(model, "reversed", layers=[0])
    middle = effects.position.isin([4, 5])
    scores |= {"ends_kl": effects.value[~middle].mean(), "middle_kl": effects.value[middle].mean()}
    kept = ("sequence_accuracy", "unique_accuracy", "sparsity", "residual_size", "ends_kl", "middle_kl")
    return {f"{name}_{PAPER_STEP}": float(scores[name]) for name in kept}


def _milestones(sorter: si.Sorter) -> pd.DataFrame:
    return sorter.milestones(threshold=THRESHOLD).astype({"first_met": float, "stays_met": float})


def _by_layer(model: Any) -> pd.DataFrame:
    entropy = si.attention_entropy(model).groupby("layer", as_index=False)[["entropy", "uniformity"]].mean()
    return entropy.merge(si.residual_sparsity(model))


def _layers(sorter: si.Sorter) -> pd.DataFrame:
    steps = sorted({PAPER_STEP, sorter.training.steps})
    return pd.concat(_by_layer(at_step(sorter, step)).assign(step=step) for step in steps)


def _lens(sorter: si.Sorter) -> list[dict[str, Any]]:
    """At each stage, how far the lens's likeliest value lies from the right one, beside the best blind guess."""
    inputs = sorter.task.held_out()[:256]
    targets = np.sort(inputs, axis=1)
    blind = float(np.abs(targets - np.median(targets, axis=0)).mean())
    rows = []
    for _, stage in si.logit_lens(at_step(sorter, PAPER_STEP), inputs).groupby(["layer", "site"], sort=False):
        errors = np.abs(stage.logit.to_numpy().reshape(*targets.shape, -1).argmax(axis=-1) - targets)
        place = {"layer": int(stage.layer.iloc[0]), "site": stage.site.iloc[0]}
        rows.append(
            place | {"token_accuracy": (errors == 0).mean(), "distance": errors.mean(), "blind_distance": blind}
        )
    return rows


def _early_outputs(sorter: si.Sorter) -> pd.DataFrame:
    outputs = at_step(sorter, EARLY_STEP)(list(PAPER_INPUTS.values()))
    return pd.DataFrame(
        {"input": name, "output": " ".join(map(str, output)), "correct": output == sorted(sequence)}
        for (name, sequence), output in zip(PAPER_INPUTS.items(), outputs, strict=True)
    )


def _low_rank(sorter: si.Sorter) -> pd.DataFrame:
    table = si.low_rank(sorter, sorter.task.held_out()[:500], ranks=[2, 4, 8, 12, 16, 24, 32, 40, 45, 50])
    return table[["rank", "energy", "token_accuracy", "sequence_accuracy"]]


def first_seed(done: Reproduction) -> si.Sorter:
    """The sorter of the lowest seed without a penalty. A rule leaves no room to pick a good one."""
    return open_model(done.folder / done.results[done.results.l1 == 0].sort_values("seed").path.iloc[0])
