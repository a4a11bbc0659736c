import numpy as np
import pytest

import sortinterp as si
from sortinterp.models.configs import agent_architecture
from tests.helpers import random_network


def agent_on(task):
    return si.Agent(random_network(agent_architecture(task=task, d_model=5)), task=task)


@pytest.mark.parametrize("moves", ["adjacent", "any", "prefix"])
def test_growing_by_nothing_changes_nothing(moves):
    agent = agent_on(si.SwapTask(4, moves, hidden=0.1))
    np.testing.assert_equal(si.grow(agent, length=4).network.weights(), agent.network.weights())


def test_tables_are_interpolated_and_the_blank_is_kept():
    agent = agent_on(si.SwapTask(4, noise=0.1, hidden=0.1))
    grown = si.grow(agent, length=9)
    old, new = agent.network.weights(), grown.network.weights()
    assert grown.task == si.SwapTask(9, noise=0.1, hidden=0.1)
    for name, rows in {"embed.W_E": np.s_[:-1, 2], "pos_embed.W_pos": np.s_[:, 1], "unembed.W_U": np.s_[3]}.items():
        before, after = old[name][rows], new[name][rows]
        np.testing.assert_allclose(
            after, np.interp(*(np.linspace(0, 1, len(x)) for x in (after, before)), before), 1e-5
        )
    np.testing.assert_array_equal(new["embed.W_E"][9], old["embed.W_E"][4])
    np.testing.assert_array_equal(new["blocks.0.attn.W_Q"], old["blocks.0.attn.W_Q"])


def test_any_swaps_are_interpolated_by_both_positions():
    agent = agent_on(si.SwapTask(3, "any"))
    old, new = (
        dict(zip(map(tuple, each.task.swaps), each.network.weights()["unembed.b_U"], strict=True))
        for each in (agent, si.grow(agent, length=5))
    )
    assert [new[0, 4], new[2, 4], new[0, 1]] == [old[0, 2], old[1, 2], old[0, 1]]
    assert new[1, 4] == pytest.approx((old[0, 2] + old[1, 2]) / 2)


def test_a_grown_agent_is_mostly_right_at_once_and_trains_on(tmp_path):
    agent, inputs = si.load("agent-wide"), si.permutations(9, samples=2000)
    grown = si.load(si.grow(agent, length=9).save(tmp_path / "grown"))
    assert grown.task.correct(inputs)[np.arange(2000), grown.act(inputs)].mean() > 0.75  # a random swap: 0.5
    further = si.train_agent(grown, 1024, reward="shaped")
    assert (further.training.methods, further.training.steps) == (("ppo", "grow", "ppo"), 1024)


def test_what_cannot_grow_is_refused():
    with pytest.raises(ValueError, match="length must be from 4 to 64"):
        si.grow(si.reference_agent(4), length=3)
    with pytest.raises(ValueError, match="named kinds of move"):
        si.grow(agent_on(si.SwapTask(3, [[1, 2, 0], [1, 0, 2]])), length=5)
    agent = si.reference_agent(4)
    with si.intervene(agent, site="pattern", values=0), pytest.raises(ValueError, match="hook"):
        si.grow(agent, length=5)
