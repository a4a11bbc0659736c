"""The results and models that ship with the package: a folder for each study."""

from __future__ import annotations

from pathlib import Path

from sortinterp import checks
from sortinterp.files import PathLike, as_path
from sortinterp.lazy import pd
from sortinterp.models.storage import SUFFIX
from sortinterp.papers import STUDIES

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


def results(study: PathLike, *, table: str = "results") -> pd.DataFrame:
    """The table of a sweep's folder, or one of a study, without any training.

    A study's tables hold the command, version and hardware of its run in their `attrs`.

    Args:
        study: A folder that `sweep` or `reproduce` wrote, or the name of a shipped study, such as `"width"`. A folder
            of that very name is `"./width"`.
        table: For a study, `"results"`, `"claims"`, or another of its tables. In a shipped one, `path` names the file
            that `reproduce` would write; only the models of `pretrained()` are shipped.

    Example:
        >>> runs = si.results("width")
        >>> len(runs), runs.attrs["command"]
        (480, 'sortinterp reproduce width --out runs/width')
    """
    from sortinterp.papers.study import STUDY_MARKER, read_study
    from sortinterp.sweeps.folder import read_runs, with_full_paths

    folder = as_path(study)
    is_name = isinstance(study, str) and (study in shipped_studies() or (study == folder.name and not folder.exists()))
    if is_name:
        folder = data_folder() / checks.one_of("study, unless it is a folder,", study, shipped_studies())
    elif not (folder / STUDY_MARKER).exists():
        checks.one_of("for a sweep, table", table, ["results"])
        return read_runs(folder)
    done = read_study(folder)
    tables = {**done.tables, "claims": done.claims}
    chosen = tables[checks.one_of("table", table, tables)]
    if "path" in chosen and not is_name:
        chosen = with_full_paths(chosen, folder)
    chosen.attrs.update(done.provenance)
    return chosen


def pretrained() -> pd.DataFrame:
    """The models that `load` opens by name, with no network. A name keeps its weights in every release.

    Returns:
        A row for each: `name`, `kind`, the `study` whose run with version 0.1.0 trained it, and `description`. If
        today's run of that study trains the very same model, `run` is the `path` of its row in the results.

    Example:
        >>> si.load(si.pretrained().name[0]).length
        6
    """
    tables = [pd.read_csv(data_folder() / name / PRETRAINED_TABLE, dtype=str) for name in shipped_studies()]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=PRETRAINED_COLUMNS)
