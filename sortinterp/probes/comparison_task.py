"""Finding the task that two models share, and inputs that both take."""

import math
from typing import Any

import numpy as np
from jaxtyping import Shaped

from sortinterp.models.agent import Agent
from sortinterp.models.network import is_hooked_transformer
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.hooks import probed
from sortinterp.rasp.compiled import CompiledModel
from sortinterp.tasks.inputs import as_batch
from sortinterp.tasks.permutations import permutations
from sortinterp.tasks.sequence import SortingTask

Inputs = Shaped[np.ndarray, "batch length"]
_ONE_TASK = "compare needs two models of one task"


def on_one_task(a: Any, b: Any) -> tuple[AdaptedModel, AdaptedModel]:
    """The two models as agents if either is one, and otherwise as they are."""
    first, second = probed(a), probed(b)
    lengths = [model.length for model in (first, second) if isinstance(model, Agent)]
    if all(is_hooked_transformer(model) and model.cfg.d_vocab_out == model.cfg.d_vocab - 1 for model in (a, b)):
        lengths = [model.cfg.d_vocab for model in (a, b)]
    if not lengths:
        return first, second
    if len(set(lengths)) > 1:
        raise ValueError(f"{_ONE_TASK}, but one agent sorts {lengths[0]} items and the other {lengths[1]}.")
    return _as_agent(a, lengths[0]), _as_agent(b, lengths[0])


def _as_agent(model: Any, length: int) -> Agent:
    if isinstance(model, Agent):
        return model
    if not is_hooked_transformer(model) and (not isinstance(model, CompiledModel) or _sorts(model)):
        raise ValueError(
            f"{_ONE_TASK}, but one chooses a swap and the other outputs a sequence. Compare an agent with an agent "
            "or a compiled policy, such as sortinterp.rasp.first_descent()."
        )
    return Agent.from_model(model, length=length)


def _sorts(model: CompiledModel) -> bool:
    values = list(model.adapter.vocab[: model.adapter.max_length])
    return len(values) > 2 and model([values, values[::-1]]) == [values, values]


def shared_inputs(a: AdaptedModel, b: AdaptedModel, inputs: Any, samples: int, seed: int) -> Inputs:
    """`inputs` as a batch; without any, all of the longest that both models take, or `samples` of them."""
    if inputs is not None:
        return as_batch(list(inputs) if isinstance(inputs, str) else inputs).values
    if isinstance(a, Agent):
        are_few = math.factorial(a.length) <= samples + 1
        return permutations(a.length, samples=None if are_few else samples, seed=seed)
    vocab = [value for value in a.adapter.vocab if value in set(b.adapter.vocab)]
    distinct = a.adapter.distinct or b.adapter.distinct
    length = min(a.adapter.max_length, b.adapter.max_length, len(vocab) if distinct else math.inf)
    if not vocab:
        raise ValueError(f"{_ONE_TASK}, but their vocabularies have no value in common.")
    if length < (least := max(a.adapter.min_length, b.adapter.min_length)):
        raise ValueError(f"{_ONE_TASK}, but one needs at least {least} items and they share at most {length}.")
    task = SortingTask(int(length), len(vocab), distinct)
    drawn = task.every_input() if task.size <= samples else task.sample(np.random.default_rng(seed), samples)
    return np.fromiter(vocab, object, len(vocab))[drawn]


def can_be_scored(model: AdaptedModel, inputs: Inputs) -> bool:
    """Whether `evaluate` means anything for the model: it chooses swaps, or can output each value that it is given."""
    return isinstance(model, Agent) or set(inputs.ravel().tolist()) <= set(model.adapter.output_values or ())


def same_outputs(a: AdaptedModel, b: AdaptedModel, inputs: Inputs) -> np.ndarray:
    """Whether the two models agree, at each output position of each input."""
    first, second = _outputs(a, inputs), _outputs(b, inputs)
    if a.adapter.output_values is not None and b.adapter.output_values is not None:
        return np.asarray(first == second, bool)
    try:
        return np.isclose(first.astype(float), second.astype(float), rtol=1e-4, atol=1e-4)
    except (TypeError, ValueError):
        raise ValueError(f"{_ONE_TASK}, but one outputs numbers and the other does not.") from None


def _outputs(model: AdaptedModel, inputs: Inputs) -> np.ndarray:
    logits, values = model.output_logits(model.adapter.encode(inputs)), model.adapter.output_values
    return logits[..., 0] if values is None else np.fromiter(values, object, len(values))[logits.argmax(axis=-1)]
