import itertools

import numpy as np
import pandas as pd
import pytest

import sortinterp as si
from sortinterp.sweeps.kinds import AGENTS


@pytest.fixture
def runs():
    rows = [
        {**AGENTS.defaults, "length": length, "d_model": width, "d_head": width, "seed": seed, "engine": "kernel"}
        | {"order": length / 10 + width / 1000 + seed / 100, "order_null": 1 / length}
        for length, width, seed in itertools.product([6, 8], [2, 32], range(3))
    ]
    return pd.DataFrame(rows)


def lines(figure):
    return {trace.name: np.round(trace.y, 3).tolist() for trace in figure.data if trace.name}


def test_other_settings_get_their_own_lines_and_nulls(runs):
    assert lines(si.views.curve(runs, "d_model", "order")) == {
        "length 6": [0.612, 0.642],
        "Null (length 6)": [0.167, 0.167],
        "length 8": [0.812, 0.842],
        "Null (length 8)": [0.125, 0.125],
    }
    assert lines(si.views.curve(runs, "d_model", "order", by=[], y_title="Pooled"))["Pooled"] == [0.712, 0.742]


def test_one_seed_draws_no_band(runs):
    for table, bands in ((runs, 2), (runs.query("seed == 0"), 0)):
        assert sum(trace.fill == "toself" for trace in si.views.curve(table, "d_model", "order").data) == bands


def test_a_zero_or_a_word_stays_on_the_axis(runs):
    assert si.views.curve(runs, "seed", "order").layout.xaxis.type == "linear"
    assert si.views.curve(runs, "reward", "order").layout.xaxis.type == "category"


def test_a_wrong_column_gets_the_closest(runs):
    with pytest.raises(ValueError, match="Did you mean 'order'"):
        si.views.curve(runs, "d_model", "ordre")
