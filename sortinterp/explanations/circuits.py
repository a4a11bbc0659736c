"""Finding a circuit: a score for every edge of a model, and how much of its behaviour the best few edges keep."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from sortinterp import checks
from sortinterp.probes.patching.metrics import MetricArgument, checked_result
from sortinterp.probes.patching.paths import Edges, PathExperiment
from sortinterp.progress import progress_bar

NULL_DRAWS = 5
_EVERY_SIZE = 16  # the curve has every number of edges up to this, and then grows by a quarter at a time
_INCOMPLETE = 0.25  # of the whole effect: attribution scores that miss it by more draw a warning
_SHOWN_EDGES = 10


@dataclass(frozen=True, repr=False, eq=False)
class Circuit:
    """A model's edges in order of importance, and how faithful the circuits made of the first few are.

    Attributes:
        edges: `source`, `target` and `score`, the greatest absolute score first. A score is the change in the metric
            when that edge carries the corrupted run's value, or an estimate of it.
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
        """The fewest edges from the top that reach this faithfulness, among the sizes that `curve` has."""
        reached = self.curve.faithfulness >= checks.real("faithfulness", faithfulness, 0, 1, above=True)
        return self.edges.head(self.curve.edges[reached].min()).copy()

    def to_frame(self) -> pd.DataFrame:
        """A copy of `edges`."""
        return self.edges.copy()

    def _summary(self) -> str:
        point = self.curve.set_index("edges").loc[count := len(self.top())]
        how = "patching each" if self.method == "exact" else "attribution"
        return (
            f"The top {count:,} of {len(self.edges):,} edges have a faithfulness of {point.faithfulness:.2f}, and as "
            f"many random edges {point.faithfulness_null:.2f}. Edges are scored by {how}, with {self.metric} on "
            f"{self.pairs:,} pair{'s' * (self.pairs > 1)}."
        )

    def __repr__(self) -> str:
        table = self.edges.head(_SHOWN_EDGES).to_string(index=False, float_format="{:.3g}".format)
        return f"{textwrap.fill(self._summary(), 110)}\n{table}"

    def _repr_html_(self) -> str:
        table = self.edges.head(_SHOWN_EDGES).to_html(index=False, border=0, float_format="{:.3g}".format)
        return f"<p>{html.escape(self._summary())}</p>\n{table}"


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
            of corrupting all of them by integrated gradients, at a cost that does not grow with their number.
        steps: The points at which attribution takes the gradient. It warns if they are too few for the scores to add
            up to the whole effect.
        seed: The seed of the null's random edges, and of any pairs that are drawn.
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
    every, pairs = np.arange(len(experiment.graph)), len(experiment.clean)
    sizes = _sizes(len(every))
    runs = 2 + (len(every) if method == "exact" else steps) + (1 + NULL_DRAWS) * len(sizes)
    with progress_bar(runs * pairs, "Finding a circuit", "run", progress, leave=False) as bar:
        intact, corrupt = experiment.values([every[:0], every], bar=bar).mean(axis=1)
        _check_whole_effect(experiment, intact, corrupt)
        if method == "exact":
            scores = experiment.values(list(every[:, None]), bar=bar).mean(axis=1) - intact
        else:
            scores = _integrated_gradients(experiment, steps, bar)
            _warn_if_incomplete(scores.sum() / (corrupt - intact), steps)
        ranking, generator = np.argsort(-np.abs(scores), kind="stable"), np.random.default_rng(checks.seed(seed))
        orders: list[Edges] = [ranking, *(generator.permutation(every) for _ in range(NULL_DRAWS))]
        values = experiment.values([order[size:] for order in orders for size in sizes], bar=bar).mean(axis=1)
    experiment.warn_if_alike()
    between = (values.reshape(len(orders), -1) - corrupt) / (intact - corrupt)
    faithfulness = np.pad(between, [(0, 0), (1, 1)], constant_values=(0, 1))  # the ends are `corrupt` and `intact`
    curve = {"edges": [0, *sizes, len(every)], "faithfulness": faithfulness[0]}
    return Circuit(
        pd.DataFrame(experiment.graph.columns(ranking) | {"score": scores[ranking]}),
        pd.DataFrame(curve | {"faithfulness_null": faithfulness[1:].mean(axis=0)}),
        float(corrupt - intact),
        method,
        experiment.metric.name,
        pairs,
        model,
    )


def _sizes(count: int) -> Int[np.ndarray, " size"]:
    """The numbers of edges, between none and all, at which faithfulness is measured."""
    growing = _EVERY_SIZE * 1.25 ** np.arange(np.log(count) / np.log(1.25))
    sizes = np.union1d(np.arange(1, _EVERY_SIZE), growing.round().astype(int))
    return sizes[sizes < count]


def _check_whole_effect(experiment: PathExperiment, intact: float, corrupt: float) -> None:
    if not np.isfinite([intact, corrupt]).all() or np.isclose(intact, corrupt, rtol=1e-5, atol=1e-9):
        raise ValueError(
            f"{experiment.metric.name} is {intact:.3g} on the clean inputs and {corrupt:.3g} on the corrupted ones, so "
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


def _integrated_gradients(experiment: PathExperiment, steps: int, bar: Any) -> Float[np.ndarray, " edge"]:
    """The mean gradient of the metric by each edge's weight, as all weights go from clean (0) to corrupted (1)."""
    metric, edges, pairs = experiment.metric, len(experiment.graph), len(experiment.clean)
    with torch.inference_mode(False), torch.enable_grad():
        levels, total = (torch.arange(steps) + 0.5) / steps, torch.zeros(edges, dtype=torch.float64)
        given = None if metric.function is None else _gradients_of_function(experiment, levels)
        for rows in experiment.chunks():
            runner, baseline = experiment.runner(rows)
            for some in runner.passes(steps):
                weights = levels[some, None].repeat(1, edges).requires_grad_()
                logits = runner.logits(weights)
                value = metric.values(logits, baseline) / pairs if given is None else logits * given[some, rows]
                total += torch.autograd.grad(value.sum(), weights)[0].sum(dim=0)
                bar.update(logits.shape[0] * logits.shape[1])
    return (total / steps).numpy()


def _gradients_of_function(
    experiment: PathExperiment, levels: Float[torch.Tensor, " step"]
) -> Float[torch.Tensor, "step pair output column"]:
    """The gradient of the user's metric by the logits. It may index by row, so it must see all the pairs at once."""

    def parts() -> Iterator[torch.Tensor]:
        for rows in experiment.chunks():
            runner, baseline = experiment.runner(rows)
            experiment.metric.check_logits_size((len(levels), len(experiment.clean)), baseline)
            weights = levels[:, None].expand(-1, len(experiment.graph))
            yield torch.cat([runner.logits(weights[some]) for some in runner.passes(len(levels))])

    assert experiment.metric.function is not None
    with torch.no_grad():
        logits = torch.cat(list(parts()), dim=1)
    remedy = "attribution needs the metric's gradient. Compute it with torch from the logits, or use method='exact'."
    try:
        results = [experiment.metric.function(each) for each in logits.requires_grad_()]
    except RuntimeError as error:  # such as `numpy()` on a tensor with a gradient
        raise ValueError(remedy) from error
    checked_result(results[0], len(experiment.clean), each=False)
    if not all(getattr(each, "requires_grad", False) for each in results):
        raise ValueError(remedy)
    return torch.autograd.grad([each.mean() for each in results], logits)[0]
