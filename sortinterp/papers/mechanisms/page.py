"""The mechanisms study's report. Its prose says what was done; every answer comes from the answers table."""

from __future__ import annotations

from sortinterp.papers.cells import where
from sortinterp.papers.mechanisms import design, figures
from sortinterp.papers.mechanisms.design import PERFECT_CELL, PLATEAU_CELL, WIDTH
from sortinterp.papers.mechanisms.measures import SAMPLES
from sortinterp.papers.page import add_all_answers, add_answers, add_provenance, in_sentences, opening
from sortinterp.papers.study import Reproduction
from sortinterp.papers.width.design import WIDE_ABOVE
from sortinterp.views.core.pages import Page
from sortinterp.views.runs.sweeps import compact

# The first question of each topic, as a statement.
_STATEMENTS = {
    "width": "width only moves the order of the items into attention",
    "algorithms": "a short program describes most accurate agents that learn from the width paper's reward",
    "choices": "the share of perfect agents is the same whatever the width paper's unstated choices",
    "tasks": "its two observations survive any swaps, noise, hidden items and a second layer",
    "growth": "an agent's mechanism carries over to longer sequences",
    "sorters": "sorters of ten values that answer in one pass count them",
    "development": "counting appears as soon as such a sorter sorts",
    "generating": "sorters that generate their answer from distinct items run the successor program",
    "gaps": "small gaps in training turn a split of the values between two heads into copy suppression",
}
_SWEPT_SORTERS = ("sorters", "generating")
_TERMS = (
    "An agent sorts by swaps, and its accuracy is the share of inputs on which its swap brings the sequence nearer to "
    "sorted; accurate means 99% or more. Order in attention is the share of pairs of items that the last row of "
    "attention ranks by size. A one-layer agent is exactly a table of votes, which each item casts from its position "
    "for each swap. Order in the votes is the same share for that table's leading component, so it also sees an "
    f"order that is held in the values. Wide means a d_model above {WIDE_ABOVE}. A baseline is what a score is without "
    "the effect that it measures."
)


def page(done: Reproduction) -> Page:
    """The mechanisms study's report."""
    what = (
        "“Higher Embedding Dimension Creates a Stronger World Model for a Simple Sorting Task” observes that an "
        "agent's attention holds the order of the items, and that it swaps at the largest gap in that attention. "
        "“Interpreting Transformers on a Sorting Task” compares a sorter, which outputs the whole sorted sequence, "
        "with one compiled from a program. This study asks what such models compute. Its sweeps hold "
        f"{len(done.results)} agents and {sum(len(done.tables.get(name, ())) for name in _SWEPT_SORTERS)} sorters."
    )
    answer = [in_sentences(done, _STATEMENTS), what, _TERMS]
    caption = "Agents trained with the width paper's settings."
    report = opening(done, "What do sorting transformers learn?", answer, figures.orders_by_width(done.tables), caption)
    add_all_answers(report, done)
    for section in (_width, _algorithms, _choices, _tasks, _growth, _sorters):
        section(report, done)
    if "generating" in done.tables:  # a folder that version 0.1.0 wrote has neither of these
        _generating(report, done)
        _gaps(report, done)
    return add_provenance(report, done)


def _width(report: Page, done: Reproduction) -> None:
    report.section("Width").paragraph(
        "If width built the model of the order, wide agents would hold more order in their votes than narrow ones. If "
        "it only moved the order into attention, attention would gain and the votes would not. Both are asked of "
        "accurate agents, since any agent that sorts must hold the order somewhere. Half of the accuracy is the first "
        "snapshot at which an agent has come halfway from a random swap's accuracy to 100%."
    )
    add_answers(report, done, "width")
    report.view(figures.orders_over_training(done.tables))


def _algorithms(report: Page, done: Reproduction) -> None:
    report.section("The agents' algorithms").paragraph(
        "Each accurate agent is set against a ladder of programs. A named rule, such as “greatest left item”, picks "
        "one of the correct swaps and has no fitted number. The next four rungs hold more and more numbers, fitted to "
        "the agent's choices. Those five are the short descriptions; the votes are exact, but not short. Agreement is "
        "the share of held-out inputs on which a program makes the agent's move, and its baseline is a random correct "
        "swap. A description fits if it agrees on 90%, and sorts within five points of the agent's share of inputs."
    ).paragraph(
        "The sparse reward is the width paper's. The shaped reward, of the recipe for long sequences, pays for each "
        f"right swap, and imitation raises the total probability of the right swaps. Those two are at width {WIDTH}."
    )
    add_answers(report, done, "algorithms")
    report.view(figures.rungs(done.tables))
    report.table(figures.rules_table(done.tables), "Agreement with the agents' moves, and 95% intervals")


def _choices(report: Page, done: Reproduction) -> None:
    widths = " and ".join(map(str, PERFECT_CELL["d_model"]))
    report.section("What the width paper leaves unsaid").paragraph(
        "The paper finds 37.4% of wide agents perfect at length 8, and that order levels off near width 30. It does "
        "not give its initial weights, norm, critic, schedule or episode limit. Here each is changed alone. Agents of "
        f"length 8 have widths {widths} and train for {compact(PERFECT_CELL['steps'])} steps, between the paper's two "
        f"budgets. Order is that of accurate agents of length {PLATEAU_CELL['length']} after "
        f"{compact(PLATEAU_CELL['steps'])} steps. Choices may interact, so the paper's own may lie outside this range. "
        "A choice that leaves too few agents accurate has no order to test, and so leaves that question untested."
    )
    add_answers(report, done, "choices")
    mask = done.tables["mask"]
    report.paragraph(
        "The mask needs no training run: a one-layer agent is read at its last position, which sees every item either "
        f"way. Without the mask, logits there moved by at most {mask.last_change.max():.1g}, and at the first position "
        f"by up to {mask.first_change.max():.3g}."
    )
    if len(where(done.results, sweep="choice")):
        report.table(figures.choices_table(done.tables), "Every choice that was tried, with 95% intervals")


def _tasks(report: Page, done: Reproduction) -> None:
    report.section("Other tasks, and two layers").paragraph(
        f"These agents have length 6 and width {WIDTH}, and are trained by the shaped reward for "
        f"{compact(design.TASK_STEPS)} steps. With any swaps, two items at any distance may change places. With "
        "noise, each position shows a random item one time in ten, and with hidden items, a blank. Top-1 is the share "
        "of swaps at the largest gap in attention. With two layers, the better-ordered layer is scored. The findings "
        "leave out any agent that has not come halfway from a random move's accuracy to the best possible."
    )
    add_answers(report, done, "tasks")
    report.view(figures.tasks(done.tables), "All agents. One with two layers has no table of votes.")


def _growth(report: Page, done: Reproduction) -> None:
    report.section("Longer sequences").paragraph(
        f"An agent is trained at length {design.SHORT} for {compact(design.STEPS_BEFORE_GROWING)} steps, and grown to "
        f"length {design.LONG} by interpolating its embeddings. It is scored at once, and after training on. Its steps "
        "at both lengths count towards its cost, though the short ones take less time. Each score is over "
        f"{SAMPLES:,} inputs. Uniform inputs are far from sorted, so nearly sorted ones are scored too."
    )
    add_answers(report, done, "growth")
    report.view(figures.growth(done.tables))


def _sorters(report: Page, done: Reproduction) -> None:
    report.section("Sorters that answer in one pass").paragraph(
        "Every right algorithm gives the same output, so they are told apart by interchanges. A subspace of the "
        "residual stream is replaced by that of another input, and the algorithm predicts the output. To count is to "
        "hold how often each value occurs. To rank, as the compiled sort does, is to hold each item's place in the "
        "answer. An algorithm fits if it predicts 90% of "
        "interchanges before the last stage; for counting, the counts must also explain the subspace better than the "
        "items or the answer do. The search can miss a subspace, so a failure is weaker evidence than a fit."
    ).paragraph(
        f"These sorters have {design.SORTER['n_layers']} layers and sort {design.SORTER['length']} items, so they are "
        "smaller than the paper's. They have one head, or two for 100 values, where nine inputs in ten have no "
        f"repeats. Those with under {design.SORTS_WELL:.0%} of answers right are not tested."
    )
    add_answers(report, done, "sorters")
    report.table(
        figures.sorters_table(done.tables),
        "How many sorters each algorithm fits, and the share of interchanges that it predicts",
    )
    report.paragraph(
        "The local learning coefficient, or LLC, estimates how many dimensions of the weights matter near a model's "
        "own. Before the loss has settled it is too low, so read its early values with care. The stages of "
        "training are a factor of two or more apart, so a smaller delay would not show. An interchange is right only "
        "if the new answer is, so counting could hardly show before sorting."
    )
    add_answers(report, done, "development")
    if len(done.tables["development"]):
        report.view(figures.development(done.tables))


def _generating(report: Page, done: Reproduction) -> None:
    report.section("Sorters that generate their answer").paragraph(
        "These are the sorters of ten values, made to output one item at a time. The decompiler looks for a program "
        "that their attention follows. The successor program outputs the least item above the last output. As a test "
        "that needs no decompiler, each sorter is also shown another item as its second output: it follows that change "
        "if it gives the least item above the one shown. The baseline is the same sorter, given other items."
    )
    add_answers(report, done, "generating")
    if len(done.tables["generating"]):
        report.table(figures.programs_table(done.tables), "The programs found, with 95% intervals")


def _gaps(report: Page, done: Reproduction) -> None:
    report.section("The gaps between the items in training").paragraph(
        "“Structure Development in List-Sorting Transformers” reports that the heads of a one-layer sorter split the "
        "values between them, or that one suppresses what another copies, depending on the gaps in the training data. "
        f"These sorters have two heads, and generate {design.GAP_TASK['length']} distinct items of "
        f"{design.GAP_TASK['vocab']} values. Small gaps, or clustered inputs, come from a window of "
        f"{design.WINDOWS[design.SMALL_GAPS][0]} values, and mixed gaps from windows of every width. A gap of "
        f"{design.WIDE_GAP} or more is wide. Each proof has {design.PROOF_SECONDS} seconds on one core."
    )
    add_answers(report, done, "gaps")
    if len(done.tables["gaps"]):
        report.table(figures.gaps_table(done.tables), "Means over the tested sorters, with 95% intervals")
