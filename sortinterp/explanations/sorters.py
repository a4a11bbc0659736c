"""Explaining a sorter whose attention is soft: test each candidate algorithm in subspaces of its residual stream.

Every right algorithm gives the same output, so only interventions can tell them apart.
"""

import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from sortinterp.explanations.algorithms import Algorithm, algorithms
from sortinterp.explanations.donors import Prediction, one_at_a_time
from sortinterp.explanations.experiments import Experiment, NoPairsError
from sortinterp.explanations.explanation import LADDER_COLUMNS, Explanation, Test, defined_by, place_name, run_source
from sortinterp.explanations.subspaces import Interchange, Place, outputs_of
from sortinterp.models.protocol import AdaptedModel
from sortinterp.models.sorter import Sorter
from sortinterp.probes.inputs import draw_inputs
from sortinterp.probes.patching.sites import residual_stages, sites_of
from sortinterp.progress import progress_bar
from sortinterp.rasp.values import in_order
from sortinterp.result import counted, percent
from sortinterp.tasks.batch import Indices

MAX_VOCAB = 256
_INPUTS, _TRIED = 2000, 100


def sorts_often(model: AdaptedModel, share: float, seed: int) -> bool:
    """Whether the model sorts that share of its inputs, and is of a kind that can be tested."""
    adapter = model.adapter
    if isinstance(model, Sorter) and model.task.has_targets:
        inputs = draw_inputs(model, np.random.default_rng(seed), _TRIED)
        if not np.array_equal(model.task.answer_places(inputs), np.sort(inputs)):
            return False
    if len(adapter.vocab) > MAX_VOCAB or not set(adapter.vocab) <= set(adapter.output_values or ()):
        return False
    inputs, outputs = _behaviour(model, None, seed)
    return inputs.shape == outputs.shape and bool((outputs == np.sort(inputs)).all(axis=1).mean() >= share)


def explain_by_subspaces(
    model: AdaptedModel,
    pool: Indices | None = None,
    *,
    agreement: float = 0.9,
    deadline: float = math.inf,
    seed: int = 0,
    progress: bool | None = False,
    quick: bool = False,
) -> Explanation:
    """Which algorithm a sorter runs, at which place and in how many dimensions.

    The inputs come from `pool` if it is given. No test starts after `deadline`, by `time.monotonic`. `quick`
    tests take fewer pairs, and end a search once its verdict is clear.
    """
    candidates = algorithms(model.adapter, None if pool is None else pool.shape[1])
    inputs, outputs = _behaviour(model, pool, seed)
    sorted_share = float((outputs == np.sort(inputs)).all(axis=1).mean())
    tests: list[Test] = []
    rows = []
    n_tests = len(candidates) * (len(residual_stages(model.network.architecture)) + 1)
    with progress_bar(n_tests, "explaining", "test", progress, leave=False) as bar:

        def tick(count: int) -> bool:
            bar.update(count)
            return time.monotonic() < deadline

        for algorithm in itertools.takewhile(lambda each: each is candidates[0] or tick(0), candidates):
            described = np.array(run_source(algorithm.source, inputs))
            row = {"name": algorithm.name, "numbers": 0, "agreement": (described == outputs).all(axis=1).mean()}
            row |= {"agreement_null": sorted_share, "accuracy": (described == np.sort(inputs)).all(axis=1).mean()}
            tried, summary = _tested(model, algorithm, pool, agreement, seed, tick, quick=quick)
            tests += tried
            rows.append(row | summary | {"fits": summary.get("fits", False) and row["agreement"] >= agreement})
    ladder = pd.DataFrame(rows, columns=LADDER_COLUMNS).astype({"layer": "Int64", "dims": "Int64"})
    table = pd.DataFrame(tests, columns=Test._fields)

    best = nearest = next(iter(ladder.name[ladder.fits]), None)
    if best is None and ladder.interchange.max() > 0:
        nearest = ladder.name.iloc[int(ladder.interchange.argmax())]
    by_name = {algorithm.name: algorithm for algorithm in candidates}
    if best:
        headline = f"{by_name[best].words.capitalize()} ({percent(ladder.interchange[ladder.fits].iloc[0])} of pairs)"
        sentences = [f"This model sorts by {best!r}: {by_name[best].words}."]
    else:
        headline = "No candidate algorithm fits"
        sentences = [f"{headline} in a subspace: none predicts the output on {percent(agreement)} of interventions."]
    for each in ladder.sort_values(["fits", "interchange"], ascending=False).itertuples():
        sentences += _findings(by_name[str(each.name)], each, table[table.name == each.name], agreement)
    sentences.append(f"With no intervention, the model sorts {percent(sorted_share)} of {len(inputs):,} inputs.")
    if time.monotonic() > deadline:
        sentences.append("The tests stopped at their time limit. Raise time_limit= to let them finish.")

    failures = pd.DataFrame({"sequence": map(tuple, inputs.tolist()), "output": map(tuple, outputs.tolist())})
    failures = failures[(outputs != np.sort(inputs)).any(axis=1)]
    sources = {name: algorithm.source for name, algorithm in by_name.items()}
    return Explanation(
        tuple(sentences), ladder, best, nearest, inputs, sources, failures, headline, model, table, method="subspaces"
    )


def _in_order(model: AdaptedModel) -> tuple[Any, ...]:
    """The values, from the least. A task's come in their order."""
    return model.adapter.vocab if isinstance(model, Sorter) else in_order(model.adapter.vocab)


def _behaviour(model: AdaptedModel, pool: Indices | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and the model's own outputs, as items from 0. An output that is no item is -1."""
    adapter, item_of = model.adapter, {value: item for item, value in enumerate(_in_order(model))}
    drawn = draw_inputs(model, np.random.default_rng([seed, 1]), _INPUTS) if pool is None else pool
    if isinstance(model, Sorter):
        return drawn, model.predict(adapter.lay_out(drawn))
    items, outputs = (
        np.array([item_of.get(v, -1) for v in each or ()]) for each in (adapter.vocab, adapter.output_values)
    )
    return items[drawn], outputs[outputs_of(model, model.output_logits(adapter.lay_out(drawn)))]


def _tested(
    model: AdaptedModel,
    algorithm: Algorithm,
    pool: Indices | None,
    bar: float,
    seed: int,
    tick: Callable[[int], bool],
    *,
    quick: bool,
) -> tuple[list[Test], dict[str, Any]]:
    """A test at each stage; and the first that fits, in its fewest dimensions, or else the best, with its baseline.

    `tick` counts the tests that are done, and says whether there is time for more.
    """
    architecture = model.network.architecture
    stages = residual_stages(architecture)
    try:
        experiment = Experiment(
            model, _prediction(model, algorithm, _in_order(model)), pool, architecture.d_model, seed, quick=quick
        )
    except NoPairsError:
        tick(len(stages) + 1)
        return [], {}

    def place(layer: int, site: str) -> Place:
        return Place(sites_of(architecture)[site], layer, list(algorithm.tokens))

    def tried(runs: Interchange, dims: int) -> Test:
        found, (site, layer, _) = experiment.search(runs, dims), runs.place
        fits = found.accuracy >= bar
        return Test(algorithm.name, layer, site.name, dims, found.matched, found.holds, found.r_squared, fits)

    tests, most = [], min(algorithm.dims, architecture.d_model)
    if not experiment.is_telling and most == architecture.d_model:  # the whole stream holds the items too
        most = max(1, most // 2)
    for stage in stages:
        tests.append(tried(experiment.runs(place(*stage)), most))
        if not tick(1):
            break
    eligible = [test for test in tests if test.holds in (None, "variable")]
    if not eligible:
        tick(1)
        return tests, {}
    chosen = next((test for test in eligible if test.fits), max(eligible, key=lambda test: test.interchange))
    if chosen.fits:
        runs, too_few = experiment.runs(place(chosen.layer, chosen.site)), 0
        while chosen.dims is not None and chosen.dims - too_few > 1 and tick(0):
            fewer = tried(runs, dims := (chosen.dims + too_few) // 2)
            chosen, too_few = (fewer, too_few) if fewer.fits else (chosen, dims)
    null = experiment.search(experiment.runs(place(chosen.layer, chosen.site), null=True), chosen.dims).accuracy
    tick(1)
    return tests, chosen._asdict() | {"interchange_null": null, "fits": chosen.fits and chosen.interchange > null}


def _prediction(model: AdaptedModel, algorithm: Algorithm, values: tuple[Any, ...]) -> Prediction:
    """The hypothesis that the algorithm's own source states, on the model's values."""
    source, item_of = defined_by(algorithm.source), {value: item for item, value in enumerate(values)}

    def output(sequence: list[Any], held: Any) -> list[Any] | None:
        items = source["output"]([item_of[value] for value in sequence], held)
        return items and [values[item] for item in items]

    def variable(sequence: list[Any]) -> Any:
        return source["variable"]([item_of[value] for value in sequence])

    return Prediction(model, *one_at_a_time(variable, output))


def _findings(algorithm: Algorithm, row: Any, tests: pd.DataFrame, bar: float) -> list[str]:
    """What the tests of one algorithm showed, in a sentence or two."""
    name, variable = algorithm.name, algorithm.variable
    if tests.empty:
        return [f"{name!r} cannot be tested: another input's {variable} hardly ever change the answer."]
    if pd.isna(row.interchange):
        sentences = [f"{name!r} does not fit: no subspace that the search found holds the {variable}."]
    else:
        measured = (
            f"another input's {variable}, patched into {counted(row.dims, 'dimension')} of the residual stream after "
            f"{place_name(row.layer, row.site)}, give the predicted output on {percent(row.interchange)} of held-out "
            f"pairs (an untrained model: {percent(row.interchange_null)})"
        )
        sentences = [f"{name!r} fits: {measured}." if row.fits else f"{name!r} does not fit: at best, {measured}."]
    if row.fits and len(later := tests[tests.fits][1:]):
        sentences.append(f"It also fits at {counted(len(later), 'later point')} in the model.")
    if not row.fits and len(rivals := tests[(tests.interchange >= bar) & tests.holds.isin(["item", "answer"])]):
        held = " or ".join(f"the {each}" for each in rivals.holds.unique())
        sentences.append(f"Where a patch does carry the answer over, what it holds is {held} at each position.")
    return sentences
