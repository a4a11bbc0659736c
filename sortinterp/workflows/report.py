"""One offline page on a sweep's folder."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from sortinterp import views
from sortinterp.files import PathLike, as_path, writable_file
from sortinterp.models.agent import Agent
from sortinterp.models.sorter import Sorter
from sortinterp.papers import study_named
from sortinterp.papers.page import add_agent, best_agent
from sortinterp.papers.study import STUDY_MARKER, read_study
from sortinterp.result import counted
from sortinterp.studies import statistics
from sortinterp.sweeps.folder import SweepFolder
from sortinterp.sweeps.kinds import AGENTS, RunKind
from sortinterp.sweeps.summaries import count_cells, telling_scores, varied_settings
from sortinterp.views.core.pages import Page
from sortinterp.views.core.view import page_path
from sortinterp.views.runs.sweeps import cell_label, compact, curve, in_words, labelled_groups, listed
from sortinterp.workflows.loading import load

_MOST_ROWS = 500
_MOST_TIES = 4  # that are named
_DIGITS = 3
_ENOUGH_SEEDS = 10  # with five, a bootstrap interval calls about one change in eight clear where there is none
_YARDSTICKS = ("_null", "_ceiling")
_CEILING = " The ceiling is the accuracy of the best policy that sees one noisy list."
_MEANINGS = {
    "accuracy": "Accuracy is the share of inputs on which an agent's move brings it closer to sorted order. Its "
    "baseline, the score of chance, is that of a random move.",
    "sorted_share": "An agent can be right on most inputs and still not sort, since one wrong move can close a loop. "
    "This is the share of inputs from which it reaches sorted order. Noise can break a loop, and so raise it.",
    "extra_moves": "Extra moves are those beyond the fewest that would do, on the inputs that end sorted. An agent "
    "that sorts none has no value.",
    "vote_order": "A one-layer agent's choice is a sum of votes, one from each item. Vote order is the share of pairs "
    "of items that the leading pattern in those votes ranks by value, whether attention or the values hold it. Its "
    "baseline is that of untrained agents.",
    "order": "Order is the share of pairs of items that the last position's attention ranks by value, rising or "
    "falling. It sees attention alone. Its baseline is that of untrained agents.",
    "top1": "A gap is the difference in attention between the two items of a swap. This is the share of an agent's "
    "swaps that are at the largest gap. Its baseline is that of a random correct swap.",
    "top2": "The same, for the two largest gaps.",
    "sequence_accuracy": "Sequence accuracy is the share of inputs for which the whole output is right.",
    "token_accuracy": "Token accuracy is the share of output positions that are right. Its baseline is that of the "
    "best answer that ignores the input.",
    "sparsity": "Sparsity is Hoyer's measure of the residual stream: about 0.2 for Gaussian noise, and 1 where each "
    "position uses one dimension.",
    "residual_size": "Residual size is the mean absolute value in the residual stream.",
}


def report(folder: PathLike, *, out: PathLike | None = None) -> Path:
    """Write one HTML page, which opens offline, on all the runs in a folder. It also rebuilds `results.csv`.

    It opens with how accuracy depends on each setting that varied. The other scores follow, with their intervals and
    baselines, and then the most accurate model.

    Args:
        folder: What `sweep` or `reproduce` wrote. A sweep may be unfinished.
        out: The page; `report.html` in the folder unless given.

    Returns:
        The page's path.

    Example:
        >>> runs = si.sweep("runs", length=3, d_model=[4, 8], steps=2048)
        >>> si.report("runs").name
        'report.html'
    """
    path = as_path(folder)
    file = path / "report.html" if out is None else out
    page_path(file)
    if (path / STUDY_MARKER).exists():
        done = read_study(path)
        writable_file(file)
        return study_named(done.provenance["study"]).page(done).save(file)
    sweep = SweepFolder.open(path)
    sweep.update_scores(keep=out is None)  # otherwise the folder may be one that the user can only read
    runs = sweep.table()
    if runs.reindex(columns=sweep.kind.headline).isna().all(axis=None):
        reason = f" The first failure: {runs.error[0]}" if len(runs) else ""
        raise ValueError(f"no run in {folder} has finished. Run the sweep again.{reason}")
    writable_file(file)
    if out is None:
        sweep.write_results()
    return _sweep_page(sweep, runs).save(file)


def _sweep_page(sweep: SweepFolder, runs: pd.DataFrame) -> Page:
    kind, failed, finished = sweep.kind, runs[runs.error.notna()], runs.dropna(subset=sweep.kind.headline[0])
    varied = varied_settings(finished)
    scores = telling_scores(finished, kind.headline)
    main, *others = (name for name in scores if not name.endswith(_YARDSTICKS))
    x = _main_axis(finished, varied)
    cells = labelled_groups(finished, varied)

    against = f" against {', '.join(varied)}" if varied else ""
    page = Page(f"{in_words(main)}{against}", f"{counted(len(runs), kind.name)} in {sweep.path.name}")
    ceiling = _CEILING if f"{main}_ceiling" in scores else ""
    page.paragraph(f"{_extremes(cells, main)} {_MEANINGS[main]}{ceiling}")
    _add_effects(page, finished, varied, main)
    if (fewest := min(map(len, cells.values()))) < _ENOUGH_SEEDS:
        why = "One seed gives no interval" if fewest == 1 else "Intervals from so few are too narrow"
        page.note(
            f"Few seeds: some settings have only {counted(fewest, 'finished run')}. {why}, and seeds can differ more "
            f"than settings do. Run the sweep again with at least {_ENOUGH_SEEDS} before you rely on a difference."
        )
    if len(failed):
        page.note(f"{counted(len(failed), 'run')} failed. The means are of the others.")
    page.view(curve(finished, x, main))

    page.section("Other scores")
    for score in others:
        page.paragraph(_MEANINGS[score]).view(curve(finished, x, score))
    _add_tables(page, finished, cells, scores)
    _add_settings(page, runs, kind)
    _add_best(page, sweep, finished, varied)
    return page


def _main_axis(runs: pd.DataFrame, varied: Sequence[str]) -> str:
    return "d_model" if "d_model" in varied or not varied else max(varied, key=lambda name: runs[name].nunique())


def _tied(values: pd.Series, level: float) -> list[Any]:
    """The labels of the values that are the same as `level`, to the digits that a report shows."""
    return list(values.index[values.round(_DIGITS) == np.round(level, _DIGITS)])


def _in_a_row(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - _MOST_TIES:,} more" if len(labels) > _MOST_TIES else ""
    return " and ".join(labels[:_MOST_TIES]) + more


def _tie(labels: Sequence[str], first: str) -> str:
    """Such as ` (tied with d_model 8)`, for those of `labels` that are not `first`."""
    others = [label for label in labels if label != first]
    return f" (tied with {_in_a_row(others)})" if others else ""


def _extremes(cells: Mapping[str, pd.DataFrame], score: str) -> str:
    """The opening: where a score is highest and lowest, each with its interval and baseline."""
    means = pd.Series({label: runs[score].mean() for label, runs in cells.items()})

    def figures(label: str) -> str:
        null, ceiling = cells[label].reindex(columns=[score + end for end in _YARDSTICKS]).astype(float).mean()
        text = str(statistics.mean(cells[label][score]).text(".3f"))
        if null >= 0:
            text += f", where the baseline is {null:.3f}"
        return f"{text} and the ceiling {ceiling:.3f}" if ceiling < 1 else text

    def extreme(label: str) -> str:
        return f"with {label}{_tie(_tied(means, means[label]), label)}: {figures(label)}"

    name, high, low = in_words(score), str(means.idxmax()), str(means.idxmin())
    if len(cells) == 1:
        found = f"{name} is {figures(high)}."
    elif low in _tied(means, means[high]):
        found = f"{name} is the same, {means[high]:.3f}, with all {len(cells):,} combinations of settings."
    else:
        found = f"{name} is highest {extreme(high)}. It is lowest {extreme(low)}."
    return f"{found} Figures are means over seeds, with any 95% interval in brackets."


def _together(runs: pd.DataFrame, varied: Sequence[str]) -> Iterable[tuple[str, ...]]:
    """The varied settings, with those that only ever change together in one group."""

    def are_tied(name: str, other: str) -> bool:
        return count_cells(runs, [name]) == count_cells(runs, [other]) == count_cells(runs, [name, other])

    return dict.fromkeys(tuple(other for other in varied if are_tied(name, other)) for name in varied)


class _Effect(NamedTuple):
    """How far a setting moves a score, from its worst value to its best; NaN if no two values can be compared."""

    setting: str
    size: float
    sentence: str


def _add_effects(page: Page, runs: pd.DataFrame, varied: Sequence[str], score: str) -> None:
    effects = [_effect(runs, names, varied, score) for names in _together(runs, varied)]
    effects.sort(key=lambda effect: np.nan_to_num(effect.size, nan=-1), reverse=True)
    if len(effects) > 1 and round(effects[0].size, _DIGITS) > 0:
        most = _tied(pd.Series({effect.setting: effect.size for effect in effects}), effects[0].size)
        if len(most) == 1:
            page.paragraph(f"Of the settings, {most[0]} moves it most.")
        else:
            page.paragraph(f"Of the settings, {_in_a_row(most)} are tied for moving it most.")
    if effects:
        page.bullets(effect.sentence for effect in effects)


def _effect(runs: pd.DataFrame, names: Sequence[str], varied: Sequence[str], score: str) -> _Effect:
    """Two values of a setting are compared over the combinations of the other settings that both were run with."""
    setting, others = " with ".join(names), [other for other in varied if other not in names]
    cells = {value: labelled_groups(rows, others) for value, rows in labelled_groups(runs, names).items()}
    means = pd.DataFrame({value: {key: cell[score].mean() for key, cell in cells[value].items()} for value in cells})
    from_each = {start: means.sub(means[start], axis=0).mean().drop(start) for start in means}
    gains = pd.DataFrame(from_each, index=list(cells))
    if gains.isna().all(axis=None):
        return _Effect(
            setting, np.nan, f"No two values of {setting} have the same other settings, so none is compared."
        )
    worst = str(gains.max().idxmax())
    best, size = str(gains[worst].idxmax()), gains[worst].max()
    if round(size, _DIGITS) == 0:
        return _Effect(setting, 0.0, f"The values of {setting} are tied: it is the same with each.")

    pairs = [(cell, cells[best][key]) for key, cell in cells[worst].items() if key in cells[best]]
    change = _mean_change(pairs, score)
    start, end = worst + _tie(_tied(gains.T[best], size), worst), best + _tie(_tied(gains[worst], size), best)
    line = f"From the worst, {start}, to the best, {end}, it changes by {change.text('+.3f')}"
    if len(pairs) > 1:
        line += f", on average over {len(pairs):,} combinations of the other settings"
    if (null := f"{score}_null") in runs and abs(shift := _mean_change(pairs, null).value) >= 0.005:
        line += f", and its baseline by {shift:+.3f}"
    if min(len(cell) for pair in pairs for cell in pair) >= _ENOUGH_SEEDS:
        line += f": {_verdict(change, len(cells), 2 * len(pairs))}"
    return _Effect(setting, size, f"{line}.")


def _verdict(change: statistics.Estimate, n_values: int, n_cells: int) -> str:
    """The widest gap among more than two values must also pass a t-test with Bonferroni's correction."""
    if not change.is_positive:
        return "no clear change"
    freedom = change.count - n_cells
    error = (change.high - change.low) / (2 * special.ndtri(1 - statistics.TAIL)) * math.sqrt(change.count / freedom)
    if n_values > 2 and change.value <= error * special.stdtrit(freedom, 1 - statistics.TAIL / math.comb(n_values, 2)):
        return f"no more than chance can give for the widest gap among {n_values} values"
    return "a clear rise"


def _mean_change(pairs: Sequence[tuple[pd.DataFrame, pd.DataFrame]], score: str) -> statistics.Estimate:
    """The mean over pairs of cells of the second's mean less the first's. A cell with more seeds counts no more."""
    terms = [
        sign * cell[score] / len(cell) / len(pairs) for pair in pairs for sign, cell in zip((-1, 1), pair, strict=True)
    ]
    joined = pd.concat(terms, keys=range(len(terms)))
    return statistics.mean(joined * len(joined), within=joined.index.get_level_values(0))


def _add_tables(page: Page, runs: pd.DataFrame, cells: Mapping[str, pd.DataFrame], scores: Sequence[str]) -> None:
    """The first score with its intervals, and then the means of the others, whose intervals the figures show."""

    def entry(cell: pd.DataFrame, score: str) -> str:
        known = cell[score].dropna().astype(float)
        estimate = statistics.mean(known) if score == scores[0] else statistics.Estimate(known.mean(), count=len(known))
        text = estimate.text(".3f") or "\N{EN DASH}"
        return f"{text}, of {counted(len(known), 'run')}" if 0 < len(known) < len(cell) else text

    varied, main = varied_settings(runs), [score for score in scores if score.startswith(scores[0])]
    others = [score for score in scores if score not in main]
    page.section("All means")
    for columns, caption in ((main, "Means over seeds, with 95% intervals"), (others, "Means of the other scores")):
        rows = [
            {name: compact(cell[name].iloc[0]) for name in varied}
            | {"runs": len(cell)}
            | {score.replace("_", " "): entry(cell, score) for score in columns}
            for cell in list(cells.values())[:_MOST_ROWS]
        ]
        page.table(
            pd.DataFrame(rows), f"{caption}: the first {_MOST_ROWS} rows" if len(cells) > _MOST_ROWS else caption
        )


def _add_settings(page: Page, runs: pd.DataFrame, kind: RunKind) -> None:
    varied = [*varied_settings(runs), "seed"]
    page.section("Settings").bullets(f"{name}: {listed(runs[name])}" for name in varied)
    shared = [name for name in kind.defaults if name not in varied and runs[name].nunique(dropna=False) == 1]
    page.paragraph("In every run: " + ", ".join(f"{name}={compact(runs[name][0])}" for name in shared) + ".")
    if len(failed := runs[runs.error.notna()].head(_MOST_ROWS)):
        page.table(failed[varied].map(compact).assign(error=failed.error), "Failed runs")


def _add_best(page: Page, sweep: SweepFolder, runs: pd.DataFrame, varied: Sequence[str]) -> None:
    kind = sweep.kind
    best = best_agent(runs) if kind is AGENTS else runs.nlargest(1, kind.headline[0]).iloc[0]
    names = [*varied, "seed"]
    equals = int(runs[kind.headline[0]].eq(best[kind.headline[0]]).sum()) - 1
    rank = f"ties with {counted(equals, 'other run')}" if equals else "is the best of all runs"
    page.section(f"The most accurate {kind.name}").paragraph(
        f"It has {cell_label(names, list(best[names]))}. It {rank}, and need not be typical. Its file is {best.path}"
    )
    model = load(sweep.path / best.path)
    if isinstance(model, Agent):
        add_agent(page, model)
    elif isinstance(model, Sorter) and len(model.history):
        page.view(views.training_curve(model))
