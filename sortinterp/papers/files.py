"""A study's tables and provenance as files, in the folder of a run and in `data/` alike."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd

from sortinterp.cores import available_cores
from sortinterp.files import write_atomically
from sortinterp.models.storage import damage_reported
from sortinterp.papers.study import STUDY_MARKER, Reproduction
from sortinterp.sweeps.folder import read_marker
from sortinterp.version import __version__

CLAIMS = "claims"


def write_tables(folder: Path, tables: Mapping[str, pd.DataFrame]) -> dict[str, list[str]]:
    """Write each table as CSV, and return its text columns, which CSV alone cannot tell from numbers."""
    for name, table in tables.items():
        write_atomically(folder / f"{name}.csv", table.to_csv(index=False, lineterminator="\n"))
    return {
        name: [column for column in table.columns if pd.api.types.infer_dtype(table[column]) == "string"]
        for name, table in tables.items()
    }


def read_tables(folder: Path, text_columns: Mapping[str, Sequence[str]]) -> dict[str, pd.DataFrame]:
    """The inverse of `write_tables`."""
    return {name: _read_table(folder / f"{name}.csv", columns) for name, columns in text_columns.items()}


def _read_table(file: Path, text_columns: Sequence[str]) -> pd.DataFrame:
    as_text = dict.fromkeys(text_columns, str)
    with damage_reported(file), contextlib.suppress(pd.errors.EmptyDataError):
        return pd.read_csv(file, dtype=as_text, keep_default_na=False, na_values=[""])
    return pd.DataFrame()


def read_study(folder: Path) -> Reproduction:
    """A finished study."""
    provenance = read_marker(folder / STUDY_MARKER)
    if "tables" not in provenance:
        raise ValueError(
            f"the study in {folder} is unfinished. Run the same `sortinterp reproduce` again to finish it."
        )
    tables = read_tables(folder, provenance.pop("tables"))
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
