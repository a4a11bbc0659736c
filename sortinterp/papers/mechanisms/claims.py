"""The mechanisms study's questions, and the comparisons that decide each. They need only the tables."""

from __future__ import annotations

import pandas as pd

from sortinterp.papers.cells import Questions, above_null, accurate, between, by_seed, where
from sortinterp.papers.mechanisms import design
from sortinterp.papers.mechanisms.design import OURS, PERFECT_CELL, PLAIN, PLATEAU_CELL, learnt, with_choice
from sortinterp.papers.study import Tables
from sortinterp.papers.width.design import WIDE_ABOVE, WIDTHS
from sortinterp.studies.answers import HIGHER, LOWER, SAME, Finding, answers_table, compare
from sortinterp.views.runs.sweeps import compact

ORDERS = {"order": "Order in attention", "vote_order": "Order in the votes"}
UNTRAINED, RANDOM_SWAP = "untrained agents", "a random correct swap"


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
            "generating": _generating(design.sorting_well(tables["generating"])),
            "gaps": _gaps(design.sorting_well(tables["gaps"])),
        }
    )


def _most(measure: str, models: pd.DataFrame, column: str) -> Finding:
    """Whether a flag holds for more of the models than not."""
    share = by_seed(models, column)
    return compare(measure, share, "the rest", 1 - share, HIGHER, "flag")


def _whole_grids(agents: pd.DataFrame) -> dict[int, pd.DataFrame]:
    """The agents of each length; none where a width is missing, since findings are means over widths."""
    cells = {length: where(agents, length=length) for length in design.STEPS}
    return {length: cell if set(WIDTHS) <= set(cell.d_model) else cell[:0] for length, cell in cells.items()}


def _by_width(measure: str, agents: pd.DataFrame, column: str, needed: str | None) -> Finding:
    wide, narrow = agents[agents.d_model > WIDE_ABOVE], agents[agents.d_model <= WIDE_ABOVE]
    return between(f"{measure}, wide", column, (wide, narrow), "narrow", needed)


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
        narrow.append(above_null(names["vote_order"], slim, "vote_order", UNTRAINED, HIGHER))
        narrow.append(above_null(names["order"], slim, "order", UNTRAINED))

        halfway = learnt(stages[stages.path.isin(good.path)]).sort_values("step").drop_duplicates("path")
        early = {name: _lead(halfway, name) / _lead(good, name) for name in ORDERS}
        measure = f"Share of the final lead over the baseline at half of the accuracy, length {length}, votes"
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
        good, agreement = accurate(agents), f"Agreement of the best short description, length {length}"
        short.append(_most(f"Agents with a short description, length {length}", good, "is_short"))
        short.append(above_null(agreement, good, "agreement", RANDOM_SWAP))
        named.append(_most(f"Agents that follow a named rule, length {length}", good, "is_named"))
        wide.append(_by_width(agreement, good, "agreement", LOWER))
        wide.append(_by_width(f"Agreement of the best named rule, length {length}", good, "named rule", None))

    taught = {teacher: accurate(where(table, teacher=teacher)) for teacher in ("shaped reward", "imitation")}
    shortest, longest = min(design.TAUGHT_STEPS), max(design.TAUGHT_STEPS)
    longer, alike, others = [], [], []
    for teacher, agents in taught.items():
        others.append(_most(f"Agents with a short description, {teacher}", agents, "is_short"))
        values, reference = (by_seed(agents, "agreement", length=length) for length in (longest, shortest))
        measure = f"Agreement of the best short description, {teacher}, length {longest}"
        longer.append(compare(measure, values, f"length {shortest}", reference, LOWER))
    for length in design.TAUGHT_STEPS:
        rewarded, imitated = (where(agents, length=length) for agents in taught.values())
        for column, name in {"agreement": "short description", "named rule": "named rule"}.items():
            measure = f"Agreement of the best {name}, length {length}, imitation"
            alike.append(between(measure, column, (imitated, rewarded), "reward", SAME))
    return {
        "With the sparse reward, do most accurate agents have a short description?": short,
        "Do most of those agents follow a named rule?": named,
        "Are the wide ones harder to describe?": wide,
        "With the shaped reward or imitation, do most have a short description?": others,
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
            perfect.append(compare(f"Perfect agents with {name}", theirs, OURS, ours, SAME, "flag"))
        good = accurate(with_choice(results, name, PLATEAU_CELL))
        values, reference = (by_seed(good, "order", d_model=width) for width in (wide, narrow))
        rising.append(compare(f"Order with {name}, width {wide}", values, f"width {narrow}", reference, HIGHER))
    masked, unmasked = by_seed(mask, "accuracy"), by_seed(mask, "unmasked")
    same_without = compare("Accuracy with no causal mask", unmasked, "with it", masked, SAME)
    return {
        "Is the share of perfect agents the same whatever the unstated choices?": perfect,
        f"Does order still rise beyond width {narrow}, whatever the choices?": rising,
        "Is a one-layer agent the same without the causal mask?": [same_without],
    }


def _tasks(agents: pd.DataFrame) -> Questions:
    cells = {name: learnt(where(agents, cell=name)) for name in design.TASKS}
    plain = cells.pop(PLAIN)
    if agents.seed.nunique() < len(design.SEEDS):  # too few to show that two tasks are the same
        plain = plain[:0]

    survive, as_clear = [], []
    for name, cell in cells.items():
        for column, measure, null in [("order", "Order", UNTRAINED), ("top1", "Top-1", RANDOM_SWAP)]:
            survive.append(above_null(f"{measure}, {name}", cell, column, null, HIGHER))
            lead, plain_lead = _lead(cell, column), _lead(plain, column)
            as_clear.append(compare(f"{measure} above its baseline, {name}", lead, PLAIN, plain_lead, SAME))
    return {
        "Do both observations survive any swaps, noise, hidden items and two layers?": survive,
        "Are they as clear there as on the paper's task?": as_clear,
    }


def _growth(table: pd.DataFrame) -> Questions:
    at_once, better, kept = where(table, method="grown", steps=design.STEPS_BEFORE_GROWING), [], []
    for steps in design.BUDGETS:
        grown, fresh = (where(table, method=method, steps=steps) for method in ("grown", "afresh"))
        scores = {"sorted_share": "Inputs that end sorted", "near_accuracy": "Accuracy on nearly sorted inputs"}
        for column, name in scores.items():
            needed = HIGHER if column == "sorted_share" else None
            better.append(
                between(f"{name} after {compact(steps)} steps, grown", column, (grown, fresh), "afresh", needed)
            )
        measure = f"Choices shared with the newly grown agent after {compact(steps)} steps, grown"
        kept.append(between(measure, "agreement", (grown, fresh), "afresh", HIGHER))
    return {
        f"Does the mechanism carry over from length {design.SHORT} to {design.LONG}, with no training?": [
            above_null("Accuracy", at_once, "accuracy", "a random swap", HIGHER),
            above_null("Order", at_once, "order", UNTRAINED, HIGHER),
            above_null("Top-1", at_once, "top1", RANDOM_SWAP, HIGHER),
        ],
        "Does a newly grown agent sort most inputs?": [_most("Inputs that end sorted", at_once, "sorted_share")],
        "At equal steps, is growing better than training afresh?": better,
        "Does a grown agent keep its way of choosing as it trains on?": kept,
    }


def _sorters(sorters: pd.DataFrame) -> Questions:
    cells = {name: where(sorters, cell=name) for name in design.SORTERS}
    base = cells[design.BASE_SORTER]
    return {
        "Do one-pass sorters of ten values count?": [
            _most("Sorters that count", base, "counts"),
            above_null("Interchanges that counting predicts", base, "count", "untrained sorters"),
        ],
        "Do the other kinds of one-pass sorter count too?": [
            _most(f"Sorters that count, {name}", cell, "counts") for name, cell in cells.items() if cell is not base
        ],
        "Do one-pass sorters rank, as the compiled one does?": [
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
            between("LLC at the first stage with counting", "llc", (after, before), "the stage before", HIGHER, "ratio")
        ],
    }


def _generating(sorters: pd.DataFrame) -> Questions:
    cells = {name: where(sorters, cell=name) for name in design.GENERATING}
    distinct = {name: cell for name, cell in cells.items() if design.GENERATING[name].get("unique")}
    follows = "Outputs that follow a changed last output"
    by_repeats = where(sorters, unique=False), where(sorters, unique=True)
    by_layers = where(sorters, n_layers=2), where(sorters, n_layers=1)
    return {
        "Without repeats, do generating sorters run the successor program?": [
            _most(f"Sorters that run it, {name}", cell, "successor") for name, cell in distinct.items()
        ],
        "With repeats, does the decompiler find a program?": [
            _most(f"Sorters with a program, {name}", cell, "has_program")
            for name, cell in cells.items()
            if name not in distinct
        ],
        "Do they follow a changed last output, by reading their input?": [
            above_null(f"{follows}, {name}", cell, "next", "given other items", HIGHER) for name, cell in cells.items()
        ],
        "Do repeats and a second layer each make them follow it less?": [
            between(f"{follows}, repeats", "next", by_repeats, "no repeats", LOWER),
            between(f"{follows}, two layers", "next", by_layers, "one layer", LOWER),
        ],
    }


def _gaps(sorters: pd.DataFrame) -> Questions:
    """We predict that small gaps bring suppression, and that the larger gaps of uniform inputs bring a split."""
    sorters = sorters.assign(unproved=(1 - sorters.proved).clip(lower=design.LEAST_UNPROVED))
    cells = {name: where(sorters, cell=name) for name in design.WINDOWS}
    small, mixed, uniform = design.SMALL_GAPS, design.MIXED_GAPS, design.UNIFORM

    def against_uniform(measure: str, column: str, cell: str, *rule: str | None) -> Finding:
        return between(f"{measure}, trained on {cell}", column, (cells[cell], cells[uniform]), uniform, *rule)

    splits, suppresses, unproved = "Heads split the values", "One head suppresses", "Share of inputs left unproved"
    return {
        "Do small gaps in training turn a split of the values into copy suppression?": [
            against_uniform(splits, "splits", small, LOWER, "flag"),
            against_uniform(suppresses, "suppresses", small, HIGHER, "flag"),
            _most(f"{suppresses}, trained on {small}", cells[small], "suppresses"),
            above_null(f"{splits}, trained on {uniform}", cells[uniform], "splits", "untrained", None, "flag"),
        ],
        "Do small gaps in training bring more errors on uniform inputs, and fewer on clustered ones?": [
            against_uniform("Error rate on uniform inputs", "errors", small, HIGHER, "ratio"),
            against_uniform("Error rate on clustered inputs", "clustered_errors", small, LOWER, "ratio"),
            against_uniform("Error rate on uniform inputs", "errors", mixed, None, "ratio"),
            against_uniform("Error rate on clustered inputs", "clustered_errors", mixed, None, "ratio"),
        ],
        "After training on small gaps, do the failures that are found lie at wide gaps?": [
            above_null(
                f"Inputs of the worst condition with a wide gap, trained on {name}",
                cell,
                "wide",
                "all inputs",
                HIGHER if name == small else None,
            )
            for name, cell in cells.items()
        ],
        "Do small gaps in training lower the share that can be proved?": [
            against_uniform(unproved, "unproved", small, HIGHER, "ratio")
        ],
        "Do mixed gaps raise it?": [against_uniform(unproved, "unproved", mixed, LOWER, "ratio")],
    }
