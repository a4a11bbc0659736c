import numpy as np
import pytest

import sortinterp as si
from sortinterp.models.configs import agent_architecture
from sortinterp.proofs.repair import UnprovedWarning
from sortinterp.training.ppo.settings import LONG_SEQUENCE_STEPS, LONG_SEQUENCES
from tests.helpers import outside_agent, random_agent

INPUTS = si.permutations(6)


@pytest.fixture(scope="module")
def flawed():
    return si.imitate(agent_architecture(6, 16), 100, seed=5)


@pytest.fixture(scope="module")
def repaired(flawed):
    return si.repair(flawed)


def test_the_new_agent_is_right_and_the_old_one_is_unchanged(flawed, repaired):
    assert si.evaluate(flawed).wrong > 0
    assert si.evaluate(repaired).wrong == 0
    assert repaired.history.margin.iloc[-1] >= si.certify(repaired).margin - 1e-9 > 0


def test_the_file_says_that_it_was_repaired(repaired, tmp_path):
    loaded = si.load(repaired.save(tmp_path / "agent.safetensors"))
    assert loaded.training.methods == ("imitation", "repair")
    assert loaded.training.settings["repair"]["proved"] is True
    assert loaded.training.settings["repair"]["earlier_steps"] == 100
    assert loaded.history.step.iloc[-1] == loaded.training.steps
    assert "repair" in repr(loaded)


@pytest.mark.slow
def test_the_seed_decides(flawed, repaired):
    assert np.array_equal(si.repair(flawed, seed=5).logits(INPUTS), repaired.logits(INPUTS))
    assert not np.array_equal(si.repair(flawed, seed=6).logits(INPUTS), repaired.logits(INPUTS))


@pytest.mark.parametrize(("length", "default"), [(6, False), (11, True)])
def test_every_move_is_taught_by_default_where_the_solver_proves(length, default):
    start, inputs = random_agent(length), si.permutations(length, samples=20)
    with pytest.warns(UnprovedWarning):
        plain, same, other = [si.repair(start, max_steps=2, every_move=each) for each in (None, default, not default)]
    assert plain.training.settings["repair"]["every_move"] is default
    assert np.array_equal(plain.logits(inputs), same.logits(inputs))
    assert not np.array_equal(plain.logits(inputs), other.logits(inputs))
    with pytest.raises(ValueError, match="every_move"):
        si.repair(start, every_move="no")


@pytest.mark.slow
def test_one_error_in_forty_thousand_is_removed():
    assert si.evaluate(si.repair(outside_agent("length8_one_error")[0])).wrong == 0


def test_a_right_agent_keeps_its_weights(tmp_path):
    agent = si.reference_agent(6)
    same = si.load(si.repair(agent).save(tmp_path / "agent.safetensors"))
    assert np.array_equal(same.logits(INPUTS), agent.logits(INPUTS))
    assert (same.training.steps, same.training.methods) == (0, ("repair",))


def test_an_agent_beyond_repair_comes_back_with_a_warning():
    with pytest.warns(UnprovedWarning, match="after 250 steps of repair the agent is still wrong"):
        agent = si.repair(random_agent(6, d_model=1), max_steps=250)
    assert (agent.training.steps, agent.training.settings["repair"]["proved"]) == (250, False)


def test_so_does_one_whose_proof_is_cut_short():
    with pytest.warns(UnprovedWarning, match="time ran out"):
        agent = si.repair(si.reference_agent(20), time_limit=0)
    assert agent.training.settings["repair"]["proved"] is False


def test_an_agent_that_could_never_be_proved_is_refused_at_once():
    with pytest.raises(ValueError, match="2 heads"):
        si.repair(random_agent(11, n_heads=2))


def test_an_agent_on_other_moves_is_repaired_for_those_moves():
    task, states = si.SwapTask(4, "any"), si.permutations(4)
    flawed = si.imitate(agent_architecture(task=task, d_model=16), 10, task=task)
    repaired = si.repair(flawed, learning_rate=0.01, max_steps=100)
    before, after = (task.correct(states)[np.arange(23), each.act(states)].all() for each in (flawed, repaired))
    assert (before, after, repaired.task, repaired.training.settings["repair"]["proved"]) == (False, True, task, True)


def test_a_noisy_task_has_no_agent_that_is_always_right():
    with pytest.raises(ValueError, match=r"no agent is right on every observation of .* noise 0\.1"):
        si.repair(random_agent(4, task=si.SwapTask(4, noise=0.1)))


@pytest.mark.slow
def test_length_12_is_trained_repaired_and_proved():
    agent = si.train_agent(agent_architecture(12, 32), LONG_SEQUENCE_STEPS[12], **LONG_SEQUENCES)
    assert si.evaluate(agent).accuracy > 0.999
    repaired = si.repair(agent)
    assert repaired.training.methods == ("ppo", "repair")
    assert repaired.training.settings["repair"]["proved"]
    assert repaired.training.settings["repair"]["method"] == "solver"
