"""One offline page on a sweep's folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from sortinterp import views
from sortinterp.files import PathLike, as_path, writable_file
from sortinterp.papers import study_named
from sortinterp.papers.page import add_agent, best_agent
from sortinterp.papers.study import STUDY_MARKER, read_study
from sortinterp.sweeps.folder import SweepFolder
from sortinterp.sweeps.summaries import cell_means, varied_settings
from sortinterp.views.core.pages import Page
from sortinterp.views.core.view import page_path
from sortinterp.views.runs.sweeps import curve
from sortinterp.workflows.loading import load

_MOST_ROWS = 500


def report(folder: PathLike, *, out: PathLike | None = None) -> Path:
    """Write one HTML page, which opens offline, on all the runs in a folder. It also rebuilds `results.csv`.

    For agents it shows accuracy, order and top-k against width with their intervals and nulls, and the best agent's
    attention, causal tests and training curve.

    Args:
        folder: What `sweep` or `reproduce` wrote. A sweep may be unfinished.
        out: The page; `report.html` in the folder unless given.

    Returns:
        The page's path.

    Example:
        >>> runs = si.sweep("runs", length=3, d_model=[4, 8], steps=2048)
        >>> si.report("runs").name
        'report.html'
    """
    path = as_path(folder)
    file = path / "report.html" if out is None else out
    page_path(file)
    if (path / STUDY_MARKER).exists():
        done = read_study(path)
        writable_file(file)
        return study_named(done.provenance["study"]).page(done).save(file)
    sweep = SweepFolder.open(path)
    runs = sweep.table()
    if runs.path.isna().all():
        reason = f" The first failure: {runs.error[0]}" if len(runs) else ""
        raise ValueError(f"no run in {folder} has finished. Run the sweep again.{reason}")
    writable_file(file)
    if out is None:  # otherwise the folder may be one that the user can only read
        sweep.write_results()
    return _sweep_page(sweep, runs).save(file)


def _sweep_page(sweep: SweepFolder, runs: pd.DataFrame) -> Page:
    kind, failed, varied = sweep.kind, runs[runs.error.notna()], varied_settings(runs)
    finished = runs.drop(failed.index)
    page = Page(f"A sweep of {len(runs):,} {kind.name}{'s' * (len(runs) != 1)}", sweep.path.name)
    shared = [name for name in kind.defaults if runs[name].nunique() == 1]
    page.paragraph("Settings of every run: " + ", ".join(f"{name}={runs[name][0]}" for name in shared) + ".")
    if len(failed):
        page.note(f"{len(failed)} runs failed, and are left out of the figures.")
        page.table(failed[[*varied, "seed", "error"]].head(_MOST_ROWS), formats={"seed": "d"})

    page.section("Scores").paragraph("Intervals are over seeds. A cell with one seed has none.")
    for score in (name for name in kind.headline if not name.endswith("_null") and finished[name].notna().any()):
        page.view(curve(finished, _main_axis(finished, varied), score))
    means = cell_means(finished, kind.headline)
    caption = "Means over seeds" + f": the first {_MOST_ROWS} cells" * (len(means) > _MOST_ROWS)
    page.table(means.head(_MOST_ROWS), caption, formats=dict.fromkeys(kind.headline, ".4f"))

    if kind.name == "agent":
        best = best_agent(finished)
        page.section("The best agent").paragraph(f"The best-ordered of the most accurate agents: {best.path}")
        add_agent(page, load(sweep.path / best.path))
    else:
        best = finished.nlargest(1, kind.headline[0]).iloc[0]
        page.section(f"The best {kind.name}").paragraph(f"By {kind.headline[0]}: {best.path}")
        if len((model := load(sweep.path / best.path)).history):
            page.view(views.training_curve(model))
    return page


def _main_axis(runs: pd.DataFrame, varied: Sequence[str]) -> str:
    return "d_model" if "d_model" in varied or not varied else max(varied, key=lambda name: runs[name].nunique())
