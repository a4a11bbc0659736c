"""Random inputs, in a model's own values, for the probes of models that read a sequence."""

from typing import Any

import numpy as np
from jaxtyping import Shaped

from sortinterp.models.protocol import AdaptedModel
from sortinterp.tasks.sequences import as_batch
from sortinterp.tasks.supervised import SortingTask

_SEED = 0x1D5  # any fixed number: every model is probed on the same inputs


def task_of(model: AdaptedModel, vocab: int) -> SortingTask:
    """The longest inputs that the model takes, over `vocab` of its values."""
    adapter = model.adapter
    return SortingTask(
        min(adapter.max_length, vocab) if adapter.distinct else adapter.max_length, vocab, adapter.distinct
    )


def drawn(task: SortingTask, count: int) -> np.ndarray:
    """Every input of the task if it has at most `count`, and else that many seeded draws."""
    return task.every_input() if task.size <= count else task.sample(np.random.default_rng(_SEED), count)


def given_or_drawn(model: AdaptedModel, inputs: Any, count: int = 1000) -> Shaped[np.ndarray, "batch length"]:
    """`inputs` as a batch; without any, up to `count` of the inputs that the model takes."""
    if inputs is not None:
        return as_batch(inputs).values
    vocab = model.adapter.vocab
    return np.fromiter(vocab, object, len(vocab))[drawn(task_of(model, len(vocab)), count)]
