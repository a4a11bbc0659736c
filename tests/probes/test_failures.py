import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sortinterp as si
from sortinterp.probes.agents.failures import find_loops
from tests.helpers import outside_agent, random_agent
from tests.probes.zoo import agent_with_bos, unfoldable


def check_against_episodes(agent, found, inputs):
    episodes = agent.sort(inputs)
    cycles = [frozenset(map(tuple, e.states[e.states.index(e.states[-1]) : -1])) for e in episodes]
    assert {frozenset(loop.states): loop.starts for loop in found.loops.itertuples()} == Counter(filter(None, cycles))
    assert found.loops.starts.is_monotonic_decreasing
    assert found.looping_share == np.mean([not episode.sorted for episode in episodes])
    assert found.loop_lengths.set_index("length").starts.to_dict() == Counter(map(len, filter(None, cycles)))
    for loop in found.loops.itertuples():
        assert agent.sort(loop.states[0]).actions == list(loop.actions)
    wrong = [i for i, e in enumerate(episodes) if e.states[0][e.actions[0]] < e.states[0][e.actions[0] + 1]]
    assert found.errors.input.tolist() == wrong
    ends = [frozenset(() if pd.isna(loop) else found.loops.states[loop]) for loop in found.errors.loop]
    assert ends == [cycles[i] for i in wrong]
    by_position = Counter(episodes[i].actions[0] for i in wrong)
    assert found.by_position.wrong.tolist() == [by_position[swap] for swap in range(agent.length - 1)]
    disorder = [int(np.triu(row[:, None] > row).sum()) for row in inputs]
    assert found.by_inversions.set_index("inversions").inputs.to_dict() == Counter(disorder)
    assert found.errors.inversions.tolist() == [disorder[i] for i in wrong]


@given(st.integers(2, 5), st.integers(0, 1000), st.booleans())
def test_loops_and_errors_are_those_of_the_episodes(length, seed, given_inputs):
    agent = random_agent(length, seed=seed, scale=3.0)
    inputs = si.permutations(length, samples=20 if given_inputs else None)
    check_against_episodes(agent, si.failures(agent, inputs if given_inputs else None), inputs)


def test_a_deep_agent_with_bos():
    agent = agent_with_bos()
    check_against_episodes(agent, si.failures(agent), si.permutations(4))


def test_a_loop_through_all_six_orders_of_three_items():
    def by_parity(states):
        return np.array([np.triu(row[:, None] > row).sum() % 2 for row in states])

    loops, numbers = find_loops(
        si.SwapTask(4), by_parity, np.array([[3, 1, 2, 0], [0, 1, 2, 3], [1, 2, 3, 0], [1, 0, 2, 3]])
    )
    assert (len(loops[0].states), loops[0].states[0], numbers.tolist()) == (6, (1, 2, 3, 0), [0, -1, 0, -1])


def test_the_narrow_agent_folded_and_through_hooks():
    agent, expected = outside_agent("narrow")
    found, hooked = si.failures(agent), si.failures(unfoldable(agent))
    assert (found.wrong, 1 - found.looping_share) == pytest.approx(
        (expected["wrong"], expected["sorted_share"]), abs=1e-4
    )
    assert hooked.to_dict() == pytest.approx(found.to_dict())
    pd.testing.assert_frame_equal(hooked.errors, found.errors)
    pd.testing.assert_frame_equal(hooked.loops, found.loops)
    rows = si.attention_rows(agent, found.errors.sequence.tolist()).pattern.to_numpy().reshape(-1, 6)
    largest, in_order = np.diff(rows).argmin(axis=1), np.diff(found.errors.sequence.tolist()) > 0
    assert found.largest_gap_share == (largest == found.errors.action).mean()
    assert found.largest_gap_null == pytest.approx((in_order[np.arange(len(rows)), largest] / in_order.sum(1)).mean())
    assert "Wrong on 95 of all 719 inputs" in repr(found)


def test_a_perfect_agent_has_empty_tables_and_json_without_nan():
    found = si.failures(si.reference_agent(4))
    assert (len(found.errors), len(found.loops), len(found.loop_lengths), found.by_position.chosen.sum()) == (
        0,
        0,
        0,
        23,
    )
    summary = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert (summary["wrong"], summary["largest_gap_share"], summary["mean_loop_length"]) == (0, None, None)
