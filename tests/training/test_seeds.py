"""A seed gives the weights that it gave in the first release, so that published runs can be repeated.

The runs are short, so that another processor's rounding stays far below what any change to the draws, the first weights
or the update would do.
"""

import numpy as np
import pytest

import sortinterp as si
from sortinterp.models.configs import agent_architecture

PPO = {"steps": 512, "num_steps": 16, "learning_rate": 3e-3, "reward": "shaped", "max_episode_steps": 9}
RUNS = {
    "kernel": lambda seed: si.train_agent(agent_architecture(5, 8), seed=seed, engine="kernel", **PPO),
    "kernel, two heads": lambda seed: si.train_agent(agent_architecture(9, 6, n_heads=2), seed=seed, **PPO),
    "torch": lambda seed: si.train_agent(agent_architecture(5, 8), seed=seed, engine="torch", **PPO),
    "torch, length 9": lambda seed: si.train_agent(agent_architecture(9, 6), seed=seed, engine="torch", **PPO),
    "imitation": lambda seed: si.imitate(agent_architecture(6, 8), 20, seed=seed),
    "sorter": lambda seed: si.train_sorter(steps=4, seed=seed, batch_size=16),
}
EXPECTED = {
    "kernel": [0.0250051, -0.2886217, -0.1522094, -0.4922926],
    "kernel, two heads": [0.1290807, 0.1853724, 0.2257077, 0.2142882],
    "torch": [0.0214808, -0.2713836, -0.1438236, -0.5089975],
    "torch, length 9": [-0.019629, 0.1320864, -0.5229398, 0.6941643],
    "imitation": [-0.025992, 0.2243779, 0.310053, -1.0913847],
    "sorter": [0.0831822, -0.0660571, -0.013472, 0.0111915],
}


def fingerprint(model):
    """Four fixed projections of all the matrices. Each moves by about as much as a typical weight does."""
    weights = model.network.weights()
    flat = np.concatenate([weights[name].ravel() for name in sorted(weights) if ".W_" in name])
    return np.cos(np.outer([1, 2, 3, 4], np.arange(flat.size) ** 2 % 1009)) @ flat / np.sqrt(flat.size / 2)


@pytest.mark.parametrize("name", RUNS)
def test_a_seed_gives_the_released_weights(name):
    np.testing.assert_allclose(fingerprint(RUNS[name](seed=7)), EXPECTED[name], rtol=0, atol=2e-5)
