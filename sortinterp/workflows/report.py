"""One offline page on a sweep's folder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from sortinterp import views
from sortinterp.files import PathLike, as_path, writable_file
from sortinterp.papers import study_named
from sortinterp.papers.page import add_agent, best_agent
from sortinterp.papers.study import STUDY_MARKER, read_study
from sortinterp.studies import statistics
from sortinterp.sweeps.folder import SweepFolder
from sortinterp.sweeps.kinds import AGENTS, RunKind
from sortinterp.sweeps.summaries import count_cells, telling_scores, varied_settings
from sortinterp.views.core.pages import Page
from sortinterp.views.core.view import page_path
from sortinterp.views.runs.sweeps import cell_label, compact, curve, in_words, labelled_groups, listed
from sortinterp.workflows.loading import load

_MOST_ROWS = 500
_MOST_WORDS = 4  # the values of a setting that are each compared with its first
_ENOUGH_SEEDS = 10  # with five, a bootstrap interval calls about one change in eight clear where there is none
_YARDSTICKS = ("_null", "_ceiling")
_CEILING = " The ceiling is the accuracy of the best policy that sees one observation."
_MEANINGS = {
    "accuracy": "Accuracy is the share of inputs on which an agent's move brings it closer to sorted order. Its null, "
    "the score of chance, is that of a random move.",
    "sorted_share": "An agent can be right on most inputs and still not sort, since one wrong move can close a loop. "
    "This is the share of starts from which it reaches sorted order. Noise can break a loop, and so raise it.",
    "extra_moves": "Extra moves are those beyond the fewest that would do, on the starts that end sorted. An agent "
    "that sorts none has no value.",
    "vote_order": "A one-layer agent's choice is a sum of votes, one from each item. Vote order is the share of pairs "
    "of items that the leading pattern in those votes ranks by value, whether attention or the values hold it. Its "
    "null is that of untrained agents.",
    "order": "Order is the share of pairs of items that the last position's attention ranks by value, rising or "
    "falling. It sees attention alone. Its null is that of untrained agents.",
    "top1": "A gap is the difference in attention between the two items of a swap. This is the share of an agent's "
    "swaps that are at the largest gap. Its null is that of a random correct swap.",
    "top2": "The same, for the two largest gaps.",
    "sequence_accuracy": "Sequence accuracy is the share of inputs for which the whole output is right.",
    "token_accuracy": "Token accuracy is the share of output positions that are right. Its null is that of the best "
    "answer that ignores the input.",
    "sparsity": "Sparsity is Hoyer's measure of the residual stream: about 0.2 for Gaussian noise, and 1 where each "
    "position uses one dimension.",
    "residual_size": "Residual size is the mean absolute value in the residual stream.",
}


def report(folder: PathLike, *, out: PathLike | None = None) -> Path:
    """Write one HTML page, which opens offline, on all the runs in a folder. It also rebuilds `results.csv`.

    It opens with how accuracy depends on each setting that varied. The other scores follow, with their intervals and
    nulls, and then the most accurate model.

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
    runs = sweep.table()
    if runs.path.isna().all():
        reason = f" The first failure: {runs.error[0]}" if len(runs) else ""
        raise ValueError(f"no run in {folder} has finished. Run the sweep again.{reason}")
    writable_file(file)
    if out is None:  # otherwise the folder may be one that the user can only read
        sweep.write_results()
    return _sweep_page(sweep, runs).save(file)


def _sweep_page(sweep: SweepFolder, runs: pd.DataFrame) -> Page:
    kind, failed, finished = sweep.kind, runs[runs.error.notna()], runs[runs.error.isna()]
    varied = varied_settings(finished)
    scores = telling_scores(finished, kind.headline)
    main, *others = (name for name in scores if not name.endswith(_YARDSTICKS))
    x = _main_axis(finished, varied)
    cells = labelled_groups(finished, varied)

    against = f" against {', '.join(varied)}" if varied else ""
    page = Page(f"{in_words(main)}{against}", f"{_count(len(runs), kind.name)} in {sweep.path.name}")
    page.paragraph(f"{_extremes(cells, main)} {_MEANINGS[main]}" + _CEILING * (f"{main}_ceiling" in scores))
    if changes := [line for names in _together(finished, varied) for line in _changes(finished, names, varied, main)]:
        page.bullets(changes)
    if (fewest := min(map(len, cells.values()))) < _ENOUGH_SEEDS:
        why = "One seed gives no interval" if fewest == 1 else "Intervals from so few are too narrow"
        page.note(
            f"Few seeds: some settings have only {_count(fewest, 'finished run')}. {why}, and seeds can differ more "
            f"than settings do. Run the sweep again with at least {_ENOUGH_SEEDS} before you rely on a difference."
        )
    if len(failed):
        page.note(
            f"{_count(len(failed), 'run')} failed, and all means leave {'them' if len(failed) > 1 else 'it'} out."
        )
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


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _with_interval(estimate: statistics.Estimate, sign: str = "") -> str:
    interval = f" ({estimate.low:{sign}.3f} to {estimate.high:{sign}.3f})" if estimate.has_interval else ""
    return f"{estimate.value:{sign}.3f}{interval}" if estimate.count else "\N{EN DASH}"


def _extremes(cells: Mapping[str, pd.DataFrame], score: str) -> str:
    """The opening: where a score is highest and lowest, each with its interval and null."""

    def figures(label: str) -> str:
        null, ceiling = cells[label].reindex(columns=[score + end for end in _YARDSTICKS]).astype(float).mean()
        text = _with_interval(statistics.mean(cells[label][score]))
        return (
            text + f", where the null is {null:.3f}" * (null >= 0) + f" and the ceiling {ceiling:.3f}" * (ceiling < 1)
        )

    means = pd.Series({label: runs[score].mean() for label, runs in cells.items()})
    name, high, low = in_words(score), str(means.idxmax()), str(means.idxmin())
    if len(cells) == 1:
        found = f"{name} is {figures(high)}."
    elif high == low:
        found = f"{name} is the same, {means[high]:.3f}, with all {len(cells):,} combinations of settings."
    else:
        found = f"{name} is highest with {high}: {figures(high)}. It is lowest with {low}: {figures(low)}."
    return f"{found} Figures are means over seeds, with any 95% interval in brackets."


def _together(runs: pd.DataFrame, varied: Sequence[str]) -> Iterable[tuple[str, ...]]:
    """The varied settings, with those that only ever change together in one group."""

    def are_tied(name: str, other: str) -> bool:
        return count_cells(runs, [name]) == count_cells(runs, [other]) == count_cells(runs, [name, other])

    return dict.fromkeys(tuple(other for other in varied if are_tied(name, other)) for name in varied)


def _changes(runs: pd.DataFrame, names: Sequence[str], varied: Sequence[str], score: str) -> Iterator[str]:
    """How a score changes along one setting: from its least value to its greatest, or from one word to each other."""
    (start, first), *rest = labelled_groups(runs, names).items()
    others = [other for other in varied if other not in names]
    for end, last in rest[-1:] if pd.api.types.is_numeric_dtype(runs[names[0]]) else rest[:_MOST_WORDS]:
        before, after = labelled_groups(first, others), labelled_groups(last, others)
        if not (pairs := [(before[label], after[label]) for label in before if label in after]):
            yield f"No runs with {start} and with {end} have the same other settings, so they are not compared."
            continue
        change = _mean_change(pairs, score)
        line = f"From {start} to {end}, it changes by {_with_interval(change, '+')}"
        line += f", on average over {len(pairs):,} combinations of the other settings" * (len(pairs) > 1)
        if (null := f"{score}_null") in runs and abs(shift := _mean_change(pairs, null).value) >= 0.005:
            line += f", and its null by {shift:+.3f}"
        if min(len(cell) for pair in pairs for cell in pair) < _ENOUGH_SEEDS:
            yield f"{line}."
        else:
            verdict = "a clear rise" if change.low > 0 else "a clear fall" if change.high < 0 else "no clear change"
            yield f"{line}: {verdict}."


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
        return _with_interval(estimate) + f", of {_count(len(known), 'run')}" * (0 < len(known) < len(cell))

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
        page.table(pd.DataFrame(rows), caption + f": the first {_MOST_ROWS} rows" * (len(cells) > _MOST_ROWS))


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
    page.section(f"The most accurate {kind.name}").paragraph(
        f"It has {cell_label(names, list(best[names]))}. It is the best of all runs, and need not be typical. "
        f"Its file is {best.path}"
    )
    model = load(sweep.path / best.path)
    if kind is AGENTS:
        add_agent(page, model)
    elif len(model.history):
        page.view(views.training_curve(model))
