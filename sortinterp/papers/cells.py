"""Choosing the rows of a study's table by their settings, and comparing them seed by seed."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from sortinterp.papers.width.design import ACCURATE
from sortinterp.studies.answers import Finding, compare

Findings = Iterator[Finding]
Questions = dict[str, list[Finding]]


def where(table: pd.DataFrame, **settings: Any) -> pd.DataFrame:
    """The rows with these values."""
    return table[(table[list(settings)] == pd.Series(settings, dtype=object)).all(axis=1)]


def accurate(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.accuracy >= ACCURATE]


def by_seed(table: pd.DataFrame, column: str, **settings: Any) -> pd.Series:
    """Each seed's mean of `column`, over the rows with these values."""
    return (where(table, **settings) if settings else table).groupby("seed")[column].mean()


def between(measure: str, column: str, groups: tuple[pd.DataFrame, pd.DataFrame], against: str, *rule: Any) -> Finding:
    """Compare `column` in the first group of models with the second. `rule` is `compare`'s `needed` and `scale`."""
    return compare(measure, by_seed(groups[0], column), against, by_seed(groups[1], column), *rule)


def above_null(measure: str, models: pd.DataFrame, column: str, against: str, *rule: Any) -> Finding:
    """Compare `column` with its baseline in the same models."""
    return compare(measure, by_seed(models, column), against, by_seed(models, f"{column}_null"), *rule)
