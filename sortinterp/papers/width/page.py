"""The width study's report."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from sortinterp import views
from sortinterp.models.loading import open_model
from sortinterp.papers.page import add_agent, best_agent, study_page
from sortinterp.papers.study import Reproduction
from sortinterp.papers.width import figures
from sortinterp.papers.width.claims import ACCURACY, TOP_K, Agents
from sortinterp.papers.width.design import ACCURATE, HEADLINE
from sortinterp.probes.tables import share_text
from sortinterp.studies.statistics import Estimate
from sortinterp.sweeps.summaries import cell_means
from sortinterp.views.core.pages import Page
from sortinterp.views.core.view import View
from sortinterp.views.runs.sweeps import compact

_PAPER = "Higher Embedding Dimension Creates a Stronger World Model for a Simple Sorting Task"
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


def page(done: Reproduction) -> Page:
    runs = done.results
    introduction = (
        f"This run trained {len(runs)} one-layer attention-only transformers with PPO to sort by adjacent swaps, to "
        f"test “{_PAPER}” (Bhalla, Fan, Chen and Yu). The paper makes two observations: the last row of attention "
        "encodes the order of the tokens, and the agent swaps where that row has its largest gap. Every score is over "
        "all the unsorted inputs. Accurate means right on 99% of them or more, and wide a width above 16."
    )
    report = study_page(done, "Does width build a better world model?", introduction)
    _add_observations(report, runs)
    _add_single_agents(report, done)
    _add_causes_and_failures(report, runs)
    report.section("Every cell")
    report.table(cell_means(runs, HEADLINE), "Means over seeds", formats=dict.fromkeys(HEADLINE, share_text))
    return report


def _add_observations(report: Page, runs: pd.DataFrame) -> None:
    agents = Agents(runs)
    caption = (
        "A swap is right if its pair is out of order. Short runs have 1M steps at length 6 and 2M at length 8, and "
        "long runs 10M. The figures on attention pool the two."
    )
    report.section("Accuracy").view(figures.accuracy(runs), caption)
    report.table(_accuracy_table(agents), "Table 1. Mean accuracy over all widths").view(figures.perfect_share(runs))

    report.section("Observation 1: order")
    caption = (
        "Order is the share of pairs that attention ranks as their tokens do, or as their reverse if that is more."
    )
    report.view(figures.order(runs), caption).view(figures.reversed_share(runs))

    report.section("Observation 2: the largest gap").paragraph(
        "If attention is ordered, every correct swap sits at a large gap. So the null here is a correct swap chosen "
        "at random, and the observation says something only above it. The paper gives no null."
    )
    report.view(figures.top_k(runs)).table(_top_k_table(agents), "Table 2. Accurate agents of all widths")
    report.view(figures.top_k_above_null(runs)).view(figures.top1_against_order(runs))


def _in_words(estimate: Estimate) -> str | None:
    interval = f" ({estimate.low:.1%} to {estimate.high:.1%})" if estimate.has_interval else ""
    return f"{estimate.value:.1%}{interval}" if estimate.count else None


def _accuracy_table(agents: Agents) -> pd.DataFrame:
    rows = []
    for (length, steps), paper in ACCURACY.items():
        ours = agents.mean(agents.runs.accuracy, agents.of_length[length] & (agents.runs.steps == steps))
        rows.append((length, compact(steps), f"{paper:.1%}", _in_words(ours), ours.count))
    return pd.DataFrame(rows, columns=["Length", "Steps", "Paper", "Ours (95% interval)", "Agents"])


def _top_k_table(agents: Agents) -> pd.DataFrame:
    rows = []
    for (length, score), paper in TOP_K.items():
        group = agents.of_length[length] & agents.accurate
        ours, null = (agents.mean(agents.runs[name], group) for name in (score, f"{score}_null"))
        rows.append((length, f"Top-{score[-1]}", f"{paper:.1%}", _in_words(ours), _in_words(null), ours.count))
    return pd.DataFrame(rows, columns=["Length", "Score", "Paper", "Ours (95% interval)", "Null", "Agents"])


def _described(row: Any) -> str:
    return (
        f"length {row.length}, width {row.d_model}, {compact(row.steps)} steps, seed {row.seed}: "
        f"accuracy {share_text(row.accuracy)}, order {row.order:.2f}"
    )


def _numbered(number: int | str, figure: Any) -> View:
    return figure.update_layout(title_text=f"Figure {number}. {figure.layout.title.text}")


def _add_single_agents(report: Page, done: Reproduction) -> None:
    runs = done.results[done.results.length == done.results.length.min()]
    best, worst = best_agent(runs), runs.loc[runs.accuracy.idxmin()]
    others = runs[runs.accuracy >= ACCURATE].drop(best.name, errors="ignore")
    agent = open_model(done.folder / best.path)

    report.section("Single agents").paragraph(f"The best-ordered of the most accurate agents has {_described(best)}.")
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
        "positions, and an agent that is given the attention row of another input makes that input's swap."
    )
    null = "accuracy_null", "Null: a random swap"
    report.view(figures.alterations(runs, "Keeping one path of QK or of OV", _PATHS, null))
    report.view(figures.alterations(runs, "Replacing the last row of attention", _ROWS, null))
    report.section("Failures").paragraph(
        "Each right swap removes exactly one inversion, so greed alone cannot trap an agent. An agent fails to sort "
        "only where its wrong swaps close a loop."
    )
    report.view(figures.failure_modes(runs))
