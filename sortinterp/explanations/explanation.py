"""What `explain` returns: sentences, a ladder of descriptions, and the Python source of each."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from sortinterp import checks


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """A model as a program, with the measured agreement of the two. It prints as a few sentences.

    Attributes:
        sentences: The answer in words.
        ladder: A row for each description, simplest first: its `name`, how many `numbers` it holds, its `agreement`
            with the model on `inputs`, `agreement_null`, and its own `accuracy` on the task.
        best: The name of the simplest description that agrees often enough; None if none does.
        nearest: The name of `best` if that is short, and otherwise of the short description that agrees most.
        inputs: The held-out inputs on which agreement was measured, as items from 0.
        failures: The inputs on which `nearest` and the model differ.
        headline: The answer in one line.
        model: The model that is explained.
    """

    sentences: tuple[str, ...]
    ladder: pd.DataFrame
    best: str | None
    nearest: str | None
    inputs: Int[np.ndarray, "batch length"]
    sources: Mapping[str, str]
    failures: pd.DataFrame | None
    headline: str
    model: Any = None

    def source(self, name: str | None = None) -> str:
        """Python with no imports that defines `run(sequence)`, for items from 0; by default that of `best`."""
        if name is None and self.best is None:
            example = f"source({self.nearest or next(iter(self.sources), '')!r})"
            raise ValueError(f"no description fits this model, so there is no best one. Name one, as in {example}.")
        return self.sources[checks.one_of("name", self.best if name is None else name, self.sources)]

    def to_frame(self) -> pd.DataFrame:
        """A copy of `ladder`."""
        return self.ladder.copy()

    def __repr__(self) -> str:
        return "\n".join(textwrap.fill(sentence, 110, subsequent_indent="  ") for sentence in self.sentences)

    def _repr_html_(self) -> str:
        first, *rest = map(html.escape, self.sentences)
        table = self.ladder.to_html(index=False, border=0, float_format="{:.3f}".format, na_rep="\N{EN DASH}")
        parts = [f"<p><b>{first}</b> {' '.join(rest)}</p>", f'<div style="overflow-x: auto">{table}</div>']
        if self.nearest in self.sources:
            code = f'<pre style="overflow-x: auto">{html.escape(self.source(self.nearest))}</pre>'
            parts.append(f"<p>The description <i>{html.escape(str(self.nearest))}</i>, in Python:</p>{code}")
        return "\n".join(parts)


def run_source(source: str, inputs: Int[np.ndarray, "batch length"]) -> list[Any]:
    """What a description's `run` returns for each input. The source is always ours, and never a file's."""
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    return [namespace["run"](sequence) for sequence in inputs.tolist()]
