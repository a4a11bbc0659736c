"""The claims of *Higher Embedding Dimension Creates a Stronger World Model for a Simple Sorting Task*.

Each names the agents that it is about and, for a number, the trend behind it. All were fixed before the first run.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import pandas as pd

from sortinterp.papers.study import Tables
from sortinterp.papers.width.design import ACCURATE, LONG_STEPS, SHORT_STEPS, WIDE_ABOVE, WIDTHS
from sortinterp.studies import statistics
from sortinterp.studies.claims import Claim, comparison, needing, number
from sortinterp.studies.statistics import PLATEAU_FROM, Estimate

# The paper's two tables.
ACCURACY = {(6, 1_000_000): 0.967, (6, LONG_STEPS): 0.955, (8, 2_000_000): 0.743, (8, LONG_STEPS): 0.907}
TOP_K = {(6, "top1"): 0.762, (6, "top2"): 0.940, (8, "top1"): 0.768, (8, "top2"): 0.925}

_NAMES = {"accuracy": "Accuracy", "order": "Order", "top1": "Top-1", "top2": "Top-2"}


class Agents:
    """The study's table, with the groups that the paper speaks of. Seeds are resampled within each cell."""

    def __init__(self, runs: pd.DataFrame) -> None:
        self.runs, self.cells = runs, runs[["length", "steps", "d_model"]]
        self.accurate, self.wide = runs.accuracy >= ACCURATE, runs.d_model > WIDE_ABOVE
        self.plateau, self.long = runs.d_model >= PLATEAU_FROM, runs.steps == LONG_STEPS
        self.of_length = {length: runs.length == length for length in SHORT_STEPS}

    def mean(self, values: pd.Series, group: pd.Series) -> Estimate:
        return statistics.mean(values.where(group), within=self.cells)

    def gain(self, values: pd.Series, higher: pd.Series, lower: pd.Series) -> Estimate:
        """The mean over the group `higher` minus that over the group `lower`."""
        return statistics.difference(values.where(higher), values.where(lower), within=self.cells)

    def above_null(self, score: str, group: pd.Series) -> Estimate:
        return self.mean(self.runs[score] - self.runs[f"{score}_null"], group)

    def seeds(self, lengths: Iterable[int] = SHORT_STEPS, steps: int | None = None) -> list[int]:
        """The number of seeds in each cell of the whole grid with these lengths, and these steps unless None."""
        counts = self.cells.value_counts()
        durations = [(length, each) for length in lengths for each in (SHORT_STEPS[length], LONG_STEPS)]
        return [counts.get((*cell, width), 0) for cell in durations if steps in (None, cell[1]) for width in WIDTHS]

    def top1_against_order(self, score: str = "top1") -> statistics.Fit:
        """The line of Figure 4, whose r² is also a claim."""
        return statistics.fit(self.runs.order, self.runs[score], within=self.cells)


def claims(tables: Tables) -> list[Claim]:
    """Every claim with its verdict, from the results, which have a row for each agent."""
    agents = Agents(tables["results"])
    return [claim for part in (_accuracy, _levelling, _order, _top_k, _trap) for claim in part(agents)]


def _share(claim: str, paper: float, ours: Estimate, trend: str, difference: Estimate) -> Claim:
    return number(claim, paper, ours, "share", trend=_holds(difference), note=_trend(trend, difference))


def _holds(difference: Estimate) -> bool | None:
    return difference.is_positive if difference.has_interval else None


def _trend(words: str, difference: Estimate) -> str:
    outcome = {True: "holds", False: "is not shown", None: "is not tested"}[_holds(difference)]
    return f"The trend ({words}) {outcome}."


def _accuracy(agents: Agents) -> Iterator[Claim]:
    runs, six, eight = agents.runs, agents.of_length[6], agents.of_length[8]
    perfect = runs.accuracy == 1
    shorter_is_easier = agents.gain(perfect, six & agents.wide, eight & agents.wide)
    for length, paper in {6: 0.992, 8: 0.374}.items():
        ours = statistics.share(perfect[agents.wide & agents.of_length[length]])
        claim = f"Wide agents with perfect accuracy, length {length}"
        yield needing(
            agents.seeds([length]), _share(claim, paper, ours, "more at length 6 than at 8", shorter_is_easier)
        )
    for (length, steps), paper in ACCURACY.items():
        stage = agents.long == (steps == LONG_STEPS)
        ours = agents.mean(runs.accuracy, agents.of_length[length] & stage)
        trend = "higher at length 6 than at 8", agents.gain(runs.accuracy, six & stage, eight & stage)
        claim = f"Mean accuracy, length {length}, {steps // 10**6}M steps"
        yield needing(agents.seeds([length], steps), _share(claim, paper, ours, *trend))


def _levelling(agents: Agents) -> Iterator[Claim]:
    runs, cell = agents.runs, agents.of_length[6] & agents.long
    middle = runs.d_model.between(6, WIDE_ABOVE)  # where the paper's accuracy has levelled off, and nothing else has
    for score, name in _NAMES.items():
        if score == "accuracy":
            group, paper, narrower, words = cell, 6, runs.d_model < 6, "below 6"
        else:
            group, paper, narrower, words = cell & agents.accurate, 30, middle, "6 to 16"
        widths, values = runs.d_model[cell], runs[score].where(group)[cell]
        ours, slope = statistics.levels_off(widths, values), statistics.plateau_slope(widths, values)
        rise = agents.gain(runs[score], group & agents.plateau, group & narrower)
        note = _trend(f"higher at widths of 32 and more than at {words}", rise)
        if math.isinf(ours.value) and slope.is_positive:
            note += f" It still gains {100 * slope.value:.1f} points for each doubling of width beyond 32."
        whose = "" if score == "accuracy" else " of accurate agents"
        claim = f"Width at which {name.lower()}{whose} levels off, length 6, 10M steps"
        yield needing(agents.seeds([6], LONG_STEPS), number(claim, paper, ours, "width", trend=_holds(rise), note=note))


def _order(agents: Agents) -> Iterator[Claim]:
    order, eight = agents.runs.order, agents.of_length[8] & agents.plateau
    for length, paper in {6: 0.87, 8: 0.78}.items():
        group = agents.of_length[length] & agents.plateau & agents.accurate
        trend = "above that of untrained agents", agents.above_null("order", group)
        claim = f"Order plateau of accurate agents, length {length}"
        yield needing(agents.seeds([length]), _share(claim, paper, agents.mean(order, group), *trend))
    trend = "below that of accurate agents", agents.gain(order, eight & agents.accurate, eight & ~agents.accurate)
    ours = agents.mean(order, eight & ~agents.accurate)
    yield needing(agents.seeds([8]), _share("Order plateau of inaccurate agents, length 8", 0.57, ours, *trend))


def _top_k(agents: Agents) -> Iterator[Claim]:
    runs, eight = agents.runs, agents.of_length[8]
    for (length, score), paper in TOP_K.items():
        group = agents.of_length[length] & agents.accurate
        trend = "above a random correct swap", agents.above_null(score, group)
        claim = f"{_NAMES[score]} of accurate agents, length {length}"
        yield needing(agents.seeds([length]), _share(claim, paper, agents.mean(runs[score], group), *trend))
    trend = "below that of accurate agents", agents.gain(runs.top2, eight & agents.accurate, eight & ~agents.accurate)
    ours = agents.mean(runs.top2, eight & ~agents.accurate)
    yield needing(agents.seeds([8]), _share("Top-2 of inaccurate agents, length 8", 0.541, ours, *trend))

    line = agents.top1_against_order()
    claim, note = "r² of top-1 against order, all agents", _trend("top-1 rises with order", line.slope)
    yield needing(agents.seeds(), number(claim, 0.56, line.r2, "r2", trend=_holds(line.slope), note=note))


def _trap(agents: Agents) -> Iterator[Claim]:
    runs = agents.runs
    greedy = comparison(
        "Greedy trap: narrow agents make their wrong swaps at the largest attention gap more often than chance",
        agents.above_null("largest_gap", ~agents.wide),
        "share",
        note="The paper gives no measure; this one is ours. The trap as the paper words it cannot occur: "
        "every swap of an out-of-order pair removes exactly one inversion, so no sort needs a step backwards.",
    )
    looping = comparison(
        "Failure falls with width: more inputs end in a loop for narrow agents than for wide ones",
        agents.gain(1 - runs.sorted_share, ~agents.wide, agents.wide),
        "share",
    )
    yield from (needing(agents.seeds(), claim) for claim in (greedy, looping))
