"""What a sweep needs to know about a kind of run."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from sortinterp import checks

if TYPE_CHECKING:
    import pandas as pd

    from sortinterp.models.trained import TrainedModel

Settings = dict[str, Any]

KINDS = {"agent": "sortinterp.sweeps.agent_runs", "sorter": "sortinterp.sweeps.sorter_runs"}


class RunKind:
    """The base of each kind. Its module holds one instance, `KIND`.

    A run is whatever `plan` returns: a frozen, hashable, picklable dataclass with `steps`, `snapshots` and `device`.

    Attributes:
        name: The `kind` of the models.
        defaults: Every setting and its default, in the order of the table's columns; `steps` and `seed` among them.
            File names leave out a setting at its default, so a default here must never change.
        named: The settings that every file name shows, even at their defaults.
        follows: For a setting that takes the value of another unless given, that other.
        headline: The scores that summaries show.
    """

    name: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]]
    named: ClassVar[tuple[str, ...]]
    follows: ClassVar[Mapping[str, str]] = {}
    headline: ClassVar[tuple[str, ...]]

    def plan(self, settings: Settings, snapshots: Sequence[int], engine: str | None, device: str | None) -> Any:
        """Check one point of the grid, which has a value for each of `defaults`, and return its run."""
        raise NotImplementedError

    def settings(self, run: Any) -> Settings:
        """The run's value for each of `defaults`, as checked JSON scalars."""
        raise NotImplementedError

    def train(self, runs: Sequence[Any], on_steps: Callable[[int], None] | None) -> Sequence[TrainedModel | Exception]:
        """Train one group. Call `on_steps` often with the steps done since the last call: it raises to cancel."""
        raise NotImplementedError

    def score(self, model: Any) -> dict[str, Any]:
        """The model's columns in the result table, as JSON scalars."""
        raise NotImplementedError

    def groups(self, runs: Sequence[Any], workers: int) -> list[list[Any]]:
        """The runs in groups that train together."""
        return [[run] for run in runs]

    def threads(self, runs: Sequence[Any], cores: int) -> int:
        """How many groups to train at once, each in a thread, when the user does not say."""
        return 1

    def review(self, table: pd.DataFrame) -> None:
        """Warn of anything in the finished table that the user should know."""


def run_kind(name: str) -> RunKind:
    """The kind of run with this name."""
    return importlib.import_module(KINDS[checks.one_of("kind", name, KINDS)]).KIND
