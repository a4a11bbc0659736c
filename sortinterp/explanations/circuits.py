"""Finding a circuit: a score for every edge of a model, and how much of its behaviour the best few edges keep."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int

from sortinterp import checks
from sortinterp.probes.patching.metrics import Baseline, MetricArgument, checked_result
from sortinterp.probes.patching.paths import Edges, PathExperiment, PathRunner, Trial
from sortinterp.probes.tables import check_table_size
from sortinterp.progress import progress_bar
from sortinterp.result import Result, Rows, counted, rows_of

NULL_DRAWS = 5
_EVERY_SIZE = 16  # the curve has every number of edges up to this, and then grows by a quarter at a time
_INCOMPLETE = 0.25  # of the whole effect: attribution scores that miss it by more draw a warning
_NEEDED_EFFECT = 0.1  # of the whole effect: an edge is needed if corrupting it alone changes the metric by more
_NEEDED_OUTPUTS = 0.25  # or if that changes the output on more than this share of the pairs whose outputs differ
_GROUPS = 64  # in which attribution begins its search for the needed edges
_SHOWN_EDGES = 10


@dataclass(frozen=True, repr=False, eq=False)
class Circuit(Result):
    """A model's edges in order of importance, and how faithful the circuits made of the first few are.

    Attributes:
        edges: `source`, `target`, `score` and `needed`. A score is the change in the metric when that edge carries
            the corrupted run's value, or an estimate of it. An edge is needed if corrupting it alone breaks the model.
            Needed edges come first, and within each kind the greatest absolute score does.
        curve: `edges`, the number kept from the top while all others are corrupted; `faithfulness`, which is 1 with
            every edge and 0 with none; and `faithfulness_null`, its mean over five random choices of as many edges.
        effect: The change in the metric when every edge is corrupted. Attribution's scores share it out.
        method: `"exact"` or `"attribution"`.
        metric: The name of the metric.
        pairs: The number of pairs. The scores and the curve are measured on the same ones.
        model: The model.
    """

    edges: pd.DataFrame
    curve: pd.DataFrame
    effect: float
    method: str
    metric: str
    pairs: int
    model: Any = None

    def top(self, faithfulness: float = 0.9) -> pd.DataFrame:
        """The circuit: every needed edge, and as many more from the top as it takes to stay at this faithfulness.

        Faithfulness alone would not do, since two corrupted edges can cancel, as a head's keys and queries may.
        """
        reached = self.curve.faithfulness >= checks.real("faithfulness", faithfulness, 0, 1, above=True)
        stays = np.logical_and.accumulate(reached.to_numpy()[::-1])[::-1]
        has_needed = self.curve.edges >= self.edges.needed.sum()
        return self.edges.head(self.curve.edges[stays & has_needed].min()).copy()

    def to_frame(self) -> pd.DataFrame:
        """A copy of `edges`."""
        return self.edges.copy()

    def _sentences(self) -> list[str]:
        point = self.curve.set_index("edges").loc[count := len(self.top())]
        how = "patching each" if self.method == "exact" else "attribution"
        return [
            f"The top {count:,} of {len(self.edges):,} edges have a faithfulness of {point.faithfulness:.2f}, on a "
            "scale from 0 (every edge corrupted) to 1 (none). The baseline, as many random edges, has "
            f"{point.faithfulness_null:.2f}.",
            f"The model needs {counted(self.edges.needed.sum(), 'edge')}: corrupting any one of them breaks it.",
            f"Edges are scored by {how}, with the metric {self.metric} on {counted(self.pairs, 'pair')} of inputs.",
        ]

    def _table(self) -> Rows:
        return rows_of(self.edges.head(_SHOWN_EDGES))

    def _legend(self) -> str:
        return "a1.h0 is head 0 of layer 1, with the inputs .q, .k and .v. m1 is that layer's MLP."


class Outcomes(NamedTuple):
    """For each set of corrupted edges, the metric's mean and the share of pairs on which the output changes."""

    metric: Float[np.ndarray, " set"]
    changed: Float[np.ndarray, " set"]


def find_circuit(
    model: Any,
    clean: Any = None,
    corrupted: Any = None,
    *,
    method: str = "exact",
    metric: MetricArgument = None,
    outputs: Any = None,
    steps: int = 16,
    seed: int = 0,
    progress: bool | None = None,
) -> Circuit:
    """The edges by which a model tells `clean` from `corrupted`, ranked, with the faithfulness of the top few.

    An edge leads from a part that writes to the residual stream to a later part that reads it; `patch_path` names
    them. `clean`, `corrupted`, `metric` and `outputs` are those of `patch`.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        method: `"exact"` corrupts each edge alone, at one forward pass an edge. `"attribution"` shares out the effect
            of corrupting all of them by integrated gradients, and finds the needed ones by corrupting groups of them.
        steps: The points at which attribution takes the gradient. It warns if they are too few for the scores to add
            up to the whole effect.
        seed: The seed of the baseline's random edges, of attribution's groups, and of any pairs that are drawn.
        progress: Whether to show a progress bar; by default, in a terminal or a notebook.

    Example:
        >>> compiled = si.rasp.compile(si.rasp.histogram(), vocab="abc", max_length=4)
        >>> circuit = si.find_circuit(compiled)
        >>> sorted(zip(circuit.top().source, circuit.top().target))
        [('a0.h0', 'm0'), ('embed', 'a0.h0.k'), ('embed', 'a0.h0.q'), ('m0', 'logits')]
    """
    method, steps = checks.one_of("method", method, ["exact", "attribution"]), checks.whole("steps", steps, 1, 10_000)
    experiment = PathExperiment(model, clean, corrupted, metric, outputs, seed=checks.seed(seed))
    if method == "attribution" and isinstance(metric, str) and metric == "accuracy":
        raise ValueError("accuracy has no gradient to attribute. Use metric='kl' or 'logit_diff', or method='exact'.")
    every, pairs = np.arange(len(experiment.graph)), experiment.n_pairs
    generator = np.random.default_rng(checks.seed(seed))
    random_orders = [generator.permutation(every) for _ in range(NULL_DRAWS)]
    scoring_runs = len(every) if method == "exact" else steps + min(_GROUPS, len(every))
    runs = 2 + scoring_runs + (1 + NULL_DRAWS) * len(_sizes(len(every)))  # the search for needed edges may add some
    with progress_bar(runs * pairs, "Finding a circuit", "run", progress, leave=False) as bar:
        ends = _corrupting(experiment, [every[:0], every], bar)
        intact, corrupt = ends.metric
        _check_whole_effect(experiment, intact, corrupt)
        if method == "exact":
            alone = _corrupting(experiment, list(every[:, None]), bar)
            scores, needed = alone.metric - intact, _breaks(alone, ends)
        else:
            scores = experiment.pooled([_gradients(experiment, trial, steps, bar) for trial in experiment.trials])
            _warn_if_incomplete(scores.sum() / (corrupt - intact), steps)
            needed = _needed_by_halving(experiment, generator.permutation(every), ends, bar)
        ranking, sizes = np.lexsort([-np.abs(scores), ~needed]), _sizes(len(every), int(needed.sum()))
        orders: list[Edges] = [ranking, *random_orders]
        values = _corrupting(experiment, [order[size:] for order in orders for size in sizes], bar).metric
    experiment.warn_if_alike()
    between = (values.reshape(len(orders), -1) - corrupt) / (intact - corrupt)
    faithfulness = np.pad(between, [(0, 0), (1, 1)], constant_values=(0, 1))  # the ends are `corrupt` and `intact`
    curve = {"edges": [0, *sizes, len(every)], "faithfulness": faithfulness[0]}
    return Circuit(
        pd.DataFrame(experiment.graph.columns(ranking) | {"score": scores[ranking], "needed": needed[ranking]}),
        pd.DataFrame(curve | {"faithfulness_null": faithfulness[1:].mean(axis=0)}),
        float(corrupt - intact),
        method,
        experiment.metric_name,
        pairs,
        model,
    )


def _corrupting(experiment: PathExperiment, edge_sets: list[Edges], bar: Any) -> Outcomes:
    """Corrupt each set of edges in turn. The progress bar counts the runs of one pair."""
    check_table_size((len(edge_sets), experiment.n_pairs), 1, "Pass fewer pairs.")
    changed = np.zeros(len(edge_sets))

    def watched(runner: PathRunner, baseline: Baseline) -> Iterator[torch.Tensor]:
        choices = runner.own_logits.argmax(-1)  # a model that outputs a number has one column, and so no change
        for some, logits in zip(runner.passes(len(edge_sets)), runner.replacing(edge_sets), strict=True):
            changed[some] += ((logits.argmax(-1) != choices) & baseline.counts).any(-1).sum(-1).cpu().numpy()
            bar.update(logits.shape[0] * logits.shape[1])
            yield logits

    def means_of(trial: Trial) -> Float[np.ndarray, " set"]:
        parts = ((baseline, watched(runner, baseline)) for _, runner, baseline in experiment.runners(trial))
        return trial.metric.over_chunks(parts, len(edge_sets))

    means = experiment.pooled(list(map(means_of, experiment.trials)))
    return Outcomes(means, changed / experiment.n_pairs)


def _breaks(outcomes: Outcomes, ends: Outcomes) -> Bool[np.ndarray, " set"]:
    """Which corruptions break the model, against the `ends`: corrupting no edge, and all of them.

    The outputs count beside the metric, since KL has no bound: a small share of it can make every answer wrong.
    """
    intact, corrupt = ends.metric
    moves_metric = np.abs(outcomes.metric - intact) > _NEEDED_EFFECT * abs(corrupt - intact)
    return np.asarray(moves_metric | (outcomes.changed > _NEEDED_OUTPUTS * (ends.changed[1] or 1)))


def _needed_by_halving(
    experiment: PathExperiment, shuffled: Edges, ends: Outcomes, bar: Any
) -> Bool[np.ndarray, " edge"]:
    """Find the needed edges without a pass for each: corrupt random groups, and halve those that break the model.

    Attribution cannot find them, since it corrupts all edges together, and so gives nothing to those that cancel.
    """
    needed, groups = np.zeros(len(shuffled), bool), np.array_split(shuffled, min(_GROUPS, len(shuffled)))
    while groups:
        breaking = list(itertools.compress(groups, _breaks(_corrupting(experiment, groups, bar), ends)))
        needed[[group[0] for group in breaking if len(group) == 1]] = True
        groups = [half for group in breaking if len(group) > 1 for half in np.array_split(group, 2)]
    return needed


def _sizes(count: int, needed: int = 0) -> Int[np.ndarray, " size"]:
    """The numbers of edges, between none and all, at which faithfulness is measured."""
    growing = _EVERY_SIZE * 1.25 ** np.arange(np.log(count) / np.log(1.25))
    sizes = np.unique([*range(_EVERY_SIZE), *growing.round().astype(int), needed])
    return sizes[(sizes > 0) & (sizes < count)]


def _check_whole_effect(experiment: PathExperiment, intact: float, corrupt: float) -> None:
    if not np.isfinite([intact, corrupt]).all() or np.isclose(intact, corrupt, rtol=1e-5, atol=1e-9):
        raise ValueError(
            f"{experiment.metric_name} is {intact:.3g} on the clean inputs and {corrupt:.3g} on the corrupted ones, so "
            "there is no difference for a circuit to explain. Pass pairs whose answers differ, as "
            "sortinterp.make_pairs(model) draws them, and a metric that tells them apart."
        )


def _warn_if_incomplete(share: float, steps: int) -> None:
    if not abs(share - 1) <= _INCOMPLETE:
        checks.warn(
            f"attribution's scores should add up to the whole effect, but with steps={steps} they come to {share:.0%} "
            "of it, so their ranking may be wrong. The model changes sharply between the two runs: raise steps, or "
            "use method='exact'."
        )


def _gradients(experiment: PathExperiment, trial: Trial, steps: int, bar: Any) -> Float[np.ndarray, " edge"]:
    """The mean gradient of the metric by each edge's weight, as all weights go from clean (0) to corrupted (1)."""
    metric, edges, pairs = trial.metric, len(experiment.graph), trial.metric.scored.sum()
    with torch.inference_mode(False), torch.enable_grad():
        levels, total = (torch.arange(steps) + 0.5) / steps, torch.zeros(edges, dtype=torch.float64)
        given = None if metric.function is None else _gradients_of_function(experiment, trial, levels)
        for rows, runner, baseline in experiment.runners(trial):
            for some in runner.passes(steps):
                weights = levels[some, None].repeat(1, edges).requires_grad_()
                logits = baseline.counted(runner.logits(weights))
                value = metric.values(logits, baseline) / pairs if given is None else logits * given[some, rows]
                total += torch.autograd.grad(value.sum(), weights)[0].sum(dim=0)
                bar.update(logits.shape[0] * logits.shape[1])
    return (total / steps).numpy()


def _gradients_of_function(
    experiment: PathExperiment, trial: Trial, levels: Float[torch.Tensor, " step"]
) -> Float[torch.Tensor, "step pair output column"]:
    """The gradient of the user's metric by the logits. It may index by row, so it must see all the pairs at once."""
    function, scored = trial.metric.function, trial.metric.scored

    def parts() -> Iterator[torch.Tensor]:
        for _, runner, baseline in experiment.runners(trial):
            trial.metric.check_logits_size((len(levels), len(scored)), baseline)
            weights = levels[:, None].expand(-1, len(experiment.graph))
            yield baseline.counted(torch.cat([runner.logits(weights[some]) for some in runner.passes(len(levels))]))

    assert function is not None
    with torch.no_grad():
        logits = torch.cat(list(parts()), dim=1)
    remedy = "attribution needs the metric's gradient. Compute it with torch from the logits, or use method='exact'."
    try:
        results = [function(each) for each in logits.requires_grad_()]
    except RuntimeError as error:  # such as `numpy()` on a tensor with a gradient
        raise ValueError(remedy) from error
    checked_result(results[0], len(scored), each=False)
    if not all(getattr(each, "requires_grad", False) for each in results):
        raise ValueError(remedy)
    return torch.autograd.grad([each.flatten().expand(len(scored))[scored].mean() for each in results], logits)[0]
