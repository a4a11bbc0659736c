"""The results and models that ship with the package: a folder for each study."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from sortinterp import checks
from sortinterp.models.storage import SUFFIX
from sortinterp.papers import STUDIES

if TYPE_CHECKING:
    import pandas as pd

PRETRAINED_TABLE = "pretrained.csv"
PRETRAINED_COLUMNS = ["name", "kind", "study", "description", "run"]


def data_folder() -> Path:
    """`data/`: inside the package once it is installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "data" if (package / "data").is_dir() else package.parent / "data"


def shipped_studies() -> list[str]:
    return [name for name in STUDIES if (data_folder() / name / PRETRAINED_TABLE).exists()]


def pretrained_files() -> dict[str, Path]:
    return {file.stem: file for name in shipped_studies() for file in sorted((data_folder() / name).glob(f"*{SUFFIX}"))}


def results(study: str, *, table: str = "results") -> pd.DataFrame:
    """A table from the full run of a study, as shipped. Its `attrs` hold the command, version and hardware.

    Args:
        study: `"width"`, `"compiled"` or `"extensions"`.
        table: `"results"`, `"claims"`, or another of the study's tables. A `path` in it names the file that
            `reproduce` would write; only the models of `pretrained()` are shipped.

    Example:
        >>> runs = si.results("width")
        >>> len(runs), runs.attrs["command"]
        (480, 'sortinterp reproduce width --out runs/width')
    """
    from sortinterp.papers.study import read_study

    shipped = read_study(data_folder() / checks.one_of("study", study, shipped_studies()))
    tables = {**shipped.tables, "claims": shipped.claims}
    chosen = tables[checks.one_of("table", table, tables)]
    chosen.attrs.update(shipped.provenance)
    return chosen


def pretrained() -> pd.DataFrame:
    """The models that `load` opens by name, with no network.

    Returns:
        A row for each: `name`, `kind`, `study`, `description`, and `run`, the `path` of its row in the results.

    Example:
        >>> si.load(si.pretrained().name[0]).length
        6
    """
    import pandas as pd

    tables = [pd.read_csv(data_folder() / name / PRETRAINED_TABLE, dtype=str) for name in shipped_studies()]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=PRETRAINED_COLUMNS)
