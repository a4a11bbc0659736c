import itertools
import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sortinterp as si
from sortinterp.probes.agents import observations as metrics
from tests.helpers import OUTSIDE_AGENTS, outside_agent, random_agent
from tests.probes.zoo import agent_with_bos, close, run_plainly, unfoldable


def by_definition(tokens, scores, pattern, action, orientation):
    """The attention metrics of one input, in plain Python."""
    pairs = list(itertools.combinations(range(len(tokens)), 2))
    agree = [0.5 if scores[i] == scores[j] else (scores[i] > scores[j]) == (tokens[i] > tokens[j]) for i, j in pairs]
    gaps = [orientation * (left - right) for left, right in itertools.pairwise(pattern)]

    def credit(k, swap):
        return min(1, max(0, (k - sum(gap > gaps[swap] for gap in gaps)) / gaps.count(gaps[swap])))

    right = [swap for swap in range(len(gaps)) if tokens[swap] > tokens[swap + 1]]
    nulls = [np.mean([credit(k, swap) for swap in right]) for k in (1, 2)]
    return [np.mean(agree), credit(1, action), credit(2, action), *nulls]


@pytest.mark.parametrize("path", [lambda agent: agent, unfoldable], ids=["folded", "hooks"])
@pytest.mark.parametrize("name", OUTSIDE_AGENTS)
def test_outside_agents_get_their_expected_scores(name, path):
    agent, expected = outside_agent(name)
    scores = si.evaluate(path(agent)).to_dict()
    wanted = {key: value for key, value in expected.items() if key not in ("length", "d_model")}
    assert {key: scores[key] for key in wanted} == pytest.approx(wanted, abs=1e-4)
    assert scores["exhaustive"]


@pytest.mark.parametrize("length", [2, 3, 6, 9])
def test_the_hand_built_agent_scores_one(length):
    scores = si.evaluate(si.reference_agent(length))
    assert (scores.accuracy, scores.sorted_share, scores.order, scores.top1, scores.top2) == (1, 1, 1, 1, 1)


@given(st.data())
def test_metrics_follow_their_definitions_with_ties(data):
    length = data.draw(st.integers(2, 7))
    tokens = data.draw(st.permutations(range(length)).filter(lambda each: each != sorted(each)))
    row = data.draw(st.lists(st.integers(0, 3), min_size=length, max_size=length))
    action = data.draw(st.integers(0, length - 2))
    ranks, rows = np.array([tokens]), np.array([[row]], float)
    credits = metrics.gap_credits(rows, np.array([action]), np.diff(ranks) < 0, si.SwapTask(length).swaps)
    for side, orientation in enumerate([1, -1]):
        found = [metrics.order_agreement(ranks, rows).item(), *credits[side].ravel()]
        close(found, by_definition(tokens, row, row, action, orientation))


@pytest.mark.parametrize("make", [agent_with_bos, lambda: random_agent(4, n_heads=3, scale=2.0)])
def test_every_head_is_measured_without_bos_and_the_best_is_the_headline(make):
    agent, inputs = make(), si.permutations(4)
    agent.model.double()  # float32 would tie the smallest gaps
    logits, cache = run_plainly(agent, inputs)
    scores, names = si.evaluate(agent), ["raw_order", "top1", "top2", "top1_null", "top2_null"]
    assert len(scores.heads) == agent.model.cfg.n_layers * agent.model.cfg.n_heads
    for head in scores.heads.itertuples():
        rows = [cache[site, head.layer][:, head.head, -1, -4:].tolist() for site in ("attn_scores", "pattern")]
        cases = zip(inputs, *rows, logits[:, 0].argmax(1), strict=True)
        expected = np.array([by_definition(*case, head.orientation) for case in cases])
        close(si.evaluate_inputs(agent, layer=head.layer, head=head.head)[names], expected)
        close([getattr(head, name) for name in names], expected.mean(axis=0))
        assert head.orientation == (1 if head.raw_order >= 0.5 else -1)
    best = scores.heads.loc[scores.heads.order.idxmax()]
    assert (scores.layer, scores.head, scores.order, scores.top1) == (best.layer, best["head"], best.order, best.top1)
    table = si.evaluate_inputs(agent)
    close(table[["correct", "order", "top2"]].mean(), [scores.accuracy, scores.order, scores.top2])
    assert scores.order_null > scores.heads.order_null.max()


def test_sharp_attention_scores_the_same_through_hooks():
    agent = random_agent(5, scale=12.0)
    assert (run_plainly(agent, si.permutations(5))[1]["pattern", 0][:, 0, -1] == 0).any()
    expected = si.evaluate(agent).to_dict() | {"vote_order": None, "vote_order_null": None}
    assert si.evaluate(unfoldable(agent)).to_dict() == pytest.approx(expected, abs=1e-3)


def test_vote_order_is_that_of_the_votes_and_missing_without_them():
    agent = si.load("agent-unordered")
    scores, found = si.evaluate(agent), si.votes(agent)
    assert (scores.vote_order, scores.vote_order_null) == (found.order, found.order_null)
    assert ["vote_order", "1", f"{found.order_null:.3g}"] in [line.split()[:3] for line in repr(scores).splitlines()]
    for other in (random_agent(4, n_heads=2), random_agent(2), unfoldable(random_agent(4))):
        assert si.evaluate(other).vote_order is si.evaluate(other).vote_order_null is None


@given(st.integers(2, 5), st.integers(0, 1000))
def test_sorted_says_whether_the_episode_ends_sorted(length, seed):
    agent, inputs = random_agent(length, seed=seed, scale=3.0), si.permutations(length)
    expected = [episode.sorted for episode in agent.sort(inputs)]
    assert si.evaluate_inputs(agent)["sorted"].tolist() == expected
    assert si.evaluate_inputs(agent, inputs)["sorted"].tolist() == expected


@pytest.mark.filterwarnings("ignore:HookedTransformer is deprecated")
def test_the_order_null_is_that_of_transformer_lens_initial_models():
    from transformer_lens import HookedTransformer

    with torch.random.fork_rng():
        torch.manual_seed(0)
        orders = [si.evaluate(HookedTransformer(si.agent_config(6, 16))).order for _ in range(30)]
    null = si.evaluate(random_agent(6, 16)).order_null
    assert 0.55 < null < 0.58
    assert null == pytest.approx(np.mean(orders), abs=0.025)


def test_edits_and_hooks_count():
    agent = si.reference_agent(4)
    with agent.model.hooks([("blocks.0.attn.hook_pattern", lambda value, hook: value * 0 + 0.25)]):
        assert si.evaluate(agent).top1 == pytest.approx(1 / 3)
    agent.model.blocks[0].attn.b_Q.data *= -1
    scores = si.evaluate(agent)
    assert (scores.orientation, scores.raw_order, scores.order, scores.wrong) == (-1, 0, 1, 22)
    agent.model.blocks[0].attn.b_Q.data[0, 0] = np.nan
    with pytest.raises(ValueError, match="b_Q"):
        si.evaluate(agent)


def test_long_agents_are_sampled_and_say_so(monkeypatch):
    monkeypatch.setattr("sortinterp.probes.inputs.SAMPLES", 300)
    scores = si.evaluate(si.reference_agent(20))
    assert (scores.exhaustive, scores.n_inputs, scores.sorted_share, scores.order) == (False, 300, 1, 1)
    assert "300 sampled inputs" in repr(scores)


def test_a_long_evaluation_reports_progress_as_it_goes(monkeypatch):
    bar = mock.MagicMock()
    monkeypatch.setattr("sortinterp.probes.agents.trajectories.progress_bar", bar)
    si.evaluate(si.reference_agent(16), np.tile(np.roll(np.arange(16), 1), (10_000, 1)))
    updates = [call.args[0] for call in bar.return_value.__enter__().update.mock_calls]
    assert sum(updates) == 10_000 > 2 * max(updates)


def test_own_inputs_keep_their_values_and_numbers():
    agent = si.reference_agent(3)
    with pytest.warns(UserWarning, match="1 of 2 inputs left out"):
        table = si.evaluate_inputs(agent, torch.tensor([[1.0, 2, 3], [0.5, 9, 2]]))
    assert table[["input", "sequence", "action"]].to_numpy().tolist() == [[1, (0.5, 9, 2), 1]]
    with pytest.raises(ValueError, match="is sorted"):
        si.evaluate(agent, range(3))
    with pytest.raises(TypeError, match=r"sortinterp\.load"):
        si.evaluate("agent.safetensors")


def test_scores_show_each_value_beside_its_null_and_are_json():
    scores = si.evaluate(si.reference_agent(6))
    assert json.loads(json.dumps(scores.to_dict()))["top2_null"] == scores.top2_null
    assert ["top1", "1", "0.449"] in [line.split()[:3] for line in repr(scores).splitlines()]
    assert "null" not in repr(scores)
    assert f">{scores.order_null:.3g}<" in scores._repr_html_()


def test_folded_probes_do_not_import_torch():
    probes = "si.evaluate, si.evaluate_inputs, si.attention_rows, si.circuits, si.causal_tests, si.failures, si.certify"
    code = (
        f"import sys, sortinterp as si; [f(si.reference_agent(4)) for f in ({probes})]; print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
