"""What a study declares and what a run of it gives, with the tables and provenance as files."""

from __future__ import annotations

import contextlib
import io
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from sortinterp.cores import available_cores
from sortinterp.files import write_atomically
from sortinterp.result import Result, counted
from sortinterp.sweeps.folder import read_marker
from sortinterp.version import __version__

if TYPE_CHECKING:
    from sortinterp.papers.workspace import Workspace
    from sortinterp.studies.claims import Claim
    from sortinterp.views.core.pages import Page

CLAIMS = "claims"
STUDY_MARKER = "study.json"
_SEPARATORS = ",;\t"

Tables = Mapping[str, pd.DataFrame]
Columns = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Sweep:
    """One sweep folder of a study. Each grid holds the keywords of one call of `sweep`, `snapshots` included."""

    kind: str
    grids: Sequence[Mapping[str, Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Reproduction(Result):
    """The outcome of a study.

    Attributes:
        folder: Where its models, tables and report are.
        tables: Its tables by name. A `path` in them is relative to `folder`.
        claims: A row for each claim, with the paper's value, ours, the interval and the verdict.
        provenance: The study's name, whether it was `quick`, and the command, version and hardware that ran it.
        finding: The question and the answer with which its report opens.
    """

    folder: Path
    tables: Mapping[str, pd.DataFrame]
    claims: pd.DataFrame
    provenance: Mapping[str, Any]
    finding: str = ""

    @property
    def results(self) -> pd.DataFrame:
        """The main table."""
        return self.tables["results"]

    @property
    def report(self) -> Path:
        """The HTML report."""
        return self.folder / "report.html"

    def _sentences(self) -> list[str]:
        verdicts = [f"{count} {str(word).lower()}" for word, count in self.claims.verdict.value_counts().items()]
        return [
            *filter(None, [self.finding]),
            f"{counted(len(self.results), 'result')}. Claims: {', '.join(verdicts) or 'none'}.",
            f"See {self.report}",
        ]

    def _has_figure(self) -> bool:
        return False


@dataclass(frozen=True)
class Study:
    """What `reproduce` runs, in the order of these fields.

    Attributes:
        sweeps: From `quick` to the sweeps, by the name of their subfolder.
        tabulate: Measures the trained models, and returns tables by name; the main one is `"results"`.
        claims: From the tables alone to the claims.
        page: Draws the report.
        headline: The columns of the results whose means the command prints, for each cell of a sweep's grid.
    """

    sweeps: Callable[[bool], Mapping[str, Sweep]]
    tabulate: Callable[[Workspace], Mapping[str, pd.DataFrame]]
    claims: Callable[[Tables], Sequence[Claim]]
    page: Callable[[Reproduction], Page]
    headline: Sequence[str] = ()


def write_tables(folder: Path, tables: Mapping[str, pd.DataFrame]) -> dict[str, list[str]]:
    """Write each table as CSV, and return its text columns, which CSV alone cannot tell from numbers."""
    for name, table in tables.items():
        write_atomically(folder / f"{name}.csv", table.to_csv(index=False, lineterminator="\n"))
    return {name: _text_columns(table) for name, table in tables.items()}


def read_tables(folder: Path, text_columns: Columns, columns: Columns | None = None) -> dict[str, pd.DataFrame]:
    """The inverse of `write_tables`. A table that has lost a text column, or one of its `columns`, is refused."""
    needed = {**text_columns, **(columns or {})}
    return {name: _read_table(folder / f"{name}.csv", text_columns[name], needed[name]) for name in text_columns}


def _read_table(file: Path, text_columns: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
    try:
        return _parsed_table(file.read_text(encoding="utf-8-sig"), text_columns, columns)
    except ValueError as error:
        raise ValueError(
            f"{file} cannot be read: {str(error).strip()}. Save it as UTF-8 CSV with its own rows and columns alone, "
            "and numbers such as 1234.5. Or run the same `sortinterp reproduce` again, which writes it anew."
        ) from error


def _parsed_table(text: str, text_columns: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
    """A table as we wrote it, or as a spreadsheet saved it again: with another separator, or with decimal commas."""
    lines = [line for line in text.splitlines(keepends=True) if line.strip(f"{_SEPARATORS} \n")]
    if not lines and not columns:
        return pd.DataFrame()
    separator, as_text = max(_SEPARATORS, key="".join(lines[:1]).count), dict.fromkeys(text_columns, str)
    options: dict[str, Any] = {"sep": separator, "dtype": as_text, "keep_default_na": False, "na_values": [""]}
    by_mark = {
        each: pd.read_csv(io.StringIO("".join(lines)), decimal=each, low_memory=False, **options) for each in ".,"
    }
    mark, table = min(by_mark.items(), key=lambda reading: len(_text_columns(reading[1])))
    if missing := [name for name in columns if name not in table]:
        raise ValueError(f"its first row names no column {missing[0]!r}")
    if not isinstance(table.index, pd.RangeIndex):
        raise ValueError("its rows have more cells than its first row has names")
    if unread := [name for name in _text_columns(table) if name not in text_columns]:
        readable = re.compile(rf"-?\d+([{mark}]\d+)?(e[+-]?\d+)?|-?inf|true|false", re.IGNORECASE)
        odd_one = max(table[unread[0]].dropna(), key=lambda cell: not readable.fullmatch(cell))
        raise ValueError(f"its column {unread[0]!r} should hold numbers, but has {odd_one!r}")
    return table


def _text_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in table.columns if any(isinstance(cell, str) for cell in table[name].tolist())]


def read_study(folder: Path) -> Reproduction:
    """The outcome of the finished study in `folder`, which may be a run's or one in `data/`."""
    provenance = read_marker(folder / STUDY_MARKER)
    if "tables" not in provenance:
        raise ValueError(
            f"the study in {folder} is unfinished. Run the same `sortinterp reproduce` again to finish it."
        )
    tables = read_tables(folder, provenance.pop("tables"), provenance.pop("columns", None))
    claims = tables.pop(CLAIMS)
    return Reproduction(folder, tables, claims, provenance)


def environment() -> dict[str, Any]:
    """The versions and hardware of this process."""
    libraries = {name: metadata.version(name) for name in ("numpy", "numba", "torch", "transformer-lens")}
    return {
        "version": __version__,
        "hardware": f"{available_cores()} cores of {_processor()}",
        "libraries": {"python": platform.python_version(), **libraries},
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
