import dataclasses

import pandas as pd
import pytest

import sortinterp as si
from sortinterp.papers.study import Sweep
from sortinterp.papers.width import design as width
from sortinterp.sweeps.sweep import FailedRunsWarning, Resources, plan_grids
from tests.browser import browser  # noqa: F401


def test_a_sweeps_report_draws_offline_and_lists_failed_runs(tmp_path, browser):  # noqa: F811
    folder = tmp_path / "<b>runs"
    with pytest.warns(FailedRunsWarning):
        runs = si.sweep(folder, length=4, d_model=[4, 8], seed=[0, 1], steps=4096, learning_rate=[1e-3, 1e30])
    (folder / "results.csv").unlink()
    with browser.open(si.report(folder)) as visit:
        assert visit.wait_for_views() == 8
        text = visit.page.inner_text("body")
    assert all(part in text for part in ("<b>runs", "4 runs failed", "TrainingDiverged", "Null"))
    assert runs.sort_values(["accuracy", "order"], na_position="first").path.iloc[-1].rpartition("/")[2] in text
    assert len(pd.read_csv(folder / "results.csv")) == 8


def test_a_sweep_with_no_finished_run_has_no_report(tmp_path):
    with pytest.warns(FailedRunsWarning):
        si.sweep(tmp_path, length=4, steps=4096, learning_rate=1e30)
    with pytest.raises(ValueError, match=r"no run .* has finished.*diverged"):
        si.report(tmp_path)


def test_the_width_study_runs_end_to_end_on_a_smaller_grid(tmp_path, monkeypatch, browser):  # noqa: F811
    grid = {"length": 6, "d_model": [8, 32], "seed": [0, 1], "steps": 1_000_000}
    monkeypatch.setattr(
        width, "STUDY", dataclasses.replace(width.STUDY, sweeps=lambda _: {"agents": Sweep("agent", [grid])})
    )
    done = si.reproduce("width", tmp_path, quick=True)
    row = done.results.iloc[-1]
    tests = si.causal_tests(si.load(tmp_path / row.path)).set_index("test")
    assert (row.accuracy_ideal_row, row.donor_accuracy) == (
        tests.accuracy["ideal_row"],
        tests.donor_accuracy["transplant"],
    )
    assert set(done.claims[done.claims.claim.str.contains("length 8|10M")].verdict) == {"Not tested"}
    with browser.open(done.report) as visit:
        text = visit.page.inner_text("body")
    assert all(f"Figure {number}." in text for number in [*range(1, 8), "8a", "8b"])
    assert all(f"Table {number}." in text for number in (1, 2))


def test_the_full_width_grid_holds_the_quick_one():
    quick, full = (plan_grids("agent", width.STUDY.sweeps(each)["agents"].grids, Resources()) for each in (True, False))
    assert (len(quick), len(full), sum(each.run.steps for each in full)) == (36, 480, 2_760_000_000)
    assert {each.name for each in quick} < {each.name for each in full}
