"""Answers to open questions: comparisons over seeds, and the one rule that puts them into words."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from sortinterp.studies import statistics
from sortinterp.studies.claims import NOT_TESTED, TOLERANCES
from sortinterp.studies.statistics import Estimate

HIGHER, LOWER, SAME, UNCLEAR = "Higher", "Lower", "Same", "Unclear"
YES, NO, PARTLY = "Yes", "No", "Partly"

_SIDES = ("value", "reference")
FEWEST_SEEDS = 5
SHARES = ("share", "flag")  # a flag is the share of models for which something holds
MARGINS = dict.fromkeys(SHARES, TOLERANCES["share"]) | {"cosine": 0.05, "rank": 0.25, "ratio": math.log2(1.5)}

RULE = (
    "Each finding compares two measurements seed by seed, with a 95% interval of the difference: a bootstrap, or "
    "Tango's score interval where each seed gives a yes or a no. The thresholds were fixed before the run. "
    "Not tested: fewer than five seeds have both. Same: the whole interval lies within a "
    "margin of zero, which is 5 points for a share, 0.05 for a cosine, 0.25 for a rank and a factor of 1.5 for a "
    "ratio. Otherwise Higher or Lower if the interval excludes zero, and Unclear if it does not. Each question names "
    "the findings that decide it, and what each must be. Yes: all are. No: some clearly are not, and none is. Partly: "
    "some are, and some clearly are not. Anything else is Unclear. Intervals are not corrected for the number of "
    "findings."
)


@dataclass(frozen=True)
class Finding:
    """One comparison. `needed` is the verdict that a Yes to its question needs; None if it only adds detail."""

    measure: str
    against: str
    scale: str
    value: float
    reference: float
    difference: Estimate
    needed: str | None

    @property
    def verdict(self) -> str:
        low, high = self.difference.low, self.difference.high
        if self.difference.count < FEWEST_SEEDS:
            return NOT_TESTED
        if max(abs(low), abs(high)) <= MARGINS[self.scale]:
            return SAME
        if low > 0:
            return HIGHER
        return LOWER if high < 0 else UNCLEAR


def compare(
    measure: str, values: pd.Series, against: str, reference: pd.Series, needed: str | None = None, scale: str = "share"
) -> Finding:
    """Compare two series with a value for each seed. On the scale `"ratio"`, means are geometric, in doublings."""
    both = pd.DataFrame({"value": values, "reference": reference}, dtype=float).dropna()
    if scale == "ratio":
        both = both.map(math.log2).astype(float)
    means = 2 ** both.mean() if scale == "ratio" else both.mean()
    if scale == "flag" and len(both) > 1 and both.isin([0, 1]).all(axis=None):
        difference = statistics.paired_shares(both.value, both.reference)
    else:
        difference = statistics.mean(both.value - both.reference) if len(both) else Estimate()
    return Finding(measure, against, scale, means["value"], means["reference"], difference, needed)


def answer(findings: Collection[Finding]) -> str:
    """The answer that the deciding findings give."""
    deciding = [each for each in findings if each.needed is not None]
    met = sum(each.verdict == each.needed for each in deciding)
    failed = any(each.verdict not in (each.needed, UNCLEAR, NOT_TESTED) for each in deciding)
    if any(each.verdict == NOT_TESTED for each in deciding):
        return NOT_TESTED
    if failed:
        return PARTLY if met else NO
    return YES if met == len(deciding) else UNCLEAR


def answers_table(topics: Mapping[str, Mapping[str, Sequence[Finding]]]) -> pd.DataFrame:
    """A row for each finding, under its topic, its question and that question's answer."""
    return pd.DataFrame(
        {"topic": topic, "question": question, "answer": answer(findings)}
        | {name: getattr(each, name) for name in ("measure", "against", "scale", "value", "reference")}
        | dict(zip(("difference", "low", "high", "seeds"), vars(each.difference).values(), strict=True))
        | {"verdict": each.verdict, "needed": each.needed}
        for topic, questions in topics.items()
        for question, findings in questions.items()
        for each in findings
    )


def _level(value: float, scale: str) -> str:
    if scale not in SHARES:
        return f"{value:.3g}" if scale == "ratio" else f"{value:.2f}"
    return ">99.9%" if 0.9995 <= value < 1 else f"{value:.1%}"


def _change(value: float, scale: str) -> str:
    if scale == "ratio":
        rounded = float(f"{2**value:.3g}")
        return f"\N{MULTIPLICATION SIGN}{rounded:,.10g}"  # 29,500 and not 2.95e+04
    return f"{100 * value:+.1f}" if scale in SHARES else f"{value:+.2f}"


def readable(answers: pd.DataFrame) -> pd.DataFrame:
    """The findings of an answers table with their numbers as text. A difference of shares is in points."""
    rows = []
    for row in answers.to_dict("records"):
        value, reference = (f": {_level(row[name], row['scale'])}" if row["seeds"] else "" for name in _SIDES)
        difference, low, high = (_change(row[name], row["scale"]) for name in ("difference", "low", "high"))
        rows.append(
            {
                "Measure": row["measure"] + value,
                "Against": row["against"] + reference,
                "Difference (95% interval)": f"{difference} ({low} to {high})" if row["seeds"] > 1 else None,
                "Seeds": row["seeds"],
                "Finding": row["verdict"],
                "Yes needs": row["needed"].lower() if isinstance(row["needed"], str) else None,
            }
        )
    return pd.DataFrame(rows)
