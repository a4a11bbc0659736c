import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sortinterp.studies import statistics

WIDTHS = np.repeat([2, 4, 8, 16, 32, 64, 128], 10)


def noise(count, spread=1.0, seed=0):
    return np.random.default_rng(seed).normal(0, spread, count)


def test_the_interval_of_a_mean_is_scipys():
    values = noise(40) ** 2
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=1).confidence_interval
    ours = statistics.mean(values)
    assert (ours.value, ours.count) == (pytest.approx(values.mean()), 40)
    assert (ours.low, ours.high) == pytest.approx(expected, abs=0.03)


def test_resampling_is_over_seeds_within_a_width():
    values = WIDTHS + noise(70, 0.01)
    within = statistics.mean(values, within=WIDTHS)
    standard_error = np.sqrt(values.reshape(7, 10).var(axis=1).mean() / 70)
    assert within.high - within.low == pytest.approx(2 * 1.96 * standard_error, rel=0.07)
    for rows in statistics.resamples(70, WIDTHS):
        assert (WIDTHS[rows] == WIDTHS).all()


def test_cells_may_be_labelled_by_several_columns_in_any_order():
    cells = pd.DataFrame({"length": [6, 8] * 6, "reward": ["a", "a", "b", "b"] * 3}, index=range(20, 8, -1))
    rows = next(statistics.resamples(12, cells))
    assert (rows % 4 == np.arange(12) % 4).all()
    assert set(rows[:, 1]) == {1, 5, 9}


@pytest.mark.parametrize(
    "estimate",
    [
        statistics.mean([0.5]),
        statistics.mean([0.5, np.nan, None]),
        statistics.mean([0.1, 0.5, 0.9], within=[2, 4, 8]),
        statistics.share([True]),
        statistics.difference([1.0], [0.1, 0.2, 0.3]),
        statistics.fit([0, 1], [0, 1]).slope,
        statistics.levels_off([2, 32, 64], [0.5, 1, 1]),
    ],
)
def test_one_seed_gives_a_value_and_no_interval(estimate):
    assert math.isfinite(estimate.value)
    assert math.isnan(estimate.low)
    assert math.isnan(estimate.high)
    assert not estimate.is_positive


def test_no_models_give_no_value():
    for estimate in (
        statistics.mean([]),
        statistics.share([]),
        statistics.fit([], []).r2,
        statistics.levels_off([], []),
    ):
        assert math.isnan(estimate.value)
        assert estimate.count == 0


def test_a_summary_keeps_widths_apart():
    table = pd.DataFrame({"width": [*WIDTHS, 256], "score": [*(WIDTHS + noise(70, 0.01)), 1.0]})
    points = statistics.summary(table, "score", "width")
    assert points["count"].tolist() == [10] * 7 + [1]
    assert ((points.high - points.low)[:7] < 0.03).all()
    assert points.low.isna().tolist() == [False] * 7 + [True]


def test_intervals_cover_the_true_mean_about_as_often_as_they_say():
    estimates = [statistics.mean(noise(30, seed=seed)) for seed in range(200)]
    assert 0.89 < np.mean([each.low < 0 < each.high for each in estimates]) < 0.98


@given(st.lists(st.booleans(), min_size=2, max_size=300))
def test_the_interval_of_a_share_is_wilsons(flags):
    expected = stats.binomtest(sum(flags), len(flags)).proportion_ci(method="wilson")
    ours = statistics.share(flags)
    assert (ours.low, ours.high) == pytest.approx(expected)


def test_a_difference_has_the_spread_of_both_groups():
    higher, lower = 1 + noise(200), noise(200, 2, seed=1)
    expected = 2 * 1.96 * math.sqrt(higher.var() / 200 + lower.var() / 200)
    gaps = np.full(200, np.nan)
    for ours in (
        statistics.difference(higher, lower),
        statistics.difference([*higher, *gaps], [*gaps, *lower], within=np.repeat([0, 1], 200)),
    ):
        assert ours.value == pytest.approx(higher.mean() - lower.mean())
        assert ours.high - ours.low == pytest.approx(expected, rel=0.07)
    assert statistics.difference(higher, higher).high > 0.1  # separate groups are resampled separately


def test_a_fit_and_its_band_match_least_squares():
    x = np.linspace(0, 1, 300)
    y = 2 * x + 1 + noise(300, 0.5)
    expected, ours = stats.linregress(x, y), statistics.fit([*x, 0.5], [*y, np.nan])
    assert (ours.slope.value, ours.intercept.value) == pytest.approx((expected.slope, expected.intercept))
    assert ours.r2.value == pytest.approx(expected.rvalue**2)
    band = ours.band([0, 0.5, 1])
    errors = expected.stderr * np.sqrt(x.var() + (band.x - x.mean()) ** 2)
    np.testing.assert_allclose(band.high - band.low, 2 * 1.96 * errors, rtol=0.15)


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        ([0.5, 0.9, 0.97, 0.99, 1, 1, 1], 16),
        ([1, 1, 1, 1, 1, 1, 1], 2),
        ([0.5, 0.6, 0.7, 0.8, 0.9, 0.91, 0.92], math.inf),
        ([0.5, 0.6, 0.7, 0.8, 0.92, 0.91, 0.9], 32),
    ],
)
def test_where_a_curve_levels_off(means, expected):
    ours = statistics.levels_off(WIDTHS, np.repeat(means, 10) + np.tile([-1e-3, 1e-3], 35))
    assert (ours.value, ours.low, ours.high) == (expected,) * 3


def test_values_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="For fractions, use mean"):
        statistics.share([0.5, 1])
    with pytest.raises(ValueError, match="each of the 3 values"):
        statistics.mean([1, 2, 3], within=[1, 1])
