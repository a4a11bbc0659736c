"""A study as a declaration: what to train, what to measure, what is claimed and what to draw."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sortinterp import checks

if TYPE_CHECKING:
    import pandas as pd

    from sortinterp.models.protocol import AdaptedModel
    from sortinterp.papers.workspace import Workspace
    from sortinterp.studies.claims import Claim
    from sortinterp.views.core.pages import Page

STUDIES = ("width", "compiled", "extensions")
STUDY_MARKER = "study.json"


@dataclass(frozen=True)
class Sweep:
    """One sweep folder of a study. Each grid holds the keywords of one call of `sweep`, `snapshots` included."""

    kind: str
    grids: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Pretrained:
    """A model to ship, under the name that `load` takes. `run` is the `path` of its row in the result table, if any."""

    name: str
    description: str
    model: AdaptedModel
    run: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Reproduction:
    """The outcome of a study.

    Attributes:
        folder: Where its models, tables and report are.
        tables: Its tables by name. A `path` in them is relative to `folder`.
        claims: A row for each claim, with the paper's value, ours, the interval and the verdict.
        provenance: The study's name, whether it was `quick`, and the command, version and hardware that ran it.
    """

    folder: Path
    tables: Mapping[str, pd.DataFrame]
    claims: pd.DataFrame
    provenance: Mapping[str, Any]

    @property
    def results(self) -> pd.DataFrame:
        """The main table."""
        return self.tables["results"]

    @property
    def report(self) -> Path:
        """The HTML report."""
        return self.folder / "report.html"

    def __repr__(self) -> str:
        verdicts = ", ".join(
            f"{count} {str(word).lower()}" for word, count in self.claims.verdict.value_counts().items()
        )
        return f"Reproduction({len(self.results)} results; claims: {verdicts or 'none'}; report={str(self.report)!r})"


@dataclass(frozen=True)
class Study:
    """What `reproduce` runs, in the order of these fields.

    Attributes:
        sweeps: From `quick` to the sweeps, by the name of their subfolder.
        tabulate: Measures the trained models, and returns tables by name; the main one is `"results"`.
        claims: From the tables alone to the claims.
        page: Draws the report.
        pretrained: Picks the models to ship.
        headline: The columns of the results whose means the command prints, for each cell of a sweep's grid.
    """

    sweeps: Callable[[bool], Mapping[str, Sweep]]
    tabulate: Callable[[Workspace], Mapping[str, pd.DataFrame]]
    claims: Callable[[Mapping[str, pd.DataFrame]], Sequence[Claim]]
    page: Callable[[Reproduction], Page]
    pretrained: Callable[[Reproduction], Sequence[Pretrained]]
    headline: Sequence[str] = ()


def study_named(name: str) -> Study:
    """The declaration of one of `STUDIES`."""
    return importlib.import_module(
        f"sortinterp.papers.{checks.one_of('study', name, STUDIES)}." + ("study" if name == "extensions" else "design")
    ).STUDY
