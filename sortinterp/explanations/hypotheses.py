"""Testing the hypothesis that a model computes a variable, holds it in a subspace, and answers from it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from sortinterp import checks
from sortinterp.explanations import subspaces
from sortinterp.explanations.donors import DonorPairs, Outputs, Prediction, Variables, one_at_a_time
from sortinterp.explanations.experiments import Experiment, Finding, NoPairsError
from sortinterp.explanations.subspaces import Interchange, Place, same
from sortinterp.models.agent import with_task
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.hooks import probed
from sortinterp.probes.inputs import draw_inputs, length_groups
from sortinterp.probes.patching.sites import chosen_tokens, find_site
from sortinterp.progress import progress_bar
from sortinterp.rasp.interpreter import Context, Names, RASPExpr, as_rows, checked, walk
from sortinterp.rasp.language import SOp
from sortinterp.rasp.values import Column, NoValueError, coded
from sortinterp.result import Result, counted, percent
from sortinterp.tasks.batch import Indices

_STEADY_PAIRS = 500
_RIVALS = {"answer": "the finished answer", "item": "each position's item", "other": "mostly other things"}


@dataclass(frozen=True, repr=False, eq=False)
class Hypothesis(Result):
    """The result of `test_hypothesis`. Each share is of whole outputs, on pairs that the search did not see.

    Attributes:
        accuracy: Of the pairs on which the output should change, the share on which it becomes the predicted one. It
            is 0 if the patch does that through anything but the variable.
        accuracy_null: The same for an untrained model of the same shape, after the same search.
        unchanged: Of the pairs on which the output should not change, the share on which it stays as it was. None
            where no such pair was found.
        agreement: The share of inputs on which the hypothesis gives the model's output with no intervention.
        donor_share: The share of the held-out pairs whose predicted output is the donor's own.
        matched: The share of the scored pairs with the predicted output, whatever the patch holds.
        holds: What the patch holds: the `"variable"`, the finished `"answer"`, each position's `"item"`, or `"other"`.
            It is None, and not asked, where the predicted outputs differ from any copy of the donor's answer.
        n_pairs: The number of pairs behind `accuracy`.
        donors: How their donors were drawn: `"unrelated"`, or from the input by being `"relabelled"`, `"shuffled"`,
            `"edited"` in one item, or with two items `"exchanged"`.
        site: The site.
        layer: Its layer.
        dims: The number of dimensions; None for the whole site.
        basis: Orthonormal columns that span the subspace; None for the whole site. Heads lie side by side.
    """

    accuracy: float
    accuracy_null: float
    unchanged: float | None
    agreement: float
    donor_share: float
    matched: float
    holds: str | None
    n_pairs: int
    donors: str
    site: str
    layer: int
    dims: int | None
    basis: Float[np.ndarray, "feature dims"] | None

    def to_frame(self) -> pd.DataFrame:
        """One row, with every attribute but `basis`."""
        return pd.DataFrame([{name: value for name, value in vars(self).items() if name != "basis"}])

    def _sentences(self) -> list[str]:
        part = "every dimension" if self.dims is None else counted(self.dims, "dimension")
        outcome = (
            f"With {part} of layer {self.layer}'s {self.site} patched from another input, the model gives the "
            f"predicted output on {percent(self.matched)} of {self.n_pairs:,} held-out pairs"
        )
        if self.holds in _RIVALS and self.matched:
            sentences = [
                f"This test does not confirm the variable: the patch carries {_RIVALS[self.holds]}.",
                f"{outcome}, but that needs no such variable. Try another site, or fewer dimensions.",
            ]
        else:
            sentences = [f"{outcome}. The baseline, an untrained model, does on {percent(self.accuracy_null)}."]
        if self.unchanged is not None:
            sentences.append(f"Where the output should not change, it stays the same on {percent(self.unchanged)}.")
        sentences.append(f"With no intervention, the hypothesis gives the model's output on {percent(self.agreement)}.")
        return sentences


def test_hypothesis(
    model: Any,
    *,
    variable: Any,
    output: Callable[[list[Any], Any], Any] | None = None,
    program: SOp | None = None,
    site: str = "resid_post",
    layer: int = 0,
    dims: int | None = None,
    positions: Any = None,
    inputs: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Hypothesis:
    """How often a model answers as if it held `variable(x)` at a site, and computed `output(x, variable(x))`.

    The test puts a donor input's coordinates into a run on x, and scores the whole output against
    `output(x, variable(donor))`. It learns the subspace with the model frozen, and scores on other pairs. A patch that
    only writes the donor's answer over the model's own does not count.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        variable: A function of the input, which is a list; for an agent, a list of its tokens. With `program`, the
            name of one of its operations, or a list of names.
        output: A function of the input and a value of the variable. It returns the model's whole output: a list
            (without any EOS), one label, or for an agent one action. None leaves that pair out.
        program: A RASP program, in place of `output`.
        site: Any site that `patch` takes.
        layer: The layer.
        dims: The number of dimensions of the subspace, which all positions share. None replaces the whole site.
        positions: One or more positions, where the first item is 0 and BOS is -1; all unless given.
        inputs: Sequences to draw both inputs and donors from; the task's own inputs unless given. Of mixed lengths,
            the commonest gives the subspace, and all that have enough pairs are scored.
        seed: Draws the pairs, the batches of the search and the untrained model.
        progress: Whether to show a progress bar; by default, in a terminal or a notebook.

    Example:
        >>> program = si.rasp.sort_unique()
        >>> compiled = si.rasp.compile(program, vocab=range(8), max_length=4)
        >>> si.test_hypothesis(compiled, program=program, variable="target_position", layer=0, dims=3).accuracy
        1.0
    """
    subject, seed = probed(with_task(model)), checks.seed(seed)
    architecture, adapter = subject.network.architecture, subject.adapter
    where, layer = find_site(architecture, site), checks.whole("layer", layer, 0, architecture.n_layers - 1)
    given = [] if inputs is None else [batch.items for _, batch in length_groups(subject, inputs)]
    pool, *other_pools = sorted(given, key=len, reverse=True) if given else [None]
    layout = adapter.layout(given[-1].shape[1] if given else None)
    tokens = chosen_tokens(layout, positions, adapter.context if adapter.autoregressive else None)
    place, prediction = Place(where, layer, tokens), Prediction(subject, *_functions(variable, output, program))
    width = _width(subject, place._replace(tokens=[0]), pool)
    if dims is not None and where.name in ("attn_scores", "pattern"):
        raise ValueError(f"{where.name} holds a number for each position, and has no subspace. Leave dims out.")
    dims = None if dims is None else checks.whole("dims", dims, 1, width)

    experiment = Experiment(subject, prediction, pool, max(width, architecture.d_model), seed)
    with progress_bar(2 * subspaces.STEPS, "searching", "step", dims is not None and progress, leave=False) as bar:
        found = experiment.search(runs := experiment.runs(place), dims, bar.update)
        bar.update(subspaces.STEPS - bar.n)
        null = experiment.search(experiment.runs(place, null=True), dims, bar.update)
    by_length = [_shares(experiment, runs, found, null)]
    for other_pool in other_pools:
        with suppress(NoPairsError):
            other = Experiment(subject, prediction, other_pool, max(width, architecture.d_model), seed)
            runs, null_runs = other.runs(place), other.runs(place, null=True)
            by_length.append(_shares(other, runs, other.judge(runs, found.basis), other.judge(null_runs, null.basis)))
    pooled: dict[str, Any] = {}
    for name in by_length[0]:
        shares, counts = np.array([each[name] for each in by_length]).T
        pooled[name] = float(np.average(shares, weights=counts / counts.sum())) if counts.any() else None
    return Hypothesis(
        **pooled,
        holds=found.holds,
        n_pairs=sum(each["accuracy"][1] for each in by_length),
        donors=experiment.kind,
        site=where.name,
        layer=layer,
        dims=dims,
        basis=found.basis,
    )


vars(test_hypothesis)["__test__"] = False  # or pytest would collect it from any test file that imports it


def _shares(experiment: Experiment, runs: Interchange, found: Finding, null: Finding) -> dict[str, tuple[float, int]]:
    """Each share of a `Hypothesis` on the inputs of one length, and the number of pairs behind it."""
    steady, unchanged = experiment.donors.pairs(_STEADY_PAIRS, changed=False)[0], 0.0
    if len(steady.base):
        stays = Interchange(runs.model, runs.place, steady)
        unchanged = same(stays.outputs(slice(None), found.basis), stays.unpatched).mean()
    agrees = same(runs.unpatched, experiment.own)[experiment.count :]
    is_donors = same(experiment.pairs.expected, experiment.of_donors)[experiment.count :]
    scored = {"accuracy": found.accuracy, "accuracy_null": null.accuracy, "matched": found.matched}
    return {name: (share, len(experiment.scored)) for name, share in scored.items()} | {
        "unchanged": (unchanged, len(steady.base)),
        "agreement": (agrees.mean(), len(agrees)),
        "donor_share": (is_donors.mean(), len(is_donors)),
    }


def _width(model: AdaptedModel, place: Place, pool: Indices | None) -> int:
    """How many numbers the site holds at one position."""
    one = draw_inputs(model, np.random.default_rng(0), 1) if pool is None else pool[:1]
    return Interchange(model, place, DonorPairs(one, one, one)).own.shape[-1]


def _functions(variable: Any, output: Any, program: Any) -> tuple[Variables, Outputs]:
    if program is not None and output is None:
        return _of_program(checked(SOp, "program", program), variable)
    if program is None and callable(variable) and callable(output) and not isinstance(variable, RASPExpr):
        return one_at_a_time(variable, output)
    raise ValueError(
        "pass two functions, as in variable=f, output=g, where the model answers g(x, f(x)); or a RASP program and the "
        "name of one of its operations, as in program=rasp.reverse(), variable='opposite_position'."
    )


def _of_program(program: SOp, variable: Any) -> tuple[Variables, Outputs]:
    """The values of the named operations at each position, and the program's output with others in their place."""
    names = Names(steps := walk([program]))
    by_name = {names[step]: step for step in steps}
    wanted = [each.name if isinstance(each, RASPExpr) else each for each in checks.one_or_more("variable", variable)]
    chosen = [by_name[checks.one_of("variable", name, by_name)] for name in wanted]
    needed = walk(chosen)

    def interpreted(some: list[RASPExpr], inputs: list[list[Any]], known: dict[int, Any]) -> dict[int, Any]:
        context = Context(_column(inputs), np.ones((len(inputs[0]),) * 2, bool), known)
        for step in (step for step in some if id(step) not in known):
            known[id(step)] = step.compute(context, *(known[id(child)] for child in step.children))
        return known

    def variables(inputs: list[list[Any]]) -> list[Any]:
        known = interpreted(needed, inputs, {})
        return [list(zip(*rows, strict=True)) for rows in zip(*(as_rows(known[id(s)]) for s in chosen), strict=True)]

    def outputs(inputs: list[list[Any]], held: list[Any]) -> list[Any]:
        parts = ([[entry[number] for entry in row] for row in held] for number in range(len(chosen)))
        given = zip(chosen, parts, strict=True)
        known = {id(step): _column(part) if isinstance(step, SOp) else np.array(part) for step, part in given}
        return as_rows(interpreted(steps, inputs, known)[id(program)])

    return functools.partial(_where_defined, variables), functools.partial(_where_defined, outputs)


def _column(rows: list[list[Any]]) -> Column:
    return coded([value for row in rows for value in row], np.arange(len(rows) * len(rows[0])).reshape(len(rows), -1))


def _where_defined(function: Callable[..., list[Any]], *arguments: list[Any]) -> list[Any]:
    """A program's results on lists of arguments, with None where it has no value or an argument is None."""
    results: list[Any] = [None] * len(arguments[0])
    waiting, size = [row for row, each in enumerate(arguments[-1]) if each is not None], 1
    while rows := waiting[:size]:
        try:
            for row, result in zip(rows, function(*([each[row] for row in rows] for each in arguments)), strict=True):
                results[row] = result
            waiting, size = waiting[size:], min(2 * size, 512)
        except NoValueError as fault:  # it names only the first such row, so batches shrink where there are many
            del waiting[fault.row]
            size = max(1, size // 2)
    return results
