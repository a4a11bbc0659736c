"""What `explain` returns: sentences, a ladder of descriptions, and the Python source of each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int, Shaped

from sortinterp import checks
from sortinterp.result import Result, Rows, rows_of

if TYPE_CHECKING:
    from sortinterp.explanations.decompiler.examples import Example
    from sortinterp.rasp.language import SOp

LADDER_COLUMNS = ["name", "numbers", "agreement", "agreement_null", "accuracy"]  # of a sequence model
LADDER_COLUMNS += ["interchange", "interchange_null", "layer", "site", "dims", "fits"]
_SHOWN_STEPS = ["name", "layer", "heads", "kept", "kept_null", "removed", "interchange"]
_SHOWN_HEADS = ["layer", "head", "ablated", "job"]
_SHOWN_COLUMNS = ("name", "numbers", "agreement", "sorted_share", "interchange", "layer", "site", "dims", "fits")
_LEGENDS = {
    "ladder": "Each row is a description: a program that imitates the agent. The columns give how many fitted numbers "
    "it has, how often it makes the agent's move, and how often it goes on to sort.",
    "subspaces": "agreement is the share of inputs on which an algorithm gives the model's output, and interchange the "
    "share of patches whose result it predicts.",
    "steps": "The shares of outputs that stay the same if a line's heads read only the keys that it selects (kept), as "
    "many random others (baseline), or all but the selected ones (removed). interchange is the share of patches whose "
    "result the program predicts.",
    "heads": "ablated is the share of outputs that stay the same without the head.",
}


class Test(NamedTuple):
    """One interchange intervention on a sequence model: a row of `Explanation.tests`."""

    name: str
    layer: int
    site: str
    dims: int | None
    interchange: float
    holds: str | None
    r_squared: float
    fits: bool


@dataclass(frozen=True, repr=False, eq=False)
class Explanation(Result):
    """A model as a program, with the measured agreement of the two. It prints as sentences and a table.

    Attributes:
        sentences: The answer in words.
        ladder: A row for each description, simplest first: its `name`, how many `numbers` it holds, its `agreement`
            with the model on `inputs`, `agreement_null`, its own `accuracy` on the task, and whether it `fits`.
            For an agent, also its `sorted_share` beside `agent_sorted_share`, and its `visited_agreement`, on the
            states that the agent visits, with `visited_agreement_null`. For a sequence model, its `interchange`
            accuracy with `interchange_null`; and for a subspace, at which `layer` and `site`, and in how many `dims`.
        best: The name of the simplest description that fits; None if none does.
        nearest: The name of `best` if that is short, and otherwise of the short description that agrees most.
        inputs: The held-out inputs on which agreement was measured, as `source()` takes them; of a program that was
            tested at several lengths, the longest.
        failures: The inputs on which `nearest` and the model differ.
        headline: The answer in one line.
        model: The model that is explained.
        tests: For a sequence model, a row for each interchange: its `layer` and `site`, its `interchange` accuracy,
            and whether it `fits`. For a program, `holds` names what was exchanged. For `count` in a subspace of `dims`
            dimensions, it names what best explains that subspace, and `r_squared` is the counts' own.
        program: A sequence model's RASP program, for `rasp.compile`; None if none fits.
        steps: A row for each line of attention that was found: its `name`, `layer` and `heads`, the roles `at` which it
            holds, its `rule` in words, and its evidence: `kept`, `removed`, `kept_null` and `interchange`.
        heads: A row for each `layer` and `head`: its `job` in words, where it `attends` with what `overlap`, whether
            it `has_rule`, its `copying` from -1 to 1, the output `values` that it serves, and the share of outputs
            that stay when it is `ablated`.
        kept: The share of outputs that stay with all of `steps` applied, and all other heads ablated.
        method: How the answer was found: by the `"ladder"` of an agent's descriptions, as `"lines"` of attention, or by
            testing known algorithms in `"subspaces"`.
        example: Call it with a sequence, or with nothing, for the keys that each step selects and the real attention.
    """

    sentences: tuple[str, ...]
    ladder: pd.DataFrame
    best: str | None
    nearest: str | None
    inputs: Shaped[np.ndarray, "batch length"]
    sources: Mapping[str, str]
    failures: pd.DataFrame | None
    headline: str
    model: Any = None
    tests: pd.DataFrame | None = None
    program: SOp | None = None
    steps: pd.DataFrame | None = None
    heads: pd.DataFrame | None = None
    kept: float | None = None
    method: Literal["ladder", "lines", "subspaces"] = "ladder"
    example: Callable[..., Example] | None = None

    def source(self, name: str | None = None) -> str:
        """Python with no imports that defines `run(sequence)`; by default that of `best`.

        A decompiled program takes the task's values, and any other description takes items from 0.
        """
        if not self.sources:
            raise ValueError("no program fits this model, so there is no source. See `heads` for what was found.")
        if name is None and self.best is None:
            example = f"source({self.nearest or next(iter(self.sources), '')!r})"
            raise ValueError(f"no description fits this model, so there is no best one. Name one, as in {example}.")
        name = self.best if name is None else name
        if name not in self.sources and name in list(self.ladder.name):
            raise ValueError(f"{name!r} is your own function, and has no source here. Name another of `ladder`.")
        return self.sources[checks.one_of("name", name, self.sources)]

    def to_frame(self) -> pd.DataFrame:
        """A copy of `ladder`."""
        return self.ladder.copy()

    def _sentences(self) -> Sequence[str]:
        return self.sentences

    def _table(self) -> Rows:
        """A program's steps, or else the heads. Of a ladder, the rows with numbers and the best of those with none."""
        if self.method == "lines":
            table, columns = (self.heads, _SHOWN_HEADS) if self.program is None else (self.steps, _SHOWN_STEPS)
            return rows_of(pd.DataFrame(table)[columns].rename(columns={"kept_null": "baseline"}))
        shown = self.ladder
        if self.method == "ladder":
            is_named = shown.numbers == 0
            shown = shown[~is_named | (is_named.cumsum() == 1) | (shown.name == self.nearest)]
        else:
            shown = shown.drop(columns="numbers")  # a known algorithm has none
        return rows_of(shown[[column for column in _SHOWN_COLUMNS if column in shown]])

    def _legend(self) -> str:
        if self.method == "lines":
            return _LEGENDS["heads" if self.program is None else "steps"]
        return _LEGENDS[self.method]

    def _code(self) -> str:
        return self.sources.get(self.nearest or "", "")


def defined_by(source: str) -> dict[str, Any]:
    """What a description's source defines, by name. The source is always ours, and never a file's."""
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    return namespace


def run_source(source: str, inputs: Int[np.ndarray, "batch length"]) -> list[Any]:
    """What a description's `run` returns for each input."""
    return list(map(defined_by(source)["run"], inputs.tolist()))


def place_name(layer: int, site: str) -> str:
    """The stage of a model that a site of the residual stream follows."""
    return {"resid_pre": "the embedding", "resid_mid": f"layer {layer}'s attention"}.get(site, f"layer {layer}")
