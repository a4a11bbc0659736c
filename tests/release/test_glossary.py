"""The glossary keeps up with the shipped tables."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


SHIPPED = {
    name
    for file in (ROOT / "data").glob("*/*.csv")
    for name in file.read_text(encoding="utf-8").partition("\n")[0].split(",")
    if name
}


def test_the_glossary_explains_only_columns_that_the_studies_have():
    rows = (ROOT / "docs" / "concepts.md").read_text(encoding="utf-8").partition("| Column | Meaning |")[2].splitlines()
    explained = {name for row in rows for name in re.findall(r"`(\w+)`", row.partition(" | ")[0])}
    assert explained
    assert explained <= SHIPPED


def test_the_manual_names_each_shipped_column_or_the_score_that_it_derives_from():
    manual = " ".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md")).lower()
    named = {name for name in SHIPPED if re.search(rf"\b{name}\b", manual)}
    stems = {re.sub(r"^accuracy_(?!null|before)|_(null|300|before)$", "", name) for name in SHIPPED - named}
    assert not {stem for stem in stems if not re.search(rf"\b(accuracy_)?{stem}\b", manual)}
