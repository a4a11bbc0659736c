"""Running a study from its declaration: train, measure, judge, draw."""

from __future__ import annotations

import dataclasses
import time
from pathlib import Path
from typing import Any

import pandas as pd

from sortinterp import checks
from sortinterp.files import PathLike, writable_folder
from sortinterp.papers import study_named
from sortinterp.papers.study import (
    CLAIMS,
    STUDY_MARKER,
    Reproduction,
    Study,
    Sweep,
    Tables,
    environment,
    read_study,
    read_tables,
    write_tables,
)
from sortinterp.papers.workspace import Workspace
from sortinterp.studies.claims import claims_table
from sortinterp.sweeps.folder import MARKER, read_marker, write_marker
from sortinterp.sweeps.records import SCORES_FOLDER
from sortinterp.sweeps.sweep import Resources, plan_grids, sweep_grids


def reproduce(
    study: str,
    out: PathLike,
    *,
    quick: bool = False,
    workers: int | None = None,
    executor: Any = None,
    engine: str | None = None,
    device: Any = None,
    progress: bool | None = None,
) -> Reproduction:
    """Run a study into a folder, and write its tables and an offline report. The same call again resumes it.

    Args:
        study: `"width"`, `"compiled"`, `"extensions"` or `"mechanisms"`.
        out: The folder.
        quick: Run a small grid, and mark the claims that it cannot test. A folder with the full study is refused.
        workers: As in `sweep`, like the next four.
        executor: Where the sweeps train. The analyses run here.
        engine: The PPO engine.
        device: The device that trains.
        progress: Whether to show progress bars.

    Returns:
        The outcome, with its `finding`, `results`, `claims`, the path of the `report`, and the study's other `tables`.

    Example:
        >>> done = si.reproduce("width", out="runs/paper", quick=True)  # doctest: +SKIP
        >>> done.claims[["claim", "verdict"]]  # doctest: +SKIP
    """
    declared, quick = study_named(study), checks.flag("quick", quick)
    resources = Resources(workers, executor, engine, device, progress)
    for each in declared.sweeps(quick).values():
        plan_grids(each.kind, each.grids, resources)
    folder = writable_folder(out).absolute()
    provenance = _begin(folder, study, quick)
    started, before = time.monotonic(), _work_files(folder)
    try:
        runs = {name: _finished_runs(folder, name, each, resources) for name, each in declared.sweeps(quick).items()}
        tables = declared.tabulate(Workspace(folder, quick, runs, resources))
    finally:
        if _work_files(folder) != before:  # a call that only redraws says nothing of how the results were made
            provenance |= environment() | {"seconds": round(provenance["seconds"] + time.monotonic() - started, 1)}
            provenance["options"] = _options(resources)
            write_marker(folder / STUDY_MARKER, provenance)  # without tables, since any that are there are behind
    size = " --quick" if quick else ""
    provenance["command"] = f"sortinterp reproduce {study} --out runs/{study}{size}{provenance['options']}"
    columns = {name: table.columns.tolist() for name, table in tables.items()}
    written = {"quick": quick, "tables": _write(declared, folder, tables), "columns": columns}
    write_marker(folder / STUDY_MARKER, provenance | written)
    done = read_study(folder)
    page = declared.page(done)
    page.save(done.report)
    return dataclasses.replace(done, finding=page.opening)


def _begin(folder: Path, study: str, quick: bool) -> dict[str, Any]:
    """Mark the folder as this study's, and return what earlier calls recorded, apart from their tables."""
    marker = folder / STUDY_MARKER
    earlier = read_marker(marker) if marker.exists() else {}
    if earlier and earlier.get("study") != study:
        raise ValueError(f"{folder} holds the study {earlier.get('study')!r}. Choose another folder for {study!r}.")
    if quick and earlier.get("quick") is False:
        raise ValueError(
            f"{folder} holds the full study, and a quick run would replace its tables with smaller ones. "
            "Leave quick out, or choose another folder."
        )
    for name in (MARKER, "results.csv", f"{CLAIMS}.csv", "report.html"):
        if not earlier and (folder / name).exists():
            raise FileExistsError(f"{folder} has a {name} that this study did not write. Choose another folder.")
    provenance = {"study": study, **environment(), "seconds": 0.0, "options": ""} | earlier
    write_marker(marker, provenance)
    provenance.pop("tables", None)
    return provenance


def _work_files(folder: Path) -> dict[Path, int]:
    """When each model, score and job was written."""
    patterns = "*/*.safetensors", f"*/{SCORES_FOLDER}/*.json", "jobs/*/*.json"
    return {file: file.stat().st_mtime_ns for pattern in patterns for file in folder.glob(pattern)}


def _options(resources: Resources) -> str:
    given = {name: getattr(resources, name) for name in ("workers", "engine", "device")}
    given["scheduler"] = None if resources.executor is None else "ADDRESS"
    return "".join(f" --{name} {value}" for name, value in given.items() if value is not None)


def _write(study: Study, folder: Path, tables: Tables) -> dict[str, list[str]]:
    """Write the tables, and the claims. Those come from the tables as written, so that anyone can derive them."""
    text_columns = write_tables(folder, tables)
    claims = claims_table(study.claims(read_tables(folder, text_columns)))
    return text_columns | write_tables(folder, {CLAIMS: claims})


def _finished_runs(folder: Path, name: str, declared: Sweep, resources: Resources) -> pd.DataFrame:
    table = sweep_grids(folder / name, declared.kind, declared.grids, resources)
    finished = table[table.error.isna()].drop(columns="error").reset_index(drop=True)
    if finished.empty:
        raise RuntimeError(f"every run in {folder / name} failed. The first: {table.error[0]}")
    return finished.assign(path=[f"{name}/{Path(path).name}" for path in finished.path])
