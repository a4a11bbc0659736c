import pandas as pd
import pytest

import sortinterp as si
from sortinterp.sweeps.sweep import FailedRunsWarning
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
