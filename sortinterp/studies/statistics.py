"""Estimates over models, with 95% intervals.

Each function takes one value per model. NaN leaves a model out, so `table.order.where(accurate)` asks about the
accurate ones. `within` labels each model's cell of the grid: seeds are then resampled inside each cell, since the
cells were chosen and only the seeds were drawn.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

RESAMPLES = 4000
TAIL = 0.025
PLATEAU_FROM = 32
PLATEAU_MARGIN = 0.02
_CHUNK = 2**21  # resampled values held at a time


@dataclass(frozen=True)
class Estimate:
    """A value, its 95% interval, and the number of models behind it. What cannot be estimated is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    count: int = 0

    @property
    def has_interval(self) -> bool:
        return not (math.isnan(self.low) or math.isnan(self.high))

    @property
    def is_positive(self) -> bool:
        """Whether the whole interval lies above zero."""
        return self.low > 0

    def text(self, style: str) -> str | None:
        """Such as `0.500 (0.400 to 0.600)` for the style `.3f`; None if there was no model."""
        interval = f" ({self.low:{style}} to {self.high:{style}})" if self.has_interval else ""
        return f"{self.value:{style}}{interval}" if self.count else None


def as_values(values: Any) -> Float[np.ndarray, " models"]:
    """One float for each model, with NaN for any kind of missing value."""
    return pd.Series(values if np.ndim(values) else list(values)).to_numpy(dtype=float, na_value=np.nan)


def resamples(count: int, within: Any = None, *, stream: int = 0) -> Iterator[Int[np.ndarray, "resample models"]]:
    """Bootstrap indices in chunks: column i holds draws from model i's cell. Nothing, if a cell has a single model."""
    labels = pd.DataFrame(np.zeros(count) if within is None else within)
    if len(labels) != count:
        raise ValueError(f"within must label each of the {count} values, but has {len(labels)} labels.")
    cells = labels.groupby(list(labels.columns), dropna=False).ngroup().to_numpy(dtype=np.int64)
    sizes = np.bincount(cells)
    if count == 0 or sizes.min() < 2:
        return
    members, starts = np.argsort(cells, kind="stable"), np.cumsum(sizes) - sizes
    generator, rows = np.random.default_rng(stream), max(1, _CHUNK // count)
    for done in range(0, RESAMPLES, rows):
        yield members[starts[cells] + generator.integers(sizes[cells], size=(min(rows, RESAMPLES - done), count))]


def _nanmean(values: Float[np.ndarray, "*batch models"]) -> Any:
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=-1) / (~np.isnan(values)).sum(axis=-1)


def _joined(parts: Iterator[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(parts) or [np.empty(0)])


def _estimate(value: float, draws: Float[np.ndarray, " resample"], count: int) -> Estimate:
    draws = draws[~np.isnan(draws)]
    if count < 2 or not len(draws):
        return Estimate(float(value), count=count)
    low, high = np.quantile(draws, [TAIL, 1 - TAIL], method="inverted_cdf")
    return Estimate(float(value), float(low), float(high), count)


def _present(values: Float[np.ndarray, " models"]) -> int:
    return int((~np.isnan(values)).sum())


def _mean_draws(values: Float[np.ndarray, " models"], within: Any, stream: int = 0) -> Float[np.ndarray, " resample"]:
    return _joined(_nanmean(values[rows]) for rows in resamples(len(values), within, stream=stream))


def mean(values: Any, *, within: Any = None) -> Estimate:
    """The mean, with a percentile bootstrap interval. One seed in a cell gives no interval.

    Example:
        >>> from sortinterp.studies import statistics
        >>> statistics.mean([0.0, 0.5, 1.0])
        Estimate(value=0.5, low=0.0, high=1.0, count=3)
    """
    values = as_values(values)
    return _estimate(_nanmean(values), _mean_draws(values, within), _present(values))


def share(flags: Any) -> Estimate:
    """The share of models for which a flag is true, with Wilson's interval. One model gives no interval.

    Example:
        >>> from sortinterp.studies import statistics
        >>> round(statistics.share([True] * 10).low, 4)
        0.7225
    """
    values = as_values(flags)
    if not np.isin(values[~np.isnan(values)], (0, 1)).all():
        raise ValueError("share takes True or False for each model. For fractions, use mean.")
    count, value = _present(values), float(_nanmean(values))
    if count < 2:
        return Estimate(value, count=count)
    weight = NormalDist().inv_cdf(1 - TAIL) ** 2 / count
    centre = (value + weight / 2) / (1 + weight)
    half = math.sqrt(weight * value * (1 - value) + weight**2 / 4) / (1 + weight)
    return Estimate(value, 0.0 if value == 0 else centre - half, 1.0 if value == 1 else centre + half, count)


def paired_shares(first: Any, second: Any) -> Estimate:
    """The difference between two shares, from a pair of flags for each seed, with Tango's score interval.

    A bootstrap would be too narrow where few pairs differ, and would have no width where none does.
    """
    changes = as_values(first) - as_values(second)
    count, gained, lost = len(changes), (changes > 0).sum(), (changes < 0).sum()
    tried = np.linspace(-1, 1, 20_001)
    slope = (2 * count - gained + lost) * tried - gained - lost
    root = np.sqrt(np.maximum(slope**2 + 8 * count * lost * tried * (1 - tried), 0))
    variance = (root - slope) / (2 * count) + tried * (1 - tried)  # of a change, at its likeliest for each difference
    fitting = tried[count * (changes.mean() - tried) ** 2 <= NormalDist().inv_cdf(1 - TAIL) ** 2 * variance]
    return Estimate(float(changes.mean()), float(fitting.min()), float(fitting.max()), count)


def difference(higher: Any, lower: Any, *, within: Any = None) -> Estimate:
    """The mean of `higher` minus the mean of `lower`.

    Without `within` they are two separate groups of models. With it they are two columns of one table, each NaN
    outside its group, and rows are resampled whole. For two measures of the same models, use `mean(a - b)`.

    Example:
        >>> from sortinterp.studies import statistics
        >>> statistics.difference([5, 6, 7], [1, 2, 3]).is_positive
        True
    """
    higher, lower = as_values(higher), as_values(lower)
    value, count = _nanmean(higher) - _nanmean(lower), _present(higher) + _present(lower)
    if min(_present(higher), _present(lower)) < 2:
        return Estimate(float(value), count=count)
    first, second = _mean_draws(higher, within), _mean_draws(lower, within, stream=int(within is None))
    return _estimate(value, first - second, count)


def summary(
    table: pd.DataFrame, column: str, by: str | Sequence[str], *, shares: bool = False, within: str | None = None
) -> pd.DataFrame:
    """The mean of `column` in each group, or with `shares` the share: `by`, then `value, low, high, count`.

    Where a group pools several cells, `within` names the column that tells them apart.

    Example:
        >>> import pandas as pd
        >>> from sortinterp.studies import statistics
        >>> runs = pd.DataFrame({"d_model": [2, 2, 4], "accuracy": [0.5, 0.7, 1.0]})
        >>> statistics.summary(runs, "accuracy", "d_model").high.tolist()
        [0.7, nan]
    """
    keys = [by] if isinstance(by, str) else list(by)
    rows = []
    for labels, group in table.groupby(keys, dropna=False):
        estimate = share(group[column]) if shares else mean(group[column], within=group[within] if within else None)
        rows.append(dict(zip(keys, labels, strict=True)) | vars(estimate))
    return pd.DataFrame(rows, columns=[*keys, "value", "low", "high", "count"])


@dataclass(frozen=True, eq=False)
class Fit:
    """A least-squares line, with bootstrap intervals."""

    slope: Estimate
    intercept: Estimate
    r2: Estimate
    _lines: Float[np.ndarray, "resample 2"] = field(repr=False)

    def band(self, x: Any) -> pd.DataFrame:
        """The line and its 95% band at each of `x`: columns `x, value, low, high`."""
        x, slope = as_values(x), self.slope
        points = [_estimate(slope.value * at + self.intercept.value, self._lines @ [at, 1], slope.count) for at in x]
        return pd.DataFrame(map(vars, points)).assign(x=x)[["x", "value", "low", "high"]]


def _line(x: Float[np.ndarray, "*batch models"], y: Float[np.ndarray, "*batch models"]) -> np.ndarray:
    """Slope, intercept and r^2, on the last axis. NaN where x does not vary."""
    dx, dy = x - _nanmean(x)[..., None], y - _nanmean(y)[..., None]
    xx, yy = (np.where(spread > 1e-24, spread, np.nan) for spread in (_nanmean(dx * dx), _nanmean(dy * dy)))
    xy = _nanmean(dx * dy)
    return np.stack([xy / xx, _nanmean(y) - xy / xx * _nanmean(x), xy**2 / (xx * yy)], axis=-1)


def fit(x: Any, y: Any, *, within: Any = None) -> Fit:
    """The least-squares line of `y` against `x`. Two points give no interval.

    Example:
        >>> from sortinterp.studies import statistics
        >>> statistics.fit([0, 1, 2, 3], [1, 3, 5, 7]).slope.value
        2.0
    """
    x, y = as_values(x), as_values(y)
    if len(x) != len(y):
        raise ValueError(f"x and y must have a value for each model, but have {len(x)} and {len(y)}.")
    x, y = np.where(np.isnan(x + y), np.nan, [x, y])
    chunks = resamples(len(x), within) if _present(x) > 2 else ()
    draws = _joined(_line(x[rows], y[rows]) for rows in chunks).reshape(-1, 3)
    slope, intercept, r2 = (_estimate(value, draws[:, i], _present(x)) for i, value in enumerate(_line(x, y)))
    return Fit(slope, intercept, r2, draws[:, :2])


def plateau_slope(widths: Any, values: Any) -> Estimate:
    """The gain for each doubling of width, over the widths of the plateau."""
    widths, values = as_values(widths), as_values(values)
    wide = widths >= PLATEAU_FROM
    return fit(np.log2(widths[wide]), values[wide], within=widths[wide]).slope


def levels_off(widths: Any, values: Any) -> Estimate:
    """The first width whose mean is within 0.02 of the plateau, the mean over widths of 32 and more.

    It is infinite if the curve does not level off: no width is that close, or the slope over the plateau is still
    clearly positive.

    Example:
        >>> from sortinterp.studies import statistics
        >>> statistics.levels_off([2, 2, 8, 8, 32, 32, 64, 64], [0.5, 0.6, 1, 1, 1, 1, 1, 1]).value
        8.0
    """
    widths, values = as_values(widths), as_values(values)
    levels, wide = np.unique(widths), widths >= PLATEAU_FROM
    slope = plateau_slope(widths, values)
    if math.isnan(slope.value):  # fewer than two widths show nothing of a plateau
        return Estimate(count=_present(values))
    if slope.is_positive:
        return Estimate(math.inf, math.inf, math.inf, _present(values))

    def first_close(sample: Float[np.ndarray, "*batch models"]) -> Any:
        curve = np.stack([_nanmean(sample[..., widths == level]) for level in levels], axis=-1)
        close = np.abs(curve - _nanmean(sample[..., wide])[..., None]) <= PLATEAU_MARGIN + 1e-12
        return np.where(close, levels, np.inf).min(axis=-1)

    draws = _joined(first_close(values[rows]) for rows in resamples(len(values), widths))
    return _estimate(first_close(values), draws, _present(values))
