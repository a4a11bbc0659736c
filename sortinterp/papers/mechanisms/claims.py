"""The mechanisms study's questions, and the comparisons that decide each. They need only the tables."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from sortinterp.papers.cells import accurate, by_seed, where
from sortinterp.papers.mechanisms import design
from sortinterp.papers.mechanisms.design import OURS, PERFECT_CELL, PLAIN, PLATEAU_CELL, learnt, with_choice
from sortinterp.papers.study import Tables
from sortinterp.papers.width.design import WIDE_ABOVE, WIDTHS
from sortinterp.studies.answers import HIGHER, LOWER, SAME, Finding, answers_table, compare
from sortinterp.studies.claims import Claim
from sortinterp.views.runs.sweeps import compact

Findings = Iterator[Finding]
Questions = dict[str, list[Finding]]

ORDERS = {"order": "Order in attention", "vote_order": "Order in the votes"}
UNTRAINED, RANDOM_SWAP = "untrained agents", "a random correct swap"


def claims(tables: Tables) -> list[Claim]:
    """No claim: the papers make none on these questions, so the study has `answers` instead."""
    return []


def answers(tables: Tables) -> pd.DataFrame:
    """The study's answers table."""
    results = tables["results"]
    return answers_table(
        {
            "width": _width(tables["training"]),
            "algorithms": _algorithms(tables["algorithms"]),
            "choices": _choices(results, tables["mask"]),
            "tasks": _tasks(where(results, sweep="task")),
            "growth": _growth(tables["growth"]),
            "sorters": _sorters(design.sorting_well(tables["sorters"])),
            "development": _development(tables["development"]),
        }
    )


def _above_null(measure: str, models: pd.DataFrame, column: str, null: str, needed: str | None = HIGHER) -> Finding:
    return compare(measure, by_seed(models, column), null, by_seed(models, f"{column}_null"), needed)


def _most(measure: str, models: pd.DataFrame, column: str) -> Finding:
    """Whether a flag holds for more of the models than not."""
    share = by_seed(models, column)
    return compare(measure, share, "the rest", 1 - share, HIGHER)


def _whole_grids(agents: pd.DataFrame) -> dict[int, pd.DataFrame]:
    """The agents of each length; none where a width is missing, since findings are means over widths."""
    cells = {length: where(agents, length=length) for length in design.STEPS}
    return {length: cell if set(WIDTHS) <= set(cell.d_model) else cell[:0] for length, cell in cells.items()}


def _by_width(measure: str, agents: pd.DataFrame, column: str, needed: str | None) -> Finding:
    wide, narrow = agents[agents.d_model > WIDE_ABOVE], agents[agents.d_model <= WIDE_ABOVE]
    return compare(f"{measure}, wide", by_seed(wide, column), "narrow", by_seed(narrow, column), needed)


def _width(training: pd.DataFrame) -> Questions:
    moves, builds, narrow, first = [], [], [], []
    for length, stages in _whole_grids(training).items():
        final = design.at_the_end(stages)
        good, names = accurate(final), {column: f"{name}, length {length}" for column, name in ORDERS.items()}
        moves += [
            _by_width(names["order"], good, "order", HIGHER),
            _by_width(names["vote_order"], good, "vote_order", SAME),
        ]
        builds.append(_by_width(names["vote_order"], good, "vote_order", HIGHER))
        builds.append(_by_width(f"{names['vote_order']}, accurate or not", final, "vote_order", None))
        slim = good[good.d_model <= WIDE_ABOVE]
        narrow += [
            _above_null(names[name], slim, name, UNTRAINED, HIGHER if name == "vote_order" else None)
            for name in reversed(ORDERS)
        ]

        halfway = learnt(stages[stages.path.isin(good.path)]).sort_values("step").drop_duplicates("path")
        early = {name: _lead(halfway, name) / _lead(good, name) for name in ORDERS}
        measure = f"Share of the final lead over the null at half of the accuracy, length {length}, votes"
        first.append(compare(measure, early["vote_order"], "attention", early["order"], HIGHER))
    return {
        "Does width only move the order into attention?": moves,
        "Does width raise the order in the votes?": builds,
        "Do accurate narrow agents already hold the order in their votes?": narrow,
        "In training, are the votes ordered before attention is?": first,
    }


def _lead(agents: pd.DataFrame, column: str) -> pd.Series:
    return by_seed(agents, column) - by_seed(agents, f"{column}_null")


def _algorithms(table: pd.DataFrame) -> Questions:
    short, named, wide = [], [], []
    for length, agents in _whole_grids(where(table, teacher="sparse reward")).items():
        good = accurate(agents)
        short.append(_most(f"Agents with a short description, length {length}", good, "is_short"))
        short.append(
            _above_null(
                f"Agreement of the best short description, length {length}", good, "agreement", RANDOM_SWAP, None
            )
        )
        named.append(_most(f"Agents that follow a named rule, length {length}", good, "is_named"))
        wide.append(_by_width(f"Agreement of the best short description, length {length}", good, "agreement", LOWER))
        wide.append(_by_width(f"Agreement of the best named rule, length {length}", good, "named rule", None))

    taught = {teacher: accurate(where(table, teacher=teacher)) for teacher in ("shaped reward", "imitation")}
    shortest, longest = min(design.TAUGHT_STEPS), max(design.TAUGHT_STEPS)
    longer, alike = [], []
    for teacher, agents in taught.items():
        values, reference = (by_seed(agents, "agreement", length=length) for length in (longest, shortest))
        measure = f"Agreement of the best short description, {teacher}, length {longest}"
        longer.append(compare(measure, values, f"length {shortest}", reference, LOWER))
    for length in design.TAUGHT_STEPS:
        for column, name in {"agreement": "short description", "named rule": "named rule"}.items():
            rewarded, imitated = (by_seed(agents, column, length=length) for agents in taught.values())
            alike.append(
                compare(f"Agreement of the best {name}, length {length}, imitation", imitated, "reward", rewarded, SAME)
            )
    return {
        "Do most accurate agents have a short description?": short,
        "Do most follow a named rule?": named,
        "Are wide agents harder to describe?": wide,
        "Are agents on longer sequences harder to describe?": longer,
        "Do reward and imitation teach equally simple algorithms?": alike,
    }


def _choices(results: pd.DataFrame, mask: pd.DataFrame) -> Questions:
    perfect, rising = [], []
    narrow, wide = PLATEAU_CELL["d_model"]
    ours = by_seed(with_choice(results, OURS, PERFECT_CELL), "perfect")
    for name in design.CHOICES:
        if name != OURS:
            theirs = by_seed(with_choice(results, name, PERFECT_CELL), "perfect")
            perfect.append(compare(f"Perfect agents with {name}", theirs, OURS, ours, SAME))
        good = accurate(with_choice(results, name, PLATEAU_CELL))
        values, reference = (by_seed(good, "order", d_model=width) for width in (wide, narrow))
        rising.append(compare(f"Order with {name}, width {wide}", values, f"width {narrow}", reference, HIGHER))
    unmasked = compare(
        "Accuracy with no causal mask", by_seed(mask, "unmasked"), "with it", by_seed(mask, "accuracy"), SAME
    )
    return {
        "Is the share of perfect agents the same whatever the unstated choices?": perfect,
        f"Does order still rise beyond width {narrow}, whatever the choices?": rising,
        "Is a one-layer agent the same without the causal mask?": [unmasked],
    }


def _tasks(agents: pd.DataFrame) -> Questions:
    cells = {name: learnt(where(agents, cell=name)) for name in design.TASKS}
    plain = cells.pop(PLAIN)
    if agents.seed.nunique() < len(design.SEEDS):  # too few to show that two tasks are the same
        plain = plain[:0]

    def observed(name: str, needed: str | None) -> Findings:
        yield _above_null(f"Order, {name}", cells[name], "order", UNTRAINED, needed)
        yield _above_null(f"Top-1, {name}", cells[name], "top1", RANDOM_SWAP, needed)

    def as_clear(name: str) -> Findings:
        for column, measure in {"order": "Order", "top1": "Top-1"}.items():
            yield compare(
                f"{measure} above its null, {name}", _lead(cells[name], column), PLAIN, _lead(plain, column), SAME
            )

    return {
        "Do both observations survive any swaps, noise, hidden items and two layers?": [
            each for name in cells for each in observed(name, HIGHER)
        ],
        "Are they as clear there as on the paper's task?": [each for name in cells for each in as_clear(name)],
    }


def _growth(table: pd.DataFrame) -> Questions:
    at_once, better, kept = where(table, method="grown", steps=design.STEPS_BEFORE_GROWING), [], []
    for steps in design.BUDGETS:
        grown, fresh = (where(table, method=method, steps=steps) for method in ("grown", "afresh"))
        scores = {"sorted_share": "Starts that end sorted", "near_accuracy": "Accuracy on nearly sorted inputs"}
        for column, name in scores.items():
            values, reference = by_seed(grown, column), by_seed(fresh, column)
            needed = HIGHER if column == "sorted_share" else None
            better.append(compare(f"{name} after {compact(steps)} steps, grown", values, "afresh", reference, needed))
        measure = f"Choices shared with the newly grown agent after {compact(steps)} steps, grown"
        kept.append(compare(measure, by_seed(grown, "agreement"), "afresh", by_seed(fresh, "agreement"), HIGHER))
    return {
        f"Does the mechanism carry over from length {design.SHORT} to {design.LONG}, with no training?": [
            _above_null("Accuracy", at_once, "accuracy", "a random swap"),
            _above_null("Order", at_once, "order", UNTRAINED),
            _above_null("Top-1", at_once, "top1", RANDOM_SWAP),
        ],
        "Does a newly grown agent sort most inputs?": [_most("Starts that end sorted", at_once, "sorted_share")],
        "At equal steps, is growing better than training afresh?": better,
        "Does a grown agent keep its way of choosing as it trains on?": kept,
    }


def _sorters(sorters: pd.DataFrame) -> Questions:
    cells = {name: where(sorters, cell=name) for name in design.SORTERS}
    base = cells[design.BASE_SORTER]
    return {
        "Do trained sorters of ten values count?": [
            _most("Sorters that count", base, "counts"),
            _above_null("Interchanges that counting predicts", base, "count", "untrained sorters", None),
        ],
        "Do the other kinds of sorter count too?": [
            _most(f"Sorters that count, {name}", cell, "counts") for name, cell in cells.items() if cell is not base
        ],
        "Does an autoregressive sorter output the least item above its last output?": [
            _most("Changes of one output after which it does", cells[design.AUTOREGRESSIVE], "next"),
            _above_null(
                "Changes of one output after which it does", cells[design.AUTOREGRESSIVE], "next", "untrained sorters"
            ),
        ],
        "Do trained sorters rank, as the compiled one does?": [
            _most(f"Sorters that rank, {name}", cell, "ranks") for name, cell in cells.items()
        ],
    }


def _development(table: pd.DataFrame) -> Questions:
    """Counting has appeared at the first stage at which it predicts half of the interchanges."""
    table = table.sort_values("step")
    appeared, sorts = (
        table[table[column] >= 0.5].groupby("seed").step.first() for column in ("count", "sequence_accuracy")
    )
    is_before = table.step < table.seed.map(appeared)
    trusted = table.assign(llc=table.llc.where(table.reliable.astype(bool) & (table.llc > 0)))
    before = trusted[is_before].drop_duplicates("seed", keep="last")
    after = trusted[~is_before & table.seed.isin(appeared.index)].drop_duplicates("seed")
    return {
        "Does counting appear as soon as the sorter sorts?": [
            compare(
                "First step with half of the interchanges right", appeared, "half of the answers", sorts, SAME, "ratio"
            )
        ],
        "Does the learning coefficient rise as counting appears?": [
            compare(
                "LLC at the first stage with counting",
                by_seed(after, "llc"),
                "the stage before",
                by_seed(before, "llc"),
                HIGHER,
                "ratio",
            )
        ],
    }
