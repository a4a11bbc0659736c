import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import prune as torch_prune

import sortinterp as si
from sortinterp.models.configs import agent_architecture
from tests.helpers import random_agent
from tests.probes.zoo import agent_with_bos, unfoldable

COMPRESSIONS = [lambda agent, **k: si.prune(agent, 0.5, **k), lambda agent, **k: si.quantize(agent, 3, **k)]


def matrices(agent):
    """Each head's own matrices, and the others."""
    named = agent.network.weights().items()
    return [matrix for name, each in named if "W_" in name for matrix in each.reshape(-1, *each.shape[-2:])]


def changed(before, after):
    old, new = before.network.weights(), after.network.weights()
    return {name.rpartition(".")[2] for name in old if not np.array_equal(old[name], new[name])}


@given(st.floats(0, 1), st.integers(0, 99))
def test_pruning_equals_torchs(share, seed):
    agent = random_agent(seed=seed, n_heads=2, d_head=3, n_layers=2, d_mlp=5)
    for before, after in zip(matrices(agent), matrices(si.prune(agent, share)), strict=True):
        assert np.array_equal(after, torch_prune.L1Unstructured(share).prune(torch.tensor(before)))


@given(st.integers(2, 16), st.integers(0, 99))
def test_quantising_takes_the_nearest_level(bits, seed):
    agent = random_agent(seed=seed, n_heads=2, d_head=3)
    for before, after in zip(matrices(agent), matrices(si.quantize(agent, bits)), strict=True):
        levels = np.linspace(-1, 1, 2**bits - 1) * float(np.abs(before).max())
        np.testing.assert_allclose(after, levels[np.abs(before[..., None] - levels).argmin(axis=-1)], atol=1e-7)


def test_a_matrix_of_zeros_stays_zero_and_ties_are_pruned_to_the_count():
    assert not si.quantize(si.reference_agent(4), 4).network.weights()["blocks.0.attn.W_Q"].any()
    assert np.count_nonzero(si.prune(si.reference_agent(4), 0.9).network.weights()["pos_embed.W_pos"]) == 2


@pytest.mark.parametrize("compress", COMPRESSIONS)
@pytest.mark.parametrize(
    ("weights", "names"),
    [("attention", "Q K V O"), ("mlp", "in out"), ("embeddings", "E pos U"), ("all", "Q K V O in out E pos U")],
)
def test_only_the_named_matrices_change(compress, weights, names):
    agent = random_agent(d_mlp=6, normalization_type="LN")
    assert changed(agent, compress(agent, weights=weights)) == {f"W_{name}" for name in names.split()}
    assert not changed(agent, random_agent(d_mlp=6, normalization_type="LN"))


def test_the_file_says_what_was_done_and_training_starts_anew(tmp_path):
    agent = si.train_agent(agent_architecture(3, 4), steps=2048, snapshots=[1024])
    loaded = si.load(si.quantize(si.prune(agent, np.float32(0.25)), 4, weights="attention").save(tmp_path / "a"))
    assert loaded.training.methods == ("ppo", "prune", "quantize")
    assert loaded.training.settings["compression"] == [
        {"method": "prune", "share": 0.25, "weights": "all"},
        {"method": "quantize", "bits": 4, "weights": "attention"},
    ]
    assert (loaded.snapshots, loaded.training.state) == ({}, {})
    assert "compression" not in agent.training.settings
    again = si.train_agent(loaded, steps=1024)
    assert (again.training.methods[-1], again.training.steps) == ("ppo", 1024)


@pytest.mark.parametrize("compress", COMPRESSIONS)
def test_edits_count_and_an_adapter_is_kept(compress):
    agent = agent_with_bos()
    agent.model.unembed.W_U.data.zero_()
    compressed = compress(agent)
    assert compressed.adapter == agent.adapter
    assert not compressed.model.W_U.any()
    bare = random_agent()
    assert not changed(compress(bare.model), compress(random_agent()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda agent: si.prune(agent, 50), "share must be at least 0 and at most 1"),
        (lambda agent: si.quantize(agent, 1), "bits must be from 2 to 16"),
        (lambda agent: si.prune(agent, 0.5, weights="atention"), "Did you mean 'attention'"),
        (lambda agent: si.prune(agent, 0.5, weights="mlp"), "has no mlp weights"),
        (lambda agent: si.quantize(unfoldable(agent), 4), "it has a hook on hook_embed"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(random_agent())
