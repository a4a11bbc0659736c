"""Sorters as a kind of run in a sweep."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from sortinterp import checks
from sortinterp.models.architecture import Architecture
from sortinterp.models.sorter import Sorter, sorter_architecture
from sortinterp.probes.sorter_scores import evaluate_sorter
from sortinterp.sweeps.kinds import RunKind, Settings
from sortinterp.training.common import TrainingDiverged, checked_device, checked_snapshots
from sortinterp.training.sorters.driver import initial_sorter, train_from
from sortinterp.training.sorters.settings import SorterSettings

_SHAPE: Settings = {"length": 10, "vocab": 10, "n_layers": 3, "n_heads": 1, "d_model": 50}
_SHAPE |= {"d_head": None, "d_mlp": None, "attn_only": False}
_TRAINING: Settings = {"l1": 0.0, "learning_rate": 1e-3, "weight_decay": 0.01, "batch_size": 256}
_TRAINING |= {"max_grad_norm": 10.0, "unique": False, "one_hot_positions": False}


@dataclass(frozen=True)
class SorterRun:
    architecture: Architecture
    settings: SorterSettings
    steps: int
    seed: int
    snapshots: tuple[int, ...]
    device: str
    engine: str = "torch"


class SorterRuns(RunKind):
    """Runs train one at a time, since torch spreads each over the cores."""

    name = "sorter"
    defaults: ClassVar[Mapping[str, Any]] = _SHAPE | {"steps": 300, "seed": 0} | _TRAINING
    named = ("length", "d_model", "steps", "seed")
    follows: ClassVar[Mapping[str, str]] = {"d_head": "d_model"}
    headline = ("sequence_accuracy", "token_accuracy", "sparsity", "residual_size")

    def plan(self, settings: Settings, snapshots: Sequence[int], engine: str | None, device: str | None) -> SorterRun:
        checks.one_of("a sorter's engine", engine, [None, "torch"])
        architecture = sorter_architecture(**{name: settings[name] for name in _SHAPE})
        training = SorterSettings(**{name: settings[name] for name in _TRAINING})
        training.task(architecture)
        steps = checks.whole("steps", settings["steps"])
        seed = checks.seed(settings["seed"])
        return SorterRun(
            architecture, training, steps, seed, checked_snapshots(snapshots, steps), checked_device(device)
        )

    def settings(self, run: SorterRun) -> Settings:
        shape = run.architecture
        values = vars(shape) | vars(run.settings) | {"steps": run.steps, "seed": run.seed}
        values |= {"length": shape.n_ctx, "vocab": shape.d_vocab_out, "attn_only": shape.d_mlp is None}
        return {name: values[name] for name in self.defaults}

    def train(self, runs: Sequence[SorterRun], on_steps: Callable[[int], None] | None) -> list[Sorter | Exception]:
        return [_trained(run, on_steps) for run in runs]

    def score(self, model: Sorter) -> dict[str, Any]:
        last = {name: float(model.training.history[name][-1]) for name in ("loss", "sparsity", "residual_size")}
        return evaluate_sorter(model).to_dict() | last


def _trained(run: SorterRun, on_steps: Callable[[int], None] | None) -> Sorter | Exception:
    start = initial_sorter(run.architecture, run.seed, run.settings)
    try:
        return train_from(start, run.steps, snapshots=run.snapshots, device=run.device, on_steps=on_steps)
    except TrainingDiverged as error:
        return error


KIND = SorterRuns()
