"""Copying a finished study into `data/`: `python -m sortinterp.workflows.shipping FOLDER`."""

from __future__ import annotations

import sys
from pathlib import Path

import pandas as pd

from sortinterp.files import PathLike, as_path, write_atomically
from sortinterp.models.storage import SUFFIX, ModelFile, write_model_file
from sortinterp.papers import study_named
from sortinterp.papers.study import CLAIMS, STUDY_MARKER, read_study
from sortinterp.workflows.catalogue import PRETRAINED_COLUMNS, PRETRAINED_TABLE, data_folder


def ship(folder: PathLike, data: PathLike | None = None) -> Path:
    """Replace the study's folder in `data` with the tables, provenance and chosen models of a full run."""
    done = read_study(as_path(folder))
    if done.provenance["quick"]:
        raise ValueError(f"{folder} holds a quick run. Run the study in full before it is shipped.")
    study = done.provenance["study"]
    target = (data_folder() if data is None else as_path(data)) / study
    chosen = study_named(study).pretrained(done)

    copied = [STUDY_MARKER, *(f"{name}.csv" for name in (*done.tables, CLAIMS))]
    written = {write_atomically(target / name, (done.folder / name).read_bytes()) for name in copied}
    for each in chosen:
        header, tensors = each.model.to_file()
        without_optimiser = {name: array for name, array in tensors.items() if not name.startswith("state/")}
        written.add(write_model_file(target / f"{each.name}{SUFFIX}", ModelFile(header, without_optimiser)))
    rows = [(each.name, each.model.kind, study, each.description, each.run) for each in chosen]
    listing = pd.DataFrame(rows, columns=PRETRAINED_COLUMNS).to_csv(index=False, lineterminator="\n")
    written.add(write_atomically(target / PRETRAINED_TABLE, listing))
    for outdated in {*target.glob("*.csv"), *target.glob(f"*{SUFFIX}")} - written:
        outdated.unlink()
    return target


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m sortinterp.workflows.shipping FOLDER")
    shipped = ship(sys.argv[1])
    print(f"{shipped}: {sum(file.stat().st_size for file in shipped.iterdir()) / 1e6:.2f} MB")
