import itertools

import numpy as np
import pandas as pd
import pytest

import sortinterp as si
from sortinterp.models.configs import agent_architecture
from sortinterp.models.folding import fold
from sortinterp.papers.extensions import design, measures
from sortinterp.papers.extensions.claims import answers
from sortinterp.papers.study import read_study
from sortinterp.workflows.catalogue import data_folder
from tests.helpers import random_agent
from tests.sizes import sized
from tests.study_helpers import planned


@pytest.fixture(scope="module")
def shipped():
    return read_study(data_folder() / "extensions").tables


def test_agents_side_by_side_add_their_logits():
    agents, inputs = [random_agent(4, 6, seed, scale=2.0, d_head=5) for seed in range(3)], si.permutations(4)
    joined = measures.side_by_side(agents)
    np.testing.assert_allclose(joined.logits(inputs), sum(each.logits(inputs) for each in agents), atol=1e-5)
    assert si.evaluate(joined).heads.order.tolist() == pytest.approx([si.evaluate(each).order for each in agents])


def test_the_null_of_agreement_is_a_random_correct_swap():
    agent, inputs = si.reference_agent(5), si.permutations(5, samples=measures.SAMPLES)
    guesses = (np.random.default_rng(0).random((len(inputs), 4)) * (inputs[:, :-1] > inputs[:, 1:])).argmax(axis=1)
    row = measures.agreement(agent, [agent])
    assert row["agreement"] == 1
    assert row["agreement_null"] == pytest.approx((guesses == agent.act(inputs)).mean(), abs=0.03)


def test_speed_is_the_change_of_the_tables_in_one_update(monkeypatch):
    monkeypatch.setattr(measures, "WATCHED_UPDATES", [(0, 1024), (1024, 2048)])
    agent = si.train_agent(agent_architecture(3, 4), 2048, snapshots=[0, 1024, 2048])
    tables = [fold(each).ov[0] for each in agent.snapshots.values()]
    halves = np.diff(np.diff(tables, axis=0), axis=2) / 2  # two outputs lie half their distance from their mean
    row = measures.speeds(agent)
    assert (row["ov_first_speed"], row["ov_speed"]) == pytest.approx(
        np.sqrt([(halves[0] ** 2).mean(), (halves**2).mean()])
    )


def test_the_width_needed_is_the_narrowest_accurate_one():
    accuracies = {0: [0.5, 0.99, 0.9, 1], 1: [0.5, 0.5, 0.5, 0.98]}
    rows = [(seed, *cell) for seed, each in accuracies.items() for cell in zip(design.WIDTHS, each, strict=True)]
    runs = pd.DataFrame(rows, columns=["seed", "d_model", "accuracy"]).assign(sweep="recipe", n_heads=1, length=8)
    assert design.widths_needed(runs, 8).tolist() == [design.WIDTHS[1], 2 * design.WIDTHS[-1]]
    assert design.widths_needed(runs[runs.d_model > design.WIDTHS[0]], 8).empty  # a part of the ladder cannot tell


def test_the_share_kept_runs_from_the_null_to_the_whole_agent():
    table = pd.DataFrame({"accuracy": [1, 0.75, 0.3], "order": [0.9, 0.65, 0.6]})
    kept = design.with_shares_kept(table.assign(accuracy_before=1, accuracy_null=0.5, order_before=0.8, order_null=0.6))
    assert [*kept.accuracy_kept, *kept.order_kept] == pytest.approx([1, 0.5, 0, 1, 0.25, 0])


def test_the_shipped_table_is_the_declared_grid_and_holds_the_quick_one(shipped):
    assert planned("extensions", quick=True) < planned("extensions", quick=False) == set(shipped["results"].path)


def test_the_shipped_answers_follow_from_the_shipped_tables(shipped):
    columns = ["question", "measure", "against", "value", "reference", "difference", "seeds"]  # not the bootstrap's
    pd.testing.assert_frame_equal(answers(shipped)[columns], shipped["answers"][columns])


def test_the_quick_grid_gives_no_answer_that_the_full_one_reverses(shipped):
    quick = {
        "results": shipped["results"][shipped["results"].path.isin(planned("extensions", quick=True))],
        "teachers": shipped["teachers"].query("seed < 5 and n_layers == 1"),
        "compression": shipped["compression"].query("seed < 5 and d_model == 32"),
    }
    given, full = (table.groupby("question").answer.first() for table in (answers(quick), shipped["answers"]))
    decided = given[~given.isin(["Not tested", "Unclear"])]
    assert len(decided) >= 2
    assert decided.equals(full[decided.index])
    assert set(given.filter(regex="held fixed|before order")) == {"Not tested"}  # means over widths that it lacks


@pytest.mark.parametrize(("size", "other"), list(itertools.permutations(["d_model", "d_head"])))
def test_a_planted_effect_is_found_where_it_was_planted(shipped, size, other):
    results = shipped["results"]
    planted = 0.5 + 0.05 * np.log2(results[size]) + results.seed / 1000
    table = answers(shipped | {"results": results.assign(accuracy=planted, order=planted)})
    given = table.groupby("question").answer.first()
    assert given[f"Does {size} help, with {other} held fixed?"] == "Yes"
    assert given[f"Does {other} help, with {size} held fixed?"] == "No"
    assert given["Does a higher learning rate help a narrow agent?"] == "No"
    assert given["Is attention still ordered at lengths 12 and 16?"] == "Not tested"  # no agent is accurate


@pytest.mark.parametrize("length", [12, 16])
def test_the_long_agents_are_from_ppo_alone_and_sort(length):
    agent = si.load(f"agent-length{length}")
    assert (agent.length, agent.training.methods) == (length, ("ppo",))
    assert all(episode.sorted for episode in agent.sort(si.permutations(length, samples=10, seed=1)))


@pytest.mark.slow
def test_the_quick_run_marks_what_it_cannot_test(tmp_path, monkeypatch):
    monkeypatch.setattr(design, "LONG_SEQUENCE_STEPS", {**design.LONG_SEQUENCE_STEPS, **sized({}, {8: 1_000_000})})
    monkeypatch.setattr(design, "SHAPE_WIDTHS", sized(design.SHAPE_WIDTHS, (4, 6, 8)))
    monkeypatch.setattr(measures, "_IMITATION_STEPS", sized(measures._IMITATION_STEPS, 200))
    done = si.reproduce("extensions", tmp_path, quick=True)
    given = done.tables["answers"].groupby("question").answer.first()
    assert given["Does the width needed grow with length?"] == "Not tested"
    assert given["Does imitation give the same circuit as reward?"] != "Not tested"
    assert all(question.replace("'", "&#39;") in done.report.read_text(encoding="utf-8") for question in given.index)
