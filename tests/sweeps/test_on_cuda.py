"""A sweep on the CUDA kernel, whose source runs on host threads here."""

import time

import numpy as np
import pytest

import sortinterp as si
from sortinterp.models.configs import agent_architecture
from sortinterp.sweeps.kinds import AGENTS
from tests.training import test_cuda
from tests.training.test_cuda import SMALL, as_gpu, host  # noqa: F401

pytestmark = [test_cuda.pytestmark, pytest.mark.slow]
HOW = {"device": "cuda", "reward": "shaped", **SMALL}


def test_unlike_runs_share_one_call_and_each_is_saved_as_it_ends(tmp_path, as_gpu, monkeypatch):  # noqa: F811
    grid = {"length": [3, 4], "moves": ["adjacent", "any"], "d_model": 4, "steps": [30, 90], **HOW}
    calls, train = [], AGENTS.train

    def train_until_the_short_runs_are_saved(runs, on_steps, on_done):
        def done(index, model):
            deadline = time.monotonic() + 60
            while runs[index].steps == 90 and len(list(tmp_path.glob("*steps=30*.safetensors"))) < 4:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            on_done(index, model)

        calls.append(len(runs))
        train(runs, on_steps, done)

    si.sweep(tmp_path, **grid | {"length": 3, "moves": "any", "steps": 90})
    monkeypatch.setattr(AGENTS, "train", train_until_the_short_runs_are_saved)
    runs = si.sweep(tmp_path, **grid)
    assert (calls, set(runs.engine), runs.error.isna().all()) == ([7], {"cuda"}, True)
    for row in runs.itertuples():
        task = si.SwapTask(row.length, row.moves)
        alone = si.train_agent(agent_architecture(d_model=4, task=task), row.steps, task=task, **HOW)
        np.testing.assert_equal(si.load(row.path).network.weights(), alone.network.weights())
