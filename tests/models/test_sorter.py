import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformer_lens import HookedTransformerConfig

import sortinterp as si
from sortinterp.models.trained import Training
from sortinterp.tasks.sequence import BENCHMARKS
from tests.sorter_helpers import random_sorter, trained_sorter


def shape(config):
    return config.n_layers, config.n_heads, config.d_model, config.d_head, config.d_mlp


def test_the_default_config_is_the_papers():
    config = si.sorter_config()
    assert isinstance(config, HookedTransformerConfig)
    assert shape(config) == (3, 1, 50, 50, 100)
    assert (config.n_ctx, config.d_vocab, config.act_fn, config.attention_dir) == (10, 12, "relu", "bidirectional")


def test_a_config_takes_the_shape_of_a_compiled_model():
    compiled = si.rasp.compile(si.rasp.sort(), vocab=range(1, 5), max_length=3)
    config = si.sorter_config(like=compiled)
    assert shape(config) == shape(compiled.model.cfg)
    assert (config.n_ctx, config.d_vocab_out) == (3, 4)
    changed = si.sorter_config(like=compiled, n_layers=5, attn_only=True)
    assert (changed.n_layers, changed.attn_only, changed.d_model) == (5, True, config.d_model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"length": 65}, "length must be from 2 to 64"),
        ({"d_model": 0}, "d_model must be from 1"),
        ({"vocab": 1}, "vocab must be from 2"),
        ({"vocab": range(1, 11)}, "values="),
        ({"attn_only": True, "d_mlp": 8}, "has no MLP"),
    ],
)
def test_a_bad_shape_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        si.sorter_config(**settings)


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor, lambda x: np.array(x, float)])
def test_a_sorter_takes_any_kind_of_sequence(form):
    sorter = trained_sorter()
    assert sorter(form([4, 0, 4, 2])) == [0, 2, 4, 4]
    assert sorter(form([[4, 0, 4, 2], [1, 1, 0, 3]])) == [[0, 2, 4, 4], [0, 1, 1, 3]]


@pytest.mark.parametrize(("sequence", "message"), [([1, 2, 3], "takes 4 items"), ([1, 2, 3, 5], "5 is not in")])
def test_a_bad_sequence_is_refused(sequence, message):
    with pytest.raises(ValueError, match=message):
        random_sorter()(sequence)


def test_the_real_model_gives_the_same_logits_and_is_then_the_truth():
    sorter, inputs = random_sorter(), [[0, 1, 2, 3], [4, 4, 0, 1]]
    before = sorter.logits(inputs)
    assert not sorter.network.is_built
    np.testing.assert_allclose(sorter.model(torch.tensor(inputs)).detach(), before, atol=1e-5)
    sorter.model.unembed.b_U.data[3] = 1e3
    assert sorter(inputs[0]) == [3] * 4


def test_milestones_tell_first_met_from_stays_met():
    columns = [[0, 0.9, 0.5, 1, 1], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [0, 1, 1, 1, 0]]
    sorter = random_sorter()
    history = dict(zip(["step", *BENCHMARKS], map(np.array, [[0, 5, 10, 15, 20], *columns]), strict=True))
    sorter.training = Training(history=history)
    table = sorter.milestones().fillna(-1)
    assert table.first_met.tolist() == [5, -1, 0, 5]
    assert table.stays_met.tolist() == [15, -1, 0, -1]


def test_a_saved_sorter_comes_back_whole(tmp_path):
    sorter = trained_sorter()
    loaded = si.load(sorter.save(tmp_path / "sorter.safetensors"))
    assert repr(loaded) == "Sorter(length=4, vocab=5, n_layers=2, d_model=16, steps=300, seed=0)"
    assert loaded.history.equals(sorter.history)
    np.testing.assert_equal(loaded.snapshots[50].network.weights(), sorter.snapshots[50].network.weights())


def test_a_file_of_format_1_still_sorts_and_trains_on():
    sorter = si.load(Path(__file__).parents[1] / "fixtures" / "format1" / "sorter.safetensors")
    assert sorter(["c", "a", "b"]) == ["a", "b", "c"]
    assert list(sorter.snapshots) == [10]
    assert si.evaluate(si.train_sorter(sorter, 205)).sequence_accuracy == 1


def test_sorters_and_their_sweeps_are_planned_without_torch():
    code = "import sys, sortinterp.sweeps.kinds, sortinterp.probes.llc.estimate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
