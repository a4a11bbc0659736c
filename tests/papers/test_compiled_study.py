import functools

import numpy as np
import pandas as pd
import pytest

import sortinterp as si
from sortinterp.papers.compiled import design
from sortinterp.papers.compiled import measures as compiled_tables
from sortinterp.papers.compiled.claims import claims
from sortinterp.papers.compiled.design import PAPER_INPUTS
from sortinterp.studies.claims import NOT_REPRODUCED, NOT_TESTED, REPRODUCED, SAME_DIRECTION
from tests.browser import browser  # noqa: F401
from tests.sizes import sized

TABLES = ("results", "history", "milestones", "early", "compiled", "llc", "layers", "lens")


@pytest.fixture
def tables():
    return {name: si.results("compiled", table=name).copy() for name in TABLES}


def judged(tables, words):
    (claim,) = [claim for claim in claims(tables) if words in claim.claim]
    return claim


def test_the_shipped_study_has_its_whole_grid(tables):
    assert tables["results"].groupby("l1").seed.nunique().to_dict() == dict.fromkeys([0, 1e-6, 1e-5, 1e-4, 1e-3], 3)
    assert set(tables["results"].steps) == {1500}
    assert tables["llc"].groupby(["l1", "seed"]).step.nunique().tolist() == [6] * 15


@pytest.mark.parametrize(
    ("slope", "reliable", "verdict"), [(-1, True, REPRODUCED), (1, True, NOT_REPRODUCED), (-1, False, NOT_TESTED)]
)
def test_an_llc_claim_rests_on_reliable_estimates_alone(tables, slope, reliable, verdict):
    llc = tables["llc"]
    tables["llc"] = llc.assign(llc=10 + slope * np.log(llc.step) + llc.seed / 10, reliable=reliable)
    assert judged(tables, "lower at step 1,500").verdict == verdict


def test_a_stream_that_only_shrinks_is_not_sparser(tables):
    runs = tables["results"]
    tables["results"] = runs.assign(sparsity_300=0.2 + runs.seed / 100, residual_size_300=np.where(runs.l1, 0.01, 1))
    assert judged(tables, "1e-5 makes the residual stream sparser").verdict == NOT_REPRODUCED


@pytest.mark.parametrize(
    ("steps", "verdict"),
    [((30, 55, 200), REPRODUCED), ((30, 120, 200), SAME_DIRECTION), ((130, 120, 200), NOT_REPRODUCED)],
)
def test_a_milestone_is_judged_by_its_step_and_then_by_the_order(tables, steps, verdict):
    met = dict(zip(["all_ascending", "contains_all_inputs", "sequence_accuracy"], steps, strict=True))
    tables["milestones"]["first_met"] = tables["milestones"].benchmark.map(met)
    assert judged(tables, "contain all inputs").verdict == verdict


def test_two_seeds_give_measurements_and_no_verdict(tables):
    two = claims({name: table.query("seed < 2") if "seed" in table else table for name, table in tables.items()})
    assert {claim.verdict for claim in two} == {NOT_TESTED}
    assert two[0].ours.value == pytest.approx(
        tables["results"].query("seed < 2 and l1 == 0").unique_accuracy_300.mean()
    )


def test_the_early_table_holds_a_sorters_outputs_at_step_50():
    holder = si.load("sorter-plain")
    early = holder.snapshots[50] = si.load("sorter-step50")
    rows = compiled_tables._early_outputs(holder).set_index("input")
    for name, sequence in PAPER_INPUTS.items():
        output = early(sequence)
        assert rows.loc[name].tolist() == [" ".join(map(str, output)), output == sorted(sequence)]
    assert rows.correct.nunique() == 2


def test_the_lens_table_ends_at_the_models_own_accuracy():
    sorter = si.load("sorter-step50")
    holder = si.load("sorter-plain")
    holder.snapshots[300] = sorter
    stages = pd.DataFrame(compiled_tables._lens(holder))
    assert stages.site.tolist() == ["resid_pre", *["resid_mid", "resid_post"] * 3]
    expected = si.evaluate(sorter, sorter.task.held_out()[:256]).token_accuracy
    assert stages.token_accuracy.iloc[-1] == pytest.approx(expected)


@pytest.mark.slow
def test_the_quick_study_runs_resumes_and_renders(tmp_path, browser, monkeypatch):  # noqa: F811
    monkeypatch.setitem(design._QUICK, "seed", range(sized(2, 1)))
    shorter = functools.partial(si.estimate_llc, **sized({}, {"chains": 2, "draws": 10, "burn_in": 10}))
    monkeypatch.setattr(si, "estimate_llc", shorter)
    done = si.reproduce("compiled", tmp_path, quick=True)
    verdicts = done.claims.set_index("claim").verdict
    assert set(verdicts) == {NOT_TESTED}
    assert (
        done.claims.set_index("claim").ours["The compiled sort's residual stream is sparser than a trained one"] > 0.4
    )
    text = done.report.read_text(encoding="utf-8")
    assert all(name in text for name in ["Table 1", *(f"Figure {number}" for number in range(1, 8))])
    with browser.open(done.report) as visit:
        assert visit.wait_for_views() == 13

    written = {
        file: file.stat().st_mtime_ns for file in [*tmp_path.glob("jobs/*/*"), *tmp_path.glob("*/*.safetensors")]
    }
    assert si.reproduce("compiled", tmp_path, quick=True).claims.equals(done.claims)
    assert {file: file.stat().st_mtime_ns for file in written} == written
