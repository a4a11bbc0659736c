import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import sortinterp as si

NAME = "sortinterp/AdjacentSwap-v0"


@pytest.mark.parametrize("length", [2, 6, 64])
def test_gymnasiums_checker_has_no_complaint(length):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gymnasium.make(NAME, length=length).unwrapped)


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


def test_stable_baselines3_learns_on_it_unchanged():
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env(NAME, 8, seed=0, env_kwargs={"length": 3})
    model = PPO("MlpPolicy", envs, n_steps=32, gamma=0.5, learning_rate=0.003, seed=0, device="cpu").learn(1024)
    tokens = si.permutations(3)
    assert (np.diff(tokens) < 0)[np.arange(5), model.predict(tokens, deterministic=True)[0]].all()
