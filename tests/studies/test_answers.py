import numpy as np
import pandas as pd
import pytest

from sortinterp.studies import answers, statistics
from sortinterp.studies.answers import HIGHER, SAME, compare

WOBBLE = pd.Series([-1, 1] * 5)


def finding(shift, spread=0.01, needed=HIGHER, seeds=10):
    return compare("a", 0.5 + shift + spread * WOBBLE[:seeds], "b", pd.Series([0.5] * 10), needed)


@pytest.mark.parametrize(
    ("made", "verdict"),
    [
        (finding(0.2), "Higher"),
        (finding(-0.2), "Lower"),
        (finding(0.02), "Same"),  # above zero, but too little to matter
        (finding(0, spread=0.3), "Unclear"),
        (finding(0.2, seeds=4), "Not tested"),
        (finding(0.2, seeds=0), "Not tested"),
    ],
)
def test_a_verdict_follows_the_interval(made, verdict):
    assert made.verdict == verdict


@pytest.mark.parametrize(
    ("findings", "expected"),
    [
        ([finding(0.2), finding(-0.2, needed=None)], "Yes"),
        ([finding(0, needed=SAME)], "Yes"),
        ([finding(0.2), finding(0)], "Partly"),
        ([finding(-0.2), finding(0, spread=0.3)], "No"),
        ([finding(0.2), finding(0, spread=0.3)], "Unclear"),
        ([finding(0, spread=0.3, needed=SAME)], "Unclear"),  # a wide interval is no evidence of sameness
        ([finding(0.2), finding(0.2, seeds=2)], "Not tested"),
    ],
)
def test_an_answer_follows_its_deciding_findings(findings, expected):
    assert answers.answer(findings) == expected


def of_flags(count, reference):
    return compare("a", pd.Series(np.arange(10) < count), "b", pd.Series(reference), scale="flag")


def test_ten_seeds_that_agree_on_a_flag_leave_room_for_others():
    made, unlike = of_flags(0, [False] * 10), statistics.share([False] * 10).high
    assert (made.difference.low, made.difference.high) == pytest.approx((-unlike, unlike), abs=2e-4)
    assert made.verdict == "Unclear"


@pytest.mark.parametrize("count", range(11))
def test_a_flag_against_its_opposite_has_wilsons_interval(count):
    made, share = of_flags(count, np.arange(10) >= count).difference, statistics.share(np.arange(10) < count)
    assert (made.low, made.high) == pytest.approx((2 * share.low - 1, 2 * share.high - 1), abs=2e-4)


def test_more_flags_raise_the_interval_and_it_leaves_zero_where_mcnemars_test_does():
    lows = np.array([of_flags(count, [False] * 10).difference.low for count in range(11)])
    assert (np.diff(lows) > 0).all()
    assert (lows > 0).tolist() == [count > 1.96**2 for count in range(11)]


def test_seeds_are_paired_by_label():
    values = pd.Series(np.linspace(0, 1, 10))
    made = compare("a", (values + 0.1)[::-1], "b", values.drop(3))
    assert (made.difference.count, made.difference.low, made.difference.high) == pytest.approx((9, 0.1, 0.1))


def test_numbers_are_written_on_their_scale():
    ratio = compare("Width", pd.Series([8, 32] * 3), "short", pd.Series([2, 8] * 3), HIGHER, "ratio")
    near_miss = compare("Accuracy", pd.Series([0.99999] * 5), "all", pd.Series([1.0] * 5))
    rows = answers.readable(answers.answers_table({"topic": {"Why?": [ratio, near_miss]}}))
    assert rows.Measure.tolist() == ["Width: 16", "Accuracy: >99.9%"]
    assert rows.Against.tolist() == ["short: 4", "all: 100.0%"]
    assert rows.iloc[0, 2] == "x4 (x4 to x4)".replace("x", "\N{MULTIPLICATION SIGN}")
