"""A paper's claims beside our measurements, and the one rule that gives each its verdict."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import pandas as pd

from sortinterp import checks
from sortinterp.studies.statistics import Estimate

REPRODUCED = "Reproduced"
SAME_DIRECTION = "Same direction"
NOT_REPRODUCED = "Not reproduced"
NOT_TESTED = "Not tested"

# Widths and steps are compared by ratio. A plain number has no tolerance: only our interval counts.
TOLERANCES = {"share": 0.05, "r2": 0.1, "width": math.log(1.5), "step": math.log(1.5), "number": 0.0}
_RATIO_SCALES = ("width", "step")
_ROUNDING = 1e-12
FEWEST_SEEDS = 3  # the bootstrap interval of two seeds holds the true mean only half of the time

RULE = (
    "Reproduced: the paper's value is within one tolerance of ours, or inside our 95% interval. Same direction: the "
    "trend or comparison holds, the number does not. Not reproduced: neither, which with few seeds need not mean that "
    "the claim is false. Not tested: the run has fewer than three seeds in a cell of the grid that the claim needs, or "
    "our interval is wider than four tolerances. A tolerance is 5 points for a share, 0.1 for r², and a factor of 1.5 "
    "for a width or a step. The tolerances were fixed before the run. A claim that one thing is lower than another "
    "needs an interval of the difference that excludes zero."
)


@dataclass(frozen=True)
class Claim:
    """One row of a claims table. `paper` is NaN for a comparison, where `ours` is the difference."""

    claim: str
    scale: str
    paper: float
    ours: Estimate
    verdict: str
    note: str = ""


def _distance(a: float, b: float, scale: str) -> float:
    if a == b:
        return 0.0
    if scale in _RATIO_SCALES:
        return abs(math.log(a) - math.log(b)) if min(a, b) > 0 else math.inf
    return abs(a - b)


def _why_untested(ours: Estimate, scale: str) -> str:
    """Why `ours` cannot decide a claim, or nothing if it can."""
    tolerance = TOLERANCES[checks.one_of("scale", scale, TOLERANCES)]
    if math.isnan(ours.value):
        return "The run lacks these models."
    if not ours.has_interval:
        return "Too few models for an interval."
    if tolerance and _distance(ours.low, ours.high, scale) > 4 * tolerance + _ROUNDING:
        return "Our interval is wider than four tolerances."
    return ""


def number(
    claim: str, paper: float, ours: Estimate, scale: str, *, trend: bool | None = False, note: str = ""
) -> Claim:
    """Judge a claim that states a number.

    Args:
        claim: The claim in words.
        paper: The paper's value; a share is a fraction.
        ours: Our estimate. `Estimate()` stands for a cell that the run lacks, and infinity for "never".
        scale: `"share"`, `"r2"`, `"width"`, `"step"` or `"number"`.
        trend: Whether the trend or comparison behind the number holds; None if the run cannot tell.
        note: What a reader needs besides, such as which trend was asked for.
    """
    if reason := _why_untested(ours, scale):
        return Claim(claim, scale, paper, ours, NOT_TESTED, reason)
    if _distance(paper, ours.value, scale) <= TOLERANCES[scale] + _ROUNDING or ours.low <= paper <= ours.high:
        return Claim(claim, scale, paper, ours, REPRODUCED, note)
    if trend is None:
        return Claim(claim, scale, paper, ours, NOT_TESTED, "The number differs, and the run cannot test the trend.")
    return Claim(claim, scale, paper, ours, SAME_DIRECTION if trend else NOT_REPRODUCED, note)


def comparison(claim: str, difference: Estimate, scale: str, *, note: str = "") -> Claim:
    """Judge a claim that `difference` is positive. A difference of widths or steps has the scale `"number"`."""
    checks.one_of("scale", scale, ["share", "r2", "number"])
    if reason := _why_untested(difference, scale):
        return Claim(claim, scale, math.nan, difference, NOT_TESTED, reason)
    return Claim(claim, scale, math.nan, difference, REPRODUCED if difference.is_positive else NOT_REPRODUCED, note)


def needing(seeds: Iterable[int], claim: Claim) -> Claim:
    """`claim`, left untested unless each of its cells has enough `seeds`. What was measured stays in the row."""
    seeds = list(seeds)
    if min(seeds) >= FEWEST_SEEDS or math.isnan(claim.ours.value):
        return claim
    if 0 in seeds:
        reason = (
            f"Ours is from {len(seeds) - seeds.count(0)} of the {len(seeds)} cells of the grid that the claim is about."
        )
    else:
        reason = f"A verdict needs {FEWEST_SEEDS} seeds in each cell, and the run has {min(seeds)}."
    return replace(claim, verdict=NOT_TESTED, note=reason)


def claims_table(claims: Iterable[Claim]) -> pd.DataFrame:
    """A row for each claim: `claim, scale, paper, ours, low, high, models, verdict, note`."""
    rows = [(c.claim, c.scale, c.paper, *vars(c.ours).values(), c.verdict, c.note) for c in claims]
    return pd.DataFrame(rows, columns=["claim", "scale", "paper", "ours", "low", "high", "models", "verdict", "note"])


def _in_words(value: float, scale: str, *, signed: bool = False) -> str:
    if not math.isfinite(value):
        return "" if math.isnan(value) else "never"
    sign = "+" if signed else ""
    if scale == "share":
        return f"{100 * value:{sign}.1f}" + ("" if signed else "%")
    return f"{value:,.0f}" if scale in _RATIO_SCALES else f"{value:{sign}.{'2f' if scale == 'r2' else '3g'}}"


def readable(claims: pd.DataFrame) -> pd.DataFrame:
    """A claims table with its numbers as text, for a page or a terminal."""
    rows = []
    for row in claims.to_dict("records"):
        compared = math.isnan(row["paper"])
        ours, low, high = (_in_words(row[name], row["scale"], signed=compared) for name in ("ours", "low", "high"))
        rows.append(
            {
                "Claim": row["claim"],
                "Paper": "above 0" if compared else _in_words(row["paper"], row["scale"]),
                "Ours": ours + (" points" if ours and compared and row["scale"] == "share" else ""),
                "95% interval": f"{low} to {high}" if low and low != "never" else "",
                "Models": row["models"],
                "Verdict": row["verdict"],
                "Note": "" if pd.isna(row["note"]) else row["note"],
            }
        )
    return pd.DataFrame(rows)
