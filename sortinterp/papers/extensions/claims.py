"""The questions that the width paper left open, and the comparisons that decide each. They need only the tables."""

from __future__ import annotations

import pandas as pd

from sortinterp.papers.cells import Findings, Questions, above_null, accurate, between, by_seed, where
from sortinterp.papers.extensions import design
from sortinterp.papers.extensions.design import LENGTH, RATE, WIDTH, recipe_agents
from sortinterp.papers.study import Tables
from sortinterp.studies.answers import HIGHER, LOWER, SAME, Finding, answers_table, compare

NARROW, WIDE = min(design.SHAPE_WIDTHS), max(design.SHAPE_WIDTHS)
MECHANISM = {
    "order_lead": "Order above its baseline",
    "top1_lead": "Top-1 above its baseline",
    "accuracy_qk_token_only": "Accuracy if keys see only tokens",
    "accuracy_ov_position_only": "Accuracy if values see only positions",
    "donor_accuracy": "Swaps that follow a transplanted row",
}
RANKS = {"qk_token_rank": "Rank of QK's token part", "ov_position_rank": "Rank of OV's position part"}
_SCORES = {"accuracy": "Accuracy", "order": "Order"}
_APART = "heads trained apart"
_TABLES = ("QK", "OV")
_METHODS = {"prune": "pruning", "quantize": "quantisation"}


def answers(tables: Tables) -> pd.DataFrame:
    """The study's answers table."""
    results = tables["results"]
    return answers_table(
        {
            "lengths": _lengths(results),
            "imitation": _imitation(tables["teachers"]),
            "heads": {"Do heads specialise?": list(_heads(results))},
            "layers": {"Does a second layer leave the mechanism as it is?": list(_layers(tables["teachers"]))},
            "compression": _compression(results, design.with_shares_kept(tables["compression"])),
            "width": _width(where(results, sweep="shapes")),
        }
    )


def _lengths(results: pd.DataFrame) -> Questions:
    shortest, middle, longest = design.LENGTHS
    agents = recipe_agents(results)

    def at_lengths(score: str, name: str, null: str, needed: str | None) -> Findings:
        for length in (middle, longest):
            cell = where(accurate(agents), length=length, d_model=WIDTH)
            yield above_null(f"{name}, length {length}", cell, score, null, needed)

    def width_needed(length: int, other: int, needed: str | None = None) -> Finding:
        widths, others = (design.widths_needed(results, each) for each in (length, other))
        return compare(f"Narrowest accurate width, length {length}", widths, f"length {other}", others, needed, "ratio")

    return {
        f"Is attention still ordered at lengths {middle} and {longest}?": [
            *at_lengths("order", "Order", "untrained agents", HIGHER)
        ],
        f"Is the swap at the largest gap more often than chance at lengths {middle} and {longest}?": [
            *at_lengths("top1", "Top-1", "a random correct swap", HIGHER),
            *at_lengths("top2", "Top-2", "a random correct swap", None),
        ],
        "Does the width needed grow with length?": [
            width_needed(longest, shortest, HIGHER),
            width_needed(middle, shortest),
            width_needed(longest, middle),
        ],
    }


def _alike(first: pd.DataFrame, name: str, second: pd.DataFrame, against: str) -> Findings:
    """Whether two groups of agents have one mechanism."""
    for column, measure in MECHANISM.items():
        yield between(f"{measure}, {name}", column, (first, second), against, SAME)
    yield between(f"Accuracy, {name}", "accuracy", (first, second), against)


def _imitation(teachers: pd.DataFrame) -> Questions:
    taught, rewarded = where(teachers, teacher="imitation", n_layers=1), where(teachers, teacher="reward")
    both = taught, rewarded
    shared = "Choices shared with reward agents of other seeds, imitation"
    findings = [
        between("Likeness of OV to adjacent differences, imitation", "cosine", both, "reward", SAME, "cosine"),
        between(shared, "agreement", both, "reward", SAME),
        *_alike(taught, "imitation", rewarded, "reward"),
        above_null(shared, taught, "agreement", "a random correct swap"),
    ]
    return {"Does imitation give the same circuit as reward?": findings}


def _layers(teachers: pd.DataFrame) -> Findings:
    one, two = (where(teachers, teacher="imitation", n_layers=layers) for layers in (1, 2))
    yield from _alike(two, "two layers", one, "one layer")
    without = by_seed(two, "accuracy_without_least")
    yield compare("Accuracy without the less needed layer", without, "with both", by_seed(two, "accuracy"))


def _heads(results: pd.DataFrame) -> Findings:
    base = where(results, sweep="recipe", length=LENGTH, d_model=WIDTH)
    for count in design.HEADS:
        cell = where(base, n_heads=count)
        for measure, column, against, reference, needed in [
            (f"Accuracy of the best of {count} heads alone", "accuracy_best_alone", "all heads", "accuracy", LOWER),
            (f"Division of the swaps among {count} heads", "division", _APART, "division_null", HIGHER),
            (f"Accuracy without the least needed of {count}", "accuracy_without_least", "all heads", "accuracy", None),
        ]:
            yield compare(measure, by_seed(cell, column), against, by_seed(cell, reference), needed)
        yield above_null(f"Agents of {count} heads with both orientations", cell, "opposed", _APART, None, "flag")
        yield between(
            f"Order of the best of {count} heads", "order", (cell, where(base, n_heads=1)), "a one-head agent"
        )


def _compression(results: pd.DataFrame, kept: pd.DataFrame) -> Questions:
    if not set(design.COMPRESSED_WIDTHS) <= set(where(recipe_agents(results), length=LENGTH).d_model):
        kept = kept[:0]  # these findings are means over all the widths
    narrow, wide = min(design.COMPRESSED_WIDTHS), max(design.COMPRESSED_WIDTHS)
    first, robust = [], []
    for method, name in _METHODS.items():
        cell = where(kept, method=method)
        accuracy, order = by_seed(cell, "accuracy_kept"), by_seed(cell, "order_kept")
        first.append(compare(f"Accuracy kept under {name}", accuracy, "order kept", order, LOWER))
        for score, needed in (("accuracy", HIGHER), ("order", None)):
            wider, narrower = (by_seed(cell, f"{score}_kept", d_model=width) for width in (wide, narrow))
            measure = f"{_SCORES[score]} kept under {name}, width {wide}"
            robust.append(compare(measure, wider, f"width {narrow}", narrower, needed))
    return {"Does accuracy go before order?": first, "Are wide agents more robust?": robust}


def _scores(first: pd.DataFrame, name: str, second: pd.DataFrame, against: str, needed: str | None) -> Findings:
    for column, measure in _SCORES.items():
        yield between(f"{measure}, {name}", column, (first, second), against, needed)


def _width(shapes: pd.DataFrame) -> Questions:
    usual, square, factor = where(shapes, learning_rate=RATE), shapes[shapes.d_model == shapes.d_head], WIDE // NARROW
    narrow, wide = (where(square, d_model=width, learning_rate=RATE) for width in (NARROW, WIDE))
    hurried = where(square, d_model=NARROW, learning_rate=RATE * factor)
    slowed = where(square, d_model=WIDE, learning_rate=RATE / factor)
    narrow_name, wide_name = f"width {NARROW}", f"width {WIDE}"
    hurried_name, slowed_name = f"{narrow_name} at {factor} times the rate", f"{wide_name} at 1/{factor} of the rate"

    def effect(size: str) -> list[Finding]:
        whole = usual if set(design.SHAPE_WIDTHS) <= set(usual[size]) else usual[:0]  # a mean over the other size
        large, small = (where(whole, **{size: width}) for width in (WIDE, NARROW))
        return list(_scores(large, f"{size} {WIDE}", small, f"{size} {NARROW}", HIGHER))

    def widened(column: str, measure: str, scale: str, needed: str | None = HIGHER) -> Finding:
        return between(f"{measure}, {wide_name}", column, (wide, narrow), narrow_name, needed, scale)

    def trained(column: str, measure: str) -> Finding:
        return above_null(f"{measure}, {wide_name}", wide, column, "before training", None, "rank")

    return {
        "Does width help at the paper's settings?": [*_scores(wide, wide_name, narrow, narrow_name, HIGHER)],
        "Does d_model help, with d_head held fixed?": effect("d_model"),
        "Does d_head help, with d_model held fixed?": effect("d_head"),
        "Does a wider model move its tables faster?": [
            *(widened(f"{table.lower()}_speed", f"Change of {table} in an update", "ratio") for table in _TABLES),
            *(widened(f"{table.lower()}_first_speed", f"First change of {table}", "ratio", None) for table in _TABLES),
        ],
        "Does a higher learning rate help a narrow agent?": [
            *_scores(hurried, hurried_name, narrow, "the paper's rate", HIGHER)
        ],
        "Does width still help, with width times learning rate held fixed?": [
            *_scores(wide, wide_name, hurried, hurried_name, HIGHER),
            *_scores(slowed, slowed_name, narrow, narrow_name, HIGHER),
        ],
        "Do wide agents learn tables of higher rank?": [
            *(widened(column, measure, "rank") for column, measure in RANKS.items()),
            *(trained(column, measure) for column, measure in RANKS.items()),
        ],
    }
