"""A decompiled program: each line beside the model's real attention, the evidence for it, and what each head does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from sortinterp.explanations.explanation import Explanation
from sortinterp.result import percent
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import label, one_sequence, probe_result, spelled
from sortinterp.views.core.figures import Figure, new_figure
from sortinterp.views.core.pages import Page
from sortinterp.views.core.view import Drawing, FixedView, View
from sortinterp.views.models.attention import MOST_WEIGHTS, is_causal

_SHOWN_FAILURES = 10
_EVIDENCE = {
    "kept": "unchanged if only these keys are read",
    "kept_null": "unchanged if random other keys are read",
    "removed": "unchanged if these keys are masked",
    "interchange": "change as predicted in an interchange",
}
_NOTE = (
    "Each row is a query position, and each column a key. Orange marks the keys that the line selects, and blue the "
    "model's attention. Rows at which the line does not apply are blank. The shares are of the model's outputs on "
    "held-out inputs: a true line has a high first share, and low second and third ones."
)
_INTERCHANGE = (
    "In an interchange, a line's heads give what they gave at another position or on another input. The program then "
    "predicts a different output, and the share is how often the model gives just that."
)


def program_lines(explanation: Explanation, sequence: Any = None) -> View:
    """Each line of a sequence model's program beside its heads' real attention, in CircuitsVis, with its evidence.

    Args:
        explanation: The result of `explain` on a sequence model.
        sequence: The input to show. By default, a short one of the task.

    Example:
        >>> task = si.SequenceTask(length=4, unique=True, autoregressive=True, separator=True)
        >>> found = si.explain(si.rasp.compile(si.rasp.successor_sort(task)))
        >>> view = si.views.program_lines(found, [7, 2, 9, 4])
    """
    return _lines_view(probe_result(explanation, "sortinterp.explain(model)", Explanation), sequence, with_heads=True)


def _lines_view(found: Explanation, sequence: Any, *, with_heads: bool) -> View:
    if found.steps is None or found.example is None:
        raise ValueError("an agent's explanation has no lines of attention. Use sortinterp.views.ladder on it.")
    example = found.example(None if sequence is None else one_sequence(sequence)[0].tolist())
    if sum(1 + len(line.attention) for line in example.lines) * len(example.tokens) ** 2 > MOST_WEIGHTS:
        raise ValueError(f"{len(example.tokens)} tokens are too many to show for every line. Pass a shorter sequence=.")
    lines = []
    for step, shown in zip(found.steps.to_dict("records"), example.lines, strict=True):
        panels = [
            {"name": "The line selects", "attention": shown.selected.astype(int).tolist(), "colour": theme.ORANGE}
        ]
        panels += [
            {"name": f"Layer {step['layer']}, head {head} attends", "attention": pattern.tolist(), "colour": theme.BLUE}
            for head, pattern in zip(step["heads"], shown.attention.astype(float).round(4), strict=True)
        ]
        evidence = [[percent(step[name]), words] for name, words in _EVIDENCE.items() if not np.isnan(step[name])]
        rule = f"From {_places(step['at'])}, select {step['rule']}."
        lines.append({"name": step["name"], "rule": rule, "evidence": evidence, "panels": panels})
    data = {
        "title": "Each line of the program" if found.program is not None else "The lines that were found",
        "note": _NOTE if lines else "No head was found to follow a rule.",
        "tokens": list(map(label, example.tokens)),
        "isCausal": is_causal(found.model),
        "lines": lines,
        "heads": _head_sentences(found) if with_heads else [],
    }
    return FixedView(Drawing("circuitsvis", "Lines of the program", data))


def _places(roles: Sequence[str]) -> str:
    words = {"item": "each item", "pad": "padding", "separator": "the separator", "answer": "each token of the answer"}
    return " and ".join(words.get(role, role) for role in roles)


def _head_sentences(found: Explanation) -> list[str]:
    return [
        f"Layer {row['layer']}, head {row['head']}: {row['job']}. If ablated, {percent(row['ablated'])} are unchanged."
        for row in pd.DataFrame(found.heads).to_dict("records")
    ]


def line_evidence(found: Explanation) -> Figure:
    """The share of outputs that are unchanged by each intervention on each line."""
    steps = pd.DataFrame(found.steps)
    subtitle = "A true line has a long first bar, and two short ones." if len(steps) else "No line was found."
    figure = new_figure("The evidence for each line", "share of outputs", subtitle=subtitle)
    bars = {"kept": "only its keys are read", "kept_null": "random keys are read", "removed": "its keys are masked"}
    places = list(range(len(steps)))
    for (column, words), colour in zip(bars.items(), [theme.BLUE, theme.GREY, theme.ORANGE], strict=True):
        figure.add_trace(go.Bar(x=steps[column], y=places, orientation="h", name=words, marker_color=colour))
    figure.update_xaxes(range=[0, 1.02], tickformat=".0%", showgrid=True)
    figure.update_yaxes(tickvals=places, ticktext=theme.texts(steps.name), autorange="reversed", showgrid=False)
    return figure.update_layout(height=220 + 60 * len(steps), showlegend=True)


def add_program(page: Page, found: Explanation, sequence: Any) -> None:
    """Add a decompiled model's answer, lines and heads, its source, and the inputs on which that is wrong."""
    page.paragraph(found.sentences[0]).bullets(found.sentences[1:])
    add_lines_and_heads(page, found, sequence)
    if found.nearest:
        page.section("The program in Python" if found.best else "The nearest program").code(found.source(found.nearest))
    if found.failures is not None and len(found.failures):
        shortest = found.failures.sort_values("sequence", key=lambda column: column.map(len)).head(_SHOWN_FAILURES)
        table = shortest.map(spelled).set_axis(["Input", "The model's outputs", "The program's"], axis=1)
        caption = f"They differ on {len(found.failures):,} of the held-out inputs. These are the shortest."
        if found.model.adapter.autoregressive:
            caption += " At each place the program goes on from the model's earlier outputs, even if those are wrong."
        page.section("Where the program and the model differ").table(table, caption)


def add_lines_and_heads(page: Page, found: Explanation, sequence: Any) -> None:
    """Add each line beside the real attention, and the table of heads."""
    steps, heads = pd.DataFrame(found.steps), pd.DataFrame(found.heads)
    if len(steps):
        caption = _INTERCHANGE if steps.interchange.notna().any() else ""
        page.section("Line by line").view(_lines_view(found, sequence, with_heads=False), caption)
    table = {
        "Head": [f"{layer}.{head}" for layer, head in zip(heads.layer, heads["head"], strict=True)],
        "Ablated": heads.ablated,
        "Its job": heads.job,
    }
    caption = "A head is named layer.head. “Ablated” is the share of outputs that are unchanged if it gives its mean."
    page.section("What each head does").table(pd.DataFrame(table), caption, formats={"Ablated": percent})
