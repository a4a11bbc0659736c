"""The extensions study's report. Its prose says what was done; every answer comes from the answers table."""

from __future__ import annotations

import pandas as pd

import sortinterp as si
from sortinterp.models.loading import open_model
from sortinterp.papers.cells import accurate, where
from sortinterp.papers.extensions import design
from sortinterp.papers.extensions.claims import RANKS
from sortinterp.papers.extensions.design import LENGTH, RATE, WIDTH, recipe_agents
from sortinterp.papers.extensions.figures import SCORES, WIDTH_AXIS, two_widths, width_and_length
from sortinterp.papers.extensions.measures import SAMPLES
from sortinterp.papers.figures import dots, lines
from sortinterp.papers.page import add_all_answers, add_answers, add_provenance, in_sentences, opening
from sortinterp.papers.study import Reproduction
from sortinterp.result import number
from sortinterp.studies import answers, statistics
from sortinterp.views.core.pages import Page
from sortinterp.views.runs.sweeps import compact

_CAUSES = {
    "accuracy_qk_token_only": "Accuracy, keys see only tokens",
    "accuracy_ov_position_only": "Accuracy, values only positions",
    "donor_accuracy": "Follows a transplanted row",
}


# The first question of each topic, as a statement.
_STATEMENTS = {
    "lengths": "attention is still ordered on longer sequences",
    "imitation": "imitation gives the same circuit as reward",
    "heads": "heads specialise",
    "layers": "a second layer leaves the mechanism as it is",
    "compression": "pruning and rounding the weights cost accuracy before they cost the order in attention",
    "width": "width helps at the paper's settings",
}
_TERMS = (
    "Accuracy is the share of inputs on which an agent swaps a pair that is out of order, and accurate means 99% or "
    "more. Up to length 9 the inputs are all the unsorted ones; beyond, they are 100,000 uniform samples, which cannot "
    "show that an agent is perfect. Order is the share of pairs of items that the last row of attention ranks by size, "
    "rising or falling; it does not see an order that is held in the values. A gap is the step between two "
    "neighbours' weights in that row, against its direction, and top-1 is the share of swaps at the largest. "
    "Width is d_model, and d_head is the width of a head. A baseline is "
    "what a score is without the effect that it measures."
)


def page(done: Reproduction) -> Page:
    """The extensions study's report."""
    asked = done.tables["answers"].drop_duplicates("question")
    answered = asked[asked.answer != answers.NOT_TESTED]
    several_lengths = recipe_agents(done.results).length.nunique() > 1
    figure, caption = width_and_length(done) if several_lengths else two_widths(done)
    report = opening(done, "What holds beyond the width paper?", [*_answer(done, answered), _TERMS], figure, caption)
    add_all_answers(report, done)
    _recipe(report, done)
    _lengths(report, done)
    _imitation(report, done)
    _heads(report, done)
    _compression(report, done)
    _width(report, done, main_figure_shown=not several_lengths)
    return add_provenance(report, done)


def _answer(done: Reproduction, answered: pd.DataFrame) -> list[str]:
    """The first answer on each topic, and what the study is."""
    taught = len(where(done.tables["teachers"], teacher="imitation"))
    asked = done.tables["answers"].question.nunique()
    return [
        in_sentences(done, _STATEMENTS),
        "“Higher Embedding Dimension Creates a Stronger World Model for a Simple Sorting Task” trains agents to sort "
        "by swapping neighbours, and stops at length 8, one layer and one head. This run tests "
        f"{'all' if len(answered) == asked else len(answered)} of our {asked} questions on what it left open, with "
        f"{len(done.results)} agents trained from reward, by PPO, and {taught} by imitation of the right swaps.",
    ]


def _with_causal_nulls(agents: pd.DataFrame) -> pd.DataFrame:
    return agents.assign(**{f"{name}_null": agents.accuracy_null for name in _CAUSES if f"{name}_null" not in agents})


def _counted(flags: pd.Series) -> str:
    share = statistics.share(flags)
    return f"{flags.sum()} of {len(flags)} ({share.low:.0%} to {share.high:.0%})"


def _recipe(report: Page, done: Reproduction) -> None:
    rows = [
        {
            "Length": length,
            "Steps": compact(design.recipe(length)["steps"]),
            "Inputs": f"{cell.n_inputs.max():,} ({'all' if cell.exhaustive.all() else 'sampled'})",
            "No error on them": _counted(cell.wrong == 0),
            "Above 99.9%": _counted(cell.accuracy > 0.999),
            "Error found by search": f"{cell.refuted.sum():.0f} of {len(cell)}",
            "Lowest accuracy": number(cell.accuracy.min()),
            "Lowest share sorted": number(cell.sorted_share.min()),
        }
        for length in design.LENGTHS
        if len(cell := where(recipe_agents(done.results), length=length, d_model=WIDTH))
    ]
    settings = ", ".join(f"{name}={value!r}" for name, value in design.recipe(LENGTH).items() if name != "steps")
    report.section("The recipe").paragraph(
        f"PPO with {settings}. These seeds played no part in choosing it. The search climbs towards inputs on which "
        "the agent is wrong. It can find errors that samples miss, but finding none proves nothing."
    )
    report.table(pd.DataFrame(rows), f"Agents of width {WIDTH}, with Wilson's 95% interval for each share of seeds")
    repairs = done.tables["repairs"][["length", "seed", "proved", "order", "top1"]]
    names = {"length": "Length", "seed": "Seed", "proved": "Proved right on every input", **SCORES}
    caption = "The most accurate agent of each length, after repair. These count in no answer."
    report.table(repairs.rename(columns=names), caption)


def _lengths(report: Page, done: Reproduction) -> None:
    report.section("Longer sequences").paragraph(
        f"The observations are tested on the accurate agents of width {WIDTH}. The widths tried are "
        f"{', '.join(map(str, design.WIDTHS))}, and a seed that is accurate at none counts as "
        f"{2 * max(design.WIDTHS)}. The width needed is that of this recipe and these numbers of steps, and not the "
        "least that could hold a solution. A causal test alters attention: keys or values see only a part of the "
        "input, or the last row is transplanted from another input, whose right swaps then count."
    )
    add_answers(report, done, "lengths")
    agents = _with_causal_nulls(recipe_agents(done.results))
    cells = {f"length {length}": cell for length, cell in where(accurate(agents), d_model=WIDTH).groupby("length")}
    report.view(
        dots("Causal tests by length", cells, _CAUSES), f"Accurate agents of width {WIDTH}, on {SAMPLES:,} samples."
    )


def _imitation(report: Page, done: Reproduction) -> None:
    report.section("Imitation, and a second layer").paragraph(
        f"All these agents have length {LENGTH} and width {WIDTH}. Imitation raises the total probability of the right "
        "swaps, so it prefers none of them. Reward is PPO by the recipe. With two layers, order and top-1 are those of "
        "the better-ordered layer, and each causal test alters both."
    )
    add_answers(report, done, "imitation")
    add_answers(report, done, "layers")
    teachers = _with_causal_nulls(done.tables["teachers"])
    groups = {
        "reward": where(teachers, teacher="reward"),
        "imitation": where(teachers, teacher="imitation", n_layers=1),
        "imitation, 2 layers": where(teachers, n_layers=2),
    }
    shown = {name: group for name, group in groups.items() if len(group)}
    scores = {name: SCORES[name] for name in ("order", "top1")} | {"agreement": "Choices shared with reward"}
    report.view(dots("The mechanism, by teacher and depth", shown, scores | _CAUSES))


def _heads(report: Page, done: Reproduction) -> None:
    report.section("Heads").paragraph(
        f"These agents have length {LENGTH} and width {WIDTH}, and each head has that width too. A head is removed by "
        "putting its mean output in its place. Division is how many more choices change if the most needed head is "
        "removed for each swap, and not one head for all swaps: it is zero for copies, and for one head that does "
        "everything. Both orientations means that attention rises with the token in one head and falls in another. "
        "Heads differ by chance too, so the baseline is an agent joined from one-head agents that were trained apart."
    )
    add_answers(report, done, "heads")
    agents = done.results[done.results.n_heads > 1]
    if agents.empty:
        return
    scores = {
        "accuracy_best_alone": "Accuracy, best head alone",
        "accuracy_without_least": "Without the least needed",
        "division": "Division of the swaps",
    }
    report.view(dots("How heads share the work", {f"{n} heads": cell for n, cell in agents.groupby("n_heads")}, scores))
    for count, cell in agents.groupby("n_heads"):
        table = si.ablate_heads(open_model(done.folder / cell.path.iloc[0]), by_swap=True)
        report.view(si.views.ablate_heads(table), f"The first seed with {count} heads.")


def _compression(report: Page, done: Reproduction) -> None:
    report.section("Pruning and quantisation").paragraph(
        f"The accurate agents of length {LENGTH} were compressed matrix by matrix, with no retraining. Kept is the "
        "share of an agent's lead over the baseline that is left, averaged over the levels shown. The baseline is a "
        "random swap for accuracy, and untrained agents for order. At any level, a wide agent has more weights left."
    )
    add_answers(report, done, "compression")
    scores = {name: SCORES[name] for name in ("accuracy", "order")}
    pruned, rounded = (where(done.tables["compression"], method=method) for method in design.LEVELS)
    report.view(lines("Pruning", pruned, "level", "Share of weights set to zero", scores, "d_model", log_x=False))
    figure = lines("Quantisation", rounded, "level", "Bits", scores, "d_model", log_x=False)
    report.view(figure.update_xaxes(autorange="reversed"))


def _width(report: Page, done: Reproduction, *, main_figure_shown: bool) -> None:
    report.section("How width acts").paragraph(
        f"These agents have the paper's settings, length {design.SHAPE_LENGTH} and {compact(design.SHAPE_STEPS)} "
        "steps. The effect of d_model is averaged over the values of d_head, and the reverse. QK is the table of "
        "attention scores, and OV that of what each attended position adds to each swap's logit. "
        "Adam moves a weight by "
        "about the learning rate, so a table that sums over more weights may move faster; that is measured in "
        "one update of every 200. A rank is the exponential "
        "of the entropy of a centred table's singular values; its baseline is the same agent before training."
    )
    add_answers(report, done, "width")
    shapes = where(done.results, sweep="shapes")
    usual, square = where(shapes, learning_rate=RATE), shapes[shapes.d_model == shapes.d_head]
    if not main_figure_shown:
        report.view(*two_widths(done))
    if square.learning_rate.nunique() > 1:
        square = square.assign(rate=square.learning_rate / RATE)
        figure = lines("Width and learning rate apart", square, "rate", "Times the paper's rate", SCORES, "d_model")
        report.view(figure.update_xaxes(ticktext=["1/16", "1/4", "1", "4", "16"]))
    scores = RANKS | {"cosine": "OV against adjacent differences"}
    report.view(
        lines("The folded tables", usual, "d_model", WIDTH_AXIS, scores, "d_head"),
        "The last panel is a cosine, without its sign.",
    )
