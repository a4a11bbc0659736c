"""Comparing two models of one task: their outputs, scores, attention and residual streams."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from sortinterp import checks
from sortinterp.models.agent import Agent, with_task
from sortinterp.models.protocol import AdaptedModel
from sortinterp.models.sorter import Sorter
from sortinterp.probes.activations.readout import ROUNDING, LinearReadout
from sortinterp.probes.evaluation import evaluate
from sortinterp.probes.hooks import head_labels, input_chunks, probed, run, untrained
from sortinterp.probes.inputs import input_batch, places
from sortinterp.probes.patching.sites import residual_stages
from sortinterp.probes.sorter_scores import evaluate_sorter, on_one_target
from sortinterp.probes.tables import stacked
from sortinterp.rasp.compiled import CompiledModel, compiled_behind
from sortinterp.result import Result, Rows, counted, percent, rows_of
from sortinterp.tasks.batch import Values
from sortinterp.tasks.inputs import SameLength, by_length
from sortinterp.tasks.permutations import permutations
from sortinterp.tasks.spaces import InputSpace
from sortinterp.tasks.swap import SwapTask
from sortinterp.tasks.vocabulary import as_table

Features = Float[np.ndarray, "row feature"]

FEWEST_FOR_READOUT = 20
MAX_SAMPLES = 10**6
UNUSED = "(unused)"  # the operation of a compiled head that only fills up its layer
_SAMPLES, _OUTPUTS = 2000, 20_000  # by default, the most inputs and the most outputs in all
_TEST_SHARE = 0.25
_LEAST_MASS = 0.25  # a row with less of its attention on the items attends to BOS, and the rest is leakage
_ONE_TASK = "compare needs two models of one task"
_NOT_METRICS = {"layer", "head", "n_inputs", "exhaustive"}
_ATTENTION = ["layer_a", "head_a", "operation_a", "layer_b", "head_b", "operation_b", "similarity", "shuffled_null"]
_READOUT = ["source", "variable", "model", "layer", "site", "score", "control", "baseline", "measure"]
_NUMBERS = {"attention": _ATTENTION[-2:], "cka": ["cka"], "readout": ["score", "control", "baseline"]}
_COUNTED = ("layer", "layer_a", "layer_b", "head_a", "head_b")


@dataclass(frozen=True, eq=False, repr=False)
class ModelComparison(Result):
    """Two models side by side. Everything is measured at the output positions: for agents, the last one.

    Attributes:
        names: What the tables call the two models.
        n_inputs: The number of inputs that both were given.
        agreement: The share of inputs on which their outputs are the same throughout.
        position_agreement: The share of output positions at which they are the same.
        metrics: `metric`, `model` and `value`: the scores of `evaluate`. Beside a sorter, a compiled model is scored on
            the sorter's target. Empty for models that cannot be scored.
        attention: A row per pair of heads. `similarity` is the share of attention that their rows have in common,
            over the items, and over the answer too if both generate it. `shuffled_null` is the same with the two
            heads on different inputs. `operation_a` and `operation_b` name what a compiled head computes.
        cka: `layer_a`, `site_a`, `layer_b`, `site_b` and `cka`: linear CKA between the residual streams.
        readout: How well each `variable` of the compiled model `source` is read linearly at each `layer` and `site`
            of `model`, on held-out inputs. `score` is the `measure`, accuracy or r2; `control` is that of an untrained
            model of the same shape, and `baseline` that of a constant answer. Empty unless a model is compiled and
            there are at least 20 different inputs.
    """

    names: tuple[str, str]
    n_inputs: int
    agreement: float
    position_agreement: float
    metrics: pd.DataFrame
    attention: pd.DataFrame
    cka: pd.DataFrame
    readout: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """Every number, one a row: its `table`, that table's labels, `metric` and `value`."""
        agreements = {name: getattr(self, name) for name in ("agreement", "position_agreement")}
        tables = {"outputs": pd.DataFrame(agreements.items(), columns=["metric", "value"]), "metrics": self.metrics}
        for name, numbers in _NUMBERS.items():
            table = getattr(self, name).astype({each: "Int64" for each in _COUNTED if each in getattr(self, name)})
            tables[name] = table.melt(table.columns.drop(numbers), numbers, "metric")
        long = stacked("table", {name: table for name, table in tables.items() if len(table)})
        return long[[*long.columns.drop(["metric", "value"]), "metric", "value"]]

    def _sentences(self) -> list[str]:
        where = f"on {percent(self.agreement)} of {counted(self.n_inputs, 'input')}"
        if self.position_agreement != self.agreement:
            where += f", and at {percent(self.position_agreement)} of positions"
        return [
            f"The models {self.names[0]!r} and {self.names[1]!r} give the same output {where}.",
            "See .metrics, .attention, .cka and .readout.",
        ]

    def _table(self) -> Rows:
        if self.metrics.empty:
            return []
        table = self.metrics.pivot_table("value", "metric", "model", sort=False)
        scores = [name for name in table.index if not name.endswith("_null")]
        rows = [name for score in scores for name in (score, f"{score}_null") if name in table.index]
        return rows_of(table.loc[rows].rename(lambda name: name.replace("_null", " baseline")).reset_index())


class _Compared(NamedTuple):
    """The inputs, the outputs that both models have for each, and whether both read the answer as they give it."""

    groups: list[SameLength]
    outputs: Bool[np.ndarray, "batch output"]
    with_answer: bool


class _Activations(NamedTuple):
    """A model at its outputs. `final` is its last residual stream there, or for an agent at every item."""

    streams: dict[tuple[int, str], Float[np.ndarray, "row d_model"]]
    patterns: dict[tuple[int, int], Float[np.ndarray, "input output choice"]]
    final: Float[np.ndarray, "input position d_model"]


class _Side(NamedTuple):
    name: str
    model: AdaptedModel
    program: CompiledModel | None
    activations: _Activations


def compare(
    a: Any, b: Any, *, inputs: Any = None, samples: int | None = None, seed: int = 0, names: Sequence[str] | None = None
) -> ModelComparison:
    """Compare two models of one task: trained, hand-built or compiled. Beside an agent, a compiled policy is one too.

    Args:
        a: An agent, a sorter, a compiled model, or a `HookedTransformer` that `evaluate` takes.
        b: Another, of any shape. If either has no weights, only outputs and scores are compared.
        inputs: Sequences. The default is the task's longest inputs that both take: all, or `samples` if there are more.
        samples: The most inputs whose activations are compared: 2,000, or fewer if answers have over ten outputs.
        seed: The seed of the samples, the held-out split and the untrained controls.
        names: What to call the two; their kinds unless given.

    Example:
        >>> policy = si.rasp.compile(si.rasp.first_descent(), vocab=range(3), max_length=3)
        >>> si.compare(policy, si.Agent.from_model(policy)).agreement
        1.0
    """
    models, programs = on_one_task(a, b), (compiled_behind(a), compiled_behind(b))
    if samples is None:
        samples = min(_SAMPLES, _OUTPUTS // min(model.adapter.layout().n_outputs for model in models))
    samples, seed = checks.whole("samples", samples, 1, MAX_SAMPLES), checks.seed(seed)
    called = _names(names, [_kind(program or model) for program, model in zip(programs, models, strict=True)])
    groups = [values for _, values in by_length(shared_inputs(*models, inputs, samples, seed))]
    same = [same_outputs(*models, values) for values in groups]
    attention, cka, readouts = [], [], []
    if all(model.has_network for model in models):
        compared = _compared(*models, _distinct(models[0], groups, samples, seed))
        first, second = (
            _Side(name, model, program, _activations(model, compared))
            for name, model, program in zip(called, models, programs, strict=True)
        )
        attention, cka = list(_attention(first, second, compared)), list(_cka(first, second))
        readouts = [*_readouts(first, second, compared, seed), *_readouts(second, first, compared, seed)]
    return ModelComparison(
        names=called,
        n_inputs=sum(map(len, groups)),
        agreement=float(np.concatenate([agrees.all(axis=1) for agrees, _ in same]).mean()),
        position_agreement=float(np.concatenate([agrees[is_output] for agrees, is_output in same]).mean()),
        metrics=pd.DataFrame(_metrics(called, models, groups), columns=["metric", "model", "value"]),
        attention=pd.DataFrame(attention, columns=_ATTENTION),
        cka=pd.DataFrame(cka, columns=["layer_a", "site_a", "layer_b", "site_b", "cka"]),
        readout=pd.DataFrame(readouts, columns=_READOUT),
    )


def _kind(model: AdaptedModel) -> str:
    """What to call a model: its kind, and the name of its target where a token chooses that."""
    names = model.adapter.task.target_tokens if model.adapter.task else None
    return f"{model.kind} ({', '.join(names)})" if names else model.kind


def _names(given: Sequence[str] | None, kinds: list[str]) -> tuple[str, str]:
    if given is None:
        return (kinds[0], kinds[1]) if kinds[0] != kinds[1] else (f"{kinds[0]} a", f"{kinds[1]} b")
    if not isinstance(given, list | tuple) or len(given) != 2 or str(given[0]) == str(given[1]):
        raise ValueError(f"names must be two different names, such as ('compiled', 'trained'), but got {given!r}.")
    return str(given[0]), str(given[1])


def _distinct(model: AdaptedModel, groups: list[Values], samples: int, seed: int) -> list[SameLength]:
    """Up to `samples` different inputs, numbered at random, so that no input is on both sides of a split."""
    groups = [values[np.unique(input_batch(model, values).tokens, axis=0, return_index=True)[1]] for values in groups]
    ends = np.cumsum([len(values) for values in groups])
    numbers = np.split(np.random.default_rng(seed).permutation(ends[-1]).argsort(), ends[:-1])
    kept = [np.argsort(rows)[: (rows < samples).sum()] for rows in numbers]
    return [SameLength(rows[at], values[at]) for rows, values, at in zip(numbers, groups, kept, strict=True) if len(at)]


def _compared(a: AdaptedModel, b: AdaptedModel, groups: list[SameLength]) -> _Compared:
    counts = np.zeros(sum(len(rows) for rows, _ in groups), np.int64)
    for rows, values in groups:
        counts[rows] = np.minimum(*(input_batch(model, values).answer_mask.sum(axis=1) for model in (a, b)))
    outputs = np.arange(counts.max()) < counts[:, None]
    return _Compared(groups, outputs, a.adapter.autoregressive and b.adapter.autoregressive)


def _activations(model: AdaptedModel, compared: _Compared) -> _Activations:
    """A model's activations. Attention is kept to the items, and to the answer too if both models generate it."""
    shape, heads, stages = model.network.architecture, head_labels(model), residual_stages(model.network.architecture)
    (count, width), length = compared.outputs.shape, compared.groups[-1].values.shape[1]
    n_sources = length + width if compared.with_answer else length
    floats = count * width * (3 * len(stages) * shape.d_model + len(heads) * n_sources)
    checks.memory(f"the activations of {count:,} inputs", 4 * floats, "Pass a smaller samples=.", 2e9)
    streams = np.zeros((len(stages), count, width, shape.d_model), np.float32)
    patterns = np.zeros((len(heads), count, width, n_sources), np.float32)
    final = np.zeros((count, length if isinstance(model, Agent) else width, shape.d_model), np.float32)
    names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(shape.n_layers)]
    for numbers, values in compared.groups:
        batch = input_batch(model, values)
        n_outputs = min(width, batch.n_outputs)
        outputs = slice(batch.output_positions.start, batch.output_positions.start + n_outputs)
        answer = slice(batch.answer_positions.start, outputs.stop) if compared.with_answer else slice(0, 0)
        sources = np.r_[batch.item_positions, answer]
        for some in input_chunks(model, batch):
            rows, tensors = numbers[some], run(model, batch[some], [*stages.values(), *names])[1]
            kept = {name: tensor.float().cpu().numpy() for name, tensor in tensors.items()}
            streams[:, rows, :n_outputs] = [kept[name][:, outputs] for name in stages.values()]
            by_head = [kept[names[layer]][:, head, outputs][..., sources] for layer, head in heads]
            patterns[:, rows, :n_outputs, : len(sources)] = by_head
            last = kept[f"blocks.{shape.n_layers - 1}.hook_resid_post"]
            last = last[:, batch.item_positions if isinstance(model, Agent) else outputs]
            final[rows, : last.shape[1]] = last
    by_stage = dict(zip(stages, (stream[compared.outputs] for stream in streams), strict=True))
    return _Activations(by_stage, dict(zip(heads, map(over_items, patterns), strict=True)), final)


def _metrics(
    names: Sequence[str], models: Sequence[AdaptedModel], groups: list[Values]
) -> Iterator[tuple[str, str, float]]:
    if not all(can_be_scored(model, values) for model in models for values in groups):
        return
    if isinstance(first := models[0], Agent):  # no move is right for a sorted input
        groups = [values[first.task.distance(values) > 0] for values in groups]
    if not (inputs := [row for values in groups for row in values]):
        return
    target = next((model.task for model in models if isinstance(model, Sorter)), None)
    for name, model in zip(names, models, strict=True):
        borrows = target is not None and not target.sorts and not isinstance(model, Sorter)
        scores = evaluate_sorter(model, inputs, target) if borrows else evaluate(model, inputs)
        for metric, value in scores.to_dict().items():
            if metric not in _NOT_METRICS and value is not None:
                yield metric, name, float(value)


def _attention(first: _Side, second: _Side, compared: _Compared) -> Iterator[tuple[Any, ...]]:
    pairs = itertools.product(first.activations.patterns.items(), second.activations.patterns.items())
    outputs, others = compared.outputs, np.zeros(len(compared.outputs), np.int64)
    for rows, _ in compared.groups:
        others[rows] = np.roll(rows, 1)  # another input of the same length
    in_both = outputs & outputs[others] & (others != np.arange(len(others)))[:, None]
    for (head_a, rows_a), (head_b, rows_b) in pairs:
        null = overlap(rows_a[in_both], rows_b[others][in_both]) if in_both.any() else np.nan
        likeness = overlap(rows_a[outputs], rows_b[outputs])
        yield *head_a, _computed_by(first, *head_a), *head_b, _computed_by(second, *head_b), likeness, null


def _computed_by(side: _Side, layer: int, head: int) -> str | None:
    """The operation of a compiled head. A count is named, and not the helper that holds its share."""
    if side.program is None:
        return None
    here = [each for each in side.program.operations if (each.layer, each.head) == (layer, head)]
    return min(here, key=lambda each: each.kind == "helper").name if here else UNUSED


def _cka(first: _Side, second: _Side) -> Iterator[tuple[Any, ...]]:
    theirs = {stage: centred_for_cka(stream) for stage, stream in second.activations.streams.items()}
    for stage, stream in first.activations.streams.items():
        ours = centred_for_cka(stream)
        yield from ((*stage, *other, linear_cka(ours, features)) for other, features in theirs.items())


def _variables(
    source: _Side, program: CompiledModel, outputs: Bool[np.ndarray, "batch output"]
) -> dict[str, np.ndarray]:
    """Each variable as `[target, row]`: one target at every output, or for agents a target for each position."""
    variables = {}
    for operation in program.operations:
        if operation.kind == "helper" or not (dimensions := program.dimensions(operation.name)):
            continue
        held = source.activations.final[..., dimensions]
        if operation.encoding == "numerical":
            values = held[..., 0].astype(float)
        else:  # Tracr writes None as no value at all
            values = np.where(held.max(axis=-1) > 0.25, held.argmax(axis=-1), len(dimensions))
        targets = values.T if isinstance(source.model, Agent) else values[outputs][None]
        if len(varying := targets[np.ptp(targets, axis=1) > 1e-5 * np.abs(targets).max()]):
            variables[operation.name] = varying
    return variables


def _readouts(source: _Side, other: _Side, compared: _Compared, seed: int) -> Iterator[tuple[Any, ...]]:
    if source.program is None or len(compared.outputs) < FEWEST_FOR_READOUT:
        return
    variables = _variables(source, source.program, compared.outputs)
    control = _activations(untrained(other.model.network.architecture, other.model.adapter, seed), compared)
    n_train = int(compared.outputs[: round(len(compared.outputs) * (1 - _TEST_SHARE))].sum())
    for stage, stream in other.activations.streams.items():
        readers = LinearReadout(stream, n_train), LinearReadout(control.streams[stage], n_train)
        for name, targets in variables.items():
            numerical = targets.dtype.kind == "f"
            scores = [(each.r2 if numerical else each.discriminant_accuracy)(targets).mean() for each in readers]
            baseline = 0.0 if numerical else readers[0].chance(targets).mean()
            yield source.name, name, other.name, *stage, *scores, baseline, "r2" if numerical else "accuracy"


def on_one_task(a: Any, b: Any) -> tuple[AdaptedModel, AdaptedModel]:
    """The two models as agents if either is one, and otherwise each on a single target."""
    a, b = with_task(a), with_task(b)
    if (agent := next((model for model in (a, b) if isinstance(model, Agent)), None)) is None:
        a, b = (probed(each) if each.has_network else each for each in map(on_one_target, (a, b)))
        return a, b
    first, second = _as_agent(a, agent.length), _as_agent(b, agent.length)
    if first.length != second.length:
        raise ValueError(f"{_ONE_TASK}, but one agent sorts {first.length} items and the other {second.length}.")
    are_swap_tasks = isinstance(first.task, SwapTask) and isinstance(second.task, SwapTask)
    if not (np.array_equal(first.task.table, second.task.table) if are_swap_tasks else first.task == second.task):
        raise ValueError(f"{_ONE_TASK}, but their actions differ: {first.task.describe()}; {second.task.describe()}.")
    return probed(first), probed(second)


def _as_agent(model: Any, length: int) -> Agent:
    if isinstance(model, Agent):
        return model
    if not isinstance(probed(model), CompiledModel) or _sorts(model):
        raise ValueError(
            f"{_ONE_TASK}, but one chooses a swap and the other outputs a sequence. Compare an agent with an agent "
            "or a compiled policy, such as sortinterp.rasp.first_descent()."
        )
    return Agent.from_model(model, length=length)


def _sorts(model: CompiledModel) -> bool:
    values = list(model.adapter.vocab[: model.adapter.max_length])
    return len(values) > 2 and model([values, values[::-1]]) == [values, values]


def shared_inputs(a: AdaptedModel, b: AdaptedModel, inputs: Any, samples: int, seed: int) -> Any:
    """`inputs`; without any, all of the longest that both models take, or `samples` of them."""
    if inputs is not None:
        return list(inputs) if isinstance(inputs, str) else inputs
    if isinstance(a, Agent) and not isinstance(a.task, SwapTask):
        return a.task.sample(np.random.default_rng(seed), samples)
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
    tasks = [model.task for model in (a, b) if isinstance(model, Sorter)]
    if sampled := [task for task in tasks if not task.is_uniform]:
        length = max((n for n in sampled[0].lengths_drawn if n <= length), default=length)
        values = sampled[0].sample(seed, samples, int(length))
    else:
        values = as_table(vocab)[InputSpace(int(length), len(vocab), distinct).at_most(samples, seed)]
    for task in tasks:
        values = values[task.allows(task.places(values))]
    return values


def can_be_scored(model: AdaptedModel, inputs: Values) -> bool:
    """Whether `evaluate` means anything: an agent sorts these inputs, or a model has a task or can output them."""
    if isinstance(model, Agent):  # what a noisy task shows may hold repeats, and is then no state
        is_state = np.diff(np.sort(indices := model.adapter.indices(inputs))).all() and indices.max() < model.length
        return isinstance(model.task, SwapTask) and bool(is_state)
    if isinstance(model, Sorter):
        return model.task.has_targets
    return set(inputs.ravel().tolist()) <= set(model.adapter.output_values or ())


def same_outputs(a: AdaptedModel, b: AdaptedModel, inputs: Values) -> tuple[np.ndarray, np.ndarray]:
    """For each input and position: whether the two models agree there, and whether either has an output there."""
    answers = _outputs(a, inputs), _outputs(b, inputs)
    lengths = np.array([list(map(len, rows)) for rows in answers]).max(axis=0).clip(1)
    width, ended = int(lengths.max()), object()
    cells = (cell for rows in answers for row in rows for cell in row + [ended] * (width - len(row)))
    first, second = np.fromiter(cells, object).reshape(2, len(inputs), width)
    is_output = np.arange(width) < lengths[:, None]
    if a.adapter.output_values is not None and b.adapter.output_values is not None:
        return np.asarray(first == second, bool), is_output
    try:
        return np.isclose(first.astype(float), second.astype(float), rtol=1e-4, atol=1e-4), is_output
    except (TypeError, ValueError):
        raise ValueError(f"{_ONE_TASK}, but one outputs numbers and the other does not.") from None


def _outputs(model: AdaptedModel, inputs: Values) -> list[list[Any]]:
    if not isinstance(model, Sorter):
        return model.output_rows(inputs)
    answers = map(model.task.as_answer, model.generate(places(model, inputs)))
    return [answer if isinstance(answer, list) else [answer] for answer in answers]


def centred_for_cka(features: Features) -> Features:
    """Features whose `linear_cka` with themselves is 1; all NaN if they never vary."""
    centred = features - features.mean(axis=0, dtype=np.float64)
    size = np.linalg.norm(centred.T @ centred)
    varies = size > ROUNDING**2 * np.square(features, dtype=np.float64).sum()
    return centred / np.sqrt(size) if varies else np.full(features.shape, np.nan)


def linear_cka(first: Features, second: Features) -> float:
    """Linear centred kernel alignment (Kornblith et al., 2019) of two results of `centred_for_cka`."""
    return float(np.minimum(np.square(first.T @ second).sum(), 1))


def over_items(patterns: Float[np.ndarray, "input row source"]) -> Float[np.ndarray, "input row choice"]:
    """Attention to the items, BOS left out, as distributions. The last choice is "no item": a row that is on BOS."""
    mass = patterns.sum(axis=-1, keepdims=True)
    on_items = mass >= _LEAST_MASS
    return np.concatenate([np.where(on_items, patterns / np.maximum(mass, _LEAST_MASS), 0), ~on_items], axis=-1)


def overlap(first: np.ndarray, second: np.ndarray) -> float:
    """The mean share of attention that two rows have in common: 1 less their total variation distance."""
    return float(np.minimum(first, second).sum(axis=-1).mean(dtype=np.float64).clip(0, 1))
