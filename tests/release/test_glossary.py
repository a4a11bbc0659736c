"""The glossary keeps up with the shipped tables."""

import re
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).resolve().parents[2]


def test_the_glossary_explains_only_columns_that_the_studies_have():
    rows = (ROOT / "docs" / "concepts.md").read_text(encoding="utf-8").partition("| Column | Meaning |")[2].splitlines()
    explained = {name for row in rows for name in re.findall(r"`(\w+)`", row.partition(" | ")[0])}
    shipped = {name for file in (ROOT / "data").glob("*/*.csv") for name in pd.read_csv(file, nrows=0)}
    assert explained
    assert explained <= shipped
