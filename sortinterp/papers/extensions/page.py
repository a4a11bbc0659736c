"""The extensions study's report. Its prose says what was done; every answer comes from the answers table."""

from __future__ import annotations

import pandas as pd

from sortinterp import views
from sortinterp.models.loading import open_model
from sortinterp.papers.extensions import design
from sortinterp.papers.extensions.claims import RANKS
from sortinterp.papers.extensions.design import LENGTH, RATE, WIDTH, recipe_agents, where
from sortinterp.papers.extensions.figures import dots, lines
from sortinterp.papers.extensions.measures import SAMPLES
from sortinterp.papers.page import study_page
from sortinterp.papers.study import Reproduction
from sortinterp.probes.heads import ablate_heads
from sortinterp.probes.tables import share_text
from sortinterp.studies import answers, statistics
from sortinterp.views.core.pages import Page, Tone
from sortinterp.views.runs.sweeps import compact

_TONES: dict[str, Tone] = {
    answers.YES: "good",
    answers.PARTLY: "mixed",
    answers.NO: "bad",
    answers.UNCLEAR: "neutral",
    answers.NOT_TESTED: "neutral",
}
_SCORES = {"accuracy": "Accuracy", "order": "Order", "top1": "Swaps at the largest gap"}
_CAUSES = {
    "accuracy_qk_token_only": "Accuracy, keys see only tokens",
    "accuracy_ov_position_only": "Accuracy, values only positions",
    "donor_accuracy": "Follows a transplanted row",
}
_WIDTH_AXIS = "Width (d_model)"


def page(done: Reproduction) -> Page:
    taught = len(where(done.tables["teachers"], teacher="imitation"))
    introduction = (
        "“Higher Embedding Dimension Creates a Stronger World Model for a Simple Sorting Task” stops at length 8, with "
        "one layer and one head. It observes that the last row of attention encodes the order of the tokens, and that "
        f"the agent swaps at that row's largest gap. This run asks what it left open, with {len(done.results)} agents "
        f"trained by PPO alone and {taught} by imitation. Accurate means right on 99% of the inputs "
        "or more. Up to length 9 those are all the unsorted inputs; beyond, they are 100,000 uniform samples, which "
        "cannot show that an agent is perfect."
    )
    report = study_page(done, "Beyond the width paper", introduction).section("The answers")
    asked = done.tables["answers"].drop_duplicates("question")[["question", "answer"]]
    report.table(asked.rename(columns=str.capitalize), tones=_TONES).paragraph(answers.RULE)
    for add_section in (_recipe, _lengths, _imitation, _heads, _compression, _width):
        add_section(report, done)
    return report


def _add_answers(report: Page, done: Reproduction, topic: str) -> None:
    for question, findings in where(done.tables["answers"], topic=topic).groupby("question", sort=False):
        tested = findings[findings.verdict != answers.NOT_TESTED]
        caption = f"{question} {findings.answer.iloc[0]}."
        report.note(caption)
        if len(tested):
            report.table(answers.readable(tested))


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
            "Lowest accuracy": share_text(cell.accuracy.min()),
            "Lowest share sorted": share_text(cell.sorted_share.min()),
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
    names = {"length": "Length", "seed": "Seed", "proved": "Proved right on every input", **_SCORES}
    caption = "The most accurate agent of each length, after repair. These count in no answer."
    report.table(repairs.rename(columns=names), caption)


def _lengths(report: Page, done: Reproduction) -> None:
    report.section("Longer sequences").paragraph(
        f"The observations are tested on the accurate agents of width {WIDTH}. The widths tried are "
        f"{', '.join(map(str, design.WIDTHS))}, and a seed that is accurate at none counts as "
        f"{2 * max(design.WIDTHS)}. The width needed is that of this recipe and these numbers of steps, and not the "
        "least that could hold a solution."
    )
    _add_answers(report, done, "lengths")
    agents = _with_causal_nulls(recipe_agents(done.results))
    report.view(
        lines("Width and length", agents, "d_model", _WIDTH_AXIS, _SCORES, "length"), "All agents, accurate or not."
    )
    cells = {
        f"length {length}": cell for length, cell in where(design.accurate(agents), d_model=WIDTH).groupby("length")
    }
    report.view(
        dots("Causal tests by length", cells, _CAUSES), f"Accurate agents of width {WIDTH}, on {SAMPLES:,} samples."
    )


def _imitation(report: Page, done: Reproduction) -> None:
    report.section("Imitation, and a second layer").paragraph(
        f"All these agents have length {LENGTH} and width {WIDTH}. Imitation raises the total probability of the right "
        "swaps, so it prefers none of them. Reward is PPO by the recipe. With two layers, order and top-1 are those of "
        "the better-ordered layer, and each causal test alters both."
    )
    _add_answers(report, done, "imitation")
    _add_answers(report, done, "layers")
    teachers = _with_causal_nulls(done.tables["teachers"])
    groups = {
        "reward": where(teachers, teacher="reward"),
        "imitation": where(teachers, teacher="imitation", n_layers=1),
        "imitation, 2 layers": where(teachers, n_layers=2),
    }
    shown = {name: group for name, group in groups.items() if len(group)}
    scores = {name: _SCORES[name] for name in ("order", "top1")} | {"agreement": "Choices shared with reward"}
    report.view(dots("The mechanism, by teacher and depth", shown, scores | _CAUSES))


def _heads(report: Page, done: Reproduction) -> None:
    report.section("Heads").paragraph(
        f"These agents have length {LENGTH} and width {WIDTH}, and each head has that width too. A head is removed by "
        "putting its mean output in its place. Division is how many more choices change if the most needed head is "
        "removed for each swap, and not one head for all swaps: it is zero for copies, and for one head that does "
        "everything. Both orientations means that attention rises with the token in one head and falls in another. "
        "Heads differ by chance too, so the null is an agent joined from one-head agents that were trained apart."
    )
    _add_answers(report, done, "heads")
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
        table = ablate_heads(open_model(done.folder / cell.path.iloc[0]), by_swap=True)
        report.view(views.ablate_heads(table), f"The first seed with {count} heads.")


def _compression(report: Page, done: Reproduction) -> None:
    report.section("Pruning and quantisation").paragraph(
        f"The accurate agents of length {LENGTH} were compressed matrix by matrix, with no retraining. Kept is the "
        "share of an agent's lead over the null that is left, averaged over the levels shown. The null is a random "
        "swap for accuracy, and untrained agents for order. At any level, a wide agent has more weights left."
    )
    _add_answers(report, done, "compression")
    scores = {name: _SCORES[name] for name in ("accuracy", "order")}
    pruned, rounded = (where(done.tables["compression"], method=method) for method in design.LEVELS)
    report.view(lines("Pruning", pruned, "level", "Share of weights set to zero", scores, "d_model", log_x=False))
    figure = lines("Quantisation", rounded, "level", "Bits", scores, "d_model", log_x=False)
    report.view(figure.update_xaxes(autorange="reversed"))


def _width(report: Page, done: Reproduction) -> None:
    report.section("Why width helps").paragraph(
        f"These agents have the paper's settings, length {design.SHAPE_LENGTH} and {compact(design.SHAPE_STEPS)} "
        "steps. The effect of d_model is averaged over the values of d_head, and the reverse. Adam moves a weight by "
        "about the learning rate, so a table that sums over more weights may move faster; that is measured in "
        "one update of every 200. A rank is the exponential "
        "of the entropy of a centred table's singular values; its null is the same agent before training."
    )
    _add_answers(report, done, "width")
    shapes = where(done.results, sweep="shapes")
    usual, square = where(shapes, learning_rate=RATE), shapes[shapes.d_model == shapes.d_head]
    report.view(lines("d_model and d_head apart", usual, "d_model", _WIDTH_AXIS, _SCORES, "d_head"))
    if square.learning_rate.nunique() > 1:
        square = square.assign(rate=square.learning_rate / RATE)
        figure = lines("Width and learning rate apart", square, "rate", "Times the paper's rate", _SCORES, "d_model")
        report.view(figure.update_xaxes(ticktext=["1/16", "1/4", "1", "4", "16"]))
    scores = RANKS | {"cosine": "OV against adjacent differences"}
    report.view(
        lines("The folded tables", usual, "d_model", _WIDTH_AXIS, scores, "d_head"),
        "The last panel is a cosine, without its sign.",
    )
