"""What a study's measuring step works with: its trained runs, and jobs that resume like a sweep."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sortinterp.cores import available_cores
from sortinterp.files import write_atomically
from sortinterp.models.loading import open_model
from sortinterp.models.protocol import AdaptedModel
from sortinterp.models.storage import SUFFIX
from sortinterp.progress import progress_bar
from sortinterp.sweeps import workers as parallel
from sortinterp.sweeps.records import scores_stamp
from sortinterp.sweeps.sweep import Resources

Job = Callable[[], Any]
Row = dict[str, Any]


@dataclass(frozen=True)
class Workspace:
    """A study's folder once its sweeps are done.

    Attributes:
        folder: The study's folder.
        quick: Whether this is the small run.
        runs: Each sweep's table, without failed runs. A `path` is relative to `folder`.
        resources: The workers, device and so on that the user asked for.
    """

    folder: Path
    quick: bool
    runs: Mapping[str, pd.DataFrame]
    resources: Resources

    def with_measured(
        self, runs: pd.DataFrame, fn: Callable[[Any], Any], *, stage: str | None = None, threads: int | None = None
    ) -> pd.DataFrame:
        """`runs`, with the columns that `fn` gives for each model. Each is a job of `stage`, or else of `fn`'s name."""
        if runs.empty:
            return runs
        jobs = {path: lambda path=path: fn(open_model(self.folder / path)) for path in runs.path}
        rows = self.jobs(stage or fn.__name__, jobs, threads=threads)
        return runs.merge(rows.rename(columns={"job": "path"}), on="path")

    def jobs(self, stage: str, jobs: Mapping[str, Job], *, threads: int | None = None) -> pd.DataFrame:
        """Do the jobs whose results are not yet in the folder, and return all their rows, with their key as `job`.

        A job returns a table, a row or a list of rows. It is done again by another version of sortinterp and, if its
        key is a model's path, when that file changes.
        """
        rows = {key: self._cached(stage, key) for key in jobs}
        missing = [key for key, cached in rows.items() if cached is None]

        def do(key: str) -> None:
            text = json.dumps({"rows": _rows(jobs[key]()), "source": self._source(key)}, default=lambda x: x.tolist())
            write_atomically(self._job_file(stage, key), text)
            rows[key] = json.loads(text)["rows"]

        if missing:
            with progress_bar(len(missing), stage, "job", self.resources.progress, smoothing=0) as bar:
                parallel.map_in_threads(do, missing, threads or self.resources.workers or available_cores(), bar)
        records = [{"job": key, **row} for key, found in rows.items() for row in found or ()]
        return pd.DataFrame(records) if records else pd.DataFrame(columns=["job"])

    def model(self, key: str, build: Callable[[], AdaptedModel]) -> tuple[Any, str]:
        """The model that `build` makes, and its path in the folder. It is built only once."""
        path = f"models/{_file_name(key)}{SUFFIX}"
        if not (self.folder / path).exists():
            build().save(self.folder / path)
        return open_model(self.folder / path), path

    def _job_file(self, stage: str, key: str) -> Path:
        return self.folder / "jobs" / stage / f"{_file_name(key)}.json"

    def _source(self, key: str) -> list[Any]:
        file = self.folder / key
        return scores_stamp(file if key.endswith(SUFFIX) and file.is_file() else None)

    def _cached(self, stage: str, key: str) -> list[dict[str, Any]] | None:
        try:
            cached = json.loads(self._job_file(stage, key).read_text(encoding="utf-8"))
            return cached["rows"] if cached["source"] == self._source(key) else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None


def _file_name(key: str) -> str:
    readable = re.sub(r"[^\w.=+-]+", "_", key.removesuffix(SUFFIX), flags=re.ASCII)
    return f"{readable[:100]}-{hashlib.sha256(key.encode()).hexdigest()[:10]}"


def _rows(result: Any) -> list[Any]:
    if isinstance(result, pd.DataFrame):
        return result.to_dict("records")
    return [dict(result)] if isinstance(result, Mapping) else list(result)
