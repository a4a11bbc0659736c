"""The width study's report."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from sortinterp import views
from sortinterp.models.loading import open_model
from sortinterp.papers.page import add_agent, add_claims, add_provenance, best_agent, opening
from sortinterp.papers.study import Reproduction
from sortinterp.papers.width import figures
from sortinterp.papers.width.claims import ACCURACY, TOP_K, Agents
from sortinterp.papers.width.design import ACCURATE, HEADLINE, WIDE_ABOVE
from sortinterp.result import number
from sortinterp.studies.statistics import PLATEAU_FROM, Estimate
from sortinterp.sweeps.summaries import cell_means
from sortinterp.views.core.pages import Page
from sortinterp.views.core.view import View
from sortinterp.views.runs.sweeps import compact

_PAPER = "Higher Embedding Dimension Creates a Stronger World Model for a Simple Sorting Task"
LITTLE_ORDER = 0.65
_PATHS = {
    "accuracy_ov_position_only": "Values see only positions",
    "accuracy_qk_token_only": "Keys see only tokens",
    "accuracy_ov_token_only": "Values see only tokens",
    "accuracy_qk_position_only": "Keys see only positions",
}
_ROWS = {
    "donor_accuracy": "Another input's row: right for that input",
    "accuracy_ideal_row": "The row, put in token order",
    "accuracy_transplant": "Another input's row: right for this input",
    "accuracy_shuffled_row": "The row, shuffled",
}


_TERMS = (
    "Accuracy is the share of the unsorted inputs on which an agent swaps a pair that is out of order, and a perfect "
    "agent has 100%. Top-2 counts the swaps at either of the two largest gaps. Wide means a width above "
    f"{WIDE_ABOVE}, and narrow any other. A plateau is the mean over widths of {PLATEAU_FROM} and more. A cell is one "
    "length, number of steps and width. A claim that names no number of steps pools short runs (1M steps at length 6, "
    "2M at length 8) with long ones (10M)."
)


def page(done: Reproduction) -> Page:
    """The width study's report, with the paper's eight figures and two tables."""
    runs = done.results
    caption = (
        "A baseline is what a score is without the effect that it measures. Order's is above one half, since either "
        "direction counts. Order sees attention alone: an agent may hold the order in its values instead."
    )
    report = opening(done, "Does width build a better world model?", _answer(runs), figures.order(runs), caption)
    add_claims(report, done, _TERMS)
    _add_observations(report, runs)
    _add_single_agents(report, done)
    _add_causes_and_failures(report, runs)
    report.section("Every cell")
    report.table(cell_means(runs, HEADLINE), "Means over seeds", formats=dict.fromkeys(HEADLINE, number))
    return add_provenance(report, done)


def _answer(runs: pd.DataFrame) -> list[str]:
    """Whether each of the paper's observations is clearer in wide accurate agents than in middling ones."""
    agents, rises, words = Agents(runs), [], {}
    for score in ("order", "top1"):
        changes = []
        for length in sorted(runs.length.unique()):
            group = agents.accurate & agents.of_length[length]
            middle, wide = group & runs.d_model.between(6, WIDE_ABOVE), group & agents.plateau
            gain = agents.gain(runs[score], wide, middle)
            rises.append(gain.is_positive)
            changes.append(f"{_change(runs[score][middle].mean(), runs[score][wide].mean(), gain)} at length {length}")
        words[score] = ", and ".join(changes)
    verdict = "In part." if any(rises) else "This run does not show it."
    if all(rises):
        verdict = "Yes, by both measures of attention."
    return [
        f"{verdict} {_accuracy_change(agents)} Among accurate agents, as width grows, the share of pairs of items that "
        f"attention ranks in order {words['order']}. The share of swaps made at attention's largest gap "
        f"{words['top1']}.",
        f"“{_PAPER}” (Bhalla, Fan, Chen and Yu) takes the last two as signs of a world model, and says that both "
        f"rise with width (d_model). This run trained {len(runs)} agents: one-layer transformers that learn from "
        "reward to sort by swapping neighbours. Order is the share of pairs of items that the last row of attention "
        "ranks by size, rising or falling. A gap is the step between two neighbours' weights in that row, against its "
        "direction, and top-1 is the share of swaps made at the largest one. Both are compared between accurate "
        f"agents, those right on {ACCURATE:.0%} of inputs or more, of widths 6 to {WIDE_ABOVE} and of {PLATEAU_FROM} "
        "and more.",
    ]


def _accuracy_change(agents: Agents) -> str:
    runs, changes = agents.runs, []
    least, most = runs.d_model.min(), runs.d_model.max()
    for length in sorted(runs.length.unique()):
        narrowest, widest = (agents.of_length[length] & (runs.d_model == width) for width in (least, most))
        gain = agents.gain(runs.accuracy, widest, narrowest)
        change = _change(runs.accuracy[narrowest].mean(), runs.accuracy[widest].mean(), gain)
        changes.append(f"{change} at length {length}")
    return f"From width (d_model) {least} to {most}, accuracy {', and '.join(changes)}."


def _change(before: float, after: float, gain: Estimate) -> str:
    """A rise or a fall only where the 95% interval of the difference excludes zero."""
    if not gain.has_interval:
        return "cannot be compared"
    if gain.low <= 0 <= gain.high:
        return f"shows no clear change ({before:.0%} and {after:.0%})"
    return f"{'rises' if gain.is_positive else 'falls'} from {before:.0%} to {after:.0%}"


def _add_observations(report: Page, runs: pd.DataFrame) -> None:
    agents = Agents(runs)
    report.section("Accuracy").view(figures.accuracy(runs))
    report.table(_accuracy_table(agents), "Table 1. Mean accuracy over all widths").view(figures.perfect_share(runs))

    report.section("Observation 1: order").paragraph(
        "Figure 2, at the top, shows order. Attention may rise or fall with the item, and either serves."
    )
    report.view(figures.reversed_share(runs))
    if "vote_order" in runs and runs.vote_order.notna().all():  # a table that an earlier release wrote lacks it
        report.paragraph(_order_in_votes(runs[agents.accurate])).view(figures.vote_order(runs))

    report.section("Observation 2: the largest gap").paragraph(
        "If attention is ordered, every correct swap sits at one of the larger gaps. So the baseline here is a correct "
        "swap chosen at random, and the observation says something only above it. The paper gives no baseline."
    )
    report.view(figures.top_k(runs))
    report.table(_top_k_table(agents), "Table 2. Accurate agents, pooled over widths and numbers of steps")
    caption = "The baseline also rises with order, so the slope does not show that agents use the largest gap more."
    rising = agents.top1_against_order("top1_null").slope.is_positive
    report.view(figures.top_k_above_null(runs)).view(figures.top1_against_order(runs), caption if rising else "")


def _order_in_votes(accurate: pd.DataFrame) -> str:
    words = (
        "Little order in attention does not show that an agent sorts without an order. Each item votes for each swap, "
        "through attention and values together, and vote_order is the share of token pairs that those votes rank in "
        "order."
    )
    if len(unordered := accurate[accurate.order < LITTLE_ORDER]):
        words += (
            f" Of the {len(accurate)} accurate agents, {len(unordered)} had an order under {LITTLE_ORDER:.0%}. "
            f"Their vote_order runs from {unordered.vote_order.min():.0%} to {unordered.vote_order.max():.0%}, against "
            f"{unordered.vote_order_null.mean():.0%} for untrained agents."
        )
    return words


def _accuracy_table(agents: Agents) -> pd.DataFrame:
    rows = []
    for (length, steps), paper in ACCURACY.items():
        ours = agents.mean(agents.runs.accuracy, agents.of_length[length] & (agents.runs.steps == steps))
        rows.append((length, compact(steps), f"{paper:.1%}", ours.text(".1%"), ours.count))
    return pd.DataFrame(rows, columns=["Length", "Steps", "Paper", "Ours (95% interval)", "Agents"]).query("Agents > 0")


def _top_k_table(agents: Agents) -> pd.DataFrame:
    rows = []
    for (length, score), paper in TOP_K.items():
        group = agents.of_length[length] & agents.accurate
        ours, null = (agents.mean(agents.runs[name], group) for name in (score, f"{score}_null"))
        rows.append((length, f"Top-{score[-1]}", f"{paper:.1%}", ours.text(".1%"), null.text(".1%"), ours.count))
    columns = ["Length", "Score", "Paper", "Ours (95% interval)", "Baseline", "Agents"]
    return pd.DataFrame(rows, columns=columns).query("Agents > 0")


def _described(row: Any) -> str:
    return (
        f"length {row.length}, width {row.d_model}, {compact(row.steps)} steps, seed {row.seed}: "
        f"accuracy {number(row.accuracy)}, order {row.order:.2f}"
    )


def _numbered(label: int | str, figure: Any) -> View:
    return figure.update_layout(title_text=f"Figure {label}. {figure.layout.title.text}")


def _add_single_agents(report: Page, done: Reproduction) -> None:
    runs = done.results[done.results.length == done.results.length.min()]
    best, worst = best_agent(runs), runs.loc[runs.accuracy.idxmin()]
    others = runs[runs.accuracy >= ACCURATE].drop(best.name, errors="ignore")
    agent = open_model(done.folder / best.path)

    report.section("Single agents").paragraph(
        f"Of the most accurate agents, the one with the best-ordered attention has {_described(best)}."
    )
    report.view(_numbered(5, views.attention_matrix(agent)), "The best-ordered agent, on the sorted input.")
    report.view(_numbered(6, views.attention_by_token(agent)), "The best-ordered agent.")
    if len(others):
        drawn = others.iloc[np.random.default_rng(0).integers(len(others))]
        figure = views.attention_by_token(open_model(done.folder / drawn.path))
        report.view(_numbered(7, figure), f"An accurate agent drawn at random; {_described(drawn)}.")
    report.view(_numbered("8a", views.training_curve(agent, "value_loss")), "The best-ordered agent.")
    figure = views.training_curve(open_model(done.folder / worst.path), "value_loss")
    report.view(_numbered("8b", figure), f"The least accurate agent; {_described(worst)}.")
    add_agent(report.section("Inside the best-ordered agent"), agent)


def _add_causes_and_failures(report: Page, runs: pd.DataFrame) -> None:
    report.section("Causal tests").paragraph(
        "The paper's evidence is correlation. If its account is right, keys need only tokens and values only "
        "positions, and an agent that is given the attention row of another input makes that input's swap. QK is "
        "the table of attention scores, and OV that of what each attended position adds to each swap's logit."
    )
    null = "accuracy_null", "Baseline: a random swap"
    report.view(figures.alterations(runs, "Keeping one path of QK or of OV", _PATHS, null))
    report.view(figures.alterations(runs, "Replacing the last row of attention", _ROWS, null))
    report.section("Failures").paragraph(
        "Each right swap removes exactly one inversion, a pair of items in the wrong order, so greed alone cannot trap "
        "an agent. An agent fails to sort only where its wrong swaps close a loop."
    )
    report.view(figures.failure_modes(runs))
