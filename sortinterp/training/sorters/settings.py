"""The settings of a supervised run, checked before any work. Nothing here imports torch."""

from __future__ import annotations

import dataclasses
import numbers
from dataclasses import dataclass
from typing import Any

from sortinterp import checks
from sortinterp.models.architecture import Architecture
from sortinterp.tasks.inputs import as_batch
from sortinterp.tasks.permutations import checked_length
from sortinterp.tasks.sequence import SortingTask

MAX_BATCH_SIZE = 2**16


@dataclass(frozen=True)
class SorterSettings:
    """What `train_sorter` takes by keyword, as plain values. The defaults are the paper's, but for `max_grad_norm`.

    The paper names no clipping. Without it, some runs are thrown off by one huge gradient, and have not recovered
    by step 300.
    """

    l1: float = 0.0
    learning_rate: float = 1e-3
    weight_decay: float = 0.01
    batch_size: int = 256
    max_grad_norm: float | None = 10.0
    unique: bool = False
    one_hot_positions: bool = False
    values: tuple[Any, ...] | None = None
    measure_every: int | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"batch_size": checks.whole("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)}
        for name in ("l1", "learning_rate", "weight_decay"):
            checked[name] = checks.real(name, getattr(self, name), 0)
        for name in ("unique", "one_hot_positions"):
            checked[name] = checks.flag(name, getattr(self, name))
        if self.measure_every is not None:
            checked["measure_every"] = checks.whole("measure_every", self.measure_every, 1)
        if self.max_grad_norm is not None:
            checked["max_grad_norm"] = checks.real("max_grad_norm", self.max_grad_norm, 0, above=True)
        if self.values is not None:
            checked["values"] = _ascending(self.values)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"values": self.values and list(self.values)}

    def task(self, architecture: Architecture) -> SortingTask:
        """The task that a model of this shape is trained on. Refuses a shape that cannot serve."""
        length, vocab = checked_length(architecture.n_ctx), architecture.d_vocab_out
        if architecture.attention_dir != "bidirectional" or not architecture.n_layers:
            raise ValueError(
                "a sorter needs bidirectional attention, since its first output depends on its last input. "
                "Make the config with sortinterp.sorter_config."
            )
        if vocab > architecture.d_vocab:
            raise ValueError(
                f"a sorter cannot output {vocab} values and read only {architecture.d_vocab}. Lower d_vocab_out."
            )
        if self.values is not None and len(self.values) != vocab:
            raise ValueError(f"there are {len(self.values)} values, but the config has vocab={vocab}. Make them agree.")
        if self.one_hot_positions and "pos_embed.W_pos" not in architecture.parameter_shapes():
            raise ValueError("one_hot_positions needs a position embedding, and this config has none.")
        if self.one_hot_positions and architecture.d_model < length:
            raise ValueError(
                f"one-hot positions need a d_model of at least {length}, but it is {architecture.d_model}."
            )
        return SortingTask(length, vocab, self.unique)

    def is_measured(self, step: int) -> bool:
        """Whether the history gets a row at `step`. By default rows thin out, as learning slows."""
        return step % (self.measure_every or (5 if step <= 300 else 25 if step <= 2000 else 100)) == 0


def _ascending(values: Any) -> tuple[Any, ...]:
    items = as_batch(list(values) if isinstance(values, str | set | frozenset) else values).values.ravel().tolist()
    are_numbers = all(isinstance(item, numbers.Real) and item == item for item in items)
    if not (are_numbers or all(isinstance(item, str) for item in items)) or len(set(items)) < len(items):
        raise ValueError(f"values must be different numbers or different strings, but got {values!r}.")
    return tuple(sorted(items))
