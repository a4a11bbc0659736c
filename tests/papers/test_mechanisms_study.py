import json
import math
import shutil
import types

import numpy as np
import pandas as pd
import pytest

import sortinterp as si
from sortinterp.papers.mechanisms import design, figures, generating, measures
from sortinterp.papers.mechanisms.claims import answers
from sortinterp.papers.study import read_study
from sortinterp.workflows.catalogue import data_folder
from tests.helpers import random_agent
from tests.outside import outside_sorter
from tests.sizes import sized
from tests.study_helpers import planned


@pytest.fixture(scope="module")
def shipped():
    return dict(read_study(data_folder() / "mechanisms").tables)


def answered(tables):
    return answers(tables).groupby("question").answer.first()


def test_a_known_rule_is_placed_on_the_first_rung():
    row = measures.ladder(si.load("agent-unordered"))
    assert (row["rung"], row["rule"], row["is_short"]) == ("named rule", "greatest left item", True)
    assert not measures.ladder(random_agent(6, 8, 0))["is_short"]


def test_the_mask_changes_every_position_but_the_last():
    agent = random_agent(4, 8, 0, scale=2.0)
    row = measures.without_mask(agent)
    assert row["last_change"] < 1e-5 < 0.1 < row["first_change"]
    assert row["unmasked"] == pytest.approx(si.evaluate(agent).accuracy)


def test_the_shipped_tables_are_the_declared_grid_and_hold_the_quick_one(shipped):
    assert (
        planned("mechanisms", quick=True)
        < planned("mechanisms", quick=False)
        == {*shipped["results"].path, *shipped["sorters"].path, *shipped["generating"].path}
    )


def test_the_shipped_answers_follow_from_the_shipped_tables(shipped):
    columns = ["question", "measure", "against", "value", "reference", "difference", "seeds"]  # not the bootstrap's
    pd.testing.assert_frame_equal(answers(shipped)[columns], shipped["answers"][columns])


def test_the_quick_grid_gives_no_answer_that_the_full_one_reverses(shipped):
    paths = planned("mechanisms", quick=True)
    quick = {name: table[table.path.isin(paths)] for name, table in shipped.items() if "path" in table}
    quick |= {
        "growth": shipped["growth"].query("seed < 5 and steps == 1_000_000"),
        "development": shipped["development"][:0],
        "gaps": shipped["gaps"][:0],
    }
    given = answered(quick)
    decided = given[~given.isin(["Not tested", "Unclear"])]
    assert len(decided) >= 3
    assert decided.equals(answered(shipped)[decided.index])
    assert set(given.filter(regex="[Ww]id|choices")) == {"Not tested"}


@pytest.mark.parametrize(
    ("gaining", "moves", "builds"),
    [(["order"], "Yes", "No"), (["order", "vote_order"], "Partly", "Yes"), ([], "Partly", "No")],
)
def test_a_planted_effect_of_width_is_told_apart(shipped, gaining, moves, builds):
    training = shipped["training"].assign(accuracy=1.0, order=0.7, vote_order=0.7)
    training[gaining] = training[gaining].add(0.04 * np.log2(training.d_model), axis=0)
    given = answered(shipped | {"training": training})
    assert given["Does width only move the order into attention?"] == moves
    assert given["Does width raise the order in the votes?"] == builds


@pytest.mark.parametrize(("counts", "expected"), [(1.0, ("Yes", "No")), (0.0, ("No", "Yes"))])
def test_a_planted_algorithm_is_found(shipped, counts, expected):
    given = answered(
        shipped | {"sorters": shipped["sorters"].assign(counts=counts, ranks=1 - counts, sequence_accuracy=1.0)}
    )
    assert (
        given["Do one-pass sorters of ten values count?"],
        given["Do one-pass sorters rank, as the compiled one does?"],
    ) == expected


def test_a_compiled_successor_sort_gets_its_program_and_follows_every_change():
    task = si.SequenceTask(length=4, vocab=8, unique=True, autoregressive=True, separator=True, bos=True)
    compiled = si.rasp.compile(si.rasp.successor_sort(task))
    assert generating.decompiled(si.explain(compiled))["program"] == "successor"
    following = generating.next_output(compiled)
    assert following["next"] == 1
    assert 0.3 < following["next_null"] < 0.5  # the expected item is among four of eight others half of the time


def test_a_fit_in_a_subspace_is_no_program():
    found = types.SimpleNamespace(best="successor", program=None, kept=0.5)
    assert generating.decompiled(found) == {"program": "none", "has_program": False, "successor": False, "kept": 0.5}


@pytest.mark.parametrize("width", [6, 12, 32])
def test_a_window_holds_distinct_items_with_the_gaps_of_a_uniform_draw_from_it(width):
    inputs = generating.in_windows(np.random.default_rng(0), 5000, 6, (width, width))
    gaps = np.diff(np.sort(inputs))
    assert (inputs.min(), inputs.max(), gaps.min()) == (0, 31, 1)
    assert np.ptp(inputs, axis=1).max() == width - 1
    assert gaps.mean() == pytest.approx((width + 1) / 7, rel=0.02)


@pytest.mark.parametrize(
    ("copying", "values", "expected"),
    [
        ([0.9, 1.0], [(0, 1, 2), (3, 4, 5)], (True, False)),
        ([0.9, 1.0], [(0, 1, 2, 3), (2, 3, 4, 5)], (False, False)),
        ([0.9, 1.0], [(), (3, 4, 5)], (False, False)),
        ([-0.9, 1.0], [(0, 1, 2), (3, 4, 5)], (False, True)),
        ([-0.9, -0.9], [(0, 1, 2), (3, 4, 5)], (False, False)),
    ],
)
def test_a_split_and_suppression_are_told_apart(copying, values, expected):
    row = generating.sharing(types.SimpleNamespace(heads=pd.DataFrame({"copying": copying, "values": values})))
    assert (row["splits"], row["suppresses"]) == expected


@pytest.mark.slow
def test_the_published_split_of_the_arena_sorter_is_found():
    row = generating.sharing(si.explain(outside_sorter("arena_sorted_list")))
    assert (row["splits"], row["suppresses"]) == (True, False)


@pytest.mark.parametrize(("suppressing", "expected"), [(design.SMALL_GAPS, "Yes"), (design.UNIFORM, "No"), ("", "No")])
def test_a_planted_effect_of_the_gaps_is_found(shipped, suppressing, expected):
    gaps = shipped["gaps"]
    planted = gaps.assign(suppresses=gaps.cell == suppressing, splits=gaps.cell != suppressing, sequence_accuracy=1.0)
    assert answered(shipped | {"gaps": planted}).filter(like="copy suppression").item() == expected


@pytest.mark.slow
def test_a_sorter_of_small_gaps_errs_on_uniform_inputs_and_no_more_is_proved_than_is_right(monkeypatch):
    monkeypatch.setitem(design.GAP_TRAINING, "steps", sized(1000, 300))
    row = generating.trained_on_gaps(design.SMALL_GAPS, 100)
    assert set(row) == set(generating.GAP_COLUMNS)
    assert row["clustered_errors"] < row["errors"] <= 1.01 - row["proved"]
    assert min(row["wide_errors"], row["seen_errors"]) > row["clustered_errors"]
    with_a_wide_gap = 5 * math.comb(21, 6) - 10 * math.comb(10, 6)  # by inclusion and exclusion over the five gaps
    assert row["wide_null"] == pytest.approx(with_a_wide_gap / math.comb(32, 6), abs=0.005)


def test_a_folder_from_before_the_generating_sorters_still_gets_its_report(tmp_path):
    folder = shutil.copytree(data_folder() / "mechanisms", tmp_path / "study")
    marker = json.loads((folder / "study.json").read_text())
    del marker["columns"], marker["tables"]["generating"], marker["tables"]["gaps"]
    (folder / "study.json").write_text(json.dumps(marker))
    page = si.report(folder).read_text(encoding="utf-8")
    assert "Sorters that answer in one pass" in page
    assert "Sorters that generate their answer" not in page


def test_the_rungs_of_each_group_add_up_to_all_its_agents(shipped):
    np.testing.assert_allclose(np.sum([bar.x for bar in figures.rungs(shipped).data], axis=0), 1)


@pytest.mark.slow
def test_the_quick_run_marks_what_it_cannot_test(tmp_path, monkeypatch):
    monkeypatch.setattr(design, "SEEDS", sized(design.SEEDS, range(1)))
    monkeypatch.setattr(design, "QUICK_WIDTHS", sized(design.QUICK_WIDTHS, (16,)))
    monkeypatch.setitem(design.SORTER, "length", sized(design.SORTER["length"], 3))
    monkeypatch.setitem(design.SORTER, "n_layers", sized(design.SORTER["n_layers"], 1))
    done = si.reproduce("mechanisms", tmp_path, quick=True)
    given = done.tables["answers"].groupby("question").answer.first()
    assert given["Does width only move the order into attention?"] == "Not tested"
    assert given["Is a one-layer agent the same without the causal mask?"] == sized("Yes", "Not tested")
    assert done.tables["controls"].set_index("model").ranks.to_dict() == {"compiled sort": 1, "untrained": 0}
    assert all(question.replace("'", "&#39;") in done.report.read_text(encoding="utf-8") for question in given.index)
