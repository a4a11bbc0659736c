import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sortinterp as si
from sortinterp.models.configs import agent_architecture
from sortinterp.training.imitation import Imitator, autograd_forward, every_move_loss, folded_forward, imitation_loss
from sortinterp.training.ppo.runs import initial_agent
from sortinterp.training.ppo.settings import PPOSettings
from tests.helpers import random_agent, random_network

SMALL = agent_architecture(5, 16)


@pytest.fixture(scope="module")
def imitated():
    return si.imitate(SMALL, 400, seed=3, snapshots=[0, 20])


def same_weights(one, other):
    theirs = other.network.weights()
    return all(np.array_equal(array, theirs[name]) for name, array in one.network.weights().items())


def plain_loss(model, tokens, right):
    policy = model(torch.tensor(tokens))[:, -1].softmax(dim=1)
    return -(policy * torch.tensor(right)).sum(dim=1).log().mean()


def assert_gradient_is_autograds(agent, forward):
    states = si.permutations(agent.length, samples=9)
    tokens, right = agent.task.observe(np.random.default_rng(0), states), agent.task.correct(states)
    logits, backward = forward(agent.network.weights(), tokens)
    loss, d_logits = imitation_loss(logits, right.T)
    gradients, expected = backward(d_logits), plain_loss(agent.model, tokens, right)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    for name, parameter in agent.model.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad, rtol=1e-3, atol=1e-5, err_msg=name)


@given(st.integers(2, 7), st.integers(1, 9), st.integers(1, 3), st.integers(1, 5), st.integers(0, 100))
def test_the_folded_gradient_is_that_of_the_real_model(length, d_model, n_heads, d_head, seed):
    assert_gradient_is_autograds(random_agent(length, d_model, seed, n_heads=n_heads, d_head=d_head), folded_forward)


def test_so_is_that_for_repeated_and_hidden_tokens():
    task = si.SwapTask(5, "any", noise=0.4, hidden=0.3)
    network = random_network(agent_architecture(task=task, d_model=6, n_heads=2))
    assert_gradient_is_autograds(si.Agent(network, task=task), folded_forward)


@pytest.mark.parametrize("fields", [{"n_layers": 2, "n_heads": 2}, {"d_mlp": 6, "normalization_type": "LN"}])
def test_so_is_the_gradient_of_a_model_that_cannot_be_folded(fields):
    agent = random_agent(**fields)
    assert_gradient_is_autograds(agent, autograd_forward(agent.network.architecture, agent.network.weights(), "cpu"))


def test_steps_equal_those_of_torchs_adam():
    agent = random_agent()
    imitator, model = Imitator(agent), agent.model
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.9, 0.99))
    for seed in range(5):
        tokens = si.permutations(5, samples=32, seed=seed)
        imitator.update(tokens, 0.01)
        optimiser.zero_grad()
        plain_loss(model, tokens, np.diff(tokens) < 0).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
    inputs = si.permutations(5)
    np.testing.assert_allclose(si.Agent(imitator.network()).logits(inputs), agent.logits(inputs), atol=1e-4)


def test_the_loss_of_a_confident_error_is_finite_and_exact():
    loss, gradient = imitation_loss(np.array([[500.0], [-500.0]], np.float32), np.array([[False], [True]]))
    assert loss == 1000
    np.testing.assert_allclose(gradient[:, 0], [1, -1])


@pytest.mark.parametrize("scale", [1, 300])
def test_the_loss_on_every_move_is_autograds(scale):
    right = np.diff(si.permutations(4)).T < 0  # on the reversed input, no move is wrong
    logits = torch.tensor(scale * np.random.default_rng(0).normal(size=right.shape), requires_grad=True)
    expected = 0
    for column, is_right in zip(logits.T, torch.tensor(right.T), strict=True):
        each = [torch.cat([logit[None], column[~is_right]]).logsumexp(0) - logit for logit in column[is_right]]
        expected += (column.logsumexp(0) - column[is_right].logsumexp(0) + sum(each) / len(each)) / right.shape[1]
    expected.backward()
    loss, gradient = every_move_loss(logits.detach().numpy().astype(np.float32), right)
    assert (loss, gradient.dtype) == (pytest.approx(expected.item(), rel=1e-5), np.float32)
    np.testing.assert_allclose(gradient, logits.grad, atol=1e-6)


def test_every_move_puts_each_right_move_above_the_wrong_ones(imitated):
    inputs = si.permutations(5)
    right = np.diff(inputs) < 0

    def share(agent):
        logits = agent.logits(inputs)
        return np.mean(np.where(right, logits, np.inf).min(axis=1) > np.where(right, -np.inf, logits).max(axis=1))

    assert share(si.imitate(SMALL, 400, seed=3, every_move=True)) > 0.95 > 0.7 > share(imitated)


def test_it_learns_to_sort(imitated):
    assert si.evaluate(imitated).accuracy > 0.95
    assert si.evaluate(imitated.snapshots[0]).accuracy < 0.7
    assert imitated.history.step.tolist() == list(range(1, 401))
    assert imitated.history.learning_rate.iloc[[0, 200]].tolist() == pytest.approx([3e-3, 1.5e-3])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_two_layers_learn_whatever_the_callers_grad_mode(mode):
    with mode():
        agent = si.imitate(agent_architecture(4, 16, n_layers=2), 80, batch_size=64, learning_rate=1e-2)
    assert si.evaluate(agent).accuracy > 0.9


def test_the_seed_decides_and_gives_ppos_first_weights(imitated):
    assert same_weights(imitated.snapshots[0], initial_agent(SMALL, 3))
    assert same_weights(si.imitate(SMALL, 10, seed=1), si.imitate(si.agent_config(5, 16), 10, seed=1))
    assert not same_weights(si.imitate(imitated, 10, seed=1), si.imitate(imitated, 10, seed=2))


def test_it_saves_and_loads(imitated, tmp_path):
    loaded = si.load(imitated.save(tmp_path / "agent.safetensors"))
    assert same_weights(loaded, imitated)
    assert loaded.history.equals(imitated.history)
    assert (loaded.training.methods, loaded.training.settings) == (("imitation",), imitated.training.settings)
    assert len(loaded.snapshots[20].history) == 20


def test_ppo_starts_from_its_weights_with_ppos_own_settings(imitated):
    agent = si.train_agent(imitated, 1024, snapshots=[0], engine="torch")
    assert same_weights(agent.snapshots[0], imitated)
    assert (agent.training.methods, agent.training.steps) == (("imitation", "ppo"), 1024)
    assert agent.training.settings["learning_rate"] == PPOSettings().learning_rate


def test_the_agent_that_it_starts_from_is_left_as_it_is():
    agent = random_agent()
    assert not same_weights(si.imitate(agent, 3), agent)
    assert same_weights(agent, random_agent())


def test_divergence_is_an_error():
    with pytest.raises(si.TrainingDiverged, match="Lower learning_rate"):
        si.imitate(SMALL, 20, learning_rate=1e30)


@pytest.mark.parametrize(
    "arguments",
    [
        {"steps": -1},
        {"seed": 0.5},
        {"batch_size": 0},
        {"nearly_sorted": 2},
        {"anneal_lr": "no"},
        {"device": "gpu"},
        {"every_move": "no"},
    ],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        si.imitate(SMALL, **arguments)


def test_a_hook_is_not_ignored():
    agent = si.reference_agent(4)
    with si.intervene(agent, site="pattern", values=0), pytest.raises(ValueError, match="hook"):
        si.imitate(agent, 1)


def test_one_layer_needs_no_torch():
    code = "import sys, sortinterp as si; si.imitate(si.reference_agent(4), 2); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
