"""Untrained models of a given shape, and the order that their attention shows by chance."""

import math

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.adapter import Adapter
from sortinterp.models.architecture import Architecture
from sortinterp.models.folding import architecture_obstacle
from sortinterp.models.network import Network
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.agents.observations import order_agreement
from sortinterp.probes.agents.reading import read
from sortinterp.tasks.permutations import permutations

_NULL_INPUTS = 1024
_NULL_PARAMETERS = 2**24  # drawn for all the untrained agents of one null together
_standard_nulls: dict[tuple[Architecture, Adapter], np.ndarray] = {}


def untrained(architecture: Architecture, adapter: Adapter, seed: int) -> AdaptedModel:
    """A model as training would start it: weights from N(0, (0.8 / sqrt(d_model))^2), biases 0 and gains 1."""
    generator = np.random.default_rng(seed)
    spread = np.float32(0.8 / math.sqrt(architecture.d_model))
    weights = {
        name: generator.standard_normal(shape, np.float32) * spread
        if "W_" in name
        else np.full(shape, name.endswith(".w"), np.float32)
        for name, shape in architecture.parameter_shapes().items()
    }
    return AdaptedModel(Network(architecture, weights), adapter)


def raw_orders(model: AdaptedModel, ranks: Int[np.ndarray, "batch length"]) -> Float[np.ndarray, " head"]:
    """Each head's `raw_order` over permutations."""
    items = slice(len(model.adapter.prefix), None)
    readings = read(model, model.adapter.tokens(ranks))
    totals = [order_agreement(ranks[each.rows], each.scores[..., items]).sum(axis=1) for each in readings]
    return np.sum(totals, axis=0) / len(ranks)


def untrained_orders(
    model: AdaptedModel, ranks: Int[np.ndarray, "batch length"] | None = None
) -> Float[np.ndarray, "agent head"]:
    """The `order` of each head of seeded untrained agents of the model's shape, on `ranks` or the standard inputs."""
    architecture, adapter = shape = model.network.architecture, model.adapter
    if ranks is not None:
        return _untrained_orders(architecture, adapter, ranks)
    if shape not in _standard_nulls:  # threads that race here store equal values
        samples = None if math.factorial(adapter.max_length) <= _NULL_INPUTS else _NULL_INPUTS
        _standard_nulls[shape] = _untrained_orders(*shape, permutations(adapter.max_length, samples=samples))
    return _standard_nulls[shape]


def _untrained_orders(
    architecture: Architecture, adapter: Adapter, ranks: Int[np.ndarray, "batch length"]
) -> Float[np.ndarray, "agent head"]:
    if len(ranks) > _NULL_INPUTS:
        ranks = np.random.default_rng(0).choice(ranks, _NULL_INPUTS, replace=False)
    parameters = sum(map(math.prod, architecture.parameter_shapes().values()))
    most = 16 if architecture_obstacle(architecture) else 64
    seeds = range(np.clip(_NULL_PARAMETERS // parameters, 4, most))
    raw = np.array([raw_orders(untrained(architecture, adapter, seed), ranks) for seed in seeds])
    return np.maximum(raw, 1 - raw)
