import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import sortinterp as si

NAME = "sortinterp/AdjacentSwap-v0"
ANY_TASK = "sortinterp/Swap-v0"
FIELDS = [{"moves": "any"}, {"moves": "prefix"}, {"moves": [[1, 2, 0], [1, 0, 2]]}, {"noise": 0.1}, {"hidden": 0.1}]


@pytest.mark.parametrize("length", [2, 6, 64])
def test_gymnasiums_checker_has_no_complaint(length):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gymnasium.make(NAME, length=length).unwrapped)


@pytest.mark.parametrize("fields", FIELDS, ids=str)
def test_nor_on_any_other_task(fields):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gymnasium.make(ANY_TASK, length=3, **fields).unwrapped)


def test_other_moves_by_hand():
    env = gymnasium.make(ANY_TASK, task=si.SwapTask(4, "any"), reward="shaped", render_mode="ansi")
    env.reset(options={"start": [2, 3, 0, 1]})
    assert env.step(1)[1:3] == (pytest.approx(0.099), False)
    assert env.render() == "[0] 3 [2] 1"
    assert env.step(4)[1:3] == (pytest.approx(1.1), True)


def test_hiding_leaves_the_state_and_the_reward_alone():
    env = gymnasium.make(ANY_TASK, length=3, hidden=1)
    assert env.reset(options={"start": [1, 0, 2]})[0].tolist() == [3, 3, 3]
    shown, reward, terminated, _, info = env.step(0)
    assert (shown.tolist(), reward, terminated, info["state"].tolist()) == ([3, 3, 3], 1, True, [0, 1, 2])
    with pytest.raises(ValueError, match="either task="):
        gymnasium.make(ANY_TASK, task=si.SwapTask(3), length=4)


@pytest.mark.parametrize(("reward", "expected"), [("sparse", [-0.001, -0.001, 1]), ("shaped", [-0.101, 0.099, 1.1])])
def test_an_episode_by_hand(reward, expected):
    env = gymnasium.make(NAME, length=3, reward=reward, render_mode="ansi")
    assert env.reset(options={"start": [10, 30, 20]})[0].tolist() == [0, 2, 1]
    steps = [env.step(action) for action in (0, 0, 1)]
    assert [step[0].tolist() for step in steps] == [[2, 0, 1], [0, 2, 1], [0, 1, 2]]
    assert [step[1] for step in steps] == pytest.approx(expected)
    assert [step[2] for step in steps] == [False, False, True]
    assert env.render() == "0 [1 2]"


def test_the_picture_has_a_bar_for_each_token():
    env = gymnasium.make(NAME, length=3, render_mode="rgb_array")
    env.reset(options={"start": [2, 0, 1]})
    assert (env.render()[:, ::16, 0] == 0).sum(axis=0).tolist() == [48, 16, 32]


def test_an_episode_is_truncated_after_a_thousand_steps():
    env = gymnasium.make(NAME)
    env.reset(options={"start": range(6, 0, -1)})
    assert [env.step(0)[3] for _ in range(1000)] == [False] * 999 + [True]


def test_bad_actions_and_starts_are_refused():
    env = gymnasium.make(NAME, length=3).unwrapped
    env.reset(seed=0)
    for action in (-1, 2, 0.5):
        with pytest.raises(ValueError, match="action must be"):
            env.step(action)
    with pytest.raises(ValueError, match="unsorted"):
        env.reset(options={"start": [1, 2, 3]})


def assert_stable_baselines3_learns(name, **fields):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env(name, 8, seed=0, env_kwargs={"length": 3, **fields})
    # With larger updates, a policy can settle on a detour before it has tried the direct move.
    model = PPO("MlpPolicy", envs, n_steps=32, gamma=0.5, learning_rate=0.001, n_epochs=4, seed=0, device="cpu")
    model.learn(4096)
    tokens = si.permutations(3)
    assert si.SwapTask(3, **fields).correct(tokens)[np.arange(5), model.predict(tokens, deterministic=True)[0]].all()


def test_stable_baselines3_learns_on_it_unchanged():
    assert_stable_baselines3_learns(NAME)


@pytest.mark.slow
@pytest.mark.parametrize("fields", FIELDS, ids=str)
def test_stable_baselines3_learns_every_other_task(fields):
    assert_stable_baselines3_learns(ANY_TASK, **fields)
