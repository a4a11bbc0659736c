import numbers
import re

import pandas as pd
import pytest

import sortinterp as si
from sortinterp.papers import study_named
from sortinterp.papers.study import read_study
from sortinterp.studies.claims import claims_table
from sortinterp.sweeps.kinds import run_kind
from sortinterp.workflows.catalogue import data_folder, pretrained_files, shipped_studies

SHIPPED = si.pretrained()


def test_each_shipped_file_is_listed_once_and_described():
    assert (
        sorted(SHIPPED.name)
        == sorted(pretrained_files())
        == sorted(f.stem for f in data_folder().glob("*/*.safetensors"))
    )
    assert SHIPPED.description.notna().all()
    assert [si.load(name).kind for name in SHIPPED.name] == SHIPPED.kind.tolist()
    assert SHIPPED.run.notna().any()


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(entry, id=entry["name"], marks=[pytest.mark.slow] * entry["name"].startswith("agent-length1"))
        for entry in SHIPPED.dropna(subset="run").to_dict("records")
    ],
)
def test_a_shipped_model_scores_as_its_row_says(entry):
    row = si.results(entry["study"]).query("path == @entry['run']").iloc[0]
    scores = run_kind(entry["kind"]).score(si.load(entry["name"]))
    shared = {name: value for name, value in scores.items() if name in row and isinstance(value, numbers.Real)}
    assert run_kind(entry["kind"]).headline[0] in shared
    assert {name: float(row[name]) for name in shared} == pytest.approx(
        {name: float(value) for name, value in shared.items()}, abs=1e-4, nan_ok=True
    )


@pytest.mark.parametrize("study", shipped_studies())
def test_the_shipped_verdicts_follow_from_the_shipped_tables(study):
    shipped = read_study(data_folder() / study)
    derived = claims_table(study_named(study).claims(shipped.tables))
    columns = ["claim", "paper", "ours", "verdict"]  # intervals are left out: they move with NumPy's generator
    pd.testing.assert_frame_equal(derived[columns], shipped.claims[columns], check_dtype=False)
    assert not shipped.provenance["quick"]
    assert {"command", "version", "hardware"} <= si.results(study).attrs.keys()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * name.startswith(("agent-length1", "sorter")))
        for name in SHIPPED.name
        if not name.endswith("repaired")
    ],
)
def test_a_shipped_model_scores_as_its_description_says(name):
    described, scores = SHIPPED.set_index("name").description[name], si.evaluate(si.load(name)).to_dict()
    quoted = dict(re.findall(r"(accuracy|order|top-1) (\d[\d.]*\d|\d)", described))
    assert "accuracy" in quoted
    for words, text in quoted.items():
        score = scores.get(words.replace("-", ""), scores.get("sequence_accuracy"))
        last_digit = 10 ** -len(text.partition(".")[2]) if "." in text else 0
        assert score == pytest.approx(float(text), abs=last_digit), words


def test_the_width_table_is_the_whole_grid():
    runs = si.results("width")
    assert runs.groupby(["length", "steps", "d_model"]).seed.nunique().tolist() == [10] * 48
    assert not runs.duplicated(["length", "d_model", "seed"]).any()  # no short run is the start of a long one


def test_the_data_fits_its_budget():
    assert sum(file.stat().st_size for file in data_folder().rglob("*") if file.is_file()) < 15e6


def test_a_file_comes_before_a_pretrained_name_and_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    si.reference_agent(3).save("agent-wide")
    (tmp_path / "agent-narrow").mkdir()
    assert (si.load("agent-wide").length, si.load("agent-narrow").length) == (3, 6)


def test_a_wrong_name_gets_the_closest():
    with pytest.raises(FileNotFoundError, match="Did you mean 'agent-wide'"):
        si.load("agent_wide")
    with pytest.raises(ValueError, match="Did you mean 'width'"):
        si.results("widths")
    with pytest.raises(ValueError, match="Did you mean 'claims'"):
        si.results("width", table="claim")
