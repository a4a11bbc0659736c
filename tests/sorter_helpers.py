"""Small sorters that tests share."""

import dataclasses
import functools

from sortinterp.models.sorter import Sorter, sorter_adapter, sorter_architecture
from sortinterp.training.sorters.driver import train_sorter
from tests.helpers import random_network

TINY = sorter_architecture(4, 5, n_layers=2, d_model=16)


def random_sorter(seed=0, **fields):
    """A sorter of length 4 over 5 values with random weights. `fields` are those of `Architecture`."""
    return Sorter(random_network(dataclasses.replace(TINY, **fields), seed), sorter_adapter(4, tuple(range(5))))


@functools.cache
def _trained():
    settings = {"batch_size": 64, "learning_rate": 3e-3, "measure_every": 50}
    return train_sorter(TINY, 300, snapshots=[0, 50], **settings).to_file()


def trained_sorter():
    """A fresh copy of a sorter of the same shape that has learnt its task, with snapshots at steps 0 and 50."""
    return Sorter.from_file(_trained())
