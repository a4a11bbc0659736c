"""How results print, and how they write numbers."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from sortinterp.result import Result, counted, number, percent, rows_of


@pytest.mark.parametrize(
    ("share", "words"),
    [(0, "0%"), (1, "100%"), (0.5, "50%"), (0.91349, "91.3%"), (0.999, "99.9%"), (0.9997, "99.97%"), (3e-5, "0.003%")],
)
def test_percent(share, words):
    assert percent(share) == words


@pytest.mark.parametrize(
    ("value", "words"),
    [(0.91349, "0.913"), (1.0, "1"), (12345, "12,345"), (-12.345, "-12.3"), (0.99996, "0.99996"), (2e-7, "2e-07")],
)
def test_number(value, words):
    assert number(value) == words


def test_a_near_miss_never_reads_as_perfect():
    for miss in 10 ** np.random.default_rng(0).uniform(-9, 0, 500):
        assert float(number(1 - miss)) < 1
        assert float(percent(miss)[:-1]) > 0
        assert float(percent(1 - miss)[:-1]) < 100


def test_counted():
    assert [counted(count, "pair") for count in (0, 1, 1024)] == ["0 pairs", "1 pair", "1,024 pairs"]


@dataclass(repr=False)
class Example(Result):
    table: pd.DataFrame

    def _sentences(self):
        return ["First <b>.", "Second."]

    def _table(self):
        return rows_of(self.table)

    def _legend(self):
        return "x is <u>."


def test_a_result_prints_its_words_and_table_and_escapes_them_in_a_notebook():
    result = Example(pd.DataFrame({"name": ["<i>", "long name"], "head": pd.array([None, 2]), "x": [0.12345, np.nan]}))
    assert repr(result).splitlines() == [
        "First <b>.",
        "Second.",
        "  name       head  x",
        "  <i>              0.123",
        "  long name  2",
        "x is <u>.",
    ]
    page = result._repr_html_()
    assert "<p>First &lt;b&gt;.</p>\n<p>Second.</p>" in page
    assert "&lt;i&gt;" in page
    assert "<i>" not in page
    assert page.endswith("<p>x is &lt;u&gt;.</p>")
