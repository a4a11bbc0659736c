import itertools

import numpy as np
import pytest
import torch

import sortinterp as si
from tests.helpers import random_agent


def own_choices(agent, tokens):
    with torch.no_grad():
        return agent.model.double()(torch.tensor(tokens))[:, -1].argmax(dim=1).numpy()


@pytest.mark.parametrize("scale", [1, 3])
@pytest.mark.parametrize("length", range(2, 8))
def test_the_votes_give_the_models_own_choice_on_every_input(length, scale):
    agent, inputs = random_agent(length, scale=scale), si.permutations(length)
    np.testing.assert_array_equal(si.votes(agent).tally(inputs).argmax(axis=1), own_choices(agent, inputs))


def test_the_votes_give_the_choice_on_every_observation_of_a_noisy_task():
    agent = random_agent(4, scale=3, task=si.SwapTask(4, "any", 0.1, 0.1), d_vocab=5, d_vocab_out=6)
    seen = np.array(list(itertools.product(range(5), repeat=4)))
    np.testing.assert_array_equal(si.votes(agent).tally(seen).argmax(axis=1), own_choices(agent, seen))


@pytest.mark.parametrize("seed", range(3))
def test_vote_order_follows_its_definition(seed):
    found, orders = si.votes(random_agent(6, seed=seed, scale=2)), []
    for last in range(6):
        block = np.delete(found.table[last], last, axis=0)[:, :-1]
        block = block - block.mean(axis=2, keepdims=True)
        block = block - block.mean(axis=0) - block.mean(axis=1, keepdims=True) + block.mean(axis=(0, 1))
        code = np.linalg.svd(block.reshape(5, -1))[0][:, 0]
        rising = np.mean([a < b for a, b in itertools.combinations(code, 2)])
        orders.append(max(rising, 1 - rising))
    assert found.order == pytest.approx(np.mean(orders))


def test_an_order_that_attention_lacks_shows_in_the_votes_and_uniform_attention_holds_none():
    agent = si.load("agent-unordered")
    found = si.votes(agent)
    assert si.evaluate(agent).order < 0.6 < found.order_null < 0.75
    assert found.order == 1
    agent.model.blocks[0].attn.W_K.data.zero_()
    assert si.votes(agent).order == 0.5


def test_the_picture_adds_up_to_the_agents_choice():
    agent, sequence = si.load("agent-wide"), [3, 0, 5, 4, 1, 2]
    sums = [sum(panel.z[token][at] for at, token in enumerate(sequence)) for panel in si.views.votes(agent, 2).data]
    assert np.argmax(sums) == agent.act(sequence)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"n_heads": 2}, "2 heads"), ({"scale": 9}, "attention scores differ"), ({"n_layers": 2}, "2 layers")],
)
def test_an_agent_without_votes_is_refused_with_the_cause(fields, cause):
    with pytest.raises(ValueError, match=f"no table of votes: .*{cause}"):
        si.votes(random_agent(**fields))
