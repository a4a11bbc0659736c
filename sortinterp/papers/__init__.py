"""The shipped studies, one folder each, and what they share.

Each folder has the same five modules: `design` (the grid), `measures` (the tables), `claims` (verdicts on a paper's
claims, or answers to open questions, from the tables alone), `figures` and `page` (the report).
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from sortinterp import checks

if TYPE_CHECKING:
    from sortinterp.papers.study import Study

STUDIES = ("width", "compiled", "extensions", "mechanisms")


def study_named(name: str) -> Study:
    """The parts of one of `STUDIES`. They are imported only now, so that `load` can list the names without pandas."""
    from sortinterp.papers.study import Study

    folder = f"{__name__}.{checks.one_of('study', name, STUDIES)}"
    design, measures, claims, page = (
        importlib.import_module(f"{folder}.{part}") for part in ("design", "measures", "claims", "page")
    )
    judge, headline = vars(claims).get("claims", lambda tables: []), vars(design).get("HEADLINE", ())
    return Study(design.sweeps, measures.tabulate, judge, page.page, headline)
