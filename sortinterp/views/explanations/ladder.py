"""An explanation as a figure and as a page, and an agent's table of votes."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from sortinterp import checks
from sortinterp.explanations.explanation import Explanation
from sortinterp.probes.agents import votes as voting
from sortinterp.result import percent
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import probe_result
from sortinterp.views.core.figures import Figure, new_figure
from sortinterp.views.core.heatmaps import Grid, heatmap
from sortinterp.views.core.pages import Page
from sortinterp.views.core.theme import text
from sortinterp.views.core.view import View
from sortinterp.views.explanations.algorithms import add_algorithms, interchanges
from sortinterp.views.explanations.lines import add_lines_and_heads, add_program, line_evidence, program_lines

_MOST_PANELS = 36
_SHOWN_FAILURES = 10
# A vote grows exponentially with an attention score, so a few can dwarf the rest. The colours span this share of them.
_IN_SCALE, _MOST_OVER_SCALE = 0.9, 999


def votes(model: Any, last: int = 0) -> Figure:
    """An agent's votes on inputs that end in the token `last`: a panel for each move, by token and position.

    Each cell is a vote less its mean over the moves, which changes no choice. Adding up an input's cells in each panel,
    the greatest sum is the agent's move. Votes are rescaled so that about nine in ten lie within the colour scale.

    Example:
        >>> figure = si.views.votes(si.load("agent-unordered"), last=2)
    """
    return vote_panels(voting.votes(model), last)


def vote_panels(found: voting.Votes, last: int = 0) -> Figure:
    agent, task = found.agent, found.agent.task
    last = checks.whole("last", last, 0, task.n_tokens - 1)
    if task.n_actions > _MOST_PANELS:
        raise ValueError(
            f"this agent has {task.n_actions} moves, and the limit for a panel each is {_MOST_PANELS}. "
            "sortinterp.votes(agent).to_frame() holds every vote."
        )
    table = found.table[last] - found.table[last].mean(axis=-1, keepdims=True)
    is_last_token = np.arange(task.n_tokens) == last
    table[~is_last_token, -1] = np.nan  # cells that no such input holds
    if agent.adapter.distinct:
        table[last, :-1] = np.nan
    largest = np.nanmax(np.abs(table))
    table /= max(np.nanquantile(np.abs(table), _IN_SCALE), largest / _MOST_OVER_SCALE) or 1
    tokens, positions = range(task.n_tokens), range(task.length)
    grids = [
        Grid(table[..., action], positions, tokens, "position", "token", f"Move {name}".replace("Move move", "Move"))
        for action, name in enumerate(task.move_names)
    ]
    subtitle = "A vote is what one item adds to a move's score. The few beyond 1 or -1 all have full colour."
    if found.order is not None:
        subtitle += f" vote_order is {found.order:.2f}; untrained, {found.order_null:.2f}."
    title = f"Votes for each move, when the last token is {last}"
    return heatmap(title, grids, "vote (rescaled)", subtitle=subtitle, diverging=True, limits=(-1, 1))


def ladder(explanation: Explanation) -> Figure:
    """Each description's agreement with the model, simplest first, beside its baseline and the share that it sorts.

    For a sequence model, it is the evidence for each line of its program; or, if it was tested in subspaces, each
    algorithm's accuracy under intervention, stage by stage.

    Example:
        >>> figure = si.views.ladder(si.explain(si.reference_agent(length=5)))
    """
    if probe_result(explanation, "sortinterp.explain(model)", Explanation).method == "lines":
        return line_evidence(explanation)
    if explanation.method == "subspaces":
        return interchanges(explanation)
    table = explanation.ladder
    places, names = list(range(len(table))), [text(name) for name in table.name]
    own = percent(table.agent_sorted_share.iloc[0])
    subtitle = f"On {len(explanation.inputs):,} held-out inputs, simplest on top. The agent sorts {own} of inputs."
    figure = new_figure("Agreement with the agent", "share of inputs", subtitle=subtitle)
    colours = [theme.BLUE if name == explanation.best else theme.faded(theme.BLUE, 0.45) for name in table.name]
    hover = {"hovertext": names, "hovertemplate": "%{hovertext}: %{x:.1%}<extra></extra>", "y": places}
    figure.add_trace(go.Bar(x=table.agreement, orientation="h", marker_color=colours, name="agreement", **hover))
    marker = {"symbol": "line-ns-open", "size": 16, "color": theme.ORANGE, "line": {"width": 3}}
    figure.add_trace(go.Scatter(x=table.agreement_null, mode="markers", marker=marker, name="baseline", **hover))
    dot = {"symbol": "diamond", "size": 9, "color": theme.GREY}
    figure.add_trace(go.Scatter(x=table.sorted_share, mode="markers", marker=dot, name="inputs that it sorts", **hover))
    figure.update_xaxes(range=[-0.02, 1.02], tickformat=".0%", showgrid=True)
    figure.update_yaxes(tickvals=places, ticktext=names, autorange="reversed", showgrid=False, automargin=True)
    return figure.update_layout(height=170 + 26 * len(table), showlegend=True)


def main_view(explanation: Explanation, **options: Any) -> View:
    """What `show` draws: a program's lines beside the attention, or else the ladder."""
    has_lines = explanation.method == "lines" and len(pd.DataFrame(explanation.steps))
    return (program_lines if has_lines or options else ladder)(explanation, **options)


class ExplanationPage(Page):
    """A page that shows in a notebook as the explanation itself does."""

    def __init__(self, found: Explanation, title: str) -> None:
        super().__init__(title, "" if found.model is None else repr(found.model))
        self._repr_html_ = found._repr_html_


def explanation(
    explanation: Explanation, title: str = "What this model does", *, sequence: Any = None
) -> ExplanationPage:
    """The whole of an explanation as one offline page, to `save`: its answer, ladder, program and failures.

    Args:
        explanation: The result of `explain`.
        title: The page's heading.
        sequence: For a sequence model, the input on which its attention is shown. By default, a short one of the task.

    Example:
        >>> si.views.explanation(si.explain(si.reference_agent(length=5))).save("explanation.html").name
        'explanation.html'
    """
    found = probe_result(explanation, "sortinterp.explain(model)", Explanation)
    page = ExplanationPage(found, title)
    if found.method == "lines":
        add_program(page, found, sequence)
    elif found.method == "subspaces":
        add_algorithms(page, found)
        if found.heads is not None:
            add_lines_and_heads(page, found, sequence)
    else:
        _add_descriptions(page, found)
    return page


def _add_descriptions(page: Page, found: Explanation) -> None:
    page.paragraph(" ".join(found.sentences))
    terms = "Agreement is the share of held-out inputs on which a description gives the model's own output."
    page.view(ladder(found), terms + " Its baseline is that of a random correct move.")
    if found.nearest in found.sources:
        page.section("The program" if found.nearest == found.best else "The nearest short program")
        page.code(found.source(found.nearest))
    page.section("Every description")
    caption = (
        "Numbers are those fitted to the agent. Accuracy and the share of inputs that end sorted are the description's "
        "own. Visited agreement is measured on the states that the agent passes through as it plays."
    )
    table = found.ladder.drop(columns=["agreement_null", "agent_sorted_share", "visited_agreement_null"])
    page.table(table, caption, formats=dict.fromkeys(map(str, table.select_dtypes(float)), ".1%"))
    if found.failures is not None and len(found.failures):
        caption = f"The first of the {len(found.failures):,} inputs on which they differ."
        page.section("Where it fails").table(_readable_failures(found).head(_SHOWN_FAILURES), caption)
    if not voting.votes_obstacle(found.model) and found.model.task.n_actions <= _MOST_PANELS:
        page.section("The votes")
        caption = "The agent exactly: each item votes by its token and its position, and the greatest sum is the move."
        page.view(votes(found.model), f"{caption} vote_order is the share of token pairs that the votes rank in order.")


def _readable_failures(found: Explanation) -> pd.DataFrame:
    table = pd.DataFrame(found.failures)
    names = np.array(found.model.task.move_names)
    return pd.DataFrame(
        {
            "Input": [" ".join(map(str, sequence)) for sequence in table.sequence],
            "The agent's move": names[table.action],
            "The program's": names[table.described_action],
            "Its place among the agent's choices": table.described_rank.to_numpy(),
            "Both are correct": (table.correct & table.described_correct).to_numpy(),
        }
    )
