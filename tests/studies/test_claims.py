import math

import pytest

from sortinterp.studies import claims
from sortinterp.studies.statistics import Estimate

NEVER = Estimate(math.inf, math.inf, math.inf, 9)


@pytest.mark.parametrize(
    ("paper", "ours", "scale", "trend", "verdict"),
    [
        (0.9, Estimate(), "share", True, "Not tested"),
        (0.9, Estimate(0.9, count=1), "share", True, "Not tested"),
        (0.9, Estimate(0.9, 0.79, 1.0, 9), "share", True, "Not tested"),
        (0.9, Estimate(0.9, 0.8, 1.0, 9), "share", False, "Reproduced"),
        (0.9, Estimate(0.85, 0.84, 0.86, 9), "share", False, "Reproduced"),
        (0.9, Estimate(0.82, 0.74, 0.91, 9), "share", False, "Reproduced"),
        (0.9, Estimate(0.849, 0.84, 0.86, 9), "share", True, "Same direction"),
        (0.9, Estimate(0.849, 0.84, 0.86, 9), "share", False, "Not reproduced"),
        (0.9, Estimate(0.849, 0.84, 0.86, 9), "share", None, "Not tested"),
        (0.9, Estimate(0.89, 0.88, 0.9, 9), "share", None, "Reproduced"),
        (0.56, Estimate(0.47, 0.4, 0.5, 9), "r2", False, "Reproduced"),
        (0.56, Estimate(0.45, 0.4, 0.5, 9), "r2", False, "Not reproduced"),
        (6, Estimate(4, 4, 4, 9), "width", False, "Reproduced"),
        (30, Estimate(48, 48, 64, 9), "width", False, "Not reproduced"),
        (30, Estimate(32, 12, 64, 9), "width", True, "Not tested"),
        (30, Estimate(32, 32, math.inf, 9), "width", True, "Not tested"),
        (30, NEVER, "width", True, "Same direction"),
        (50, Estimate(0, 0, 0, 9), "step", False, "Not reproduced"),
        (3, Estimate(5, 1, 90, 9), "number", False, "Reproduced"),
    ],
)
def test_the_rule_for_a_number(paper, ours, scale, trend, verdict):
    assert claims.number("claim", paper, ours, scale, trend=trend).verdict == verdict


@pytest.mark.parametrize(
    ("difference", "verdict"),
    [
        (Estimate(0.05, 0.01, 0.1, 9), "Reproduced"),
        (Estimate(0.05, 0.0, 0.1, 9), "Not reproduced"),
        (Estimate(-0.05, -0.1, -0.01, 9), "Not reproduced"),
        (Estimate(0.3, 0.1, 0.5, 9), "Not tested"),
        (Estimate(0.3, count=1), "Not tested"),
    ],
)
def test_a_comparison_needs_an_interval_that_excludes_zero(difference, verdict):
    assert claims.comparison("claim", difference, "share").verdict == verdict


def test_numbers_read_in_the_units_of_their_scale():
    table = claims.claims_table(
        [
            claims.number("a", 0.992, Estimate(0.9, 0.85, 0.95, 9), "share"),
            claims.number("b", 30, NEVER, "width"),
            claims.comparison("c", Estimate(0.05, -0.01, 0.1, 9), "share"),
            claims.number("d", 0.56, Estimate(), "r2"),
        ]
    )
    assert claims.readable(table)[["Paper", "Ours", "95% interval"]].to_numpy().tolist() == [
        ["99.2%", "90.0%", "85.0% to 95.0%"],
        ["30", "never", ""],
        ["above 0", "+5.0 points", "-1.0 to +10.0"],
        ["0.56", "", ""],
    ]


@pytest.mark.parametrize(
    ("seeds", "verdict", "note"),
    [([3, 10], "Reproduced", ""), ([3, 2], "Not tested", "the run has 2"), ([10, 0, 0], "Not tested", "1 of the 3")],
)
def test_a_verdict_needs_three_seeds_in_each_cell(seeds, verdict, note):
    claim = claims.needing(seeds, claims.number("claim", 0.9, Estimate(0.9, 0.88, 0.92, 9), "share"))
    assert (claim.verdict, claim.ours.value, note in claim.note) == (verdict, 0.9, True)
