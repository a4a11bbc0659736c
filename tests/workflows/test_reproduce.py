import json

import pandas as pd
import pytest

import sortinterp as si
from sortinterp import cli
from sortinterp.papers.page import add_claims, add_provenance, opening
from sortinterp.papers.study import Sweep
from sortinterp.studies import claims, statistics
from sortinterp.workflows import catalogue
from sortinterp.workflows.shipping import ship


class Toy:
    """A small study with a sweep, a job for each run and a custom model. It notes the work that it does."""

    def __init__(self):
        self.work, self.fail_at = [], None

    def sweeps(self, quick):
        return {
            "agents": Sweep("agent", [{"length": 3, "d_model": 4, "steps": 1024, "seed": range(2 if quick else 3)}])
        }

    def job(self, path):
        if path == self.fail_at:
            raise OSError("the power failed")
        self.work.append(path)
        return [{"digits": "0012", "word": "None", "third": 1 / 3}]

    def tabulate(self, work):
        runs = work.runs["agents"]
        jobs = work.jobs("notes", {path: lambda path=path: self.job(path) for path in runs.path}, threads=1)
        _, path = work.model("hand built/3", lambda: self.work.append("model") or si.reference_agent(3))
        return {"results": runs, "notes": jobs.assign(model=path)}

    def claims(self, tables):
        return [claims.number("Thirds", 0.33, statistics.mean(tables["notes"].third), "share")]

    def page(self, done):
        page = opening(done, "Toy", ["A toy."], si.views.curve(done.results))
        add_claims(page, done, "A third is one of three.")
        return add_provenance(page, done)


@pytest.fixture
def toy(monkeypatch):
    toy = Toy()
    for part in ("design.sweeps", "measures.tabulate", "claims.claims", "page.page"):
        monkeypatch.setattr(f"sortinterp.papers.width.{part}", getattr(toy, part.partition(".")[2]))
    return toy


def test_tables_come_back_as_they_were_made(toy, tmp_path):
    done = si.reproduce("width", out=tmp_path)
    assert done.tables["notes"].loc[0, ["digits", "word", "third"]].tolist() == ["0012", "None", pytest.approx(1 / 3)]
    assert (done.claims.verdict.tolist(), len(done.results)) == (["Reproduced"], 3)
    assert si.load(tmp_path / done.tables["notes"].model[0]).length == 3
    assert "sortinterp reproduce width --out runs/width" in done.report.read_text()
    assert str(tmp_path) not in "".join((tmp_path / name).read_text() for name in ("study.json", "results.csv"))


def test_a_broken_run_resumes_and_does_no_work_twice(toy, tmp_path):
    toy.fail_at = "agents/length=3-d_model=4-steps=1024-seed=1.safetensors"
    with pytest.raises(OSError, match="power"):
        si.reproduce("width", tmp_path, quick=True)
    with pytest.raises(ValueError, match="unfinished"):
        si.report(tmp_path)
    toy.fail_at = None
    assert "This is the quick run" in si.reproduce("width", tmp_path, quick=True).report.read_text()
    full = si.reproduce("width", tmp_path)
    assert sorted(toy.work) == sorted([*full.results.path, "model"])
    assert "This is the quick run" not in full.report.read_text()
    assert si.reproduce("width", tmp_path, workers=1).provenance == full.provenance


def test_a_job_is_done_again_when_its_model_or_its_file_changes(toy, tmp_path):
    si.reproduce("width", tmp_path)
    first, second, _ = toy.work[:3]
    si.sweep(tmp_path / "agents", length=3, d_model=4, steps=1024, seed=0, snapshots=[0])
    next((tmp_path / "jobs" / "notes").glob("*seed=1*")).write_text('{"rows": [')
    toy.work.clear()
    si.reproduce("width", tmp_path)
    assert toy.work == [first, second]


def test_report_redraws_a_study_and_the_command_prints_its_verdicts(toy, tmp_path, capsys):
    assert cli.run(["reproduce", "width", "--quick", "--out", str(tmp_path)]) == 0
    assert "Reproduced      Thirds (paper 33.0%, ours 33.3%)" in capsys.readouterr().out
    assert si.report(tmp_path, out=tmp_path / "again.html").read_text() == (tmp_path / "report.html").read_text()


def test_the_command_counts_what_it_cannot_test_and_ends_with_what_it_found(toy, tmp_path, capsys, monkeypatch):
    untested = [claims.number(name, 0.5, statistics.Estimate(), "share") for name in ("Halves", "Quarters")]
    monkeypatch.setattr("sortinterp.papers.width.claims.claims", lambda tables: [*toy.claims(tables), *untested])
    assert cli.run(["reproduce", "width", "--quick", "--out", str(tmp_path)]) == 0
    *_, verdicts, finding, report = capsys.readouterr().out.split("\n\n")
    assert verdicts.splitlines()[1:] == ["This run cannot test 2 of the 3 claims and questions. See the report."]
    assert (finding, report) == ("Toy A toy.", f"Report: {tmp_path / 'report.html'}\n")


def test_the_report_is_the_same_after_a_spreadsheet_saved_the_tables_with_semicolons(toy, tmp_path):
    done = si.reproduce("width", tmp_path)
    page = done.report.read_text()
    for name, table in {**done.tables, "claims": done.claims}.items():
        table.to_csv(tmp_path / f"{name}.csv", sep=";", decimal=",", index=False)
    assert si.report(tmp_path).read_text() == page


def test_a_table_that_lost_a_column_is_named_and_written_anew(toy, tmp_path):
    done = si.reproduce("width", tmp_path)
    done.results.drop(columns="accuracy").to_csv(tmp_path / "results.csv", index=False)
    with pytest.raises(ValueError, match=r"results\.csv .* no column 'accuracy'.*reproduce"):
        si.report(tmp_path)
    pd.testing.assert_frame_equal(si.reproduce("width", tmp_path).results, done.results)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("results.csv", "mine", "did not write"),
        ("sweep.json", "{}", "did not write"),
        ("study.json", json.dumps({"format_version": 1, "study": "compiled"}), "holds the study 'compiled'"),
        ("study.json", json.dumps({"format_version": 2}), "Upgrade"),
    ],
)
def test_a_folder_in_other_use_is_left_alone(toy, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises((ValueError, OSError), match=message):
        si.reproduce("width", tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: content}


def test_shipping_renews_the_tables_and_keeps_each_models_weights(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "data_folder", lambda: tmp_path / "data")
    si.reproduce("width", tmp_path / "run", quick=True)
    with pytest.raises(ValueError, match="quick run"):
        ship(tmp_path / "run", tmp_path / "data")
    done, target = si.reproduce("width", tmp_path / "run"), tmp_path / "data" / "width"
    assert ship(done.folder, tmp_path / "data") == target
    assert si.pretrained().empty
    runs = {"same": done.results.path[0], "retrained": done.results.path[1], "dropped": "agents/gone.safetensors"}
    for name in runs:
        si.load(done.folder / runs["same"]).save(target / f"{name}.safetensors")
    pd.DataFrame({"name": list(runs), "run": list(runs.values())}).to_csv(target / "pretrained.csv", index=False)
    (target / "outdated.csv").touch()
    ship(done.folder, tmp_path / "data")

    pd.testing.assert_frame_equal(si.results("width"), done.results)
    assert si.results("width", table="claims").attrs["hardware"] == done.provenance["hardware"]
    assert si.pretrained().run.dropna().to_dict() == {0: runs["same"]}
    assert [si.evaluate(si.load(name)).order for name in runs] == pytest.approx([done.results.order[0]] * 3)
    assert not (target / "outdated.csv").exists()


def test_the_report_names_engines_that_it_pools(toy, tmp_path):
    done = si.reproduce("width", tmp_path)
    assert "more than one engine" not in toy.page(done).html()
    done.results.loc[0, "engine"] = "torch"
    assert "more than one engine: torch, kernel" in toy.page(done).html()


def test_a_quick_run_leaves_a_full_study_whole(toy, tmp_path):
    si.reproduce("width", tmp_path)
    with pytest.raises(ValueError, match="holds the full study"):
        si.reproduce("width", tmp_path, quick=True)
    assert len(si.results(tmp_path)) == 3


def test_another_version_measures_again_and_trains_nothing(toy, tmp_path, monkeypatch):
    paths = si.reproduce("width", tmp_path).results.path.tolist()
    toy.work.clear()
    for module in ("sweeps.records", "papers.study"):
        monkeypatch.setattr(f"sortinterp.{module}.__version__", "99")
    assert (si.reproduce("width", tmp_path).provenance["version"], toy.work) == ("99", paths)
