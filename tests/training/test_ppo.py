"""`train_agent` as users meet it."""

import _thread
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import sortinterp as si
from sortinterp.models.configs import agent_architecture
from sortinterp.training.ppo import streams
from sortinterp.training.ppo.engines import initial_weights
from sortinterp.training.ppo.runs import NeverSortedWarning

SMALL = agent_architecture(4, 8)
SHORT = {"num_steps": 8}  # 64 steps an update


def assert_identical(ours, theirs):
    np.testing.assert_equal(ours.to_file().tensors, theirs.to_file().tensors)


@pytest.mark.slow
def test_with_the_defaults_most_seeds_learn_to_sort_perfectly():
    agents = [si.train_agent(agent_architecture(6, 32), seed=seed) for seed in range(15)]
    assert sum(si.evaluate(agent).accuracy == 1 for agent in agents) > 15 / 2
    history = agents[0].history
    assert history.step.tolist() == list(range(1024, 1_001_000, 1024))
    assert history.entropy.iloc[0] == pytest.approx(np.log(5), abs=0.05)
    assert history.episode_length.iloc[-50:].mean() < 12  # 7.5 swaps at best
    np.testing.assert_allclose(history.episode_return[-50:], 1.001 - 0.001 * history.episode_length[-50:], atol=1e-5)


def test_the_critic_learns_the_closed_form_value():
    # At length 2 the only action sorts, so the only state is worth exactly the reward.
    agent = si.train_agent(agent_architecture(2, 8), 50_000, reward="shaped")
    assert agent.critic(torch.tensor([[1, 0]]))[0, -1, 0].item() == pytest.approx(1.1, abs=0.01)


@pytest.mark.parametrize("engine", ["kernel", "torch"])
def test_training_on_from_a_file_equals_one_unbroken_run(engine, tmp_path):
    settings = {"seed": 3, "engine": engine, "gamma": 0.9, "max_episode_steps": 13, "update_epochs": 1, **SHORT}
    whole = si.train_agent(SMALL, 20 * 64, snapshots=[64, 900], **settings)
    half = si.load(si.train_agent(SMALL, 10 * 64, snapshots=[64], **settings).save(tmp_path / "half"))
    before = half.to_file().tensors
    assert_identical(si.train_agent(half, 20 * 64, snapshots=[900]), whole)
    np.testing.assert_equal(half.to_file().tensors, before)


def test_a_snapshot_is_the_shorter_run():
    agent = si.train_agent(SMALL, "10k", snapshots=np.array([3000, 0, 10_000]))
    assert list(agent.snapshots) == [0, 3000, 10_000]
    for step, snapshot in agent.snapshots.items():
        shorter = si.train_agent(SMALL, step)
        np.testing.assert_equal(snapshot.network.weights(), shorter.network.weights())
        pd.testing.assert_frame_equal(snapshot.history, shorter.history)
    with pytest.warns(UserWarning, match="no optimiser state"):
        si.train_agent(agent.snapshots[3000], 5000)


def test_a_pretrained_agent_trains_on_from_its_thinned_history():
    agent = si.load("agent-narrow")
    with pytest.warns(UserWarning, match="no optimiser state"):
        history = si.train_agent(agent, agent.training.steps + 1024).history
    assert (history["update"] * 1024 == history.step).all()


def test_a_seed_decides_the_agent_and_a_config_equals_its_architecture():
    first, again, other = (si.train_agent(si.agent_config(4, 8), 2048, seed=seed) for seed in (0, 0, 1))
    assert_identical(first, again)
    assert_identical(first, si.train_agent(SMALL, 2048))
    assert not np.allclose(first.network.weights()["embed.W_E"], other.network.weights()["embed.W_E"], atol=0.01)


def test_training_on_sees_edited_weights_and_refuses_hooks():
    agent = si.train_agent(SMALL, 1024)
    with torch.no_grad():
        agent.model.unembed.b_U[2] = 50
    assert si.train_agent(agent, 2048).model.unembed.b_U[2].item() == pytest.approx(50, abs=0.1)
    with agent.model.hooks([("hook_embed", lambda value, hook: value)]), pytest.raises(ValueError, match="hook"):
        si.train_agent(agent, 2048)
    with pytest.raises(ValueError, match=r"already trained for 2,048.*steps=2148"):
        si.train_agent(si.train_agent(agent, 2048), 100)


def test_annealing_falls_linearly_from_the_full_rate():
    agent = si.train_agent(SMALL, 4096, anneal_lr=True, learning_rate=1e-3)
    assert agent.history.learning_rate.tolist() == pytest.approx([1e-3, 0.75e-3, 0.5e-3, 0.25e-3])
    with pytest.warns(UserWarning, match="anneal_lr"):
        si.train_agent(agent, 8192)


@pytest.mark.parametrize("engine", ["kernel", "torch"])
@pytest.mark.parametrize("extent", [{"steps": 640}, {"steps": 64, "update_epochs": 1, "num_minibatches": 1}], ids=str)
def test_a_huge_learning_rate_is_reported_as_divergence(engine, extent):
    with pytest.raises(si.TrainingDiverged, match=r"diverged.*learning_rate"):
        si.train_agent(SMALL, learning_rate=1e30, engine=engine, **extent, **SHORT)


def test_a_run_that_never_sorts_points_to_the_shaped_reward():
    with pytest.warns(NeverSortedWarning, match='reward="shaped"'):
        agent = si.train_agent(agent_architecture(20, 4), 2048)
    assert agent.history.episode_return.isna().all()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        si.train_agent(SMALL, 2048)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rte": 1e-3}, "Did you mean 'learning_rate'"),
        ({"learning_rate": -1}, "at least 0"),
        ({"gamma": 1.5}, "at most 1"),
        ({"ent_coef": float("nan")}, "finite"),
        ({"num_minibatches": 5}, "equal parts"),
        ({"num_envs": 0}, "num_envs must be from 1"),
        ({"reward": "dense"}, "'sparse', 'shaped'"),
        ({"seed": -1}, "seed must be"),
        ({"snapshots": [10**10]}, "snapshot"),
        ({"snapshots": range(10**9)}, "limit of 20,000"),
        ({"noise": 0.1}, r"SwapTask\(noise="),
        ({"engine": "jax"}, "'kernel', 'cuda', 'torch'"),
        ({"device": "gpu"}, "no device 'gpu'"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_before_any_training(arguments, message):
    with pytest.raises(ValueError, match=message):
        si.train_agent(SMALL, 10**9, **arguments)


def test_configs_that_would_be_misread_are_refused():
    with pytest.raises(ValueError, match=r'3 layers\. Use engine="torch"'):
        si.train_agent(si.agent_config(n_layers=3), engine="kernel")
    with pytest.raises(ValueError, match="agent_config"):
        si.train_agent(si.sorter_config())
    with pytest.raises(ValueError, match="initializer_range"):
        si.train_agent(SMALL.to_config(initializer_range=0.02))
    with pytest.raises(TypeError, match="from_model"):
        si.train_agent(si.reference_agent().model)


@pytest.mark.parametrize(
    "settings", [{}, {"update_epochs": 10**9}, {"engine": "torch", "update_epochs": 1000}], ids=str
)
def test_ctrl_c_ends_a_run_that_would_not_end(settings):
    si.train_agent(SMALL, 1)
    before, timer = set(threading.enumerate()), threading.Timer(0.3, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        si.train_agent(SMALL, 10**12, **settings)
    for thread in set(threading.enumerate()) - before:
        thread.join()  # the kernel's thread stops too


def test_the_progress_bar_counts_steps(capsys):
    si.train_agent(SMALL, 20_000, progress=True)
    assert "20.5k/20.5k" in capsys.readouterr().err
    si.train_agent(SMALL, 20_000)
    assert capsys.readouterr().err == ""


def test_the_generator_is_splitmix64():
    # The first outputs of the reference implementation from the seed 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert streams.random_bits(np.uint64(1234567), np.arange(3, dtype=np.uint64)).tolist() == expected


def test_first_weights_are_normal_and_biases_zero():
    weights = initial_weights(agent_architecture(6, 64), seed=0)
    matrices = np.concatenate([array.ravel() for name, array in weights.items() if ".W_" in name])
    assert stats.kstest(matrices, stats.norm(scale=0.1).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(weights["blocks.0.attn.W_Q"].ravel(), weights["blocks.0.attn.W_K"].ravel())[0, 1]) < 0.06
    assert not any(array.any() for name, array in weights.items() if ".b_" in name)
