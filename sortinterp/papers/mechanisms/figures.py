"""The mechanisms study's figures and summary tables. Each takes the study's tables, so the site can draw them too."""

from __future__ import annotations

import pandas as pd

from sortinterp.papers.cells import accurate, by_seed, where
from sortinterp.papers.figures import dots
from sortinterp.papers.mechanisms import design
from sortinterp.papers.mechanisms.claims import ORDERS
from sortinterp.papers.mechanisms.design import PERFECT_CELL, PLATEAU_CELL, with_choice
from sortinterp.papers.study import Tables
from sortinterp.papers.width.design import WIDE_ABOVE
from sortinterp.result import number
from sortinterp.studies import statistics
from sortinterp.views.core import theme
from sortinterp.views.core.figures import Figure, new_figure, new_panels
from sortinterp.views.runs.sweeps import add_means, add_null, compact, grid_axis

RUNGS = ("named rule", "weighted rule", "local", "linear", "linear by last item", "votes")
_BY_WIDEST_GAP = {
    "seen_errors": f"no gap is above {design.SEEN_GAP}",
    "wide_errors": f"a gap is {design.WIDE_GAP} or more",
}
_INTERVALS = "Mean over seeds, with its 95% interval. Dotted: the baseline"


def _curves(
    title: str, subtitle: str, panels: dict[str, pd.DataFrame], x: str, x_title: str, scores: dict[str, str]
) -> Figure:
    """A panel for each group of models, with a line for each score, and its baseline."""
    figure, places = new_panels(title, list(panels), x_title, "Share", subtitle=subtitle, columns=2, share_y=True)
    for models, place in zip(panels.values(), places, strict=True):
        for index, (score, name) in enumerate(scores.items()):
            add_means(figure, models, x, score, name, colour=theme.colour(index), **place)
            if f"{score}_null" in models:
                add_null(figure, models, x, f"{score}_null", name, colour=theme.colour(index), **place)
    if panels:  # a quick run may train no accurate agent
        grid_axis(figure, pd.concat(panels.values())[x])
    return figure


def orders_by_width(tables: Tables) -> Figure:
    agents = accurate(design.at_the_end(tables["training"]))
    panels = {f"Length {length}, {compact(cell.step.iloc[0])} steps": cell for length, cell in agents.groupby("length")}
    title = "Order in attention and in the votes"
    return _curves(
        title, f"Accurate agents. {_INTERVALS}, untrained agents", panels, "d_model", "Width (d_model)", ORDERS
    )


def orders_over_training(tables: Tables) -> Figure:
    stages = tables["training"]
    stages = stages[stages.path.isin(accurate(design.at_the_end(stages)).path)]
    stages = stages.assign(size=(stages.d_model > WIDE_ABOVE).map({False: "narrow", True: "wide"}))
    columns = [f"{score}{suffix}" for score in (*ORDERS, "accuracy") for suffix in ("", "_null")]
    panels = {
        f"Length {length}, {size}": cell.groupby(["seed", "step"], as_index=False)[columns].mean()
        for (length, size), cell in stages.groupby(["length", "size"])
    }
    subtitle = f"Agents that end accurate. {_INTERVALS}"
    return _curves(
        "The two orders over training", subtitle, panels, "step", "Training steps", ORDERS | {"accuracy": "Accuracy"}
    )


def _explained(tables: Tables) -> dict[str, pd.DataFrame]:
    """The accurate agents, by teacher, length and width."""
    agents = accurate(tables["algorithms"])
    groups: dict[str, pd.DataFrame] = {}
    for teacher in ("sparse reward", "shaped reward", "imitation"):
        for length, cell in where(agents, teacher=teacher).groupby("length"):
            name, is_wide = f"{teacher}, length {length}", cell.d_model > WIDE_ABOVE
            if teacher == "sparse reward":
                groups |= {f"{name}, narrow": cell[~is_wide], f"{name}, wide": cell[is_wide]}
            else:
                groups[name] = cell
    return {name: group for name, group in groups.items() if len(group)}


def rungs(tables: Tables) -> Figure:
    groups = _explained(tables)
    names = [theme.text(f"{name} ({len(group)})") for name, group in groups.items()]
    subtitle = "Accurate agents, with their number. A description must make 90% of the moves, and sort as well"
    figure = new_figure(
        "The simplest description that fits", "Share of agents", subtitle=subtitle, height=220 + 30 * len(groups)
    )
    for index, rung in enumerate(RUNGS):
        shares = [(group.rung == rung).mean() for group in groups.values()]
        name, colour = ("only the votes", theme.GREY) if rung == "votes" else (rung, theme.colour(index))
        figure.add_bar(x=shares, y=names, orientation="h", hovertemplate="%{x:.0%}", name=name, marker_color=colour)
    figure.update_layout(barmode="stack", legend_traceorder="normal", margin_b=100)
    return figure.update_xaxes(tickformat=".0%", range=[0, 1]).update_yaxes(autorange="reversed")


def rules_table(tables: Tables) -> pd.DataFrame:
    """For each group, how well the best descriptions agree, and which named rule is nearest to how many agents."""
    return pd.DataFrame(
        {
            "Accurate agents": name,
            "With a short description": statistics.share(group.is_short).text(".0%"),
            "Best short description": statistics.mean(group.agreement).text(".0%"),
            "Best named rule": statistics.mean(group["named rule"]).text(".0%"),
            "Baseline": f"{group.agreement_null.mean():.0%}",
            "Nearest named rule (agents that it fits)": "; ".join(
                f"{rule}: {count} ({where(group, rule=rule).is_named.sum():.0f})"
                for rule, count in group.rule.value_counts().items()
            ),
        }
        for name, group in _explained(tables).items()
    )


def choices_table(tables: Tables) -> pd.DataFrame:
    """For each unstated choice, the share of perfect agents at length 8, and the gain in order beyond width 32."""
    rows = []
    for name in design.CHOICES:
        agents, plateau = (with_choice(tables["results"], name, cell) for cell in (PERFECT_CELL, PLATEAU_CELL))
        estimates = {
            "Perfect at length 8": statistics.share(agents.perfect),
            "Mean accuracy at length 8": statistics.mean(by_seed(agents, "accuracy")),
            "Perfect at length 6": statistics.share(plateau.perfect),
        }
        for width in PLATEAU_CELL["d_model"]:
            estimates[f"Order at width {width}"] = statistics.mean(by_seed(accurate(plateau), "order", d_model=width))
        rows.append({"With": name} | {words: estimate.text(".0%") for words, estimate in estimates.items()})
    return pd.DataFrame(rows)


def tasks(tables: Tables) -> Figure:
    groups = {name: where(tables["results"], sweep="task", cell=name) for name in design.TASKS}
    scores = {"accuracy": "Accuracy", **ORDERS, "top1": "Swaps at the largest gap"}
    return dots("The observations on other tasks", groups, scores, columns=2)


def growth(tables: Tables) -> Figure:
    agents = tables["growth"].sort_values(["steps", "method"], ascending=[True, False])
    cells = agents.groupby(["steps", "method"], sort=False)
    groups = {f"{method}, {compact(steps)}": cell for (steps, method), cell in cells}
    scores = {
        "accuracy": "Accuracy, uniform inputs",
        "near_accuracy": "Accuracy, nearly sorted inputs",
        "sorted_share": "Inputs that end sorted",
        "agreement": "Choices shared with the newly grown agent",
    }
    return dots(f"Growing to length {design.LONG}, against training afresh", groups, scores, columns=2)


def sorters_table(tables: Tables) -> pd.DataFrame:
    """For each kind of sorter and each control: how many count or rank, and the interchanges that each predicts."""
    cells = {name: where(tables["sorters"], cell=name) for name in design.SORTERS}
    rows = [_verdicts(name, cell, design.sorting_well(cell)) for name, cell in cells.items() if len(cell)]
    rows += [_verdicts(f"control: {name}", control, control) for name, control in tables["controls"].groupby("model")]
    return pd.DataFrame(rows)


def _verdicts(name: str, models: pd.DataFrame, tested: pd.DataFrame) -> dict[str, str | None]:
    return {
        "Sorters": name,
        "Whole answers right": number(models.sequence_accuracy.mean()),
        "Tested": f"{len(tested)} of {len(models)}",
        "Count": f"{tested.counts.sum():.0f}",
        "Rank": f"{tested.ranks.sum():.0f}",
        **{f"Interchanges, {each}": statistics.mean(tested[each]).text(".1%") for each in ("count", "rank")},
    }


def _programs(sorters: pd.DataFrame) -> dict[str, str | None]:
    tested = design.sorting_well(sorters)
    return {
        "Whole answers right": number(sorters.sequence_accuracy.mean()),
        "Tested": f"{len(tested)} of {len(sorters)}",
        "Programs found": "; ".join(f"{name}: {count}" for name, count in tested.program.value_counts().items()),
        "Share with a program": statistics.share(tested.has_program).text(".0%"),
    }


def programs_table(tables: Tables) -> pd.DataFrame:
    """For each kind of generating sorter, the programs that the decompiler found."""
    cells = tables["generating"].groupby("cell", sort=False)
    return pd.DataFrame({"Sorters": name} | _programs(cell) for name, cell in cells)


def gaps_table(tables: Tables) -> pd.DataFrame:
    """For each kind of gaps in training: the programs, how the heads share the work, and what is wrong or unproved."""
    columns = {}
    for name, cell in tables["gaps"].groupby("cell", sort=False):
        tested = design.sorting_well(cell)
        columns[name] = {"Mean gap": f"{cell.mean_gap.mean():.1f}", **_programs(cell)} | {
            "Heads split the values": statistics.share(tested.splits).text(".0%"),
            "One head suppresses": statistics.share(tested.suppresses).text(".0%"),
            "Error rate on uniform inputs": statistics.mean(tested.errors).text(".2g"),
            **{
                f"Error rate if {words}": statistics.mean(tested[name]).text(".2g")
                for name, words in _BY_WIDEST_GAP.items()
            },
            "Share left unproved": statistics.mean(1 - tested.proved).text(".2g"),
        }
    return pd.DataFrame(columns).add_prefix("Trained on ").reset_index(names="Measure")


def development(tables: Tables) -> Figure:
    stages = tables["development"]
    subtitle = f"Sorters of {design.BASE_SORTER}. {_INTERVALS}. LLC estimates with a warning are left out"
    panels = ["Sorting and counting", "Local learning coefficient"]
    figure, (left, right) = new_panels(
        "When counting appears", panels, "Training steps", ["Share", "LLC"], subtitle=subtitle, columns=2
    )
    scores = {"sequence_accuracy": "Whole answers right", "count": "Interchanges, count", "rank": "Interchanges, rank"}
    for index, (score, name) in enumerate(scores.items()):
        add_means(figure, stages, "step", score, name, colour=theme.colour(index), **left)
    add_null(figure, stages, "step", "count_null", scores["count"], colour=theme.colour(1), **left)
    add_means(figure, stages[stages.reliable], "step", "llc", "LLC", colour=theme.colour(3), **right)
    grid_axis(figure, stages.step)
    return figure
