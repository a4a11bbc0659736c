import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sortinterp as si
from tests.probes.zoo import ZOO, run_plainly

MODELS = {"short": si.reference_agent(2), "long": si.reference_agent(12), "bos": ZOO["bos"]()[0]}


@given(st.sampled_from(list(MODELS)), st.sampled_from(["reversed", "swap", "random"]), st.integers(0, 99))
def test_pairs_are_seeded_readable_and_of_their_kind(name, kind, seed):
    model = MODELS[name]
    clean, corrupted = si.make_pairs(model, kind=kind, seed=seed)
    assert model.adapter.encode(corrupted).shape == model.adapter.encode(clean).shape
    assert np.array_equal(si.make_pairs(model, kind=kind, seed=seed).corrupted, corrupted)
    for first, second in zip(clean.tolist(), corrupted.tolist(), strict=True):
        changed = [place for place in range(len(first)) if first[place] != second[place]]
        assert second == first[::-1] if kind == "reversed" else changed
        if kind == "swap":
            assert (changed, sorted(first)) == ([changed[0], changed[0] + 1], sorted(second))


def test_an_agents_pairs_keep_the_numbers_given():
    (corrupted,) = si.make_pairs(si.reference_agent(3), (2.5, 10, -1), kind="random").corrupted.tolist()
    assert sorted(corrupted) == [-1, 2.5, 10]
    assert corrupted != [2.5, 10, -1]


def test_a_constant_input_has_no_swap():
    with pytest.raises(ValueError, match=r"no swap changes \['a', 'a'\]"):
        si.make_pairs(MODELS["bos"], ["a", "a"], kind="swap")


def test_default_pairs_differ_in_their_answer():
    sorter = si.load("sorter-plain")
    clean, corrupted = si.make_pairs(sorter)
    assert (np.sort(clean) != np.sort(corrupted)).any(axis=1).all()
    for program in (si.rasp.sort(), si.rasp.histogram(), si.rasp.frac_prevs(si.rasp.tokens == 1)):
        compiled = si.rasp.compile(program, range(3), 3)
        assert all(program(one) != program(other) for one, other in zip(*si.make_pairs(compiled), strict=True))
    for agent in (si.reference_agent(2), si.reference_agent(3), si.load("agent-wide")):
        clean, corrupted = si.make_pairs(agent)
        assert (agent.task.correct(clean) != agent.task.correct(corrupted)).any(axis=1).all()
        assert agent.length == 2 or (agent.act(clean) != agent.act(corrupted)).all()
    model = ZOO["causal"]()[0]
    first, second = (run_plainly(model, side)[0].argmax(-1) for side in si.make_pairs(model))
    assert (first != second).any(dim=1).all()


@pytest.mark.parametrize(
    "task", [si.SwapTask(5, "any"), si.SwapTask(5, "prefix"), si.SwapTask(5, noise=0.2, hidden=0.2)]
)
def test_default_pairs_differ_for_a_policy_on_any_task(task):
    weights = np.random.default_rng(0).normal(size=(5, task.n_actions))
    agent = si.Agent.from_policy(lambda observations: observations @ weights, task=task)
    clean, corrupted = si.make_pairs(agent)
    assert ((clean @ weights).argmax(axis=1) != (corrupted @ weights).argmax(axis=1)).mean() > 0.9
    assert task.is_noisy or (task.correct(clean) != task.correct(corrupted)).any(axis=1).all()
    with pytest.raises((ValueError, TypeError), match="policy"):
        si.patch(agent, clean, corrupted)


def test_a_task_with_one_answer_draws_a_warning_and_too_many_pairs_are_refused():
    compiled = si.rasp.compile(si.rasp.sort_unique(), range(3), 3)
    with pytest.warns(UserWarning, match="for 64 of 64 inputs"):
        si.make_pairs(compiled)
    with pytest.raises(ValueError, match="samples must be from 1 to"):
        si.make_pairs(compiled, samples=10**10)
