"""Training and scoring a group of runs, wherever the worker is. What comes back is plain bytes and text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sortinterp.models.storage import to_bytes
from sortinterp.sweeps.grid import Planned
from sortinterp.sweeps.kinds import RunKind, run_kind

RECORD_KEY = "sweep"  # where a model file's header holds its run's settings and scores


class Outcome(NamedTuple):
    """A run's model file, or why there is none."""

    content: bytes | None = None
    error: str | None = None

    @classmethod
    def failure(cls, error: BaseException) -> Outcome:
        return cls(error=" ".join(f"{type(error).__name__}: {error}".split()))


def train_group(
    kind_name: str, group: Sequence[Planned], on_steps: Callable[[int], None] | None = None
) -> list[Outcome]:
    """An outcome for each run. No fault of a run is raised, so that the other runs go on."""
    kind = run_kind(kind_name)
    try:
        models = kind.train([planned.run for planned in group], on_steps)
    except Exception as error:
        return [Outcome.failure(error)] * len(group)
    return [_scored(kind, planned, model) for planned, model in zip(group, models, strict=True)]


def _scored(kind: RunKind, planned: Planned, model: Any) -> Outcome:
    if isinstance(model, Exception):
        return Outcome.failure(model)
    try:
        content = model.to_file()
        # Pairs, since the header sorts the keys of an object, and the order of the scores is that of the columns.
        content.header[RECORD_KEY] = {"settings": planned.settings, "scores": list(kind.score(model).items())}
        return Outcome(to_bytes(content))
    except Exception as error:
        return Outcome.failure(error)
