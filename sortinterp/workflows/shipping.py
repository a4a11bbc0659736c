"""Copying a finished study into `data/`: `python -m sortinterp.workflows.shipping FOLDER`."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from sortinterp.files import PathLike, as_path, write_atomically
from sortinterp.models.storage import SUFFIX, read_model_file
from sortinterp.papers.study import CLAIMS, STUDY_MARKER, read_study
from sortinterp.workflows.catalogue import PRETRAINED_COLUMNS, PRETRAINED_TABLE, data_folder


def ship(folder: PathLike, data: PathLike | None = None) -> Path:
    """Replace a study's tables and provenance in `data` with those of a full run.

    A pretrained model keeps its weights. It loses its `run` if that row of the new results is another model's.
    """
    done = read_study(as_path(folder))
    if done.provenance["quick"]:
        raise ValueError(f"{folder} holds a quick run. Run the study in full before it is shipped.")
    target = (data_folder() if data is None else as_path(data)) / done.provenance["study"]

    listing = target / PRETRAINED_TABLE
    models = pd.read_csv(listing, dtype=str) if listing.exists() else pd.DataFrame(columns=PRETRAINED_COLUMNS)
    for row, model in models.dropna(subset="run").iterrows():
        if not _have_same_weights(target / f"{model['name']}{SUFFIX}", done.folder / model.run):
            models.loc[row, "run"] = None
    written = {write_atomically(listing, models.to_csv(index=False, lineterminator="\n"))}
    for name in (STUDY_MARKER, *(f"{table}.csv" for table in (*done.tables, CLAIMS))):
        written.add(write_atomically(target / name, (done.folder / name).read_bytes()))
    for outdated in set(target.glob("*.csv")) - written:
        outdated.unlink()
    return target


def _have_same_weights(shipped: Path, trained: Path) -> bool:
    if not trained.exists():
        return False
    old, new = (read_model_file(path).group() for path in (shipped, trained))
    return all(np.array_equal(array, new.get(name, ())) for name, array in old.items())


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m sortinterp.workflows.shipping FOLDER")
    shipped = ship(sys.argv[1])
    print(f"{shipped}: {sum(file.stat().st_size for file in shipped.iterdir()) / 1e6:.2f} MB")
